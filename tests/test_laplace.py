"""The Gaussians and their check, against quadrature, closed forms and statsmodels."""

import arviz as az
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from scipy import special, stats
from test_fit_exact import CASES, problem
from truth import SIGMAS

import vovkjax as vj

matplotlib.use("agg")
INTERIOR = [name for name, case in CASES.items() if "sandwich_cov" in case]
QUICK = ("logistic_squared", "logistic_ball_interior", "poisson_quadratic")


def fitted(name, **options):
    model, data, loss = problem(CASES[name])
    return vj.fit(model, data, loss=loss, eta=CASES[name]["eta"], **{"seed": 0} | options)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in INTERIOR]
)
def test_distance_and_matrices_match_quadrature(name):
    case, (model, data, loss) = CASES[name], problem(CASES[name])
    check = vj.laplace.check(fitted(name))
    assert abs(check.tv - case["tv"]) < min(0.015, SIGMAS * check.tv_se)
    if abs(case["tv"] - 0.1) > 0.02:
        assert check.verdict == ("gaussian" if case["tv"] < 0.1 else "not gaussian")
    limit = vj.laplace.limit(model, data, loss=loss, eta=case["eta"])
    found = {"erm": limit.mean, "H": limit.H, "J": limit.J, "gaussian_cov": limit.cov}
    for key, value in (found | {"sandwich_cov": limit.sandwich}).items():
        np.testing.assert_allclose(value, case[key], rtol=1e-5)
    ratio = np.sqrt(np.diag(case["gaussian_cov"]) / np.diag(case["sandwich_cov"]))
    np.testing.assert_allclose(check.coverage, 2 * stats.norm.cdf(1.959964 * ratio) - 1, atol=1e-5)


def test_the_standard_error_is_honest():
    checks = [vj.laplace.check(fitted("logistic_squared", seed=seed)) for seed in range(30)]
    scores = [(c.tv - CASES["logistic_squared"]["tv"]) / c.tv_se for c in checks]
    assert 1e-5 < stats.chi2.cdf(np.sum(np.square(scores)), 30) < 1 - 1e-5


def linear(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 0.5).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)


@pytest.fixture(scope="module")
def conjugate():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 3))
    data = {"X": X, "y": X @ [1.5, 0, 0] + rng.standard_normal(30)}
    cov = np.linalg.inv(0.5 * X.T @ X + 4 * np.eye(3))
    return data, cov @ X.T @ data["y"] / 2, cov, vj.fit(linear, data, eta=0.5, seed=0)


def test_laplace_is_exact_for_a_gaussian_posterior_and_the_distance_has_no_floor(conjugate):
    data, mean, cov, post = conjugate
    found = vj.laplace.fit(linear, data, eta=0.5)
    np.testing.assert_allclose(found.mean, mean, atol=1e-7)
    np.testing.assert_allclose(found.cov, cov, atol=1e-8)
    X, y = data["X"], data["y"]
    evidence = stats.multivariate_normal.logpdf(y, cov=2 * np.eye(30) + X @ X.T / 4)
    assert found.log_normalizer == pytest.approx(
        evidence + 15 * np.log(4 * np.pi / np.sqrt(2 * np.pi))
    )
    np.testing.assert_allclose(found.predict({"X": X[:4]}).mean, X[:4] @ mean, atol=1e-6)
    check = vj.laplace.check(post, against="laplace")
    assert check.tv < 1e-6 and check.verdict == "gaussian" and not check.reasons


def test_the_report_names_the_parameter_that_the_prior_pulls(conjugate):
    data, mean, _, post = conjugate
    check = vj.laplace.check(post)
    assert check.verdict == "not gaussian"
    assert check.reasons[1].startswith("beta[0]: its mean is") and "below" in check.reasons[1]
    shift = (mean - check.gaussian.mean) / np.diag(check.gaussian.cov) ** 0.5
    np.testing.assert_allclose(check.summary()["shift"], shift, atol=SIGMAS / 1000**0.5)
    assert check.directions.loc["most shifted", "beta[0]"] == 1
    assert "not gaussian" in repr(check) and "<table" in check._repr_html_()


def test_predictive_distance_matches_integration(conjugate):
    post, X = conjugate[3], np.array([[1.0, 0, 0], [3, -2, 1]])
    check, grid = vj.laplace.check(post), np.linspace(-10, 16, 2601)
    centres = post.draws["beta"].reshape(-1, 3) @ X.T
    expected = [
        np.abs(stats.norm.pdf(grid, t[:, None]).mean(0) - stats.norm.pdf(grid, at)).sum() / 200
        for t, at in zip(centres.T, X @ check.gaussian.mean, strict=True)
    ]
    np.testing.assert_allclose(check.predictive_tv({"X": X}), expected, rtol=0.01)


def test_arviz_and_figures_set_the_two_side_by_side(conjugate):
    check = vj.laplace.check(conjugate[3])
    exported = check.to_arviz()
    table = az.summary(exported)
    for source, mean in {"posterior": conjugate[1], "gaussian": check.gaussian.mean}.items():
        means = table.loc[[f"beta[{j}, {source}]" for j in range(3)], "mean"].astype(float)
        np.testing.assert_allclose(means, mean, atol=0.06)
    az.plot_forest(exported, combined=True)
    assert [axis.get_xlabel() for axis in vj.plots.marginals(check)] == check.names
    line = vj.plots.quantiles(check, "beta[0]").lines[-1]
    assert line.get_ydata()[99] == pytest.approx(check.summary()["shift"].iloc[0], abs=0.15)


def test_the_limit_is_in_the_models_own_coordinates():
    """For a Normal sample, (mean, sd) has covariance s² diag(1/n, 1/2n)."""

    def model(y):
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
        numpyro.sample("y", dist.Normal(mu, sigma), obs=y)

    y = np.random.default_rng(0).normal(3, 2, 20)
    check, s = vj.laplace.check(vj.fit(model, {"y": y}, seed=0)), y.std()
    assert check.names == ["mu", "sigma"]
    np.testing.assert_allclose(check.gaussian.mean, [y.mean(), s], rtol=1e-6)
    np.testing.assert_allclose(check.gaussian.cov, np.diag([s**2 / 20, s**2 / 40]), atol=1e-6)
    mu, sigma = np.meshgrid(np.linspace(-3, 9, 601), np.linspace(0.02, 12.02, 601))
    rho = special.softmax(stats.norm.logpdf(y[:, None, None], mu, sigma).sum(axis=0))
    q = stats.norm.pdf(mu, y.mean(), s / 20**0.5) * stats.norm.pdf(sigma, s, s / 40**0.5) * 0.02**2
    assert abs(check.tv - np.maximum(rho - q, 0).sum()) < SIGMAS * check.tv_se
    approximation = vj.laplace.fit(model, {"y": y})
    assert approximation.names == ["mu", "unconstrained(sigma)"]
    assert approximation.mean[1] == pytest.approx(np.log(y.std(ddof=1)))


@pytest.mark.slow
def test_a_simplex_drops_its_last_entry():
    def model(y):
        numpyro.sample(
            "y", dist.Categorical(numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=y
        )

    p, y = np.array([0.2, 0.3]), np.repeat([0, 1, 2], [200, 300, 500])
    check = vj.laplace.check(vj.fit(model, {"y": y}, seed=0))
    np.testing.assert_allclose(check.gaussian.cov, (np.diag(p) - np.outer(p, p)) / 1000, rtol=1e-5)
    assert check.verdict == "gaussian"
    mixture = (np.array([200, 300, 500]) + 1) / 1003
    assert check.predictive_tv({"y": y[:1]})[0] < np.abs(mixture - [*p, 0.5]).sum() + 0.002


def squared(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("root", dist.Normal(0, 3)) ** 2), obs=y)


def irregular():
    x, separated = np.array([-2.0, -1, 1, 2]), vj.glm("y ~ x", "logistic", prior=dist.Normal(0, 10))
    noise = np.random.default_rng(0).standard_normal(30)
    twins = {"X": np.column_stack([noise, noise, noise**2]), "y": noise[::-1]}
    return {
        "boundary": problem(CASES["logistic_ball_boundary"]),
        "no finite minimiser": (separated, {"x": x, "y": [0, 0, 1, 1]}, "log"),
        r"singular.* [+-]1 beta\[0\] [+-]1 beta\[1\]": (linear, twins, "log"),
        "tied": (squared, {"y": 4 + noise}, "log"),
    }


@pytest.mark.parametrize("why", irregular())
def test_where_the_theorem_does_not_apply(why):
    model, data, loss = irregular()[why]
    with pytest.raises(vj.ModelError, match=why) as raised:
        vj.laplace.limit(model, data, loss=loss)
    post = vj.fit(model, data, loss=loss, seed=0)
    check = vj.laplace.check(post)
    assert check.verdict == "does not apply" and np.isnan(check.tv)
    assert check.reasons[0][:20] in str(raised.value) and check.reasons[0][:20] in repr(check)
    assert post.summary()["sandwich_sd"].isna().all() and check.coverage.isna().all()
    if why == "tied":  # Laplace's Gaussian holds one of two equal modes.
        assert vj.laplace.check(post, against="laplace").tv == pytest.approx(0.5, abs=0.05)


def own_absolute(distribution, y):
    return jnp.abs(y - distribution.mean)


@pytest.mark.parametrize(
    ("loss", "level", "size"),
    [
        (vj.scores.pinball(0.8), 0.8, 1),
        pytest.param(own_absolute, 0.5, 2, marks=pytest.mark.slow),
    ],
)
def test_a_loss_with_kinks_has_the_density_as_its_hessian(loss, level, size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(6000)
    data, model = {"x": x, "y": x + rng.standard_normal(6000)}, vj.glm("y ~ x", "point")
    check = vj.laplace.check(vj.fit(model, data, loss=loss, eta=2, seed=0), tolerance=0.15)
    exact = sm.QuantReg(data["y"], sm.add_constant(x)).fit(level, p_tol=1e-9).params
    np.testing.assert_allclose(check.gaussian.mean, exact, atol=1e-4)
    # About 500 rows lie within the bandwidth, so the estimate has an error of 5 to 8%.
    density = size * stats.norm.pdf(stats.norm.ppf(level))
    np.testing.assert_allclose(np.diag(check.gaussian.H), density, rtol=0.25)
    assert check.verdict == "gaussian"


@pytest.mark.parametrize("groups", [None, "zper"])
def test_the_sandwich_equals_statsmodels_on_doctor_visits(groups):
    import pandas as pd

    raw = pd.read_csv(sm.datasets.randhie.__path__[0] + "/src/randhie.csv")
    visits = sm.datasets.randhie.load_pandas()
    data = visits.data.assign(zper=raw["zper"])
    model = vj.glm("mdvis ~ " + " + ".join(visits.exog), "poisson", groups=groups)
    limit = vj.laplace.limit(model, data)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": raw["zper"]}} if groups else {}
    peer = sm.GLM(visits.endog, sm.add_constant(visits.exog), sm.families.Poisson())
    expected = peer.fit(**options or {"cov_type": "HC0"}).bse
    np.testing.assert_allclose(np.diag(limit.sandwich) ** 0.5, expected, rtol=0.01)
    ratios = np.sqrt(np.diag(limit.sandwich) / np.diag(limit.cov))
    low, high = (3.6, 4.9) if groups else (2.3, 3.0)
    assert low < ratios.min() and ratios.max() < high


def test_a_model_whose_rows_interact_is_checked_but_has_no_sandwich():
    def lagged(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("rho", dist.Normal()) * y[:-1]), obs=y[1:])

    data = {"y": np.random.default_rng(0).standard_normal(200)}
    check = vj.laplace.check(vj.fit(lagged, data, seed=0))
    assert check.verdict == "gaussian" and check.coverage.isna().all()
    with pytest.raises(vj.ModelError, match="rows that do not interact"):
        _ = vj.laplace.limit(lagged, data).sandwich
    with pytest.raises(vj.ModelError, match="give eta as a number"):
        vj.fit(lagged, data, loss="crps")


@pytest.mark.parametrize(
    ("loss", "eta"),
    [
        ("log", 0.5),
        pytest.param("brier", 2.0, marks=pytest.mark.slow),
        pytest.param("hellinger", 3.0, marks=pytest.mark.slow),
    ],
)
def test_the_distance_falls_as_root_n(loss, eta):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(12_800)
    data = {"x": x, "y": rng.random(12_800) < special.expit(0.5 + x)}
    model, sizes = vj.glm("y ~ x", "logistic", prior=dist.Normal(0, 2)), [200, 800, 3200, 12_800]
    curve = vj.laplace.curve(model, data, sizes=sizes, loss=loss, eta=eta, seed=0)
    assert curve.rate == pytest.approx(-0.5, abs=0.12)

    first = {name: column[:200] for name, column in data.items()}
    alone = vj.laplace.check(vj.fit(model, first, loss=loss, eta=eta, seed=1))
    assert abs(alone.tv - curve.tv[0]) < SIGMAS * np.hypot(alone.tv_se, curve.tv_se[0])
    np.testing.assert_allclose(curve.checks[0].coverage, alone.coverage, atol=1e-6)
    assert len({id(check._sample.target.structure) for check in curve.checks}) == 1

    assert len(az.summary(curve.to_arviz())) == 2 * 4 * 2
    np.testing.assert_allclose(vj.plots.distance(curve).lines[0].get_ydata(), curve.tv)
    with pytest.raises(ValueError, match="from 1 to 12800"):
        vj.laplace.curve(model, data, sizes=[100, 20_000], loss=loss, eta=eta)


@pytest.mark.parametrize(("origin", "unit", "eta"), [(20_000, 1, 1), (0, 1e-5, 1), (0, 1, 1e-12)])
def test_the_limit_ignores_a_prior_that_contradicts_the_data(conjugate, origin, unit, eta):
    X, y = conjugate[0]["X"].copy(), conjugate[0]["y"]
    X[:, 0], X[:, 1] = origin + unit * X[:, 0], 1
    limit = vj.laplace.limit(linear, {"X": X, "y": y}, eta=eta)
    np.testing.assert_allclose(limit.mean, np.linalg.lstsq(X, y)[0], rtol=1e-4)


def test_an_interval_that_the_prior_holds_far_away_does_not_cover(conjugate):
    X, y = conjugate[0]["X"], conjugate[0]["y"]
    check = vj.laplace.check(vj.fit(linear, {"X": X, "y": y + 30 * X[:, 0]}, seed=0))
    assert check.coverage["beta[0]"] < 0.01 and "beta[0]" in check.notes[0]


@pytest.mark.slow
def test_laplace_centres_effects_that_the_data_pin_down():
    def model(g, y):
        mu = numpyro.sample("mu", dist.Normal(0, 3))
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        a = numpyro.sample("a", dist.Normal(mu, tau).expand([7]).to_event(1))
        numpyro.sample("y", dist.Normal(a[g], 1), obs=y)

    rng, g, each = np.random.default_rng(0), np.arange(7).repeat(600), 600
    y = rng.standard_normal(7)[g] + rng.standard_normal(len(g))
    means, taus = y.reshape(7, each).mean(axis=1), np.linspace(0.01, 10, 1000)
    joint = [
        stats.multivariate_normal.logpdf(means, cov=9 + (tau**2 + 1 / each) * np.eye(7))
        for tau in taus
    ] + stats.halfnorm.logpdf(taus, scale=2)
    within = stats.norm.logpdf(y - means[g]).sum() + 7 * np.log(2 * np.pi / each) / 2
    log_z = within + np.logaddexp.reduce(joint) + np.log(taus[1] - taus[0])
    found = vj.laplace.fit(model, {"g": g, "y": y})
    assert "a[0]" in found.names
    # Laplace's error for a scale seen through seven values is of order 1/7.
    assert found.log_normalizer == pytest.approx(log_z, abs=0.3)
