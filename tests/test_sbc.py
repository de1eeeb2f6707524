"""Simulation-based calibration. Draw parameters from the prior and data from the model: among
independent draws from the right posterior, the rank of the true value is then uniform."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import vovkjax as vj

FALSE_ALARM = 0.001  # the most that a right sampler's chance of failing can be
FITS, KEPT, ESS = 150, 39, 400  # One draw for ten effective ones is as good as independent.
X = np.array([-0.5, 0.5, 1.0, 2.0])
QUANTITIES = ("intercept", "slope", "sigma", "log likelihood")


def regression(x, y=None):
    """With four rows, the coefficients have heavy tails and narrow as the skewed sigma falls."""
    beta = numpyro.sample("beta", dist.Normal().expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.5))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, sigma), obs=y)


def quantities(beta, sigma, y):
    """The parameters' ranks alone would pass a sampler that ignored the data."""
    log_likelihood = stats.norm.logpdf(y, beta[:, :1] + beta[:, 1:] * X, sigma[:, None]).sum(axis=1)
    return np.column_stack([beta, sigma, log_likelihood])


def ranks(sampler, eta):
    """Fits × quantities. Each rank is spread over its own part of (0, 1), to be continuous."""
    rng, found = np.random.default_rng(0), []
    for seed in range(FITS):
        beta, sigma = rng.standard_normal((1, 2)), rng.lognormal(0, 0.5, 1)
        y = rng.normal(beta[0, 0] + beta[0, 1] * X, sigma)
        post = vj.fit(regression, {"x": X, "y": y}, eta=eta, sampler=sampler, ess=ESS, seed=seed)
        assert post.diagnostics.sampler == sampler
        drawn = quantities(post.draws["beta"].reshape(-1, 2), post.draws["sigma"].ravel(), y)
        kept = drawn[np.linspace(0, len(drawn) - 1, KEPT).astype(int)]
        found.append((kept < quantities(beta, sigma, y)).sum(axis=0))
    return (found + rng.random(np.shape(found))) / (KEPT + 1)


def departures(u):
    """The p-values that reject uniformity, with Bonferroni's correction.

    Kolmogorov's test sees any departure. The mean and the sum of squares of the normal scores have
    exact distributions too, and more power against a posterior that is shifted or the wrong width.
    """
    p = {}
    for name, column in zip(QUANTITIES, u.T, strict=True):
        z = stats.norm.ppf(column)
        below = stats.chi2.cdf(z @ z, len(z))
        p[name, "shape"] = stats.kstest(column, "uniform").pvalue
        p[name, "shift"] = 2 * stats.norm.sf(abs(z.sum()) / np.sqrt(len(z)))
        p[name, "width"] = 2 * min(below, 1 - below)
    return {test: value for test, value in p.items() if value < FALSE_ALARM / len(p)}


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["hmc", "nuts", "smc"])
def test_ranks_are_uniform(sampler):
    assert not departures(ranks(sampler, eta=1))


@pytest.mark.slow
@pytest.mark.parametrize("eta", [0.5, 2])
def test_ranks_under_a_wrong_eta_are_not(eta):
    assert ("log likelihood", "shift") in departures(ranks("hmc", eta))
