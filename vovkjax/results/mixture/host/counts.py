"""Poisson, negative binomial and geometric components."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from vovkjax.results.mixture.host.base import Distributions, average

_RUN = 8  # counts listed between two looks at which lanes are done
_LONGEST = 8000  # beyond this many counts, a table of panels is the faster way
_REMAINDER = 1e-12  # the mass that a full listing may leave out


class Counts(Distributions):
    """Families in which p(k + 1) / p(k) = f · (r + k) / (k + 1), or f / (k + 1). Abstract."""

    def recurrence(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None] | None:
        """log p(0) in a new array, f and r; or None if the counts are too many to list."""
        raise NotImplementedError

    def listed(self, last: Any = np.inf, mass: float = 1.0) -> np.ndarray | None:
        """p(0), p(1), … for each lane until it has passed ``last`` or ``mass``, and then zeros."""
        start = self.recurrence()
        if start is None or not start[0].min() > -600:  # p(0) would underflow, or is NaN
            return None
        terms, factor, r = np.exp(start[0], out=start[0]), *start[1:]
        if len(terms) < self.lanes:
            terms = terms.repeat(self.lanes, axis=0)
        live, total, runs = np.arange(self.lanes), np.zeros(self.lanes), []
        for first in range(0, 2 * _LONGEST, _RUN):
            # What does not vary by lane is kept out of the terms until the run ends.
            run, scale = np.zeros((_RUN, self.lanes)), np.ones((1, 1))
            for k in range(first, first + _RUN):
                run[k - first, live] = average(terms, scale, self.weights)
                terms *= factor
                scale = scale * ((1 if r is None else r + k) / (k + 1))
            runs.append(run)
            total += run.sum(axis=0)
            going = ((total < min(mass, 1 - _REMAINDER)) & (first + _RUN <= last))[live]
            if not going.any():
                return np.concatenate(runs).T if np.isfinite(total).all() else None
            terms *= scale
            if not going.all():
                live, terms = live[going], terms[going]
                factor = factor[going] if len(factor) > 1 else factor
                r = r[going] if r is not None and len(r) > 1 else r
        return None


def _small_counts(y: np.ndarray, most: int) -> bool:
    """At large counts the plain formulas cancel, and the compiled ones do not."""
    return bool(((y >= 0) & (y <= most) & (y == np.floor(y))).all())


def _log1p(x: np.ndarray) -> np.ndarray:
    """The plain logarithm is faster, and away from 0 as good."""
    if not x.min() > 1e-2:
        return np.log1p(x)
    values = x + 1
    return np.log(values, out=values)


class Poisson(Counts):
    @property
    def valid(self) -> bool:
        return bool(self.get("rate").min() > 0)

    def means(self) -> np.ndarray:
        return self.get("rate")

    def noise(self, means: np.ndarray) -> np.ndarray:
        return means @ self.weights

    def logs(self, y: np.ndarray) -> np.ndarray | None:
        from scipy.special import gammaln

        if not _small_counts(y, 1000):
            return None
        logs = np.log(np.broadcast_to(self.get("rate"), (self.lanes, len(self.weights))))
        logs *= y
        logs -= self.get("rate")
        logs -= gammaln(y + 1)
        return logs

    def recurrence(self) -> tuple[np.ndarray, np.ndarray, None]:
        return -self.get("rate"), self.get("rate"), None


class NegativeBinomial(Counts):
    """With the concentration r and the odds of a success, r / mean."""

    @property
    def r(self) -> np.ndarray:
        return self.get("concentration")

    @cached_property
    def odds(self) -> np.ndarray:
        return np.broadcast_to(self.get("rate"), (self.lanes, len(self.weights)))

    @property
    def valid(self) -> bool:
        return bool(self.odds.min() > 1e-150 and self.r.min() > 1e-150 and self.r.max() < 1e15)

    def means(self) -> np.ndarray:
        return self.r / self.odds

    def noise(self, means: np.ndarray) -> np.ndarray:
        return means @ self.weights + (means / self.odds) @ self.weights

    def _log_of_zero(self) -> np.ndarray:
        logs = _log1p(1 / self.odds)
        logs *= -self.r
        return logs

    def logs(self, y: np.ndarray) -> np.ndarray | None:
        if len(self.r) > 1 or not _small_counts(y, 256):
            return None
        k = np.arange(y.max())[:, None]
        ways = np.zeros((len(k) + 1, self.r.shape[1]))
        for i, row in enumerate(np.log((self.r + k) / (k + 1))):
            np.add(ways[i], row, out=ways[i + 1])
        logs = _log1p(self.odds)
        logs *= -y
        logs += self._log_of_zero()
        logs += ways[y[:, 0].astype(int)]
        return logs

    def recurrence(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        failure = 1 / self.odds.min(axis=0)
        mean = self.r.max(axis=0) * failure
        if not (mean + 8 * np.sqrt(mean * (1 + failure)) + 28 * failure).max() < _LONGEST:
            return None
        factor = self.odds + 1
        return self._log_of_zero(), np.divide(1, factor, out=factor), self.r


class GeometricLogits(NegativeBinomial):
    r = np.ones((1, 1))

    @cached_property
    def odds(self) -> np.ndarray:
        return np.exp(np.broadcast_to(self.get("logits"), (self.lanes, len(self.weights))))

    def _log_beyond(self, k: np.ndarray) -> np.ndarray:
        logs = _log1p(self.odds)
        logs *= -1 - k
        return logs

    def logs(self, y: np.ndarray) -> np.ndarray | None:
        if not (_small_counts(y, 2**53) and self.odds.max() < np.inf):
            return None
        logs = self._log_beyond(y)
        logs += self.get("logits")
        return logs

    def cdf(self, y: np.ndarray) -> np.ndarray:
        logs = self._log_beyond(np.floor(y).clip(-1)[:, None])
        return np.minimum(0 - np.expm1(logs, out=logs) @ self.weights, 1)
