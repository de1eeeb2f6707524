"""The default prior of ``glm``: weakly informative, and indifferent to units and origins.

Write the linear predictor as α + Σⱼ γⱼ zⱼ, where zⱼ is column j, centred and scaled to unit
variance. Then α ~ N(m, (2.5 s)²) and γⱼ ~ N(0, (2.5 s)²), as in rstanarm, with m and s the
outcome's location and scale on the link's scale. The coefficients of the user's own columns are
linear in α and γ, so their prior is a multivariate normal.
"""

from __future__ import annotations

import numpy as np

from vovkjax.models.design import Design, row_blocks
from vovkjax.models.families import Family

WIDTH = 2.5


def _moments(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation. That of a constant column is exactly zero."""
    total, squares = np.zeros((2, X.shape[1]))
    for rows in row_blocks(X):
        shifted = X[rows] - X[0]
        total += np.einsum("ij->j", shifted)
        squares += np.einsum("ij,ij->j", shifted, shifted)
    mean = total / len(X)
    return X[0] + mean, np.sqrt(np.maximum(squares / len(X) - mean**2, 0))


def _size(mean: np.ndarray, sd: np.ndarray, centred: bool) -> np.ndarray:
    """A positive scale in the column's units: its spread, or failing that its magnitude."""
    magnitude = np.hypot(mean, sd)
    return np.where(centred & (sd > 0), sd, np.where(magnitude > 0, magnitude, 1.0))


def _intercept(design: Design, X: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The c with Xc = 1, from a constant column or a full set of dummies; or else zeros."""
    c = np.zeros(len(mean))
    for where in design.slices.values():
        if np.isclose(mean[where].sum(), 1) and np.allclose(X[:, where].sum(axis=1), 1):
            c[where] = 1
            return c
    for j in np.flatnonzero((sd == 0) & (mean != 0))[:1]:
        c[j] = 1 / mean[j]
    return c


def _basis(design: Design, X: np.ndarray, centre: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The B for which (X − centre) B holds the standardised columns z.

    Moving the origin of x adds a multiple of g to x:g, and one of x to x². So such a column is
    first made orthogonal to the simpler terms of the same variables.
    """
    basis = np.diag(1 / size)
    order = sorted(design.slices, key=lambda term: term.bare_column is None)
    index = np.arange(len(size))
    for position, term in enumerate(order):
        if term.bare_column is not None:
            continue
        simpler = [
            j
            for other in order[:position]
            if set() < set(design.inputs[other]) <= set(design.inputs[term])
            for j in index[design.slices[other]]
        ]
        if not simpler:
            continue
        own = index[design.slices[term]]
        lower, higher = ((X[:, j] - centre[j]) / size[j] for j in (simpler, own))
        slopes = np.linalg.lstsq(lower, higher, rcond=None)[0]
        left = np.sqrt(np.mean((higher - lower @ slopes) ** 2, axis=0))
        # A column that the simpler ones determine has nothing left to scale by.
        new = left > 1e-10
        basis[np.ix_(simpler, own[new])] = -slopes[:, new] / size[simpler, None] / left[new]
        basis[own[new], own[new]] /= left[new]
    return basis


def default_prior(
    family: Family, design: Design, X: np.ndarray, y: np.ndarray, offset: np.ndarray | None
) -> dict[str, np.ndarray]:
    """``beta_loc`` and ``beta_tril`` of the coefficients' normal prior, and s as ``spread``."""
    mean, sd = _moments(X)
    c = _intercept(design, X, mean, sd)
    centred = bool(c.any())
    shift = np.zeros(1) if offset is None else offset
    location, spread = -shift.mean(), 1.0
    if family.outcome == "real":
        y_mean, y_sd = _moments((y - shift)[:, None])
        location, spread = y_mean.item(), _size(y_mean, y_sd, centred).item()
    elif family.outcome == "count":
        location += family.sign * np.log(y.mean() + 0.5 / len(y))

    basis = _basis(design, X, mean * centred, _size(mean, sd, centred))
    factor = WIDTH * spread * np.column_stack([c, basis - np.outer(c, mean @ basis)])
    # QR gives the Cholesky factor of factor · factorᵀ without squaring its condition number.
    upper = np.asarray(np.linalg.qr(factor.T, mode="r"))
    tril = np.ascontiguousarray(upper.T * np.sign(np.diag(upper)))
    return {"beta_loc": location * c, "beta_tril": tril, "spread": np.asarray(spread)}
