"""Weighted particles that follow a posterior as rows arrive."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.smc_moves import Stage
from vovkjax.engines.stream.guard import Watch
from vovkjax.engines.stream.moves import Swarm
from vovkjax.engines.tempering import resample

_LEAST_ESS = 0.3  # of what it was after the last move


class Cloud(NamedTuple):
    """A learner's particles. It holds only arrays and numbers, and is never changed in place.

    Attributes:
        weights: they sum to 1. ``log_weights`` are their logs, which do not underflow.
        log_z: the best estimate of the log normaliser.
        anchor: log density − log weight − ``log_z``, which rows do not change. Through it each
            particle keeps its summed loss.
        least_ess: the effective sample size below which the particles must move.
        frame, stage: as in ``Swarm``.
        decentred: the sites whose coordinates are (value − loc) / scale.
        watch: None if the posterior is log-concave.
    """

    z: np.ndarray
    weights: np.ndarray
    log_weights: np.ndarray
    log_z: float
    anchor: np.ndarray
    least_ess: float
    frame: Frame
    stage: Stage | None
    decentred: frozenset[str]
    watch: Watch | None

    @classmethod
    def of(
        cls,
        swarm: Swarm,
        log_weights: np.ndarray,
        log_z: float,
        decentred: frozenset[str],
        watch: Watch | None,
    ) -> Cloud:
        """The total of the weights multiplies the normaliser."""
        weights, logs, log_total = normalised(log_weights)
        log_z += log_total
        with np.errstate(invalid="ignore"):
            anchor = np.where(logs > -np.inf, swarm.log_density - logs - log_z, 0)
        least = _LEAST_ESS / (weights @ weights)
        return cls(swarm.z, weights, logs, log_z, anchor, least, *swarm[2:], decentred, watch)

    @property
    def ess(self) -> float:
        return float(1 / (self.weights @ self.weights))

    @property
    def log_density(self) -> np.ndarray:
        return self.anchor + self.log_weights + self.log_z

    def without(self, dropped: np.ndarray) -> Cloud:
        """The same cloud with no weight on some particles."""
        weights, logs, log_total = normalised(np.where(dropped, -np.inf, self.log_weights))
        return self._replace(weights=weights, log_weights=logs, log_z=self.log_z + log_total)

    def resampled(self, size: int, rng: np.random.Generator) -> Swarm:
        whole = Swarm(self.z, self.log_density, self.frame, self.stage)
        return whole.take(resample(rng, self.log_weights[None], size))


def normalised(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Weights that sum to 1, their logs, and the log of what they summed to."""
    top = log_weights.max()
    weights = np.exp(log_weights - top)
    log_total = float(top + np.log(weights.sum()))
    return weights / weights.sum(), log_weights - log_total, log_total
