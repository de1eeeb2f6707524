"""The linearity constant, against stored values, a closed form and its definition on a grid."""

import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import vovkjax as vj
from vovkjax import theory

EXACT = json.loads((Path(__file__).parent / "reference/exact_values.json").read_text("utf-8"))


@pytest.mark.parametrize("case", EXACT["linearity"], ids=lambda c: f"{c['family']}-{c['RB']}")
def test_stored_values(case):
    family, (low, high) = case["family"].replace("linear", "normal"), case["y_range"]
    problem = {key: case[key] for key in ("n", "gamma", "RB")} | {"labels": range(low, high + 1)}
    found = theory.linearity(family, **problem)
    assert found.lin == pytest.approx(case["lin"], rel=2e-4)
    assert found.n_gamma_q == pytest.approx(case["n_gamma_q"], rel=2e-4)
    assert abs(found.t) == pytest.approx(abs(case["maximiser"]["t"]), rel=2e-4)
    assert found.delta == pytest.approx(case["maximiser"]["delta"], rel=2e-4)
    bound = theory.proper_lower_bound(family, d=2, **problem)
    assert bound == pytest.approx(case["lower_bound"], rel=2e-4)


def test_a_function_that_indexes_by_label_equals_its_family():
    def loss(t, y):
        return jnp.logaddexp(0, jnp.array([t, -t])[y])

    found = theory.linearity(loss, labels=[False, True], n=1000, gamma=0.1, RB=5)
    assert found.lin == pytest.approx(theory.linearity("logistic", n=1000, gamma=0.1, RB=5).lin)
    assert jnp.ones(1).dtype == np.float32


def test_a_wavy_loss_against_the_definition():
    labels, n, gamma, RB = np.array([-1.0, 0.5, 2.0]), 5, 0.2, 4.0

    def slope(t, y):
        return 3 * np.cos(3 * t + y) + 0.6 * (t - y)

    def definition(t):
        best, alpha = 0, np.linspace(-1, 1, 401)[:, None]
        pulls = alpha * slope(alpha * t, labels)
        delta = np.geomspace(0.02, 1, 4000) * math.sqrt(max(RB**2 / 2 - t**2, 0))
        for y in labels:
            s, ends = slope(t, y), np.array([t - delta, t + delta])
            a = np.abs(pulls[pulls * s < 0]).max(initial=0)
            q = a / (a + abs(s))
            c = np.maximum.accumulate(np.abs(0.6 - 9 * np.sin(3 * ends + y)).max(0))
            terms = delta * math.sqrt(gamma * q), abs(s) * q / (c * math.sqrt(2 * n))
            best = max(best, abs(s) * np.minimum(*terms).max())
        return best

    # The maximum is a corner, so a grid in t is only accurate to first order: refine it once.
    coarse, step = np.linspace(-RB / math.sqrt(2), RB / math.sqrt(2), 801, retstep=True)
    best = max(map(definition, max(coarse, key=definition) + np.linspace(-step, step, 101)))
    found = theory.linearity(
        lambda t, y: jnp.sin(3 * t + y) + 0.3 * (t - y) ** 2, labels=labels, n=n, gamma=gamma, RB=RB
    )
    assert found.lin == pytest.approx(best, rel=1e-3)  # the ratio of neighbouring deltas
    assert not found.convex


def test_absolute_loss_is_linear_up_to_its_kink():
    found = theory.linearity(lambda t, y: jnp.abs(t - y), labels=[-1, 1], n=100, gamma=0.1, RB=3)
    delta = (1 + math.sqrt(8)) / 2  # where t = delta − 1 meets t² + delta² = 4.5
    assert found.lin == pytest.approx(delta * math.sqrt(0.05), rel=1e-3)


@pytest.mark.parametrize(
    "score, rate",
    [("log", -1), ("brier", -0.75), ("hellinger", -0.75), ("squared_probability", -0.75)],
)
def test_an_inflection_slows_the_rate(score, rate):
    small, large = (
        theory.linearity("logistic", score=score, n=n, gamma=0.1, RB=5) for n in (10**8, 10**14)
    )
    assert math.log10(large.lower_bound / small.lower_bound) / 6 == pytest.approx(rate, abs=1e-3)
    assert large.applies == (score == "log")
    if score == "brier":
        assert abs(large.t) == pytest.approx(math.log(2), abs=1e-5)


def test_the_bound_is_false_without_its_condition():
    problem = {"n": 10, "gamma": 1, "RB": 1000}
    found = theory.linearity("logistic", **problem)
    assert found.lower_bound == pytest.approx(0.92, abs=0.005)  # θ = 0 loses only log 2
    assert found.convex and not found.applies
    with pytest.raises(ValueError, match="n·gamma·q ≥ 1"):
        theory.proper_lower_bound("logistic", d=2, **problem)


def test_a_right_model_or_a_flat_loss_gives_zero():
    assert theory.linearity("logistic", n=10, gamma=0, RB=2).lin == 0
    assert theory.linearity("logistic", score="zero_one", n=10, gamma=0.5, RB=2).lin == 0


def test_closed_form_rates():
    for n in (100, 10**6):
        problem = {"n": n, "gamma": 0.1, "RB": 2}
        bound = theory.linearity("normal", labels=[-3, 3], **problem).lower_bound
        assert theory.proper_rate("normal", y_max=3, **problem) == pytest.approx(9 / n)
        assert bound == pytest.approx(16 / 3 / (4 * math.sqrt(2) * n))
    assert theory.proper_rate("logistic", n=10**6, gamma=0.1, RB=1e5) == pytest.approx(0.1)
    assert theory.proper_rate("logistic", n=1000, gamma=0.1, RB=5) == pytest.approx(math.e**2 / 1e3)


@pytest.mark.parametrize(
    "loss, arguments, message",
    [
        ("poisson", {}, "Unbounded"),
        ("normal", {"labels": [0, np.inf]}, "Unbounded"),
        ("poisson", {"labels": [0, 2.5]}, "counts"),
        ("poisson", {"labels": [0, 1], "RB": 1000}, "lower RB"),
        ("logistic", {"labels": [-1, 1]}, "0 and 1"),
        ("logistic", {"gamma": 2}, "gamma"),
        ("logistic", {"d": 1}, "d must"),
        ("logistic", {"score": "brier"}, "convex"),
        ("linear", {}, "'normal'"),
        (vj.scores.brier, {}, "score="),
        (lambda t, y: t, {"score": "log"}, "score="),
        (lambda t, y: jnp.log(t) * jnp.sqrt(t), {"labels": [0]}, "no finite derivatives at t = -2"),
        (lambda t, y: np.exp(t), {"labels": [0]}, "jax.numpy"),
        (lambda t, y: t * jnp.ones(2), {"labels": [0]}, "one number"),
    ],
)
def test_refusals(loss, arguments, message):
    with pytest.raises(ValueError, match=message):
        theory.proper_lower_bound(loss, **{"n": 100, "d": 2, "gamma": 0.1, "RB": 2, **arguments})
