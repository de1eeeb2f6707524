"""Run a bound model on traced arrays, and find out its structure."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from vovkjax.models import sites
from vovkjax.models.bound import Bound
from vovkjax.models.run import Run
from vovkjax.target.structure import Structure
from vovkjax.target.survey import survey

WEIGHT = "vovkjax weight"
"""A column of this name is not passed to the model. It multiplies each row's losses."""

PENALTY = "vovkjax penalty"
"""Nor is one of this name. Each row's loss gains that multiple of minus the log prior density."""


def as_integers(rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The float columns that hold only whole numbers, as integers."""
    return {
        name: column.astype(np.int64)
        for name, column in rows.items()
        if column.dtype.kind == "f" and np.all((column == column.round()) & (abs(column) < 2**31))
    }


def traced_arrays(bound: Bound, baked: frozenset[str]) -> dict[str, np.ndarray]:
    return {k: v for k, v in {**bound.rows, **bound.constants}.items() if k not in baked}


def execute(bound: Bound, baked: frozenset[str], arrays: Any, **start: Any) -> Run:
    """Run the model on traced ``arrays``; ``start`` says at which parameters."""
    fixed = {k: v for k, v in {**bound.rows, **bound.constants}.items() if k in baked}
    given = {name: array for name, array in arrays.items() if name not in (WEIGHT, PENALTY)}
    model = partial(bound.fn, **given, **fixed, **bound.static)
    run = sites.run(model, factors=bound.factors, **start)
    run = run.weighted(arrays[WEIGHT]) if WEIGHT in arrays else run
    return run.penalised(PENALTY, arrays[PENALTY]) if PENALTY in arrays else run


def structure_of(bound: Bound, loss: Any, baked: frozenset[str]) -> Structure:
    given = {*bound.rows, *bound.constants, *bound.static}
    parameters = inspect.signature(bound.fn).parameters
    return survey(
        lambda z, arrays: execute(bound, baked, arrays, z=z),
        traced_arrays(bound, baked),
        loss,
        n=bound.n,
        rows=sorted(bound.rows),
        absent=[k for k, p in parameters.items() if p.default is None and k not in given],
    )
