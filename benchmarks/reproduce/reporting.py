"""Means with their Monte Carlo errors, as tables in docs/experiments.md and as figures."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#666666")


def summarise(outcomes, **cell):
    """One record for each method, from its outcome in every repeat."""
    return [
        cell
        | {
            "method": name,
            "mean": x.mean(),
            "se": x.std(ddof=1) / np.sqrt(len(x)),
            "repeats": len(x),
        }
        for name, x in outcomes.items()
    ]


def with_error(record, digits):
    text = f"{record['mean']:.{digits}f}".replace("-", "−")
    return f"{text} ± {record['se']:.{digits}f}" if record["se"] else text


def gap(record, reference, repeats):
    """How many standard errors a mean lies from a ``reference``, which is a rounded figure, as
    text, from so many repeats of its own."""
    rounding = 10.0 ** -len(reference.partition(".")[2]) / 2
    excess = max(abs(record["mean"] - float(reference)) - rounding, 0)
    return excess and excess / (record["se"] * np.sqrt(1 + record["repeats"] / repeats))


def markdown(rows):
    """A table from a list of dictionaries with the same keys."""
    lines = [rows[0], ["---"] * len(rows[0]), *(map(str, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def panels(count, **options):
    figure = Figure(figsize=(1.5 + 2.6 * count, 3.2), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False, **options)[0]
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves(axes, results, methods):
    """Each method's mean against n, with bars of two standard errors."""
    for method, colour in zip(methods, COLOURS, strict=False):
        n, mean, se = results.loc[results["method"] == method, ["n", "mean", "se"]].to_numpy().T
        axes.errorbar(n, mean, 2 * se, label=method, color=colour, marker="o", markersize=3)
    axes.set(xscale="log", xlabel="n")
    axes.set_xticks(n, [f"{size:.0f}" for size in n])
    axes.set_xticks([], minor=True)


def publish(name, results: pd.DataFrame, table, figure, docs=DOCS):
    """Save the figure and its numbers, and put the table between the page's marks for it."""
    results.to_csv(docs / "figures" / f"{name}.csv", index=False, float_format="%.5g")
    figure.savefig(docs / "figures" / f"{name}.png", dpi=100, metadata={"Software": None})
    page = docs / "experiments.md"
    marks = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    text, found = re.subn(marks, lambda m: f"{m[1]}\n{table}\n\n{m[2]}", page.read_text("utf-8"))
    if found != 1:
        raise RuntimeError(f"{page} needs one pair of marks, <!-- {name} --> and <!-- end -->.")
    page.write_text(text, "utf-8")
    print(table, flush=True)
