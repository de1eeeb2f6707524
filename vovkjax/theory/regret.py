"""Regret bounds: how far an online learner's summed loss can exceed a comparator's.

They hold for every sequence of outcomes. Those of the Aggregating Algorithm need eta to be at most
the loss's exp-concavity constant if it predicts by the mixture, or its mixability constant if it
predicts by substitution. ``Score.exp_concavity`` and ``Score.mixability`` give the two.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import xlog1py, xlogy

from vovkjax.options import whole
from vovkjax.theory.checks import log_count, nonnegative, positive, prior_cost, within


def loss_bound(*, log_z: float, eta: float) -> float:
    """−(log Z)/η, which bounds the Aggregating Algorithm's summed loss.

    It holds with equality for log loss at η = 1. For a particle learner it holds on every run with
    Ẑ, the product of the particles' one-step normalisers, in place of Z.
    """
    return -within("log_z", log_z, -math.inf, math.inf) / positive("eta", eta)


def countable_regret(*, eta: float, M: int | None = None, log_prior: float | None = None) -> float:
    """−log π(θ)/η: the Aggregating Algorithm's regret against expert θ.

    Give ``log_prior`` = log π(θ), or the number ``M`` of equally weighted experts. The bound also
    holds over the rounds in which θ was present, and against the best of M fixed particles.

    >>> round(countable_regret(M=8, eta=2), 4)
    1.0397
    """
    return prior_cost(M, log_prior) / positive("eta", eta)


def ball_regret(*, n: int, d: int, eta: float, G: float, R: float, B: float) -> float:
    """Regret against every ‖θ‖ ≤ B in ℝᵈ, from the uniform prior on that ball.

    With u = 2ηnGRB/d it is (d/η)(1 + log u) if u ≥ 1, and du/η otherwise (after Foster et al.
    2018). It needs ‖x‖ ≤ R, and a loss that is G-Lipschitz in t = θᵀx on [−RB, RB], convex or not.
    Logistic log loss has G = 1; the Normal, Poisson and geometric ones need bounded y. The bound is
    for the exact posterior, and particles do not inherit it.
    """
    n, d, eta = whole("n", n, 0), whole("d", d, 1), positive("eta", eta)
    factors = 2.0, n, nonnegative("G", G), nonnegative("R", R), nonnegative("B", B)
    log_u = _log_product(eta, *factors) - math.log(d)
    return d / eta * (1 + log_u) if log_u >= 0 else math.prod(sorted(factors))


def normal_prior_regret(
    *, n: int, d: int, eta: float, c: float, R: float, s: float, theta_norm: float
) -> float:
    """‖θ‖²/(2ηs²) + (d/(2η)) log(1 + ηcnR²s²/d): regret against θ from the prior N(0, s²I).

    It needs ‖x‖ ≤ R, and a loss whose second derivative in t = θᵀx is at most c everywhere (Kakade
    and Ng 2005). Logistic log loss has c = ¼, and Normal log loss 1/σ². Poisson has no such c.
    """
    n, d, eta = whole("n", n, 0), whole("d", d, 1), positive("eta", eta)
    c, R, s = nonnegative("c", c), nonnegative("R", R), positive("s", s)
    distance = nonnegative("theta_norm", theta_norm) / s
    log_volume = float(np.logaddexp(0, _log_product(eta, c, n, R, R, s, s) - math.log(d)))
    return (distance * distance + d * log_volume) / (2 * eta)


def hedge_eta(
    *, n: int, M: int | None = None, log_prior: float | None = None, width: float = 1.0
) -> float:
    """√(−8 log π(θ)/n)/width, the η that minimises ``hedge_regret``. It is 0 for one expert."""
    return math.sqrt(8 * prior_cost(M, log_prior) / whole("n", n, 1)) / positive("width", width)


def hedge_regret(
    *,
    n: int,
    eta: float | None = None,
    M: int | None = None,
    log_prior: float | None = None,
    width: float = 1.0,
) -> float:
    """−log π(θ)/η + ηn·width²/8: Hedge's expected regret (Freund and Schapire 1997).

    Losses lie in an interval of length ``width``, and need not be mixable. The learner draws an
    expert from its weights; under a convex loss it may average instead. Without ``eta`` the bound
    is that of ``hedge_eta``, width·√(−n log π(θ)/2).
    """
    n, cost, width = whole("n", n, 0), prior_cost(M, log_prior), positive("width", width)
    if eta is None:
        return width * math.sqrt(n * cost / 2) if n else 0.0
    # One expert has no regret at any rate, its tuned rate of 0 included.
    eta = positive("eta", eta) if cost else nonnegative("eta", eta)
    return (cost / eta if cost else 0.0) + eta * width * width * n / 8


def adahedge_regret(*, n: int, M: int, width: float = 1.0, Delta: float | None = None) -> float:
    """width·(√(n log M) + (4/3) log M + 2): AdaHedge's regret (de Rooij et al. 2014).

    It needs M equally weighted experts, with losses in an interval of length ``width``. Given
    ``Delta``, a run's summed gap between expected loss and mix loss, the bound is 2Δ if smaller.
    """
    n, log_m = whole("n", n, 0), log_count("M", M)
    worst = positive("width", width) * (math.sqrt(n * log_m) + 4 / 3 * log_m + 2)
    return worst if Delta is None else min(worst, 2 * nonnegative("Delta", Delta))


def fixed_share_regret(*, n: int, M: int, k: int, eta: float, alpha: float | None = None) -> float:
    """(log M + k log(M/α) − (n−1−k) log(1−α))/η: regret against experts that switch k times.

    The loss is η-mixable, and the M weights start equal and become (1−α)w + α/M after each update
    (Herbster and Warmuth 1998). Without ``alpha`` the bound is that of the best, α = k/(n−1).
    """
    n, log_m, eta = whole("n", n, 1), log_count("M", M), positive("eta", eta)
    k = whole("k", k, 0, n - 1)
    alpha = k / max(n - 1, 1) if alpha is None else within("alpha", alpha, 0, 1)
    switching = -xlogy(float(k), alpha) - xlog1py(float(n - 1 - k), -alpha)
    return float((k + 1) * log_m + switching) / eta


def markov_regret(*, n: int, k: int, alphabet: int = 2) -> float:
    """Log-loss regret of the add-½ rule against every Markov chain of order k, given k symbols.

    With A = ``alphabet`` symbols there are K = Aᵏ contexts. Over n ≥ K further symbols the bound is
    K((A−1)/2 · log(n/K) + log A) (Krichevsky and Trofimov 1981), and over fewer it is n log A.
    A mixture over orders adds ``luckiness_cost(v=order_prior(k=k))``.
    """
    n, k, alphabet = whole("n", n, 0), whole("k", k, 0), whole("alphabet", alphabet, 2)
    if k >= n.bit_length() or n < (contexts := alphabet**k):
        return n * math.log(alphabet)
    return contexts * ((alphabet - 1) / 2 * math.log(n / contexts) + math.log(alphabet))


def online_to_batch(*, regret: float, n: int) -> float:
    """regret/n: the expected excess risk of the average of an online learner's n predictors.

    It needs i.i.d. data, a loss that is convex in the prediction, and a ``regret`` that bounds the
    expected regret. The last predictor alone has no such guarantee.
    """
    return within("regret", regret, -math.inf, math.inf) / whole("n", n, 1)


def _log_product(*factors: float) -> float:
    return math.fsum(map(math.log, factors)) if all(factors) else -math.inf
