"""The best constant forecast: the one that ignores a row's inputs and has the least loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from vovkjax.models.run import Run
from vovkjax.scores import Score, unwrap
from vovkjax.scores.families import finite, view
from vovkjax.target.devices import precision
from vovkjax.target.target import Target

_STARTS = 32
_BINARY = (dist.BernoulliLogits, dist.BernoulliProbs)


def baseline_risk(target: Target, z: np.ndarray, weights: np.ndarray) -> float:
    """The least Σ weight × loss over the rows, found site by site.

    Over classes the constant is any distribution. Otherwise it is of the model's own family, and
    each parameter that differs among the points ``z`` takes one value for all rows.
    """
    return sum(_least(target, site, z, weights) for site in target.structure.observed)


@dataclass(frozen=True)
class _Scored:
    """The view that gives a site's bare forecast, outcomes, mask and scale."""

    site: str

    def __call__(self, target: Target, run: Run) -> Any:
        outcome = run.outcomes[self.site]
        base, mask = unwrap(outcome.distribution)
        shape = outcome.losses(target.scores[self.site]).shape
        assert outcome.y is not None
        y = jnp.broadcast_to(outcome.y, shape + base.event_shape)
        counted = jnp.broadcast_to(True if mask is None else mask, shape)
        return base, y, counted, jnp.broadcast_to(outcome.scale, shape)


def _least(target: Target, site: str, z: np.ndarray, weights: np.ndarray) -> float:
    from scipy.optimize import minimize  # It is slow to import.

    forecasts, *rest = target.evaluate(_Scored(site), z, len(z))
    y, mask, scale = (part[0] for part in rest)
    weights = (weights * scale.T * mask.T).T
    score = target.scores[site]
    risk = target.program(_Scored(site)).compiled("constant", lambda: _risk_under(score))
    with precision(np.float64):
        family = view(jax.tree.map(lambda leaf: leaf[0], forecasts))
        if isinstance(family, finite.Table):
            constant, starts = _over_classes(family, y, weights)
        elif isinstance(forecasts, dist.Delta) or score.smoothness == "flat":
            constant, starts = _among_points(y, forecasts.event_dim)
        else:
            constant, starts = _within_family(forecasts, mask)
        data = jax.device_put((y, mask, weights))

        def objective(x: np.ndarray) -> float:
            value = float(risk(constant(x), *data))
            return value if np.isfinite(value) else np.inf

        start = min(starts, key=objective)
        least = objective(start)
        if not start.size or score.smoothness == "flat":
            return least
        # Steps in units of the starts' spread make the search independent of the outcome's units.
        spread = np.ptp(np.quantile(starts, [0.1, 0.9], axis=0), axis=0)
        step = np.where(spread > 0, spread, 1)
        if isinstance(family, finite.Table) or start.size > 8:
            how: dict[str, Any] = {"method": "BFGS", "options": {"maxiter": 50}}
        else:
            simplex = 0.2 * np.eye(start.size + 1, start.size)
            how = {"method": "Nelder-Mead", "options": {"initial_simplex": simplex}}
        with np.errstate(invalid="ignore"):
            found = minimize(lambda u: objective(start + step * u), np.zeros(start.size), **how)
    return min(least, float(found.fun))


def _risk_under(score: Score) -> Callable[..., Array]:
    def risk(forecast: dist.Distribution, y: Array, mask: Array, weights: Array) -> Array:
        return (weights * score(forecast.expand(mask.shape).mask(mask), y)).sum()

    return risk


Constants = tuple[Callable[[np.ndarray], dist.Distribution], np.ndarray]
"""A map from vectors to forecasts, and some vectors to start from."""


def _over_classes(family: finite.Table, y: np.ndarray, weights: np.ndarray) -> Constants:
    """The class frequencies are best under a proper loss, and a power of them is near otherwise."""
    labels = range(int(family.static_bounds()[1]) + 1)
    counts = np.stack([(weights * (y == label)).sum(axis=0) for label in labels], axis=-1)
    logits = np.log(counts + 1e-12)

    def constant(x: np.ndarray) -> dist.Distribution:
        x = x.reshape(logits.shape)
        if isinstance(family.d, _BINARY):
            return dist.BernoulliLogits(np.asarray(x[..., 1] - x[..., 0]), validate_args=False)
        return dist.CategoricalLogits(x, validate_args=False)

    return constant, np.outer([1, 2, 8, 64], logits)


def _among_points(y: np.ndarray, event_dim: int) -> Constants:
    """The search starts from the outcomes' quantiles."""
    levels = (np.arange(_STARTS) + 0.5) / _STARTS
    starts = np.quantile(y.astype(float), levels, axis=0, method="nearest")

    def constant(x: np.ndarray) -> dist.Distribution:
        return dist.Delta(x.reshape(y.shape[1:]), event_dim=event_dim, validate_args=False)

    return constant, starts.reshape(_STARTS, -1)


def _within_family(forecasts: dist.Distribution, mask: np.ndarray) -> Constants:
    """The search starts from the model's forecasts for some rows."""
    leaves, tree = jax.tree.flatten(forecasts)
    has_rows = len(forecasts.batch_shape) == mask.ndim
    rows = np.linspace(0, len(mask) - 1, _STARTS).astype(int)
    points = np.arange(_STARTS) % len(leaves[0])
    free = {}
    for i, leaf in enumerate(leaves):
        if (leaf != leaf[0]).any():
            by_row = has_rows and leaf.shape[1:2] == (len(mask),)
            free[i] = leaf[points, rows] if by_row else leaf[points]
    ends = np.cumsum([0, *(values[0].size for values in free.values())])

    def constant(x: np.ndarray) -> dist.Distribution:
        parts = [leaf[0] for leaf in leaves]
        for (i, values), start, end in zip(free.items(), ends, ends[1:], strict=False):
            value = x[start:end].reshape(values.shape[1:])
            parts[i] = np.broadcast_to(value, np.broadcast_shapes(value.shape, parts[i].shape))
        return jax.tree.unflatten(tree, parts)

    columns = [values.reshape(_STARTS, -1) for values in free.values()]
    return constant, np.column_stack([np.empty((_STARTS, 0)), *columns])
