"""The model's forecasts for new rows, one for each draw."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from vovkjax.errors import ModelError
from vovkjax.models.columns import refuse
from vovkjax.models.run import Run
from vovkjax.scores import unwrap
from vovkjax.target.checks import check_indices
from vovkjax.target.execution import as_integers
from vovkjax.target.losses import by_row
from vovkjax.target.programs import precision
from vovkjax.target.target import Target


def why_rows_interact(target: Target, z: np.ndarray) -> str | None:
    """None if every row has its own forecast; otherwise the evidence that it has not.

    The test is numerical: at the points ``z``, shuffled subsets of the rows must keep their
    losses, and the prior must not change.
    """
    if target.layout:  # Only rows that have passed this test are divided.
        return None
    n = target.bound.n
    if n is None:
        return "it takes no rows"
    if target.baked & set(target.bound.rows):
        return (
            "it calls NumPy or Python on the values of its columns (use jax.numpy, and pass "
            "sizes, such as a number of groups, as integers)"
        )
    if stray := target.structure.stray:
        return (
            f"site {stray[0]!r} does not have one loss for each of the {n} rows (if it is meant to "
            "be a fixed parameter, use handlers.substitute and not handlers.condition)"
        )
    return _on_subsets(target, target.surrogate(), z)  # A bounded loss may hide a change.


def why_losses_interact(target: Target, z: np.ndarray) -> str | None:
    """:func:`why_rows_interact`, for a job that also needs each row's loss to be its own."""
    if why := why_rows_interact(target, z):
        return why
    if target.structure.prior_columns:
        return "its prior depends on the rows"
    if not target.layout and not all(score.built_in for score in target.scores.values()):
        return _on_subsets(target, target, z)
    return None


def _on_subsets(target: Target, whole: Target, z: np.ndarray) -> str | None:
    n, rng = target.structure.terms, np.random.default_rng(0)
    # A row paired with itself has its own mean, maximum and rank, which a larger subset may not.
    subsets = [np.array([i, i]) for i in rng.permutation(n)[:4]]
    subsets += [rng.permutation(n)[: min(n // 2, 64)]] * (n > 3)
    at_points, known = [whole.entries(point) for point in z], target.structure.subsets
    for index, (point, expected) in zip(subsets, cycle(zip(z, at_points, strict=True))):
        try:
            if len(index) not in known:
                known[len(index)] = target.subset(index).structure
            rows = {name: column[index] for name, column in target.bound.rows.items()}
            part = replace(whole.with_values(rows), structure=known[len(index)])
        except (TypeError, ValueError, IndexError) as error:
            return f"it fails on a subset of its rows ({str(error).splitlines()[0].rstrip('.')})"
        if part.structure.shapes != whole.structure.shapes:
            return "it has a latent variable for each row"
        if part.structure.terms != len(index):
            return "its number of losses does not follow the number of rows"
        found = part.entries(point)
        if not _same(*(list(entries["priors"].values()) for entries in (found, expected))):
            return "its prior depends on the rows"
        losses = by_row(found["losses"], len(index), np)
        if not _same(losses, by_row(expected["losses"], n, np)[index]):
            return "a row's loss depends on other rows, as with lags, or a mean over all of them"
    return None


def require_separate_rows(target: Target, z: np.ndarray, job: str, remedy: str = "") -> None:
    """Refuse ``job``, such as "Calibration", for a model whose rows interact."""
    if why := why_losses_interact(target, z):
        raise ModelError(
            f"{job} needs rows that do not interact, and this model's do, because {why}. Compute "
            f"lags and scalings in the data{remedy}."
        )


def _same(a: Any, b: Any) -> bool:
    return np.allclose(a, b, rtol=1e-7, atol=1e-9, equal_nan=True)


@dataclass(frozen=True)
class _Forecast:
    """The view that gives one site's distribution. A deterministic site is a point forecast."""

    site: str

    def __call__(self, target: Target, run: Run) -> dist.Distribution:
        if self.site in run.deterministic:
            return dist.Delta(run.deterministic[self.site])
        outcome = run.outcomes[self.site]
        base = unwrap(outcome.distribution)[0]
        assert outcome.y is not None
        full = jax.numpy.broadcast_shapes(outcome.y.shape, base.shape())
        batch = full[: len(full) - base.event_dim]
        return base if base.batch_shape == batch else _broadcast(base, batch)


def _broadcast(base: dist.Distribution, batch: tuple[int, ...]) -> dist.Distribution:
    """A distribution that is the same for all rows, with a batch shape that says so."""
    copy = jax.tree.map(lambda leaf: leaf, base)
    copy._batch_shape = batch
    return copy


class Forecasts:
    """One site's distribution under each draw ``z``, for blocks of new rows."""

    def __init__(self, target: Target, z: np.ndarray, new: Any, site: str | None) -> None:
        structure = target.structure
        per_row = [name for name in structure.needs if name not in structure.deterministic]
        if site is None and len(structure.observed) == 1:
            site = structure.observed[0]
        if site not in per_row:
            raise ModelError(
                f"Say which site to predict: site= takes one of {per_row}."
                if per_row
                else "The model states its losses itself and forecasts nothing. Record a "
                "forecast with numpyro.deterministic, and pass its name as site=."
            )
        assert site is not None
        self.site, self.size, self._z, self._target = site, len(z), z, target
        self._new, self.rows = target.bound.encode(new, structure.needs[site])
        for name, column in self._new.items():  # as in fitting, an index may come as floats
            if target.bound.rows[name].dtype.kind == "i" and name in structure.indexes:
                why = "The model uses this column as an index, so it needs whole numbers."
                if name in structure.verbatim_indexes:
                    refuse(name, column, column != column.round(), why)
                elif name not in structure.observed:  # g - 1 would wrap round to the last level
                    least = target.bound.rows[name].min()
                    why = f"It gives an index, and no fitted level is below {least}."
                    refuse(name, column, column < least, why)
                self._new |= as_integers({name: column})
        self._blocks: dict[int, Target] = {}
        first = self._on(np.zeros(2, int))
        forecast = first.program(_Forecast(site)).shapes
        self.shape: tuple[int, ...] = forecast.shape()[1:]
        if first.structure.indexes:
            padded = np.arange(2 ** int(np.ceil(np.log2(max(self.rows, 2))))) % self.rows
            check_indices(self._on(padded), z[0], self._new)

    def _on(self, index: np.ndarray) -> Target:
        """The target on some new rows. A training row fills the columns that play no part."""
        rows = {
            name: self._new[name][index] if name in self._new else column[np.zeros_like(index)]
            for name, column in self._target.bound.rows.items()
        }
        if len(index) not in self._blocks:
            if self._blocks:  # Results are computed lazily, perhaps long after the call.
                self._target.require_unchanged()
            self._blocks[len(index)] = self._target.with_rows(rows)
        return self._blocks[len(index)].with_values(rows)

    def block(self, index: np.ndarray) -> dist.Distribution:
        """The distributions for these rows, with a leading axis of draws on every leaf."""
        target = self._on(index)
        program = target.program(_Forecast(self.site))
        with precision(np.float64):
            stacked = program.compiled("batch", lambda: jax.vmap(program, (0, None)))
            return stacked(self._z, target.arrays)
