"""Components that have been worked out already, or that other components make up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution


@dataclass(frozen=True, eq=False)
class Given:
    """One component, which ``forecast`` makes from ``values``. They lead with the rows.

    ``pool(weights, values)`` aggregates several such arrays by the rule that made this one.
    """

    values: np.ndarray
    forecast: Callable[[np.ndarray], Distribution]
    shape: tuple[int, ...]
    site: str
    pool: Callable[[np.ndarray, np.ndarray], np.ndarray]
    size = 1

    @property
    def rows(self) -> int:
        return len(self.values)

    def block(self, index: np.ndarray) -> Distribution:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], self.forecast(self.values[index]))


@dataclass(frozen=True, eq=False)
class Head:
    """The first rows of other components."""

    whole: Any
    rows: int

    size = property(lambda self: self.whole.size)
    shape = property(lambda self: self.whole.shape)
    site = property(lambda self: self.whole.site)

    def block(self, index: np.ndarray) -> Distribution:
        return self.whole.block(index)


def over_classes(values: Any) -> Distribution:
    """The distribution with these probabilities along its last axis."""
    return dist.CategoricalProbs(values, validate_args=False)


def over_two_classes(values: Any) -> Distribution:
    return dist.BernoulliProbs(values[..., 1], validate_args=False)


def at_points(values: Any) -> Distribution:
    return dist.Delta(values, validate_args=False)
