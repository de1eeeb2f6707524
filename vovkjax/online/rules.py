"""How experts are weighed. Each rule is one pure step, for NumPy and for a compiled scan.

Every array ends in an axis of rounds. It has length 1 in a step, and any length in ``weigh``,
which thus serves many states at once. ``xp`` is NumPy or ``jax.numpy``.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vovkjax.online.games import Game, average

# exp(−500) is nothing beside 1, and an exp that underflows is several times slower.
_FLOOR = -500.0


class Rounds(NamedTuple):
    """What a rule may learn from. An absent expert's entries are copies of a present one's."""

    losses: Any  # experts × rounds, less each round's least
    present: Any  # experts × rounds, or None if all are
    advice: Any
    outcomes: Any


class Weights(NamedTuple):
    """Weights that sum to 1 over the experts present, and their logs, which do not underflow."""

    linear: Any
    log: Any


def normalise(scores: Any, xp: Any) -> Weights:
    """The weights proportional to exp(scores)."""
    scores = scores - scores.max(0)
    raised = xp.exp(xp.maximum(scores, _FLOOR)) * (scores > _FLOOR)
    total = raised.sum(0)
    return Weights(raised / total, scores - xp.log(total))


def log_sum_exp(scores: Any, xp: Any) -> Any:
    top = scores.max(0)
    return top + xp.log(xp.exp(xp.maximum(scores - top, _FLOOR)).sum(0))


def mix_loss(weights: Weights, losses: Any, eta: float, xp: Any) -> Any:
    """g = −(1/η) log Σ wₖ exp(−η ℓₖ)."""
    return -log_sum_exp(weights.log - eta * losses, xp) / eta


def _if_present(present: Any, values: Any, otherwise: Any, xp: Any) -> Any:
    return values if present is None else xp.where(present, values, otherwise)


def _shared(weights: Any, share: float, prior: Any) -> Any:
    """(1 − α)w + α/M over the M experts that the prior allows (Herbster and Warmuth 1998)."""
    allowed = prior > 0
    return (1 - share) * weights + share * allowed / allowed.sum()


class Scores(NamedTuple):
    log_weights: Any  # up to a constant


class Exponential(NamedTuple):
    """wₖ ∝ πₖ exp(−η Lₖ), where an absent expert is charged the mix loss (Vovk 1990)."""

    prior: Any
    share: float | None
    eta: float

    def start(self) -> Scores:
        return Scores(np.log(self.prior))

    def weigh(self, state: Scores, present: Any, xp: Any) -> Weights:
        return normalise(_if_present(present, state.log_weights, -np.inf, xp), xp)

    def mix(self, state: Scores, weights: Weights, seen: Rounds, xp: Any) -> Any:
        return mix_loss(weights, seen.losses, self.eta, xp)

    def step(self, game: Game | None, state: Scores, seen: Rounds, xp: Any) -> Scores:
        charged = seen.losses
        if seen.present is not None:
            mix = self.mix(state, self.weigh(state, seen.present, xp), seen, xp)
            charged = xp.where(seen.present, charged, mix)
        scores = state.log_weights - self.eta * charged
        if self.share is None:
            return Scores(scores - scores.max(0))
        return Scores(xp.log(_shared(normalise(scores, xp).linear, self.share, self.prior)))

    def healthy(self, state: Scores) -> Any:
        return np.isfinite(state.log_weights.max(0))


class Lags(NamedTuple):
    lags: Any  # summed loss behind the leader
    gap: Any  # Δ
    rounds: Any


class Adaptive(NamedTuple):
    """Exponential weights whose eta falls.

    With no ``pace`` this is AdaHedge (de Rooij et al. 2014): η = (log M)/Δ, where Δ sums the
    earlier w·ℓ − g, and the leaders share the weight while Δ = 0. Otherwise η = pace/√t in round t.
    """

    prior: Any
    share: float | None
    log_count: float
    pace: float | None

    def start(self) -> Lags:
        return Lags(np.where(self.prior > 0, 0.0, np.inf), np.zeros((1, 1)), np.zeros((1, 1)))

    def eta(self, state: Lags, xp: Any) -> Any:
        if self.pace is None:
            return self.log_count / state.gap[0]
        return self.pace / xp.sqrt(state.rounds[0] + 1)

    def _scores(self, lags: Any, eta: Any, xp: Any) -> Any:
        """log π − η × (lag behind the least), which is right for an infinite eta too."""
        behind = lags - lags.min(0)
        return xp.log(self.prior) - xp.where(behind == 0, 0.0, eta * behind)

    def weigh(self, state: Lags, present: Any, xp: Any) -> Weights:
        lags = _if_present(present, state.lags, np.inf, xp)
        return normalise(self._scores(lags, self.eta(state, xp), xp), xp)

    def mix(self, state: Lags, weights: Weights, seen: Rounds, xp: Any) -> Any:
        eta = self.eta(state, xp)
        lags = _if_present(seen.present, state.lags, np.inf, xp)
        limit = (lags + seen.losses).min(0) - lags.min(0)
        # Without this, rounding would open the gap in a round where all experts lose the same.
        finite = xp.where(seen.losses.max(0) > 0, mix_loss(weights, seen.losses, eta, xp), 0.0)
        return xp.where(xp.isinf(eta), limit, finite)

    def step(self, game: Game | None, state: Lags, seen: Rounds, xp: Any) -> Lags:
        weights = self.weigh(state, seen.present, xp)
        mix = self.mix(state, weights, seen, xp)
        gap = state.gap + xp.maximum((weights.linear * seen.losses).sum(0) - mix, 0.0)
        lags = state.lags + _if_present(seen.present, seen.losses, mix, xp)
        before, state = state, Lags(lags - lags.min(0), gap, state.rounds + 1)
        if seen.present is not None:
            state = self._hold_absent(state, self.eta(before, xp), seen.present, xp)
        if self.share is None:
            return state
        shared = _shared(self.weigh(state, None, xp).linear, self.share, self.prior)
        lags = xp.log(self.prior / shared) / self.eta(state, xp)
        return state._replace(lags=xp.where(self.prior > 0, lags, np.inf))

    def _hold_absent(self, state: Lags, earlier_eta: Any, present: Any, xp: Any) -> Lags:
        """Keep an absent expert from gaining by the fall in eta.

        Write wₖ = πₖ exp(−η uₖ). At a lower eta and the same u, the weights sum to less than 1 by
        Jensen's inequality. The experts present get all of the rest. No u rises, which is what
        the regret bound needs.
        """
        eta = self.eta(state, xp)
        level = log_sum_exp(self._scores(state.lags, earlier_eta, xp), xp) / earlier_eta
        scores = xp.log(self.prior) - eta * (state.lags + level)
        rest = xp.maximum(1 - xp.exp(scores).sum(0) - 1e-14, 0.0)  # rounding is no remainder
        held = log_sum_exp(xp.where(present, scores, -np.inf), xp)
        charge = xp.logaddexp(0.0, xp.log(rest) - held) / eta
        lags = state.lags + xp.where(present | xp.isinf(eta), 0.0, charge)
        return state._replace(lags=lags - lags.min(0))

    def healthy(self, state: Lags) -> Any:
        return np.isfinite(state.gap[0])


class Regrets(NamedTuple):
    regrets: Any  # R
    squares: Any  # S
    largest: Any  # b


class MLPoly(NamedTuple):
    """wₖ ∝ πₖ (Rₖ)₊/(Sₖ + b), or πₖ if no Rₖ is positive (Gaillard, Stoltz and van Erven 2014).

    With the prediction u and the loss's derivative g there, rₖ = g·(u − xₖ), or 0 for an absent
    expert. R sums r, S sums r², and b is the largest r² so far.
    """

    prior: Any
    share: float | None

    def start(self) -> Regrets:
        return Regrets(np.zeros_like(self.prior), np.zeros_like(self.prior), np.zeros((1, 1)))

    def _masses(self, state: Regrets, xp: Any) -> Any:
        scale = state.squares + state.largest
        return self.prior * xp.maximum(state.regrets, 0.0) / xp.where(scale > 0, scale, np.inf)

    def weigh(self, state: Regrets, present: Any, xp: Any) -> Weights:
        masses = _if_present(present, self._masses(state, xp), 0.0, xp)
        masses = xp.where(masses.sum(0) > 0, masses, _if_present(present, self.prior, 0.0, xp))
        weights = masses / masses.sum(0)
        return Weights(weights, xp.log(weights))

    def mix(self, state: Regrets, weights: Weights, seen: Rounds, xp: Any) -> Any:
        """There is no eta here. The mix loss tends to the weighted mean loss as eta tends to 0."""
        return xp.where(weights.linear == 0, 0.0, weights.linear * seen.losses).sum(0)

    def step(self, game: Game | None, state: Regrets, seen: Rounds, xp: Any) -> Regrets:
        assert game is not None
        u = average(self.weigh(state, seen.present, xp).linear, seen.advice)
        r = (game.slope(u, seen.outcomes, xp) * (u - seen.advice)).sum(0)
        r = _if_present(seen.present, r, 0.0, xp)
        square = r * r
        largest = xp.maximum(state.largest, square.max(0))
        state = Regrets(state.regrets + r, state.squares + square, largest)
        if self.share is None:
            return state
        # R becomes what would have given the shared weights, so an expert's old deficit is gone.
        masses = self._masses(state, xp)
        total = masses.sum(0)
        shared = total * _shared(masses / xp.where(total > 0, total, 1.0), self.share, self.prior)
        regrets = shared * (state.squares + state.largest) / self.prior
        return state._replace(regrets=xp.where(self.prior > 0, regrets, 0.0))

    def healthy(self, state: Regrets) -> Any:
        return np.isfinite(state.largest[0])


Rule = Exponential | Adaptive | MLPoly
