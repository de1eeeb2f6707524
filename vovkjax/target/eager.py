"""Run a traced program in NumPy, which compiles nothing.

A typical forecast is one matrix product and a link function. XLA takes a tenth of a second to
compile that for each shape, and then runs it no faster than NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from vovkjax.target.flow import CALLS
from vovkjax.target.programs import Program

Operation = Callable[..., Any]

_SAME_NAME = "abs ceil cos exp expm1 floor log log1p sign sin sqrt square tanh".split()
_RENAMED = """add:add add_any:add sub:subtract mul:multiply neg:negative max:maximum min:minimum
pow:power eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal and:bitwise_and
or:bitwise_or not:invert is_finite:isfinite copy:asarray stop_gradient:asarray""".split()
_ELEMENTWISE: dict[str, Operation] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{pair.split(":")[0]: getattr(np, pair.split(":")[1]) for pair in _RENAMED},
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_REDUCTIONS: dict[str, Operation] = {
    "reduce_sum": np.sum,
    "reduce_max": np.max,
    "reduce_min": np.min,
    "reduce_and": np.all,
    "reduce_or": np.any,
}


class _Step(NamedTuple):
    operation: Operation
    inputs: list[int]
    output: int
    last_read: list[int]


class Eager:
    """The steps of a program that its results need.

    Raises:
        NotImplementedError: one of those steps has no counterpart here.
    """

    def __init__(self, program: Program) -> None:
        self._tree = jax.tree.structure(program.shapes)
        self._slots: list[Any] = [None] * len(program.jaxpr.in_avals)
        equations: dict[Hashable, tuple[Any, list[int], list[int]]] = {}
        self._outputs = self._inline(program.jaxpr, range(len(self._slots)), equations)
        needed, self._steps = set(self._outputs), list[_Step]()
        #: The number of entries in each array that the program makes, apart from views.
        self.sizes: list[int] = []
        for eqn, inputs, outputs in reversed(equations.values()):
            if not needed.isdisjoint(outputs):
                step = _Step(_operation(eqn), inputs, outputs[0], [*set(inputs) - needed])
                self._steps.insert(0, step)
                needed.update(inputs)
                if eqn.primitive.name not in _VIEWS:
                    self.sizes.append(eqn.outvars[0].aval.size)

    def _slot(self, value: Any = None) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _inline(self, closed: Any, inputs: Sequence[int], equations: dict[Any, Any]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = [self._slot(value) for value in getattr(closed, "consts", ())]
        slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(variables: Sequence[Any]) -> list[int]:
            found = [self._slot(v.val) if isinstance(v, Literal) else slots[v] for v in variables]
            for slot, v in zip(found, variables, strict=True):
                if self._slots[slot] is not None and isinstance(v.aval.dtype, np.dtype):
                    self._slots[slot] = np.asarray(self._slots[slot], v.aval.dtype)
            return found

        for eqn in jaxpr.eqns:
            if body := _body(eqn):
                outputs = self._inline(body, read(eqn.invars), equations)
            else:
                operands = read(eqn.invars)
                key = _identity(eqn), tuple(operands)
                if key not in equations:
                    equations[key] = eqn, operands, [self._slot() for _ in eqn.outvars]
                outputs = equations[key][2]
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def __call__(self, *arguments: Any) -> Any:
        values = jax.tree.leaves(arguments)
        values += self._slots[len(values) :]
        with np.errstate(all="ignore"):
            for operation, inputs, output, last_read in self._steps:
                values[output] = operation(*[values[i] for i in inputs])
                for i in last_read:
                    values[i] = None
        return jax.tree.unflatten(self._tree, [np.asarray(values[i]) for i in self._outputs])


def eager(program: Program) -> Eager | None:
    """The program in NumPy, kept for as long as it is; None if only XLA can run it."""
    if "eager" not in vars(program):
        try:
            vars(program)["eager"] = Eager(program)
        except NotImplementedError:
            vars(program)["eager"] = None
    return vars(program)["eager"]


def widest(closed: Any, sources: Sequence[frozenset[str]]) -> int:
    """The entries of the largest array that depends on all that the inputs' ``sources`` name."""
    everything, sizes = frozenset().union(*sources), [1]

    def walk(closed: Any, inputs: Sequence[frozenset[str]]) -> list[frozenset[str]]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[Any]) -> list[frozenset[str]]:
            none = frozenset[str]()
            return [none if isinstance(v, Literal) else known.get(v, none) for v in variables]

        for eqn in jaxpr.eqns:
            inputs, body = read(eqn.invars), _body(eqn)
            made = walk(body, inputs) if body else [frozenset().union(*inputs)] * len(eqn.outvars)
            known.update(zip(eqn.outvars, made, strict=True))
            sizes.extend(v.aval.size for v in eqn.outvars if known[v] == everything)
        return read(jaxpr.outvars)

    walk(closed, sources)
    return max(sizes)


def _body(eqn: Any) -> Any:
    """The program that a plain call runs; None for any other step."""
    if eqn.primitive.name in CALLS and len(list(jaxprs_in_params(eqn.params))) == 1:
        return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return None


_VIEWS = frozenset("broadcast_in_dim reshape slice squeeze transpose".split())


def _identity(eqn: Any) -> Hashable:
    """Equal for steps that make the same of the same inputs. NumPyro repeats some."""
    name = eqn.primitive.name
    if name in _ELEMENTWISE or name == "div":
        return name
    if name in ("broadcast_in_dim", "reshape") and eqn.params.get("dimensions") is None:
        before, after = eqn.invars[0].aval, eqn.outvars[0].aval
        if before.size == after.size:
            return after.shape
    return object()


def _operation(eqn: Any) -> Operation:
    name, p = eqn.primitive.name, eqn.params
    avals = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(a.dtype, np.dtype) and a.dtype.kind in "biuf" for a in avals):
        raise NotImplementedError(name)
    shape, dtype, given = avals[-1].shape, avals[-1].dtype, avals[0].dtype
    same_type = all(a.dtype == dtype for a in avals)
    match name:
        case _ if name in _ELEMENTWISE and (same_type or dtype.kind == "b"):
            return _ELEMENTWISE[name]
        case _ if name in _REDUCTIONS and avals[0].size:
            return lambda x: _REDUCTIONS[name](x, p["axes"]).astype(dtype)
        case "div" if dtype.kind == "f":
            return np.divide
        case "rem" if dtype.kind == "f":
            return np.fmod
        case "integer_pow":
            return lambda x: x ** p["y"]
        case "lgamma":
            from scipy.special import gammaln

            return gammaln
        # XLA and NumPy disagree on which integer a NaN or a huge float becomes.
        case "convert_element_type" if given.kind != "f" or dtype.kind in "fb":
            return partial(np.asarray, dtype=dtype)
        case "select_n" if given.kind == "b" and len(eqn.invars) == 3:
            return lambda which, no, yes: np.where(which, yes, no)
        case "reshape" | "squeeze" if name == "squeeze" or p["dimensions"] is None:
            return lambda x: x.reshape(shape)
        case "transpose":
            return lambda x: x.transpose(p["permutation"])
        case "slice":
            steps = p["strides"] or [1] * len(shape)
            where = tuple(map(slice, p["start_indices"], p["limit_indices"], steps))
            return lambda x: x[where]
        case "broadcast_in_dim":
            sizes = dict(zip(p["broadcast_dimensions"], avals[0].shape, strict=True))
            padded = [sizes.get(axis, 1) for axis in range(len(shape))]
            if math.prod(padded) == math.prod(shape):
                return lambda x: x.reshape(shape)
            return lambda x: np.broadcast_to(x.reshape(padded), shape)
        case "iota":
            ones = [-1 if axis == p["dimension"] else 1 for axis in range(len(shape))]
            line = np.arange(shape[p["dimension"]], dtype=dtype).reshape(ones)
            return lambda: np.broadcast_to(line, shape)
        case "concatenate":
            return lambda *parts: np.concatenate(parts, p["dimension"])
        case "pad" if all(min(a, b) >= 0 == gap for a, b, gap in p["padding_config"]):
            ends = zip(p["padding_config"], shape, strict=True)
            return partial(_pad, shape, tuple(slice(a, n - b) for (a, b, _), n in ends))
        case "dot_general" if same_type and len(p["dimension_numbers"][0][0]) == 1:
            return _product(avals[0].shape, avals[1].shape, *p["dimension_numbers"])
    raise NotImplementedError(name)


def _pad(shape: tuple[int, ...], inner: tuple[slice, ...], x: np.ndarray, value: Any) -> np.ndarray:
    padded = np.full_like(x, value, shape=shape)  # which keeps the order of the axes in memory
    padded[inner] = x
    return padded


def _product(left: Sequence[int], right: Sequence[int], summed: Any, shared: Any) -> Operation:
    """``dot_general`` as a stack of matrix products, with no copy. The longest free axis, which
    is that of the draws, comes out contiguous."""
    shapes = [(*left, 1), (*right, 1)]  # The further axis gives a vector a free one.
    free = [
        [k for k in range(len(shape)) if k not in (*summed[side], *shared[side])]
        for side, shape in enumerate(shapes)
    ]
    longest = [max(free[side], key=shapes[side].__getitem__) for side in (0, 1)]
    a, b = sorted((0, 1), key=lambda side: shapes[side][longest[side]])
    others = [[k for k in free[side] if k != longest[side]] for side in (0, 1)]
    order_a = (*shared[a], *others[a], longest[a], *summed[a])
    order_b = (*shared[b], *others[b], *summed[b], longest[b])
    whole, batch = slice(None), len(shared[0])
    spread_a = (whole,) * (batch + len(others[a])) + (None,) * len(others[b])
    spread_b = (whole,) * batch + (None,) * len(others[a])
    found = [(side, k) for side in (a, b) for k in others[side]]
    found += [(a, longest[a]), (b, longest[b])]
    wanted = [(side, k) for side in (0, 1) for k in free[side][:-1]]
    wanted += [(side, free[side][-1]) for side in (0, 1)]
    back = (*range(batch), *(batch + found.index(axis) for axis in wanted))

    def product(*operands: np.ndarray) -> np.ndarray:
        first = operands[a][..., None].transpose(order_a)[spread_a]
        second = operands[b][..., None].transpose(order_b)[spread_b]
        return np.matmul(first, second).transpose(back)[..., 0, 0]

    return product
