"""A loss to minimise over a prior's support, with what the model's trace shows of both."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from vovkjax import priors
from vovkjax.engines.ball import Ball
from vovkjax.models.run import Run
from vovkjax.target import views
from vovkjax.target.execution import PENALTY, WEIGHT, execute
from vovkjax.target.programs import precision
from vovkjax.target.structure import Structure, analyse
from vovkjax.target.target import Target

_shapes: WeakKeyDictionary[Structure, tuple[bool, bool]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Problem:
    """The summed losses of ``target``, whose prior gives the support and nothing else.

    Attributes:
        convex: whether the loss is known to be convex in the model's own values.
        unimodal: whether it is known to have no local minimum but the least.
        ball: the first site that lies in a ball of fixed radius, if there is one.
        centre: a point well inside the support, in the model's own values.
    """

    target: Target
    convex: bool
    unimodal: bool
    ball: Ball | None
    centre: np.ndarray

    @cached_property
    def own(self) -> Target:
        return self.target.in_own_coordinates()

    @property
    def smooth(self) -> bool:
        """False if a loss declares kinks or steps. Other losses may still have them."""
        return self.target.smoothness <= {"smooth", "unknown"}

    @property
    def bounded(self) -> bool:
        """Whether the ball holds all the parameters."""
        return self.ball is not None and len(self.centre[self.ball.where]) == len(self.centre)

    def penalised(self, eta: float) -> Problem:
        """The problem of minimising eta · summed loss − log prior density."""
        target, shares = self.target, _ones(self.target)
        convex = self.convex and (target.structure.concave or self.bounded and _is_uniform(target))
        both = {WEIGHT: eta * shares, PENALTY: shares / len(shares)}
        return replace(self, target=_with(target, both), convex=convex, unimodal=convex)

    def on(self, index: np.ndarray, size: int) -> Problem:
        """The problem on some rows. They are repeated to fill ``size``, so as to compile once."""
        index = np.resize(index, size)
        part = self.target.subset(index)
        return replace(self, target=_with(part, {WEIGHT: 1 / np.bincount(index)[index]}))


def pose(target: Target) -> Problem:
    """The problem of minimising the target's summed loss."""
    if target.structure not in _shapes:
        convex = _loss_alone(target, own=True).concave
        scaled = len(target.structure.observed) == 1 and not target.structure.hierarchical
        unimodal = convex or scaled and _loss_alone(target, own=False).concave_given_scales
        _shapes[target.structure] = convex, unimodal
    # Off the origin, where ties can spoil derivatives. A second point shows if a radius moves.
    z = np.outer([1e-9, 0.5], np.sin(np.arange(1.0, target.dim + 1)))
    if not target.structure.constrained:
        return Problem(target, *_shapes[target.structure], None, z[0])
    values, radii = target.without_decentring().evaluate(_support, z, 2)
    ball, start = None, 0
    for name, shape in target.structure.shapes.items():
        if ball is None and name in radii and len(shape) == 1 and np.ptp(radii[name]) == 0:
            ball = Ball(slice(start, start + shape[0]), np.asarray(radii[name].flat[0]))
        start += math.prod(shape)
    return Problem(target, *_shapes[target.structure], ball, values[0])


def heavier(target: Target, factor: float) -> Target:
    """The target with its losses multiplied. Unlike eta, this also reaches the surrogate loss by
    which a search finds its starting points."""
    arrays = target.host_arrays
    scaled = {name: factor * arrays[name] for name in (WEIGHT, PENALTY) if name in arrays}
    return _with(target, scaled or {WEIGHT: factor * _ones(target)})


def _has_row_losses(target: Target) -> bool:
    return target.structure.terms == target.bound.n and not target.structure.stray


def _ones(target: Target) -> np.ndarray:
    return np.ones(target.structure.terms if _has_row_losses(target) else 1)


def _with(target: Target, arrays: dict[str, np.ndarray]) -> Target:
    """The target with these arrays as columns or, where the rows have no losses of their own, as
    constants."""
    bound = target.bound
    if _has_row_losses(target) and WEIGHT not in bound.constants:
        retrace = target.with_values if arrays.keys() <= bound.rows.keys() else target.with_rows
        return retrace({**bound.rows, **arrays})
    bound = replace(bound, constants={**bound.constants, **arrays}, groups=None)
    return replace(target, bound=bound).with_rows(bound.rows)


def _loss_alone(target: Target, *, own: bool) -> Structure:
    def run(z: Array, arrays: Any) -> Run:
        whole = execute(target.bound, target.baked, arrays, z=z, own=own)
        return replace(whole, latents={}, prior_factors={})

    with precision(np.float64):
        return analyse(run, target.host_arrays, target.loss, target.bound.n, [*target.bound.rows])


def _support(target: Target, run: Run) -> tuple[Array, dict[str, Array]]:
    """The model's own values, and the radius of each site that lies in a ball."""
    radii = {}
    for name, site in run.latents.items():
        support = site.distribution.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if isinstance(support, priors.Ball):
            radii[name] = jnp.asarray(support.radius, float)
    return views.own(target, run), radii


def _is_uniform(target: Target) -> bool:
    """Whether the prior is that of ``UniformBall``, with no factor."""
    return bool(target.program(_uniform_sites).shapes)


def _uniform_sites(target: Target, run: Run) -> list[Array]:
    sites = () if run.prior_factors else run.latents.values()
    return [site.value for site in sites if type(site.distribution) is priors.UniformBall]
