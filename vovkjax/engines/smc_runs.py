"""Sample a posterior by independent SMC runs.

A pilot run adapts the temperatures and the moves. They are then frozen, so that the runs which
follow are independent of each other and serve as chains.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture, around
from vovkjax.engines.progress import Progress
from vovkjax.engines.sample import Sample, diagnosed
from vovkjax.engines.smc import Annealer
from vovkjax.engines.smc_moves import Reference
from vovkjax.engines.tempering import Stalled
from vovkjax.target.target import Target

_RUNS = 8
_SCOUTS = 2  # runs from the prior alone, whose end points join the reference
_ATTEMPTS = 4


def sample_smc(
    target: Target,
    frames: Sequence[Frame] | None,
    ess: float,
    rng: np.random.Generator,
    progress: Progress,
    *,
    scout: bool,
) -> Sample:
    """Anneal from a mixture of the prior and t's at ``frames``, trying harder until the runs agree.

    ``scout`` first anneals from the prior alone, to find mass that is not near any mode.
    ``frames=None`` says that the modes are too many to list. A part of them would take all the
    weight, so every run then starts from the prior alone.
    """
    try:
        return _attempts(target, frames, ess, rng, progress, scout)
    except Stalled as stalled:
        z = stalled.z.reshape(_RUNS, -1, target.dim)
        with np.errstate(all="ignore"):
            sample = diagnosed(target, z, {}, Mixture.of([around(z[0])]), "smc", ess)
        return replace(sample, failure=str(stalled))


def _attempts(
    target: Target,
    frames: Sequence[Frame] | None,
    ess: float,
    rng: np.random.Generator,
    progress: Progress,
    scout: bool,
) -> Sample:
    dim = target.dim
    parts = 3 if dim <= 50 else 1
    from_prior, frames = frames is None, frames or []
    most = len(frames) + _SCOUTS * parts
    annealer = Annealer(target, rng, progress, -(-most // 8) * 8 if dim <= 50 else most)
    pilot = 1024 * int(np.clip(dim // 10 + 1, 2, 4))
    size, effort = 256 * int(np.ceil(max(2, 1.5 * ess / _RUNS / 256))), 1
    can_scout = not from_prior and not (target.structure.improper and frames)
    size *= 4 if from_prior else 1
    found: list[Frame] = []
    for attempt in range(_ATTEMPTS):
        if can_scout and (scout or attempt):
            found, can_scout = _scout(annealer, parts, pilot // 3), False
        if from_prior:
            reference = _prior(annealer, annealer.components)
        else:
            start = Mixture.of([*frames, *found]).split(rng, min(annealer.components, parts + 1))
            reference = Reference(0.1 if found or target.structure.concave else 0.3, start)
        progress.begin("tuning smc", 1)
        plan = annealer.anneal(reference, 1, pilot).stages
        plan = [stage._replace(sweeps=effort * stage.sweeps) for stage in plan]
        progress.begin("sampling by smc", 1)
        runs = annealer.anneal(reference, _RUNS, size, plan)
        sample = diagnosed(target, runs.z, {"lp": runs.log_density}, plan[-1].proposal, "smc", ess)
        progress.begin("checking smc")
        if settled := annealer.settle(reference, runs, max(sample.convergence.least_ess, 500)):
            found = [settled.frames[k] for k in np.argsort(-settled.log_weights)[: _SCOUTS * parts]]
            sample = replace(sample, failure="its particles were still drifting")
        elif not sample.failure and (spread := runs.log_normalizers.std()) > 0.5:
            sample = replace(sample, failure=f"its runs' log normalisers had an sd of {spread:.2f}")
        elif not sample.failure:
            break
        if not settled:
            size, effort = (size, 2 * effort) if attempt % 2 else (2 * size, effort + 1)
    return sample


def _prior(annealer: Annealer, parts: int) -> Reference:
    """The prior alone. Its mixture has no share, and only seeds the first proposal."""
    z = annealer.target.prior_draws(annealer.rng, 1024)
    wide = Mixture.of([around(z[np.isfinite(z).all(axis=1)])])
    return Reference(1.0, wide.split(annealer.rng, parts))


def _scout(annealer: Annealer, parts: int, size: int) -> list[Frame]:
    """Fits to the end points of quick runs from the prior. They need only be near the mass."""
    quick = replace(annealer, most_sweeps=6, most_kicks=6)
    frames = []
    for _ in range(_SCOUTS):
        annealer.progress.begin("annealing from the prior", 1)
        run = quick.anneal(_prior(annealer, parts), 1, 512 * -(-size // 512))
        frames += run.stages[-1].proposal.fitted(run.z[0]).frames
    return frames
