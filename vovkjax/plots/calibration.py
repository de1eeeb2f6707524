"""Whether outcomes fall as often as their forecasts say."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betaincinv

from vovkjax.errors import DataError, ModelError
from vovkjax.options import generator, whole
from vovkjax.plots.axes import axes_for, legend, require
from vovkjax.plots.forecasts import is_point, require_scalar
from vovkjax.results.predictive import Predictive

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BINS = 200
_MOST_CLASSES = 6
_GUIDE = "vovkjax guide"  # marks what a second figure on the same axes need not draw again


def reliability(
    forecast: Any,
    y: Any,
    *,
    bins: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how often a class occurred against its forecast probability. Honest is the diagonal.

    Rows are sorted by probability into bins of about equal size, and equal forecasts share a bin.
    The bars are Clopper and Pearson's 95% intervals. Two classes give a curve for the second, up
    to six give one each, and more give one for each row's likeliest class.

    Args:
        forecast: a ``Predictive`` of classes. Or probabilities, such as a ledger's predictions, of
            shape rows × classes, or rows for P(y = 1); the classes are then 0, 1, ….
        y: each row's outcome. Use rows that the forecast has not seen.
    """
    bins = whole("bins", bins, 1, _MOST_BINS)
    prob, codes, classes = _table(forecast, y)
    if len(classes) > _MOST_CLASSES:
        curves = [("likeliest class", prob.max(axis=1), prob.argmax(axis=1) == codes)]
    else:
        shown = [1] if len(classes) == 2 else range(len(classes))
        curves = [(f"class {classes[k]}", prob[:, k], codes == k) for k in shown]
    ax, lines, labels = axes_for(ax, (4.6, 4.4)), [], []
    if not _has_guide(ax):
        ax.plot([0, 1], [0, 1], "--", color="0.6", linewidth=1, gid=_GUIDE)
    for name, p, happened in curves:
        edges = np.quantile(p, np.arange(1, bins) / bins, method="inverted_cdf")
        which = np.unique(np.searchsorted(edges, p), return_inverse=True)[1]
        n, k = np.bincount(which), np.bincount(which, happened)
        mean = np.bincount(which, p) / n
        low = np.where(k > 0, betaincinv(np.maximum(k, 1), n - k + 1, 0.025), 0)
        high = np.where(k < n, betaincinv(k + 1, np.maximum(n - k, 1), 0.975), 1)
        lines += ax.plot(mean, k / n, "o-", markersize=4)
        ax.vlines(mean, low, high, color=lines[-1].get_color(), alpha=0.5)
        labels.append(name if label is None else f"{label}: {name}" if curves[1:] else str(label))
    ax.set(xlabel="forecast probability", ylabel="observed frequency")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    legend(ax, lines, labels, loc="upper left")
    return ax


def _table(forecast: Any, y: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Probabilities of shape rows × classes, the outcomes' columns, and the columns' names."""
    if isinstance(forecast, Predictive):
        _require_distribution(forecast, "reliability")
        require_scalar(forecast, "reliability")
        if forecast.classes is None:
            raise ModelError("This forecast is not of classes. Use vj.plots.pit(forecast, y).")
        codes = np.searchsorted(np.asarray(forecast._outcomes), forecast._observed(y))
        return forecast.prob, codes, forecast.classes
    prob = np.asarray(forecast)
    if prob.dtype.kind not in "iufb":
        raise TypeError(
            "vj.plots.reliability takes a Predictive, from .predict(new), or an array of "
            f"probabilities; got {type(forecast).__name__}."
        )
    if prob.ndim not in (1, 2) or not prob.size:
        raise DataError(f"Probabilities must have shape rows or rows × classes; got {prob.shape}.")
    prob = np.column_stack([1.0 - prob, prob]) if prob.ndim == 1 else prob.astype(float)
    if (bad := ~((prob >= 0).all(axis=1) & (np.abs(prob.sum(axis=1) - 1) < 1e-3))).any():
        raise DataError(f"Row {bad.argmax()} is not of probabilities from 0 to 1 that sum to 1.")
    codes, classes = np.asarray(y), range(prob.shape[1])
    if codes.shape != (len(prob),):
        raise DataError(
            f"y has shape {codes.shape}. Give one outcome for each of {len(prob)} rows."
        )
    for row, code in enumerate(codes.tolist()):
        if not isinstance(code, int | float) or code not in classes:
            raise DataError(f"y = {code!r} at row {row} is not a class from 0 to {classes[-1]}.")
    return prob, codes.astype(int), classes


def pit(
    forecast: Predictive,
    y: Any,
    *,
    bins: int = 10,
    randomised: bool = False,
    seed: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a histogram of the probability integral transform, P(Y ≤ y). Honest is flat.

    A U says that the forecasts are too narrow, a hump too wide, and a slope biased. With honest
    forecasts of independent rows, each bar stays in the grey band at least 95% of the time.

    Args:
        y: each row's outcome. Use rows that the forecast has not seen.
        randomised: a count spans the range from P(Y < y) to P(Y ≤ y). By default it is spread
            evenly over that range. If randomised, it is put at a random point there, from ``seed``.
    """
    from scipy.stats import binom

    require(forecast, Predictive, "pit", ".predict(new)")
    bins, rng = whole("bins", bins, 2, _MOST_BINS), generator(seed)
    _require_distribution(forecast, "pit")
    require_scalar(forecast, "pit")
    seen = forecast._observed(y)
    # A density can have atoms too, as at a hurdle, so its limit from the left is also needed.
    step = 1.0 if forecast._blocks.first.discrete else np.maximum(1e-14 * np.abs(seen), 1e-300)
    low, high = (
        forecast._blocks.map(lambda mixture, v: mixture.cdf(v), value).clip(0, 1)
        for value in (seen - step, seen)
    )
    if randomised:
        low = high = low + rng.random(len(seen)) * (high - low)
    edges, width = np.linspace(0, 1, bins + 1), np.maximum(high - low, 1e-300)
    below = [np.mean(np.clip(edge - low, 0, width) / width) for edge in edges[1:-1]]
    density = np.diff([0, *below, 1]) * bins

    ax = axes_for(ax)
    if not _has_guide(ax):
        least, most = np.array(binom.interval(0.95, len(seen), 1 / bins)) * bins / len(seen)
        ax.axhspan(least, most, color="0.9", linewidth=0, zorder=0)
        ax.axhline(1, color="0.6", linestyle="--", linewidth=1, gid=_GUIDE)
    lines = ax.plot(edges, [*density, density[-1]], drawstyle="steps-post", linewidth=2)
    ax.set(xlabel="probability integral transform", ylabel="density", xlim=(0, 1))
    ax.set_ylim(0, max(1.15 * ax.dataLim.ymax, 2))
    if label is not None:
        legend(ax, lines, [str(label)])
    return ax


def _require_distribution(forecast: Predictive, figure: str) -> None:
    if is_point(forecast):
        raise ModelError(
            f"A point forecast gives no probabilities for vj.plots.{figure} to check. Fit a model "
            "with a distribution for the outcome."
        )


def _has_guide(ax: Axes) -> bool:
    return any(line.get_gid() == _GUIDE for line in ax.lines)
