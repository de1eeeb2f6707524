"""Densities made from another by truncating, transforming or folding it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import ComposeTransform

from vovkjax.scores.families.base import Family
from vovkjax.scores.families.continuous import Continuous
from vovkjax.scores.families.location_scale import Cauchy, Normal
from vovkjax.scores.families.points import Opaque
from vovkjax.scores.incomplete import gammainc, gammaincc
from vovkjax.scores.quadrature import Grid, ahead, joined
from vovkjax.scores.special import clamp, guarded, real, safe_log


class Derived(Continuous):
    """A density built on ``d.base_dist``. Abstract."""

    @cached_property
    def base(self) -> Any:
        return self.view(self.d.base_dist)

    @property
    def parts(self) -> list[Family]:
        return [self.base]


class Restricted(Derived):
    """The base density, renormalised on the support. Abstract."""

    def log_mass(self, a: Array, b: Array) -> Array:
        """The base's log probability of [a, b]."""
        raise NotImplementedError

    def faults(self) -> Iterator[Any]:
        low, high = self.support_bounds()
        yield low > high
        yield from super().faults()

    def feasible(self, y: Array) -> Array:
        return self.interior()

    def log_density(self, y: Array) -> Array:
        return self.base.log_prob(y) - self.log_mass(*self.bounds())

    def cumulative(self, y: Array) -> Array:
        low, high = self.bounds()
        return jnp.exp(self.log_mass(low, y) - self.log_mass(low, high))

    @property
    def mode(self) -> Array:
        return clamp(self.base.mode, *self.bounds())

    @property
    def kinks(self) -> list[Array]:
        return [clamp(kink, *self.bounds()) for kink in self.base.kinks]

    @property
    def mean(self) -> Array:
        return self.expect(lambda x: x)

    @property
    def variance(self) -> Array:
        mean = self.mean
        return self.expect(lambda x: (x - mean) ** 2)


class Truncated(Restricted):
    """A truncated symmetric family. Working in logs keeps a remote interval's mass above zero."""

    def log_mass(self, a: Array, b: Array) -> Array:
        flip = a - self.base.loc > self.base.loc - b

        def log_tail(end: Array) -> Array:
            finite = jnp.isfinite(end)
            z = self.base.standard(jnp.where(finite, end, 0))
            value = self.base.standard_log_cdf(jnp.where(flip, -z, z))
            return jnp.where(finite, value, jnp.where((end > 0) != flip, 0, -jnp.inf))

        outer, inner = log_tail(jnp.where(flip, a, b)), log_tail(jnp.where(flip, b, a))
        gap = jnp.where(outer == -jnp.inf, 0, jnp.minimum(inner - outer, 0))
        return outer + safe_log(-jnp.expm1(gap))

    @property
    def mean(self) -> Array:
        if isinstance(self.base, Cauchy) and not self.bounded:
            raise self.lacks("mean", instead='"absolute" or "log"')
        if not isinstance(self.base, Normal):
            return super().mean
        low, high = (
            jnp.isfinite(end) * jnp.exp(self.log_prob(jnp.where(jnp.isfinite(end), end, self.mode)))
            for end in self.bounds()
        )
        return self.base.loc + self.base.scale**2 * (low - high)


class TruncatedGamma(Restricted):
    def bounds(self) -> tuple[Array, Array]:
        low, high = super().bounds()
        return jnp.where(low < 0, 0, low), high

    def log_mass(self, a: Array, b: Array) -> Array:
        shape, rate = self.base.shape_and_rate
        finite = jnp.isfinite(b)
        a, b = rate * a, rate * jnp.where(finite, b, 1)
        upper = gammaincc(shape, a) - jnp.where(finite, gammaincc(shape, b), 0)
        lower = jnp.where(finite, gammainc(shape, b), 1) - gammainc(shape, a)
        return safe_log(jnp.maximum(jnp.where(a > shape, upper, lower), 0))


class Transformed(Derived):
    """A monotone function of a density on the line."""

    @cached_property
    def transform(self) -> ComposeTransform:
        return ComposeTransform(self.d.transforms)

    @property
    def rising(self) -> Array:
        try:
            return jnp.asarray(math.prod(part.sign for part in self.d.transforms)) > 0
        except NotImplementedError:
            raise self.lacks("distribution function, as a transform has no known sign") from None

    def bounds(self) -> tuple[Array, Array]:
        # The declared support is only the last transform's codomain, which may be wider.
        safe = self.base.interior()

        def image(end: Array) -> Array:
            finite = jnp.isfinite(end)
            return guarded(self.transform, end, lambda x: finite & jnp.isfinite(x), safe)

        a, b = map(image, self.base.bounds())
        low, high = super().bounds()
        a, b = jnp.where(self.rising, a, b), jnp.where(self.rising, b, a)
        return jnp.where(jnp.isnan(a), low, a), jnp.where(jnp.isnan(b), high, b)

    def feasible(self, y: Array) -> Array:
        return lax.stop_gradient(self.transform(self.base.interior()))

    def log_density(self, y: Array) -> Array:
        slope = real(0)
        for part in reversed(self.d.transforms):
            x = part.inv(y)
            slope, y = slope + part.log_abs_det_jacobian(x, y), x
        return self.base.log_prob(y) - slope

    def cumulative(self, y: Array) -> Array:
        cdf = self.base.cdf(self.transform.inv(y))
        return jnp.where(self.rising, cdf, 1 - cdf)

    def inverse(self, q: Array) -> Array:
        return self.transform(self.base.quantile(jnp.where(self.rising, q, 1 - q)))

    def knots(self) -> Array:
        knots = self.transform(ahead(self.base.knots(), len(self.d.batch_shape)))
        return jnp.sort(joined([knots], self.d.batch_shape), axis=0)


class Folded(Derived):
    """The absolute value of a density on the line."""

    def log_density(self, y: Array) -> Array:
        return jnp.logaddexp(self.base.log_prob(y), self.base.log_prob(-y))

    def cumulative(self, y: Array) -> Array:
        return self.base.cdf(y) - self.base.cdf(-y)

    @property
    def kinks(self) -> list[Array]:
        return [jnp.abs(kink) for kink in self.base.kinks]


def _of_a_density(family: type[Derived]) -> Callable[..., Family]:
    def choose(d: Distribution, grid: Grid, view: Callable[[Distribution], Family]) -> Family:
        base = view(d.base_dist)
        plain = isinstance(base, Continuous) and base.has_density
        return (family if plain and not d.event_dim + d.base_dist.event_dim else Opaque)(
            d, grid, view
        )

    return choose


transformed = _of_a_density(Transformed)
folded = _of_a_density(Folded)
