"""The experiments at a small scale, and the manual's page on the estimators."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit, logsumexp
from test_docs import examples
from truth import SIGMAS

import vovkjax as vj
from benchmarks.reproduce import digits, hard_logistic, hidden_variable, reporting


def assert_near_reference(experiment, results):
    for record, figure in experiment.references(results[results["se"] > 0]):
        assert reporting.gap(record, figure, experiment.REFERENCE_REPEATS) < SIGMAS, record


@pytest.mark.slow
def test_hidden_variable_and_its_report(tmp_path):
    results = pd.DataFrame(hidden_variable.cell(100, 2.5, 60, np.random.default_rng(0), 0.92))
    assert_near_reference(hidden_variable, results)

    docs = shutil.copytree(reporting.DOCS, tmp_path / "docs")
    table, figure = hidden_variable.table(results), hidden_variable.figure(results)
    reporting.publish("hidden_variable", results, table, figure, docs)
    page = (docs / "experiments.md").read_text("utf-8")
    assert f"<!-- hidden_variable -->\n\n{table}\n\n<!-- end -->" in page
    assert page.count("<!-- end -->") == 3


def test_online_forecasts_multiply_to_the_normaliser():
    data = vj.datasets.hard_logistic(250, sign=1, seed=0)
    kinds, population = hard_logistic.kinds_of(data), data.population
    (p,) = hard_logistic.forecasts(population, kinds[None])
    axis = np.linspace(-30, 30, 1201)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    grid = grid[np.linalg.norm(grid, axis=1) <= 30]
    rows = log_expit(grid @ population.X.T * (2 * population.y - 1))
    exact = logsumexp(rows @ np.bincount(kinds)) - np.log(len(grid))
    assert np.log(p[np.arange(250), kinds]).sum() == pytest.approx(exact, abs=0.005)


@pytest.mark.slow
def test_hard_logistic():
    results = pd.DataFrame(hard_logistic.cell(250, 500, np.random.default_rng(0)))
    assert_near_reference(hard_logistic, results)


@pytest.mark.slow
def test_digits():
    pytest.importorskip("mlxtend")
    results, accuracy = digits.run(sizes=(20,), taus=(0.2,), repeats=4, epochs=2)
    assert accuracy > 0.8
    assert results.set_index("method").loc["AHA", "mean"] < np.log(2) / 2


@pytest.mark.slow
def test_manual():
    found = examples("docs/estimators.md")
    assert np.linalg.norm(found["best"].params["beta"]) == pytest.approx(4)
