"""Regret bounds and code lengths, against learners and counts written out by brute force."""

import itertools
import math

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import binom, multivariate_normal

from vovkjax import theory


def sequences(symbols, length):
    return np.array(list(itertools.product(range(symbols), repeat=length)))


def test_countable_bound_holds_and_is_attained():
    prior, coins = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.5, 1 - 1e-9])
    y = sequences(2, 12)[:, :, None]
    losses = -np.log(np.where(y, coins, 1 - coins))
    weights = softmax(np.log(prior) - (losses.cumsum(1) - losses), axis=2)
    learner = -np.log((weights * np.exp(-losses)).sum(2)).sum(1)
    worst = (learner[:, None] - losses.sum(1)).max(0)
    bounds = [theory.countable_regret(log_prior=v, eta=1) for v in np.log(prior)]
    assert (worst <= bounds).all()
    assert worst[2] == pytest.approx(bounds[2], abs=1e-3)
    log_z = logsumexp(np.log(prior) - losses[7].sum(0))
    assert theory.loss_bound(log_z=log_z, eta=1) == pytest.approx(learner[7])


def test_countable_extremes():
    assert theory.countable_regret(M=2**5000, eta=2) == pytest.approx(2500 * math.log(2))
    assert theory.countable_regret(log_prior=-math.inf, eta=1) == math.inf
    assert theory.countable_regret(M=np.int32(1), eta=np.float32(1)) == 0


@pytest.mark.parametrize("B", [0.01, 1, 30, 1e4])
@pytest.mark.parametrize("eta", [0.1, 1])
@pytest.mark.parametrize("ones, zeros", [(1, 1), (20, 0), (30, 70)])
def test_ball_bound_holds_for_logistic_loss(B, eta, ones, zeros):
    theta = np.linspace(-B, B, 40_001)
    loss = ones * np.logaddexp(0, -theta) + zeros * np.logaddexp(0, theta)
    regret = -np.log(np.exp(-eta * loss).mean()) / eta - loss.min()
    assert regret <= theory.ball_regret(n=ones + zeros, d=1, eta=eta, G=1, R=1, B=B)
    if (B, eta, ones) == (1e4, 1, 1):
        assert regret == pytest.approx(8.52, abs=0.005)
        assert regret > 5 * math.log(2 + math.e)  # the published bound, which lacks RB


@pytest.mark.parametrize("eta", [1e-3, 0.02, 1])
def test_ball_bound_is_the_best_shrinkage(eta):
    n, d, G, R, B = 50, 7, 0.5, 2, 3
    shrink = np.geomspace(1e-6, 1, 100_000)
    best = np.min(-d / eta * np.log(shrink) + 2 * shrink * n * G * R * B)
    assert theory.ball_regret(n=n, d=d, eta=eta, G=G, R=R, B=B) == pytest.approx(best)


def test_normal_prior_bound_is_attained_by_a_balanced_design():
    d, s, eta = 3, 1.5, 0.5
    X = 2 * np.tile(np.eye(d), (4, 1))
    y = np.random.default_rng(0).normal(size=12)
    marginal = multivariate_normal(cov=np.eye(12) / eta + s**2 * X @ X.T)
    log_z = marginal.logpdf(y) + 6 * math.log(2 * math.pi / eta)
    ridge = np.linalg.solve(X.T @ X + np.eye(d) / (eta * s**2), X.T @ y)
    bound = theory.normal_prior_regret(
        n=12, d=d, eta=eta, c=1, R=2, s=s, theta_norm=np.linalg.norm(ridge)
    )
    assert -log_z / eta - np.sum((y - X @ ridge) ** 2) / 2 == pytest.approx(bound)


def test_tiny_rates_and_huge_sizes():
    assert theory.ball_regret(n=10, d=3, eta=1e-320, G=1, R=2, B=3) == 120
    assert theory.ball_regret(n=0, d=3, eta=1, G=1, R=2, B=3) == 0
    huge = theory.ball_regret(n=10**200, d=2, eta=1, G=1, R=1, B=1e200)
    assert huge == pytest.approx(2 + 800 * math.log(10))
    common = {"d": 1, "c": 1, "R": 1, "theta_norm": 0}
    assert theory.normal_prior_regret(n=8, eta=1e-200, s=1, **common) == pytest.approx(4)
    wide = theory.normal_prior_regret(n=1, eta=1, s=1e200, **common)
    assert wide == pytest.approx(200 * math.log(10))


@pytest.mark.parametrize("width", [1, 5])
def test_hedge_on_every_sequence(width):
    n, y = 12, sequences(2, 12)
    losses = width * np.stack([y, 1 - y], axis=2)
    tuned = theory.hedge_eta(n=n, M=2, width=width)
    bound = theory.hedge_regret(n=n, M=2, width=width)
    assert theory.hedge_regret(n=n, M=2, eta=tuned, width=width) == pytest.approx(bound)
    for eta in (tuned / 4, tuned, 4 * tuned):
        weights = softmax(-eta * (losses.cumsum(1) - losses), axis=2)
        worst = np.max((weights * losses).sum((1, 2)) - losses.sum(1).min(1))
        assert worst <= theory.hedge_regret(n=n, M=2, eta=eta, width=width) >= bound - 1e-12
        assert worst > 0.6 * bound


def test_hedge_against_coin_flips_and_with_one_expert():
    heads = np.arange(1001)
    forced = binom.pmf(heads, 1000, 0.5) @ np.abs(heads - 500)
    assert forced == pytest.approx(12.6, abs=0.05)
    assert forced < theory.hedge_regret(n=1000, M=2)
    assert theory.hedge_regret(n=9, M=1, eta=theory.hedge_eta(n=9, M=1)) == 0


def test_adahedge_on_every_sequence():
    y = sequences(2, 12)
    summed, gap, paid = np.zeros((len(y), 2)), np.zeros(len(y)), 0
    for losses in np.stack([y.T, 1 - y.T], axis=2):
        eta = math.log(2) / np.maximum(gap, 1e-9)[:, None]
        log_w = -eta * summed - logsumexp(-eta * summed, axis=1, keepdims=True)
        expected = (np.exp(log_w) * losses).sum(1)
        gap += expected + logsumexp(log_w - eta * losses, axis=1) / eta[:, 0]
        paid, summed = paid + expected, summed + losses
    for regret, Delta in zip(paid - summed.min(1), gap, strict=True):
        assert regret <= theory.adahedge_regret(n=12, M=2, Delta=Delta) == 2 * Delta
    assert theory.adahedge_regret(n=100, M=10) == pytest.approx(20.2444, abs=1e-4)


@pytest.mark.parametrize("alpha", [0.01, 0.3])
def test_fixed_share_against_every_switching_sequence(alpha):
    n, M, eta = 6, 3, 0.5
    for path in sequences(M, n):
        w, paid = np.full(M, 1 / M), 0.0
        for best in path:  # only the comparator's expert has a finite loss, and that is 0
            paid -= math.log(w[best]) / eta
            w = (1 - alpha) * np.eye(M)[best] + alpha / M
        k = np.count_nonzero(np.diff(path))
        bound = theory.fixed_share_regret(n=n, M=M, k=k, eta=eta, alpha=alpha)
        slack = (n - 1 - k) * math.log1p(alpha / M / (1 - alpha)) / eta
        assert paid == pytest.approx(bound - slack)
        assert theory.fixed_share_regret(n=n, M=M, k=k, eta=eta) <= bound


def test_fixed_share_at_its_ends():
    assert theory.fixed_share_regret(n=9, M=4, k=0, eta=1, alpha=0) == math.log(4)
    assert theory.fixed_share_regret(n=9, M=4, k=1, eta=1, alpha=0) == math.inf
    assert theory.fixed_share_regret(n=9, M=4, k=8, eta=1) == pytest.approx(9 * math.log(4))


@pytest.mark.parametrize(
    "alphabet, k, n", [(2, 0, 1), (2, 0, 12), (2, 2, 10), (2, 3, 5), (3, 1, 7), (5, 1, 5)]
)
def test_markov_bound_on_every_sequence(alphabet, k, n):
    y = sequences(alphabet, k + n)
    counts, rows, paid = np.zeros((len(y), alphabet**k, alphabet)), np.arange(len(y)), 0
    for i in range(n):
        context, symbol = y[:, i : i + k] @ alphabet ** np.arange(k), y[:, i + k]
        seen = counts[rows, context]
        paid -= np.log((seen[rows, symbol] + 0.5) / (seen.sum(1) + alphabet / 2))
        counts[rows, context, symbol] += 1
    totals = counts.sum(2, keepdims=True)
    best = -(counts * np.log(counts.clip(1) / totals.clip(1))).sum((1, 2))
    bound = theory.markov_regret(n=n, k=k, alphabet=alphabet)
    assert 0.6 * bound < np.max(paid - best) <= bound + 1e-12


def test_markov_formula():
    assert theory.markov_regret(n=2**14, k=4) == pytest.approx(96 * math.log(2))
    assert theory.markov_regret(n=10, k=10**9) == pytest.approx(10 * math.log(2))


@pytest.mark.parametrize("p", [0.01, 0.5])
def test_online_to_batch_bounds_the_averaged_coin(p):
    n, y = 12, sequences(2, 12)
    average = ((y.cumsum(1) - y + 0.5) / np.arange(1, n + 1)).mean(1)
    excess = p * np.log(p / average) + (1 - p) * np.log((1 - p) / (1 - average))
    bound = theory.online_to_batch(regret=theory.markov_regret(n=n, k=0), n=n)
    assert np.where(y, p, 1 - p).prod(1) @ excess <= bound < 0.17


def test_counting():
    prior = np.random.default_rng(0).dirichlet(np.full(256, 0.2))
    bits = np.array([theory.code_length(log_prior=v) for v in np.log(prior)])
    assert np.sum(2.0**-bits) == pytest.approx(1)
    for b in np.linspace(0, 8, 17):
        assert np.sum(bits <= b) <= theory.counting_bound(b=b)
        assert np.mean(bits <= 8 - b) <= theory.compression_bound(K=b)
    assert (theory.counting_bound(b=3), theory.compression_bound(K=3)) == (8, 1 / 8)
    assert theory.code_length(M=4, loss=6 * math.log(2), eta=0.5) == pytest.approx(5)


def test_luckiness():
    log_z = theory.luckiness_log_z(log_z=[-5000, -6000])
    assert -log_z / 2 == pytest.approx(2500 + theory.luckiness_cost(eta=2))
    assert theory.luckiness_cost() == math.log(2)
    mixed = theory.luckiness_log_z(log_z=np.log([2, 4, 9]), v=[0.25, 0.5, 0])
    assert mixed == pytest.approx(math.log(2.5))
    assert sum(theory.order_prior(k=k) for k in range(999)) == pytest.approx(0.999)


@pytest.mark.parametrize(
    "bound, arguments, message",
    [
        (theory.countable_regret, {"eta": 1}, "either M"),
        (theory.countable_regret, {"eta": 1, "M": 2, "log_prior": -1}, "either M"),
        (theory.countable_regret, {"eta": 1, "log_prior": 0.5}, "log_prior"),
        (theory.countable_regret, {"eta": 1, "M": 2.5}, "M must"),
        *[(theory.loss_bound, {"log_z": -1, "eta": v}, "eta") for v in (0, -1, np.nan, np.inf)],
        (theory.loss_bound, {"log_z": np.nan, "eta": 1}, "log_z"),
        (theory.loss_bound, {"log_z": np.zeros(2), "eta": 1}, "log_z"),
        (theory.ball_regret, {"n": 1, "d": 1, "eta": 1, "G": np.inf, "R": 1, "B": 1}, "G must"),
        (theory.hedge_regret, {"n": 5, "M": 2, "eta": 0}, "eta"),
        (theory.fixed_share_regret, {"n": 5, "M": 2, "k": 5, "eta": 1}, "k must"),
        (theory.markov_regret, {"n": 5, "k": 1, "alphabet": 1}, "alphabet"),
        (theory.luckiness_log_z, {"log_z": [0, 0], "v": [1, 1]}, "at most 1"),
    ],
)
def test_refusals(bound, arguments, message):
    with pytest.raises(ValueError, match=message):
        bound(**arguments)
