"""The mixture of several models' predictive mixtures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from vovkjax.errors import ModelError
from vovkjax.results.mixture import given
from vovkjax.results.mixture.counts import Classes
from vovkjax.results.predictive import Components, Predictive
from vovkjax.scores import functionals
from vovkjax.scores.families import points, view

Conversion = Callable[[Distribution], Distribution]


def pooled(parts: Sequence[Predictive], shares: np.ndarray) -> Predictive:
    """Σ shareₖ · partₖ, for forecasts of the same outcomes."""
    first, mixtures = parts[0], [part._blocks.first for part in parts]
    kinds = {(isinstance(m.family, points.Delta), m.discrete, m.shape) for m in mixtures}
    labels = {tuple(part._labels.tolist()) for part in parts if part._labels is not None}
    if len(kinds) > 1 or len(labels) > 1 or len(set(map(len, parts))) > 1:
        names = ", ".join(type(mixture.family.d).__name__ for mixture in mixtures)
        raise ModelError(
            f"The parts forecast different things ({names}), so they have no mixture. They must "
            "all give points, all densities, or all probabilities of the same classes or counts."
        )
    labelled = next((part for part in parts if part._labels is not None), first)
    made = partial(Predictive, classes=labelled._labels, encode=labelled._encode)
    draws = None
    if any(part._draws for part in parts) or len({m.stack.tree for m in mixtures}) > 1:
        sources = [part._draws or part for part in parts]
        draws = Predictive(_joined(sources, _as_point), weights=_weights(sources, shares))
    convert: Conversion | None = None
    if len({mixture.stack.tree for mixture in mixtures}) > 1:
        if isinstance(mixtures[0].family, points.Delta):
            convert = _as_point
        elif all(isinstance(mixture, Classes) for mixture in mixtures):
            convert = _as_table
        else:
            paired = _Paired.of(parts, shares)
            return made(paired, weights=paired.weights.sum(axis=1), draws=draws)
    return made(_joined(parts, convert), weights=_weights(parts, shares), draws=draws)


def _weights(parts: Sequence[Predictive], shares: np.ndarray) -> np.ndarray:
    return np.concatenate([s * p._blocks.weights for s, p in zip(shares, parts, strict=True)])


def _joined(parts: Sequence[Predictive], convert: Conversion | None) -> _Joined:
    return _Joined([part._components for part in parts], convert)


def _as_point(d: Distribution) -> Distribution:
    return dist.Delta(jnp.broadcast_to(functionals.mean(d), d.shape()), event_dim=d.event_dim)


def _as_table(d: Distribution) -> Distribution:
    family: Any = view(d)
    return given.over_classes(jnp.broadcast_to(family.probs, (*d.shape(), len(family.labels))))


@partial(jax.jit, static_argnums=0)
def _converted(convert: Conversion, stacked: Distribution) -> Distribution:
    return jax.vmap(convert)(stacked)


@dataclass(frozen=True, eq=False)
class _Several:
    parts: Sequence[Components]

    rows = property(lambda self: self.parts[0].rows)
    shape = property(lambda self: self.parts[0].shape)
    site = property(lambda self: self.parts[0].site)


@dataclass(frozen=True, eq=False)
class _Joined(_Several):
    """All the parts' components in a line. They are of one family, or ``convert`` makes them so."""

    convert: Conversion | None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def block(self, index: np.ndarray) -> Distribution:
        blocks = [part.block(index) for part in self.parts]
        if self.convert:
            blocks = [_converted(self.convert, block) for block in blocks]
        try:
            return jax.tree.map(_concatenated, *blocks)
        except ValueError:
            raise ModelError("The parts' forecasts have different numbers of classes.") from None


def _concatenated(*leaves: Any) -> np.ndarray:
    """A parameter may be the same for all rows in one part, and not in another."""
    shape = np.broadcast_shapes(*(leaf.shape[1:] for leaf in leaves))
    padded = [np.expand_dims(a, tuple(range(1, len(shape) + 2 - a.ndim))) for a in leaves]
    return np.concatenate([np.broadcast_to(leaf, (len(leaf), *shape)) for leaf in padded])


@dataclass(frozen=True, eq=False)
class _Paired(_Several):
    """For different families: component j mixes the j-th of each part, by ``weights[j]``."""

    weights: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Predictive], shares: np.ndarray) -> _Paired:
        weights = np.zeros((max(part._components.size for part in parts), len(parts)))
        for k, part in enumerate(parts):
            weights[: part._components.size, k] = shares[k] * part._blocks.weights
        return cls([part._components for part in parts], weights)

    @property
    def size(self) -> int:
        return len(self.weights)

    def block(self, index: np.ndarray) -> Distribution:
        return _mixed(self.weights, [part.block(index) for part in self.parts])


@jax.jit
def _mixed(weights: jax.Array, blocks: list[Distribution]) -> Distribution:
    def component(weights: jax.Array, parts: list[Distribution]) -> Distribution:
        support = parts[0].support
        if any(part.support is not support for part in parts):
            support = constraints.nonnegative_integer if support.is_discrete else constraints.real
            if events := parts[0].event_dim:
                support = constraints.independent(support, events)
        shares = (weights + 1e-300) / (weights + 1e-300).sum()
        return dist.MixtureGeneral(dist.CategoricalProbs(shares), parts, support=support)

    def repeated(leaf: jax.Array) -> jax.Array:
        return leaf[jnp.arange(len(weights)) % len(leaf)]

    return jax.vmap(component)(weights, jax.tree.map(repeated, blocks))
