"""What the figures share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

_labelled: WeakSet[Any] = WeakSet()


def require(value: Any, kind: type, figure: str, source: str) -> None:
    if not isinstance(value, kind):
        got = "None" if value is None else type(value).__name__
        raise TypeError(f"vj.plots.{figure} takes a {kind.__name__}, from {source}; got {got}.")


def axes_for(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    if np.size(ax) != 1:
        raise ValueError(f"The figure needs one Axes, and ax holds {np.size(ax)}.")
    return panels(ax, 1, size)[0]


def panels(ax: Any, count: int, size: tuple[float, float] = (3.2, 2.4)) -> np.ndarray:
    """The caller's Axes as a flat array, or a new figure with this many."""
    if ax is not None:
        from matplotlib.axes import Axes

        for given in np.ravel(ax):
            if not isinstance(given, Axes):
                raise TypeError(f"ax must hold Matplotlib Axes; got {type(given).__name__}.")
        if np.size(ax) < count:
            raise ValueError(f"The figure needs {count} Axes, and ax holds {np.size(ax)}.")
        return np.ravel(ax)[:count]
    import matplotlib.pyplot as plt

    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def plain_ticks(axis: Axis) -> None:
    """Plain numbers on a logarithmic axis, and several of them even within one decade."""
    from matplotlib.ticker import LogLocator, NullFormatter

    decades = np.ptp(np.log10(axis.get_view_interval()))
    steps = (1, 2, 3, 5, 7) if decades < 1.2 else (1, 2, 5) if decades < 2.5 else (1,)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def legend(ax: Axes, artists: Sequence[Any], labels: Sequence[str], **placing: Any) -> None:
    """A legend of literal text. Matplotlib would hide "_name" and typeset "$name$".

    What is on the axes already stays in the legend, and the caller's own labels stay as they are.
    """
    for artist, label in zip(artists, labels, strict=True):
        artist.set_label(label)
    _labelled.update(artists)
    ours = [artist for artist in ax.get_children() if artist in _labelled]
    theirs = [artist for artist in ax.get_legend_handles_labels()[0] if artist not in ours]
    shown = [*theirs, *ours]
    box = ax.legend(shown, ["label"] * len(shown), frameon=False, **placing)
    for text, artist in zip(box.get_texts(), shown, strict=True):
        text.set(text=artist.get_label(), **(LITERAL if artist in ours else {}))
