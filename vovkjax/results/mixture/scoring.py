"""The score of a mixture, which is not the mean of its components' scores."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from vovkjax.errors import ModelError
from vovkjax.results.mixture import kernels
from vovkjax.results.mixture.base import Mixture
from vovkjax.results.mixture.distribution import MixtureDistribution
from vovkjax.scores import Score, custom, density_rules, distance_rules
from vovkjax.scores.families import points


def row_losses(mixture: Mixture, score: Score, y: np.ndarray) -> np.ndarray:
    """One loss per row. Where a row has several entries their losses add, except for log loss,
    which takes their joint probability."""
    if isinstance(score, density_rules.Log) and not isinstance(mixture.family, points.Delta):
        return -mixture.row_log_prob(y)
    return entry_losses(mixture, score, y).reshape(len(y), -1).sum(axis=1)


def entry_losses(mixture: Mixture, score: Score, y: np.ndarray) -> np.ndarray:
    """The loss of each entry's own mixture."""
    if isinstance(mixture.family, points.Delta) and isinstance(score, distance_rules.DistanceRule):
        losses = _entry_losses(mixture, score, y, _Point(mixture.mean))
    elif isinstance(mixture.family, points.Delta):
        losses = score(_point(mixture, score), y)
    elif isinstance(unclipped(score), custom.Function):
        losses = score(MixtureDistribution(mixture), y.astype(int) if mixture.discrete else y)
    else:
        losses = _entry_losses(mixture, score, y, mixture)
    found = np.asarray(losses, float)
    mixture.refuse(np.isnan(found), f"has the loss NaN under {score.name}. Check that function")
    return found


def reads_only_mean(score: Score, point: bool) -> bool:
    """Whether the loss needs nothing else of a mixture, which may be one of points."""
    rule = distance_rules.DistanceRule if point else distance_rules.SquaredError
    return isinstance(unclipped(score), rule)


def unclipped(score: Score) -> Score:
    return unclipped(score.loss) if isinstance(score, custom.Clipped) else score


class _Point(NamedTuple):
    """What a distance rule asks of a point forecast."""

    mean: np.ndarray

    def quantile(self, q: float) -> np.ndarray:
        return self.mean

    def crps(self, y: np.ndarray) -> np.ndarray:
        return np.abs(y - self.mean)


def _entry_losses(mixture: Mixture, score: Score, y: np.ndarray, forecast: Any) -> Any:
    if isinstance(score, custom.Clipped):
        return np.clip(_entry_losses(mixture, score.loss, y, forecast), score.low, score.high)
    try:
        if isinstance(score, density_rules.DensityRule) and not mixture.family.has_density:
            raise ModelError("It mixes probabilities with densities. Use the loss 'log'.")
        losses = np.asarray(score.of(forecast, y))
    except ModelError as error:
        name = type(mixture.family.d).__name__
        raise ModelError(f"The loss {score.name} cannot score this {name}. {error}") from None
    return losses.reshape(*mixture.family.d.batch_shape, -1).sum(axis=-1)


def _point(mixture: Mixture, score: Score) -> dist.Delta:
    """The components' mean; or for 0/1 loss, under which a mean is no class, their vote."""
    vote = isinstance(unclipped(score), distance_rules.ZeroOne)
    point = _majority(mixture) if vote else mixture.mean
    return dist.Delta(jnp.asarray(point), event_dim=mixture.family.d.event_dim)


def _majority(mixture: Mixture) -> np.ndarray:
    weights = np.asarray(mixture.stack.weights)
    votes = np.asarray(kernels.means(mixture.stack)).reshape(len(weights), -1)
    winners = []
    for lane in votes.T:
        values, codes = np.unique(lane, return_inverse=True)
        winners.append(values[np.bincount(codes, weights).argmax()])
    return mixture.valid(winners).reshape(mixture.shape)
