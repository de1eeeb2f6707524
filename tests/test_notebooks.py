"""The notebooks run and reach their conclusions, and results show well in them."""

import json
import re

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from test_docs import ROOT, run

import vovkjax as vj

MARKUP = "<i>$a$"
NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))


def code_cells(name):
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text("utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def getting_started(ordinary, robust, held_out, **_):
    assert robust.draws["sigma"].mean() < 1.2 < 12 < ordinary.draws["sigma"].mean()
    ratio = held_out["density power"] / held_out["log"]
    assert ratio["its width"] < 0.1 and ratio["CRPS"] < 0.4 and ratio["log loss"] > 2
    assert held_out.loc["inside the 90% interval", "density power"] == pytest.approx(0.9, abs=0.04)


def wrong_model(before, after, errors, log_loss, slopes, **_):
    assert before.coverage.max() < 0.6 and after.coverage.between(0.92, 0.97).all()
    np.testing.assert_allclose(errors["sd, calibrated"], errors["statsmodels' HC0"], rtol=0.15)
    assert log_loss["negative binomial"] < log_loss["Poisson, calibrated"] - 0.5
    assert (abs(slopes["slope"] - slopes["QuantReg's slope"]) < slopes["sd"]).all()
    assert (slopes["sd"] > 1.2 * slopes["its error"]).all()
    np.testing.assert_allclose(slopes["share below the line"], slopes.index, atol=0.04)


def is_it_gaussian(check, curve, separated, collinear, **_):
    assert check.verdict == "gaussian" and check.coverage.idxmin() == "beta[DoleLR]"
    assert curve.checks[0].verdict == "not gaussian" and -0.55 < curve.rate < -0.25
    assert "no finite minimiser" in separated.reasons[0] and "singular" in collinear.reasons[0]


def streams(ledger, log_loss, rmse, record, **_):
    assert len(ledger) == 1250 and ledger.regret() == pytest.approx(32, abs=2)
    assert log_loss["Aggregator"] < log_loss["gradient descent"] - 0.05
    assert rmse.idxmin() == "combined" and record.regret("convex") < 0


def certificates(cert, bounds, luck, **_):
    assert cert.risk_bound < 0.12 and (bounds["held-out error"] < bounds["bound"]).all()
    assert bounds["bound"].idxmin() == "worst" and luck.loc["all", "weight"] > 0.95
    assert 1 < luck.loc["mixture", "-log Z"] - luck.loc["all", "-log Z"] <= np.log(3)


def own_model(post, inside, check, **_):
    rate = post.draws["rate"].reshape(-1, 4)
    assert (rate[:, 2:] > rate[:, :1]).mean() > 0.99
    assert 0.2 < (rate[:, 2] > rate[:, 3]).mean() < 0.8
    assert 0.8 < inside < 0.9 and check.verdict == "does not apply"


CONCLUSIONS = {
    conclusion.__name__: conclusion
    for conclusion in (
        getting_started,
        wrong_model,
        is_it_gaussian,
        streams,
        certificates,
        own_model,
    )
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_conclusion(name):
    CONCLUSIONS[name](**run(("".join(cell["source"]) for cell in code_cells(name)), name))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_stored_outputs_are_whole_and_clean(name):
    cells = code_cells(name)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(cell["metadata"] for cell in cells)
    outputs = [output for cell in cells for output in cell["outputs"]]
    figures = [output.get("data", {}).pop("image/png", None) for output in outputs]
    assert any(figures)
    unwanted = r'"stderr"|"traceback"|Warning|site-packages|/(tmp|work|root|home|Users)/'
    assert not re.search(unwanted, json.dumps(outputs))


@pytest.mark.slow
def test_results_show_their_numbers_and_escape_their_names():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample(MARKUP, dist.Normal(0, 1)), 1), obs=y)

    data = {"y": np.linspace(0.5, 2.5, 39)}  # the mean is 1.5, and the posterior's is 1.4625
    check = vj.laplace.check(vj.fit(model, data, seed=0))
    shown = [
        (vj.laplace.limit(model, data), "<td>1.5</td>"),
        (vj.laplace.fit(model, data), "<td>0.1581</td>"),
        (check, f"{check.tv:.3f} ± "),
        (vj.erm(model, data), "<td>1.5</td>"),
        (vj.generalized_map(model, data), "<td>1.46"),
        (vj.aha(model, data, seed=0), "weighted mean"),
    ]
    for result, expected in shown:
        page = result._repr_html_()
        assert expected in page and "mathjax_ignore" in page
        assert "&lt;i&gt;$a$" in page and MARKUP not in page
        assert len(repr(result)) < 100 and "\n" not in repr(result)
    assert "intervals really cover" in str(check)
    curve = vj.laplace.curve(model, data, sizes=[39], seed=0)
    assert repr(curve) == f"<Curve: total variation {curve.tv[0]:.3f} at 39 rows, no fitted rate>"
    assert curve.checks[0].verdict in curve._repr_html_()
