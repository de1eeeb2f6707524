"""Choose float32 where it gives the same log density as float64."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vovkjax.target.target import Target

_NOISE = 0.02  # an sd in the log density that moves no expectation by more than 0.02 sd


def fastest_precision(target: Target, z: np.ndarray, noise: float = _NOISE) -> Target:
    """The target in float32 if that is accurate at the typical points ``z``, else as it is."""
    exact = target.value_and_grad(z)[0]
    centre = z[np.where(np.isfinite(exact), exact, -np.inf).argmax()]
    with np.errstate(over="ignore"):
        offsets = np.nan_to_num(target.losses(centre).astype(np.float32), posinf=0, neginf=0)
    single = replace(target, dtype=np.float32, offsets=offsets)
    try:
        rounded = single.log_density(z)
    except (TypeError, ValueError, OverflowError):  # The model insists on 64 bits.
        return target
    return single if agrees(rounded, exact, noise) else target


def agrees(rounded: np.ndarray, exact: np.ndarray, noise: float = _NOISE) -> bool:
    """Whether two sets of log densities differ by no more than a constant and harmless noise.

    Points with next to no density do not count, since no sampler would stay at them.
    """
    exact = np.where(np.isfinite(exact), exact, -np.inf)
    typical = exact > min(np.median(exact), exact.max() - 50) - 50
    if not typical.any() or not np.isfinite(rounded[typical]).all():
        return False
    difference = rounded[typical] - exact[typical]
    return bool(difference.std() < noise and abs(difference.mean()) < 1)
