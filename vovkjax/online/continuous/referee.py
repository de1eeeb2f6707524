"""The Aggregator's guarantee, and the parameters that it can be compared to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vovkjax.engines.minimiser import minimise
from vovkjax.errors import DataError
from vovkjax.online.ledger import Columns, Rival
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.target import Target


@dataclass(frozen=True, eq=False)
class ParticleReferee:
    """Where every round's loss is at most its mix loss, the total is at most −(log Ẑ)/η, and the
    regret against any θ is at most that less Lₙ(θ). Ẑ comes from the particles that predicted.

    ``problem()`` is the problem on the ledger's rows, and ``z`` the last particles.
    """

    problem: Callable[[], Target]
    z: np.ndarray
    why_no_bound: str | None
    seed: int

    def loss_bound(self, columns: Columns) -> float | str:
        return self.why_no_bound or float(columns["mix_losses"].sum())

    def rival(self, columns: Columns, comparator: Any) -> Rival:
        target = self.problem()
        with one_blas_thread():
            if comparator is None or isinstance(comparator, str) and comparator == "best":
                name, losses = self._best(target)
            else:
                own = target.in_own_coordinates()
                name, losses = "the given parameters", own.losses(_flat(target, comparator))
        if np.isnan(losses).any():
            raise DataError(f"The loss of {name} is NaN in round {np.isnan(losses).argmax()}.")
        return Rival(name, losses, self.why_no_bound or np.cumsum(columns["mix_losses"] - losses))

    def _best(self, target: Target) -> tuple[str, np.ndarray]:
        if "flat" not in target.smoothness:
            found = minimise(target, np.random.default_rng(self.seed))
            return "the risk minimiser", target.losses(found.z)
        blocks = np.array_split(self.z, -(-len(self.z) // target.width(256)))
        totals = np.concatenate([target.loss_matrix(z).sum(axis=1) for z in blocks])
        return "the best particle", target.losses(self.z[np.nanargmin(totals)])


def _flat(target: Target, comparator: Any) -> np.ndarray:
    """A point in the model's own coordinates, from site -> value, or a lone site's value."""
    structure = target.structure
    values = getattr(comparator, "params", comparator)
    if not isinstance(values, Mapping) and len(structure.shapes) == 1:
        values = dict.fromkeys(structure.shapes, values)
    parts = []
    for site, shape in structure.value_shapes.items():
        value = np.asarray(values.get(site) if isinstance(values, Mapping) else None)
        if value.dtype.kind not in "iuf" or value.shape != shape:
            raise DataError(
                f"A comparator maps each site to a value. The shapes are {structure.value_shapes}."
            )
        parts.append(value[..., :-1] if site in structure.simplexes else value)
        if parts[-1].shape != structure.shapes[site]:
            raise DataError(f"Site {site!r} has constraints that a comparator cannot be given in.")
    return np.concatenate([part.ravel() for part in parts]).astype(np.float64)
