"""AHA's fits, against other solvers on the same subsets."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.svm import SVC
from test_estimators import fewest_errors, linear_data, logistic, regression

import vovkjax as vj

slow = pytest.mark.slow


def in_ball(radius, forecast=lambda t: dist.Bernoulli(logits=t), **options):
    def model(X, radius, y=None):
        regression(vj.priors.UniformBall(radius[0], X.shape[1]), forecast)(X, y)

    return vj.Model(model, constants={"radius": np.array([radius])}, **options)


def labelled(n=60, d=4, noise=2.0):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return {"X": X, "y": (X.sum(axis=1) + noise * rng.logistic(size=n) > 0).astype(int)}


def margins(beta, X, y):
    return (2 * y - 1) * (beta @ X.T)


def subsets(found, data):
    for beta, rows in zip(found.params["beta"], found.rows, strict=True):
        yield beta, data["X"][rows], data["y"][rows]


def test_fits_weights_and_mixture():
    data = labelled()
    found = vj.aha(logistic(dist.Normal(0, 0.01)), data, seed=0)
    assert found.rows.sum(axis=1).tolist() == [40] * 20
    assert len(np.unique(found.rows, axis=0)) == 20
    peer = LogisticRegression(C=np.inf, fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    exact = np.array([peer.fit(X, y).coef_[0] for _, X, y in subsets(found, data)])
    np.testing.assert_allclose(found.params["beta"], exact, atol=3e-5)
    weights = special.softmax(special.log_expit(margins(exact, **data)).sum(axis=1))
    np.testing.assert_allclose(found.weights, weights, atol=1e-5)
    mixture = special.expit(data["X"] @ exact.T) @ weights
    np.testing.assert_allclose(found.predict({"X": data["X"]}).prob[:, 1], mixture, atol=1e-5)
    assert repr(found).startswith("<AHA mixture of beta: log loss, 20 subsets")
    again = vj.aha(logistic(dist.Normal(0, 0.01)), data, eta=0, seed=0)
    np.testing.assert_array_equal(again.params["beta"], found.params["beta"])
    np.testing.assert_array_equal(again.weights, np.full(20, 0.05))


@pytest.mark.parametrize(("noise", "radius"), [(2, 0.2), (2, 1.1), (0.4, 10.0), (0, 30.0)])
def test_the_ball_binds_some_or_all_subsets(noise, radius):
    """The loss is convex, so the Frank–Wolfe gap gᵀβ + radius·‖g‖ bounds its excess."""
    data = labelled(noise=noise)
    for beta, X, y in subsets(vj.aha(in_ball(radius), data, seed=0), data):
        gradient = -(special.expit(-margins(beta, X, y)) * (2 * y - 1)) @ X
        loss = -special.log_expit(margins(beta, X, y)).sum()
        assert np.linalg.norm(beta) <= radius * (1 + 1e-12)
        assert gradient @ beta + radius * np.linalg.norm(gradient) < 1e-4 * loss


def test_separated_subsets_in_a_vast_ball_point_along_the_widest_margin():
    data = labelled(noise=0)
    for beta, X, y in subsets(vj.aha(in_ball(1e5), data, seed=0), data):
        mirrored = SVC(kernel="linear", C=1e8).fit(np.vstack([X, -X]), np.concatenate([y, 1 - y]))
        widest = mirrored.coef_[0] / np.linalg.norm(mirrored.coef_)
        assert np.linalg.norm(beta) == pytest.approx(1e5)
        assert beta @ widest / 1e5 > np.cos(0.02)


def test_weights_do_not_underflow():
    data = linear_data()
    data["y"] = data["y"] + 30 * np.sin(np.arange(60))
    found = vj.aha(in_ball(2.0, dist.Normal), data, seed=0)
    for beta, X, y in subsets(found, data):

        def ridge(penalty, X=X, y=y):
            return np.linalg.solve(X.T @ X + penalty * np.eye(4), X.T @ y)

        penalty = 0.0
        if np.linalg.norm(ridge(0)) > 2:
            penalty = optimize.brentq(lambda v: np.linalg.norm(ridge(v)) - 2, 0, 1e5)
        np.testing.assert_allclose(beta, ridge(penalty), atol=1e-4)
    losses = -stats.norm.logpdf(data["y"], found.params["beta"] @ data["X"].T).sum(axis=1)
    assert np.exp(-losses).max() == 0
    np.testing.assert_allclose(found.weights, special.softmax(-losses), atol=1e-9)


def test_groups_are_kept_whole():
    data = labelled() | {"person": np.sqrt(np.arange(60)).astype(int)}
    rows = vj.aha(in_ball(1.0, groups="person"), data, seed=0).rows
    shares = np.array([[subset[data["person"] == g].mean() for g in range(8)] for subset in rows])
    assert set(shares.flat) == {0, 1}
    assert set(shares.sum(axis=1)) == {5}


@slow
def test_separated_subsets_with_no_ball():
    data = labelled(noise=0)
    model = logistic(dist.Normal(0, 5))
    with pytest.raises(vj.ModelError, match="No finite minimiser.*each of the subsets"):
        vj.aha(model, data, subsets=3, seed=0)
    data["y"][np.abs(data["X"].sum(axis=1)).argmax()] ^= 1
    found = vj.aha(model, data, seed=0)
    separated = [
        optimize.linprog(np.zeros(4), (1 - 2 * y)[:, None] * X, -np.ones(40), bounds=(None, None))
        for _, X, y in subsets(found, data)
    ]
    np.testing.assert_array_equal(found.weights == 0, [result.success for result in separated])
    assert "get no weight" in found.notes[0]


@slow
def test_a_free_scale():
    data = linear_data(d=1)
    found = vj.aha(vj.glm("y ~ x", "normal"), {"x": data["X"][:, 0], "y": data["y"]}, seed=0)
    for (beta, X, y), sigma in zip(subsets(found, data), found.params["sigma"], strict=True):
        line = np.polyfit(X[:, 0], y, 1)
        np.testing.assert_allclose(beta, line[::-1], atol=1e-5)
        assert sigma == pytest.approx(np.std(y - np.polyval(line, X[:, 0])), abs=1e-5)


@slow
def test_a_kinked_loss():
    data = linear_data()
    found = vj.aha(regression(dist.Normal(), dist.Delta), data, loss="absolute", subsets=4, seed=0)
    for beta, X, y in subsets(found, data):
        exact = QuantileRegressor(alpha=0, fit_intercept=False).fit(X, y).coef_
        np.testing.assert_allclose(beta, exact, atol=1e-5)


@slow
def test_subsets_choose_among_modes():
    rng = np.random.default_rng(0)
    data = {"X": np.ones((41, 1)), "y": rng.standard_normal(41) + 20 * (np.arange(41) % 2)}
    found = vj.aha(regression(dist.Normal(0, 30), dist.Cauchy), data, seed=0)
    grid = np.linspace(-3, 23, 26001)
    exact = [
        grid[np.log1p((y - grid[:, None]) ** 2).sum(1).argmin()] for *_, y in subsets(found, data)
    ]
    assert np.ptp(exact) > 15
    np.testing.assert_allclose(found.params["beta"][:, 0], exact, atol=1e-3)


@slow
def test_zero_one_loss():
    data = labelled(d=2, noise=1)
    found = vj.aha(logistic(dist.Normal()), data, loss="zero_one", subsets=5, seed=0)
    for beta, X, y in subsets(found, data):
        assert (margins(beta, X, y) <= 0).sum() == fewest_errors(X, y)


def test_bad_input():
    def centring(x, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal()) * (x - x.mean())), obs=y)

    with pytest.raises(vj.ModelError, match="AHA needs rows that do not interact"):
        vj.aha(centring, {"x": np.arange(6.0), "y": np.arange(6.0)})
    model = logistic(dist.Normal(0, 0.01))
    with pytest.raises(vj.DataError, match="leaves the subsets empty"):
        vj.aha(model, labelled(), share=0.01)
    for options in ({"subsets": 0}, {"subsets": 2.5}, {"share": 1}, {"eta": np.nan}):
        with pytest.raises(ValueError, match=next(iter(options))):
            vj.aha(model, labelled(), **options)


def test_more_columns_than_rows_and_one_of_zeros():
    data = labelled(n=12, d=16)
    data["X"][:, 3] = 0
    found = vj.aha(in_ball(2.0), data, seed=0)
    assert not found.notes
    for beta, X, y in subsets(found, data):
        descent = (special.expit(-margins(beta, X, y)) * (2 * y - 1)) @ X
        np.testing.assert_allclose(beta, 2 * descent / np.linalg.norm(descent), atol=1e-4)
