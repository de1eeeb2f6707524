"""Losses that judge how far the forecast lies from the outcome."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jax import Array
from jax.typing import ArrayLike

from vovkjax.scores.families.base import Family
from vovkjax.scores.families.points import Delta
from vovkjax.scores.forecast import Forecast
from vovkjax.scores.score import Facts, Score, Smoothness
from vovkjax.scores.special import namespace


def _miss(y: ArrayLike, point: Array) -> Array:
    return namespace(point).asarray(y, float) - point


class DistanceRule(Score):
    """A loss in the units of the outcome, summed over the components of a vector. Abstract."""

    def of_family(self, family: Family, y: Array) -> Array:
        losses = self.of(family, y)
        return losses.sum(_event_axes(family)) if family.d.event_dim else losses

    def on_interval(self, width: float) -> tuple[float, float | None]:
        """The greatest loss and the exp-concavity, for outcomes in an interval of this width."""
        raise NotImplementedError

    def facts(self, family: Family) -> Facts:
        low, high = family.static_bounds()
        if not 0 < high - low < math.inf:
            return Facts(0, saturates=family.bounded)
        size = math.prod(family.d.event_shape)
        worst, eta = self.on_interval(high - low)
        if eta is None:
            return Facts(0, size * worst, saturates=True)
        # For both squared error and CRPS, substitution allows four times the mixture's rate.
        return Facts(0, size * worst, eta / size, 4 * eta / size, saturates=True)


@dataclass(frozen=True, repr=False)
class SquaredError(DistanceRule):
    """½(u − y)², where u is the mean."""

    name = "squared_error"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return 0.5 * _miss(y, forecast.mean) ** 2

    def on_interval(self, width: float) -> tuple[float, float | None]:
        return 0.5 * width**2, 1 / width**2


@dataclass(frozen=True, repr=False)
class Crps(DistanceRule):
    """∫ (F(v) − 1{y ≤ v})² dv. For a point forecast, the absolute error."""

    name = "crps"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return forecast.crps(y)

    def on_interval(self, width: float) -> tuple[float, float | None]:
        return width, 1 / (2 * width)


@dataclass(frozen=True, repr=False)
class Pinball(DistanceRule):
    """max(τr, (τ − 1)r), where r is y less the τ-quantile."""

    level: float
    smoothness = "kinked"

    @property
    def name(self) -> str:
        return f"pinball({self.level!r})"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        miss = _miss(y, forecast.quantile(self.level))
        return namespace(miss).maximum(self.level * miss, (self.level - 1) * miss)

    def on_interval(self, width: float) -> tuple[float, float | None]:
        return max(self.level, 1 - self.level) * width, None


@dataclass(frozen=True, repr=False)
class Absolute(DistanceRule):
    """|u − y|, where u is the median."""

    name = "absolute"
    smoothness = "kinked"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return 2 * Pinball(0.5).of(forecast, y)

    def on_interval(self, width: float) -> tuple[float, float | None]:
        return width, None


@dataclass(frozen=True, repr=False)
class ZeroOne(Score):
    """1 if the mode differs from y, else 0."""

    name = "zero_one"

    @property
    def smoothness(self) -> Smoothness:
        return "flat"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        mode = forecast.mode
        xp = namespace(mode)
        y = xp.asarray(y, float)
        return xp.where(xp.isnan(mode) | xp.isnan(y), xp.nan, xp.asarray(mode != y, float))

    def of_family(self, family: Family, y: Array) -> Array:
        if not (family.discrete or isinstance(family, Delta)):
            raise family.lacks("classes, so its mode would always be wrong")
        return self.of(family, y).max(_event_axes(family))

    def facts(self, family: Family) -> Facts:
        return Facts(0, 1, saturates=True)


def _event_axes(family: Family) -> tuple[int, ...]:
    return tuple(range(-family.d.event_dim, 0))
