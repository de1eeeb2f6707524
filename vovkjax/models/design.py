"""Turn a formula's terms into a design matrix, in the same way for training rows and new ones.

Formulaic takes milliseconds a call and several copies of the data, so a term that is just a numeric
column never goes through it, and a term that is just a categorical one does only in training.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from vovkjax.errors import DataError, ModelError
from vovkjax.models import columns
from vovkjax.models.formula import Term
from vovkjax.models.origin import Coded, kept

Columns = Mapping[str, Any]
Reader = Callable[[Any], Any]


def row_blocks(matrix: np.ndarray) -> list[slice]:
    """Runs of rows that stay in the processor's cache while their columns are visited."""
    step = max(256, 2**16 // max(1, matrix.shape[1]))
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _vector(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim != 1:
        raise DataError(f"Column {name!r} has shape {values.shape}; it needs one value per row.")
    return values


def _read_number(name: str, dtype: Any, column: Any) -> np.ndarray:
    values = _vector(name, columns.numbers(name, column, copy=False))
    columns.refuse_nonfinite(name, values)
    return columns.as_if_exact(values, dtype)


def _read_text(name: str, column: Any) -> Any:
    import pandas as pd

    return pd.Series(_vector(name, columns.labels(name, column)), dtype=object)


def _read_declared(name: str, levels: np.ndarray, ordered: bool, column: Any) -> Any:
    import pandas as pd

    codes = _vector(name, columns.codes(name, column, levels))
    return pd.Categorical.from_codes(codes, levels, ordered=ordered)


def _reader(name: str, column: Any, labelled: bool) -> Reader | None:
    """How to read a categorical training column and its successors; None for a numeric one."""
    levels = columns.declared_levels(column)
    if levels is not None:
        return partial(_read_declared, name, levels, getattr(column.dtype, "ordered", True))
    values = columns.cells(name, column)
    if labelled:
        # Whole numbers get the same labels whether they come as integers or as floats.
        levels = columns.levels_of(name, values)
        if levels.dtype != object:
            return partial(_read_number, name, bool if levels.dtype == bool else np.int64)
    elif columns.has_text(values) and not columns.mostly_numbers(values):
        columns.levels_of(name, values)
    else:
        return None
    return partial(_read_text, name)


def _materialize(spec: Any, frame: Any, scope: Mapping[str, Any], terms: Sequence[Term]) -> Any:
    """Formulaic's matrix, with its silent handling of unknown levels turned into an error."""
    from formulaic.errors import FormulaicError
    from formulaic.materializers import PandasMaterializer

    materializer = PandasMaterializer(frame, context=scope)
    try:
        # What NumPy and formulaic warn of here is raised below, or by the caller, with its row.
        with warnings.catch_warnings(action="ignore"):
            matrix: Any = materializer.get_model_matrix(spec, output="numpy", na_action="ignore")
    except (FormulaicError, TypeError, ValueError) as error:
        raise DataError(
            "The formula cannot be evaluated on these data: each term must give one number per "
            f"row, or one label inside C(...). {error}"
        ) from error
    for factor in (factor for term in terms for factor in term.factors):
        state = matrix.model_spec.encoder_state.get(factor.expr, (None, {}))[1]
        if "categories" in state:
            values = np.asarray(materializer.factor_cache[factor.expr].values.__wrapped__)
            levels = np.fromiter(state["categories"], dtype=object)
            columns.codes(factor.column or factor.expr, values, levels)
    return matrix


@dataclass(frozen=True)
class _Computed:
    """The terms that formulaic evaluates on every call, and training rows to test it on."""

    terms: Sequence[Term]
    spec: Any
    readers: Mapping[str, Reader]
    scope: Mapping[str, Any]
    sample: Any
    expected: np.ndarray
    training: Any

    def __call__(self, data: Columns) -> dict[Term, np.ndarray]:
        if not self._row_by_row:
            raise ModelError(
                f"The terms {', '.join(str(term.source) for term in self.terms)} give a training "
                "row other values when it is taken apart from the rest, so they cannot be applied "
                "to new rows. Use center(), scale() or poly(), which remember the training data, "
                "or compute the column beforehand."
            )
        matrix = self._evaluate(_frame(self.readers, data))
        return {term: matrix[:, self.spec.term_slices[term.source]] for term in self.terms}

    def _evaluate(self, frame: Any) -> np.ndarray:
        return np.asarray(_materialize(self.spec, frame, self.scope, self.terms), np.float64)

    @cached_property
    def _row_by_row(self) -> bool:
        return _agree(self._evaluate(self.sample), self.expected)

    def is_fitted(self, term: Term, inputs: Sequence[str]) -> bool:
        """Whether the term, fitted afresh to some of the rows, gives them other values.

        The lower and the upper half of each input move any centre, scale, knot or extreme. One
        row alone moves a frequency.
        """
        spec = self.spec.subset([term.source])

        def afresh(frame: Any) -> np.ndarray:
            forgetful = spec.update(transform_state={})
            frame = frame.reset_index(drop=True)
            return np.asarray(_materialize(forgetful, frame, self.scope, [term]), np.float64)

        frame = self.training[list(dict.fromkeys(inputs))]
        subsets = [np.arange(1)]
        for name in frame:
            subsets += np.array_split(np.asarray(frame[name].argsort()), min(2, len(frame)))
        try:
            whole = afresh(frame)
            return not all(_agree(afresh(frame.iloc[rows]), whole[rows]) for rows in subsets)
        except DataError:
            return True


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    rounding = 1e-8 * np.abs(expected).max(axis=0, initial=0)
    return bool(np.all(np.abs(found - expected) <= rounding + 1e-12))


def _frame(readers: Mapping[str, Reader], data: Columns) -> Any:
    import pandas as pd

    return pd.DataFrame({name: read(data[name]) for name, read in readers.items()}, copy=False)


@dataclass(frozen=True)
class Design:
    """What was learned from the training rows: levels, contrasts, centres, knots.

    Attributes:
        names: the label of each column of the matrix.
        slices: each term's columns in the matrix.
        inputs: the columns of the data that each term reads.
        lookups: for a term that is one categorical column, its levels and their rows of codes.
        kept: the training columns that cannot be read back from the matrix.
    """

    names: list[str]
    slices: Mapping[Term, slice]
    inputs: Mapping[Term, Sequence[str]]
    lookups: Mapping[Term, tuple[np.ndarray, np.ndarray]]
    computed: _Computed | None
    kept: Mapping[str, np.ndarray | Coded]

    def data(self, matrix: np.ndarray) -> dict[str, np.ndarray]:
        """The other training columns, as views of the training ``matrix``."""
        found = {}
        for term, where in self.slices.items():
            if (name := term.bare_column) and name not in self.kept:
                block = matrix.reshape(len(matrix), -1)[:, where]
                found[name] = block[:, 0] if block.shape[1] == 1 else block
        return found

    def fitted_terms(self) -> list[str]:
        """The terms whose value in one row depends on the other training rows."""
        if self.computed is None:
            return []
        is_fitted = self.computed.is_fitted
        return [str(t.source) for t in self.computed.terms if is_fitted(t, self.inputs[t])]

    def matrix(self, data: Columns, n: int) -> np.ndarray:
        """The n × d float64 matrix of new rows."""
        blocks = self.computed(data) if self.computed else {}
        for term in self.slices.keys() - blocks.keys():
            if not term.is_intercept:
                (name,) = self.inputs[term]
                if term in self.lookups:
                    levels, rows = self.lookups[term]
                    blocks[term] = rows[_vector(name, columns.codes(name, data[name], levels))]
                else:
                    blocks[term] = _numeric_block(name, data[name])
        return self.assemble(blocks, n)

    def assemble(self, blocks: Mapping[Term, np.ndarray], n: int) -> np.ndarray:
        """Copy each term's block into its place, and refuse what is not finite."""
        places = []
        for term, where in self.slices.items():
            block = np.broadcast_to(1.0, (n, 1)) if term.is_intercept else blocks[term]
            if block.shape != (n, where.stop - where.start):
                raise DataError(
                    f"The term {str(term.source)!r} has shape {block.shape}, where "
                    f"{(n, where.stop - where.start)} is needed."
                )
            places.append((where, block))
        matrix, finite = np.empty((n, len(self.names))), True
        for rows in row_blocks(matrix):
            part = matrix[rows]
            for where, block in places:
                part[:, where] = block[rows]
            finite &= bool(np.isfinite(part).all())
        if not finite:
            for name, column in zip(self.names, matrix.T, strict=True):
                columns.refuse_nonfinite(name, column)
        return matrix


def _numeric_block(name: str, column: Any) -> np.ndarray:
    values = columns.numbers(name, column, copy=False)
    return values if values.ndim == 2 else _vector(name, values)[:, None]


def _lookup(term: Term, spec: Any, frame: Any, block: np.ndarray) -> tuple[Any, Any] | None:
    """The levels of a term that is one categorical column, with each one's row of the matrix."""
    factor, *others = term.factors
    state = spec.encoder_state.get(factor.expr, (None, {}))[1]
    if others or factor.column is None or "categories" not in state:
        return None
    levels = np.fromiter(state["categories"], dtype=object)
    seen, first = np.unique(columns.codes("", frame[factor.column], levels), return_index=True)
    return (levels, block[first]) if len(seen) == len(levels) else None


def fit_design(
    inputs: Mapping[Term, Sequence[str]], data: Columns, n: int, scope: Mapping[str, Any]
) -> tuple[Design, np.ndarray]:
    """The design of these terms, each given with the columns it reads, and its training matrix."""
    from formulaic import SimpleFormula

    factors = [factor for term in inputs for factor in term.factors]
    labelled = {name for factor in factors for name in factor.labelled}
    used = dict.fromkeys(name for names in inputs.values() for name in names)
    categorical = {name: _reader(name, data[name], name in labelled) for name in used}
    # Whether x is present decides how x:g is coded, so formulaic must then see both.
    uses = Counter(factor.expr for factor in factors)
    blocks: dict[Term, np.ndarray] = {}
    names: dict[Term, list[str]] = {term: ["Intercept"] for term in inputs if term.is_intercept}
    for term in inputs:
        if (name := term.bare_column) and not categorical[name] and uses[name] == 1:
            blocks[term] = _numeric_block(name, data[name])
            width = blocks[term].shape[1]
            names[term] = [name] if width == 1 else [f"{name}[{j}]" for j in range(width)]

    lookups, computed, held = {}, None, {}
    if rest := [term for term in inputs if term not in names]:
        readers = {
            name: categorical[name] or partial(_read_number, name, _dtype(name, data[name]))
            for term in rest
            for name in inputs[term]
        }
        if not readers:
            raise ModelError(f"The term {str(rest[0].source)!r} uses no column of the data.")
        # The caller's `C = 3` or `scale = 2.0` must not hide the transforms of those names.
        visible = {name: scope[name] for f in factors for name in f.values if name in scope}
        visible |= {
            name: scope[name] for f in factors for name in f.calls if callable(scope.get(name))
        }
        formula = SimpleFormula([term.source for term in inputs if term not in blocks])
        frame = _frame(readers, data)
        result = _materialize(formula, frame, visible, rest)
        spec, matrix = result.model_spec, np.asarray(result, np.float64)
        for term in rest:
            where = spec.term_indices[term.source]
            blocks[term], names[term] = matrix[:, where], [spec.column_names[j] for j in where]
            if len(inputs[term]) == 1 and (found := _lookup(term, spec, frame, blocks[term])):
                lookups[term] = found
        bare = {term.bare_column for term in inputs}
        for name in frame:
            if categorical[name] or name not in bare or frame[name].dtype == bool:
                held[name] = kept(frame[name], data[name], labels=bool(categorical[name]))
        if rest := [term for term in rest if term not in lookups]:
            rows = np.unique(np.linspace(0, n - 1, min(4, (n + 1) // 2)).astype(int))
            sample = frame.iloc[rows].reset_index(drop=True)
            computed = _Computed(rest, spec, readers, visible, sample, matrix[rows], frame)

    labels: list[str] = []
    slices = {}
    for term in inputs:
        slices[term] = slice(len(labels), len(labels) + len(names[term]))
        labels += names[term]
    design = Design(labels, slices, inputs, lookups, computed, held)
    return design, design.assemble(blocks, n)


def _dtype(name: str, column: Any) -> type:
    """Integers are computed with as floats, which neither overflow nor refuse ``x ** -1``."""
    return bool if columns.numbers(name, column, copy=False).dtype == bool else np.float64
