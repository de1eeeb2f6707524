"""The score of a mixture, which is not the mean of its components' scores."""

from __future__ import annotations

from typing import Any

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
    if isinstance(mixture.family, points.Delta):
        losses = score(_point(mixture, score), y)
    elif isinstance(unclipped(score), custom.Function):
        losses = score(MixtureDistribution(mixture), y.astype(int) if mixture.discrete else y)
    else:
        losses = _entry_losses(mixture, score, y)
    found = np.asarray(losses, float)
    mixture.refuse(np.isnan(found), f"has the loss NaN under {score.name}. Check that function")
    return found


def unclipped(score: Score) -> Score:
    return unclipped(score.loss) if isinstance(score, custom.Clipped) else score


def _entry_losses(mixture: Mixture, score: Score, y: np.ndarray) -> Any:
    if isinstance(score, custom.Clipped):
        return np.clip(_entry_losses(mixture, score.loss, y), score.low, score.high)
    try:
        if isinstance(score, density_rules.DensityRule) and not mixture.family.has_density:
            raise ModelError("It mixes probabilities with densities. Use the loss 'log'.")
        losses = np.asarray(score.of(mixture, y))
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
