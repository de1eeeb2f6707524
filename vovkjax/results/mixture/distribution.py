"""A mixture as a NumPyro distribution, which is what a user's loss function expects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from vovkjax.results.mixture import kernels
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.counts import Classes
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores.families import view
from vovkjax.scores.quadrature import invert


class MixtureDistribution(Distribution):
    """The mixture over a block of rows. It survives ``jit``, and ``grad`` in the outcome."""

    pytree_data_fields = ("_stack", "_support")
    pytree_aux_fields = ("_has_classes",)
    #: Lost when JAX rebuilds the object inside a transformation, where only kernels can run.
    _mixture: Mixture | None = None

    def __init__(self, mixture: Mixture) -> None:
        self._mixture, self._stack = mixture, mixture.stack
        self._has_classes = isinstance(mixture, Classes)
        self._support = _support(mixture)
        component = mixture.family.d
        super().__init__(component.batch_shape, component.event_shape, validate_args=True)

    @property
    def mean(self) -> Array:
        return jnp.asarray(self._mixture.mean) if self._mixture else kernels.mean(self._stack)

    @property
    def variance(self) -> Array:
        if self._mixture:
            return jnp.asarray(self._mixture.variance)
        return kernels.moments(self._stack)[1]

    @property
    def mode(self) -> Array:
        return jnp.asarray(self._mixture.mode) if self._mixture else self._table.argmax(-1)

    @property
    def _table(self) -> Array:
        if not self._has_classes:
            raise NotImplementedError("Only a mixture over classes has probs and logits.")
        return kernels.probs(self._stack)

    @property
    def _binary(self) -> bool:
        return isinstance(self._support, type(constraints.boolean))

    @property
    def probs(self) -> Array:
        """As in NumPyro: P(1) for a Bernoulli, and otherwise one entry per class."""
        return self._table[..., 1] if self._binary else self._table

    @property
    def logits(self) -> Array:
        logs = jnp.log(self._table)
        return logs[..., 1] - logs[..., 0] if self._binary else logs

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        # Without validation NumPyro's masses extend between the integers, which sums rely on.
        kernel = kernels.log_prob if self._validate_args else _smooth_log_prob
        return self._at(kernel, value)

    def cdf(self, value: ArrayLike) -> Array:
        return self._at(kernels.cdf, value)

    def icdf(self, q: ArrayLike) -> Array:
        if self._mixture is None or isinstance(q, jax.core.Tracer):
            shape = jnp.broadcast_shapes(jnp.shape(q), self.shape())
            return invert(self.cdf, jnp.full(shape, q, float), *view(self).bounds())
        levels = np.broadcast_to(q, np.broadcast_shapes(np.shape(q), self.shape()))
        found = [self._mixture.quantile(level) for level in levels.reshape(-1, *self.shape())]
        return jnp.asarray(np.reshape(found, levels.shape))

    def enumerate_support(self, expand: bool = True) -> Array:
        values = jnp.arange(self._table.shape[-1]).reshape((-1,) + (1,) * len(self.batch_shape))
        return jnp.broadcast_to(values, values.shape[:1] + self.batch_shape) if expand else values

    def _at(self, kernel: Callable[[Stack, Array], Array], value: ArrayLike) -> Array:
        shape = jnp.broadcast_shapes(jnp.shape(value), self.shape())
        value = jnp.broadcast_to(jnp.asarray(value, float), shape)
        if shape == self.shape():
            return kernel(self._stack, value)
        found = _one_by_one(kernel, self._stack, value.reshape(-1, *self.shape()))
        return found.reshape(shape[: len(shape) - self.event_dim])


def _map(kernel: Callable[[Stack, Array], Array], stack: Stack, values: Array) -> Array:
    """A kernel over a leading axis, in a loop so that memory does not grow with its length."""
    return jax.lax.map(lambda value: kernel(stack, value), values)


_one_by_one = jax.jit(_map, static_argnums=0)


@jax.jit
def _smooth_log_prob(stack: Stack, y: Array) -> Array:
    def component(d: Distribution) -> Array:
        family = view(d)
        nearest = jnp.round(y) if family.discrete else y
        return jnp.where(d.support(nearest), family.log_density(y), -jnp.inf)

    return stack.log_average(stack.each(component))


def _support(mixture: Mixture) -> Any:
    if mixture.fixed_support or mixture.family.d.event_dim:
        return mixture.family.d.support
    low, high, _ = mixture.bounds
    if np.isinf(high).all():
        above = constraints.integer_greater_than if mixture.discrete else constraints.greater_than
        return above(low)
    return (constraints.integer_interval if mixture.discrete else constraints.interval)(low, high)
