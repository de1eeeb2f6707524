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
from vovkjax.scores.families.base import Family

Parameters = dict[str, np.ndarray]


def _chance(p: Parameters) -> np.ndarray:
    return 1 / (1 + np.exp(-p["logits"])) if "logits" in p else p["probs"]


def _require(valid: np.ndarray) -> None:
    if not valid.all():
        raise ValueError("invalid parameter")  # as NumPy's own samplers do


def _normal(rng: np.random.Generator, p: Parameters) -> np.ndarray:
    _require(p["scale"] >= 0)
    return p["loc"] + p["scale"] * rng.standard_normal(p["loc"].shape)


def _bernoulli(rng: np.random.Generator, p: Parameters) -> np.ndarray:
    chance = _chance(p)
    _require((chance >= 0) & (chance <= 1))
    return rng.random(chance.shape) < chance


def _categorical(rng: np.random.Generator, p: Parameters) -> np.ndarray:
    below = np.exp(p["logits"] - p["logits"].max(axis=1, keepdims=True))
    for k in range(1, below.shape[1]):
        below[:, k] += below[:, k - 1]
    _require(below[:, -1] > 0)
    level = below[:, -1] * rng.random(below[:, -1].shape)
    return (below[:, :-1] <= level[:, None]).sum(axis=1)


def _geometric(rng: np.random.Generator, p: Parameters) -> np.ndarray:
    rate = np.log1p(np.exp(p["logits"])) if "logits" in p else -np.log1p(-p["probs"])
    _require(rate >= 0)
    return np.floor(rng.standard_exponential(rate.shape) / rate)


def _gamma(rng: np.random.Generator, p: Parameters) -> np.ndarray:
    _require(p["rate"] >= 0)
    return rng.standard_gamma(p["concentration"]) / p["rate"]


# NumPy's samplers compile nothing and are many times faster at rejection. JAX's Poisson sampler
# also works in float32, which distorts large counts.
_NUMPY: dict[type, Callable[[np.random.Generator, Parameters], np.ndarray]] = {
    location_scale.Normal: _normal,
    location_scale.StudentT: lambda rng, p: rng.normal(
        p["loc"], p["scale"] * np.sqrt(p["df"] / rng.chisquare(p["df"]))
    ),
    skewed.Gamma: _gamma,
    skewed.Beta: lambda rng, p: rng.beta(p["concentration1"], p["concentration0"]),
    counts.Poisson: lambda rng, p: rng.poisson(p["rate"]),
    counts.NegativeBinomial: lambda rng, p: rng.poisson(_gamma(rng, p)),
    counts.Geometric: _geometric,
    counts.Binomial: lambda rng, p: rng.binomial(p["total_count"].astype(int), _chance(p)),
    finite.BernoulliLogits: _bernoulli,
    finite.BernoulliProbs: _bernoulli,
    finite.CategoricalLogits: _categorical,
}


def in_numpy(family: Family) -> bool:
    return type(family) in _NUMPY


def with_jax(mixture: Mixture, one: Stack, picks: np.ndarray, seed: int, tile: int) -> np.ndarray:
    """Outcomes of shape (rows, len(picks), ...), column j from component ``picks[j]``.

    ``one`` is the stack of a block of one row. ``tile`` columns are drawn at a time.
    """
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


def with_numpy(mixture: Mixture, picks: np.ndarray | slice, seed: int, group: int) -> np.ndarray:
    """As ``with_jax``. Each ``group`` of rows has its own stream, and lies within one block."""
    d, sampler = mixture.family.d, _NUMPY[type(mixture.family)]
    events, parameters = int(isinstance(mixture.family, finite.CategoricalLogits)), {}
    for name in {"loc", "scale", "df", "rate", "concentration", *d.arg_constraints} & {*vars(d)}:
        value = mixture.given.parameter(name, mixture.shape, events)[..., picks]
        parameters[name] = np.broadcast_to(value, (mixture.lanes, *value.shape[1:]))
    entries, first = mixture.lanes // len(mixture.rows), mixture.rows[0]
    count = mixture.rows[-1] + 1 - first  # without the padding
    draws = np.zeros((mixture.lanes, value.shape[-1]))

    def fill(start: int, stop: int) -> None:
        lanes = slice(start * entries, stop * entries)
        rng = np.random.default_rng([seed, first + start])
        try:
            draws[lanes] = sampler(rng, {name: part[lanes] for name, part in parameters.items()})
        except ValueError:  # an invalid parameter, whose row a NaN will report
            if stop - start == 1:
                draws[lanes] = np.nan
            else:
                fill(start, (start + stop) // 2)
                fill((start + stop) // 2, stop)

    for start in range(0, count, group):
        fill(start, min(start + group, count))
    return mixture.valid(np.moveaxis(draws.reshape(*mixture.shape, -1), -1, 1))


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
