"""Checks of the numbers that bounds take."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from vovkjax.options import whole

# How far rounding, in float32 at worst, may push a probability or a mean loss past its limit.
ROUNDING = 1e-6


def within(name: str, value: Any, low: float, high: float, why: str = "") -> float:
    """``value`` as a float, if it lies in [low, high]. Either end may be infinite."""
    number = _real(value)
    if not low <= number <= high:
        message = f"{name} must be a number from {low:g} to {high:g}; got {value!r}. {why}"
        raise ValueError(message.rstrip())
    return number


def nearly_within(name: str, value: Any, low: float, high: float, why: str = "") -> float:
    """``within`` for a computed value, which is moved to the limit if rounding put it outside."""
    number = _real(value)
    if low - ROUNDING <= number <= high + ROUNDING:
        return min(max(number, low), high)
    return within(name, value, low, high, why)


def positive(name: str, value: Any) -> float:
    """``value`` as a float, if it is finite and above 0."""
    number = _real(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above 0; got {value!r}.")
    return number


def nonnegative(name: str, value: Any) -> float:
    """``value`` as a float, if it is finite and at least 0."""
    number = _real(value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number from 0; got {value!r}.")
    return number


def vector(name: str, value: Any) -> np.ndarray:
    """``value`` as a float64 vector, if it has at least one entry and no NaN."""
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a sequence of numbers; got {value!r}.") from None
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must be a vector with an entry or more; got shape {array.shape}.")
    if np.isnan(array).any():
        raise ValueError(f"{name} is NaN at position {np.isnan(array).argmax()}.")
    return array


def log_count(name: str, value: Any) -> float:
    """The logarithm of a whole number from 1, which may be too large for a float."""
    huge = isinstance(value, int) and value > 2**53
    return math.log(value if huge else whole(name, value, 1))


def prior_cost(M: Any, log_prior: Any) -> float:
    """−log π(θ), from the number of equally weighted hypotheses or from log π(θ)."""
    if (M is None) == (log_prior is None):
        raise ValueError(
            "Give either M, the number of equally weighted hypotheses, or log_prior, the "
            "logarithm of the comparator's prior mass."
        )
    if log_prior is None:
        return log_count("M", M)
    why = "It is the logarithm of a probability mass, and never of a density."
    return abs(nearly_within("log_prior", log_prior, -math.inf, 0, why))


def _real(value: Any) -> float:
    """One real number as a float, and anything else as NaN."""
    number = value.item() if getattr(value, "shape", None) == () else value
    valid = isinstance(number, numbers.Real) and not isinstance(number, bool)
    return float(number) if valid else math.nan
