"""Thousands of Normals as a few dozen, which have one width and evenly spaced means.

For τ < σ, N(y; μ, σ²) = ∫ N(x; μ, σ² − τ²) N(y; x, τ²) dx. With τ² at most half of σ², the
trapezoid rule in x with step h has a relative error of at most 2 exp(−π²σ² / 2h²), by Poisson's
summation formula. So one grid serves all components, and only its masses depend on them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vovkjax.results.mixture.host.base import average

_STEP = 0.6  # h / τ, which makes that error 3e-12
_REACH = 7.0  # deviations beyond every component, which leaves out a mass of 3e-12
_MOST = 400  # nodes
_RUN = 40  # nodes between two exponentials. Over many more, the products would overflow.


def _bell(z: np.ndarray) -> np.ndarray:
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def _distance(z: np.ndarray) -> np.ndarray:
    """E|z + Z| for a standard Normal Z."""
    from scipy.special import erf

    return z * erf(z / np.sqrt(2)) + 2 * _bell(z)


class Grid(NamedTuple):
    """For each lane, Σₖ massesₖ · N(origin + k · step, width²)."""

    origin: np.ndarray
    width: np.ndarray
    masses: np.ndarray

    @classmethod
    def of(cls, loc: np.ndarray, scale: np.ndarray, weights: np.ndarray) -> Grid | None:
        """From lanes × components; None where they differ too much for a short grid."""
        width = scale.min(axis=1, keepdims=True) / np.sqrt(2)
        sd = np.sqrt(scale**2 - width**2)
        reach = _REACH * sd.max(axis=1, keepdims=True)
        origin = loc.min(axis=1, keepdims=True) - reach
        nodes = np.max((loc.max(axis=1, keepdims=True) + reach - origin) / (_STEP * width)) + 2
        if not nodes <= _MOST:
            return None
        # exp(−(u − kδ)²/2) = exp(−u²/2) · exp(uδ)ᵏ · exp(−k²δ²/2)
        delta, u = _STEP * width / sd, loc - origin
        u /= sd
        masses = np.empty((int(nodes), len(loc)))
        for first in range(0, len(masses), _RUN):
            terms, factor = np.square(u), u * delta
            terms *= -0.5
            np.exp(terms, out=terms)
            np.exp(factor, out=factor)
            scale, fall, change = delta, np.exp(-(delta**2) / 2), np.exp(-(delta**2))
            for k in range(first, min(first + _RUN, len(masses))):
                masses[k] = average(terms, scale, weights)
                terms *= factor
                scale, fall = scale * fall, fall * change
            u -= _RUN * delta
        masses /= masses.sum(axis=0)
        return cls(origin[:, 0], width[:, 0], masses.T) if np.isfinite(masses).all() else None

    @property
    def _nodes(self) -> np.ndarray:
        return _STEP * np.arange(self.masses.shape[1])

    def _standard(self, y: np.ndarray) -> np.ndarray:
        return ((y - self.origin) / self.width)[:, None] - self._nodes

    def density(self, y: np.ndarray) -> np.ndarray:
        return np.vecdot(_bell(self._standard(y)), self.masses) / self.width

    def cdf(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        return np.minimum(np.vecdot(ndtr(self._standard(y)), self.masses), 1)

    def quantile(self, q: np.ndarray) -> np.ndarray | None:
        """By Newton's method from the Normal with the same moments; None unless it converges."""
        from scipy.special import ndtri

        mean = self.masses @ self._nodes
        sd = np.sqrt(1 + np.vecdot(self.masses, (self._nodes - mean[:, None]) ** 2))
        goal = ndtri(q)
        x = self.origin + self.width * (mean + sd * goal)
        for _ in range(8):
            z = ndtri(self.cdf(x))
            step = (goal - z) * _bell(z) / self.density(x)
            x = x + step
            if np.abs(step / self.width).max() < 1e-6:
                return x
        return None

    def crps(self, y: np.ndarray) -> np.ndarray:
        """E|Y − y| − ½E|Y − Y′|."""
        pairs = _distance((self._nodes - self._nodes[:, None]) / np.sqrt(2)) / np.sqrt(2)
        return self.width * np.vecdot(
            _distance(self._standard(y)) - self.masses @ pairs, self.masses
        )

    def power_integral(self, power: float) -> np.ndarray | None:
        """By the trapezoid rule; None unless half its nodes give the same."""
        step = _STEP / 3
        points = np.arange(-4, self._nodes[-1] + 4, step)
        values = (self.masses @ _bell(points - self._nodes[:, None])) ** power
        fine, coarse = values.sum(axis=1), 2 * values[:, ::2].sum(axis=1)
        settled = (np.abs(coarse - fine) <= 1e-8 * fine).all()
        return step * fine * self.width ** (1 - power) if settled else None
