"""The Predictive as users meet it: shapes, labels, samples, blocks, and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats
from test_mixture_exact import Arrays, normal_pairs

from vovkjax import scores
from vovkjax.errors import DataError, ModelError
from vovkjax.results.mixture import blocks
from vovkjax.results.predictive import Predictive

DRAWS, ROWS = 200, 7
RNG = np.random.default_rng(1)
LOC = RNG.normal(size=ROWS) + 0.5 * RNG.normal(size=(DRAWS, ROWS))
SCALE = RNG.lognormal(0, 0.3, DRAWS)
W = RNG.dirichlet(np.ones(DRAWS))
Y = RNG.normal(size=ROWS)
LOGITS = RNG.normal(size=(DRAWS, ROWS, 3)) + RNG.normal(size=(ROWS, 3))
CODES = np.arange(ROWS) % 3


def normal(loc=LOC, weights=W):
    return Predictive(Arrays(dist.Normal, (loc, SCALE)), weights=weights)


def poisson():
    return Predictive(Arrays(dist.Poisson, (np.exp(LOC + 2),)), weights=W)


def categorical(**options):
    return Predictive(Arrays(dist.CategoricalLogits, (LOGITS,)), weights=W, **options)


def laplace():
    return Predictive(Arrays(dist.Laplace, (LOC, SCALE)), weights=W)


def test_moments_and_probabilities():
    forecast, parts = normal(), stats.norm(LOC, SCALE[:, None])
    np.testing.assert_allclose(forecast.mean, W @ LOC)
    np.testing.assert_allclose(forecast.variance, W @ parts.moment(2) - (W @ LOC) ** 2)
    np.testing.assert_allclose(forecast.log_prob(Y), np.log(W @ parts.pdf(Y)))
    far = special.logsumexp(parts.logpdf(1000), b=W[:, None], axis=0)
    np.testing.assert_allclose(forecast.log_prob(1000), far)
    np.testing.assert_allclose(forecast.cdf(pd.Series(Y, index=Y)), W @ parts.cdf(Y))
    assert forecast.cdf(np.inf) == pytest.approx(np.ones(ROWS))
    low, high = forecast.interval(0.9).T
    np.testing.assert_allclose([W @ parts.cdf(low), W @ parts.sf(high)], 0.05, rtol=1e-7)
    assert forecast.quantile(0.5).shape == (ROWS,) and forecast.quantile([0.5]).shape == (ROWS, 1)
    assert forecast.mean is forecast.mean and forecast.mean.dtype == np.float64
    assert len(forecast) == ROWS and "rows=7" in repr(forecast) and forecast.classes is None
    assert not jax.config.jax_enable_x64


def test_each_loss_scores_the_mixture():
    forecast = normal()
    crps, square = np.transpose([normal_pairs(W, LOC[:, i], SCALE, Y[i]) for i in range(ROWS)])
    p = W @ stats.norm.pdf(Y, LOC, SCALE[:, None])
    miss = Y - forecast.quantile(0.2)
    expected = {
        "log": -np.log(p),
        "crps": crps,
        "brier": square / 2 - p,
        "hellinger": (1 - np.sqrt(p)) ** 2,
        "squared_probability": (1 - p) ** 2 / 2,
        "squared_error": (W @ LOC - Y) ** 2 / 2,
        "absolute": np.abs(Y - forecast.quantile(0.5)),
        scores.pinball(0.2): np.maximum(0.2 * miss, -0.8 * miss),
        scores.clipped("crps", 0.3, 0.6): crps.clip(0.3, 0.6),
    }
    for loss, value in expected.items():
        np.testing.assert_allclose(forecast.score(Y, loss), value, atol=1e-7, err_msg=str(loss))
    with pytest.raises(ModelError, match="zero_one cannot score this Normal"):
        forecast.score(Y, "zero_one")


def test_classes():
    labels = np.array(["low", "mid", "high"])
    forecast = categorical(classes=labels, encode=lambda y: pd.Index(labels).get_indexer(y))
    prob = np.tensordot(W, special.softmax(LOGITS, axis=-1), 1)
    hit, y = np.eye(3)[CODES], labels[CODES]
    np.testing.assert_allclose(forecast.prob, prob)
    np.testing.assert_allclose(forecast.log_prob("mid"), np.log(prob[:, 1]))
    np.testing.assert_allclose(forecast.cdf("mid"), 1 - prob[:, 2])
    np.testing.assert_allclose(forecast.score(y, "brier"), ((prob - hit) ** 2).sum(1) / 2)
    np.testing.assert_allclose(forecast.score(y, "crps"), ((prob - hit).cumsum(1) ** 2).sum(1))
    np.testing.assert_array_equal(forecast.score(y, "zero_one"), prob.argmax(1) != CODES)
    np.testing.assert_array_equal(
        forecast.quantile(0.6), forecast.classes[(prob.cumsum(1) < 0.6).sum(1)]
    )
    assert forecast.classes.tolist() == labels.tolist()
    np.testing.assert_allclose(categorical(classes=[10, 20, 30]).cdf(25.5), 1 - prob[:, 2])


def test_binary_probabilities_keep_their_tails():
    logits = np.array([[-800.0, 0, 50], [-900, 1, 60]])
    forecast = Predictive(Arrays(dist.BernoulliLogits, (logits,)))
    np.testing.assert_allclose(forecast.prob, special.expit(logits[..., None] * [-1, 1]).mean(0))
    assert forecast.log_prob(True)[0] == pytest.approx(-800 - np.log(2))
    assert forecast.classes.tolist() == [0, 1]


def test_binomial_rows_with_their_own_totals():
    totals, chance = np.arange(1, ROWS + 1), special.expit(LOC)
    forecast = Predictive(Arrays(dist.BinomialProbs, (chance, np.tile(totals, (DRAWS, 1)))))
    expected = stats.binom.pmf(np.arange(ROWS + 1), totals[:, None], chance[..., None]).mean(0)
    np.testing.assert_allclose(forecast.prob, expected, atol=1e-12)
    with pytest.raises(DataError, match="row 0.*from 0 to 1"):
        forecast.log_prob(2)


def test_a_users_loss_gets_a_distribution():
    def interval_score(d, y):
        assert isinstance(d, dist.Distribution)
        low, high = d.icdf(jnp.array([[0.1], [0.9]]))
        return high - low + d.cdf(y) + (y - d.mean) ** 2 / d.variance

    forecast = normal()
    expected = np.ptp(forecast.interval(0.8), axis=1) + forecast.cdf(Y)
    expected += (Y - forecast.mean) ** 2 / forecast.variance
    for loss in (interval_score, jax.jit(interval_score)):
        np.testing.assert_allclose(forecast.score(Y, loss), expected, rtol=1e-8)

    pdf = stats.norm.pdf(Y, LOC, SCALE[:, None])
    slope = forecast.score(Y, lambda d, y: jax.grad(lambda v: d.log_prob(v).sum())(y))
    np.testing.assert_allclose(slope, W @ (pdf * (LOC - Y) / SCALE[:, None] ** 2) / (W @ pdf))

    picked = categorical().score(CODES, lambda d, y: d.probs[jnp.arange(len(y)), y])
    np.testing.assert_allclose(picked, categorical().prob[np.arange(ROWS), CODES])
    with pytest.raises(ModelError, match="one loss per outcome"):
        forecast.score(Y, lambda d, y: -d.log_prob(y).sum())
    with pytest.raises(ModelError, match=f"row {np.argmax(Y < 0)} has the loss NaN"):
        forecast.score(Y, lambda d, y: jnp.log(y))


def test_point_forecasts():
    forecast = Predictive(Arrays(dist.Delta, (LOC,)), weights=W)
    np.testing.assert_allclose(forecast.score(Y, "absolute"), np.abs(W @ LOC - Y))
    np.testing.assert_allclose(forecast.score(Y, lambda d, y: d.mean - y), W @ LOC - Y)
    expected = np.quantile(LOC, [0.1, 0.9], axis=0, weights=W, method="inverted_cdf").T
    np.testing.assert_allclose(forecast.credible_interval(0.8), expected)
    ordered = np.sort(LOC, axis=0)
    np.testing.assert_allclose(normal(weights=None).credible_interval(0.8), ordered[[19, 179]].T)
    votes = Predictive(Arrays(dist.Delta, (1.0 * (LOC > 0),)), weights=W)
    np.testing.assert_array_equal(votes.score(0, "zero_one"), W @ (LOC > 0) > 0.5)
    for call in (forecast.interval, forecast.quantile, forecast.log_prob, forecast.cdf):
        with pytest.raises(ModelError, match="credible_interval"):
            call(0.5)
    with pytest.raises(ModelError, match="squared_error"):
        forecast.score(Y, "log")


def test_several_outcomes_per_row():
    y, parts = RNG.normal(size=(ROWS, 3)), stats.norm(LOGITS, SCALE[:, None, None])
    joint = np.log(W @ parts.pdf(y).prod(-1))
    apart = Predictive(Arrays(dist.Normal, (LOGITS, SCALE), (3,)), weights=W)
    np.testing.assert_allclose(apart.score(y, "log"), -joint)
    crps = sum(normal_pairs(W, LOGITS[:, 2, k], SCALE, y[2, k])[0] for k in range(3))
    assert apart.score(y, "crps")[2] == pytest.approx(crps, rel=1e-7)
    assert apart.interval(0.5).shape == (ROWS, 3, 2) and apart.sample(5, 0).shape == (ROWS, 5, 3)

    def vector(loc, scale):
        return dist.MultivariateNormal(loc, scale_tril=scale * jnp.eye(3))

    together = Predictive(Arrays(vector, (LOGITS, SCALE), (3,)), weights=W)
    np.testing.assert_allclose(together.log_prob(y), joint)
    np.testing.assert_allclose(together.variance, apart.variance)
    np.testing.assert_allclose(together.interval(0.5), apart.interval(0.5))
    for loss in ("squared_error", "crps"):
        np.testing.assert_allclose(together.score(y, loss), apart.score(y, loss))
    assert together.sample(5, 0).shape == (ROWS, 5, 3)


@pytest.mark.parametrize(
    ("make", "parameters"),
    [
        (dist.Normal, (LOC, SCALE)),
        (dist.Laplace, (LOC, SCALE)),
        (dist.StudentT, (2 + SCALE, LOC, SCALE)),
        (dist.Gamma, (np.exp(LOC), SCALE)),
        (dist.Beta, (np.exp(LOC + 1), SCALE + 1)),
        (dist.Poisson, (1e8 + 1e4 * LOC,)),
        (dist.NegativeBinomial2, (np.exp(LOC + 2), SCALE)),
        (dist.BinomialLogits, (LOC, np.full(DRAWS, 9))),
        (dist.BernoulliProbs, (special.expit(LOC),)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_samples_follow_the_mixture(make, parameters):
    n, forecast = 20_000, Predictive(Arrays(make, parameters), weights=W)
    draws = forecast.sample(n, 0)
    limit = np.sqrt(np.log(2 / 1e-6) / (2 * n))  # Dvoretzky–Kiefer–Wolfowitz
    for y in np.quantile(draws, [0.1, 0.5, 0.8], axis=1):
        np.testing.assert_allclose((draws <= y[:, None]).mean(1), forecast.cdf(y), atol=limit)


@pytest.mark.parametrize("make", [poisson, laplace])
def test_the_block_size_changes_nothing(make, monkeypatch):
    def results(forecast):
        return forecast.interval(0.9), forecast.score(CODES, "crps"), forecast.score(1, "brier")

    whole, draws = results(make()), make().sample(30, 5)
    monkeypatch.setattr(blocks, "BUDGET", 8 * 2048 * 4)
    for a, b in zip(whole, results(make()), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-12)
    np.testing.assert_allclose(make().sample(30, 5), draws, rtol=1e-14)
    assert not np.array_equal(make().sample(30, 6), draws)


def test_many_rows_take_bounded_blocks_and_no_new_compilation():
    lengths, compiled = set(), []

    class Spy(Arrays):
        def block(self, index):
            lengths.add(len(index))
            return super().block(index)

    def run(rows):
        loc = np.broadcast_to(np.linspace(0, 1, rows), (4000, rows))
        forecast = Predictive(Spy(dist.Laplace, (loc, np.ones(4000))))
        np.testing.assert_allclose(forecast.score(0, "log"), -stats.laplace.logpdf(loc[0]))

    def listen(event, duration, **_):
        compiled.extend([event] if "backend_compile" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(700)
        assert compiled
        compiled.clear()
        run(5001)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled and len(lengths) == 2 and 8 * 4000 * max(lengths) <= blocks.BUDGET


def test_an_invalid_component_is_named_unless_its_weight_is_zero():
    loc, weights = LOC.copy(), W.copy()
    loc[3, 4], weights[3] = np.nan, 0
    for call in (lambda f: f.mean, lambda f: f.interval(0.9), lambda f: f.score(Y, "crps")):
        with pytest.raises(ModelError, match="row 4"):
            call(normal(loc))
        np.testing.assert_allclose(call(normal(loc, weights)), call(normal(LOC, weights)))
    with pytest.raises(ModelError, match="row 4"):
        normal(loc).sample(5000, 0)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, 2], r"shape \(2,\).*shape \(7,\)"),
        ([1], r"shape \(1,\)"),
        (np.ones((7, 1)), r"shape \(7, 1\)"),
        ([0, 1, np.nan, 1, 1, 1, 1], "row 2 is missing"),
        (pd.Series([0, 1, 1, None, 1, 1, 1], dtype="Int64"), "row 3 is missing"),
        ([0, None, 1, 1, 1, 1, 1], "row 1 is missing"),
        ("many", "row 0 is missing or not a number"),
        ([0, 1, 1, 1, 2.5, 1, 1], "2.5 at row 4 is impossible"),
        ([0, 1, 1, 1, 1, -1, 1], "row 5 is impossible"),
        ([0, 1, 1, 1, 1, 1, np.inf], "row 6 is infinite"),
    ],
)
def test_bad_outcomes(y, message):
    forecast = poisson()
    for call in (forecast.log_prob, lambda y: forecast.score(y, "brier")):
        with pytest.raises(DataError, match=message):
            call(y)


def test_bad_arguments():
    forecast = normal()
    for q in (-0.1, 95, np.nan, "median", [], [[0.5]], None):
        with pytest.raises(ValueError, match="q must"):
            forecast.quantile(q)
    for level in (0, 1, 95, [0.5, 0.9]):
        with pytest.raises(ValueError, match="level must"):
            forecast.interval(level)
    with pytest.raises(ValueError, match="n must"):
        forecast.sample(2.5, 0)
    with pytest.raises(ValueError, match="weights must"):
        normal(weights=W[1:])
    with pytest.raises(DataError, match="row 0.*from 0 to 2"):
        categorical().log_prob(3)
    with pytest.raises(ModelError, match="no finite list"):
        _ = poisson().prob
