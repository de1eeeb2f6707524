"""The model's forecasts for new rows, one for each draw."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, cast

import jax
import numpy as np
import numpyro.distributions as dist

from vovkjax import memory
from vovkjax.errors import ModelError
from vovkjax.models.columns import refuse
from vovkjax.models.glm import GLM
from vovkjax.models.run import Run
from vovkjax.scores import unwrap
from vovkjax.target import views
from vovkjax.target.checks import check_indices
from vovkjax.target.devices import Devices, fill, platform, precision
from vovkjax.target.eager import eager, widest
from vovkjax.target.execution import as_integers
from vovkjax.target.flow import AFFINE, CONSTANT, Findings, Flow, follow
from vovkjax.target.losses import by_row
from vovkjax.target.programs import Program
from vovkjax.target.structure import Structure
from vovkjax.target.target import FACTORISING, Target

_PASSES = 12  # NumPy runs a forecast that takes no more passes over its draws × rows, …
_SMALL = 2**16  # … and any that has no more of them than this
_LARGE = 2**24  # draws × rows of a whole prediction that repay compiling for an accelerator


def _is_glm(target: Target) -> bool:
    """A glm's function reads no globals, and treats each row of its design matrix alone."""
    return getattr(target.bound.fn, "__module__", None) == GLM.__module__


def why_rows_interact(target: Target, z: np.ndarray) -> str | None:
    """None if every row has its own forecast; otherwise the evidence that it has not.

    The test is numerical: at the points ``z``, shuffled subsets of the rows must keep their
    losses, and the prior must not change.
    """
    if target.layout:  # Only rows that have passed this test are divided.
        return None
    n = target.bound.n
    if n is None:
        return "it takes no rows"
    if target.baked & set(target.bound.rows):
        return (
            "it calls NumPy or Python on the values of its columns (use jax.numpy, and pass "
            "sizes, such as a number of groups, as integers)"
        )
    if stray := target.structure.stray:
        return (
            f"site {stray[0]!r} does not have one loss for each of the {n} rows (if it is meant to "
            "be a fixed parameter, use handlers.substitute and not handlers.condition)"
        )
    if _is_glm(target):
        return None
    return _on_subsets(target, target.surrogate(), z)  # A bounded loss may hide a change.


def why_losses_interact(target: Target, z: np.ndarray) -> str | None:
    """:func:`why_rows_interact`, for a job that also needs each row's loss to be its own."""
    if why := why_rows_interact(target, z):
        return why
    if target.structure.prior_columns:
        return "its prior depends on the rows"
    if not target.layout and not all(score.built_in for score in target.scores.values()):
        return _on_subsets(target, target, z)
    return None


def _on_subsets(target: Target, whole: Target, z: np.ndarray) -> str | None:
    n, rng = target.structure.terms, np.random.default_rng(0)
    # A row paired with itself has its own mean, maximum and rank, which a larger subset may not.
    subsets = [np.array([i, i]) for i in rng.permutation(n)[:4]]
    subsets += [rng.permutation(n)[: min(n // 2, 64)]] * (n > 3)
    at_points, known = [_entries(whole, point) for point in z], target.structure.subsets
    for index, (point, expected) in zip(subsets, cycle(zip(z, at_points, strict=True))):
        try:
            if len(index) not in known:
                known[len(index)] = target.subset(index).structure
            rows = {name: column[index] for name, column in target.bound.rows.items()}
            part = replace(whole.with_values(rows), structure=known[len(index)])
        except (TypeError, ValueError, IndexError) as error:
            return f"it fails on a subset of its rows ({str(error).splitlines()[0].rstrip('.')})"
        if part.structure.shapes != whole.structure.shapes:
            return "it has a latent variable for each row"
        if part.structure.terms != len(index):
            return "its number of losses does not follow the number of rows"
        found = _entries(part, point)
        if not _same(*(list(entries["priors"].values()) for entries in (found, expected))):
            return "its prior depends on the rows"
        losses = by_row(found["losses"], len(index), np)
        if not _same(losses, by_row(expected["losses"], n, np)[index]):
            return "a row's loss depends on other rows, as with lags, or a mean over all of them"
    return None


def _entries(target: Target, z: np.ndarray) -> dict[str, Any]:
    """``target.entries``, which is needed too few times here to be worth compiling."""
    direct = target.dtype is np.float64 and eager(target.program(views.entries))
    return direct(np.asarray(z, float), target.host_arrays) if direct else target.entries(z)


def require_separate_rows(target: Target, z: np.ndarray, job: str, remedy: str = "") -> None:
    """Refuse ``job``, such as "Calibration", for a model whose rows interact."""
    if why := why_losses_interact(target, z):
        raise ModelError(
            f"{job} needs rows that do not interact, and this model's do, because {why}. Compute "
            f"lags and scalings in the data{remedy}."
        )


def _same(a: Any, b: Any) -> bool:
    return np.allclose(a, b, rtol=1e-7, atol=1e-9, equal_nan=True)


@dataclass(frozen=True)
class Forecast:
    """The view that gives one site's distribution. A deterministic site is a point forecast."""

    site: str

    def __call__(self, target: Target, run: Run) -> dist.Distribution:
        if self.site in run.deterministic:
            return dist.Delta(run.deterministic[self.site])
        outcome = run.outcomes[self.site]
        base = unwrap(outcome.distribution)[0]
        assert outcome.y is not None
        full = jax.numpy.broadcast_shapes(outcome.y.shape, base.shape())
        batch = full[: len(full) - base.event_dim]
        return base if base.batch_shape == batch else _broadcast(base, batch)


def _broadcast(base: dist.Distribution, batch: tuple[int, ...]) -> dist.Distribution:
    """A distribution that is the same for all rows, with a batch shape that says so."""
    copy = jax.tree.map(lambda leaf: leaf, base)
    copy._batch_shape = batch
    return copy


class Forecasts:
    """One site's distribution under each draw ``z``, for blocks of new rows.

    The model is traced once for each shape of block, after a check that it is still as it was
    fitted. The program stays with the fitted structure, where no later change can reach it.

    Attributes:
        devices: those of this process among which blocks are dealt out. By default the fit's,
            and empty if it had none.
        accelerated: whether the prediction is large enough for an accelerator, and has one.
    """

    def __init__(
        self,
        target: Target,
        z: np.ndarray,
        new: Any,
        site: str | None,
        devices: Devices | None = None,
    ) -> None:
        structure = target.structure
        per_row = [name for name in structure.needs if name not in structure.deterministic]
        if site is None and len(structure.observed) == 1:
            site = structure.observed[0]
        if site not in per_row:
            raise ModelError(
                f"Say which site to predict: site= takes one of {per_row}."
                if per_row
                else "The model states its losses itself and forecasts nothing. Record a "
                "forecast with numpyro.deterministic, and pass its name as site=."
            )
        assert site is not None
        self.site, self.size, self._target = site, len(z), target
        self._z = np.asarray(z, float)
        self._new, self.rows = target.bound.encode(new, structure.needs[site])
        for name, column in self._new.items():  # as in fitting, an index may come as floats
            if target.bound.rows[name].dtype.kind == "i" and name in structure.indexes:
                why = "The model uses this column as an index, so it needs whole numbers."
                if name in structure.verbatim_indexes:
                    refuse(name, column, column != column.round(), why)
                elif name not in structure.observed:  # g - 1 would wrap round to the last level
                    least = target.bound.rows[name].min()
                    why = f"It gives an index, and no fitted level is below {least}."
                    refuse(name, column, column < least, why)
                self._new |= as_integers({name: column})
        devices = devices or target.devices
        self.devices = tuple(devices.local.mesh(np.float64).devices.flat) if devices else ()
        # Forecasts are in float64, which a TPU leaves to its host.
        self.accelerated = fill() > 1 and platform() != "tpu" and len(z) * self.rows >= _LARGE
        self._layout = tuple((k, v.dtype, v.shape[1:]) for k, v in self._new.items())
        self._constants = {
            k: v for k, v in target.host_arrays.items() if k not in target.bound.rows
        }
        self.shape: tuple[int, ...] = self._single(1).shapes.shape()[1:]
        if structure.indexes:
            self._check_indices()

    def _rows(self, index: np.ndarray) -> dict[str, np.ndarray]:
        """Some new rows. A training row fills the columns that play no part."""
        run = len(index) == 1 or (np.diff(index) == 1).all()  # which needs no copy
        rows = slice(index[0], index[-1] + 1) if run else index
        return {
            name: self._new[name][rows] if name in self._new else column[:1].repeat(len(index), 0)
            for name, column in self._target.bound.rows.items()
        }

    def _require_unchanged(self) -> None:
        if not _is_glm(self._target):
            self._target.require_unchanged()

    def _check_indices(self) -> None:
        target, most = self._target, max(memory.BLOCK // (8 * max(self.inputs, 32)), 1)
        length = min(1 << max(self.rows - 1, 1).bit_length(), most)
        known, key = cast(dict[Hashable, Structure], target.structure.subsets), self._key(length)
        for start in range(0, self.rows, length):
            rows = self._rows(np.arange(start, start + length) % self.rows)
            part = replace(target.with_values(rows), dtype=np.float64)
            if key not in known:
                self._require_unchanged()
            structure = known.get(key) or target.with_rows(rows).structure
            check_indices(replace(part, structure=structure), self._z[0], self._new)
            known[key] = structure  # It now holds the program of that check.

    def _key(self, *rest: Hashable) -> Hashable:
        return Forecasts, self.site, self._layout, self._target.decentred, self._target.own, *rest

    def _single(self, length: int) -> Program:
        """One draw's forecast for this many rows."""
        target, key = self._target, self._key(length)
        if key not in target.structure.programs:
            self._require_unchanged()  # Results are computed lazily, perhaps long after the call.
            part = target.with_values(self._rows(np.zeros(length, int)))
            part = replace(part, dtype=np.float64, structure=replace(target.structure, programs={}))
            target.structure.programs[key] = part.program(Forecast(self.site))
        return target.structure.programs[key]

    def block(self, index: np.ndarray) -> dist.Distribution:
        """The distributions for these rows, with a leading axis of draws on every leaf."""
        structure, single = self._target.structure, self._single(len(index))
        arguments = self._z, self._rows(index) | self._constants
        entries = self.size * len(index)
        if (len(index) == 1 or not self.accelerated) and eager(single):
            key = self._key(len(index), self.size)
            if key not in structure.programs:
                with precision(np.float64):
                    structure.programs[key] = Program(jax.vmap(single, (0, None)), *arguments)
            direct = eager(structure.programs[key])
            if direct and (entries <= _SMALL or sum(n >= entries for n in direct.sizes) <= _PASSES):
                return direct(*arguments)
        stacked = single.compiled("batch", lambda: jax.vmap(single, (0, None)))
        with FACTORISING if structure.factorises else nullcontext(), precision(np.float64):
            return jax.block_until_ready(stacked(*arguments))

    def at(self, z: np.ndarray) -> Forecasts:
        """The same rows under other points, for work that is done on the host."""
        other = copy.copy(self)
        other._z, other.size, other.accelerated = z, len(z), False
        return other

    @property
    def points(self) -> np.ndarray:
        return self._z

    @property
    def inputs(self) -> int:
        """The numbers that the model reads for one row."""
        return sum(math.prod(column.shape[1:]) for column in self._target.bound.rows.values())

    @property
    def width(self) -> int:
        """The most numbers that the model makes for one draw and row, as in a hidden layer."""
        program, rows = self._single(1), self._target.bound.rows
        if "width" not in vars(program):
            arrays = (frozenset({"rows"} if name in rows else ()) for name in self._names)
            vars(program)["width"] = widest(program.jaxpr, [frozenset({"draws"}), *arrays])
        return vars(program)["width"]

    @property
    def _names(self) -> list[str]:
        """The arrays that a program takes after ``z``."""
        return sorted({*self._target.bound.rows, *self._constants})

    @property
    def linear(self) -> bool:
        """Whether the forecast is a point that is affine in ``z``, or such a point plus Normal
        noise that is the same for all rows."""
        program = self._single(1)
        if type(program.shapes) not in (dist.Normal, dist.Delta):
            return False
        if "linear" not in vars(program):
            inputs = [Flow(AFFINE), *(Flow(CONSTANT, frozenset({name})) for name in self._names)]
            flows = follow(program.jaxpr, inputs, Findings())
            d = jax.tree.unflatten(jax.tree.structure(program.shapes), flows)
            centre, noise = (d.loc, d.scale) if type(d) is dist.Normal else (d.v, Flow())
            varying = noise.columns & set(self._target.bound.rows)
            vars(program)["linear"] = centre.form in (AFFINE, CONSTANT) and not varying
        return vars(program)["linear"]
