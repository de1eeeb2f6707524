"""The packaged table, and the demonstration that fits it."""

import runpy

import numpy as np
from scipy import optimize

from vovkjax.datasets import anes96


def test_anes96_has_its_published_size_and_vote_count():
    voters = anes96()
    assert voters.shape == (944, 10)
    assert voters["vote"].value_counts().to_dict() == {0: 551, 1: 393}


def test_demo_scores_are_near_maximum_likelihoods_and_beat_a_constant(capsys):
    runpy.run_module("vovkjax", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("selfLR") == 3  # the formula and both summaries
    assert printed.count("Verdict: ") == 2 and "by the sandwich rule" in printed
    constant, *posteriors = np.float64([line.split()[-2:] for line in printed.splitlines()[-3:]])

    voters = anes96()
    columns = voters[["selfLR", "ClinLR", "DoleLR", "age", "educ", "income"]]
    X = np.c_[np.ones(len(voters)), (columns - columns.mean()) / columns.std()]
    signed, test = X * (2 * voters[["vote"]].to_numpy() - 1), voters.index % 4 == 0
    beta = optimize.minimize(lambda b: np.logaddexp(0, -signed[~test] @ b).sum(), np.zeros(7)).x
    p = 1 / (1 + np.exp(-signed[test] @ beta))
    plug_in = [-np.log(p).mean(), ((1 - p) ** 2).mean()]
    np.testing.assert_allclose(posteriors, [plug_in] * 2, rtol=0.1)
    assert np.all(np.array(posteriors) < constant)
