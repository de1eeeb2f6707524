"""The mixture over one block of rows, as a Forecast that any scoring rule can read.

Everything here must run under ``jax.enable_x64(True)`` and ``np.errstate(all="ignore")``. Arrays
come and go in the block's shape; inside, each scalar outcome is a lane of a flat array.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from vovkjax.errors import ModelError
from vovkjax.results.mixture import kernels, table
from vovkjax.results.mixture.axis import Axis, invert
from vovkjax.results.mixture.kernels import Stack
from vovkjax.results.mixture.panels import Domain
from vovkjax.results.mixture.table import TOLERANCE, Table
from vovkjax.scores.families import continuous, finite, location_scale, points, skewed, view
from vovkjax.scores.families.base import Family

_ACCEPTABLE = 1e-5  # the largest estimated relative error that is returned and not raised
_REACH = 1e20  # beyond this many scales, the rounding of 1 − F would add to the CRPS
# Their distribution functions cost hundreds of densities each, so a table is the faster way.
_SLOW_CDF = (
    location_scale.StudentT,
    skewed.Gamma,
    skewed.Beta,
    skewed.VonMises,
    continuous.OtherContinuous,
)


def mix(stacked: Distribution, weights: Any, rows: np.ndarray, site: str) -> Mixture:
    """The mixture of a block's components; ``rows`` and ``site`` are for messages."""
    stack = Stack.of(stacked, weights)
    family = view(stack.tree.unflatten([np.asarray(leaf)[0, ...] for leaf in stack.leaves]))
    kind = Mixture
    if isinstance(family, finite.Table):
        kind = Classes
    elif not (isinstance(family, points.Delta) or family.d.event_dim) and family.has_density:
        kind = Counts if family.discrete else Densities
    return kind(stack, family, rows, site)


class Mixture:
    """What every mixture has: moments and probabilities. ``family`` views its first component."""

    def __init__(self, stack: Stack, family: Family, rows: np.ndarray, site: str) -> None:
        self.stack, self.family, self.rows, self.site = stack, family, rows, site
        self.shape: tuple[int, ...] = family.d.shape()
        self.discrete = family.discrete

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
            f"has no {name}: under some draw its tails are too heavy, or a parameter is invalid. "
            "For heavy tails use .quantile(0.5) and .interval(level)",
        )
        return moments

    @cached_property
    def mean(self) -> Any:
        return self.defined(kernels.mean(self.stack), "mean", True)

    @cached_property
    def variance(self) -> np.ndarray:
        mean, variance = kernels.moments(self.stack)
        self.defined(mean, "variance", True)
        return self.defined(variance, "variance", False)

    def mean_quantiles(self, q: np.ndarray) -> np.ndarray:
        """Quantiles of the components' means, along a last axis."""
        self.mean  # noqa: B018 (it refuses a mean that does not exist)
        weights = np.asarray(self.stack.weights)
        means = np.moveaxis(np.asarray(kernels.means(self.stack)), 0, -1)
        reach = q - 1e-12  # a level that a sum of weights meets exactly counts as met
        if (weights == weights[0]).all():
            ordered = np.sort(np.ascontiguousarray(means))
            return ordered[..., (reach * len(weights)).astype(int)]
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
        return self.valid(kernels.log_prob(self.stack, np.asarray(y, float)))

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
        q = np.broadcast_to(np.asarray(q, float), self.shape)
        inner = self._quantile(np.where((q > 0) & (q < 1), q, 0.5).ravel()).reshape(self.shape)
        return np.select([q == 0, q == 1, (q > 0) & (q < 1)], [*self.bounds[:2], inner], np.nan)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        raise self._lacks("quantiles")

    def _flat(self, y: Any) -> np.ndarray:
        return np.broadcast_to(np.asarray(y, float), self.shape).ravel()

    def _call(self, kernel: Callable[..., Any], x: np.ndarray) -> np.ndarray:
        return self.valid(kernel(self.stack, x.reshape(self.shape))).ravel()

    def _gather(self, kernel: Callable[..., Any], lane: np.ndarray, x: np.ndarray) -> np.ndarray:
        """A kernel at any number of points per lane, as calls that take one from each lane."""
        lane = lane[:, 0]
        rank = np.arange(len(lane)) - np.searchsorted(lane, lane)
        grid = np.zeros((rank.max() + 1, x.shape[1], np.prod(self.shape, dtype=int)))
        grid[rank, :, lane] = x
        values = [kernel(self.stack, layer) for layer in grid.reshape(-1, *self.shape)]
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


class Counts(Mixture):
    """A mixture over the integers."""

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        return self._gather(kernels.density, lane, k)

    def _extent(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(part).ravel() for part in kernels.extent(self.stack))

    def _tabulate(self, tolerance: float) -> Table:
        domain = Domain(self.bounds[0].ravel(), self.bounds[1].ravel(), True)
        made = table.of_counts(self._pmf, domain, self._extent(), tolerance)
        self._accurate(made.total, made.error, "a total probability")
        return made

    @cached_property
    def _table(self) -> Table:
        return self._tabulate(TOLERANCE)

    def probs(self, outcomes: np.ndarray) -> np.ndarray:
        """The probability of each of ``outcomes``, along a last axis."""
        lane = np.arange(np.prod(self.shape, dtype=int))[:, None]
        points = np.broadcast_to(outcomes, (len(lane), len(outcomes)))
        return self._pmf(lane, points).reshape(*self.shape, -1)

    @property
    def mode(self) -> Any:
        return self._table.mode().reshape(self.shape)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        below = self._table.cdf(np.arange(y.size), y.ravel()).reshape(self.shape)
        return np.where(y >= self.bounds[1], 1.0, below)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        tail = min(q.min(), 1 - q.max())
        made = self._table if tail >= 1e-3 else self._tabulate(max(1e-4 * tail, 1e-13))
        return made.quantile(q)

    def power_integral(self, power: float) -> Any:
        return self._accurate(*self._table.power_integral(power), f"a sum of p^{power:g}")

    def crps(self, y: Any) -> Any:
        made, y = self._table, self._flat(y)
        inside, whole = np.clip(y, *made.span), np.floor(np.clip(y, *made.span))
        panels = made.panels._replace(
            values=made.cdf(made.panels.lane[:, None], made.panels.points)
        )
        total, error, _ = table.crps(
            made.cdf, table.unit_slope, panels, Domain(*made.span, True), whole
        )
        total += np.abs(y - inside) + (inside - whole) * (2 * made.cdf(np.arange(y.size), y) - 1)
        return self._accurate(total, error / np.maximum(total, 1e-300), "a CRPS")


class Classes(Counts):
    """A mixture over the labels 0, …, K − 1, all of which follows from one matrix."""

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.valid(kernels.probs(self.stack))

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        matrix = self._matrix.reshape(-1, self._matrix.shape[-1])
        label = k.clip(0, matrix.shape[1] - 1).astype(int)
        return np.where(label == k, matrix[lane, label], 0.0)

    def _extent(self) -> tuple[np.ndarray, ...]:
        low, high = self.bounds[0].ravel(), self.bounds[1].ravel()
        return low, high, np.zeros_like(low)

    def log_prob(self, y: Any) -> Any:
        y = self._flat(y)
        p = self._pmf(np.arange(y.size), y).reshape(self.shape)
        if p.min() > 1e-290:
            return np.log(p)
        return super().log_prob(y.reshape(self.shape))

    @property
    def mode(self) -> Any:
        return self._matrix.argmax(axis=-1).astype(float)

    def power_integral(self, power: float) -> Any:
        return (self._matrix**power).sum(axis=-1)


class Densities(Mixture):
    """A mixture of densities on the line."""

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self.valid(kernels.cdf(self.stack, y))

    @cached_property
    def _axis(self) -> Axis:
        """From the moments; where there are none, or tails inflate them, from the quartiles."""
        low, high = self.bounds[0].ravel(), self.bounds[1].ravel()
        mean, variance = (np.asarray(part).ravel() for part in kernels.moments(self.stack))
        axis = Axis.around(low, high, mean, np.sqrt(variance))
        usable = np.isfinite(variance) & (variance > 0)
        if usable.all():
            return axis
        first, third = (self._solve(axis, np.full(len(low), q)) for q in (0.25, 0.75))
        centre = np.where(usable, mean, (first + third) / 2)
        return Axis.around(low, high, centre, np.where(usable, np.sqrt(variance), third - first))

    def _solve(self, axis: Axis, q: np.ndarray) -> np.ndarray:
        cdf, density = (partial(self._call, kernel) for kernel in (kernels.cdf, kernels.density))
        return invert(axis, cdf, density, q)

    def _on_axis(self, kernel: Callable[..., Any], lane: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self._gather(kernel, lane, self._axis.at(t, lane)[0])

    def _slope(self, lane: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self._axis.at(t, lane)[1]

    @cached_property
    def _table(self) -> Table:
        domain = self._axis.domain(_REACH)
        density, cdf = (partial(self._on_axis, k) for k in (kernels.density, kernels.cdf))
        panels = table.starting_panels(density, domain)
        return Table(density, self._slope, panels, domain, TOLERANCE, cdf)

    @cached_property
    def _tabulated(self) -> np.ndarray:
        """The lanes whose table can stand in for F: no jumps, no poles, and tails that end."""
        ragged = self.bounds[2].ravel()
        if ragged.all():
            return ~ragged
        return ~ragged & (self._table.error < 2 * TOLERANCE) & (self._table.tails < 1e-13)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        axis, root = self._axis, np.full(len(q), np.nan)
        quick = np.zeros(len(q), bool)
        if isinstance(self.family, _SLOW_CDF) and 1e-3 <= q.min() and q.max() <= 1 - 1e-3:
            quick = self._tabulated
        if quick.any():
            lane, density = np.arange(len(q)), partial(self._call, kernels.density)
            root = invert(axis, lambda x: self._table.cdf(lane, axis.locate(x)), density, q)
        if not quick.all():
            root = np.where(quick, root, self._solve(axis, q))
        self.refuse(np.isnan(root), "has a quantile that was not found. Use .sample(n, seed)")
        return root

    def power_integral(self, power: float) -> Any:
        return self._accurate(*self._table.power_integral(power), f"an integral of p^{power:g}")

    def crps(self, y: Any) -> Any:
        axis, y, quick = self._axis, self._flat(y), self._tabulated

        def cdf(lane: np.ndarray, t: np.ndarray) -> np.ndarray:
            below, slow = np.empty_like(t), ~quick[lane[:, 0]]
            if slow.any():
                below[slow] = self._on_axis(kernels.cdf, lane[slow], t[slow])
            if not slow.all():
                below[~slow] = self._table.cdf(lane[~slow], t[~slow])
            return below

        # So far out F is 0 or 1, and the rest of the way to y counts in full.
        domain, near = axis.domain(_REACH), axis.domain(_REACH / 1000)
        cut = np.clip(axis.locate(y), near.lower, near.upper)
        inside = np.clip(y, axis.at(near.lower)[0], axis.at(near.upper)[0])
        panels = table.starting_panels(cdf, domain, cut)
        total, error, _ = table.crps(cdf, self._slope, panels, domain, cut)
        total += np.abs(y - inside)
        return self._accurate(total, error / total, "a CRPS")
