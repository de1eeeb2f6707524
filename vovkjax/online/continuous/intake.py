"""Fix how rows are read from the first ones, and read all later rows in that way.

Only the first row and the columns' categories decide anything. So it makes no difference whether
the first call brings one row or the whole stream.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vovkjax.engines.stream.history import Rows, count, take
from vovkjax.errors import DataError, ModelError
from vovkjax.models import columns
from vovkjax.models.bound import Bound
from vovkjax.models.columns import Table
from vovkjax.target.building import build
from vovkjax.target.checks import check_indices, checked
from vovkjax.target.forecast import require_separate_rows
from vovkjax.target.target import Target

_TRIAL_ROWS = 13  # a length that a model's other axes seldom have
_REMEMBERED = 2**16
_JOB = "Online learning"


@dataclass(frozen=True, eq=False)
class Intake:
    """``one`` is the problem on the first row, and ``trial`` on that row and variations of it."""

    one: Target
    trial: Target
    _valid_indices: set[tuple[Any, ...]] = field(default_factory=set)

    @classmethod
    def of(cls, bound: Bound, loss: Any) -> Intake:
        if bound.n is None:
            raise DataError(
                "The data hold no column that the model takes. A single row keeps its first "
                "axis, as in {'X': X[:1], 'y': y[:1]}."
            )
        try:
            trial = _trial(replace(bound, groups=None), loss)
        except (DataError, ModelError):
            raise
        except (TypeError, ValueError, IndexError) as error:
            if scalars := [k for k, v in bound.static.items() if isinstance(v, int | float)]:
                raise DataError(
                    f"The model fails on a part of its rows ({error}). The scalar {scalars[0]!r} "
                    "stays fixed. If it is an outcome, give every column a first axis of rows, as "
                    "in {'X': X[:1], 'y': y[:1]}. If it counts rows, use an array's shape."
                ) from error
            whole = build(bound, loss, 1.0)
            require_separate_rows(whole, _points(whole), _JOB)
            raise
        require_separate_rows(trial, _points(trial), _JOB)
        one = trial.with_rows(take(trial.bound.rows, slice(1)))
        intake = cls(one, trial)
        with suppress(DataError):  # This traces the check. Reading the row will report a failure.
            check_indices(one, _points(one)[0], one.bound.rows)
        return intake

    def read(self, data: Any) -> dict[str, np.ndarray]:
        """Whole rows. Outcomes are checked against their distribution as they are played."""
        try:
            return self.inputs(data, self.one.bound.rows)[0]
        except DataError:
            if self.one.bound.columns or not (gaps := _gaps(Table(data), self.one.bound.rows)):
                raise
        table = Table(data)
        filled = {name: table[name] for name in table.names} | {
            name: np.nan_to_num(values, posinf=0, neginf=0) for name, values in gaps.items()
        }
        return self._mended(self.inputs(filled, self.one.bound.rows)[0] | gaps)

    def inputs(self, data: Any, needed: Collection[str]) -> tuple[dict[str, np.ndarray], int]:
        """The ``needed`` columns and their number of rows."""
        rows, n = self.one.bound.encode(data, needed)
        rows = self.typed(rows)
        if self.one.structure.indexes:
            self._check_indices(rows, n)
        return rows, n

    def typed(self, rows: Rows) -> dict[str, np.ndarray]:
        """The columns in the types for which the model was traced."""
        found = {}
        for name, column in rows.items():
            dtype = self.one.bound.rows[name].dtype
            with np.errstate(invalid="ignore"):
                found[name] = column.astype(dtype)
            if column.dtype != dtype and dtype.kind != "f":
                kind = "whole numbers" if dtype.kind == "i" else "booleans, as in its first row"
                columns.refuse(name, column, found[name] != column, f"The model needs {kind}.")
        return found

    def completed(self, rows: Rows) -> dict[str, np.ndarray]:
        """One row, with the first row's values in the columns that it lacks."""
        return {**self.one.bound.rows, **rows}

    def refuse(self, rows: Rows) -> None:
        """Raise as ``fit`` would for these rows, which names the column and the row."""
        self.one.require_unchanged()
        checked(self.one.with_rows(rows))

    def _check_indices(self, rows: Rows, n: int) -> None:
        names = sorted(self.one.structure.indexes & set(rows))
        if not names:
            return
        keys = np.concatenate([rows[name].reshape(n, -1) for name in names], axis=1)
        for i in np.sort(np.unique(keys, axis=0, return_index=True)[1]) if n > 1 else [0]:
            key = (*names, keys[i].tobytes())
            if key not in self._valid_indices:
                row = self.one.with_values(self.completed(take(rows, slice(i, i + 1))))
                check_indices(row, _points(row)[0], rows)
                if len(self._valid_indices) < _REMEMBERED:
                    self._valid_indices.add(key)

    def _mended(self, rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The rows with their missing values dealt with as in ``fit``: masked, or refused."""
        self.one.require_unchanged()
        flat = [~np.isfinite(column).reshape(count(rows), -1) for column in rows.values()]
        for i in np.flatnonzero(np.concatenate(flat, axis=1).any(axis=1)):
            try:
                mended = checked(self.one.with_values(take(rows, slice(i, i + 1)))).bound.rows
            except DataError:
                self.refuse(rows)
                raise
            for name, value in mended.items():
                rows[name][i] = value[0]
        return rows


def _gaps(table: Table, layout: Rows) -> dict[str, np.ndarray]:
    """The numeric columns that have missing values."""
    found = {}
    for name, first in layout.items():
        if first.dtype.kind == "f" and name in table.names and columns.is_array(table[name]):
            with suppress(DataError):
                found[name] = columns.numbers(name, table[name])
    return {name: values for name, values in found.items() if not np.isfinite(values).all()}


def _points(target: Target) -> np.ndarray:
    return 0.3 * np.sin(np.arange(1.0, 2 * target.dim + 1)).reshape(2, -1)


def _trial(bound: Bound, loss: Any) -> Target:
    """The problem on the first row and variations of it, which show whether rows interact.

    A first row of whole numbers says nothing of later ones. So integers become floats, unless the
    model indexes with them or fails without them.
    """
    rng = np.random.default_rng(0)
    rows = {name: _varied(column[:1], rng) for name, column in bound.rows.items()}
    target = build(replace(bound, rows=_floated(rows, rows)), loss, 1.0)
    if target.baked & set(rows):
        return target
    for name, column in target.bound.rows.items():
        if column.dtype.kind == "i" and name not in target.structure.indexes:
            with suppress(TypeError, IndexError):
                target = target.with_rows(_floated(target.bound.rows, [name]))
    return target


def _floated(rows: Rows, names: Collection[str]) -> Mapping[str, np.ndarray]:
    whole = [name for name in names if rows[name].dtype.kind == "i"]
    return {**rows, **{name: rows[name].astype(np.float64) for name in whole}}


def _varied(first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The row, then values that are likely to be valid too: 0 and 1, or smaller fractions."""
    first = np.nan_to_num(first, nan=1, posinf=1, neginf=1) if first.dtype.kind == "f" else first
    shape = (_TRIAL_ROWS - 1, *first.shape[1:])
    others = np.choose(rng.integers(3, size=shape), [0, 1, first])
    if first.dtype.kind == "f":
        others = np.where(first % 1 == 0, others, first * rng.uniform(0.5, 1, shape))
    return np.concatenate([first, others.astype(first.dtype)])
