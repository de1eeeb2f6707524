"""The Target: a model, its data and a loss, as a log density over flat unconstrained vectors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.sharding import Mesh

from vovkjax import memory, scores
from vovkjax.errors import ModelError
from vovkjax.models.bound import Bound
from vovkjax.models.run import Run
from vovkjax.target import peers, views
from vovkjax.target.density import Density, Operands
from vovkjax.target.devices import Devices, fill, precision, put, put_or_round
from vovkjax.target.execution import WEIGHT, execute, structure_of, traced_arrays
from vovkjax.target.layout import Layout, place_arrays, place_offsets
from vovkjax.target.losses import by_row, scores_by_site
from vovkjax.target.programs import Program, in_blocks
from vovkjax.target.structure import Structure

# Batched LAPACK calls wait on XLA's thread pool from inside it, so two at once can deadlock.
FACTORISING = threading.Lock()

View = Callable[["Target", Run], Any]
"""Picks, from one run of the model, the arrays that a program should return."""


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
        devices: those of the user's mesh. Programs that take all the rows at once then run on the
            host, since no one device need have room for them.
        layout: how the rows are divided, if they are. Where other processes hold some of them,
            ``bound``, ``structure``, :meth:`evaluate` and :meth:`entries` know this process's
            alone. The rest speak of all the rows, and every process must call them.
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
    devices: Devices | None = None
    layout: Layout | None = None
    _on_device: dict[Hashable, dict[str, Array]] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return self.structure.dim

    @property
    def terms(self) -> int:
        """The number of losses."""
        return sum(self.layout.counts) if self.layout else self.structure.terms

    @property
    def n(self) -> int | None:
        """The number of rows."""
        return self.terms if self.layout else self.bound.n

    @property
    def scattered(self) -> bool:
        """Whether other processes hold some of the rows."""
        return bool(self.layout and self.layout.scattered)

    @property
    def dear(self) -> bool:
        """Whether a batch of points costs so much more than one that further programs pay."""
        return self.layout is not None and fill() == 1

    @property
    def scores(self) -> dict[str, scores.Score]:
        return scores_by_site(self.loss, self.structure.observed)

    @property
    def loss_name(self) -> str:
        return " and ".join(sorted({score.name for score in self.scores.values()})) or "stated"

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
        """How many points to evaluate together on all the rows: a power of two that fits."""
        return _fitting(self.terms, most)

    def batch(self, most: int) -> int:
        """:meth:`width` for the programs of :meth:`compile`, which may hold a block at a time."""
        return _fitting(self.layout.length if self.layout else self.terms, most)

    def with_rows(self, rows: Mapping[str, np.ndarray]) -> Target:
        """The same problem on other rows, as the model function stands now."""
        part = self.with_values(rows)
        structure = structure_of(part.bound, self.loss, self.baked)
        return replace(part, structure=structure, dtype=np.float64)

    def with_values(self, rows: Mapping[str, np.ndarray]) -> Target:
        """:meth:`with_rows` for rows of the same shapes and types, with no new trace."""
        bound = replace(self.bound, rows=rows)
        return replace(self, bound=bound, offsets=None, layout=None, _on_device={})

    def require_unchanged(self) -> None:
        """For callers that run the model function again, after a fit."""
        if self.with_rows(self.bound.rows).structure.key != self.structure.key:
            raise ModelError(
                "The model or the loss has changed since it was fitted, as when a global or a loop "
                "variable that it reads has a new value. Restore that value or fit again. A value "
                "given in the data or in constants= stays with its posterior."
            )

    def require_all_rows(self, consequence: str) -> None:
        if self.scattered:
            raise ModelError(
                f"Other processes hold some of this posterior's rows. {consequence}. Its .draws "
                "and .to_arviz() are whole in every process."
            )

    def total(self, own: np.ndarray) -> np.ndarray:
        """A sum over all the rows, from that over this process's."""
        return peers.joined(own[None]).sum(axis=0) if self.scattered else own

    def rows_at(self, index: np.ndarray) -> dict[str, np.ndarray]:
        if self.layout and self.scattered:
            return self.layout.rows_at(self.bound.rows, index)
        return {name: column[index] for name, column in self.bound.rows.items()}

    def subset(self, index: np.ndarray, weights: np.ndarray | None = None) -> Target:
        part = self.with_rows(self.rows_at(index) | ({} if weights is None else {WEIGHT: weights}))
        if self.bound.groups is None and weights is None:
            return part
        groups = np.unique(self.units[index], return_inverse=True)[1]
        return replace(part, bound=replace(part.bound, groups=groups, group_labels=None))

    def head(self, count: int) -> Target:
        """The problem on the first rows alone, in arrays that keep their length and so compile
        once for all counts. Those rows are repeated to fill them, and share out their weight."""
        index = np.arange(self.terms) % count
        return self.subset(index, 1 / np.bincount(index)[index])

    @property
    def units(self) -> np.ndarray:
        """Each row's independent unit, as a code from 0."""
        groups = self.layout.groups if self.layout else self.bound.groups
        return np.arange(self.terms) if groups is None else groups

    @property
    def unit_count(self) -> int:
        return self.terms if self.bound.groups is None else int(self.units.max()) + 1

    @property
    def weights(self) -> np.ndarray:
        """How much each row counts."""
        return self.bound.rows.get(WEIGHT, np.broadcast_to(1.0, self.terms))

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
                self.structure.programs[key] = Program(traced, source, self.host_arrays)
        return self.structure.programs[key]

    @property
    def host_arrays(self) -> dict[str, np.ndarray]:
        return traced_arrays(self.bound, self.baked)

    @property
    def arrays(self) -> dict[str, Array]:
        """The traced arrays, whole, where :meth:`evaluate` runs."""
        if self.dtype not in self._on_device:
            with precision(self.dtype, on_host=self.devices is not None):
                exact = self._on_device.get(np.float64)
                self._on_device[self.dtype] = put_or_round(self.host_arrays, exact)
        return self._on_device[self.dtype]

    @cached_property
    def mesh(self) -> Mesh | None:
        return self.devices.mesh(self.dtype) if self.devices else None

    def block(self, start: int = 0) -> Target:
        """The problem on one block of this process's rows. The last row fills what is left."""
        assert self.layout is not None
        index = np.arange(start, start + self.layout.length)
        rows = {k: column.take(index, 0, mode="clip") for k, column in self.bound.rows.items()}
        return replace(self.with_values(rows), structure=self.layout.block)

    def compile(self, fn: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        """``fn(density, *static, *arguments)``, compiled, as a function of NumPy arguments."""
        program, operands, length, mesh, by_rows = self._density
        form = length, mesh, by_rows
        compiled = program.compiled(
            (fn, static, *form),
            lambda: lambda operands, *a: fn(Density(program, operands, *form), *static, *a),
            self.mesh,
        )
        return partial(self.on_mesh, compiled, operands)

    @cached_property
    def _density(self) -> Density:
        layout, mesh = self.layout, self.mesh
        by_rows = bool(layout and layout.by_rows)
        with precision(self.dtype):
            if mesh and (self.dtype, by_rows) not in self._on_device:
                placed = place_arrays(self.host_arrays, self.bound.rows, layout, mesh)
                self._on_device[self.dtype, by_rows] = placed
            arrays = self._on_device[self.dtype, by_rows] if mesh else self.arrays
            rows = {name: array for name, array in arrays.items() if name in self.bound.rows}
            constants = {name: array for name, array in arrays.items() if name not in rows}
            eta = put(self.dtype(self.eta), mesh)
            operands = Operands(rows, constants, eta, *place_offsets(self.offsets, layout, mesh))
        program = (self.block() if layout else self).program(views.density)
        return Density(program, operands, layout.length if layout else None, mesh, by_rows)

    def evaluate(self, view: View, z: np.ndarray, width: int, *, from_key: bool = False) -> Any:
        """The view at each point, stacked."""
        program = self.program(view, from_key=from_key)
        compiled = program.compiled("batch", lambda: jax.vmap(program, (0, None)), light=from_key)
        arrays = self.arrays
        return in_blocks(lambda block: self._call(compiled, block, arrays), width, z)

    def _call(self, compiled: Callable[..., Any], *arguments: Any) -> Any:
        # JAX rounds NumPy's float64 arguments to float32 itself where 64 bits are off.
        turn: AbstractContextManager[Any]
        turn = FACTORISING if self.structure.factorises else nullcontext()
        with turn, precision(self.dtype, on_host=self.devices is not None):
            return jax.tree.map(np.asarray, compiled(*arguments))

    def on_mesh(self, compiled: Callable[..., Any], placed: Any, *arguments: Any) -> Any:
        """Call a program whose first argument is already on the devices."""
        with self.devices.turn((self.eta, arguments)) if self.devices else nullcontext():
            return self._call(compiled, placed, *arguments)

    def parts(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density of :meth:`prior_draws`, and the unnormalised log posterior."""
        width = self.batch(32 if self.dear else 128 * fill())
        log_base, log_density = in_blocks(self.compile(_parts), width, z)
        return log_base.astype(np.float64), log_density.astype(np.float64) + self.shift

    def log_density(self, z: np.ndarray) -> np.ndarray:
        return self.parts(z)[1]

    def value_and_grad(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        width = 1 if self.dear and len(z) <= 4 else self.batch(32)
        values, gradients = in_blocks(self.compile(_value_and_grad), width, z)
        return values + self.shift, gradients

    def losses(self, z: np.ndarray) -> np.ndarray:
        """The losses at one point: one per row, where each row has its own."""
        own = by_row(self.entries(z)["losses"], self.bound.n, np)
        return peers.joined(own) if self.scattered else own

    def loss_matrix(self, z: np.ndarray) -> np.ndarray:
        """Points × rows. Callers keep it small."""
        own = self.evaluate(views.losses, z, self.width(256))
        return peers.joined(own.T).T if self.scattered else own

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


def _fitting(terms: int, most: int) -> int:
    return min(max(1 << (memory.BLOCK * fill() // 8 // terms).bit_length() >> 1, 8), most)


def _unbounded_loss(distribution: dist.Distribution, y: Array) -> Array:
    score = scores.squared_error if isinstance(distribution, dist.Delta) else scores.log
    return score(distribution, y)


def _parts(density: Density, z: Array) -> tuple[Array, Array]:
    return jax.vmap(density.parts)(density.shared_out(z))


def _value_and_grad(density: Density, z: Array) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(density.__call__))(density.shared_out(z))
