"""The log normaliser, by bridge sampling (Meng and Wong 1996)."""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from vovkjax.engines.diagnostics import effective_size
from vovkjax.engines.sample import Sample

_WANTED_SE = 0.005
_MOST_PROPOSALS = 2**16
_MOST_WORK = 2e10  # proposals × rows × parameters


def log_normalizer(sample: Sample, rng: np.random.Generator) -> tuple[float, float]:
    """log Z and its standard error.

    Half the chains fit the proposal and the others meet it: a proposal fitted to the draws that
    it is compared with would bias the estimate.
    """
    target, dim = sample.target, sample.target.dim
    training, held_out = np.split(sample.z[:, :: -(-sample.z[..., 0].size // 2**15)], 2)
    training, points = training.reshape(-1, dim), held_out.reshape(-1, dim)
    candidates = [sample.shape]
    if len(training) > 20 * dim:
        candidates.append(sample.shape.fitted(training))
    if len(training) > 20 * dim**2:
        candidates.append(candidates[-1].split(rng, 4).fitted(training, 10))
    proposal = max(candidates, key=lambda mixture: mixture.log_prob(points).mean())

    def log_ratio(z: np.ndarray) -> np.ndarray:
        ratio = target.log_density(z) - proposal.log_prob(z)
        return np.where(np.isfinite(ratio), ratio, -np.inf)

    inside, outside = log_ratio(points), np.empty(0)
    most = min(_MOST_PROPOSALS, _MOST_WORK / (dim * (target.terms + dim)))
    while True:
        fresh = proposal.draw(rng, max(len(outside), 2048))
        outside = np.concatenate([outside, log_ratio(fresh)])
        estimate, error = _bridge(inside.reshape(held_out.shape[:2]), outside)
        if error < _WANTED_SE or 2 * len(outside) > most:
            return estimate, error


def bridge_estimate(inside: np.ndarray, outside: np.ndarray) -> float:
    """log Z, from log(posterior / proposal) at the posterior's draws and at the proposal's."""
    both = np.concatenate([inside.ravel(), outside]) - np.log(len(outside) / inside.size)
    low, high = both[np.isfinite(both)].min() - 50, both.max() + 50
    estimate = float(np.median(inside))
    for _ in range(100):  # The posterior's shares of all the draws must add up to its own count.
        shares = expit(both - estimate)
        excess = shares.sum() - inside.size
        low, high = (estimate, high) if excess > 0 else (low, estimate)
        newton = estimate + excess / (shares @ (1 - shares) + 1e-300)
        previous, estimate = estimate, newton if low <= newton <= high else (low + high) / 2
        if abs(estimate - previous) < 1e-7:
            break
    return estimate


def _bridge(inside: np.ndarray, outside: np.ndarray) -> tuple[float, float]:
    """The estimate and its standard error. ``inside`` is chain × draw."""
    estimate = bridge_estimate(inside, outside)
    pivot = estimate + np.log(len(outside) / inside.size)
    from_inside, from_outside = expit(pivot - inside), expit(outside - pivot)
    with np.errstate(invalid="ignore"):
        ess = np.fmin(effective_size(from_inside[None])[0], inside.size)
    variance = from_inside.var() / from_inside.mean() ** 2 / ess
    variance += from_outside.var() / from_outside.mean() ** 2 / len(outside)
    return float(estimate), float(np.sqrt(variance))
