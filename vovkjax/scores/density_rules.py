"""Losses that judge the probability, or the density, given to the outcome."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from vovkjax.scores.families.base import Family
from vovkjax.scores.families.finite import Table
from vovkjax.scores.forecast import Forecast
from vovkjax.scores.score import Facts, Score
from vovkjax.scores.special import limits, namespace


def _exp(x: Array) -> Array:
    return namespace(x).exp(x)


def _expm1(x: Array) -> Array:
    return namespace(x).expm1(x)


@dataclass(frozen=True, repr=False)
class Log(Score):
    """−log p(y). With eta = 1 the posterior is Bayes's."""

    name = "log"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return -forecast.log_prob(y)

    def facts(self, family: Family) -> Facts:
        return Facts(0 if family.discrete else -math.inf, math.inf, 1.0, 1.0)


class DensityRule(Score):
    """A loss that needs p to be one mass function or one density throughout. Abstract."""

    def of_family(self, family: Family, y: Array) -> Array:
        if not family.has_density:
            raise family.lacks("single density, since it mixes probabilities with densities")
        return self.of(family, y)


@dataclass(frozen=True, repr=False)
class Brier(DensityRule):
    """½‖p‖² − p(y) + ½, without the last term for a density. For two classes, (p₁ − y)²."""

    name = "brier"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        loss = 0.5 * forecast.power_integral(2.0) - _exp(forecast.log_prob(y))
        return loss + 0.5 if forecast.discrete else loss

    def of_family(self, family: Family, y: Array) -> Array:
        return family.brier(y) if isinstance(family, Table) else super().of_family(family, y)

    def facts(self, family: Family) -> Facts:
        return Facts(0, 1, 0.5, 2.0, saturates=True) if family.discrete else Facts(saturates=True)


@dataclass(frozen=True, repr=False)
class SquaredProbability(DensityRule):
    """½(1 − p(y))². Improper, except for two classes."""

    name = "squared_probability"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return 0.5 * _expm1(forecast.log_prob(y)) ** 2

    def facts(self, family: Family) -> Facts:
        if not family.discrete:
            return Facts(0, saturates=True)
        low, high = family.static_bounds()
        two_classes = high - low == 1 and not family.d.event_dim
        return Facts(0, 0.5, 1.0, 4.0 if two_classes else 1.0, saturates=True)


@dataclass(frozen=True, repr=False)
class Hellinger(DensityRule):
    """(1 − √p(y))². Improper."""

    name = "hellinger"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return _expm1(0.5 * forecast.log_prob(y)) ** 2

    def facts(self, family: Family) -> Facts:
        if family.discrete:
            return Facts(0, 1, 27 / 8, 27 / 8, saturates=True)
        return Facts(0, saturates=True)


@dataclass(frozen=True, repr=False)
class Spherical(DensityRule):
    """1 − p(y)/‖p‖."""

    name = "spherical"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        square = forecast.power_integral(2.0)
        xp = namespace(square)
        square = xp.maximum(square, limits()[0])
        return 1 - _exp(forecast.log_prob(y)) * (square**-0.5 if xp is np else lax.rsqrt(square))

    def facts(self, family: Family) -> Facts:
        return Facts(0 if family.discrete else -math.inf, 1, saturates=True)


@dataclass(frozen=True, repr=False)
class DensityPower(DensityRule):
    """∫ p^(1+β) / (1 + β) − p(y)^β / β (Basu, Harris, Hjort and Jones, 1998)."""

    beta: float

    @property
    def name(self) -> str:
        return f"density_power({self.beta!r})"

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        beta = self.beta
        fit = _exp(beta * forecast.log_prob(y))
        return forecast.power_integral(1 + beta) / (1 + beta) - fit / beta

    def facts(self, family: Family) -> Facts:
        if not family.discrete:
            return Facts(saturates=True)
        high = 1 / (1 + self.beta)
        return Facts(high - 1 / self.beta, high, saturates=True)
