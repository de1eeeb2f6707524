"""Figures of a ledger: regret against its bound, and weights over time."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from vovkjax.errors import DataError
from vovkjax.online.ledger import Ledger
from vovkjax.plots.axes import LITERAL, axes_for, legend, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 4000
_MOST_BANDS = 10


def regret(ledger: Ledger, comparator: Any = None, *, ax: Axes | None = None) -> Axes:
    """Draw the running regret against a comparator, under the bound that holds for it.

    Where none holds, the figure gives the reason.
    """
    require(ledger, Ledger, "regret", "a learner's .run or .ledger")
    found, ax = ledger.compare(comparator), axes_for(ax)
    rounds = np.arange(1, len(ledger) + 1)
    lines, labels = ax.plot(rounds, found.regrets), [f"regret against {found.name}"]
    if found.bounds is None:
        note = textwrap.fill(f"No bound. {found.why_no_bound}", 70)
        ax.set_title(note, loc="left", fontsize="small", **LITERAL)
    else:
        # Log loss attains its bound, which then shows as a halo around the regret.
        lines += ax.plot(rounds, found.bounds, color=lines[0].get_color(), linewidth=5, alpha=0.3)
        labels.append("bound")
    ax.set(xlabel="round", ylabel="regret")
    legend(ax, lines, labels)
    return ax


def weights(ledger: Ledger, *, ax: Axes | None = None) -> Axes:
    """Draw the weights as stacked bands. Beyond ten, the lightest experts share one band.

    A long ledger is averaged over runs of rounds, so that the figure stays small.
    """
    require(ledger, Ledger, "weights", "a learner's .run or .ledger")
    if ledger.weights is None:
        raise DataError("This ledger has no weights: only Experts and Markov record them.")
    ax = axes_for(ax)
    ax.set(xlabel="round", ylabel="weight", ylim=(0, 1))
    if len(ledger) == 0:
        return ax
    edges = np.linspace(0, len(ledger), min(len(ledger), _MOST_POINTS) + 1).round().astype(int)
    bands = np.add.reduceat(ledger.weights, edges[:-1]).T / np.diff(edges)
    labels = [str(name) for name in ledger.names or (f"expert {k}" for k in range(len(bands)))]
    colors = [f"C{k}" for k in range(min(len(bands), _MOST_BANDS))]
    if len(bands) > _MOST_BANDS:
        kept = np.sort(np.argsort(-bands.sum(1), kind="stable")[: _MOST_BANDS - 1])
        labels = [*(labels[k] for k in kept), f"{len(bands) - len(kept)} others"]
        bands = np.vstack([bands[kept], np.delete(bands, kept, axis=0).sum(0)])
        colors[-1] = "0.85"
    steps = np.column_stack([bands, bands[:, -1]])
    areas = ax.stackplot(edges, steps, step="post", colors=colors, linewidth=0)
    ax.set_xlim(0, len(ledger))
    legend(ax, areas, labels, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax
