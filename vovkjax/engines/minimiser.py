"""The minimiser of the summed loss over the prior's support, and whether it is regular.

It is where the posterior's mode goes as eta grows. On the way the prior is a barrier that keeps
the point inside the support, and it settles the directions that the loss leaves open.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vovkjax.engines import curvature
from vovkjax.engines.frame import Frame
from vovkjax.engines.newton import climb, describe
from vovkjax.engines.progress import Progress
from vovkjax.engines.search import find_modes, first_mode, thinned
from vovkjax.errors import ModelError
from vovkjax.target.start import starting_point
from vovkjax.target.target import Target

_CANDIDATES = 4
FLAT = "the loss is piecewise constant, so it has no curvature and its minimiser is a whole region"


@dataclass(frozen=True, eq=False)
class Minimum:
    """A minimiser, in the target's coordinates.

    Attributes:
        frame: the minimiser. If it is regular, the scale is the root of (eta · n · H)⁻¹.
        smoothness: "smooth", "kinked" or "flat".
        trouble: why the Gaussian limit does not hold there, or None.
        tied: whether that is only because other minimisers, perhaps mirror images, are as good.
        rival: another local minimiser that further data could well prefer, if there is one.
    """

    target: Target
    frame: Frame
    smoothness: str
    trouble: str | None = None
    tied: bool = False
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
        gradients = curvature.jacobian(self.target.loss_matrix, self.frame)
        if (groups := self.target.bound.groups) is not None:
            gradients = np.stack([np.bincount(groups, column) for column in gradients.T], axis=1)
        return self.target.eta**2 * (gradients.T @ gradients)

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
    """The best minimiser that the posterior's ``modes`` lead to. By default they are searched for.

    Eta must be positive. It decides only which modes are tried, and what counts as a tie.
    """
    if "flat" in target.smoothness:
        return Minimum(target, Frame(np.zeros(target.dim), np.eye(target.dim)), "flat", FLAT)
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
        return replace(best, trouble=f"the loss has tied minimisers, at {where}", tied=True)
    close = not others[0].trouble and gaps.sum() < 2 * gaps.std() * np.sqrt(len(gaps))
    return replace(best, rival=others[0].z if close else None)


def _descend(target: Target, mode: Frame) -> Minimum:
    gradients = curvature.loss_gradients(target)
    if "kinked" not in target.smoothness and (frame := curvature.polish(gradients, mode)):
        return Minimum(target, frame, "smooth")
    kind = curvature.smoothness(target, mode)
    if kind == "flat":
        return Minimum(target, mode, kind, FLAT)
    path = _path(target, mode, kind)
    last = path[-1]
    shrinkage = np.linalg.svd(np.linalg.solve(path[-2].scale, last.scale), compute_uv=False)[0]
    if kind == "smooth" and shrinkage < 1 / 7:  # A regular minimum shrinks tenfold.
        frame = Frame(last.mean, last.scale * 10 ** (len(path) - 1))
        return Minimum(target, curvature.polish(gradients, frame) or frame, kind)
    frame = Frame(last.mean, mode.scale)
    trouble = _unidentified(target, mode) or _escape(target, path)
    if kind == "smooth" or trouble:
        flattest = np.linalg.svd(np.linalg.solve(mode.scale, last.scale))[0][:, 0]
        return Minimum(target, frame, kind, trouble or _singular(target, mode, flattest))
    scale = curvature.smoothed(target, frame)
    if scale is None:
        trouble = "the curvature at the loss's kinks has no limit, as when many outcomes are tied"
        return Minimum(target, frame, kind, trouble)
    return Minimum(target, Frame(last.mean, scale), kind)


def _path(target: Target, mode: Frame, kind: str) -> list[Frame]:
    """The modes at 1, 10², 10⁴, … times eta."""
    path, factor = [mode], 100 if kind == "smooth" else 10
    for power in range(1, 4 if kind == "smooth" else 9):
        start = Frame(path[-1].mean, path[-1].scale / np.sqrt(factor))
        try:
            path.append(climb(target.at(target.eta * factor**power), start, tolerance=0.01).frame)
        except ModelError:  # Under an improper prior, nothing holds the mode back.
            if power == 1:
                raise
            path.append(path[-1])
    return path if kind == "smooth" else path[::2]


def _unidentified(target: Target, mode: Frame) -> str | None:
    """Whether some direction changes no row's loss, at an arbitrary point near the mode."""
    nearby = Frame(mode.colour(0.3 * np.sin(np.arange(1.0, target.dim + 1))), mode.scale)
    rows = np.nan_to_num(curvature.jacobian(target.loss_matrix, nearby), posinf=0, neginf=0)
    sizes, axes = np.linalg.eigh(rows.T @ rows)
    return _singular(target, mode, axes[:, 0]) if sizes[0] < 1e-12 * sizes[-1] else None


def _singular(target: Target, mode: Frame, axis: np.ndarray) -> str:
    moved = np.diff(target.own_values(mode.colour(np.outer([0, 1e-6], axis))), axis=0)[0]
    return (
        f"the Hessian is singular: the loss is flat along {describe(target, moved)}, which the "
        "prior alone decides"
    )


def _escape(target: Target, path: Sequence[Frame]) -> str | None:
    """Whether the mode goes on moving as eta grows, and if so whether its value does."""
    z = np.stack([frame.mean for frame in path[-3:]])
    earlier, later = np.linalg.norm(np.diff(path[0].whiten(z), axis=0), axis=1)
    if later < 0.3 * earlier or later < 0.02:
        return None
    steps = np.diff(target.own_values(z), axis=0)
    spread = np.linalg.norm(curvature.jacobian(target.own_values, path[0]), axis=1) + 1e-300
    earlier, later = np.linalg.norm(steps / spread, axis=1)
    if later <= 0.2 * earlier:
        return f"the minimiser, {_point(target, z[-1])}, is on the boundary of the prior's support"
    return (
        f"no finite minimiser exists: the loss goes on falling to infinity along "
        f"{describe(target, steps[-1])}, as when classes are separated"
    )


def _point(target: Target, z: np.ndarray) -> str:
    values = target.own_values(z[None])[0]
    return f"({', '.join(f'{value:.3g}' for value in values[:6])}{', …' * (len(values) > 6)})"
