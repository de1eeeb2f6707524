"""The HTML that results show in a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 20


def card(title: str, facts: Mapping[str, object], table: pd.DataFrame | None = None) -> str:
    """A title, a list of facts and a table, as HTML. All text is escaped.

    A fact that is None is left out. A long table shows its first and last rows.
    """
    lines = "".join(
        f'<tr><th style="text-align:left">{escape(str(name))}</th>'
        f'<td style="text-align:left">{escape(text(value))}</td></tr>'
        for name, value in facts.items()
        if value is not None
    )
    parts = [f"<strong>{escape(title)}</strong>"]
    if lines:
        parts.append(f"<table>{lines}</table>")
    if table is not None:
        parts.append(table.to_html(escape=True, max_rows=MOST_ROWS, float_format=text, border=0))
    # The classes keep Jupyter from reading the text between two dollar signs as mathematics.
    return f'<div class="vovkjax tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def text(value: object) -> str:
    """A value as a person reads it: four significant digits, and commas in long integers."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e12 else f"{value:.4g}"
    return str(value)


def weights_table(weights: Any, names: Sequence[Any] | None) -> pd.DataFrame | None:
    """A row for each weight, or None if there are none yet."""
    import pandas as pd

    index = None if names is None else list(map(str, names))
    return pd.DataFrame({"weight": np.asarray(weights)}, index) if len(weights) else None
