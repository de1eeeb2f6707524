"""The rows of a forecast in blocks, so that no call holds components × rows at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, Protocol

import jax
import numpy as np
from numpyro.distributions import Distribution

from vovkjax.results.mixture import sampling
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.counts import Classes, Counts
from vovkjax.results.mixture.densities import Densities, Gaussians
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores.families import finite, points, view
from vovkjax.scores.families.base import Family, Undefined
from vovkjax.scores.quadrature import Grid

BUDGET = 2**24
"""Bytes for one float64 array over a block's components and rows. A call holds a few of them."""

_LENGTHS = (1, 4, 16, 64, 256, 1024, 4096)  # each compiles once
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
def _numerics() -> Iterator[None]:
    """Float64, and silence about the infinities that the numerical code makes on purpose."""
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def _ladder(wanted: int, most: float) -> int:
    """The shortest of the fixed lengths that holds ``wanted``, or the longest within ``most``."""
    allowed = [length for length in _LENGTHS if length <= max(most, 1)]
    return next((length for length in allowed if length >= wanted), allowed[-1])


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
    """Runs a computation on the mixture of each block of rows, and joins the results."""

    def __init__(self, components: Components, weights: np.ndarray) -> None:
        self.components, self.weights = components, weights
        self._whole: Mixture | None = None

    @cached_property
    def _device_weights(self) -> jax.Array:
        return jax.device_put(self.weights)

    def _mix(self, index: np.ndarray) -> Mixture:
        stack = Stack.of(self.components.block(index), self._device_weights)
        family = stack.first()
        return _kind(family)(stack, family, index, self.components.site)

    @cached_property
    def first(self) -> Mixture:
        """The first row alone, which shows the family and the memory that a row takes."""
        with _numerics():
            return self._mix(np.zeros(1, int))

    @cached_property
    def _width(self) -> int:
        """The numbers held per component and row."""
        first, entries = self.first, math.prod(self.components.shape)
        if isinstance(first, Classes):
            entries *= int(first.family.support_bounds()[1])  # one fewer than the classes
        elif isinstance(first, Counts | Densities):
            leaves = tuple(jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in first.stack.leaves)
            with _numerics():
                jumps = isinstance(first, Densities) and first.bounds[2].any()
                if jumps or _needs_quadrature(first.stack.tree, leaves):
                    entries *= _QUADRATURE_NODES
        return max(entries, *(leaf.size // self.components.size for leaf in first.stack.leaves))

    def map(self, function: Callable[..., np.ndarray], *per_row: np.ndarray) -> np.ndarray:
        """``function(mixture, *per_row)`` for all rows. The last block repeats its last row."""
        rows = self.components.rows
        # A table of a row takes about as much as a few thousand components do.
        numbers = max(self.components.size * self._width, 2048 * math.prod(self.components.shape))
        length = _ladder(rows, BUDGET / (8 * numbers))
        result = np.empty(0)
        with _numerics():
            for start in range(0, rows, length):
                index = np.minimum(np.arange(start, start + length), rows - 1)
                if length < rows:
                    mixture = self._mix(index)
                else:  # one block holds every row, so it and its tables can be kept
                    mixture = self._whole or (self.first if length == 1 else self._mix(index))
                    self._whole = mixture
                part = function(mixture, *(array[index] for array in per_row))
                if start == 0:
                    result = np.empty((rows, *part.shape[1:]))
                result[start : start + length] = part[: rows - start]
        return result

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draws of shape (rows, n, ...). Each depends on the seed and its position alone."""
        seed = int(rng.integers(2**63))
        cumulative = np.cumsum(self.weights)
        picks = np.searchsorted(cumulative, rng.random(n) * cumulative[-1], side="right")
        one = self.first.stack

        def draw(mixture: Mixture) -> np.ndarray:
            tile = _ladder(n, BUDGET / (64 * len(mixture.rows) * self._width))
            return sampling.draw(mixture, one, picks, seed, tile)

        return self.map(draw)
