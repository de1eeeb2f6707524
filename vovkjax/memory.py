"""The one memory budget. ``VOVKJAX_MEMORY`` sets it, in GiB, before the package is imported."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import DTypeLike


def _budget() -> float:
    given = os.environ.get("VOVKJAX_MEMORY", "4")
    if not given.replace(".", "", 1).isdigit() or float(given) < 0.01:
        raise ValueError(f"VOVKJAX_MEMORY must be a number of GiB, 0.01 or more; got {given!r}.")
    return float(given) * 2**30


BUDGET = _budget()
"""Bytes for the largest result that a call may build."""

BLOCK = int(BUDGET) // 256
"""Bytes for one working array. A call holds a few of them on each of its threads."""


def require(size: float, what: str, remedy: str) -> None:
    """Refuse a request for ``size`` bytes that is over the budget."""
    if size > BUDGET:
        raise ValueError(
            f"{what} would take {size / 2**30:.3g} GiB, and the memory budget is "
            f"{BUDGET / 2**30:.3g} GiB. {remedy} Or set the environment variable VOVKJAX_MEMORY "
            "to a larger number of GiB."
        )


def copied(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A copy in C order. On a GPU, one thread would take longer over it than the sampling does."""
    threads = min(values.nbytes >> 24, os.cpu_count() or 1, 8)
    if threads < 2:
        return values.astype(dtype, order="C")
    copy = np.empty(values.shape, dtype)
    with ThreadPoolExecutor(threads) as pool:
        parts = np.array_split(copy, threads), np.array_split(values, threads)
        list(pool.map(partial(np.copyto, casting="unsafe"), *parts))
    return copy
