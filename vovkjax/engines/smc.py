"""The loop of tempered sequential Monte Carlo: reweight, resample, move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from vovkjax.engines.mixture import Mixture
from vovkjax.engines.progress import Progress
from vovkjax.engines.smc_moves import Reference, Stage, sweep, tempered
from vovkjax.target.checks import check_nan, undefined
from vovkjax.target.target import Target

MOST_STAGES = 300
_MOST_SETTLING = 12


class Stalled(Exception):
    """Tempering stopped short of the full eta."""

    def __init__(self, stages: int, beta: float, z: np.ndarray) -> None:
        super().__init__(f"SMC stopped after {stages} stages, at {beta:.3g} of eta")
        self.z = z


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
        log_reference, log_density = self._densities(reference, z)
        self._check_start(z, log_reference, log_density)
        dim, flat = z.shape[1], "flat" in self.target.smoothness
        stage = Stage(0.0, reference.mixture, 2 / dim**0.5, dim**-0.25, int(not flat), 0)
        stages: list[Stage] = []
        log_normalizers = np.zeros(runs)
        while stage.beta < 1:
            with np.errstate(invalid="ignore"):
                ratio = log_density - log_reference
            ratio = np.where(np.isfinite(ratio), ratio, -np.inf).reshape(runs, size)
            if len(stages) == MOST_STAGES or not np.isfinite(ratio).any(axis=1).all():
                raise Stalled(len(stages), stage.beta, z.reshape(runs, size, dim))
            # The prior's part of the reference may well all be lost in the first stage.
            keep = 0.5 * (1 - reference.share if not stages and reference.share < 1 else 1)
            beta = plan[len(stages)].beta if plan else _next_beta(ratio.ravel(), stage.beta, keep)
            log_weights = (beta - stage.beta) * ratio
            log_normalizers += logsumexp(log_weights, axis=1) - np.log(size)
            index = _resample(self.rng, log_weights)
            self.progress.advance(beta - stage.beta)
            z, value = z[index], tempered(log_reference[index], log_density[index], beta)
            if plan:
                stage = plan[len(stages)]
            else:
                stage = stage._replace(beta=beta, proposal=stage.proposal.fitted(z))
            z, stage = self._move(reference, stage, z, value, adapt=not plan)
            log_reference, log_density = self._densities(reference, z)
            stages.append(stage)
        shape = (runs, size)
        return Annealed(z.reshape(*shape, dim), log_density.reshape(shape), log_normalizers, stages)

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
        excess = value - stage.proposal.log_prob(z)
        start, memory = _sides(z, excess), 0.1 if stage.beta == 1 else 0.25
        for count in range(1, (self.most_sweeps if adapt else stage.sweeps) + 1):
            z, excess, rates, suspects = sweep(
                self.target, reference, stage, self.components, self.rng, z, excess
            )
            self.progress.advance(0)
            if adapt:
                walk, step = np.array([stage.walk, stage.step]) * np.exp(2 * (rates - [0.3, 0.75]))
                walk, step = min(walk, 3), np.clip(step, 1e-4, 1.5)
                kicks = int(np.clip(np.ceil(1.8 / step), 1, self.most_kicks)) if stage.kicks else 0
                stage = stage._replace(walk=walk, step=step, kicks=kicks, sweeps=count)
                if (start * _sides(z, excess)).mean(axis=0).max() < memory:
                    break
        if stage.beta == 1:
            check_nan(self.target, suspects, z[0], common=False)
        return z, stage


def _sides(z: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """On which side of its median each coordinate lies, and the particle's importance weight."""
    x = np.column_stack([z, excess])
    return np.sign(x - np.median(x, axis=0))


def _next_beta(ratio: np.ndarray, beta: float, keep: float) -> float:
    """The highest temperature at which the weights' ESS is ``keep`` of the live particles."""
    ratio = ratio[np.isfinite(ratio)]
    ratio = ratio - ratio.max()

    def enough(step: float) -> bool:
        weights = np.exp(step * ratio)
        return weights.sum() ** 2 >= keep * len(ratio) * (weights @ weights)

    if enough(1 - beta):
        return 1.0
    low, high = np.log(max(1e-300, 1e-12 * beta)), np.log(1 - beta)
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if enough(np.exp(middle)) else (low, middle)
    return beta + float(np.exp(low))


def _resample(rng: np.random.Generator, log_weights: np.ndarray) -> np.ndarray:
    """Systematic resampling within each run. Copies stay side by side, so that what remains of
    their kinship shows as autocorrelation."""
    runs, size = log_weights.shape
    edges = softmax(log_weights, axis=1).cumsum(axis=1)
    edges = edges / edges[:, -1:] + np.arange(runs)[:, None]
    points = (np.arange(runs * size).reshape(runs, size) + rng.random((runs, 1))) / size
    return np.searchsorted(edges.ravel(), points.ravel(), side="right")
