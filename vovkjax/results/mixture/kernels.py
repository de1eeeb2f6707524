"""The compiled part of a mixture: one pass over all components, for one point per row.

A *stack* is a NumPyro distribution whose leaves have a leading axis of components. Every search
and quadrature is steered from Python over these few functions, so each compiles once per shape
and a long computation can be interrupted. A component of weight zero is ignored, even if NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import BernoulliLogits, Distribution

from vovkjax.scores import functionals
from vovkjax.scores.families import view
from vovkjax.scores.families.base import Family, Undefined


@partial(jax.tree_util.register_dataclass, data_fields=["leaves", "weights"], meta_fields=["tree"])
@dataclass(frozen=True)
class Stack:
    """A stacked distribution and its weights, flattened once since NumPyro is slow to flatten."""

    tree: Any
    leaves: list[Any]
    weights: Any

    @classmethod
    def of(cls, stacked: Distribution, weights: Array | np.ndarray) -> Stack:
        leaves, tree = jax.tree.flatten(stacked)
        stack = cls(tree, leaves, weights)
        vars(stack)["stacked"] = stacked
        return stack

    @cached_property
    def stacked(self) -> Distribution:
        return self.tree.unflatten(self.leaves)

    def first(self) -> Family:
        """A view of the first component, on the host, to tell what kind they all are."""
        leaves = map(np.asarray, self.leaves) if self.on_host else self.leaves
        return view(self.tree.unflatten([np.asarray(leaf[0, ...]) for leaf in leaves]))

    @property
    def on_host(self) -> bool:
        arrays = (leaf for leaf in self.leaves if isinstance(leaf, Array))
        return all(device.platform == "cpu" for leaf in arrays for device in leaf.devices())

    def parameter(self, name: str, shape: tuple[int, ...], events: int = 0) -> np.ndarray:
        """A parameter as lanes × … × components, where ``shape`` holds the lanes and ``events``
        axes of its own come between. One that all lanes share has one lane."""
        value = np.asarray(getattr(self.stacked, name), float)
        value = value.transpose(*range(1, value.ndim), 0)
        own = value.shape[value.ndim - 1 - events :]
        if value.size != math.prod(own) and value.shape != shape + own:
            value = np.broadcast_to(value, shape + own)
        return value.reshape(-1, *own)

    def each(self, function: Callable[[Distribution], Any]) -> Any:
        """``function`` of every component, along a first axis."""
        return jax.vmap(lambda leaves: function(self.tree.unflatten(leaves)))(self.leaves)

    def weighted(self, values: Array) -> Array:
        weights = self._weights_like(values)
        return jnp.where(weights > 0, weights * values, 0)

    def average(self, values: Array) -> Array:
        return self.weighted(values).sum(axis=0)

    def least(self, values: Array) -> Array:
        return jnp.where(self._weights_like(values) > 0, values, jnp.inf).min(axis=0)

    def log_average(self, logs: Array) -> Array:
        peak = jax.lax.stop_gradient(-self.least(-logs))
        peak = jnp.where(jnp.isfinite(peak), peak, 0)
        return peak + jnp.log(self.average(jnp.exp(logs - peak)))

    def _weights_like(self, values: Array) -> Array:
        return self.weights.reshape((-1,) + (1,) * (values.ndim - 1))


def _moment(functional: Callable[[Distribution], Array], d: Distribution) -> Array:
    """NaN where the family has no such moment, just as where some parameters give none."""
    try:
        return functional(d)
    except Undefined:
        return jnp.full(d.shape(), jnp.nan)


@jax.jit
def means(stack: Stack) -> Array:
    return stack.each(partial(_moment, functionals.mean))


@jax.jit
def ranked_means(stack: Stack, ranks: Array) -> Array:
    """The components' means that have these ranks, along a last axis."""
    return jnp.sort(jnp.moveaxis(means(stack), 0, -1), stable=False)[..., ranks]


@jax.jit
def each_moments(stack: Stack) -> tuple[Array, Array]:
    """Every component's mean and variance."""
    return means(stack), stack.each(partial(_moment, functionals.variance))


@jax.jit
def mean(stack: Stack) -> Array:
    return stack.average(means(stack))


@jax.jit
def moments(stack: Stack) -> tuple[Array, Array]:
    """The mean, and the variance within the components plus that between them."""
    centres = means(stack)
    centre = stack.average(centres)
    variance = stack.average(
        stack.each(partial(_moment, functionals.variance)) + (centres - centre) ** 2
    )
    return centre, jnp.where(jnp.isinf(centre), jnp.inf, variance)


@jax.jit
def extent(stack: Stack) -> tuple[Array, Array, Array]:
    """An interval that reaches 8 deviations beyond every component, and the least deviation."""
    centres, sds = means(stack), jnp.sqrt(stack.each(partial(_moment, functionals.variance)))
    return stack.least(centres - 8 * sds), -stack.least(-centres - 8 * sds), stack.least(sds)


@jax.jit
def supports(stack: Stack) -> list[Array]:
    """The two ends of every component's support."""
    return stack.each(lambda d: [jnp.broadcast_to(end, d.shape()) for end in view(d).bounds()])


@jax.jit
def bounds(stack: Stack) -> tuple[Array, Array, Array]:
    """The ends of the union of the supports, and whether the supports differ."""
    low, high = supports(stack)
    lower, upper = stack.least(low), -stack.least(-high)
    return lower, upper, (lower != -stack.least(-low)) | (upper != stack.least(high))


@jax.jit
def probs(stack: Stack) -> Array:
    """Class probabilities along a last axis, for a family that is a table of them."""

    def table(d: Distribution) -> Array:
        family: Any = view(d)
        values = family.checked(family.probs, 1)
        return jnp.broadcast_to(values, d.batch_shape + values.shape[-1:])

    if issubclass(stack.tree.node_data()[0], BernoulliLogits):
        # One pass per class is many times faster than one over a last axis of length 2.
        logits = stack.each(lambda d: jnp.broadcast_to(d.logits, d.batch_shape).astype(float))
        return jnp.stack([stack.average(jax.lax.logistic(t)) for t in (-logits, logits)], -1)
    return stack.average(stack.each(table))


@jax.jit
def log_prob(stack: Stack, y: Array) -> Array:
    """log p(y) for each entry on its own."""
    return stack.log_average(stack.each(lambda d: functionals.log_prob(d, y)))


@jax.jit
def joint_log_prob(stack: Stack, y: Array) -> Array:
    """log p(y) of whole rows, whose entries share the component."""
    logs = stack.each(lambda d: functionals.log_prob(d, y).reshape(len(y), -1).sum(axis=1))
    return stack.log_average(logs)


@jax.jit
def density(stack: Stack, y: Array) -> Array:
    return stack.average(jnp.exp(stack.each(lambda d: functionals.log_prob(d, y))))


@jax.jit
def cdf(stack: Stack, y: Array) -> Array:
    return jnp.minimum(stack.average(stack.each(lambda d: functionals.cdf(d, y))), 1)
