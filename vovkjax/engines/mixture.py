"""Mixtures of multivariate Student t's over the parameters, used as proposals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from vovkjax.engines.frame import Frame


def freedom(dim: int) -> int:
    """Heavy tails guard a proposal, but a t fits a Gaussian of many dimensions badly."""
    return max(7, dim)


def log_student(u: Any, xp: Any = np, df: float | None = None) -> Any:
    """The log density of the standard t over the last axis."""
    dim = u.shape[-1]
    df = df or freedom(dim)
    constant = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * math.pi)
    return constant - (df + dim) / 2 * xp.log1p((u * u).sum(axis=-1) / df)


def draw_student(
    rng: np.random.Generator, count: int, dim: int, df: float | None = None
) -> np.ndarray:
    df = df or freedom(dim)
    return rng.standard_normal((count, dim)) * np.sqrt(df / rng.chisquare(df, (count, 1)))


class Mixture(NamedTuple):
    """Component k is means[k] + scales[k] @ t. The fields are NumPy or JAX arrays."""

    log_weights: Any
    means: Any
    scales: Any
    inverses: Any
    log_dets: Any

    @classmethod
    def of(cls, frames: Sequence[Frame], weights: np.ndarray | None = None) -> Mixture:
        parts = ((frame.mean, frame.scale, frame.inverse, frame.log_det) for frame in frames)
        weights = np.ones(len(frames)) if weights is None else weights
        return cls(np.log(weights / weights.sum()), *map(np.array, zip(*parts, strict=True)))

    @property
    def frames(self) -> list[Frame]:
        return list(map(Frame, self.means, self.scales))

    def padded(self, size: int) -> Mixture:
        """The same mixture with components of no weight added, for a fixed compiled shape."""
        index = np.minimum(np.arange(size), len(self.means) - 1)
        padded = Mixture(*(field[index] for field in self))
        padded.log_weights[len(self.means) :] = -np.inf
        return padded

    def whiten(self, z: Any) -> Any:
        """Points × d, in each component's coordinates: components × points × d."""
        return (z - self.means[:, None]) @ self.inverses.swapaxes(1, 2)

    def log_joint(self, u: Any, xp: Any = np) -> Any:
        """The log density of each component and point, from the output of :meth:`whiten`."""
        return (self.log_weights - self.log_dets)[:, None] + log_student(u, xp)

    def log_prob(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return logsumexp(self.log_joint(self.whiten(z)), axis=0)

    def choose(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.choice(len(self.means), count, p=softmax(self.log_weights))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        z, chosen = draw_student(rng, count, self.means.shape[1]), self.choose(rng, count)
        for k, frame in enumerate(self.frames):
            z[chosen == k] = frame.colour(z[chosen == k])
        return z

    def split(self, rng: np.random.Generator, size: int) -> Mixture:
        """Halve the heaviest component until there are ``size``, so that a fit can bend."""
        frames, weights = self.frames, list(np.exp(self.log_weights))
        while len(frames) < size:
            k = int(np.argmax(weights))
            shift = frames[k].draw(rng, 1)[0] - frames[k].mean
            shift *= 0.5 / np.sqrt(len(shift))
            frames.append(Frame(frames[k].mean + shift, 1.2 * frames[k].scale))
            frames[k] = Frame(frames[k].mean - shift, 0.8 * frames[k].scale)
            weights[k] /= 2
            weights.append(weights[k])
        return Mixture.of(frames, np.array(weights))

    def fitted(self, z: np.ndarray, iterations: int = 3) -> Mixture:
        """EM steps from this mixture. A component with few points keeps its shape and a little
        weight, so that a region once known goes on being proposed."""
        count, dim = z.shape
        df, mixture = freedom(dim), self
        for _ in range(iterations):
            whitened = mixture.whiten(z)
            shares = softmax(mixture.log_joint(whitened), axis=0)
            frames = []
            for frame, u, share in zip(mixture.frames, whitened, shares, strict=True):
                inertia = (dim + 2) * min(1.0, (10 * (dim + 2) / (share.sum() + 1e-9)) ** 2)
                pull = share * (df + dim) / (df + (u * u).sum(axis=1))
                mean = pull @ u / (pull.sum() + inertia)
                spread = (u - mean).T * pull @ (u - mean) + inertia * np.eye(dim)
                spread += 1e-12 * np.trace(spread) * np.eye(dim)
                root = np.linalg.cholesky(spread / (pull.sum() + inertia))
                frames.append(Frame(frame.colour(mean), frame.scale @ root))
            mixture = Mixture.of(frames, shares.sum(axis=1) / count + 0.05 / len(frames))
        return mixture


def around(z: np.ndarray) -> Frame:
    """A frame from the medians and quartiles of some points, which heavy tails do not upset."""
    low, middle, high = np.quantile(z, [0.25, 0.5, 0.75], axis=0)
    return Frame(middle, np.diag(np.maximum((high - low) / 1.35, 1e-12 * (1 + np.abs(middle)))))
