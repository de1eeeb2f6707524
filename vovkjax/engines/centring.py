"""Coordinates and a starting shape for a hierarchy, whose mode is far from its typical values.

Where the data say little about a group's effect, the centred form is a funnel, with its mode in
the neck. Where they pin it down, the decentred form is a curved ridge.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from vovkjax.engines.frame import Frame
from vovkjax.engines.progress import Progress
from vovkjax.engines.wide import shaped
from vovkjax.target.target import Target

_PINNED = 2.0  # a median squared gradient, which is 0.45 under the prior alone
_DRAWS = 32


def forms(
    target: Target, modes: Sequence[Frame], rng: np.random.Generator, progress: Progress
) -> Iterator[tuple[Target, list[Frame]]]:
    """The forms of a decentred target to try, best first, each with a frame for every mode.

    A decentred coordinate has a prior precision of 1, and the mean square of its gradient is its
    posterior precision. So large gradients show which sites to centre.
    """
    progress.begin("choosing coordinates")
    fits = [_mean_field(target, mode, rng) for mode in modes]
    gradients = target.split(target.value_and_grad(fits[0].draw(rng, 4 * _DRAWS))[1])
    pinned = {
        name
        for name in target.decentred
        if np.quantile(np.median(gradients[name] ** 2, axis=0), 0.25) > _PINNED
    }
    if pinned:
        centred = replace(target, decentred=target.decentred - pinned)

        def moved(fit: Frame) -> Frame:
            z = fit.draw(rng, 4 * _DRAWS)
            old, new = target.split(z), target.split(target.centred(z))
            parts = [(new if name in pinned else old)[name].reshape(len(z), -1) for name in old]
            z = np.concatenate(parts, axis=1)
            guess = shaped(centred, Frame.independent(z.mean(axis=0), z.std(axis=0), fit.rank), rng)
            return _mean_field(centred, guess, rng)

        yield centred, [shaped(centred, moved(fit), rng) for fit in fits]
    yield target, [shaped(target, fit, rng) for fit in fits]


def _mean_field(target: Target, start: Frame, rng: np.random.Generator) -> Frame:
    """The Gaussian with independent coordinates that maximises the evidence lower bound, estimated
    from fixed draws. Unlike a mode, it weighs volume against height."""
    dim = target.dim
    noise = rng.standard_normal((_DRAWS // 2, dim))
    noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(axis=0))
    mean, sd = start.mean, 0.5 / np.linalg.norm(start.inverse, axis=0)

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = sd * np.exp(x[dim:].clip(-50, 50)) * noise
        values, gradients = target.value_and_grad(mean + start.scale @ x[:dim] + offsets)
        with np.errstate(all="ignore"):
            value = values.mean() + x[dim:].sum()
            slope = [gradients.mean(axis=0) @ start.scale, (gradients * offsets).mean(axis=0) + 1]
        if not np.isfinite(value) or not np.isfinite(slope).all():
            return 1e30, np.zeros_like(x)
        return -value, -np.concatenate(slope)

    for _ in range(6):
        options = {"maxiter": 60, "gtol": 0.05, "ftol": 0}
        found = minimize(objective, np.zeros(2 * dim), jac=True, method="L-BFGS-B", options=options)
        mean, sd = mean + start.scale @ found.x[:dim], sd * np.exp(found.x[dim:])
        if np.abs(found.jac).max() <= 0.05:
            break
        start = shaped(target, Frame.independent(mean, sd, start.rank), rng)
    return Frame.independent(mean, sd, start.rank)
