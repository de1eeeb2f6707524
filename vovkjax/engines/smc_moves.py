"""The Markov moves that SMC makes between two temperatures.

A mixture q is fitted to the particles. A particle takes a component k with probability
q(k | z), and moves in that component's coordinates u, where the joint density of (k, u) is
π(z) / q(z) · t(u) times the component's weight. So three moves share one acceptance test:

- an independent draw from q;
- a random walk, half the time into another component with u kept, which jumps between modes;
- a Hamiltonian trajectory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from vovkjax.engines.hamiltonian import transition
from vovkjax.engines.mixture import Mixture, draw_student, log_student
from vovkjax.engines.progress import Progress
from vovkjax.target.density import Density
from vovkjax.target.programs import in_blocks


class Compilable(Protocol):
    """What the moves need of a Target."""

    @property
    def smoothness(self) -> set[str]: ...

    def width(self, most: int) -> int: ...

    def compile(self, fn: Callable[..., Any], *static: Hashable) -> Callable[..., Any]: ...


class Reference(NamedTuple):
    """Where tempering starts: the prior with probability ``share``, and otherwise ``mixture``."""

    share: Any
    mixture: Mixture

    def log_prob(self, log_base: Any, log_mixture: Any, xp: Any = np) -> Any:
        log_base = xp.where(xp.isnan(log_base), -xp.inf, log_base)
        return xp.logaddexp(xp.log(self.share) + log_base, xp.log1p(-self.share) + log_mixture)


class Stage(NamedTuple):
    """The moves at one temperature, whose density is reference^(1 − beta) × posterior^beta."""

    beta: float
    proposal: Mixture
    walk: float
    step: float
    kicks: int
    sweeps: int

    @classmethod
    def untuned(cls, beta: float, proposal: Mixture, target: Compilable) -> Stage:
        dim, flat = proposal.means.shape[1], "flat" in target.smoothness
        return cls(beta, proposal, 2 / dim**0.5, dim**-0.25, int(not flat), 0)


def tempered(log_reference: Any, log_posterior: Any, beta: Any, xp: Any = np) -> Any:
    return xp.where(beta < 1, (1 - beta) * log_reference, 0) + beta * log_posterior


@dataclass(frozen=True)
class Sweeper:
    """``components`` is the size to which every mixture is padded."""

    target: Compilable
    rng: np.random.Generator
    progress: Progress
    components: int
    most_sweeps: int = 30
    most_kicks: int = 12

    def run(
        self,
        reference: Reference,
        stage: Stage,
        z: np.ndarray,
        value: np.ndarray,
        memory: float | None,
    ) -> tuple[np.ndarray, np.ndarray, Stage, np.ndarray]:
        """Sweep as ``stage`` says or, given ``memory``, tune it and sweep until the particles'
        correlation with where they started is below that.

        Returns the particles, their log π − log q, the stage, and the last sweep's suspects.
        """
        excess = value - stage.proposal.log_prob(z)
        start = _sides(z, excess)
        for count in range(1, (self.most_sweeps if memory else stage.sweeps) + 1):
            z, excess, rates, suspects = sweep(
                self.target, reference, stage, self.components, self.rng, z, excess
            )
            self.progress.advance(0)
            if memory:
                walk, step = np.array([stage.walk, stage.step]) * np.exp(2 * (rates - [0.3, 0.75]))
                walk, step = min(walk, 3), np.clip(step, 1e-4, 1.5)
                kicks = int(np.clip(np.ceil(1.8 / step), 1, self.most_kicks)) if stage.kicks else 0
                stage = stage._replace(walk=walk, step=step, kicks=kicks, sweeps=count)
                if (start * _sides(z, excess)).mean(axis=0).max() < memory:
                    break
        return z, excess, stage, suspects


def _sides(z: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """On which side of its median each coordinate lies, and the particle's importance weight."""
    x = np.column_stack([z, excess])
    return np.sign(x - np.median(x, axis=0))


def sweep(
    target: Compilable,
    reference: Reference,
    stage: Stage,
    components: int,
    rng: np.random.Generator,
    z: np.ndarray,
    excess: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Make each move once. ``excess`` is log π(z) − log q(z).

    Returns the new z and excess, the acceptance rates of the walk and of the trajectories, and
    the proposals whose density was not finite.
    """
    count, dim = z.shape
    noise = rng.standard_normal((count, 3, dim))
    noise[:, 0] = draw_student(rng, count, dim)
    into = np.full((count, 3), -1)  # −1 stays in the particle's own component
    into[:, 0] = stage.proposal.choose(rng, count)
    into[:, 1] = np.where(rng.random(count) < 0.5, stage.proposal.choose(rng, count), -1)
    times = np.array([0, stage.walk, stage.step * stage.kicks or stage.walk])
    times = times * np.exp(rng.uniform(-1, 0.3, (count, 3)))
    fixed = (
        Reference(reference.share, reference.mixture.padded(components)),
        stage.proposal.padded(components),
        np.float64(stage.beta),
        np.array([0, 0, stage.kicks]),
    )
    program = target.compile(_sweep, "flat" in target.smoothness)
    inputs = (
        z,
        excess,
        noise,
        into,
        times,
        rng.random((count, 3)),
        -rng.standard_exponential((count, 3)),
    )
    z, excess, rates, suspects = in_blocks(
        lambda *block: program(*fixed, *block), target.width(256), *inputs
    )
    suspects = suspects[np.isfinite(suspects[..., 0])]
    return z, excess, np.array([rates[into[:, 1] < 0, 1].mean(), rates[:, 2].mean()]), suspects


def _sweep(
    density: Density,
    flat: bool,
    reference: Reference,
    proposal: Mixture,
    beta: Array,
    kicks: Array,
    *particles: Array,
) -> Any:
    def log_mixture(mixture: Mixture, z: Array) -> Array:
        return logsumexp(mixture.log_joint(mixture.whiten(z[None]), jnp))

    def colour(k: Array, u: Array) -> Array:
        return (proposal.means + proposal.scales @ u)[k]

    def move(state: tuple[Array, Array], inputs: Any) -> Any:
        z, excess = state
        independent, kicks, noise, into, time, uniform, log_uniform = inputs
        whitened = proposal.whiten(z[None])
        own = (jax.nn.softmax(proposal.log_joint(whitened, jnp)[:, 0]).cumsum() < uniform).sum()
        k = jnp.where(into < 0, own, into)

        def log_density(u: Array) -> Array:
            z = colour(k, jax.lax.stop_gradient(u) if flat else u)
            log_base, log_posterior = density.parts(z)
            log_reference = reference.log_prob(log_base, log_mixture(reference.mixture, z), jnp)
            value = tempered(log_reference, log_posterior, beta, jnp)
            return value - log_mixture(proposal, z) + log_student(u, jnp)

        u = jnp.where(independent, noise, whitened[own, 0])
        value = excess + log_student(u, jnp)
        moved = transition(log_density, u, value, noise, log_uniform, time, kicks, rotate=False)
        z = jnp.where(moved.accepted, colour(k, moved.u), z)
        excess = jnp.where(moved.accepted, moved.log_density - log_student(moved.u, jnp), excess)
        return (z, excess), (moved.acceptance_rate, colour(k, moved.suspect))

    def particle(z: Array, excess: Array, *inputs: Array) -> Any:
        state, seen = jax.lax.scan(move, (z, excess), (jnp.arange(3) == 0, kicks, *inputs))
        return *state, *seen

    return jax.vmap(particle)(*particles)
