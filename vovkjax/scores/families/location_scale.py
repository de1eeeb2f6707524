"""Closed forms for the symmetric location-scale families."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, logit, ndtr, ndtri
from jax.typing import ArrayLike

from vovkjax.scores import incomplete, special
from vovkjax.scores.families.continuous import Continuous, Meanless
from vovkjax.scores.special import LOG_2PI, limits, log_gamma_ratio, real, softplus


class Symmetric(Continuous):
    """loc + scale × Z, given by methods for the standard variable Z. Abstract."""

    @property
    def loc(self) -> Array:
        return self.parameter("loc")

    @property
    def scale(self) -> Array:
        return self.positive("scale")

    def standard(self, y: ArrayLike) -> Array:
        return (real(y) - self.loc) / self.scale

    def standard_log_density(self, z: Array) -> Array:
        raise NotImplementedError

    def standard_log_cdf(self, z: Array) -> Array:
        raise NotImplementedError

    def standard_power_integral(self, power: float) -> ArrayLike:
        raise NotImplementedError

    def log_prob(self, y: ArrayLike) -> Array:
        return self.standard_log_density(self.standard(y)) - jnp.log(self.scale)

    @property
    def mode(self) -> Array:
        return self.loc

    def cumulative(self, y: Array) -> Array:
        return jnp.exp(self.standard_log_cdf(self.standard(y)))

    def power_integral(self, power: float) -> Array:
        return self.scale ** (1 - power) * self.standard_power_integral(power)


class Normal(Symmetric):
    def standard_log_density(self, z: Array) -> Array:
        return -0.5 * z * z - 0.5 * LOG_2PI

    def standard_log_cdf(self, z: Array) -> Array:
        return log_ndtr(z, series_order=8 if z.dtype == jnp.float64 else 5)

    def standard_power_integral(self, power: float) -> float:
        return math.exp(0.5 * (1 - power) * LOG_2PI) / math.sqrt(power)

    def cdf(self, y: ArrayLike) -> Array:
        return ndtr(self.standard(y))

    def inverse(self, q: Array) -> Array:
        return self.loc + self.scale * ndtri(q)

    def crps(self, y: ArrayLike) -> Array:
        scale = self.moderate("scale")
        return special.normal_distance(real(y) - self.loc, scale) - scale / math.sqrt(math.pi)


class Logistic(Symmetric):
    def standard_log_density(self, z: Array) -> Array:
        return -softplus(z) - softplus(-z)

    def standard_log_cdf(self, z: Array) -> Array:
        return -softplus(-z)

    def standard_power_integral(self, power: float) -> float:
        return math.exp(2 * math.lgamma(power) - math.lgamma(2 * power))

    def inverse(self, q: Array) -> Array:
        return self.loc + self.scale * logit(q)

    def crps(self, y: ArrayLike) -> Array:
        return self.scale * (-self.standard_log_density(self.standard(y)) - 1)


class Laplace(Symmetric):
    @property
    def kinks(self) -> list[Array]:
        return [self.loc]

    def standard_log_density(self, z: Array) -> Array:
        return jnp.minimum(z, -z) - math.log(2)

    def standard_log_cdf(self, z: Array) -> Array:
        left = jnp.where(z < 0, z, -z)
        return jnp.where(z < 0, left - math.log(2), jnp.log1p(-0.5 * jnp.exp(left)))

    def standard_power_integral(self, power: float) -> float:
        return 2 ** (1 - power) / power

    def inverse(self, q: Array) -> Array:
        z = jnp.log(2 * jnp.where(q < 0.5, q, 1 - q))
        return self.loc + self.scale * jnp.where(q < 0.5, z, -z)

    def crps(self, y: ArrayLike) -> Array:
        z = jnp.abs(self.standard(y))
        return self.scale * (z + jnp.exp(-z) - 0.75)


class SoftLaplace(Symmetric):
    def standard_log_density(self, z: Array) -> Array:
        return math.log(2 / math.pi) - 0.5 * (softplus(2 * z) + softplus(-2 * z))

    def standard_log_cdf(self, z: Array) -> Array:
        near = jnp.clip(z, -20, 40)
        return jnp.log(jnp.arctan(jnp.exp(near)) * (2 / math.pi)) + jnp.minimum(z + 20, 0)

    def standard_power_integral(self, power: float) -> float:
        ratio = math.exp(math.lgamma(power / 2) - math.lgamma((power + 1) / 2))
        return math.pi ** (0.5 - power) * ratio

    def inverse(self, q: Array) -> Array:
        return real(self.d.icdf(q))


class Cauchy(Symmetric, Meanless):
    def standard_log_density(self, z: Array) -> Array:
        return -jnp.log1p(z * z) - math.log(math.pi)

    def standard_log_cdf(self, z: Array) -> Array:
        return jnp.log(jnp.arctan2(jnp.ones_like(z), -z) / math.pi)

    def standard_power_integral(self, power: float) -> float:
        return math.pi ** (0.5 - power) * math.exp(math.lgamma(power - 0.5) - math.lgamma(power))

    def crps(self, y: ArrayLike) -> Array:
        z = self.standard(y)
        return self.scale * (2 * z * jnp.arctan(z) - jnp.log1p(z * z) + math.log(4)) / math.pi


class StudentT(Symmetric):
    @property
    def df(self) -> Array:
        return self.moderate("df")

    def standard_log_density(self, z: Array) -> Array:
        return _log_peak(self.df) - 0.5 * (self.df + 1) * jnp.log1p(z * z / self.df)

    def standard_log_cdf(self, z: Array) -> Array:
        df = self.df
        # Near zero the incomplete beta function is singular in z², so take the series.
        central = jnp.abs(z) < 1e-3 * jnp.sqrt(jnp.minimum(df, 1))
        near = jnp.where(central, z, 0)
        series = 0.5 + jnp.exp(_log_peak(df)) * near * (1 - (df + 1) * near**2 / (6 * df))
        square = jnp.where(central, 1, jnp.minimum(jnp.abs(z), limits()[1])) ** 2
        tail = 0.5 * incomplete.betainc(df / 2, 0.5, jnp.log(df) - jnp.log(square))
        return special.safe_log(jnp.where(central, series, jnp.where(z < 0, tail, 1 - tail)))

    def standard_power_integral(self, power: float) -> Array:
        df = self.df
        width = 0.5 * jnp.log(math.pi * df) - log_gamma_ratio(power * (df + 1) / 2 - 0.5, 0.5)
        return jnp.exp(power * _log_peak(df) + width)

    def crps(self, y: ArrayLike) -> Array:
        """Jordan, Krüger and Lerch (2019), whose formula holds down to df = ½."""
        z = self.standard(y)

        def spread(df: Array) -> Array:
            ends = jnp.exp(0.5 * (1 - df) * jnp.log1p(z * z / df))
            pair = jnp.exp(log_gamma_ratio(df / 2, 0.5) - log_gamma_ratio(df - 0.5, 0.5))
            return 2 * df * jnp.exp(_log_peak(df)) * (ends - pair) / (df - 1)

        # The singularity at df = 1 is removable; interpolate across it.
        gap = float(jnp.finfo(z.dtype).eps) ** (1 / 3)
        df = jnp.where(self.df <= 0.5, 2, self.df)
        near = jnp.abs(df - 1) < gap
        value = spread(jnp.where(near, 1 + gap, df))
        weight = jnp.where(near, (1 + gap - df) / (2 * gap), 0)
        value += weight * (spread(real(1 - gap)) - value)
        value += z * (2 * jnp.exp(self.standard_log_cdf(z)) - 1)
        return jnp.where(self.df <= 0.5, jnp.inf, self.scale * value)


def _log_peak(df: Array) -> Array:
    """The log density of Student's t at zero."""
    return log_gamma_ratio(df / 2, 0.5) - 0.5 * jnp.log(math.pi * df)
