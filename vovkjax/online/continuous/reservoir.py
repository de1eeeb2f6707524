"""Draws from the average of all the rounds' posteriors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Reservoir(NamedTuple):
    """Each slot holds a draw from the weights that predicted a uniformly chosen round.

    A slot that is filled in round t, counted from 1, outlasts round s with probability t/s. So
    its next round can be drawn at once, and the rounds between need no attention. Random numbers
    depend on ``seed`` and the round alone, and so leave the learner's predictions as they are.
    """

    z: np.ndarray
    due: np.ndarray
    seed: int

    @classmethod
    def empty(cls, size: int, dim: int, seed: int) -> Reservoir:
        return cls(np.zeros((size, dim)), np.ones(size), seed)

    @property
    def next_round(self) -> float:
        return self.due.min() if len(self.due) else np.inf

    def filled(self, round_: int, z: np.ndarray, weights: np.ndarray) -> Reservoir:
        """The reservoir after this round, whose prediction the weighted points make."""
        slots, rng = np.flatnonzero(self.due == round_), np.random.default_rng([self.seed, round_])
        kept, due = self.z.copy(), self.due.copy()
        kept[slots] = z[rng.choice(len(z), len(slots), p=weights)]
        due[slots] = np.floor(round_ / (1 - rng.random(len(slots)))) + 1
        return self._replace(z=kept, due=due)
