"""Tempering from exact prior draws up a ladder of etas, for a loss in [0, 1].

A pilot adapts the temperatures and the moves, and writes them down. A replay follows that plan
with fresh draws and adapts nothing, so E[Ẑ · mean f(θⱼ)] = ∫ f exp(−eta · loss) d prior for any f.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.ladder_moves import Kernel, Particles, UnitLoss
from vovkjax.engines.mixture import around, freedom
from vovkjax.engines.tempering import next_beta, temper

_ACCEPTANCE = 0.25
_WIDEST = 0.8  # Wider turns are nearly independent draws, which stick in the tails.
_PILOT, _REPLAY = 0.4, 0.6  # −log of the autocorrelation that a stage's moves aim for
_MOST_ROUNDS = 24

Plan = Sequence[tuple[float, Kernel]]
"""Each stage's eta, and the moves made there."""


class Rung(NamedTuple):
    """Equally weighted particles at ``eta``, the estimate of log Z, and the way there."""

    eta: float
    particles: Particles
    log_z: float
    plan: Plan


def replay(problem: UnitLoss, plan: Plan, size: int, rng: np.random.Generator) -> Rung:
    """A run along a frozen plan."""
    path = _Frozen(problem, plan, size, rng)
    log_z = temper(path, path.particles.z[None], rng)[1][0]
    return Rung(plan[-1][0], path.particles, float(log_z), plan)


def _from_prior(problem: UnitLoss, size: int, rng: np.random.Generator) -> Particles:
    return problem.measure(problem.target.prior_draws(rng, size))[0]


def _log_ratio(particles: Particles, rise: float) -> np.ndarray:
    """A draw that overflows gets no weight, which can only lower Ẑ."""
    usable = np.isfinite(particles.log_prior) & np.isfinite(particles.z).all(axis=1)
    return np.where(usable, -rise * particles.loss.astype(np.float64), -np.inf)[None]


class _Frozen:
    """The path that a plan describes."""

    def __init__(self, problem: UnitLoss, plan: Plan, size: int, rng: np.random.Generator) -> None:
        *stages, (self.end, last) = plan
        # The last moves cannot change Ẑ. They only part the copies that resampling has made.
        self.stages = [*stages, (self.end, last._replace(rounds=min(last.rounds, 2)))]
        self.problem, self.rng = problem, rng
        self.particles = _from_prior(problem, size, rng)

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        return _log_ratio(self.particles, self.end)

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return np.array([self.stages[0][0] / self.end])

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        eta, kernel = self.stages.pop(0)
        self.particles = self.problem.move(self.particles.take(parents), eta, kernel, self.rng)[0]
        return self.particles.z[None]


class Pilot:
    """An adaptive run. It is the path from the rung that it stands on to the next."""

    def __init__(self, problem: UnitLoss, size: int, rng: np.random.Generator) -> None:
        self.problem, self.rng = problem, rng
        self.particles = _from_prior(problem, size, rng)
        self.start = self.end = self.log_z = 0.0
        z = self.particles.z[np.isfinite(self.particles.z).all(axis=1)].astype(np.float64)
        self.frame, self.angle = _refit(around(z), z, len(z)), _WIDEST
        self.plan: list[tuple[float, Kernel]] = []

    def climb(self, eta: float, most_rounds: int) -> Rung:
        """Go on to a higher ``eta``, with at most so many rounds of moves in a stage."""
        self.start, self.end, self.most_rounds = self.end, eta, most_rounds
        self.log_z += float(temper(self, self.particles.z[None], self.rng)[1][0])
        return Rung(eta, self.particles, self.log_z, tuple(self.plan))

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        return _log_ratio(self.particles, self.end - self.start)

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return next_beta(ratio, beta)

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        eta = self.end - (1 - beta.item()) * (self.end - self.start)
        start = particles = self.particles.take(parents)
        frame = _refit(self.frame, start.z, len(parents) / 3)
        seen: list[np.ndarray] = []
        covered = forgotten = 0.0
        while len(seen) < self.most_rounds and forgotten < _PILOT:
            kernel = Kernel(frame, self.angle, 1)
            particles, accepted, progress = self.problem.move(particles, eta, kernel, self.rng)
            self.angle = min(self.angle * float(np.exp(3 * (accepted - _ACCEPTANCE))), _WIDEST)
            seen.append(particles.z)
            covered += progress
            forgotten = min(covered, _forgotten(start.loss, particles.loss))
        self.particles, self.frame = particles, _refit(frame, np.concatenate(seen), len(parents))
        needed = min(_REPLAY * len(seen) / max(forgotten, 1e-3), _MOST_ROUNDS)
        self.plan.append((eta, Kernel(self.frame, self.angle, int(np.ceil(needed)))))
        return particles.z[None]


def _forgotten(before: np.ndarray, after: np.ndarray) -> float:
    """−log of the autocorrelation, which is infinite where the values do not vary."""
    spread = before.var() + after.var()
    memory = 1 - (before - after).var() / spread if spread > 0 else 0
    return -float(np.log(memory)) if memory > 0 else np.inf


def _refit(frame: Frame, z: np.ndarray, count: float) -> Frame:
    """A step of EM for the t, in ``frame``'s coordinates, from points worth ``count`` independent
    ones. The scatter is shrunk towards a sphere by the share of its departure from one that
    sampling noise explains, in the manner of Ledoit and Wolf (2004)."""
    u = frame.whiten(z)
    dim = u.shape[1]
    pull = 1 / (freedom(dim) + (u * u).sum(axis=1))
    pull /= pull.sum()
    mean = pull @ u
    scatter = (u - mean).T * pull @ (u - mean)
    level = np.trace(scatter) / dim
    departure = ((scatter - level * np.eye(dim)) ** 2).sum()
    noise = level**2 * dim * (dim + 1) / count
    kept = 1 - noise / departure if departure > noise else 0
    scatter = kept * scatter + ((1 - kept) * level + 1e-6) * np.eye(dim)
    return Frame(frame.colour(mean), frame.scale @ np.linalg.cholesky(scatter))
