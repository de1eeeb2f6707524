"""Look for the modes of a posterior.

This is a search and no proof: it can say only that it found nothing else.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vovkjax.engines import starts
from vovkjax.engines.frame import Frame
from vovkjax.engines.lbfgs import ascend
from vovkjax.engines.newton import Mode, climb
from vovkjax.engines.progress import Progress
from vovkjax.target.rounding import fastest_precision
from vovkjax.target.start import starting_point
from vovkjax.target.target import Target

MOST_MODES = 32
_MOST_ROUNDS = 16
_SEARCH_ROWS = 2000
_OTHER_MODES = 0.003  # Laplace's masses are rough, so 1% would be too lax
_IRRELEVANT = 12.0  # a mode this far below the best in log mass is dropped


class Modes(NamedTuple):
    """The modes that carry mass, heaviest first. They are ``complete`` unless the search was still
    finding more when it stopped."""

    found: list[Mode]
    complete: bool = True

    @property
    def others(self) -> float:
        """The mass of the other modes, as a multiple of the first one's."""
        return sum(np.exp(mode.log_mass - self.found[0].log_mass) for mode in self.found[1:])

    @property
    def several(self) -> bool:
        return self.others > _OTHER_MODES or not self.complete


def find_modes(
    target: Target, rng: np.random.Generator, progress: Progress, rank: int | None = None
) -> Modes:
    """With a ``rank`` the modes have low-rank scales, so their masses are rougher."""
    progress.begin("finding modes")
    small = thinned(target, rng)
    if target.structure.concave:
        modes = Modes([first_mode(small, rng, rank=rank)])
    else:
        modes = _Search(small, rng, progress, rank, exact=small is target).run()
    if small is target:
        return modes
    found: list[Mode] = []
    for mode in modes.found:
        add_mode(target, found, climb(target, mode.frame))
    return Modes(_ranked(found), modes.complete)


def thinned(target: Target, rng: np.random.Generator) -> Target:
    """A reweighted subset of many rows. It only suggests points, which all the rows then judge."""
    n, size = target.terms, max(_SEARCH_ROWS, 80 * target.dim)
    if n < 4 * size or n != target.n or target.baked or target.structure.improper:
        return target
    try:
        small = target.subset(rng.choice(n, size, replace=False))
    except (TypeError, ValueError, IndexError):  # Its rows interact.
        return target
    same = small.structure.shapes == target.structure.shapes
    return replace(small, eta=target.eta * n / size) if same else target


def first_mode(
    target: Target, rng: np.random.Generator, tolerance: float = 0.1, rank: int | None = None
) -> Mode:
    frame = Frame.independent(starting_point(target, rng), np.ones(target.dim), rank)
    if target.dim > 200 and not rank:  # Far from the mode, Newton is not worth its d gradients.
        u = ascend(target, frame, np.zeros((1, target.dim)), 200)[0][0]
        frame = frame._replace(mean=frame.colour(u))
    return climb(target, frame, tolerance=tolerance, limit=100 if target.dim <= 200 else 20)


class _Search:
    """Batched climbs from many starts, in the coordinates that whiten the log-loss fit."""

    def __init__(
        self,
        target: Target,
        rng: np.random.Generator,
        progress: Progress,
        rank: int | None,
        *,
        exact: bool,
    ) -> None:
        self.target, self.rng, self.progress = target, rng, progress
        self.modes: list[Mode] = []
        self.climbs = 0
        surrogate = target.surrogate()
        if surrogate is target:
            self.modes.append(rough := first_mode(target, rng, rank=rank))
        else:
            try:
                rough = first_mode(surrogate, rng, 1.0, rank)
            except ValueError:  # Log loss is undefined or infinite here, so go without it.
                surrogate, rough = target, first_mode(target, rng, rank=rank)
        self.frame, self.margin = rough.frame, _IRRELEVANT
        if not exact:  # A subset tells which mode is best only to within its sampling error.
            losses = np.nan_to_num(target.losses(rough.frame.mean), posinf=0, neginf=0)
            self.margin += 6 * target.eta * losses.std() * np.sqrt(len(losses))
        self.heavy = target.terms * target.dim > 10_000
        self.quick = fastest_precision(target, self.frame.draw(rng, 32)) if self.heavy else target
        self.surrogate = (
            self.quick if surrogate is target else replace(surrogate, dtype=self.quick.dtype)
        )

    def run(self) -> Modes:
        target, rng = self.target, self.rng
        if target.structure.concave_given_scales:
            self.modes = self.modes or [climb(target, self.frame)]
            return self._along_scales()
        count = 16 if target.dim <= 6 or target.dim > 200 else 32
        bounded = self.surrogate is not self.quick
        mass, quiet = -np.inf, 0
        for attempt in range(_MOST_ROUNDS):
            subsets = [starts.by_data_alone(target), starts.by_chance(target, rng, count // 2 - 2)]
            subsets.append(starts.by_position(target, rng, count // 2))
            scattered = [
                self.frame.whiten(target.prior_draws(rng, 10 if self.heavy else 26)),
                rng.standard_normal((6, target.dim)) * np.array([0, 5, 5, 20, 20, 20])[:, None],
            ]
            self._explore(np.concatenate([*scattered, self._fits(np.concatenate(subsets))]))
            if not self.modes:
                self.modes.append(first_mode(target, rng, rank=self.frame.rank))
            for mode in self._weighty()[: 1 if attempt == 0 else 3]:
                z = mode.frame.mean
                kin = [self.frame.whiten(starts.by_symmetry(target, rng, 4 if bounded else 8, z))]
                if bounded:
                    kin.append(self._fits(starts.by_fit(target, rng, 12, target.losses(z))))
                self._explore(np.concatenate(kin))
            # The more modes there are, the likelier it is that a round misses one.
            masses = np.array([mode.log_mass for mode in self._weighty()])
            total = np.logaddexp.reduce(masses)
            grew = total > mass + 0.003 and len(masses) > 1
            mass, quiet = total, 0 if grew else quiet + 1
            complete = quiet >= 1 + np.sum(masses > total - 5) // 4
            crowded = np.exp(masses[MOST_MODES:] - total).sum() > 0.003
            if complete or crowded:
                break
        return Modes(_ranked(self.modes, self.margin)[:MOST_MODES], complete and not crowded)

    def _along_scales(self) -> Modes:
        """Modes can differ only in their scales, as when a large noise excuses a prior that the
        data contradict. Climbs from the prior and from the data's own fit reach those."""
        u = self.frame.whiten(self.target.prior_draws(self.rng, 14))
        u = np.concatenate([u, self._fits(starts.by_data_alone(self.target), 24)])
        u, values, _ = ascend(self.quick, self.frame, u, 24)
        z, order = self.frame.colour(u), np.argsort(-values)[: np.isfinite(values).sum()]
        order = order[self._promising(z[order], values[order], np.zeros(len(order)))]
        self._finish_distinct(z[order], values[order])
        return Modes(self._weighty())

    def _weighty(self) -> list[Mode]:
        return _ranked(self.modes, self.margin) if self.modes else []

    def _fits(self, weights: np.ndarray, iterations: int = 12) -> np.ndarray:
        origin = np.zeros((len(weights), self.target.dim))
        return ascend(self.surrogate, self.frame, origin, iterations, weights)[0]

    def _explore(self, u: np.ndarray) -> None:
        """Climb from whitened points, and finish the climbs that may lead to a new mode."""
        u = u[np.isfinite(u).all(axis=1)]
        # Where climbs are cheap, none is given up before it has had a second run.
        last = np.full(len(u), np.nan if self.heavy else -np.inf)
        for iterations in (16, 32, 64):
            u, values, slopes = ascend(self.quick, self.frame, u, iterations)
            self.progress.advance(1)
            with np.errstate(invalid="ignore"):
                hopes = np.fmax(np.minimum(slopes, 1e9) ** 2, values - last)
            order = np.argsort(-values)[: np.isfinite(values).sum()]
            u, values, hopes = u[order], values[order], hopes[order]
            if len(u) and not self.modes:
                self._finish(self.frame.colour(u[0]))
            if len(u):
                open_ = self._promising(self.frame.colour(u), values, hopes)
                u, values = u[open_], values[open_]
            if not len(u):
                return
            last = values
        self._finish_distinct(self.frame.colour(u), values)

    def _finish_distinct(self, z: np.ndarray, values: np.ndarray) -> None:
        spare = 8 if self.target.dim <= 200 else 2
        while len(z) and self.climbs < spare + 3 * (len(self._weighty()) - 1):
            self._finish(z[0])
            rest = ~self._explained(z, values) & (self.frame._replace(mean=z[0]).radius(z) > 0.3)
            z, values = z[rest], values[rest]

    def _finish(self, z: np.ndarray) -> None:
        self.climbs += 1
        limit = 60 if self.target.dim <= 200 else 10
        add_mode(
            self.target, self.modes, climb(self.target, self.frame._replace(mean=z), limit=limit)
        )

    def _promising(self, z: np.ndarray, values: np.ndarray, hopes: np.ndarray) -> np.ndarray:
        """Points off the known modes whose loss is low enough to matter, if it falls by ``hopes``.
        No region can hold more than the whole prior at its loss."""
        promising = ~self._explained(z, values)
        if promising.any():
            ceiling = values - self.quick.parts(z)[0] + hopes
            promising &= ~(ceiling < max(mode.log_mass for mode in self.modes) - self.margin)
        return promising

    def _explained(self, z: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Points at a known mode, or on its slope."""
        explained = np.zeros(len(z), bool)
        for mode in self.modes:
            radius, fall = mode.frame.radius(z), mode.log_density - values
            on_slope = (radius < _reach(z.shape[1])) & (fall > radius**2 / 8)
            explained |= on_slope | ((radius < 1) & (fall > -0.5))
        return explained


def _reach(dim: int) -> float:
    """A radius that holds all but about 10⁻⁵ of a standard Normal."""
    return np.sqrt(dim) + 3.5


def add_mode(target: Target, modes: list[Mode], new: Mode) -> None:
    """Keep ``new`` unless it is close to a known mode with no valley between the two."""
    if not np.isfinite(new.log_mass):
        return
    for i, old in enumerate(modes):
        a, b = old.frame.mean, new.frame.mean
        distance = max(old.frame.radius(b), new.frame.radius(a))
        doubtful = target.decentred or not (new.settled and old.settled)
        close = doubtful or distance < _reach(target.dim)
        if distance < 1 or (close and not _valley(target, np.stack([a, b]))):
            modes[i] = new if new.log_density > old.log_density else old
            return
    modes.append(new)


def _valley(target: Target, ends: np.ndarray) -> bool:
    """Whether the density dips between two points. A decentred ridge is straight when centred."""
    if target.decentred:
        target, ends = target.without_decentring(), target.centred(ends)
    path = target.value_and_grad(np.linspace(ends[0], ends[1], 8))[0]
    return not path.min() > min(path[0], path[-1]) - 0.5


def _ranked(modes: list[Mode], margin: float = _IRRELEVANT) -> list[Mode]:
    """A climb that ran out of steps counts only if it is the heaviest."""
    modes = sorted(modes, key=lambda mode: -mode.log_mass)
    modes = modes[:1] + [mode for mode in modes[1:] if mode.settled]
    return [mode for mode in modes if not mode.log_mass < modes[0].log_mass - margin]
