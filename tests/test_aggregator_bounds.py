"""The guarantee: the default eta, substitution, and outcomes chosen against the learner."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from streams import FEW, coin_rows, logistic, normal_rows, regression
from truth import SIGMAS

import vovkjax as vj
from vovkjax.online.continuous import plans
from vovkjax.online.continuous.intake import Intake
from vovkjax.target.building import build


def linear(forecast, sites=("y",), scale=None):
    def model(X, **outcomes):
        t = X @ numpyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event(1))
        with numpyro.handlers.scale(scale=scale or 1.0):
            for site in sites:
                numpyro.sample(site, forecast(t), obs=outcomes.get(site))

    return model


def coin(t):
    return dist.Bernoulli(logits=3 * t)


def die(t):
    return dist.Categorical(logits=t[:, None] * jnp.arange(-3.0, 4, 3))


def binomial(t):
    return dist.Binomial(4, logits=2 * t)


def poisson(t):
    return dist.Poisson(jnp.exp(t))


def coins(t):
    return dist.Bernoulli(logits=3 * t[:, None] * jnp.ones(3)).to_event(1)


@pytest.mark.parametrize(
    ("forecast", "loss", "sites", "scale", "eta"),
    [
        (coin, "log", "y", None, 1),
        (coin, "log", "abcd", None, 1),
        (coin, "log", "y", 2.0, 0.5),
        (coin, "brier", "y", None, 2),
        (coin, "brier", "abcd", None, 0.5),
        (coins, "brier", "y", None, 2 / 3),
        (coin, {"a": "log", "b": "log", "c": "brier"}, "abc", None, 1 / 1.5),
        (coin, "hellinger", "y", None, 27 / 8),
        (coin, "squared_probability", "y", None, 4),
        (die, "squared_probability", "y", None, 1),
        (die, "crps", "y", None, 1),
        (binomial, "squared_error", "y", None, 4 / 16),
        (poisson, "brier", "y", None, 0.5),
    ],
)
def test_default_eta(forecast, loss, sites, scale, eta):
    y = np.ones((1, 3) if forecast is coins else 1, int)
    data = {"X": np.ones((1, 2)), **dict.fromkeys(sites, y)}
    bound = vj.Model(linear(forecast, sites, scale)).bind(data)
    plan = plans.plan(build(bound, loss, 1.0), None)
    assert plan.eta == pytest.approx(eta) and plan.why_no_bound is None


def test_a_loss_with_no_guarantee_needs_an_eta():
    for loss in ("absolute", "zero_one", vj.scores.pinball(0.9), lambda d, y: d.mean - y):
        with pytest.raises(vj.ModelError, match="Pass eta="):
            vj.Aggregator(logistic, loss=loss)
    one = Intake.of(vj.Model(regression).bind(normal_rows(1)), "squared_error").one
    with pytest.raises(vj.ModelError, match="Pass eta=.*Normal"):
        plans.plan(one, None)


def test_too_large_an_eta_has_no_bound():
    data = coin_rows(30)
    ledger = vj.Aggregator(logistic, eta=1.5, particles=FEW, seed=0).run(data)
    assert ledger.loss_bound is None and "eta ≤ 1" in ledger.why_no_bound
    np.testing.assert_allclose(ledger.losses, -np.log(ledger.predictions[range(30), data["y"]]))
    ledger = vj.Aggregator(logistic, eta=0.5, particles=FEW, seed=0).run(data)
    assert (ledger.losses < ledger.mix_losses).all() and ledger.total < ledger.loss_bound


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("forecast", "loss", "sites", "outcomes"),
    [
        (coin, "brier", "abcd", 2),
        slow(coin, {"a": "log", "b": "hellinger", "c": "squared_probability"}, "abc", 2),
        slow(die, {"a": "brier", "b": "crps"}, "ab", 3),
        slow(coin, "squared_error", "y", 2),
        slow(binomial, "squared_error", "y", 5),
        slow(poisson, "brier", "y", 5),
    ],
)
def test_no_outcome_costs_more_than_the_mix_loss(forecast, loss, sites, outcomes):
    """The adversary sees each forecast, and picks the outcome that costs it most."""
    rng = np.random.default_rng(0)
    learner = vj.Aggregator(linear(forecast, sites), loss=loss, particles=64, seed=0)
    learner.update({"X": np.ones((1, 2)), **{site: np.zeros(1, int) for site in sites}})
    expected = []
    # Two rounds come before the first search for modes, which takes seconds to compile.
    for _ in range(2 if loss == "brier" and len(sites) == 4 else 30):
        row, total = {"X": 2 * rng.standard_normal((1, 2))}, 0.0
        for site in sites:
            found = learner.predict({"X": row["X"]}, site)
            own = loss[site] if isinstance(loss, dict) else loss
            losses = [found.score([y], own)[0] for y in range(outcomes)]
            row[site], total = np.array([np.argmax(losses)]), total + max(losses)
        learner.update(row)
        expected.append(total)
    ledger = learner.ledger
    np.testing.assert_allclose(ledger.losses[1:], expected, rtol=1e-5)
    assert (ledger.losses <= ledger.mix_losses + 1e-12).all()
    assert ledger.total <= ledger.loss_bound
    comparison = ledger.compare({"beta": np.zeros(2)})
    assert (comparison.regrets <= comparison.bounds + 1e-9).all()


@pytest.mark.slow
def test_substitution_is_vovks_formula():
    """After one row, the mix losses follow by quadrature."""
    learner = vj.Aggregator(logistic, loss="brier", seed=0)
    learner.update({"X": np.array([[2.0, 0.0]]), "y": np.array([1])})

    def vovk(weights, t):
        p = 1 / (1 + np.exp(-t))
        g = [-np.log(weights @ np.exp(-2 * (p - y) ** 2)) / 2 for y in (0, 1)]
        return (1 + g[0] - g[1]) / 2

    nodes, w = np.polynomial.hermite_e.hermegauss(200)
    cloud, found = learner._course.cloud, learner.predict({"X": np.array([[2.0, 0.0]] * 2)})
    np.testing.assert_allclose(found.prob[:, 1], vovk(cloud.weights, 2 * cloud.z[:, 0]))
    exact = vovk(w * np.exp(-2 / (1 + np.exp(4 * nodes)) ** 2), 4 * nodes)
    np.testing.assert_allclose(found.prob[:, 1], exact, atol=SIGMAS * 0.5 / np.sqrt(2000))
    low, high = found.credible_interval(0.9)[0]
    assert low < 0.5 and high > 0.99


@pytest.mark.slow
def test_spiky_mixtures_are_scored_from_draws():
    """Under a prior of sd s ≫ 1, the first forecast is nearly N(0, s²), with a known CRPS."""
    data = {"X": np.array([[1.0, 0.0]]), "y": np.zeros(1), "sd": 1e5}
    ledger = vj.Aggregator(regression, loss="crps", eta=1e-6, seed=0).run(data)
    assert ledger.losses[0] == pytest.approx(1e5 * (2**0.5 - 1) / np.pi**0.5, rel=0.15)
