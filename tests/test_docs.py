"""The manual's complete examples run, and show what they claim to."""

import json
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
matplotlib.use("agg")


def run(blocks):
    names = {}
    for block in blocks:
        exec(block, names)
    return names


def examples(page):
    return run(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))


def test_readme():
    found = examples("README.md")
    assert found["post"].predict(found["test"]).score(found["test"]["vote"], "brier").mean() < 0.2


def test_fitting():
    assert examples("docs/fitting.md")["post"].draws["b"].mean() == pytest.approx(2, abs=0.4)


def test_predicting():
    assert examples("docs/predicting.md")["forecast"].interval(0.9).shape == (50, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "check"),
    [
        ("gaussian", lambda names: names["check"].verdict == "gaussian"),
        ("eta", lambda names: names["post"].eta < 0.5),
    ],
)
def test_page(page, check):
    assert check(examples(f"docs/{page}.md"))


def test_notebook():
    cells = json.loads((ROOT / "notebooks/getting_started.ipynb").read_text("utf-8"))["cells"]
    posts = run("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")["posts"]
    slopes = {name: post.summary().loc["beta[x]", "mean"] for name, post in posts.items()}
    assert slopes["log"] < 0.3
    assert slopes["density power"] == pytest.approx(0.5, abs=0.06)
