"""A check in words, for a terminal and for a notebook."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from vovkjax.display import card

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


def brief(check: Check) -> str:
    found = f"because {check.reasons[0]}" if check.gaussian is None else _distance(check)
    return f"<Check against {_GAUSSIANS[check.against]}: {check.verdict}, {found}>"


def markup(check: Check) -> str:
    applies = check.gaussian is not None
    facts = {
        "Total variation": f"{check.tv:.3f} ± {check.tv_se:.3f}" if applies else None,
        "Pareto k": f"{check.pareto_k:.2f}" if applies else None,
        **_numbered("Reason", check.reasons),
        "Coverage": _coverage(check),
        **_numbered("Note", _notes(check)),
    }
    return card(_title(check), facts, _table(check))


def _numbered(name: str, lines: list[str]) -> dict[str, str]:
    return {f"{name} {i}" if len(lines) > 1 else name: line for i, line in enumerate(lines, 1)}


def _lines(check: Check) -> list[str]:
    lines = [_title(check)]
    if check.gaussian is not None:
        lines.append(f"{_distance(check)}, Pareto k {check.pareto_k:.2f}")
    return [*lines, *check.reasons, *filter(None, [_coverage(check)]), *_notes(check)]


def _title(check: Check) -> str:
    return f"Against {_GAUSSIANS[check.against]}, at eta {check.eta:.4g}: {check.verdict}"


def _distance(check: Check) -> str:
    return f"total variation {check.tv:.3f} ± {check.tv_se:.3f}"


def _coverage(check: Check) -> str | None:
    coverage = check.coverage.dropna()
    if not len(coverage):
        return None
    low, high = coverage.min(), coverage.max()
    span = f"{low:.0%}" if high - low < 0.005 else f"{low:.0%} to {high:.0%}"
    line = f"{100 * check.level:g}% intervals really cover {span}"
    if 1 - low > 2 * (1 - check.level):
        return f"{line}: that of {coverage.idxmin()} covers least. See vj.calibrate"
    if 1 - low < (1 - check.level) / 4:
        return f"{line}: they are wider than they need be. See vj.calibrate"
    return line


def _notes(check: Check) -> list[str]:
    cut = len(check.names) > _SHOWN and check.gaussian is not None
    more = f"below are the {_SHOWN} parameters that depart most; .summary() has all"
    return [more] * cut + check.notes


def _table(check: Check) -> pd.DataFrame | None:
    if check.gaussian is None:
        return None
    worst = np.argsort(-check._marginals.sizes.sum(axis=1), kind="stable")[:_SHOWN]
    return check.summary()[_COLUMNS].iloc[np.sort(worst)].dropna(axis=1, how="all")
