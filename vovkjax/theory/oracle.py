"""Oracle bounds: the expected excess risk of a posterior draw, or of the generalized MAP.

They need n i.i.d. rows, losses in [0, 1] and a prior chosen without the data. They depend on the
unknown risks, so they explain rates and certify nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from vovkjax.options import whole
from vovkjax.theory.checks import ROUNDING, positive, vector, within


def complexity(
    *,
    n: int,
    eta: float,
    excess_risks: ArrayLike | None = None,
    log_prior: ArrayLike | None = None,
    log_mass: Callable[[float], float] | None = None,
) -> float:
    """comp = inf over ε ≥ 0 of ηnε − log π{excess risk ≤ ε}.

    For a countable prior give each hypothesis's ``excess_risks``, and its ``log_prior`` unless all
    are equal; the result is exact. For any other give ``log_mass``, the function from ε in [0, 1]
    to log π{excess risk ≤ ε}; the result is the least value on a refined grid, so never too small.

    The countable MAP has comp = −log π(θ*) instead, where θ* minimises the risk.
    """
    rate = positive("eta", eta) * whole("n", n, 1)
    if excess_risks is not None and log_mass is None:
        return _countable(rate, vector("excess_risks", excess_risks), log_prior)
    if callable(log_mass) and excess_risks is None and log_prior is None:
        return _continuous(rate, log_mass)
    raise ValueError(
        "Give either excess_risks, with log_prior unless the prior is uniform, or the function "
        "log_mass."
    )


def oracle_bound(*, comp: float, n: int, eta: float) -> float:
    """comp/(ηn) + η/8, for any distribution of the data. ``comp`` is ``complexity`` at this η."""
    eta = positive("eta", eta)
    return within("comp", comp, 0, math.inf) / whole("n", n, 1) / eta + eta / 8


def oracle_eta(*, comp: float, n: int) -> float:
    """√(8·comp/n), at which ``oracle_bound`` takes its least value √(comp/(2n)).

    This holds ``comp`` fixed, as it is for the MAP. A posterior's must be recomputed at the new η.
    """
    return math.sqrt(8 * positive("comp", comp) / whole("n", n, 1))


def fast_oracle_bound(*, comp: float, n: int, eta: float, eta_bar: float, C: float) -> float:
    """C·comp/(ηn), for η < η̄ under the central condition (van Erven et al. 2015).

    The condition is E exp(−η̄(ℓ(θ) − ℓ(θ*))) ≤ 1 for all θ. Mixability does not imply it. Both η̄
    and C depend on the distribution of the data; well-specified log loss has η̄ = 1.
    """
    eta, eta_bar = positive("eta", eta), positive("eta_bar", eta_bar)
    if eta >= eta_bar:
        raise ValueError(
            f"The fast rate needs eta < eta_bar; got {eta:g} and {eta_bar:g}. Lower eta, or use "
            "oracle_bound."
        )
    return positive("C", C) * within("comp", comp, 0, math.inf) / whole("n", n, 1) / eta


def _countable(rate: float, excess: np.ndarray, log_prior: ArrayLike | None) -> float:
    if excess.min() < -ROUNDING or excess.max() > 1 + ROUNDING:
        raise ValueError(
            f"excess_risks run from {excess.min():g} to {excess.max():g}, and must lie in [0, 1]. "
            "Rescale the loss to [0, 1], and subtract the least risk."
        )
    uniform = np.full(len(excess), -math.log(len(excess)))
    log_masses = uniform if log_prior is None else vector("log_prior", log_prior)
    if len(log_masses) != len(excess):
        raise ValueError(f"log_prior has {len(log_masses)} entries for {len(excess)} excess_risks.")
    order = np.argsort(excess)
    log_below = np.logaddexp.accumulate(log_masses[order])
    if log_below[-1] > ROUNDING:
        raise ValueError(
            f"The prior's masses must sum to at most 1, but the logarithm of their sum is "
            f"{log_below[-1]:g}. Give log_prior as normalised logarithms."
        )
    return max(0.0, float(np.min(rate * np.maximum(excess[order], 0) - log_below)))


def _continuous(rate: float, log_mass: Callable[[float], float]) -> float:
    def objective(epsilon: float) -> float:
        with np.errstate(divide="ignore"):
            try:
                value = log_mass(epsilon)
            except ValueError:
                if epsilon > 0:
                    raise
                return math.inf  # math.log(0)
        # A formula for small ε, such as a ratio of volumes, may pass 1 where the mass is all in.
        return rate * epsilon - min(within(f"log_mass({epsilon:g})", value, -math.inf, math.inf), 0)

    # Below 10⁻¹²/rate, the first term can change the result by no more than 10⁻¹².
    grid = np.append(0, np.geomspace(1e-12 / max(rate, 1), 1, 1000))
    best = math.inf
    for _ in range(8):
        values = [objective(epsilon) for epsilon in grid.tolist()]
        i = int(np.argmin(values))
        best = min(best, values[i])
        grid = np.linspace(grid[max(i - 1, 0)], grid[min(i + 1, len(grid) - 1)], 33)
    return best
