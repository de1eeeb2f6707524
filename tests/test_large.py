"""Many rows and many parameters: the right answers, within bounded memory."""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import work
from scipy.special import expit, logsumexp
from streams import logistic
from truth import assert_mean, assert_moments, least_ess

import vovkjax as vj
from vovkjax import memory
from vovkjax.engines.frame import Frame, refit
from vovkjax.engines.low_rank import LowRank
from vovkjax.target.dividing import problem


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 16 rows, from 1024 rows on."""
    monkeypatch.setattr(memory, "BLOCK", 16 * 8 * 128)


@pytest.mark.parametrize("n", [1024, 1025, 1039])
def test_blocks_give_the_density_and_its_gradient(small_blocks, n):
    data, z = work.rows(n), np.array([[0.3, -1.0], [2.0, 0.5]])
    target = problem(work.regression, data, "log", 0.5, None)
    assert target.layout.length == 16
    residuals = data["y"] - z @ data["X"].T
    values, gradients = target.value_and_grad(z)
    expected = -0.25 * (residuals**2 + np.log(2 * np.pi)).sum(axis=1)
    expected -= (z**2 / work.SD**2 + np.log(2 * np.pi * work.SD**2)).sum(axis=1) / 2
    np.testing.assert_allclose(values, expected, rtol=1e-12)
    np.testing.assert_allclose(gradients, 0.5 * residuals @ data["X"] - z / work.SD**2, rtol=1e-10)


def test_blocks_give_the_posterior_and_the_clustered_sandwich(small_blocks):
    data, (mean, cov, log_z) = work.rows(1039), work.conjugate(1039)
    post = vj.fit(vj.Model(work.regression, groups="unit"), data, seed=0)
    assert_moments(post, "beta", mean, np.sqrt(np.diag(cov)))
    assert post.log_normalizer == pytest.approx(log_z, abs=4.5 * post.log_normalizer_se)
    options = {"groups": data["unit"], "use_correction": False}
    errors = sm.OLS(data["y"], data["X"]).fit(cov_type="cluster", cov_kwds=options).bse
    np.testing.assert_allclose(post.summary()["sandwich_sd"], errors, rtol=1e-5)


def last_rows_differ(X, y):
    work.regression(X, y + (jnp.arange(len(y)) > 1036))


def lagged(X, y):
    work.regression(X, y - 0.5 * jnp.roll(y, 1))


@pytest.mark.parametrize("model", [work.centring, lagged, last_rows_differ])
def test_rows_that_interact_stay_whole(small_blocks, monkeypatch, model):
    assert problem(model, work.rows(1039), "log", 1.0, None).layout is None
    monkeypatch.setattr(memory, "BUDGET", 1e5)
    with pytest.raises(ValueError, match="1,039 rows at once would take .* GiB"):
        vj.fit(model, work.rows(1039))


def test_draws_that_cannot_fit_are_refused_with_their_size():
    with pytest.raises(ValueError, match="would take 149 GiB, and the memory budget is 4 GiB"):
        vj.fit(work.regression, work.rows(10), ess=1e9)


PEAK = """
import numpy as np, pandas as pd, vovkjax as vj
rng = np.random.default_rng(0)
frame = pd.DataFrame(rng.standard_normal((10**6, 19))).add_prefix("x")
frame["y"] = rng.logistic(size=10**6) < frame["x0"]
post = vj.fit(vj.glm("y ~ .", "logistic"), frame, seed=0)
post.summary()
error = post.predict(frame).prob[:, 1] - 1 / (1 + np.exp(-frame["x0"]))
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]  # ru_maxrss counts the parent
print(int(peak) / 2**20, error.abs().mean())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The peak is read from Linux's /proc.")
def test_a_million_rows_are_fitted_and_predicted_within_two_gib():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", PEAK], env=environment)
    peak, error = map(float, printed.split())
    assert peak < 2
    assert error < 0.004  # Twice the expected error of 20 coefficients with an sd of 0.002.


@pytest.mark.slow
def test_ten_million_rows_match_newtons_method_in_float64():
    """With so many rows the posterior is its Laplace approximation, to about 0.001 sd."""
    rng, n, d = np.random.default_rng(0), 10**7, 10
    X = rng.standard_normal((n, d))
    y = rng.logistic(size=n) < X @ (beta := np.linspace(-1, 1, d))
    for _ in range(3):
        p = expit(X @ beta)
        cov = np.linalg.inv(X.T * (p * (1 - p)) @ X + np.eye(d) / 2**2)
        beta = beta + cov @ (X.T @ (y - p) - beta / 2**2)
    post = vj.fit(logistic, {"X": X, "y": y}, ess=500, seed=0)
    assert post.diagnostics.precision == "float32"
    assert_moments(post, "beta", beta, np.sqrt(np.diag(cov)))


def random_effects(g, y, groups):
    level = numpyro.sample("level", dist.Normal(0, 10))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    effects = numpyro.sample("a", dist.Normal(0, tau).expand([groups]).to_event(1))
    numpyro.sample("y", dist.Normal(level + effects[g]), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "tau"), [(1998, 1.0), (400, 0.15)])
def test_a_wide_hierarchy_matches_quadrature(groups, tau):
    """Given tau the model is Gaussian, which leaves one integral."""
    rng = np.random.default_rng(0)
    g = np.concatenate([np.arange(groups), rng.integers(groups, size=7 * groups)])
    y = 3 + tau * rng.standard_normal(groups)[g] + rng.standard_normal(len(g))
    post = vj.fit(random_effects, {"g": g, "y": y, "groups": groups}, seed=0)
    assert any("rank" in note for note in post.diagnostics.notes)
    assert not any("dense" in note for note in post.diagnostics.notes)
    counts, grid = np.bincount(g), np.linspace(0.0005, 1.5, 1500)[:, None]
    means, weights = np.bincount(g, y) / counts, 1 / (grid**2 + 1 / counts)
    precision = weights.sum(axis=1) + 1 / 100
    level = weights @ means / precision
    log_p = np.log(weights).sum(axis=1) - np.log(precision) - weights @ means**2
    log_p = (log_p + level**2 * precision - grid[:, 0] ** 2 / 4) / 2
    p = np.exp(log_p - logsumexp(log_p))
    mean = p @ grid[:, 0]
    assert_moments(post, "tau", mean, np.sqrt(p @ (grid[:, 0] - mean) ** 2))
    assert_mean(post, post.draws["level"], p @ level)
    effects = p @ (grid**2 * weights * (means - level[:, None]))
    draws = post.draws["a"].reshape(-1, groups)
    errors = (draws.mean(axis=0) - effects) / draws.std(axis=0) * np.sqrt(least_ess(post))
    assert np.abs(errors).max() < 5.5  # the largest of 2000


@pytest.mark.slow
def test_more_coefficients_than_rows_in_any_units():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 350)) * np.geomspace(1e-3, 1, 350)
    y = X @ rng.standard_normal(350) + rng.standard_normal(40)
    post = vj.fit(work.regression, {"X": X, "y": y}, seed=0)
    cov = np.linalg.inv(X.T @ X + np.eye(350) / work.SD**2)
    assert_moments(post, "beta", cov @ X.T @ y, np.sqrt(np.diag(cov)))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31))
def test_a_low_rank_frame_acts_as_its_matrix(seed):
    rng = np.random.default_rng(seed)
    sd, stretch = np.exp(rng.normal(0, 2, 9)), np.exp(rng.standard_normal(3))
    axes = np.linalg.qr(rng.standard_normal((9, 3)))[0]
    frame = Frame(rng.standard_normal(9), LowRank(sd, axes, stretch, np.ones(9)))
    dense = Frame(frame.mean, sd[:, None] * (np.eye(9) + axes * (stretch - 1) @ axes.T))
    u = rng.standard_normal((4, 9))
    for method in (Frame.colour, Frame.whiten):
        np.testing.assert_allclose(method(frame, u), method(dense, u), rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(frame.dense().scale, dense.scale, atol=1e-12)
    np.testing.assert_allclose(frame.scale.row_norms, np.linalg.norm(dense.scale, axis=1))
    assert frame.log_volume == pytest.approx(dense.log_volume)


def test_a_low_rank_fit_finds_its_directions_from_fewer_points_than_parameters():
    rng, dim = np.random.default_rng(0), 600
    axes = np.linalg.qr(rng.standard_normal((dim, 2)))[0]
    truth = LowRank(np.exp(rng.normal(0, 2, dim)), axes, np.array([10, 0.2]), np.ones(dim))
    u, start = rng.standard_normal((300, dim)), Frame.independent(np.zeros(dim), truth.left, 16)
    z, gradients = u @ truth.T, -u @ truth.inverse
    fitted = refit(start, start.whiten(z), gradients @ start.scale)[0]
    ratios = np.linalg.svd(np.asarray(fitted.inverse) @ np.asarray(truth), compute_uv=False)
    assert ratios.max() / ratios.min() < 3  # It was 50.
