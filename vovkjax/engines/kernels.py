"""The kernels that move chains in lockstep, each with the rule that tunes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr, ndtri

from vovkjax.engines.frame import Frame
from vovkjax.engines.hamiltonian import Move, transition
from vovkjax.target.density import Density
from vovkjax.target.devices import fill
from vovkjax.target.target import Target

MOST_DIVERGENT = 0.002  # the share of transitions that may diverge, in warm-up and after it
_QUARTER_TURN = np.pi / 2
_MOST_KICKS = 256
_FINE_EVERY = 8  # every so often, smaller steps free a chain from a tail or a stiff corner


def _repeat(
    density: Density,
    step: Callable[..., Move],
    u: Array,
    value: Array,
    count: Array,
    *inputs: Array,
) -> Move:
    """Make ``count`` steps. The inputs and the result have room for more, so that one compiled
    program serves for runs of any length."""
    step = jax.jit(step)  # traced once, for the shapes and the loop

    def advance(i: Array, carry: Any) -> Any:
        u, value, record = carry
        move = step(*density.shared_out((u, value)), *(x[i] for x in inputs))
        return move.u, move.log_density, jax.tree.map(lambda r, x: r.at[i].set(x), record, move)

    shapes = jax.eval_shape(
        step, u, value, *(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in inputs)
    )
    record = jax.tree.map(lambda s: jnp.zeros((len(inputs[0]), *s.shape), s.dtype), shapes)
    return jax.lax.fori_loop(0, count, advance, (u, value, record))[2]


@dataclass(frozen=True)
class Hmc:
    """Trajectories of a jittered ``time`` with a fixed number of ``kicks``.

    ``overhead`` is what a draw costs apart from its kicks, in gradients.
    """

    name: ClassVar[str] = "hmc"
    kicks: int
    overhead: float
    fewest: int
    time: float = _QUARTER_TURN

    @classmethod
    def start(cls, target: Target) -> Hmc:
        nanoseconds = 300 + target.terms * (1.5 + 0.06 * target.dim)
        # Independence proposals stick now and then, so they pay only where gradients are dear.
        fewest = 0 if nanoseconds > 50_000 and target.dim <= 200 else 1
        return cls(fewest, 0.8 + (300 + 80 * target.dim) / nanoseconds, fewest)

    def chains(self, target: Target, ess: float) -> int:
        """More chains share each pass over the data, but each must be long enough for R-hat."""
        if fill() > 1:  # Until its arithmetic is the limit, a device runs further chains for free.
            return 256 if target.dim <= 200 and target.terms * target.dim < 1e7 else 64
        if target.dim > 200 or (target.terms > 2_000_000 and not target.layout):
            return 16
        easy = target.structure.concave_given_scales or self.fewest == 0
        return 64 if easy and ess >= 3000 and target.terms <= 250_000 else 32

    @property
    def cost(self) -> float:
        return self.kicks + 1

    @property
    def step_size(self) -> float:
        return self.time / max(self.kicks, 1)

    @staticmethod
    def program(density: Density, frame: Frame, *arguments: Array) -> Move:
        def one(*inputs: Array) -> Move:
            return transition(lambda u: density(frame.colour(u)), *inputs, rotate=True)

        return _repeat(density, jax.vmap(one, (0, 0, 0, 0, 0, None)), *arguments)

    def inputs(
        self, rng: np.random.Generator, steps: np.ndarray, chains: int, target: Target
    ) -> tuple[np.ndarray, ...]:
        """The random numbers for the steps with these serial numbers."""
        shape = (len(steps), chains)
        kicks = np.full(len(steps), self.kicks)
        time = self.time * rng.uniform(0.85, 1.2, shape)
        if self.time > _QUARTER_TURN:  # The scales differ, and no single length suits them all.
            kicks = rng.integers(self.kicks // 2, self.kicks + self.kicks // 2 + 1, len(steps))
            time *= kicks[:, None] / self.kicks
        fine = steps % (_FINE_EVERY if self.kicks else 2 * _FINE_EVERY) == 0
        kicks = np.where(fine, 2 * kicks + 1, kicks).astype(np.int32)
        momentum = rng.standard_normal((*shape, target.dim), np.float32)
        noise = (momentum, -rng.standard_exponential(shape), time)
        return *(x.astype(target.dtype, copy=False) for x in noise), kicks

    def tuned(self, moves: Move, sluggishness: float) -> tuple[Hmc, bool]:
        """The cheapest number of kicks, a longer time if accepted moves go too short a way, and
        whether the kernel was already good enough."""
        rate = np.clip(moves.acceptance_rate[:, 1:].mean(), 0.02, 0.995)
        diverged = moves.diverging.mean() > MOST_DIVERGENT
        least = self.kicks + 1 + self.kicks // 3 if diverged else self.kicks // 2
        options = np.arange(max(least, self.fewest), 4 * self.kicks + 3)
        # The energy error is about Normal, with an sd in proportion to the squared step.
        shrinkage = max(self.kicks, 0.75) / np.maximum(options, 0.75)
        rates = 2 * ndtr(ndtri(rate / 2) * shrinkage**2)
        # Rejections gather in the tails, whose ESS they cut by more than their share.
        stay = np.minimum((1.8 if self.kicks < 3 else 3) * (1 - rates), 0.99)
        costs = (options + self.overhead) * (1 + stay) / (1 - stay)
        best = np.where(rates > 0.7, costs, 1e9 - options).argmin()
        longer = (
            1.6
            if sluggishness > (0.2 if self.time == _QUARTER_TURN else 0.3)
            and rate > 0.6
            and self.kicks < _MOST_KICKS
            else 1.0
        )
        kicks = min(int(np.ceil(max(options[best], 2 * (longer > 1)) * longer)), _MOST_KICKS)
        good = rate > 0.6 and not diverged and longer == 1 and kicks >= 0.7 * self.kicks - 0.5
        return replace(self, kicks=kicks, time=self.time * longer), bool(good)

    def finer(self) -> Hmc:
        return replace(self, kicks=2 * self.kicks + 1)


@dataclass(frozen=True)
class Nuts:
    """BlackJAX's No-U-Turn sampler. ``cost`` is the number of gradients in a recent step."""

    name: ClassVar[str] = "nuts"
    step_size: float
    cost: float = 16.0

    @classmethod
    def start(cls, target: Target) -> Nuts:
        return cls(target.dim**-0.25)

    def chains(self, target: Target, ess: float) -> int:
        """Few, since in lockstep each waits for the longest trajectory."""
        return 8

    @staticmethod
    def program(density: Density, frame: Frame, *arguments: Array) -> Move:
        def log_density(u: Array) -> Array:
            return density(frame.colour(u))

        def one(u: Array, value: Array, key: Array, step_size: Array) -> Move:
            nuts = blackjax.nuts(log_density, step_size, jnp.ones_like(u))
            state, info = nuts.step(jax.random.wrap_key_data(key), nuts.init(u))
            left, right = info.trajectory_leftmost_state, info.trajectory_rightmost_state
            suspect = jnp.where(jnp.isfinite(right.logdensity), jnp.nan, right.position)
            return Move(
                state.position,
                state.logdensity,
                jnp.any(state.position != u),
                info.acceptance_rate,
                info.is_divergent,
                info.energy,
                info.num_integration_steps,
                state.position,
                state.logdensity_grad,
                jnp.where(jnp.isfinite(left.logdensity), suspect, left.position),
            )

        return _repeat(density, jax.vmap(one), *arguments)

    def inputs(
        self, rng: np.random.Generator, steps: np.ndarray, chains: int, target: Target
    ) -> tuple[np.ndarray, ...]:
        keys = rng.integers(2**32, size=(len(steps), chains, 2), dtype=np.uint32)
        sizes = self.step_size * np.where(steps % _FINE_EVERY == 0, 0.5, 1)[:, None]
        return keys, (sizes * rng.uniform(0.85, 1.15, (len(steps), chains))).astype(target.dtype)

    def tuned(self, moves: Move, sluggishness: float) -> tuple[Nuts, bool]:
        rate = float(moves.acceptance_rate.mean())
        diverged = moves.diverging.mean() > MOST_DIVERGENT
        factor = np.clip(np.sqrt(0.13 / max(1 - rate, 1e-3)), 0.3, 0.7 if diverged else 1.6)
        tuned = Nuts(self.step_size * float(factor), float(moves.n_steps.max(axis=0).mean()))
        return tuned, bool(0.75 < rate < 0.96 and not diverged)

    def finer(self) -> Nuts:
        return Nuts(self.step_size / 2, 2 * self.cost)
