"""The least loss over the support, by whichever method the loss allows.

A smooth convex loss is descended with no prior at all. Any other follows the posterior's modes as
eta grows, or is annealed if it has no gradient.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from vovkjax.engines.annealing import anneal
from vovkjax.engines.curvature import loss_gradients
from vovkjax.engines.descent import Ends, descend
from vovkjax.engines.frame import Frame
from vovkjax.engines.minimiser import follow, natural_eta
from vovkjax.engines.mixture import around
from vovkjax.engines.newton import NoPosterior, climb
from vovkjax.engines.progress import Progress
from vovkjax.engines.search import find_modes, first_mode
from vovkjax.errors import ModelError
from vovkjax.estimators.problem import Problem, heavier
from vovkjax.estimators.solution import Solution, judge
from vovkjax.target.checks import undefined
from vovkjax.target.target import Target

_TOLERANCE = 1e-8
_OVERRULING = 1e4  # the second search has the loss this much heavier


def solve(
    problem: Problem, rng: np.random.Generator, *, stepped: bool, tolerance: float = _TOLERANCE
) -> Solution:
    """``stepped`` is what :func:`is_stepped` says of the loss."""
    if stepped:
        return _annealed(problem, rng)
    if problem.convex and (ends := _descended(problem, problem.centre[None], tolerance)):
        return Solution(ends.x[0], root=ends.roots[0])
    try:
        with np.errstate(all="ignore"):
            found = _followed(problem, rng)
    except NoPosterior as error:  # Under an improper prior, the modes have no limit to follow.
        raise ModelError(str(error).replace("No posterior", "No finite minimiser", 1)) from None
    if not found.failure and (ends := _descended(problem, found.x[None], tolerance)):
        return replace(found, x=ends.x[0], root=ends.roots[0])
    if found.is_spike:  # It outweighs any ordinary minimum, which the search will have dropped.
        starts = problem.target.own_values(problem.target.prior_draws(rng, 16))
        if ends := _descended(problem, starts, _TOLERANCE):
            note = f"this is the best local optimum that a search found, for {found.failure}"
            return Solution(ends.x[0], (note,), root=ends.roots[0])
    return found


def is_stepped(problem: Problem, rng: np.random.Generator) -> bool:
    """Whether the loss is piecewise constant. A loss of the user's own does not say, so its
    gradient is looked at, also near a rough fit: far from the data it may merely underflow."""
    if problem.unimodal or "flat" in problem.target.smoothness:
        return not problem.unimodal
    target = heavier(problem.target, 1)  # The search compiles this one's gradient in any case.
    probes = np.geomspace(0.01, 3, 32)[:, None] * rng.standard_normal((32, target.dim))
    if np.nan_to_num(loss_gradients(target)(probes)).any():
        return False
    probes = np.concatenate([frame.draw(rng, 32) for frame in _regions(target, rng)])
    return not np.nan_to_num(loss_gradients(target)(probes)).any()


def _descended(problem: Problem, x: np.ndarray, tolerance: float) -> Ends | None:
    """The descents from these points that ended at a minimum, best first; or None."""
    if problem.smooth:
        weights = np.ones((len(x), problem.target.structure.terms))
        with suppress(NotImplementedError):  # The loss has no second derivative in JAX.
            ends = descend(problem.own, x, weights, problem.ball, tolerance=tolerance, width=1)
            order = [k for k in np.argsort(ends.values) if ends.settled[k]]
            return Ends(*(part[order] for part in ends)) if order else None
    return None


def _followed(problem: Problem, rng: np.random.Generator) -> Solution:
    """The limit of the posterior's mode, from an eta at which the prior has little say."""
    target = heavier(problem.target, 1)
    target = target.at(natural_eta(target, rng))
    if problem.unimodal:
        factor, frame = _overruled(target, rng)
        return judge(problem, follow(target.at(factor * target.eta), rng, [frame]), rng)
    factor = 1.0
    with suppress(ValueError):  # Log loss is undefined or infinite here.
        factor = _overruled(target.surrogate(), rng)[0]
    solutions, others, complete = [], [], True
    for weight in (factor, factor * _OVERRULING):
        heavy = heavier(target, weight)
        modes = find_modes(heavy, rng, Progress(False))
        frames = [mode.frame for mode in modes.found]
        solutions.append(judge(problem, follow(heavy, rng, frames), rng))
        others += list(heavy.own_values(np.stack([frame.mean for frame in frames])))
        complete &= modes.complete
    first, second = (target.eta * problem.own.losses(one.x).sum() for one in solutions)
    rounding = 1e-6 + 1e-12 * np.nan_to_num(abs(first), posinf=0)
    better = second < first - rounding and not solutions[1].is_spike or solutions[0].is_spike
    note = "the loss is not known to be convex, so this is the best minimum that a search found"
    notes = (note + ", among too many to list" * (not complete), *solutions[int(better)].notes)
    return replace(solutions[int(better)], notes=notes, others=others)


def _overruled(target: Target, rng: np.random.Generator) -> tuple[float, Frame]:
    """The multiple of eta beyond which the mode's loss has little left to gain, and that mode.

    Under a tight prior the gains are small too at first, but growing.
    """
    frames, gains = [first_mode(target, rng).frame], [0.0]
    for power in range(1, 13):
        start = Frame(frames[-1].mean, frames[-1].scale / 10)
        frames.append(climb(target.at(target.eta * 100.0**power), start).frame)
        before, after = (target.losses(frame.mean).sum() for frame in frames[-2:])
        gains.append(target.eta * (before - after))
        if power > 1 and not gains[-1] > min(gains[-2], 0.1):
            break
    stage = max((k for k, gain in enumerate(gains) if gain > 1), default=0)
    stage = max(stage, int(np.argmax(gains)) - 1)
    return 100.0**stage, frames[stage]


def _regions(target: Target, rng: np.random.Generator) -> list[Frame]:
    """Gaussians to search in: around the fit under a loss with gradients, and the prior at several
    widths, in case it is tight or far off."""
    prior = around(target.prior_draws(rng, 256))
    size = np.diag(np.abs(prior.mean)) + prior.scale
    frames = [prior, Frame(0 * prior.mean, 30 * size), Frame(0 * prior.mean, 1000 * size)]
    with suppress(ValueError):  # Log loss is undefined or infinite here.
        mean, scale = _overruled(target.surrogate(), rng)[1]
        frames[:0] = [Frame(mean, 2 * scale), Frame(mean, np.diag(np.abs(mean)))]
    return frames


def _annealed(problem: Problem, rng: np.random.Generator) -> Solution:
    target = problem.target
    frames = _regions(target, rng)
    z, losses = anneal(target, frames, np.ones((len(frames), target.structure.terms)), rng)
    best = int(losses.argmin())
    if not np.isfinite(losses[best]):
        raise undefined(target, z[best])
    note = "the loss is piecewise constant, so this is the best point that a search found"
    return Solution(target.own_values(z)[best], (note,), region=frames[best])
