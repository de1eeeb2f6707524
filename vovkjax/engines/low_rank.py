"""A scale for many parameters: a diagonal, and a few directions that are stretched further."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """The matrix diag(left) · (I + axes · diag(stretch − 1) · axesᵀ) · diag(right).

    The columns of ``axes`` are orthonormal, or zero where there is room to spare. It multiplies
    rows and vectors without being formed, and NumPy's functions take it as the dense matrix.
    """

    left: Any
    axes: Any
    stretch: Any
    right: Any

    __array_ufunc__ = None  # so that NumPy leaves ``rows @ self`` to __rmatmul__

    @classmethod
    def diagonal(cls, sd: np.ndarray, rank: int) -> LowRank:
        return cls(sd, np.zeros((len(sd), rank)), np.ones(rank), np.ones(len(sd)))

    @property
    def rank(self) -> int:
        return len(self.stretch)

    @property
    def T(self) -> LowRank:
        return LowRank(self.right, self.axes, self.stretch, self.left)

    @property
    def inverse(self) -> LowRank:
        return LowRank(1 / self.right, self.axes, 1 / self.stretch, 1 / self.left)

    @property
    def log_det(self) -> float:
        return float(np.log(self.left * self.right).sum() + np.log(self.stretch).sum())

    @property
    def row_norms(self) -> np.ndarray:
        """Exact where ``right`` is all ones, as it is in a frame."""
        return self.left * np.sqrt(np.maximum(1 + self.axes**2 @ (self.stretch**2 - 1), 1e-24))

    def __rmatmul__(self, rows: Any) -> Any:
        rows = rows * self.left
        return (rows + (rows @ self.axes * (self.stretch - 1)) @ self.axes.T) * self.right

    def __matmul__(self, vector: Any) -> Any:
        return self.T.__rmatmul__(vector)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        left, right = self.left[:, None] * self.axes, self.right[:, None] * self.axes
        matrix = left * (self.stretch - 1) @ right.T
        matrix[np.diag_indices_from(matrix)] += self.left * self.right
        return matrix
