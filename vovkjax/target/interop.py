"""The generalized posterior in the forms that other samplers take."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vovkjax.errors import ModelError
from vovkjax.models.glm import GLM
from vovkjax.models.model import Model, as_model
from vovkjax.models.run import Run
from vovkjax.models.sites import divert, incur
from vovkjax.scores import unwrap
from vovkjax.target.checks import checked, refuse_impossible
from vovkjax.target.execution import execute
from vovkjax.target.losses import site_losses
from vovkjax.target.start import starting_point
from vovkjax.target.target import build
from vovkjax.target.views import site_values


def learning_rate(eta: Any) -> float:
    """``eta`` as a float, if it is a finite number that is not negative."""
    value = eta.item() if getattr(eta, "shape", None) == () else eta
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < np.inf
    ):
        raise ModelError(f"eta must be a finite number, 0 or more; got {eta!r}.")
    return float(value)


def _tempered_loss(outcomes: Any, loss: Any, eta: float) -> Array:
    losses = site_losses(outcomes, loss).values()
    return sum((eta * part.sum() for part in losses if eta > 0), jnp.zeros(()))


def tempered(model: Model | Callable[..., Any], loss: Any, eta: float) -> Callable[..., Any]:
    """A plain NumPyro model whose posterior is prior × exp(−eta · summed loss).

    It takes the arguments of ``model``; that of a ``glm`` takes the columns by name. Its observed
    sites are replaced by one factor, ``"tempered_loss"``.
    """
    eta, described = learning_rate(eta), as_model(model)

    def tempered_model(*args: Any, **kwargs: Any) -> Any:
        if isinstance(described, GLM):
            with jax.ensure_compile_time_eval():
                bound = described.bind(*args or [kwargs])
            call = partial(bound.fn, **bound.rows, **bound.constants, **bound.static)
        else:
            call = partial(described.fn, *args, **described.constants, **kwargs)
        result, outcomes = divert(call, described.factors)
        for site, outcome in outcomes.items():  # NumPyro's first run of a model is not traced.
            if outcome.y is not None and unwrap(outcome.distribution)[0].support.is_discrete:
                seen = outcome.observed()
                if not any(isinstance(part, jax.core.Tracer) for part in seen):
                    refuse_impossible(site, site, *map(np.asarray, seen))
        if outcomes:
            incur("tempered_loss", _tempered_loss(outcomes, loss, eta))
        return result

    return tempered_model


class Potential(NamedTuple):
    """Functions of a dictionary from latent site to unconstrained array, in JAX's own precision.

    Attributes:
        potential_fn: minus the unnormalised log posterior, Jacobian included.
        init_params: a point at which it is finite.
        postprocess_fn: maps one point to the values of the sites.
    """

    potential_fn: Callable[[dict[str, Array]], Array]
    init_params: dict[str, Array]
    postprocess_fn: Callable[[dict[str, Array]], dict[str, Array]]


def potential(model: Model | Callable[..., Any], data: Any, *, loss: Any, eta: float) -> Potential:
    """The posterior for ``numpyro.infer.NUTS(potential_fn=...)`` or for BlackJAX."""
    eta = learning_rate(eta)
    target = checked(build(as_model(model).bind(data), loss, eta)).without_decentring()
    shapes = target.structure.shapes

    def run(params: dict[str, Array]) -> Run:
        z = jnp.concatenate([jnp.ravel(params[name]) for name in shapes])
        return execute(
            target.bound, target.baked, jax.tree.map(jnp.asarray, target.host_arrays), z=z
        )

    def potential_fn(params: dict[str, Array]) -> Array:
        executed = run(params)
        return _tempered_loss(executed.outcomes, loss, eta) - executed.log_prior

    start = starting_point(target, np.random.default_rng(0))
    init_params = jax.tree.map(jnp.asarray, target.split(start))
    return Potential(potential_fn, init_params, lambda params: site_values(target, run(params)))
