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


def real(x: ArrayLike) -> Array:
    """``x`` as an array of the ambient floating-point type."""
    return jnp.asarray(x, float)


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
    large = x > 15
    log_x = jnp.log(jnp.where(x == 0, 1, x))
    inverse = 1 / jnp.where(large, x, 15)
    w = inverse * inverse
    series = inverse * (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w / 1188))))
    small = jnp.where(large, 1, x)
    direct = lax.lgamma(small + 1) - small * (log_x - 1)
    return jnp.where(large, 0.5 * (LOG_2PI + log_x) + series, jnp.where(x == 0, 0, direct))


def log_gamma_ratio(x: Array, shift: ArrayLike) -> Array:
    """log Γ(x + shift) − log Γ(x), accurate however large x is."""
    rise = jnp.log1p(shift / x)
    gaps = stirling_gap(x + shift) - stirling_gap(x)
    return (x + shift - 1) * rise + shift * (jnp.log(x) - 1) + gaps


def log_beta(a: ArrayLike, b: ArrayLike) -> Array:
    """log B(a, b). JAX's ``betaln`` is good to only six digits once an argument passes 8."""
    a, b = real(a), real(b)
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return lax.lgamma(small) - log_gamma_ratio(large, small)


def scaled_bessel(order: int, z: Array) -> Array:
    """e⁻ᶻ Iₙ(z) for order 0 or 1. JAX's derivative of it cancels to noise at large z."""
    large = z > 60
    far = jnp.where(large, z, 60)
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 9)]
    series = jnp.polyval(real(np.cumprod([1.0, *factors])[::-1].copy()), 1 / far)
    near = (special.i0e, special.i1e)[order](jnp.where(large, 1, z))
    return jnp.where(large, series * lax.rsqrt(2 * math.pi * far), near)


def _outer_tail(log_ratio: Callable[[Array], Array], step: Array) -> Array:
    """|∫ exp(log_ratio(u)) du| over the half-line that ``step`` points along and scales."""
    t = np.arange(-3.4, 2.7, 0.1).reshape((-1,) + (1,) * step.ndim)
    u = np.exp(t - np.exp(-t) + np.exp(t - 1.5))
    weights = 0.1 * u * (1 + np.exp(-t) + np.exp(t - 1.5))
    return jnp.abs(step) * jnp.sum(real(weights) * jnp.exp(log_ratio(real(u) * step)), axis=0)


def _outward(slope: Array, curvature: Array) -> Array:
    """The distance over which a concave log density falls by about 1, pointing downhill."""
    width = 1 / (jnp.abs(slope) + jnp.minimum(jnp.sqrt(curvature), curvature * 4 + 1e-3))
    return lax.stop_gradient(jnp.where(slope > 0, -width, width))


def _gamma_tail(a: Array, x: Array) -> Array:
    """P(a, x) up to a constant, by quadrature in log x, where the density is log-concave."""
    a, x = jnp.broadcast_arrays(a, x)
    step = _outward(a - x, x)
    tail = _outer_tail(lambda u: a * u - x * jnp.expm1(jnp.minimum(u, 30)), step)
    return -jnp.sign(step) * tail * a * jnp.exp(-deviance(a, x) - stirling_gap(a))


def _beta_tail(a: Array, b: Array, x: Array) -> Array:
    """Iₓ(a, b) up to a constant, by quadrature in logit x, where the density is log-concave."""
    a, b, x = jnp.broadcast_arrays(a, b, x)
    z = special.logit(x)
    step = _outward(a - (a + b) * x, (a + b) * x * (1 - x))

    def log_density(u: Array) -> Array:
        return -a * softplus(-z - u) - b * softplus(z + u) - log_beta(a, b)

    return -jnp.sign(step) * _outer_tail(log_density, step)


def _with_shape_derivatives(
    exact: Callable[..., Array],
    density: Callable[..., Array],
    tail: Callable[..., Array],
    upper: float,
) -> Callable[..., Array]:
    """Make a distribution function ``exact(*shapes, x)`` differentiable to any order.

    JAX has at most one derivative in the shapes. These come from ``tail``, a quadrature of the
    same function, which is traced only when a shape varies.
    """
    function = jax.custom_jvp(lambda *args: exact(*args))

    def jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        *shapes, x = primals
        inside = (x > 0) & (x < upper)
        x = jnp.where(inside, x, 0.5)
        value = function(*primals)
        change = jnp.zeros_like(value)
        if not isinstance(tangents[-1], SymbolicZero):
            change += tangents[-1] * density(*shapes, x)
        for i, tangent in enumerate(tangents[:-1]):
            if not isinstance(tangent, SymbolicZero):
                units = [jnp.full_like(shape, j == i) for j, shape in enumerate(shapes)]
                change += tangent * jax.jvp(lambda *s: tail(*s, x), shapes, units)[1]
        return value, jnp.where(inside, change, 0)

    function.defjvp(jvp, symbolic_zeros=True)
    return jax.jit(lambda *args: function(*map(real, args)))


def gamma_log_density(a: Array, x: Array) -> Array:
    """The log density of Gamma(a, 1) at x > 0."""
    return jnp.log(a) - jnp.log(x) - deviance(a, x) - stirling_gap(a)


def beta_log_density(a: Array, b: Array, x: Array) -> Array:
    """The log density of Beta(a, b)."""
    edge = (x == 0) | (x == 1)
    inner = jnp.where(edge, 0.5, x)
    kernel = (a - 1) * jnp.log(inner) + (b - 1) * jnp.log1p(-inner)
    at_edge = lax.stop_gradient(times(jnp.where(x == 0, a, b) - 1, real(-jnp.inf)))
    return jnp.where(edge, at_edge, kernel) - log_beta(a, b)


gammainc = _with_shape_derivatives(
    special.gammainc, lambda a, x: jnp.exp(gamma_log_density(a, x)), _gamma_tail, math.inf
)
gammaincc = _with_shape_derivatives(
    special.gammaincc,
    lambda a, x: -jnp.exp(gamma_log_density(a, x)),
    lambda a, x: -_gamma_tail(a, x),
    math.inf,
)
betainc = _with_shape_derivatives(
    special.betainc, lambda a, b, x: jnp.exp(beta_log_density(a, b, x)), _beta_tail, 1.0
)


def normal_distance(mean: Array, scale: Array) -> Array:
    """E|X| for X ~ Normal(mean, scale)."""
    z = jnp.clip(mean * (math.sqrt(0.5) / scale), -30, 30)
    return mean * lax.erf(z) + scale * math.sqrt(2 / math.pi) * jnp.exp(-z * z)
