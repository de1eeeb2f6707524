"""The risk minimiser and the generalized MAP, against closed forms, grids and other solvers."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import Lasso, QuantileRegressor, Ridge
from test_fit_exact import CASES, problem

import vovkjax as vj

slow = pytest.mark.slow
QUICK = ("logistic_log", "normal_log", "poisson_log", "geometric_log", "logistic_ball_boundary")


def regression(prior, forecast):
    def model(X, y=None):
        sized = prior if prior.event_dim else prior.expand([X.shape[1]])
        numpyro.sample("y", forecast(X @ numpyro.sample("beta", sized)), obs=y)

    return model


def logistic(prior):
    return regression(prior, lambda t: dist.Bernoulli(logits=t))


def location(forecast):
    def model(centre, width, y=None):
        mu = numpyro.sample("mu", dist.Normal(centre, width))
        numpyro.sample("y", forecast(mu), obs=y)

    return lambda centre, width: vj.Model(
        model, constants={"centre": np.array([centre]), "width": np.array([width])}
    )


def linear_data(n=60, d=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    return {"X": X, "y": X @ np.resize([1.0, -2, 0, 0.05], d) + rng.standard_normal(n)}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=slow) for name in CASES]
)
def test_reference_minimisers(name):
    case = CASES[name]
    model, data, loss = problem(case)
    found = vj.erm(model, data, loss=loss, seed=0)
    np.testing.assert_allclose(found.params["theta"], case["erm"], rtol=0, atol=1e-7)
    assert found.loss / case["n"] == pytest.approx(case["erm_mean_loss"], abs=1e-9)


def test_prediction_is_the_plug_in_forecast():
    case = CASES["logistic_ball_boundary"]
    model, data, _ = problem(case)
    found = vj.erm(model, data)
    expected = special.expit(np.array(case["X_test"]) @ case["erm"])
    np.testing.assert_allclose(found.predict({"X": case["X_test"]}).prob[:, 1], expected, atol=1e-7)
    assert repr(found) == "<Risk minimiser of theta: summed log loss 24.128>"


@pytest.mark.parametrize("eta", [0.01, 3.0])
def test_ridge(eta):
    data = linear_data()
    model = regression(dist.Normal(0, 0.5), dist.Delta)
    found = vj.generalized_map(model, data, loss="squared_error", eta=eta)
    ridge = Ridge(alpha=1 / (eta * 0.5**2), fit_intercept=False).fit(data["X"], data["y"])
    np.testing.assert_allclose(found.params["beta"], ridge.coef_, atol=1e-10)


@slow
def test_lasso():
    data = linear_data()
    model = regression(dist.Laplace(0, 0.05), dist.Delta)
    found = vj.generalized_map(model, data, loss="squared_error", seed=0)
    lasso = Lasso(alpha=20 / 60, fit_intercept=False, tol=1e-14).fit(data["X"], data["y"])
    assert (lasso.coef_ == 0).any()
    np.testing.assert_allclose(found.params["beta"], lasso.coef_, atol=1e-5)


@slow
def test_quantile_regression():
    data = linear_data()
    model = regression(dist.Normal(0, 1), dist.Delta)
    found = vj.erm(model, data, loss=vj.scores.pinball(0.8), seed=0)
    exact = QuantileRegressor(quantile=0.8, alpha=0, fit_intercept=False).fit(data["X"], data["y"])
    np.testing.assert_allclose(found.params["beta"], exact.coef_, atol=1e-5)


@slow
@pytest.mark.parametrize(("shape", "y"), [(3.0, [2, 0, 5]), (1.0, [0, 0, 0])])
def test_the_map_has_no_jacobian(shape, y):
    def model(shape, y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(shape, 2.0))), obs=y)

    model = vj.Model(model, constants={"shape": np.array([shape])})
    found = vj.generalized_map(model, {"y": y}, eta=0.5, seed=0)
    mode = (shape - 1 + 0.5 * sum(y)) / (2 + 0.5 * len(y))
    assert found.params["rate"] == pytest.approx([mode], abs=1e-7)


def test_non_negative_least_squares():
    data = linear_data()
    found = vj.erm(regression(dist.HalfNormal(0.1), dist.Normal), data, seed=0)
    exact = optimize.nnls(data["X"], data["y"])[0]
    np.testing.assert_allclose(found.params["beta"], exact, atol=1e-6)
    assert "boundary" in found.notes[0]


@slow
def test_a_free_scale_and_uncentred_columns():
    x = np.arange(4000.0, 4060)
    y = 1e3 * (0.3 * x + np.random.default_rng(0).standard_normal(60))
    found = vj.erm(vj.glm("y ~ x", "normal"), {"x": x, "y": y}, seed=0)
    line = np.polynomial.Polynomial.fit(x, y, 1)
    np.testing.assert_allclose(found.params["beta"], line.convert().coef, rtol=1e-6)
    assert found.params["sigma"] == pytest.approx(np.std(y - line(x)), rel=1e-7)


@pytest.mark.parametrize(
    ("forecast", "loss", "row_loss"),
    [
        (dist.Cauchy, "log", lambda r: np.log1p(r**2)),
        pytest.param(dist.Normal, "brier", lambda r: -stats.norm.pdf(r), marks=slow),
    ],
)
def test_a_tight_or_distant_prior_hides_nothing(forecast, loss, row_loss):
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.normal(0, 1, 20), rng.normal(30, 1, 30)])
    grid = np.linspace(-5, 35, 4001)
    near = grid[row_loss(y - grid[:, None]).sum(axis=1).argmin()]
    exact = optimize.minimize_scalar(lambda mu: row_loss(y - mu).sum(), (near - 0.01, near + 0.01))
    for prior in [(0.0, 1.0), (0.0, 1e-3), (-500.0, 0.1), (0.0, 1e4)]:
        found = vj.erm(location(forecast)(*prior), {"y": y}, loss=loss, seed=0)
        assert found.params["mu"] == pytest.approx([exact.x], abs=1e-6), prior
    assert "search" in found.notes[0]


SEPARATED = {"X": np.column_stack([np.ones(4), [-2, -1, 1, 2]]), "y": np.array([0, 0, 1, 1])}


@pytest.mark.parametrize(
    ("X", "width"),
    [
        (SEPARATED["X"], 10.0),
        (SEPARATED["X"], 1e8),
        (np.array([[1.0, 1], [1, 0], [1, 0], [1, 0]]), 10.0),
        (np.array([[-2.0, -2], [-1, -1], [1, 1], [2, 2]]), 10.0),
    ],
)
def test_a_minimiser_at_infinity_is_an_error(X, width):
    def model(X, width, y=None):
        logistic(dist.Normal(0, width))(X, y)

    model = vj.Model(model, constants={"width": np.array([width])})
    with pytest.raises(vj.ModelError, match=r"No finite minimiser.*beta\[1\].*UniformBall"):
        vj.erm(model, {"X": X, "y": SEPARATED["y"]}, seed=0)


@pytest.mark.parametrize("radius", [0.5, 20.0, 1e4])
def test_separated_classes_end_on_the_sphere(radius):
    def model(X, radius, y=None):
        logistic(vj.priors.UniformBall(radius[0], 2))(X, y)

    found = vj.erm(vj.Model(model, constants={"radius": np.array([radius])}), SEPARATED)
    np.testing.assert_allclose(found.params["beta"] / radius, [0, 1], atol=1e-6)


def test_equal_columns_share_their_coefficient():
    data = linear_data()
    data["X"][:, 3] = data["X"][:, 0]
    found = vj.erm(regression(dist.Normal(0, 1), dist.Delta), data, loss="squared_error", seed=0)
    least = np.linalg.lstsq(data["X"], data["y"])[0]
    np.testing.assert_allclose(found.params["beta"], least, atol=1e-4)
    assert "flat along" in found.notes[0]


def fewest_errors(X, y):
    """Over all directions in the plane: the count changes only where one is normal to a row."""
    edges = np.sort((np.arctan2(X[:, 1], X[:, 0]) + np.pi / 2) % np.pi)
    edges = np.concatenate([edges, edges + np.pi, edges[:1] + 2 * np.pi])
    angles = (edges[1:] + edges[:-1]) / 2
    return ((np.column_stack([np.cos(angles), np.sin(angles)]) @ X.T > 0) != y).sum(axis=1).min()


@pytest.mark.parametrize(
    ("forecast", "loss"),
    [
        (lambda t: dist.Bernoulli(logits=t), "zero_one"),
        pytest.param(lambda t: dist.Delta(1.0 * (t > 0)), lambda d, y: abs(d.mean - y), marks=slow),
    ],
)
def test_zero_one_loss(forecast, loss):
    data = linear_data(150, 2)
    data["y"] = (data["y"] > 0).astype(int)
    found = vj.erm(regression(dist.Normal(3, 0.01), forecast), data, loss=loss, seed=0)
    errors = ((data["X"] @ found.params["beta"] > 0) != data["y"]).sum()
    assert errors == found.loss == fewest_errors(**data)
    assert "search" in found.notes[0]


@slow
def test_the_map_under_zero_one_loss():
    x = np.random.default_rng(0).uniform(0, 4, 40)
    y = ((x > 2) ^ (np.arange(40) < 5)).astype(int)

    def model(x, y=None):
        numpyro.sample("y", dist.Bernoulli(logits=x - numpyro.sample("cut", dist.Normal())), obs=y)

    def objective(cut):
        return 0.3 * ((x > cut[:, None]) != y).sum(axis=1) + cut**2 / 2

    found = vj.generalized_map(model, {"x": x, "y": y}, loss="zero_one", eta=0.3, seed=0)
    least = objective(np.append(x, 0)).min()
    assert objective(found.params["cut"][None])[0] == pytest.approx(least, abs=1e-5)


@slow
def test_a_density_without_a_maximum():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("u", dist.Normal(0, tau), sample_shape=(4,))), obs=y
        )

    with pytest.raises(vj.ModelError, match="No optimum exists.*'tau'"):
        vj.generalized_map(model, {"y": np.array([0.3, -0.2, 0.1, 0.4])}, seed=0)

    def profile(tau):
        return tau**2 / 2 + 4 * np.log(tau) + y @ y / (2 + 2 * tau**2)

    y = np.array([9.0, -6, 3, 12])
    found = vj.generalized_map(model, {"y": y}, seed=0)
    assert found.params["tau"] == pytest.approx(optimize.fminbound(profile, 1, 9), abs=1e-4)
    assert "local optimum" in found.notes[0]


@slow
def test_a_simplex_and_rows_that_interact():
    def model(y):
        p = numpyro.sample("p", dist.Dirichlet(jnp.array([2.0, 3, 4])))
        numpyro.sample("y", dist.Categorical(p), obs=y[1:])

    data = {"y": np.array([2, 0, 0, 1, 0])}
    np.testing.assert_allclose(vj.erm(model, data, seed=0).params["p"], [0.75, 0.25, 0], atol=1e-6)
    found = vj.generalized_map(model, data, seed=0)
    np.testing.assert_allclose(found.params["p"], [0.4, 0.3, 0.3], atol=1e-7)


def test_bad_options():
    model = regression(dist.Normal(), dist.Normal)
    with pytest.raises(vj.ModelError, match="eta"):
        vj.generalized_map(model, linear_data(), eta=-1)
    with pytest.raises(vj.DataError, match="row 0"):
        vj.erm(logistic(dist.Normal()), linear_data())
