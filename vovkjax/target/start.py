"""A point at which the posterior density is positive."""

from __future__ import annotations

import numpy as np

from vovkjax.target.checks import undefined
from vovkjax.target.target import Target


def starting_point(target: Target, rng: np.random.Generator) -> np.ndarray:
    """The best of some points around the origin or, failing that, of some prior draws."""
    count = target.batch(32)
    z = np.geomspace(1e-6, 2, count)[:, None] * rng.uniform(-1, 1, (count, target.dim))
    values = target.value_and_grad(z)[0]
    if not np.isfinite(values).any():
        z = target.prior_draws(rng, 4096)
        values = target.log_density(z)
    if not np.isfinite(values).any():
        raise undefined(target, z[0])
    return z[np.where(np.isfinite(values), values, -np.inf).argmax()]
