"""Where compiled programs run: the device that JAX offers, or those of a mesh."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vovkjax.options import generator
from vovkjax.target import peers

AXIS = "devices"
_TURN = threading.Lock()  # Two programs with collectives would each wait for the other's devices.


def platform() -> str:
    return jax.default_backend()


def fill() -> int:
    """How many times the work of a CPU core it takes to keep the device busy."""
    return 1 if platform() == "cpu" else 16


def host() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def _off_device(dtype: type) -> bool:
    return dtype is np.float64 and platform() == "tpu"


@contextmanager
def precision(dtype: type, *, on_host: bool = False) -> Iterator[None]:
    """Compute in ``dtype`` in this thread, with matrix products at full precision. A TPU has no
    float64, so that work goes to its host."""
    place = jax.default_device(host()) if on_host or _off_device(dtype) else nullcontext()
    with jax.enable_x64(dtype is np.float64), jax.default_matmul_precision("highest"), place:
        yield


@dataclass(frozen=True)
class Devices:
    """The devices of a user's mesh, in the order of their processes."""

    members: tuple[jax.Device, ...]

    @classmethod
    def of(cls, mesh: Any) -> Devices | None:
        """From a ``jax.sharding.Mesh`` of any shape, or a list of devices."""
        if mesh is None:
            return None
        members = np.ravel(np.array(mesh.devices if isinstance(mesh, Mesh) else mesh, object))
        if not len(members) or not all(isinstance(member, jax.Device) for member in members):
            raise ValueError(
                "mesh must be a jax.sharding.Mesh or a list of devices, such as jax.devices(); "
                f"got {mesh!r}."
            )
        counts = Counter(member.process_index for member in set(members))
        whole = len(counts) == jax.process_count() and len(set(counts.values())) == 1
        if not (whole or counts.keys() == {jax.process_index()}):
            raise ValueError(
                "mesh must hold this process's devices alone, or equally many of every process; "
                f"it holds, by process, {dict(sorted(counts.items()))}."
            )
        return cls(tuple(sorted(set(members), key=lambda d: (d.process_index, d.id))))

    @property
    def several_processes(self) -> bool:
        return self.members[0].process_index != self.members[-1].process_index

    @property
    def local(self) -> Devices:
        return Devices(tuple(d for d in self.members if d.process_index == jax.process_index()))

    def mesh(self, dtype: type) -> Mesh:
        members = self.members
        if _off_device(dtype):
            hosts = {device.process_index: device for device in jax.devices("cpu")[::-1]}
            members = tuple(hosts[k] for k in sorted({d.process_index for d in members}))
        return Mesh(np.array(members), (AXIS,))

    @contextmanager
    def turn(self, arguments: Any) -> Iterator[None]:
        """Hold the devices for one call, whose ``arguments`` every process must agree on."""
        with _TURN:
            if self.several_processes:
                peers.require_in_step(arguments)
            yield


def whole(mesh: Mesh) -> NamedSharding:
    """A copy on each device."""
    return NamedSharding(mesh, PartitionSpec())


def divided(mesh: Mesh) -> NamedSharding:
    """A part of the first axis on each device."""
    return NamedSharding(mesh, PartitionSpec(AXIS))


def put(tree: Any, mesh: Mesh | None) -> Any:
    """Arrays on the default device, or on every device of the mesh."""
    if mesh is None:
        return jax.device_put(tree)

    def copied(leaf: Any) -> jax.Array:
        leaf = np.asarray(leaf)
        return jax.make_array_from_callback(leaf.shape, whole(mesh), leaf.__getitem__)

    return jax.tree.map(copied, tree)


def share_out(points: Any, mesh: Mesh | None) -> Any:
    """In compiled code, give each device of the mesh a part of the points."""
    return points if mesh is None else jax.lax.with_sharding_constraint(points, divided(mesh))


def devices_and_generator(mesh: Any, seed: Any) -> tuple[Devices | None, np.random.Generator]:
    """From a call's options. Processes that were given no seed still need the same one."""
    devices = Devices.of(mesh)
    if seed is None and devices and devices.several_processes:
        seed = int(peers.joined(generator(None).integers(2**63, size=1))[0])
    return devices, generator(seed)
