"""The luckiness mixture of online learners, which is itself an online learner."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax

from vovkjax import scores
from vovkjax.display import card, weights_table
from vovkjax.errors import DataError, ModelError
from vovkjax.online import members
from vovkjax.online.aggregator import Aggregator
from vovkjax.online.experts import Experts
from vovkjax.online.guarantees import Unplayed
from vovkjax.online.ledger import Columns, Ledger, Rival
from vovkjax.online.markov import Markov
from vovkjax.online.members import Learner, Terms
from vovkjax.results.mixture import given
from vovkjax.results.pooling import pooled
from vovkjax.results.predictive import Predictive

NOT_SAVED = (
    "A combination holds nothing but its parts and its prior. Save each of its .parts to a file "
    "of its own, load them, and call vj.combine again: the weights will be the same."
)


class CombinedLearners:
    """Learner k has weight ∝ vₖ Ẑₖ, its normaliser. ``vovkjax.combine`` makes one.

    It holds no state of its own. So the parts may have played already, and may be updated one by
    one, as when they take different inputs. They must have played the same rounds when it is used.
    """

    def __init__(
        self, parts: Sequence[Learner], log_prior: np.ndarray, names: tuple[Any, ...] | None
    ) -> None:
        if len(set(map(id, parts))) < len(parts):
            raise ModelError("A learner is listed twice, and would see every round twice.")
        self.parts, self.names, self._log_prior = tuple(parts), names, log_prior
        self._terms()

    @property
    def eta(self) -> float | None:
        return self._terms().eta

    @property
    def weights(self) -> np.ndarray:
        """Each part's weight for the next round."""
        return softmax(self._log_masses())

    @property
    def log_normalizer(self) -> float:
        """log Σ vₖẐₖ, over the rounds played."""
        return float(logsumexp(self._log_masses()))

    def predict(self, *inputs: Any, **options: Any) -> Any:
        """The parts' predictions, pooled. It takes and gives what their ``predict`` does."""
        self._require_same_inputs()
        weights = self.weights
        found: list[Any] = [
            part.predict() if isinstance(part, Markov) else part.predict(*inputs, **options)
            for part in self.parts
        ]
        if isinstance(found[0], Predictive):
            return _pooled(found, weights)
        arrays = _alike([np.asarray(prediction) for prediction in found])
        first = next((part for part in self.parts if isinstance(part, Experts)), None)
        if first is None or self._terms().scores == {scores.log}:
            return np.tensordot(weights, arrays, 1)[()]
        advice, setup, _ = first._read(inputs[0] if inputs else options["advice"], None)
        arrays = arrays[:, None] if advice.single else arrays
        mixed = members.by_game(setup, np.tile(weights, (arrays.shape[1], 1)), arrays)
        return mixed[0] if advice.single else mixed

    def update(self, *inputs: Any) -> None:
        """Give the rounds to every part. If one refuses, they all stay as they were.

        Beside ``Experts``, a ``Markov`` gets the outcomes alone.
        """
        self._require_same_inputs()
        self._ledgers()
        inputs = tuple(list(x) if isinstance(x, Iterator) else x for x in inputs)
        chains = [part for part in self.parts if isinstance(part, Markov)]
        others: list[Any] = [part for part in self.parts if not isinstance(part, Markov)]
        restores = [members.checkpoint(part) for part in others]
        try:
            for chain in chains:
                chain._codes(inputs[-1])
            for part in others:
                part.update(*inputs)
            self._terms()
        except BaseException:
            for restore in restores:
                restore()
            raise
        for chain in chains:
            chain.update(inputs[-1])

    def run(self, *inputs: Any) -> Ledger:
        """For each round: predict, see the outcome, update. Returns the ledger of all rounds."""
        self.update(*inputs)
        return self.ledger

    @property
    def ledger(self) -> Ledger:
        """The mixture's own rounds. A comparator is a part's position or name."""
        ledgers, terms = self._ledgers(), self._terms()
        title, names = f"{len(ledgers)} learners combined", self.names or range(len(ledgers))
        if not len(ledgers[0]):
            empty = dict.fromkeys(("predictions", "losses", "mix_losses"), np.empty(0))
            return Ledger(empty, Unplayed(), title=title)
        seen = _same_outcomes(ledgers)
        eta = terms.eta or 1.0
        mixes = np.stack([ledger.mix_losses for ledger in ledgers], axis=1)
        losses = np.stack([ledger.losses for ledger in ledgers], axis=1)
        # Differences are summed, because the difference of two long sums loses digits.
        shares = np.stack([members.evidence(part) for part in self.parts], axis=1)
        behind = np.cumsum(shares - shares.min(axis=1, keepdims=True), axis=0)
        earlier = np.vstack([np.zeros(len(ledgers)), behind[:-1]])
        logs = log_softmax(self._log_prior - eta * earlier, axis=1)
        predictions = terms.pool(np.exp(logs), _alike([one.predictions for one in ledgers]))
        if terms.scores == {scores.log}:
            own = -logsumexp(logs - losses, axis=1)
        elif terms.losses:
            own = terms.losses(predictions, seen)
        else:
            raise ModelError(
                "The mixture's loss does not follow from what these parts' ledgers hold. Use "
                ".update and .weights, and score each round with .predict(new).score(y, loss)."
            )
        columns = {"predictions": predictions, "losses": own, "weights": np.exp(logs)}
        columns["mix_losses"] = -logsumexp(logs - eta * mixes, axis=1) / eta
        for column in columns.values():
            column.flags.writeable = False
        referee = _Referee(tuple(names), -self._log_prior / eta, mixes, losses, _why_not(ledgers))
        classes = next((one.classes for one in ledgers if one.classes is not None), None)
        return Ledger(columns, referee, title=title, names=tuple(names), classes=classes)

    def save(self, path: Any) -> NoReturn:
        """Refuse, and say how to save the parts, each of which needs its own model to load."""
        raise TypeError(NOT_SAVED)

    def __repr__(self) -> str:
        return f"<{len(self.parts)} learners combined: {', '.join(map(repr, self.parts))}>"

    def _repr_html_(self) -> str:
        title = f"{len(self.parts)} learners combined"
        try:
            table = weights_table(self.weights, self.names)
        except (DataError, ModelError) as error:  # The parts may be updated one by one.
            return card(title, {"no weights": error})
        assert table is not None
        table["part"] = [repr(part)[1:-1] for part in self.parts]
        return card(title, {"eta": self.eta, "rounds": len(self.parts[0].ledger)}, table)

    def _terms(self) -> Terms:
        found = [members.terms(part) for part in self.parts]
        etas = [terms.eta for terms in found if terms.eta]
        if len({terms.scores for terms in found}) > 1 or etas and np.ptp(etas) > 1e-12 * etas[0]:
            raise ModelError(
                f"The parts differ in their loss or in eta ({', '.join(map(str, etas))}), so their "
                "normalisers cannot be compared. Give them the same loss and eta=."
            )
        orders = [list(one) for part in self.parts if (one := part.ledger.classes) is not None]
        for order in orders:
            if order != orders[0] and set(order) == set(orders[0]):
                raise ModelError(
                    f"The parts list their classes as {orders[0]} and as {order}. Give them the "
                    "same order."
                )
        return next((terms for terms in found if terms.losses), found[0])

    def _ledgers(self) -> list[Ledger]:
        ledgers = [part.ledger for part in self.parts]
        if len(set(map(len, ledgers))) > 1:
            raise DataError(
                f"The parts have played {', '.join(str(len(one)) for one in ledgers)} rounds. "
                "Give them all the same rounds."
            )
        return ledgers

    def _log_masses(self) -> np.ndarray:
        self._ledgers()
        totals = np.array([members.evidence(part).sum() for part in self.parts])
        return self._log_prior - (self.eta or 1.0) * totals

    def _require_same_inputs(self) -> None:
        if len({isinstance(part, Aggregator) for part in self.parts}) > 1:
            raise ModelError(
                "An Aggregator takes other inputs than Experts or Markov. Predict with and update "
                "each part itself: the combination's .weights and .ledger follow them."
            )


def _pooled(found: list[Predictive], weights: np.ndarray) -> Predictive:
    """The mixture, unless the parts substitute. Then so must their combination."""
    mixture = pooled(found, weights)
    parts = [one._components for one in found if isinstance(one._components, given.Given)]
    if len(parts) < len(found):
        return mixture
    values = np.stack([part.values for part in parts])
    mixed = parts[0].pool(np.tile(weights, (parts[0].rows, 1)), values)
    single = replace(parts[0], values=mixed)
    return Predictive(single, classes=mixture._labels, encode=mixture._encode, draws=mixture)


def _alike(predictions: list[np.ndarray]) -> np.ndarray:
    """The parts' predictions, stacked. P(y = 1) becomes two probabilities beside a table."""
    most = max(part.ndim for part in predictions)
    tables = any(part.ndim == most and part.shape[-1:] == (2,) for part in predictions)
    parts = [np.stack([1 - p, p], -1) if tables and p.ndim < most else p for p in predictions]
    if len({part.shape for part in parts}) > 1:
        raise ModelError(
            f"The parts' predictions have the shapes {[part.shape for part in predictions]}, so "
            "they cannot be mixed. Give them the same classes, and one round at a time."
        )
    return np.stack(parts)


def _same_outcomes(ledgers: list[Ledger]) -> Columns:
    """The columns of the first, if all hold the same outcomes, with the same masks and scales."""

    def seen(ledger: Ledger) -> np.ndarray:
        outcomes = ledger._columns["outcomes"].reshape(len(ledger), -1)
        counts = np.broadcast_to(ledger._columns.get("counts", 1.0), outcomes.shape)
        return np.stack([np.where(counts != 0, outcomes, 0), counts])

    first, *others = map(seen, ledgers)
    for k, outcomes in enumerate(others, 1):
        if outcomes.shape != first.shape or not np.allclose(outcomes, first, equal_nan=True):
            raise DataError(
                f"Parts 0 and {k} have seen different outcomes, so their normalisers cannot be "
                "compared. Give them the same rounds, with the classes in the same order."
            )
    return ledgers[0]._columns


def _why_not(ledgers: list[Ledger]) -> str | None:
    for k, ledger in enumerate(ledgers):
        if isinstance(why := ledger._loss_bound, str):
            return f"Part {k} has no bound. {why}"
        if not np.isclose(why, ledger.mix_losses.sum(), rtol=1e-9):
            return f"Part {k} can lose more than its mix loss, at its eta."
    return None


@dataclass(frozen=True, eq=False)
class _Referee:
    """The summed mix loss is at most part k's own plus ``costs[k]``, which is −(log vₖ)/η.

    That can fail only where a part's normaliser was corrected. The sum itself is then the bound.
    """

    names: tuple[Any, ...]
    costs: np.ndarray
    mixes: np.ndarray
    losses: np.ndarray
    why_not: str | None

    def loss_bound(self, columns: Columns) -> float | str:
        return self.why_not or float(columns["mix_losses"].sum())

    def rival(self, columns: Columns, comparator: Any) -> Rival:
        if comparator is None or comparator == "best" and "best" not in self.names:
            k = int(self.losses.sum(axis=0).argmin())
        elif comparator in self.names:
            k = self.names.index(comparator)
        elif isinstance(comparator, Integral) and 0 <= int(comparator) < len(self.names):
            k = int(comparator)
        else:
            raise DataError(
                f"Compare with one of the parts {list(self.names)}; got {comparator!r}."
            )
        why = self.why_not or (np.isinf(self.costs[k]) and "The prior gives this part no weight.")
        mixes = np.maximum(
            self.costs[k] + self.mixes[:, k].cumsum(), columns["mix_losses"].cumsum()
        )
        bounds = why or mixes - self.losses[:, k].cumsum()
        return Rival(f"part {self.names[k]}", self.losses[:, k], bounds)
