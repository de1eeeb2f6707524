"""Normal and uniform components."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from vovkjax.results.mixture.host.base import Distributions, Host
from vovkjax.results.mixture.host.grid import Grid


class Normal(Distributions):
    @property
    def valid(self) -> bool:
        return bool(self.get("scale").min() > 1e-150)

    def means(self) -> np.ndarray:
        return self.get("loc")

    def noise(self, means: np.ndarray) -> np.ndarray:
        return self.get("scale") ** 2 @ self.weights

    def _standard(self, y: np.ndarray, factor: float) -> np.ndarray:
        z = y - self.get("loc")
        z *= factor / self.get("scale")
        return z

    def logs(self, y: np.ndarray) -> np.ndarray:
        z = self._standard(y, np.sqrt(0.5))
        return np.subtract(-np.log(self.get("scale") * np.sqrt(2 * np.pi)), np.square(z, z), z)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        z = self._standard(y[:, None], 1.0)
        return np.minimum(ndtr(z, out=z) @ self.weights, 1)

    @cached_property
    def grid(self) -> Grid | None:
        loc = np.broadcast_to(self.get("loc"), (self.lanes, len(self.weights)))
        return Grid.of(loc, self.get("scale"), self.weights)

    def power_integral(self, power: float) -> np.ndarray | None:
        return self.grid.power_integral(power) if self.grid else None

    def crps(self, y: np.ndarray) -> np.ndarray | None:
        return self.grid.crps(y) if self.grid else None


class Uniform(Host):
    @property
    def valid(self) -> bool:
        return bool((self.get("high") > self.get("low")).all())

    def power_integral(self, power: float) -> np.ndarray:
        """The density is constant between the sorted ends of the supports."""
        low, high = np.broadcast_arrays(self.get("low"), self.get("high"))
        ends, heights = np.hstack([low, high]), self.weights / (high - low)
        order = np.argsort(ends)
        steps = np.take_along_axis(np.hstack([heights, -heights]), order, 1)
        density = steps.cumsum(axis=1)[:, :-1].clip(0)
        total = (density**power * np.diff(np.take_along_axis(ends, order, 1))).sum(axis=1)
        # The rounding of a tall, thin component would stay in the running sum.
        return np.where(heights.max(axis=1) * np.ptp(ends, axis=1) < 1e4, total, np.nan)
