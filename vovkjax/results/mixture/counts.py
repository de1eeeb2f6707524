"""Mixtures over the integers, and over classes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from vovkjax.results.mixture import kernels, table
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.panels import Domain
from vovkjax.results.mixture.table import TOLERANCE, Table


class Counts(Mixture):
    """A mixture over the integers."""

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        return self._gather(kernels.density, lane, k)

    def _extent(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(part).ravel() for part in kernels.extent(self.stack))

    def _tabulate(self, tolerance: float) -> Table:
        domain = Domain(self.bounds[0].ravel(), self.bounds[1].ravel(), True)
        made = table.of_counts(self._pmf, domain, self._extent(), tolerance)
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
        return self.valid(kernels.probs(self.stack))

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        matrix = self._matrix.reshape(-1, self._matrix.shape[-1])
        label = k.clip(0, matrix.shape[1] - 1).astype(int)
        return np.where(label == k, matrix[lane, label], 0.0)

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
        return self._matrix.argmax(axis=-1).astype(float)

    def power_integral(self, power: float) -> Any:
        return (self._matrix**power).sum(axis=-1)
