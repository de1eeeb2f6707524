"""What the processes of one job tell each other. All of them must make each of these calls."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from vovkjax.errors import DataError


def _stacked(array: np.ndarray) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    with jax.enable_x64(False):
        return np.asarray(process_allgather(array))


def gather(array: np.ndarray) -> list[np.ndarray]:
    """Each process's array. They may differ in length. They travel as bytes, which no device
    rounds, padded to a power of two, so that few sizes compile."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    sizes = _stacked(np.array([raw.size, len(array)], np.int64).view(np.uint8)).view(np.int64)
    padded = np.zeros(1 << max(int(sizes[:, 0].max()).bit_length(), 10), np.uint8)
    padded[: raw.size] = raw
    return [
        part[:size].view(array.dtype).reshape(length, *array.shape[1:])
        for part, (size, length) in zip(_stacked(padded), sizes, strict=True)
    ]


def joined(array: np.ndarray) -> np.ndarray:
    """The processes' arrays, end to end."""
    return np.concatenate(gather(array))


def texts(text: str) -> list[str]:
    return [part.tobytes().decode() for part in gather(np.frombuffer(text.encode(), np.uint8))]


def checksum(tree: Any) -> int:
    total = 0
    for leaf in jax.tree.leaves(tree):
        total = zlib.crc32(np.asarray(leaf).tobytes(), total)
    return total


def require_in_step(arguments: Any) -> None:
    """Processes that steered apart would sum losses at different points, and say nothing."""
    if len(np.unique(_stacked(np.array(checksum(arguments), np.uint32)))) > 1:
        raise RuntimeError(
            "The processes are no longer computing the same thing. Each must make the same calls "
            "with the same seed and options, on the same kind of machine and the same versions."
        )


def require_same(facts: Mapping[str, Any], remedy: str) -> None:
    """Refuse a job whose processes differ in one of these facts."""
    for name, value in facts.items():
        first, *others = texts(repr(value))
        for process, other in enumerate(others, 1):
            if other != first:
                raise DataError(
                    f"The processes differ in {name}: process 0 has {first:.300}, and process "
                    f"{process} has {other:.300}. {remedy}"
                )


@contextmanager
def together() -> Iterator[None]:
    """An error in one process is raised in all, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        texts(f"{type(error).__name__}: {error}")
        raise
    for process, message in enumerate(texts("")):
        if message:
            raise DataError(f"Process {process} stopped with {message}")
