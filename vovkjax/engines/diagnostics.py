"""Rank-normalised split R-hat, and bulk and tail effective sample sizes (Vehtari et al. 2021).

The definitions are ArviZ's. They are computed here, for all parameters at once, because
importing ArviZ alone takes longer than most fits.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri

from vovkjax.target.programs import in_parallel

MAX_R_HAT = 1.01
_BLOCK = 2**17  # values handled at once, so that they stay in the processor's cache


class Convergence(NamedTuple):
    """One entry for each scalar in the draws. A constant has NaN."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray

    @property
    def worst_r_hat(self) -> float:
        return float(np.nanmax(self.r_hat))

    @property
    def least_ess(self) -> float:
        return float(min(np.nanmin(self.ess_bulk), np.nanmin(self.ess_tail)))

    def shortfall(self, ess: float) -> float:
        """By what factor the run is too short; at most 1 when it is long enough.

        The margins cover the rounding by which ArviZ's figures differ from these.
        """
        return max(1.01 * ess / self.least_ess, (self.worst_r_hat - 1) / (MAX_R_HAT - 1.0002))


def scalars(draws: Mapping[str, np.ndarray]) -> np.ndarray:
    """All sites' entries side by side: chain × draw × scalar."""
    return np.concatenate([v.reshape(*v.shape[:2], -1) for v in draws.values()], axis=2)


def convergence(x: np.ndarray) -> Convergence:
    """Diagnose ``x`` of shape chain × draw × scalar."""
    chains, draws, count = x.shape
    half = draws // 2
    if draws % 2:
        x = np.delete(x, half, axis=1)
    size = 2 * chains * half
    normal = ndtri((np.arange(1, size + 1) - 3 / 8) / (size + 1 / 4)).astype(np.float32)
    width = max(1, min(_BLOCK // size, -(-count // 2) if count * size > 2**15 else count))
    flat = x.reshape(size, count)
    blocks = in_parallel(
        lambda start: _block(flat[:, start : start + width].T, normal, half), range(0, count, width)
    )
    return Convergence(*np.concatenate(blocks, axis=1))


def _block(x: np.ndarray, normal: np.ndarray, length: int) -> np.ndarray:
    count, size = x.shape
    x = np.array(x, np.float64, order="C")
    with np.errstate(all="ignore"):
        bulk, ordered = _normal_scores(x, normal)
        median = ordered[:, size // 2 - 1 : size // 2 + 1].mean(axis=1, keepdims=True)
        folded, _ = _normal_scores(np.abs(x - median), normal)
        tails = [x <= ordered[:, int(p * (size - 1)), None] for p in (0.05, 0.95)]
        series = np.concatenate([bulk, *tails], dtype=np.float32).reshape(3 * count, -1, length)
        ess = effective_size(series).reshape(3, count)
        r_hat = np.fmax(*(_r_hat(s.reshape(count, -1, length)) for s in (bulk, folded)))
    low, high = ordered[:, 0], ordered[:, -1]
    constant = ~(high - low > 1e-14 * np.abs(high)) & ~(np.isinf(high) & (low < high))
    return np.where(constant, np.nan, [r_hat, ess[0], np.fmin(ess[1], ess[2])])


def _normal_scores(x: np.ndarray, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's Normal scores, and the row sorted."""
    count, size = x.shape
    order = np.argsort(x, axis=1) + size * np.arange(count)[:, None]
    ordered = x.ravel()[order]
    scores = np.empty(x.shape, np.float32)
    scores.ravel()[order] = normal
    # Ranks within a short tie are all but equal, so only long ties need their mean rank.
    sparse = ordered[:, :: max(size // 512, 1)]
    for row in np.flatnonzero((sparse[:, 2:] == sparse[:, :-2]).any(axis=1)):
        ends = [np.searchsorted(ordered[row], x[row], side) for side in ("left", "right")]  # type: ignore[call-overload]
        scores[row] = ndtri(((ends[0] + ends[1] + 1) / 2 - 3 / 8) / (size + 1 / 4))
    return scores, ordered


def _r_hat(x: np.ndarray) -> np.ndarray:
    length = x.shape[2]
    means = np.einsum("pct->pc", x) / length
    within = (np.einsum("pct,pct->pc", x, x) - length * means**2).mean(axis=1) / (length - 1)
    return np.sqrt(means.var(axis=1, ddof=1) / np.maximum(within, 0) + (length - 1) / length)


def effective_size(x: np.ndarray) -> np.ndarray:
    """The ESS of each series in ``x`` (series × chain × draw), by Geyer's monotone sequence."""
    _, chains, length = x.shape
    means = np.einsum("pct->pc", x) / length
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(x - means[..., None], padded).view(x.dtype)
    power = np.einsum("pcf,pcf->pf", spectrum, spectrum)
    covariance = fft.irfft(power[:, ::2] + power[:, 1::2], padded)[:, :length] / (chains * length)
    within = covariance[:, :1] * length / (length - 1)
    total = covariance[:, :1] + means.var(axis=1, ddof=1, keepdims=True)
    correlation = 1 - (within - covariance) / total
    correlation[:, 0] = 1
    pairs = correlation[:, : 2 * ((length - 1) // 2)].reshape(len(x), -1, 2)
    sums = pairs.sum(axis=2)
    positive = np.logical_and.accumulate(sums > 0, axis=1)
    positive[:, -1] = False
    next_even = pairs[np.arange(len(x)), positive.sum(axis=1), 0]
    monotone = np.where(positive, np.minimum.accumulate(sums, axis=1), 0)
    time = 2 * monotone.sum(axis=1) - 1 + np.maximum(next_even, 0)
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
