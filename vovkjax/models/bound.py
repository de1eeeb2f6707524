"""A model joined to its training data: all that the layers above know of either."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from vovkjax.errors import ModelError
from vovkjax.models.origin import Origin


@dataclass(frozen=True, eq=False)
class Bound:
    """The model is called as ``fn(**rows, **constants, **static)``.

    Attributes:
        rows: private copies of the arrays with one entry per row, each float64, int64 or bool.
            A missing value is NaN. Whether a mask excuses it is for the Target to find out.
        constants: further arrays. Like ``rows`` they are traced, so new values compile nothing.
        static: Python values, which become part of the compiled program.
        encode: ``encode(new, needed)`` turns new data into those entries of ``rows`` that are
            named in ``needed``, and gives their number of rows. It refuses missing values.
        encode_outcome: ``encode_outcome(site, y)`` turns outcomes as users hold them, class
            labels included, into numbers.
        groups: each row's independent unit as a code from 0, where the model names them.
        labels: site -> {dimension name: labels}, in the order of the site's axes.
        classes: observed site -> the labels that its codes 0, 1, … stand for.
        columns: name in ``rows`` -> what to call it in a message, where the two differ.
        fitted: ``fitted()`` lists in words what in the model was fitted to the rows, each with
            its remedy. It is a call because testing a formula takes time that most jobs can save.
            A column's set of categories is not listed: it is taken to be known in advance.
        origin: the way back to the user's model and columns, for saving.
    """

    fn: Callable[..., Any]
    rows: Mapping[str, np.ndarray]
    constants: Mapping[str, np.ndarray]
    static: Mapping[str, Any]
    encode: Callable[[Any, Collection[str]], tuple[dict[str, np.ndarray], int]]
    encode_outcome: Callable[[str, Any], np.ndarray]
    factors: Literal["prior", "loss"] | None = None
    groups: np.ndarray | None = None
    labels: Mapping[str, Mapping[str, list[Any]]] = field(default_factory=dict)
    classes: Mapping[str, np.ndarray] = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)
    fitted: Callable[[], list[str]] = list
    origin: Origin | None = None

    @property
    def n(self) -> int | None:
        """The number of rows, or None for a model that takes no arrays."""
        return next((len(column) for column in self.rows.values()), None)


def require_unfitted(bound: Bound, job: str, alternative: str = "") -> None:
    """Refuse a model that has seen its rows, for a ``job`` whose guarantee needs one that has not.

    ``alternative`` is a further remedy that the job offers.
    """
    if found := bound.fitted():
        lines = [f"{job} needs a model that was chosen before the data were seen.", *found]
        raise ModelError(" ".join([*lines, alternative]).strip())
