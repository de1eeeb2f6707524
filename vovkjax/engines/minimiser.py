"""The minimiser of the summed loss over the prior's support, and whether it is regular.

It is where the posterior's mode goes as eta grows. On the way the prior is a barrier that keeps
the point inside the support, and it settles the directions that the loss leaves open.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from vovkjax.engines import curvature
from vovkjax.engines.frame import Frame
from vovkjax.engines.newton import NoPosterior, climb, describe
from vovkjax.engines.progress import Progress
from vovkjax.engines.search import find_modes, first_mode, thinned
from vovkjax.target.start import starting_point
from vovkjax.target.target import Target

_CANDIDATES = 4


class Trouble(NamedTuple):
    """What makes a minimiser irregular. As a string, it is a clause that can follow "because"."""

    kind: Literal["flat", "tie", "singular", "boundary", "infinity", "kinks"]
    words: str

    def __str__(self) -> str:
        return self.words


_FLAT = Trouble(
    "flat", "the loss is piecewise constant, so it has no curvature and its minimiser is a region"
)
_UNSTEADY = Trouble(
    "kinks",
    "the loss has no steady curvature at its minimiser, as when many rows sit on a kink or a whole "
    "region fits them all",
)


@dataclass(frozen=True, eq=False)
class Minimum:
    """A minimiser, in the target's coordinates.

    Attributes:
        frame: the minimiser. If it is regular, the scale is the root of (eta · n · H)⁻¹.
        smoothness: "smooth", "kinked" or "flat".
        trouble: why the Gaussian limit does not hold there, or None.
        rival: another local minimiser that further data could well prefer, if there is one.
    """

    target: Target
    frame: Frame
    smoothness: str
    trouble: Trouble | None = None
    rival: np.ndarray | None = None

    @property
    def z(self) -> np.ndarray:
        return self.frame.mean

    @cached_property
    def loss(self) -> float:
        """The summed loss."""
        return float(self.target.losses(self.z).sum())

    @cached_property
    def meat(self) -> np.ndarray:
        """Σ g gᵀ over the independent units, g being the gradient of eta · a unit's loss in the
        frame's coordinates. It is the sandwich covariance there, and its trace is eta·tr(H⁻¹J)."""
        return self.target.eta**2 * curvature.unit_products(self.target, self.frame)

    def at(self, eta: float) -> Minimum:
        """The same minimiser, with the scale for another eta."""
        frame = Frame(self.z, self.frame.scale * np.sqrt(self.target.eta / eta))
        moved = replace(self, target=self.target.at(eta), frame=frame)
        if "meat" in vars(self):
            vars(moved)["meat"] = self.meat * eta / self.target.eta
        return moved


def natural_eta(target: Target, rng: np.random.Generator) -> float:
    """A first guess that follows the units of the loss: one over the spread of the rows' losses
    at a rough fit."""
    if target.is_likelihood:
        return 1.0
    small = thinned(target.at(1), rng)

    def rate(z: np.ndarray) -> float:
        losses = small.losses(z)
        losses = losses[np.isfinite(losses)]
        # Under an unbounded loss, one outlier would be most of the standard deviation.
        middle = np.ptp(np.quantile(losses, [0.25, 0.75])) if small.structure.concave else 0
        return float(1 / (middle or losses.std() or np.abs(losses).max() or 1))

    if not small.structure.concave:
        try:
            return rate(first_mode(small.surrogate(), rng, tolerance=1.0).frame.mean)
        except ValueError:  # Log loss is undefined or infinite here.
            pass
    eta = rate(starting_point(small, rng))
    for _ in range(3):
        previous, eta = eta, rate(first_mode(small.at(small.eta * eta), rng, 1.0).frame.mean)
        if eta < 3 * previous:
            break
    return eta


def minimise(
    target: Target, rng: np.random.Generator, modes: Sequence[Frame] | None = None
) -> Minimum:
    """:func:`follow`, with any trouble confirmed at an eta near the loss's own scale."""
    found = follow(target, rng, modes)
    if found.trouble is None or "flat" in target.smoothness:
        return found
    eta = natural_eta(target, rng)
    return found if 0.01 < target.eta / eta < 1e4 else follow(target.at(eta), rng).at(target.eta)


def follow(
    target: Target, rng: np.random.Generator, modes: Sequence[Frame] | None = None
) -> Minimum:
    """The best minimiser that the posterior's ``modes`` lead to. By default they are searched for.

    Eta must be positive. It decides only which modes are tried, and what counts as a tie.
    """
    if "flat" in target.smoothness:
        return Minimum(target, Frame(np.zeros(target.dim), np.eye(target.dim)), "flat", _FLAT)
    if not modes:
        modes = [mode.frame for mode in find_modes(target, rng, Progress(False)).found]
    if len(modes) > _CANDIDATES:
        modes = sorted(modes, key=lambda frame: target.losses(frame.mean).sum())[:_CANDIDATES]
    found = [_descend(target, frame) for frame in modes]
    best, *others = sorted(found, key=lambda one: one.loss) if len(found) > 1 else found
    if best.trouble or not (others := [m for m in others if best.frame.radius(m.z) > 1]):
        return best
    gaps = np.bincount(target.units, target.losses(others[0].z) - target.losses(best.z))
    if target.eta * gaps.sum() < 1:
        where = f"{_point(target, best.z)} and {_point(target, others[0].z)}"
        return replace(best, trouble=Trouble("tie", f"the loss has tied minimisers, at {where}"))
    close = not others[0].trouble and gaps.sum() < 2 * gaps.std() * np.sqrt(len(gaps))
    return replace(best, rival=others[0].z if close else None)


def _descend(target: Target, mode: Frame) -> Minimum:
    gradients = curvature.loss_gradients(target)
    if "kinked" not in target.smoothness and (frame := curvature.polish(gradients, mode)):
        return _smooth(target, frame)
    kind = curvature.smoothness(target, mode)
    if kind == "flat":
        return Minimum(target, mode, kind, _FLAT)
    if kind == "kinked":
        return _descend_kinks(target, mode)
    path = [mode, *_path(target, mode, 100, range(1, 4))]
    found, boost = path, 1e3
    trouble = None if _shrinks(path) else _unidentified(target, mode)
    for power in range(4, 8):  # A prior far from the data lets go only at a much larger eta.
        if not (trouble or _shrinks(found)):
            found, boost = [*found, *_path(target, found[-1], 100, [power])], 10 * boost
    frame = Frame(found[-1].mean, boost * found[-1].scale)
    if _shrinks(found) and ((exact := curvature.polish(gradients, frame)) or found is path):
        return _smooth(target, exact or frame)
    flattest = np.linalg.svd(np.linalg.solve(mode.scale, path[-1].scale))[0][:, 0]
    trouble = trouble or _escape(target, path) or _singular(target, mode, flattest)
    return Minimum(target, Frame(path[-1].mean, mode.scale), kind, trouble)


def _shrinks(path: Sequence[Frame]) -> bool:
    """About a regular minimum, a hundred times eta narrows every direction tenfold."""
    return bool(np.linalg.norm(np.linalg.solve(path[-2].scale, path[-1].scale), 2) < 1 / 7)


def _smooth(target: Target, frame: Frame) -> Minimum:
    """A loss such as Huber's may bend so sharply that a few rows make all of its Hessian. On the
    scale of the sampling error, that bend is a kink."""
    scores = target.scores.values()
    if target.structure.incurred or any(not s.built_in or s.name == "crps" for s in scores):
        scale = curvature.smoothed(target, frame)
        if scale is not None:
            ratios = np.linalg.svd(np.linalg.solve(frame.scale, scale), compute_uv=False) ** 2
            if not 2 / 3 < ratios.min() <= ratios.max() < 3 / 2:
                return Minimum(target, Frame(frame.mean, scale), "kinked")
    return Minimum(target, frame, "smooth")


def _descend_kinks(target: Target, mode: Frame) -> Minimum:
    if "kinked" not in target.smoothness:
        mode = climb(target, mode, kinked=True).frame
    path = [mode, *_path(target, mode, 10, range(1, 9), kinked=True)][::2]
    frame = Frame(path[-1].mean, mode.scale)
    trouble = _unidentified(target, mode) or _escape(target, path)
    if trouble or (scale := curvature.smoothed(target, frame)) is None:
        return Minimum(target, frame, "kinked", trouble or _UNSTEADY)
    return Minimum(target, Frame(frame.mean, scale), "kinked")


def _path(
    target: Target, frame: Frame, factor: float, powers: Iterable[int], kinked: bool = False
) -> Iterator[Frame]:
    """The modes at eta × factor^power, each climbed from the last."""
    for power in powers:
        colder = target.at(target.eta * float(factor) ** power)
        start = Frame(frame.mean, frame.scale / np.sqrt(factor))
        try:
            frame = climb(colder, start, tolerance=0.01, kinked=kinked).frame
        except NoPosterior:  # Under an improper prior, nothing holds the mode back.
            if power == 1:
                raise
        yield frame


def _unidentified(target: Target, mode: Frame) -> Trouble | None:
    """Whether some direction changes no row's loss, at an arbitrary point near the mode."""
    nearby = Frame(mode.colour(0.3 * np.sin(np.arange(1.0, target.dim + 1))), mode.scale)
    sizes, axes = np.linalg.eigh(curvature.row_products(target, nearby))
    return _singular(target, nearby, axes[:, 0]) if sizes[0] < 1e-12 * sizes[-1] else None


def _singular(target: Target, mode: Frame, axis: np.ndarray) -> Trouble:
    moved = np.diff(target.own_values(mode.colour(np.outer([0, 1e-6], axis))), axis=0)[0]
    return Trouble(
        "singular",
        f"the Hessian is singular: the loss is flat along {describe(target, moved)}, which the "
        "prior alone decides",
    )


def _escape(target: Target, path: Sequence[Frame]) -> Trouble | None:
    """Whether the mode goes on moving as eta grows, and if so whether its value does."""
    z = np.stack([frame.mean for frame in path[-3:]])
    around = z[-1] + 1e-3 * np.vstack([path[0].scale.T, -path[0].scale.T])
    if not np.isfinite(target.value_and_grad(around)[0]).all():
        return _boundary(target, z[-1], "the finite losses")
    earlier, later = np.linalg.norm(np.diff(path[0].whiten(z), axis=0), axis=1)
    if later < 0.3 * earlier or later < 0.02:
        return None
    steps = np.diff(target.own_values(z), axis=0)
    spread = np.linalg.norm(curvature.jacobian(target.own_values, path[0]), axis=1) + 1e-300
    earlier, later = np.linalg.norm(steps / spread, axis=1)
    if later <= 0.2 * earlier:
        return _boundary(target, z[-1], "the prior's support")
    return runaway(target, steps[-1])


def _boundary(target: Target, z: np.ndarray, of: str) -> Trouble:
    return Trouble("boundary", f"the minimiser, {_point(target, z)}, is on the boundary of {of}")


def runaway(target: Target, direction: np.ndarray) -> Trouble:
    return Trouble(
        "infinity",
        f"no finite minimiser exists: the loss goes on falling along {describe(target, direction)} "
        "to infinity, as when classes are separated",
    )


def _point(target: Target, z: np.ndarray) -> str:
    values = target.own_values(z[None])[0]
    return f"({', '.join(f'{value:.3g}' for value in values[:6])}{', …' * (len(values) > 6)})"
