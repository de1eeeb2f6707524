"""The work that every sampler is given."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks import published


@dataclass(frozen=True)
class Problem:
    """``peer_model`` states the same posterior for NumPyro, where ``model`` alone does not."""

    model: Callable
    data: dict
    target: float
    loss: str = "log"
    eta: float = 1.0
    peer_model: Callable | None = None
    large: bool = False


def simulated(n, d, correlation=0.0, seed=0):
    """Logistic data with an intercept, and AR(1) correlation between the columns."""
    rng = np.random.default_rng(seed)
    lags = np.abs(np.subtract.outer(range(d - 1), range(d - 1)))
    X = rng.standard_normal((n, d - 1)) @ np.linalg.cholesky(correlation**lags).T
    X = np.column_stack([np.ones(n), X])
    t = X @ rng.normal(0, 1.5 / np.sqrt(d), d)
    return {"X": X, "y": (rng.logistic(size=n) < t).astype(int)}


def brier_by_factor(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([X.shape[1]]).to_event(1))
    numpyro.factor("loss", -3 * ((jax.nn.sigmoid(X @ beta) - y) ** 2).sum())


def _small(name):
    return Problem(*published.posteriordb(name)[:2], target=1)


PROBLEMS = {
    "german_credit": lambda: Problem(published.logistic, published.german_credit(), 2),
    "sonar": lambda: Problem(published.logistic, published.sonar(), 4),
    "brier": lambda: Problem(
        published.logistic, simulated(1000, 25), 2, "brier", 3.0, brier_by_factor
    ),
    "large": lambda: Problem(published.logistic, simulated(100_000, 50, 0.9), 30, large=True),
    "eight_schools": lambda: _small("eight_schools-eight_schools_noncentered"),
    "arK": lambda: _small("arK-arK"),
    "kilpisjarvi": lambda: _small("kilpisjarvi_mod-kilpisjarvi"),
}
