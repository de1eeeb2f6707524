"""The end of a search, and whether it is a minimiser or only on the way to none."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.minimiser import Minimum, follow, runaway
from vovkjax.errors import ModelError
from vovkjax.estimators.problem import Problem
from vovkjax.target.target import Target

_EDGE = 30.0  # an unconstrained coordinate beyond this is within rounding of its boundary


@dataclass(frozen=True, eq=False)
class Solution:
    """The best point found, in the model's own values.

    Attributes:
        notes: what a user should know of it.
        failure: why no minimiser exists, if none does. ``x`` is then only on the way there.
        is_spike: whether the loss falls without limit at an edge of the support, not at infinity.
        others: further local minimisers.
        root: of the inverse Hessian at ``x``, if a descent ended there.
        region: if ``x`` was found by annealing, the Gaussian that this started from.
    """

    x: np.ndarray
    notes: tuple[str, ...] = ()
    failure: str | None = None
    is_spike: bool = False
    others: list[np.ndarray] = field(default_factory=list)
    root: np.ndarray | None = None
    region: Frame | None = None

    def refusal(self, detail: str = "") -> ModelError:
        """The error for a solution that has failed."""
        assert self.failure is not None
        remedy = (
            "Keep that site's support away from the edge, or use vj.fit."
            if self.is_spike
            else "Bound the parameters, as vj.priors.UniformBall does, or let a proper prior hold "
            "them, as vj.generalized_map and vj.fit do."
        )
        return ModelError(f"{self.failure[0].upper()}{self.failure[1:]}{detail}. {remedy}")


def judge(problem: Problem, found: Minimum, rng: np.random.Generator) -> Solution:
    """Tell a minimiser that is merely irregular from one that does not exist."""
    target, trouble, ball = found.target, found.trouble, problem.ball
    x = earlier = target.own_values(found.z[None])[0]
    if spike := _spike(target, found.z):
        return Solution(x, failure=spike, is_spike=True)
    tied = trouble is not None and trouble.kind == "tie"
    if trouble and not tied and found.smoothness == "smooth":
        further = follow(target.at(1e3 * target.eta), rng, [found.frame])
        x = target.own_values(further.z[None])[0]
    if ball is not None:
        outermost = ball.onto(x[None])[0]
        there, here = problem.own.loss_matrix(np.stack([outermost, x])).sum(axis=1)
        if there <= here:
            x, earlier = outermost, ball.onto(earlier[None])[0]
            trouble = trouble if tied or not problem.bounded else None
    if not problem.bounded:
        if problem.smooth and (direction := _runaway(problem.own, x, earlier)) is not None:
            trouble = runaway(target, direction)
        if trouble and trouble.kind == "infinity":
            return Solution(x, failure=str(trouble))
    # What is said of the curvature at kinks concerns the Gaussian limit alone.
    silent = trouble is None or trouble.kind in ("kinks", "infinity")
    return Solution(x, () if silent else (str(trouble),))


def _runaway(own: Target, x: np.ndarray, earlier: np.ndarray) -> np.ndarray | None:
    """A direction from ``x`` in which the loss never rises: that of its last move or, if the loss
    is already lost to rounding, its own."""
    step = x - earlier
    points = np.stack([x, earlier, x + 4 * step, 1e3 * x, x / 1e3])
    here, before, ahead, far, near = own.loss_matrix(points).sum(axis=1)
    growing = (np.abs(x) > 1.02 * np.abs(earlier)).any()
    known = all(score.built_in for score in own.scores.values()) and not own.structure.incurred
    for direction, beyond, falls in (
        (step, points[2], growing and ahead - here < before - here > 0),
        (x, points[3], known and far <= here < near),
    ):
        if falls and np.isfinite(sum(own.entries(beyond)["priors"].values())):
            return direction
    return None


def _spike(target: Target, z: np.ndarray) -> str | None:
    """Whether the loss falls without limit towards an edge of the support."""
    sites = target.split(np.arange(target.dim))
    for name in sorted(target.structure.constrained - target.decentred):
        index = sites[name].ravel()
        if (edge := index[np.abs(z[index]) > _EDGE]).size:
            line = np.tile(z, (4, 1))
            line[:, edge] += np.outer([1, 0, -2, -4], np.sign(z[edge]))
            ahead, near, far = target.eta * np.diff(target.loss_matrix(line).sum(axis=1))
            if not -np.inf < ahead < -0.01 and not (near < 0.01 or far > 2 * near):
                return (
                    f"no optimum exists: the fit improves without limit as {name!r} nears the edge "
                    "of its support, as when a scale shrinks to zero"
                )
    return None
