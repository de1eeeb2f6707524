"""Play rounds: weigh the experts, predict, suffer the loss and learn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vovkjax.online import games, settings
from vovkjax.online.advance import WORTH_COMPILING, advance, block_length, join, select
from vovkjax.online.advice import Layout, positions
from vovkjax.online.checks import admit, refuse
from vovkjax.online.journal import Journal
from vovkjax.online.rules import Adaptive, Exponential, Rounds, Rule, Weights, mix_loss
from vovkjax.scores.score import Facts
from vovkjax.target.programs import in_parallel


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


class Block(NamedTuple):
    """Rounds that the rule has learnt from, with the states that were to predict them."""

    first: int
    y: np.ndarray
    seen: Rounds
    least: np.ndarray
    expert_losses: np.ndarray
    states: Any
    healthy: np.ndarray


def learn(
    setup: Setup, history: Any, values: np.ndarray, y: np.ndarray, first: int, width: int | None
) -> tuple[Any, Block]:
    """The part of the work that must go round by round. Returns the new history too.

    ``history`` holds the last ``delay`` + 1 states. The rule learns from every round at once, and
    the weights of a round come from the state that it had ``delay`` rounds before.
    """
    rule, game, delay = setup.rule, setup.game, setup.options.delay
    assert game is not None
    x, present = admit(values, setup.layout, setup.options, first)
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
    return history, Block(first, y, seen, least, expert_losses, used, rule.healthy(after))


def record(setup: Setup, block: Block, journal: Journal) -> None:
    """Predict and score all the rounds of a block at once, and write them down."""
    rule, game, seen, least = setup.rule, setup.game, block.seen, block.least
    assert game is not None
    weights, predictions = forecast(setup, block.states, seen.advice, seen.present)
    mix = least + rule.mix(block.states, weights, seen, np)
    if not isinstance(game, games.Log):
        losses = game.loss(predictions, seen.outcomes)[0]
    elif isinstance(rule, Exponential) and rule.eta == 1:
        losses = mix
    else:  # in logs, since the one expert who foresaw the outcome may have a vanishing weight
        losses = least + mix_loss(weights, seen.losses, 1.0, np)

    def why(t: int) -> str:
        return _fault(setup, weights.log[:, t], block.expert_losses[:, t])

    refuse(~(np.isfinite(losses + least) & block.healthy), block.first, why)
    advice = seen.advice if seen.present is None else np.where(seen.present, seen.advice, np.nan)
    journal.extend(
        len(losses),
        predictions=predictions[-1, 0] if setup.layout.flat else predictions[:, 0].T,
        losses=losses,
        mix_losses=mix,
        weights=weights.linear.T,
        advice=advice.T,
        outcomes=block.y,
    )


def play(setup: Setup, history: Any, values: np.ndarray, y: np.ndarray, journal: Journal) -> Any:
    """Play these rounds into the journal, and return the new history."""
    first, width = len(journal), block_length(values[0].size)
    long = len(y) >= WORTH_COMPILING
    journal.reserve(len(y))

    def learn_from(start: int) -> tuple[Any, Block]:
        rows = slice(start, start + width)
        return learn(setup, history, values[rows], y[rows], first + start, width if long else None)

    history, block = learn_from(0)
    for start in range(width, len(y), width):
        # One block is written down while the next is learnt. A user's loss stays on one thread.
        jobs: list[Callable[[], Any]]
        jobs = [partial(record, setup, block, journal), partial(learn_from, start)]
        threads = long and setup.options.score.built_in
        history, block = (in_parallel(_quietly, jobs) if threads else [job() for job in jobs])[1]
    record(setup, block, journal)
    return history


def _quietly(job: Callable[[], Any]) -> Any:
    with np.errstate(all="ignore"):
        return job()


def new_journal(layout: Layout) -> Journal:
    return Journal(
        predictions=np.empty((0,) if layout.flat else (0, layout.entries)),
        losses=np.empty(0),
        mix_losses=np.empty(0),
        weights=np.empty((0, layout.experts)),
        advice=np.empty((0, layout.experts, layout.entries)),
        outcomes=np.empty(0),
    )


def _fault(setup: Setup, log_weights: np.ndarray, losses: np.ndarray) -> str:
    name = setup.options.score.name
    overflow = f"the loss {name} or its derivative is not finite. Rescale, or use another rule."
    if np.isnan(log_weights).any():
        return NO_WEIGHT
    if setup.layout.kind == "points" and setup.options.score.built_in:
        return overflow
    if np.isnan(losses).any() or np.isneginf(losses).any():
        return f"the loss {name} is NaN or minus infinity, at {losses}. Make it defined there."
    if (
        np.isinf(losses[log_weights > -np.inf]).all()
        or setup.options.delay
        and np.isinf(losses).any()
    ):
        return (
            "all experts are ruled out: each one that still has weight has an infinite loss, as "
            "when it gives the outcome probability 0. Keep the advice away from 0 and 1, add an "
            'expert who does, or use a bounded loss such as "brier".'
        )
    if np.isinf(losses).any() and isinstance(setup.rule, Adaptive):
        return "a loss is infinite, which leaves AdaHedge no rate. Use rule='aggregating'."
    return overflow
