"""The distribution functions of the Poisson, the negative binomial and the binomial.

Up to small counts they add the masses, each of which follows from the last by a product. That is
many times faster than the incomplete gamma and beta functions, which serve the other counts.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from vovkjax.scores import incomplete
from vovkjax.scores.special import real, safe_log

_RUN = 8  # terms between two looks at whether any count needs more


def _range(x: Array) -> tuple[int, float]:
    """The greatest count, and the log of the factor by which terms can be scaled either way.

    Where p(0) underflows even after scaling, F is below the rounding error at all these counts.
    """
    return (512, 600.0) if x.dtype == jnp.float64 else (96, 72.0)


def _series(first: Array, ratio: Callable[[Array, Array], Array], k: Array) -> Array:
    """t(0) + … + t(k), where t(j + 1) / t(j) = ratio(j, 1 / (j + 1))."""
    shape = jnp.broadcast_shapes(first.shape, k.shape)
    counts = np.arange(_range(first)[0] + _RUN).reshape(-1, _RUN)
    last = jnp.max(k, initial=0)

    def run(carry: tuple[Array, Array], j: Array, share: Array) -> tuple[Array, Array]:
        term, total = carry
        for i in range(_RUN):
            total += jnp.where(j[i] <= k, term, 0)
            term *= ratio(j[i], share[i])
        return term, total

    def step(carry: tuple[Array, Array], xs: tuple[Array, Array]) -> tuple[Any, None]:
        return lax.cond(xs[0][0] <= last, run, lambda carry, *_: carry, carry, *xs), None

    start = jnp.broadcast_to(first, shape), jnp.zeros(shape)
    return lax.scan(step, start, (real(counts), real(1 / (counts + 1))))[0][1]


def _head(log_first: Array, factor: Array, r: Array | None, k: Array) -> Array:
    """p(0) + … + p(k), where p(j + 1) / p(j) = factor · (r + j) / (j + 1), or factor / (j + 1)."""
    room = _range(factor)[1]
    lift = lax.stop_gradient(jnp.clip(-log_first - room, 0, room))

    def ratio(j: Array, share: Array) -> Array:
        return factor * (share if r is None else (r + j) * share)

    return _series(jnp.exp(log_first + lift), ratio, k) * jnp.exp(-lift)


def _is_near(k: Array) -> Array:
    return jnp.all(k <= _range(k)[0])


@jax.custom_jvp
def poisson(rate: Array, k: Array) -> Array:
    """P(X ≤ k), for a whole k ≥ 0."""
    return lax.cond(
        _is_near(k),
        lambda: jnp.minimum(_head(-rate, rate, None, k), 1),
        lambda: incomplete.gammaincc(k + 1, rate),
    )


@poisson.defjvp
def _poisson_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    rate, k = primals
    inside = rate > 0
    mass = jnp.exp(incomplete.gamma_log_density(k + 1, jnp.where(inside, rate, 1)))
    return poisson(rate, k), -tangents[0] * jnp.where(inside, mass, k == 0)


def _negative_binomial(r: Array, odds: Array, k: Array) -> Array:
    return lax.cond(
        _is_near(k),
        lambda: _head(-r * jnp.log1p(odds), odds / (1 + odds), r, k),
        lambda: incomplete.betainc(r, k + 1, -safe_log(odds)),
    )


@jax.custom_jvp
def negative_binomial(r: Array, odds: Array, k: Array, mass: Array) -> Array:
    """P(X ≤ k), for a whole k ≥ 0. ``mass`` is p(k), which gives the derivative in the odds."""
    return jnp.minimum(_negative_binomial(r, odds, k), 1)


@partial(negative_binomial.defjvp, symbolic_zeros=True)
def _negative_binomial_jvp(primals: tuple[Array, ...], tangents: Any) -> tuple[Array, Array]:
    r, odds, k, mass = primals
    if isinstance(tangents[0], SymbolicZero):
        value = _negative_binomial(r, odds, k)
        change = jnp.zeros_like(value)
    else:  # Forwards, so that the loop stores nothing for a pass backwards.
        value, slope = jax.jvp(lambda r: _negative_binomial(r, odds, k), (r,), (jnp.ones_like(r),))
        change = tangents[0] * slope
    if not isinstance(tangents[1], SymbolicZero):
        change -= tangents[1] * ((k + r) * mass / (1 + odds))
    return jnp.minimum(value, 1), change


@jax.custom_jvp
def binomial(n: Array, logit: Array, k: Array, mass: Array) -> Array:
    """P(X ≤ k), for a whole k from 0 to n. ``mass`` is p(k).

    The sum runs down from k, since p(0) underflows at small counts too if successes are likely.
    """

    def near() -> Array:
        against = jnp.exp(-logit)
        total = _series(mass, lambda j, _: against * ((k - j) / (n - k + j + 1)), k)
        faint = mass < np.exp(-_range(mass)[1])  # k then lies in one tail or the other
        return jnp.where(faint, k > n * lax.logistic(logit), jnp.minimum(total, 1))

    below = lax.cond(
        _is_near(k), near, lambda: incomplete.betainc(jnp.maximum(n - k, 1), k + 1, -logit)
    )
    return jnp.where(k >= n, 1, below)


@binomial.defjvp
def _binomial_jvp(primals: tuple[Array, ...], tangents: Any) -> tuple[Array, Array]:
    n, logit, k, mass = primals
    return binomial(*primals), -tangents[1] * ((n - k) * lax.logistic(logit) * mass)
