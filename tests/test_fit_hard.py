"""Posteriors on which chains from the mode go wrong with clean diagnostics."""

import pytest
from reference import hard_cases
from truth import reference, score

import vovkjax as vj

CASES = {case["name"]: case for case in reference("hard_cases")["cases"]}


def fit(name, **options):
    case = CASES[name]
    loss = score(case["loss"], **case["loss_params"])
    return vj.fit(*hard_cases.build(case), loss=loss, eta=case["eta"], **options)


@pytest.mark.parametrize("name", CASES)
def test_right_on_every_seed(name, seeds):
    truth = CASES[name]["truth"]
    event = truth["event"]
    for seed in seeds:
        post = fit(name, seed=seed)
        share = (post.draws["theta"][..., event["index"]] > event["threshold"]).mean()
        assert share == pytest.approx(event["probability"], abs=0.06)
        assert post.log_normalizer == pytest.approx(truth["log_z"], abs=0.2)


@pytest.mark.parametrize("name", ["leverage_outliers", "brier_poisson_plateau"])
def test_chains_that_would_be_wrong_are_refused(name):
    with pytest.raises(vj.ConvergenceError, match="sampler='auto'") as raised:
        fit(name, sampler="hmc", seed=0)
    assert raised.value.draws["theta"].shape[2:] == (CASES[name]["dim"],)
