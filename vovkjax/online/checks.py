"""Check the values of advice and outcomes, and say in which round one is unusable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from vovkjax import scores
from vovkjax.errors import DataError
from vovkjax.models import columns
from vovkjax.online.advice import TOLERANCE, Layout
from vovkjax.online.settings import Settings


def refuse(bad: np.ndarray, first: int, why: str | Callable[..., str]) -> None:
    """Raise for the first round where ``bad`` holds. ``why`` may be a function of that index."""
    if bad.any():
        index = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
        reason = why if isinstance(why, str) else why(*index)
        raise DataError(f"In round {first + index[0]} (counting from 0), {reason}")


def outcome_cells(y: Any) -> np.ndarray:
    """One outcome as an array of no axes, or several as a vector."""
    cells = columns.cells("y", y)
    if cells.ndim > 1 and cells.shape[1:] != (1,):
        raise DataError(f"y must hold one outcome per round, not an array of shape {cells.shape}.")
    return cells[:, 0] if cells.ndim == 2 else cells


def require_aligned(advice: Any, y: Any) -> None:
    """Rounds are matched by position, which pandas objects in different orders cannot intend."""
    if not hasattr(y, "iloc"):
        return
    for part in advice.values() if isinstance(advice, Mapping) else [advice]:
        differs = hasattr(part, "iloc") and len(part) == len(y) and not part.index.equals(y.index)
        if differs and part.index.isin(y.index).all():
            raise DataError(
                "The advice and y have the same index in different orders. Put both in the order "
                "of the rounds, as with y.loc[advice.index], or pass arrays."
            )


def real_outcomes(cells: np.ndarray, bounds: tuple[float, float] | None, first: int) -> np.ndarray:
    """The outcomes as finite numbers within the bounds."""
    y = cells
    if y.dtype != np.float64:
        if y.dtype == object:
            text = np.array([isinstance(cell, str) for cell in y], bool)
            refuse(text, first, lambda t: f"the outcome is {cells[t]!r}. A number is needed.")
        y = columns.numbers("y", y).astype(float)
    low, high = bounds or (-np.finfo(float).max, np.finfo(float).max)

    def why(t: int) -> str:
        if np.isfinite(y[t]):
            return f"the outcome {y[t]} is outside the bounds [{low}, {high}]. Widen them."
        return f"the outcome is {y[t]}. Fill in a finite value, or leave the round out."

    refuse(~((low <= y) & (y <= high)), first, why)
    return y


def classes_of(y: Any, cells: np.ndarray, entries: int, first: int) -> tuple[Any, ...]:
    """The classes that the first outcomes imply: 0, 1, …, or their labels in order."""
    levels = columns.declared_levels(y)
    if levels is None and columns.has_text(cells):
        levels = np.array(sorted({cell for cell in cells if isinstance(cell, str)}), object)
    if levels is None or set(levels.tolist()) <= set(range(entries)):
        signs = entries == 2 and cells.dtype.kind in "if" and set(np.unique(cells)) == {-1, 1}
        return (-1, 1) if signs else tuple(range(entries))
    if len(levels) != entries:
        raise DataError(
            f"From round {first}, the outcomes show the labels {levels.tolist()}, but the advice "
            f"has {entries} classes. Name them, in the order of the advice, with classes=."
        )
    return tuple(levels.tolist())


def class_codes(cells: np.ndarray, classes: tuple[Any, ...], first: int, remedy: str) -> np.ndarray:
    """Each outcome's position among the classes."""
    place = {label: code for code, label in enumerate(classes)}
    if cells.dtype == object or len(cells) < 64:
        labels = (c.tolist() if hasattr(c, "tolist") else c for c in cells.tolist())
        codes = np.array([place.get(c, -1) if isinstance(c, Hashable) else -1 for c in labels], int)
    else:
        seen, inverse = np.unique(cells, return_inverse=True)
        codes = np.array([place.get(cell, -1) for cell in seen.tolist()], int)[inverse]

    def why(t: int) -> str:
        if columns.is_missing(cells.item(t)):
            return "the outcome is missing. Fill it in, or leave the round out."
        shown = ", ".join(map(repr, classes[:12])) + ", …" * (len(classes) > 12)
        return f"the outcome {cells.item(t)!r} is not one of {shown}. {remedy}"

    refuse(codes < 0, first, why)
    return codes


def admit(
    values: np.ndarray, layout: Layout, settings: Settings, first: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Valid forecasts as entries × experts × rounds, and who is present, or None if all are.

    An absent expert gets a copy of a present one's forecast, so that no loss meets a NaN.
    """

    def blame(bad: np.ndarray, fault: str) -> None:
        def why(t: int, k: int) -> str:
            name = repr(layout.names[k]) if layout.names else k
            forecast = values[t, k, -1] if layout.flat else values[t, k]
            return f"expert {name} gives {np.array2string(forecast, threshold=12)}. {fault}"

        refuse((bad if present is None else bad & present).T, first, why)

    x, present = np.array(values.T, order="C"), None
    if not np.isfinite(x).all():
        missing = np.isnan(x)
        absent = missing.all(0)
        blame(np.isinf(x).any(0), "Advice must be finite, or NaN if the expert is absent.")
        blame(missing.any(0) & ~absent, "For an absent expert, every entry must be NaN.")
        refuse(absent.all(0), first, "every expert is absent. Leave the round out.")
        present = ~absent
        x = np.where(present, x, np.take_along_axis(x, present.argmax(0)[None, None], axis=1))
    if layout.kind == "points":
        return x.clip(*settings.bounds, out=x) if settings.bounds else x, present
    if x.min() < 0 or x.max() > 1:
        votes = " For votes on other labels, pass classes=." * (settings.score == scores.zero_one)
        outside = (np.abs(x - 0.5) > 0.5 + TOLERANCE).any(0)
        blame(outside, f"A probability lies between 0 and 1.{votes}")
        x = x.clip(0, 1)
    if layout.kind == "grid":
        rising = np.maximum.accumulate(x, axis=0)
        blame((rising - x).max(0) > TOLERANCE, "A distribution function cannot decrease.")
        return rising, present
    total = x.sum(0)
    blame(np.abs(total - 1) > TOLERANCE, "Probabilities must sum to 1: divide them by their sum.")
    if settings.score == scores.zero_one:
        return 1.0 * (np.arange(len(x))[:, None, None] == x.argmax(0)), present
    return x / total, present
