"""What the figures share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_for(ax: Axes | None) -> Axes:
    return panels(ax, 1, (6.4, 4.2))[0]


def panels(ax: Any, count: int, size: tuple[float, float] = (3.2, 2.4)) -> np.ndarray:
    """The caller's Axes as a flat array, or a new figure with this many."""
    if ax is not None:
        if len(given := np.ravel(ax)) < count:
            raise ValueError(f"The figure needs {count} Axes, and ax holds {len(given)}.")
        return given[:count]
    import matplotlib.pyplot as plt

    columns = min(count, 3)
    rows = -(-count // columns)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, i + 1) for i in range(count)])


def legend(ax: Axes, artists: Sequence[Any], labels: Sequence[str], **placing: Any) -> None:
    """A legend of literal text. Matplotlib would hide "_name" and typeset "$name$"."""
    for artist, label in zip(artists, labels, strict=True):
        artist.set_label(label)
    # What an earlier call drew on the same axes stays in the legend.
    earlier = [a for a in ax.get_legend_handles_labels()[0] if a not in artists]
    shown = [*earlier, *artists]
    box = ax.legend(shown, ["label"] * len(shown), frameon=False, **placing)
    for text, artist in zip(box.get_texts(), shown, strict=True):
        text.set(text=artist.get_label(), parse_math=False, usetex=False)
