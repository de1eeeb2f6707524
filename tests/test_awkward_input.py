"""Awkward inputs followed to the end, and through the calls other than a plain fit."""

import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_fit_bad_input import Y, flat_line, line, location, stated
from truth import assert_moments

import vovkjax as vj

LOSSES = ["log", "brier", "hellinger", "spherical", "crps", "squared_error", "absolute"]
LOSSES += [lambda distribution, y: (y - distribution.mean) ** 2]
CALLS = {
    "fit": lambda model, data, eta=1: vj.fit(model, data, eta=eta, seed=0),
    "laplace.fit": lambda model, data, eta=1: vj.laplace.fit(model, data, eta=eta),
    "laplace.limit": lambda model, data, eta=1: vj.laplace.limit(model, data, eta=eta),
    "potential": lambda model, data, eta=1: vj.potential(model, data, loss="log", eta=eta),
    "generalized_map": lambda model, data, eta=1: vj.generalized_map(model, data, eta=eta, seed=0),
}


@pytest.mark.parametrize("eta", [-1, np.nan, np.inf])
def test_every_call_refuses_a_bad_eta(eta):
    for call in CALLS.values():
        with pytest.raises(vj.ModelError, match="eta must be"):
            call(location, Y, eta)
    with pytest.raises(vj.ModelError, match="eta must be"):
        vj.tempered(location, "log", eta)


@pytest.mark.parametrize("call", CALLS)
def test_every_call_refuses_zero_rows(call):
    for model in line, vj.glm("y ~ X", "normal"):
        with pytest.raises(vj.DataError, match="zero rows"):
            CALLS[call](model, {"X": np.empty((0, 2)), "y": np.empty(0)})


def test_other_samplers_get_no_nan_from_an_infinite_loss_at_eta_zero():
    model, point = stated(dist.Normal(), lambda t: np.inf * t**2), {"theta": 1.0}
    expected = -dist.Normal().log_prob(1.0)
    assert vj.potential(model, {}, loss="log", eta=0).potential_fn(point) == pytest.approx(expected)
    found = numpyro.infer.util.potential_energy(vj.tempered(model, "log", 0), (), {}, point)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("call", ["laplace.fit", "laplace.limit"])
def test_equal_columns_under_a_flat_prior_get_no_gaussian(call):
    x = np.array([1.0, 2, 4])
    with pytest.raises(vj.ModelError, match=r"[+-]1 slope\[0\] [+-]1 slope\[1\]"):
        CALLS[call](flat_line, {"X": np.column_stack([x, x]), **Y})


def scaled(x, y):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal()) * x), obs=y)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("column", ["x", "y"])
def test_no_loss_pairs_a_column_with_a_vector(loss, column):
    data = {"x": np.ones(5), "y": np.ones(5), column: np.ones((5, 1))}
    with pytest.raises(vj.ModelError) as raised:
        vj.fit(scaled, data, loss=loss, eta=1)
    assert "(5, 1)" in str(raised.value) and "(5,)" in str(raised.value)


def test_a_formula_takes_a_column_of_outcomes_as_five_losses():
    x, y = np.arange(5.0), np.array([1.0, 0, 3, 2, 5])
    fitted = vj.erm(vj.glm("y ~ x", "point"), {"x": x, "y": y[:, None]}, loss="squared_error")
    assert fitted.loss == pytest.approx(np.polyfit(x, y, 1, full=True)[1][0] / 2)


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential())), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES[2:])
def test_no_loss_lets_an_impossible_count_through(loss):
    for y, message in ([-1, 2.5], "-1.0 in row 0"), ([1, 2.5], "2.5 in row 1"):
        with pytest.raises(vj.DataError, match=f"'y' has {message}"):
            vj.fit(counts, {"y": y}, loss=loss, eta=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "classes",
    [[-1, 1], [False, True], ["no", "yes"], pd.Categorical(["stay", "go"], ["stay", "go"])],
)
def test_binary_codings_give_the_same_fit_and_keep_their_order(classes):
    x, codes = np.linspace(-2, 2, 8), np.array([0, 0, 1, 0, 1, 0, 1, 1])
    model, frame = vj.glm("y ~ x", "logistic"), pd.DataFrame({"x": x, "y": codes})
    labelled = frame.assign(y=pd.Series(classes)[codes].array)
    plain, post = (vj.fit(model, data, seed=0) for data in (frame, labelled))
    assert_array_equal(post.draws["beta"], plain.draws["beta"])

    later = labelled[codes == 1].assign(y=[classes[1]] * 4)
    forecast, expected = post.predict(later), plain.predict(later[["x"]]).prob
    assert forecast.classes.tolist() == list(classes)
    assert_array_equal(forecast.prob, expected)
    assert_allclose(np.exp(forecast.log_prob(later["y"])), expected[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("x", [[2.0], [1.0, 3.0], [1.0, 3.0, 2.0, 5.0]])
def test_a_formula_with_few_rows_and_a_constant_column(x):
    y, X = np.cos(x), np.column_stack([np.ones(len(x)), x, np.full(len(x), 7)])
    model = vj.glm("y ~ x + same", "normal", prior={"beta": dist.Normal(), "sigma": 1.0})
    data, cov = {"x": x, "same": X[:, 2], "y": y}, np.linalg.inv(X.T @ X + np.eye(3))
    assert_moments(vj.fit(model, data, seed=0), "beta", cov @ X.T @ y, np.sqrt(np.diag(cov)))
    with pytest.raises(vj.ModelError, match="singular"):
        vj.laplace.limit(model, data)


@pytest.mark.parametrize("rule", ["aggregating", "hedge"])
def test_an_expert_who_comes_back_has_only_its_prior_share(rule):
    rng = np.random.default_rng(0)
    advice, y = rng.random((101, 3)), rng.integers(2, size=101)
    advice[:100, 2] = np.nan
    weights = vj.Experts(loss="brier", rule=rule, eta=0.5).run(advice, y).weights
    assert not weights[:100, 2].any()
    assert weights[100, 2] == pytest.approx(1 / 3)


@pytest.mark.parametrize("loss", ["squared_error", "absolute"])
def test_clipping_can_only_help(loss):
    rng = np.random.default_rng(0)
    advice, y = rng.normal(0.5, 1, (50, 1)), rng.random(50)
    clipped, free = (vj.Experts(loss=loss, bounds=b).run(advice, y).losses for b in [(0, 1), None])
    outside = abs(advice[:, 0] - 0.5) > 0.5
    assert outside.any() and np.all(clipped[outside] < free[outside])
    assert_allclose(clipped[~outside], free[~outside])


FIT = """
import jax, jax.numpy as jnp
{before}
settings = dict(jax.config.values)
import vovkjax as vj
post = vj.fit(vj.glm("y ~ x", "logistic"), dict(x=[-2, -1, 0, 1, 2], y=[0, 1, 0, 1, 1]), seed=0)
assert dict(jax.config.values) == settings
print(post.draws["beta"].mean(axis=(0, 1)).tolist(), post.predict(dict(x=[3])).prob.tolist())
"""


@pytest.mark.slow
def test_using_jax_before_the_import_changes_nothing():
    fresh, used = (
        subprocess.check_output([sys.executable, "-c", FIT.format(before=before)], text=True)
        for before in ("", "jax.jit(jnp.sin)(jnp.ones(3)).block_until_ready()")
    )
    assert fresh.startswith("[") and used == fresh


@pytest.mark.parametrize("spell", ["−{}.5", "({}.50)", "{},5", "${},200", "{} %", "{}.5-"])
def test_formatted_numbers_do_not_become_levels(spell):
    frame = pd.DataFrame({"x": [spell.format(k % 3) for k in range(9)], "y": np.arange(9.0)})
    with pytest.raises(vj.DataError, match="Column 'x' has .* in row 0"):
        vj.glm("y ~ x", "normal").bind(frame)
    assert vj.glm("y ~ C(x)", "normal").bind(frame).rows["X"].shape == (9, 3)


@pytest.mark.parametrize("odd", ["CAFÉ", "café.", "cafe\u0301", "ｃａｆé", " café"])
def test_a_label_spelt_twice_is_refused_unless_declared(odd):
    frame = pd.DataFrame({"x": ["café", "bar", "café", odd, "bar"], "y": np.arange(5.0)})
    with pytest.raises(vj.DataError, match="in row 3. It differs from 'café'"):
        vj.glm("y ~ x", "normal").bind(frame)
    assert vj.glm("y ~ x", "normal").bind(frame.astype({"x": "category"})).rows["X"].shape == (5, 3)


@pytest.mark.parametrize("labels", [["AA", "Aa", "aa"], ["18-24", "25-34", "35+"]])
def test_genotypes_and_age_bands_are_levels(labels):
    frame = pd.DataFrame({"x": labels * 2, "y": np.arange(6.0)})
    assert vj.glm("y ~ x", "normal").bind(frame).rows["X"].shape == (6, 3)
