"""Starting points for the search, and subsets of the rows whose fits make more of them.

A bounded loss has a mode for each large group of rows that one parameter fits well. The subsets
guess at such groups. They come as row weights (subsets × rows).
"""

from __future__ import annotations

import numpy as np

from vovkjax.target.target import Target


def _lowest(keys: np.ndarray, shares: np.ndarray, least: int) -> np.ndarray:
    """For each row of ``keys``, weights on the given share of its smallest entries."""
    n = keys.shape[1]
    counts = np.clip((shares * n).astype(int), min(least, n), n)
    keys = np.nan_to_num(keys).astype(np.float32)
    chosen = keys <= np.sort(keys, axis=1)[np.arange(len(keys)), counts - 1, None]
    return chosen * (n / chosen.sum(axis=1, keepdims=True)).astype(np.float32)


def by_data_alone(target: Target) -> np.ndarray:
    """All the rows, weighted so heavily that they overrule a prior which they contradict."""
    return np.outer([30, 1000], np.ones(target.terms, np.float32))


def by_chance(target: Target, rng: np.random.Generator, count: int) -> np.ndarray:
    """Small random subsets, of which some miss all the outliers."""
    n, least = target.terms, target.dim + 1
    shares = least * rng.choice([1, 1, 2, 3], count) / n
    return _lowest(rng.random((count, n), np.float32), shares, least)


def by_position(target: Target, rng: np.random.Generator, count: int) -> np.ndarray:
    """The central rows, and the rows near some row. These part clusters in any dimension."""
    n = target.terms
    if n != target.n:
        return by_chance(target, rng, count)
    columns = [column.reshape(n, -1)[:, :256] for column in target.rows_at(np.arange(n)).values()]
    x = np.nan_to_num(np.concatenate(columns, axis=1, dtype=np.float64))
    x -= np.median(x[:: max(n // 100, 1)], axis=0)
    x /= np.abs(x).mean(axis=0) + 1e-300
    centres = x[rng.integers(n, size=count)]
    centres[:4] = 0
    shares = np.concatenate([[0.3, 0.5, 0.7, 0.85], rng.uniform(0.15, 0.6, count - 4)])
    return _lowest((x * x).sum(axis=1) - 2 * centres @ x.T, shares, target.dim + 1)


def by_fit(target: Target, rng: np.random.Generator, count: int, losses: np.ndarray) -> np.ndarray:
    """The rows that some parameter fits worst, alone or with a random part of the others."""
    n = len(losses)
    ranks = np.argsort(np.argsort(-losses)) / n
    blur = np.resize([0, 0, 0.5, 2], count)[:, None] * rng.random((count, n), np.float32)
    return _lowest(ranks + blur, np.geomspace(0.1, 0.7, count), target.dim + 1)


def by_symmetry(target: Target, rng: np.random.Generator, count: int, z: np.ndarray) -> np.ndarray:
    """Points (count × d) that would fit as well as ``z`` if labels or signs were arbitrary."""
    sites, points = list(target.split(z).values()), []
    sizes = {size for site in sites for size in site.shape}
    for i in range(count):
        orders = {n: np.roll(np.arange(n), 1) if i == 0 else rng.permutation(n) for n in sizes}
        if i % 4 == 1:
            parts = [site * (-1 if i == 1 else rng.choice([-1, 1])) for site in sites]
        elif i % 4 == 3:  # as for components that have a site each
            shuffled = [sites[k] for k in rng.permutation(len(sites))]
            parts = [b if a.shape == b.shape else a for a, b in zip(sites, shuffled, strict=True)]
        else:
            parts = [site[np.ix_(*(orders[n] for n in site.shape))] for site in sites]
        points.append(np.concatenate([np.ravel(part) for part in parts]))
    return np.array(points)
