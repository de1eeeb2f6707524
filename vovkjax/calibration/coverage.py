"""The eta at which bootstrap credible intervals hold the estimate (Syring and Martin 2019)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from vovkjax.calibration.job import Job
from vovkjax.calibration.sandwich import with_limit_curve
from vovkjax.engines.choose import draw
from vovkjax.engines.populations import Populations
from vovkjax.engines.sandwich import spreads
from vovkjax.errors import ModelError
from vovkjax.results.calibration import Calibration
from vovkjax.target.programs import in_parallel
from vovkjax.target.rounding import fastest_precision
from vovkjax.target.target import Target

_WIDER = 3.0  # the pool is drawn at eta over this, so that it covers the bootstraps' posteriors
_MOST_WEIGHTS = 1e7  # bootstraps × rows
_MOST_PARAMETERS = 300
_RANGE = 1e3  # how far from the first guess the search goes, either way


def by_coverage(job: Job, bootstraps: int) -> Calibration:
    """The largest eta at which every wanted parameter's coverage is at least the level."""
    target, minimum = job.problem, job.minimum
    units = target.units
    count, eta = target.unit_count, job.target.eta
    if minimum.smoothness == "flat":  # Its minimiser converges as n^(−1/3), and not n^(−1/2).
        eta /= count ** (1 / 3)
    if minimum.trouble is None:
        posterior, sandwich = spreads(minimum, job.values)
        if (moving := sandwich > 1e-12 * posterior).any():
            eta *= np.min(posterior[moving] / sandwich[moving]) ** 2
        many = count >= max(2000, 50 * target.dim) or bootstraps * len(units) > _MOST_WEIGHTS
        if many and moving.any():
            note = "with so many rows, the bootstrap is replaced by its Gaussian limit"
            return with_limit_curve(job, minimum.at(eta), "coverage", note)
    if bootstraps * len(units) > _MOST_WEIGHTS or target.dim > _MOST_PARAMETERS:
        raise ModelError(
            f"Calibration by coverage takes at most {_MOST_WEIGHTS / bootstraps:.0f} rows and "
            f"{_MOST_PARAMETERS} parameters, unless the posterior has a Gaussian limit. Give eta "
            "as a number."
        )
    counts = job.rng.multinomial(count, np.full(count, 1 / count), bootstraps)
    centre = job.values(minimum.z) if minimum.trouble is None else None
    return _search(job, counts[:, units].astype(float), centre, eta)


def _search(job: Job, weights: np.ndarray, centre: np.ndarray | None, eta: float) -> Calibration:
    """Search in log eta. A Gaussian's scores grow as √eta, which gives the step."""
    edge, first = ndtri((1 + job.level) / 2), eta
    low, high = eta / _RANGE, eta * _RANGE
    reach = min(0.7, job.problem.dim**-0.5)
    curve: dict[float, np.ndarray] = {}
    for _ in range(12):
        job.progress.begin(f"calibrating, at eta {eta:.3g}")
        grid = eta * np.exp(np.linspace(-reach, reach, 5))
        scores = _scores(job, weights, centre, grid)
        curve |= zip(grid, (scores <= edge).mean(axis=1), strict=True)
        worst = np.quantile(scores, job.level, axis=1, method="weibull").max(axis=1)
        excess = np.maximum.accumulate(2 * np.log(np.maximum(worst, 0.1) / edge))
        if excess[0] <= 0 <= excess[-1]:
            eta = float(np.exp(np.interp(0, excess, np.log(grid))))
            break
        end = 0 if excess[0] > 0 else -1
        low, high = (low, grid[0]) if end == 0 else (grid[-1], high)
        # Scores saturate, since few particles lie beyond three standard deviations.
        step = -excess[end] * (1 if excess[end] < 0.6 else 2)
        eta = float(grid[end] * np.exp(step))
        if not low < eta < high:
            eta = float(np.sqrt(low * high))
        if abs(step) < 0.15 or high < 1.3 * low or (end and eta > 100 * first):
            break
    notes = []
    if centre is None:
        notes.append(f"intervals must hold the posterior's median, because {job.minimum.trouble}")
    if not first / 100 < eta < first * 100:
        side = "above" if eta > first else "below"
        notes.append(f"coverage stayed {side} the level, so this is the end of the search's range")
        eta = float(np.clip(eta, first / 100, first * 100))
    etas = np.array(sorted(curve))
    values = np.stack([curve[rate] for rate in etas])
    return Calibration(eta, "coverage", job.level, etas, values, job.names, tuple(notes))


class _Particles(NamedTuple):
    """Particles of the bootstraps' posteriors, with log weights ``base`` − eta · ``losses``."""

    base: np.ndarray
    losses: np.ndarray  # bootstraps × particles
    below: np.ndarray  # whether each wanted parameter is under its estimate; ties count half

    def shares(self, eta: float) -> tuple[np.ndarray, np.ndarray]:
        """Each bootstrap's posterior mass below each estimate, and its effective sample size."""
        weights = self.losses * np.float32(-eta)
        weights += self.base
        weights -= weights.max(axis=1, keepdims=True)
        np.exp(weights, out=weights)
        total = weights.sum(axis=1)
        below = weights @ self.below if self.below.ndim == 2 else weights[:, None] @ self.below
        ess = total**2 / np.einsum("bp,bp->b", weights, weights)
        return below.reshape(len(total), -1) / total[:, None], ess


def _scores(
    job: Job, weights: np.ndarray, centre: np.ndarray | None, grid: np.ndarray
) -> np.ndarray:
    """How far each estimate lies in each bootstrap's posterior, in standard Normal units, as
    etas × bootstraps × parameters.

    One matrix of losses at a pool of draws is reweighted for all of them. Where that leaves too
    few effective draws, particles are moved to the bootstrap's own posterior.
    """
    eta, rng = grid[len(grid) // 2], job.rng
    enough = 6 / (1 - job.level)
    sample = draw(job.problem.at(eta / _WIDER), "auto", 16 * enough, rng, job.progress)
    form, z = sample.target, sample.z.reshape(-1, sample.target.dim)
    z = z[:: max(len(z) // int(24 * enough), 1)]
    values = job.values(z, form)
    summed = _summed(form, z, np.vstack([np.ones(weights.shape[1]), weights]))
    if centre is None:
        order = np.argsort(values, axis=0)
        mass = np.exp(-(eta - eta / _WIDER) * summed[0].astype(float))[order].cumsum(axis=0)
        centre = np.take_along_axis(values, order, 0)[(mass < mass[-1] / 2).sum(axis=0)].diagonal()

    def below(values: np.ndarray) -> np.ndarray:
        return (np.sign(centre - values).astype(np.float32) + 1) / 2

    pool = _Particles(np.float32(eta / _WIDER) * summed[0], summed[1:], below(values))
    shares, sizes = map(np.stack, zip(*in_parallel(pool.shares, grid), strict=True))
    poor = ~(sizes[len(grid) // 2] >= enough)
    # A few such bootstraps lie far out, and rough shares suffice to show that.
    if poor.mean() > (1 - job.level) / 2:
        runs = Populations(
            fastest_precision(form.at(eta), z[:: len(z) // 32][:32]),
            z[rng.integers(len(z), size=(poor.sum(), 64))],
            np.full_like(weights[poor], eta / _WIDER),
            rng,
            job.progress,
            flat=job.flat,
            alike=True,
        )
        runs.bridge(eta * weights[poor])
        runs.multiply(int(np.ceil(enough / 24)))
        losses = _from_least((runs.values - runs.log_density(2 * runs.weights)) / eta)
        moved = _Particles(np.float32(eta) * losses, losses, below(job.values(runs.z, form)))
        shares[:, poor] = [moved.shares(rate)[0] for rate in grid]
    return np.abs(ndtri(np.clip(np.nan_to_num(shares), 1e-4, 1 - 1e-4)))


def _summed(target: Target, z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The summed loss under each row of ``weights``, at each point, less its least."""
    blocks = np.array_split(z, -(-len(z) * weights.shape[1] // 2**22))
    centre, weights = target.loss_matrix(z[:1]), weights.astype(np.float32)
    excesses = ((target.loss_matrix(block) - centre).astype(np.float32) for block in blocks)
    return _from_least(np.hstack([weights @ excess.T for excess in excesses]))


def _from_least(losses: np.ndarray) -> np.ndarray:
    return (losses - losses.min(axis=1, keepdims=True)).astype(np.float32, copy=False)
