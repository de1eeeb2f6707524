"""What a fit promises apart from its numbers: seeds, compilation, precision, progress, exports."""

import _thread
import subprocess
import sys
from signal import SIGINT, default_int_handler
from signal import signal as set_handler

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats
from truth import assert_moments

import vovkjax as vj
from vovkjax.engines.diagnostics import convergence
from vovkjax.engines.progress import Progress

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(30), RNG.standard_normal(30)])
DATA = {"X": X, "y": X @ [1, -2] + RNG.standard_normal(30)}
PRIOR_MEAN = np.zeros(2)
COMPILATIONS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: "backend_compile" in event and COMPILATIONS.append(event)
)


def line(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(PRIOR_MEAN, 1).to_event(1))
    numpyro.deterministic("gap", beta[0] - beta[1])
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", X @ beta)), obs=y)


def assert_conjugate(post, y, eta):
    cov = np.linalg.inv(eta * X.T @ X + np.eye(2))
    assert_moments(post, "beta", cov @ (eta * X.T @ y + PRIOR_MEAN), np.sqrt(np.diag(cov)))


@pytest.fixture(scope="module")
def post():
    return vj.fit(line, DATA, eta=0.5, ess=2500, seed=0)


@pytest.mark.parametrize("sampler", ["auto", "smc"])
def test_the_seed_decides_the_draws(sampler):
    a, b, c = (vj.fit(line, DATA, sampler=sampler, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(a.draws["beta"], b.draws["beta"])
    assert a.log_normalizer == b.log_normalizer
    assert a.draws["beta"][0, 0, 0] != c.draws["beta"][0, 0, 0]


def test_refits_compile_nothing_and_follow_a_changed_global(post):
    before, rng = len(COMPILATIONS), np.random.default_rng(1)
    for seed in range(50):
        y, eta = rng.normal(0, 3, 30), rng.uniform(0.1, 3)
        assert_conjugate(vj.fit(line, {"X": X, "y": y}, eta=eta, seed=seed), y, eta)
    assert len(COMPILATIONS) == before
    try:
        PRIOR_MEAN[:] = 20
        assert_conjugate(vj.fit(line, DATA, seed=0), DATA["y"], 1)
        assert len(COMPILATIONS) > before
        # The earlier posterior still belongs to the earlier model.
        truth = stats.multivariate_normal.logpdf(DATA["y"], cov=X @ X.T + 2 * np.eye(30))
        assert post.log_normalizer == pytest.approx(truth + 7.5 * np.log(8 * np.pi), abs=0.05)
        with pytest.raises(vj.ModelError, match="has changed since"):
            post.predict(DATA)
    finally:
        PRIOR_MEAN[:] = 0


def test_the_reported_diagnostics_are_arviz_s(post):
    exported = post.to_arviz()
    table = az.summary(exported, round_to=6)
    assert table["r_hat"].max() <= 1.01
    assert az.ess(exported, method="tail", prob=(0.05, 0.95))["beta"].min() >= 2500
    assert table["ess_bulk"].min() >= 2500
    assert list(post.summary().index) == ["beta[0]", "beta[1]", "gap"]
    columns = ["mean", "sd", "ess_bulk", "r_hat"]
    pd.testing.assert_frame_equal(
        post.summary()[columns], table[columns], rtol=5e-3, check_index_type=False
    )


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.floats(-0.7, 0.95), st.integers(2, 8), st.integers(100, 400), st.booleans(), st.floats(0, 1)
)
def test_diagnostics_equal_arviz_on_any_chains(memory, chains, draws, tied, drift):
    x = signal.lfilter(
        [1], [1, -memory], np.random.default_rng(draws).standard_t(3, (chains, 2 * draws))
    )
    x = x + drift * np.arange(chains)[:, None]
    x = x.round() if tied else x
    ours = np.ravel(convergence(x[..., None]))
    theirs = [az.rhat(x), az.ess(x, method="bulk"), az.ess(x, method="tail", prob=(0.05, 0.95))]
    np.testing.assert_allclose(ours, theirs, rtol=5e-3)


def test_export_keeps_loss_and_likelihood_apart():
    frame = pd.DataFrame({"x": X[:, 1], "y": DATA["y"]})
    model = vj.glm("y ~ x", "normal", prior={"sigma": 1.0})
    post = vj.fit(model, frame, loss="squared_error", eta=0.7, seed=0)
    plain, full = post.to_arviz(), post.to_arviz(log_likelihood=True, loss=True)
    assert not hasattr(plain, "log_likelihood") and not hasattr(plain, "loss")
    assert list(full.posterior["term"].values) == ["Intercept", "x"]
    residuals = DATA["y"] - post.draws["beta"] @ X.T
    np.testing.assert_allclose(full.loss["y"], residuals**2 / 2, atol=1e-10)
    np.testing.assert_allclose(full.log_likelihood["y"], stats.norm.logpdf(residuals))
    np.testing.assert_array_equal(full.observed_data["y"], DATA["y"])
    assert {"lp", "diverging", "energy", "acceptance_rate"} <= set(full.sample_stats.data_vars)
    assert np.isfinite(az.loo(full).se)
    import matplotlib

    matplotlib.use("agg")
    assert az.plot_trace(plain) is not None


@pytest.mark.parametrize("rows", [30, 7, 1])
def test_per_row_deterministic_sites_are_recomputed(post, rows):
    new = np.random.default_rng(rows).standard_normal((rows, 2))
    means = post.draws["beta"].reshape(-1, 2) @ new.T
    assert set(post.draws) == {"beta", "gap"}
    np.testing.assert_allclose(post.predict({"X": new}, site="mu").mean, means.mean(axis=0))
    np.testing.assert_allclose(post.predict({"X": new}).variance, 1 + means.var(axis=0))


@pytest.mark.parametrize(
    ("mean", "reason"),
    [
        (lambda b, x: b * (x - x.mean()), "depends on other rows"),
        (lambda b, x: b * jnp.sign(x) / jnp.sign(x).max(), "depends on other rows"),
        (lambda b, x: b * jnp.roll(x, 1), "depends on other rows"),
        (lambda b, x: b + numpyro.sample("u", dist.Normal().expand(x.shape)), "latent variable"),
        (lambda b, x: b * np.tanh(x), "NumPy"),
    ],
)
def test_rows_that_interact_can_be_fitted_but_not_predicted(mean, reason):
    def model(x, y=None):
        numpyro.sample("y", dist.Normal(mean(numpyro.sample("b", dist.Normal()), x)), obs=y)

    post = vj.fit(model, {"x": X[:8, 1], "y": DATA["y"][:8]}, seed=0)
    with pytest.raises(vj.ModelError, match=reason):
        post.predict({"x": [1.0]})


def test_progress_is_shown_on_request_and_a_run_can_be_interrupted(capsys, monkeypatch):
    vj.fit(line, DATA, seed=0)
    assert capsys.readouterr().err == ""
    expected = vj.fit(line, DATA, seed=0, progress=True).draws["beta"]
    assert "sampling by hmc" in capsys.readouterr().err
    set_handler(SIGINT, default_int_handler)  # A background job ignores it.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "advance", lambda _, steps: steps > 50 and _thread.interrupt_main())
        vj.fit(line, DATA, ess=10**6, seed=0)
    np.testing.assert_array_equal(vj.fit(line, DATA, seed=0).draws["beta"], expected)
    assert jnp.zeros(1).dtype == jnp.float32


def test_importing_starts_no_backend_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); import vovkjax;"
        "from jax._src import xla_bridge;"
        "assert not xla_bridge.backends_are_initialized() and dict(jax.config.values) == before;"
        "assert not {'arviz', 'xarray', 'pandas', 'formulaic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_plates_and_categories_label_the_results():
    def model(town, y=None):
        with numpyro.plate("towns", 2):
            effect = numpyro.sample("effect", dist.Normal())
        numpyro.sample("y", dist.Bernoulli(logits=effect[town]), obs=y)

    frame = pd.DataFrame({"town": ["Oslo", "Bern"] * 9, "y": ["yes", "no"] * 9}, dtype="category")
    post = vj.fit(model, frame, seed=0)
    assert list(post.summary().index) == ["effect[Bern]", "effect[Oslo]"]
    assert post.to_arviz().posterior["effect"].sel(towns="Oslo").mean() > 1
    assert list(post.predict(frame[:2]).quantile(0.5)) == ["yes", "no"]
