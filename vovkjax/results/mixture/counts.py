"""Mixtures over the integers, and over classes."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from vovkjax.results.mixture import kernels, table
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.panels import MAX_PANELS, Domain
from vovkjax.results.mixture.table import TOLERANCE, Table
from vovkjax.scores.families.counts import Binomial, Geometric, NegativeBinomial, Poisson

_LISTED = 1 - 1e-9  # Quantiles beyond this level need more of the tail than a list has.


class Counts(Mixture):
    """A mixture over the integers: from a list of its masses, or if they are many, a table."""

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        return self._gather(kernels.density, lane, k)

    def _listed(self, last: Any = np.inf, mass: float = 1.0) -> np.ndarray | None:
        """p(0), p(1), … for each lane, at least until they pass ``last`` or add up to ``mass``."""
        if "_matrix" in vars(self):
            return self._matrix
        return self.host.listed(last, mass) if hasattr(self.host, "listed") else None

    @cached_property
    def _matrix(self) -> Any:
        return self._listed()

    @cached_property
    def _extent(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(part).ravel() for part in kernels.extent(self.stack))

    @property
    def _closed(self) -> bool:
        """Whether the components' distribution function is a formula, which needs no table."""
        return type(self.family) in (Poisson, NegativeBinomial, Geometric, Binomial)

    def _require_narrow(self) -> None:
        """Refuse at once what a table would give up on after minutes: components that lie many
        of their own deviations apart, and so each need panels of their own."""
        low, high, sd = self._extent
        if not np.any(high - low > MAX_PANELS * sd):
            return
        means, variances = (
            np.asarray(part).reshape(-1, self.lanes)[np.asarray(self.given.weights) > 0]
            for part in kernels.each_moments(self.stack)
        )
        order = np.argsort(means, axis=0)
        means, variances = (np.take_along_axis(part, order, 0) for part in (means, variances))
        gaps = np.diff(means, axis=0) / np.sqrt(variances[1:] + 1)
        deviations = (np.fmin(gaps, 12) + 4 * np.log2(np.fmax(gaps / 12, 1))).sum(axis=0)
        self.refuse(
            deviations > 1.5 * MAX_PANELS,
            "spreads over too many counts for this score, as its draws disagree by orders of "
            'magnitude. Use the loss "log", quantiles, or .sample(n, seed)',
        )

    def _tabulate(self, tolerance: float) -> Table:
        self._require_narrow()
        domain = Domain(self.bounds[0].ravel(), self.bounds[1].ravel(), True)
        made = table.of_counts(self._pmf, domain, self._extent, tolerance)
        self._accurate(made.total, made.error, "a total probability")
        return made

    @cached_property
    def _table(self) -> Table:
        return self._tabulate(TOLERANCE)

    def probs(self, outcomes: np.ndarray) -> np.ndarray:
        """The probability of each of ``outcomes``, along a last axis."""
        lane = np.arange(self.lanes)[:, None]
        points = np.broadcast_to(outcomes, (len(lane), len(outcomes)))
        return self._pmf(lane, points).reshape(*self.shape, -1)

    @property
    def mode(self) -> Any:
        if self._matrix is None:
            return self._table.mode().reshape(self.shape)
        tied = self._matrix >= self._matrix.max(axis=1, keepdims=True) * (1 - 1e-14)
        return tied.argmax(axis=1).astype(float).reshape(self.shape)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        flat = y.ravel()
        if (found := self.quick("cdf", flat)) is not None:
            return found
        if (listed := self._listed(last=flat)) is not None:
            below = np.vecdot(listed, np.arange(listed.shape[1]) <= flat[:, None]).clip(None, 1)
        elif self._closed:
            below = self._call(kernels.cdf, flat)
        else:
            below = self._table.cdf(np.arange(y.size), flat)
        return np.where(y >= self.bounds[1], 1.0, below.reshape(self.shape))

    def quantiles(self, levels: list[float]) -> np.ndarray:
        if len(levels) > 1 and 0 < min(levels) <= max(levels) < _LISTED:
            found = self._ranks(np.array(levels)[:, None])
            if found is not None:
                return found.T.reshape(*self.shape, -1)
        return super().quantiles(levels)

    def _ranks(self, q: np.ndarray) -> np.ndarray | None:
        """The quantiles at levels of shape (..., lanes), if the masses can be listed."""
        if (listed := self._listed(mass=q.max())) is None:
            return None
        return (listed.cumsum(axis=1)[:, :-1] < table.goal(q)[..., None]).sum(axis=-1, dtype=float)

    def _quantile(self, q: np.ndarray) -> np.ndarray:
        listable = q.max() < _LISTED or isinstance(self, Classes)
        if listable and (found := self._ranks(q)) is not None:
            return found
        if self._closed:
            cdf, high = partial(self._call, kernels.cdf), np.ceil(self._extent[1].clip(1, 1e300))
            while (short := (cdf(high) < table.goal(q)) & (high < 1e300)).any():
                high = np.where(short, 16 * high, high)
            return table.least_integer(cdf, q, np.full(self.lanes, -1.0), high)
        tail = min(q.min(), 1 - q.max())
        made = self._table if tail >= 1e-3 else self._tabulate(max(1e-4 * tail, 1e-13))
        return made.quantile(q)

    def power_integral(self, power: float) -> Any:
        if self._matrix is not None:
            return (self._matrix**power).sum(axis=1).reshape(self.shape)
        return self._accurate(*self._table.power_integral(power), f"a sum of p^{power:g}")

    def crps(self, y: Any) -> Any:
        y = self._flat(y)
        if self._matrix is not None:
            last = self._matrix.shape[1] - 1
            below = self._matrix[:, :-1].cumsum(axis=1)
            above = self._matrix[:, :0:-1].cumsum(axis=1)[:, ::-1]
            left = (y[:, None] - np.arange(last)).clip(0, 1)
            total = (left * below**2 + (1 - left) * above**2).sum(axis=1)
            return (total + np.abs(y - y.clip(0, last))).reshape(self.shape)
        made = self._table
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
        probs = self.valid(self.run(kernels.probs))
        return probs.reshape(-1, probs.shape[-1])

    def _listed(self, last: Any = np.inf, mass: float = 1.0) -> np.ndarray:
        return self._matrix

    def _pmf(self, lane: np.ndarray, k: np.ndarray) -> np.ndarray:
        column = k.clip(0, self._matrix.shape[1] - 1).astype(int)
        return np.where(column == k, self._matrix[lane, column], 0.0)

    def probs(self, outcomes: np.ndarray) -> np.ndarray:
        return self._matrix[:, outcomes].reshape(*self.shape, -1)

    @cached_property
    def mean(self) -> Any:
        return (self._matrix @ np.arange(self._matrix.shape[1], dtype=float)).reshape(self.shape)

    @cached_property
    def variance(self) -> np.ndarray:
        gaps = np.arange(self._matrix.shape[1]) - self.mean.reshape(-1, 1)
        return np.vecdot(self._matrix, gaps**2).reshape(self.shape)

    def log_prob(self, y: Any) -> Any:
        y = self._flat(y)
        p = self._pmf(np.arange(y.size), y).reshape(self.shape)
        if p.min() > 1e-290:
            return np.log(p)
        return super().log_prob(y.reshape(self.shape))
