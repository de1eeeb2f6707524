"""Figures of a posterior beside its Gaussian, and of the choice of eta."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from vovkjax.laplace import Check, Curve
from vovkjax.plots.axes import LITERAL, axes_for, legend, panels, plain_ticks, require
from vovkjax.results.calibration import Calibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 9


def _chosen(check: Check, names: str | Sequence[str] | None) -> list[int]:
    """The named parameters, or else those that depart most."""
    if names is None:
        return sorted(np.argsort(-check._marginals.sizes.sum(axis=1), kind="stable")[:_SHOWN])
    chosen = []
    for name in [names] if isinstance(names, str) else names:
        found = [i for i, own in enumerate(check.names) if name in (own, own.split("[")[0])]
        if not found:
            raise ValueError(f"There is no parameter {name!r} among {', '.join(check.names)}.")
        chosen += found
    if not chosen:
        raise ValueError("names is empty. Leave it out to see the parameters that depart most.")
    return chosen


def marginals(check: Check, names: str | Sequence[str] | None = None, *, ax: Any = None) -> Any:
    """A histogram of each parameter's draws under the Gaussian's density, and the sandwich's.

    ``names`` picks sites or entries; by default, the nine that depart most. ``ax`` holds an Axes
    for each parameter. Returns them as an array.
    """
    require(check, Check, "marginals", "vj.laplace.check(post)")
    q, chosen = check._q, _chosen(check, names)
    axes = panels(ax, len(chosen))
    for axis, i in zip(axes, chosen, strict=True):
        x, mean, sd = check._draws[..., i].ravel(), q.mean[i], q.cov[i, i] ** 0.5
        low, high = np.quantile(x, [0.002, 0.998])
        sandwich = check._spreads.sandwich[i]
        reach = np.fmax(3.5 * sd, 2.5 * sandwich)
        counts, edges = np.histogram(x, 40, (low, high))
        density = counts / len(x) / np.diff(edges)
        axis.stairs(density, edges, fill=True, color="0.8", label="posterior")
        grid = np.linspace(min(low, mean - reach), max(high, mean + reach), 400)
        for label, scale, style in (("Gaussian", sd, "C0-"), ("sandwich", sandwich, "C1--")):
            if scale > 0:
                bell = np.exp(-(((grid - mean) / scale) ** 2) / 2) / (scale * np.sqrt(2 * np.pi))
                axis.plot(grid, bell, style, label=label)
        axis.set_xlabel(check.names[i], **LITERAL)
        axis.locator_params(axis="x", nbins=4)
        axis.set_yticks([])
        axis.set_ylim(0, 1.35 * axis.dataLim.ymax)  # room for the legend
    axes[0].legend(fontsize="small", frameon=False, loc="upper center", ncols=2)
    return axes


def quantiles(
    check: Check, names: str | Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Each parameter's quantiles against the Gaussian's, both in the Gaussian's sds."""
    require(check, Check, "quantiles", "vj.laplace.check(post)")
    q, chosen, ax = check._q, _chosen(check, names), axes_for(ax)
    levels = np.linspace(0.005, 0.995, 199)
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--")
    lines = []
    for i in chosen:
        found = (np.quantile(check._draws[..., i], levels) - q.mean[i]) / q.cov[i, i] ** 0.5
        lines += ax.plot(ndtri(levels), found)
    ax.set(xlabel="Gaussian quantile (sd)", ylabel="posterior quantile (sd)")
    legend(ax, lines, [check.names[i] for i in chosen])
    return ax


def distance(curve: Curve, *, ax: Axes | None = None) -> Axes:
    """Total variation against the number of rows, with two standard errors and the slope −½."""
    require(curve, Curve, "distance", "vj.laplace.curve(model, data)")
    known = curve.tv > 0
    sizes, tv = curve.sizes[known], curve.tv[known]
    if not known.any():
        raise ValueError("No size has a distance to draw. The curve's .checks say why.")
    ax = axes_for(ax)
    label = "measured" if np.isnan(curve.rate) else f"measured: rate {curve.rate:.2f}"
    label = label.replace("-", "−")
    ax.errorbar(sizes, tv, 2 * curve.tv_se[known], fmt="o-", label=label)
    height = np.exp(np.mean(np.log(tv * np.sqrt(sizes))))
    ax.plot(sizes, height / np.sqrt(sizes), "--", color="0.4", label="rate −0.5")
    ax.axhline(curve.checks[0].tolerance, color="C1", linestyle=":", label="tolerance")
    ax.set(xscale="log", yscale="log", xlabel="rows", ylabel="total variation from the Gaussian")
    ax.minorticks_off()
    ax.set_xticks(ticks := sizes[:: -(-len(sizes) // 6)], map(str, ticks))
    plain_ticks(ax.yaxis)
    ax.legend(frameon=False)
    return ax


def eta(calibration: Calibration, *, ax: Axes | None = None) -> Axes:
    """The curve behind a calibrated eta. Of many parameters, it shows those that cover least."""
    require(calibration, Calibration, "eta", "vj.calibrate, or a fit that chose its eta")
    ax, values = axes_for(ax), calibration.values
    shown = np.sort(np.argsort(values.mean(axis=0))[:_SHOWN])
    safe = calibration.method == "safebayes"
    # SafeBayes' losses span decades, and only their differences matter.
    values = values - np.nanmin(values) if safe else values
    lines = ax.plot(calibration.etas, values[:, shown], ".-")
    lines.append(ax.axvline(calibration.eta, color="0.3", linestyle=":"))
    if safe:
        ax.set(yscale="symlog", ylim=(-0.2, None))
    else:
        ax.axhline(calibration.level, color="0.6", linestyle="--")
    ax.set(xscale="log", xlabel="eta", ylabel="loss above the least" if safe else "coverage")
    plain_ticks(ax.xaxis)
    legend(ax, lines, [*(calibration.names[i] for i in shown), f"eta = {calibration.eta:.3g}"])
    return ax
