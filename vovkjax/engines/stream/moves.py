"""Moves that leave a History's posterior invariant, the cheapest that mix.

Independent draws from one Student t need a single pass over the rows and no gradient. They serve
while nearly every particle accepts one within a few tries. Otherwise the sweep of
``smc_moves`` takes over, with its mixture, its random walk and its Hamiltonian trajectories.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture, around, draw_student, log_student
from vovkjax.engines.progress import Progress
from vovkjax.engines.smc_moves import Reference, Stage, Sweeper
from vovkjax.engines.stream.history import History
from vovkjax.target.target import Target

MOST_MODES = 5
_MOST_TRIES = 16
_MEMORY = 0.25


class Swarm(NamedTuple):
    """Equally weighted particles, and what the last moves learnt of their shape.

    Attributes:
        frame: their mean and covariance.
        stage: the tuned sweep, or None if independent draws were enough.
    """

    z: np.ndarray
    log_density: np.ndarray
    frame: Frame
    stage: Stage | None

    def take(self, index: np.ndarray) -> Swarm:
        return self._replace(z=self.z[index], log_density=self.log_density[index])

    @property
    def shape(self) -> Mixture:
        """A mixture that roughly matches the particles."""
        return self.stage.proposal if self.stage else Mixture.of([self.frame])


def moments(z: np.ndarray, previous: Frame) -> tuple[Frame, np.ndarray]:
    """The frame with the points' mean and covariance, and the points in it.

    The covariance is formed where ``previous`` has whitened them, so it is well conditioned.
    """
    mean = np.full(len(z), 1 / len(z)) @ z
    u = (z - mean) @ np.linalg.inv(previous.scale).T
    covariance = u.T @ u / len(z)
    ridge = 1e-12 * np.trace(covariance) + (0 if len(z) > 8 * len(mean) else 0.05)
    root = np.linalg.cholesky(covariance + (ridge or 1.0) * np.eye(len(mean)))
    return Frame(mean, previous.scale @ root), u @ np.linalg.inv(root).T


class Mover(NamedTuple):
    """The settings of the moves.

    Attributes:
        single: the one-row problem in float32, if the model allows that.
        modes: places that the sweep must go on proposing, whether or not particles are there.
        patience: the share of the particles that may stay where they were.
    """

    single: Target | None
    modes: Sequence[Frame]
    patience: float
    rng: np.random.Generator

    def move(self, history: History, swarm: Swarm, *, sweep: bool = False) -> tuple[Swarm, History]:
        """The moved particles, and the history in the precision that proved accurate.

        ``sweep`` insists on the sweep, for particles that have few distinct ancestors.
        """
        history, swarm, mixed = self._draw(history, swarm, 1 if sweep else _MOST_TRIES)
        if mixed and not sweep:
            return swarm._replace(stage=None), history
        return self._sweep(history, swarm), history

    def _draw(self, history: History, swarm: Swarm, tries: int) -> tuple[History, Swarm, bool]:
        """Metropolis–Hastings with proposals from the t that has the particles' moments."""
        (size, dim), rng = swarm.z.shape, self.rng
        frame, u = moments(swarm.z, swarm.frame)
        df = _freedom(u)
        shrink = np.sqrt(1 - 2 / df)
        proposal = Frame(frame.mean, shrink * frame.scale)
        z, value, log_q = swarm.z, swarm.log_density, log_student(u / shrink, df=df)
        stayed, left = np.ones(size, bool), 1.0
        for attempt in range(tries):
            u = draw_student(rng, size, dim, df)
            points, log_qs = proposal.colour(u), log_student(u, df=df)
            if attempt == 0:
                history, values = history.fastest(self.single, points)
            else:
                values = history.parts(points)[1]
            accepted = rng.standard_exponential(size) > (value - log_q) - (values - log_qs)
            z = np.where(accepted[:, None], points, z)
            value, log_q = np.where(accepted, [values, log_qs], [value, log_q])
            stayed &= ~accepted
            before, left = left, stayed.mean()
            hopeless = left * (left / before) ** (tries - 1 - attempt) > self.patience
            if left <= self.patience or hopeless:
                break
        return history, Swarm(z, value, frame, swarm.stage), left <= self.patience

    def _sweep(self, history: History, swarm: Swarm) -> Swarm:
        z, rng = swarm.z, self.rng
        parts = 3 if z.shape[1] <= 50 else 1
        if swarm.stage:
            stage = swarm.stage._replace(proposal=swarm.stage.proposal.fitted(z, 2))
        else:
            # One far particle can stretch the covariance, and it leaves the quartiles alone.
            core = around(swarm.frame.whiten(z))
            core = Frame(swarm.frame.colour(core.mean), swarm.frame.scale @ core.scale)
            frames = [*Mixture.of([core]).split(rng, parts).frames, *self.modes]
            stage = Stage.untuned(1.0, Mixture.of(frames).fitted(z, 6), history)
        components = parts + (0 if history.one.structure.concave else MOST_MODES)
        sweeper = Sweeper(history, rng, Progress(False), components)
        value = swarm.log_density - history.shift
        z, _, stage, _ = sweeper.run(Reference(1.0, stage.proposal), stage, z, value, _MEMORY)
        z = z.astype(np.float64)
        return Swarm(z, history.parts(z)[1], swarm.frame, stage)


def _freedom(u: np.ndarray) -> float:
    """The ν of the t whose radius has the kurtosis of these whitened points, within limits.

    E r⁴ / (E r²)² = (d + 2)/d · (ν − 2)/(ν − 4). A finite ν keeps the tails proposed.
    """
    dim, squares = u.shape[1], np.einsum("pd,pd->p", u, u)
    excess = squares @ squares / len(u) / (dim * (dim + 2)) - 1
    return float(np.clip(4 + 2 / max(excess, 1e-9), 5, 12 * dim))
