"""Tempering from a reference distribution to the posterior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vovkjax.engines.mixture import Mixture
from vovkjax.engines.progress import Progress
from vovkjax.engines.smc_moves import Reference, Stage, Sweeper, tempered
from vovkjax.engines.tempering import next_beta, temper
from vovkjax.target.checks import check_nan, undefined
from vovkjax.target.target import Target

_MOST_SETTLING = 12


class Annealed(NamedTuple):
    """Particles (runs × particles × d) at the full eta, and how they got there."""

    z: np.ndarray
    log_density: np.ndarray
    log_normalizers: np.ndarray
    stages: list[Stage]


@dataclass(frozen=True)
class Annealer:
    """``components`` is the size to which every mixture is padded."""

    target: Target
    rng: np.random.Generator
    progress: Progress
    components: int
    most_sweeps: int = 30
    most_kicks: int = 12

    def anneal(
        self, reference: Reference, runs: int, size: int, plan: Sequence[Stage] | None = None
    ) -> Annealed:
        """Reweight, resample and move, along ``plan`` or else adaptively."""
        z = self._draw(reference, runs * size)
        path = _Annealing(self, reference, plan, z)
        z, log_normalizers = temper(path, z.reshape(runs, size, -1), self.rng)
        return Annealed(z, path.log_density.reshape(runs, size), log_normalizers, path.stages)

    def settle(self, reference: Reference, annealed: Annealed, ess: float) -> Mixture | None:
        """None if further moves leave the particles' distribution as it is; otherwise a fit to
        where they come to rest.

        Runs from a reference that is too narrow all lag behind the posterior alike, so they agree
        with each other and are wrong.
        """
        z, stage = annealed.z.reshape(-1, annealed.z.shape[2]), annealed.stages[-1]
        value, levels = annealed.log_density.ravel(), np.array([0.05, 0.5, 0.95])
        noise = np.sqrt(2 * levels * (1 - levels) / min(ess, len(z)))[:, None]
        for rounds in range(_MOST_SETTLING):
            before = np.column_stack([z, value])
            stage = stage._replace(proposal=stage.proposal.fitted(z))
            z, stage = self._move(reference, stage, z, value, adapt=True)
            value = self.target.log_density(z)
            below = np.column_stack([z, value]) <= np.quantile(before, levels, axis=0)[:, None]
            if np.all(np.abs(below.mean(axis=1) - levels[:, None]) < 4.5 * noise):
                if rounds == 0:
                    return None
                break
        return stage.proposal.fitted(z)

    def _draw(self, reference: Reference, count: int) -> np.ndarray:
        z = reference.mixture.draw(self.rng, count)
        from_prior = self.rng.random(count) < reference.share
        z[from_prior] = self.target.prior_draws(self.rng, from_prior.sum())
        return z

    def _densities(self, reference: Reference, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_base, log_density = self.target.parts(z)
        with np.errstate(divide="ignore", invalid="ignore"):
            return reference.log_prob(log_base, reference.mixture.log_prob(z)), log_density

    def _check_start(self, z: np.ndarray, log_reference: np.ndarray, values: np.ndarray) -> None:
        if not np.isfinite(values).any():
            raise undefined(self.target, z[0])
        bad = np.isnan(values) & np.isfinite(log_reference)
        anchor = z[np.where(np.isfinite(values), values, -np.inf).argmax()]
        check_nan(self.target, z[bad], anchor, common=bad.mean() > 0.02)

    def _move(
        self, reference: Reference, stage: Stage, z: np.ndarray, value: np.ndarray, *, adapt: bool
    ) -> tuple[np.ndarray, Stage]:
        """Sweep as planned or, in a pilot, until the particles have forgotten where they were."""
        memory = (0.1 if stage.beta == 1 else 0.25) if adapt else None
        sweeper = Sweeper(
            self.target, self.rng, self.progress, self.components, self.most_sweeps, self.most_kicks
        )
        z, _, stage, suspects = sweeper.run(reference, stage, z, value, memory)
        if stage.beta == 1:
            check_nan(self.target, suspects, z[0], common=False)
        return z, stage


class _Annealing:
    """The path from a reference to the posterior. All runs share its temperatures and moves."""

    def __init__(
        self, annealer: Annealer, reference: Reference, plan: Sequence[Stage] | None, z: np.ndarray
    ) -> None:
        self.annealer, self.reference, self.plan = annealer, reference, plan
        self.log_reference, self.log_density = annealer._densities(reference, z)
        annealer._check_start(z, self.log_reference, self.log_density)
        self.stage = Stage.untuned(0.0, reference.mixture, annealer.target)
        self.stages: list[Stage] = []

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        return (self.log_density - self.log_reference).reshape(z.shape[:2])

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        if self.plan:
            return np.full_like(beta, self.plan[len(self.stages)].beta)
        # The prior's part of the reference may well all be lost in the first stage.
        share = self.reference.share
        keep = 0.5 * (1 - share if not self.stages and share < 1 else 1)
        return np.full_like(beta, next_beta(ratio.reshape(1, -1), beta[:1], keep)[0])

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        annealer, points = self.annealer, z.reshape(len(parents), -1)
        annealer.progress.advance(beta[0] - self.stage.beta)
        value = tempered(self.log_reference[parents], self.log_density[parents], beta[0])
        if self.plan:
            stage = self.plan[len(self.stages)]
        else:
            stage = self.stage._replace(beta=beta[0], proposal=self.stage.proposal.fitted(points))
        points, self.stage = annealer._move(
            self.reference, stage, points, value, adapt=not self.plan
        )
        self.log_reference, self.log_density = annealer._densities(self.reference, points)
        self.stages.append(self.stage)
        return points.reshape(z.shape)
