"""What the particles predict: their mixture, or what a substitution function makes of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from vovkjax.online.continuous.plans import Site
from vovkjax.results.mixture import given, kernels
from vovkjax.results.mixture.kernels import Stack
from vovkjax.results.mixture.scoring import unclipped
from vovkjax.results.predictive import Components, Predictive
from vovkjax.scores import squared_error
from vovkjax.scores.families import view
from vovkjax.target.forecast import _Forecast
from vovkjax.target.programs import precision
from vovkjax.target.target import Target


@dataclass(frozen=True, eq=False)
class OneRow:
    """The particles' forecasts for a single row, from the model as it was first traced."""

    one: Target
    z: Array
    arrays: dict[str, Any]
    site: str
    rows = 1

    @property
    def size(self) -> int:
        return len(self.z)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.one.program(_Forecast(self.site)).shapes.shape()[1:]

    def block(self, index: np.ndarray) -> Distribution:
        program = self.one.program(_Forecast(self.site))
        with precision(np.float64):
            stacked = program.compiled("batch", lambda: jax.vmap(program, (0, None)))
            return stacked(self.z, self.arrays)


def predictive(
    one: Target, components: Components, weights: np.ndarray, site: Site | None
) -> Predictive:
    """The learner's prediction. ``site`` is None for a deterministic one."""
    name, bound = components.site, one.bound
    options: dict[str, Any] = {"classes": bound.classes.get(name)}
    options["encode"] = partial(bound.encode_outcome, name)
    mixture = Predictive(components, weights=weights, **options)
    if site is None or site.substitution is None:
        return mixture
    values = mixture._blocks.map(
        lambda block: substitute(site, weights[None], np.asarray(advice(site, block.stack)))
    )
    if site.as_point:
        options["classes"] = None
    forecast = given.over_two_classes if site.binary else given.over_classes
    single = given.Given(values, given.at_points if site.as_point else forecast, site.shape, name)
    return Predictive(single, draws=mixture, **options)


@partial(jax.jit, static_argnums=0)
def advice(site: Site, stack: Stack) -> Array:
    """What substitution needs of each particle, as rows × … × entries × particles."""
    assert site.substitution is not None
    source = site.substitution.source

    def entries(d: Distribution) -> Array:
        family: Any = view(d)
        if source == "mean":
            values = family.mean[..., None]
        else:
            values = jnp.stack([1 - family.mean, family.mean], -1) if site.binary else family.probs
            values = values.cumsum(-1)[..., :-1] if source == "cdf" else values
        return jnp.broadcast_to(values, d.batch_shape + values.shape[-1:])

    values = stack.each(entries)
    return jnp.moveaxis(jnp.where(stack.weighted(jnp.ones_like(values)) > 0, values, 0), 0, -1)


def substitute(site: Site, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each row's prediction from its ``advice``. ``weights`` are rows × particles, or 1 × them."""
    assert site.substitution is not None
    (game, eta, source), size = site.substitution, values.shape[-1]
    by_entry = values.reshape(len(values), -1, *values.shape[-2:])
    weights = np.broadcast_to(weights[:, None], (*by_entry.shape[:2], size)).reshape(-1, size)
    x = np.moveaxis(values.reshape(-1, *values.shape[-2:]), 0, -1)
    found = game.substitute(weights.T, x, eta)[:, 0].T.reshape(values.shape[:-1])
    if source == "cdf":  # The rule is monotone in F, so the running maximum undoes only rounding.
        return np.diff(np.maximum.accumulate(found, axis=-1), prepend=0, append=1)
    return found[..., 0] if source == "mean" else found


def substituted_losses(site: Site, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The loss of each entry of what ``substitute`` returned."""
    assert site.substitution is not None
    game, _, source = site.substitution
    if source == "mean":
        return game.loss(predictions[None], y[None])
    probs = np.moveaxis(predictions, -1, 0)
    hit = 1.0 * (np.arange(site.classes).reshape(-1, *[1] * y.ndim) == y)
    if source == "probs":
        return game.loss(probs, hit)
    halves = game.loss((probs - hit).cumsum(0)[None], np.zeros(1)).sum(0)
    return halves if unclipped(site.score) == squared_error else 2 * halves


def probabilities(site: Site, stack: Stack) -> Array:
    """The mixture's class probabilities, inside compiled code."""
    if site.binary:
        p = kernels.mean(stack)
        return jnp.stack([1 - p, p], -1)
    return kernels.probs(stack)
