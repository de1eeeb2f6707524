"""The shapes that a saved posterior leaves out, because they take d × d numbers each.

They are made again from the draws, and only when something needs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture, around
from vovkjax.engines.sample import Sample
from vovkjax.target.target import Target


class Modes(Sequence[Frame]):
    """A frame at each of the ``centres``, which the search found when the posterior was fitted."""

    def __init__(self, target: Target, z: np.ndarray, centres: np.ndarray) -> None:
        self._target, self._z, self.centres = target, z.reshape(-1, target.dim), centres

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, index: Any) -> Any:
        return self._frames[index]

    @cached_property
    def _frames(self) -> tuple[Frame, ...]:
        from vovkjax.engines.newton import climb

        target, z, sd = self._target, self._z, self._z.std(axis=0)
        nearest = np.argmin([(((z - c) / sd) ** 2).sum(axis=1) for c in self.centres], axis=0)
        frames = []
        for k, centre in enumerate(self.centres):
            own = z[nearest == k] if len(np.unique(z[nearest == k, 0])) > 20 else z
            frame = _fitted([around(own)], own).frames[0]._replace(mean=centre)
            # A hierarchy's density may have no maximum, only a funnel.
            frames.append(frame if target.structure.hierarchical else climb(target, frame).frame)
        return tuple(frames)


def centres(sample: Sample) -> np.ndarray:
    """Modes × d."""
    if isinstance(sample.modes, Modes):
        return sample.modes.centres
    return np.reshape([mode.mean for mode in sample.modes], (-1, sample.target.dim))


def shape(sample: Sample) -> Mixture:
    """A mixture near the first half of the chains. Bridge sampling holds out the other half."""
    z = sample.z[: len(sample.z) // 2].reshape(-1, sample.target.dim)
    z = z[:: -(-len(z) // 2**14)]
    starts = [[around(z)], list(sample.modes)]
    options = [_fitted(frames, z) for frames in starts if frames]
    return max(options, key=lambda mixture: mixture.log_prob(z).mean())


def _fitted(frames: Sequence[Frame], z: np.ndarray) -> Mixture:
    mixture = Mixture.of(frames)
    return mixture.fitted(z) if len(z) > 20 * z.shape[1] else mixture
