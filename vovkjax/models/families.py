"""The families of ``glm``: the forecast that each makes, and the outcomes that it accepts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from vovkjax.errors import DataError
from vovkjax.models import columns


@dataclass(frozen=True)
class Family:
    """A forecast as a function of the linear predictor t and of the site ``extra``, if any.

    For counts, the forecast's mean is exp(``sign`` · t).
    """

    forecast: Callable[..., dist.Distribution]
    outcome: Literal["real", "count", "binary", "class"]
    extra: str | None = None
    sign: int = 1

    def classes(self, name: str, column: Any) -> np.ndarray | None:
        """The classes of a training column, in order, or None if the outcome is a number."""
        if self.outcome in ("real", "count"):
            return None
        levels = columns.declared_levels(column)
        if levels is None:
            levels = _found_classes(name, columns.labels(name, column))
        if self.outcome == "binary" and len(levels) != 2:
            levels = _two_classes(name, columns.labels(name, column), levels)
        if len(levels) < 2:
            raise DataError(
                f"Column {name!r} has only the class {levels.item(0)!r}. "
                "Give it a categorical dtype that lists every class."
            )
        return levels

    def encode(self, name: str, column: Any, classes: np.ndarray | None) -> np.ndarray:
        """Outcomes as float64, or as int64 counts or class codes."""
        if classes is not None:
            return columns.codes(name, column, classes)
        y = columns.numbers(name, column, copy=False)
        columns.refuse_nonfinite(name, y)
        if self.outcome == "real":
            return y.astype(np.float64)
        why = "This family needs counts: 0, 1, 2, …"
        columns.refuse(name, y, (y < 0) | (y % 1 != 0) | (y >= 2.0**63), why)
        return y.astype(np.int64)


def _found_classes(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        columns.refuse(name, values, values % 1 != 0, "This family needs classes, not fractions.")
        values = columns.as_if_exact(values, np.int64)
    if columns.has_text(values) and columns.mostly_numbers(values):
        words = np.vectorize(lambda cell: not columns.reads_as_number(cell))(values)
        why = "The rest are numbers: correct it, or give the column a categorical dtype."
        columns.refuse(name, values, words, why)
    return columns.levels_of(name, values)


def _two_classes(name: str, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Complete a usual coding of which one class is absent, or find the third class."""
    counts = Counter(values.ravel().tolist())
    if levels.dtype != object:
        for coding in ([False, True] if levels.dtype == bool else [0, 1], [-1, 1]):
            if counts.keys() <= set(coding):
                return np.array(coding)
    two = {0, 1} if {0, 1} <= counts.keys() else {label for label, _ in counts.most_common(2)}
    why = "That is a third class, and the logistic family takes two. See family='categorical'."
    columns.refuse(name, values, np.vectorize(lambda cell: cell not in two)(values), why)
    return levels[[level in two for level in levels.tolist()]]


def _categorical(t: jax.Array) -> dist.Distribution:
    return dist.Categorical(logits=jnp.pad(t, ((0, 0), (1, 0))))


FAMILIES = {
    "normal": Family(dist.Normal, "real", extra="sigma"),
    "logistic": Family(lambda t: dist.Bernoulli(logits=t), "binary"),
    "categorical": Family(_categorical, "class"),
    "poisson": Family(lambda t: dist.Poisson(jnp.exp(t)), "count"),
    "geometric": Family(lambda t: dist.Geometric(logits=t), "count", sign=-1),
    "negative_binomial": Family(
        lambda t, concentration: dist.NegativeBinomial2(jnp.exp(t), concentration),
        "count",
        extra="concentration",
    ),
    "point": Family(dist.Delta, "real"),
}
