"""The eta whose posteriors best predict the next row (Grünwald and van Ommen 2017)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from vovkjax.calibration.job import Job
from vovkjax.calibration.sandwich import NoSandwich, by_sandwich
from vovkjax.engines.choose import draw
from vovkjax.engines.populations import Populations
from vovkjax.errors import ModelError
from vovkjax.results.calibration import Calibration
from vovkjax.target.target import Target

_GRID = 2.0 ** -np.array([8, 6, 5, 4, 3, 2, 1.5, 1, 0.5, 0])
_BLOCK = 128  # rows whose losses are computed together


def by_safebayes(job: Job, etas: np.ndarray | None, variant: str) -> Calibration:
    """The rows are taken in a random order, so that the answer does not depend on their sorting."""
    target = job.problem
    if etas is None:
        etas = _GRID * _highest(job)
    ranks = job.rng.permutation(target.unit_count)
    losses = prequential_losses(job, ranks[target.units], etas, variant)
    # Until there are more rows than parameters, the terms are mostly the prior's Monte Carlo noise.
    totals = losses[:, min(target.dim, len(ranks) // 4) + 1 :].sum(axis=1)
    best = int(np.where(np.isnan(totals), np.inf, totals).argmin())
    notes = ("this is the least eta that was tried",) * (best == 0 and len(etas) > 1)
    name = f"{variant}-log loss"
    return Calibration(
        float(etas[best]), "safebayes", job.level, etas, totals[:, None], [name], notes
    )


def _highest(job: Job) -> float:
    """SafeBayes only ever lowers eta. For a loss other than log, the sandwich's stands in for 1."""
    if job.problem.is_likelihood:
        return 1.0
    try:
        return by_sandwich(job).eta
    except NoSandwich:
        return job.target.eta


def prequential_losses(job: Job, ranks: np.ndarray, etas: np.ndarray, variant: str) -> np.ndarray:
    """Each unit's loss under the posterior of the units ranked before it, as etas × units.

    R-log is the posterior's mean loss, and I-log the loss at its mean. ``ranks`` has an entry for
    each row. Particles are reweighted, unit by unit, until some eta's have grown too uneven.
    """
    target, rng = job.problem, job.rng
    order = np.argsort(ranks, kind="stable")
    ranks, count = ranks[order], ranks.max() + 1
    starts = np.searchsorted(ranks, np.arange(count + 1))
    block = target.subset(np.resize(order, _BLOCK))
    reader = _Reader(target, block, order, starts)
    size = 512 if target.dim <= 8 else 256
    z = _prior_draws(job, len(etas) * size).reshape(len(etas), size, -1)

    def weights(seen: int, rows: int) -> np.ndarray:
        return np.outer(etas, ranks[:rows] < seen)

    def room(seen: int) -> int:
        """Moves read only the rows seen so far, in a few sizes that each compile once."""
        sizes = -(-len(order) // 8 ** np.arange(8))
        return int(sizes[(sizes >= max(starts[seen], min(256, len(order))))][-1])

    rows, seen, moved = room(1), 0, 0
    runs = Populations(
        target.subset(order[:rows]),
        z,
        weights(0, rows),
        rng,
        job.progress,
        flat=job.flat,
        alike=False,
    )
    job.progress.begin("calibrating by SafeBayes", count)
    result, log_weights = np.empty((len(etas), count)), np.zeros((len(etas), size, 1))
    while seen < count:
        stop = max(int(np.searchsorted(starts, starts[seen] + _BLOCK, "right")) - 1, seen + 1)
        stop = min(stop, seen + 2 + seen // 4)
        losses = reader.losses(block, runs.z, seen, stop)
        after = log_weights - etas[:, None, None] * losses.cumsum(axis=2)
        with np.errstate(invalid="ignore"):
            shares = softmax(np.concatenate([log_weights, after], axis=2), axis=1)
            before = shares[..., :-1]
            if variant == "R":
                result[:, seen:stop] = np.where(before > 0, before * losses, 0).sum(axis=1)
            else:
                result[:, seen:stop] = reader.losses_at_means(runs.z, before, seen, stop)
        uneven = ~((shares[..., 1:] ** 2).sum(axis=1).max(axis=0) < 2 / size)
        taken = int(uneven.argmax()) + 1 if uneven.any() else stop - seen
        seen, log_weights = seen + taken, after[..., taken - 1 : taken]
        job.progress.advance(taken)
        if uneven.any() and seen < count:
            if starts[seen] > rows:
                rows = room(seen)
                runs.continue_on(target.subset(order[:rows]), weights(moved, rows))
            runs.bridge(weights(seen, rows))
            log_weights, moved = np.zeros_like(log_weights), seen
    return result


def _prior_draws(job: Job, count: int) -> np.ndarray:
    prior = job.problem.at(0)
    if improper := prior.structure.improper:
        raise ModelError(
            f"SafeBayes predicts the first rows from the prior, and that of {improper[0]!r} is "
            "improper. Give it a proper prior."
        )
    z = prior.prior_draws(job.rng, count)
    if np.allclose(*prior.parts(z[:8])):
        return z
    sample = draw(prior, "auto", count, job.rng, job.progress)  # The prior has a factor.
    if sample.target.decentred != prior.decentred:
        raise ModelError("SafeBayes cannot draw from a hierarchical prior that has a factor.")
    return job.rng.choice(sample.z.reshape(-1, prior.dim), count)


@dataclass(frozen=True)
class _Reader:
    """The losses of a run of units. ``starts`` are their first places among the ordered rows."""

    target: Target
    block: Target
    order: np.ndarray
    starts: np.ndarray

    def losses(self, block: Target, z: np.ndarray, first: int, stop: int) -> np.ndarray:
        """At points (… × d) in the coordinates of ``block``, as … × units."""
        starts, parts = self.starts[first : stop + 1], []
        for start in range(starts[0], starts[-1], _BLOCK):
            index = self.order[start : min(start + _BLOCK, starts[-1])]
            rows = self.target.rows_at(np.resize(index, _BLOCK))
            matrix = block.with_values(rows).loss_matrix(z.reshape(-1, z.shape[-1]))
            parts.append(matrix[:, : len(index)])
        losses = np.add.reduceat(np.hstack(parts), starts[:-1] - starts[0], axis=1)
        return np.where(np.isnan(losses), np.inf, losses).reshape(*z.shape[:-1], -1)

    def losses_at_means(
        self, z: np.ndarray, shares: np.ndarray, first: int, stop: int
    ) -> np.ndarray:
        """Each unit's at the mean of the model's own parameters, under that unit's ``shares``."""
        values = self.block.own_values(z.reshape(-1, z.shape[-1])).reshape(z.shape)
        means = shares.swapaxes(1, 2) @ values
        return self.losses(self.block.in_own_coordinates(), means, first, stop).diagonal(0, 1, 2)
