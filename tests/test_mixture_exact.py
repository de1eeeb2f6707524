"""Mixtures against SciPy: quantiles and integral scores, on easy and on hostile components."""

from dataclasses import dataclass

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, optimize, special, stats

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.results.predictive import Predictive


@dataclass
class Arrays:
    """Components ``make(*parameters)``, each parameter of shape (draws, rows, ...) or (draws,)."""

    make: object
    parameters: tuple
    shape: tuple = ()
    site: str = "y"

    @property
    def size(self):
        return len(self.parameters[0])

    @property
    def rows(self):
        return max(p.shape[1] if p.ndim > 1 else 1 for p in self.parameters)

    def block(self, index):
        return jax.vmap(self.make)(*(p[:, index] if p.ndim > 1 else p for p in self.parameters))


def one_row(make, *parameters, weights=None):
    """Parameters are repeated to one common length, so that the tests share compilations."""
    size = 1200
    columns = np.broadcast_arrays(*(np.asarray(p, float) for p in parameters))
    padded = np.zeros(size)
    padded[: len(columns[0])] = 1 if weights is None else weights
    arrays = tuple(np.resize(column, size)[:, None] for column in columns)
    return Predictive(Arrays(make, arrays), weights=padded / padded.sum())


def normal_pairs(w, mean, sd, y):
    """The CRPS and ∫p² of a Normal mixture, as sums over pairs."""

    def distance(m, s):
        return m * special.erf(m / s / np.sqrt(2)) + 2 * s * stats.norm.pdf(m / s)

    gaps, spreads = mean[:, None] - mean, np.hypot(sd[:, None], sd)
    crps = w @ distance(y - mean, sd) - w @ distance(gaps, spreads) @ w / 2
    return crps, w @ stats.norm.pdf(gaps, 0, spreads) @ w


def test_published_values():
    w = [0.5, 0.3, 0.2]
    poisson = one_row(dist.Poisson, [0.5, 3, 12], weights=w)
    assert poisson.score(2, "brier") == pytest.approx(0.47684365967238723, abs=1e-9)
    geometric = one_row(dist.GeometricProbs, [0.1, 0.4, 0.85], weights=w)
    assert geometric.score(2, "brier") == pytest.approx(0.49037420633790096, abs=1e-9)
    normal = one_row(dist.Normal, [-1, 0.5, 2], [0.3, 1, 2], weights=w)
    assert normal.score(0.2, "brier") == pytest.approx(0.027339106999263896, abs=1e-8)
    assert normal.score(0.2, "crps") == pytest.approx(0.4740121622916733, abs=1e-8)


def normal_cases():
    rng = np.random.default_rng(0)
    yield "posterior", np.ones(1200), rng.normal(0, 0.2, 1200), rng.lognormal(0, 0.1, 1200), 0.7
    yield "scales", rng.random(600), rng.normal(0, 5, 600), 10 ** rng.uniform(-2, 2, 600), -1.0
    yield "needle", [0.9999, 1e-4], [0, 0.37], [10, 1e-8], 3.0
    yield "far apart", [0.4, 0.6], [-1e6, 1e3], [1e-3, 50], 0.0
    yield "rare outlier", [1 - 1e-5, 1e-5], [0, 1e7], [1, 1], 0.1
    yield "offset", [0.5, 0.5], [1e8, 1e8 + 3], [1, 0.5], 1e8 + 1
    yield "tiny", [0.5, 0.5], [1e-12, 3e-12], [1e-12, 2e-13], 0.0
    yield "remote outcome", [0.5, 0.5], [0, 1], [1, 2], -1e30


@pytest.mark.parametrize("case", list(normal_cases()), ids=lambda case: case[0])
def test_normal_mixtures(case):
    w, mean, sd = (np.asarray(part, float) for part in case[1:4])
    w, y = w / w.sum(), case[4]
    forecast = one_row(dist.Normal, mean, sd, weights=w)
    crps, square = normal_pairs(w, mean, sd, y)
    density = w @ stats.norm.pdf(y, mean, sd)
    np.testing.assert_allclose(forecast.score(y, "crps"), crps, rtol=1e-6)
    np.testing.assert_allclose(forecast.score(y, "brier") + density, square / 2, rtol=1e-6)
    spherical = 1 - density / np.sqrt(square)
    np.testing.assert_allclose(forecast.score(y, "spherical"), spherical, rtol=1e-6)
    levels = np.array([1e-12, 1e-4, 0.025, 0.3, 0.5, 0.77, 0.975, 1 - 1e-7])
    for q, x in zip(levels, forecast.quantile(levels)[0], strict=True):
        slack = 1e-6 * min(q, 1 - q)
        below, above = (w @ stats.norm.cdf(x + k * np.spacing(abs(x)), mean, sd) for k in (-4, 4))
        assert below - slack <= q <= above + slack


CONTINUOUS = {
    "t": (dist.StudentT, stats.t, [[1.5, 3, 30], [0, 4, -2], [1, 0.05, 3]], 0.5),
    "cauchy": (dist.Cauchy, stats.cauchy, [[1000, 1003, 990], [1, 0.01, 5]], 1001.0),
    "laplace": (dist.Laplace, stats.laplace, [[0, 0.3, 2], [1, 0.2, 3]], 0.1),
    "gamma": (dist.Gamma, lambda a, b: stats.gamma(a, 0, 1 / b), [[0.8, 3, 90], [1, 2, 9]], 2.0),
    "lognormal": (
        dist.LogNormal,
        lambda m, s: stats.lognorm(s, 0, np.exp(m)),
        [[0, 1, 3], [2, 0.1, 1]],
        -1.0,
    ),
    "beta": (dist.Beta, stats.beta, [[0.9, 2, 300], [3, 1.2, 100]], 0.4),
    "uniform": (dist.Uniform, lambda a, b: stats.uniform(a, b - a), [[0, 1, 5], [2, 3, 6]], 2.5),
    "pareto": (dist.Pareto, lambda s, a: stats.pareto(a, 0, s), [[1, 2, 3], [1.2, 3, 5]], 2.2),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_families(name):
    make, reference, parameters, y = CONTINUOUS[name]
    w = np.array([0.5, 0.3, 0.2])
    parts = reference(*np.array(parameters, float))
    forecast = one_row(make, *parameters, weights=w)

    def pdf(x):
        return np.exp(parts.logpdf(np.asarray(x)[..., None])) @ w

    def cdf(x):
        return parts.cdf(np.asarray(x)[..., None]) @ w

    def total(f):
        knots = np.unique([*parts.ppf(np.c_[[0, 0.01, 0.5, 0.99, 1]]).ravel(), y])
        return sum(
            integrate.tanhsinh(f, knots[:-1], knots[1:], atol=1e-12, rtol=1e-10).integral.tolist()
        )

    np.testing.assert_allclose(forecast.log_prob(y), np.log(pdf(y)) if pdf(y) else -np.inf)
    np.testing.assert_allclose(forecast.cdf(y), cdf(y), rtol=1e-9)
    crps = total(lambda x: (cdf(x) - (x >= y)) ** 2)
    np.testing.assert_allclose(forecast.score(y, "crps"), crps, rtol=1e-6)
    power = total(lambda x: pdf(x) ** 1.5) / 1.5 - pdf(y) ** 0.5 / 0.5
    np.testing.assert_allclose(forecast.score(y, scores.density_power(0.5)), power, rtol=1e-6)
    for q in (1e-6, 0.05, 0.45, 0.99, 1 - 1e-6):
        ends = parts.ppf(q).min(), parts.ppf(q).max()
        root = optimize.brentq(lambda x, q=q: cdf(x) - q, *ends, xtol=1e-20)
        np.testing.assert_allclose(forecast.quantile(q), root, rtol=1e-6)


def negative_binomial(mean, r):
    return stats.nbinom(r, r / (r + mean))


COUNTS = {
    "small": (dist.Poisson, stats.poisson, [[0.01, 3, 40]], 2),
    "million": (dist.Poisson, stats.poisson, [[1e6, 1.002e6, 0.99e6]], 1_000_500),
    "zero or a million": (dist.Poisson, stats.poisson, [[0.2, 1e6, 3e5]], 0),
    "outlier": (dist.Poisson, stats.poisson, [[1, 2, 3]], 100_000),
    "dispersed": (dist.NegativeBinomial2, negative_binomial, [[2e4, 5, 300], [0.7, 2, 50]], 250),
    "listed": (dist.NegativeBinomial2, negative_binomial, [[0.1, 5, 60], [0.3, 2, 1e4]], 4),
    "binomial": (
        lambda n, p: dist.BinomialProbs(p, n),
        stats.binom,
        [[1000, 1000, 1000], [0.001, 0.5, 0.9999]],
        1000,
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_against_direct_sums(name):
    make, reference, parameters, y = COUNTS[name]
    w = np.array([0.5, 0.3, 0.2])
    parts = reference(*np.array(parameters, float))
    k = np.arange(max(parts.isf(1e-14).max(), y) + 1)
    pmf = parts.pmf(k[:, None]) @ w
    cdf = pmf.cumsum()
    forecast = one_row(make, *parameters, weights=w)
    expected = {
        "crps": ((cdf - (k >= y)) ** 2).sum(),
        "brier": (pmf @ pmf + 1) / 2 - pmf[y],
        "spherical": 1 - pmf[y] / np.sqrt(pmf @ pmf),
        scores.density_power(0.25): (pmf**1.25).sum() / 1.25 - pmf[y] ** 0.25 / 0.25,
        "squared_error": (w @ parts.mean() - y) ** 2 / 2,
    }
    for loss, value in expected.items():
        np.testing.assert_allclose(forecast.score(y, loss), value, rtol=1e-6, err_msg=str(loss))
    np.testing.assert_allclose(forecast.cdf(y + 0.5), cdf[y], atol=1e-8)
    levels = [1e-6, 0.025, 0.45, 0.75, 0.975, 1 - 1e-6]
    np.testing.assert_array_equal(forecast.quantile(levels)[0], np.searchsorted(cdf, levels))
    assert forecast.score(pmf.argmax(), "zero_one") == 0
    assert forecast.score(abs(pmf.argmax() - 1), "zero_one") == 1


def test_a_level_that_a_count_meets_exactly():
    forecast = one_row(lambda n, p: dist.BinomialProbs(p, n), [3], [0.5])
    assert forecast.quantile([0, 0.125, 0.5, 0.875, 1]).tolist() == [[0, 0, 1, 2, 3]]


def test_hundreds_of_different_supports():
    high = np.random.default_rng(2).uniform(1, 3, 300)
    square = (1 / np.maximum(high[:, None], high)).mean()
    forecast = one_row(dist.Uniform, 0, high)
    np.testing.assert_allclose(forecast.score(5, "brier"), square / 2, rtol=1e-6)


def test_moments_that_do_not_exist():
    for forecast in (one_row(dist.Cauchy, [0, 1], 1), one_row(dist.StudentT, [5, 0.9], 0, 1)):
        for moment in ("mean", "variance"):
            with pytest.raises(ModelError, match=f"row 0 has no {moment}"):
                getattr(forecast, moment)
    assert one_row(dist.StudentT, [5, 1.5], 0, 1).variance == np.inf
    assert one_row(dist.Pareto, 1, [5, 0.9]).mean == np.inf


def test_divergent_integrals_are_refused():
    with pytest.raises(ModelError, match="brier.*row 0.*infinite"):
        one_row(dist.Gamma, [0.4, 2], 1).score(1, "brier")
    with pytest.raises(ModelError, match="crps.*row 0.*infinite"):
        one_row(dist.StudentT, [0.45, 3], 0, 1).score(1, "crps")
