"""The figures draw the right numbers, keep text literal, and refuse what they cannot draw."""

import io

import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.calibration import calibration_curve

import vovkjax as vj

matplotlib.use("agg")

RNG = np.random.default_rng(0)
X = RNG.normal(size=240)
Y = 1 + 2 * X + RNG.normal(size=240)
COUNTS = RNG.poisson(np.exp(0.3 + 0.5 * X))
ANSWERS = np.where(RNG.random(240) < special.expit(X), r"_yes$\frac$", "No")
GRID = np.array([1.0, -1.0, 0.0, 2.0])
ODD = r"_$\frac$"  # Matplotlib would hide it from a legend, and fail to typeset it

# Bayesian linear regression with unit noise and the prior N(0, I).
DESIGN = np.column_stack([np.ones(240), X])
COV = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2))
MEAN = COV @ DESIGN.T @ Y
LINE = vj.glm("y ~ x", "normal", prior={"beta": dist.Normal(0, 1), "sigma": 1.0})


@pytest.fixture(autouse=True)
def drawn():
    """Every figure that a test leaves must render."""
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).savefig(io.BytesIO(), dpi=20)
    finally:
        plt.close("all")


@pytest.fixture(scope="module")
def post():
    return vj.fit(LINE, {"x": X, "y": Y}, ess=4000, seed=0)


@pytest.fixture(scope="module")
def poisson():
    return vj.erm(vj.glm("y ~ x", "poisson"), {"x": X, "y": COUNTS})


@pytest.fixture(scope="module")
def logistic():
    return vj.erm(vj.glm("y ~ x", "logistic"), {"x": X, "y": ANSWERS})


def linear(estimate, x):
    return estimate.params["beta"][0] + estimate.params["beta"][1] * x


def exact(x):
    """The line's posterior mean and variance."""
    rows = np.column_stack([np.ones(len(x)), x])
    return rows @ MEAN, np.einsum("ij,jk,ik->i", rows, COV, rows)


def edges(band):
    x, y = band.get_paths()[0].vertices.T
    return np.array([(y[x == at].min(), y[x == at].max()) for at in np.unique(x)])


def texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def heights(ax):
    return ax.lines[-1].get_ydata()[:-1]


@pytest.mark.parametrize("credible", [False, True])
def test_bands_are_the_conjugate_intervals(post, credible):
    data = pd.Series(X, name=ODD), pd.Series(Y, name=ODD * 2)
    ax = vj.plots.bands(post.predict({"x": GRID}), GRID, data=data, credible=credible)
    mean, variance = exact(np.sort(GRID))
    sd = np.sqrt(variance + (not credible))
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [np.sort(GRID), mean], atol=0.02)
    for band, level in zip(ax.collections[:2], (0.5, 0.9), strict=True):
        np.testing.assert_allclose(edges(band).T, stats.norm.interval(level, mean, sd), atol=0.025)
    np.testing.assert_array_equal(ax.collections[2].get_offsets(), np.column_stack([X, Y]))
    assert (ax.get_xlabel(), ax.get_ylabel()) == (ODD, ODD * 2)


@pytest.mark.slow
def test_a_point_forecast_gets_credible_bands_and_no_calibration():
    model = vj.glm("y ~ x", "point", prior=dist.Normal(0, 1))
    point = vj.fit(model, {"x": X, "y": Y}, loss="squared_error", eta=1, ess=4000, seed=0)
    forecast, (mean, variance) = point.predict({"x": GRID}), exact(np.sort(GRID))
    ax = vj.plots.bands(forecast, GRID, level=0.8)
    truth = stats.norm.interval(0.8, mean, variance**0.5)
    np.testing.assert_allclose(edges(ax.collections[0]).T, truth, atol=0.025)
    assert texts(ax) == ["mean (80% credible)"]
    for draw in vj.plots.pit, vj.plots.reliability:
        with pytest.raises(vj.ModelError, match="point forecast"):
            draw(forecast, GRID)


def test_bands_of_counts_at_labels_and_dates(poisson):
    forecast, rate = poisson.predict({"x": GRID}), np.exp(linear(poisson, GRID))
    names = pd.Categorical(["d", ODD, "b", "a"], categories=["a", "unused", "b", ODD, "d"])
    ax = vj.plots.bands(forecast, names, level=0.9, data=(["b", "new"], [1, 2]))
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "b", ODD, "d", "new"]
    bars = np.array(ax.collections[0].get_segments())[:, :, 1]
    np.testing.assert_array_equal(bars.T, stats.poisson.interval(0.9, rate[::-1]))
    assert ax.collections[1].get_offsets().tolist() == [[1, 1], [4, 2]]
    days = pd.date_range("2024-01-01", periods=4, tz="Europe/Rome")
    for dates in days, days.date:
        line = vj.plots.bands(forecast, dates).lines[0]
        assert line.get_xdata()[1] == np.datetime64("2024-01-02")
        np.testing.assert_array_equal(line.get_ydata(), stats.poisson.median(rate))


def test_bands_of_two_classes(logistic):
    ax = vj.plots.bands(logistic.predict({"x": GRID}), GRID, data=(X, ANSWERS))
    truth = special.expit(linear(logistic, np.sort(GRID)))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), truth)
    np.testing.assert_array_equal(ax.collections[-1].get_offsets()[:, 1], ANSWERS != "No")
    assert ax.get_ylabel() == r"P(y = _yes$\frac$)"


def test_three_classes_get_a_line_each():
    y = np.array([2, 5, 9])[np.digitize(Y - X, [0, 2])]
    best = vj.erm(vj.glm("y ~ x", "categorical"), {"x": X, "y": y})
    truth = special.softmax(np.column_stack([0 * X, DESIGN @ best.params["beta"].T]), axis=1)
    forecast = best.predict({"x": X})
    ax = vj.plots.bands(forecast, X)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], truth[np.argsort(X)].T)
    ax = vj.plots.reliability(forecast, y, bins=4)
    assert texts(ax) == ["class 2", "class 5", "class 9"]
    frequency, mean = calibration_curve(y == 9, truth[:, 2], n_bins=4, strategy="quantile")
    np.testing.assert_allclose(ax.lines[-1].get_xydata().T, [mean, frequency])
    with pytest.raises(vj.DataError, match="3 classes"):
        vj.plots.bands(forecast, X, data=(X, y))


def test_legends_keep_every_entry(post):
    _, ax = plt.subplots()
    ax.plot(GRID, GRID, label=r"$\alpha$")
    for label in ODD, "_second":
        assert vj.plots.bands(post.predict({"x": GRID}), GRID, level=[], label=label, ax=ax) is ax
    assert texts(ax) == [r"$\alpha$", ODD, "_second"]
    assert [text.get_parse_math() for text in ax.get_legend().get_texts()] == [True, False, False]
    assert len({line.get_color() for line in ax.lines}) == 3


def test_reliability_is_scikit_learns_curve(logistic):
    p, happened = special.expit(linear(logistic, X)), ANSWERS != "No"
    frequency, mean = calibration_curve(happened, p, n_bins=10, strategy="quantile")
    tests = [stats.binomtest(round(24 * share), 24) for share in frequency]
    for forecast, y in (logistic.predict({"x": X}), ANSWERS), (p, happened):
        ax = vj.plots.reliability(forecast, y)
        np.testing.assert_allclose(ax.lines[-1].get_xydata().T, [mean, frequency])
        bars = np.array(ax.collections[0].get_segments())[:, :, 1]
        np.testing.assert_allclose(bars, [test.proportion_ci() for test in tests], atol=1e-9)


def test_reliability_keeps_ties_together_and_sums_up_many_classes():
    ax = vj.plots.reliability([0.25] * 8 + [1.0] * 2, [0, 0, 0, 0, 0, 0, 1, 1, 1, 1])
    assert ax.lines[-1].get_xydata().tolist() == [[0.25, 0.25], [1, 1]]
    ax = vj.plots.reliability(np.eye(8) / 2 + 1 / 16, [0, 1, 2, 3, 4, 5, 0, 0], ax=ax)
    assert ax.lines[-1].get_xydata().tolist() == [[9 / 16, 0.75]]
    assert texts(ax) == ["class 1", "likeliest class"] and len(ax.lines) == 3


def test_pit_of_a_density(post):
    mean, variance = exact(X)
    wide = 2 * Y - mean
    truth = np.histogram(stats.norm.cdf(wide, mean, np.sqrt(1 + variance)), 5, (0, 1))[0]
    ax = vj.plots.pit(post.predict({"x": X}), wide, bins=5, label=ODD)
    np.testing.assert_allclose(heights(ax) * 48, truth, atol=2)  # rows at the edge of a bin
    assert heights(ax).mean() == pytest.approx(1) and texts(ax) == [ODD]
    assert ax.get_ylim()[1] > heights(ax).max()
    far = vj.plots.pit(post.predict({"x": GRID}), [-1e3, 1e3, 1e3, 1e3], bins=2)
    assert heights(far).tolist() == [0.5, 1.5]


def test_pit_of_counts(poisson):
    forecast, rate = poisson.predict({"x": X}), np.exp(linear(poisson, X))
    low, mass = stats.poisson.cdf(COUNTS - 1, rate), stats.poisson.pmf(COUNTS, rate)
    below = stats.uniform(low, mass).cdf(np.linspace(0, 1, 11)[:, None]).mean(axis=1)
    truth = 10 * np.diff(below)
    np.testing.assert_allclose(heights(vj.plots.pit(forecast, COUNTS)), truth, atol=1e-5)
    _, ax = plt.subplots()
    runs = np.array(
        [heights(vj.plots.pit(forecast, COUNTS, randomised=True, seed=s, ax=ax)) for s in range(25)]
    )
    np.testing.assert_allclose(runs * 24, np.round(runs * 24), atol=1e-9)
    np.testing.assert_allclose(runs.mean(axis=0), truth, atol=4 * np.sqrt(0.9 / 24 / 25))
    assert runs.std(axis=0).min() > 0 and len(ax.patches) == 1


@pytest.mark.slow
def test_the_gaussian_figures_show_the_conjugate_posterior(post):
    check = vj.laplace.check(post, against="laplace")
    for ax, mean, sd in zip(vj.plots.marginals(check), MEAN, np.diag(COV) ** 0.5, strict=True):
        x, bell = ax.lines[0].get_xydata().T
        np.testing.assert_allclose(bell, stats.norm.pdf(x, mean, sd), rtol=1e-3)
        density, bins, _ = ax.patches[0].get_data()
        shares = np.diff(stats.norm.cdf(bins, mean, sd))
        np.testing.assert_allclose(density * np.diff(bins), shares, atol=0.015)
    x, y = vj.plots.quantiles(check, "beta[x]").lines[-1].get_xydata()[10:-10].T
    np.testing.assert_allclose(y, x, atol=0.15)
    for names, message in ("gamma", "no parameter 'gamma'"), ([], "names is empty"):
        with pytest.raises(ValueError, match=message):
            vj.plots.marginals(check, names)
    with pytest.raises(ValueError, match="needs 2 Axes"):
        vj.plots.marginals(check, ax=plt.gca())


def test_eta_shows_coverage_or_the_excess_loss():
    etas, values = np.array([0.1, 1, 10]), np.array([[0.99], [0.95], [0.6]])
    ax = vj.plots.eta(vj.Calibration(1.0, "coverage", 0.95, etas, values, [ODD]))
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.column_stack([etas, values]))
    assert texts(ax) == [ODD, "eta = 1"]
    ax = vj.plots.eta(vj.Calibration(10.0, "safebayes", 0.95, etas, values, ["loss"]))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.39, 0.35, 0])


def test_regret_and_weights_follow_bayes_rule():
    y, advice = np.array([1, 1, 0, 1, 1]), np.tile([0.8, 0.4], (5, 1))
    likelihood = np.cumprod(np.where(y[:, None], advice, 1 - advice), axis=0)
    ledger = vj.Experts(loss="log").run(advice, y)
    regret, bound = (line.get_ydata() for line in vj.plots.regret(ledger).lines)
    np.testing.assert_allclose(regret, np.log(likelihood[:, 0] / likelihood.mean(axis=1)))
    np.testing.assert_allclose(bound, np.log(2))
    band = vj.plots.weights(ledger).collections[0].get_paths()[0]
    for t, weight in enumerate([0.5, *(likelihood[:-1, 0] / likelihood[:-1].sum(axis=1))]):
        inside = band.contains_points([(t + 0.5, weight - 1e-6), (t + 0.5, weight + 1e-6)])
        assert inside.tolist() == [True, False]


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda f: vj.plots.bands(f, GRID[:3]), vj.DataError, "which makes 4"),
        (lambda f: vj.plots.bands(f, GRID[:, None]), vj.DataError, r"shape \(4, 1\)"),
        (lambda f: vj.plots.bands(f, [0, 1, None, 2]), vj.DataError, "at row 2"),
        (lambda f: vj.plots.bands(f, [0, np.inf, 1, 2]), vj.DataError, "at row 1"),
        (lambda f: vj.plots.bands(f, GRID, level=90), ValueError, "between 0 and 1"),
        (lambda f: vj.plots.bands(f, GRID, data=Y), TypeError, "pair of columns"),
        (lambda f: vj.plots.bands(f, GRID, data=(X, Y[1:])), vj.DataError, "makes 240"),
        (lambda f: vj.plots.bands(f, GRID, data=(X, ANSWERS)), vj.DataError, "be numbers"),
        (lambda f: vj.plots.bands(f, GRID, data=(ANSWERS, Y)), vj.DataError, "of type"),
        (lambda f: vj.plots.pit(f, [1, 2]), vj.DataError, "one outcome per row"),
        (lambda f: vj.plots.pit(f, [1, 2, 0.5, 1]), vj.DataError, "0.5 in row 2"),
        (lambda f: vj.plots.pit(f, 1, bins=0), ValueError, "bins must be"),
        (lambda f: vj.plots.pit(f, 1, ax="left"), TypeError, "Matplotlib Axes"),
        (lambda f: vj.plots.pit(f, 1, ax=[None, None]), ValueError, "one Axes"),
        (lambda f: vj.plots.reliability(f, 1), vj.ModelError, "Use vj.plots.pit"),
        (lambda f: vj.plots.reliability([0.5, 1.2], [0, 1]), vj.DataError, "Row 1"),
        (lambda f: vj.plots.reliability([0.5, np.nan], [0, 1]), vj.DataError, "Row 1"),
        (lambda f: vj.plots.reliability([0.5, 0.2], [0, 2]), vj.DataError, "2 at row 1"),
        (lambda f: vj.plots.reliability([0.5, 0.2], [0]), vj.DataError, "each of 2 rows"),
        (lambda f: vj.plots.reliability([], []), vj.DataError, "must have shape"),
    ],
)
def test_bad_input_leaves_no_figure(poisson, draw, error, message):
    with pytest.raises(error, match=message):
        draw(poisson.predict({"x": GRID}))
    assert not plt.get_fignums()


@pytest.mark.parametrize("name", vj.plots.__all__)
def test_a_posterior_is_told_what_to_pass(post, name):
    second = [GRID] * (name in ("bands", "pit", "reliability"))
    with pytest.raises(TypeError, match=f"vj.plots.{name} takes a .* got Posterior"):
        getattr(vj.plots, name)(post, *second)


def test_several_outcomes_in_a_row_are_refused():
    def pair(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(b * jnp.stack([x, -x], 1), 1).to_event(1), obs=y)

    forecast = vj.erm(pair, {"x": X, "y": DESIGN}).predict({"x": GRID})
    for draw in vj.plots.bands, vj.plots.pit, vj.plots.reliability:
        with pytest.raises(vj.ModelError, match="one outcome in each row"):
            draw(forecast, GRID)
