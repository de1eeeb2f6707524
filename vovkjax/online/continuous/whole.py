"""The losses that need the whole mixture, such as Brier loss on counts or the CRPS of a density.

They come from quadrature. But under a vague prior the first mixtures are thousands of separate
spikes, which no quadrature resolves. The loss of such a round is estimated from draws.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from vovkjax.errors import ModelError
from vovkjax.results.mixture import kernels
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.blocks import Blocks, Components
from vovkjax.results.mixture.distribution import MixtureDistribution
from vovkjax.results.mixture.scoring import entry_losses
from vovkjax.scores import Score, custom
from vovkjax.scores.families import points
from vovkjax.target.devices import precision

_DRAWS, _TOGETHER = 1024, 32
_NEGLIGIBLE = 1e-7  # the total weight of the particles that may be left out
_MOST_PANELS = 500
_FAR = 1e15


def losses(
    score: Score, row: Components, weights: np.ndarray, y: np.ndarray, seed: Any
) -> tuple[np.ndarray, bool]:
    """The loss of each entry of one row, and whether it is an estimate."""
    weights = np.where(weights > _NEGLIGIBLE / len(weights), weights, 0)
    blocks = Blocks(row, weights / weights.sum())
    exact = partial(blocks.map, lambda mixture, y: entry_losses(mixture, score, y), y)
    family = blocks.first.family
    if not score.built_in or family.d.event_dim or isinstance(family, points.Delta):
        return exact(), False
    with precision(np.float64):
        moments = kernels.each_moments(blocks.first.stack)
    means, variances = (np.asarray(part).reshape(len(weights), -1) for part in moments)
    if not _is_spiky(means[weights > 0], variances[weights > 0] + family.discrete):
        with suppress(ModelError):
            return exact(), False
    draws = _draws(row, blocks.weights, means, np.random.default_rng(seed))
    return blocks.map(lambda mixture, y: _score(score, _Sampled(mixture, draws), y), y), True


def _is_spiky(means: np.ndarray, variances: np.ndarray) -> bool:
    """Whether an entry would take too many panels: one for each standard deviation that its
    components cover, and a search for each that stands apart."""
    order = np.argsort(means, axis=0)
    means, variances = (np.take_along_axis(a, order, axis=0) for a in (means, variances))
    with np.errstate(all="ignore"):
        gaps = np.diff(means, axis=0) / np.sqrt(np.maximum(variances[1:], variances[:-1]))
        panels = np.nansum(np.minimum(gaps, 8 + 2 * np.log2(1 + gaps)), axis=0)
    return bool((panels > _MOST_PANELS).any())


def _draws(
    row: Components, weights: np.ndarray, means: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draws × 1 × …. A component too far out to be drawn from is represented by its mean."""
    far = (np.abs(means) > _FAR).any(axis=1)
    levels = (np.arange(round(weights[far].sum() * _DRAWS)) + 0.5) / _DRAWS
    picks = np.searchsorted(weights[far].cumsum(), levels).clip(max=far.sum() - 1)
    draws = means[far][picks].reshape(-1, 1, *row.shape)
    if len(draws) == _DRAWS:
        return draws
    near = np.where(far, 0, weights)
    drawn = Blocks(row, near / near.sum()).sample(_DRAWS, rng)
    return np.concatenate([np.moveaxis(drawn, 1, 0)[len(draws) :], draws])


def _score(score: Score, forecast: Any, y: np.ndarray) -> np.ndarray:
    if isinstance(score, custom.Clipped):
        return np.clip(_score(score.loss, forecast, y), score.low, score.high)
    return np.asarray(score.of(forecast, y))


class _Sampled:
    """A Forecast whose integrals are averages over ``draws``, which lie along the first axis."""

    def __init__(self, mixture: Mixture, draws: np.ndarray) -> None:
        self.mixture, self.draws = mixture, np.sort(draws, axis=0)
        self.discrete, self.log_prob = mixture.discrete, mixture.log_prob

    @cached_property
    def _log_probs(self) -> np.ndarray:
        """A draw far out comes from a forecast so wide that it has no mass at any one place."""
        held = np.abs(self.draws) <= _FAR
        values, whole = np.where(held, self.draws, 0), MixtureDistribution(self.mixture)
        flat, place = np.unique(values, axis=0, return_inverse=True)
        blocks = np.resize(flat, (-(-len(flat) // _TOGETHER), _TOGETHER, *flat.shape[1:]))
        logs = np.concatenate([whole.log_prob(block) for block in blocks])
        return np.where(held, logs[place.ravel()], -np.inf)

    def power_integral(self, power: float) -> np.ndarray:
        """∫ pᵃ = E p(Y)ᵃ⁻¹."""
        return np.exp((power - 1) * self._log_probs).mean(axis=0)

    def crps(self, y: np.ndarray) -> np.ndarray:
        """E|Y − y| − ½E|Y − Y′|, as a sum over the ordered draws."""
        levels = np.linspace(0, 1, len(self.draws)).reshape(-1, *[1] * y.ndim)
        factors = (y < self.draws) - levels
        return 2 * np.where(factors != 0, factors * (self.draws - y), 0).mean(axis=0)

    def quantile(self, q: float) -> np.ndarray:
        return np.quantile(self.draws, q, axis=0, method="inverted_cdf")

    @property
    def mode(self) -> np.ndarray:
        return np.take_along_axis(self.draws, self._log_probs.argmax(axis=0)[None], 0)[0]
