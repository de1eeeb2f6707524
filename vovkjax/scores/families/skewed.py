"""Closed forms for densities on a half-line or an interval."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import logit, ndtr, ndtri
from jax.typing import ArrayLike

from vovkjax.scores import incomplete, special
from vovkjax.scores.families.base import Family
from vovkjax.scores.families.continuous import Continuous
from vovkjax.scores.special import LOG_2PI, log_beta, log_gamma_ratio, real


class Gamma(Continuous):
    @property
    def shape_and_rate(self) -> tuple[Array, Array]:
        return self.moderate("concentration"), self.moderate("rate")

    def log_density(self, y: Array) -> Array:
        a, rate = self.shape_and_rate
        return jnp.log(a) - jnp.log(y) - special.deviance(a, rate * y) - special.stirling_gap(a)

    @property
    def mode(self) -> Array:
        a, rate = self.shape_and_rate
        return jnp.maximum(a - 1, 0) / rate

    def cumulative(self, y: Array) -> Array:
        a, rate = self.shape_and_rate
        return incomplete.gammainc(a, rate * y)

    def power_integral(self, power: float) -> Array:
        a, rate = self.shape_and_rate
        diverges = power * (a - 1) + 1 <= 0
        a = jnp.where(diverges, 1, a)
        b = power * (a - 1) + 1
        # p^power over the Gamma(b, power) density is constant; read it off at x = a.
        log_ratio = power * incomplete.gamma_log_density(a, a)
        log_ratio -= incomplete.gamma_log_density(b, power * a) + math.log(power)
        return jnp.where(diverges, jnp.inf, jnp.exp(log_ratio) * rate ** (power - 1))

    def crps(self, y: ArrayLike) -> Array:
        """Scheuerer and Möller (2015)."""
        y = real(y)
        a, rate = self.shape_and_rate
        x = rate * jnp.where(y > 0, y, 1)
        edge = jnp.where(y > 0, jnp.exp(incomplete.gamma_log_density(a + 1, x)), 0)
        pair = jnp.exp(log_gamma_ratio(a, 0.5)) / math.sqrt(math.pi)
        return (y - a / rate) * (2 * self.cdf(y) - 1) + (2 * a * edge - pair) / rate


class Exponential(Continuous):
    @property
    def rate(self) -> Array:
        return self.moderate("rate")

    def log_prob(self, y: ArrayLike) -> Array:
        y = real(y)
        return jnp.where(y < 0, -jnp.inf, jnp.log(self.rate) - self.rate * y)

    @property
    def mode(self) -> Array:
        return 0 * self.rate

    def inverse(self, q: Array) -> Array:
        return -jnp.log1p(-q) / self.rate

    def power_integral(self, power: float) -> Array:
        return self.rate ** (power - 1) / power

    def crps(self, y: ArrayLike) -> Array:
        return jnp.abs(real(y)) + (0.5 - 2 * self.cdf(y)) / self.rate


class LogNormal(Continuous):
    def log_density(self, y: Array) -> Array:
        z = (jnp.log(y) - self.parameter("loc")) / self.positive("scale")
        return -0.5 * (z * z + LOG_2PI) - jnp.log(self.positive("scale")) - jnp.log(y)

    @property
    def mode(self) -> Array:
        return jnp.exp(self.parameter("loc") - self.parameter("scale") ** 2)

    def inverse(self, q: Array) -> Array:
        return jnp.exp(self.parameter("loc") + self.parameter("scale") * ndtri(q))

    def power_integral(self, power: float) -> Array:
        loc, scale, excess = self.parameter("loc"), self.positive("scale"), power - 1
        log_width = loc + jnp.log(scale) + 0.5 * LOG_2PI
        return jnp.exp((excess * scale) ** 2 / (2 * power) - excess * log_width) / math.sqrt(power)

    def crps(self, y: ArrayLike) -> Array:
        """Baran and Lerch (2015)."""
        y, loc, scale = real(y), self.parameter("loc"), self.positive("scale")
        z = (jnp.log(jnp.where(y > 0, y, 1)) - loc) / scale
        below = jnp.where(y > 0, ndtr(z - scale), 0)
        return y * (2 * self.cdf(y) - 1) + 2 * self.mean * (ndtr(-scale / math.sqrt(2)) - below)


class Weibull(Continuous):
    def log_density(self, y: Array) -> Array:
        k = self.moderate("concentration")
        log_hazard = k * (jnp.log(y) - jnp.log(self.positive("scale")))
        return jnp.log(k) - jnp.log(y) + log_hazard - jnp.exp(log_hazard)

    def inverse(self, q: Array) -> Array:
        hazard = -jnp.log1p(-q)
        return self.moderate("scale") * hazard ** (1 / self.parameter("concentration"))

    def cumulative(self, y: Array) -> Array:
        return -jnp.expm1(-((y / self.moderate("scale")) ** self.parameter("concentration")))

    def power_integral(self, power: float) -> Array:
        k = self.positive("concentration")
        b = power - (power - 1) / k
        safe = jnp.where(b <= 0, 1, b)
        value = jnp.exp(lax.lgamma(safe) - safe * math.log(power))
        return jnp.where(b <= 0, jnp.inf, value * (k / self.positive("scale")) ** (power - 1))


class Beta(Continuous):
    @property
    def shapes(self) -> tuple[Array, Array]:
        return self.moderate("concentration1"), self.moderate("concentration0")

    def log_density(self, y: Array) -> Array:
        return incomplete.beta_log_density(*self.shapes, y)

    def cumulative(self, y: Array) -> Array:
        return incomplete.betainc(*self.shapes, logit(y))

    def power_integral(self, power: float) -> Array:
        a, b = self.shapes
        c, d = power * (a - 1) + 1, power * (b - 1) + 1
        diverges = (c <= 0) | (d <= 0)
        top = log_beta(jnp.where(diverges, 1, c), jnp.where(diverges, 1, d))
        return jnp.where(diverges, jnp.inf, jnp.exp(top - power * log_beta(a, b)))

    def crps(self, y: ArrayLike) -> Array:
        """Taillardat and others (2016)."""
        y = real(y)
        a, b = self.shapes
        inside = (y > 0) & (y < 1)
        x = jnp.where(inside, y, 0.5)
        edge = jnp.where(inside, x * (1 - x) * jnp.exp(self.log_density(x)), 0)
        pair = jnp.exp(log_beta(2 * a, 2 * b) - 2 * log_beta(a, b))
        return (y - a / (a + b)) * (2 * self.cdf(y) - 1) + 2 * (edge - pair) / (a + b)


class Kumaraswamy(Continuous):
    def cumulative(self, y: Array) -> Array:
        a, b = self.parameter("concentration1"), self.parameter("concentration0")
        return -jnp.expm1(b * jnp.log1p(-(y**a)))

    def inverse(self, q: Array) -> Array:
        a, b = self.parameter("concentration1"), self.parameter("concentration0")
        return (-jnp.expm1(jnp.log1p(-q) / b)) ** (1 / a)


class Uniform(Continuous):
    def faults(self) -> Iterator[Any]:
        yield self.parameter("low") > self.parameter("high")

    def inverse(self, q: Array) -> Array:
        low, high = self.bounds()
        return low + q * (high - low)

    def power_integral(self, power: float) -> Array:
        low, high = self.bounds()
        return (high - low) ** (1 - power)

    def crps(self, y: ArrayLike) -> Array:
        low, high = self.bounds()
        y, cdf = real(y), self.cdf(y)
        return jnp.abs(y - special.clamp(y, low, high)) + (high - low) * (cdf * cdf - cdf + 1 / 3)


class AsymmetricLaplace(Continuous):
    @property
    def mode(self) -> Array:
        return self.parameter("loc")

    def inverse(self, q: Array) -> Array:
        return real(self.d.icdf(q))

    @property
    def kinks(self) -> list[Array]:
        return [self.mode]


class VonMises(Family):
    """Angles have a density, but no order and so no quantiles."""

    @property
    def mode(self) -> Array:
        return real(self.d.mean)

    @property
    def mean(self) -> Array:
        raise self.lacks("arithmetic mean, being circular")

    def power_integral(self, power: float) -> Array:
        k = self.parameter("concentration")
        top, bottom = special.scaled_bessel(0, power * k), special.scaled_bessel(0, k)
        return (2 * math.pi) ** (1 - power) * top / bottom**power
