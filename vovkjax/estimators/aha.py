"""AHA, the heuristic of Marsden, Duchi and Valiant (2021): a mixture of fits to random subsets."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
from scipy.special import softmax

from vovkjax import memory
from vovkjax.display import card
from vovkjax.errors import DataError, ModelError
from vovkjax.estimators.point import posed
from vovkjax.estimators.problem import Problem
from vovkjax.models.model import Model
from vovkjax.options import fraction, generator, whole
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.target import views
from vovkjax.target.checks import check_quadrature
from vovkjax.target.forecast import require_separate_rows
from vovkjax.target.interop import learning_rate
from vovkjax.target.names import scalar_names
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.structure import Structure
from vovkjax.target.target import Target

# The test for interacting rows takes longer than the fits, so each program takes it once.
_separate: WeakSet[Structure] = WeakSet()


class Ensemble:
    """A weighted mixture of fits. ``vovkjax.aha`` makes one.

    Attributes:
        params: site -> array of shape subsets × ….
        weights: each fit's weight. They sum to 1.
        losses: each fit's summed loss on all the training rows.
        rows: subsets × rows, true where the row was in the subset.
        notes: whether the fits came from a search, and whether any was left out.
    """

    def __init__(
        self,
        target: Target,
        x: np.ndarray,
        weights: np.ndarray,
        losses: np.ndarray,
        rows: np.ndarray,
        notes: tuple[str, ...],
    ) -> None:
        self._predictor = Predictor(target, x[weights > 0], weights[weights > 0])
        self.params = {name: np.array(value) for name, value in target.constrain(x).items()}
        self.weights, self.losses, self.rows, self.notes = weights, losses, rows, notes

    def __repr__(self) -> str:
        return (
            f"<AHA mixture of {', '.join(self.params)}: {self._predictor.target.loss_name} loss, "
            f"{len(self.weights)} subsets, largest weight {self.weights.max():.2f}"
            f"{''.join(f'; {note}' for note in self.notes)}>"
        )

    def _repr_html_(self) -> str:
        import pandas as pd

        target, used = self._predictor.target, self.weights > 0
        names = scalar_names(target, {site: v.shape[1:] for site, v in self.params.items()})
        fits = np.hstack([v.reshape(len(v), -1) for v in self.params.values()])[used]
        table = {"weighted mean": self.weights[used] @ fits, "min": fits.min(0), "max": fits.max(0)}
        facts = {
            "Loss": target.loss_name,
            "Subsets": len(self.weights),
            "Largest weight": self.weights.max(),
            "Notes": "; ".join(self.notes) or None,
        }
        return card("AHA mixture", facts, pd.DataFrame(table, names))

    def predict(self, new: Any, site: str | None = None) -> Predictive:
        """The weighted mixture of the fits' forecasts, for each row of ``new``."""
        return self._predictor.predict(new, site)


def aha(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    subsets: int = 20,
    share: float = 2 / 3,
    eta: float = 1.0,
    seed: Any = None,
) -> Ensemble:
    """Mix the risk minimisers θₖ of random subsets, with weights softmax(−eta · Lₙ(θₖ)).

    Lₙ is the summed loss on all the rows. As in ``erm``, the prior gives only the support. This is
    a heuristic, with no guarantee.

    Args:
        subsets: how many to draw.
        share: each holds ⌊share · n⌋ of the n rows, drawn without replacement; or of the n groups,
            if the model names them.
        eta: 0 gives equal weights.

    Raises:
        ModelError: if no subset has a minimiser. Where only some have none, they get no weight.
    """
    from vovkjax.estimators.subsets import fit_subsets  # Importing Optax starts JAX's backend.

    count, share = whole("subsets", subsets, 1), fraction("share", share)
    eta, rng = learning_rate(eta), generator(seed)
    with one_blas_thread():
        problem = posed(model, data, loss)
        _require_rows(problem)
        n = problem.target.terms
        memory.require(24 * count * n, f"{count:,} subsets of {n:,} rows", "Ask for fewer subsets.")
        rows = _draw(problem.target, count, share, rng)
        x, exists, notes = fit_subsets(problem, rows, rng)
        check_quadrature(problem.own, x[exists])
        losses = _summed(problem.own, x)
        usable = exists & (np.isfinite(losses) | (eta == 0))
        if not usable.any():
            raise ModelError(
                "Every subset's fit has an infinite loss on some other row, so none has any "
                "weight. Use a model that rules no outcome out, or a bounded loss."
            )
        weights = np.zeros(count)
        weights[usable] = softmax(-eta * losses[usable]) if eta else 1 / usable.sum()
        return Ensemble(problem.own, x, weights, losses, rows, notes)


def _require_rows(problem: Problem) -> None:
    target = problem.target
    if target.structure not in _separate:
        points = np.outer([0.1, -0.3], np.cos(np.arange(target.dim)))
        require_separate_rows(target, points, "AHA", ", or use vj.erm")
        _separate.add(target.structure)


def _draw(target: Target, count: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """Subsets × rows: which rows each subset holds."""
    units = target.unit_count
    size = math.floor(share * units + 1e-9)
    if size < 1:
        what = "row" if target.bound.groups is None else "group"
        raise DataError(
            f"A share of {share:.3g} of {units} {what}{'s' * (units > 1)} leaves the subsets "
            f"empty. Give more {what}s, or a larger share."
        )
    chosen = np.ones((count, units), bool)
    for subset in chosen:
        subset[rng.choice(units, units - size, replace=False, shuffle=False)] = False
    return chosen if target.bound.groups is None else chosen[:, target.units]


def _summed(target: Target, x: np.ndarray) -> np.ndarray:
    size = target.width(len(x))
    blocks = (target.evaluate(views.losses, x[i : i + size], size) for i in range(0, len(x), size))
    return np.concatenate([block.sum(axis=1) for block in blocks])
