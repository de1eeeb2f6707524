"""A coordinate t in which a continuous distribution has its bulk near 0 and short tails."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vovkjax.results.mixture.panels import Domain

Lanes = np.ndarray | slice
_ALL = slice(None)
_MAX_STEPS = 300


class Axis(NamedTuple):
    """x = link(centre + scale·sinh t), with one entry per lane in every field.

    The link maps the line onto the support: it is the identity, an exponential or a logistic
    function. Power tails, and poles at a bound, then decay exponentially in t or faster.
    """

    lower: np.ndarray
    upper: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def around(cls, lower: np.ndarray, upper: np.ndarray, x: np.ndarray, sd: np.ndarray) -> Axis:
        """The axis for a bulk at about x ± sd. Where they are unusable, it has unit scale."""
        unit = cls(lower, upper, np.zeros_like(lower), np.ones_like(lower))
        centre = unit._unlink(x)
        scale = sd / unit._link(centre, _ALL)[1]
        scale = np.where(unit._bounded, np.sqrt(np.log1p(scale**2)), scale)
        centre = np.where(np.isfinite(centre), centre, 0.0)
        return cls(lower, upper, centre, np.where(np.isfinite(scale) & (scale > 0), scale, 1.0))

    @property
    def _bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def _link(self, z: np.ndarray, lane: Lanes) -> tuple[np.ndarray, np.ndarray]:
        if not self._bounded.any():
            return z, np.ones_like(z)
        lower, upper, up, down = self.lower[lane], self.upper[lane], np.exp(z), np.exp(-z)
        below, above = (upper - lower) / (1 + down), (upper - lower) / (1 + up)
        cases = [np.isfinite(upper - lower), np.isfinite(lower), np.isfinite(upper)]
        between = np.where(z < 0, lower + below, upper - above)
        x = np.select(cases, [between, lower + up, upper - down], z)
        return x, np.select(cases, [below / (1 + up), up, down], 1.0)

    def _unlink(self, x: np.ndarray) -> np.ndarray:
        x = np.clip(x, self.lower, self.upper)
        below = np.where(np.isfinite(self.lower), np.log(x - self.lower), 0.0)
        above = np.where(np.isfinite(self.upper), np.log(self.upper - x), 0.0)
        return np.where(self._bounded, below - above, x)

    def at(self, t: np.ndarray, lane: Lanes = _ALL) -> tuple[np.ndarray, np.ndarray]:
        """x and dx/dt."""
        x, slope = self._link(self.centre[lane] + self.scale[lane] * np.sinh(t), lane)
        return x, slope * self.scale[lane] * np.cosh(t)

    def locate(self, x: np.ndarray) -> np.ndarray:
        """t, which is infinite at the bounds and beyond."""
        return np.arcsinh((self._unlink(x) - self.centre) / self.scale)

    def domain(self, reach: float) -> Domain:
        """The t that floats can tell from a bound, up to ``reach`` times the bulk's size."""
        size = np.where(self._bounded, self.at(np.zeros_like(self.scale))[1], self.scale)
        far = np.minimum(size * reach, 1e300)
        middle = self.at(np.zeros_like(self.scale))[0]
        lower, upper = (
            np.where(
                np.isfinite(bound),
                bound - side * np.maximum(np.abs(bound) * 4e-16, 1e-300),
                middle + side * far,
            )
            for bound, side in ((self.lower, -1), (self.upper, 1))
        )
        return Domain(self.locate(lower).clip(-700), self.locate(upper).clip(None, 700), False)


def invert(
    axis: Axis,
    cdf: Callable[[np.ndarray], np.ndarray],
    density: Callable[[np.ndarray], np.ndarray],
    q: np.ndarray,
) -> np.ndarray:
    """The x with F(x) = q in each lane, for 0 < q < 1; NaN where F is NaN.

    Newton's method is applied to Φ⁻¹(F(x)), which is linear for a Normal, so a mixture that is
    nearly Normal takes two evaluations. The root stays bracketed, and a step that leaves the
    bracket or fails to shrink gives way to bisection in t.
    """
    from scipy.special import ndtri

    low, high = axis.domain(np.inf)[:2]
    floor = low
    goal = ndtri(q)
    t = np.clip(np.arcsinh(goal), low, high)
    root, active, stride = np.full_like(t, np.nan), np.ones(len(t), bool), high - low
    for _ in range(_MAX_STEPS):
        x = axis.at(t)[0]
        below = cdf(x)
        low, high = np.where(below < q, t, low), np.where(below < q, high, t)
        z = ndtri(below)
        shift = (goal - z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / density(x)
        newton = axis.locate(x + shift)
        step = np.abs(newton - t)
        # The step just computed squares the error, so these limits leave about 1e-10.
        converged = (np.abs(goal - z) < 1e-5) & (step < 1e-5) & np.isfinite(shift)
        right = np.where(high <= np.nextafter(floor, 1e3), axis.lower, axis.at(high)[0])
        pinched = (right <= np.nextafter(axis.at(low)[0], np.inf)) | (
            high <= np.nextafter(low, 1e3)
        )
        found = active & (converged | pinched)
        root = np.where(found, np.where(converged, x + shift, right), root)
        active &= ~found & ~np.isnan(below)
        if not active.any():
            break
        trusted = (low < newton) & (newton < high) & (step < 0.75 * stride)
        # Far limits would waste the first bisections, so widen from t by doubling.
        span = 1 + np.abs(t)
        following = np.where(trusted, newton, np.clip((low + high) / 2, t - span, t + span))
        stride, t = np.abs(following - t), np.where(active, following, t)
    return root
