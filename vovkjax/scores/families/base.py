"""What every view of a NumPyro distribution as a forecast has in common."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from vovkjax.errors import ModelError
from vovkjax.scores.quadrature import Grid
from vovkjax.scores.special import clamp, limits, real

SIMPLEX_TOLERANCE = 1e-4


class Undefined(ModelError):
    """A distribution lacks a quantity. ``instead`` names losses that do not need it."""

    def __init__(self, message: str, instead: str = '"log"') -> None:
        super().__init__(message)
        self.instead = instead


class Family:
    """A NumPyro distribution as a Forecast. Abstract.

    Here stand NumPyro's own answers, and refusals. Subclasses add numerical methods and then
    closed forms. Methods take and return floating-point arrays.
    """

    #: False where p(y) is no one mass function or density, so that only its logarithm is a score.
    has_density = True

    def __init__(self, d: Distribution, grid: Grid, view: Callable[[Distribution], Any]) -> None:
        self.d = d
        self.grid = grid
        self.view = view

    @property
    def support(self) -> constraints.Constraint:
        return self.d.support or constraints.independent(constraints.real, self.d.event_dim)

    @property
    def discrete(self) -> bool:
        return bool(self.support.is_discrete)

    @property
    def parts(self) -> list[Family]:
        """The distributions that this one is built from, entry by entry."""
        return []

    def lacks(self, what: str, instead: str = '"log"') -> Undefined:
        return Undefined(f"{type(self.d).__name__} has no {what}", instead)

    def parameter(self, name: str) -> Array:
        return real(getattr(self.d, name))

    def positive(self, name: str) -> Array:
        """A parameter that divides, kept off 0 and ∞ so that neither gives NaN."""
        value = self.parameter(name)
        return clamp(value, limits()[0], float(jnp.finfo(value.dtype).max))

    def moderate(self, name: str) -> Array:
        """A positive parameter whose square must not overflow either."""
        return clamp(self.parameter(name), *limits())

    def support_bounds(self) -> tuple[Any, Any]:
        """The ends of the declared support, which may be arrays and may be traced."""
        support = _elementwise(self.support)
        if support is constraints.boolean or support is constraints.simplex:
            return 0, 1
        low = 0 if self.discrete and self.d.event_dim else -math.inf
        return getattr(support, "lower_bound", low), getattr(support, "upper_bound", math.inf)

    def bounds(self) -> tuple[Array, Array]:
        low, high = self.support_bounds()
        return real(low), real(high)

    def static_bounds(self) -> tuple[float, float]:
        """An interval that holds every entry's outcomes; infinite where an end is traced."""
        low, high = self.support_bounds()
        return (
            float(np.min(low)) if is_static(low) and np.size(low) else -math.inf,
            float(np.max(high)) if is_static(high) and np.size(high) else math.inf,
        )

    @property
    def bounded(self) -> bool:
        """Whether the support has two ends, even if they are traced."""
        return all(not is_static(end) or np.isfinite(end).all() for end in self.support_bounds())

    def outcomes(self) -> np.ndarray | None:
        low, high = self.static_bounds()
        if self.discrete and not self.d.event_dim and math.isfinite(high - low):
            return np.arange(int(low), int(high) + 1)
        return None

    def faults(self) -> Iterator[Any]:
        """Boolean arrays that mark entries with a parameter beyond its constraint.

        The boundary itself passes, since underflow and overflow put valid parameters there.
        """
        # A subclass that reparameterises keeps its parent's parameters, but not their constraints.
        declared = [vars(cls).get("arg_constraints") for cls in reversed(type(self.d).__mro__)]
        declared.append(self.d.arg_constraints)
        merged = {k: v for table in declared if isinstance(table, dict) for k, v in table.items()}
        for name, constraint in merged.items():
            if name not in vars(self.d) or constraints.is_dependent(constraint):
                continue
            value = vars(self.d)[name]
            value = np.asarray(value) if is_static(value) else value
            inner = _elementwise(constraint)
            if inner is constraints.simplex:
                yield (value < 0).any(-1) | (abs(value.sum(-1) - 1) > SIMPLEX_TOLERANCE)
            axes = tuple(range(-constraint.event_dim, 0))
            for bound, beyond in (("lower_bound", operator.lt), ("upper_bound", operator.gt)):
                if hasattr(inner, bound):
                    fault = beyond(value, getattr(inner, bound))
                    yield fault.any(axes) if axes else fault
        for part in self.parts:
            yield from part.faults()

    def checked(self, value: Array, event_dim: int = 0) -> Array:
        """``value``, with NaN at the entries whose parameters are invalid."""
        faults = [f for f in self.faults() if not is_static(f) or np.any(f)]
        if not faults:
            return value
        fault = reduce(operator.or_, faults)
        return value * jnp.where(fault, jnp.nan, 1).reshape(jnp.shape(fault) + (1,) * event_dim)

    def log_prob(self, y: ArrayLike) -> Array:
        """``log_density(y)`` on the support, where alone it is evaluated, and −∞ elsewhere."""
        y = real(y)
        support = self.support
        inside = support(y)
        events = tuple(range(-self.d.event_dim, 0))
        value = self.log_density(jnp.where(jnp.expand_dims(inside, events), y, self.feasible(y)))
        return value + jnp.where(inside, 0, jnp.where(jnp.isnan(y).any(events), jnp.nan, -jnp.inf))

    def feasible(self, y: Array) -> Array:
        """Some valid outcome, to stand in for ``y``."""
        support = self.support
        if self.d.event_dim or any(np.ndim(end) for end in self.support_bounds()):
            y = jnp.broadcast_to(y, jnp.broadcast_shapes(y.shape, self.d.shape()))
        try:
            return lax.stop_gradient(jnp.nan_to_num(support.feasible_like(y), posinf=1))
        except NotImplementedError:
            return y

    def log_density(self, y: Array) -> Array:
        """log p(y) on the support. For counts it extends smoothly between the integers."""
        unchecked = copy.copy(self.d)
        unchecked._validate_args = False
        try:
            return real(unchecked.log_prob(y))
        except NotImplementedError:
            raise self.lacks("log_prob") from None

    def log_between_bounds(self, x: Array) -> Array:
        """``log_density`` between the bounds, integer or not, and −∞ beyond them."""
        low, high = self.bounds()
        inside = jnp.clip(x, lax.stop_gradient(low), lax.stop_gradient(high))
        return jnp.where(inside == x, self.log_density(inside), -jnp.inf)

    @property
    def mean(self) -> Array:
        try:
            return real(self.d.mean)
        except NotImplementedError:
            return self.expect(lambda x: x)

    @property
    def variance(self) -> Array:
        try:
            return real(self.d.variance)
        except NotImplementedError:
            mean = self.mean
            return self.expect(lambda x: (x - mean) ** 2)

    @property
    def mode(self) -> Array:
        try:
            return real(self.d.mode)
        except NotImplementedError:
            raise self.lacks("known mode") from None

    def expect(self, function: Callable[[Array], Array]) -> Array:
        raise self.lacks("known moments")

    def cdf(self, y: ArrayLike) -> Array:
        raise self.lacks("distribution function")

    def quantile(self, q: ArrayLike) -> Array:
        raise self.lacks("quantiles")

    def power_integral(self, power: float) -> Array:
        raise self.lacks("known integral of a power of its density")

    def crps(self, y: ArrayLike) -> Array:
        raise self.lacks("distribution function")

    def missed_mass(self) -> ArrayLike:
        """The probability that the nodes fail to see, where they are placed by a guess."""
        return 0.0


def is_static(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _elementwise(constraint: constraints.Constraint) -> constraints.Constraint:
    return getattr(constraint, "base_constraint", constraint)
