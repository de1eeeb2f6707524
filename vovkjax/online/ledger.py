"""The record of an online learner: what it predicted and lost, its regret, and the guarantee."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from vovkjax.display import card

if TYPE_CHECKING:
    import pandas as pd

Columns = Mapping[str, np.ndarray]


class Comparison(NamedTuple):
    """A learner against one comparator, and the bound that holds for that comparator.

    ``regrets`` and ``bounds`` are running totals, with an entry after each round. Where no theorem
    holds, both ``bound`` and ``bounds`` are None, and ``why_no_bound`` says why.
    """

    name: str
    regret: float
    bound: float | None
    why_no_bound: str | None
    losses: np.ndarray
    regrets: np.ndarray
    bounds: np.ndarray | None
    weights: np.ndarray | None

    def __repr__(self) -> str:
        bound = f"no bound: {self.why_no_bound}" if self.bound is None else f"≤ {self.bound:.6g}"
        return f"<Regret against {self.name}: {self.regret:.6g}, {bound}>"


class Rival(NamedTuple):
    """A comparator, as a learner describes it to its ledger."""

    name: str
    losses: np.ndarray  # one per round
    bounds: np.ndarray | str  # on the regret after each round, or the reason why there is none
    weights: np.ndarray | None = None  # of a fixed combination of experts


class Referee(Protocol):
    """What a learner knows about its own guarantee. It must not change as the learner goes on.

    A ledger calls each method only when asked, with its own read-only columns.
    """

    def loss_bound(self, columns: Columns) -> float | str:
        """The most that the summed loss can be, or the reason why no theorem says."""

    def rival(self, columns: Columns, comparator: Any) -> Rival:
        """The comparator's losses and the regret bound for it. None means the default one."""


class Ledger:
    """The rounds that a learner has played. It is a snapshot: later updates do not change it.

    ``predictions``, ``losses``, ``mix_losses`` and ``weights`` are read-only arrays with one entry
    per round. Predictions and weights were formed before that round's outcome was seen. ``names``
    labels the weights, and ``classes`` the last axis of the predictions.
    """

    def __init__(
        self,
        columns: Columns,
        referee: Referee,
        *,
        title: str,
        names: Sequence[Any] | None = None,
        classes: Sequence[Any] | None = None,
    ) -> None:
        self._columns, self._referee, self._title = columns, referee, title
        self.predictions = columns["predictions"]
        self.losses = columns["losses"]
        self.mix_losses = columns["mix_losses"]
        self.weights = columns.get("weights")
        self.names, self.classes = names, classes

    def __len__(self) -> int:
        return len(self.losses)

    @cached_property
    def total(self) -> float:
        """The summed loss. Pairwise summation keeps it accurate over millions of rounds."""
        return float(self.losses.sum())

    @property
    def loss_bound(self) -> float | None:
        """The most that ``total`` can be: −log Ẑ / eta for the Aggregating Algorithm."""
        found = self._loss_bound
        return None if isinstance(found, str) else self._round_up(found, self.total)

    def regret(self, comparator: Any = None) -> float:
        """``total`` less the comparator's loss; by default the best expert's or parameter's."""
        return self.compare(comparator).regret

    @property
    def regret_bound(self) -> float | None:
        """The most that ``regret()`` can be. ``compare`` gives the bound for other comparators."""
        return self._default.bound

    @property
    def why_no_bound(self) -> str | None:
        """Why ``loss_bound`` or ``regret_bound`` is None. None if both hold."""
        found = self._loss_bound
        return found if isinstance(found, str) else self._default.why_no_bound

    def compare(self, comparator: Any = None) -> Comparison:
        """The regret against a comparator, round by round, beside the bound that holds for it."""
        return self._default if comparator is None else self._compare(comparator)

    def to_frame(self) -> pd.DataFrame:
        """One row per round: the prediction, the losses, and any weights."""
        import pandas as pd

        parts = [
            *_spread("prediction", self.predictions, self.classes),
            ("loss", self.losses),
            ("mix_loss", self.mix_losses),
            ("total", np.cumsum(self.losses)),
            *([] if self.weights is None else _spread("weight", self.weights, self.names)),
        ]
        frame = pd.DataFrame({i: values for i, (_, values) in enumerate(parts)})
        return frame.set_axis([name for name, _ in parts], axis=1).rename_axis("round")

    def __repr__(self) -> str:
        facts = ", ".join(f"{name} {value}" for name, value in self._facts()[:3])
        return f"<Ledger of {self._title}: {facts}>"

    def _repr_html_(self) -> str:
        return card(f"Ledger of {self._title}", dict(self._facts()))

    def _facts(self) -> list[tuple[str, str]]:
        """What can be shown without finding a comparator, which may be costly."""
        facts = [("rounds", str(len(self))), ("total loss", f"{self.total:.6g}")]
        if isinstance(self._loss_bound, str):
            return [*facts, ("loss bound", "none"), ("why", self._loss_bound)]
        return [*facts, ("loss bound", f"{self.loss_bound:.6g}")]

    @cached_property
    def _loss_bound(self) -> float | str:
        return self._referee.loss_bound(self._columns)

    @cached_property
    def _default(self) -> Comparison:
        return self._compare(None)

    def _compare(self, comparator: Any) -> Comparison:
        name, losses, bounds, weights = self._referee.rival(self._columns, comparator)
        # Differences are summed, because the difference of two large sums loses digits.
        gaps = self.losses - losses
        regret, regrets = float(gaps.sum()), np.cumsum(gaps)
        if isinstance(bounds, str):
            return Comparison(name, regret, None, bounds, losses, regrets, None, weights)
        bound = self._round_up(bounds[-1], regret) if len(self) else 0.0
        return Comparison(name, regret, bound, None, losses, regrets, bounds, weights)

    def _round_up(self, bound: float, value: float) -> float:
        """Log loss attains its bounds, so rounding alone can put a sum just above one."""
        rounding = 64 * np.finfo(float).eps * (len(self) + np.abs(self.losses).sum())
        return float(value if bound < value <= bound + rounding else bound)


def _spread(
    name: str, values: np.ndarray, labels: Sequence[Any] | None
) -> list[tuple[str, np.ndarray]]:
    """An array with one entry per round, as named columns."""
    if values.ndim == 1:
        return [(name, values)]
    entries = list(np.ndindex(values.shape[1:]))
    if labels is None or len(labels) != len(entries):
        labels = [", ".join(map(str, entry)) for entry in entries]
    return [(f"{name}[{label}]", values[:, *i]) for label, i in zip(labels, entries, strict=True)]
