"""Finite mixtures, and distributions with extra or separate mass at zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from vovkjax.scores.families.base import Family, is_static
from vovkjax.scores.families.continuous import Continuous
from vovkjax.scores.families.counts import Counts
from vovkjax.scores.families.finite import Table
from vovkjax.scores.families.location_scale import Normal
from vovkjax.scores.families.points import Opaque, Uneven
from vovkjax.scores.quadrature import Grid, ahead, joined
from vovkjax.scores.special import limits, log_add, normal_distance, real, safe_log, softplus


class Mixed(Family):
    """A finite mixture. Arrays hold its components along their last axis. Abstract."""

    @cached_property
    def weights(self) -> Table:
        return self.view(self.d.mixing_distribution)

    @property
    def stacked(self) -> bool:
        """Whether one distribution holds all the components, in its last batch axis."""
        return hasattr(self.d, "component_distribution")

    @cached_property
    def components(self) -> list[Any]:
        if self.stacked:
            return [self.view(self.d.component_distribution)]
        return [self.view(d) for d in self.d.component_distributions]

    def each(self, function: Callable[..., Array], *args: Array) -> Array:
        if not self.stacked:
            values = [function(component, *args) for component in self.components]
            return jnp.stack(jnp.broadcast_arrays(*values), -1)
        value = function(self.components[0], *(arg[..., None] for arg in args))
        return jnp.broadcast_to(value, (*value.shape[:-1], self.d.mixture_size))

    def average(self, values: Array) -> Array:
        return jnp.sum(self.weights.probs * values, -1)

    def log_average(self, logs: Array) -> Array:
        logs = logs + self.weights.log_probs
        top = lax.stop_gradient(logs.max(-1))
        top = jnp.where(jnp.isfinite(top), top, 0)
        return top + safe_log(jnp.exp(logs - top[..., None]).sum(-1))

    def pooled(self, points: Callable[[Any], Array]) -> Array:
        """Every component's knots or edges, so that no narrow component is stepped over."""
        groups = [points(component) for component in self.components]
        if self.stacked:
            groups = list(jnp.moveaxis(ahead(groups[0], len(self.d.batch_shape) + 1), -1, 0))
        return joined(groups, self.d.batch_shape)

    def faults(self) -> Iterator[Any]:
        yield from self.weights.faults()
        for component in self.components:
            for fault in component.faults():
                yield fault.any(-1) if self.stacked and np.ndim(fault) else fault

    def support_bounds(self) -> tuple[Any, Any]:
        lows, highs = zip(*(c.support_bounds() for c in self.components), strict=True)
        xp: Any = np if all(map(is_static, lows + highs)) else jnp
        return reduce(xp.minimum, lows), reduce(xp.maximum, highs)

    def bounds(self) -> tuple[Array, Array]:
        return self.each(lambda c: c.bounds()[0]).min(-1), self.each(lambda c: c.bounds()[1]).max(
            -1
        )

    def log_prob(self, y: ArrayLike) -> Array:
        return self.log_average(self.each(lambda c, x: c.log_prob(x), real(y)))

    def cdf(self, y: ArrayLike) -> Array:
        return self.average(self.each(lambda c, x: c.cdf(x), real(y)))

    @property
    def mean(self) -> Array:
        return self.average(self.each(lambda c: c.mean))

    @property
    def variance(self) -> Array:
        apart = self.each(lambda c: c.mean) - self.mean[..., None]
        return self.average(self.each(lambda c: c.variance) + apart**2)


class CountMixture(Mixed, Counts):
    def log_density(self, y: Array) -> Array:
        return self.log_average(self.each(lambda c, x: c.log_between_bounds(x), y))

    def edges(self) -> Array:
        return self.pooled(lambda c: c.edges())

    def span(self) -> tuple[Array, Array]:
        ends = self.each(lambda c: c.span()[0]), self.each(lambda c: c.span()[1])
        shape = self.d.batch_shape
        return jnp.broadcast_to(ends[0].min(-1), shape), jnp.broadcast_to(ends[1].max(-1), shape)


class MixedDensities(Mixed, Continuous):
    """A mixture of densities. Abstract."""

    def knots(self) -> Array:
        def fenced(c: Continuous) -> Array:
            # Fence each component in: by its bounds, or beyond its outer knots.
            knots = c.knots()
            low, high = c.bounds()
            left, right = lax.stop_gradient(
                knots[:: len(knots) - 1] * 2.5 - knots[len(knots) // 2] * 1.5
            )
            ends = (
                jnp.where(jnp.isfinite(low), low, left),
                jnp.where(jnp.isfinite(high), high, right),
            )
            return joined([knots, *(end[None] for end in ends)], c.d.batch_shape)

        return self.pooled(fenced)


class DensityMixture(MixedDensities):
    """A mixture of any densities."""


class NormalMixture(MixedDensities):
    def over_pairs(self, function: Callable[[Array, Array], Array]) -> Array:
        """The mean of a function of the mean and scale of X − X′, over pairs of components."""
        loc, scale = self.each(lambda c: c.loc), self.each(lambda c: c.scale)
        spread = jnp.hypot(scale[..., None], scale[..., None, :])
        values = function(loc[..., None] - loc[..., None, :], spread)
        return self.average(jnp.sum(self.weights.probs[..., None, :] * values, -1))

    def power_integral(self, power: float) -> Array:
        if power != 2:
            return super().power_integral(power)
        overlap = self.over_pairs(lambda m, s: jnp.exp(-0.5 * (m / s) ** 2) / s)
        return overlap / math.sqrt(2 * math.pi)

    def crps(self, y: ArrayLike) -> Array:
        """Grimit and others (2006)."""
        miss = self.each(lambda c, x: normal_distance(x - c.loc, c.scale), real(y))
        return self.average(miss) - 0.5 * self.over_pairs(normal_distance)


def mixture(d: Distribution, grid: Grid, view: Callable[[Distribution], Family]) -> Family:
    if d.event_dim:
        return Opaque(d, grid, view)
    components = Mixed(d, grid, view).components
    for kind, family in (
        (Normal, NormalMixture),
        (Continuous, DensityMixture),
        (Counts | Table, CountMixture),
    ):
        if all(isinstance(c, kind) and c.has_density for c in components):
            return family(d, grid, view)
    return Uneven(d, grid, view)


class Gated(Family):
    """Zero with probability ``gate``, and otherwise a draw from the rest. Abstract."""

    @cached_property
    def base(self) -> Any:
        return self.view(self.d.base_dist)

    @property
    def parts(self) -> list[Family]:
        return [self.base]

    @property
    def log_gates(self) -> tuple[Array, Array]:
        """log gate and log(1 − gate)."""
        if hasattr(self.d, "gate_logits"):
            t = self.parameter("gate_logits")
            return -softplus(-t), -softplus(t)
        return safe_log(self.parameter("gate")), safe_log(1 - self.parameter("gate"))

    @property
    def log_share(self) -> Array:
        """The log of the factor on the base's probabilities away from zero."""
        return self.log_gates[1]

    @property
    def log_zero(self) -> Array:
        return self.log_gates[0]

    def support_bounds(self) -> tuple[Any, Any]:
        low, high = self.base.support_bounds()
        return (np if is_static(low) else jnp).minimum(low, 0), high

    def log_prob(self, y: ArrayLike) -> Array:
        y = real(y)
        return self.gated(y, self.base.log_prob(jnp.where(y == 0, 1, y)))

    def gated(self, y: Array, log_base: Array) -> Array:
        return jnp.where(y == 0, self.log_zero, self.log_share + log_base)

    def cdf(self, y: ArrayLike) -> Array:
        y, share = real(y), jnp.exp(self.log_share)
        below = self.base.cdf(y)
        return jnp.where(y < 0, share * below, 1 - share * (1 - below))

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_share) * self.base.mean

    @property
    def variance(self) -> Array:
        share = jnp.exp(self.log_share)
        return share * (self.base.variance + (1 - share) * self.base.mean**2)


class GatedCounts(Gated, Counts):
    """A gate on a distribution of counts. Abstract."""

    def log_density(self, y: Array) -> Array:
        return self.gated(y, self.base.log_between_bounds(y))

    def edges(self) -> Array:
        return joined([real(np.arange(2)), self.base.edges()], self.d.batch_shape)

    def span(self) -> tuple[Array, Array]:
        start, stop = (jnp.broadcast_to(end, self.d.batch_shape) for end in self.base.span())
        return jnp.minimum(start, 0), stop


class ZeroInflated(GatedCounts):
    @property
    def log_zero(self) -> Array:
        return log_add(self.log_gates[0], self.log_share + self.base.log_prob(0))

    def power_integral(self, power: float) -> Array:
        rest = self.base.power_integral(power) - jnp.exp(power * self.base.log_prob(0))
        return jnp.exp(power * self.log_zero) + jnp.exp(power * self.log_share) * rest

    @property
    def mode(self) -> Array:
        peak = self.base.mode
        return jnp.where(self.log_zero >= self.log_prob(peak), 0, peak)


class CountHurdle(GatedCounts):
    @property
    def log_share(self) -> Array:
        positive = -jnp.expm1(self.base.log_prob(0))
        return self.log_gates[1] - jnp.log(jnp.maximum(positive, limits()[0] ** 2))

    @property
    def vanished(self) -> Array:
        """Where the base has underflowed to a point at zero. The limit puts the rest at one."""
        return self.base.log_prob(0) > -(limits()[0] ** 2)

    def gated(self, y: Array, log_base: Array) -> Array:
        return jnp.where(self.vanished & (y == 1), self.log_gates[1], super().gated(y, log_base))

    @property
    def mean(self) -> Array:
        return jnp.where(self.vanished, jnp.exp(self.log_gates[1]), super().mean)

    def cdf(self, y: ArrayLike) -> Array:
        # Where the base is nearly always zero, 1 − F of the base has no digits left.
        return Counts.cdf(self, y)


class DensityHurdle(Gated, Continuous):
    has_density = False

    def knots(self) -> Array:
        return joined([real(np.zeros(1)), self.base.knots()], self.d.batch_shape)

    def inverse(self, q: Array) -> Array:
        gate, share = (jnp.exp(x) for x in self.log_gates)
        below = share * self.base.cdf(0)
        zero = (q >= below) & (q <= below + gate)
        level = jnp.where(q < below, q, q - gate) / jnp.where(zero, 1, share)
        return jnp.where(zero, 0, self.base.quantile(jnp.where(zero, 0.5, level)))


def hurdle(d: Distribution, grid: Grid, view: Callable[[Distribution], Family]) -> Family:
    return (CountHurdle if view(d.base_dist).discrete else DensityHurdle)(d, grid, view)
