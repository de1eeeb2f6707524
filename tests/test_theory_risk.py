"""Risk bounds, against exact binomial tails, simulation and decimal arithmetic."""

import math
import re
from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp, rel_entr, softmax
from scipy.stats import binom

from vovkjax import theory


def exact_kl(p, q):
    with localcontext(prec=400):
        p, q = Decimal(p), Decimal(q)
        return float(sum(a * (a / b).ln() for a, b in ((p, q), (1 - p, 1 - q)) if a))


@pytest.mark.parametrize("p", [0, 1e-300, 1e-9, 0.3, 0.999])
@pytest.mark.parametrize("kappa", [1e-25, 1e-9, 1e-3, 0.01])
def test_kl_is_inverted_to_the_last_digit(p, kappa):
    q = theory.bernoulli_kl_inverse(p=p, kappa=kappa)
    assert theory.bernoulli_kl(p=p, q=q) == pytest.approx(exact_kl(p, q), rel=1e-11, abs=0)
    assert exact_kl(p, math.nextafter(q, 0)) <= kappa * (1 + 1e-11)
    assert exact_kl(p, q) >= kappa * (1 - 1e-11)


def test_kl_at_its_ends():
    assert theory.bernoulli_kl(p=0.5, q=1) == math.inf
    assert theory.bernoulli_kl(p=1, q=1) == 0
    assert theory.bernoulli_kl_inverse(p=0.2, kappa=0) == 0.2
    assert theory.bernoulli_kl_inverse(p=0.2, kappa=math.inf) == 1
    assert theory.bernoulli_kl_inverse(p=1, kappa=0.1) == 1


@pytest.mark.parametrize(
    "bound",
    [
        lambda r, **k: theory.occam_bound(r=r, M=20, **k),
        lambda r, **k: theory.maurer_bound(r=r, kl=math.log(20), **k),
        lambda r, **k: theory.maurer_bound(r=r, kl=math.log(20), relaxed=True, **k),
        lambda r, **k: theory.catoni_bound(r=r, kl=math.log(20), eta=0.7, **k),
    ],
    ids=["occam", "maurer", "relaxed", "catoni"],
)
def test_the_best_of_twenty_coins_fails_rarely(bound):
    n, errors = 100, np.arange(101)
    bounds = np.array([bound(k / n, n=n, delta=0.1) for k in errors])
    each = [binom.pmf(errors, n, risk) @ (bounds < risk) for risk in np.linspace(0, 1, 101)]
    assert 1e-4 < 1 - (1 - max(each)) ** 20 <= 0.1


def test_closed_forms():
    kappa = (3 + math.log(2 * 20 / 0.05)) / 400
    assert theory.maurer_bound(r=0, kl=3, n=400) == pytest.approx(1 - math.exp(-kappa))
    relaxed = theory.maurer_bound(r=0.1, kl=3, n=400, relaxed=True)
    assert relaxed == pytest.approx(0.1 + math.sqrt(kappa / 2))
    assert theory.maurer_bound(r=0.1, kl=3, n=400) < relaxed
    assert theory.occam_bound(r=0.1, n=50, log_prior=-3, delta=1 / math.e) == pytest.approx(0.3)
    common = {"log_z": -30, "n": 100, "eta": 2, "m": 4}
    for exact, share in ((False, 0.05 / 4), (True, 0.025**2 / 16)):
        expected = (1 - (share * math.exp(-30)) ** 0.01) / (1 - math.exp(-2))
        assert theory.certificate_bound(**common, exact_posterior=exact) == pytest.approx(expected)


def test_the_certificate_with_the_true_normaliser_is_catonis_bound():
    n, eta, losses = 200, 0.8, np.array([20, 23, 30, 90])
    rho, log_z = softmax(-eta * losses), logsumexp(-eta * losses) - math.log(4)
    r, kl = rho @ losses / n, rel_entr(rho, 0.25).sum()
    assert theory.posterior_kl(r=r, log_z=log_z, n=n, eta=eta) == pytest.approx(kl)
    assert theory.certificate_bound(log_z=log_z, n=n, eta=eta, m=3) == pytest.approx(
        theory.catoni_bound(r=r, kl=kl, n=n, eta=eta, m=3)
    )


def test_certificates_from_three_particles_fail_rarely():
    rng, n, eta, delta = np.random.default_rng(0), 60, 0.6, 0.3
    risks = np.linspace(0.3, 0.4, 30)
    losses = rng.binomial(n, risks, (3000, 30))
    particles = rng.integers(30, size=(3000, 3))
    log_w = -eta * np.take_along_axis(losses, particles, 1)
    truths = (softmax(log_w, 1) * risks[particles]).sum(1), softmax(-eta * losses, 1) @ risks
    failures = []
    for exact, truth in zip((False, True), truths, strict=True):
        bounds = [
            theory.certificate_bound(log_z=v, n=n, eta=eta, delta=delta, exact_posterior=exact)
            for v in logsumexp(log_w, 1) - math.log(3)
        ]
        failures.append(np.mean(truth > bounds))
    assert failures[1] < failures[0] <= delta


def test_extremes():
    tiny = theory.catoni_bound(r=0.25, kl=0, n=10**40, eta=1e-20, delta=math.exp(-1))
    assert tiny == pytest.approx(0.25)
    perfect = theory.certificate_bound(log_z=0, n=10**18, eta=1e3)
    assert perfect == pytest.approx(math.log(20) / 1e18, rel=1e-12, abs=0)
    assert theory.certificate_bound(log_z=-math.inf, n=10, eta=1) == 1
    assert theory.catoni_bound(r=0.1, kl=1, n=10, eta=1e-300) == 1
    assert theory.maurer_bound(r=1 + 1e-7, kl=math.inf, n=10) == 1


def test_complexity_of_a_countable_prior():
    rng = np.random.default_rng(0)
    excess, prior = rng.integers(0, 20, 50) / 100, rng.dirichlet(np.ones(50))
    for rate in (1, 30, 1e4):
        brute = min(rate * e - math.log(prior[excess <= e].sum()) for e in excess)
        found = theory.complexity(n=10, eta=rate / 10, excess_risks=excess, log_prior=np.log(prior))
        assert found == pytest.approx(brute)
    assert theory.complexity(n=10**9, eta=1, excess_risks=[0, 0.1]) == pytest.approx(math.log(2))


@pytest.mark.parametrize("n", [100, 10**15])
def test_complexity_of_a_quadratic_risk_on_a_ball(n):
    found = theory.complexity(n=n, eta=0.5, log_mass=lambda e: 3 * math.log(e))
    assert found == pytest.approx(3 * (1 + math.log(0.5 * n / 3)))


@pytest.mark.parametrize("gap", [0.02, 0.1, 0.3])
def test_oracle_bound_holds_for_two_coins(gap):
    n, k = 100, np.arange(101)
    chance = np.outer(binom.pmf(k, n, 0.4), binom.pmf(k, n, 0.4 + gap))
    tuned = theory.oracle_eta(comp=math.log(2), n=n)
    for eta in (0.01, tuned, 3):
        excess = gap * np.sum(chance / (1 + np.exp(eta * (k - k[:, None]))))
        comp = theory.complexity(n=n, eta=eta, excess_risks=[0, gap])
        assert excess <= theory.oracle_bound(comp=comp, n=n, eta=eta)
    least = theory.oracle_bound(comp=math.log(2), n=n, eta=tuned)
    assert least == pytest.approx(math.sqrt(math.log(2) / (2 * n)))
    assert theory.fast_oracle_bound(comp=5, n=100, eta=0.5, eta_bar=1, C=2) == pytest.approx(0.2)


@pytest.mark.parametrize(
    "bound, arguments, message",
    [
        (theory.occam_bound, {"r": 1.2, "M": 2}, "rescale"),
        (theory.occam_bound, {"r": 0.2, "M": 2, "delta": 1}, "delta"),
        (theory.maurer_bound, {"r": 0.2, "kl": 1, "n": 7}, "n must be a whole number from 8"),
        (theory.maurer_bound, {"r": 0.2, "kl": -1}, "kl"),
        (theory.catoni_bound, {"r": 0.2, "kl": 1, "eta": 1, "m": 0}, "m must"),
        (theory.certificate_bound, {"log_z": 3, "eta": 1}, "Z ≤ 1"),
        (theory.certificate_bound, {"log_z": np.nan, "eta": 1}, "log_z"),
        (theory.posterior_kl, {"r": 0.5, "log_z": -1, "eta": 1}, "negative"),
        (theory.complexity, {"eta": 1}, "either"),
        (theory.complexity, {"eta": 1, "excess_risks": [-0.1, 0]}, "least risk"),
        (theory.complexity, {"eta": 1, "excess_risks": [0, 0], "log_prior": [0, 0]}, "at most 1"),
        (theory.complexity, {"eta": 1, "log_mass": lambda e: np.nan}, "log_mass"),
        (theory.fast_oracle_bound, {"comp": 1, "eta": 1, "eta_bar": 1, "C": 2}, "eta < eta_bar"),
    ],
)
def test_refusals(bound, arguments, message):
    with pytest.raises(ValueError, match=message):
        bound(**{"n": 100, **arguments})


def test_the_manual_shows_what_its_examples_give():
    page = (Path(__file__).parents[1] / "docs/guarantees.md").read_text("utf-8")
    code, names = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    exec(code, names)
    claims = re.findall(r"^(\S.*)  # (\d+\.(\d+))$", code, re.MULTILINE)
    assert len(claims) > 5
    for expression, shown, decimals in claims:
        assert f"{eval(expression, names):.{len(decimals)}f}" == shown, expression
