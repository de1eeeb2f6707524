"""The base of every loss: from a wrapped distribution to one loss per entry."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from vovkjax.errors import ModelError
from vovkjax.scores.families import view
from vovkjax.scores.families.base import Family, Undefined
from vovkjax.scores.forecast import Forecast
from vovkjax.scores.quadrature import Grid
from vovkjax.scores.special import real
from vovkjax.scores.wrappers import entry_shape, unwrap

Smoothness = Literal["smooth", "kinked", "flat", "unknown"]


class Facts(NamedTuple):
    """What is known of a loss on one outcome space, whatever the parameters."""

    low: float = -math.inf
    high: float = math.inf
    exp_concavity: float | None = None
    mixability: float | None = None
    saturates: bool = False


class Score(ABC):
    """A loss for probabilistic or point forecasts. Lower is better.

    Scores are immutable and hashable, and calling one is safe under ``jit``, ``vmap`` and ``grad``.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The loss as a user would write it."""

    @property
    def smoothness(self) -> Smoothness:
        """How the loss varies with the forecast; "flat" is piecewise constant."""
        return "smooth"

    @property
    def built_in(self) -> bool:
        """Whether the loss runs none of the user's code, so that equal scores stay equal."""
        return True

    @abstractmethod
    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        """Apply the rule to anything that has the members of a Forecast."""

    @abstractmethod
    def facts(self, family: Family) -> Facts:
        """The loss's range and constants on the family's outcome space."""

    def entries(self, family: Family, y: Array, shape: tuple[int, ...]) -> Array:
        """The losses of an unwrapped distribution, which must broadcast to ``shape``."""
        try:
            return self.of_family(family, real(y))
        except Undefined as error:
            raise ModelError(
                f"The loss {self.name} cannot score a {type(family.d).__name__}: {error}. "
                f"Use {error.instead}, or your own function (distribution, y) -> losses."
            ) from None

    def of_family(self, family: Family, y: Array) -> Array:
        """``of``, with what only a NumPyro distribution has: shortcuts and vector outcomes."""
        return self.of(family, y)

    def __call__(self, distribution: Distribution, y: ArrayLike) -> Array:
        """One loss per entry: 0 where masked, NaN where a parameter is invalid.

        Dimensions made events by ``to_event`` are scored one by one and not summed.
        """
        return self._evaluate(distribution, y, Grid())

    def error(self, distribution: Distribution, y: ArrayLike) -> Array | None:
        """Each loss's absolute quadrature or truncation error, or None if it has none.

        The estimate is the distance to a finer and wider grid, plus any mass that the grid misses.
        """
        grid = Grid()
        losses = self._evaluate(distribution, y, grid)
        if not grid.used:
            return None
        finer = self._evaluate(distribution, y, Grid(fine=True))
        error = jnp.where(losses == finer, 0, jnp.abs(losses - finer))
        error += view(distribution, Grid(fine=True)).missed_mass()
        mask = unwrap(distribution)[1]
        return error if mask is None else jnp.where(mask, error, 0)

    def range(self, distribution: Distribution) -> tuple[float, float]:
        """The least and greatest loss on the distribution's outcome space."""
        facts = self.facts(view(distribution))
        return float(facts.low), float(facts.high)

    def exp_concavity(self, distribution: Distribution) -> float | None:
        """The largest eta for which exp(−eta × loss) is concave in the forecast, if known."""
        return self.facts(view(distribution)).exp_concavity

    def mixability(self, distribution: Distribution) -> float | None:
        """The largest eta for which some forecast never loses more than the mix loss, if known."""
        return self.facts(view(distribution)).mixability

    def saturates(self, distribution: Distribution) -> bool:
        """Whether the loss stays finite as a location runs to infinity.

        An improper prior then gives no posterior.
        """
        return self.facts(view(distribution)).saturates

    def __repr__(self) -> str:
        return f"vovkjax.scores.{self.name}"

    def _evaluate(self, distribution: Distribution, y: ArrayLike, grid: Grid) -> Array:
        base, mask = unwrap(distribution)
        family = view(base, grid)
        y = jnp.asarray(y)
        entries = entry_shape(distribution, base)
        try:
            shape = jnp.broadcast_shapes(entries, y.shape[: max(y.ndim - base.event_dim, 0)])
        except ValueError:
            raise ModelError(
                f"Outcomes of shape {y.shape} do not fit a {type(base).__name__} of shape "
                f"{distribution.shape()}. Give one outcome per forecast."
            ) from None
        if mask is not None:
            kept = mask.reshape(mask.shape + (1,) * base.event_dim)
            y = jnp.where(kept, y, family.feasible(real(y)).astype(y.dtype))
        losses = family.checked(self.entries(family, y, shape))
        if mask is not None:
            losses = jnp.where(mask, losses, 0)
        return jnp.broadcast_to(losses, shape)
