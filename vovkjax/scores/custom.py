"""Losses made from other things: a user's function, or another loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from vovkjax.errors import ModelError
from vovkjax.scores.families.base import Family
from vovkjax.scores.forecast import Forecast
from vovkjax.scores.score import Facts, Score, Smoothness
from vovkjax.scores.special import real


@dataclass(frozen=True, repr=False, eq=False)
class Function(Score):
    """A user's ``(distribution, y) -> losses``. Equal to another only if it wraps the same one."""

    function: Callable[[Any, Array], ArrayLike]
    smoothness = "unknown"
    built_in = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return real(self.function(forecast, jnp.asarray(y)))

    def entries(self, family: Family, y: Array, shape: tuple[int, ...]) -> Array:
        d = family.d
        try:
            losses = self.function(d, jnp.broadcast_to(y, shape + d.event_shape))
        except NotImplementedError as error:
            raise ModelError(
                f"The loss {self.name} asks for something that NumPyro's {type(d).__name__} does "
                "not have. vovkjax.scores.functionals has mean, variance, cdf, quantile and mode."
            ) from error
        if losses is None or jnp.shape(losses) != shape:
            got = "None" if losses is None else f"shape {jnp.shape(losses)}"
            raise ModelError(
                f"The loss {self.name} returned {got} for a {type(d).__name__}, where shape "
                f"{shape} is needed. Return one loss per outcome, and do not sum or average them."
            )
        return real(losses)

    def facts(self, family: Family) -> Facts:
        return Facts()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.function is other.function

    def __hash__(self) -> int:
        return id(self.function)

    def __repr__(self) -> str:
        return f"vovkjax.scores.resolve({self.name})"


@dataclass(frozen=True, repr=False)
class Clipped(Score):
    """Another loss, held within [low, high]."""

    loss: Score
    low: float
    high: float

    @property
    def name(self) -> str:
        return f"clipped({self.loss.name}, {self.low!r}, {self.high!r})"

    @property
    def smoothness(self) -> Smoothness:
        return "kinked" if self.loss.smoothness == "smooth" else self.loss.smoothness

    @property
    def built_in(self) -> bool:
        return self.loss.built_in

    def of(self, forecast: Forecast, y: ArrayLike) -> Array:
        return jnp.clip(self.loss.of(forecast, y), self.low, self.high)

    def entries(self, family: Family, y: Array, shape: tuple[int, ...]) -> Array:
        return jnp.clip(self.loss.entries(family, y, shape), self.low, self.high)

    def facts(self, family: Family) -> Facts:
        inner = self.loss.facts(family)
        if self.low <= inner.low and inner.high <= self.high:
            return inner
        low, high = (min(max(end, self.low), self.high) for end in (inner.low, inner.high))
        return Facts(low, high, saturates=True)
