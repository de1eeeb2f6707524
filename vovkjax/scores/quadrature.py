"""Nodes and weights for integrals and long sums, and the inverse of a distribution function.

Nodes lie along the first axis, ahead of the batch axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vovkjax.scores.special import real

BLOCKS = 96
EXACT_BLOCKS = 12


@dataclass
class Grid:
    """The resolution of one evaluation, and whether anything in it was approximated.

    A fine grid has twice the nodes and reaches further into the tails. Its distance from the
    ordinary grid is the error estimate.
    """

    fine: bool = False
    used: bool = False


def ahead(values: np.ndarray | Array, ndim: int) -> Array:
    """Give ``values`` ``ndim`` batch axes after its first, padding on their left."""
    padding = (1,) * (ndim + 1 - values.ndim)
    return real(values.reshape(values.shape[:1] + padding + values.shape[1:]))


def joined(groups: list[Array], shape: tuple[int, ...]) -> Array:
    """Groups of points, broadcast to one batch shape and sorted along the first axis."""
    groups = [jnp.broadcast_to(ahead(g, len(shape)), g.shape[:1] + shape) for g in groups]
    return groups[0] if len(groups) == 1 else jnp.sort(jnp.concatenate(groups), axis=0)


def integration_nodes(knots: Array, low: Array, high: Array, grid: Grid) -> tuple[Array, Array]:
    """Double-exponential nodes and weights on each piece of [low, high] between sorted knots.

    The integrand may have a kink or a singularity at any knot. An infinite end takes its scale
    from the spread of the knots (Takahasi and Mori, 1974).
    """
    grid.used = True
    h, half = (0.1, 35) if grid.fine else (0.2, 16)
    t = h * np.arange(-half, half + 1)
    ndim = knots.ndim - 1
    u = 1 / (1 + np.exp(-math.pi * np.sinh(t)))
    du = ahead(h * math.pi * np.cosh(t) * u * u[::-1], ndim)
    far = np.exp(0.5 * math.pi * np.sinh(t))
    dfar = ahead(h * 0.5 * math.pi * np.cosh(t) * far, ndim)
    spread = lax.stop_gradient(knots[-1] - knots[0]) / 4

    def between(a: Array, b: Array) -> tuple[Array, Array]:
        # Measuring from the nearer end keeps nodes apart beside a singularity at zero.
        offset = ahead(np.minimum(u, u[::-1]), ndim) * (b - a)
        return jnp.where(ahead(t, ndim) < 0, a + offset, b - offset), du * jnp.abs(b - a)

    def beyond(knot: Array, end: Array, sign: int) -> tuple[Array, Array]:
        finite = jnp.isfinite(end)
        x, w = between(knot, jnp.where(finite, end, knot))
        outward = knot + sign * spread * ahead(far, ndim)
        return jnp.where(finite, x, outward), jnp.where(finite, w, spread * dfar)

    inner = between(knots[:-1, None], knots[1:, None])
    pieces = zip(beyond(knots[0], low, -1), inner, beyond(knots[-1], high, 1), strict=True)
    x, w = (jnp.concatenate([a, b.reshape((-1, *a.shape[1:])), c]) for a, b, c in pieces)
    return x, w


def block_edges(start: Array, stop: Array, grid: Grid) -> Array:
    """Cut the integers in [start, stop) into blocks that widen in proportion to their position.

    Blocks are two wide, which ``summation_nodes`` sums exactly, if the range allows it.
    """
    grid.used = True
    blocks, exact = (3 * BLOCKS, 3 * EXACT_BLOCKS) if grid.fine else (BLOCKS, EXACT_BLOCKS)
    j = np.arange(blocks + 1)
    ndim = jnp.ndim(stop - start)
    t = ahead(np.maximum(j - exact, 0) / (blocks - exact), ndim)
    extra = jnp.maximum(stop - start - 2 * blocks, 0)
    growth = jnp.log1p(extra / (start + 2 * exact)) + 1e-3
    share = jnp.expm1(growth * t) / jnp.expm1(growth)
    return jnp.minimum(start + ahead(2.0 * j, ndim) + jnp.round(extra * share), stop)


def summation_nodes(edges: Array) -> tuple[Array, Array]:
    """The two-point Gauss rule for a sum over each block of integers between ``edges``.

    Nodes come in increasing order, and are integers in blocks that are one or two wide.
    """
    width = edges[1:] - edges[:-1]
    middle = jnp.where(width > 0, edges[:-1] + (width - 1) / 2, edges[0])
    offset = jnp.where(width > 2, jnp.sqrt(jnp.abs(width**2 - 1) / 12), 0.5 * (width == 2))
    shape = (-1, *edges.shape[1:])
    nodes = jnp.stack([middle - offset, middle + offset], axis=1).reshape(shape)
    return nodes, jnp.repeat(width / 2, 2, axis=0)


def invert(cdf: Callable[[Array], Array], q: Array, low: Array, high: Array) -> Array:
    """The least floating-point x in [low, high] with cdf(x) ≥ q. It has no derivative.

    Bisecting the bit patterns needs one step per bit, whatever the location and scale.
    """
    q, low, high = jnp.broadcast_arrays(*map(lax.stop_gradient, (q, low, high)))
    # Cutting the parameters' derivatives here spares differentiating the loop.
    function, parameters = jax.closure_convert(lambda x: cdf(x), q)
    parameters = lax.stop_gradient(parameters)
    info = jnp.iinfo(jnp.result_type(int))

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ info.max, bits)

    def number(rank: Array) -> Array:
        return lax.bitcast_convert_type(flip(rank), q.dtype)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = bracket
        middle = (a >> 1) + (b >> 1) + (a & b & 1)
        below = function(number(middle), *parameters) < q
        return jnp.where(below, jnp.minimum(middle + 1, b), a), jnp.where(below, b, middle)

    bracket = tuple(flip(lax.bitcast_convert_type(x, info.dtype)) for x in (low, high))
    return number(lax.fori_loop(0, info.bits, halve, bracket)[1])
