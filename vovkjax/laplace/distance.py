"""The total variation between a posterior ρ and a Gaussian q.

Posterior draws are pooled with fresh ones from q and from a wider t. With m the density of the
pool, TV = ½ E_m |ρ − q| / m, where bridge sampling finds the normaliser of ρ. The posterior's draws
show the mass that q misses, and the t's refine its tails. Both densities are normalised over the
same points, so the estimate is exactly zero when they are equal.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import draw_student, log_student
from vovkjax.engines.normalizer import bridge_estimate
from vovkjax.target.target import Target

_FROM_Q, _FROM_T = 768, 256  # fresh draws in a batch
_WANTED_SE = 0.0035
_MOST_BATCHES = 32
_MOST_WORK = 1e10  # draws × rows × parameters


class Distance(NamedTuple):
    """``log_ratios`` are log ρ/q at some draws from q."""

    tv: float
    se: float
    log_ratios: np.ndarray


def total_variation(
    target: Target, q: Frame, draws: np.ndarray, tolerance: float, rng: np.random.Generator
) -> Distance:
    """``draws`` are chain × draw × d. More are used until the error is small, and smaller still
    where the answer is near ``tolerance``."""
    chains, length, dim = draws.shape
    width, inverse = 1 + 2 / dim, np.linalg.inv(q.scale)

    def densities(u: np.ndarray) -> np.ndarray:
        """log q and log ρ, each less the log density of the fresh draws."""
        log_q = -(u * u).sum(axis=1) / 2 - dim / 2 * np.log(2 * np.pi)
        log_t = log_student(u / width) - dim * np.log(width)
        log_rho = target.log_density(q.colour(u))
        log_rho = np.where(np.isfinite(log_rho), log_rho, -np.inf)
        fresh = np.logaddexp(log_q + np.log(_FROM_Q), log_t + np.log(_FROM_T))
        return np.stack([log_q, log_rho]) - fresh + np.log(_FROM_Q + _FROM_T)

    inside, outside = np.empty((2, chains, 0)), np.empty((2, 0))
    order, batches = rng.permutation(length), 0
    most = min(_MOST_BATCHES, _MOST_WORK / (1024 * dim * (target.terms + dim)))
    wanted = 1
    while True:
        more = order[inside.shape[2] : -(-512 * wanted // chains)]
        if len(more):
            u = (draws[:, more].reshape(-1, dim) - q.mean) @ inverse.T
            inside = np.concatenate([inside, densities(u).reshape(2, chains, -1)], axis=2)
        count, batches = wanted - batches, wanted
        u = rng.standard_normal((count * _FROM_Q, dim))
        u = np.concatenate([u, width * draw_student(rng, count * _FROM_T, dim)])
        outside = np.concatenate([outside, densities(u)], axis=1)
        tv, se = _pooled(inside, outside)
        # Among many parameters a large distance is common, and dear to measure closely.
        goal = max(_WANTED_SE, 0.025 * tv * (dim > 5))
        goal = min(goal, max(abs(tv - tolerance) / 2.5, _WANTED_SE / 3))
        if se <= goal or batches + 1 > most:
            return Distance(tv, se, np.diff(outside[:, :_FROM_Q], axis=0)[0])
        wanted = int(np.clip(np.ceil(1.1 * batches * (se / goal) ** 2), batches + 1, most))


def _pooled(inside: np.ndarray, outside: np.ndarray) -> tuple[float, float]:
    """The distance and its standard error, from ``densities`` at the two sets of draws."""
    held = inside[0].size
    log_q, log_rho = np.concatenate([inside.reshape(2, -1), outside], axis=1)
    share = held / len(log_q)
    if not np.isfinite(outside[1]).any():
        return 1.0, 0.0
    log_z = bridge_estimate(inside[1], outside[1])
    own = expit(log_rho - log_z + np.log(share / (1 - share)))  # the posterior's part of m
    a, b = own / own.mean(), (1 - own) * np.exp(log_q)
    b /= b.mean()
    gap, sign = np.abs(a - b), np.sign(a - b)
    # Each draw's influence on the estimate: directly, through both normalisers, and through m.
    influence = (gap - a * np.mean(sign * a) + b * np.mean(sign * b)) / 2
    influence += a * np.mean(own * influence) / max(np.mean(a * (1 - own)), 1e-12)
    by_chain = influence[:held].reshape(inside.shape[1:])
    error = max(by_chain.var() / held, by_chain.mean(axis=1).var(ddof=1) / len(by_chain))
    variance = share**2 * error + (1 - share) * influence[held:].var() / len(log_q)
    return float(gap.mean() / 2), float(np.sqrt(variance))
