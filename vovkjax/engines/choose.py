"""Choose a sampler, distrust its answer, and escalate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from vovkjax.engines.centring import coordinates
from vovkjax.engines.chains import Chains
from vovkjax.engines.frame import Frame
from vovkjax.engines.kernels import Hmc, Nuts
from vovkjax.engines.newton import Mode
from vovkjax.engines.plateaus import mass_is_missed
from vovkjax.engines.progress import Progress
from vovkjax.engines.sample import Sample
from vovkjax.engines.search import find_modes
from vovkjax.engines.smc_runs import sample_smc
from vovkjax.errors import ConvergenceError
from vovkjax.target.checks import check_quadrature
from vovkjax.target.target import Target

_OTHER_MODE = 0.003  # Laplace's masses are rough, so 1% would be too lax
_SMC_FIRST = 30  # up to this many parameters, SMC is a better second try than NUTS


def draw(
    target: Target, sampler: str, ess: float, rng: np.random.Generator, progress: Progress
) -> Sample:
    """A sample that has passed every check. Raises ConvergenceError if there is none."""
    notes: list[str] = []
    last: dict[str, np.ndarray] = {}
    for form, start in coordinates(target, rng, progress):
        if form.decentred:
            notes.append(f"decentred {', '.join(sorted(form.decentred))}")
        for sample in _Choice(form, start, ess, rng, progress, notes).attempts(sampler):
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


@dataclass
class _Choice:
    """The attempts on one form of a target. What they find is appended to ``notes``."""

    target: Target
    start: Frame | None
    ess: float
    rng: np.random.Generator
    progress: Progress
    notes: list[str]
    modes: list[Mode] = field(default_factory=list)
    several: bool = False  # whether a second mode carries mass
    beyond: bool = False  # whether mass was seen away from the chains

    def attempts(self, sampler: str) -> Iterator[Sample]:
        """Samples, each made only if the last one failed."""
        flat = "flat" in self.target.smoothness
        if flat and sampler in ("auto", "smc"):
            self.notes.append("the loss is piecewise constant")
            yield self._smc(scout=True)
            return
        self._search()
        if sampler == "smc" or (sampler == "auto" and self.several):
            yield self._smc(scout=self._mass_beyond_modes())
        elif sampler != "auto":
            yield self._chains(Hmc if sampler == "hmc" else Nuts)
        else:
            yield self._chains(Hmc)
            nuts_first = self.target.dim > _SMC_FIRST and not self.beyond
            if nuts_first:
                yield self._chains(Nuts)
            yield self._smc(scout=not self.target.structure.concave)
            if not nuts_first and not self.beyond:
                yield self._chains(Nuts)

    def _search(self) -> None:
        self.modes = find_modes(self.target, self.rng, self.progress, self.start)
        shares = np.exp([mode.log_mass - self.modes[0].log_mass for mode in self.modes])
        self.several = shares[1:].sum() > _OTHER_MODE
        if self.target.structure.concave:
            self.notes.append("the posterior is log-concave, so it has one mode")
        elif self.several:
            self.notes.append(f"{len(self.modes)} modes found")
        else:
            self.notes.append("no other mode found")

    def _chains(self, kind: type[Hmc] | type[Nuts]) -> Sample:
        kernel = kind.start(self.target)
        chains = Chains(self.target, self.modes[0].frame, kernel, self.rng, self.progress, self.ess)
        return self._vetted(chains.sample(self.ess))

    def _vetted(self, sample: Sample) -> Sample:
        """Chains that agree with each other can still all have missed the same mass."""
        if self.target.structure.concave:
            return sample
        frame = sample.shape.frames[0]
        z, values = sample.z.reshape(-1, self.target.dim), sample.statistics["lp"].ravel()
        log_mass = values.mean() + self.target.dim / 2 + frame.log_volume
        missed = mass_is_missed(sample.target, self.rng, [frame], z, values, log_mass)
        if self.several:
            return replace(sample, failure="chains cannot be trusted to weigh several modes")
        if missed:
            self.beyond = True
            return replace(sample, failure="there is mass far from the chains")
        return sample

    def _mass_beyond_modes(self) -> bool:
        if self.target.structure.concave:
            return False
        best = self.modes[0]
        frames = [Frame(mode.frame.mean, 1.5 * mode.frame.scale) for mode in self.modes]
        u = self.rng.standard_normal((256, self.target.dim))
        values = best.log_density - (u * u).sum(axis=1) / 2
        z = best.frame.colour(u)
        return mass_is_missed(self.target, self.rng, frames, z, values, best.log_mass)

    def _smc(self, *, scout: bool) -> Sample:
        frames = [mode.frame for mode in self.modes]
        return sample_smc(self.target, frames, self.ess, self.rng, self.progress, scout=scout)
