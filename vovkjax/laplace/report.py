"""A check in words, for a terminal and for a notebook."""

from __future__ import annotations

import html
import textwrap
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

    from vovkjax.laplace.checking import Check

_SHOWN = 12  # parameters
_COLUMNS = ["mean", "gaussian_mean", "sd", "gaussian_sd", "sandwich_sd", "coverage"]
_GAUSSIANS = {"limit": "the Gaussian limit", "laplace": "Laplace's approximation"}


def text(check: Check) -> str:
    (title, *lines), table = _lines(check), _table(check)
    wrapped = [
        textwrap.fill(line, 96, initial_indent="  ", subsequent_indent="    ") for line in lines
    ]
    shown = [] if table is None else [table.to_string(float_format="{:.3g}".format)]
    return "\n".join([title, *wrapped, *shown])


def markup(check: Check) -> str:
    (title, *lines), table = map(html.escape, _lines(check)), _table(check)
    items = "".join(f"<li>{line}</li>" for line in lines)
    shown = "" if table is None else table.to_html(float_format="{:.3g}".format)
    # These classes stop notebooks from reading a dollar sign as mathematics.
    return f"<div class='tex2jax_ignore mathjax_ignore'><b>{title}</b><ul>{items}</ul>{shown}</div>"


def _lines(check: Check) -> list[str]:
    lines = [f"Against {_GAUSSIANS[check.against]}, at eta {check.eta:.4g}: {check.verdict}"]
    if check.gaussian is not None:
        lines.append(
            f"total variation {check.tv:.3f} ± {check.tv_se:.3f}, Pareto k {check.pareto_k:.2f}"
        )
    lines += check.reasons
    coverage = check.coverage.dropna()
    if len(coverage):
        low, high = coverage.min(), coverage.max()
        span = f"{low:.0%}" if high - low < 0.005 else f"{low:.0%} to {high:.0%}"
        lines.append(f"{100 * check.level:g}% intervals really cover {span}")
        if 1 - low > 2 * (1 - check.level):
            lines[-1] += f": that of {coverage.idxmin()} is too narrow. See vj.calibrate"
        elif 1 - low < (1 - check.level) / 4:
            lines[-1] += ": they are wider than they need be. See vj.calibrate"
    if len(check.names) > _SHOWN and check.gaussian is not None:
        lines.append(f"below are the {_SHOWN} parameters that depart most; .summary() has all")
    return lines + check.notes


def _table(check: Check) -> pd.DataFrame | None:
    if check.gaussian is None:
        return None
    worst = np.argsort(-check._marginals.sizes.sum(axis=1), kind="stable")[:_SHOWN]
    return check.summary()[_COLUMNS].iloc[np.sort(worst)].dropna(axis=1, how="all")
