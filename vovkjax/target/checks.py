"""Checks of the data against the model, and of the numbers that the two produce."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import checkify

from vovkjax.errors import DataError, ModelError
from vovkjax.models.columns import refuse, refuse_nonfinite
from vovkjax.models.run import Run
from vovkjax.scores import unwrap
from vovkjax.target.programs import precision
from vovkjax.target.target import Target

_NEGLIGIBLE = 30.0  # a fall in log density beyond which no mass remains
_OVERFLOWING = 1e30  # a fall this large means that the NaN beyond it comes from overflow


def checked(target: Target) -> Target:
    """Refuse missing values, impossible outcomes and indices out of range.

    A missing value passes if a mask hides it, or if the model looks for it and imputes it. Where
    that changes no loss, a valid value takes its place, because a NaN would reach the gradient.
    """
    for name, constant in target.bound.constants.items():
        refuse(name, constant, np.isnan(constant), "Every constant needs a value.")
    z = somewhere(target)
    entries = target.entries(z)
    gaps = {
        name: bad
        for name, column in target.bound.rows.items()
        if column.dtype.kind == "f" and (bad := ~np.isfinite(column)).any()
    }
    for name, bad in gaps.items():
        column = target.bound.rows[name]
        hidden = _masked_rows(entries, len(column)).reshape(-1, *[1] * (column.ndim - 1))
        if name in target.structure.tests_for_nan or name in target.baked:
            hidden = hidden | np.isnan(column)
        refuse_nonfinite(_called(target, name), np.where(bad & hidden, 0.0, column))
    for name, bad in gaps.items():
        column = target.bound.rows[name]
        filled = np.where(bad, next(iter(column[~bad]), 1.0), column)
        mended = target.with_rows({**target.bound.rows, name: filled})
        before, after = target.losses(z), mended.losses(z)
        if np.allclose(before, after, rtol=1e-12, atol=0, equal_nan=True):
            target = mended
        elif np.any(np.isnan(before) & ~np.isnan(after)):
            refuse_nonfinite(_called(target, name), column)
    for site, seen in entries["observed"].items():
        if site not in target.structure.moving_support:
            refuse_impossible(site, _called(target, site), *seen)
    check_indices(target, z, target.bound.rows)
    return target


def refuse_impossible(site: str, column: str, *seen: np.ndarray) -> None:
    """Raise for the first outcome outside its support. ``seen`` is ``Outcome.observed()``."""
    y, mask, possible = seen
    bad = mask.astype(bool) & ~possible
    y, bad = np.broadcast_arrays(y, bad.reshape(bad.shape + (1,) * (y.ndim - possible.ndim)))
    why = f"The distribution of site {site!r} cannot produce it. Correct or mask the row."
    refuse(column, y, bad, why)


def somewhere(target: Target) -> np.ndarray:
    """An arbitrary point, away from the symmetries of the origin."""
    return 0.1 * np.sin(np.arange(1.0, target.dim + 1))


def _called(target: Target, name: str) -> str:
    return target.bound.columns.get(name, name)


def _masked_rows(entries: dict[str, Any], n: int) -> np.ndarray:
    """The rows in which some observed entry is masked."""
    masked = np.zeros(n, bool)
    for site, (_, mask, _) in entries["observed"].items():
        shape = entries["losses"][site].shape
        if shape[:1] == (n,):
            masked |= ~np.broadcast_to(mask, shape).astype(bool).reshape(n, -1).all(axis=1)
    return masked


def check_indices(target: Target, z: np.ndarray, rows: Mapping[str, np.ndarray]) -> None:
    """JAX clamps or wraps a bad index, which would give one group another's effect.

    ``rows`` are the columns to name in the message.
    """
    structure = target.structure
    if not structure.indexes and not structure.gathers:
        return
    suspects = structure.indexes | {
        k for k in target.baked & set(rows) if rows[k].dtype == np.int64
    }
    names = sorted(suspects & set(rows), key=lambda name: (name in structure.observed, name))
    columns = {name: rows[name] for name in names}
    for name in structure.verbatim_indexes & set(columns):
        why = "The model uses this column as an index, and indices start at 0."
        refuse(_called(target, name), columns[name], columns[name] < 0, why)
    program = target.program(_forecasts)
    compiled = program.compiled(
        "indices", lambda: lambda *a: checkify.checkify(program, checkify.index_checks)(*a)[0]
    )
    with precision(np.float64, on_host=target.devices is not None):
        message = compiled(z, target.arrays).get()
    if message and (found := re.search(r"index (-?\d+) .* size (\d+)", message)):
        index, size = map(int, found.groups())
        why = (
            f"The model looks up index {index} among {size} levels, which are counted from 0. "
            "A level that was absent in fitting has no fitted effect."
        )
        for name, column in columns.items():
            if name in structure.verbatim_indexes | target.baked:
                refuse(_called(target, name), column, column == index, why)
        tops = [f" Column {_called(target, k)!r} goes up to {v.max()}." for k, v in columns.items()]
        raise DataError(why + "".join(tops))


def _forecasts(target: Target, run: Run) -> Any:
    forecasts = [unwrap(outcome.distribution)[0] for outcome in run.outcomes.values()]
    return jax.tree.leaves([forecasts, run.deterministic])


def check_nan(target: Target, suspects: np.ndarray, anchor: np.ndarray, common: bool) -> None:
    """Raise where the log density is NaN at one of ``suspects``, unless that cannot matter.

    It cannot matter if the density has already vanished on the way there from ``anchor``. A NaN
    that is ``common`` under the prior is excused only by overflow.
    """
    for suspect in suspects[(np.abs(suspects) < _OVERFLOWING).all(axis=1)][:4]:
        if not _vanishes(target, anchor, suspect, _OVERFLOWING if common else _NEGLIGIBLE):
            raise undefined(target, suspect)


def _vanishes(target: Target, near: np.ndarray, far: np.ndarray, fall: float) -> bool:
    """Whether the log density falls by ``fall`` from ``near`` to the first NaN towards ``far``."""
    steps, floor, refinements = np.linspace(0, 1, 32)[:, None], None, 0
    for _ in range(40):
        points = near + steps * (far - near)
        values = target.value_and_grad(points)[0]
        floor = values[0] - fall if floor is None else floor
        first = max(int(np.isnan(values).argmax()), 1)
        if not np.isnan(values).any() or values[first - 1] < floor:
            return True
        near, far = points[first - 1 : first + 1]
        refinements += first > 1 or refinements > 0
        if refinements == 4:
            break
    return False


def undefined(target: Target, z: np.ndarray) -> ModelError:
    """The error for a point where the log density is NaN, or is infinite."""
    entries = target.entries(z)
    point = ", ".join(
        f"{name} = {np.array2string(value[0], precision=4, threshold=8)}"
        for name, value in target.constrain(z[None]).items()
        if name in target.structure.shapes
    )
    for test in (np.isnan, np.isinf):
        for kind, values in (("log prior", entries["priors"]), ("loss", entries["losses"])):
            for site, value in values.items():
                if (bad := np.atleast_1d(test(value))).any():
                    row = f" in row {np.argwhere(bad)[0][0]}" if value.ndim else ""
                    found = "NaN" if test is np.isnan else np.atleast_1d(value)[bad][0]
                    return ModelError(
                        f"The {kind} of site {site!r} is {found}{row} at {point}. Give the "
                        "parameters priors that allow only values at which it is defined."
                    )
    return ModelError(f"The log density or its gradient is not finite at {point}.")


def check_quadrature(target: Target, z: np.ndarray) -> None:
    """Refuse draws at which a loss with no closed form was not computed accurately."""
    if target.program(_errors).shapes:
        for site, error in target.evaluate(_errors, z, target.width(16)).items():
            if not target.eta * np.median(error) < 0.01:
                raise ModelError(
                    f"The {target.scores[site].name} loss of site {site!r} has no closed form, and "
                    f"its numerical error sums to {np.median(error):.2g} over the rows, which "
                    "would distort the posterior. Choose another loss or distribution."
                )


def _errors(target: Target, run: Run) -> dict[str, Array]:
    errors = {}
    for site, score in target.scores.items():
        outcome = run.outcomes[site]
        assert outcome.y is not None
        if (error := score.error(outcome.distribution, outcome.y)) is not None:
            errors[site] = (outcome.scale * error).sum()
    return errors
