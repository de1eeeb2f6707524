"""Adaptive integration and summation, for many functions of one variable at once.

Each function is a *lane*. Its domain is cut into panels, and on each panel it is replaced by the
polynomial through 16 of its values. The size of that polynomial's last Chebyshev coefficients
estimates the error, and panels are halved until the errors add up to little. On the integers a
panel holds a power of two of them, so a sum over millions of counts costs what an integral does,
and a panel of 16 is summed exactly. No lane's result depends on another lane.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import factorial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

NODES = 16
MAX_PANELS = 2048
_MAX_ROUNDS = 200
_NEGLIGIBLE = 1e-18  # a share of the total, below which a tail is not followed further

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""(lane of shape (P, 1), points of shape (P, K)) -> values of shape (P, K)."""
Integrand = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""(lane, points, a Function's values there) -> what is integrated, which is never negative."""


class Domain(NamedTuple):
    """How far each lane's panels may reach, whether only integers count, and their cap."""

    lower: np.ndarray
    upper: np.ndarray
    discrete: bool
    most: int = MAX_PANELS


class Panels(NamedTuple):
    """Intervals [start, start + width) in order of lane and start, and the values at the nodes."""

    lane: np.ndarray
    start: np.ndarray
    width: np.ndarray
    points: np.ndarray
    values: np.ndarray


class Integral(NamedTuple):
    """The total and its estimated error per lane, and the panels that they came from."""

    total: np.ndarray
    error: np.ndarray
    panels: Panels


class _Rule(NamedTuple):
    nodes: np.ndarray  # as fractions of the width
    readout: np.ndarray  # values -> their mean over the panel, and the last three coefficients
    primitive: np.ndarray  # values -> Chebyshev series of the running sum, over the width


@cache
def _rule(count: float) -> _Rule:
    """The rule for a panel of ``count`` integers, or for an interval if ``count`` is infinite."""
    # The nodes include both ends, so that no step can hide between two panels.
    nodes = (1 - np.cos(np.linspace(0, np.pi, NODES))) / 2
    if np.isinf(count):
        nodes = nodes.clip(1e-10, 1 - 1e-10)  # just inside, to take the right side of a jump
    else:
        nodes = (np.round(nodes * (count - NODES)) + np.arange(NODES)) / count
    step = 2 / count
    series = np.linalg.inv(chebyshev.chebvander(2 * nodes - 1 + step / 2, NODES - 1))
    # C(u + h/2) − C(u − h/2) = h·p(u) means that sinh(hD/2)/(hD/2) maps C′ to p.
    half = np.vstack([chebyshev.chebder(np.eye(NODES)), np.zeros(NODES)]) * step / 2
    smear = sum(np.linalg.matrix_power(half, k) / factorial(k + 1) for k in range(0, NODES, 2))
    primitive = chebyshev.chebint(np.linalg.solve(smear, series), lbnd=-1) / 2
    if count == NODES:
        readout = np.vstack([np.full(NODES, 1 / NODES), np.zeros((3, NODES))])
    else:
        readout = np.vstack([primitive.sum(axis=0), series[-3:]])
    return _Rule(nodes, readout, primitive)


def _by_rule(width: np.ndarray, discrete: bool) -> list[tuple[np.ndarray | slice, _Rule]]:
    if not discrete:
        return [(slice(None), _rule(np.inf))]
    return [(width == count, _rule(float(count))) for count in np.unique(width)]


def evaluate(
    f: Function, lane: np.ndarray, start: np.ndarray, width: np.ndarray, discrete: bool
) -> Panels:
    """Panels with the values of ``f`` filled in."""
    order = np.lexsort((start, lane))
    lane, start, width = lane[order], start[order], width[order]
    points = np.empty((len(lane), NODES))
    for chosen, rule in _by_rule(width, discrete):
        points[chosen] = start[chosen, None] + width[chosen, None] * rule.nodes
    return Panels(lane, start, width, points, f(lane[:, None], points))


def measure(width: np.ndarray, values: np.ndarray, discrete: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each panel's integral or sum, and an estimate of its error that errs on the high side."""
    read = np.empty((len(width), 4))
    for chosen, rule in _by_rule(width, discrete):
        read[chosen] = values[chosen] @ rule.readout.T
    return width * read[:, 0], width * np.abs(read[:, 1:]).max(axis=1) / 2


def primitives(width: np.ndarray, values: np.ndarray, discrete: bool) -> np.ndarray:
    """Per panel, the Chebyshev series of the integral or sum from its start, on [−1, 1]."""
    series = np.empty((len(width), NODES + 1))
    for chosen, rule in _by_rule(width, discrete):
        series[chosen] = values[chosen] @ rule.primitive.T
    return series * width[:, None]


def ends(panels: Panels) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each lane's first and last panel."""
    first = np.flatnonzero(np.diff(panels.lane, prepend=-1))
    return first, np.append(first[1:], len(panels.lane)) - 1


def subdivide(
    f: Function, panels: Panels, domain: Domain, split: np.ndarray, grow: np.ndarray
) -> Panels | None:
    """Halve the panels marked in ``split``, and add one at the ends marked in ``grow``.

    ``grow`` has shape (2, lanes), for the left and the right. None means that nothing marked
    could be done, because of the domain, the resolution of floats or the limit on panels.
    """
    lane, start, width = panels[:3]
    first, last = ends(panels)
    room = last - first < domain.most
    finest = NODES if domain.discrete else 1e-13 * np.abs(start) + 1e-30
    split = split & room[lane] & (width > finest)
    gaps = _gaps(panels, domain)
    left, right = (np.flatnonzero(room & grow[side] & (gaps[side] > 0)) for side in (0, 1))
    if not (split.any() or len(left) or len(right)):
        return None
    before, after = 2 * width[first[left]], 2 * width[last[right]]
    if not domain.discrete:
        before, after = np.minimum(before, gaps[0, left]), np.minimum(after, gaps[1, right])
    half, stop = width[split] / 2, (start + width)[last[right]]
    new = evaluate(
        f,
        np.concatenate([lane[split], lane[split], left, right]),
        np.concatenate([start[split], start[split] + half, start[first[left]] - before, stop]),
        np.concatenate([half, half, before, after]),
        domain.discrete,
    )
    joined = Panels(*(np.concatenate([a[~split], b]) for a, b in zip(panels, new, strict=True)))
    order = np.lexsort((joined.start, joined.lane))
    return Panels(*(part[order] for part in joined))


def _gaps(panels: Panels, domain: Domain) -> np.ndarray:
    """What is left of the domain on either side, shape (2, lanes)."""
    first, last = ends(panels)
    stop = (panels.start + panels.width)[last]
    gaps = np.stack([panels.start[first] - domain.lower, domain.upper - stop])
    return np.where(gaps > 1e-9, gaps, 0.0)


def integrate(
    f: Function,
    integrand: Integrand,
    panels: Panels,
    domain: Domain,
    tolerance: float | np.ndarray,
) -> Integral:
    """Refine and extend ``panels`` until each lane's relative error is below ``tolerance``.

    It may stop short, so the caller must read the error. A tail that has not died out where the
    domain of an integral ends counts as error: that is how a divergent integral shows.
    """
    for _ in range(_MAX_ROUNDS):
        values = integrand(panels.lane[:, None], panels.points, panels.values)
        parts, errors = measure(panels.width, values, domain.discrete)
        first, last = ends(panels)
        total, error = np.add.reduceat(parts, first), np.add.reduceat(errors, first)
        tails = np.stack([values[first, 0], values[last, -1]])
        if domain.discrete:
            tails = tails * np.stack([panels.width[first], panels.width[last]])
        allowed = tolerance * total
        share = allowed / (last - first + 1)
        split = (error > allowed)[panels.lane] & (errors > share[panels.lane])
        result = Integral(total, error if domain.discrete else error + tails.sum(axis=0), panels)
        finer = subdivide(f, panels, domain, split, tails > _NEGLIGIBLE * total)
        if finer is None:
            break
        panels = finer
    return result
