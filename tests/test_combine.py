"""The luckiness mixture, against closed forms and against its parts."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special
from streams import FEW, assert_same, coin_rows, conjugate, logistic, normal_rows, part, regression
from truth import SIGMAS

import vovkjax as vj


def first_column(X, y=None):
    logistic(X[:, :1], y)


def test_posteriors_are_weighed_by_their_normalisers():
    data, sds = normal_rows(60), (3.0, 1.0)
    parts = [vj.fit(regression, data | {"sd": sd}, seed=0) for sd in sds]
    both = vj.combine(parts, prior=[3, 1])
    logs = np.log([0.75, 0.25]) + [conjugate(data, sd)[2] for sd in sds]
    error = SIGMAS * np.hypot(*(post.log_normalizer_se for post in parts))
    np.testing.assert_allclose(both.weights, special.softmax(logs), atol=error / 4)
    assert both.log_normalizer == pytest.approx(special.logsumexp(logs), abs=error)
    new = {"X": 5 * np.eye(2)}
    each = [post.predict(new) for post in parts]
    np.testing.assert_allclose(both.predict(new).mean, both.weights @ [p.mean for p in each])
    np.testing.assert_allclose(both.predict(new).cdf(1), both.weights @ [p.cdf(1) for p in each])

    other = data | {"y": data["y"] + 1, "sd": 3.0}
    with pytest.raises(vj.DataError, match="different outcomes"):
        vj.combine([parts[0], vj.fit(regression, other, seed=0)])
    with pytest.raises(vj.ModelError, match="eta"):
        vj.combine([parts[0], vj.fit(regression, data | {"sd": 3.0}, eta=0.5, seed=0)])
    with pytest.raises(vj.ModelError, match="all posteriors"):
        vj.combine([parts[0], vj.Markov(2, 1)])


@pytest.mark.slow
def test_posteriors_of_different_families():
    def counts(forecast):
        def model(x, y=None):
            t = numpyro.sample("a", dist.Normal(0, 2)) * x
            numpyro.sample("y", forecast(t), obs=y)

        return model

    data = {"x": np.ones(8), "y": np.array([0, 1, 3, 0, 2, 5, 1, 0])}
    families = (lambda t: dist.Poisson(1 + t**2), lambda t: dist.Geometric(logits=t))
    parts = [vj.fit(counts(forecast), data, seed=0) for forecast in families]
    both, new = vj.combine(parts), {"x": np.array([1.0, 0.5])}
    assert both.weights.min() > 0.05
    found, each = both.predict(new), [post.predict(new) for post in parts]
    expected = both.weights @ np.exp([p.log_prob([2, 0]) for p in each])
    np.testing.assert_allclose(np.exp(found.log_prob([2, 0])), expected)
    np.testing.assert_allclose(found.mean, both.weights @ [p.mean for p in each])
    np.testing.assert_allclose(found.cdf(2), both.weights @ [p.cdf(2) for p in each], rtol=1e-5)
    low, high = found.credible_interval().T
    assert ((low < found.mean) & (found.mean < high)).all()


def aggregators(loss="log"):
    return [vj.Aggregator(m, loss=loss, particles=FEW, seed=0) for m in (first_column, logistic)]


@pytest.mark.parametrize("loss", ["log", pytest.param("brier", marks=pytest.mark.slow)])
def test_aggregators(loss):
    data = coin_rows(100)
    both, probs = vj.combine(aggregators(loss)), []
    for i in range(100):
        probs.append(both.predict({"X": data["X"][i : i + 1]}).prob[0])
        both.update(part(data, i, i + 1))
    ledger, bounds = both.ledger, [one.ledger.loss_bound for one in both.parts]
    np.testing.assert_allclose(probs, ledger.predictions, atol=1e-9)
    given = np.array(probs)[np.arange(100), data["y"]]
    np.testing.assert_allclose(ledger.losses, -np.log(given) if loss == "log" else (1 - given) ** 2)
    assert ledger.total <= ledger.loss_bound <= min(bounds) + np.log(2) / both.eta
    np.testing.assert_allclose(both.weights, special.softmax(-both.eta * np.array(bounds)))
    assert ledger.regret() <= ledger.regret_bound
    assert_same(vj.combine(aggregators(loss)).run(data), ledger)


def test_one_bit_over_the_better_chain():
    rng, symbols = np.random.default_rng(0), [0, 1]
    for _ in range(2000):
        symbols.append(symbols[-2] if rng.random() < 0.8 else 1 - symbols[-2])
    both = vj.combine({"short": vj.Markov(2, 0), "long": vj.Markov(2, 3)})
    ledger = both.run(symbols)
    assert 0 < ledger.total - both.parts[1].ledger.total <= np.log(2) + 1e-9
    assert ledger.regret("long") <= ledger.regret_bound == pytest.approx(np.log(2))
    assert both.log_normalizer == pytest.approx(-ledger.total)
    np.testing.assert_allclose(both.predict(), both.parts[1].predict())


@pytest.mark.parametrize(
    ("loss", "bounds"), [("log", None), ("brier", None), ("squared_error", (0, 1))]
)
def test_experts(loss, bounds):
    rng = np.random.default_rng(0)
    advice, y = rng.uniform(0.05, 0.95, (60, 3)), rng.integers(2, size=60)
    priors = ([8, 1, 1], [1, 1, 8])
    both = vj.combine(
        [vj.Experts(loss=loss, rule="aggregating", bounds=bounds, prior=p) for p in priors]
    )
    forecasts = []
    for row, outcome in zip(advice, y, strict=True):
        forecasts.append(both.predict(row))
        both.update(row, outcome)
    ledger = both.ledger
    whole = vj.Experts(loss=loss, rule="aggregating", bounds=bounds, prior=[9, 2, 9]).run(advice, y)
    np.testing.assert_allclose(forecasts, ledger.predictions)
    np.testing.assert_allclose(ledger.mix_losses, whole.mix_losses)
    assert (ledger.losses <= ledger.mix_losses + 1e-12).all()


def test_experts_beside_a_chain():
    y = np.random.default_rng(0).integers(2, size=50)
    both = vj.combine([vj.Markov(2, 1), vj.Experts(loss="log")])
    ledger = both.run(np.tile([0.3, 0.5], (50, 1)), y)
    np.testing.assert_allclose(ledger.losses, -np.log(ledger.predictions[np.arange(50), y]))
    assert both.predict([0.3, 0.5]).shape == (2,)


def test_a_round_that_one_part_refuses_changes_none():
    def needs_more(X, z, y=None):
        logistic(X * z[:, None], y)

    data = coin_rows(20)
    both = vj.combine([vj.Aggregator(m, particles=FEW, seed=0) for m in (logistic, needs_more)])
    with pytest.raises(vj.DataError, match="'z'"):
        both.update(data)
    assert_same(both.parts[0].run(data), aggregators()[1].run(data))
    with pytest.raises(vj.DataError, match="20, 0 rounds"):
        _ = both.weights


def test_parts_that_cannot_be_compared():
    with pytest.raises(vj.ModelError, match="loss or in eta"):
        vj.combine([vj.Markov(2, 1), vj.Experts(loss="brier")])
    with pytest.raises(vj.ModelError, match="fixed eta"):
        vj.combine([vj.Experts(loss="absolute"), vj.Experts(loss="absolute")])
    for prior in ([1], [1, -1], [0, 0], "ab"):
        with pytest.raises(vj.ModelError, match="prior"):
            vj.combine([vj.Markov(2, 0), vj.Markov(2, 1)], prior)
    chains = [vj.Markov(2, 0), vj.Markov(2, 1)]
    chains[0].update([0, 1])
    chains[1].update([1, 1])
    with pytest.raises(vj.DataError, match="different outcomes"):
        _ = vj.combine(chains).ledger


@pytest.mark.slow
def test_masks_and_scales_count_in_the_combinations_loss():
    def coin(a):
        def model(seen, y=None):
            p = numpyro.sample("p", dist.Beta(a, 1))
            with numpyro.handlers.mask(mask=seen), numpyro.handlers.scale(scale=0.5):
                numpyro.sample("y", dist.Bernoulli(p).expand([len(seen)]), obs=y)

        return vj.Aggregator(model, loss="brier", particles=512, seed=0)

    rng = np.random.default_rng(0)
    data = {"seen": rng.random(80) < 0.3, "y": rng.integers(2, size=80)}
    ledger = vj.combine([coin(1.0), coin(4.0)]).run(data)
    expected = 0.5 * data["seen"] * (ledger.predictions[:, 1] - data["y"]) ** 2
    np.testing.assert_allclose(ledger.losses, expected, atol=1e-12)
    assert ledger.total <= ledger.loss_bound and ledger.regret() <= ledger.regret_bound


@pytest.mark.slow
def test_a_vague_part_is_weighed_by_its_true_normaliser():
    def location(sd):
        def model(y):
            numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, sd))), obs=y)

        return vj.Aggregator(model, seed=0)

    y = 1 + np.random.default_rng(0).standard_normal(60)
    both = vj.combine([location(1e6), location(0.01)])
    ledger = both.run({"y": y})
    exact = [
        -30 * np.log(2 * np.pi)
        - np.log1p(60 * v) / 2
        - (y @ y - v * y.sum() ** 2 / (1 + 60 * v)) / 2
        for v in (1e12, 1e-4)
    ]
    assert exact[0] > exact[1] + 5 and both.weights[0] > 0.95
    assert both.log_normalizer == pytest.approx(np.logaddexp(*exact) - np.log(2), abs=2.5)
    assert ledger.total <= ledger.loss_bound
    for k in (0, 1):
        assert ledger.compare(k).regret <= ledger.compare(k).bound


def test_orders_that_disagree_are_refused():
    with pytest.raises(vj.ModelError, match="same order"):
        vj.combine([vj.Markov("ab", 0), vj.Markov("ba", 1)])
    advice = pd.DataFrame({"low": [0.0, 1, 2], "high": [1.0, 2, 3]})
    with pytest.raises(vj.DataError, match="different orders"):
        vj.Experts(loss="squared_error").run(advice, advice["low"][::-1])
