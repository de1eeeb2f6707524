"""Climb to the nearest mode, and measure the curvature there.

The Hessian comes from differences of gradients. That needs no further compilation, and at a
kink, differences over one standard deviation give the curvature that a sampler meets.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.lbfgs import ascend
from vovkjax.engines.wide import shaped
from vovkjax.errors import ModelError
from vovkjax.target.names import coordinate_names
from vovkjax.target.target import Target

_FINE, _COARSE = 1e-4, 1.0  # differencing steps, in standard deviations
_STEPS = 2.0 ** np.array([0, -1, 1, -2, 2, -3, -4, -6, 3, 5, 8, -5, *range(-7, -47, -2)])


class NoPosterior(ModelError):
    """The density does not fall along some direction."""


class Mode(NamedTuple):
    """A local maximum with its Gaussian. ``settled`` is False if the climb ran out of steps."""

    frame: Frame
    log_density: float
    settled: bool

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the mode's share of the normaliser."""
        return self.log_density + self.frame.log_volume


def climb(
    target: Target, start: Frame, *, tolerance: float = 0.1, limit: int = 100, kinked: bool = False
) -> Mode:
    """Damped Newton steps until one is shorter than ``tolerance`` standard deviations.

    ``start.scale`` is a guess at the posterior's shape. Each Hessian is taken in the coordinates
    that the last one whitened, so its conditioning does not limit the accuracy. ``kinked`` says
    that the loss has kinks which it does not declare.
    """
    smooth = target.smoothness <= {"smooth", "unknown"} and not kinked
    if start.rank:
        return _climb_wide(target, start, smooth, limit)
    z, scale = start
    (value,), (gradient,) = target.value_and_grad(z[None])
    spacing = _FINE if smooth else _COARSE
    fresh, previous, step, settled = False, 0.0, np.zeros_like(z), False
    for _ in range(limit):
        distance = float(np.linalg.norm(np.nan_to_num(gradient) @ scale))
        if not tolerance < distance < previous / 2:  # Otherwise the old Hessian still serves.
            scale, gradient, fresh = _rescale(target, z, gradient, scale, spacing)
            distance = float(np.linalg.norm(gradient @ scale))
            if target.structure.improper:
                _refuse_flat(target, scale)
        stalled = distance <= tolerance
        if not stalled:
            step = scale @ (np.nan_to_num(gradient) @ scale)
            z, reached, gradient = _line_search(target, z, value, gradient, step)
            stalled, value = not reached - value > tolerance**2 / 8, reached
        previous = 0.0 if stalled else distance
        if stalled and fresh:
            if spacing == _COARSE or _is_quadratic(target, Frame(z, scale), value):
                settled = True
                break
            spacing = _COARSE
        fresh = False
    if target.structure.improper:
        _refuse_runaway(target, z, value, step)
        _refuse_plateau(target, Frame(z, scale))
    return Mode(Frame(z, scale), float(value), settled)


def _climb_wide(target: Target, frame: Frame, smooth: bool, limit: int) -> Mode:
    """Quasi-Newton runs, between which a low-rank scale is measured afresh."""
    rng, value, settled = np.random.default_rng(0), -np.inf, False
    for number in range(limit):
        frame = shaped(target, frame, rng, _FINE if smooth and not number else _COARSE)
        (u,), (reached,), _ = ascend(target, frame, np.zeros((1, target.dim)), 30)
        frame, gain, value = frame._replace(mean=frame.colour(u)), reached - value, reached
        if settled := gain < 0.5:
            break
    if target.structure.improper:
        _refuse_runaway(target, frame.mean, value, frame.scale @ u)
        _refuse_plateau(target, frame)
    return Mode(frame, float(value), bool(settled))


def _rescale(
    target: Target, z: np.ndarray, gradient: np.ndarray, scale: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """A scale that whitens the Hessian, the gradient, and whether the old scale nearly did."""
    dim, offsets = len(z), spacing * scale.T
    fine = spacing == _FINE
    values, gradients = target.value_and_grad(
        z + offsets if fine else np.concatenate([z + offsets, z - offsets])
    )
    inside = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
    gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
    gradients = np.where(inside[:, None], gradients, gradient)
    behind = gradient if fine else gradients[dim:]
    hessian = (behind - gradients[:dim]) @ scale / (spacing if fine else 2 * spacing)
    # A wall within reach calls for a shorter axis; one on a single side is a mode on an edge.
    walls = (~inside).reshape(-1, dim)
    hessian += np.diag(4.0 * walls.all(axis=0) + 1.0 * walls.any(axis=0))
    hessian = np.clip(np.nan_to_num(hessian), -1e150, 1e150)
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    curvatures = np.abs(curvatures)
    if fine:
        curvatures = np.maximum(curvatures, 1e-7 * max(curvatures.max(), 1e3))
    else:
        curvatures = np.clip(curvatures, 1 / 16, 16)
        gradient = gradients.mean(axis=0)
    return (
        scale @ axes / np.sqrt(curvatures),
        gradient,
        bool(np.abs(np.log(curvatures)).max() < 1.5),
    )


def _line_search(
    target: Target, z: np.ndarray, value: float, gradient: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray]:
    """The best of many multiples of ``step``, tried a batch at a time; or no move."""
    for multiples in _STEPS.reshape(-1, target.batch(32)):
        points = z + multiples[:, None] * step
        values, gradients = target.value_and_grad(points)
        best = np.where(np.isfinite(values), values, -np.inf).argmax()
        if np.inf > values[best] > value:
            return points[best], values[best], gradients[best]
    return z, value, gradient


def _is_quadratic(target: Target, frame: Frame, value: float) -> bool:
    """Whether the log density falls by about ½ at one standard deviation, as it should."""
    axes = frame.scale.T[np.linspace(0, len(frame.mean) - 1, target.batch(32) // 2).astype(int)]
    ends = target.value_and_grad(frame.mean + np.concatenate([axes, -axes]))[0]
    fall = value - ends.reshape(2, -1).mean(axis=0)
    return bool(np.all((fall > 0.02) & (fall < 10)))


def _refuse_flat(target: Target, scale: np.ndarray) -> None:
    spread = np.linalg.norm(scale, axis=1)
    if spread.max() > 1e40:
        raise no_posterior(target, np.where(spread > 1e-6 * spread.max(), spread, 0))
    directions, lengths, _ = np.linalg.svd(scale / spread[:, None])
    if lengths[0] > 1e9 * lengths[-1]:
        raise no_posterior(target, directions[:, 0] * spread)


def _refuse_runaway(target: Target, z: np.ndarray, value: float, step: np.ndarray) -> None:
    """A density that never falls, as with separated classes, has no mode and infinite mass."""
    for direction in (step, z):
        if direction.any():
            far = z + np.array([[1e3], [1e6]]) * direction / np.abs(direction).max() * (
                1 + abs(z).max()
            )
            if np.all(target.value_and_grad(far)[0] > value - 1):
                raise no_posterior(target, direction)


def _refuse_plateau(target: Target, frame: Frame) -> None:
    """A loss of the user's own may be bounded. Then the density levels off, however low."""
    if not target.is_likelihood:
        positions = target.split(np.arange(target.dim))
        index = np.concatenate([positions[name].ravel() for name in target.structure.improper])
        axes = (np.eye(target.dim) * np.linalg.norm(frame.scale, axis=1))[index]
        axes = np.concatenate([axes, -axes])
        far, farther = (target.value_and_grad(frame.mean + k * axes)[0] for k in (1e8, 1e12))
        if (level := np.isfinite(far) & (farther > far - 1)).any():
            raise no_posterior(target, axes[level][0])


def describe(target: Target, direction: np.ndarray, most: int = 8) -> str:
    """A direction in words, such as ``+1 beta[x] -0.5 beta[z]``."""
    direction = direction / np.abs(direction).max()
    names = coordinate_names(target)
    largest = sorted(np.argsort(-np.abs(direction))[:most])
    return " ".join(f"{direction[i]:+.3g} {names[i]}" for i in largest if abs(direction[i]) > 1e-3)


def no_posterior(target: Target, direction: np.ndarray) -> NoPosterior:
    """The error for a density that does not fall along ``direction``."""
    along = describe(target, direction * np.sign(direction[np.abs(direction).argmax()]))
    return NoPosterior(
        f"No posterior exists: the density is flat along the direction {along}, and the "
        f"prior of {', '.join(map(repr, target.structure.improper))} is improper. Give it a proper "
        "prior, or remove the redundant column."
    )
