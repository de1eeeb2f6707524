"""Find the shape of a posterior from gradients at random points, which needs no Hessian."""

from __future__ import annotations

import numpy as np

from vovkjax.engines.frame import Frame, refit
from vovkjax.target.target import Target

_DENSE = 300  # parameters, up to which a dense scale is always cheap


def rank_for(target: Target) -> int | None:
    """The rank of the scale to use, or None for a dense one: it may cost as much as the data do."""
    rows = sum(column[:1].size for column in target.bound.rows.values()) * target.terms
    numbers = rows + sum(constant.size for constant in target.bound.constants.values())
    if target.dim <= _DENSE or target.dim**2 <= numbers:
        return None
    return int(np.clip(1 << (numbers // target.dim).bit_length() >> 1, 16, 256))


def shaped(target: Target, frame: Frame, rng: np.random.Generator, spacing: float = 1.0) -> Frame:
    """The frame with the correlations that the gradients at its own draws reveal. A small
    ``spacing`` draws them in, and so shows the curvature at its centre."""
    count = 32 + (max(6 * frame.rank, 224) if frame.rank else 4 * target.dim)
    for _ in range(4):
        u = rng.standard_normal((count, target.dim))
        gradients = target.value_and_grad(frame.colour(spacing * u))[1] @ frame.scale / spacing
        size = np.nan_to_num(np.abs(gradients).max(axis=1), nan=np.inf)
        usable = size < 20 * np.median(size)
        fitted, _ = refit(frame, u[usable], gradients[usable])
        if frame.rank:
            growth = np.exp(np.abs(np.log(fitted.scale.row_norms / frame.scale.row_norms)))
        else:
            growth = np.linalg.norm(np.linalg.solve(frame.scale, fitted.scale), axis=0)
        frame = Frame(frame.mean, fitted.scale)
        if growth.max() < 4:
            break
    return frame
