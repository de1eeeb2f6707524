"""The log posterior as compiled code sees it: all rows at once, or a block of them at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from vovkjax.target.devices import AXIS, share_out
from vovkjax.target.programs import Program


class Operands(NamedTuple):
    """The traced inputs of a density. New values of the same shape compile nothing.

    ``extents`` has a line for each device that holds rows: its first one's place among all the
    rows, and how many it holds. Any beyond those are padding.
    """

    rows: dict[str, Array]
    constants: dict[str, Array]
    eta: Array
    offsets: Array | None
    extents: Array | None = None

    @property
    def arrays(self) -> dict[str, Array]:
        return self.rows | self.constants


class Density(NamedTuple):
    """The unnormalised log posterior.

    Attributes:
        length: the rows that ``program`` takes, if it takes a block of them.
        by_rows: whether the devices of ``mesh`` divide the rows. Otherwise they divide the points.
    """

    program: Program
    operands: Operands
    length: int | None = None
    mesh: Mesh | None = None
    by_rows: bool = False

    def parts(self, z: Array, weights: Array | None = None) -> tuple[Array, Array]:
        """The log density of prior draws, and the log posterior with its rows weighted."""
        operands = self.operands
        if self.length is None:
            log_base, log_prior, losses = self.program(z, operands.arrays)
            total = _total(losses, operands.offsets, weights)
        else:
            unread = {
                name: jnp.zeros((self.length, *column.shape[1:]), column.dtype)
                for name, column in operands.rows.items()
            }
            log_base, log_prior, _ = self.program(z, unread | operands.constants)
            mesh = self.mesh if self.by_rows else None
            total = summed(
                partial(_blocks, self.program, self.length, mesh), z, (operands, weights)
            )
        return log_base, log_prior - jnp.where(operands.eta > 0, operands.eta * total, 0)

    def __call__(self, z: Array, weights: Array | None = None) -> Array:
        return self.parts(z, weights)[1]

    def shared_out(self, points: Any) -> Any:
        """Arrays with a first axis of points, divided among the devices if the rows are not."""
        return share_out(points, None if self.by_rows else self.mesh)


def _total(losses: Array, offsets: Array | None, weights: Array | None) -> Array:
    losses = losses if offsets is None else losses - offsets
    return (losses if weights is None else jnp.where(weights > 0, weights * losses, 0)).sum()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def summed(over_rows: Callable[..., Any], z: Array, operands: Any) -> Array:
    """A sum over blocks of rows, whose gradient in ``z`` is summed block by block too. Running the
    loop backwards would keep every block's intermediate values.

    ``over_rows(through, z, operands, zero)`` adds ``through(term)`` of each block to ``zero``.
    """
    return over_rows(lambda term: term, z, operands, jnp.zeros((), z.dtype))


@summed.defjvp
def _summed_jvp(over_rows: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Array, Array]:
    z, operands = primals
    zeros = jnp.zeros((), z.dtype), jnp.zeros_like(z)
    value, gradient = over_rows(jax.value_and_grad, z, operands, zeros)
    return value, gradient @ tangents[0]


def added(loops: Iterable[tuple[Callable[[Array], Any], Any]], total: Any) -> Any:
    """``total`` plus ``term(i)`` for each i below ``times``, for each (term, times)."""
    for term, times in loops:
        total = jax.lax.fori_loop(
            0, times, lambda i, so_far, term=term: jax.tree.map(jnp.add, so_far, term(i)), total
        )
    return total


def _blocks(
    program: Program,
    length: int,
    mesh: Mesh | None,
    through: Callable[..., Any],
    z: Array,
    given: tuple[Operands, Array | None],
    zero: Any,
) -> Any:
    """The whole blocks have no mask, which would keep XLA from fusing the loss with its sum. The
    last block overlaps them, and masks the rows that they have counted."""

    def on_one_device(z: Array, operands: Operands, weights: Array | None, zero: Any) -> Any:
        assert operands.extents is not None
        first, count = operands.extents[0]
        whole = (count - 1) // length

        def term(z: Array, index: Array, last: bool) -> Array:
            start = jnp.maximum(count - length, 0) if last else index * length
            cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
            rows, offsets = jax.tree.map(cut, (operands.rows, operands.offsets))
            places = start + jnp.arange(length)
            shares = None if weights is None else jnp.take(weights, first + places, mode="clip")
            if last:
                counted = (places >= whole * length) & (places < count)
                shares = jnp.where(counted, 1 if shares is None else shares, 0)
            return _total(program(z, rows | operands.constants)[2], offsets, shares)

        body, end = (through(partial(term, last=last)) for last in (False, True))
        total = added([(partial(body, z), whole)], jax.tree.map(jnp.add, zero, end(z, 0)))
        return total if mesh is None else jax.lax.psum(total, AXIS)

    if mesh is None:
        return on_one_device(z, *given, zero)
    each, part = PartitionSpec(), PartitionSpec(AXIS)
    layout: Any = (each, Operands(*(part, each, each, part, part)), each, each)  # type: ignore
    spread = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=layout, out_specs=each, check_vma=False
    )
    return spread(z, *given, zero)
