"""Comparisons with known answers, at tolerances that follow from Monte Carlo error."""

import json
from pathlib import Path

import numpy as np

import vovkjax as vj

REFERENCE = Path(__file__).with_name("reference")
SIGMAS = 4.5  # a right answer fails one such comparison in 150,000


def reference(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


def least_ess(post):
    return min(post.diagnostics.ess_bulk, post.diagnostics.ess_tail)


def assert_mean(post, values, expected, *, reference_error=0.0):
    """``values`` (chain × draw × …) average to ``expected``."""
    values = np.asarray(values, float)
    error = np.hypot(values.std(axis=(0, 1)) / np.sqrt(least_ess(post)), reference_error)
    np.testing.assert_array_less(
        np.abs(values.mean(axis=(0, 1)) - expected), SIGMAS * error + 1e-300
    )


def assert_moments(post, site, mean, sd):
    draws = post.draws[site]
    assert_mean(post, draws, mean)
    assert_mean(post, (draws - mean) ** 2, np.square(sd))


def score(name, **parameters):
    found = getattr(vj.scores, name)
    return found(**parameters) if parameters else found
