"""A distribution tabulated from its density or mass function, as a polynomial on each panel.

One pass of a few hundred evaluations then serves its distribution function, its quantiles and
every integral score. The masses must add up to 1, which exposes a spike between two nodes.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from numpy.polynomial import chebyshev

from vovkjax.results.mixture import panels as quadrature
from vovkjax.results.mixture.panels import NODES, Domain, Function, Integral, Panels
from vovkjax.scores.families.base import Undefined

TOLERANCE = 1e-7  # on an estimate that overstates a smooth function's error many times
_MAX_SEARCHES = 80


class Table:
    """The density ``f`` at points t, where ``slope`` is dx/dt, starting from ``panels``.

    ``cdf``, if given, is the true distribution function in t. It is called only to find mass
    that the nodes have missed; without it, every panel is halved until the mass turns up.
    """

    def __init__(
        self,
        f: Function,
        slope: Function,
        panels: Panels,
        domain: Domain,
        tolerance: float | np.ndarray,
        cdf: Function | None = None,
    ) -> None:
        self._f, self._slope, self.domain, self.tolerance = f, slope, domain, tolerance
        for _ in range(_MAX_SEARCHES):
            self.total, error, self.panels = self._integrate(1.0, panels)
            self.error = np.maximum(error, np.abs(1 - self.total))
            short = np.abs(1 - self.total) > np.maximum(tolerance, TOLERANCE)
            if not short.any():
                break
            suspects = self._suspects(short, cdf)
            finer = quadrature.subdivide(f, self.panels, domain, suspects, np.stack([short] * 2))
            if finer is None:
                break
            panels = finer

    def _integrate(self, power: float, panels: Panels) -> Integral:
        def integrand(lane: np.ndarray, t: np.ndarray, density: np.ndarray) -> np.ndarray:
            return density**power * self._slope(lane, t)

        return quadrature.integrate(self._f, integrand, panels, self.domain, self.tolerance)

    def _masses(self) -> np.ndarray:
        return self.panels.values * self._slope(self.panels.lane[:, None], self.panels.points)

    def _suspects(self, short: np.ndarray, cdf: Function | None) -> np.ndarray:
        """The panels that may hide what the lanes marked ``short`` are missing."""
        lane, start, width = self.panels[:3]
        suspects = short[lane]
        if cdf is not None:
            seen = quadrature.measure(width, self._masses(), self.domain.discrete)[0][suspects]
            edges = np.stack([start, start + width], axis=1)[suspects]
            with suppress(Undefined):
                true = np.diff(cdf(lane[suspects, None], edges))[:, 0]
                suspects[suspects.copy()] = np.abs(true - seen) > TOLERANCE / 16
        return suspects

    @cached_property
    def _running(self) -> tuple[np.ndarray, np.ndarray]:
        """Each panel's lane and start as one sortable number, and the series of F on it."""
        lane, start, width = self.panels[:3]
        series = quadrature.primitives(width, self._masses(), self.domain.discrete)
        rank = np.arange(len(lane)) - quadrature.ends(self.panels)[0][lane]
        before = np.zeros((len(self.total), rank.max() + 2))
        before[lane, rank + 1] = series.sum(axis=1)
        before = before.cumsum(axis=1)
        series[:, 0] += before[lane, rank]
        return lane + 1j * start, series / before[lane, -1:]

    @cached_property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each lane's panels start and stop."""
        first, last = quadrature.ends(self.panels)
        return self.panels.start[first], (self.panels.start + self.panels.width)[last]

    @property
    def tails(self) -> np.ndarray:
        """The mass per unit of t at the two ends of each lane, added."""
        first, last = quadrature.ends(self.panels)
        masses = self._masses()
        return masses[first, 0] + masses[last, -1]

    def cdf(self, lane: np.ndarray, t: np.ndarray) -> np.ndarray:
        """The mass up to and including t."""
        keys, series = self._running
        start, stop = (end[lane] for end in self.span)
        t = np.floor(t) + 1 if self.domain.discrete else t
        inside = np.clip(np.nan_to_num(t), start, stop)
        at = np.searchsorted(keys, lane + 1j * inside, side="right") - 1
        u = 2 * (inside - self.panels.start[at]) / self.panels.width[at] - 1
        value = chebyshev.chebval(u, series.T[:, at], tensor=False).clip(0, 1)
        return np.where(t <= start, 0.0, np.where(t >= stop, 1.0, value))

    def power_integral(self, power: float) -> tuple[np.ndarray, np.ndarray]:
        """Σ or ∫ p^power, and its relative error."""
        total, error, _ = self._integrate(power, self.panels)
        return total, np.maximum(error / total, self.error)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        """The least integer at which F reaches q, up to rounding."""
        cdf = partial(self.cdf, np.arange(len(q)))
        return least_integer(cdf, q, self.span[0] - 1, self.span[1] - 1)

    def mode(self) -> np.ndarray:
        """The most probable integer; the least, if several tie."""
        panels = self.panels
        while True:
            # The table is smooth on each panel, so no peak stands 10% above the nearest nodes.
            first = quadrature.ends(panels)[0]
            tops = panels.values.max(axis=1)
            best = np.maximum.reduceat(tops, first)[panels.lane]
            margin = np.minimum(0.1 * best, 0.25 * np.ptp(panels.values, axis=1))
            stay = np.zeros((2, len(first)), bool)
            finer = quadrature.subdivide(self._f, panels, self.domain, tops + margin > best, stay)
            if finer is None:
                tied = panels.values >= best[:, None] * (1 - 1e-14)
                return np.minimum.reduceat(np.where(tied, panels.points, np.inf).min(1), first)
            panels = finer


def goal(q: np.ndarray) -> np.ndarray:
    """Just under q, so that a level which the masses add up to exactly counts as met."""
    return q - np.minimum(1e-12, 1e-3 * q)


def least_integer(
    cdf: Callable[[np.ndarray], np.ndarray], q: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The least integer above ``low``, and at most ``high``, at which ``cdf`` reaches q."""
    while ((middle := np.ceil((low + high) / 2)) < high)[middle > low].any():
        reached = cdf(middle) >= goal(q)
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return high


def of_counts(
    pmf: Function, domain: Domain, extent: tuple[np.ndarray, ...], tolerance: float
) -> Table:
    """Tabulate a mass function whose bulk lies in ``extent``: (from, to, the least deviation)."""
    low, high, sd = (np.nan_to_num(part, posinf=0, neginf=0) for part in extent)
    lower, upper = domain.lower.clip(-(2.0**52)), (domain.upper + 1).clip(None, 2.0**52)
    low, high = np.clip(np.floor(low), lower, upper), np.clip(high + 1, lower, upper)
    width = 2 ** np.ceil(np.log2(np.maximum(np.maximum(4 * sd, (high - low) / 32), NODES)))
    count = np.maximum(np.ceil((high - low) / width), 1).astype(int)
    lane = np.repeat(np.arange(len(low)), count)
    rank = np.arange(len(lane)) - (np.cumsum(count) - count)[lane]
    panels = quadrature.evaluate(pmf, lane, low[lane] + rank * width[lane], width[lane], True)
    # The log mass at a count k is a difference of terms of size k, and has their rounding error.
    noise = 1e-15 * np.maximum(np.abs(low), np.abs(high))
    reachable = np.maximum(tolerance, noise.clip(None, 10 * TOLERANCE))
    return Table(pmf, unit_slope, panels, Domain(lower, upper, True), reachable)


def unit_slope(lane: np.ndarray, t: np.ndarray) -> np.ndarray:
    return np.ones(())


def starting_panels(f: Function, domain: Domain, cut: np.ndarray | None = None) -> Panels:
    """Panels over the bulk of an Axis, with further edges at ``cut``, a row for each lane."""
    edges = np.tile([-3, -1.9, -1, 0, 1, 1.9, 3], (len(domain.lower), 1))
    if cut is not None:
        edges = np.sort(np.column_stack([edges, cut]))
    edges = edges.clip(domain.lower[:, None], domain.upper[:, None])
    width = np.diff(edges)
    lane, rank = np.nonzero(width > 0)
    return quadrature.evaluate(f, lane, edges[lane, rank], width[lane, rank], False)


def crps(cdf: Function, slope: Function, panels: Panels, domain: Domain, y: np.ndarray) -> Integral:
    """Σ or ∫ (F − 1{y ≤ ·})² from panels of F, with y and all else in the coordinate t."""

    def integrand(lane: np.ndarray, t: np.ndarray, below: np.ndarray) -> np.ndarray:
        return (below - (t >= y[lane])) ** 2 * slope(lane, t)

    return quadrature.integrate(cdf, integrand, panels, domain, TOLERANCE)
