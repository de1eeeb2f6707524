"""Point forecasts, vectors, and distributions that have only a logarithmic score."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from vovkjax.scores.families.base import Family
from vovkjax.scores.special import LOG_2PI, log_gamma_ratio, real

POINT_LOSSES = '"squared_error", "absolute", "zero_one" or pinball(level)'


class Delta(Family):
    """A point forecast. Each component of a vector is a point of its own."""

    def log_prob(self, y: ArrayLike) -> Array:
        raise self.lacks("density, being a point forecast", POINT_LOSSES)

    def power_integral(self, power: float) -> Array:
        raise self.lacks("density, being a point forecast", POINT_LOSSES)

    @property
    def mode(self) -> Array:
        return self.mean

    def cdf(self, y: ArrayLike) -> Array:
        return real(self.mean <= real(y))

    def quantile(self, q: ArrayLike) -> Array:
        return self.mean + jnp.zeros(jnp.shape(q))

    def crps(self, y: ArrayLike) -> Array:
        miss = real(y) - self.mean
        return jnp.maximum(miss, -miss)


class Opaque(Family):
    """A distribution of which only NumPyro's ``log_prob`` and moments are known."""


class Uneven(Family):
    """Its ``log_prob`` is a density in places and a probability in others, as under censoring."""

    has_density = False

    def log_prob(self, y: ArrayLike) -> Array:
        return self.log_density(real(y))


class Gaussian(Family):
    """Any multivariate Normal: ∫ p^a = p(mean)^(a − 1) / a^(d/2)."""

    @property
    def mode(self) -> Array:
        return self.mean

    def power_integral(self, power: float) -> Array:
        size = math.prod(self.d.event_shape)
        if hasattr(self.d, "scale_tril"):
            log_peak = -_log_determinant(self.parameter("scale_tril")) - 0.5 * size * LOG_2PI
        else:
            log_peak = self.log_density(self.mean)
        return jnp.exp((power - 1) * log_peak - 0.5 * size * math.log(power))


class MultivariateStudentT(Family):
    @property
    def mode(self) -> Array:
        return self.parameter("loc")

    def power_integral(self, power: float) -> Array:
        df, half = self.positive("df"), self.d.event_shape[0] / 2
        log_volume = half * jnp.log(math.pi * df) + _log_determinant(self.parameter("scale_tril"))
        shapes = power * log_gamma_ratio(df / 2, half)
        shapes -= log_gamma_ratio(power * (df / 2 + half) - half, half)
        return jnp.exp(shapes + (1 - power) * log_volume)


class Dirichlet(Family):
    def power_integral(self, power: float) -> Array:
        def log_beta(a: Array) -> Array:
            return lax.lgamma(a).sum(-1) - lax.lgamma(a.sum(-1))

        a = self.positive("concentration")
        b = power * (a - 1) + 1
        value = jnp.exp(log_beta(jnp.where(b <= 0, 1, b)) - power * log_beta(a))
        return jnp.where((b <= 0).any(-1), jnp.inf, value)


def _log_determinant(triangle: Array) -> Array:
    return jnp.log(jnp.diagonal(triangle, axis1=-2, axis2=-1)).sum(-1)
