"""Distributions over integers, too many to list in general."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from vovkjax.scores import special
from vovkjax.scores.families import parseval, recurrence
from vovkjax.scores.families.base import Family
from vovkjax.scores.quadrature import BLOCKS, ahead, block_edges, invert, summation_nodes
from vovkjax.scores.special import deviance, limits, real, safe_log, softplus, stirling_gap, times


class Counts(Family):
    """Sums over blocks of integers that follow the mean and the spread. Abstract."""

    def window(self) -> tuple[Array, Array]:
        """An interval that holds all but a negligible part of the mass."""
        try:
            mean, variance = real(self.d.mean), real(self.d.variance)
        except NotImplementedError:
            mean, variance = real(jnp.inf), real(jnp.inf)
        reach = 1.5 if self.grid.fine else 1.0
        # The last term covers a tail like a negative binomial's, whose scale is variance / mean.
        spread = 8 * jnp.sqrt(variance)
        tail = 24 * variance / jnp.maximum(jnp.abs(mean), limits()[0])
        known = jnp.isfinite(spread)
        return (
            jnp.where(known, mean - reach * spread, -(1e9**reach)),
            jnp.where(known, mean + reach * (spread + tail + 4), 1e9**reach),
        )

    def span(self) -> tuple[Array, Array]:
        """The first and last outcomes in the window."""
        low, high = self.bounds()
        start, stop = (jnp.broadcast_to(x, self.d.batch_shape) for x in self.window())
        high = jnp.minimum(high, limits()[1])
        ends = jnp.clip(jnp.floor(start), low, high), jnp.clip(jnp.ceil(stop), low, high)
        return lax.stop_gradient(ends)

    def edges(self) -> Array:
        """The edges of the blocks, sorted along the first axis."""
        low, high = self.bounds()
        shape = self.d.batch_shape
        first, last = self.static_bounds()
        if last - first < 2 * BLOCKS:
            pairs = ahead(np.arange(first, last + 3, 2), len(shape))
            return jnp.broadcast_to(jnp.clip(pairs, low, high + 1), pairs.shape[:1] + shape)
        start, last_seen = self.span()
        stop = last_seen + 1
        origin = jnp.where(jnp.isfinite(low), low, start)
        if not self.bounded:
            return origin + block_edges(start - origin, stop - origin, self.grid)
        middle = jnp.floor((start + stop) / 2)
        rising = origin + block_edges(start - origin, middle - origin, self.grid)
        falling = high + 1 - block_edges(high + 1 - stop, high + 1 - middle, self.grid)
        return jnp.concatenate([rising, falling[::-1]])

    def edges_through(self, y: Array) -> Array:
        """The blocks of the integers up to and including y."""
        edges = self.edges()
        edges = ahead(edges, max(y.ndim, edges.ndim - 1))
        return jnp.minimum(edges, jnp.maximum(jnp.floor(y) + 1, edges[0]))

    def masses(self, edges: Array) -> tuple[Array, Array]:
        nodes, weights = summation_nodes(edges)
        return nodes, weights * jnp.exp(self.log_density(nodes))

    def expect(self, function: Callable[[Array], Array]) -> Array:
        nodes, masses = self.masses(self.edges())
        return jnp.sum(masses * function(nodes), 0)

    def missed_mass(self) -> Array:
        return jnp.abs(1 - self.expect(jnp.ones_like))

    @property
    def mode(self) -> Array:
        nodes = jnp.round(summation_nodes(self.edges())[0])
        log_p = self.log_density(nodes)
        best = jnp.take_along_axis(nodes, log_p.argmax(0)[None], 0)[0]
        return jnp.where(jnp.isnan(log_p).any(0), jnp.nan, best)

    def cdf(self, y: ArrayLike) -> Array:
        return jnp.minimum(self.masses(self.edges_through(real(y)))[1].sum(0), 1)

    def quantile(self, q: ArrayLike) -> Array:
        low, high = self.bounds()
        start, stop = self.span()
        found = jnp.round(invert(self.cdf, real(q), start, stop))
        found = jnp.where(real(q) == 0, low, jnp.where(real(q) == 1, high, found))
        return jnp.where(jnp.isnan(self.log_density(start)), jnp.nan, found)

    def power_integral(self, power: float) -> Array:
        nodes, weights = summation_nodes(self.edges())
        return jnp.sum(weights * jnp.exp(power * self.log_density(nodes)), 0)

    def crps(self, y: ArrayLike) -> Array:
        """E|X − y| − ½E|X − X′| = y − 2 E min(X, y) + E min(X, X′), which needs no mean."""
        y = real(y)
        edges = self.edges()
        nodes, masses = self.masses(edges)
        above = lax.cumsum(masses, 0, reverse=True) - masses / 2
        # Two nodes understate the distance between two draws from one wide block.
        width = jnp.maximum(edges[1:] - edges[:-1], 1)
        shortfall = 2 * (width - 1 / width) / 3 - (nodes[1::2] - nodes[::2])
        origin = lax.stop_gradient(jnp.sum(masses * nodes, 0))
        pair = 2 * jnp.sum(masses * above * (nodes - origin), 0)
        pair -= jnp.sum(masses[::2] * masses[1::2] * shortfall, 0)
        overflowed = masses.sum(0) < 0.5
        nodes, masses = self.masses(self.edges_through(y))
        return jnp.where(
            overflowed, jnp.inf, origin - y + 2 * jnp.sum(masses * (y - nodes), 0) + pair
        )


class OtherCounts(Counts):
    """Any other distribution over integers."""


class Poisson(Counts):
    @property
    def rate(self) -> Array:
        return jnp.minimum(self.parameter("rate"), limits()[1])

    def window(self) -> tuple[Array, Array]:
        spread = (12 if self.grid.fine else 8) * jnp.sqrt(self.rate)
        return self.rate - spread, self.rate + spread + 24

    def log_density(self, y: Array) -> Array:
        return -deviance(y, self.parameter("rate")) - stirling_gap(y)

    @property
    def mode(self) -> Array:
        return jnp.maximum(jnp.ceil(self.parameter("rate")) - 1, 0)

    def cdf(self, y: ArrayLike) -> Array:
        k = jnp.floor(jnp.clip(real(y), 0, limits()[1]))
        return jnp.where(real(y) < 0, 0, recurrence.poisson(self.rate, k))

    def power_integral(self, power: float) -> Array:
        if power == 2:
            return special.scaled_bessel(0, 2 * self.rate)
        return super().power_integral(power)

    def crps(self, y: ArrayLike) -> Array:
        """Wei and Held (2014)."""
        y, rate = real(y), self.rate
        bessels = special.scaled_bessel(0, 2 * rate) + special.scaled_bessel(1, 2 * rate)
        mass = jnp.exp(self.log_prob(jnp.floor(y)))
        return (y - self.parameter("rate")) * (2 * self.cdf(y) - 1) + rate * (2 * mass - bessels)


class NegativeBinomial(Counts):
    """Every parameterisation, as the concentration r and the odds mean / r of a failure."""

    @property
    def shape_and_odds(self) -> tuple[Array, Array]:
        r, odds = self.positive("concentration"), 1 / self.positive("rate")
        # Beyond this it is a Poisson to within rounding, and a larger r only adds noise.
        most = 10 / float(jnp.finfo(r.dtype).eps)
        return jnp.minimum(r, most), odds * jnp.maximum(r / most, 1)

    @property
    def mean(self) -> Array:
        r, odds = self.shape_and_odds
        return jnp.where(self.parameter("rate") == 0, jnp.inf, r * odds)

    def window(self) -> tuple[Array, Array]:
        r, odds = self.shape_and_odds
        reach = 1.5 if self.grid.fine else 1.0
        spread = 8 * jnp.sqrt(r * odds) * jnp.sqrt(1 + odds)
        return r * odds - reach * spread, r * odds + reach * (spread + 24 * (1 + odds))

    def log_density(self, y: Array) -> Array:
        # Loader's (2000) saddle-point form holds for large counts and for large r.
        r, odds = self.shape_and_odds
        n = y + r
        successes = n / (1 + odds)
        constant = stirling_gap(n) - stirling_gap(y) - stirling_gap(r) - jnp.log1p(y / r)
        value = constant - deviance(r, successes) - deviance(y, successes * odds)
        return jnp.where(self.parameter("rate") == 0, -jnp.inf, value)

    @property
    def mode(self) -> Array:
        r, odds = self.shape_and_odds
        return jnp.maximum(jnp.ceil((r - 1) * odds) - 1, 0)

    def cdf(self, y: ArrayLike) -> Array:
        r, odds = self.shape_and_odds
        k = jnp.floor(jnp.clip(real(y), 0, limits()[1]))
        below = recurrence.negative_binomial(r, odds, k, jnp.exp(self.log_density(k)))
        return jnp.where(real(y) < 0, 0, below)

    def power_integral(self, power: float) -> Array:
        if power != 2:
            return super().power_integral(power)
        return self._parseval(*self.shape_and_odds, False)

    def _parseval(self, r: Array, odds: Array, cosine: bool) -> Array:
        self.grid.used = True
        growth = 4 * odds * (1 + jnp.minimum(odds, limits()[1] / 16))
        return parseval.negative_binomial(r, growth, cosine, self.grid.fine)

    def crps(self, y: ArrayLike) -> Array:
        """Wei and Held (2014), with their hypergeometric function as an integral."""
        y, (r, odds) = real(y), self.shape_and_odds
        overflowed = (odds > limits()[1] / 16) | (r * odds > limits()[1])
        odds, k = jnp.where(overflowed, 1, odds), jnp.floor(jnp.maximum(y, 0))
        shortfall = jnp.where(y < 0, 0, (k + r) * odds * jnp.exp(self.log_density(k)))
        pair = 2 * r * odds * ((1 + odds) * self._parseval(r + 1, odds, True))
        value = (y - r * odds) * (2 * self.cdf(y) - 1) + 2 * shortfall - pair
        return jnp.where(overflowed, jnp.inf, value)


class Geometric(Counts):
    """The number of failures before the first success."""

    @property
    def logs(self) -> tuple[Array, Array]:
        return _success_and_failure(self)

    def log_density(self, y: Array) -> Array:
        log_p, log_q = self.logs
        return log_p + times(y, log_q)

    @property
    def mean(self) -> Array:
        log_p, log_q = self.logs
        return jnp.exp(log_q - log_p)

    @property
    def variance(self) -> Array:
        return self.mean * (1 + self.mean)

    @property
    def mode(self) -> Array:
        return 0 * jnp.exp(self.logs[0])

    def cdf(self, y: ArrayLike) -> Array:
        return -jnp.expm1(times(jnp.maximum(jnp.floor(real(y)) + 1, 0), self.logs[1]))

    def quantile(self, q: ArrayLike) -> Array:
        trials = lax.stop_gradient(jnp.log1p(-real(q)) / -jnp.abs(self.logs[1]))
        return jnp.maximum(jnp.ceil(trials) - 1, 0)

    def power_integral(self, power: float) -> Array:
        log_p, log_q = self.logs
        return jnp.exp(power * log_p - jnp.log(jnp.maximum(-jnp.expm1(power * log_q), limits()[0])))

    def crps(self, y: ArrayLike) -> Array:
        y = real(y)
        log_p, log_q = self.logs
        k = jnp.floor(jnp.maximum(y, 0))
        q, mean = jnp.exp(log_q), self.mean
        capped = jnp.minimum(mean, limits()[1]) * -jnp.expm1(times(k, log_q))
        capped += (jnp.maximum(y, 0) - k) * jnp.exp((k + 1) * log_q)
        return jnp.abs(y) - 2 * capped + mean * q / (1 + q)


class Binomial(Counts):
    def log_density(self, y: Array) -> Array:
        n = self.parameter("total_count")
        log_p, log_q = _success_and_failure(self)
        ways = -jnp.log1p(n) - special.log_beta(y + 1, n - y + 1)
        return ways + times(y, log_p) + times(n - y, log_q)

    def window(self) -> tuple[Array, Array]:
        spread = (12 if self.grid.fine else 8) * jnp.sqrt(self.variance) + 24
        return self.mean - spread, self.mean + spread

    @property
    def mode(self) -> Array:
        peak = (self.parameter("total_count") + 1) * self.parameter("probs")
        return jnp.maximum(jnp.ceil(peak) - 1, 0)

    def cdf(self, y: ArrayLike) -> Array:
        n, (log_p, log_q) = self.parameter("total_count"), _success_and_failure(self)
        k = jnp.clip(jnp.floor(real(y)), 0, n)
        below = recurrence.binomial(n, log_p - log_q, k, jnp.exp(self.log_density(k)))
        return jnp.where(real(y) < 0, 0, below)

    def power_integral(self, power: float) -> Array:
        if power != 2:
            return super().power_integral(power)
        spread = jnp.exp(jnp.add(*_success_and_failure(self)))
        return parseval.binomial(self.parameter("total_count"), 4 * spread, False)

    def crps(self, y: ArrayLike) -> Array:
        """As for the negative binomial, with r = −n."""
        y, n = real(y), self.parameter("total_count")
        log_p, log_q = _success_and_failure(self)
        p, q, k = jnp.exp(log_p), jnp.exp(log_q), jnp.clip(jnp.floor(y), 0, n)
        shortfall = jnp.where(y < 0, 0, (n - k) * p * jnp.exp(self.log_density(k)))
        pair = 2 * n * p * q * parseval.binomial(jnp.maximum(n - 1, 0), 4 * p * q, True)
        return (y * q - (n - y) * p) * (2 * self.cdf(y) - 1) + 2 * shortfall - pair


class BetaBinomial(Counts):
    def window(self) -> tuple[Array, Array]:
        spread = (45 if self.grid.fine else 30) * jnp.sqrt(self.variance) + 24
        return self.mean - spread, self.mean + spread

    def log_density(self, y: Array) -> Array:
        a, b = self.positive("concentration1"), self.positive("concentration0")
        n, rise = self.parameter("total_count"), special.log_gamma_ratio
        ways = -jnp.log1p(n) - special.log_beta(y + 1, n - y + 1)
        return ways + rise(a, y) + rise(b, n - y) - rise(a + b, n)


class BetaNegativeBinomial(Counts):
    def window(self) -> tuple[Array, Array]:
        # The tail is a power law, which no multiple of the standard deviation covers.
        a, b, n = map(self.positive, ("concentration1", "concentration0", "n"))
        decay = jnp.exp(jnp.minimum((30 if self.grid.fine else 20) / b, 40))
        return real(0), 8 * decay * (1 + (n + 1) * (a + 1) / b)

    def log_density(self, y: Array) -> Array:
        a, b, n = map(self.positive, ("concentration1", "concentration0", "n"))
        rise = special.log_gamma_ratio
        return (
            rise(y + 1, n - 1)
            - rise(y + a, b + n)
            + rise(b, n)
            - special.log_beta(a, b)
            + (lax.lgamma(b) - lax.lgamma(n))
        )


def _success_and_failure(family: Family) -> tuple[Array, Array]:
    """log p and log(1 − p), from whichever of logits and probs the distribution was given."""
    if "logits" in family.d.arg_constraints:
        t = family.parameter("logits")
        return -softplus(-t), -softplus(t)
    p = family.parameter("probs")
    return safe_log(p), jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))
