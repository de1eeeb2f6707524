"""Checks of the options that several public calls share."""

from __future__ import annotations

import numbers
from typing import Any

import jax
import numpy as np


def generator(seed: Any) -> np.random.Generator:
    """The source of all randomness in a call, from an integer, a JAX key or None."""
    if isinstance(seed, jax.Array):
        is_key = jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
        seed = np.asarray(jax.random.key_data(seed) if is_key else seed).tolist()
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(f"seed must be an integer from 0, or a JAX key; got {seed!r}.") from None


def fraction(name: str, value: Any) -> float:
    """``value`` as a float, if it lies strictly between 0 and 1."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real) or not 0 < float(number) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1; got {value!r}.")
    return float(number)


def whole(name: str, value: Any, least: int, most: float = np.inf) -> int:
    """``value`` as an int, if it is a whole number within the limits."""
    number = value.item() if getattr(value, "shape", None) == () else value
    valid = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (valid and least <= number <= most and float(number).is_integer()):
        limit = f" to {most:.0f}" if most < np.inf else ""
        raise ValueError(f"{name} must be a whole number from {least}{limit}; got {value!r}.")
    return int(number)
