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
_FEW_LAGS = 20
_BLOCK = 2**16  # values handled at once, so that they stay in the processor's cache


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
    parts = [v.reshape(*v.shape[:2], -1) for v in draws.values()]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)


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
    with np.errstate(all="ignore"):
        level = np.nan_to_num(x[:, :1], posinf=0, neginf=0)
        x = np.subtract(x, level, order="C", dtype=np.float64).clip(-1e300, 1e300)
        series: np.ndarray = np.empty((4, count, size), np.float32)
        order = _normal_scores(x, normal, out=series[0])
        ranks = [0, int(0.05 * (size - 1)), size // 2 - 1, size // 2, int(0.95 * (size - 1)), -1]
        least, low, left, right, high, most = x.ravel()[order[:, ranks].T][..., None]
        series[1], series[2] = x <= low, x <= high
        _normal_scores(np.abs(x - (left + right) / 2), normal, out=series[3])
        series = series.reshape(4, count, -1, length)
        ess = effective_size(series[:3].reshape(3 * count, -1, length)).reshape(3, count)
        r_hat = np.fmax(_r_hat(series[0]), _r_hat(series[3]))
    varies = (most - least > 1e-14 * np.abs(level))[:, 0]
    return np.where(varies, [r_hat, ess[0], np.fmin(ess[1], ess[2])], np.nan)


def _normal_scores(x: np.ndarray, normal: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write each row's Normal scores to ``out``. Returns the flat indices that sort each row."""
    size = x.shape[1]
    # With its index in the last bits of each value, a sort does the work of a far slower argsort.
    mask = (1 << x.size.bit_length()) - 1
    keys = x.view(np.int64) & ~mask
    keys |= np.arange(x.size).reshape(x.shape)
    keys.view(np.float64).sort(axis=1)
    order = keys & mask
    out.ravel()[order] = normal
    # Ranks within a short tie are all but equal, so only long ties need their mean rank.
    sparse = keys[:, :: max(size // 512, 1)] & ~mask
    for row in np.flatnonzero((sparse[:, 2:] == sparse[:, :-2]).any(axis=1)):
        order[row] = row * size + np.argsort(x[row])
        _, index, counts = np.unique(x[row], return_inverse=True, return_counts=True)
        out[row] = ndtri((counts.cumsum() - (counts - 1) / 2 - 3 / 8) / (size + 1 / 4))[index]
    return order


def _r_hat(x: np.ndarray) -> np.ndarray:
    length = x.shape[2]
    means = np.einsum("pct->pc", x) / length
    within = (np.einsum("pct,pct->pc", x, x) - length * means**2).mean(axis=1) / (length - 1)
    return np.sqrt(means.var(axis=1, ddof=1) / np.maximum(within, 0) + (length - 1) / length)


def _autocovariance(x: np.ndarray, lags: int) -> np.ndarray:
    """Of centred series, summed over the chains."""
    count, chains, length = x.shape
    padded = np.zeros((count, chains, fft.next_fast_len(length + lags, real=True)), x.dtype)
    padded[..., :length] = x
    if lags <= _FEW_LAGS:
        line = padded.reshape(count, -1)
        return np.stack([np.vecdot(line[:, k:], line[:, : -k or None]) for k in range(lags)], 1)
    spectrum = fft.rfft(padded).view(x.dtype)
    power = np.einsum("pcf,pcf->pf", spectrum, spectrum)
    return fft.irfft(power[:, ::2] + power[:, 1::2], padded.shape[2])[:, :lags]


def effective_size(x: np.ndarray, lags: int = _FEW_LAGS) -> np.ndarray:
    """The ESS of each series in ``x`` (series × chain × draw), by Geyer's monotone sequence.

    The sequence mostly ends within ``lags``. Only the other series get a Fourier transform.
    """
    _, chains, length = x.shape
    all_lags = 2 * ((length - 1) // 2)
    means = np.einsum("pct->pc", x) / length
    covariance = _autocovariance(x - means[..., None], min(lags, all_lags)) / (chains * length)
    within = covariance[:, :1] * length / (length - 1)
    total = covariance[:, :1] + means.var(axis=1, ddof=1, keepdims=True)
    correlation = 1 - (within - covariance) / total
    correlation[:, 0] = 1
    pairs = correlation.reshape(len(x), -1, 2)
    sums = pairs.sum(axis=2)
    positive = np.logical_and.accumulate(sums > 0, axis=1)
    unfinished = positive[:, -1] & (lags < all_lags)
    positive[:, -1] = False
    next_even = pairs[np.arange(len(x)), positive.sum(axis=1), 0]
    monotone = np.where(positive, np.minimum.accumulate(sums, axis=1), 0)
    time = 2 * monotone.sum(axis=1) - 1 + np.maximum(next_even, 0)
    ess = chains * length / np.maximum(time, 1 / np.log10(chains * length))
    if unfinished.any():
        ess[unfinished] = effective_size(x[unfinished], all_lags)
    return ess
