"""Moments, probabilities and quantiles of any NumPyro distribution, without its gaps.

Each function takes an unwrapped distribution, survives ``jit``, ``vmap`` and ``grad``, gives NaN
for invalid parameters, and raises ModelError where the quantity does not exist.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from vovkjax.scores.families import view
from vovkjax.scores.families.base import Family


def mean(d: Distribution) -> Array:
    """The expected outcome. Class labels count as numbers."""
    family = view(d)
    return _finish(family, family.mean, d.event_dim)


def variance(d: Distribution) -> Array:
    """The variance, component by component for a vector."""
    family = view(d)
    return _finish(family, family.variance, d.event_dim)


def mode(d: Distribution) -> Array:
    """The most probable outcome; the least, if several tie."""
    family = view(d)
    return _finish(family, family.mode, d.event_dim)


def log_prob(d: Distribution, y: ArrayLike) -> Array:
    """log p(y); minus infinity outside the support."""
    family = view(d)
    return _finish(family, family.log_prob(y), 0)


def cdf(d: Distribution, y: ArrayLike) -> Array:
    """P(Y ≤ y), for any real y."""
    family = view(d)
    return _finish(family, family.cdf(y), d.event_dim)


def quantile(d: Distribution, q: ArrayLike) -> Array:
    """The least v with P(Y ≤ v) ≥ q."""
    family = view(d)
    return _finish(family, family.quantile(q), d.event_dim)


def power_integral(d: Distribution, power: float) -> Array:
    """Σ p^power or ∫ p^power, for a Python float above 1."""
    family = view(d)
    return _finish(family, family.power_integral(power), 0)


def outcomes(d: Distribution) -> np.ndarray | None:
    """Every possible outcome in order, or None unless they are finitely many and not traced."""
    return view(d).outcomes()


def _finish(family: Family, value: Array, event_dim: int) -> Array:
    value = family.checked(value, event_dim)
    shape = family.d.shape() if event_dim else family.d.batch_shape
    return jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, shape))
