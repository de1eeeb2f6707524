"""The risk minimisers of many subsets of the rows, each started from those of all the rows."""

from __future__ import annotations

import numpy as np

from vovkjax.engines.annealing import anneal
from vovkjax.engines.descent import descend
from vovkjax.estimators.problem import Problem
from vovkjax.estimators.solution import Solution
from vovkjax.estimators.solve import is_stepped, solve

_TOLERANCE = 1e-4
_ROUGH = 0.5  # the fit to all the rows is only a start, some standard deviations from each answer
_STARTS = 4


def fit_subsets(
    problem: Problem, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """For subsets × rows of booleans: the minimisers, whether each exists, and notes.

    Subsets are fitted together where the loss is smooth. Those that do not settle so, as at a kink
    or on a boundary other than a ball's, are then solved one by one.
    """
    target, count = problem.target, len(rows)
    whole = solve(problem, rng, stepped=is_stepped(problem, rng), tolerance=_ROUGH)
    if whole.region is not None:
        z = anneal(target, [whole.region] * count, rows.astype(float), rng)[0]
        return target.own_values(z), np.ones(count, bool), whole.notes
    x, settled = np.tile(whole.x, (count, 1)), np.zeros(count, bool)
    if whole.root is not None:
        x, settled = _together(problem, whole, rows)
    failures: dict[int, Solution] = {}
    for k in np.flatnonzero(~settled):
        part = problem.on(np.flatnonzero(rows[k]), rows.sum(axis=1).max())
        found = solve(part, rng, stepped=False)
        x[k] = found.x
        if found.failure:
            failures[int(k)] = found
    if len(failures) == count:
        raise failures[0].refusal(", in each of the subsets")
    notes = whole.notes[: not problem.unimodal]
    if failures:
        notes += (f"subsets {sorted(failures)} have no minimiser, and get no weight",)
    return x, ~np.isin(np.arange(count), [*failures]), notes


def _together(problem: Problem, whole: Solution, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each subset's best descent from the local minima of all the rows, and whether it settled."""
    assert whole.root is not None
    count, weights, starts = len(rows), rows / rows.mean(axis=1, keepdims=True), [whole.x]
    for other in whole.others:
        gaps = np.linalg.solve(whole.root, (np.array(starts) - other).T)
        if np.linalg.norm(gaps, axis=0).min() > 0.1 and len(starts) < _STARTS:
            starts.append(other)
    runs = [
        descend(
            problem.own,
            np.tile(start, (count, 1)),
            weights,
            problem.ball,
            tolerance=_TOLERANCE,
            width=problem.own.width(min(count, 32)),
            root=whole.root if start is whole.x else None,
        )
        for start in starts
    ]
    best = np.argmin(
        [run.values * (1 - 1e-9 * np.sign(run.values) * run.settled) for run in runs], axis=0
    )
    x, settled = np.array([run.x for run in runs]), np.array([run.settled for run in runs])
    return x[best, np.arange(count)], settled[best, np.arange(count)]
