"""Traced programs: their identity, their compiled forms, and where they run."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from jax.sharding import Mesh
from threadpoolctl import ThreadpoolController

from vovkjax.target.devices import whole

T = TypeVar("T")
U = TypeVar("U")
_CORES = min(os.cpu_count() or 1, 8)

# These parameters hold derivative rules. They are new closures at every trace.
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})


class Program:
    """A function frozen as it was when traced, with the compiled functions built on it."""

    def __init__(self, fn: Callable[..., Any], *arguments: Any) -> None:
        # The lambda is new each time, which keeps JAX from answering out of its own cache.
        self.jaxpr, self.shapes = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*arguments)
        if self.jaxpr.consts:  # They share memory with NumPy arrays that the user may change.
            own = [c if isinstance(c, jax.Array) else np.array(c) for c in self.jaxpr.consts]
            self.jaxpr = self.jaxpr.replace(consts=own)
        self._inputs = jax.tree.structure(arguments)
        self._outputs = jax.tree.structure(self.shapes)
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.unflatten(
            self._outputs, jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        )

    def compiled(
        self,
        key: Hashable,
        build: Callable[[], Callable[..., Any]],
        mesh: Mesh | None = None,
        *,
        light: bool = False,
    ) -> Any:
        """``jax.jit(build())``, kept for as long as this program is. On a mesh, every device gets
        the whole result. A ``light`` program runs too briefly to repay a full optimisation."""
        if (key, mesh) not in self._compiled:
            options: dict[str, Any] = {"out_shardings": whole(mesh)} if mesh else {}
            if light:
                options["compiler_options"] = {"xla_backend_optimization_level": 1}
            self._compiled.setdefault((key, mesh), jax.jit(build(), **options))
        return self._compiled[key, mesh]

    def fingerprint(self) -> Hashable:
        """Equal for two programs only if they compute the same, constants included."""
        return self._inputs, self._outputs, _describe(self.jaxpr)


def _describe(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        return _describe_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, dict):
        return tuple((k, _describe(v)) for k, v in value.items() if k not in _RULES)
    if isinstance(value, float):
        return repr(value)  # NaN differs from itself
    if hasattr(value, "__array__") and not isinstance(value, type):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        return array.shape, array.dtype, hashlib.sha1(array.tobytes()).digest()
    return value if isinstance(value, Hashable) else repr(value)


def _describe_jaxpr(closed: Any) -> Hashable:
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {v: i for i, v in enumerate(inputs)}

    def atoms(variables: Iterable[Any]) -> Hashable:
        return tuple(
            (v.aval, _describe(v.val)) if isinstance(v, Literal) else numbers[v] for v in variables
        )

    steps = []
    for eqn in jaxpr.eqns:
        steps.append((eqn.primitive, atoms(eqn.invars), _describe(eqn.params)))
        for v in eqn.outvars:
            numbers[v] = len(numbers)
    constants = _describe(getattr(closed, "consts", ()))
    return tuple(v.aval for v in inputs), constants, tuple(steps), atoms(jaxpr.outvars)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_CORES, thread_name_prefix="vovkjax")


def in_parallel(fn: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """``[fn(item) for item in items]`` on threads. An interrupt drops what has not started."""
    items = list(items)
    results: list[Any] = [None] * len(items)
    waiting = deque(range(len(items)))

    def work() -> None:
        try:
            while True:
                try:
                    i = waiting.popleft()
                except IndexError:
                    return
                results[i] = fn(items[i])
        finally:
            waiting.clear()

    # This thread works too: waking another takes as long as many of the items do.
    # The processes of one job must make their calls in the same order, so there it works alone.
    threads = 1 if jax.distributed.is_initialized() else min(len(items), _CORES)
    helpers = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def in_blocks(fn: Callable[..., Any], width: int, *batch: Any) -> Any:
    """Apply ``fn`` to arrays of any length, in blocks of one length so that it compiles once."""
    count = len(batch[0])

    if count == width:
        return fn(*batch)

    def block(start: int) -> Any:
        index = np.minimum(np.arange(start, start + width), count - 1)
        return fn(*(array[index] for array in batch))

    if count < width:
        return jax.tree.map(lambda part: part[:count], block(0))
    blocks = in_parallel(block, range(0, count, width))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[Any]:
    """NumPy's idle BLAS threads spin after each product, on the cores that XLA needs."""
    return _blas().limit(limits=1, user_api="blas")
