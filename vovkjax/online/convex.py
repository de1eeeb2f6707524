"""The fixed convex combination of forecasts that loses least in hindsight."""

from __future__ import annotations

import numpy as np

from vovkjax.online import games


def best_combination(game: games.Game, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The weights q ≥ 0, summing to 1, that minimise the summed loss of Σ qₖxₖ.

    For a loss that is not convex, this is a local minimum that is no worse than any one expert.
    """
    vertex = 1.0 * (np.arange(x.shape[1]) == game.loss(x, y).sum(1).argmin())
    if len(vertex) == 1 or isinstance(game, games.ZeroOne) or (x == x[:, :1]).all():
        return vertex
    if isinstance(game, games.Square | games.Brier):
        found = _least_squares(x - y)
    elif isinstance(game, games.Crps):
        found = _least_squares(np.sqrt(game.widths) * (x - y))
    elif isinstance(game, games.Kinked):
        found = _linear_program((y - x)[0], game)
    else:
        found = _descend(game, x, y)
    found = np.where(found > 1e-12 * found.max(), found, 0)
    return min(vertex, found / found.sum(), key=lambda q: _total(game, q, x, y))


def _total(game: games.Game, weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    return float(game.loss(games.average(weights[:, None], x), y).sum())


def _least_squares(errors: np.ndarray) -> np.ndarray:
    """The z ≥ 0 that minimises ‖Ez‖² + (1 − Σz)² is a multiple of the best q for ‖Eq‖²."""
    from scipy.optimize import nnls

    count = errors.shape[1]
    factor = np.linalg.qr(errors.swapaxes(1, 2).reshape(-1, count), mode="r")
    norms = np.linalg.norm(factor, axis=0)
    if not norms.all():
        return 1.0 * (norms == 0)
    # Columns of one size, so that an expert who is wildly off does not hide the others.
    system = np.vstack([factor / norms, norms.min() / norms])
    return nnls(system, np.eye(len(system))[-1], maxiter=100 * count)[0] / norms


def _linear_program(misses: np.ndarray, game: games.Kinked) -> np.ndarray:
    """Solve the dual, max s with s ≤ Σₜ λₜ missₖₜ for each k, whose multipliers are the weights."""
    from scipy.optimize import linprog

    count, rounds = misses.shape
    sizes = np.abs(misses).mean(1)
    if not sizes.all():
        return 1.0 * (sizes == 0)
    limits = np.vstack([np.tile([-game.over, game.under], (rounds, 1)), [-np.inf, np.inf]])
    result = linprog(
        np.append(np.zeros(rounds), -1.0),
        A_ub=np.column_stack([-misses, np.full(count, sizes.min())]) / sizes[:, None],
        b_ub=np.zeros(count),
        bounds=limits,
        method="highs-ipm",
    )
    if not result.success:
        raise RuntimeError(f"The best convex combination was not found: {result.message}")
    return -result.ineqlin.marginals / sizes


def _descend(game: games.Game, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from scipy.optimize import minimize

    count = x.shape[1]
    start = np.full(count, 1 / count)

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # A trace of every expert keeps log loss finite on the faces of the simplex.
        u = games.average(np.maximum(weights, 1e-15)[:, None], x)
        return game.loss(u, y).sum(), (game.slope(u, y, np) * (x - u)).sum((0, 2))

    offset, gradient = evaluate(start)
    scale = np.abs(gradient).max()
    if not 0 < scale < np.inf:
        return start

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluate(weights)
        return (value - offset) / scale, gradient / scale

    simplex = {"type": "eq", "fun": lambda q: q.sum() - 1, "jac": np.ones_like}
    return minimize(
        objective,
        start,
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * count,
        constraints=simplex,
        options={"ftol": 1e-14, "maxiter": 1000},
    ).x
