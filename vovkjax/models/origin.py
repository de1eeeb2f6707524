"""The way back from a model's rows to the user's columns, so that a result can be saved.

Most columns can be read back from the rows. Only the others are kept, and labels as short codes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vovkjax.models import columns


class Coded(NamedTuple):
    """A column of labels. ``ordered`` is None unless a categorical dtype declared the levels."""

    codes: np.ndarray
    levels: np.ndarray
    ordered: bool | None

    @classmethod
    def of(cls, codes: np.ndarray, levels: np.ndarray, ordered: bool | None) -> Coded:
        return cls(codes.astype(np.min_scalar_type(-len(levels))), levels, ordered)

    def column(self) -> Any:
        import pandas as pd

        if self.ordered is None:
            return self.levels[self.codes]
        levels = pd.Index(self.levels, dtype=self.levels.dtype, tupleize_cols=False)
        return pd.Categorical.from_codes(self.codes, levels, ordered=self.ordered)


@dataclass(frozen=True, eq=False)
class Origin:
    """What a Bound was made from.

    Attributes:
        model: the model's name and options, as plain values.
        data: ``data(rows)`` gives data to which the model can be joined again, with the same
            levels, centres and knots. Each entry is an array, a ``Coded`` or a scalar.
        rows: the rows that those data make; or None if they make whichever ``rows`` are given.
    """

    model: Mapping[str, Any]
    data: Callable[[Mapping[str, np.ndarray]], dict[str, Any]]
    rows: Mapping[str, np.ndarray] | None = None


def kept(read: Any, given: Any, *, labels: bool) -> np.ndarray | Coded:
    """The pandas column ``read``, safe from later changes to ``given``, which it was read from."""
    import pandas as pd

    if (levels := columns.declared_levels(read)) is not None:
        return Coded.of(read.cat.codes.to_numpy(), levels, bool(read.cat.ordered))
    values = read.to_numpy()
    if labels:
        codes, found = pd.factorize(values)
        return Coded.of(codes, found, None)
    return values.copy() if np.may_share_memory(values, columns.cells("", given)) else values
