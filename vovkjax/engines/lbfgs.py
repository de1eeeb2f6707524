"""Many quasi-Newton climbs in lockstep, each with its own row weights."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vovkjax.engines.frame import Frame
from vovkjax.target.density import Density
from vovkjax.target.programs import in_blocks
from vovkjax.target.target import Target


def ascend(
    target: Target, frame: Frame, u: np.ndarray, iterations: int, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Climb from each whitened point. Returns the end points, log densities and slopes."""
    if weights is None:
        weights = np.broadcast_to(target.dtype(1), (len(u), target.terms))
    weights = weights.astype(target.dtype, copy=False)  # Another type would compile again.
    program = target.compile(_ascend)
    u, values, slopes = in_blocks(lambda *block: program(frame, iterations, *block), 8, u, weights)
    return u.astype(np.float64), values.astype(np.float64) + target.shift, slopes


def _ascend(density: Density, frame: Frame, iterations: Array, u: Array, weights: Array) -> Any:
    """Optax supplies the L-BFGS direction. A trust radius replaces its line search, whose inner
    loop would make every start wait for the slowest."""
    directions = optax.scale_by_lbfgs(memory_size=5)

    def climb(u: Array, weights: Array) -> tuple[Array, Array, Array]:
        objective = jax.value_and_grad(lambda u: -density(frame.colour(u), weights))

        def iterate(i: Array, state: Any) -> Any:
            u, value, gradient, direction, radius, memory = state
            length = jnp.linalg.norm(direction)
            trial = u - direction * jnp.minimum(1, radius / (length + 1e-30))
            length = jnp.minimum(length, radius)
            new_value, new_gradient = objective(trial)
            valid = jnp.isfinite(new_value + jnp.linalg.norm(new_gradient))
            trial, new_gradient = (
                jnp.where(valid, trial, u),
                jnp.where(valid, new_gradient, gradient),
            )
            proposed, memory = directions.update(new_gradient, memory, trial)
            steepness = jnp.linalg.norm(new_gradient)
            downhill = proposed @ new_gradient > 0.01 * jnp.linalg.norm(proposed) * steepness
            steepest = new_gradient * jnp.maximum(1, 3 * length / (steepness + 1e-30))
            proposed = jnp.where(downhill & (i > 0), proposed, steepest)
            reach = jnp.where(i > 0, 4 * length, 10 + jnp.linalg.norm(u) + jnp.sqrt(steepness))
            moved = (trial, new_value, new_gradient, proposed, reach)
            stayed = (u, value, gradient, direction, length / 4)
            better = valid & (new_value <= value)
            return *jax.tree.map(lambda a, b: jnp.where(better, a, b), moved, stayed), memory

        # The first iteration takes a step of zero, and so evaluates the start.
        zero, infinite = jnp.zeros_like(u), jnp.full((), jnp.inf, u.dtype)
        start = (u, infinite, zero, zero, infinite, directions.init(u))
        u, value, gradient, *_ = jax.lax.fori_loop(0, iterations, iterate, start)
        return u, -value, jnp.linalg.norm(gradient)

    return jax.vmap(climb)(*density.shared_out((u, weights)))
