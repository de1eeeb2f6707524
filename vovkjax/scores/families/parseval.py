"""Σ p² and E|X − X′| for counts, in a time that does not grow with them.

By Parseval's identity Σ p² is (1/π) ∫ |φ(t)|² dt over [0, π]. For the negative binomial
|φ(t)|² = (1 + g sin²(t/2))⁻ʳ, with g = 4 × variance / r, and for the binomial r = −n. Integrating
by parts, ½E|X − X′| is 2 × variance times the same integral with r + 1 and the factor cos²(t/2).
A negative binomial whose counts are all small is summed directly, which is several times faster.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vovkjax.scores.quadrature import ahead
from vovkjax.scores.special import real

_TERMS, _NEGLECTED = 64, 1e-9  # of a direct sum, and the share of it that may lie beyond them


@partial(jax.jit, static_argnums=(2, 3, 4))
def _sums(r: Array, g: Array, cosine: bool, fine: bool, slopes: bool) -> list[Array]:
    """The integral and, with ``slopes``, its derivatives in r and g, in u = log tan(t/2)."""
    # The integrand bends at u = knee. It then dies within `reach`, or else bends again at 0.
    knee = -0.5 * (jnp.log1p(g) + jnp.log1p(r * jnp.tanh(g)))
    reach = jnp.minimum(-knee, 1 + 8 / jnp.maximum(2 * r - 1, 1e-3))
    centre, slope = lax.stop_gradient((knee + 0.55 * reach, 1.7 + 0.55 * reach))
    step, half = (0.025, 72) if fine else (0.06, 28)
    t = step * np.arange(-half, half + 1)
    nodes = real(np.stack([t, 0.75 * np.sinh(2.3 * t), 0.75 * 2.3 * np.cosh(2.3 * t)], 1))

    def add(totals: list[Array], node: Array) -> tuple[list[Array], None]:
        u = centre + slope * node[0] + node[1]
        small = jnp.exp(-jnp.abs(u))
        shrink = 1 / (1 + small**2)
        sine_squared = jnp.where(u < 0, small**2, 1) * shrink
        log_base = jnp.log1p(g * sine_squared)
        term = (slope + node[2]) * small * shrink * jnp.exp(-r * log_base)
        if cosine:
            term *= jnp.where(u < 0, 1, small**2) * shrink
        terms = [term, -term * log_base, -term * r * sine_squared / (1 + g * sine_squared)]
        return [total + term for total, term in zip(totals, terms, strict=False)], None

    totals = lax.scan(add, [jnp.zeros(knee.shape)] * (3 if slopes else 1), nodes)[0]
    return [total * (2 * step / math.pi) for total in totals]


def _direct(r: Array, g: Array, cosine: bool, slopes: bool) -> tuple[Array, list[Array]]:
    """Whether Σ p(j)², or ½ Σ p(j) (p(j) + p(j + 1)), has ended; and from it, ``_sums``."""
    root = jnp.sqrt(1 + g)
    odds = g / (2 + 2 * root)
    factor, share = odds / (1 + odds), 0.5 * cosine

    def horner(carry: list[Array], j: Array) -> tuple[list[Array], None]:
        last, total, *changes = carry  # in units of p(0), with the derivatives in r and factor
        step = (r + j) / (j + 1)
        ratio = factor * step
        square, slope = ratio * ratio, share + 2 * ratio * total
        moves = zip(changes, (factor * (1 / (j + 1)), step), strict=False)
        changes = [square * change + slope * move for change, move in moves]
        return [last * ratio, 1 - share + share * ratio + square * total, *changes], None

    zero = jnp.zeros(jnp.broadcast_shapes(r.shape, g.shape))
    start, counts = [zero + 1] + [zero] * (3 if slopes else 1), np.arange(_TERMS - 1, -1, -1)
    last, total, *changes = lax.scan(horner, start, real(counts), unroll=4)[0]
    later = factor * jnp.maximum((r + _TERMS) / (_TERMS + 1), 1)  # bounds all later ratios
    ended = (last**2 < _NEGLECTED * total * (1 - later**2)) & (total < 1e20)
    fall, found = 2 * jnp.log1p(odds), [total]
    if slopes:
        by_odds = (changes[1] / (1 + odds) - 2 * r * total) / (1 + odds)
        found += [changes[0] - fall * total, by_odds / (4 * root)]
    return ended.all(), [part * jnp.exp(-r * fall) for part in found]


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
@partial(jax.jit, static_argnums=(2, 3, 4))
def _quickest(r: Array, g: Array, cosine: bool, fine: bool, slopes: bool) -> list[Array]:
    """``_sums``, from a direct sum if the counts are so small that it ends in every entry."""
    if fine:
        return _sums(r, g, cosine, fine, slopes)

    def integrate(state: Any) -> Any:
        # Unless it reads the state, XLA moves the integral out of the loop and always takes it.
        return True, _sums(r, jnp.where(state[0], 0, g), cosine, fine, slopes)

    # Under vmap a cond would go both ways. This loop runs once if any member needs it.
    return lax.while_loop(lambda state: ~state[0], integrate, _direct(r, g, cosine, slopes))[1]


@_quickest.defjvp
def _quickest_jvp(cosine: bool, fine: bool, slopes: bool, primals: Any, tangents: Any) -> Any:
    """Second derivatives come from the integral, since a while loop has no pass backwards."""
    return jax.jvp(lambda r, g: _sums(r, g, cosine, fine, slopes), primals, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def negative_binomial(r: Array, g: Array, cosine: bool, fine: bool) -> Array:
    """(1/π) ∫ (1 + g sin²(t/2))⁻ʳ dt, with the factor cos²(t/2) if ``cosine``."""
    return _quickest(r, g, cosine, fine, False)[0]


@negative_binomial.defjvp
def _negative_binomial_jvp(
    cosine: bool, fine: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value, by_r, by_g = _quickest(*primals, cosine, fine, True)
    return value, by_r * tangents[0] + by_g * tangents[1]


@partial(jax.jit, static_argnums=2)
def binomial(n: Array, g: Array, cosine: bool) -> Array:
    """(1/π) ∫ (1 − g sin²(t/2))ⁿ dt, with the factor cos²(t/2) if ``cosine``.

    The integrand is periodic, or below exp(−depth) where the nodes stop, so the midpoint rule is
    exact to rounding.
    """
    depth, count = (36, 20) if g.dtype == jnp.float64 else (17, 10)
    reach = lax.stop_gradient(jnp.arcsin(lax.rsqrt(jnp.maximum(n * g / depth, 1))))
    x = ahead((np.arange(count) + 0.5) / count, reach.ndim) * reach
    series: Any = 1.0  # sin(x) / x, since XLA does not vectorise the sine on a CPU
    for k in range(count // 2 + 1, 0, -1):
        series = 1 - series * (x * x) * (1 / (2 * k * (2 * k + 1)))
    sine_squared = (x * series) ** 2
    terms = jnp.exp(n * jnp.log1p(-g * sine_squared))
    return (terms * (1 - sine_squared) if cosine else terms).sum(0) * reach * (2 / math.pi / count)
