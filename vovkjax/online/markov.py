"""Predict a sequence of symbols by a mixture of Markov chains of every order up to a limit."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from vovkjax import options
from vovkjax.display import card, weights_table
from vovkjax.errors import DataError
from vovkjax.online import checks
from vovkjax.online.advance import advance, block_length, join, select
from vovkjax.online.contexts import Contexts, earlier_counts, paths
from vovkjax.online.games import average
from vovkjax.online.journal import Journal
from vovkjax.online.ledger import Columns, Ledger, Rival
from vovkjax.online.rules import Exponential, Rounds, Scores, mix_loss
from vovkjax.online.settings import distinct


class Markov:
    """Bayes's mixture, under log loss, of the Markov chains of order 0 to ``max_order``.

    With A symbols, each order predicts (count + ½)/(total + A/2) from what followed its context
    before (Krichevsky and Trofimov 1981), and 1/A until it has a whole context. Order k has prior
    weight proportional to 1/((k + 1)(k + 2)). Only the contexts that occur are stored.

    ``alphabet`` lists the symbols, as a string or a sequence, or is their number.

    >>> learner = Markov("ab", max_order=2)
    >>> ledger = learner.run("ab" * 50)
    >>> learner.predict().round(2)
    array([0.99, 0.01])
    """

    def __init__(self, alphabet: Any, max_order: int) -> None:
        if isinstance(alphabet, Integral):
            alphabet = range(options.whole("alphabet", alphabet, 1))
        if isinstance(alphabet, set | frozenset):
            alphabet = sorted(alphabet)
        self.alphabet = distinct("alphabet", alphabet, 1)
        self.max_order = options.whole("max_order", max_order, 0)
        orders = np.arange(self.max_order + 1)
        prior = 1 / ((orders + 1) * (orders + 2))
        self._rule = Exponential((prior / prior.sum())[:, None], None, 1.0)
        self._state = self._rule.start()
        self._contexts = Contexts(len(self.alphabet), self.max_order)
        self._journal = Journal(
            predictions=np.empty((0, len(self.alphabet))),
            losses=np.empty(0),
            weights=np.empty((0, len(orders))),
            outcomes=np.empty(0, int),
        )
        self._ledger: Ledger | None = None

    @property
    def weights(self) -> np.ndarray:
        """The posterior probability of each order, from 0."""
        return self._rule.weigh(self._state, None, np).linear[:, 0]

    @property
    def ledger(self) -> Ledger:
        """The symbols so far. A comparator is an order, and means its best chain in hindsight."""
        if self._ledger is None:
            columns = self._journal.view()
            columns["mix_losses"] = columns["losses"]
            referee = MarkovReferee(
                len(self.alphabet), self._rule.prior[:, 0], int(self.weights.argmax())
            )
            self._ledger = Ledger(
                columns,
                referee,
                title=f"Markov chains up to order {self.max_order}",
                names=tuple(f"order {k}" for k in range(self.max_order + 1)),
                classes=self.alphabet,
            )
        return self._ledger

    def predict(self) -> np.ndarray:
        """The probabilities of the next symbol, in the order of the alphabet."""
        return average(self.weights[:, None], _estimates(self._contexts.upcoming()))[:, 0, 0]

    def update(self, symbols: Any) -> None:
        """Play one symbol, or a sequence. If one is refused, the learner stays as it was."""
        codes = self._codes(symbols)
        self._journal.reserve(len(codes))
        width = block_length(len(self.alphabet) * (self.max_order + 1) // 16 + 1)
        for start in range(0, len(codes), width):
            self._play(codes[start : start + width])

    def run(self, symbols: Any) -> Ledger:
        """For each symbol: predict it, see it, update. Returns the ledger of all symbols."""
        self.update(symbols)
        return self.ledger

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file from which ``vovkjax.load`` goes on exactly. The write is atomic."""
        from vovkjax.online.storage.markov import save

        save(path, self)

    def __repr__(self) -> str:
        size, rounds = len(self.alphabet), len(self._journal)
        return f"<Markov: {size} symbols, orders 0 to {self.max_order}, {rounds} rounds>"

    def _repr_html_(self) -> str:
        shown = ", ".join(map(repr, self.alphabet[:12])) + ", …" * (len(self.alphabet) > 12)
        facts = {"alphabet": shown, "rounds": len(self._journal), "total loss": self.ledger.total}
        return card("Markov", facts, weights_table(self.weights, self.ledger.names))

    def _codes(self, symbols: Any) -> np.ndarray:
        word = isinstance(symbols, str) and len(str(self.alphabet[0])) > 1
        if word or isinstance(symbols, str | bytes | tuple) and symbols in self.alphabet:
            cells = np.fromiter([symbols], object)
        elif isinstance(symbols, str | bytes | list | tuple | Iterator):
            cells = np.fromiter(symbols, object)
        else:
            cells = checks.outcome_cells(symbols).reshape(-1)
        remedy = "Correct it, or add it to the alphabet."
        return checks.class_codes(cells, self.alphabet, len(self._journal), remedy)

    def _play(self, codes: np.ndarray) -> None:
        advice = _estimates(self._contexts.absorb(codes))
        losses = -np.log(advice[codes, :, np.arange(len(codes))].T)
        after = advance(self._rule, None, self._state, Rounds(losses, None, None, None), None)
        weights = self._rule.weigh(select(join(self._state, after), slice(-1)), None, np)
        self._journal.extend(
            len(codes),
            predictions=average(weights.linear, advice)[:, 0].T,
            losses=mix_loss(weights, losses, 1.0, np),
            weights=weights.linear.T,
            outcomes=codes,
        )
        self._state, self._ledger = Scores(after.log_weights[:, -1:].copy()), None


def _estimates(counts: np.ndarray) -> np.ndarray:
    return (counts + 0.5) / (counts.sum(0) + len(counts) / 2)


class MarkovReferee:
    """Regret against the best chain of one order, which is given its first k symbols for free.

    A context seen m times costs at most ((A − 1)/2) log m + log A. Each of the first k symbols
    costs log A, and not knowing the order costs −log of its prior. Over K binary contexts the first
    part is at most (K/2) log(n/K) + K log 2. The default order is the most probable one.
    """

    def __init__(self, size: int, prior: np.ndarray, order: int) -> None:
        self._size, self._prior, self._order = size, prior, order

    def loss_bound(self, columns: Columns) -> float:
        return float(columns["losses"].sum())

    def rival(self, columns: Columns, comparator: Any) -> Rival:
        order, codes = self._read(comparator), columns["outcomes"]
        losses, costs = np.zeros(len(codes)), np.full(len(codes), math.log(self._size))
        if len(codes) > order:
            contexts = paths(codes, order, self._size)
            pairs = np.unique(contexts * self._size + codes[order:], return_inverse=True)[1]
            losses[order:] = np.log(np.bincount(contexts)[contexts] / np.bincount(pairs)[pairs])
            visits = earlier_counts(contexts, np.ones((1, len(contexts)), int))[0]
            again = (self._size - 1) / 2 * np.log1p(1 / np.maximum(visits, 1))
            costs[order:] = np.where(visits > 0, again, costs[order:])
        bounds = costs.cumsum() - math.log(self._prior[order])
        return Rival(f"the best chain of order {order}", losses, bounds)

    def _read(self, comparator: Any) -> int:
        if comparator is None or isinstance(comparator, str) and comparator == "best":
            return self._order
        names = [f"order {k}" for k in range(len(self._prior))]
        if isinstance(comparator, str) and comparator in names:
            return names.index(comparator)
        if isinstance(comparator, Integral) and 0 <= int(comparator) < len(names):
            return int(comparator)
        raise DataError(f"Compare with an order from 0 to {len(names) - 1}; got {comparator!r}.")
