"""Simulated problems in which the model is wrong and the risk is known exactly.

Each population has ``theta``, the risk minimiser, and ``risk``, ``excess_risk`` and ``sample``.
Risks take parameters of shape (…, d) and return shape (…), so posterior draws go in as they are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, xlog1py, xlogy

from vovkjax.datasets.sample import Sample
from vovkjax.options import generator, whole
from vovkjax.theory.checks import nonnegative


@dataclass(frozen=True, eq=False)
class HiddenVariable:
    """x ~ N(0, I) and y ~ N(θᵀx, 1 + τ²). Risk is the log loss of the model N(θᵀx, 1)."""

    theta: np.ndarray
    tau: float

    @property
    def variance(self) -> float:
        """The variance of y given x."""
        return 1 + self.tau**2

    def sample(self, n: int, *, seed: Any = None) -> Sample[HiddenVariable]:
        """n further rows."""
        n, rng = whole("n", n, 1), generator(seed)
        X = rng.standard_normal((n, len(self.theta)))
        return Sample(X, X @ self.theta + math.sqrt(self.variance) * rng.standard_normal(n), self)

    def risk(self, theta: ArrayLike) -> np.ndarray:
        """½(log 2π + 1 + τ² + ‖θ − θ*‖²)."""
        return (math.log(2 * math.pi) + self.variance) / 2 + self.excess_risk(theta)

    def excess_risk(self, theta: ArrayLike) -> np.ndarray:
        """½‖θ − θ*‖²."""
        return _half_squared_distance(theta, self.theta)


def hidden_variable(n: int, *, tau: float, d: int = 10, seed: Any = None) -> Sample[HiddenVariable]:
    """A regression with an unseen covariate of coefficient τ (Marsden, Duchi and Valiant 2021).

    x is standard Normal in ℝᵈ, θ* is a random unit vector, and y ~ N(θ*ᵀx, 1 + τ²). A model of
    unit variance is right at τ = 0 and overconfident beyond. Each seed has its own θ*, so draw
    test rows with ``data.population.sample``.

    >>> data = hidden_variable(100, tau=2.5, seed=0)
    >>> data["X"].shape, round(float(data.population.excess_risk(np.zeros(10))), 6)
    ((100, 10), 0.5)
    """
    rng = generator(seed)
    theta = rng.standard_normal(whole("d", d, 1))
    population = HiddenVariable(theta / np.linalg.norm(theta), nonnegative("tau", tau))
    return population.sample(n, seed=rng)


@dataclass(frozen=True, eq=False)
class HardLogistic:
    """Three rows (``X``, ``y``) with probabilities ``prob``. Risk is logistic log loss.

    The model's parameters lie in the disc of radius ``B``.
    """

    X: np.ndarray
    y: np.ndarray
    prob: np.ndarray
    B: float

    @cached_property
    def theta(self) -> np.ndarray:
        """The risk minimiser on the disc."""
        from scipy.optimize import brentq

        signed = self.X * (1 - 2 * self.y)[:, None]

        def ridge(log_penalty: float) -> np.ndarray:
            return _ridge_logistic(signed, self.prob, math.exp(log_penalty))

        # The penalty is the constraint's multiplier. At e⁻⁴⁰ it is below rounding.
        if np.linalg.norm(free := ridge(-40)) <= self.B:
            return free
        return ridge(brentq(lambda v: np.linalg.norm(ridge(v)) - self.B, -40, 0))

    def sample(self, n: int, *, seed: Any = None) -> Sample[HardLogistic]:
        """n further rows."""
        rows = generator(seed).choice(len(self.y), whole("n", n, 1), p=self.prob)
        return Sample(self.X[rows], self.y[rows], self)

    def risk(self, theta: ArrayLike) -> np.ndarray:
        """The expected value of log(1 + eᵗ) − yt, with t = θᵀx."""
        t = _last_axis("theta", theta, 2) @ self.X.T
        return np.logaddexp(0, (1 - 2 * self.y) * t) @ self.prob

    def excess_risk(self, theta: ArrayLike) -> np.ndarray:
        """The risk beyond the least on the disc."""
        return self.risk(theta) - self.risk(self.theta)

    def forecast_excess_risk(self, p: ArrayLike) -> np.ndarray:
        """The excess risk of any forecast, from its P(y = 1) at the three rows of ``X``.

        A mixture lies outside the model, and may get below 0.
        """
        p = _last_axis("p", p, len(self.y))
        if not ((p >= 0) & (p <= 1)).all():
            raise ValueError("p must hold probabilities of y = 1, from 0 to 1.")
        log_likelihood = xlogy(self.prob * self.y, p) + xlog1py(self.prob * (1 - self.y), -p)
        return -log_likelihood.sum(-1) - self.risk(self.theta)


def hard_logistic(n: int, *, sign: int, seed: Any = None) -> Sample[HardLogistic]:
    """A logistic problem on which any single θ with ‖θ‖ ≤ 30 has excess risk of order n^(−1/2).

    With ε = sign/√(0.02n), the row x = (1, ±1)/√2, y = 0 has probability 0.01(1 ± ε). All others
    are x = (0.1, 0)/√2, y = 1. The two signs have distant minimisers, and n rows cannot tell them
    apart. The population depends on n, which must be at least 50.
    """
    n = whole("n", n, 50)
    if isinstance(sign, bool) or np.ndim(sign) or sign not in (-1, 1):
        raise ValueError(f"sign must be 1 or -1; got {sign!r}.")
    return _hard_population(float(sign) * math.sqrt(50 / n)).sample(n, seed=seed)


@lru_cache(maxsize=64)
def _hard_population(epsilon: float) -> HardLogistic:
    """Shared by the repeats of an experiment, so that its minimiser is found once."""
    population = HardLogistic(
        X=np.array([[1, 1], [1, -1], [0.1, 0]]) / math.sqrt(2),
        y=np.array([0, 0, 1]),
        prob=np.array([0.01 * (1 + epsilon), 0.01 * (1 - epsilon), 0.98]),
        B=30.0,
    )
    for array in (population.X, population.y, population.prob, population.theta):
        array.flags.writeable = False
    return population


@dataclass(frozen=True, eq=False)
class WrongModel:
    """Half the rows have x ~ N(0, I) and y ~ N(θᵀx, ``variance``), and the rest are all 0.

    Risk is the expected value of (y − intercept − θᵀx)², with no factor ½.
    """

    theta: np.ndarray
    variance: float

    def sample(self, n: int, *, seed: Any = None) -> Sample[WrongModel]:
        """n further rows."""
        n, rng = whole("n", n, 1), generator(seed)
        X = rng.standard_normal((n, len(self.theta)))
        y = X @ self.theta + math.sqrt(self.variance) * rng.standard_normal(n)
        easy = rng.random(n) < 0.5
        X[easy], y[easy] = 0, 0
        return Sample(X, y, self)

    def risk(self, theta: ArrayLike, intercept: ArrayLike = 0.0) -> np.ndarray:
        """½ variance + ½‖θ − θ*‖² + intercept²."""
        return self.variance / 2 + self.excess_risk(theta, intercept)

    def excess_risk(self, theta: ArrayLike, intercept: ArrayLike = 0.0) -> np.ndarray:
        """½‖θ − θ*‖² + intercept². ``intercept`` is one number, or one for each θ."""
        distance, offset = _half_squared_distance(theta, self.theta), np.asarray(intercept, float)
        if offset.shape not in ((), distance.shape):
            raise ValueError(f"intercept must have shape {distance.shape}; got {offset.shape}.")
        return distance + offset**2


def wrong_model(n: int, *, d: int = 50, seed: Any = None) -> Sample[WrongModel]:
    """The regression on which Bayes overfits badly (Grünwald and van Ommen 2017).

    There are d standard Normal covariates, the first four have coefficient 0.1, and the noise has
    variance 1/20. Each row is then replaced by x = 0, y = 0 with probability ½. A linear model has
    the right mean, and is wrong only in taking the variance as constant. The least risk is 1/40.
    """
    theta = np.where(np.arange(whole("d", d, 4)) < 4, 0.1, 0.0)
    return WrongModel(theta, 1 / 20).sample(n, seed=seed)


def _last_axis(name: str, value: ArrayLike, size: int) -> np.ndarray:
    array = np.asarray(value, dtype=np.float64)
    if array.shape[-1:] != (size,):
        raise ValueError(f"{name} must have shape (…, {size}); got {array.shape}.")
    return array


def _half_squared_distance(theta: ArrayLike, truth: np.ndarray) -> np.ndarray:
    return np.square(_last_axis("theta", theta, len(truth)) - truth).sum(-1) / 2


def _ridge_logistic(signed: np.ndarray, prob: np.ndarray, penalty: float) -> np.ndarray:
    """The minimiser of Σ prob·log(1 + exp(signed·θ)) + penalty·‖θ‖²/2, by damped Newton steps."""

    def objective(theta: np.ndarray) -> float:
        return prob @ np.logaddexp(0, signed @ theta) + penalty * theta @ theta / 2

    theta, lengths = np.zeros(signed.shape[1]), 0.5 ** np.arange(40)
    for _ in range(200):
        t = signed @ theta
        gradient = (prob * expit(t)) @ signed + penalty * theta
        hessian = (signed.T * prob * expit(t) * expit(-t)) @ signed + penalty * np.eye(len(theta))
        step = np.linalg.solve(hessian, gradient)
        limit = objective(theta) * (1 + 1e-14)
        length = next((h for h in lengths if objective(theta - h * step) <= limit), 0.0)
        theta = theta - length * step
        if length * np.linalg.norm(step) < 1e-10:
            break
    return theta
