"""See through the wrappers that plates, masks and ``to_event`` put around a distribution."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)


def unwrap(distribution: Distribution) -> tuple[Distribution, Array | None]:
    """Return the distribution inside any masks, expansions and ``to_event``, and its mask.

    The mask is None where there is none. Otherwise it is True at the entries that count, and
    broadcasts against the scored entries.
    """
    masks = []
    base = distribution
    while isinstance(base, ExpandedDistribution | Independent | MaskedDistribution):
        if isinstance(base, MaskedDistribution) and base._mask is not True:
            masks.append((base._mask, base.event_dim))
        base = base.base_dist
    mask = None
    for layer, event_dim in masks:
        # A mask outside `to_event` has no axes for the dimensions that it turned into events.
        layer = jnp.reshape(layer, jnp.shape(layer) + (1,) * (event_dim - base.event_dim))
        mask = layer if mask is None else mask & layer
    return base, mask


def entry_shape(distribution: Distribution, base: Distribution) -> tuple[int, ...]:
    """The shape of the separately scored entries of a wrapped distribution around ``base``."""
    shape = tuple(distribution.batch_shape) + tuple(distribution.event_shape)
    return shape[: len(shape) - base.event_dim]
