"""How many rows that do not interact are divided: into blocks, among devices and processes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vovkjax.target import peers
from vovkjax.target.devices import divided, put
from vovkjax.target.structure import Structure


@dataclass(frozen=True, eq=False)
class Layout:
    """The rows of all processes count as one table, in the order of the processes.

    Attributes:
        block: the model's structure on one block of rows.
        counts: the rows that each process holds. There is one count if each has them all.
        by_rows: whether the devices of a mesh divide the rows.
        groups: where the model has groups, the code of each row in the whole table.
    """

    block: Structure
    counts: tuple[int, ...]
    by_rows: bool
    groups: np.ndarray | None

    @property
    def length(self) -> int:
        return self.block.terms

    @property
    def scattered(self) -> bool:
        """Whether other processes hold some of the rows."""
        return len(self.counts) > 1

    @property
    def own(self) -> slice:
        """This process's rows in the whole table."""
        process = jax.process_index() if self.scattered else 0
        return slice(sum(self.counts[:process]), sum(self.counts[: process + 1]))

    def rows_at(self, rows: Mapping[str, np.ndarray], index: np.ndarray) -> dict[str, np.ndarray]:
        """Rows of the whole table, from whichever processes hold them."""
        owners = np.searchsorted(np.cumsum(self.counts), index, side="right")
        mine = index[owners == jax.process_index()] - self.own.start
        order = np.argsort(np.argsort(owners, kind="stable"))
        return {name: peers.joined(rows[name][mine])[order] for name in sorted(rows)}

    def extents(self, mesh: Mesh | None) -> np.ndarray:
        """Each device's first row and number of rows, as this process's part of an array."""
        devices = len(mesh.local_devices) if mesh and self.by_rows else 1
        edges = np.linspace(self.own.start, self.own.stop, devices + 1).round().astype(np.int32)
        return np.column_stack([edges[:-1], np.diff(edges)])

    def divide(self, columns: Any, mesh: Mesh) -> Any:
        """Put a part of this process's rows on each of its devices. The first row pads the parts to
        one length, since a zero weight would not keep an overflow out of the gradient."""
        devices = mesh.local_devices
        size = max(-(-max(self.counts) // len(devices)), self.length)

        def placed(column: np.ndarray) -> jax.Array:
            parts = []
            for device, (first, count) in zip(devices, self.extents(mesh), strict=True):
                part = column[first - self.own.start :][:count]
                padding = np.broadcast_to(column[:1], (size - count, *column.shape[1:]))
                parts.append(jax.device_put(np.concatenate([part, padding]), device))
            shape = (size * mesh.size, *column.shape[1:])
            return jax.make_array_from_single_device_arrays(shape, divided(mesh), parts)

        return jax.tree.map(placed, columns)


def place_arrays(
    arrays: Mapping[str, np.ndarray], rows: Collection[str], layout: Layout | None, mesh: Mesh
) -> dict[str, jax.Array]:
    """The ``rows`` divided among the devices if the layout says so, and the rest on each."""
    if not (layout and layout.by_rows):
        return put(dict(arrays), mesh)
    rest = put({name: array for name, array in arrays.items() if name not in rows}, mesh)
    return rest | layout.divide({name: arrays[name] for name in rows}, mesh)


def place_offsets(offsets: np.ndarray | None, layout: Layout | None, mesh: Mesh | None) -> Any:
    """The offsets of all the rows, placed beside those rows, and the extents."""
    if not (layout and layout.by_rows and mesh):
        return put((offsets, layout.extents(None) if layout else None), mesh)
    extents = jax.make_array_from_process_local_data(divided(mesh), layout.extents(mesh))
    return None if offsets is None else layout.divide(offsets[layout.own], mesh), extents
