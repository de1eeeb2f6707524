"""Follow the parameters and the data through a traced program.

The answers are conservative: what is not recognised counts as nonlinear in all its inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

CONSTANT, AFFINE, EXPONENTIAL, SIGMOID, NONLINEAR = "constant affine exp sigmoid nonlinear".split()
SCALE = "scale"  # the exponential of one affine number, where such numbers are held fixed

_RESHAPING = frozenset(
    "broadcast_in_dim concatenate convert_element_type copy copy_p expand_dims pad reshape rev "
    "select_n slice split squeeze stack transpose unstack".split()
)
_ADDITIVE = frozenset("add add_any cumsum neg reduce_sum sub".split())
_LOOKUPS = frozenset({"gather", "dynamic_slice"})
CALLS = frozenset("closed_call custom_jvp_call custom_vjp_call jit pjit".split())
_FACTORISATIONS = frozenset(
    "cholesky eig eigh geqrf lu qr schur svd triangular_solve tridiagonal_solve".split()
)
_LINKS = {"exp": EXPONENTIAL, "logistic": SIGMOID}


class Flow(NamedTuple):
    """How a value depends on the parameters (``form``) and on which columns it depends.

    ``verbatim`` holds the columns whose entries reach it with no arithmetic on them.
    """

    form: str = CONSTANT
    columns: frozenset[str] = frozenset()
    verbatim: frozenset[str] = frozenset()


def flows(tree: Any) -> list[Flow]:
    return jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Flow))


def constant(tree: Any) -> bool:
    """Whether no flow in ``tree`` depends on the parameters."""
    return all(flow.form == CONSTANT for flow in flows(tree))


@dataclass
class Findings:
    """What a program does on its way. ``Structure`` describes the fields."""

    indices: list[Flow] = field(default_factory=list)
    gathers: bool = False
    factorises: bool = False
    tests_for_nan: frozenset[str] = frozenset()


def follow(
    closed: Any, inputs: Sequence[Flow], found: Findings, hold_scales: bool = False
) -> list[Flow]:
    """The flow of each output. What else is met on the way is added to ``found``."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Sequence[Any]) -> list[Flow]:
        return [Flow() if isinstance(v, Literal) else known.get(v, Flow()) for v in variables]

    for eqn in jaxpr.eqns:
        name, arguments = eqn.primitive.name, read(eqn.invars)
        inner = list(jaxprs_in_params(eqn.params))
        if name in CALLS and len(inner) == 1 and len(inner[0].invars) == len(arguments):
            results = follow(inner[0], arguments, found, hold_scales)
        else:
            columns = frozenset().union(*(a.columns for a in arguments))
            passed = arguments if name in _RESHAPING else []
            verbatim = frozenset().union(*(a.verbatim for a in passed))
            form = _form(name, [a.form for a in arguments])
            if form == AFFINE and not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
                form = NONLINEAR  # rounding
            if hold_scales and form == EXPONENTIAL and eqn.outvars[0].aval.size == 1:
                form = SCALE
            result = Flow(form, columns, verbatim)
            if name in _LOOKUPS:
                found.indices.extend(arguments[1:])
                found.gathers |= name == "gather"
            if name == "ne" and eqn.invars[0] is eqn.invars[1]:
                found.tests_for_nan |= arguments[0].verbatim
            if name in _FACTORISATIONS:
                batched = arguments[0].form != CONSTANT or eqn.invars[0].aval.ndim > 2
                found.factorises |= batched
            for body in inner:
                follow(body, [Flow(NONLINEAR, columns)] * len(body.invars), found)
            results = [result] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _form(name: str, forms: list[str]) -> str:
    varying = [form for form in forms if form != CONSTANT]
    if not varying:
        return CONSTANT
    only_first = all(form == CONSTANT for form in forms[1:])
    if name in _RESHAPING and len(forms) == 1 or name in _LOOKUPS and only_first:
        return forms[0]
    if name == "mul" and varying in ([EXPONENTIAL], [SCALE]):  # as an exposure times a rate
        return varying[0]
    if name == "mul" and sorted(varying) == [AFFINE, SCALE]:
        return AFFINE
    if any(form != AFFINE for form in varying):
        return NONLINEAR
    if name in _LINKS:
        return _LINKS[name]
    linear = (
        name in _ADDITIVE
        or (name in _RESHAPING and not (name == "select_n" and forms[0] != CONSTANT))
        or (name in ("mul", "dot_general") and len(varying) == 1)
        or (name == "div" and only_first)
    )
    return AFFINE if linear else NONLINEAR
