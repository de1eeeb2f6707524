"""Which models have seen their data, and so cannot carry a guarantee."""

import numpy as np
import numpyro.distributions as dist
import pytest

from vovkjax.errors import ModelError
from vovkjax.models.bound import require_unfitted
from vovkjax.models.glm import glm
from vovkjax.models.model import Model

RNG = np.random.default_rng(0)
DATA = {
    "x": RNG.uniform(1, 9, 60),
    "w": RNG.normal(size=60),
    "g": RNG.choice(["a", "b", "c"], 60),
    "y": RNG.normal(size=60),
}
PRIOR = dist.Normal(0, 1)


@pytest.mark.parametrize(
    "term",
    [
        "scale(x)",
        "center(x)",
        "poly(x, 2)",
        "bs(x, df=4)",
        "bs(x, knots=[5])",
        "cr(x, df=3)",
        "I(x - x.mean())",
        "I(x / x.max())",
        "C(x > x.median())",
        "np.minimum(x, x.quantile(0.95))",
        "I(g.map(g.value_counts()))",
        "scale(x):g",
    ],
)
def test_a_term_fitted_to_the_rows_is_named(term):
    bound = glm(f"y ~ np.exp(w) + {term}", "point", prior=PRIOR).bind(DATA)
    with pytest.raises(ModelError, match=r"A job needs.*write the numbers in.*Or this") as caught:
        require_unfitted(bound, "A job", "Or this.")
    assert f"fits {term} to" in str(caught.value)


@pytest.mark.parametrize(
    "terms",
    [
        "x + g",
        "x * g + w:x",
        "np.log(x) + I((x - 50) / 10) + C(x > 5)",
        "scale(x, center=5, scale=2) + poly(w, 2, raw=True)",
        "bs(x, knots=[5], lower_bound=0, upper_bound=10)",
    ],
)
def test_fixed_terms_pass(terms):
    require_unfitted(glm(f"y ~ {terms}", "point", prior=PRIOR).bind(DATA), "A job")


def test_the_outcome_and_the_offset_are_tested_too():
    (found,) = glm("scale(y) ~ x", "point", prior=PRIOR, offset="center(w)").bind(DATA).fitted()
    assert "scale(y)" in found
    assert "center(w)" in found


def test_default_priors_are_named():
    def fitted(prior):
        return " ".join(glm("y ~ x", "normal", prior=prior).bind(DATA).fitted())

    assert "of 'beta' and 'sigma' is" in fitted(None)
    assert "of 'sigma' is" in fitted(PRIOR)
    assert "of 'beta' is" in fitted({"sigma": 1.0})
    assert not fitted({"beta": PRIOR, "sigma": dist.Exponential(1)})
    assert not Model(lambda x, y: None).bind(DATA).fitted()
