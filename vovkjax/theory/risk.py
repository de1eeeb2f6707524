"""Bounds on the risk 𝓡 that hold with probability 1 − delta.

All need n i.i.d. rows, losses in [0, 1] and a prior chosen without the data. ``r`` is the mean loss
on those rows and ``kl`` is KL(ρ‖π), in nats. To use a loss of another range, shift it to start at
0, divide it by its width and multiply eta by that width. No bound exceeds 1.
"""

from __future__ import annotations

import math

from vovkjax.options import fraction, whole
from vovkjax.theory.checks import ROUNDING, log_count, nearly_within, positive, prior_cost, within

_RESCALE = "The bound needs losses in [0, 1]: shift and rescale them."


def bernoulli_kl(*, p: float, q: float) -> float:
    """kl(p‖q) = p log(p/q) + (1−p) log((1−p)/(1−q)), accurate also where q is close to p."""
    return _kl(within("p", p, 0, 1), within("q", q, 0, 1))


def bernoulli_kl_inverse(*, p: float, kappa: float) -> float:
    """The largest q with kl(p‖q) ≤ κ, rounded up."""
    p, kappa = within("p", p, 0, 1), within("kappa", kappa, 0, math.inf)
    if kappa == 0:
        return p
    low, high = p, 1.0
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if _kl(p, middle) <= kappa else (low, middle)
    return high


def posterior_kl(*, r: float, log_z: float, n: int, eta: float) -> float:
    """KL(ρ‖π) = −ηn·r − log Z for the generalized posterior ρ, whose mean loss per row is r."""
    tilt = positive("eta", eta) * whole("n", n, 1) * within("r", r, -math.inf, math.inf)
    kl = -tilt - within("log_z", log_z, -math.inf, math.inf)
    if not kl >= -ROUNDING * max(1, abs(tilt)):
        raise ValueError(
            f"r and log_z give a KL divergence of {kl:.3g}, and none is negative. They must come "
            "from one posterior, with less Monte Carlo error than the divergence."
        )
    return max(kl, 0.0)


def occam_bound(
    *, r: float, n: int, delta: float = 0.05, M: int | None = None, log_prior: float | None = None
) -> float:
    """𝓡(θ) ≤ r + √((−log π(θ) + log(1/δ))/(2n)), for all θ in a countable set at once.

    Give ``log_prior`` = log π(θ), or the number ``M`` of equally weighted hypotheses. This is
    Hoeffding's inequality with a union bound.

    >>> round(occam_bound(r=0.1, n=1000, M=100), 4)
    0.1616
    """
    cost = prior_cost(M, log_prior) - math.log(fraction("delta", delta))
    return min(1.0, _mean_loss(r) + math.sqrt(cost / (2 * whole("n", n, 1))))


def maurer_bound(
    *, r: float, kl: float, n: int, delta: float = 0.05, relaxed: bool = False
) -> float:
    """The largest E_ρ𝓡 with kl(r‖E_ρ𝓡) ≤ κ = (KL + log(2√n/δ))/n (Maurer 2004).

    It needs n ≥ 8, and holds for all ρ at once, so ρ and its eta may depend on the data. With
    ``relaxed`` it is the looser r + √(κ/2), by Pinsker's inequality.
    """
    r, n, delta = _mean_loss(r), whole("n", n, 8), fraction("delta", delta)
    kappa = (_divergence(kl) + math.log(2) + math.log(n) / 2 - math.log(delta)) / n
    return min(1.0, r + math.sqrt(kappa / 2)) if relaxed else bernoulli_kl_inverse(p=r, kappa=kappa)


def catoni_bound(
    *, r: float, kl: float, n: int, eta: float, delta: float = 0.05, m: int = 1
) -> float:
    """E_ρ𝓡 ≤ (1 − exp(−ηr − (KL + log(m/δ))/n))/(1 − e^(−η)), for all ρ at once (Catoni 2007).

    η is one of ``m`` values that were fixed before seeing the data.
    """
    eta = positive("eta", eta)
    cost = _divergence(kl) + log_count("m", m) - math.log(fraction("delta", delta))
    return _catoni(eta * _mean_loss(r) + cost / whole("n", n, 1), eta)


def certificate_bound(
    *,
    log_z: float,
    n: int,
    eta: float,
    delta: float = 0.05,
    m: int = 1,
    exact_posterior: bool = False,
) -> float:
    """Σⱼ wⱼ𝓡(θⱼ) ≤ (1 − (δẐ/m)^(1/n))/(1 − e^(−η)), for the particles of an SMC run.

    The probability 1 − δ is over data and simulation, and covers ``m`` runs at once, whose values
    of η were fixed before seeing the data. Each run needs exact prior draws, unbiased resampling,
    exactly invariant kernels, and a schedule and kernel settings frozen before it starts. The
    kernels need not mix. Adaptive SMC and bridge sampling give an estimate, and no certificate.

    With ``exact_posterior`` the bound is on E_ρ𝓡 for the posterior itself. Then δ₁δ₂/m² replaces
    δ/m, with the best split δ₁ = δ₂ = δ/2 between Catoni's bound and the chance that Ẑ ≥ mZ/δ₂.

    The bound covers the mixture under a convex loss. A majority vote costs a factor 2.
    """
    why = "Losses in [0, 1] and a normalised prior give Z ≤ 1."
    log_z, eta = nearly_within("log_z", log_z, -math.inf, 0, why), positive("eta", eta)
    cost = log_count("m", m) - math.log(fraction("delta", delta))
    if exact_posterior:
        cost = 2 * (cost + math.log(2))
    return _catoni((cost - log_z) / whole("n", n, 1), eta)


def _catoni(exponent: float, eta: float) -> float:
    return 1.0 if exponent >= eta else math.expm1(-exponent) / math.expm1(-eta)


def _mean_loss(r: float) -> float:
    return nearly_within("r", r, 0, 1, _RESCALE)


def _divergence(kl: float) -> float:
    return nearly_within("kl", kl, 0, math.inf)


def _kl(p: float, q: float) -> float:
    return _deviance(p, q, q - p) + _deviance(1 - p, 1 - q, p - q)


def _deviance(p: float, q: float, gap: float) -> float:
    """p log(p/q) + gap, for gap = q − p. It is never negative, so two of them do not cancel."""
    if p == 0:
        return gap
    if q == 0:
        return math.inf
    x = gap / p
    if abs(x) < 0.1:
        return p * sum((-x) ** j / j for j in range(18, 1, -1))
    return gap - p * (math.log(q) - math.log(p))
