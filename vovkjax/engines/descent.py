"""Minimise a smooth loss under many sets of row weights at once, with no prior.

The points hold the model's own values. Each has a root R of its inverse Hessian, which starts
from one that they share and follows BFGS updates. Exact Hessians are computed only for the points
that this does not bring home. Steps stay in a ball exactly; any other edge of the support is a
wall, at which a point fails to settle.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vovkjax.engines.ball import Ball, times
from vovkjax.target.density import Density
from vovkjax.target.programs import in_blocks, in_parallel
from vovkjax.target.target import Target

_TRUSTED = 16  # steps for which a shared Hessian is believed
_ROUNDS = 60
_SINGULAR = 1e-11  # an eigenvalue of the Hessian, scaled to a unit diagonal
_VANISHED = 1e-8  # a negative log likelihood that only separated classes allow
_UNDERFLOW = 1e-200
_WIDENED = 1e3  # a standard deviation that has grown so much is on its way to infinity


class Ends(NamedTuple):
    """Where descents ended, and whether each is a minimum. ``roots`` are points × d × d."""

    x: np.ndarray
    values: np.ndarray
    roots: np.ndarray
    settled: np.ndarray


def descend(
    target: Target,
    x: np.ndarray,
    weights: np.ndarray,
    ball: Ball | None,
    *,
    tolerance: float,
    width: int,
    root: np.ndarray | None = None,
) -> Ends:
    """From each point, minimise the losses summed with its row of ``weights``, of mean 1.

    Args:
        target: in its own coordinates.
        tolerance: in standard deviations, with the mean size of a row's loss as the unit of loss.
        width: how many points to evaluate together.
        root: of an inverse Hessian that is about right for all the points.
    """
    descent = _Descent(target, x, weights, ball, tolerance, width)
    with np.errstate(all="ignore"):
        descent.run(root)
        if ball is not None and descent.compact:
            descent.spread_separated(ball)
    return Ends(descent.x, descent.values, descent.roots, descent.settled)


class _Descent:
    def __init__(
        self,
        target: Target,
        x: np.ndarray,
        weights: np.ndarray,
        ball: Ball | None,
        tolerance: float,
        width: int,
    ) -> None:
        self.target, self.tolerance, self.width = target, tolerance, width
        self.slopes = target.compile(_slopes)
        self.x, self.weights, count = x.copy(), weights, len(x)
        self.ball = ball and ball._replace(radius=np.full(count, ball.radius))
        self.compact = ball is not None and x[:, ball.where].shape == x.shape
        self.values, self.units, self.gradients = self._evaluate(self.x, np.arange(count))
        self.roots = np.tile(np.eye(target.dim), (count, 1, 1))
        self.settled, self.pressed = np.zeros((2, count), bool)
        self.floor = _VANISHED

    def run(self, root: np.ndarray | None) -> None:
        index = np.flatnonzero(np.isfinite(self.values))
        if root is not None:
            self.roots[:] = root
            arrived, index = self._steps(index, _TRUSTED)
            self.settled[arrived] = True
        self._finish(index, root)

    def _finish(self, index: np.ndarray, first: np.ndarray | None = None) -> None:
        """Alternate exact Hessians with a few updates. Only an exact one settles a point."""
        earlier = np.empty_like(self.roots)
        for turn in range(_ROUNDS):
            if not len(index := index[~self._vanished(index)]):
                break
            least = self._measure(index)
            regular, curved = least > _SINGULAR, np.abs(least) > _SINGULAR
            if turn == 0:
                earlier[index] = self.roots[index] if first is None else first
            growth = np.linalg.solve(earlier[index], self.roots[index])
            steady = np.abs(growth).max(axis=(1, 2)) < _WIDENED
            arrived = self._propose(index)[1]
            self.settled[index] = arrived & (
                self.pressed[index] & self.compact | regular & (steady | self.compact)
            )
            index = index[~arrived & (curved & steady | (self.ball is not None))]
            near, going = self._steps(index, 3 + self.target.dim // 16)
            if len(near):
                self._refresh(near)
            index = np.concatenate([near, going])

    def _steps(self, index: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Quasi-Newton steps. Returns the points that seem to have arrived, and those on their
        way. Any other has met a wall."""
        done = [index[:0]]
        for _ in range(count):
            if not len(index):
                break
            u, arrived = self._propose(index)
            if arrived.any():  # This last step is too short to need a check.
                self.x[index[arrived]] = self._ahead(index[arrived], u[arrived])[0]
                done.append(index[arrived])
            index, u = index[~arrived], u[~arrived]
            trying = index
            for shrink in (0.3, 0.3, *[0.1] * 10):
                if not len(trying):
                    break
                refused = ~self._try(trying, u)
                trying, u = trying[refused], shrink * u[refused]
            index = np.setdiff1d(index, trying) if len(trying) else index
        return np.concatenate(done), index

    def _propose(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whitened steps to the least of each quadratic model, and which are negligible."""
        x, roots = self.x[index], self.roots[index]
        u = -times(roots.mT, self.gradients[index])
        step = times(roots, u)
        if ball := self._ball(index):
            out = self.pressed[index] = ball.norm(x + step) > ball.radius
            if out.any():
                u[out] = ball._replace(radius=ball.radius[out]).step(x[out], u[out], roots[out])
                step = times(roots, u)
        # The fall in loss that the step promises. On the sphere, rounding sets a floor to it.
        terms = self.gradients[index] * step
        floor = 1e-14 * np.abs(self.gradients[index] * x).sum(axis=1)
        small = -terms.sum(axis=1) <= self.tolerance**2 * self.units[index] + floor
        return u, small

    def _ahead(self, index: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where whitened steps lead, with any rounding beyond the sphere undone; and the steps."""
        step = times(self.roots[index], u)
        x = self.x[index] + step
        if (ball := self._ball(index)) and (out := ball.norm(x) > ball.radius).any():
            x[out] = ball.onto(x)[out]
        return x, step

    def _try(self, index: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Take the steps that lower the loss, and update their roots. Returns which did."""
        roots, gradients = self.roots[index], self.gradients[index]
        x, step = self._ahead(index, u)
        values, units, reached = self._evaluate(x, index)
        before, after = (gradients * step).sum(axis=1), (reached * step).sum(axis=1)
        rise = values - self.values[index]
        # Near the end, rounding hides the fall in value but not the change in slope.
        taken = (rise < 1e-4 * before) | (rise < 1e-6 * units) & (after < 0.8 * np.abs(before))
        bend = (after - before)[:, None]
        update = u / np.sqrt((u * u).sum(axis=1, keepdims=True) * bend)
        update -= times(roots.mT, reached - gradients) / bend
        update = np.where(bend > 1e-3 * (u * u).sum(axis=1, keepdims=True), update, 0)
        roots += step[:, :, None] * update[:, None, :]
        moved = index[taken]
        self.x[moved], self.roots[moved] = x[taken], roots[taken]
        self.values[moved], self.units[moved] = values[taken], units[taken]
        self.gradients[moved] = reached[taken]
        return taken

    def _measure(self, index: np.ndarray) -> np.ndarray:
        """Take roots from the exact Hessians. Returns their least scaled eigenvalues."""
        program = self.target.compile(_hessian, self.target.width(128))
        hessians = np.stack(in_parallel(lambda k: program(self.x[k], self.weights[k]), index))
        hessians = np.nan_to_num(hessians, posinf=0, neginf=0)
        if ball := self._ball(index):  # A sliver of the multiplier keeps flat directions finite.
            slivers = 1e-4 * ball.norm(self.gradients[index]) / ball.radius
            within = np.arange(self.target.dim)[ball.where]
            hessians[:, within, within] += slivers[:, None]
        diagonal = np.abs(np.diagonal(hessians, axis1=1, axis2=2))
        least = 1e-30 * diagonal.max(axis=1, keepdims=True) + 1e-250
        scales = np.maximum(diagonal, least)[:, :, None] ** -0.5
        curvatures, axes = np.linalg.eigh(scales * hessians * scales.mT)
        sizes = np.maximum(np.abs(curvatures), _SINGULAR)
        self.roots[index] = scales * axes / np.sqrt(sizes)[:, None, :]
        return curvatures[:, 0]

    def _ball(self, index: np.ndarray) -> Ball | None:
        return self.ball and self.ball._replace(radius=self.ball.radius[index])

    def _vanished(self, index: np.ndarray) -> np.ndarray:
        total = self.units[index] * self.weights.shape[1]
        return (total < self.floor) & self.target.is_likelihood

    def spread_separated(self, ball: Ball) -> None:
        """Separated classes drive a point to the sphere, and Newton's steps gain only a factor e
        each. So double the radius instead. If the loss would underflow, the last direction stays.
        """
        assert self.ball is not None
        index = separated = np.flatnonzero(self._vanished(np.arange(len(self.x))))
        if not len(separated):
            return
        for _ in range(100):
            self.x[index, ball.where] /= 2
            self._refresh(index)
            if not len(index := index[self._vanished(index)]):
                break
        index, self.floor = separated, _UNDERFLOW
        self.ball.radius[index] = ball.norm(self.x[index])
        for _ in range(12):
            self.ball.radius[index] = np.minimum(2 * self.ball.radius[index], ball.radius)
            self.x[index] = Ball(ball.where, self.ball.radius[index]).onto(self.x[index])
            self._refresh(index)
            self._finish(index)
            going = (self.ball.radius[index] < ball.radius) & (self.values[index] > _UNDERFLOW**0.4)
            if not len(index := index[going]):
                break
        self.x[separated] = ball.onto(self.x[separated])
        self._refresh(separated)
        self.settled[separated] = self.values[separated] < _VANISHED

    def _refresh(self, index: np.ndarray) -> None:
        found = self._evaluate(self.x[index], index)
        self.values[index], self.units[index], self.gradients[index] = found

    def _evaluate(self, x: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, ...]:
        found = in_blocks(self.slopes, self.width, x, self.weights[index])
        values = np.where(np.isfinite(found).all(axis=1), found[:, 0], np.inf)
        return values, found[:, 1].copy(), found[:, 2:].copy()


def _slopes(density: Density, x: Array, weights: Array) -> Array:
    """Points × (loss, mean size of its terms, gradient). The size is NaN outside the support."""

    def terms(x: Array) -> tuple[Array, Array]:
        _, log_prior, losses = jax.vmap(density.program, (0, None))(x, density.operands.arrays)
        return losses, log_prior

    losses, pull_back, log_prior = jax.vjp(terms, x, has_aux=True)
    losses = jnp.where(weights > 0, weights * losses, 0)
    units = jnp.where(log_prior > -jnp.inf, jnp.abs(losses).mean(axis=1), jnp.nan)
    return jnp.column_stack([losses.sum(axis=1), units, *pull_back(weights)])


def _hessian(density: Density, width: int, x: Array, weights: Array) -> Array:
    def gradient(x: Array) -> Array:
        return jax.vjp(lambda x: density.program(x, density.operands.arrays)[2], x)[1](weights)[0]

    product = jax.linearize(gradient, x)[1]
    if len(x) <= width:
        return jax.vmap(product)(jnp.eye(len(x)))
    return jax.lax.map(product, jnp.eye(len(x)), batch_size=width)
