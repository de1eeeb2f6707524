"""Choose a sampler, distrust its answer, and escalate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from vovkjax.engines.centring import forms
from vovkjax.engines.chains import Chains
from vovkjax.engines.frame import Frame
from vovkjax.engines.kernels import Hmc, Nuts
from vovkjax.engines.plateaus import mass_is_missed
from vovkjax.engines.progress import Progress
from vovkjax.engines.sample import Sample
from vovkjax.engines.search import Modes, find_modes
from vovkjax.engines.smc_runs import sample_smc
from vovkjax.engines.wide import rank_for
from vovkjax.errors import ConvergenceError
from vovkjax.target.checks import check_quadrature
from vovkjax.target.target import Target

_SMC_FIRST = 30  # up to this many parameters, SMC is a better second try than more patience
_SMC_COST = 300  # about what it takes, in gradients for each effective draw
_SMC_AT_MOST = 300  # and beyond this many, it is no rescue for chains that failed


def draw(
    target: Target, sampler: str, ess: float, rng: np.random.Generator, progress: Progress
) -> Sample:
    """A sample that has passed every check. Raises ConvergenceError if there is none."""
    notes: list[str] = []
    last: dict[str, np.ndarray] = {}
    for sample in _attempts(target, sampler, ess, rng, progress, notes):
        if not sample.failure:
            check_quadrature(sample.target, sample.z[:, -1])
            return replace(sample, notes=tuple(notes))
        notes.append(f"{sample.sampler} failed: {sample.failure}")
        last = sample.draws
    remedy = (
        "Tighter priors, a smaller eta, or parameters that the data can tell apart may help."
        if sampler in ("auto", "smc")
        else "Use sampler='auto', which turns to SMC where chains cannot do the job."
    )
    raise ConvergenceError(f"No converged sample: {'; '.join(notes)}. {remedy}", last)


def _attempts(
    target: Target,
    sampler: str,
    ess: float,
    rng: np.random.Generator,
    progress: Progress,
    notes: list[str],
) -> Iterator[Sample]:
    """Samples, each made only if the last one failed. What is found is appended to ``notes``."""
    if "flat" in target.smoothness and sampler in ("auto", "smc"):
        notes.append("the loss is piecewise constant")
        yield sample_smc(target, [], ess, rng, progress, scout=True)
        return
    job = ess, rng, progress, notes
    if sampler != "smc" and (rank := rank_for(target)):
        modes = find_modes(target, rng, progress, rank)
        if not modes.several:
            notes.append(f"a metric of rank {rank}")
            yield from _around(target, modes, sampler.replace("auto", "hmc"), *job)
            notes.append("then a dense metric")
    yield from _around(target, find_modes(target, rng, progress), sampler, *job)


def _around(
    target: Target,
    modes: Modes,
    sampler: str,
    ess: float,
    rng: np.random.Generator,
    progress: Progress,
    notes: list[str],
) -> Iterator[Sample]:
    if target.structure.concave:
        notes.append("the posterior is log-concave, so it has one mode")
    elif not modes.complete:
        notes.append("there are too many modes to list")
    elif modes.several:
        notes.append(f"{len(modes.found)} modes found")
    else:
        notes.append("no other mode found")
    frames = [mode.frame for mode in modes.found]
    options = forms(target, frames, rng, progress) if target.decentred else [(target, frames)]
    for form, shapes in options:
        if form.decentred:
            notes.append(f"decentred {', '.join(sorted(form.decentred))}")
        for sample in _Ladder(form, shapes, modes, ess, rng, progress).climb(sampler):
            yield replace(sample, modes=tuple(shape.dense() for shape in shapes))


@dataclass
class _Ladder:
    """The samplers to try on one form of a target, given a frame for each mode."""

    target: Target
    frames: list[Frame]
    modes: Modes
    ess: float
    rng: np.random.Generator
    progress: Progress
    beyond: bool = False  # whether mass was seen away from the chains

    def climb(self, sampler: str) -> Iterator[Sample]:
        if sampler == "smc" or (sampler == "auto" and self.modes.several):
            yield self._smc(scout=self._mass_beyond_modes())
        elif sampler != "auto":
            yield self._chains(Hmc if sampler == "hmc" else Nuts)
        elif self.target.dim <= _SMC_FIRST and not self.target.structure.concave:
            yield self._chains(Hmc, budget=_SMC_COST * max(self.ess, 4000))
            yield self._smc(scout=True)
            yield from self._patient_chains()
        else:
            yield from self._patient_chains()
            if self.target.dim <= _SMC_AT_MOST:
                yield self._smc(scout=not self.target.structure.concave)

    def _patient_chains(self) -> Iterator[Sample]:
        for kind in (Hmc, Nuts):
            if not self.beyond:
                yield self._chains(kind)

    def _chains(self, kind: type[Hmc] | type[Nuts], budget: float = np.inf) -> Sample:
        """Chains that agree with each other can still all have missed the same mass."""
        kernel, frame = kind.start(self.target), self.frames[0]
        chains = Chains(self.target, frame, kernel, self.rng, self.progress, self.ess, budget)
        sample = chains.sample()
        if self.modes.several:
            return replace(sample, failure="chains cannot be trusted to weigh several modes")
        if not self.target.structure.concave:
            z, values = sample.z.reshape(-1, self.target.dim), sample.statistics["lp"].ravel()
            log_mass = values.mean() + self.target.dim / 2 + chains.frame.log_volume
            if mass_is_missed(self.target, self.rng, [chains.frame], z, values, log_mass):
                self.beyond = True
                return replace(sample, failure="there is mass far from the chains")
        return sample

    def _mass_beyond_modes(self) -> bool:
        structure = self.target.structure
        if structure.concave or structure.hierarchical:
            return not structure.concave
        best = self.modes.found[0]
        frames = [Frame(frame.mean, 1.5 * frame.scale) for frame in self.frames]
        u = self.rng.standard_normal((256, self.target.dim))
        values = best.log_density - (u * u).sum(axis=1) / 2
        z = best.frame.colour(u)
        return mass_is_missed(self.target, self.rng, frames, z, values, best.log_mass)

    def _smc(self, *, scout: bool) -> Sample:
        frames = self.frames if self.modes.complete else None
        return sample_smc(self.target, frames, self.ess, self.rng, self.progress, scout=scout)
