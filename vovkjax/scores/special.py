"""Special functions whose values and first two derivatives hold at zero and in the tails."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special
from jax.typing import ArrayLike

LOG_2PI = math.log(2 * math.pi)
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def real(x: ArrayLike) -> Array:
    """``x`` as an array of the ambient floating-point type."""
    return jnp.asarray(x, float)


def namespace(x: Any) -> Any:
    """NumPy for its own arrays, on which each ``jax.numpy`` call would first be compiled."""
    return np if isinstance(x, np.ndarray) else jnp


def limits() -> tuple[float, float]:
    """The least and greatest magnitudes whose squares the ambient precision still holds."""
    root = 4 * math.sqrt(float(jnp.finfo(jnp.result_type(float)).tiny))
    return root, 1 / root


def guarded(
    function: Callable[[Array], Array], x: Array, keep: Callable[[Array], Array], safe: ArrayLike
) -> Array:
    """``function(x)``, differentiated only where ``keep`` accepts its value.

    Elsewhere the derivative is zero and not 0 × ∞. The function must be harmless at ``safe``.
    """
    value = lax.stop_gradient(function(x))
    kept = keep(value)
    return jnp.where(kept, function(jnp.where(kept, x, safe)), value)


def clamp(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """Like ``clip``, but at a tie the whole derivative goes to x."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def safe_log(x: Array) -> Array:
    """log x, with derivative zero at x = 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def times(count: Array, log_p: Array) -> Array:
    """count × log_p, where 0 × −∞ is 0."""
    return count * jnp.where(count == 0, 0, log_p)


def log_add(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ), with a finite derivative where both are −∞."""
    empty = (a == -jnp.inf) & (b == -jnp.inf)
    return jnp.where(empty, -jnp.inf, jnp.logaddexp(jnp.where(empty, 0, a), b))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + eˣ). Its derivative costs one exponential and no logarithm."""
    return lax.max(x, x.dtype.type(0)) + lax.log1p(lax.exp(-lax.abs(x)))


softplus.defjvps(lambda dx, _, x: dx * lax.logistic(x))


@jax.custom_jvp
def deviance(x: Array, mean: Array) -> Array:
    """x log(x / mean) + mean − x, half the Poisson deviance.

    Written in the one rounded ratio, it keeps its accuracy where large terms would cancel.
    """
    ratio = mean / jnp.where(x == 0, 1, x)
    value = jnp.where(x == 0, mean, x * ((ratio - 1) - jnp.log(ratio)))
    return jnp.where(mean == jnp.inf, jnp.inf, value)


@partial(deviance.defjvp, symbolic_zeros=True)
def _deviance_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (x, mean), (dx, dmean) = primals, tangents
    ratio = x / jnp.where(mean == 0, 1, mean)
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(dx * jnp.log(jnp.where(ratio == 0, 1, ratio)))
    if not isinstance(dmean, SymbolicZero):
        terms.append(dmean * (1 - ratio))
    return deviance(x, mean), sum(terms[1:], terms[0])


@jax.jit
def stirling_gap(x: Array) -> Array:
    """log x! − (x log x − x), so that log Poisson(x; m) = −deviance(x, m) − stirling_gap(x)."""
    # Stirling's series holds from 8 up; below that, step up by 8. Unlike XLA's lgamma, this
    # stays a small program when differentiated.
    small = x < 8
    low = jnp.where(small & (x != 0), x, 1)
    z = jnp.where(small, low + 8, x)
    w = 1 / (z * z)
    series: Any = STIRLING[-1]
    for coefficient in STIRLING[-2::-1]:
        series = series * w + coefficient
    u, v = low * (low + 9), low + 8
    rising = (u + 8) * (u + 14) * (u + 18) * (u + 20)
    step = low * jnp.log1p(8 / low) - jnp.log(rising * math.exp(8) / v**8)
    value = 0.5 * (LOG_2PI + jnp.log(z)) + series / z + jnp.where(small, step, 0)
    return jnp.where(x == 0, 0, value)


@jax.jit
def log_gamma_ratio(x: Array, shift: ArrayLike) -> Array:
    """log Γ(x + shift) − log Γ(x), accurate however large x is."""
    rise = jnp.log1p(shift / x)
    gaps = stirling_gap(x + shift) - stirling_gap(x)
    return (x + shift - 1) * rise + shift * (jnp.log(x) - 1) + gaps


@jax.jit
def log_beta(a: Array, b: Array) -> Array:
    """log B(a, b). JAX's ``betaln`` is good to only six digits once an argument passes 8."""
    gaps = stirling_gap(a) + stirling_gap(b) - stirling_gap(a + b)
    return gaps - a * jnp.log1p(b / a) - b * jnp.log1p(a / b) + jnp.log(1 / a + 1 / b)


@partial(jax.jit, static_argnums=0)
def scaled_bessel(order: int, z: Array) -> Array:
    """e⁻ᶻ Iₙ(z) for order 0 or 1. JAX's derivative of it cancels to noise at large z."""
    large = z > 60
    far = jnp.where(large, z, 60)
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 9)]
    series = jnp.polyval(real(np.cumprod([1.0, *factors])[::-1].copy()), 1 / far)
    near = (special.i0e, special.i1e)[order](jnp.where(large, 1, z))
    return jnp.where(large, series * lax.rsqrt(2 * math.pi * far), near)


def normal_distance(mean: Array, scale: Array) -> Array:
    """E|X| for X ~ Normal(mean, scale)."""
    z = jnp.clip(mean * (math.sqrt(0.5) / scale), -30, 30)
    return mean * lax.erf(z) + scale * math.sqrt(2 / math.pi) * jnp.exp(-z * z)
