"""Read what experts said, from arrays, frames and mappings, and line it up with earlier rounds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vovkjax import scores
from vovkjax.errors import DataError
from vovkjax.models import columns
from vovkjax.online.settings import Kind, Settings, by_name

TOLERANCE = 1e-5  # probabilities from float32 pass; those rounded to a few decimals may not


class Layout(NamedTuple):
    """The form of a learner's advice, which its first round fixes."""

    kind: Kind
    experts: int
    entries: int
    flat: bool  # one number per forecast: a point, or the probability of the second of two classes
    names: tuple[Any, ...] | None


class Advice(NamedTuple):
    values: np.ndarray  # rounds × experts × entries, with NaN for an absent expert
    layout: Layout
    single: bool  # given as one round, with no axis of rounds


def read(advice: Any, settings: Settings, known: Layout | None, y: np.ndarray | None) -> Advice:
    """The advice for the outcomes ``y``, whose shape tells one round from many."""
    cells, names, by_expert = _cells(advice)
    cells = np.atleast_1d(cells)
    if columns.is_frame(advice):
        single = False
    elif y is None:
        # A slice advice[t : t + 1] is likelier than a lone expert.
        single = _looks_single(cells, by_expert, settings, known, by_expert or len(cells) > 1)
    else:
        single = y.ndim == 0 and cells.ndim < 3 or len(y.flat) == 1 and cells.ndim == 1
        # One row may be a slice advice[t : t + 1], or a lone expert's probabilities.
        if single and cells.ndim == 2 and cells.shape[by_expert] == 1:
            single = _looks_single(cells, by_expert, settings, known, True)
    if single:
        cells = cells[None]
    elif cells.ndim == 1 and y is not None and len(cells) == y.size and not _several(known):
        cells, names = cells[:, None], None
    elif by_expert and cells.ndim > 1:
        cells = cells.swapaxes(0, 1)
    kind = settings.kind or ("points" if cells.ndim == 2 else "classes")
    shapes = {"points": (2,), "classes": (2, 3), "grid": (3,)}[kind]
    if cells.ndim not in shapes or 0 in cells.shape[1:] or cells.shape[2:] == (1,):
        wanted = {"points": "", "classes": " (× classes, if more than two)", "grid": " × grid"}
        raise DataError(
            f"For {settings.score.name}, advice is rounds × experts{wanted[kind]} with an outcome "
            f"per round, or one such round with one outcome. Got shape {cells.shape[single:]}."
        )
    values, flat = _forecasts(cells, names, kind, settings)
    layout = Layout(kind, values.shape[1], values.shape[2], flat, names)
    if known is None:
        _check_options(layout, settings)
        return Advice(values, layout._replace(names=names or settings.names), single)
    if names is not None and known.names is not None and names != known.names:
        values = values[:, positions(known.names, names, "The advice")]
    if layout[:3] != known[:3]:
        raise DataError(
            f"The advice is {layout.experts} experts × {layout.entries}, where earlier rounds had "
            f"{known.experts} × {known.entries}. Give NaN for an absent expert."
        )
    return Advice(values, layout._replace(names=known.names or names), single)


def positions(wanted: tuple[Any, ...], given: tuple[Any, ...], what: str) -> list[int]:
    """Where each wanted expert is among those given, which must be the same experts."""
    place = {name: i for i, name in enumerate(given)}
    if place.keys() != set(wanted):
        missing, extra = (
            [n for n in wanted if n not in place],
            [n for n in given if n not in wanted],
        )
        faults = [f"lacks {missing}"] * bool(missing) + [f"has no use for {extra}"] * bool(extra)
        raise DataError(
            f"{what} {' and '.join(faults)}. Name the same experts throughout, with NaN as the "
            "advice of one who is absent or has not yet joined."
        )
    return [place[name] for name in wanted]


def _several(known: Layout | None) -> bool:
    return known is not None and known.experts > 1


def _cells(advice: Any) -> tuple[np.ndarray, tuple[Any, ...] | None, bool]:
    """The advice as an array, the experts' names, and whether they are its first axis."""
    if isinstance(advice, np.ndarray):
        return columns.cells("advice", advice), None, False
    if isinstance(advice, list) and advice and all(isinstance(row, Mapping) for row in advice):
        first = tuple(advice[0])
        for row in advice:
            positions(first, tuple(row), "A round of advice")
        advice = {name: [row[name] for row in advice] for name in first}
    by_expert = False
    if columns.is_frame(advice):
        names, cells = tuple(advice.columns), columns.cells("advice", advice)
    elif named := by_name(advice):
        names, by_expert = named[0], True
        cells = _stacked(named[1])
    else:
        return _stacked(advice), None, False
    if len(set(names)) < len(names):
        raise DataError(f"Several experts have the same name, in {list(names)}. Rename them.")
    return cells, names, by_expert


def _stacked(entries: Any) -> np.ndarray:
    """An array from nested lists, in which a lone None or NaN may stand for a whole forecast."""
    if isinstance(entries, list | tuple):
        shape = next((np.shape(e) for e in entries[:1000] if columns.is_array(e)), None)
        if shape is not None:
            gone = np.full(shape, np.nan)
            entries = [gone if e is None or isinstance(e, float) and e != e else e for e in entries]
    return columns.cells("advice", entries)


def _looks_single(
    cells: np.ndarray, by_expert: bool, settings: Settings, known: Layout | None, plausible: bool
) -> bool:
    """Whether advice is one round. Only for a matrix of probabilities can shapes fail to tell."""
    kind = known.kind if known else settings.kind
    if cells.ndim != 2 or kind != "classes":
        return cells.ndim < 2 or cells.ndim == 2 and kind == "grid"
    count = known.experts if known else None if settings.prior is None else len(settings.prior)
    entries = known.entries if known else len(settings.classes) if settings.classes else None
    as_table = count in (None, cells.shape[0]) and entries in (None, cells.shape[1])
    as_rounds = count in (None, cells.shape[not by_expert])
    if cells.dtype == object and columns.has_text(cells):
        return False
    if as_table != as_rounds:
        return as_table
    if known and settings.score != scores.zero_one:
        return not known.flat
    sums = columns.numbers("advice", cells).sum(1)
    return plausible and not (np.abs(sums - 1) > TOLERANCE).any()


def _forecasts(
    cells: np.ndarray, names: tuple[Any, ...] | None, kind: Kind, settings: Settings
) -> tuple[np.ndarray, bool]:
    """The cells as rounds × experts × entries, and whether one number made each forecast."""
    classes = settings.classes or (0, 1)
    if settings.score == scores.zero_one and cells.ndim == 2 and classes != (0, 1):
        return _votes(cells, classes), len(classes) == 2
    if cells.dtype != np.float64:
        cells = _numbers(cells, names)
    if cells.ndim == 3:
        return cells, False
    if kind == "points":
        return cells[..., None], True
    second = np.where(np.isinf(cells), cells, cells.clip(0, 1)) if settings.bounds else cells
    return np.stack([1 - second, second], axis=-1), True


def _numbers(cells: np.ndarray, names: tuple[Any, ...] | None) -> np.ndarray:
    if cells.dtype != object or names is None:
        return columns.numbers("advice", cells, copy=False).astype(float, copy=False)
    parts = [columns.numbers(name, cells[:, k]) for k, name in enumerate(names)]
    return np.stack(parts, axis=1, dtype=float)


def _votes(cells: np.ndarray, classes: tuple[Any, ...]) -> np.ndarray:
    """Labels as one-hot forecasts."""
    place = {label: code for code, label in enumerate(classes)}
    gone = len(classes)
    found = [gone if columns._is_missing(cell) else place.get(cell, -1) for cell in cells.flat]
    codes = np.reshape(found, cells.shape).astype(int)
    columns.refuse("advice", cells, codes < 0, f"A vote must be one of {list(classes)}.")
    return np.vstack([np.eye(gone), np.full(gone, np.nan)])[codes]


def _check_options(layout: Layout, settings: Settings) -> None:
    named = layout.names is not None and settings.names is not None
    for option, given, needed, what in (
        ("prior", None if named else settings.prior, layout.experts, "experts"),
        ("classes", settings.classes, layout.entries, "classes"),
        ("grid", settings.grid, layout.entries, "grid points"),
    ):
        if given is not None and len(given) != needed:
            raise DataError(f"The advice has {needed} {what}, but {option} has {len(given)}.")
