"""Models and rows that the Aggregator's tests share, so that they share compiled code too."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats
from truth import SIGMAS

FEW = 512  # particles, where accuracy is not at stake


def logistic(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 2).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def regression(X, y=None, sd=3.0):
    beta = numpyro.sample("beta", dist.Normal(0, sd).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta), obs=y)


def coin_rows(n, seed=0, beta=(0.5, -1.0)):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, len(beta)))
    return {"X": X, "y": (rng.random(n) < special.expit(X @ beta)).astype(int)}


def normal_rows(n, seed=0, d=2):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    return {"X": X, "y": X @ rng.standard_normal(d) + rng.standard_normal(n)}


def conjugate(data, sd=3.0):
    """The mean, covariance and log normaliser of ``regression``."""
    X, y = data["X"], data["y"]
    cov = np.linalg.inv(X.T @ X + np.eye(X.shape[1]) / sd**2)
    mean = cov @ X.T @ y
    log_joint = stats.norm.logpdf(y, X @ mean).sum() + stats.norm.logpdf(mean, 0, sd).sum()
    return mean, cov, log_joint + np.linalg.slogdet(2 * np.pi * cov)[1] / 2


def log_z_error(moves, particles=4096):
    """Between two moves the weights' ESS falls to 0.3, which adds about 3/N to the variance."""
    return SIGMAS * np.sqrt(3 * moves / particles)


def part(data, start, stop=None):
    return {name: column[start:stop] for name, column in data.items()}


def assert_same(a, b):
    """Two ledgers agree up to rounding."""
    for name in ("predictions", "losses", "mix_losses"):
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), rtol=1e-10, atol=1e-12)
