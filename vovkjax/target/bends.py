"""Second derivatives by forward differentiation, where differences of gradients would be dear."""

from __future__ import annotations

from functools import partial

import jax
import numpy as np
from jax import Array

from vovkjax.target.density import Density
from vovkjax.target.programs import in_blocks
from vovkjax.target.target import Target

_STEP = 1e-3


def bends(target: Target, z: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """The log density's Hessian times ``scale``, whose columns are about one sd long.

    All the directions share one evaluation of each row's loss. None if that does not pay for its
    compilation, or if JAX's second derivative is missing or is not the gradient's slope.
    """
    if not target.dear:
        return None
    try:
        program = partial(target.compile(_bends), z)
        found = in_blocks(program, target.batch(min(len(z), 128)), scale.T).T
    except (NotImplementedError, TypeError):
        return None
    u = np.cos(np.arange(len(z)) + 0.5) / np.sqrt(len(z))
    ahead, behind = target.value_and_grad(z + np.outer([_STEP, -_STEP], scale @ u))[1]
    with np.errstate(invalid="ignore"):
        slope = (ahead - behind) @ scale / (2 * _STEP)
        agrees = np.linalg.norm(found @ u @ scale - slope) < 1e-6 * np.linalg.norm(slope)
    return found if agrees else None


def _bends(density: Density, z: Array, directions: Array) -> Array:
    gradient = jax.grad(density.__call__)
    return jax.vmap(lambda direction: jax.jvp(gradient, (z,), (direction,))[1])(directions)


def row_slopes(target: Target, z: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The derivatives of each row's loss along the columns of ``scale``, as rows × d."""
    program = partial(target.compile(_row_slopes), z)
    return in_blocks(program, target.width(min(len(z), 256)), scale.T).T


def _row_slopes(density: Density, z: Array, directions: Array) -> Array:
    def losses(z: Array) -> Array:
        return density.program(z, density.operands.arrays)[2]

    return jax.vmap(lambda direction: jax.jvp(losses, (z,), (direction,))[1])(directions)
