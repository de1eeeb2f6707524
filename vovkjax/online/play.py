"""Play rounds: weigh the experts, predict, suffer the loss and learn. No argument is changed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from vovkjax.online import games, settings
from vovkjax.online.advance import advance, join, select
from vovkjax.online.advice import Layout, positions
from vovkjax.online.checks import refuse
from vovkjax.online.rules import Adaptive, Exponential, Rounds, Rule, Weights, mix_loss
from vovkjax.scores.score import Facts


class Setup(NamedTuple):
    """A learner's options together with what its first round fixed."""

    options: settings.Settings
    layout: Layout
    facts: Facts
    rule: Rule
    game: games.Game | None  # None for a custom loss, until there is an outcome to try it on
    substitution: float | None  # the substitution function's eta, or None for the weighted mean
    classes: tuple[Any, ...] | None


def set_up(options: settings.Settings, layout: Layout) -> Setup:
    prior = np.full(layout.experts, 1 / layout.experts) if options.prior is None else options.prior
    if options.names and layout.names:
        prior = prior[positions(layout.names, options.names, "The prior")]
    facts = settings.facts(options, layout.entries)
    rule = settings.rule_for(options, facts, prior)
    substitution = None
    if options.rule == "aggregating" and facts.exp_concavity and facts.mixability:
        assert isinstance(rule, Exponential)
        if rule.eta > facts.exp_concavity * settings.ROUNDING:
            substitution = min(rule.eta, facts.mixability)
    game = settings.game_for(options, layout.entries)
    return Setup(options, layout, facts, rule, game, substitution, options.classes)


def targets(setup: Setup, y: np.ndarray) -> np.ndarray:
    """Outcomes in the form of forecasts, entries × 1 × rounds."""
    if isinstance(setup.game, games.Crps):
        return 1.0 * (y <= np.array(setup.game.grid)[:, None, None])
    if setup.layout.kind == "classes":
        return 1.0 * (y == np.arange(setup.layout.entries)[:, None, None])
    return y[None, None]


def known_at(history: Any, played: int, rounds: int, delay: int) -> Any:
    """The states that serve the next rounds, where ``history[played]`` knows all earlier ones."""
    index = np.arange(played, played + rounds) - min(delay, played + rounds)
    return select(history, np.minimum(np.maximum(index, 0), history[0].shape[-1] - 1))


def forecast(
    setup: Setup, states: Any, x: np.ndarray, present: np.ndarray | None
) -> tuple[Weights, np.ndarray]:
    """The weights and the predictions, entries × 1 × rounds."""
    weights = setup.rule.weigh(states, present, np)
    if setup.substitution is None or setup.game is None:
        return weights, games.average(weights.linear, x)
    return weights, setup.game.substitute(weights.linear, x, setup.substitution)


NO_WEIGHT = (
    "every expert present has weight zero, from the prior or from an infinite loss. "
    "Leave the round out, or keep all experts in play with a positive prior and share=."
)


def play(
    setup: Setup,
    history: Any,
    x: np.ndarray,
    present: np.ndarray | None,
    y: np.ndarray,
    first: int,
    width: int | None,
) -> tuple[Any, Weights, np.ndarray, np.ndarray, np.ndarray]:
    """The new history, and each round's weights, prediction, loss and mix loss.

    ``history`` holds the last ``delay`` + 1 states. The rule learns from every round at once, and
    the weights of a round come from the state that it had ``delay`` rounds before.
    """
    rule, game, delay = setup.rule, setup.game, setup.options.delay
    assert game is not None
    rounds, outcomes = len(y), targets(setup, y)
    expert_losses = game.loss(x, outcomes)
    least = expert_losses.min(0)
    seen = Rounds(expert_losses - least, present, x, outcomes)

    after = advance(rule, game, select(history, slice(-1, None)) if delay else history, seen, width)
    if delay == 0 and rounds == 1:
        used, history = history, after
    else:
        played, history = history[0].shape[-1] - 1, join(history, after)
        used = known_at(history, played, rounds, delay) if delay else select(history, slice(-1))
        history = select(history, np.arange(max(played + rounds - delay, 0), played + rounds + 1))

    weights, predictions = forecast(setup, used, x, present)
    mix = least + rule.mix(used, weights, seen, np)
    if not isinstance(game, games.Log):
        losses = game.loss(predictions, outcomes)[0]
    elif isinstance(rule, Exponential) and rule.eta == 1:
        losses = mix
    else:  # in logs, since the one expert who foresaw the outcome may have a weight below 1e-308
        losses = least + mix_loss(weights, seen.losses, 1.0, np)

    sound = np.isfinite(losses + least) & rule.healthy(after)
    if not sound.all():
        refuse(~sound, first, lambda t: _fault(setup, weights.linear[:, t], expert_losses[:, t]))
    return history, weights, predictions, losses, mix


def _fault(setup: Setup, weights: np.ndarray, losses: np.ndarray) -> str:
    name = setup.options.score.name
    if np.isnan(weights).any():
        return NO_WEIGHT
    if np.isnan(losses).any() or np.isneginf(losses).any():
        return f"the loss {name} is NaN or minus infinity, at {losses}. Make it defined there."
    if np.isinf(losses[weights > 0]).all() or setup.options.delay and np.isinf(losses).any():
        return (
            "all experts are ruled out: each one that still has weight has an infinite loss, as "
            "when it gives the outcome probability 0. Keep the advice away from 0 and 1, add an "
            'expert who does, or use a bounded loss such as "brier".'
        )
    if np.isinf(losses).any() and isinstance(setup.rule, Adaptive):
        return "a loss is infinite, which leaves AdaHedge no rate. Use rule='aggregating'."
    return (
        f"the loss {name} or its derivative is not finite. Rescale the data, or use another rule."
    )
