"""Σ p² for the negative binomial, in a time that does not grow with the counts.

By Parseval's identity it is (1/π) ∫ |φ(t)|² dt over [0, π], where the characteristic function has
|φ(t)|² = (1 + g sin²(t/2))⁻ʳ and g = 4 × variance / r. The integral is taken in u = log tan(t/2).
"""

from __future__ import annotations

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vovkjax.scores.special import real


@partial(jax.jit, static_argnums=(2, 3))
def _sums(r: Array, g: Array, fine: bool, slopes: bool) -> list[Array]:
    """The integral and, with ``slopes``, its derivatives in r and g, in one pass."""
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
        terms = [term, -term * log_base, -term * r * sine_squared / (1 + g * sine_squared)]
        return [total + term for total, term in zip(totals, terms, strict=False)], None

    totals = lax.scan(add, [jnp.zeros(knee.shape)] * (3 if slopes else 1), nodes)[0]
    return [total * (2 * step / math.pi) for total in totals]


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def squared_norm(r: Array, g: Array, fine: bool) -> Array:
    return _sums(r, g, fine, False)[0]


@squared_norm.defjvp
def _squared_norm_jvp(
    fine: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value, by_r, by_g = _sums(*primals, fine, True)
    return value, by_r * tangents[0] + by_g * tangents[1]
