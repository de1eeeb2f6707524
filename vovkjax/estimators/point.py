"""Estimators that return one parameter value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vovkjax.display import card
from vovkjax.estimators.problem import Problem, pose
from vovkjax.models.model import Model, as_model
from vovkjax.options import generator
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.target.checks import check_quadrature, checked
from vovkjax.target.interop import learning_rate
from vovkjax.target.names import scalar_names
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.target import Target, build


class Estimate:
    """One parameter value. ``vovkjax.erm`` and ``vovkjax.generalized_map`` make one.

    Attributes:
        params: site -> value, for the latent sites and the deterministic ones that are not per row.
        loss: the summed loss on the training rows.
        notes: whether the value came from a search, is on a boundary, or is one of several.
    """

    def __init__(self, kind: str, target: Target, x: np.ndarray, notes: tuple[str, ...]) -> None:
        self._kind, self._predictor = kind, Predictor(target, x[None])
        self.params = {name: np.array(v[0]) for name, v in target.constrain(x[None]).items()}
        self.loss = float(target.losses(x).sum())
        self.notes = notes

    def __repr__(self) -> str:
        loss = self._predictor.target.loss_name
        return f"<{self._kind} of {', '.join(self.params)}: summed {loss} loss {self.loss:.6g}>"

    def _repr_html_(self) -> str:
        import pandas as pd

        target = self._predictor.target
        names = scalar_names(target, {site: value.shape for site, value in self.params.items()})
        values = np.concatenate([value.ravel() for value in self.params.values()])
        facts = {
            f"Summed {target.loss_name} loss": self.loss,
            "Notes": "; ".join(self.notes) or None,
        }
        return card(self._kind, facts, pd.DataFrame({"value": values}, names))

    def predict(self, new: Any, site: str | None = None) -> Predictive:
        """The model's forecast at ``params``, for each row of ``new``."""
        return self._predictor.predict(new, site)


def erm(
    model: Model | Callable[..., Any], data: Any, *, loss: Any = "log", seed: Any = None
) -> Estimate:
    """The empirical risk minimiser: the θ of least summed loss in the prior's support.

    The prior's density plays no part, except to choose among values of equal loss. Under log loss
    this is maximum likelihood. ``seed`` matters only where the loss is not known to be convex, and
    the minimiser is searched for.

    Raises:
        ModelError: if the loss goes on falling without end, as when classes are separated.
    """
    rng = generator(seed)
    with one_blas_thread():
        problem = posed(model, data, loss)
        return _estimate("Risk minimiser", problem, problem, rng)


def generalized_map(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    eta: float = 1.0,
    seed: Any = None,
) -> Estimate:
    """The θ that minimises eta · summed loss − log prior density.

    The density is that of the sites as the model states them, with no Jacobian. Half squared error
    with the prior N(0, s²I) gives ridge regression with penalty 1/(eta · s²).

    Raises:
        ModelError: if the density has no maximum, as in the funnel of a hierarchy.
    """
    eta, rng = learning_rate(eta), generator(seed)
    with one_blas_thread():
        problem = posed(model, data, loss)
        return _estimate("Generalized MAP", problem, problem.penalised(eta), rng)


def posed(model: Model | Callable[..., Any], data: Any, loss: Any) -> Problem:
    return pose(checked(build(as_model(model).bind(data), loss, 1.0)))


def _estimate(
    kind: str, problem: Problem, objective: Problem, rng: np.random.Generator
) -> Estimate:
    from vovkjax.estimators import solve  # Importing Optax starts JAX's backend.

    found = solve.solve(objective, rng, stepped=solve.is_stepped(problem, rng))
    if found.failure:
        raise found.refusal()
    check_quadrature(problem.own, found.x[None])
    notes, ball = found.notes, problem.ball
    if ball is not None and ball.norm(found.x[None])[0] > ball.radius * (1 - 1e-9):
        notes += ("the value is on the boundary of the ball",)
    return Estimate(kind, problem.own, found.x, notes)
