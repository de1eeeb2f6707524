"""Whom a learner with experts can be compared to, and which theorem holds for each.

An absent expert is taken to have repeated the learner's own prediction. Regret against it thus
counts the rounds in which it was present, and a combination of experts is defined in every round.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from vovkjax.errors import DataError
from vovkjax.models import columns as tables
from vovkjax.online import games
from vovkjax.online.advance import block_length
from vovkjax.online.convex import best_combination
from vovkjax.online.ledger import Columns, Rival
from vovkjax.online.play import Setup, targets
from vovkjax.online.rules import Adaptive, Exponential, MLPoly
from vovkjax.online.settings import ROUNDING, by_name, vector
from vovkjax.target.programs import one_blas_thread


class Unplayed:
    """The referee of a learner that has seen no round."""

    def loss_bound(self, columns: Columns) -> float:
        return 0.0

    def rival(self, columns: Columns, comparator: Any) -> Rival:
        return Rival("any comparator", np.empty(0), np.empty(0))


class ExpertsReferee:
    """The comparators and bounds of one ledger of ``Experts``."""

    def __init__(self, setup: Setup) -> None:
        assert setup.game is not None
        self._setup, self._game = setup, setup.game
        self._prior = setup.rule.prior[:, 0]
        self._names = setup.layout.names or tuple(range(setup.layout.experts))
        self._losses: np.ndarray | None = None

    def loss_bound(self, columns: Columns) -> float | str:
        """Σ g + the most that the losses can exceed it. For ML-Poly, the best expert's bound."""
        if why := self._why_not():
            return why
        if not isinstance(self._setup.rule, MLPoly):
            with np.errstate(all="ignore"):
                return float(columns["mix_losses"].sum() + self._slack(columns).sum())
        *_, (potential, scales) = self._potentials(columns)
        allowed = self._prior > 0
        bounds = np.sqrt(potential[-1] * scales[allowed, -1] / self._prior[allowed])
        return float((self._expert_losses(columns).sum(1)[allowed] + bounds).min())

    def rival(self, columns: Columns, comparator: Any) -> Rival:
        with np.errstate(all="ignore"):
            chosen = self._read(columns, "best" if comparator is None else comparator)
            if chosen.dtype.kind == "f" and np.count_nonzero(chosen) > 1:
                return self._combination(columns, chosen)
            rounds = np.arange(len(columns["losses"]))
            path = np.full(len(rounds), chosen.argmax()) if chosen.dtype.kind == "f" else chosen
            losses = self._expert_losses(columns)[path, rounds]
            if switches := int(np.count_nonzero(np.diff(path))):
                name = f"a sequence of experts with {switches} switch{'es' * (switches > 1)}"
                return Rival(name, losses, self._why_not() or self._path_bounds(columns, path))
            bounds = self._why_not() or self._path_bounds(columns, path)
            return Rival(f"expert {self._names[path[0]]}", losses, bounds, self._only(path[0]))

    def _read(self, columns: Columns, comparator: Any) -> np.ndarray:
        """Weights, as floats, or an expert for each round, as integers."""
        count, rounds = len(self._names), len(columns["losses"])
        if named := by_name(comparator):
            if all(name in self._names for name in named[0]) and vector(named[1]).size:
                given = dict(zip(*named, strict=True))
                comparator = [float(given.get(name, 0)) for name in self._names]
            elif not tables.is_array(comparator):
                raise DataError(f"Weights must be numbers for some of {list(self._names)}.")
        if not tables.is_array(comparator):
            word = comparator if isinstance(comparator, str) else None
            if word == "best" and word not in self._names:
                return self._only(self._expert_losses(columns).sum(1).argmin())
            if word == "convex" and word not in self._names:
                x, y = self._forecasts(columns, slice(None))[:2]
                with one_blas_thread():
                    return best_combination(self._game, x, y)
            return self._only(self._index(comparator))
        cells = tables.cells("comparator", comparator)
        weights = vector(cells)
        mixture = len(weights) == count and weights.min() >= 0 and abs(weights.sum() - 1) < 1e-6
        if cells.shape == (rounds,) and not (mixture and cells.dtype.kind == "f"):
            listed = cells.tolist()
            place = {cell: self._index(cell) for cell in set(listed)}
            return np.array([place[cell] for cell in listed], int)
        if not mixture:
            raise DataError(
                f"A comparator of shape {cells.shape} is neither {count} weights, none negative, "
                f"that sum to 1, nor an expert for each of the {rounds} rounds."
            )
        return weights / weights.sum()

    def _index(self, expert: Any) -> int:
        expert = expert.item() if hasattr(expert, "item") else expert
        if expert in self._names:
            return self._names.index(expert)
        if isinstance(expert, Integral) and 0 <= int(expert) < len(self._names):
            return int(expert)
        raise DataError(
            f"{expert!r} is not an expert. Compare with one of {list(self._names[:30])}, its "
            'position, "best", "convex", weights that sum to 1, or an expert for each round.'
        )

    def _only(self, expert: Any) -> np.ndarray:
        return 1.0 * (np.arange(len(self._names)) == expert)

    def _forecasts(self, columns: Columns, rows: slice) -> tuple[np.ndarray, ...]:
        """The advice, the outcomes and the predictions of some rounds, as a game takes them."""
        x, u = np.ascontiguousarray(columns["advice"][rows].T), columns["predictions"][rows].T
        if u.ndim == 1:
            u = u[None] if len(x) == 1 else np.stack([1 - u, u])
        y = targets(self._setup, columns["outcomes"][rows])
        return np.where(np.isnan(x), u[:, None], x), y, u[:, None]

    def _blocks(self, columns: Columns) -> Iterator[tuple[np.ndarray, ...]]:
        width = block_length(math.prod(columns["advice"].shape[1:]))
        for start in range(0, len(columns["losses"]), width):
            yield self._forecasts(columns, slice(start, start + width))

    def _expert_losses(self, columns: Columns) -> np.ndarray:
        """Experts × rounds."""
        if self._losses is None:
            with np.errstate(all="ignore"):
                losses = np.hstack([self._game.loss(x, y) for x, y, _ in self._blocks(columns)])
            np.copyto(losses, columns["losses"], where=np.isnan(columns["advice"][..., 0].T))
            self._losses = losses
        return self._losses

    def _combination(self, columns: Columns, weights: np.ndarray) -> Rival:
        losses = [
            self._game.loss(games.average(weights[:, None], x), y)[0]
            for x, y, _ in self._blocks(columns)
        ]
        bounds: np.ndarray | str
        if isinstance(self._setup.rule, MLPoly):
            bounds = self._why_not() or self._polynomial_bounds(columns, weights)
        else:
            bounds = (
                f"The rule {self._setup.options.rule!r} competes with single experts, and a "
                "combination of their forecasts can beat them all. Use rule='mlpol'."
            )
        return Rival("a fixed combination", np.concatenate(losses), bounds, weights)

    def _why_not(self) -> str | None:
        """Why no bound holds for any comparator, if so."""
        options, facts, rule = self._setup.options, self._setup.facts, self._setup.rule
        name = options.score.name
        if options.delay:
            return f"The bounds need each outcome before the next round; delay={options.delay}."
        if not self._game.convex:
            return f"The custom loss {name} is not known to be convex or mixable."
        if not isinstance(rule, Exponential):
            sharing = (
                "With share, a bound is known only for 'aggregating' or 'hedge' at a fixed eta."
            )
            return sharing if options.share else None
        hedge = options.rule == "hedge"
        limit = facts.exp_concavity if hedge else facts.mixability
        if limit and rule.eta <= limit * ROUNDING or hedge and facts.high < math.inf:
            return None
        if limit:
            return f"eta={rule.eta:g} is too large: for {name} the bound needs eta ≤ {limit:g}."
        if hedge or isinstance(self._game, games.Square):
            return f"The loss {name} is unbounded here. Give bounds=(low, high)."
        return f"The loss {name} is not mixable at any eta. Use rule='hedge' or 'adahedge'."

    def _slack(self, columns: Columns) -> np.ndarray:
        """The most that each round's loss can exceed its mix loss.

        It is 0 within the limits of mixability, η c²/8 for Hedge on losses of range c by
        Hoeffding's lemma, and the round's own gap for AdaHedge.
        """
        rule, facts, rounds = self._setup.rule, self._setup.facts, len(columns["losses"])
        if isinstance(rule, Exponential):
            mixable = self._setup.options.rule == "aggregating"
            exact = mixable or rule.eta <= (facts.exp_concavity or 0) * ROUNDING
            return np.full(rounds, 0.0 if exact else rule.eta * facts.high**2 / 8)
        if isinstance(rule, Adaptive) and rule.pace:
            return rule.pace / np.sqrt(np.arange(1, rounds + 1)) * facts.high**2 / 8
        hedged = (columns["weights"].T * self._expert_losses(columns)).sum(0)
        return np.maximum(hedged - columns["mix_losses"], 0)

    def _path_bounds(self, columns: Columns, path: np.ndarray) -> np.ndarray | str:
        """(−log of the path's prior)/η, plus the slack. With a falling eta, the latest counts.

        Under fixed share a switch has prior α/M, and staying has at least 1 − α.
        """
        rule, switched = self._setup.rule, np.diff(path) != 0
        if not self._prior[path].all():
            return "The prior gives this comparator no weight."
        if switched.any() and not rule.share:
            return "Only fixed share competes with a sequence that switches. Give share=."
        if isinstance(rule, MLPoly):
            return self._polynomial_bounds(columns, self._only(path[0]))
        cost = np.full(len(path), -math.log(self._prior[path[0]]))
        if rule.share:
            switch = math.log(np.count_nonzero(self._prior) / rule.share)
            cost[1:] += np.where(switched, switch, -math.log1p(-rule.share)).cumsum()
        slack = self._slack(columns).cumsum()
        if isinstance(rule, Exponential):
            return cost / rule.eta + slack
        if rule.pace:
            return cost * np.sqrt(np.arange(1, len(path) + 1)) / rule.pace + slack
        return (cost / rule.log_count + 1) * slack

    def _polynomial_bounds(self, columns: Columns, weights: np.ndarray) -> np.ndarray | str:
        """Regret ≤ Σ qₖRₖ ≤ √(C Σ qₖ²(Sₖ + b)/πₖ), by convexity and then Cauchy–Schwarz."""
        if not self._prior[weights > 0].all():
            return "The prior gives this comparator no weight."
        spread = np.where(weights > 0, weights**2 / self._prior, 0)
        parts = [np.sqrt(c * (spread @ scales)) for c, scales in self._potentials(columns)]
        return np.concatenate(parts)

    def _potentials(self, columns: Columns) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each block, C and S + b after each round, where Σ πₖ(Rₖ)₊²/(Sₖ + b) ≤ C.

        This is the argument of Gaillard, Stoltz and van Erven (2014), on the regrets observed.
        The weights make Σ πₖ(Rₖ)₊rₖ/(Sₖ + b) zero, so a round adds at most Σ πₖrₖ²/(Sₖ + b) to
        the left side. For an expert with Rₖ ≤ 0, the updated S + b may be used.
        """
        regrets = squares = np.zeros((len(self._prior), 1))
        largest, potential = np.zeros(1), 0.0
        for x, y, u in self._blocks(columns):
            with np.errstate(all="ignore"):
                r = (self._game.slope(u, y, np) * (u - x)).sum(0)
                regrets = np.hstack([regrets[:, -1:], r]).cumsum(1)
                squares = np.hstack([squares[:, -1:], r * r]).cumsum(1)
                largest = np.maximum.accumulate(np.append(largest[-1], (r * r).max(0)))
                scales = squares + largest
                used = np.where(regrets[:, :-1] > 0, scales[:, :-1], scales[:, 1:])
                totals = potential + (self._prior @ np.where(used > 0, r * r / used, 0)).cumsum()
            potential = totals[-1]
            yield totals, scales[:, 1:]
