"""Every page of the manual runs from top to bottom, and shows what it claims to."""

import inspect
import re
import runpy
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import vovkjax as vj

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
QUICK = {"guarantees", "experts"}
matplotlib.use("agg")


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run(sources, name):
    """The names that these pieces of code define, run in order in an empty directory."""
    names = {"__name__": "__main__"}
    with TemporaryDirectory() as folder, chdir(folder), matplotlib.rc_context():
        try:
            for number, source in enumerate(sources, 1):
                exec(compile(source, f"<{name}, block {number}>", "exec"), names)
        finally:
            plt.close("all")
    return names


def examples(page):
    return run(blocks(page), Path(page).name)


def readme(post, test, **_):
    assert post.predict(test).score(test["vote"], "brier").mean() < 0.2


def certificates(cert, **_):
    assert cert.risk_bound < cert.baseline_risk


def estimators(best, **_):
    assert np.linalg.norm(best.params["beta"]) == pytest.approx(4)


def eta(post, **_):
    assert post.eta < 0.5


def experts(chain, **_):
    assert chain.weights.argmax() == 2


def fitting(post, **_):
    assert post.draws["b"].mean() == pytest.approx(2, abs=0.4)


def gaussian(check, **_):
    assert check.verdict == "gaussian"


def guarantees(**names):
    code = "".join(blocks("docs/guarantees.md"))
    claims = re.findall(r"^(\S.*)  # (\d+\.(\d+))$", code, re.MULTILINE)
    assert len(claims) > 5
    for expression, shown, decimals in claims:
        assert f"{eval(expression, names):.{len(decimals)}f}" == shown, expression


def migrating(data, mcmc, kept, post, advice, y, ewa, **_):
    m = np.linspace(-2, 2, 2001)
    density = np.exp(-0.5 * np.abs(data["y"] - m[:, None]).sum(axis=1) - m**2 / 200)
    mean = np.average(m, weights=density)
    sd = np.average((m - mean) ** 2, weights=density) ** 0.5
    for draws in mcmc.get_samples(), kept.draws, post.draws:
        np.testing.assert_allclose([draws["m"].mean(), draws["m"].std()], [mean, sd], atol=sd / 4)
    weights = np.exp(-0.1 * ((advice - y[:, None]) ** 2)[:-1].sum(axis=0))
    np.testing.assert_allclose(ewa.weights[-1], weights / weights.sum(), atol=1e-12)


def models(curve, svm, **_):
    np.testing.assert_allclose(curve.params["w"], [0, 0, 1, 0, 0], atol=1e-4)
    assert svm.params["w"] > 0


def plots(right, **_):
    bars = right.lines[-1].get_ydata()
    assert min(bars[0], bars[-1]) > bars[3:7].mean()


def predicting(forecast, **_):
    assert forecast.interval(0.9).shape == (50, 2)


CLAIMS = {
    claim.__name__: claim
    for claim in (readme, certificates, estimators, eta, experts, fitting, gaussian, guarantees)
    + (migrating, models, plots, predicting)
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in QUICK else pytest.mark.slow)
        for page in PAGES
        if blocks(page)
    ],
)
def test_page(page):
    """A page with no claim above need only run; some hold assertions of their own."""
    names = examples(page)
    if claim := CLAIMS.get(page.stem.lower()):
        claim(**names)


def test_every_claim_has_its_page():
    assert set(CLAIMS) <= {page.stem.lower() for page in PAGES if blocks(page)}


def test_links_lead_to_files():
    for page in PAGES:
        text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[^)]*)?\)", text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == written, "Run `make docs`."


def test_the_reference_has_every_name_and_what_it_returns():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    for module in vj, vj.datasets, vj.laplace, vj.plots, vj.priors, vj.scores, vj.theory:
        for name in module.__all__:
            full = f"{module.__name__.replace('vovkjax', 'vj')}.{name}"
            assert f"### `{full}`" in text or f"## {full}\n" in text
            if inspect.isfunction(value := getattr(module, name)):
                for word in re.findall(r"\w+", str(value.__annotations__.get("return"))):
                    kind = value.__globals__.get(word)
                    if inspect.isclass(kind) and kind.__module__.startswith("vovkjax"):
                        assert re.search(rf"### `(vj[\w.]*\.)?{word}`", text), word
