"""Grünwald and van Ommen's wrong-model regression: ``python -m benchmarks.safebayes [repeats]``.

The model is their ridge regression with a learned variance. It is conjugate at every eta, so the
posterior mean is exact, and so is the criterion that ``vj.calibrate`` estimates with particles.
"""

import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

import vovkjax as vj

SIZES = (50, 100, 200, 400)
SHAPE, RATE = 1.0, 1 / 40


def ridge(X, y=None):
    sd = numpyro.sample("variance", dist.InverseGamma(SHAPE, RATE)) ** 0.5
    beta = numpyro.sample("beta", dist.Normal(0, sd).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, sd), obs=y)


def conjugate(X, y, eta):
    """beta's mean, its covariance over the variance, and the variance's shape and rate."""
    inverse = np.linalg.inv(np.eye(X.shape[1]) + eta * X.T @ X)
    mean = eta * inverse @ X.T @ y
    return mean, inverse, SHAPE + eta * len(y) / 2, RATE + eta * y @ (y - X @ mean) / 2


def r_log_losses(X, y, eta):
    """Each row's log loss, averaged over the posterior of the earlier rows."""
    losses = []
    for i, (x, outcome) in enumerate(zip(X, y, strict=True)):
        mean, inverse, shape, rate = conjugate(X[:i], y[:i], eta)
        squares = shape / rate * (outcome - x @ mean) ** 2 + x @ inverse @ x
        losses.append((np.log(2 * np.pi * rate) - special.digamma(shape) + squares) / 2)
    return np.array(losses)


def main(repeats=10):
    for n in SIZES:
        rows = []
        for seed in range(repeats):
            data = vj.datasets.wrong_model(n, seed=[n, seed])
            X, y = data["X"], data["y"]
            found = vj.calibrate(ridge, data, method="safebayes", seed=seed, progress=False)
            exact = min(found.etas, key=lambda eta: r_log_losses(X, y, eta).sum())
            risks = [data.population.risk(conjugate(X, y, e)[0]) for e in (1, found.eta, exact)]
            rows.append([*risks, found.eta])
        cells = zip(np.mean(rows, axis=0), np.std(rows, axis=0, ddof=1) / repeats**0.5, strict=True)
        bayes, safe, best, _ = (f"{mean:.4f} ± {error:.4f}" for mean, error in cells)
        print(
            f"n = {n}: squared risk at eta = 1 {bayes}, by SafeBayes {safe} (median eta "
            f"{np.median(rows, axis=0)[3]:.3g}), by its exact criterion {best}; optimum 0.0250",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
