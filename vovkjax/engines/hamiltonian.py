"""One Hamiltonian transition in whitened coordinates, shared by the chains and by SMC.

The integrator solves the motion under a standard Normal exactly, and kicks with the rest of the
force: the rotate-kick-rotate splitting of Casas, Sanz-Serna and Shaw (2022). Near a Gaussian, one
or two kicks make a draw that is almost independent of the last. With no kick, a quarter turn is an
independence proposal. With ``rotate=False`` it is position Verlet, and with no kick a random walk.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from blackjax.mcmc.hmc import hmc_proposal
from blackjax.mcmc.integrators import IntegratorState
from jax import Array

DIVERGENCE = 1000.0


class Move(NamedTuple):
    """The state after a transition, and what was seen on the way.

    ``gradient`` is the log density's at ``site``, the place of the last kick. ``suspect`` is the
    proposal where its log density was not finite, and NaN otherwise. The fields are JAX arrays
    in compiled code, and NumPy arrays outside it.
    """

    u: Any
    log_density: Any
    accepted: Any
    acceptance_rate: Any
    diverging: Any
    energy: Any
    n_steps: Any
    site: Any
    gradient: Any
    suspect: Any


def transition(
    log_density: Callable[[Array], Array],
    u: Array,
    value: Array,
    momentum: Array,
    log_uniform: Array,
    time: Array,
    kicks: Array,
    *,
    rotate: bool,
) -> Move:
    """Move from ``u``, whose log density is ``value``. The caller supplies the random numbers,
    which costs less to compile and to run than drawing them at each step."""

    def flow(t: Array) -> Callable[[Array, Array], tuple[Array, Array]]:
        if not rotate:
            return lambda u, p: (u + t * p, p)
        cos, sin = jnp.cos(t), jnp.sin(t)
        return lambda u, p: (cos * u + sin * p, cos * p - sin * u)

    def integrate(state: IntegratorState, step: Array) -> IntegratorState:
        whole = flow(step)

        def kick(_: Array, carry: Any) -> Any:
            u, p, _ = carry
            gradient = jax.grad(log_density)(u)
            # Any force that depends on the position alone leaves the acceptance test exact.
            gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
            return *whole(u, p + step * (gradient + u if rotate else gradient)), gradient

        start = (*flow(step / 2)(state.position, state.momentum), state.position)
        u, p, gradient = jax.lax.fori_loop(0, kicks, kick, start)
        site = flow(-step)(u, p)[0]
        u, p = flow(jnp.where(kicks > 0, -step, step) / 2)(u, p)
        return IntegratorState(u, p, log_density(u), (site, gradient))

    def kinetic_energy(momentum: Array, position: Array | None = None) -> Array:
        return (momentum**2).sum() / 2

    def accept(log_uniform: Array, log_ratio: Array, old: Any, new: Any) -> Any:
        log_ratio = jnp.where(log_ratio < jnp.inf, log_ratio, -jnp.inf)
        accepted = log_uniform < log_ratio
        chosen = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), new, old)
        return chosen, (accepted, jnp.exp(jnp.minimum(log_ratio, 0)), None)

    step = time / jnp.maximum(kicks, 1)
    propose = hmc_proposal(integrate, kinetic_energy, step, 1, DIVERGENCE, sample_proposal=accept)
    state, info, _ = propose(log_uniform, IntegratorState(u, momentum, value, (u, u)))
    end = info.proposal
    site, gradient = end.logdensity_grad
    finite = jnp.isfinite(end.logdensity)
    # Stepping into a region of zero density at an ordinary speed is no divergence.
    diverging = info.is_divergent & (finite | ~(kinetic_energy(end.momentum) < DIVERGENCE + u.size))
    return Move(
        state.position,
        state.logdensity,
        info.is_accepted,
        info.acceptance_rate,
        diverging,
        kinetic_energy(state.momentum) - state.logdensity,
        kicks,
        site,
        gradient,
        jnp.where(finite, jnp.nan, end.position),
    )
