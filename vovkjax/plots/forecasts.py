"""A forecast against one covariate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vovkjax.errors import DataError, ModelError
from vovkjax.options import fraction
from vovkjax.plots.axes import LITERAL, axes_for, legend, require
from vovkjax.results.mixture.counts import Classes
from vovkjax.results.predictive import Predictive
from vovkjax.scores.families import points

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def is_point(forecast: Predictive) -> bool:
    return isinstance(forecast._blocks.first.family, points.Delta)


def require_scalar(forecast: Predictive, figure: str) -> None:
    if shape := forecast._components.shape:
        raise ModelError(
            f"vj.plots.{figure} needs one outcome in each row, and this forecast has the shape "
            f"{shape} in each. Draw one entry from its arrays."
        )


def bands(
    forecast: Predictive,
    x: Any,
    *,
    data: tuple[Any, Any] | None = None,
    level: float | Sequence[float] = (0.5, 0.9),
    credible: bool = False,
    label: str | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a forecast's median, in bands that hold the outcome, against a covariate.

    A point forecast gets its mean, in credible bands, and so does the probability of the second of
    two classes. Of more classes, each gets a line for its probability.

    Args:
        x: the covariate in each of the forecast's rows, in any order: numbers, dates or labels.
            Hold the model's other covariates fixed, or the bands will be jagged.
        data: observations to draw as points, as a pair ``(x, y)`` of any length.
        level: the probability in a band, or several.
        credible: draw the mean in its credible bands, and leave the noise out.
        label, color: for telling forecasts on the same axes apart.
    """
    require(forecast, Predictive, "bands", ".predict(new)")
    require_scalar(forecast, "bands")
    levels = sorted({fraction("level", value) for value in np.ravel(level).tolist()})
    along = _column(x, "x", len(forecast), "row of the forecast")
    first = forecast._blocks.first
    classes = forecast.classes if isinstance(first, Classes) else None
    many = classes is not None and len(classes) > 2
    seen_x, seen_y = _observations(data, forecast, classes) if data is not None else (None, None)
    levels_of_x = _levels(along, seen_x)
    at = _positions(along, levels_of_x)
    order = np.argsort(at, kind="stable")

    if classes is not None and many:
        curves, intervals = forecast.prob, []
        labels = [str(name) if label is None else f"{label}: {name}" for name in classes]
    else:
        of_mean = credible or is_point(forecast) or classes is not None
        if of_mean:
            curves, intervals = forecast.mean, [forecast.credible_interval(v) for v in levels]
        else:
            found = forecast.quantile([0.5, *((1 + s * v) / 2 for v in levels for s in (-1, 1))])
            curves, intervals = found[:, 0], np.moveaxis(found[:, 1:].reshape(len(at), -1, 2), 1, 0)
        shares = " and ".join(f"{100 * value:g}%" for value in levels)
        kind = f"{shares} {'credible' if of_mean else 'predictive'}"
        what = ("mean" if of_mean else "median") if label is None else str(label)
        labels = [f"{what} ({kind})" if levels else what]

    ax = axes_for(ax)
    style = "-" if levels_of_x is None and at.min() < at.max() else "o"
    lines = ax.plot(at[order], curves[order], style, color=None if many else color, zorder=3)
    for rank, interval in enumerate(intervals):
        (low, high), shade = interval[order].T, lines[0].get_color()
        if style == "-":
            ax.fill_between(at[order], low, high, color=shade, alpha=0.22, linewidth=0)
        else:
            ax.vlines(at[order], low, high, color=shade, alpha=0.4, linewidth=12 / (rank + 1))
    if seen_x is not None and seen_y is not None:
        faint = float(np.clip(15 / np.sqrt(max(len(seen_y), 1)), 0.1, 0.8))
        spots = _positions(seen_x, levels_of_x)
        ax.scatter(spots, seen_y, s=9, color="0.15", alpha=faint, linewidth=0, zorder=2)
    if levels_of_x is not None:
        ax.set_xticks(range(len(levels_of_x)), [str(name) for name in levels_of_x], **LITERAL)
        ax.set_xlim(-0.5, len(levels_of_x) - 0.5)
    _name_axes(ax, forecast, x, data, classes)
    legend(ax, lines, labels)
    return ax


def _column(values: Any, name: str, rows: int | None, each: str) -> Any:
    """A pandas Series with no gaps."""
    import pandas as pd

    shape = np.shape(values)
    if len(shape) != 1 or rows not in (None, shape[0]):
        wanted = "" if rows is None else f", which makes {rows}"
        raise DataError(f"{name} has shape {shape}. Give one value for each {each}{wanted}.")
    is_pandas = isinstance(values, pd.Series | pd.Index | pd.Categorical)
    column = pd.Series(values if is_pandas else np.asarray(values)).infer_objects()
    if (bad := (column.isna() | column.isin([np.inf, -np.inf])).to_numpy()).any():
        raise DataError(f"{name} is missing or infinite at row {bad.argmax()}.")
    if pd.api.types.infer_dtype(column) == "date":
        return pd.to_datetime(column)
    return column.astype(float) if pd.api.types.infer_dtype(column) == "decimal" else column


def _observations(
    data: Any, forecast: Predictive, classes: np.ndarray | None
) -> tuple[Any, np.ndarray]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError('data must be a pair of columns, as in data=(train["x"], train["y"]).')
    if classes is not None and len(classes) > 2:
        raise DataError(
            f"{len(classes)} classes have no place on an axis of probability. Omit data=."
        )
    x = _column(data[0], "The data's x", None, "observation")
    y = _column(data[1], "The data's y", len(x), "x")
    if classes is not None:
        return x, np.asarray(forecast._encode(y.to_numpy()), float)
    if y.dtype.kind not in "iufb":
        raise DataError(f"The data's y must be numbers, like the forecast; got {y.dtype}.")
    return x, y.to_numpy(float)


def _levels(x: Any, seen: Any) -> list[Any] | None:
    """The places on the axis, if the covariate is made of labels."""
    columns = [x] if seen is None else [x, seen]
    kinds = {
        "n" if c.dtype.kind in "iufb" else "M" if c.dtype.kind == "M" else "O" for c in columns
    }
    if len(kinds) > 1:
        raise DataError(f"x is of type {x.dtype}, but the data's x is of type {seen.dtype}.")
    if kinds != {"O"}:
        return None
    present = dict.fromkeys(value for column in columns for value in column)
    declared = [value for value in getattr(x.dtype, "categories", ()) if value in present]
    return list(dict.fromkeys([*declared, *present]))


def _positions(x: Any, levels: list[Any] | None) -> np.ndarray:
    if levels is not None:
        places = {value: i for i, value in enumerate(levels)}
        return np.array([places[value] for value in x], float)
    return x.dt.tz_localize(None).to_numpy() if x.dtype.kind == "M" else x.to_numpy(float)


def _name_axes(
    ax: Axes, forecast: Predictive, x: Any, data: Any, classes: np.ndarray | None
) -> None:
    """Label the axes after the columns, unless they have labels."""

    def name(*columns: Any) -> str:
        return next((str(c.name) for c in columns if getattr(c, "name", None) is not None), "")

    seen_x, seen_y = data or (None, None)
    outcome = name(seen_y) or forecast._components.site
    if classes is not None:
        outcome = f"P({outcome} = {classes[-1]})" if len(classes) == 2 else "probability"
    if not ax.get_xlabel():
        ax.set_xlabel(name(x, seen_x), **LITERAL)
    if not ax.get_ylabel():
        ax.set_ylabel(outcome, **LITERAL)
