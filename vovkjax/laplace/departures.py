"""Where, and how, a posterior differs from a Gaussian."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vovkjax.engines.frame import Frame

MOMENTS = ("shift", "sd_ratio", "skewness", "kurtosis")
_COST = np.array([0.4, 0.48, 0.126, 0.058])  # the total variation that a unit of each causes
_NOISE = np.sqrt([1, 0.5, 6, 24])  # the sd of each in one Gaussian draw


class Departures(NamedTuple):
    """Some linear combinations of the parameters, and how their posteriors depart.

    Attributes:
        loadings: combinations × d, in units of each parameter's Gaussian sd.
        moments: combinations × ``MOMENTS``. The shift is in Gaussian sds, and the kurtosis is the
            excess over a Gaussian's.
        sizes: about how much total variation each moment causes, or 0 if it is within noise.
    """

    loadings: np.ndarray
    moments: np.ndarray
    sizes: np.ndarray

    def worst(self, count: int) -> list[tuple[int, str]]:
        """The combinations that depart most, each with words for how."""
        order = np.argsort(-self.sizes.sum(axis=1))[:count]
        return [(int(i), self._words(i)) for i in order if self.sizes[i].max() > 0.01]

    def _words(self, i: int) -> str:
        shift, ratio, skewness, kurtosis = self.moments[i]
        phrases = (
            f"its mean is {abs(shift):.2f} sd {'above' if shift > 0 else 'below'} the Gaussian's",
            f"it is {ratio:.2f} times as wide",
            f"it is skewed to the {'right' if skewness > 0 else 'left'} ({skewness:.2f})",
            f"its tails are {'heavy' if kurtosis > 0 else 'light'} (kurtosis {kurtosis:+.2f})",
        )
        order = np.argsort(-self.sizes[i])[:3]
        return ", ".join(phrases[k] for k in order if self.sizes[i, k] > self.sizes[i].max() / 4)


def _measured(loadings: np.ndarray, x: np.ndarray, ess: float) -> Departures:
    """``x`` (draws × combinations) would be standard Normal under the Gaussian."""
    mean, sd = x.mean(axis=0), x.std(axis=0)
    x = (x - mean) / sd
    squares = x * x
    moments = np.column_stack(
        [mean, sd, (squares * x).mean(axis=0), (squares * squares).mean(axis=0) - 3]
    )
    sizes = np.abs(np.column_stack([mean, np.log(sd), moments[:, 2:]]))
    return Departures(loadings, moments, _COST * sizes * (sizes > 3.5 * _NOISE / np.sqrt(ess)))


def by_parameter(q: Frame, draws: np.ndarray, ess: float) -> Departures:
    x = (draws.reshape(-1, len(q.mean)) - q.mean) / np.linalg.norm(q.scale, axis=1)
    return _measured(np.eye(len(q.mean)), x, ess)


DIRECTIONS = ("most shifted", "widest", "narrowest", "most skewed")


def by_direction(q: Frame, draws: np.ndarray, ess: float) -> Departures:
    """The ``DIRECTIONS``. Half the chains choose them and the others measure them, because the
    extreme of many noisy directions looks worse than it is."""
    inverse = np.linalg.inv(q.scale)
    choosing, measuring = (
        (half.reshape(-1, len(q.mean)) - q.mean) @ inverse.T for half in np.array_split(draws, 2)
    )
    centred = choosing - choosing.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1]
    lean = (centred * centred).sum(axis=1) @ centred
    directions = np.stack([choosing.mean(axis=0), axes[:, -1], axes[:, 0], lean])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    loadings = directions @ inverse * np.linalg.norm(q.scale, axis=1)
    largest = np.take_along_axis(loadings, np.abs(loadings).argmax(axis=1)[:, None], axis=1)
    return _measured(loadings / largest, measuring @ (directions * np.sign(largest)).T, ess / 2)
