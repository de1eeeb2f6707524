"""Per-round columns that grow in amortised constant time, and can be viewed without a copy."""

from __future__ import annotations

from typing import Any

import numpy as np


class Journal:
    """Named arrays with one entry per round. A round that has been shown is never rewritten.

    ``Journal(losses=np.empty(0), weights=np.empty((0, 3)))`` fixes each column's dtype and shape
    by an array of the rounds so far.
    """

    def __init__(self, **columns: np.ndarray) -> None:
        self._buffers = {name: np.array(column) for name, column in columns.items()}
        self._capacity = self._length = len(next(iter(self._buffers.values())))

    def __len__(self) -> int:
        return self._length

    def reserve(self, rounds: int) -> None:
        """Make room for this many more rounds, at least doubling the buffers if they must grow."""
        if self._length + rounds > self._capacity:
            capacity = max(self._length + rounds, 2 * self._capacity, 16)
            for name, old in self._buffers.items():
                new = np.empty((capacity, *old.shape[1:]), old.dtype)
                new[: self._length] = old[: self._length]
                self._buffers[name] = new
            self._capacity = capacity

    def extend(self, rounds: int, **entries: Any) -> None:
        """Append rounds. Each column gets an array that broadcasts to rounds × its own shape."""
        self.reserve(rounds)
        end = self._length + rounds
        for name, buffer in self._buffers.items():
            buffer[self._length : end] = entries[name]
        self._length = end

    def truncate(self, length: int) -> None:
        """Take back the rounds of a refused call. No view may have been taken of them."""
        self._length = min(length, self._length)

    def view(self) -> dict[str, np.ndarray]:
        """The rounds so far, read-only. Later rounds do not change them."""
        columns = {name: buffer[: self._length] for name, buffer in self._buffers.items()}
        for column in columns.values():
            column.flags.writeable = False
        return columns
