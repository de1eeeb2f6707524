"""Accurate derivatives of the loss, by differences of programs that are already compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from vovkjax import memory
from vovkjax.engines.frame import Frame
from vovkjax.target import views
from vovkjax.target.target import Target

_STEP = 3e-4  # in standard deviations; central differences are then good to about 1e-8
_OVERWHELMING = 1e40  # times eta, which leaves the prior no say

Gradients = Callable[[np.ndarray], np.ndarray]


def loss_gradients(target: Target) -> Gradients:
    """Points -> the gradients of −eta · summed loss."""
    alone = target.at(target.eta * _OVERWHELMING)
    return lambda z: alone.value_and_grad(z)[1] / _OVERWHELMING


def jacobian(fn: Callable[[np.ndarray], np.ndarray], frame: Frame) -> np.ndarray:
    """The derivatives of a batched function along the frame's axes, as outputs × d."""
    offsets = _STEP * frame.scale.T
    with np.errstate(invalid="ignore"):
        ahead, behind = np.split(fn(frame.mean + np.concatenate([offsets, -offsets])), 2)
        return (ahead - behind).T / (2 * _STEP)


def row_gradients(target: Target, frame: Frame) -> Iterator[tuple[slice, np.ndarray]]:
    """The gradients of the losses along the frame's axes, for one block after another of this
    process's rows. :meth:`Target.total` completes a sum over them."""
    count = target.structure.terms
    if target.layout is None:
        what = f"The gradients of {count:,} losses in {target.dim} parameters"
        memory.require(8 * 4 * count * target.dim, what, "Use fewer rows or parameters.")
        yield slice(count), jacobian(target.loss_matrix, frame)
        return
    for start in range(0, count, target.layout.length):
        block = target.block(start)
        width = block.width(min(1 << (2 * target.dim - 1).bit_length(), 256))
        gradients = jacobian(partial(block.evaluate, views.losses, width=width), frame)
        yield slice(start, start + block.terms), gradients[: count - start]


def row_products(target: Target, frame: Frame) -> np.ndarray:
    """Σ g gᵀ over the rows, leaving out what is not finite. A row of weight w counts w times."""
    total = np.zeros((target.dim, target.dim))
    for rows, gradients in row_gradients(target, frame):
        gradients = np.nan_to_num(gradients, posinf=0, neginf=0)
        total += gradients.T / target.weights[rows][: len(gradients)] @ gradients
    return target.total(total)


def unit_products(target: Target, frame: Frame) -> np.ndarray:
    """Σ g gᵀ over the independent units. Each lies whole in one process."""
    if (groups := target.bound.groups) is None:
        return target.total(reduce(np.add, (g.T @ g for _, g in row_gradients(target, frame))))
    sums = np.zeros((groups.max() + 1, target.dim))
    for rows, gradients in row_gradients(target, frame):
        np.add.at(sums, groups[rows], gradients)
    return target.total(sums.T @ sums)


def hessian(gradients: Gradients, frame: Frame) -> np.ndarray:
    """Minus the Hessian, in the frame's coordinates."""
    whitened = -frame.scale.T @ jacobian(gradients, frame)
    return (whitened + whitened.T) / 2


def polish(gradients: Gradients, frame: Frame) -> Frame | None:
    """The stationary point nearby, with the scale that whitens its Hessian. None unless the frame
    was already a fair guess at both."""
    z, scale = frame
    previous = np.inf
    for _ in range(30):
        u = gradients(z[None])[0] @ scale
        size = float(np.linalg.norm(u))
        if not 1e-7 < size < 0.4 * previous:
            break
        z, previous = z + scale @ u, size
    if not size < 1e-4:  # Short of that, a stall is not down to rounding.
        return None
    curvatures, axes = np.linalg.eigh(np.nan_to_num(hessian(gradients, Frame(z, scale))))
    fair = curvatures.min() > 0.5 and curvatures.max() < 2
    return Frame(z, scale @ axes / np.sqrt(curvatures)) if fair else None


def smoothness(target: Target, frame: Frame) -> str:
    """Whether the loss is "smooth", "kinked" or "flat" near the frame.

    A loss of the user's own does not say, and log loss has kinks under a Laplace distribution.
    Across a kink, the gradient changes by more than its derivative explains.
    """
    for declared in ("flat", "kinked"):
        if declared in target.smoothness:
            return declared
    direction = np.cos(np.arange(target.dim) + 0.5)
    direction = frame.scale @ direction / np.linalg.norm(direction)
    line = frame.mean + np.linspace(-1.5, 1.4, 32)[:, None] * direction
    both = loss_gradients(target)(np.concatenate([line, line + 1e-6 * direction])) @ frame.scale
    here, beside = np.split(both, 2)
    if not np.abs(np.nan_to_num(both)).max() > 1e-9:
        return "flat"
    slopes = (beside - here) / 1e-6
    explained, change = (slopes[1:] + slopes[:-1]) / 2 * 2.9 / 31, np.diff(here, axis=0)
    unexplained = np.nansum(np.abs(change - explained))
    return "kinked" if unexplained > 0.1 * np.nansum(np.abs(change)) + 1e-6 else "smooth"


def smoothed(target: Target, frame: Frame) -> np.ndarray | None:
    """For a loss with kinks, the scale that whitens the Hessian of eta · its expected sum.

    That Hessian is the slope of the gradient over a Gaussian of the sandwich's shape (Brown and
    Wang 2005), widened to the bandwidth of Hall and Sheather (1988). None if the two do not
    settle, as when many rows sit on a kink.
    """
    dim, gradients = target.dim, loss_gradients(target)
    if target.terms < dim:
        return None
    noise = np.random.default_rng(0).standard_normal((max(64, 4 * dim), dim))
    noise = np.linalg.qr(noise)[0] * np.sqrt(len(noise))
    width = np.sqrt(max(1.25 * target.weights.sum() ** (1 / 3) / dim, 1))
    sizes, axes = np.linalg.eigh(row_products(target, frame))
    meat = target.eta * (axes * np.sqrt(np.maximum(sizes, 0))).T
    inverse = np.eye(dim)
    for _ in range(20):
        # A triangular root in the model's coordinates turns with a change of their units.
        upper = np.asarray(np.linalg.qr(meat @ inverse @ frame.scale.T, mode="r"))
        root = width * upper.T * np.sign(np.diag(upper))
        offsets = noise @ root.T
        ahead, behind = np.split(gradients(frame.mean + np.concatenate([offsets, -offsets])), 2)
        slope = np.nan_to_num((behind - ahead) @ root).T @ noise / (2 * len(noise))
        curvatures, axes = np.linalg.eigh((slope + slope.T) / 2)
        if not curvatures.min() > 1e-9 * curvatures.max() > 0:
            return None
        scale = root @ axes / np.sqrt(curvatures)
        whitened = np.linalg.solve(frame.scale, scale)
        ratios = np.linalg.eigvals(np.linalg.solve(inverse, whitened @ whitened.T)).real
        if np.abs(ratios - 1).max() < 0.01:
            return scale
        inverse = (inverse + 2 * whitened @ whitened.T) / 3
    return scale if ratios.min() > 0.8 else None
