"""Many posteriors of one model at once, which differ only in the weights of their rows.

A bootstrap, a prefix of the rows and a learning rate are all such weights.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from vovkjax.engines.hamiltonian import transition
from vovkjax.engines.mixture import around
from vovkjax.engines.progress import Progress
from vovkjax.engines.tempering import Stalled, next_beta, temper
from vovkjax.errors import ConvergenceError
from vovkjax.target.density import Density
from vovkjax.target.programs import in_blocks
from vovkjax.target.target import Target

_MEMORY = 0.3  # the correlation with its start at which a particle has moved enough
_MOST_KICKS = 8


class Populations:
    """Particles ``z`` (runs × particles × d) of prior × exp(−``weights`` · losses).

    All runs start from one distribution. ``alike`` says that their posteriors will keep much the
    same shape, so that each can borrow the others' particles to estimate it.
    """

    def __init__(
        self,
        target: Target,
        z: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        progress: Progress,
        *,
        flat: bool,
        alike: bool,
    ) -> None:
        self.rng, self.progress, self.flat, self.alike = rng, progress, flat, alike
        self.z, self.steps = z, np.full(len(z), 0.8)
        frame = around(z.reshape(-1, target.dim))
        self.means = np.tile(frame.mean, (len(z), 1))
        self.scales = np.tile(frame.scale, (len(z), 1, 1))
        for _ in range(4):
            self._refit(pooled=True)
        self.continue_on(target, weights)

    def continue_on(self, target: Target, weights: np.ndarray) -> None:
        """Go on with other rows, whose ``weights`` (runs × rows) give the same posteriors."""
        self.target, self.weights = replace(target, eta=1.0), weights
        self.values = self.log_density(weights)

    def log_density(self, weights: np.ndarray) -> np.ndarray:
        """Each particle's, under its run's row of ``weights``, up to a constant of the run."""
        return self._batched(_log_density, (), (weights,), (self.z,))

    def bridge(self, weights: np.ndarray) -> None:
        """Carry each run to the posterior with these weights."""
        self._start, self._end, self._beta = self.weights, weights, np.zeros(len(weights))
        try:
            temper(self, self.z, self.rng)
        except Stalled as stalled:
            raise ConvergenceError(
                f"Calibration could not follow the posterior: {stalled}. Tighter priors may help.",
                self.target.constrain(stalled.z),
            ) from None

    def multiply(self, times: int) -> None:
        """Copy each particle, and move the copies apart."""
        self.z, self.values = (np.repeat(x, times, axis=1) for x in (self.z, self.values))
        self._mix(_MEMORY / 2)

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        left = np.maximum(1 - self._beta, 1e-300)[:, None]
        self._ratio = np.where(left > 1e-300, (self.log_density(self._end) - self.values) / left, 0)
        return self._ratio

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return next_beta(ratio, beta, 0.4)

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        values = self.values + (beta - self._beta)[:, None] * self._ratio
        self.z, self.values, self._beta = z, values.ravel()[parents].reshape(values.shape), beta
        self.weights = self._start + beta[:, None] * (self._end - self._start)
        self._refit(pooled=self.alike)
        self._mix(_MEMORY)
        return self.z

    def _whitened(self) -> np.ndarray:
        return (self.z - self.means[:, None]) @ np.linalg.inv(self.scales).swapaxes(1, 2)

    def _refit(self, *, pooled: bool) -> None:
        """Move each frame towards its particles. Clipping keeps heavy tails from setting it."""
        u, dim = np.clip(self._whitened(), -5, 5), self.z.shape[2]
        centres = u.mean(axis=1, keepdims=True)
        spread, count = (u - centres).swapaxes(1, 2) @ (u - centres), u.shape[1]
        if pooled:
            spread, count = spread.sum(axis=0), count * len(u)
        inertia = 2 * dim * min(1, (20 * dim / count) ** 2)
        self.means = self.means + (centres @ self.scales.swapaxes(1, 2))[:, 0]
        covariance = (spread + inertia * np.eye(dim)) / (count + inertia)
        self.scales = self.scales @ np.linalg.cholesky(covariance)

    def _mix(self, memory: float) -> None:
        """Hamiltonian moves, with no kicks for a flat loss, until the start is forgotten."""
        rng, u, shape = self.rng, self._whitened(), self.values.shape
        start = _sides(u, self.values)
        for _ in range(24 if self.flat else 12):
            wanted = np.ceil(1.2 / np.quantile(self.steps, 0.2))
            kicks = 0 if self.flat else int(min(wanted, _MOST_KICKS))
            times = np.minimum(self.steps * max(kicks, 1), np.pi / 2)[:, None]
            noise: tuple[np.ndarray, ...] = (
                rng.standard_normal(u.shape, np.float32).astype(self.target.dtype, copy=False),
                -rng.standard_exponential(shape),
                times * rng.uniform(0.7, 1.2, shape),
            )
            u, self.values, rates = self._batched(
                _move, (kicks,), (self.weights, self.means, self.scales), (u, self.values, *noise)
            )
            miss = rates.mean(axis=1) - (0.3 if self.flat else 0.75)
            self.steps = np.clip(self.steps * np.exp(1.5 * miss), 1e-4, np.pi / 2)
            self.progress.advance(0)
            if (start * _sides(u, self.values)).mean(axis=(0, 1)).max() < memory:
                break
        self.z = self.means[:, None] + u @ self.scales.swapaxes(1, 2)

    def _batched(
        self, fn: Callable[..., Any], shared: tuple, per_run: tuple, per_particle: tuple
    ) -> Any:
        """Call a program on blocks of one shape, each holding some particles of a few runs."""
        runs, size = per_particle[0].shape[:2]
        room, program = self.target.width(2048), self.target.compile(fn)
        length = min(room, 64)
        pieces = [x.reshape(-1, length, *x.shape[2:]) for x in per_particle]

        def block(run: np.ndarray, *particles: np.ndarray) -> Any:
            return program(*shared, *(x[run] for x in per_run), *particles)

        results = in_blocks(block, room // length, np.arange(runs).repeat(size // length), *pieces)
        return jax.tree.map(lambda x: x.reshape(runs, size, *x.shape[2:]).astype(float), results)


def _sides(u: np.ndarray, values: np.ndarray) -> np.ndarray:
    """On which side of its run's centre each coordinate lies, and the log density."""
    x = np.concatenate([u, values[..., None]], axis=2, dtype=np.float32)
    x[..., -1] -= np.median(values, axis=1, keepdims=True)
    sides = np.sign(x)
    return sides - sides.mean(axis=1, keepdims=True)


def _log_density(density: Density, weights: Array, z: Array) -> Array:
    return jax.vmap(jax.vmap(density.__call__, (0, None)))(z, weights)


def _move(density: Density, kicks: Array, *arguments: Array) -> Any:
    def one(weights: Array, mean: Array, scale: Array, *particle: Array) -> Any:
        def log_density(u: Array) -> Array:
            return density(mean + scale @ u, weights)

        inputs = (*particle, kicks)
        moved = transition(log_density, *inputs, rotate=True)
        return moved.u, moved.log_density, moved.acceptance_rate

    return jax.vmap(jax.vmap(one, (None, None, None, 0, 0, 0, 0, 0)))(*arguments)
