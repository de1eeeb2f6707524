"""Count what followed each context of each length, in a tree of the contexts that occurred."""

from __future__ import annotations

import numpy as np


class Contexts:
    """A node per context. Its children extend it by one earlier symbol.

    Node 0 is the empty context. Node 1 stands for a context that is unseen or that reaches back
    before the first symbol, and its counts stay zero.
    """

    def __init__(self, size: int, depth: int) -> None:
        self.size, self.depth = size, depth
        self.children: dict[int, int] = {}  # from node × size + symbol
        self.counts = np.zeros((16, size), np.uint32)
        self.recent: list[int] = []  # the last `depth` symbols

    def upcoming(self) -> np.ndarray:
        """The counts for the next symbol, symbols × orders × 1."""
        return self.counts[self._next_nodes(grow=False)].T[..., None]

    def absorb(self, codes: np.ndarray) -> np.ndarray:
        """Count these symbols. Returns the counts before each, symbols × orders × rounds."""
        if len(codes) == 1:
            nodes = self._next_nodes(grow=True)
            self._make_room()
            before = self.counts[nodes].T[..., None]
            self.counts[nodes, codes[0]] += 1
        else:
            before = self._absorb_many(codes)
        self.counts[1] = 0
        latest = self.recent + codes[-self.depth - 1 :].tolist()
        self.recent = latest[max(len(latest) - self.depth, 0) :]
        return before

    def _child(self, key: int) -> int:
        return self.children.setdefault(key, len(self.children) + 2)

    def _next_nodes(self, *, grow: bool) -> list[int]:
        nodes = [0]
        for symbol in reversed(self.recent):
            key = nodes[-1] * self.size + symbol
            nodes.append(self._child(key) if grow else self.children.get(key, 1))
        return nodes + [1] * (self.depth - len(self.recent))

    def _make_room(self) -> None:
        if (needed := len(self.children) + 2) > len(self.counts):
            counts = np.zeros((2 * needed, self.size), self.counts.dtype)
            counts[: len(self.counts)] = self.counts
            self.counts = counts

    def _absorb_many(self, codes: np.ndarray) -> np.ndarray:
        known = len(self.recent)
        symbols = np.append(self.recent, codes).astype(int)
        hits = np.arange(self.size)[:, None] == codes
        before = np.zeros((self.size, self.depth + 1, len(codes)))
        nodes = np.zeros(len(codes), int)
        for order in range(min(self.depth + 1, len(symbols))):
            whole = slice(max(order - known, 0), None)
            if order:
                keys = nodes[whole] * self.size + symbols[max(known - order, 0) : -order]
                found, inverse = np.unique(keys, return_inverse=True)
                nodes[whole] = np.array([self._child(key) for key in found.tolist()])[inverse]
                self._make_room()
            here = nodes[whole]
            before[:, order, whole] = self.counts[here].T + earlier_counts(here, hits[:, whole])
            np.add.at(self.counts, (here, codes[whole]), np.uint32(1))
        return before


def earlier_counts(groups: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """For each column of ``hits``, the sum of the earlier columns in the same group."""
    order = np.argsort(groups, kind="stable")
    ranked = hits[:, order]
    running = ranked.cumsum(1) - ranked
    opens = np.diff(groups[order], prepend=-1) != 0
    counts = np.empty_like(running)
    counts[:, order] = running - running[:, np.flatnonzero(opens)[opens.cumsum() - 1]]
    return counts


def paths(codes: np.ndarray, order: int, size: int) -> np.ndarray:
    """A number for the context of each symbol after the first ``order``. Equal ones are equal."""
    contexts = np.zeros(len(codes) - order, int)
    for lag in range(1, order + 1):
        contexts = np.unique(contexts * size + codes[order - lag : -lag], return_inverse=True)[1]
    return contexts
