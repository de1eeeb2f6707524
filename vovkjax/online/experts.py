"""Prediction with expert advice."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from vovkjax.display import card, weights_table
from vovkjax.errors import DataError
from vovkjax.online import checks
from vovkjax.online.advance import block_length, select
from vovkjax.online.advice import Advice, read
from vovkjax.online.custom import Custom
from vovkjax.online.guarantees import ExpertsReferee, Unplayed
from vovkjax.online.journal import Journal
from vovkjax.online.ledger import Ledger
from vovkjax.online.play import (
    NO_WEIGHT,
    Setup,
    forecast,
    known_at,
    new_journal,
    play,
    set_up,
    targets,
)
from vovkjax.online.rules import Exponential
from vovkjax.online.settings import provisional_rule, settle
from vovkjax.scores import Loss


class Experts:
    """Combine forecasts round by round, and do nearly as well as the best expert in hindsight.

    Advice is rounds × experts for points, or for the probability that y = 1. It is rounds ×
    experts × classes for probabilities, and rounds × experts × grid for distribution functions
    under ``"crps"``. NaN means that the expert is absent. A frame or a mapping names the experts.

    Args:
        loss: a name, a score, or a function of ``(distribution, y)`` or ``(forecast, y)``.
        rule: ``"aggregating"`` (Vovk's algorithm, the default for distributions), ``"mlpol"``
            (the default for points, if no eta is given), ``"hedge"`` or ``"adahedge"``.
        eta: the learning rate. By default, the largest that keeps the guarantee.
        prior: a weight per expert, as a list or a mapping from names. It is normalised.
        bounds: ``(low, high)``. Outcomes must lie there, and point advice is clipped to it.
        share: the part of the weight that is spread evenly after each round.
        delay: how many rounds pass before an outcome can be used.
        classes: the labels of the outcomes, in the order of the probabilities.
        grid: where distribution functions are given. By default, evenly across the bounds.

    >>> learner = Experts(loss="log")
    >>> learner.update([0.2, 0.6], 1)
    >>> learner.weights
    array([0.25, 0.75])
    """

    def __init__(
        self,
        *,
        loss: Loss,
        rule: str | None = None,
        eta: float | None = None,
        prior: Any = None,
        bounds: tuple[float, float] | None = None,
        share: float = 0,
        delay: int = 0,
        classes: Sequence[Any] | None = None,
        grid: Sequence[float] | None = None,
    ) -> None:
        self._options = settle(loss, rule, eta, prior, bounds, share, delay, classes, grid)
        self._setup: Setup | None = None
        self._history: Any = None
        self._journal = Journal(predictions=np.empty(0), losses=np.empty(0), mix_losses=np.empty(0))
        self._ledger: Ledger | None = None

    @property
    def rule(self) -> str:
        return self._options.rule

    @property
    def eta(self) -> float | None:
        """The learning rate, or None if the rule has no fixed one."""
        rule = self._setup.rule if self._setup else provisional_rule(self._options)
        return rule.eta if isinstance(rule, Exponential) else None

    @property
    def names(self) -> tuple[Any, ...] | None:
        """The experts' names, in the order of the weights, if the advice or the prior gave any."""
        return self._setup.layout.names if self._setup else self._options.names

    @property
    def weights(self) -> Any:
        """The weights for the next round: an array, or a pandas Series if experts have names."""
        if self._setup is None:
            weights = np.empty(0) if self._options.prior is None else self._options.prior.copy()
        else:
            with np.errstate(all="ignore"):
                state = select(self._history, slice(1))
                weights = self._setup.rule.weigh(state, None, np).linear[:, 0]
        if self.names is None:
            return weights
        import pandas as pd

        return pd.Series(weights, index=list(self.names), name="weight")

    @property
    def ledger(self) -> Ledger:
        """The rounds so far."""
        if self._ledger is None:
            setup, columns = self._setup, self._journal.view()
            title = f"{self.rule} under {self._options.score.name} loss"
            if setup is None:
                columns["weights"] = np.empty((0, len(self.weights)))
                self._ledger = Ledger(columns, Unplayed(), title=title, names=self.names)
            else:
                labels = setup.classes or getattr(setup.game, "grid", None)
                referee = ExpertsReferee(setup)
                self._ledger = Ledger(
                    columns, referee, title=title, names=self.names, classes=labels
                )
        return self._ledger

    def predict(self, advice: Any) -> Any:
        """The forecast from one round's advice, or one forecast for each of the next rounds.

        It has the form of one expert's advice. Predicting learns nothing. With a delay, later rows
        use more of the outcomes given so far, just as ``update`` will when their turn comes.
        """
        first = len(self._journal)
        with np.errstate(all="ignore"):
            given, setup, history = self._read(advice, None)
            blocks = [np.empty((0, given.layout.entries))]
            width = block_length(given.layout.experts * given.layout.entries)
            for start in range(0, len(given.values), width):
                values = given.values[start : start + width]
                x, present = checks.admit(values, given.layout, self._options, first + start)
                states = history
                if delay := self._options.delay:
                    states = known_at(history, min(first, delay) + start, len(values), delay)
                blocks.append(forecast(setup, states, x, present)[1][:, 0].T)
                checks.refuse(np.isnan(blocks[-1][:, 0]), first + start, NO_WEIGHT)
        found = np.concatenate(blocks)
        found = found[:, -1] if given.layout.flat else found
        return found[0] if given.single else found

    def update(self, advice: Any, y: Any) -> None:
        """Play one round, or several. If one is refused, the learner stays as it was."""
        first = len(self._journal)
        try:
            with np.errstate(all="ignore"):
                self._play(advice, y, first)
        except BaseException:
            self._journal.truncate(first)
            raise

    def run(self, advice: Any, y: Any) -> Ledger:
        """For each round: predict, see the outcome, update. Returns the ledger of all rounds."""
        self.update(advice, y)
        return self.ledger

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file from which ``vovkjax.load`` goes on exactly. The write is atomic."""
        from vovkjax.online.storage.experts import save

        save(path, self)

    def __repr__(self) -> str:
        rounds = len(self._journal)
        return f"<Experts: {self.rule} under {self._options.score.name} loss, {rounds} rounds>"

    def _repr_html_(self) -> str:
        facts = {"rule": self.rule, "loss": self._options.score.name, "eta": self.eta}
        played = {"rounds": len(self._journal), "total loss": self.ledger.total}
        return card("Experts", facts | played, weights_table(self.weights, self.names))

    def _read(self, advice: Any, cells: np.ndarray | None) -> tuple[Advice, Setup, Any]:
        setup = self._setup
        try:
            given = read(advice, self._options, setup.layout if setup else None, cells)
        except DataError as error:
            raise DataError(f"From round {len(self._journal)}: {error}") from None
        if setup is None:
            setup = set_up(self._options, given.layout)
            return given, setup, setup.rule.start()
        if given.layout.names != setup.layout.names:
            setup = setup._replace(layout=setup.layout._replace(names=given.layout.names))
        return given, setup, self._history

    def _play(self, advice: Any, y: Any, first: int) -> None:
        checks.require_aligned(advice, y)
        cells = checks.outcome_cells(y)
        if cells.size == 0 and len(advice) == 0:
            return
        given, setup, history = self._read(advice, cells)
        cells, layout, rounds = cells.reshape(-1), setup.layout, len(given.values)
        if len(cells) != rounds:
            raise DataError(
                f"From round {first}, there are {rounds} rounds of advice and {len(cells)} "
                "outcomes. Give one outcome per round."
            )
        if rounds == 0:
            return
        if layout.kind == "classes":
            if setup.classes is None:
                setup = setup._replace(classes=checks.classes_of(y, cells, layout.entries, first))
            remedy = "Correct it, or name the classes with classes=."
            outcomes = checks.class_codes(cells, setup.classes or (), first, remedy)
        else:
            outcomes = checks.real_outcomes(cells, self._options.bounds, first)

        if setup.game is None:
            x = checks.admit(given.values[:1], layout, self._options, first)[0]
            setup = setup._replace(
                game=Custom(self._options.score, x, targets(setup, outcomes[:1]))
            )
        journal = self._journal if self._setup else new_journal(layout)
        history = play(setup, history, given.values, outcomes, journal)
        self._setup, self._history, self._journal, self._ledger = setup, history, journal, None
