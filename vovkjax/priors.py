"""Priors that NumPyro lacks."""

from __future__ import annotations

import math
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.distributions.util import validate_sample

from vovkjax.errors import ModelError

__all__ = ["UniformBall"]


class Ball(constraints.Constraint):
    """Vectors whose Euclidean norm is at most ``radius``, up to rounding."""

    event_dim = 1

    def __init__(self, radius: ArrayLike) -> None:
        self.radius = radius

    def __call__(self, x: Any) -> jax.Array:
        norm = jnp.linalg.norm(x / jnp.expand_dims(self.radius, -1), axis=-1)
        return norm <= 1 + 8 * jnp.finfo(norm.dtype).eps

    def __repr__(self) -> str:
        return f"Ball(radius={self.radius})"

    def feasible_like(self, prototype: Any) -> jax.Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.radius,), (("radius",), {})

    def eq(self, other: object, static: bool = False) -> Any:
        return isinstance(other, Ball) and (
            self.radius is other.radius or (np if static else jnp).all(self.radius == other.radius)
        )


def _log_volume(radius: ArrayLike, dim: int) -> jax.Array:
    return dim * jnp.log(radius) + (dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1))


@partial(jax.jit, static_argnums=1)  # Every public call traces the model, and so this.
def _log_shrinkage(x: jax.Array, dim: int) -> jax.Array:
    """log(P(a, x) / xᵃ) / d, with a = d/2 and P the regularised lower incomplete gamma function.

    The ratio is smooth at x = 0, where both its parts vanish. It is found without a loop, which
    ``gammainc`` would need, from the Poisson weights w(k) = e⁻ˣ xᵏ / Γ(k + 1):

    - below a + 1, P = w(a) + w(a + 1) + …, which falls at least as fast as exp(−j²/2(a + j));
    - above, 1 − P = w(a − 1) + w(a − 2) + …, a finite sum, plus erfc(√x) if d is odd.
    """
    a, eps = dim / 2, float(jnp.finfo(x.dtype).eps)
    switch = a + 1
    # Each side is summed relative to its first term, in powers of a ratio of at most 1.
    rising = np.cumsum(np.log(switch / (a + np.arange(1, 40 + 10 * math.sqrt(a)))))
    falling = np.cumsum(np.log(np.arange(a - 1, 0.75, -1) / switch))

    def series(log_terms: np.ndarray, ratio: jax.Array) -> jax.Array:
        # One vector operation compiles far faster than Horner's rule. The first power stays
        # outside the logarithm, which keeps the derivative right at zero.
        log_terms = log_terms[log_terms > math.log(eps) - 2].astype(x.dtype)
        log_ratio = jnp.log(jnp.maximum(ratio, eps))[..., None]
        powers = np.arange(len(log_terms), dtype=x.dtype)
        return 1 + ratio * jnp.sum(jnp.exp(log_terms + powers * log_ratio), axis=-1)

    below = x < switch
    low, high = jnp.where(below, x, switch), jnp.where(below, switch, x)
    log_low = jnp.log(series(rising, low / switch)) - low - math.lgamma(a + 1)
    log_x = jnp.log(high)
    upper = lax.erfc(jnp.sqrt(high)) if dim % 2 else jnp.zeros_like(high)
    if dim > 1:
        # log w(a − 1), with its large parts cancelled on the host.
        at_switch = (a - 1) * math.log(switch) - switch - math.lgamma(a)
        first = (a - 1) * jnp.log(high / switch) - (high - switch) + at_switch
        upper += jnp.exp(first) * series(falling, switch / high)
    return jnp.where(below, log_low / dim, jnp.log1p(-upper) / dim - log_x / 2)


class BallTransform(Transform):
    """Maps z ∈ ℝᵈ to direction z/‖z‖ and radius B·F(‖z‖²)^(1/d), with F the χ²_d cdf.

    A standard normal z becomes uniform on the ball, so the Jacobian is the normal density times
    the ball's volume, and a posterior piled against the boundary keeps Gaussian tails in z.
    """

    def __init__(self, radius: ArrayLike) -> None:
        self.radius = radius

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.real_vector

    @property
    def codomain(self) -> constraints.Constraint:
        return Ball(self.radius)

    def __call__(self, x: Any) -> jax.Array:
        z = jnp.asarray(x, jnp.result_type(x, float))
        half_square = jnp.sum(z * z, axis=-1) / 2
        factor = jnp.exp(_log_shrinkage(half_square, z.shape[-1])) / math.sqrt(2)
        return z * (self.radius * factor)[..., None]

    def _inverse(self, y: Any) -> jax.Array:
        unit = jnp.asarray(y) / jnp.expand_dims(self.radius, -1)
        dim, info = unit.shape[-1], jnp.finfo(unit.dtype)
        square = jnp.sum(unit * unit, axis=-1)
        # Points on the boundary have no preimage; they get that of a point just inside.
        inside = jnp.clip(square, info.tiny**0.5, 1 - 8 * info.eps)
        log_square = jnp.log(inside)

        def newton(_: int, log_x: jax.Array) -> jax.Array:
            # log P is concave in log x, so steps that start below the root stay below it.
            value, slope = jax.jvp(
                lambda u: u + 2 * _log_shrinkage(jnp.exp(u), dim), (log_x,), (jnp.ones_like(log_x),)
            )
            return log_x + jnp.clip((log_square - value) / jnp.maximum(slope, info.eps), -1, 1)

        log_x = lax.fori_loop(0, 50, newton, log_square + math.lgamma(dim / 2 + 1) * 2 / dim)
        stretch = jnp.exp(-_log_shrinkage(jnp.exp(log_x), dim)) * math.sqrt(2)
        return unit * stretch[..., None]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> jax.Array:
        dim = jnp.shape(x)[-1]
        normal = -jnp.sum(x * x, axis=-1) / 2 - dim / 2 * math.log(2 * math.pi)
        return normal + _log_volume(self.radius, dim)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.radius,), (("radius",), {})

    def eq(self, other: object, static: bool = False) -> Any:
        return isinstance(other, BallTransform) and self.codomain.eq(other.codomain, static)


biject_to.register(Ball, lambda ball: BallTransform(ball.radius))


class UniformBall(Distribution):
    """The uniform distribution on {θ ∈ ℝᵈ : ‖θ‖₂ ≤ radius}.

    Args:
        radius: positive. An array gives a batch of balls.
        dim: d, the length of a draw.
    """

    arg_constraints = {"radius": constraints.positive}
    reparametrized_params = ["radius"]
    pytree_data_fields = ("radius",)

    def __init__(self, radius: ArrayLike, dim: int, *, validate_args: bool | None = None) -> None:
        if not isinstance(dim, Integral) or dim < 1:
            raise ModelError(f"UniformBall's dim must be a positive integer; got {dim!r}.")
        if isinstance(radius, int | float) and not 0 < radius < math.inf:
            raise ModelError(f"UniformBall's radius must be positive and finite; got {radius!r}.")
        self.radius: Any = radius
        super().__init__(jnp.shape(radius), (int(dim),), validate_args=validate_args)

    @property
    def dim(self) -> int:
        return self.event_shape[0]

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return Ball(self.radius)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        # Dropping two coordinates of a uniform point on the sphere in ℝᵈ⁺² leaves one in the ball.
        z = jax.random.normal(key, (*sample_shape, *self.batch_shape, self.dim + 2))
        return z[..., 2:] * (self.radius / jnp.linalg.norm(z, axis=-1))[..., None]

    @validate_sample
    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> jax.Array:
        return jnp.where(Ball(self.radius)(value), -self.entropy(), -jnp.inf)

    def entropy(self) -> jax.Array:
        return _log_volume(self.radius, self.dim)

    @property
    def mean(self) -> jax.Array:
        return jnp.zeros(self.shape())

    @property
    def variance(self) -> jax.Array:
        return jnp.broadcast_to(
            jnp.expand_dims(self.radius, -1) ** 2 / (self.dim + 2), self.shape()
        )
