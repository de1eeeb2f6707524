"""What every sampler returns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vovkjax.engines.diagnostics import MAX_R_HAT, Convergence, convergence, scalars
from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture
from vovkjax.target.target import Target


@dataclass(frozen=True, eq=False)
class Sample:
    """Equally weighted draws, chain × draw × …. They are good only if ``failure`` is empty.

    Attributes:
        target: the problem in float64, in the coordinates of ``z``.
        draws: site -> constrained values.
        statistics: the sampler's own, one per draw, under ArviZ's names.
        shape: a mixture that roughly matches the draws.
        dtype: the precision in which the sampler ran.
        notes: how the sampler was chosen, in words.
        modes: those that the search found, if it ran.
    """

    target: Target
    z: np.ndarray
    draws: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]
    convergence: Convergence
    shape: Mixture
    sampler: str
    failure: str
    dtype: type = np.float64
    notes: tuple[str, ...] = ()
    modes: tuple[Frame, ...] = ()


def diagnosed(
    target: Target,
    z: np.ndarray,
    statistics: dict[str, np.ndarray],
    shape: Mixture,
    sampler: str,
    ess: float,
) -> Sample:
    """Constrain the draws, and judge them against the required R-hat and ESS."""
    draws = target.constrain(z)
    found = convergence(scalars(draws))
    if np.any(z.min(axis=1) == z.max(axis=1)):
        found = Convergence(*np.full_like(found, 1.0) * [[np.inf], [1], [1]])
        failure = "a chain never moved"
    elif not found.shortfall(ess) <= 1:
        sites = np.repeat(list(draws), [value[0, 0].size for value in draws.values()])
        worst = sites[np.nanargmin(np.fmin(found.ess_bulk, found.ess_tail))]
        failure = (
            f"after {z.shape[0] * z.shape[1]} draws, R-hat was {found.worst_r_hat:.3f} (at most "
            f"{MAX_R_HAT} is needed) and the ESS of {str(worst)!r} was {found.least_ess:.0f} "
            f"({ess:.0f} is needed)"
        )
    else:
        failure = ""
    return Sample(target, z, draws, statistics, found, shape, sampler, failure)
