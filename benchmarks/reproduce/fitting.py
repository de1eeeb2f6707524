"""The models that the experiments share, and their fits to many weightings of the same rows."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import vovkjax as vj
from vovkjax.engines.descent import descend
from vovkjax.estimators.point import posed
from vovkjax.target.programs import one_blas_thread

SIGMAS = 4.5  # a right answer fails one such comparison in 150,000


def radii(n):
    """The paper's candidates for the ball's radius, in rising order."""
    return np.unique(np.outer([0.1, 0.2, 1], [1, np.log(n), np.sqrt(n), n]))


def in_ball(forecast, radius):
    """A regression with a uniform prior on a ball. New radii compile nothing."""

    def model(X, radius, y=None):
        theta = numpyro.sample("theta", vj.priors.UniformBall(radius[0], X.shape[1]))
        numpyro.sample("y", forecast(X @ theta), obs=y)

    return vj.Model(model, constants={"radius": np.array([radius], float)})


def logistic(radius):
    return in_ball(lambda t: dist.Bernoulli(logits=t), radius)


def logistic_fits(X, y, counts, radius, start=None):
    """Maximum likelihood in the ball, for each row of ``counts``: how often it has each row of X.

    This is the lockstep descent behind ``vj.aha``, with the repeats in place of its subsets.
    """
    problem = posed(logistic(radius), {"X": X, "y": y}, "log")
    start = np.tile(problem.centre, (len(counts), 1)) if start is None else start
    weights = counts / counts.mean(axis=1, keepdims=True)
    with one_blas_thread():
        ends = descend(problem.own, start, weights, problem.ball, tolerance=1e-6, width=32)
    if not ends.settled.all():
        raise RuntimeError(f"{(~ends.settled).sum()} fits did not converge at radius {radius:g}.")
    return ends.x


def require_close(what, batched, public, tolerance):
    """Stop the run if its batched code disagrees with the library's public call."""
    if not np.all(np.abs(batched - public) <= tolerance):
        raise RuntimeError(f"{what}: the batched code gives {batched}, and the library {public}.")
