"""The kernels of the commonest families in NumPy, for components that lie in the host's memory.

They compile nothing, and use what a general kernel cannot: that a parameter is often the same for
all rows, and that masses on a grid follow from one another by a product. They cover ordinary
values only. Where a method gives None or anything but finite numbers, the compiled kernel of the
same name is run, and decides what is a limit and what an error.

Arrays are lanes × components, or 1 × components for a parameter that all lanes share.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from vovkjax.results.mixture.grid import Grid, average
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores.families import counts, finite, location_scale, points, skewed
from vovkjax.scores.families.base import Family

_RUN = 8  # counts listed between two looks at which lanes are done
_LONGEST = 8000  # beyond this many counts, a table of panels is the faster way
_REMAINDER = 1e-12  # the mass that a full listing may leave out


class Host:
    """Components of positive weight. ``get(name)`` reads a parameter. Abstract."""

    def __init__(self, get: Callable[..., np.ndarray], weights: np.ndarray, lanes: int) -> None:
        self.get, self.weights, self.lanes = get, weights, lanes

    @property
    def valid(self) -> bool:
        """False if a parameter is beyond its constraint, or at a limit of it."""
        return True


class Points(Host):
    def means(self) -> np.ndarray:
        return self.get("v")

    def mean(self) -> np.ndarray:
        return self.means() @ self.weights


class Distributions(Points):
    """Abstract."""

    def noise(self, means: np.ndarray) -> np.ndarray:
        """The components' average variance."""
        raise NotImplementedError

    def logs(self, y: np.ndarray) -> np.ndarray | None:
        """Each component's log p(y), for a column y, in a new array."""
        raise NotImplementedError

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        means = self.means()
        mean = means @ self.weights
        gaps = means - mean[:, None]
        return mean, np.square(gaps, out=gaps) @ self.weights + self.noise(means)

    def density(self, y: np.ndarray) -> np.ndarray | None:
        logs = self.logs(y[:, None])
        return None if logs is None else np.exp(logs, out=logs) @ self.weights

    def log_prob(self, y: np.ndarray) -> np.ndarray | None:
        density = self.density(y)
        if density is None or density.min() > 1e-280:
            return None if density is None else np.log(density)
        logs: Any = self.logs(y[:, None])
        peak = logs.max(axis=1)
        return peak + np.log(np.exp(logs - peak[:, None]) @ self.weights)


class Normal(Distributions):
    @property
    def valid(self) -> bool:
        return bool(self.get("scale").min() > 1e-150)

    def means(self) -> np.ndarray:
        return self.get("loc")

    def noise(self, means: np.ndarray) -> np.ndarray:
        return self.get("scale") ** 2 @ self.weights

    def _standard(self, y: np.ndarray, factor: float) -> np.ndarray:
        z = y - self.get("loc")
        z *= factor / self.get("scale")
        return z

    def logs(self, y: np.ndarray) -> np.ndarray:
        z = self._standard(y, np.sqrt(0.5))
        return np.subtract(-np.log(self.get("scale") * np.sqrt(2 * np.pi)), np.square(z, z), z)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        from scipy.special import ndtr

        z = self._standard(y[:, None], 1.0)
        return np.minimum(ndtr(z, out=z) @ self.weights, 1)

    @cached_property
    def grid(self) -> Grid | None:
        loc = np.broadcast_to(self.get("loc"), (self.lanes, len(self.weights)))
        return Grid.of(loc, self.get("scale"), self.weights)

    def power_integral(self, power: float) -> np.ndarray | None:
        return self.grid.power_integral(power) if self.grid else None

    def crps(self, y: np.ndarray) -> np.ndarray | None:
        return self.grid.crps(y) if self.grid else None


class Uniform(Host):
    @property
    def valid(self) -> bool:
        return bool((self.get("high") > self.get("low")).all())

    def power_integral(self, power: float) -> np.ndarray:
        """The density is constant between the sorted ends of the supports."""
        low, high = np.broadcast_arrays(self.get("low"), self.get("high"))
        ends, heights = np.hstack([low, high]), self.weights / (high - low)
        order = np.argsort(ends)
        steps = np.take_along_axis(np.hstack([heights, -heights]), order, 1)
        density = steps.cumsum(axis=1)[:, :-1].clip(0)
        total = (density**power * np.diff(np.take_along_axis(ends, order, 1))).sum(axis=1)
        # The rounding of a tall, thin component would stay in the running sum.
        return np.where(heights.max(axis=1) * np.ptp(ends, axis=1) < 1e4, total, np.nan)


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
        logs = np.reciprocal(self.odds)
        np.log1p(logs, out=logs)
        logs *= -self.r
        return logs

    def logs(self, y: np.ndarray) -> np.ndarray | None:
        if len(self.r) > 1 or not _small_counts(y, 256):
            return None
        k = np.arange(y.max())[:, None]
        ways = np.zeros((len(k) + 1, self.r.shape[1]))
        for i, row in enumerate(np.log((self.r + k) / (k + 1))):
            np.add(ways[i], row, out=ways[i + 1])
        logs = np.log1p(self.odds)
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
        return self._log_of_zero(), np.reciprocal(factor, out=factor), self.r


class GeometricLogits(NegativeBinomial):
    r = np.ones((1, 1))

    @cached_property
    def odds(self) -> np.ndarray:
        return np.exp(np.broadcast_to(self.get("logits"), (self.lanes, len(self.weights))))

    def _log_beyond(self, k: np.ndarray) -> np.ndarray:
        logs = np.log1p(self.odds)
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


def _complement(logits: np.ndarray) -> np.ndarray:
    """1 / (1 + eᵗ)."""
    values = np.exp(logits)
    values += 1
    return np.reciprocal(values, out=values)


class BernoulliLogits(Host):
    def means(self) -> np.ndarray:
        return _complement(-self.get("logits"))

    def probs(self) -> np.ndarray:
        logits = self.get("logits")
        zero = np.minimum(_complement(logits) @ self.weights, 1)
        one = 1 - zero
        if (rare := one < 1e-2).any():  # the difference has lost their last digits
            one[rare] = _complement(-logits[rare]) @ self.weights
        return np.stack([zero, one], axis=1)


class BernoulliProbs(Host):
    @property
    def valid(self) -> bool:
        return bool(self.means().min() >= 0 and self.means().max() <= 1)

    def means(self) -> np.ndarray:
        return self.get("probs")

    def probs(self) -> np.ndarray:
        return np.stack([(1 - self.means()) @ self.weights, self.means() @ self.weights], axis=1)


class CategoricalLogits(Host):
    def _odds(self) -> tuple[np.ndarray, np.ndarray]:
        """Lanes × classes × components, and their sum over the classes."""
        logits = self.get("logits", 1)
        odds = np.exp(logits)
        total = odds.sum(axis=1)
        if not 1e-3 < total.min() <= total.max() < 1e150:
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            total = odds.sum(axis=1)
        return odds, total

    def means(self) -> np.ndarray:
        odds, total = self._odds()
        return np.arange(odds.shape[1], dtype=float) @ odds / total

    def probs(self) -> np.ndarray:
        odds, total = self._odds()
        return (odds @ np.divide(self.weights, total, out=total)[..., None])[..., 0]


_HOSTS: dict[type, type[Host]] = {
    points.Delta: Points,
    location_scale.Normal: Normal,
    skewed.Uniform: Uniform,
    counts.Poisson: Poisson,
    counts.NegativeBinomial: NegativeBinomial,
    counts.Geometric: GeometricLogits,
    finite.BernoulliLogits: BernoulliLogits,
    finite.BernoulliProbs: BernoulliProbs,
    finite.CategoricalLogits: CategoricalLogits,
}


def covers(stack: Stack, family: Family) -> bool:
    """Whether the family has kernels here, and reading its parameters copies nothing."""
    if isinstance(family, counts.Geometric) and "logits" not in family.d.arg_constraints:
        return False
    return type(family) in _HOSTS and stack.on_host


def of(stack: Stack, family: Family) -> Host | None:
    """The NumPy kernels for a stack, if it has any."""
    if not covers(stack, family):
        return None
    shape, weights = family.d.shape(), np.asarray(stack.weights)
    kept = slice(None) if weights.all() else weights > 0
    known: dict[str, np.ndarray] = {}

    def get(name: str, events: int = 0) -> np.ndarray:
        if name not in known:
            values = stack.parameter(name, shape, events)[..., kept]
            contiguous = values.strides[-1] == values.itemsize
            known[name] = values if contiguous else np.ascontiguousarray(values)
        return known[name]

    host = _HOSTS[type(family)](get, weights[kept], int(np.prod(shape)))
    return host if host.valid else None
