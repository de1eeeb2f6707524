"""How far the parameters' estimates would move from one data set to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from vovkjax.engines.curvature import jacobian
from vovkjax.engines.diagnostics import scalars
from vovkjax.engines.minimiser import Minimum
from vovkjax.target.target import Target


class Spreads(NamedTuple):
    """The standard deviations of some quantities under the Gaussian limit and the sandwich."""

    posterior: np.ndarray
    sandwich: np.ndarray

    def coverage(self, level: float) -> np.ndarray:
        """How often a central credible interval holds the minimiser of the true risk."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * ndtr(ndtri((1 + level) / 2) * self.posterior / self.sandwich) - 1


def site_scalars(target: Target) -> Callable[[np.ndarray], np.ndarray]:
    """Points (… × d) -> every entry of every site that a posterior reports (… × scalars)."""

    def values(z: np.ndarray) -> np.ndarray:
        flat = scalars(target.constrain(z.reshape(1, -1, target.dim)))
        return flat.reshape(*z.shape[:-1], -1).astype(float, copy=False)

    return values


def spreads(minimum: Minimum, values: Callable[[np.ndarray], np.ndarray]) -> Spreads:
    """The spreads of ``values(z)`` about a regular minimiser, by the delta method."""
    slopes = jacobian(values, minimum.frame)
    variances = np.einsum("sd,sd->s", slopes @ minimum.meat, slopes)
    return Spreads(np.linalg.norm(slopes, axis=1), np.sqrt(np.maximum(variances, 0)))


def too_few_units(target: Target) -> str | None:
    """The units' gradients sum to zero at the minimiser, so d or fewer leave a direction out."""
    count = target.units.max() + 1
    if count > target.dim:
        return None
    units = "rows" if target.bound.groups is None else "groups"
    return f"{count} {units} cannot show the sampling error of {target.dim} parameters"
