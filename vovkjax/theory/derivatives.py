"""The slope and curvature of a scalar loss, with their extremes over intervals."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.models.families import FAMILIES
from vovkjax.target.devices import precision
from vovkjax.target.programs import in_blocks

# (t, y) -> the first and second derivatives in t, for vectors t and y.
Derivatives = Callable[[np.ndarray, np.ndarray], Any]

_BLOCK = 512
# An even count leaves out t = 0, where losses written with abs or max differentiate wrongly.
_POINTS = 8192


def of_function(loss: Callable[[Any, Any], Any]) -> Derivatives:
    """The derivatives of ``loss(t, y)``, in float64."""

    def scalar(t: jax.Array, y: jax.Array) -> jax.Array:
        value = jnp.asarray(loss(t, y), dtype=t.dtype)
        if value.shape:
            raise ModelError(f"The loss must return one number for one t and y; got {value.shape}.")
        return value

    def both(t: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda t: jax.grad(scalar)(t, y), (t,), (jnp.ones_like(t),))

    compiled = jax.jit(jax.vmap(both))

    def block(t: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
        with precision(np.float64, on_host=True):
            try:
                return tuple(map(np.asarray, compiled(t, y)))
            except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as e:
                raise ModelError(
                    "JAX cannot differentiate the loss. Write it with jax.numpy, and branch with "
                    "jnp.where."
                ) from e

    return lambda t, y: in_blocks(block, _BLOCK, t, y)


def of_family(family: str, score: scores.Score) -> Derivatives:
    """The derivatives of a family's loss. Those of a built-in score compile once."""
    return (_of_family if score.built_in else _of_family.__wrapped__)(family, score)


@lru_cache(maxsize=32)
def _of_family(family: str, score: scores.Score) -> Derivatives:
    return of_function(lambda t, y: score(FAMILIES[family].forecast(t), y))


def spread(reach: float, count: int) -> np.ndarray:
    """Points on [−reach, reach], closest together near 0, where link functions bend."""
    return np.clip(np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach)), -reach, reach)


class Profile:
    """A loss on |t| ≤ ``reach``, for a finite set of labels, which methods take by position.

    An extreme over an interval lies at an end, where the loss is differentiated afresh, or inside,
    where a table has it to second order. So intervals may be far narrower than the table's cells.
    """

    def __init__(self, derivatives: Derivatives, labels: np.ndarray, reach: float) -> None:
        self.labels = labels
        self._derivatives = derivatives
        self._grid = spread(reach, _POINTS)
        slopes = self.at(self._grid, np.arange(len(labels))[:, None])[0]

        steps = np.diff(slopes)
        self.convex = bool((steps >= -1e-9 * np.abs(slopes).max(1, keepdims=True)).all())

        # Secants also see a kink, to which automatic differentiation gives no curvature.
        bends = np.abs(steps) / np.diff(self._grid)
        beside = np.pad(bends, ((0, 0), (1, 1)), constant_values=-1)
        is_peak = (bends > beside[:, :-2]) & (bends >= beside[:, 2:])
        self._peaks_before = np.append(0, np.cumsum(is_peak))
        self._peaks = _doubling_maxima(bends[is_peak])

        # The extremes of u·ℓ′(u, ỹ) over all labels ỹ and the 2i points u nearest to 0.
        self._radii = self._grid[_POINTS // 2 :]
        moments = self._grid * slopes
        self._highest, self._lowest = _outwards(moments.max(0)), -_outwards(-moments.min(0))

    def at(self, t: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """ℓ′ and ℓ″, broadcast over ``t`` and ``label``."""
        t, y = np.broadcast_arrays(t, self.labels[label])
        slope, curvature = self._derivatives(t.ravel(), y.ravel())
        broken = ~(np.isfinite(slope) & np.isfinite(curvature))
        if broken.any():
            i = broken.argmax()
            raise ModelError(
                f"The loss has no finite derivatives at t = {t.flat[i]:.6g}, y = {y.flat[i]}. "
                "They are needed for all |t| ≤ RB: lower RB, or write the loss in a stable form."
            )
        return slope.reshape(t.shape), curvature.reshape(t.shape)

    def opposition(self, t: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """The largest |αℓ′(αt, ỹ)| of sign opposite to ``slope``, over |α| ≤ 1 and labels ỹ."""
        sign = -np.sign(slope)
        points, where = np.unique(t, return_inverse=True)
        ends = np.array([1.0, -1.0])[:, None, None]
        pulls = ends * self.at(ends * points, np.arange(len(self.labels))[:, None])[0]
        at_ends = np.maximum(sign * pulls.max((0, 1))[where], sign * pulls.min((0, 1))[where])

        # With u = αt, the pull αℓ′(αt, ỹ) is u·ℓ′(u, ỹ)/t.
        inside = np.searchsorted(self._radii, np.abs(t))
        moment = np.where(sign * t > 0, self._highest[inside], -self._lowest[inside])
        return np.maximum(at_ends, moment / np.maximum(np.abs(t), self._radii[0]))

    def curvature(self, t: np.ndarray, delta: np.ndarray, label: np.ndarray) -> np.ndarray:
        """The largest |ℓ″| within ``delta`` of ``t``."""
        ends = np.clip([t - delta, t + delta], self._grid[0], self._grid[-1])
        at_ends = np.abs(self.at(ends, label)[1]).max(0)

        cells = np.searchsorted(self._grid[1:-1], ends) + label * (_POINTS - 1)
        start, stop = self._peaks_before[cells[0]], self._peaks_before[cells[1] + 1]
        level = np.log2(np.maximum(stop - start, 1)).astype(int)
        inside = np.maximum(self._peaks[level, start], self._peaks[level, stop - 2**level])
        return np.maximum(at_ends, np.where(stop > start, inside, 0))


def _outwards(values: np.ndarray) -> np.ndarray:
    """Running maxima from the middle of a symmetric grid outwards, starting from 0."""
    half = len(values) // 2
    return np.maximum.accumulate(np.append(0, np.maximum(values[half:], values[half - 1 :: -1])))


def _doubling_maxima(values: np.ndarray) -> np.ndarray:
    """Entry (j, i) is the largest of values[i : i + 2ʲ], so two entries cover any range."""
    rows, width = [np.append(values, 0)], 1
    while 2 * width <= min(len(values), _POINTS):
        rows.append(np.maximum(rows[-1], np.append(rows[-1][width:], np.zeros(width))))
        width *= 2
    return np.array(rows)
