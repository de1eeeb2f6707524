"""The kernels of the commonest families in NumPy, for components that lie in the host's memory.

They compile nothing, and use what a general kernel cannot: that a parameter is often the same for
all rows, and that masses on a grid follow from one another by a product. They cover ordinary
values only. Where a method gives None or anything but finite numbers, the compiled kernel of the
same name is run, and decides what is a limit and what an error.

Arrays are lanes × components, or 1 × components for a parameter that all lanes share.
"""

from __future__ import annotations

import numpy as np

from vovkjax.results.mixture.host.base import Host, Points
from vovkjax.results.mixture.host.classes import BernoulliLogits, BernoulliProbs, CategoricalLogits
from vovkjax.results.mixture.host.counts import GeometricLogits, NegativeBinomial, Poisson
from vovkjax.results.mixture.host.densities import Normal, Uniform
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores.families import counts as integers
from vovkjax.scores.families import finite, location_scale, points, skewed
from vovkjax.scores.families.base import Family

_HOSTS: dict[type, type[Host]] = {
    points.Delta: Points,
    location_scale.Normal: Normal,
    skewed.Uniform: Uniform,
    integers.Poisson: Poisson,
    integers.NegativeBinomial: NegativeBinomial,
    integers.Geometric: GeometricLogits,
    finite.BernoulliLogits: BernoulliLogits,
    finite.BernoulliProbs: BernoulliProbs,
    finite.CategoricalLogits: CategoricalLogits,
}


def covers(stack: Stack, family: Family) -> bool:
    """Whether the family has kernels here, and reading its parameters copies nothing."""
    if isinstance(family, integers.Geometric) and "logits" not in family.d.arg_constraints:
        return False
    return type(family) in _HOSTS and stack.on_host


def of(stack: Stack, family: Family) -> Host | None:
    """The NumPy kernels for a stack, if it has any."""
    if not covers(stack, family):
        return None
    shape, weights = family.d.shape(), np.asarray(stack.weights)
    kept = slice(None) if weights.all() else weights > 0
    known: dict[str, np.ndarray] = {}

    def get(name: str, events: int = 0) -> np.ndarray:
        if name not in known:
            values = stack.parameter(name, shape, events)[..., kept]
            contiguous = values.strides[-1] == values.itemsize
            known[name] = values if contiguous else np.ascontiguousarray(values)
        return known[name]

    host = _HOSTS[type(family)](get, weights[kept], int(np.prod(shape)))
    return host if host.valid else None
