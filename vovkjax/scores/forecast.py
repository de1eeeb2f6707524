"""What a scoring rule needs to know about a forecast."""

from __future__ import annotations

from typing import Protocol

from jax import Array
from jax.typing import ArrayLike


class Forecast(Protocol):
    """A batch of probability distributions, as ``score.of(forecast, y)`` sees it.

    A rule reads only the members in its formula, so the others may be computed lazily, or raise
    ModelError. Every result broadcasts against the batch shape.
    """

    @property
    def discrete(self) -> bool:
        """Whether outcomes are countable, so that p is a mass and not a density."""

    @property
    def mean(self) -> Array:
        """The expected outcome."""

    @property
    def mode(self) -> Array:
        """The most probable outcome."""

    def log_prob(self, y: ArrayLike) -> Array:
        """log p(y); minus infinity outside the support."""

    def quantile(self, q: ArrayLike) -> Array:
        """The least v with F(v) ≥ q."""

    def power_integral(self, power: float) -> Array:
        """Σ p^power or ∫ p^power, for a Python float above 1."""

    def crps(self, y: ArrayLike) -> Array:
        """∫ (F(v) − 1{y ≤ v})² dv."""
