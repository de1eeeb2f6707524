"""The rows of a forecast in blocks, so that no call holds components × rows at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache
from typing import Any, Protocol, cast

import jax
import numpy as np
from numpyro.distributions import Distribution

from vovkjax import memory
from vovkjax.results.mixture import host, sampling
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.counts import Classes, Counts
from vovkjax.results.mixture.densities import Densities, Gaussians
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores.families import finite, points, skewed, view
from vovkjax.scores.families.base import Family, Undefined
from vovkjax.scores.quadrature import Grid
from vovkjax.target.devices import fill, precision
from vovkjax.target.forecast import Forecasts
from vovkjax.target.programs import in_parallel, one_blas_thread

BUDGET = memory.BLOCK
"""Bytes for one float64 array over a block's components and rows. A call holds a few of them."""

_CACHED = 2**21  # bytes of a block that NumPy passes over many times, which should stay in cache
_STREAM = 2**16  # the most outcomes that one stream of random numbers serves
_TABLE, _ROW = 2048, 32  # numbers for one row's table, and at least for a row that is sampled
_QUADRATURE_NODES = 256  # roughly, per component, where closed forms are lacking or supports differ


class Components(Protocol):
    """The forecasts that each of a set of parameter values makes for some rows."""

    @property
    def rows(self) -> int:
        """The number of rows."""

    @property
    def size(self) -> int:
        """The number of components: draws, or particles."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's outcome."""

    @property
    def site(self) -> str:
        """The outcome's name, for messages."""

    def block(self, index: np.ndarray) -> Distribution:
        """The unwrapped distribution of the rows in ``index``, stacked by ``vmap``.

        Every leaf has a leading axis of length ``size``, while the batch shape is that of one
        component, ``(len(index), ...)``. Rows may repeat. Each new length may compile.
        """


@contextmanager
def _numerics(device: jax.Device | None = None) -> Iterator[None]:
    """Float64, and silence about the infinities that the numerical code makes on purpose."""
    place = jax.default_device(device) if device else nullcontext()
    with place, precision(np.float64), np.errstate(all="ignore"):
        yield


def _keep_freed_memory() -> None:
    """glibc hands freed memory back to the system once there is twice as much as the largest array
    that it has freed. Every block would then fault its pages in anew, which takes several times as
    long as the arithmetic. This array is never touched, so it costs nothing."""
    np.empty(8 * _CACHED, np.uint8)


def _ladder(wanted: int, most: float) -> int:
    """The least power of 4 that holds ``wanted``, or the greatest power of 2 within ``most``.

    Each length is traced, and may compile, once.
    """
    return min(4 ** (((wanted - 1).bit_length() + 1) // 2), _power_of_two(most))


def _power_of_two(most: float) -> int:
    return 1 << (max(int(most), 1).bit_length() - 1)


def _kind(family: Family) -> type[Mixture]:
    if isinstance(family, finite.Table):
        return Classes
    if isinstance(family, points.Gaussian):
        return Gaussians
    if isinstance(family, points.Delta) or family.d.event_dim:
        return Mixture
    if family.discrete:
        return Counts if family.has_density else Mixture
    return Densities


@lru_cache(maxsize=64)
def _needs_quadrature(tree: Any, leaves: tuple[jax.ShapeDtypeStruct, ...]) -> bool:
    """Whether a component's moments or distribution function come from a grid of nodes."""
    grid = Grid()

    def probe(leaves: tuple[jax.Array, ...]) -> None:
        family = view(tree.unflatten(leaves), grid)
        with suppress(Undefined):
            _ = family.mean, family.variance
        if not family.discrete:
            with suppress(Undefined):
                family.cdf(0.0)

    jax.eval_shape(probe, leaves)
    return grid.used


class Blocks:
    """Runs a computation on the mixture of each block of rows, and joins the results.

    Devices take whole blocks in turn. So they exchange nothing, and each computes what one would.
    """

    def __init__(self, components: Components, weights: np.ndarray) -> None:
        self.components, self.weights = components, weights
        self._model = forecasts = components if isinstance(components, Forecasts) else None
        self._devices = (forecasts and forecasts.devices) or (None,)
        self._accelerated = bool(forecasts and forecasts.accelerated)
        self._whole: Mixture | None = None
        self._views: dict[int, Family] = {}

    def _mix(self, index: np.ndarray) -> Mixture:
        stack = Stack.of(self.components.block(index), self.weights)
        # The view only tells the kind, unless a support depends on the parameters.
        family = self._views.get(len(index)) or stack.first()
        if family.d.event_dim == 0 and host.covers(stack, family):
            self._views[len(index)] = family
        return _kind(family)(stack, family, index, self.components.site)

    @cached_property
    def first(self) -> Mixture:
        """The first row alone, which shows the family and the memory that a row takes."""
        with _numerics(self._devices[0]):
            return self._mix(np.zeros(1, int))

    @cached_property
    def _width(self) -> int:
        """The numbers held per component and row."""
        first, entries = self.first, math.prod(self.components.shape)
        given = first.given
        if isinstance(first, Classes):
            entries *= int(first.family.support_bounds()[1])  # one fewer than the classes
        elif isinstance(first, Counts | Densities) and not self._in_numpy:
            leaves = tuple(jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in given.leaves)
            with _numerics():
                jumps = isinstance(first, Densities) and first.bounds[2].any()
                if jumps or _needs_quadrature(given.tree, leaves):
                    entries *= _QUADRATURE_NODES
        held = (leaf.size // self.components.size for leaf in given.leaves)
        return max(entries, self._model.width if self._model else 1, *held)

    @cached_property
    def _in_numpy(self) -> bool:
        """Whether NumPy does all the work, unless a value is extreme."""
        if self._accelerated or isinstance(self.first.family, skewed.Uniform):
            return False
        return host.covers(self.first.given, self.first.family)

    def _length(self, per_row: int) -> int:
        """Rows in a block, if each needs ``per_row`` numbers apart from its components'."""
        numbers = max(
            self.components.size * self._width, per_row * math.prod(self.components.shape)
        )
        inputs = self._model.inputs if self._model else 0  # read once, so they need no cache
        rows, most = self.components.rows, BUDGET / (8 * max(numbers, inputs))
        if self._accelerated:
            return _ladder(-(-rows // len(self._devices)), most * fill())
        return _ladder(rows, min(most, _CACHED / (8 * numbers)) if self._in_numpy else most)

    def map(
        self,
        function: Callable[..., np.ndarray],
        *per_row: np.ndarray,
        length: int | None = None,
        threads: bool = True,
    ) -> np.ndarray:
        """``function(mixture, *per_row)`` for all rows. The last block repeats its last row."""
        rows = self.components.rows
        length = length or (1 if rows == 1 else self._length(_TABLE))

        def block(start: int) -> np.ndarray:
            index = np.minimum(np.arange(start, start + length), rows - 1)
            with _numerics(self._devices[start // length % len(self._devices)]):
                if length < rows:
                    mixture = self._mix(index)
                else:  # one block holds every row, so it and its tables can be kept
                    if self._whole is None or len(self._whole.rows) != length:
                        self._whole = self.first if length == 1 else self._mix(index)
                    mixture = self._whole
                return function(mixture, *(array[index] for array in per_row))[: rows - start]

        if rows > 1:
            _keep_freed_memory()
        if length >= rows:
            return np.array(block(0), float)
        with one_blas_thread():
            part = block(0)  # alone, since it traces and compiles what the others use
            what = f"A result of shape {(rows, *part.shape[1:])}"
            memory.require(8 * rows * part[0].size, what, "Predict fewer rows at a time.")
            result, failures = np.empty((rows, *part.shape[1:])), dict[int, Exception]()
            result[:length] = part

            def store(start: int) -> None:
                try:
                    if not failures:
                        result[start : start + length] = block(start)
                except Exception as error:
                    failures[start] = error

            starts = range(length, rows, length)
            # Two batched factorisations at once can deadlock.
            if threads and not self.first.family.d.event_dim:
                in_parallel(store, starts)
            else:
                for start in starts:
                    store(start)
        if failures:
            raise failures[min(failures)]
        return result

    @cached_property
    def _linear(self) -> Forecasts | None:
        """The components, if their moments follow from those of the points that make them."""
        parts, first = self._model, self.first
        if not (parts and parts.rows > 1 and parts.linear):
            return None
        with _numerics():
            return parts if first.quick("mean") is not None and self.weights.all() else None

    def map_of_mean(self, function: Callable[..., np.ndarray], *per_row: np.ndarray) -> np.ndarray:
        """``map``, for a function that reads nothing of the mixture but its mean."""
        if self._linear is None:
            return self.map(function, *per_row)
        centre = Blocks(self._linear.at((self.weights @ self._linear.points)[None]), np.ones(1))
        return centre.map(function, *per_row, length=centre._length(1))

    def variance(self) -> np.ndarray:
        parts = self._linear
        z = parts.points if parts else np.empty((0, 0))
        if parts is None or min(parts.rows, parts.size) < 8 * (z.shape[1] + 8):
            return self.map(lambda mixture: mixture.variance)
        # The points centre + each row of root have the draws' second moments about the centre.
        centre = self.weights @ z
        with one_blas_thread():
            root = np.linalg.qr((z - centre) * np.sqrt(self.weights)[:, None], mode="r")
        few = Blocks(parts.at(np.vstack([centre, centre + root])), np.ones(len(root) + 1))
        noise = self.first.host.noise(None).reshape(-1)

        def variance(mixture: Mixture) -> np.ndarray:
            means = mixture.given.parameter("loc", mixture.shape)
            gaps = means[:, 1:] - means[:, :1]
            between = np.broadcast_to(np.einsum("ij,ij->i", gaps, gaps), mixture.lanes)
            total = between.reshape(len(mixture.rows), -1) + noise
            return mixture.valid(total.reshape(mixture.shape))

        return few.map(variance, length=few._length(1))

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of shape (rows, n, ...), which do not depend on the size of the blocks."""
        seed, parts = int(rng.integers(2**63)), self.components
        cumulative = np.cumsum(self.weights)
        picks = np.searchsorted(cumulative, rng.random(n) * cumulative[-1], side="right")
        if not sampling.in_numpy(self.first.family):

            def draw(mixture: Mixture) -> np.ndarray:
                tile = _ladder(n, BUDGET / (64 * len(mixture.rows) * self._width))
                return sampling.with_jax(mixture, self.first.stack, picks, seed, tile)

            return self.map(draw, length=self._length(max(n, _TABLE)))
        source, columns = self, cast(np.ndarray | slice, picks)
        if (model := self._model) and parts.rows > 1 and 2 * n <= parts.size:
            # Only the picked draws are needed, padded so that few shapes are traced.
            z = model.points[np.resize(picks, _power_of_two(2 * n - 1))]
            source, columns = Blocks(model.at(z), np.ones(len(z)) / len(z)), slice(n)
        elif model and model.accelerated:
            source = Blocks(model.at(model.points), self.weights)
        numbers = max(n, source.components.size, _ROW) * math.prod(parts.shape)
        group = _ladder(parts.rows, _STREAM / numbers)
        return source.map(
            lambda mixture: sampling.with_numpy(mixture, columns, seed, group),
            length=max(group, source._length(max(n, _ROW))),
        )
