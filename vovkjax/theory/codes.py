"""Priors as code lengths: what a hypothesis costs, and how few can be cheap."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from vovkjax.options import whole
from vovkjax.theory.checks import ROUNDING, nonnegative, positive, prior_cost, vector, within


def code_length(
    *, M: int | None = None, log_prior: float | None = None, loss: float = 0.0, eta: float = 1.0
) -> float:
    """(η·loss − log π(θ))/log 2: the bits that name θ, and then the data if ``loss`` is given.

    Give ``log_prior`` = log π(θ), or the number ``M`` of equally weighted hypotheses. ``loss`` is
    θ's summed loss in nats. The generalized MAP minimises this two-part length. The prior must be
    countable: minus the logarithm of a density is no code length.

    >>> code_length(M=256)
    8.0
    """
    data = positive("eta", eta) * within("loss", loss, -math.inf, math.inf)
    return (prior_cost(M, log_prior) + data) / math.log(2)


def counting_bound(*, b: float) -> float:
    """2ᵇ: under any prior, no more hypotheses than this have a code of at most b bits."""
    b = nonnegative("b", b)
    return 2.0**b if b < 1024 else math.inf


def compression_bound(*, K: float) -> float:
    """2⁻ᴷ: the largest fraction of M hypotheses that a prior can code in log₂M − K bits.

    It also bounds the probability that any code for the data beats the true distribution's by K
    bits or more.
    """
    return 2.0 ** -nonnegative("K", K)


def luckiness_cost(*, v: float = 0.5, eta: float = 1.0) -> float:
    """−(log v)/η: the most that a mixture of priors adds to the loss bound of a part of weight v.

    Two equal parts under log loss cost log 2 nats, which is one bit.
    """
    v, eta = within("v", v, 0, 1), positive("eta", eta)
    return abs(math.log(v)) / eta if v else math.inf


def luckiness_log_z(*, log_z: ArrayLike, v: ArrayLike | None = None) -> float:
    """log Σₖ vₖZₖ: the log normaliser under a mixture of priors, from each part's ``log_z``.

    The weights ``v`` sum to at most 1, and are equal by default.
    """
    parts = vector("log_z", log_z)
    weights = np.full(len(parts), 1 / len(parts)) if v is None else vector("v", v)
    if len(weights) != len(parts):
        raise ValueError(f"v has {len(weights)} weights for {len(parts)} values of log_z.")
    if weights.min() < 0 or not 0 < weights.sum() <= 1 + ROUNDING:
        raise ValueError(f"v must be weights from 0, with a sum above 0 and at most 1; got {v!r}.")
    used = weights > 0
    return float(logsumexp(parts[used] + np.log(weights[used])))


def order_prior(*, k: int) -> float:
    """vₖ = 1/((k+1)(k+2)): weights that sum to 1 over all orders k ≥ 0."""
    k = whole("k", k, 0)
    return 1 / ((k + 1) * (k + 2))
