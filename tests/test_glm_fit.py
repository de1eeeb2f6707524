"""One fit per family under the default prior, against quadrature over its two parameters."""

import numpy as np
import pytest
from scipy import special, stats

import vovkjax as vj

X = np.array([4001.0, 4004, 4002, 4009, 4007, 4003, 4008, 4005, 4000, 4006, 4010, 4011])
COUNTS = np.array([1, 2, 0, 7, 3, 1, 9, 2, 0, 1, 4, 12])
BINARY = np.array([0, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 1])
REAL = 100 + COUNTS / 2
# Standard normal coordinates of the prior, with a last axis for the rows.
U, V = (axis.reshape(-1, 1) for axis in np.meshgrid(*[np.linspace(-5, 5, 301)] * 2))


def line(centre, scale):
    slope = 2.5 * scale * V / X.std()
    intercept = centre + 2.5 * scale * U - slope * X.mean()
    return intercept + slope * X, np.c_[intercept, slope]


def normal():
    mean, sigma = REAL.mean() + 2.5 * REAL.std() * U, REAL.std() * -stats.norm.logsf(V)
    return "y ~ 1", REAL, stats.norm.logpdf(REAL, mean, sigma), np.c_[mean, sigma]


def logistic():
    t, beta = line(0, 1)
    return "y ~ x", np.array(["no", "yes"])[BINARY], BINARY * t - np.logaddexp(0, t), beta


def categorical():
    log_p = special.log_softmax(2.5 * np.c_[0 * U, U, V], axis=1)
    return "y ~ 1", np.array(["a", "b", "c"])[COUNTS % 3], log_p[:, COUNTS % 3], 2.5 * np.c_[U, V]


LOG_MEAN = np.log((COUNTS.sum() + 0.5) / len(COUNTS))


def poisson():
    t, beta = line(LOG_MEAN, 1)
    return "y ~ x", COUNTS, stats.poisson.logpmf(COUNTS, np.exp(t)), beta


def geometric():
    t, beta = line(-LOG_MEAN, 1)
    return "y ~ x", COUNTS, stats.geom.logpmf(COUNTS + 1, special.expit(t)), beta


def negative_binomial():
    t, r = LOG_MEAN + 2.5 * U, -stats.norm.logsf(V)
    return "y ~ 1", COUNTS, stats.nbinom.logpmf(COUNTS, r, r / (r + np.exp(t))), np.c_[t, r]


def point():
    t, beta = line(REAL.mean(), REAL.std())
    return "y ~ x", REAL, -((REAL - t) ** 2) / 2, beta


@pytest.mark.parametrize(
    "case", [normal, logistic, categorical, poisson, geometric, negative_binomial, point]
)
def test_posterior_matches_quadrature(case):
    formula, y, log_weights, parameters = case()
    weights = special.softmax(log_weights.sum(axis=1) - (U**2 + V**2)[:, 0] / 2)
    mean = weights @ parameters
    variance = weights @ (parameters - mean) ** 2
    fourth = weights @ (parameters - mean) ** 4

    loss, ess = "squared_error" if case is point else "log", 2000
    model = vj.glm(formula, case.__name__)
    post = vj.fit(model, {"x": X, "y": y}, loss=loss, eta=1.0, ess=ess, seed=0)
    sites = [post.draws[name] for name in ("beta", "sigma", "concentration") if name in post.draws]
    draws = np.hstack([site.reshape(site.shape[0] * site.shape[1], -1) for site in sites])
    assert np.all(np.abs(draws.mean(axis=0) - mean) < 4.5 * np.sqrt(variance / ess))
    assert np.all(
        np.abs(draws.var(axis=0) - variance) < 4.5 * np.sqrt((fourth - variance**2) / ess)
    )
    if case in (logistic, categorical):
        forecast = post.predict({"x": X[:1]})
        assert forecast.classes.tolist() == sorted(set(y))
        exact = weights @ np.exp(log_weights[:, 0])
        assert abs(np.exp(forecast.log_prob(y[:1]))[0] - exact) < 4.5 * 0.5 / np.sqrt(ess)
