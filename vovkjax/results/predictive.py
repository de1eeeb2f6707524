"""Forecasts for new rows: the mixture p̄(y|x) = Σ wⱼ p(y|x, θⱼ) over draws or particles."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vovkjax import display, memory
from vovkjax.errors import DataError, ModelError
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.blocks import Blocks, Components
from vovkjax.results.mixture.counts import Counts
from vovkjax.results.mixture.given import Head
from vovkjax.results.mixture.scoring import reads_only_mean, row_losses
from vovkjax.scores import Loss, resolve
from vovkjax.scores.families import points

__all__ = ["Components", "Predictive"]

_SHOWN = 4  # rows, and twice as many classes


class Predictive:
    """The predictive mixture. Results are float64 NumPy arrays with one row per input row.

    Nothing is computed until it is asked for, and then in blocks of rows of bounded size.
    Samples and quantiles of classes are labels. Moments count the classes as their codes 0, 1, ….

    Args:
        components: the forecast of each draw.
        weights: the components' weights, or None for equal ones.
        classes: the labels that the codes 0, 1, … stand for.
        encode: turns outcomes as users hold them into numbers.
        draws: the forecast whose components are the draws, where ``components`` only sum them up.
            Credible intervals come from it.
        known: ``"mean"`` and ``"prob"``, where the caller has worked them out already.
    """

    def __init__(
        self,
        components: Components,
        *,
        weights: ArrayLike | None = None,
        classes: ArrayLike | None = None,
        encode: Callable[[Any], np.ndarray] | None = None,
        draws: Predictive | None = None,
        known: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        if components.rows < 1:
            raise DataError("The new data have no rows, so there is nothing to predict.")
        self._components = components
        self._blocks = Blocks(components, _normalised(weights, components.size))
        self._labels = None if classes is None else _frozen(np.array(classes))
        self._encode = encode or np.asarray
        self._draws = draws
        vars(self).update({name: _frozen(values) for name, values in (known or {}).items()})
        self._quantiles: dict[float, np.ndarray] = {}

    def __len__(self) -> int:
        return self._components.rows

    def __repr__(self) -> str:
        parts = self._components
        facts = f"site={parts.site!r}, family={self._family}, rows={parts.rows}, draws={parts.size}"
        return f"Predictive({facts})"

    def _repr_html_(self) -> str:
        parts, table = self._components, None
        facts: dict[str, object] = {"Family": self._family, "Rows": parts.rows, "Draws": parts.size}
        if not parts.shape:
            with suppress(ModelError):  # such as a mean that does not exist
                table = self._preview()
                facts["Shown"] = f"the first {len(table)} rows" if len(table) < len(self) else None
        return display.card(f"Forecast of {parts.site!r}", facts, table)

    def _preview(self) -> Any:
        """The first rows, and nothing computed for the others."""
        import pandas as pd

        head = Head(self._components, min(len(self), _SHOWN))
        few = Predictive(head, weights=self._blocks.weights, classes=self._labels)
        if few.classes is not None and len(few.classes) <= 2 * _SHOWN and not self._is_point:
            return pd.DataFrame(few.prob, columns=[f"P({label})" for label in few.classes.tolist()])
        if self._is_point:
            return pd.DataFrame({"mean": few.mean})
        return pd.DataFrame(few.quantile([0.025, 0.5, 0.975]), columns=["2.5%", "median", "97.5%"])

    @cached_property
    def mean(self) -> np.ndarray:
        """The expected outcome, or the point forecast averaged over the draws."""
        return _frozen(self._blocks.map_of_mean(lambda mixture: mixture.mean))

    @cached_property
    def variance(self) -> np.ndarray:
        """The outcome's variance: its noise, plus the uncertainty about its mean."""
        self._need_distribution("variance")
        return _frozen(self._blocks.variance())

    @property
    def classes(self) -> np.ndarray | None:
        """What the columns of ``prob`` stand for; None unless the outcomes are finitely many."""
        return self._outcomes if self._labels is None else self._labels

    @cached_property
    def prob(self) -> np.ndarray:
        """Probabilities of shape (rows, classes), with the columns in the order of ``classes``."""
        self._need_distribution("prob")
        outcomes = self._outcomes
        if outcomes is None:
            raise ModelError(
                f"{self._name} has no finite list of outcomes, so there is no table of "
                "probabilities. Use .log_prob(y), .cdf(y) or .quantile(q)."
            )
        self._require(len(outcomes), "outcomes", "Use .log_prob(y), or fewer rows.")
        return _frozen(self._blocks.map(lambda mixture: mixture.probs(outcomes)))

    def log_prob(self, y: Any) -> np.ndarray:
        """The log probability, or log density, of each row's whole outcome."""
        self._need_distribution("log_prob")
        return self._blocks.map(Mixture.row_log_prob, self._observed(y))

    def cdf(self, y: Any) -> np.ndarray:
        """P(Y ≤ y), for any real y. Labels that are not numbers follow the order of ``classes``."""
        self._need_distribution("cdf")
        labels = self._labels
        if labels is None:
            y = self._per_row(y, np.asarray)
        elif labels.dtype.kind in "iufb" and (labels[:-1] < labels[1:]).all():
            y = np.searchsorted(labels, self._per_row(y, np.asarray), side="right") - 1.0
        else:
            y = self._per_row(y, self._encode)
        return self._blocks.map(lambda mixture, y: mixture.cdf(y), y)

    def quantile(self, q: ArrayLike) -> np.ndarray:
        """The least v with P(Y ≤ v) ≥ q. Several levels add a last axis."""
        self._need_distribution("quantile")
        levels = _floats(q)
        if levels.ndim > 1 or not levels.size or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a number from 0 to 1, or a list of them, not {q!r}.")
        wanted, known = levels.ravel().tolist(), self._quantiles
        new = sorted(set(wanted) - set(known))
        self._require(len(wanted), "quantiles", "Ask for fewer levels, or fewer rows.")
        if new:
            found = self._blocks.map(lambda mixture: mixture.quantiles(new))
            known = known | dict(zip(new, np.moveaxis(found, -1, 0), strict=True))
            self._quantiles = dict(list(known.items())[-16:])
        stacked = self._labelled(np.stack([known[level] for level in wanted], axis=-1) + 0.0)
        return stacked if levels.ndim else stacked[..., 0]

    def interval(self, level: float = 0.95) -> np.ndarray:
        """The equal-tailed interval that holds the outcome, noise included, as (rows, 2)."""
        self._need_distribution("interval")
        return self.quantile(_tails(level))

    def credible_interval(self, level: float = 0.95) -> np.ndarray:
        """The equal-tailed interval for the forecast's mean, or its point, as (rows, 2)."""
        if self._draws is not None:
            return self._draws.credible_interval(level)
        tails = _tails(level)
        return self._blocks.map(lambda mixture: mixture.mean_quantiles(tails))

    def sample(self, n: int, seed: int | None = None) -> np.ndarray:
        """Outcomes of shape (rows, n). The rows of a column share one draw of the parameters."""
        self._need_distribution("sample")
        if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"n must be a whole number of at least 1, not {n!r}.")
        if seed is not None and (not isinstance(seed, numbers.Integral) or seed < 0):
            raise ValueError(f"seed must be a whole number of at least 0, or None, not {seed!r}.")
        self._require(int(n), "samples", "Ask for fewer samples, or predict fewer rows at a time.")
        return self._labelled(self._blocks.sample(int(n), np.random.default_rng(seed)))

    def score(self, y: Any, loss: Loss = "log") -> np.ndarray:
        """Each row's loss: the score of the mixture, and not the mean of the draws' scores."""
        score = resolve(loss)
        y = self._observed(y)

        def losses(mixture: Mixture, y: np.ndarray) -> np.ndarray:
            return row_losses(mixture, score, y)

        if reads_only_mean(score, self._is_point):
            return self._blocks.map_of_mean(losses, y)
        return self._blocks.map(losses, y, threads=score.built_in)

    def _require(self, count: int, what: str, remedy: str) -> None:
        size = 8 * len(self) * math.prod(self._components.shape) * count
        memory.require(size, f"{len(self):,} rows by {count:,} {what}", remedy)

    def _labelled(self, codes: np.ndarray) -> np.ndarray:
        return codes if self._labels is None else self._labels.take(codes.astype(int))

    @property
    def _family(self) -> str:
        return type(self._blocks.first.family.d).__name__

    @property
    def _name(self) -> str:
        return f"The forecast of {self._components.site!r} ({self._family})"

    @property
    def _is_point(self) -> bool:
        return isinstance(self._blocks.first.family, points.Delta)

    def _need_distribution(self, what: str) -> None:
        if self._is_point:
            raise ModelError(
                f"{self._name} is a point, which says nothing about noise, so it has no .{what}. "
                "Use .mean, and .credible_interval(level) for the uncertainty about the point; or "
                "fit a model with a distribution for the outcome."
            )

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest outcome, for each row or for all."""
        first = self._blocks.first
        if first.fixed_support:
            return first.bounds[0], first.bounds[1]
        both = self._blocks.map(lambda mixture: np.stack(mixture.bounds[:2], -1))
        return both[..., 0], both[..., 1]

    @cached_property
    def _outcomes(self) -> np.ndarray | None:
        if not isinstance(self._blocks.first, Counts):
            return None
        low, high = self._bounds[0].min(), self._bounds[1].max()
        return _frozen(np.arange(int(low), int(high) + 1)) if np.isfinite(high - low) else None

    def _per_row(self, y: Any, encode: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Numbers of shape (rows, ...), from one outcome per row or a scalar for all."""
        shape = (len(self), *self._components.shape)
        scalar = np.isscalar(y) or getattr(y, "ndim", None) == 0
        try:
            values = np.asarray(encode(np.reshape(y, 1) if scalar else y))
        except DataError:
            raise
        except ValueError as error:
            raise DataError(f"y cannot be read as an array of shape {shape}: {error}") from None
        if not scalar and values.shape != shape:
            raise DataError(
                f"y has shape {values.shape}, but the forecast of {self._components.site!r} has "
                f"shape {shape}. Give one outcome per row, or one value for all rows."
            )
        values = np.broadcast_to(values, shape)
        floats = _floats(values)
        _refuse(np.isnan(floats), values, "is missing or not a number. Drop that row, or mend it")
        return floats

    def _observed(self, y: Any) -> np.ndarray:
        """Outcomes that can have happened, as far as their type and range tell."""
        y = self._per_row(y, self._encode)
        _refuse(np.isinf(y), y, "is infinite. Drop that row, or mend it")
        if self._blocks.first.discrete:
            low, high = self._bounds
            bad = (y != np.round(y)) | (y < low) | (y > high)
            if bad.any():
                low, high = (np.broadcast_to(end, y.shape)[bad][0] for end in (low, high))
                allowed = f"from {low:g}" + (f" to {high:g}" if np.isfinite(high) else "")
                _refuse(bad, y, f"is impossible. {self._name} is for whole numbers {allowed}")
        return y


def _refuse(bad: np.ndarray, y: np.ndarray, problem: str) -> None:
    if bad.any():
        where = tuple(np.argwhere(bad)[0])
        raise DataError(f"y = {y.item(where)!r} at row {where[0]} {problem}.")


def _floats(values: Any) -> np.ndarray:
    """A float64 array, with NaN for whatever is not a real number."""
    array = np.asarray(values)
    if array.dtype.kind in "iufb":
        return array.astype(float)
    real = [float(v) if isinstance(v, numbers.Real | np.bool_) else np.nan for v in array.flat]
    return np.reshape(real, array.shape)


def _tails(level: float) -> np.ndarray:
    value = _floats(level)
    if value.ndim or not 0 < value < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95, not {level!r}.")
    return np.array([1 - value, 1 + value]) / 2


def _normalised(weights: ArrayLike | None, size: int) -> np.ndarray:
    values = np.ones(size) if weights is None else np.asarray(weights, float)
    if values.shape != (size,) or not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise ValueError(f"weights must be {size} finite numbers, none negative and not all zero.")
    return values / values.sum()


def _frozen(array: np.ndarray) -> np.ndarray:
    """Cached arrays are shared between calls, so they must not be changed in place."""
    array.flags.writeable = False
    return array
