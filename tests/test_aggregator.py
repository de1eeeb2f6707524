"""The Aggregator's verbs: what each prediction may depend on, and what it must equal."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats
from streams import (
    FEW,
    assert_same,
    coin_rows,
    conjugate,
    log_z_error,
    logistic,
    normal_rows,
    part,
    regression,
)
from truth import SIGMAS, assert_moments

import vovkjax as vj
from benchmarks.online import compilations

LOSSES = ["log", pytest.param("brier", marks=pytest.mark.slow)]


@pytest.mark.parametrize("loss", LOSSES)
def test_any_split_of_the_rows_gives_the_same_numbers(loss):
    data = coin_rows(150)
    whole = vj.Aggregator(logistic, loss=loss, particles=FEW, seed=1).run(data)
    single, uneven = (vj.Aggregator(logistic, loss=loss, particles=FEW, seed=1) for _ in range(2))
    probs = []
    for i in range(150):
        probs.append(single.predict({"X": data["X"][i : i + 1]}).prob[0])
        single.update(part(data, i, i + 1))
    for start, stop in [(0, 2), (2, 3), (3, 140), (140, 150)]:
        uneven.update(part(data, start, stop))
    assert_same(whole, single.ledger)
    assert_same(whole, uneven.ledger)
    np.testing.assert_allclose(probs, whole.predictions, atol=1e-12)
    given = np.array(probs)[np.arange(150), data["y"]]
    np.testing.assert_allclose(whole.losses, -np.log(given) if loss == "log" else (1 - given) ** 2)


@pytest.mark.parametrize("loss", LOSSES)
def test_changing_the_future_changes_no_prediction(loss):
    data = coin_rows(120)
    first = vj.Aggregator(logistic, loss=loss, particles=FEW, seed=2).run(data)
    for t in (0, 7, 64):
        other = {name: column.copy() for name, column in data.items()}
        other["y"][t:] = 1 - other["y"][t:]
        other["X"][t + 1 :] *= 30
        learner = vj.Aggregator(logistic, loss=loss, particles=FEW, seed=2)
        second = learner.run(part(other, 0, t + 20))
        np.testing.assert_array_equal(first.predictions[: t + 1], second.predictions[: t + 1])
        assert (first.predictions[t + 1] != second.predictions[t + 1]).all()


def test_conjugate_regression():
    data = normal_rows(300)
    mean, cov, log_z = conjugate(data)
    learner = vj.Aggregator(regression, seed=0)
    ledger = learner.run(data)
    assert ledger.total == pytest.approx(ledger.loss_bound, rel=1e-13)
    assert ledger.total == pytest.approx(-log_z, abs=log_z_error(15))
    assert learner.log_normalizer == pytest.approx(log_z, abs=log_z_error(15))
    post = learner.posterior()
    assert "particles" in post.diagnostics.notes[0]
    assert_moments(post, "beta", mean, np.sqrt(np.diag(cov)))
    assert post.log_normalizer == pytest.approx(log_z, abs=SIGMAS * post.log_normalizer_se)

    new = 5 * normal_rows(3, seed=1)["X"]
    spread = np.einsum("ij,jk,ik->i", new, cov, new)
    many, one = learner.predict({"X": new}), learner.predict({"X": new[:1]})
    assert (np.abs(many.mean - new @ mean) < SIGMAS * np.sqrt(spread / 1000)).all()
    assert (np.abs(many.variance - 1 - spread) < SIGMAS * spread * np.sqrt(2 / 1000)).all()
    np.testing.assert_allclose(one.mean, many.mean[:1])
    np.testing.assert_allclose(one.log_prob([0.5]), many.log_prob(0.5)[:1])

    best = np.linalg.lstsq(data["X"], data["y"])[0]
    least = -stats.norm.logpdf(data["y"], data["X"] @ best).sum()
    assert ledger.regret() == pytest.approx(ledger.total - least)
    assert ledger.regret({"beta": best}) == pytest.approx(ledger.regret())
    assert ledger.regret() <= ledger.regret_bound == pytest.approx(ledger.regret())


def test_a_vague_prior_and_a_surprising_row_are_bridged():
    data = normal_rows(60) | {"sd": 1e6}
    data["y"][40] += 60
    mean, cov, log_z = conjugate(data, 1e6)
    learner = vj.Aggregator(regression, seed=0)
    ledger = learner.run(data)
    assert learner.log_normalizer == pytest.approx(log_z, abs=log_z_error(60))
    assert_moments(learner.posterior(), "beta", mean, np.sqrt(np.diag(cov)))
    # The prior's draws predicted the first rows badly, and the ledger does not hide that.
    assert -log_z < ledger.total <= ledger.loss_bound


def test_a_learner_goes_on_from_a_posterior():
    data = normal_rows(300)
    start = vj.fit(regression, part(data, 0, 100), seed=0)
    learner = vj.Aggregator(start, seed=0)
    ledger = learner.run(part(data, 100))
    mean, cov, log_z = conjugate(data)
    assert len(ledger) == 200
    expected = conjugate(part(data, 0, 100))[2] - log_z
    assert ledger.total == pytest.approx(expected, abs=log_z_error(4))
    assert learner.log_normalizer == pytest.approx(log_z, abs=log_z_error(4))
    assert_moments(learner.posterior(), "beta", mean, np.sqrt(np.diag(cov)))
    with pytest.raises(vj.ModelError, match="keeps that posterior's loss"):
        vj.Aggregator(start, eta=0.5)


def test_the_average_of_the_rounds():
    data, new = normal_rows(40), np.eye(2)
    learner = vj.Aggregator(regression, keep=4096, seed=0)
    assert_same(learner.run(data), vj.Aggregator(regression, seed=0).run(data))
    means, covs, _ = zip(*(conjugate(part(data, 0, t)) for t in range(40)), strict=True)
    found, variance = learner.averaged().predict({"X": new}), np.diag(np.mean(covs, 0))
    error = np.sqrt((variance + np.var(means, 0)) / 2000)
    assert (np.abs(found.mean - np.mean(means, 0)) < SIGMAS * error).all()
    below = stats.norm.cdf(-3, means, np.sqrt(1 + np.diagonal(covs, axis1=1, axis2=2))).mean(0)
    assert (np.abs(found.cdf(-3) - below) < SIGMAS * np.sqrt(below / 2000)).all()
    with pytest.raises(ValueError, match="keep="):
        vj.Aggregator(regression).averaged()


def test_asking_changes_nothing():
    data = normal_rows(300)
    learner = vj.Aggregator(regression, seed=3)
    prior = learner.predict({"X": np.eye(2)})
    assert prior.variance == pytest.approx(10, abs=SIGMAS * 9 * np.sqrt(2 / 4096))
    assert len(learner.ledger) == 0
    early = learner.run(data)
    learner.posterior()
    early.regret()
    fresh = vj.Aggregator(regression, seed=3)
    fresh.update(data)
    assert_same(learner.run(data), fresh.run(data))
    assert len(early) == 300


def test_a_changed_global_is_never_mixed_in():
    slope = 1.0

    def model(X, y=None):
        logistic(slope * X, y)

    data = coin_rows(100)
    expected = vj.Aggregator(model, particles=FEW, seed=0).run(data)
    learner = vj.Aggregator(model, particles=FEW, seed=0)
    learner.update(part(data, 0, 1))
    slope = -3.0
    np.testing.assert_allclose(learner.predict(part(data, 1, 2)).prob[0], expected.predictions[1])
    assert_same(learner.run(part(data, 1)), expected)
    for ask in (learner.posterior, learner.ledger.regret, lambda: learner.predict(data)):
        with pytest.raises(vj.ModelError, match="has changed"):
            ask()


def test_rows_compile_nothing():
    data = coin_rows(3000)
    learner = vj.Aggregator(logistic, particles=FEW, seed=0)
    learner.update(part(data, 0, 50))
    learner.predict(part(data, 0, 1))
    with compilations() as seen:
        for start, stop in [(50, 51), (51, 90), (90, 3000)]:
            assert learner.predict(part(data, start, start + 1)).prob.shape == (1, 2)
            learner.update(part(data, start, stop))
    assert not seen


@pytest.mark.slow
def test_factors_are_part_of_the_prior():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        numpyro.factor("tighter", dist.Normal(4, 0.1).log_prob(mu))
        numpyro.sample("y", dist.Normal(mu), obs=y)

    y, variance = np.array([3.0, 5.0, 4.5]), 1 / (100 + 0.01)
    learner = vj.Aggregator(vj.Model(model, factors="prior"), seed=0)
    ledger = learner.run({"y": y})
    exact = stats.multivariate_normal.logpdf(y, np.full(3, 400 * variance), np.eye(3) + variance)
    assert ledger.total == pytest.approx(-exact, abs=log_z_error(1))
    mass = stats.norm.logpdf(4, 0, np.hypot(10, 0.1))
    assert learner.log_normalizer == pytest.approx(exact + mass, abs=log_z_error(6))
    assert learner.predict().mean.shape == (1,)


@pytest.mark.slow
def test_losses_that_a_model_states_itself():
    def model(y):
        vj.incur("miss", jnp.abs(y - numpyro.sample("mu", dist.Normal(0, 2))))

    y, (grid, step) = normal_rows(50)["y"], np.linspace(-12, 12, 24001, retstep=True)
    with pytest.raises(vj.ModelError, match="Pass eta="):
        vj.Aggregator(model).update({"y": y})
    learner = vj.Aggregator(model, eta=0.7, seed=0)
    ledger = learner.run({"y": y})
    logs = stats.norm.logpdf(grid, 0, 2) - 0.7 * np.abs(y[:, None] - grid).sum(0)
    exact = special.logsumexp(logs) + np.log(step)
    assert learner.log_normalizer == pytest.approx(exact, abs=log_z_error(5))
    assert ledger.loss_bound is None and "states its own loss" in ledger.why_no_bound
    least = optimize.minimize_scalar(lambda mu: np.abs(y - mu).sum()).fun
    assert ledger.regret() == pytest.approx(ledger.total - least, abs=1e-3)
