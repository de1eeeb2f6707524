"""The one loop of sequential Monte Carlo: reweight, resample, move."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from scipy.special import logsumexp, softmax

MOST_STAGES = 300


class Stalled(Exception):
    """Tempering stopped short of its end."""

    def __init__(self, stages: int, beta: float, z: np.ndarray) -> None:
        super().__init__(f"SMC stopped after {stages} stages, at {beta:.3g} of eta")
        self.z = z


class Path(Protocol):
    """The densities start^(1 − beta) × end^beta. Each run has a beta of its own.

    Particles are runs × particles × d.
    """

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        """log end − log start, at each particle."""

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """The temperatures that follow ``beta``."""

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Markov moves at ``beta``. ``parents`` are flat indices into the particles of before."""


def temper(path: Path, z: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Carry equally weighted particles along the path. Returns them, equally weighted again, and
    each run's estimate of log (the end's mass / the start's)."""
    runs, size, dim = z.shape
    beta, log_normalizers, stages = np.zeros(runs), np.zeros(runs), 0
    while beta.min() < 1:
        with np.errstate(invalid="ignore"):
            ratio = path.log_ratio(z)
        ratio = np.where(np.isfinite(ratio), ratio, -np.inf)
        if stages == MOST_STAGES or not np.isfinite(ratio).any(axis=1).all():
            raise Stalled(stages, beta.min(), z)
        previous, beta, stages = beta, path.step(ratio, beta), stages + 1
        log_weights = np.where(previous[:, None] < 1, ratio, 0) * (beta - previous)[:, None]
        log_normalizers += logsumexp(log_weights, axis=1) - np.log(size)
        parents = resample(rng, log_weights)
        z = path.move(z.reshape(-1, dim)[parents].reshape(z.shape), parents, beta)
    return z, log_normalizers


def next_beta(ratio: np.ndarray, beta: np.ndarray, keep: float = 0.5) -> np.ndarray:
    """The highest temperatures at which the weights' ESS is ``keep`` of the live particles."""
    ratio = ratio - ratio.max(axis=1, keepdims=True)
    wanted = keep * np.isfinite(ratio).sum(axis=1)

    def enough(log_step: np.ndarray) -> np.ndarray:
        weights = np.exp(np.exp(log_step)[:, None] * ratio)
        return weights.sum(axis=1) ** 2 >= wanted * np.einsum("rp,rp->r", weights, weights)

    high = np.log(np.maximum(1 - beta, 1e-300))
    if (arrives := enough(high)).all():
        return np.ones_like(beta)
    # A step that keeps every weight within a tenth of the largest is always small enough.
    spread = -np.where(np.isfinite(ratio), ratio, 0).min(axis=1)
    low = np.minimum(np.log(0.1 / np.maximum(spread, 0.1)), high)
    while (high - low).max() > 0.02:
        middle = (low + high) / 2
        low, high = np.where(enough(middle), [middle, high], [low, middle])
    return np.where(arrives, 1.0, np.minimum(beta + np.exp(low), 1))


def resample(
    rng: np.random.Generator, log_weights: np.ndarray, count: int | None = None
) -> np.ndarray:
    """Systematic resampling within each run, as flat indices. Copies stay side by side, so that
    what remains of their kinship shows as autocorrelation."""
    runs, count = len(log_weights), count or log_weights.shape[1]
    edges = softmax(log_weights, axis=1).cumsum(axis=1)
    edges = edges / edges[:, -1:] + np.arange(runs)[:, None]
    points = (np.arange(runs * count).reshape(runs, count) + rng.random((runs, 1))) / count
    return np.searchsorted(edges.ravel(), points.ravel(), side="right")
