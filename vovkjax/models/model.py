"""A NumPyro model with its options, and how it is joined to data."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpyro.primitives import Messenger

from vovkjax.errors import DataError, ModelError
from vovkjax.models.bound import Bound
from vovkjax.models.columns import (
    Table,
    as_if_exact,
    cells,
    codes,
    declared_levels,
    has_text,
    is_array,
    levels_of,
    numbers,
    refuse_nonfinite,
)
from vovkjax.models.origin import Coded, Origin

__all__ = ["Model", "as_model", "refuse_nonfinite"]

_NOT_ROWS = "Pass an array that is not one entry per row as vj.Model(fn, constants={...})."


class Model:
    """All that describes a problem, apart from its data and its loss.

    Args:
        fn: a NumPyro model. It is called with the columns that it names, as keyword arguments.
        constants: further arguments that are not rows, such as knots or a prior covariance.
        factors: whether the model's ``numpyro.factor`` sites are part of the ``"prior"`` or of
            the ``"loss"``. A model that has such a site must say.
        groups: the column that names each row's independent unit.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        constants: Mapping[str, Any] | None = None,
        factors: Literal["prior", "loss"] | None = None,
        groups: str | None = None,
    ) -> None:
        if not callable(fn):
            raise ModelError(
                "A model is a NumPyro function, a vj.Model or vj.glm(formula, family); "
                f"got {type(fn).__name__}."
            )
        if factors not in (None, "prior", "loss"):
            raise ModelError(f"factors must be 'prior' or 'loss'; got {factors!r}.")
        if groups is not None and not isinstance(groups, str):
            raise ModelError(f"groups must be the name of a column; got {type(groups).__name__}.")
        self.fn = fn
        self.constants = dict(constants or {})
        self.factors = factors
        self.groups = groups
        self._arguments = _arguments(fn)
        for name in self.constants:
            if name not in self._arguments.named and not self._arguments.open_ended:
                raise ModelError(f"constants has {name!r}, but the model takes no such argument.")

    def bind(self, data: Any) -> Bound:
        """Join the model to a frame or mapping, copying the columns that it uses."""
        table = Table(data)
        given = {name: table[name] for name in self._arguments.select(table, self.constants)}
        static = {name: _plain(value) for name, value in given.items() if not is_array(value)}
        levels = {
            name: found
            for name, value in given.items()
            if (found := declared_levels(value)) is not None and has_text(found)
        }
        rows = {name: _read(name, given[name], levels) for name in given if name not in static}
        if rows:
            table.height(rows, _NOT_ROWS)
        encoder = _Encoder(
            layout={name: (row.dtype, row.shape[1:]) for name, row in rows.items()},
            levels=levels,
            static=dict(static),
            unused=self._arguments.named.keys()
            - {*given, *self.constants, *self._arguments.preset},
        )
        constants = {}
        for name, value in self.constants.items():
            if _is_numeric_array(name, value):
                constants[name] = numbers(name, value)
            else:
                static[name] = _plain(value)
        return Bound(
            fn=self.fn,
            rows=rows,
            constants=constants,
            static=static,
            encode=encoder.rows,
            encode_outcome=encoder.outcome,
            factors=self.factors,
            groups=self._units(table, rows),
            classes=levels,
            origin=Origin(self._description, encoder.data),
        )

    @property
    def _description(self) -> dict[str, Any]:
        """What a file records of the model."""
        inner = _without_handlers(self.fn)
        name = getattr(getattr(inner, "func", inner), "__name__", type(inner).__name__)
        return {"function": name, "factors": self.factors, "groups": self.groups}

    def _units(self, table: Table, rows: Mapping[str, Any]) -> np.ndarray | None:
        """Each row's group as a code from 0, with no code left unused."""
        if self.groups is None:
            return None
        column = table[self.groups]
        units = codes(self.groups, column, levels_of(self.groups, column))
        if units.ndim != 1:
            raise DataError(f"The groups column {self.groups!r} needs one label per row.")
        table.height({**rows, self.groups: units})
        return np.unique(units, return_inverse=True)[1]


def as_model(model: Model | Callable[..., Any]) -> Model:
    """A bare NumPyro function means ``Model(fn)``."""
    return model if isinstance(model, Model) else Model(model)


@dataclass(frozen=True)
class _Arguments:
    """What a model function takes. ``named`` maps each argument to whether it is required."""

    named: Mapping[str, bool]
    _: KW_ONLY
    preset: frozenset[str]
    open_ended: bool

    def select(self, table: Table, constants: Collection[str]) -> list[str]:
        """The names to take from the data, in an order that does not depend on the data's."""
        names = [name for name, required in self.named.items() if required or name in table.names]
        if self.open_ended:
            names += sorted(n for n in table.names if isinstance(n, str) and n not in self.named)
        return [name for name in names if name not in constants and name not in self.preset]


def _without_handlers(fn: Any) -> Any:
    """A handler used as a decorator hides the signature of the function inside it."""
    if isinstance(fn, Messenger):
        return _without_handlers(fn.fn)
    if isinstance(fn, partial):
        return partial(_without_handlers(fn.func), *fn.args, **fn.keywords)
    return fn


def _arguments(fn: Callable[..., Any]) -> _Arguments:
    inner = _without_handlers(fn)
    parameters = inspect.signature(inner).parameters.values()
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY and p.default is p.empty:
            raise ModelError(f"Data are passed by name, so {p.name!r} cannot be positional-only.")
    by_name = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return _Arguments(
        {p.name: p.default is p.empty for p in by_name},
        preset=frozenset(inner.keywords if isinstance(inner, partial) else ()),
        open_ended=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def _plain(value: Any) -> Any:
    """NumPy and JAX scalars as Python's, which have no precision of their own."""
    return value.item() if getattr(value, "shape", None) == () else value


def _is_numeric_array(name: str, constant: Any) -> bool:
    """Tuples, which may be shapes, and lists of anything but numbers stay Python values."""
    if isinstance(constant, list):
        return cells(name, constant).dtype != object
    return is_array(constant) and not isinstance(constant, tuple | range)


def _read(name: str, column: Any, levels: Mapping[str, np.ndarray]) -> np.ndarray:
    return codes(name, column, levels[name]) if name in levels else numbers(name, column)


@dataclass(frozen=True)
class _Encoder:
    """Reads new data as the training data were read."""

    layout: Mapping[str, tuple[np.dtype, tuple[int, ...]]]
    levels: Mapping[str, np.ndarray]
    static: Mapping[str, Any]
    unused: Collection[str]

    def rows(self, new: Any, needed: Collection[str]) -> tuple[dict[str, np.ndarray], int]:
        table = Table(new)
        for name in self.unused:
            if name in table.names and table[name] is not None:
                raise DataError(
                    f"The model takes {name!r}, but was fitted without it, so it would be ignored. "
                    "Give it in fitting too, or leave it out here."
                )
        for name, fitted in self.static.items():
            if name in table.names and isinstance(fitted, int | float | str):
                value = _plain(table[name])
                if is_array(value) or value != fitted:
                    raise DataError(
                        f"{name!r} was {fitted!r} in fitting, and a scalar cannot change "
                        "afterwards. Make it a column, or take it from an array's shape."
                    )
        rows = {name: self._column(name, table[name]) for name in self.layout if name in needed}
        return rows, table.height(rows)

    def data(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The data that would be read as these rows."""
        found: dict[str, Any] = {k: as_if_exact(rows[k], v[0]) for k, v in self.layout.items()}
        coded = {k: Coded.of(found[k], levels, False) for k, levels in self.levels.items()}
        return {**found, **coded, **self.static}

    def _column(self, name: str, column: Any) -> np.ndarray:
        dtype, shape = self.layout[name]
        values = _read(name, column, self.levels)
        if values.ndim == 0 or (len(values) and values.shape[1:] != shape):
            raise DataError(
                f"Column {name!r} has shape {values.shape}, but was fitted with shape "
                f"({', '.join(['rows', *map(str, shape)])}). A single row keeps its first axis."
            )
        refuse_nonfinite(name, values)
        return as_if_exact(values, dtype)

    def outcome(self, site: str, y: Any) -> np.ndarray:
        values = cells(site, y)
        if has_text(values):
            # A site need not share its column's name; then the labels show which column it is.
            matches = [v for v in self.levels.values() if set(values.flat) <= set(v)]
            levels = self.levels.get(site, matches[0] if len(matches) == 1 else None)
            if levels is not None:
                return codes(site, values, levels)
        values = numbers(site, values)
        refuse_nonfinite(site, values)
        return values
