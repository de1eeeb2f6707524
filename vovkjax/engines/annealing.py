"""Look for the least of a piecewise constant loss, which has no gradient to follow.

Populations are annealed from Gaussians until one value of the loss has taken over, and the best
point that was ever tried is kept. This is a search and no proof.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.tempering import Stalled, next_beta, temper
from vovkjax.target.programs import in_parallel
from vovkjax.target.target import Target

_PARTICLES = 256
_COLDEST = 1e7  # the last eta, over the spread of the losses at the start


def anneal(
    target: Target, frames: Sequence[Frame], weights: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The best point and loss of a run from each frame, under that run's row of ``weights``."""

    def run(job: tuple[Frame, np.ndarray, np.random.Generator]) -> _Cooling:
        path = _Cooling(target, *job)
        with suppress(Stalled):
            temper(path, path.start[None], path.rng)
        return path

    paths = in_parallel(run, zip(frames, weights, rng.spawn(len(frames)), strict=True))
    return np.stack([path.best for path in paths]), np.array([path.least for path in paths])


class _Cooling:
    """The path N(frame) × exp(−beta · eta · loss), in the frame's coordinates."""

    def __init__(
        self, target: Target, frame: Frame, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.target, self.frame, self.weights, self.rng = target, frame, weights, rng
        self.best, self.least, self.reach = frame.mean, np.inf, 1 / np.sqrt(target.dim)
        self.start = rng.standard_normal((_PARTICLES, target.dim))
        self.start[0] = 0
        self.losses = self._losses(self.start)
        finite = self.losses[np.isfinite(self.losses)]
        spread = np.ptp(np.quantile(finite, [0, 0.5])) or np.ptp(finite) if len(finite) else 0
        self.eta = _COLDEST / (spread or 1)

    def _losses(self, u: np.ndarray) -> np.ndarray:
        z, used, size = self.frame.colour(u), self.weights > 0, self.target.width(_PARTICLES)
        blocks = (self.target.loss_matrix(z[i : i + size]) for i in range(0, len(z), size))
        losses = np.concatenate([block[:, used] @ self.weights[used] for block in blocks])
        losses = np.where(np.isfinite(losses), losses, np.inf)
        if losses.min() < self.least:
            self.best, self.least = z[losses.argmin()], losses.min()
        return losses

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        return -self.eta * (self.losses - self.least)[None]

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return next_beta(ratio, beta, keep=0.6)

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Metropolis steps along differences of particles, which follow a plateau's shape."""
        u, rng, self.losses = z[0], self.rng, self.losses[parents]
        for _ in range(8 + min(self.target.dim, 24)):
            a, b = u[rng.integers(len(u), size=(2, len(u)))]
            lengths = self.reach * np.exp(rng.normal(0, 0.7, (len(u), 1)))
            noise = 0.1 * (a - b).std(axis=0) * rng.standard_normal(u.shape)
            trial = u + lengths * (a - b + noise)
            losses = self._losses(trial)
            cost = beta[0] * self.eta * (losses - self.losses) + (trial**2 - u**2).sum(axis=1) / 2
            taken = cost < rng.standard_exponential(len(u))
            u, self.losses = (
                np.where(taken[:, None], trial, u),
                np.where(taken, losses, self.losses),
            )
            self.reach *= np.exp(taken.mean() - 0.25)
        return u[None]
