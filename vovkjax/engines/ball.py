"""A Euclidean ball among the coordinates, and the least of a quadratic over it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Ball(NamedTuple):
    """The points whose coordinates ``where`` have a norm of at most ``radius``, which is one
    number or one for each point."""

    where: slice
    radius: np.ndarray

    def norm(self, x: np.ndarray) -> np.ndarray:
        return np.linalg.norm(x[:, self.where], axis=1)

    def onto(self, x: np.ndarray) -> np.ndarray:
        """The points, moved along their rays to the sphere."""
        moved = x.copy()
        moved[:, self.where] *= (self.radius / np.maximum(self.norm(x), 1e-300))[:, None]
        return moved

    def step(self, x: np.ndarray, free: np.ndarray, roots: np.ndarray) -> np.ndarray:
        """For each point, the u nearest to ``free`` for which x + root · u is on the sphere.

        With A the ball's rows of the root and p the point, u = free − λAᵀp. In the eigenvectors
        of AAᵀ, p = (x + A · free) / (1 + λc). Newton's method on 1/‖p‖, which is concave in λ,
        rises to the multiplier without overshooting (Moré and Sorensen 1983).
        """
        rows, x = roots[:, self.where], x[:, self.where]
        axes, sizes, turns = np.linalg.svd(rows, full_matrices=False)
        here, ahead = times(axes.mT, x), times(turns, free)
        wanted, multiplier = here + sizes * ahead, np.zeros((len(x), 1))
        for _ in range(100):
            damping = 1 / (1 + multiplier * sizes**2)
            squares = (wanted * damping) ** 2
            square = squares.sum(axis=1)
            excess = np.sqrt(square) / self.radius - 1
            if not excess.max() > 1e-15:
                break
            slope = (squares * sizes**2 * damping).sum(axis=1) / square
            multiplier += (np.maximum(excess, 0) / slope)[:, None]
        # Written so, a huge free step along a flat direction cancels nothing.
        within = damping * (ahead - multiplier * sizes * here)
        beside = free - times(turns.mT, ahead) if rows.shape[1] < rows.shape[2] else 0
        return times(turns.mT, within) + beside


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its own vector."""
    return (matrices @ vectors[..., None])[..., 0]
