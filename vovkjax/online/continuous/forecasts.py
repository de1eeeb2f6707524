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
from vovkjax.target.devices import precision
from vovkjax.target.forecast import Forecast
from vovkjax.target.programs import Program
from vovkjax.target.target import Target


@dataclass(frozen=True, eq=False)
class OneRow:
    """The particles' forecasts for a single row, from the model as it was first traced.

    ``z`` is d × particles.
    """

    one: Target
    z: Array
    arrays: dict[str, Any]
    site: str
    rows = 1

    @property
    def size(self) -> int:
        return self.z.shape[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.one.program(Forecast(self.site)).shapes.shape()[1:]

    def block(self, index: np.ndarray) -> Distribution:
        program = self.one.program(Forecast(self.site))
        with precision(np.float64):
            stacked = program.compiled("columns", lambda: jax.vmap(program, (1, None)))
            return stacked(self.z, self.arrays)

    def summary(self, site: Site, weights: np.ndarray) -> np.ndarray:
        """The site's advice, probabilities or mean, in one compiled call."""
        program = self.one.program(Forecast(self.site))
        compiled = program.compiled(site, lambda: partial(_summary, program, site))
        return self.one._call(compiled, self.z, weights, self.arrays)


def _summary(program: Program, site: Site, z: Array, weights: Array, arrays: Any) -> Array:
    stack = Stack.of(jax.vmap(program, (1, None))(z, arrays), weights)
    if site.substitution:
        return advice(site, stack)
    mixed = kernels.probs(stack) if site.classes else kernels.mean(stack)
    return jnp.broadcast_to(mixed, (1, *site.prediction_shape))


def predictive(
    one: Target, components: Components, weights: np.ndarray, site: Site | None
) -> Predictive:
    """The learner's prediction. ``site`` is None for a deterministic one."""
    name, bound = components.site, one.bound
    made = partial(Predictive, encode=partial(bound.encode_outcome, name))
    classes = bound.classes.get(name)
    summary = components.summary(site, weights) if site and isinstance(components, OneRow) else None
    if site is None or site.substitution is None:
        return made(components, weights=weights, classes=classes, known=_known(site, summary))
    mixture = made(components, weights=weights, classes=classes)
    if summary is None:
        values = mixture._blocks.map(
            lambda block: substitute(site, weights[None], np.asarray(advice(site, block.stack)))
        )
    else:
        values = substitute(site, weights[None], summary)
    forecast = given.over_two_classes if site.binary else given.over_classes
    if site.as_point:
        forecast, classes = given.at_points, None
    single = given.Given(values, forecast, site.shape, name, partial(pool, site))
    return made(single, classes=classes, draws=mixture, known=_known(site, values))


def _known(site: Site | None, values: np.ndarray | None) -> dict[str, np.ndarray]:
    """What is not finite is left to the Predictive, which says what is wrong."""
    if site is None or values is None or not np.isfinite(values).all():
        return {}
    if site.prediction_shape == site.shape:
        return {"mean": values}
    return {"prob": values, "mean": values @ np.arange(site.classes, dtype=float)}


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


def pool(site: Site, weights: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Substitute over whole predictions, parts × rows × …, whose weights are rows × parts."""
    assert site.substitution is not None
    if site.as_point:
        predictions = predictions[..., None]
    elif site.substitution.source == "cdf":
        predictions = predictions.cumsum(axis=-1)[..., :-1]
    return substitute(site, weights, np.moveaxis(predictions, 0, -1))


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
        p = jnp.minimum(kernels.mean(stack), 1)
        return jnp.stack([1 - p, p], -1)
    return kernels.probs(stack)
