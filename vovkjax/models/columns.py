"""Read columns from frames and mappings as NumPy arrays, and say exactly which cell is unusable.

Rows are counted by position, from 0, whatever index a frame has.
"""

from __future__ import annotations

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vovkjax import memory
from vovkjax.errors import DataError

_NUMBER = (Real, Decimal, np.bool_)
# A number as a spreadsheet shows it, such as "−1,5", "(2.50)", "$1,200" or "12 %".
_FORMATTED = re.compile(r"[\s(+\-−–$€£]*\d[\d.,'\u00a0\u202f]*[\s)%$€£\-]*")


def _is_a(value: Any, library: str, name: str) -> bool:
    """``isinstance`` without the import: a library that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_frame(value: Any) -> bool:
    """Whether this is a pandas or polars DataFrame."""
    return _is_a(value, "pandas", "DataFrame") or _is_a(value, "polars", "DataFrame")


def is_array(value: Any) -> bool:
    """Whether this has a first axis, as opposed to being a scalar, a string or another object."""
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, list | tuple | range) or hasattr(value, "__array__")


def _length(column: Any) -> int:
    return column.shape[0] if hasattr(column, "shape") else len(column)


class Table:
    """A pandas frame, a polars frame or a mapping. No column is read until it is asked for."""

    def __init__(self, data: Any) -> None:
        self._data = {} if data is None else data
        self._is_frame = is_frame(data)
        if not self._is_frame and not isinstance(self._data, Mapping):
            raise DataError(
                "The data must be a pandas or polars DataFrame, or a mapping from names to "
                f"arrays such as {{'X': X, 'y': y}}; got {type(data).__name__}."
            )
        self.names: list[Any] = list(data.columns if self._is_frame else self._data)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            shown = ", ".join(map(repr, self.names[:30])) + ", …" * (len(self.names) > 30)
            raise DataError(
                f"The model needs {name!r}, which is not in the data. "
                f"The data have: {shown or 'nothing'}."
            )
        column = self._data[name]
        if self._is_frame and is_frame(column):
            raise DataError(f"The data have several columns named {name!r}. Rename all but one.")
        return column

    def height(self, used: Mapping[str, Any], remedy: str = "") -> int:
        """The common length of the ``used`` columns; if there are none, that of the others."""
        lengths = {name: _length(column) for name, column in used.items()}
        if not lengths and self._is_frame:
            lengths = {"": len(self._data)}
        lengths = lengths or {name: _length(v) for name, v in self._data.items() if is_array(v)}
        if not lengths:
            raise DataError("The data hold no array, so their number of rows is unknown.")
        first, n = next(iter(lengths.items()))
        for name, length in lengths.items():
            if length != n:
                raise DataError(
                    f"Column {first!r} has {n} rows but column {name!r} has {length}. "
                    f"Every column needs one entry per row. {remedy}".rstrip()
                )
        if n == 0:
            raise DataError("The data have zero rows. At least one is needed.")
        return n


def cells(name: str, column: Any) -> np.ndarray:
    """The column as an array of whatever it holds. It may share memory with the caller's data."""
    if isinstance(column, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(column), np.array(None), column.data)
    if hasattr(column, "toarray"):
        return column.toarray()
    if _is_a(column, "polars", "Series") or _is_a(column, "pandas", "Series") or is_frame(column):
        return column.to_numpy()
    try:
        values = np.asarray(column)
    except ValueError as error:
        raise DataError(f"Column {name!r} has rows of different lengths.") from error
    if values.dtype.kind in "US":
        # NumPy would turn the numbers of a mixed list into text too.
        return np.asarray(column, dtype=object)
    return values


def declared_levels(column: Any) -> np.ndarray | None:
    """The categories, in order, of a column with a categorical dtype; None for any other."""
    dtype = getattr(column, "dtype", None)
    if _is_a(dtype, "pandas", "CategoricalDtype") or _is_a(dtype, "polars", "Enum"):
        return column.dtype.categories.to_numpy()
    if _is_a(dtype, "polars", "Categorical"):
        return np.array(sorted(column.drop_nulls().unique()), dtype=object)
    return None


def is_missing(cell: Any) -> bool:
    if isinstance(cell, _NUMBER):
        return bool(cell != cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def reads_as_number(cell: Any) -> bool:
    """Whether the cell is a number, or text that spells one."""
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def has_text(values: np.ndarray) -> bool:
    """Whether any of these cells is a string."""
    return values.dtype == object and any(isinstance(cell, str) for cell in values.flat)


def mostly_numbers(values: np.ndarray) -> bool:
    """Whether half these cells or more look like numbers, so that any text is probably a slip."""
    distinct = Counter(cell for cell in values.flat if isinstance(cell, str))
    words = sum(
        count
        for cell, count in distinct.items()
        if not (reads_as_number(cell) or _FORMATTED.fullmatch(cell))
    )
    return 2 * words <= values.size


def refuse(name: str, values: np.ndarray, bad: np.ndarray, why: str) -> None:
    """Raise a DataError that names the first cell where ``bad`` holds, if there is one."""
    if bad.any():
        index = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        cell = values.item(*index)
        what = "a missing value (NaN)" if is_missing(cell) else repr(cell)
        where = f" in row {index[0]}" if index else ""
        entry = f", entry {', '.join(map(str, index[1:]))}" if index[1:] else ""
        raise DataError(f"Column {name!r} has {what}{where}{entry}. {why}")


def refuse_nonfinite(name: str, array: np.ndarray) -> None:
    """Raise a DataError with the column and row of the first NaN or infinity, if there is one."""
    array = np.asarray(array)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        refuse(name, array, ~np.isfinite(array), "Fill in a finite value or remove the row.")


def _where(test: Any, values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(test, values.flat), bool, values.size).reshape(values.shape)


def _unbox(name: str, values: np.ndarray) -> np.ndarray:
    """Turn an array of Python objects into one of numbers."""
    kinds = set(map(type, values.flat))
    if all(issubclass(kind, bool | np.bool_) for kind in kinds):
        return values.astype(bool)
    if all(issubclass(kind, Integral) for kind in kinds) and np.abs(values).max() < 2**63:
        return values.astype(np.int64)
    if all(issubclass(kind, _NUMBER) for kind in kinds):
        return values.astype(np.float64)
    missing = _where(is_missing, values)
    why = "Pass a matrix as one array in a mapping, such as {'X': X, 'y': y}."
    refuse(name, values, _where(is_array, values), why)
    why = "Numbers are needed here: correct the cell, or declare labels with a categorical dtype."
    refuse(name, values, ~missing & ~_where(reads_as_number, values), why)
    why = "That is text: convert the column to numbers."
    refuse(name, values, _where(lambda cell: isinstance(cell, str | bytes), values), why)
    return np.where(missing, np.nan, values).astype(np.float64)


def numbers(name: str, column: Any, *, copy: bool = True) -> np.ndarray:
    """The column as float64, int64 or bool, with NaN where a value is missing."""
    values = cells(name, column)
    if values.dtype.kind in "mM" or isinstance(next(values.flat, None), date | timedelta):
        raise DataError(
            f"Column {name!r} holds dates or durations, which have no one numeric value. "
            "Convert it to a number, such as days since a date of your choice."
        )
    if values.dtype == object:
        return _unbox(name, values)
    if values.dtype.kind == "c" or not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise DataError(f"Column {name!r} has dtype {values.dtype}. Real numbers are needed.")
    whole = values.dtype.kind == "i" or values.dtype.kind == "u" and values.max(initial=0) < 2**63
    dtype = bool if values.dtype == bool else np.int64 if whole else np.float64
    return memory.copied(values, dtype) if copy else values.astype(dtype, copy=False)


def as_if_exact(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The values in this dtype if that changes none of them: 2.0 may become 2, but 2.5 stays."""
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    return cast if np.array_equal(cast, values) else values


def labels(name: str, column: Any) -> np.ndarray:
    """The column as labels of any one type, none of them missing."""
    values = cells(name, column)
    if values.dtype.kind in "mM":
        values = np.where(np.isnat(values), np.array(None), values.astype(str))
    if values.dtype == object:
        refuse(name, values, _where(is_missing, values), "Fill it in or remove the row.")
        if all(isinstance(cell, _NUMBER) for cell in values.flat):
            values = _unbox(name, values)
    refuse_nonfinite(name, values)
    return values


def as_text(values: np.ndarray) -> np.ndarray:
    """Labels as text, which files and other processes can compare. 2.0 is the same label as 2."""
    whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values.tolist())
    return np.fromiter(map(str, whole), object, len(values))


def levels_of(name: str, column: Any) -> np.ndarray:
    """A categorical column's own categories; for any other, its distinct labels, sorted."""
    declared = declared_levels(column)
    if declared is not None:
        return declared
    values = labels(name, column)
    if values.dtype != object:
        return np.unique(values)
    text = _where(lambda cell: isinstance(cell, str), values)
    if text.any() and not text.all():
        odd = text if text.mean() <= 0.5 else ~text
        refuse(name, values, odd, "The column mixes text with other values; use one kind.")
    distinct = sorted(set(values.flat))
    if text.any():
        _refuse_misspelt(name, values, distinct)
    return np.fromiter(distinct, dtype=object)


def _refuse_misspelt(name: str, values: np.ndarray, distinct: list[str]) -> None:
    """Refuse the rarer of two labels that are probably one. Short codes, such as the genotypes
    "AA" and "Aa", may differ by case."""

    def plain(label: str) -> str:
        label = unicodedata.normalize("NFKC", label).strip()
        return label.removesuffix(".").casefold() if len(label) > 3 else label

    spellings = Counter(map(plain, distinct))
    if twins := [label for label in distinct if spellings[plain(label)] > 1]:
        counts = Counter(values.flat)
        odd = min(twins, key=lambda label: (label == label.strip(), counts[label]))
        usual = next(label for label in twins if label != odd and plain(label) == plain(odd))
        why = (
            f"It differs from {usual!r} only by spaces, case, a full stop or the encoding of a "
            "letter. Spell them alike or, if they do differ, give the column a categorical dtype."
        )
        refuse(name, values, values == odd, why)


def codes(name: str, column: Any, levels: np.ndarray) -> np.ndarray:
    """Each label's position in ``levels``. A label that is not among them is an error."""
    values = labels(name, column)
    if values.dtype != object and levels.dtype != object:
        order = np.argsort(levels)
        found = order[np.searchsorted(levels[order], values).clip(max=len(levels) - 1)]
        found = np.where(levels[found] == values, found, -1)
    else:
        position = {level: code for code, level in enumerate(levels)}
        found = np.reshape([position.get(cell, -1) for cell in values.flat], values.shape)
    known = ", ".join(map(repr, levels[:12].tolist())) + ", …" * (len(levels) > 12)
    refuse(name, values, found < 0, f"That level was not seen in fitting; the levels are {known}.")
    return found.astype(np.int64, copy=False)
