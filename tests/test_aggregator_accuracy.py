"""The particles and the final posterior, against quadrature and closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from reference import hard_cases
from scipy import special, stats
from streams import conjugate, log_z_error, normal_rows, regression
from test_fit_exact import CASES, problem
from test_fit_hard import CASES as HARD
from truth import SIGMAS, assert_mean, assert_moments, score

import vovkjax as vj

pytestmark = pytest.mark.slow


def summed_mix_loss(learner):
    """−log Ẑ, which is eta × the loss bound where that holds."""
    return learner.eta * learner.ledger.mix_losses.sum()


@pytest.mark.parametrize("name", CASES)
def test_quadrature(name):
    case = CASES[name]
    model, data, loss = problem(case)
    learner = vj.Aggregator(model, loss=loss, eta=case["eta"], seed=0)
    ledger = learner.run(data)
    assert summed_mix_loss(learner) == pytest.approx(-case["log_z"], abs=log_z_error(3))
    assert learner.log_normalizer == pytest.approx(case["log_z"], abs=log_z_error(3))
    assert ledger.loss_bound is None or ledger.total <= ledger.loss_bound
    post = learner.posterior()
    centred = post.draws["theta"] - case["posterior_mean"]
    assert_mean(post, post.draws["theta"], case["posterior_mean"])
    assert_mean(post, centred[..., None] * centred[..., None, :], case["posterior_cov"])
    assert post.log_normalizer == pytest.approx(case["log_z"], abs=SIGMAS * post.log_normalizer_se)


def play_hard(name, seed, order=slice(None)):
    case, truth = HARD[name], HARD[name]["truth"]
    model, data = hard_cases.build(case)
    loss = score(case["loss"], **case["loss_params"])
    learner = vj.Aggregator(model, loss=loss, eta=case["eta"], seed=seed)
    learner.update({name: column[order] for name, column in data.items()})
    cloud, event = learner._course.cloud, truth["event"]
    theta = learner._course.one.constrain(cloud.z)["theta"][:, event["index"]]
    share = cloud.weights @ (theta > event["threshold"])
    assert share == pytest.approx(event["probability"], abs=0.06)
    assert learner.log_normalizer == pytest.approx(truth["log_z"], abs=0.25)
    return learner


@pytest.mark.parametrize("name", HARD)
def test_hard_cases(name):
    learner, truth = play_hard(name, 0), HARD[name]["truth"]
    assert summed_mix_loss(learner) == pytest.approx(-truth["log_z"], abs=0.25)
    if name in ("leverage_outliers", "complete_separation", "centred_funnel"):
        post, event = learner.posterior(), truth["event"]
        share = (post.draws["theta"][..., event["index"]] > event["threshold"]).mean()
        assert share == pytest.approx(event["probability"], abs=0.06)
        assert post.log_normalizer == pytest.approx(truth["log_z"], abs=0.2)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_mode_that_returns_or_appears_late(sign):
    """With the outliers first, the other mode wins late. With them last, theirs appears late."""
    x = np.array(HARD["leverage_outliers"]["data"]["X"])[:, 1]
    play_hard("leverage_outliers", 1, np.argsort(sign * x))


def test_a_mode_that_was_left_long_ago():
    """Each cluster in turn falls about 100 nats behind the other, and then overtakes it."""

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 20))), obs=y)

    def bounded(forecast, y):
        return 1 - jnp.exp(-0.5 * (y - forecast.mean) ** 2)

    rng = np.random.default_rng(0)
    y = np.concatenate([rng.normal(mu, 0.3, n) for mu, n in [(-15, 100), (25, 200), (-15, 115)]])
    grid, step = np.linspace(-100, 100, 20001, retstep=True)
    logs = stats.norm.logpdf(grid, 0, 20) + np.expm1(-0.5 * (y[:, None] - grid) ** 2).sum(0)
    learner = vj.Aggregator(model, loss=bounded, eta=1, seed=0)
    learner.update({"y": y})
    exact = special.logsumexp(logs) + np.log(step)
    assert summed_mix_loss(learner) == pytest.approx(-exact, abs=log_z_error(10))
    assert learner.predict().mean[0] == pytest.approx(special.softmax(logs) @ grid, abs=0.05)


def test_rows_sorted_by_their_outcome():
    data = normal_rows(2000, d=5)
    data = {name: column[np.argsort(data["y"])] for name, column in data.items()}
    ledger = vj.Aggregator(regression, seed=0).run(data)
    assert ledger.total == pytest.approx(-conjugate(data)[2], abs=log_z_error(80))


def test_a_row_too_far_to_temper_in():
    data = normal_rows(60)
    data["y"][50] = 1e5
    learner = vj.Aggregator(regression, seed=0)
    learner.update({name: column[:51] for name, column in data.items()})
    mean, cov, log_z = conjugate({name: column[:51] for name, column in data.items()})
    assert learner.log_normalizer == pytest.approx(log_z, abs=0.1)
    assert_moments(learner.posterior(), "beta", mean, np.sqrt(np.diag(cov)))


def test_a_hierarchy_that_the_rows_pin_down():
    """It starts decentred, where few rows make a funnel, and must end centred."""

    def model(group, y=None):
        tau = numpyro.sample("tau", dist.HalfNormal(3))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([5]))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    rng, group = np.random.default_rng(0), np.tile(np.arange(5), 100)
    y = rng.normal(0, 2, 5)[group] + rng.standard_normal(500)
    (grid, step), means = np.linspace(0, 20, 4001, retstep=True), y.reshape(100, 5).mean(axis=0)
    logs = stats.norm.logpdf(means[:, None], 0, np.hypot(grid, 0.1)).sum(axis=0)
    logs += stats.halfnorm.logpdf(grid, 0, 3)
    within = stats.norm.logpdf(y, means[group]).sum() - 5 * stats.norm.logpdf(0, 0, 0.1)
    learner = vj.Aggregator(model, keep=256, seed=0)
    ledger = learner.run({"group": group, "y": y})
    exact = special.logsumexp(logs) + np.log(step) + within
    assert ledger.total == pytest.approx(-exact, abs=log_z_error(30))
    assert not learner._course.cloud.decentred
    post = learner.posterior()
    assert_mean(post, post.draws["tau"], special.softmax(logs) @ grid)
    averaged = learner.averaged().predict({"group": np.arange(5)}).mean
    np.testing.assert_allclose(averaged, means, atol=0.6)
    for bad in (5, -1):
        with pytest.raises(vj.DataError, match="'group'"):
            learner.predict({"group": [bad]})
        with pytest.raises(vj.DataError, match="'group'.* row 1"):
            learner.update({"group": [0, bad], "y": [0.0, 0.0]})


def test_phishing():
    datasets = pytest.importorskip("river.datasets")
    rows = list(datasets.Phishing())
    X = np.array([[1, *x.values()] for x, _ in rows], float)

    def model(X, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 2.5).expand([X.shape[1]]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)

    ledger = vj.Aggregator(model, seed=0).run({"X": X, "y": np.array([y for _, y in rows])})
    assert ledger.total == pytest.approx(320.6, abs=0.6)
    assert ledger.total - ledger.regret() == pytest.approx(290.3, abs=0.05)
