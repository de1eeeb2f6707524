"""Mixtures over the integers, and over classes."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vovkjax.results.mixture import kernels, table
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.kernels import Stack
from vovkjax.results.mixture.panels import Domain
from vovkjax.results.mixture.table import TOLERANCE, Table
from vovkjax.scores import functionals
from vovkjax.scores.families import counts, view

_LISTED = 2000  # the largest bulk of counts that is listed one by one
_RUN = 16  # counts per compiled call


@jax.jit
def _first_terms(stack: Stack) -> tuple[Array, Array]:
    """Each component's p(0) times its weight, and the least log p(0)."""
    logs = stack.each(lambda d: functionals.log_prob(d, 0.0))
    return stack.weighted(jnp.exp(logs)), stack.least(logs)


@partial(jax.jit, donate_argnums=1)
def _next_terms(stack: Stack, terms: Array, start: Array) -> tuple[Array, Array]:
    """The terms a run later, and the mixture's masses on the way: p(k+1)/p(k) = (a + bk)/(k+1)."""

    def coefficients(d: Any) -> tuple[Array, Array]:
        family: Any = view(d)
        if isinstance(family, counts.Poisson):
            return jnp.broadcast_to(family.rate, d.batch_shape), jnp.zeros(d.batch_shape)
        r, odds = family.shape_and_odds
        failure = jnp.broadcast_to(odds / (1 + odds), d.batch_shape)
        return r * failure, failure

    a, b = (jnp.where(terms > 0, part, 0) for part in stack.each(coefficients))

    def step(terms: Array, k: Array) -> tuple[Array, Array]:
        return terms * (a + b * k) * (1 / (k + 1)), terms.sum(axis=0)

    return jax.lax.scan(step, terms, start + jnp.arange(_RUN, dtype=float))


class Counts(Mixture):
    """A mixture over the integers."""

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        matrix = self._matrix
        if matrix is None:
            return self._gather(kernels.density, lane, k)
        column = k.clip(0, matrix.shape[1] - 1).astype(int)
        return np.where(column == k, matrix[lane, column], 0.0)

    @cached_property
    def _matrix(self) -> np.ndarray | None:
        """p(0), p(1), … for each lane until they die out, where listing them is the fastest way.

        From p(k) to p(k + 1) is one product, against several logarithms for p(k) itself.
        """
        if not isinstance(self.family, counts.Poisson | counts.NegativeBinomial):
            return None
        bulk = self._extent[1].max()
        if not bulk <= _LISTED:
            return None
        terms, least = _first_terms(self.stack)
        if not np.all(np.asarray(least) > -600):  # p(0) would underflow, or is NaN
            return None
        runs = []
        for start in range(0, 8 * _LISTED, _RUN):
            terms, run = _next_terms(self.stack, terms, start)
            runs.append(np.asarray(run).reshape(_RUN, -1))
            if start + _RUN > bulk and runs[-1][-1].max() < 1e-19:
                return np.concatenate(runs).T
        return None

    @cached_property
    def _extent(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(part).ravel() for part in kernels.extent(self.stack))

    def _tabulate(self, tolerance: float) -> Table:
        domain = Domain(self.bounds[0].ravel(), self.bounds[1].ravel(), True)
        made = table.of_counts(self._pmf, domain, self._extent, tolerance)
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
        probs = self.valid(kernels.probs(self.stack))
        return probs.reshape(-1, probs.shape[-1])

    @cached_property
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
        return self._matrix.argmax(axis=-1).astype(float).reshape(self.shape)

    def power_integral(self, power: float) -> Any:
        return (self._matrix**power).sum(axis=-1).reshape(self.shape)
