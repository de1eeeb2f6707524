"""Ordinary Bayes on real problems, against published reference draws."""

import json

import numpy as np
import pytest
from truth import assert_mean

import vovkjax as vj
from benchmarks import published

pytestmark = pytest.mark.skipif(
    not published.DATA.is_dir(), reason=f"the reference data are not at {published.DATA}"
)


@pytest.mark.parametrize("name", published.POSTERIORDB)
def test_posteriordb(name):
    model, data, reference = published.posteriordb(name)
    post = vj.fit(vj.Model(model, factors="prior"), data, ess=4000, seed=0)
    for label, truth in reference.items():
        site, _, index = label.rstrip("]").partition("[")
        draws = post.draws[site][..., int(index) - 1] if index else post.draws[site]
        # The reference has 10,000 nearly independent draws, and so an error of its own.
        assert_mean(post, draws, truth["mean"], reference_error=truth["sd"] / 100)
        squares = (draws - truth["mean"]) ** 2
        assert_mean(post, squares, truth["sd"] ** 2, reference_error=squares.std() / 100)
        for level in (0.05, 0.5, 0.95):
            below = draws < truth[f"q{round(100 * level):02}"]
            assert_mean(post, below, level, reference_error=np.sqrt(level * (1 - level)) / 100)


def test_german_credit():
    reference = json.loads((published.DATA / "german_credit_logistic.json").read_text())[
        "reference"
    ]
    truth = [reference[name] for name in ["intercept", *(f"x{j}" for j in range(1, 25))]]
    mean, sd = (np.array([entry[key] for entry in truth]) for key in ("mean", "sd"))
    post = vj.fit(published.logistic, published.german_credit(), ess=4000, seed=0)
    assert_mean(post, post.draws["beta"], mean)
    assert_mean(post, (post.draws["beta"] - mean) ** 2, sd**2)
