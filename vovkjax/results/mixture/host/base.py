"""What the NumPy kernels of all families share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def average(terms: np.ndarray, scale: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σ weights · scale · terms for each lane, in one pass where the lanes share ``scale``."""
    return terms @ (scale[0] * weights) if len(scale) == 1 else (terms * scale) @ weights


class Host:
    """Components of positive weight. ``get(name)`` reads a parameter. Abstract."""

    def __init__(self, get: Callable[..., np.ndarray], weights: np.ndarray, lanes: int) -> None:
        self.get, self.weights, self.lanes = get, weights, lanes

    @property
    def valid(self) -> bool:
        """False if a parameter is beyond its constraint, or at a limit of it."""
        return True


class Points(Host):
    def means(self) -> np.ndarray:
        return self.get("v")

    def mean(self) -> np.ndarray:
        return self.means() @ self.weights


class Distributions(Points):
    """Abstract."""

    def noise(self, means: np.ndarray) -> np.ndarray:
        """The components' average variance."""
        raise NotImplementedError

    def logs(self, y: np.ndarray) -> np.ndarray | None:
        """Each component's log p(y), for a column y, in a new array."""
        raise NotImplementedError

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means = self.means()
        mean = means @ self.weights
        gaps = means - mean[:, None]
        variance = np.square(gaps, out=gaps) @ self.weights + self.noise(means)
        return np.broadcast_to(mean, variance.shape), variance

    def density(self, y: np.ndarray) -> np.ndarray | None:
        logs = self.logs(y[:, None])
        return None if logs is None else np.exp(logs, out=logs) @ self.weights

    def log_prob(self, y: np.ndarray) -> np.ndarray | None:
        density = self.density(y)
        if density is None or density.min() > 1e-280:
            return None if density is None else np.log(density)
        logs: Any = self.logs(y[:, None])
        peak = logs.max(axis=1)
        return peak + np.log(np.exp(logs - peak[:, None]) @ self.weights)
