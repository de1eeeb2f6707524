"""Certificates against problems whose normaliser and risk are known exactly."""

import math
import re
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats
from truth import SIGMAS

import vovkjax as vj
from benchmarks import published
from vovkjax.engines import ladder
from vovkjax.engines.ladder_moves import UnitLoss
from vovkjax.target.building import build

CUT, NOISE = 0.4, 0.1


def threshold(x, y=None):
    cut = numpyro.sample("cut", dist.Normal(0, 1))
    numpyro.sample("y", dist.Bernoulli(logits=x - cut), obs=y)


def simulate(seed, n=120):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return {"x": x, "y": ((x > CUT) ^ (rng.random(n) < NOISE)).astype(int)}


def true_risk(cert):
    between = np.abs(stats.norm.cdf(cert.draws["cut"]) - stats.norm.cdf(CUT))
    return cert.weights @ (NOISE + (1 - 2 * NOISE) * between)


def mistakes(data, cuts):
    return (data["x"] > cuts[:, None]) != data["y"]


def intervals(data, weights=1.0):
    """The prior mass and the summed loss of each gap between the x's."""
    edges = np.r_[-40, np.sort(data["x"]), 40]
    losses = (weights * mistakes(data, (edges[1:] + edges[:-1]) / 2)).sum(axis=1)
    return np.diff(stats.norm.cdf(edges)), losses


def formula(log_z, n, eta, m, delta=0.05):
    return (1 - (delta * math.exp(log_z) / m) ** (1 / n)) / (1 - math.exp(-eta))


@pytest.fixture(scope="module")
def cert():
    return vj.certify(threshold, simulate(0), loss="zero_one", seed=0)


def test_the_bound_is_the_theorem_at_the_exact_normaliser(cert):
    mass, losses = intervals(simulate(0))
    exact = {eta: special.logsumexp(-eta * losses, b=mass) for eta in cert.etas}
    # Each of at most 8 stages adds about 1/1024 to the variance.
    assert cert.log_normalizer == pytest.approx(exact[cert.eta], abs=SIGMAS * math.sqrt(8 / 1024))
    m = len(cert.etas)
    assert cert.risk_bound == pytest.approx(formula(cert.log_normalizer, 120, cert.eta, m))
    best = min(formula(log_z, 120, eta, m) for eta, log_z in exact.items())
    assert cert.risk_bound == pytest.approx(best, abs=0.005)
    assert cert.empirical_risk == pytest.approx(mistakes(simulate(0), cert.draws["cut"]).mean())
    assert cert.baseline_risk == pytest.approx(np.bincount(simulate(0)["y"]).min() / 120)
    assert cert.mixture_risk_bound == 2 * cert.risk_bound


def test_the_grid_ignores_the_values_and_a_seed_fixes_the_result(cert):
    assert vj.certify(threshold, simulate(1), loss="zero_one", seed=1).etas == cert.etas
    again = vj.certify(threshold, simulate(0), loss="zero_one", seed=0)
    assert again.risk_bound == cert.risk_bound
    np.testing.assert_array_equal(again.draws["cut"], cert.draws["cut"])


def test_every_given_eta_is_paid_for():
    etas = [50, 1, 0.01, 1, 2]
    cert = vj.certify(threshold, simulate(0), loss="zero_one", etas=etas, delta=0.01, seed=0)
    assert cert.etas == (0.01, 1, 2, 50)
    assert cert.risk_bound == pytest.approx(formula(cert.log_normalizer, 120, cert.eta, 4, 0.01))


def test_a_replay_is_unbiased_with_few_particles_and_poor_moves():
    data, rng, eta = simulate(0), np.random.default_rng(0), 0.3
    problem = UnitLoss(build(vj.Model(threshold).bind(data), "zero_one", 1.0), 0, 1)
    plan = ladder.Pilot(problem, 64, rng).climb(eta, 1).plan
    plan = [
        (level, k._replace(frame=k.frame._replace(mean=k.frame.mean + 0.3), rounds=1))
        for level, k in plan
    ]
    runs = [ladder.replay(problem, plan, 8, rng) for _ in range(400)]
    found = np.array([math.exp(r.log_z) * np.r_[1, r.particles.loss.mean()] for r in runs])
    mass, losses = intervals(data)
    exact = mass * np.exp(-eta * losses) @ np.c_[np.ones(len(mass)), losses]
    np.testing.assert_array_less(abs(found.mean(axis=0) - exact), SIGMAS * stats.sem(found))


def test_under_zero_one_loss_the_forecast_is_the_vote(cert):
    new = simulate(5, 40)
    wrong = mistakes(new, cert.draws["cut"]).mean(axis=0)
    forecast = cert.predict({"x": new["x"]})
    np.testing.assert_allclose(forecast.prob[np.arange(40), new["y"]], 1 - wrong, atol=1e-12)
    np.testing.assert_array_equal(forecast.score(new["y"], "zero_one"), wrong > 0.5)


def test_a_group_is_one_unit_whatever_its_size():
    data = simulate(0)
    data["who"] = np.random.default_rng(0).permutation(np.repeat(np.arange(40), [1, 5] * 20))
    shares = 1 / np.bincount(data["who"])[data["who"]]
    model = vj.Model(threshold, groups="who")
    cert = vj.certify(model, data, loss="zero_one", etas=1.0, seed=0)
    mass, losses = intervals(data, shares)
    assert cert.log_normalizer == pytest.approx(special.logsumexp(-losses, b=mass), abs=0.3)
    assert cert.risk_bound == pytest.approx(formula(cert.log_normalizer, 40, 1, 1))
    seen = mistakes(data, cert.draws["cut"]).mean(axis=0) @ shares / 40
    assert cert.empirical_risk == pytest.approx(seen)
    assert cert.baseline_risk == pytest.approx(np.bincount(data["y"], shares).min() / 40)
    assert "on a new group" in str(cert)
    learned = vj.certify(model, data, loss="zero_one", learn_prior=0.5, seed=0)
    assert learned.n == 20
    rest = np.delete(data["who"], learned.prior_rows)
    assert not set(rest) & set(data["who"][learned.prior_rows])


def test_a_learned_prior_is_blind_to_the_certifying_rows():
    data = simulate(0)
    cert = vj.certify(threshold, data, loss="zero_one", learn_prior=0.5, seed=0)
    rest = np.setdiff1d(np.arange(120), cert.prior_rows)
    losses = mistakes(data, cert.draws["cut"])[:, rest].sum(axis=1)
    log_z = special.logsumexp(-cert.eta * losses, b=1 / len(losses))
    assert cert.risk_bound == pytest.approx(formula(log_z, 60, cert.eta, 1))
    np.testing.assert_allclose(cert.weights, special.softmax(-cert.eta * losses))
    assert cert.empirical_risk == pytest.approx(cert.weights @ losses / 60)
    share = cert.weights @ (cert.draws["cut"] < CUT)
    assert cert.predict({"x": [CUT]}).prob[0, 1] == pytest.approx(share)

    data["x"][rest], data["y"][rest] = 3 * data["x"][rest], 1 - data["y"][rest]
    other = vj.certify(threshold, data, loss="zero_one", learn_prior=0.5, seed=0)
    np.testing.assert_array_equal(other.draws["cut"], cert.draws["cut"])
    assert other.eta == cert.eta


@pytest.mark.slow
def test_bounds_are_in_the_units_of_the_loss():
    def location(y):
        numpyro.sample("y", dist.Delta(numpyro.sample("mu", dist.Normal(1e6, 5))), obs=y)

    y = 1e6 + np.random.default_rng(0).standard_t(2, 150)
    loss = vj.scores.clipped("absolute", 0.5, 4.5)
    cert = vj.certify(location, {"y": y}, loss=loss, seed=0)
    mu = 1e6 + np.linspace(-5, 5, 20001)
    losses = np.clip(abs(y - mu[:, None]), 0.5, 4.5).sum(axis=1)
    z = integrate.trapezoid(stats.norm.pdf(mu, 1e6, 5) * np.exp(-cert.eta * losses), mu)
    assert cert.log_normalizer == pytest.approx(math.log(z), abs=SIGMAS * math.sqrt(8 / 1024))
    rescaled = cert.log_normalizer + cert.eta * 150 * 0.5
    unit = formula(rescaled, 150, 4 * cert.eta, len(cert.etas))
    assert cert.risk_bound == pytest.approx(0.5 + 4 * unit)
    assert cert.baseline_risk == pytest.approx(losses.min() / 150, rel=1e-3)
    assert len(np.unique(cert.draws["mu"])) > 500  # Float32 has a dozen values in this region.
    assert cert.mixture_risk_bound is None
    assert "not convex" in cert.why_no_mixture_bound
    np.testing.assert_allclose(cert.predict({"y": y[:1]}).mean, cert.draws["mu"].mean())


def test_what_is_shown(cert):
    shown = float(re.search(r"≤ ([\d.]+)", repr(cert))[1])
    assert cert.risk_bound <= shown < cert.risk_bound + 0.001
    assert len(repr(cert)) < 110
    assert all(words in str(cert) for words in ("random draw", "majority vote", "best constant"))


@pytest.mark.slow
def test_an_empty_bound_says_so_in_escaped_html():
    loss = vj.scores.clipped(lambda d, y: (d.probs - y) ** 2, 0, 1)
    own = vj.certify(threshold, simulate(0), loss=loss, etas=0.001, seed=0)
    assert own.risk_bound == 1
    assert "says nothing" in own.statement
    assert "&lt;lambda&gt;" in own._repr_html_()
    assert "<lambda>" not in own._repr_html_()


@pytest.mark.slow
def test_certificates_fail_no_more_often_than_delta():
    """Few particles make Ẑ noisy, which the theorem allows. Every fourth prior is learned."""
    options = {"loss": "zero_one", "etas": [0.7, 1.5], "particles": 16, "delta": 0.05}
    gaps = np.empty(1000)
    for i in range(len(gaps)):
        share = None if i % 4 else 0.5
        cert = vj.certify(threshold, simulate([1, i], 60), learn_prior=share, seed=i, **options)
        gaps[i] = cert.risk_bound - true_risk(cert)
    print(f"{(gaps < 0).sum()} failures, {(gaps[::4] < 0).sum()} with a learned prior")
    assert (gaps < 0).mean() <= 0.05
    assert (gaps[::4] < 0).mean() <= 0.05
    assert np.median(gaps) < 0.25


@pytest.mark.slow
def test_breast_cancer():
    from benchmarks.certificates import breast_cancer, certify

    plain = certify(breast_cancer(), 0)
    assert plain.risk_bound <= 0.09
    learned = [certify(breast_cancer(), seed, learn_prior=0.5).risk_bound for seed in range(5)]
    assert np.median(learned) < plain.risk_bound


@pytest.mark.slow
@pytest.mark.skipif(not published.DATA.is_dir(), reason=f"the data are not at {published.DATA}")
def test_german_credit_is_not_shown_to_beat_a_constant():
    cert = vj.certify(published.logistic, published.german_credit(), loss="zero_one", seed=0)
    assert cert.baseline_risk == pytest.approx(0.3)
    assert cert.risk_bound < 0.345
    assert "does not show" in cert.statement


@pytest.mark.slow
def test_the_manual():
    from test_docs import examples

    found = examples(Path("docs/certificates.md"))
    assert found["cert"].risk_bound < found["cert"].baseline_risk
