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


class _Others(NamedTuple):
    """For each whitened particle u, the frame of all the others, without its own copies.

    A proposal fitted to a particle is too high there, and drives it away too readily. With 50
    parameters that biased log Z by 2. If the copies are a share c, and k = c/(1 − c), the others
    have mean −ku, and an sd of √(1 − k|u|²) along u.
    """

    u: np.ndarray
    squares: np.ndarray
    k: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, u: np.ndarray, marks: np.ndarray) -> _Others:
        """Copies are the particles with equal ``marks``."""
        _, family, copies = np.unique(marks, return_inverse=True, return_counts=True)
        squares = np.einsum("pd,pd->p", u, u) + 1e-300
        k = copies[family] / np.maximum(len(u) - copies[family], 1)
        return cls(u, squares, k, np.sqrt(np.maximum(1 - k * squares, 0.05)))

    @property
    def own(self) -> np.ndarray:
        """Each particle in its frame."""
        return self.u * ((1 + self.k) / self.sd)[:, None]

    def colour(self, noise: np.ndarray) -> np.ndarray:
        along = np.einsum("pd,pd->p", noise, self.u) / self.squares
        return noise + ((self.sd - 1) * along - self.k)[:, None] * self.u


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
        """Metropolis–Hastings with proposals from the t that has the other particles' moments."""
        (size, dim), rng = swarm.z.shape, self.rng
        frame, u = moments(swarm.z, swarm.frame)
        df = _freedom(u)
        shrink = np.sqrt(1 - 2 / df)
        others = _Others.of(u, swarm.z[:, 0])
        z, value, log_q = swarm.z, swarm.log_density, log_student(others.own / shrink, df=df)
        stayed, left = np.ones(size, bool), 1.0
        for attempt in range(tries):
            u = draw_student(rng, size, dim, df)
            points, log_qs = frame.colour(others.colour(shrink * u)), log_student(u, df=df)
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
        if (stage := swarm.stage) is None:
            # One far particle can stretch the covariance, and it leaves the quartiles alone.
            core = around(swarm.frame.whiten(z))
            core = Frame(swarm.frame.colour(core.mean), swarm.frame.scale @ core.scale)
            frames = [*Mixture.of([core]).split(rng, parts).frames, *self.modes]
            stage = Stage.untuned(1.0, Mixture.of(frames).fitted(z, 4), history)
        components = parts + (0 if history.one.structure.concave else MOST_MODES)
        sweeper = Sweeper(history, rng, Progress(False), components)
        z, value = z.copy(), swarm.log_density - history.shift
        # With many parameters, each half moves by a fit to the other, for the reason in _Others.
        halves = [slice(len(z) // 2), slice(len(z) // 2, None)]
        crossed = 10 * z.shape[1] ** 2 > len(z) > 16 * z.shape[1]
        for own, other in [halves, halves[::-1]] if crossed else [[slice(None)] * 2]:
            stage = stage._replace(proposal=stage.proposal.fitted(z[other], 2))
            reference = Reference(1.0, stage.proposal)
            z[own], _, stage, _ = sweeper.run(reference, stage, z[own], value[own], _MEMORY)
        return Swarm(z, history.parts(z)[1], swarm.frame, stage)


def _freedom(u: np.ndarray) -> float:
    """The ν of the t whose radius has the kurtosis of these whitened points, within limits.

    E r⁴ / (E r²)² = (d + 2)/d · (ν − 2)/(ν − 4). A finite ν keeps the tails proposed.
    """
    dim, squares = u.shape[1], np.einsum("pd,pd->p", u, u)
    excess = squares @ squares / len(u) / (dim * (dim + 2)) - 1
    return float(np.clip(4 + 2 / max(excess, 1e-9), 5, 12 * dim))
