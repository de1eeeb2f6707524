"""The log posterior given the rows so far, from the model's program for a single row.

That program is mapped over a buffer of rows, in chunks and only as far as the buffer is filled.
So the model is not traced again as rows arrive, and padding costs no work. The buffer grows
fourfold, which makes the number of compilations logarithmic in the number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from vovkjax.target import views
from vovkjax.target.density import added, summed
from vovkjax.target.devices import fill, precision, put, share_out
from vovkjax.target.programs import Program, in_blocks
from vovkjax.target.rounding import agrees
from vovkjax.target.target import Target

Rows = Mapping[str, np.ndarray]

# The rows in a chunk and in an end, and the points in a block. A CPU's stay in its cache.
_CHUNK, _END, _BLOCK = (32, 8, 1024) if fill() == 1 else (1024, 1024, 4096)
_PROBES = 16
_HARMLESS = 0.02
_FIRST_BUFFER = 2**17  # numbers


def count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def take(rows: Rows, index: Any) -> dict[str, np.ndarray]:
    return {name: column[index] for name, column in rows.items()}


def constants(one: Target) -> dict[str, Array]:
    """The traced arrays that are not rows, on the device."""
    return _constants(one, one.arrays)


def _constants(one: Target, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if name not in one.bound.rows}


class _Operands(NamedTuple):
    """The first ``chunks`` of rows count in full, and ``ends`` shorter ones have ``weights``."""

    rows: dict[str, Array]
    constants: dict[str, Array]
    chunks: Array
    ends: Array
    eta: Array
    offset: Array
    factors: Array
    weights: Array


def _unpacked(constants: Any, rows: Any, counts: Array, numbers: Array) -> _Operands:
    """Numbers travel packed, because every array passed to compiled code takes time."""
    (chunks, ends), (eta, offset, factors) = counts, numbers[:3]
    weights = numbers[3:].reshape(-1, _END)
    return _Operands(rows, constants, chunks, ends, eta, offset, factors, weights)


class _Density(NamedTuple):
    """The counterpart of a Target's ``Density``."""

    program: Program
    operands: _Operands
    mesh: Mesh | None

    def parts(self, z: Array) -> tuple[Array, Array]:
        operands = self.operands
        first = {name: column[:1] for name, column in operands.rows.items()}
        log_base, log_prior, _ = self.program(z, first | operands.constants)
        partly = log_base + operands.factors * (log_prior - log_base)
        log_prior = jnp.where(operands.factors < 1, partly, log_prior)
        total = summed(partial(_over_rows, self.program), z, operands)
        return log_base, log_prior - operands.eta * total

    def shared_out(self, points: Any) -> Any:
        return share_out(points, self.mesh)


def _losses(program: Program, z: Array, operands: _Operands, start: Array, length: int) -> Array:
    rows = {
        name: jax.lax.dynamic_slice_in_dim(column, start, length)[:, None]
        for name, column in operands.rows.items()
    }
    return jax.vmap(lambda row: program(z, row | operands.constants)[2][0])(rows)


def _chunk(program: Program, z: Array, operands: _Operands, index: Array) -> Array:
    """With no weights, XLA fuses the product, the loss and the sum, and is twice as fast."""
    total = _losses(program, z, operands, index * _CHUNK, _CHUNK).sum()
    return total - _CHUNK * operands.offset


def _end(program: Program, z: Array, operands: _Operands, index: Array) -> Array:
    """A few of the rows beyond the whole chunks, which include the last one."""
    losses = _losses(program, z, operands, operands.chunks * _CHUNK + index * _END, _END)
    weights = operands.weights[index]
    return jnp.where(weights > 0, weights * (losses - operands.offset), 0).sum()


def _over_rows(program: Program, through: Any, z: Array, operands: _Operands, zero: Any) -> Any:
    chunk, end = (partial(through(partial(term, program)), z, operands) for term in (_chunk, _end))
    return added([(chunk, operands.chunks), (end, operands.ends)], zero)


@dataclass(frozen=True, eq=False)
class History:
    """prior × exp(−eta · summed loss) over ``rows``.

    Attributes:
        one: the problem on a single row, in the precision to compute in.
        level: a typical value of the log density. Spread over the rows and subtracted there, it
            keeps float32 sums accurate. Compiled code sees the log density less ``shift``.
        last: the weight of the last row.
        factors: the power of the prior's density relative to that of prior draws.
        correction: the part of float32's error that is the same at all typical points.
    """

    one: Target
    rows: Rows
    level: float = 0.0
    last: float = 1.0
    factors: float = 1.0
    correction: float = 0.0

    @property
    def smoothness(self) -> set[str]:
        return self.one.smoothness

    @property
    def _weight(self) -> float:
        return self.one.eta * max(count(self.rows) - 1 + self.last, 0)

    @property
    def _offset(self) -> float:
        return -self.level / self._weight if count(self.rows) > _CHUNK else 0.0

    @property
    def shift(self) -> float:
        return self.correction - self._offset * self._weight

    def batch(self, most: int) -> int:
        return min(most, _BLOCK)

    @cached_property
    def _packed(self) -> tuple[Any, ...]:
        one, n = self.one, count(self.rows)
        numbers = sum(row.size for row in one.bound.rows.values())
        capacity, chunks = (
            max(_FIRST_BUFFER >> numbers.bit_length(), _CHUNK),
            max(n - 1, 0) // _CHUNK,
        )
        while capacity < n:
            capacity *= 4

        def buffer(name: str, filler: np.ndarray) -> np.ndarray:
            dtype = one.dtype if filler.dtype.kind == "f" else filler.dtype
            column = np.zeros((capacity, *filler.shape[1:]), dtype)
            with np.errstate(over="ignore"):
                column[:n] = self.rows[name]
                # A zero weight does not keep a row's overflow out of the gradient.
                column[n : (chunks + 1) * _CHUNK] = self.rows[name][:1] if n else filler
            return column

        rest = n - chunks * _CHUNK
        weights = 1.0 * (np.arange(_CHUNK) < rest)
        weights[rest - 1] *= self.last
        rows = {name: buffer(name, filler) for name, filler in one.bound.rows.items()}
        counts = np.array([chunks, -(-rest // _END)], np.int32)
        scalars: np.ndarray = np.array([one.eta, self._offset, self.factors, *weights], one.dtype)
        with precision(one.dtype):
            fixed = put(_constants(one, one.host_arrays), one.mesh) if one.mesh else constants(one)
            return fixed, *put((rows, counts, scalars), one.mesh)

    def compile(self, fn: Callable[..., Any], *static: Hashable) -> Callable[..., Any]:
        """``fn(density, *static, *arguments)``, compiled, as a function of NumPy arguments."""
        program, mesh = self.one.program(views.density), self.one.mesh
        compiled = program.compiled(
            (History, fn, static),
            lambda: lambda packed, *a: fn(_Density(program, _unpacked(*packed), mesh), *static, *a),
            mesh,
        )
        return partial(self.one.on_mesh, compiled, self._packed)

    def parts(self, z: np.ndarray, width: int = _BLOCK) -> tuple[np.ndarray, np.ndarray]:
        """The log density of prior draws, and the log posterior: −∞ where it is undefined."""
        with np.errstate(over="ignore"):
            both = in_blocks(self.compile(_parts), width, z.astype(self.one.dtype))
        log_base, log_density = both.T.astype(np.float64)
        return log_base, np.where(np.isfinite(log_density), log_density + self.shift, -np.inf)

    def fastest(self, single: Target | None, z: np.ndarray) -> tuple[History, np.ndarray]:
        """This history in float32 if that is accurate at the typical points ``z``, else as it is;
        and the log density at them. ``single`` is ``one`` in float32, if the model allows it."""
        if single is not None:
            rounded = replace(self, one=single)
            values = rounded.parts(z)[1]
            exact = self.parts(z[:_PROBES], _PROBES)[1]
            if agrees(values[:_PROBES], exact):
                error = exact.max() - values[exact.argmax()]
                if abs(error) > _HARMLESS:  # The particles' own densities may be exact.
                    return replace(rounded, correction=error), values + error
                return rounded, values
        return self, self.parts(z)[1]


def _parts(density: _Density, z: Array) -> Array:
    return jnp.stack(jax.vmap(density.parts)(density.shared_out(z)), axis=1)
