"""Tempered sequential Monte Carlo.

A pilot run adapts the temperatures and the moves. They are then frozen, so that the runs which
follow are independent of each other, serve as chains, and estimate the normaliser without bias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture, around
from vovkjax.engines.progress import Progress
from vovkjax.engines.sample import Sample, diagnosed
from vovkjax.engines.smc_moves import Reference, Stage, sweep, tempered
from vovkjax.errors import ConvergenceError
from vovkjax.target.checks import check_nan, undefined
from vovkjax.target.target import Target

MOST_STAGES = 300
_MOST_SWEEPS = 30
_RUNS = 8
_SCOUTS = 2  # runs from the prior alone, whose end points join the reference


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
                raise ConvergenceError(
                    f"SMC stopped after {len(stages)} stages, at {stage.beta:.3g} of eta",
                    self.target.constrain(z.reshape(runs, size, dim)),
                )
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
        for count in range(1, (_MOST_SWEEPS if adapt else stage.sweeps) + 1):
            z, excess, rates, suspects = sweep(
                self.target, reference, stage, self.components, self.rng, z, excess
            )
            self.progress.advance(0)
            if adapt:
                walk, step = np.array([stage.walk, stage.step]) * np.exp(2 * (rates - [0.3, 0.75]))
                walk, step = min(walk, 3), np.clip(step, 1e-4, 1.5)
                kicks = int(np.clip(np.ceil(1.8 / step), 1, 12)) if stage.kicks else 0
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


def sample_smc(
    target: Target,
    frames: Sequence[Frame],
    ess: float,
    rng: np.random.Generator,
    progress: Progress,
    *,
    scout: bool,
) -> Sample:
    """Anneal from the prior and t's at ``frames``, with more effort until the runs agree.

    ``scout`` first anneals from the prior alone, to find mass that is not near any mode.
    """
    dim = target.dim
    parts = 3 if dim <= 50 else 1
    most = len(frames) + _SCOUTS * parts
    annealer = Annealer(target, rng, progress, -(-most // 8) * 8 if dim <= 50 else most)
    pilot_size = 1024 * int(np.clip(dim // 5 + 1, 2, 4))
    size, effort = 256 * int(np.ceil(max(2, 1.5 * ess / _RUNS / 256))), 1
    prior = target.prior_draws(rng, 1024)
    wide = Mixture.of([around(prior[np.isfinite(prior).all(axis=1)])]).split(rng, parts)
    scouted: list[Frame] = []
    for attempt in range(4):
        if (scout or attempt) and not scouted and not (target.structure.improper and frames):
            for _ in range(_SCOUTS):
                progress.begin("annealing from the prior", 1)
                found = annealer.anneal(Reference(1.0, wide), 1, pilot_size // 2)
                scouted += found.stages[-1].proposal.fitted(found.z[0]).frames
        start = Mixture.of([*frames, *scouted])
        start = start.split(rng, min(annealer.components, parts + 1))
        reference = Reference(0.1 if scouted or target.structure.concave else 0.3, start)
        progress.begin("tuning smc", 1)
        plan = annealer.anneal(reference, 1, pilot_size).stages
        plan = [stage._replace(sweeps=effort * stage.sweeps) for stage in plan]
        progress.begin("sampling by smc", 1)
        runs = annealer.anneal(reference, _RUNS, size, plan)
        sample = diagnosed(target, runs.z, {"lp": runs.log_density}, plan[-1].proposal, "smc", ess)
        if not sample.failure and (spread := runs.log_normalizers.std()) > 0.5:
            sample = replace(sample, failure=f"its runs' log normalisers had an sd of {spread:.2f}")
        if not sample.failure:
            break
        size, effort = (size, 2 * effort) if attempt % 2 else (2 * size, effort + 1)
    return sample
