"""Affine coordinates in which a posterior is close to a standard Normal."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vovkjax.engines.low_rank import LowRank

_FOR_AXES = 512  # points that are enough to show which directions to stretch


class Frame(NamedTuple):
    """z = mean + scale @ u. Points are rows. ``scale`` is a matrix, or a ``LowRank``."""

    mean: np.ndarray
    scale: Any

    @classmethod
    def independent(cls, mean: np.ndarray, sd: np.ndarray, rank: int | None = None) -> Frame:
        return cls(mean, np.diag(sd) if rank is None else LowRank.diagonal(sd, rank))

    @property
    def rank(self) -> int | None:
        """The most directions that it can stretch, or None if its scale is dense."""
        return self.scale.rank if isinstance(self.scale, LowRank) else None

    @property
    def inverse(self) -> Any:
        return self.scale.inverse if self.rank else np.linalg.inv(self.scale)

    def dense(self) -> Frame:
        return Frame(self.mean, np.asarray(self.scale))

    def colour(self, u: Any) -> Any:
        return self.mean + u @ self.scale.T

    def whiten(self, z: np.ndarray) -> np.ndarray:
        if self.rank:
            return (z - self.mean) @ self.inverse.T
        return np.linalg.solve(self.scale, (z - self.mean).T).T

    def radius(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.linalg.norm(self.whiten(z), axis=-1)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.colour(rng.standard_normal((count, len(self.mean))))

    @property
    def log_det(self) -> float:
        return self.scale.log_det if self.rank else float(np.linalg.slogdet(self.scale)[1])

    @property
    def log_volume(self) -> float:
        """log ∫ exp(−|u|²/2) dz."""
        return float(self.log_det + len(self.mean) * np.log(2 * np.pi) / 2)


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
    centre, slope = u.mean(axis=0), gradients.mean(axis=0)
    if frame.rank:
        old, back = frame.scale, frame.inverse
        scale = _low_rank((u - centre) @ old.T, (gradients - slope) @ back, old)
        step = slope @ back @ scale
        mean = centre + back @ (scale @ step) / max(1, np.linalg.norm(step) / dim**0.5)
        probes = np.random.default_rng(0).standard_normal((32, dim))
        change = np.sum((probes @ back @ scale @ scale.T @ back.T - probes) ** 2) / len(probes)
    else:
        relative = _dense(u - centre, gradients - slope)
        scale, step = frame.scale @ relative, slope @ relative
        mean = centre + relative @ step / max(1, np.linalg.norm(step) / dim**0.5)
        change = np.linalg.norm(relative @ relative.T - np.eye(dim)) ** 2
    return Frame(frame.colour(mean), scale), bool(change + mean @ mean < 0.15 * dim)


def _dense(u: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """The root of Σ, from centred points and gradients."""
    count, dim = u.shape
    ridge = np.eye(dim) * (1e-4 if count > 4 * dim else 0.1)
    root = np.linalg.cholesky(u.T @ u / count + ridge)
    values, vectors = np.linalg.eigh(root.T @ (gradients.T @ gradients / count + ridge) @ root)
    return root @ vectors * np.maximum(values, 1e-12) ** -0.25


def _low_rank(z: np.ndarray, gradients: np.ndarray, old: LowRank) -> LowRank:
    """The same fit for each coordinate alone, and then within a few directions.

    Under a standard Normal a point and its gradient cancel. So their sums span just the directions
    that are too narrow or too wide, even when there are far fewer points than parameters.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        sd = (np.einsum("kd,kd->d", z, z) / np.einsum("kd,kd->d", gradients, gradients)) ** 0.25
    sd = np.clip(np.where(sd > 0, sd, old.left), 1e-4 * old.left, 100 * old.left)
    u, gradients = z / sd, gradients * sd
    sums = (u + gradients)[:: -(-len(u) // max(_FOR_AXES, 2 * old.rank))]
    used = min(old.rank, len(u) // 5)
    basis = np.linalg.qr(sums.T @ np.linalg.eigh(sums @ sums.T)[1][:, -used:])[0]
    turn, stretch, _ = np.linalg.svd(_dense(u @ basis, gradients @ basis))
    new = LowRank.diagonal(sd, old.rank)
    new.axes[:, :used], new.stretch[:used] = basis @ turn, stretch
    return new
