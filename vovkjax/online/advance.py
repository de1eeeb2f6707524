"""Carry a rule through a block of rounds: by cumulative sums, a compiled scan or a plain loop."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vovkjax.online.games import Game
from vovkjax.online.rules import Exponential, MLPoly, Rounds, Rule, Scores
from vovkjax.target.devices import precision

# Compiling a scan takes about as long as this many steps in NumPy.
WORTH_COMPILING = 6000


def block_length(entries: int) -> int:
    """How many rounds of this many numbers to handle at once, so that they stay in the cache."""
    return min(4096, max(16, 2 ** (18 - (entries - 1).bit_length())))


def select(states: Any, index: Any) -> Any:
    """Some of the rounds of a tuple of arrays."""
    return type(states)(*(None if part is None else part[..., index] for part in states))


def join(*states: Any) -> Any:
    """States one after another along the axis of rounds."""
    return type(states[0])(*(np.concatenate(parts, axis=-1) for parts in zip(*states, strict=True)))


def advance(rule: Rule, game: Game | None, state: Any, seen: Rounds, width: int | None) -> Any:
    """The state after each round. ``width`` is the length of a scan, if one is worth compiling."""
    rounds = seen.losses.shape[-1]
    if rounds == 1:
        return rule.step(game, state, seen, np)
    if isinstance(rule, Exponential) and rule.share is None and seen.present is None:
        scores = state.log_weights - state.log_weights.max() - rule.eta * seen.losses.cumsum(-1)
        return Scores(scores)
    if not isinstance(rule, MLPoly):
        game, seen = None, seen._replace(advice=None, outcomes=None)
    if width is not None and (game is None or game.traceable):
        return _scanned(rule, game, state, seen, width)
    states = []
    for t in range(rounds):
        state = rule.step(game, state, select(seen, slice(t, t + 1)), np)
        states.append(state)
    return join(*states)


def _scanned(rule: Rule, game: Game | None, state: Any, seen: Rounds, width: int) -> Any:
    rounds = seen.losses.shape[-1]
    if game is not None:
        seen = seen._replace(losses=None)
    if rounds < width:
        seen = select(seen, np.minimum(np.arange(width), rounds - 1))
    with precision(np.float64, on_host=True):  # An accelerator is slow at one small step at a time.
        return _unpacked(np.asarray(_scan(rule, game, state, seen))[:, :rounds], state)


def _unpacked(packed: Any, like: Any) -> Any:
    ends = accumulate(len(part) for part in like)
    return type(like)(*(packed[end - len(p) : end] for p, end in zip(like, ends, strict=True)))


@partial(jax.jit, static_argnums=1)
def _scan(rule: Rule, game: Game | None, state: Any, seen: Rounds) -> Any:
    """A step costs what its kernels cost to launch, so the state travels as one array."""

    def step(packed: Any, one: Rounds) -> tuple[Any, Any]:
        parts = rule.step(game, _unpacked(packed, state), one, jnp)
        packed = jnp.concatenate(parts)
        return packed, packed[:, 0]

    by_round = jax.tree.map(lambda part: jnp.moveaxis(part, -1, 0)[..., None], seen)
    return jax.lax.scan(step, jnp.concatenate(state), by_round, unroll=4)[1].T
