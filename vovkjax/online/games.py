"""The losses of experts' forecasts, with their derivatives and substitution functions.

Forecasts ``x`` are entries × experts × rounds, and outcomes ``y`` are entries × 1 × rounds. A point
has one entry. Probabilities have one per class, against a one-hot outcome. A distribution function
has one per grid point v, against 1{y ≤ v}. Rounds come last so that sums over experts vectorise.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


class Game(ABC):
    """A loss on arrays. ``xp`` is NumPy, or ``jax.numpy`` inside a compiled scan."""

    convex = True
    traceable = True

    @abstractmethod
    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The losses, experts × rounds."""

    @abstractmethod
    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        """A subgradient of the loss at the forecasts ``u``, which are entries × 1 × rounds."""

    def substitute(self, weights: np.ndarray, x: np.ndarray, eta: float) -> np.ndarray:
        """A forecast that never loses more than the mix loss, for eta up to the mixability."""
        return average(weights, x)


def average(weights: Any, x: Any) -> Any:
    """The weighted mean of the experts' forecasts, entries × 1 × rounds."""
    return (weights * x).sum(1, keepdims=True)


def _unit_square(weights: np.ndarray, x: np.ndarray, eta: float) -> np.ndarray:
    """½ + g(0) − g(1), where g is the mix loss of ½(x − y)² on [0, 1] (Vovk 2001)."""
    at_zero, at_one = (average(weights, np.exp(-0.5 * eta * miss**2)) for miss in (x, 1 - x))
    return np.minimum(np.maximum(0.5 + np.log(at_one / at_zero) / eta, 0), 1)


@dataclass(frozen=True)
class Square(Game):
    """½(u − y)²."""

    bounds: tuple[float, float] | None

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 0.5 * (x[0] - y[0]) ** 2

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return u - y

    def substitute(self, weights: np.ndarray, x: np.ndarray, eta: float) -> np.ndarray:
        assert self.bounds is not None
        low, width = self.bounds[0], self.bounds[1] - self.bounds[0]
        return low + width * _unit_square(weights, (x - low) / width, eta * width**2)


@dataclass(frozen=True)
class Kinked(Game):
    """max(under × r, −over × r), with r = y − u: the absolute and pinball losses."""

    under: float
    over: float

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        miss = y[0] - x[0]
        return np.maximum(self.under * miss, -self.over * miss)

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return xp.where(u > y, self.over, xp.where(u < y, -self.under, 0.0))


@dataclass(frozen=True)
class Crps(Game):
    """∫ (F(v) − 1{y ≤ v})² dv, by the trapezoid rule on the grid."""

    grid: tuple[float, ...]

    @cached_property
    def widths(self) -> np.ndarray:
        steps = np.diff(self.grid)
        return (np.append(steps, 0) + np.append(0, steps))[:, None, None] / 2

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (self.widths * (x - y) ** 2).sum(0)

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return 2 * self.widths * (u - y)

    def substitute(self, weights: np.ndarray, x: np.ndarray, eta: float) -> np.ndarray:
        """The square rule at rate 4, for each F(v) (V'yugin and Trunov 2019)."""
        # The rule is monotone in each expert's F, so the running maximum undoes only rounding.
        return np.maximum.accumulate(_unit_square(weights, x, 4.0), axis=0)


@dataclass(frozen=True)
class Log(Game):
    """−log p(y)."""

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return -np.log((x * y).sum(0))

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return -y / (u * y).sum(0)


@dataclass(frozen=True)
class Brier(Game):
    """½‖p − e_y‖²."""

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 0.5 * ((x - y) ** 2).sum(0)

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return u - y

    def substitute(self, weights: np.ndarray, x: np.ndarray, eta: float) -> np.ndarray:
        """p(y) = (s − g(y))₊, with s making the sum 1 (Vovk and Zhdanov 2009)."""
        gains = np.log(average(weights, np.exp(eta * (x - 0.5 * (x * x).sum(0))))) / eta
        ranks = np.arange(1.0, len(x) + 1)[:, None, None]
        level = ((np.sort(gains, axis=0)[::-1].cumsum(0) - 1) / ranks).max(0)
        return np.minimum(np.maximum(gains - level, 0), 1)


@dataclass(frozen=True)
class SquaredProbability(Game):
    """½(1 − p(y))². For two classes it is half the Brier loss, and shares its substitution."""

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 0.5 * (1 - (x * y).sum(0)) ** 2

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return y * (u - 1)

    def substitute(self, weights: np.ndarray, x: np.ndarray, eta: float) -> np.ndarray:
        return Brier().substitute(weights, x, eta / 2) if len(x) == 2 else average(weights, x)


@dataclass(frozen=True)
class Hellinger(Game):
    """(1 − √p(y))²."""

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (1 - np.sqrt((x * y).sum(0))) ** 2

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return y * (1 - 1 / xp.sqrt((u * y).sum(0)))


@dataclass(frozen=True)
class ZeroOne(Game):
    """1 − p(y): the chance of a mistake by someone who draws the answer from p."""

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 1 - (x * y).sum(0)

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        return -y
