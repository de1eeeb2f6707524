"""Affine coordinates in which a posterior is close to a standard Normal."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Frame(NamedTuple):
    """z = mean + scale @ u. Points are rows."""

    mean: np.ndarray
    scale: np.ndarray

    def colour(self, u: Any) -> Any:
        return self.mean + u @ self.scale.T

    def whiten(self, z: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.scale, (z - self.mean).T).T

    def radius(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.linalg.norm(self.whiten(z), axis=-1)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.colour(rng.standard_normal((count, len(self.mean))))

    @property
    def log_volume(self) -> float:
        """log ∫ exp(−|u|²/2) dz."""
        return float(np.linalg.slogdet(self.scale)[1] + len(self.mean) * np.log(2 * np.pi) / 2)


def refit(frame: Frame, u: np.ndarray, gradients: np.ndarray) -> tuple[Frame, bool]:
    """The frame that matches points ``u`` and the log density's gradients there, and whether it
    is close to the old one.

    It minimises the Fisher divergence from a standard Normal: the covariance Σ solves
    Σ cov(gradients) Σ = cov(u). For a Gaussian that is exact from d + 1 points, whereas the sample
    covariance needs many times d. Directions that the points do not span keep their scale.
    """
    count, dim = u.shape
    if count < 16:
        return frame, False
    u, gradients = u.astype(np.float64), gradients.astype(np.float64)
    ridge = np.eye(dim) * (1e-4 if count > 4 * dim else 0.1)

    def covariance(x: np.ndarray) -> np.ndarray:
        centred = x - x.mean(axis=0)
        return centred.T @ centred / count + ridge

    root = np.linalg.cholesky(covariance(u))
    values, vectors = np.linalg.eigh(root.T @ covariance(gradients) @ root)
    scale = root @ vectors * np.maximum(values, 1e-12) ** -0.25
    step = scale.T @ gradients.mean(axis=0)
    mean = u.mean(axis=0) + scale @ step / max(1, np.linalg.norm(step) / dim**0.5)
    change = np.linalg.norm(scale @ scale.T - np.eye(dim)) ** 2 + mean @ mean
    return Frame(frame.colour(mean), frame.scale @ scale), bool(change < 0.15 * dim)
