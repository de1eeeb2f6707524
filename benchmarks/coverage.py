"""How often do 95% intervals cover? ``python -m benchmarks.coverage [--sets N] [study ...]``.

Each data set is simulated afresh and goes through ``vj.fit``. The truth is the minimiser of the
population's risk, which each study knows in closed form.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import vovkjax as vj


class Study(NamedTuple):
    """``simulate(rng)`` gives data and the true beta. ``shown`` are the coefficients to count."""

    model: Any
    loss: Any
    simulate: Callable[[np.random.Generator], tuple[Any, np.ndarray]]
    etas: tuple[Any, ...]
    shown: slice = slice(None)
    peer: Callable[[Any], np.ndarray] | None = None


def unit_variance(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, 1), obs=y)


def hidden_variable(tau):
    def simulate(rng):
        data = vj.datasets.hidden_variable(300, tau=tau, seed=rng)
        return data, data.population.theta

    return Study(unit_variance, "log", simulate, (1, "sandwich"))


def counts(rng):
    """Negative binomial, with a variance of about four times the mean."""
    x, beta = rng.standard_normal(400), np.array([1.0, 0.3])
    return {"x": x, "y": rng.poisson(np.exp(beta[0] + beta[1] * x) * rng.gamma(1, 1, 400))}, beta


def votes(rng):
    (x, z), beta = rng.standard_normal((2, 500)), np.array([0.3, 1.0, -0.5])
    y = rng.random(500) < special.expit(beta[0] + beta[1] * x + beta[2] * z)
    return {"x": x, "z": z, "y": y}, beta


def medians(rng):
    x = rng.standard_normal(100)
    return {"x": x, "y": 2 + x + 3 * rng.standard_normal(100)}, np.array([2.0, 1.0])


def engel(level):
    import statsmodels.api as sm

    income = sm.datasets.engel.load().data["income"].to_numpy()

    def simulate(rng):
        y = 80 + 0.55 * income + 0.1 * income * rng.standard_normal(len(income))
        return {"x": income, "y": y}, np.array([80, 0.55 + 0.1 * stats.norm.ppf(level)])

    def peer(data):
        return sm.QuantReg(data["y"], sm.add_constant(data["x"])).fit(level).conf_int().T

    point = vj.glm("y ~ x", "point")
    return Study(point, vj.scores.pinball(level), simulate, (None,), slice(1, 2), peer)


STUDIES = {
    "hidden_2.5": lambda: hidden_variable(2.5),
    "hidden_5": lambda: hidden_variable(5.0),
    "counts": lambda: Study(vj.glm("y ~ x", "poisson"), "log", counts, (1, "sandwich", "coverage")),
    "brier": lambda: Study(vj.glm("y ~ x + z", "logistic"), "brier", votes, (1, None)),
    "median": lambda: Study(vj.glm("y ~ x", "point"), "absolute", medians, (1, None)),
    "engel_0.1": lambda: engel(0.1),
    "engel_0.5": lambda: engel(0.5),
    "engel_0.9": lambda: engel(0.9),
}


def coverage(name, sets):
    """Method -> the share of data sets in which each shown coefficient's interval covers."""
    study, hits = STUDIES[name](), {}
    for seed in range(sets):
        data, truth = study.simulate(np.random.default_rng([2027, seed]))
        intervals = {"statsmodels": study.peer(data)} if study.peer else {}
        for eta in study.etas:
            post = vj.fit(study.model, data, loss=study.loss, eta=eta, seed=seed, progress=False)
            method = post.calibration.method if post.calibration else f"eta = {eta}"
            intervals[method] = np.quantile(post.draws["beta"], [0.025, 0.975], axis=(0, 1))
        for method, (low, high) in intervals.items():
            hits.setdefault(method, []).append(((low <= truth) & (truth <= high))[study.shown])
    return {method: np.sum(found, axis=0) / len(found) for method, found in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    parser.add_argument("--sets", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        results = pool.map(coverage, options.studies, [options.sets] * len(options.studies))
        for name, result in zip(options.studies, results, strict=True):
            cells = (
                f"{method} {c.mean():.3f}" + f" ({c.min():.3f} to {c.max():.3f})" * (len(c) > 1)
                for method, c in result.items()
            )
            print(f"{name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
