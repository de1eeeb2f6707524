"""Distributions with a density on the line, by quadrature between their quantiles."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from vovkjax.scores.families.base import Family
from vovkjax.scores.quadrature import ahead, integration_nodes, invert, joined
from vovkjax.scores.special import clamp, guarded, limits, real

KNOT_LEVELS = np.array([0.01, 0.5, 0.99])
NEGLIGIBLE_LOG_DENSITY = -600.0


class Continuous(Family):
    """Everything from the density and the distribution function. Abstract."""

    def knots(self) -> Array:
        """Points that split the mass, along the first axis, including any kink."""
        levels = ahead(KNOT_LEVELS, len(self.d.batch_shape))
        knots = self.inverse(levels)
        knots = self.bisect(levels) if knots is None else lax.stop_gradient(knots)
        return joined([knots, *(kink[None] for kink in self.kinks)], self.d.batch_shape)

    @property
    def kinks(self) -> list[Array]:
        """Where the density is not smooth, inside the support."""
        return []

    def inverse(self, q: Array) -> Array | None:
        """The quantile in closed form, if there is one."""
        return None

    def nodes(self, y: Array | None = None) -> tuple[Array, Array, Array]:
        """Nodes and weights over the support, split at ``y``, and a point amid the mass."""
        low, high = self.bounds()
        knots = self.knots()
        shape = jnp.broadcast_shapes(self.d.batch_shape, jnp.shape(0 if y is None else y))
        knots = joined([knots], shape)
        safe = lax.stop_gradient(knots[len(knots) // 2])
        if y is not None:
            y = clamp(y, low, high)
            knots = joined([knots, y[None]], shape)
        x, w = integration_nodes(knots, low, high, self.grid)
        return x, w, safe

    def log_density_at(self, x: Array, safe: Array) -> Array:
        """The log density at nodes, some so remote that a formula overflows there."""
        value = guarded(self.log_prob, x, _matters, safe)
        return jnp.where(_matters(value), value, -jnp.inf) + 0 * self.log_prob(safe).clip(-1, 1)

    def expect(self, function: Callable[[Array], Array]) -> Array:
        x, w, safe = self.nodes()
        masses = w * jnp.exp(self.log_density_at(x, safe))
        return jnp.sum(masses * function(jnp.where(masses == 0, safe, x)), 0)

    def power_integral(self, power: float) -> Array:
        x, w, safe = self.nodes()
        return jnp.sum(w * jnp.exp(power * self.log_density_at(x, safe)), 0)

    def interior(self) -> Array:
        """Some point strictly inside the support."""
        low, high = self.bounds()
        inner = jnp.where(jnp.isfinite(low), low + 1, jnp.where(jnp.isfinite(high), high - 1, 0))
        return lax.stop_gradient(jnp.where(jnp.isfinite(high - low), (low + high) / 2, inner))

    def cumulative(self, y: Array) -> Array:
        """F(y), strictly inside the support."""
        return real(self.d.cdf(y))

    def cdf(self, y: ArrayLike) -> Array:
        y = real(y)
        low, high = self.bounds()
        outside = (y <= low) | (y >= high)
        value = self.cumulative(jnp.where(outside, self.interior(), y))
        return jnp.where(outside, real(y >= high), value)

    def quantile(self, q: ArrayLike) -> Array:
        closed = self.inverse(real(q))
        return self.solve(real(q)) if closed is None else closed

    def bisect(self, q: Array) -> Array:
        low, high = self.bounds()
        start = jnp.broadcast_to(jnp.maximum(low, -limits()[1]), self.d.batch_shape)
        return invert(self.cdf, q, start, jnp.minimum(high, limits()[1]))

    def solve(self, q: Array) -> Array:
        """The quantile by bisection, with the derivatives of the implicit function theorem."""
        low, high = self.bounds()
        x = self.bisect(q)
        # Each Newton step, of length zero, doubles the number of derivatives that are right.
        for _ in range(2):
            miss = self.cdf(x) - q
            log_p = self.log_prob(x)
            slope = jnp.exp(jnp.where(jnp.abs(log_p) < np.log(limits()[1]), log_p, 0))
            x = x - (miss - lax.stop_gradient(miss)) / slope
        return jnp.where(q == 0, low, jnp.where(q == 1, high, x))

    def crps(self, y: ArrayLike) -> Array:
        y = real(y)
        x, w, safe = self.nodes(y)
        cdf = guarded(self.cdf, x, lambda f: (f > limits()[0]) & (f < 1), safe)
        # A remote node, where the formula fails, lies wholly above or below the mass.
        cdf = jnp.where(jnp.isnan(cdf), real(x > safe), cdf)
        inside = jnp.sum(w * jnp.where(x < y, cdf, 1 - cdf) ** 2, 0)
        return inside + jnp.abs(y - clamp(y, *self.bounds())) + 0 * self.cdf(safe)


class Invertible(Continuous):
    """A distribution for which NumPyro has a sound ``cdf`` and ``icdf``."""

    def inverse(self, q: Array) -> Array:
        return real(self.d.icdf(q))


class Meanless(Invertible):
    """Likewise, with a tail too heavy for a mean."""

    @property
    def mean(self) -> Array:
        raise self.lacks("mean", instead='"absolute" or "log"')

    @property
    def variance(self) -> Array:
        raise self.lacks("variance")


class OtherContinuous(Continuous):
    """Any other density, with or without a distribution function of its own."""

    def has(self, method: str) -> bool:
        try:
            getattr(self.d, method)(real(0.5))
        except (NotImplementedError, ImportError):  # NumPyro defers some to an optional package.
            return False
        return True

    def knots(self) -> Array:
        if self.has("cdf"):
            return super().knots()
        low, high = self.bounds()
        try:
            centre, spread = real(self.d.mean), jnp.sqrt(real(self.d.variance))
        except NotImplementedError:
            centre, spread = self.feasible(jnp.zeros(self.d.batch_shape)), real(1)
        steps = ahead(np.array([-4.0, -1.5, 0, 1.5, 4]), len(self.d.batch_shape))
        return lax.stop_gradient(jnp.clip(centre + spread * steps, low, high))

    def cumulative(self, y: Array) -> Array:
        if self.has("cdf"):
            return super().cumulative(y)
        x, w, safe = self.nodes(y)
        beyond = jnp.where(y < safe, x < y, x > y)
        tail = jnp.sum(beyond * w * jnp.exp(self.log_density_at(x, safe)), 0)
        return jnp.where(y < safe, tail, 1 - tail)

    def inverse(self, q: Array) -> Array | None:
        return real(self.d.icdf(q)) if self.has("icdf") else None

    def missed_mass(self) -> Array:
        return jnp.abs(1 - self.expect(jnp.ones_like))


def _matters(log_density: Array) -> Array:
    return (log_density > NEGLIGIBLE_LOG_DENSITY) & (log_density < jnp.inf)
