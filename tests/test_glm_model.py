"""The forecasts and priors of glm, read from its NumPyro trace and compared with SciPy."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import special, stats

from vovkjax.errors import ModelError
from vovkjax.models.glm import glm
from vovkjax.models.model import Model
from vovkjax.priors import UniformBall

DATA = {"x": [0.5, -1.0, 2.0, 0.0], "e": [0.1, 0.2, 0.0, -0.3], "y": [1, 0, 0, 1]}
BETA = np.array([0.3, -0.7])


def sites(bound, **values):
    model = handlers.substitute(handlers.seed(bound.fn, 0), values)
    return handlers.trace(model).get_trace(**bound.rows, **bound.constants, **bound.static)


@pytest.mark.parametrize(
    ("family", "extra", "log_prob"),
    [
        ("normal", {"sigma": 2.0}, lambda y, t: stats.norm.logpdf(y, t, 2)),
        ("logistic", {}, lambda y, t: stats.bernoulli.logpmf(y, special.expit(t))),
        ("poisson", {}, lambda y, t: stats.poisson.logpmf(y, np.exp(t))),
        ("geometric", {}, lambda y, t: stats.geom.logpmf(y + 1, special.expit(t))),
        (
            "negative_binomial",
            {"concentration": 3.0},
            lambda y, t: stats.nbinom.logpmf(y, 3, 3 / (3 + np.exp(t))),
        ),
    ],
)
def test_each_family_has_its_textbook_likelihood(family, extra, log_prob):
    model = glm("y ~ x", family, offset="e", prior=extra)
    assert isinstance(model, Model)
    trace = sites(model.bind(DATA), beta=BETA)
    assert list(trace) == ["beta", "y"]
    t = BETA[0] + BETA[1] * np.array(DATA["x"]) + DATA["e"]
    got = trace["y"]["fn"].log_prob(trace["y"]["value"])
    np.testing.assert_allclose(got, log_prob(np.array(DATA["y"]), t), rtol=1e-5)


def test_categorical_coefficients_are_relative_to_the_first_class():
    bound = glm("y ~ x", "categorical").bind({**DATA, "y": ["b", "c", "a", "b"]})
    assert bound.labels["beta"] == {"class": ["b", "c"], "term": ["Intercept", "x"]}
    beta = np.array([BETA, [1.0, 2.0]])
    logits = np.c_[np.zeros(4), bound.rows["X"] @ beta.T]
    trace = sites(bound, beta=beta)
    assert trace["beta"]["fn"].event_shape == (2, 2)
    np.testing.assert_allclose(trace["y"]["fn"].probs, special.softmax(logits, axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (dist.Normal(0, 2), stats.norm.logpdf(BETA, 0, 2).sum()),
        (dist.Laplace(0, np.array([1.0, 3.0])), stats.laplace.logpdf(BETA, 0, [1, 3]).sum()),
        ({"beta": dist.Normal(0, 2).expand([2]).to_event(1)}, stats.norm.logpdf(BETA, 0, 2).sum()),
        (UniformBall(2.0, 2), -np.log(4 * np.pi)),
    ],
)
def test_an_explicit_prior_is_used_as_given(prior, expected):
    bound = glm("y ~ x", "point", prior=prior).bind(DATA)
    assert not bound.constants
    np.testing.assert_allclose(sites(bound)["beta"]["fn"].log_prob(BETA), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gaussian", {}, "normal"),
        ("poisson", {"prior": {"sigma": 1.0}}, "sigma"),
        ("normal", {"prior": {"sigma": 0}}, "positive"),
        ("normal", {"prior": {"sigma": dist.Normal()}}, "positive"),
        ("normal", {"prior": 2.0}, "distribution"),
        ("normal", {"prior": UniformBall(1.0, 3)}, "Intercept, x"),
        ("normal", {"prior": UniformBall(1.0, 1)}, "Intercept, x"),
        ("normal", {"offset": np.ones(4)}, "offset"),
        ("categorical", {"offset": "e"}, "offset"),
    ],
)
def test_bad_options_are_refused(family, options, message):
    with pytest.raises(ModelError, match=message):
        glm("y ~ x", family, **options).bind(DATA)


def table(seed, n=30):
    rng = np.random.default_rng(seed)
    x, z, y = rng.normal(size=(3, n))
    return pd.DataFrame({"x": x, "z": z, "y": y, "g": np.resize(["a", "b", "c"], n), "same": 0.1})


def test_default_prior_is_independent_on_the_centred_and_scaled_columns():
    data = table(0).assign(x=lambda d: 50 + 3 * d.x)
    constants = glm("y ~ x + z", "normal").bind(data).constants
    predictors, s = data[["x", "z"]].to_numpy(), np.std(data.y)
    standardise = np.diag([1, *predictors.std(axis=0)])
    standardise[0, 1:] = predictors.mean(axis=0)
    factor = standardise @ constants["beta_tril"]
    np.testing.assert_allclose(factor @ factor.T, (2.5 * s) ** 2 * np.eye(3), atol=1e-10)
    np.testing.assert_allclose(standardise @ constants["beta_loc"], [data.y.mean(), 0, 0])
    np.testing.assert_allclose(constants["spread"], s)


@pytest.mark.parametrize(
    "terms", ["x + z + same", "x * z", "x * g", "I(x**2) + x", "0 + g + x", "0 + same + x"]
)
def test_units_and_origins_do_not_change_the_prior_of_any_prediction(terms):
    def moved(data):
        x, z, y = 4000 + 10 * data.x, 1e-6 * (3 - data.z), 1e4 + 7 * data.y
        return data.assign(x=x, z=z, y=y, same=data.same * 13)

    def prior_of_predictions(train, new):
        bound = glm(f"y ~ {terms}", "normal").bind(train)
        X = bound.encode(new, ["X"])[0]["X"]
        factor = X @ bound.constants["beta_tril"]
        return X @ bound.constants["beta_loc"], factor @ factor.T

    mean, cov = prior_of_predictions(table(0), table(1))
    moved_mean, moved_cov = prior_of_predictions(moved(table(0)), moved(table(1)))
    np.testing.assert_allclose((moved_mean - 1e4) / 7, mean, atol=1e-7)
    np.testing.assert_allclose(moved_cov / 49, cov, atol=1e-6)


@pytest.mark.parametrize(("family", "sign"), [("poisson", 1), ("geometric", -1)])
def test_default_prior_centres_counts_on_their_mean_whatever_the_exposures_units(family, sign):
    bound = glm("y ~ 1", family, offset="np.log(e)").bind({"y": [10**7] * 2, "e": [365, 365]})
    np.testing.assert_allclose(bound.constants["beta_loc"] + np.log(365), sign * np.log(1e7))


@pytest.mark.parametrize("terms", ["x * z + same", "0 + x + I(0 * z)", "x + I(2 * x)"])
@pytest.mark.parametrize("n", [1, 2, 30])
def test_degenerate_designs_have_a_proper_default_prior(terms, n):
    constants = glm(f"y ~ {terms}", "normal").bind(table(0, n)).constants
    assert all(np.isfinite(value).all() for value in constants.values())
    assert np.diag(constants["beta_tril"]).min() > 1e-3
    assert constants["spread"] > 0


def test_new_data_of_the_same_shape_give_the_same_program():
    def program(bound):
        def log_prior(arrays):
            trace = handlers.trace(handlers.seed(bound.fn, 0)).get_trace(**arrays, **bound.static)
            return [site["fn"].log_prob(site["value"]) for site in trace.values()]

        return jax.jit(log_prior).lower({**bound.rows, **bound.constants}).as_text()

    model = glm("y ~ x * g", "normal")
    assert program(model.bind(table(0))) == program(model.bind(table(1)))
