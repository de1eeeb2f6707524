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


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any]) -> None:
    """A legend whose labels stay as written, whatever dollars and underscores they hold."""
    box = ax.legend(handles, ["label"] * len(labels), fontsize="small")
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=str(label), parse_math=False)
