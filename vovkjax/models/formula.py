"""Parse a formula with formulaic, and find out which columns each of its terms reads."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any

from vovkjax.errors import ModelError


@dataclass(frozen=True)
class Factor:
    """One operand of a term: a column's name, or a Python expression.

    Attributes:
        values: the names that it reads, which may be columns or the caller's variables.
        calls: the names that it calls.
        labelled: the names that it marks as categorical, as in ``C(name)``.
        column: the column that it is, where it is just ``name`` or ``C(name, ...)``.
    """

    expr: str
    values: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    labelled: tuple[str, ...] = ()
    column: str | None = None

    @property
    def is_bare(self) -> bool:
        return self.column == self.expr

    def columns(self, available: Collection[Any], scope: Mapping[str, Any]) -> list[str]:
        """The names to read from the data. A bare name is never a variable of the caller's."""
        from formulaic.transforms import TRANSFORMS

        def is_column(name: str) -> bool:
            if name == self.column:
                return True
            spaces = (scope, TRANSFORMS, vars(builtins))
            meanings = [space[name] for space in spaces if name in space]
            if name in available:
                return not any(isinstance(meaning, ModuleType) for meaning in meanings)
            return not meanings

        return [name for name in self.values if is_column(name)]


@dataclass(frozen=True)
class Term:
    """A product of factors. ``source`` is formulaic's own object."""

    source: Any
    factors: tuple[Factor, ...]

    @property
    def is_intercept(self) -> bool:
        return [factor.expr for factor in self.factors] == ["1"]

    @property
    def bare_column(self) -> str | None:
        """The column's name, if the term is nothing more."""
        first, *others = self.factors
        return first.column if first.is_bare and not others else None


def _factor(source: Any) -> Factor:
    expr = source.expr
    if source.eval_method.value == "lookup":
        return Factor(expr, values=(expr,), column=expr)

    # `a b` in backticks is not Python; Q("a b") is, and means the same.
    tree = ast.parse(re.sub(r"`([^`]*)`", lambda m: f"Q({m[1]!r})", expr).strip(), mode="eval").body

    def called(node: ast.AST) -> str | None:
        return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None

    def name_of(node: Any) -> str | None:
        if called(node) == "Q" and node.args:
            return getattr(node.args[0], "value", None)
        return node.id if isinstance(node, ast.Name) else None

    def marked(node: Any) -> str | None:
        return name_of(node.args[0]) if called(node) == "C" and node.args else None

    nodes = list(ast.walk(tree))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    local: set[str | None] = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {name_of(node) for node in nodes if isinstance(getattr(node, "ctx", 0), ast.Store)}
    values = (name_of(node) for node in nodes if node not in functions)
    return Factor(
        expr,
        values=tuple(dict.fromkeys(name for name in values if name and name not in local)),
        calls=tuple(filter(None, map(called, nodes))),
        labelled=tuple(filter(None, map(marked, nodes))),
        column=marked(tree) or name_of(tree),
    )


@lru_cache(maxsize=64)
def parse(formula: str, others: tuple[str, ...] = ()) -> tuple[Term, tuple[Term, ...]]:
    """The outcome and the terms of ``"outcome ~ terms"``. A ``.`` stands for ``others``."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        parsed: Any = Formula(formula, _context={"__formulaic_variables_available__": others})
    except (FormulaicError, SyntaxError) as error:
        raise ModelError(f"The formula {formula!r} cannot be read: {error}") from error
    sides: list[Any] = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, SimpleFormula) for side in sides):
        raise ModelError(
            f"The formula {formula!r} must have the form 'outcome ~ terms', with no '|'. "
            "For group effects, write a NumPyro model."
        )
    left, right = ([Term(t, tuple(map(_factor, t.factors))) for t in side] for side in sides)
    if len(left) != 1 or len(left[0].factors) != 1 or not left[0].factors[0].values:
        raise ModelError(f"The formula {formula!r} needs exactly one outcome to the left of '~'.")
    return left[0], tuple(right)


def parse_expression(text: str, available: Collection[Any]) -> Term:
    """A column's name, or else a Python expression of columns, as a term."""
    is_name = text in available or re.fullmatch(r"[\w ]+", text)
    return parse(f"`{text}` ~ 1" if is_name else f"{{{text}}} ~ 1")[0]
