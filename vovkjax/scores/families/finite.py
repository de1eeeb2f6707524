"""Distributions over the labels 0, …, K − 1."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from vovkjax.scores.families.base import Family
from vovkjax.scores.quadrature import ahead
from vovkjax.scores.special import real, safe_log, softplus


class Table(Family):
    """A distribution given by its probabilities, along the last axis. Abstract."""

    @property
    def probs(self) -> Array:
        return jnp.exp(self.log_probs)

    @property
    def log_probs(self) -> Array:
        return safe_log(self.probs)

    @property
    def labels(self) -> Array:
        return real(np.arange(self.support_bounds()[1] + 1))

    def log_density(self, y: Array) -> Array:
        log_probs, hit = self.classes_first(self.log_probs, y)
        return jnp.where(hit, log_probs, 0).sum(0)

    def span(self) -> tuple[Array, Array]:
        return self.bounds()

    def edges(self) -> Array:
        """One block per label, for a mixture of counts to sum over."""
        return ahead(np.arange(len(self.labels) + 1), len(self.d.batch_shape))

    def brier(self, y: Array) -> Array:
        """½‖p‖² − p(y) + ½, as a sum of squares, which does not cancel near zero."""
        probs, hit = self.classes_first(self.probs, y)
        return _half_squared_distance(probs, hit)

    def classes_first(self, table: Array, y: Array) -> tuple[Array, Array]:
        """The table and y's indicator, classes first: a CPU then sums them three times as fast."""
        ndim = max(table.ndim - 1, y.ndim)
        return ahead(jnp.moveaxis(table, -1, 0), ndim), ahead(self.labels, ndim) == y

    def expect(self, function: Callable[[Array], Array]) -> Array:
        probs = jnp.moveaxis(self.probs, -1, 0)
        return jnp.sum(probs * function(self.labels.reshape((-1,) + (1,) * (probs.ndim - 1))), 0)

    @property
    def mean(self) -> Array:
        return self.expect(lambda k: k)

    @property
    def variance(self) -> Array:
        mean = self.mean
        return self.expect(lambda k: (k - mean) ** 2)

    @property
    def mode(self) -> Array:
        log_probs = self.log_probs
        return jnp.where(jnp.isnan(log_probs).any(-1), jnp.nan, real(log_probs.argmax(-1)))

    def cdf(self, y: ArrayLike) -> Array:
        return jnp.sum(self.probs * (self.labels <= real(y)[..., None]), -1)

    def quantile(self, q: ArrayLike) -> Array:
        cdf = jnp.cumsum(self.probs, -1)
        below = real(jnp.sum(cdf[..., :-1] < real(q)[..., None], -1))
        return jnp.where(jnp.isnan(cdf[..., -1]), jnp.nan, below)

    def power_integral(self, power: float) -> Array:
        if power == 2:
            return jnp.square(self.probs).sum(-1)
        return jnp.exp(power * self.log_probs).sum(-1)

    def crps(self, y: ArrayLike) -> Array:
        y = real(y)
        labels = self.labels
        cdf = jnp.cumsum(self.probs, -1)[..., :-1]
        left = jnp.clip(y[..., None] - labels[:-1], 0, 1)
        inside = jnp.sum(left * cdf**2 + (1 - left) * (1 - cdf) ** 2, -1)
        return inside + jnp.abs(y - jnp.clip(y, 0, labels[-1]))


class BernoulliLogits(Table):
    @property
    def log_probs(self) -> Array:
        t = self.parameter("logits")
        return -softplus(jnp.stack([t, -t], -1))

    def log_density(self, y: Array) -> Array:
        return -softplus((1 - 2 * y) * self.parameter("logits"))

    def brier(self, y: Array) -> Array:
        return jnp.square(lax.logistic((1 - 2 * y) * self.parameter("logits")))

    @property
    def mean(self) -> Array:
        return lax.logistic(self.parameter("logits"))

    @property
    def mode(self) -> Array:
        t = self.parameter("logits")
        return jnp.where(jnp.isnan(t), jnp.nan, real(t > 0))


class BernoulliProbs(Table):
    @property
    def probs(self) -> Array:
        p = self.parameter("probs")
        return jnp.stack([1 - p, p], -1)

    def log_density(self, y: Array) -> Array:
        p = self.parameter("probs")
        return safe_log(jnp.where(y == 1, p, 1 - p))

    def brier(self, y: Array) -> Array:
        return jnp.square(self.parameter("probs") - y)


class CategoricalLogits(Table):
    @property
    def probs(self) -> Array:
        return jax.nn.softmax(self.parameter("logits"))

    @property
    def log_probs(self) -> Array:
        return jax.nn.log_softmax(self.parameter("logits"))

    def log_density(self, y: Array) -> Array:
        logits, hit = self.classes_first(self.parameter("logits"), y)
        return jnp.where(hit, jax.nn.log_softmax(logits, 0), 0).sum(0)

    def brier(self, y: Array) -> Array:
        logits, hit = self.classes_first(self.parameter("logits"), y)
        return _half_squared_distance(jax.nn.softmax(logits, 0), hit)


class CategoricalProbs(Table):
    @property
    def probs(self) -> Array:
        return self.parameter("probs")

    def log_density(self, y: Array) -> Array:
        probs, hit = self.classes_first(self.probs, y)
        return safe_log(jnp.where(hit, probs, 0).sum(0))


class OrderedLogistic(Table):
    def faults(self) -> Iterator[Any]:
        yield (jnp.diff(self.parameter("cutpoints")) < 0).any(-1)

    @property
    def log_probs(self) -> Array:
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − e^(a − b)), which does not cancel in the tails.
        cutpoints = self.parameter("cutpoints")
        z = cutpoints - self.parameter("predictor")[..., None]

        def pad(x: Array, before: int, after: int) -> Array:
            return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])

        gaps = safe_log(-jnp.expm1(-jnp.diff(cutpoints)))
        return pad(gaps, 1, 1) - pad(softplus(-z), 0, 1) - pad(softplus(z), 1, 0)


def _half_squared_distance(probs: Array, hit: Array) -> Array:
    return 0.5 * (jnp.square(probs - hit).sum(0) + ~hit.any(0))
