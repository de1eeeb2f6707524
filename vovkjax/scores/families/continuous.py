"""Distributions with a density on the line, by quadrature between their quantiles."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from vovkjax.scores.families.base import Family
from vovkjax.scores.quadrature import ahead, integration_nodes, invert
from vovkjax.scores.special import guarded, limits, real

KNOT_LEVELS = np.array([0.01, 0.5, 0.99])
NEGLIGIBLE_LOG_DENSITY = -600.0


class Continuous(Family):
    """Everything from the density and the distribution function. Abstract."""

    def knots(self) -> Array:
        """Points that split the mass, sorted along the first axis, including any kink."""
        return self.quantile(ahead(KNOT_LEVELS, len(self.d.batch_shape)))

    def nodes(self, y: Array | None = None, *, upto: bool = False) -> tuple[Array, Array, Array]:
        """Nodes and weights over the support, split at ``y`` or ending there, and a safe point."""
        low, high = self.bounds()
        knots = self.knots()
        shape = jnp.broadcast_shapes(self.d.batch_shape, jnp.shape(0 if y is None else y))
        knots = jnp.broadcast_to(ahead(knots, len(shape)), knots.shape[:1] + shape)
        safe = lax.stop_gradient(knots[len(knots) // 2])
        if y is not None:
            y = jnp.broadcast_to(_clamp(y, low, high), shape)
            knots = jnp.sort(jnp.concatenate([knots, y[None]]), axis=0)
        x, w = integration_nodes(knots, low, high, self.grid)
        return x, (jnp.where(x < y, w, 0) if upto else w), safe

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

    def cumulative(self, y: Array) -> Array:
        """F(y), strictly inside the support."""
        return real(self.d.cdf(y))

    def cdf(self, y: ArrayLike) -> Array:
        y = real(y)
        low, high = self.bounds()
        outside = (y <= low) | (y >= high)
        inner = jnp.where(jnp.isfinite(low), low + 1, jnp.where(jnp.isfinite(high), high - 1, 0))
        inner = lax.stop_gradient(jnp.where(jnp.isfinite(high - low), (low + high) / 2, inner))
        value = self.cumulative(jnp.where(outside, inner, y))
        return jnp.where(outside, real(y >= high), value)

    def quantile(self, q: ArrayLike) -> Array:
        return self.solve(real(q))

    def solve(self, q: Array) -> Array:
        """The quantile by bisection, with the derivatives of the implicit function theorem."""
        low, high = self.bounds()
        most = limits()[1]
        start = jnp.broadcast_to(jnp.maximum(low, -most), self.d.batch_shape)
        root = invert(self.cdf, q, start, jnp.minimum(high, most))
        x = root
        # Each Newton step, of length zero, doubles the number of derivatives that are right.
        for _ in range(2):
            miss = self.cdf(x) - q
            log_p = self.log_prob(x)
            slope = jnp.exp(jnp.where(jnp.abs(log_p) < np.log(most), log_p, 0))
            x = x - (miss - lax.stop_gradient(miss)) / slope
        return jnp.where(q == 0, low, jnp.where(q == 1, high, x))

    def crps(self, y: ArrayLike) -> Array:
        y = real(y)
        x, w, safe = self.nodes(y)
        cdf = guarded(self.cdf, x, lambda f: (f > limits()[0]) & (f < 1), safe)
        # A remote node, where the formula fails, lies wholly above or below the mass.
        cdf = jnp.where(jnp.isnan(cdf), real(x > safe), cdf)
        inside = jnp.sum(w * jnp.where(x < y, cdf, 1 - cdf) ** 2, 0)
        return inside + jnp.abs(y - _clamp(y, *self.bounds())) + 0 * self.cdf(safe)


class Invertible(Continuous):
    """A distribution for which NumPyro has a sound ``cdf`` and ``icdf``."""

    def quantile(self, q: ArrayLike) -> Array:
        return real(self.d.icdf(real(q)))


class OtherContinuous(Continuous):
    """Any other density, with or without a distribution function of its own."""

    def has(self, method: str) -> bool:
        try:
            getattr(self.d, method)(real(0.5))
        except (NotImplementedError, ImportError):
            return False
        return True

    def knots(self) -> Array:
        if self.has("cdf"):
            return lax.stop_gradient(super().knots())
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
        x, w, safe = self.nodes(y, upto=True)
        return jnp.sum(w * jnp.exp(self.log_density_at(x, safe)), 0)

    def quantile(self, q: ArrayLike) -> Array:
        return real(self.d.icdf(real(q))) if self.has("icdf") else self.solve(real(q))

    def missed_mass(self) -> Array:
        return jnp.abs(1 - self.expect(jnp.ones_like))


def _matters(log_density: Array) -> Array:
    return (log_density > NEGLIGIBLE_LOG_DENSITY) & (log_density < jnp.inf)


def _clamp(y: Array, low: Array, high: Array) -> Array:
    """Like ``clip``, whose derivative at a tie is split between its arguments."""
    return jnp.where(y < low, low, jnp.where(y > high, high, y))
