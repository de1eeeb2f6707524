"""The mixture over one block of rows, as a Forecast that any scoring rule can read.

Everything here must run under ``precision(np.float64)`` and ``np.errstate(all="ignore")``. Arrays
come and go in the block's shape; inside, each scalar outcome is a lane of a flat array.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from vovkjax.errors import ModelError
from vovkjax.results.mixture import host, kernels
from vovkjax.results.mixture.kernels import Stack
from vovkjax.results.mixture.panels import NODES
from vovkjax.scores.families.base import Family
from vovkjax.target.devices import precision

_SMALL = 2**19  # components × points
_ACCEPTABLE = 1e-5  # the largest estimated relative error that is returned and not raised


class Mixture:
    """What every mixture has: moments and probabilities. ``family`` views its first component."""

    def __init__(self, stack: Stack, family: Family, rows: np.ndarray, site: str) -> None:
        self.given, self.family, self.rows, self.site = stack, family, rows, site
        self.shape: tuple[int, ...] = family.d.shape()
        self.discrete, self.lanes = family.discrete, math.prod(self.shape)

    @cached_property
    def stack(self) -> Stack:
        """The components on a device, so that no compiled call has to copy them there."""
        with precision(np.float64):
            return jax.tree.map(
                lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf),
                self.given,
            )

    @cached_property
    def host(self) -> Any:
        return host.of(self.given, self.family)

    def quick(self, name: str, *arguments: Any) -> np.ndarray | None:
        """What the NumPy kernel of this name gives, if there is one and it is finite."""
        method = getattr(self.host, name, None)
        found = method and method(*arguments)
        if found is None or not np.isfinite(found).all():
            return None
        found = np.stack(found, axis=-1) if isinstance(found, tuple) else found
        if len(found) != self.lanes:
            found = found.repeat(self.lanes, axis=0)
        return found.reshape(self.shape + found.shape[1:])

    def run(self, kernel: Callable[..., Any], *y: Any) -> Any:
        """A kernel's values: from NumPy if it can, and otherwise from the compiled code."""
        if all(np.shape(part) == self.shape for part in y):
            found = self.quick(kernel.__name__, *map(self._flat, y))
            if found is not None:
                return found
        return kernel(self.stack, *y)

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise for the first row at which ``bad`` holds."""
        if bad.any():
            row = self.rows[bad.reshape(len(self.rows), -1).any(axis=1).argmax()]
            name = type(self.family.d).__name__
            raise ModelError(f"The forecast of {self.site!r} ({name}) at row {row} {problem}.")

    def valid(self, values: Any) -> np.ndarray:
        values = np.asarray(values, float)
        self.refuse(
            np.isnan(values),
            "is NaN: some draw gives it an invalid parameter. Check the row's inputs, and the "
            "model's link functions",
        )
        return values

    def defined(self, moments: Any, name: str, signed: bool) -> np.ndarray:
        """Refuse a moment that is NaN, or whose infinity could have either sign."""
        moments = np.asarray(moments, float)
        bad = np.isnan(moments)
        if signed and np.isinf(moments).any():
            bad |= np.isinf(moments) & np.isinf(self.bounds[0]) & np.isinf(self.bounds[1])
        self.refuse(
            bad,
            f"has no {name}: under some draw its tails are too heavy or a parameter is invalid, "
            "or the family has no known moments. For heavy tails use .quantile(0.5) and .interval",
        )
        return moments

    @cached_property
    def mean(self) -> Any:
        return self.defined(self.run(kernels.mean), "mean", True)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        both = self.quick("moments")
        return kernels.moments(self.stack) if both is None else (both[..., 0], both[..., 1])

    @cached_property
    def variance(self) -> np.ndarray:
        mean, variance = self._moments
        self.defined(mean, "variance", True)
        return self.defined(variance, "variance", False)

    def mean_quantiles(self, q: np.ndarray) -> np.ndarray:
        """Quantiles of the components' means, along a last axis."""
        means = self.quick("means")
        weights = np.asarray(self.given.weights) if means is None else self.host.weights
        reach = q - 1e-12  # a level that a sum of weights meets exactly counts as met
        equal, ranks = (weights == weights[0]).all(), (reach * len(weights)).astype(int)
        if means is None:
            self.mean  # noqa: B018 (it refuses a mean that does not exist)
            if equal and not self.given.on_host:  # On a CPU, NumPy sorts far faster than XLA.
                return np.asarray(kernels.ranked_means(self.stack, ranks))
            means = np.moveaxis(np.asarray(kernels.means(self.stack)), 0, -1)
        if equal:
            return np.sort(np.ascontiguousarray(means))[..., ranks]
        means, weights = np.ascontiguousarray(means[..., weights > 0]), weights[weights > 0]
        order = np.argsort(means)
        ranks = (weights[order].cumsum(axis=-1)[..., None, :-1] < reach[:, None]).sum(axis=-1)
        return np.take_along_axis(means, np.take_along_axis(order, ranks, -1), -1)

    @property
    def fixed_support(self) -> bool:
        """Whether the support is a constant of the family, and not set by parameters."""
        return all(isinstance(end, int | float) for end in self.family.support_bounds())

    @cached_property
    def bounds(self) -> tuple[np.ndarray, ...]:
        """The least and greatest outcome, and whether the components disagree on them."""
        if self.fixed_support:
            low, high = map(float, self.family.support_bounds())
            return tuple(np.full(self.shape, part) for part in (low, high, False))
        low, high, ragged = kernels.bounds(self.stack)
        return self.valid(low), self.valid(high), np.asarray(ragged)

    def log_prob(self, y: Any) -> Any:
        return self.valid(self.run(kernels.log_prob, np.asarray(y, float)))

    def row_log_prob(self, y: np.ndarray) -> np.ndarray:
        if len(self.family.d.batch_shape) == 1:
            return self.log_prob(y)
        return self.valid(kernels.joint_log_prob(self.stack, y))

    def _lacks(self, what: str) -> ModelError:
        name = type(self.family.d).__name__
        return ModelError(
            f"The forecast of {self.site!r} is a mixture of {name}, which has no known {what}. "
            "Use .log_prob(y), or estimate it from .sample(n, seed)."
        )

    @property
    def mode(self) -> Any:
        raise self._lacks("most probable outcome")

    def cdf(self, y: np.ndarray) -> np.ndarray:
        raise self._lacks("distribution function")

    def power_integral(self, power: float) -> Any:
        raise self._lacks("integral of a power of its density")

    def crps(self, y: Any) -> Any:
        raise self._lacks("distribution function")

    def quantile(self, q: Any) -> Any:
        if isinstance(q, float) and 0 < q < 1:
            return self._quantile(np.full(self.lanes, q)).reshape(self.shape)
        q = np.broadcast_to(np.asarray(q, float), self.shape)
        inner = self._quantile(np.where((q > 0) & (q < 1), q, 0.5).ravel()).reshape(self.shape)
        return np.select([q == 0, q == 1, (q > 0) & (q < 1)], [*self.bounds[:2], inner], np.nan)

    def quantiles(self, levels: list[float]) -> np.ndarray:
        """Several quantiles, along a last axis."""
        return np.stack([self.quantile(level) for level in levels], axis=-1)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        raise self._lacks("quantiles")

    def _flat(self, y: Any) -> np.ndarray:
        y = np.asarray(y, float)
        return (y if y.shape == self.shape else np.broadcast_to(y, self.shape)).ravel()

    def _call(self, kernel: Callable[..., Any], x: np.ndarray) -> np.ndarray:
        return self.valid(self.run(kernel, x.reshape(self.shape))).ravel()

    def _gather(self, kernel: Callable[..., Any], lane: np.ndarray, x: np.ndarray) -> np.ndarray:
        """A kernel at any number of points per lane, as calls that take one from each lane."""
        lane = lane[:, 0]
        rank = np.arange(len(lane)) - np.searchsorted(lane, lane)
        grid = np.zeros((rank.max() + 1, x.shape[1], self.lanes))
        grid[rank, :, lane] = x
        # A small block takes a whole panel per call, so that terms free of x are computed once.
        small = kernel is kernels.density and grid[0].size * len(self.given.weights) <= _SMALL
        together = (NODES,) if small and x.shape[1] == NODES else ()
        values = [kernel(self.stack, layer) for layer in grid.reshape(-1, *together, *self.shape)]
        found = np.reshape([np.asarray(value) for value in values], grid.shape)[rank, :, lane]
        self.valid(np.bincount(lane, found.sum(axis=1), grid.shape[-1]))
        return found

    def _accurate(self, values: np.ndarray, error: np.ndarray, what: str) -> np.ndarray:
        self.refuse(
            ~(error <= _ACCEPTABLE),
            f"has {what} that is infinite or cannot be computed to five digits, because of a "
            'pole, very heavy tails or very many jumps. Use the loss "log", or .sample(n, seed)',
        )
        return values.reshape(self.shape)
