"""Join a model to the start of a stream, which may be one row and may lack its outcomes."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import Predictive

from vovkjax.errors import DataError
from vovkjax.models import columns, sites
from vovkjax.models.bound import Bound, require_unfitted
from vovkjax.models.columns import Table
from vovkjax.models.formula import Factor, parse
from vovkjax.models.glm import GLM
from vovkjax.models.model import Model

_COPIES = 8
_DECLARE = "Give it a categorical dtype that lists every level"


def bind(model: Model, data: Any) -> Bound:
    """The model joined to rows of which the first is the first of ``data``."""
    if not isinstance(model, GLM):
        return model.bind(data)
    table = Table(data)
    terms = model._terms(table)
    factors = {f: names for part in terms.values() for t, names in part.items() for f in t.factors}
    used = {name: table[name] for names in factors.values() for name in names}
    if not all(map(columns.is_array, used.values())):
        return model.bind(data)
    table.height(used)
    for term in terms["X"]:
        for factor in term.factors:
            _require_levels(factor, table)
    labelled = {name for factor in factors for name in factor.labelled}
    computed = {name for f in factors if not f.column for name in f.values} - labelled
    inputs = {name for names in terms["X"].values() for name in names}
    declared = [columns.declared_levels(table[name]) for name in inputs]
    bound = None
    if computed or any(levels is not None for levels in declared):
        more = max([_COPIES, *(len(levels) for levels in declared if levels is not None)])
        used |= {model.groups: table[model.groups]} if model.groups else {}
        for step in (0.01, -0.01, 0):  # A step may leave the domain of a term.
            with suppress(DataError):
                bound = model.bind(
                    {
                        k: _extended(k, used[k], more, step * (k in computed))
                        for k in _ordered(table, used)
                    }
                )
                break
    bound = bound or model.bind(data)
    require_unfitted(bound, "Online learning", "Or start from a posterior fitted to earlier rows.")
    return bound


def _ordered(table: Table, used: dict[str, Any]) -> list[str]:
    """A ``.`` in a formula takes the columns in the data's order."""
    return [name for name in table.names if name in used]


def _require_levels(factor: Factor, table: Table) -> None:
    """With one level a factor has no coefficient, so no later level could be learnt."""
    name = factor.column
    if name is None or "levels" in factor.expr or columns.declared_levels(table[name]) is not None:
        return
    if factor.labelled or columns.has_text(columns.cells(name, table[name])):
        levels = columns.levels_of(name, table[name])
        if len(levels) == 1 and (factor.labelled or not columns.reads_as_number(levels[0])):
            raise DataError(
                f"The first rows fix the levels of column {name!r}, and they have only "
                f"{levels.item(0)!r}. {_DECLARE}, or write C({name}, levels=[...])."
            )


def _extended(name: str, column: Any, more: int, step: float) -> Any:
    """The column, then ``more`` rows with every declared level, or with its first value varied.

    One row cannot show that a term such as ``center(x)`` is fitted to the data, and these can.
    """
    import pandas as pd

    levels = columns.declared_levels(column)
    if levels is not None:
        codes = np.append(columns.codes(name, column, levels), np.arange(more) % len(levels))
        return pd.Categorical.from_codes(codes, levels, getattr(column.dtype, "ordered", True))
    values = columns.cells(name, column)
    extra = np.repeat(values[:1], more, axis=0)
    if step and values.dtype.kind in "iuf":
        steps = step * np.arange(1, more + 1).reshape(-1, *[1] * (values.ndim - 1)) / more
        extra = extra + steps * np.where(extra == 0, 1, np.abs(extra))
    return np.concatenate([values, extra])


def with_outcomes(model: Model, new: Any) -> dict[str, Any]:
    """``new`` with stand-ins for the outcomes that it lacks, so that the model can be traced."""
    table = Table(new)
    data = {name: table[name] for name in table.names}
    n = table.height({}) if any(map(columns.is_array, data.values())) or len(table.names) else 1
    if isinstance(model, GLM):
        outcome = parse(model.formula)[0].factors[0]
        absent = [name for name in outcome.columns(data, model._scope) if name not in data]
        if absent and model.family == "categorical":
            raise DataError(
                f"The classes are not known yet. Include column {absent[0]!r}, whose values are "
                f"not used. {_DECLARE}."
            )
        return data | {name: np.ones(n, int) for name in absent}
    parameters = inspect.signature(model.fn).parameters
    absent = [
        name
        for name, required in model._arguments.named.items()
        if (required or name in parameters and parameters[name].default is None)
        and name not in {*data, *model.constants, *model._arguments.preset}
    ]
    if not absent:
        return data
    bound = model.bind(data | dict.fromkeys(absent))
    return data | _simulated(bound, absent, n)


def _simulated(bound: Bound, absent: list[str], n: int) -> dict[str, np.ndarray]:
    """For each argument that is an outcome, a draw of the site that it makes observed."""
    key, arguments = jax.random.key(0), {**bound.rows, **bound.constants, **bound.static}
    try:
        drawn = Predictive(bound.fn, num_samples=1)(key, **arguments)
    except (TypeError, AttributeError, ValueError):  # It computes with its outcomes.
        return {name: np.ones(n) for name in absent}
    # Parameters drawn from a vague prior give outcomes that overflow.
    drawn = {site: np.nan_to_num(value[0], posinf=1, neginf=1) for site, value in drawn.items()}
    found: dict[str, np.ndarray] = {}
    for name in absent:
        for site in sorted(drawn, key=lambda site: site != name):
            value = drawn[site] if bound.rows else np.repeat(np.atleast_1d(drawn[site])[:1], n, 0)
            if value.shape[:1] == (n,) or value.ndim == 0:
                value = np.broadcast_to(value, (n, *value.shape[1:]))
                if _observes(replace(bound, static={**arguments, name: value}), site):
                    found[name] = value
                    break
    return found


def _observes(bound: Bound, site: str) -> bool:
    """Whether the site observes one of the arguments, all of which are in ``static``."""
    from numpyro.handlers import seed

    # The stand-in may have the wrong shape or type, and an argument that rejects it is no outcome.
    with suppress(Exception):
        model = seed(partial(bound.fn, **bound.static), 0)
        return site in sites.divert(model, bound.factors)[1]
    return False
