"""Markov moves for a bounded loss, which need no gradient and one evaluation each.

A move is a Crank–Nicolson step that leaves a Student t invariant, followed by a Metropolis test
against that t. In the t's own coordinates it draws the scale s² ~ (ν + ‖u‖²) / χ²(ν + d), and
proposes u cos a + s ξ sin a with ξ standard Normal. The angle a = π/2 gives an independent draw,
and a small one a random walk.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import freedom, log_student
from vovkjax.target.density import Density
from vovkjax.target.programs import in_blocks, in_parallel
from vovkjax.target.target import Target

SWEEPS = 4
"""The moves that a particle makes in one round, which is one compiled call."""


class Particles(NamedTuple):
    """Points, with the log prior and the summed loss at each."""

    z: Any
    log_prior: Any
    loss: Any

    def take(self, index: Any) -> Particles:
        return Particles(*(field[index] for field in self))


class Kernel(NamedTuple):
    """The t's location and scale, the typical angle, and the number of rounds."""

    frame: Frame
    angle: float
    rounds: int


@dataclass(frozen=True, eq=False)
class UnitLoss:
    """A target whose rows' losses lie in [low, high], as a sum over its independent units.

    A unit's loss is the mean of its rows', moved and rescaled to [0, 1].
    """

    target: Target
    low: float
    high: float

    @cached_property
    def n(self) -> int:
        """The number of units."""
        return self.target.unit_count

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of its unit."""
        units = self.target.units
        return 1 / np.bincount(units)[units]

    @cached_property
    def _rescaling(self) -> tuple[Any, Any]:
        dtype = self.target.dtype
        return dtype(self.low), (self.shares / (self.high - self.low)).astype(dtype)

    def in_own_units(self, risk: float) -> float:
        return self.low + (self.high - self.low) * risk

    def measure(self, z: np.ndarray) -> tuple[Particles, np.ndarray, np.ndarray]:
        """The particles at ``z``, and each one's least and greatest loss in any row."""
        program, z = self.target.compile(_measure), z.astype(self.target.dtype)
        return in_blocks(lambda block: program(self._rescaling, block), self.target.width(256), z)

    def move(
        self, particles: Particles, eta: float, kernel: Kernel, rng: np.random.Generator
    ) -> tuple[Particles, float, float]:
        """Moves that keep prior × exp(−eta · loss) invariant.

        Also returns the share accepted, and the mean of Σ (1 − cos a) over a particle's accepted
        moves. A Gaussian target's autocorrelation falls as exp(−that sum).
        """
        dtype, program = self.target.dtype, self.target.compile(_round)
        count, dim = particles.z.shape
        width = self.target.width(256)
        frame = Frame(*(part.astype(dtype) for part in kernel.frame))
        fixed = self._rescaling, frame, dtype(eta), dtype(kernel.angle)
        whitened: np.ndarray = kernel.frame.whiten(particles.z).astype(dtype)

        def block(job: tuple[int, np.random.Generator]) -> Any:
            start, rng = job
            index = np.minimum(np.arange(start, start + width), count - 1)
            state: Any = particles.take(index), whitened[index], np.zeros((width, 2), dtype)
            for _ in range(kernel.rounds):
                noise = rng.standard_normal((SWEEPS, width, dim), dtype=dtype)
                gamma = rng.standard_gamma((freedom(dim) + dim) / 2, (SWEEPS, width), dtype=dtype)
                state = program(*fixed, state, noise, gamma, rng.random((SWEEPS, width, 2), dtype))
            return state[0], state[2]

        starts = range(0, count, width)
        blocks = in_parallel(block, zip(starts, rng.spawn(len(starts)), strict=True))
        moved, tally = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *blocks)
        accepted, progress = tally.mean(axis=0).tolist()
        return moved, accepted / (SWEEPS * kernel.rounds), progress


def _measure(density: Density, rescaling: Any, z: Array) -> tuple[Particles, Array, Array]:
    low, weights = rescaling
    _, log_prior, losses = jax.vmap(density.program, (0, None))(z, density.operands.arrays)
    total = ((losses - low) * weights).sum(axis=1)
    return Particles(z, log_prior, total), losses.min(axis=1), losses.max(axis=1)


def _round(
    density: Density,
    rescaling: Any,
    frame: Frame,
    eta: Array,
    angle: Array,
    state: Any,
    *randomness: Array,
) -> Any:
    def excess(particles: Particles, u: Array) -> Array:
        return particles.log_prior - eta * particles.loss - log_student(u, jnp)

    def sweep(state: Any, randomness: Any) -> Any:
        (old, u, tally), (noise, gamma, uniform) = state, randomness
        turn = jnp.minimum(angle * jnp.exp(1.5 * uniform[:, 0] - 1), jnp.pi / 2)
        spread = jnp.sqrt((freedom(u.shape[1]) + (u * u).sum(axis=1)) / (2 * gamma))
        v = jnp.cos(turn)[:, None] * u + (jnp.sin(turn) * spread)[:, None] * noise
        new = _measure(density, rescaling, frame.colour(v))[0]
        gain = excess(new, v) - excess(old, u)
        accepted = (jnp.log1p(-uniform[:, 1]) <= gain) & (gain < jnp.inf)
        tally += accepted[:, None] * jnp.stack([jnp.ones_like(turn), 1 - jnp.cos(turn)], axis=1)
        chosen = jax.tree.map(lambda a, b: jnp.where(accepted, a.T, b.T).T, (new, v), (old, u))
        return (*chosen, tally), None

    return jax.lax.scan(sweep, state, randomness)[0]
