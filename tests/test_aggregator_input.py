"""What the Aggregator refuses, and how the first rows fix the way that later ones are read."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from streams import FEW, assert_same, coin_rows, logistic, part

import vovkjax as vj

PRIOR = dist.Normal(0, 2)


def learner(model=logistic, **options):
    return vj.Aggregator(model, particles=FEW, seed=0, **options)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("y", 2, "'y' has 2.0 in row 35"), ("y", np.nan, "'y'.*row 35"), ("X", np.inf, "'X'.*row 35")],
)
def test_a_refused_row_leaves_the_learner_unchanged(column, value, message):
    data = coin_rows(80)
    bad = {name: values.astype(float) for name, values in data.items()}
    bad[column][40] = value
    refusing = learner(keep=16)
    with pytest.raises(vj.DataError):
        refusing.update(bad)
    refusing.update(part(data, 0, 5))
    with pytest.raises(vj.DataError, match=f"From round 5.*{message}"):
        refusing.update(part(bad, 5))
    assert len(refusing.ledger) == 5
    assert_same(refusing.run(part(data, 5)), learner().run(data))


def test_a_first_row_of_integers_does_not_fix_the_type():
    data = coin_rows(20)
    data["X"][0] = 1, 2
    by_row = learner()
    by_row.update({"X": [[1, 2]], "y": [int(data["y"][0])]})
    assert_same(by_row.run(part(data, 1)), learner().run(data))


def test_rows_keep_their_first_axis():
    with pytest.raises(vj.DataError, match="first axis"):
        learner().update({"X": np.ones(2), "y": 1})
    with pytest.raises(vj.DataError, match="zero rows"):
        learner().update(coin_rows(0))
    with pytest.raises(vj.ModelError, match="'y'"):
        learner().update({"X": np.ones((1, 2))})


@pytest.mark.parametrize(
    "options", [{"eta": 0}, {"eta": -1}, {"eta": np.nan}, {"particles": 1}, {"keep": 0.5}]
)
def test_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vj.Aggregator(logistic, **options)


def test_rows_that_interact_are_refused_from_the_first():
    def centred(X, y=None):
        logistic(X - X.mean(axis=0), y)

    def lagged(X, y=None):
        logistic(X * jnp.roll(y, 1)[:, None], y)

    for model in (centred, lagged):
        with pytest.raises(vj.ModelError, match="rows that do not interact"):
            learner(model).update(coin_rows(1))


def test_an_improper_prior_needs_a_start():
    def model(y):
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", flat)), obs=y)

    with pytest.raises(vj.ModelError, match="'mu' has an improper prior"):
        learner(model).update({"y": [1.0]})


@pytest.mark.slow
def test_a_masked_row_may_be_missing():
    def model(X, y, seen):
        beta = numpyro.sample("beta", PRIOR.expand([2]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta).mask(seen), obs=y)

    data = coin_rows(30)
    seen = np.arange(30) % 7 != 0
    ledger = learner(model).run(data | {"y": np.where(seen, data["y"], np.nan), "seen": seen})
    np.testing.assert_allclose(ledger.losses[~seen], 0, atol=1e-12)
    expected = learner().run({name: column[seen] for name, column in data.items()})
    assert ledger.total == pytest.approx(expected.total, abs=1e-6)


@pytest.mark.slow
def test_undefined_and_infinite_losses():
    def logarithm(y):
        vj.incur("miss", (jnp.log(numpyro.sample("theta", dist.Normal(1, 1))) - y) ** 2)

    with pytest.raises(vj.ModelError, match="'miss' is NaN.*theta"):
        learner(logarithm, eta=1).update({"y": [0.0]})

    def uniform(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Uniform(0, 5))), obs=y)

    bounded = learner(uniform)
    assert bounded.run({"y": [1.0, 2.0]}).total == pytest.approx(-np.log(0.06), abs=0.25)
    with pytest.raises(vj.DataError, match="infinite loss under every particle"):
        bounded.update({"y": [6.0]})
    assert len(bounded.ledger) == 2


def frame(n=40):
    data = coin_rows(n)
    return pd.DataFrame(
        {
            "x": data["X"][:, 0],
            "g": pd.Categorical(np.where(data["X"][:, 1] > 0, "a", "b"), ["b", "a", "c"]),
            "y": pd.Categorical(np.where(data["y"], "yes", "no")),
        }
    )


def test_a_formula_from_a_single_row():
    rows, model = frame(), vj.glm("y ~ I(x**2) + g", "logistic", prior=PRIOR)
    by_row = learner(model)
    first = by_row.predict(rows[["x", "g"]][:1]).prob
    for i in range(len(rows)):
        by_row.update(rows[i : i + 1])
    ledger = learner(model).run(rows)
    assert_same(by_row.ledger, ledger)
    np.testing.assert_allclose(first[0], ledger.predictions[0])
    assert ledger.classes == ["no", "yes"] == by_row.predict(rows[:1]).classes.tolist()
    assert by_row.predict({"x": [0.0], "g": ["c"]}).prob.shape == (1, 2)
    columns = {name: rows[name].tolist() for name in rows}
    schema = {"x": pl.Float64, "g": pl.Enum(["b", "a", "c"]), "y": pl.Enum(["no", "yes"])}
    assert_same(learner(model).run(pl.DataFrame(columns, schema)), ledger)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "term", ["scale(x)", "center(x)", "poly(x, 2)", "bs(x, df=4)", "I(x - x.mean())"]
)
def test_terms_fitted_to_the_data_are_refused(term, rows):
    with pytest.raises(vj.ModelError, match="fits .* to the data"):
        learner(vj.glm(f"y ~ {term}", "logistic", prior=PRIOR)).update(frame()[:rows])


def test_default_priors_are_refused():
    with pytest.raises(vj.ModelError, match="default prior of 'beta'"):
        learner(vj.glm("y ~ x", "logistic")).update(frame())
    with pytest.raises(vj.ModelError, match="default prior of 'sigma'"):
        learner(vj.glm("x ~ g", "normal", prior=PRIOR)).update(frame())


def test_levels_and_classes_that_one_row_cannot_show():
    row = {"x": [0.5], "g": ["a"], "word": ["yes"], "y": [1]}
    with pytest.raises(vj.DataError, match="'g'.*categorical dtype"):
        learner(vj.glm("y ~ g", "logistic", prior=PRIOR)).update(row)
    with pytest.raises(vj.DataError, match="'word'.*categorical dtype"):
        learner(vj.glm("word ~ x", "logistic", prior=PRIOR)).update(row)
    listed = learner(vj.glm("y ~ x + C(g, levels=['a', 'b', 'c'])", "logistic", prior=PRIOR))
    listed.update(row)
    listed.update(row | {"g": ["c"], "y": [0]})
    with pytest.raises(vj.DataError, match="'d'"):
        listed.update(row | {"g": ["d"]})


@pytest.mark.slow
def test_groups_go_on_from_a_posterior_and_through_its_file(tmp_path):
    import statsmodels.api as sm

    rng, who = np.random.default_rng(0), np.arange(240) % 12
    x, y = rng.standard_normal((2, 12))[:, who] + 0.5 * rng.standard_normal((2, 240))
    frame = pd.DataFrame({"x": x, "y": y, "who": who})
    model = vj.glm("y ~ x", "normal", prior={"beta": PRIOR, "sigma": 1.0}, groups="who")
    vj.fit(model, frame[:30], seed=0).save(tmp_path / "start.nc")
    going = vj.Aggregator(vj.load(tmp_path / "start.nc", model), seed=0)
    going.run(frame[30:].astype({"who": float}))
    options = {"groups": who, "use_correction": False}
    expected = sm.OLS(y, sm.add_constant(x)).fit(cov_type="cluster", cov_kwds=options).bse
    np.testing.assert_allclose(going.posterior().summary()["sandwich_sd"], expected, rtol=1e-4)
