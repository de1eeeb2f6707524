"""The notebooks run and reach their conclusions, and results show well in them."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import vovkjax as vj

MARKUP = "<i>$a$"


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
