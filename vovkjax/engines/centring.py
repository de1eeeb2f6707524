"""Choose, site by site, between centred and decentred coordinates for a hierarchy.

Where the data say little about a group's effect, the centred form is a funnel. Where they pin it
down, the decentred form is a curved ridge.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vovkjax.engines.chains import Chains
from vovkjax.engines.frame import Frame
from vovkjax.engines.kernels import Hmc
from vovkjax.engines.progress import Progress
from vovkjax.engines.search import first_mode
from vovkjax.target.target import Target

_PINNED = 1.5  # a median squared gradient, which is 0.45 under the prior alone


def coordinates(
    target: Target, rng: np.random.Generator, progress: Progress
) -> Iterator[tuple[Target, Frame | None]]:
    """The forms of the target to try, best first, each with a guess at its shape.

    A short run in decentred coordinates decides. Their prior precision is 1, and the mean square
    of a gradient is the posterior precision, so large gradients show the sites to centre.
    """
    if not target.decentred or "flat" in target.smoothness:
        yield target, None
        return
    mode = first_mode(target, rng, tolerance=1.0)
    chains = Chains(target, mode.frame, Hmc.start(target), rng, progress)
    chains.warm_up(rounds=3)
    gradients = target.split(target.value_and_grad(chains.z)[1])
    pinned = {
        name
        for name in target.decentred
        if np.quantile(np.median(gradients[name] ** 2, axis=0), 0.25) > _PINNED
    }
    if pinned:
        old, new = target.split(chains.z), target.split(target.centred(chains.z))
        parts = [(new if name in pinned else old)[name] for name in old]
        z = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
        guess = Frame(np.median(z, axis=0), np.diag(z.std(axis=0) + 1e-6))
        yield replace(target, decentred=target.decentred - pinned), guess
    yield target, mode.frame
