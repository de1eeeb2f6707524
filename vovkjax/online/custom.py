"""Any other loss as a game: a user's function, or a score with no formula on arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from vovkjax.errors import ModelError
from vovkjax.online.games import Game
from vovkjax.scores import Score
from vovkjax.scores.custom import Function
from vovkjax.target.devices import precision

Losses = Callable[[Any, Any], Any]


class Custom(Game):
    """A loss written for ``(distribution, y)``, or else for ``(forecast, y)`` as plain numbers.

    The distribution is a Delta for points and a Categorical for probabilities. The first forecasts
    ``x`` and outcomes ``y`` show which form it is. Its derivative comes from JAX if JAX can trace
    it, and from central differences if not.
    """

    convex = False

    def __init__(self, score: Score, x: np.ndarray, y: np.ndarray) -> None:
        function = score.function if isinstance(score, Function) else score
        self.points = len(x) == 1

        def of_distribution(u: Any, y: Any) -> Any:
            if self.points:
                return function(dist.Delta(u, validate_args=False), y)
            return function(dist.CategoricalProbs(u, validate_args=False), y)

        forms: list[Losses] = [of_distribution]
        if not score.built_in:
            forms += [function, _one_by_one(function), _one_by_one(of_distribution)]
        # Two copies of a round, so that a loss which takes or returns one number shows itself.
        sample = self._flat(x[:, :1, [0, 0]], y[..., [0, 0]], np)
        self._losses = _first_that_works(forms, sample, score.name)
        self._gradient = jax.jit(lambda u, y: self.slope(u, y, jnp))
        try:
            with precision(np.float64, on_host=True):
                self._gradient.eval_shape(x[:, :1, :1], y[..., :1])
        except Exception:  # NumPy calls and Python branches fail on tracers, in many ways
            self.traceable = False

    def loss(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        with precision(np.float64, on_host=True):
            return np.array(self._losses(*self._flat(x, y, np)), float).reshape(x.shape[1:])

    def slope(self, u: Any, y: Any, xp: Any) -> Any:
        if xp is jnp:
            return jax.grad(lambda u: 1.0 * self._losses(*self._flat(u, y, jnp)).sum())(u)
        if self.traceable:
            with precision(np.float64, on_host=True):
                return np.asarray(self._gradient(u, y))
        size = np.maximum(np.abs(u), np.abs(y)).max(0, keepdims=True)
        step = 1e-6 * np.where(size > 0, size, 1)
        shifts = step * np.eye(len(u))[:, :, None]
        return (self.loss(u + shifts, y) - self.loss(u - shifts, y))[:, None] / (2 * step)

    def _flat(self, x: Any, y: Any, xp: Any) -> tuple[Any, Any]:
        """One row per forecast, and its outcome: a number, or the index of a class."""
        outcomes = xp.broadcast_to(y[0] if self.points else y.argmax(0), x.shape[1:]).ravel()
        return x.ravel() if self.points else x.reshape(len(x), -1).T, outcomes


def _one_by_one(function: Losses) -> Losses:
    return lambda u, y: np.array([function(*pair) for pair in zip(u, y, strict=True)], float)


def _first_that_works(forms: list[Losses], sample: tuple[Any, Any], name: str) -> Losses:
    failures: list[Exception] = []
    for form in forms:
        try:
            with precision(np.float64, on_host=True):
                losses = form(*sample)
                if losses is None or np.asarray(losses, float).shape != sample[1].shape:
                    raise ValueError("it did not return one loss per forecast")
            return form
        except Exception as error:  # the user's code, which may raise anything
            failures.append(error)
    reasons = zip(("a distribution", "numbers"), failures, strict=False)
    raise ModelError(
        f"The loss {name} cannot score this advice. "
        + " ".join(f"Given {form}: {error}." for form, error in reasons)
        + " It must map (distribution, y) or (forecast, y) to one loss per forecast. Advice of "
        "rounds × experts is read as points; give probabilities as rounds × experts × classes."
    ) from failures[0]
