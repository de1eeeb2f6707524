"""Incomplete gamma and beta functions that can be differentiated twice in every argument."""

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

from vovkjax.scores.special import deviance, log_beta, real, softplus, stirling_gap, times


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


def _log_logit_density(a: Array, b: Array, z: Array) -> Array:
    """The log density of logit X for X ~ Beta(a, b)."""
    return -a * softplus(-z) - b * softplus(z) - log_beta(a, b)


def _beta_tail(a: Array, b: Array, z: Array) -> Array:
    """``betainc`` up to a constant, by quadrature in the logit, whose density is log-concave."""
    x, rest = lax.logistic(z), lax.logistic(-z)
    step = _outward(a * rest - b * x, (a + b) * x * rest)
    return -jnp.sign(step) * _outer_tail(lambda u: _log_logit_density(a, b, z + u), step)


def _betainc(a: Array, b: Array, z: Array) -> Array:
    """JAX's continued fraction loses a digit for each digit of a + b, so large shapes integrate."""
    large = (a + b > _large(z)) & jnp.isfinite(z)
    tail = _beta_tail(a, b, jnp.where(large, z, 0))
    flip = z > jnp.log((a + 1) / (b + 1))
    a, b = jnp.where(large, 1, jnp.where(flip, b, a)), jnp.where(large, 1, jnp.where(flip, a, b))
    fraction = special.betainc(a, b, lax.logistic(jnp.where(flip, -z, z)))
    return jnp.where(large, tail + jnp.signbit(tail), jnp.where(flip, 1 - fraction, fraction))


def _gammainc(side: int, a: Array, x: Array) -> Array:
    """The lower (side −1) or upper (side 1) incomplete gamma function.

    JAX's series needs √a steps, so large shapes use Temme's (1979) uniform expansion.
    """
    large = a > _large(x)
    gap = jnp.maximum(deviance(a, x), 0)
    root = jnp.sign(x - a) * jnp.sqrt(gap)
    eta = jnp.clip(root * jnp.sqrt(2 / a), -1, 1)
    first = jnp.polyval(
        real(np.array([-139 / 777600, 1 / 2835, 1 / 864, -2 / 135, 1 / 12, -1 / 3])), eta
    )
    second = jnp.polyval(real(np.array([1 / 378, -1 / 288, -1 / 540])), eta)
    correction = jnp.exp(-gap) * (first + second / a) * lax.rsqrt(2 * math.pi * a)
    series = (special.gammaincc if side > 0 else special.gammainc)(jnp.where(large, 1, a), x)
    return jnp.where(large, 0.5 * lax.erfc(side * root) + side * correction, series)


def _large(x: Array) -> float:
    return 1e4 if x.dtype == jnp.float64 else 100


def _with_shape_derivatives(
    exact: Callable[..., Array],
    density: Callable[..., Array],
    tail: Callable[..., Array],
    lower: float,
) -> Callable[..., Array]:
    """Make a distribution function ``exact(*shapes, x)`` differentiable to any order.

    JAX has at most one derivative in the shapes. These come from ``tail``, a quadrature of the
    same function, which is traced only when a shape varies.
    """
    function = jax.custom_jvp(lambda *args: exact(*args))

    def jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        *shapes, x = primals
        inside = (x > lower) & (x < math.inf)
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


#: P(a, x) and Q(a, x) = 1 − P(a, x).
gammainc = _with_shape_derivatives(
    partial(_gammainc, -1), lambda a, x: jnp.exp(gamma_log_density(a, x)), _gamma_tail, 0
)
gammaincc = _with_shape_derivatives(
    partial(_gammainc, 1),
    lambda a, x: -jnp.exp(gamma_log_density(a, x)),
    lambda a, x: -_gamma_tail(a, x),
    0,
)
#: Iₓ(a, b) as a function of (a, b, logit x), which keeps the digits of 1 − x.
betainc = _with_shape_derivatives(
    _betainc, lambda a, b, z: jnp.exp(_log_logit_density(a, b, z)), _beta_tail, -math.inf
)
