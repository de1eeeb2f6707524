"""Random outcomes from a mixture. Each depends on the seed and its row, and not on the block."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores import functionals
from vovkjax.scores.families import counts, finite, location_scale, skewed, view


def _binomial(rng: np.random.Generator, p: dict[str, np.ndarray]) -> np.ndarray:
    chance = 1 / (1 + np.exp(-p["logits"])) if "logits" in p else p["probs"]
    return rng.binomial(np.asarray(p.get("total_count", 1), int), chance)


def _gamma(rng: np.random.Generator, p: dict[str, np.ndarray]) -> np.ndarray:
    return rng.gamma(p["concentration"], 1 / p["rate"])


# NumPy's samplers compile nothing and are many times faster at rejection. JAX's Poisson sampler
# also works in float32, which distorts large counts.
_NUMPY: dict[type, Callable[[np.random.Generator, dict[str, np.ndarray]], np.ndarray]] = {
    location_scale.Normal: lambda rng, p: rng.normal(p["loc"], p["scale"]),
    location_scale.StudentT: lambda rng, p: rng.normal(
        p["loc"], p["scale"] * np.sqrt(p["df"] / rng.chisquare(p["df"]))
    ),
    skewed.Gamma: _gamma,
    skewed.Beta: lambda rng, p: rng.beta(p["concentration1"], p["concentration0"]),
    counts.Poisson: lambda rng, p: rng.poisson(p["rate"]),
    counts.NegativeBinomial: lambda rng, p: rng.poisson(_gamma(rng, p)),
    counts.Binomial: _binomial,
    finite.BernoulliLogits: _binomial,
    finite.BernoulliProbs: _binomial,
}


def draw(mixture: Mixture, one: Stack, picks: np.ndarray, seed: int, tile: int) -> np.ndarray:
    """Outcomes of shape (rows, len(picks), ...), column j from component ``picks[j]``.

    ``one`` is the stack of a block of one row. JAX draws ``tile`` columns at a time.
    """
    if type(mixture.family) in _NUMPY:
        return mixture.valid(_with_numpy(mixture, picks, seed))
    mixture.valid(_validity(mixture.stack))  # a sampler that rejects might never end on a NaN
    # A leaf holds the rows along the axis, if any, that is longer than for one row.
    axes = tuple(
        next((k - 1 for k in range(a.ndim) if a.shape[k] != b.shape[k]), None)
        for a, b in zip(mixture.stack.leaves, one.leaves, strict=True)
    )
    parts = []
    for start in range(0, len(picks), tile):
        columns = np.minimum(np.arange(start, start + tile), len(picks) - 1)
        part = _with_jax(mixture.stack, one.tree, axes, seed, mixture.rows, columns, picks[columns])
        parts.append(np.asarray(part)[:, : len(picks) - start])
    return mixture.valid(np.concatenate(parts, axis=1))


def _with_numpy(mixture: Mixture, picks: np.ndarray, seed: int) -> np.ndarray:
    stack, sampler = mixture.stack, _NUMPY[type(mixture.family)]
    stacked = stack.tree.unflatten([np.asarray(leaf) for leaf in stack.leaves])
    parameters = {}
    for name in ("loc", "scale", "df", "rate", "concentration", *stacked.arg_constraints):
        value = vars(stacked).get(name)
        if value is not None:
            missing = tuple(range(1, len(mixture.shape) + 2 - value.ndim))
            shape = value.shape[:1] + mixture.shape
            parameters[name] = np.broadcast_to(np.expand_dims(value, missing), shape)
    draws = np.full((len(mixture.rows), len(picks), *mixture.shape[1:]), np.nan)
    for i, row in enumerate(mixture.rows):
        if i and row == mixture.rows[i - 1]:
            draws[i:] = 0  # padding
            break
        try:
            chosen = {name: value[picks, i] for name, value in parameters.items()}
            draws[i] = sampler(np.random.default_rng([seed, row]), chosen)
        except ValueError:
            break  # an invalid parameter, which the NaN left in this row reports
    return draws


@jax.jit
def _validity(stack: Stack) -> Array:
    """0, or NaN where some component has a parameter that is NaN or invalid."""

    def component(d: Any) -> Array:
        somewhere = view(d).feasible(jnp.zeros(d.shape()))
        return jnp.where(jnp.isnan(functionals.log_prob(d, somewhere)), jnp.nan, 0.0)

    return stack.average(stack.each(component))


@partial(jax.jit, static_argnums=(1, 2))
def _with_jax(
    stack: Stack,
    row_tree: Any,
    row_axes: tuple[int | None, ...],
    seed: Array,
    rows: Array,
    columns: Array,
    picks: Array,
) -> Array:
    """Rebuild each row of each picked component as a block of one, with a key of its own."""
    key = jax.random.key(seed, impl="threefry2x32")

    def entry(row_key: Array, column: Array, leaves: list[Array]) -> Array:
        leaves = [
            leaf if axis is None else jnp.expand_dims(leaf, axis)
            for leaf, axis in zip(leaves, row_axes, strict=True)
        ]
        return row_tree.unflatten(leaves).sample(jax.random.fold_in(row_key, column))[0]

    def row(number: Array, leaves: list[Array]) -> Array:
        return jax.vmap(entry, (None, 0, 0))(jax.random.fold_in(key, number), columns, leaves)

    axes = [None if axis is None else axis + 1 for axis in row_axes]
    picked = [leaf[picks] for leaf in stack.leaves]
    return jax.vmap(row, (0, axes))(rows, picked)
