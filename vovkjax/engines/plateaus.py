"""Look for mass that lies far from a set of draws, and has no mode of its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.newton import no_posterior
from vovkjax.target.checks import check_nan
from vovkjax.target.target import Target

_MISSED = 0.01
_STRETCHES = np.array([1.5, 2, 3, 5, 10, 30, 100, 1000])


def mass_is_missed(
    target: Target,
    rng: np.random.Generator,
    frames: Sequence[Frame],
    z: np.ndarray,
    values: np.ndarray,
    log_mass: float,
) -> bool:
    """Whether more than 1% of ``exp(log_mass)`` lies outside the frames' ellipsoids.

    ``z`` are draws from inside, with log densities ``values``; the ellipsoids grow to hold them.
    Prior draws find broad plateaus. Plateaus too narrow for that are mostly cones, along which a
    classifier grows steeper, so the draws are also stretched from the origin and from their mean.
    """

    def radius(points: np.ndarray) -> np.ndarray:
        return np.min([frame.radius(points) for frame in frames], axis=0)

    limit = 1.2 * max(radius(z[:: max(len(z) // 1000, 1)]).max(), np.sqrt(target.dim) + 2)

    def estimate(count: int) -> float:
        prior = target.prior_draws(rng, 16 * count)
        picked = rng.integers(len(z), size=(2, len(_STRETCHES), count))
        centres = np.stack([np.zeros(target.dim), frames[0].mean])[:, None, None]
        stretched = centres + _STRETCHES[:, None, None] * (z[picked] - centres)
        points = np.concatenate([prior, stretched.reshape(-1, target.dim)])
        log_base, log_density = target.parts(points)
        undefined = (np.isnan(log_density) & np.isfinite(log_base))[: len(prior)]
        check_nan(target, prior[undefined], z[0], common=undefined.mean() > 0.02)
        with np.errstate(over="ignore", invalid="ignore"):
            outside = (radius(points) > limit) & np.isfinite(log_density)
            from_prior = np.where(outside, np.exp(log_density - log_base - log_mass), 0)
            log_density = np.where(outside, log_density, -np.inf)[len(prior) :]
            jacobians = target.dim * np.log(_STRETCHES)[:, None]
            from_rays = np.exp(log_density.reshape(picked.shape) - values[picked] + jacobians)
        if target.structure.improper and from_rays[1, -1].mean() > 1:
            raise no_posterior(target, z[picked[1, -1, from_rays[1, -1].argmax()]] - frames[0].mean)
        return max(from_prior[: len(prior)].mean(), from_rays.mean(axis=2).max())

    # One lucky draw can raise an estimate, so a larger sample has the last word unless it is vast.
    if not estimate(16) > _MISSED / 10 or not (share := estimate(128)) > _MISSED:
        return False
    return bool(share > 100 * _MISSED or estimate(1024) > _MISSED)
