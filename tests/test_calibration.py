"""Calibrated rates, against closed forms."""

import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats
from test_fit_exact import CASES, problem
from truth import SIGMAS

import vovkjax as vj
from benchmarks import coverage, safebayes
from vovkjax.calibration import coverage as bootstrap
from vovkjax.calibration.job import Job
from vovkjax.calibration.safebayes import prequential_losses
from vovkjax.engines.progress import Progress
from vovkjax.target.building import build

matplotlib.use("agg")
POINT = vj.glm("y ~ x", "point")


def job(model, data):
    target = build(vj.Model(model).bind(data), "log", 1.0)
    return Job(target, 0.95, None, np.random.default_rng(0), Progress(False))


def test_the_default_for_a_smooth_loss_is_the_sandwich_rule():
    case = CASES["logistic_quadratic"]
    model, data, loss = problem(case)
    post = vj.fit(model, data, loss=loss, seed=0)
    assert post.eta == pytest.approx(2 / np.trace(np.linalg.solve(case["H"], case["J"])), rel=1e-5)
    assert post.calibration.method == "sandwich" and "by sandwich" in repr(post)
    sandwich = np.diag(case["sandwich_cov"])
    np.testing.assert_allclose(post.summary()["sandwich_sd"], sandwich**0.5, rtol=1e-5)

    one = vj.calibrate(model, data, loss=loss, method="sandwich", target="theta[1]")
    assert one.eta == pytest.approx(
        case["eta"] * case["gaussian_cov"][1][1] / sandwich[1], rel=1e-5
    )
    assert np.interp(one.eta, one.etas, one.curve["theta[1]"]) == pytest.approx(0.95)
    assert vj.fit(model, data, loss=loss, eta=one, seed=0).eta == one.eta
    assert vj.plots.eta(one).get_xscale() == "log"


@pytest.mark.parametrize("dim", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_each_bootstraps_posterior_is_the_conjugate_one(dim):
    """Two parameters need only reweighting, and eight need particles to be moved."""
    data, rng = vj.datasets.hidden_variable(120, tau=2, d=dim, seed=0), np.random.default_rng(1)
    X, y, etas = data["X"], data["y"], np.array([0.16, 0.2, 0.25])
    weights = rng.multinomial(120, np.full(120, 1 / 120), 100).astype(float)
    centre = np.linalg.lstsq(X, y)[0]
    found = bootstrap._scores(job(coverage.unit_variance, data), weights, centre, etas)
    for eta, scores in zip(etas, found, strict=True):
        cov = np.linalg.inv(eta * (X.T * weights[:, None]) @ X + np.eye(dim) / 100)
        mean = (cov @ (eta * (weights * y) @ X)[..., None])[..., 0]
        exact = np.abs(mean - centre) / np.sqrt(cov.diagonal(0, 1, 2))
        errors = (scores - exact)[(exact > 0.5) & (exact < 2)]
        assert abs(errors.mean()) < 0.05 and errors.std() < 0.2


def test_coverage_finds_the_noise_variance_and_respects_groups():
    """Four copies of each row hold no more than one does."""
    data = vj.datasets.hidden_variable(120, tau=3, d=1, seed=0)
    x, y = data["X"][:, 0], data["y"]
    exact = x @ x / np.sum((x * (y - x * (x @ y) / (x @ x))) ** 2)
    copies = {"X": np.tile(data["X"], (4, 1)), "y": np.tile(y, 4), "id": np.tile(range(120), 4)}
    model = vj.Model(coverage.unit_variance, groups="id")
    found = vj.calibrate(model, copies, method="coverage", bootstraps=2000, seed=0)
    error = 2 * np.sqrt(0.95 * 0.05 / 2000) / (2 * stats.norm.pdf(1.96) * 1.96)
    assert abs(np.log(4 * found.eta / exact)) < SIGMAS * error
    assert np.all(np.diff(found.values[:, 0]) < 0)
    assert vj.calibrate(model, copies, method="sandwich").eta == pytest.approx(exact / 4)


@pytest.mark.parametrize(
    ("loss", "method"), [("squared_error", "sandwich"), (vj.scores.pinball(0.7), "coverage")]
)
def test_intervals_do_not_depend_on_units(loss, method):
    data = coverage.medians(np.random.default_rng(0))[0]
    widths = []
    for y, x in [(1, 1), (1000, 1), (1e-3, 1), (1, 1000)]:
        post = vj.fit(POINT, {"x": x * data["x"], "y": y * data["y"]}, loss=loss, ess=8000, seed=0)
        assert post.calibration.method == method
        widths.append(post.draws["beta"].std(axis=(0, 1)) * [1 / y, x / y])
    np.testing.assert_allclose(widths[1:], [widths[0]] * 3, rtol=SIGMAS / 8000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("study", "method"), [("hidden_5", "sandwich"), ("median", "coverage")])
def test_calibrated_intervals_cover(study, method):
    found = coverage.coverage(study, 100)
    assert found["eta = 1"].mean() < 0.85
    assert stats.binom.ppf(1e-4, 100, 0.95) <= 100 * found[method].mean() < 100


def test_a_singular_hessian_counts_only_the_directions_that_the_data_see():
    data = coverage.medians(np.random.default_rng(0))[0]
    twins = vj.glm("y ~ x + twin", "point")
    found = vj.calibrate(twins, data | {"twin": 2 * data["x"]}, loss="squared_error")
    assert found.method == "sandwich" and "singular" in found.notes[0]
    assert found.eta == pytest.approx(vj.calibrate(POINT, data, loss="squared_error").eta, rel=0.02)


@pytest.mark.slow
def test_a_loss_of_the_users_own_is_examined_for_kinks():
    def stated(rule):
        def model(x, y):
            a, b = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
            vj.incur("misses", rule(y - a - b * x))

        return vj.calibrate(model, data, seed=0)

    data = coverage.medians(np.random.default_rng(0))[0]
    assert stated(lambda r: jnp.log(jnp.cosh(r))).method == "sandwich"
    kinked, built_in = stated(jnp.abs), vj.calibrate(POINT, data, loss="absolute", seed=0)
    assert kinked.method == "coverage" and kinked.eta == pytest.approx(built_in.eta, rel=0.6)


@pytest.mark.slow
def test_zero_one_loss_gets_intervals_of_about_the_estimates_spread():
    """A threshold's estimate has Chernoff's distribution, which simulation gives here."""

    def model(x, y=None):
        cut = numpyro.sample("cut", dist.Normal(0, 2))
        numpyro.sample("y", dist.Bernoulli(logits=x - cut), obs=y)

    rng = np.random.default_rng(0)
    x = np.sort(rng.standard_normal((500, 300)))
    y = rng.random(x.shape) < special.expit(3 * x)
    spread = np.take_along_axis(x, np.cumsum(2 * y - 1, axis=1).argmin(axis=1)[:, None], 1).std()
    post = vj.fit(model, {"x": x[0], "y": y[0]}, loss="zero_one", seed=0)
    assert post.calibration.method == "coverage"
    assert 0.4 < post.draws["cut"].std() / spread < 2.5


def test_safebayes_follows_the_conjugate_criterion():
    data, etas = vj.datasets.wrong_model(60, d=4, seed=0), np.array([0.1, 0.4, 1.0])
    X, y, task = data["X"], data["y"], job(safebayes.ridge, data)
    exact = [safebayes.r_log_losses(X, y, eta)[5:].sum() for eta in etas]
    runs = [prequential_losses(task, np.arange(60), etas, "R")[:, 5:].sum(1) for _ in range(12)]
    errors = np.std(runs, axis=0, ddof=1) / 12**0.5
    assert np.all(np.abs(np.mean(runs, axis=0) - exact) < stats.t.isf(1e-5, 11) * errors)
    assert np.all(errors < 0.05 * np.ptp(exact))

    def at_the_mean(i, eta):
        mean, _, shape, rate = safebayes.conjugate(X[:i], y[:i], eta)
        return -stats.norm.logpdf(y[i], X[i] @ mean, np.sqrt(rate / (shape - 1)))

    exact = [sum(at_the_mean(i, eta) for i in range(20, 60)) for eta in etas]
    found = prequential_losses(task, np.arange(60), etas, "I")[:, 20:].sum(axis=1)
    np.testing.assert_allclose(found, exact, atol=2)


@pytest.mark.slow
def test_safebayes_mends_the_wrong_model():
    data = vj.datasets.wrong_model(100, seed=0)
    found = vj.calibrate(safebayes.ridge, data, method="safebayes", seed=0)
    means = [safebayes.conjugate(data["X"], data["y"], eta)[0] for eta in (1, found.eta)]
    bayes, safe = data.population.excess_risk(means)
    assert found.eta < 0.5 and safe < 0.6 * bayes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "sandwich, coverage, safebayes"),
        ({"level": 95}, "between 0 and 1"),
        ({"target": "slope"}, r"beta\[Intercept\], beta\[x\]"),
        ({"method": "sandwich", "bootstraps": 100}, "no meaning"),
        ({"method": "safebayes", "etas": [0, 1]}, "positive"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        vj.calibrate(POINT, {"x": [0, 1, 2.0], "y": [1, 0, 3.0]}, loss="squared_error", **options)


@pytest.mark.slow
def test_a_narrow_huber_loss_is_treated_as_the_kink_that_it_is():
    """At a noise of 300, the two or three rows in its quadratic zone say nothing of the Hessian."""

    def huber(distribution, y):
        miss = jnp.abs(y - distribution.mean)
        return jnp.where(miss < 1, miss**2 / 2, miss - 0.5)

    for seed in range(4):
        data = coverage.medians(np.random.default_rng(seed))[0]
        data["y"] = 100 * data["y"]
        narrow, absolute = (
            vj.laplace.limit(POINT, data, loss=f, eta=1) for f in (huber, "absolute")
        )
        np.testing.assert_allclose(
            np.diag(narrow.sandwich) / np.diag(absolute.sandwich), 1, atol=0.6
        )


@pytest.mark.slow
def test_data_that_show_no_sampling_error_are_refused():
    separated = {"x": [-2.0, -1, 1, 2], "y": [0, 0, 1, 1]}
    with pytest.raises(vj.ModelError, match="fit every row perfectly"):
        vj.fit(vj.glm("y ~ x", "logistic"), separated, loss="brier", seed=0)


@pytest.mark.slow
def test_fixed_effects_with_clustered_errors_need_a_target():
    import statsmodels.formula.api as smf

    data = coverage.medians(np.random.default_rng(0))[0] | {"g": np.arange(100) % 20}
    model = vj.glm("y ~ x + C(g)", "point", groups="g")
    with pytest.raises(vj.ModelError, match="20 groups .* 21 parameters"):
        vj.fit(model, data, loss="squared_error")
    options = {"groups": data["g"], "use_correction": False}
    peer = smf.ols("y ~ x + C(g)", pd.DataFrame(data)).fit(cov_type="cluster", cov_kwds=options)
    found = vj.calibrate(model, data, loss="squared_error", target="x")
    assert found.eta == pytest.approx(peer.normalized_cov_params.loc["x", "x"] / peer.bse["x"] ** 2)
