"""Generated rows, with what is known of them kept apart from the columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

P = TypeVar("P")


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Mapping[str, np.ndarray]):
    """The mapping ``{"X": X, "y": y}``. Models see these columns and no other field. Abstract."""

    X: np.ndarray
    y: np.ndarray

    def __getitem__(self, name: str) -> np.ndarray:
        return {"X": self.X, "y": self.y}[name]

    def __iter__(self) -> Iterator[str]:
        return iter(("X", "y"))

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        return f"{type(self).__name__}(X of shape {self.X.shape}, y of shape {self.y.shape})"


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Rows, Generic[P]):
    """I.i.d. rows from ``population``, which gives exact risks and further samples."""

    population: P
