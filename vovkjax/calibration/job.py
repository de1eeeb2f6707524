"""What every method of calibration starts from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.minimiser import Minimum, follow, natural_eta
from vovkjax.engines.progress import Progress
from vovkjax.engines.sandwich import site_scalars
from vovkjax.engines.search import find_modes
from vovkjax.errors import ModelError
from vovkjax.target.names import scalar_names
from vovkjax.target.start import starting_point
from vovkjax.target.target import Target


@dataclass(frozen=True, eq=False)
class Job:
    """A problem to calibrate. ``wanted`` names the parameters that matter, or is None for all."""

    problem: Target
    level: float
    wanted: str | Sequence[str] | None
    rng: np.random.Generator
    progress: Progress

    @cached_property
    def target(self) -> Target:
        """The problem at a first guess of eta."""
        return self.problem.at(natural_eta(self.problem, self.rng))

    @cached_property
    def modes(self) -> list[Frame]:
        if "flat" in self.problem.smoothness:
            return []
        return [mode.frame for mode in find_modes(self.target, self.rng, self.progress).found]

    @cached_property
    def minimum(self) -> Minimum:
        return follow(self.target, self.rng, self.modes, precision=0.1)

    @property
    def flat(self) -> bool:
        """Whether the loss has no gradient to follow."""
        return not self.problem.is_likelihood and self.minimum.smoothness == "flat"

    @cached_property
    def probes(self) -> np.ndarray:
        """Two arbitrary points at which the losses are finite."""
        return np.stack([starting_point(self.problem, self.rng) for _ in range(2)])

    @cached_property
    def _chosen(self) -> tuple[np.ndarray, list[str]]:
        problem = self.problem
        sites = problem.constrain(np.zeros((1, problem.dim)))
        shapes = {name: value.shape[1:] for name, value in sites.items()}
        names = np.array(scalar_names(problem, shapes))
        owners = np.repeat(list(sites), [value.size for value in sites.values()])
        wanted: Any = problem.structure.shapes if self.wanted is None else self.wanted
        wanted = list(wanted) if np.iterable(wanted) and not isinstance(wanted, str) else [wanted]
        chosen = np.zeros(len(names), bool)
        for name in wanted or [wanted]:
            found = (names == str(name)) | (owners == str(name))
            found = found if found.any() else np.char.endswith(names, f"[{name}]")
            if not found.any():
                listed = ", ".join(names[:12]) + ", …" * (len(names) > 12)
                raise ModelError(f"target names {name!r}, but the parameters are {listed}.")
            chosen |= found
        return np.flatnonzero(chosen), names[chosen].tolist()

    @property
    def names(self) -> list[str]:
        """The scalars whose intervals must cover."""
        return self._chosen[1]

    def values(self, z: np.ndarray, form: Target | None = None) -> np.ndarray:
        """Those scalars at points (… × d) in the coordinates of the problem, or of ``form``."""
        return site_scalars(form or self.problem)(z)[..., self._chosen[0]]
