"""The Target: a model, its data and a loss, as a log density over flat unconstrained vectors."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.models import sites
from vovkjax.models.bound import Bound
from vovkjax.models.run import Run
from vovkjax.target import views
from vovkjax.target.losses import by_row, scores_by_site
from vovkjax.target.programs import Program, in_blocks, precision
from vovkjax.target.structure import Structure
from vovkjax.target.survey import survey

WEIGHT = "vovkjax weight"
"""A column of this name is not passed to the model. It multiplies each row's losses."""

_BLOCK = 2**21  # the most losses that one compiled call holds at once
# Batched LAPACK calls wait on XLA's thread pool from inside it, so two at once can deadlock.
_FACTORISING = threading.Lock()
_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
)

View = Callable[["Target", Run], Any]
"""Picks, from one run of the model, the arrays that a program should return."""


class Operands(NamedTuple):
    """The traced inputs of a density. New values of the same shape compile nothing."""

    arrays: dict[str, Array]
    eta: Array
    offsets: Array | None


class Density(NamedTuple):
    """The unnormalised log posterior, as compiled code sees it."""

    program: Program
    operands: Operands

    def parts(self, z: Array, weights: Array | None = None) -> tuple[Array, Array]:
        """The log density of prior draws, and the log posterior with its rows weighted."""
        arrays, eta, offsets = self.operands
        log_base, log_prior, losses = self.program(z, arrays)
        if offsets is not None:
            losses = losses - offsets
        if weights is not None:
            losses = jnp.where(weights > 0, weights * losses, 0)
        return log_base, log_prior - jnp.where(eta > 0, eta * losses.sum(), 0)

    def __call__(self, z: Array, weights: Array | None = None) -> Array:
        return self.parts(z, weights)[1]


@dataclass(frozen=True, eq=False)
class Target:
    """prior × exp(−eta · summed loss). Methods take and return NumPy arrays, one row per point.

    Attributes:
        baked: the arrays whose values the model needs while it is traced. They become constants.
        decentred: the sites whose coordinates are (value − loc) / scale.
        own: whether points hold the model's own values. Outside the support, the density is not
            finite.
        offsets: losses at some central point. Subtracted before summing, they keep float32 sums
            accurate; compiled code then sees the log density less ``shift``.
    """

    bound: Bound
    loss: Any
    eta: float
    structure: Structure
    baked: frozenset[str] = frozenset()
    decentred: frozenset[str] = frozenset()
    own: bool = False
    dtype: type = np.float64
    offsets: np.ndarray | None = None
    _on_device: dict[type, dict[str, Array]] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return self.structure.dim

    @property
    def scores(self) -> dict[str, scores.Score]:
        return scores_by_site(self.loss, self.structure.observed)

    @property
    def smoothness(self) -> set[str]:
        return {score.smoothness for score in self.scores.values()}

    @property
    def is_likelihood(self) -> bool:
        """Whether the loss is a negative log likelihood, so that eta = 1 is ordinary Bayes."""
        return not self.structure.incurred and all(s == scores.log for s in self.scores.values())

    @property
    def shift(self) -> float:
        return 0.0 if self.offsets is None else -self.eta * self.offsets.sum(dtype=np.float64)

    def width(self, most: int) -> int:
        """How many points to evaluate together: a power of two that memory allows."""
        return min(max(1 << (_BLOCK // self.structure.terms).bit_length() >> 1, 8), most)

    def with_rows(self, rows: Mapping[str, np.ndarray]) -> Target:
        """The same problem on other rows, as the model function stands now."""
        bound = replace(self.bound, rows=rows)
        structure = _survey(bound, self.loss, self.baked)
        return Target(bound, self.loss, self.eta, structure, self.baked, self.decentred, self.own)

    def with_values(self, rows: Mapping[str, np.ndarray]) -> Target:
        """:meth:`with_rows` for rows of the same shapes and types, with no new trace."""
        return replace(self, bound=replace(self.bound, rows=rows), offsets=None, _on_device={})

    def require_unchanged(self) -> None:
        """For callers that run the model function again, after a fit."""
        if self.with_rows(self.bound.rows).structure.key != self.structure.key:
            raise ModelError(
                "The model or the loss has changed since it was fitted, as when a global or a loop "
                "variable that it reads has a new value. Restore that value or fit again. A value "
                "given in the data or in constants= stays with its posterior."
            )

    def subset(self, index: np.ndarray) -> Target:
        part = self.with_rows({name: column[index] for name, column in self.bound.rows.items()})
        if self.bound.groups is None:
            return part
        groups = np.unique(self.bound.groups[index], return_inverse=True)[1]
        return replace(part, bound=replace(part.bound, groups=groups))

    def head(self, count: int) -> Target:
        """The problem on the first rows alone, in arrays that keep their length and so compile
        once for all counts. Those rows are repeated to fill them, and share out their weight."""
        index = np.arange(self.structure.terms) % count
        rows = {name: column[index] for name, column in self.bound.rows.items()}
        part = self.with_rows(rows | {WEIGHT: 1 / np.bincount(index)[index]})
        groups = np.unique(self.units[index], return_inverse=True)[1]
        return replace(part, bound=replace(part.bound, groups=groups))

    @property
    def units(self) -> np.ndarray:
        """Each row's independent unit, as a code from 0."""
        groups = self.bound.groups
        return np.arange(self.structure.terms) if groups is None else groups

    @property
    def weights(self) -> np.ndarray:
        """How much each row counts."""
        return self.bound.rows.get(WEIGHT, np.ones(self.structure.terms))

    def at(self, eta: float) -> Target:
        return replace(self, eta=float(eta))

    def in_own_coordinates(self) -> Target:
        return replace(self, decentred=frozenset(), own=bool(self.structure.constrained))

    def without_decentring(self) -> Target:
        return replace(self, decentred=frozenset())

    def surrogate(self) -> Target:
        """The problem under a loss that pulls from any distance, to find starting points."""
        if all(score == scores.log for score in self.scores.values()):
            return self
        return replace(self, loss=_unbounded_loss, eta=1.0, offsets=None)

    def program(self, view: View, *, from_key: bool = False) -> Program:
        """The view as a function of (z, arrays), or of (key, arrays) at a prior draw."""
        key = (view, from_key, self.dtype, self.decentred, self.own, self.loss is _unbounded_loss)
        if key not in self.structure.programs:

            def traced(source: Array, arrays: dict[str, Array]) -> Any:
                start = {"key": jax.random.wrap_key_data(source)} if from_key else {"z": source}
                form = {"decentred": self.decentred, "own": self.own}
                return view(self, execute(self.bound, self.baked, arrays, **form, **start))

            source = np.zeros(2, np.uint32) if from_key else np.zeros(self.dim, self.dtype)
            with precision(self.dtype):
                self.structure.programs[key] = Program(traced, source, self.arrays)
        return self.structure.programs[key]

    @property
    def host_arrays(self) -> dict[str, np.ndarray]:
        return _traced(self.bound, self.baked)

    @property
    def arrays(self) -> dict[str, Array]:
        if self.dtype not in self._on_device:
            with precision(self.dtype):
                self._on_device[self.dtype] = jax.device_put(self.host_arrays)
        return self._on_device[self.dtype]

    def compile(self, fn: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        """``fn(density, *static, *arguments)``, compiled, as a function of NumPy arguments."""
        program = self.program(views.density)
        compiled = program.compiled(
            (fn, static), lambda: lambda operands, *a: fn(Density(program, operands), *static, *a)
        )
        return partial(self._call, compiled, self._operands)

    @cached_property
    def _operands(self) -> Operands:
        with precision(self.dtype):
            return Operands(self.arrays, *jax.device_put((self.dtype(self.eta), self.offsets)))

    def evaluate(self, view: View, z: np.ndarray, width: int, *, from_key: bool = False) -> Any:
        """The view at each point, stacked."""
        program = self.program(view, from_key=from_key)
        compiled = program.compiled("batch", lambda: jax.vmap(program, (0, None)))
        arrays = self.arrays
        return in_blocks(lambda block: self._call(compiled, block, arrays), width, z)

    def _call(self, compiled: Callable[..., Any], *arguments: Any) -> Any:
        # JAX rounds NumPy's float64 arguments to float32 itself where 64 bits are off.
        turn = _FACTORISING if self.structure.factorises else nullcontext()
        with turn, precision(self.dtype):
            return jax.tree.map(np.asarray, compiled(*arguments))

    def parts(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density of :meth:`prior_draws`, and the unnormalised log posterior."""
        log_base, log_density = in_blocks(self.compile(_parts), self.width(128), z)
        return log_base.astype(np.float64), log_density.astype(np.float64) + self.shift

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return self.parts(z)[1]

    def value_and_grad(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = in_blocks(self.compile(_value_and_grad), self.width(32), z)
        return values + self.shift, gradients

    def losses(self, z: np.ndarray) -> np.ndarray:
        """The losses at one point: one per row, where each row has its own."""
        return by_row(self.entries(z)["losses"], self.bound.n, np)

    def loss_matrix(self, z: np.ndarray) -> np.ndarray:
        """Points × rows. Callers keep it small."""
        return self.evaluate(views.losses, z, self.width(256))

    def entries(self, z: np.ndarray) -> dict[str, Any]:
        """Everything that :func:`views.entries` reports, at one point."""
        return jax.tree.map(lambda leaf: leaf[0], self.evaluate(views.entries, z[None], 1))

    def prior_draws(self, rng: np.random.Generator, count: int) -> np.ndarray:
        keys = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
        return self.evaluate(views.flat, keys, 256, from_key=True)

    def centred(self, z: np.ndarray) -> np.ndarray:
        """The same points in the coordinates of this target with no site decentred."""
        return self.evaluate(views.centred, z, 256)

    def own_values(self, z: np.ndarray) -> np.ndarray:
        """The same points in the coordinates of :meth:`in_own_coordinates`."""
        if self.own or not (self.structure.constrained or self.decentred):
            return z
        return self.evaluate(views.own, z, 256)

    def split(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Latent site -> its coordinates."""
        shapes = self.structure.shapes
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
        pieces = zip(shapes.items(), np.split(z, ends[:-1], axis=-1), strict=True)
        return {name: piece.reshape(z.shape[:-1] + shape) for (name, shape), piece in pieces}

    def constrain(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Site -> values, for the latent sites and the deterministic ones that are not per row."""
        structure, points = self.structure, z.reshape(-1, self.dim)
        if not (structure.constrained or structure.deterministic or self.decentred):
            return self.split(z.copy())
        width = self.width(4096) if structure.deterministic else 4096 if self.dim < 200 else 256
        values = self.evaluate(views.site_values, points, width)
        names = [*structure.shapes, *structure.deterministic]
        return {name: values[name].reshape(z.shape[:-1] + values[name].shape[1:]) for name in names}


def build(bound: Bound, loss: Any, eta: float) -> Target:
    """Trace the model with as many of its arrays traced as it allows.

    A model may index with a column that holds integers as floats, or call NumPy on its data.
    """
    baked, first = frozenset[str](), None
    while True:
        try:
            structure = _survey(bound, loss, baked)
        except (TypeError, IndexError) as error:
            first = first or error
            if not isinstance(error, _NEEDS_VALUES) and (whole := as_integers(bound.rows)):
                bound = replace(bound, rows={**bound.rows, **whole})
            elif not baked and bound.constants:
                baked = frozenset(bound.constants)
            elif not baked >= set(bound.rows):
                baked = frozenset({*bound.constants, *bound.rows})
            else:
                raise first from None
        else:
            return Target(bound, loss, eta, structure, baked, structure.hierarchical)


def as_integers(rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The float columns that hold only whole numbers, as integers."""
    return {
        name: column.astype(np.int64)
        for name, column in rows.items()
        if column.dtype.kind == "f" and np.all((column == column.round()) & (abs(column) < 2**31))
    }


def _traced(bound: Bound, baked: frozenset[str]) -> dict[str, np.ndarray]:
    return {k: v for k, v in {**bound.rows, **bound.constants}.items() if k not in baked}


def execute(bound: Bound, baked: frozenset[str], arrays: Any, **start: Any) -> Run:
    """Run the model on traced ``arrays``; ``start`` says at which parameters."""
    fixed = {k: v for k, v in {**bound.rows, **bound.constants}.items() if k in baked}
    given = {name: array for name, array in arrays.items() if name != WEIGHT}
    model = partial(bound.fn, **given, **fixed, **bound.static)
    run = sites.run(model, factors=bound.factors, **start)
    return run.weighted(arrays[WEIGHT]) if WEIGHT in arrays else run


def _survey(bound: Bound, loss: Any, baked: frozenset[str]) -> Structure:
    given = {*bound.rows, *bound.constants, *bound.static}
    parameters = inspect.signature(bound.fn).parameters
    return survey(
        lambda z, arrays: execute(bound, baked, arrays, z=z),
        _traced(bound, baked),
        loss,
        n=bound.n,
        rows=sorted(bound.rows),
        absent=[k for k, p in parameters.items() if p.default is None and k not in given],
    )


def _unbounded_loss(distribution: dist.Distribution, y: Array) -> Array:
    score = scores.squared_error if isinstance(distribution, dist.Delta) else scores.log
    return score(distribution, y)


def _parts(density: Density, z: Array) -> tuple[Array, Array]:
    return jax.vmap(density.parts)(z)


def _value_and_grad(density: Density, z: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(density.__call__))(z)
