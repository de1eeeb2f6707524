"""Time AHA beside 20 scikit-learn fits of the same subsets: ``python -m benchmarks.estimators``.

The problem is unpenalised logistic regression. vovkjax is timed over its whole public call, with
its checks and weights, after compilation. scikit-learn is timed over its fits alone, with its
checks off, at the solver, tolerance, start and thread count that are quickest among those within
0.01 standard errors of the answer. It has no ball, so the ball here is too large to bind.
"""

import sys
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import numpyro
import numpyro.distributions as dist
import sklearn
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import vovkjax as vj

SIZES = ((200, 10), (1000, 25), (20_000, 50))
ACCURACY = 0.01
REPEATS = 9
PRIORS = {
    "normal prior": lambda d: dist.Normal().expand([d]),
    "ball": lambda d: vj.priors.UniformBall(10.0, d),
}


def logistic(prior):
    def model(X, y=None):
        beta = numpyro.sample("beta", prior(X.shape[1]))
        numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)

    return model


def peer(X, y, rows, solver, tol, warm):
    fit = LogisticRegression(C=np.inf, fit_intercept=False, solver=solver, tol=tol, warm_start=warm)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        return np.array([fit.fit(X[subset], y[subset]).coef_[0] for subset in rows])


def seconds(run, threads=None):
    with threadpool_limits(threads):
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


def tuned(fits, error):
    """The quickest accurate run of the peer, its thread count and its settings."""
    trials = []
    for solver, warm in product(("lbfgs", "newton-cholesky", "newton-cg"), (False, True)):
        for tol in (1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-8):
            if error((run := partial(fits, solver, tol, warm))()) < ACCURACY:
                trials += [(min(seconds(run, k) for _ in range(3)), k, run) for k in (1, None)]
                break
    _, threads, run = min(trials, key=lambda trial: trial[0])
    return run, threads


def compare(n, d):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    p = expit(X @ rng.standard_normal(d) * 1.5 / np.sqrt(d))
    y = rng.binomial(1, p)
    ours = {k: partial(vj.aha, logistic(v), {"X": X, "y": y}, seed=0) for k, v in PRIORS.items()}
    found = [run() for run in ours.values()]
    fits = partial(peer, X, y, found[0].rows)
    exact = fits("newton-cholesky", 1e-12, True)
    whitening = np.linalg.cholesky(X.T * p * (1 - p) @ X * 2 / 3)

    def error(beta):
        return np.linalg.norm((beta - exact) @ whitening, axis=1).max()

    run, threads = tuned(fits, error)
    # Interleaved, so that a noisy minute is shared.
    times = [[seconds(run, threads), *map(seconds, ours.values())] for _ in range(REPEATS)]
    theirs, *own = 1e3 * np.median(times, axis=0)
    worst = max(error(one.params["beta"]) for one in found)
    shares = ", ".join(f"{k} {t:.1f} ms, {t / theirs:.2f}" for k, t in zip(ours, own, strict=True))
    print(
        f"aha {n} × {d}: scikit-learn {theirs:.1f} ms by {run.args[-3]}; {shares} of its time "
        f"(target at most 0.5); error {worst:.0e} se",
        flush=True,
    )
    return worst < ACCURACY


def main():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="sklearn")
        if not all([compare(*size) for size in SIZES]):  # noqa: C419
            sys.exit("AHA's fits disagree with scikit-learn's.")


if __name__ == "__main__":
    main()
