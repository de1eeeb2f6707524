"""No bound that a ledger reports is exceeded, and its comparators are what they claim to be."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vovkjax as vj

GRID = np.array([-1, -0.8, 0, 0.5, 3])
POINTS = {"bounds": (-1, 3)}
GAMES = {
    "log": {"loss": "log"},
    "tempered log": {"loss": "log", "eta": 0.4},
    "brier": {"loss": "brier"},
    "brier, between": {"loss": "brier", "eta": 1.1},
    "brier, hedge": {"loss": "brier", "rule": "hedge", "eta": 3},
    "brier, mlpol": {"loss": "brier", "rule": "mlpol"},
    "hellinger": {"loss": "hellinger"},
    "squared probability": {"loss": "squared_probability"},
    "zero-one": {"loss": "zero_one", "rule": "hedge", "eta": 0.7},
    "zero-one, adahedge": {"loss": "zero_one", "rule": "adahedge"},
    "crps": {"loss": "crps", "grid": GRID},
    "crps, between": {"loss": "crps", "grid": GRID, "eta": 0.2},
    "square": {"loss": "squared_error", "rule": "aggregating"} | POINTS,
    "square, hedge": {"loss": "squared_error", "rule": "hedge"} | POINTS,
    "square, adahedge": {"loss": "squared_error", "rule": "adahedge"} | POINTS,
    "square, mlpol": {"loss": "squared_error"} | POINTS,
    "absolute, hedge": {"loss": "absolute", "rule": "hedge"} | POINTS,
    "pinball, hedge": {"loss": vj.scores.pinball(0.2), "rule": "hedge", "eta": 0.3} | POINTS,
    "pinball, mlpol": {"loss": vj.scores.pinball(0.9)} | POINTS,
}


def draw_round(options, rng, experts, classes):
    """Advice that is often extreme, and the outcomes among which the adversary chooses."""
    if "bounds" in options:
        return rng.choice([-1, 3, *rng.uniform(-2, 4, 2)], experts), [-1, 3]
    if "grid" in options:
        return rng.dirichlet(np.full(5, 0.1), experts).cumsum(1), [-1, -0.5, 0.3, 3]
    return 0.999 * rng.dirichlet(np.full(classes, 0.1), experts) + 0.001 / classes, range(classes)


@pytest.mark.parametrize("name", GAMES)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    experts=st.integers(1, 5),
    classes=st.integers(2, 3),
    absent=st.sampled_from([0, 0.4]),
    share=st.sampled_from([0, 0.1]),
    uneven=st.booleans(),
)
def test_an_adversary_cannot_break_a_bound(name, seed, experts, classes, absent, share, uneven):
    rng, options = np.random.default_rng(seed), GAMES[name]
    prior = rng.dirichlet(np.ones(experts)) if uneven else None
    learner = vj.Experts(**options, prior=prior)
    share *= learner.eta is not None
    learner = vj.Experts(**options, prior=prior, share=share)
    for _ in range(15):
        advice, outcomes = draw_round(options, rng, experts, classes)
        advice[(rng.random(experts) < absent) & (np.arange(experts) != rng.integers(experts))] = (
            np.nan
        )
        futures = [copy.deepcopy(learner) for _ in outcomes]
        for future, y in zip(futures, outcomes, strict=True):
            future.update(advice, y)
            ledger = future.ledger
            assert ledger.total <= ledger.loss_bound
            if learner.rule == "aggregating":
                assert ledger.losses[-1] <= ledger.mix_losses[-1] + 1e-12
        learner = max(futures, key=lambda future: future.ledger.regret())
    ledger = learner.ledger
    comparators = [None, *range(experts)]
    if share:
        leaders = np.argmin([ledger.compare(k).losses for k in range(experts)], axis=0)
        comparators += [leaders, np.sort(leaders)]
    if learner.rule == "mlpol":
        comparators += ["convex", rng.dirichlet(np.ones(experts))]
    for found in map(ledger.compare, comparators):
        assert found.regret <= found.bound
        assert (found.regrets <= found.bounds + 1e-9).all()
    assert ledger.why_no_bound is None


@pytest.mark.parametrize(
    "options",
    [{"rule": "hedge"}, {"rule": "hedge", "eta": 0.1}, {"rule": "adahedge"}, {"rule": "mlpol"}],
)
def test_regret_is_sublinear_when_every_answer_is_contradicted(options):
    learner, n = vj.Experts(loss="absolute", bounds=(0, 1), **options), 600
    for _ in range(n):
        learner.update([0, 1], learner.predict([0, 1]) < 0.5)
    ledger = learner.ledger
    assert 0 < ledger.regret() <= ledger.regret_bound < 3 * np.sqrt(n)


@pytest.mark.parametrize("rule", ["hedge", "adahedge", "mlpol"])
def test_long_absences_while_the_rate_falls(rule):
    rng = np.random.default_rng(0)
    losses = 1.0 * (rng.random((1200, 4)) < np.repeat(rng.random((8, 4)), 150, axis=0))
    losses[:, 1:][np.repeat(rng.random((12, 3)) < 0.5, 100, axis=0)] = np.nan
    learner = vj.Experts(loss="absolute", rule=rule, bounds=(0, 1), prior=[1, 4, 20, 75])
    for found in map(learner.run(losses, np.zeros(1200)).compare, range(4)):
        assert (found.regrets <= found.bounds + 1e-9).all()


def test_the_bound_for_switches():
    y = np.repeat([1, 0, 1], 40)
    ledger = vj.Experts(loss="log", share=0.02).run(np.tile([0.1, 0.9, 0.5], (120, 1)), y)
    found = ledger.compare(y)
    assert found.regret == pytest.approx(ledger.total + 120 * np.log(0.9))
    assert found.bound == pytest.approx(np.log(3) + 2 * np.log(3 / 0.02) - 117 * np.log(0.98))
    assert found.regret <= found.bound
    assert ledger.regret_bound == pytest.approx(np.log(3) - 119 * np.log(0.98))


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"loss": "brier", "eta": 2.1}, "too large"),
        ({"loss": "log", "eta": 1.5}, "too large"),
        ({"loss": "log", "delay": 1}, "delay"),
        ({"loss": lambda u, y: abs(u - y)}, "custom"),
        ({"loss": "squared_error", "eta": 1}, "bounds"),
        ({"loss": "absolute", "eta": 1}, "bounds"),
        ({"loss": "absolute", "rule": "aggregating", "eta": 1, "bounds": (0, 1)}, "not mixable"),
        ({"loss": "absolute", "share": 0.1}, "share"),
    ],
)
def test_a_missing_bound_has_a_reason(options, why):
    ledger = vj.Experts(**options).run([[0.2, 0.7]] * 3, [1, 1, 0])
    assert ledger.loss_bound is None and ledger.regret_bound is None
    assert why in ledger.why_no_bound and np.isfinite(ledger.regret())


def test_a_bound_is_given_only_for_comparators_that_it_covers():
    ledger = vj.Experts(loss="brier", prior=[1, 1, 0]).run([[0.2, 0.7, 1]] * 4, [1] * 4)
    assert ledger.regret_bound is None and "prior" in ledger.why_no_bound
    assert ledger.compare(1).bound == pytest.approx(np.log(2) / 2)
    assert "mlpol" in ledger.compare([0.5, 0.5, 0]).why_no_bound
    assert "share" in ledger.compare([0, 0, 1, 1]).why_no_bound
    for wrong in ("nobody", 3, [0.5, 0.6, 0], [0, 1], {"a": 1.0}, [0, 1, 2, 3]):
        with pytest.raises(vj.DataError):
            ledger.regret(wrong)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("squared_error", lambda u, y: (u - y) ** 2 / 2),
        ("brier", lambda u, y: (u - y) ** 2),
        ("absolute", lambda u, y: abs(u - y)),
        (vj.scores.pinball(0.3), lambda u, y: np.maximum(0.3 * (y - u), 0.7 * (u - y))),
        ("log", lambda u, y: -np.log(1 - abs(u - y))),
        (lambda u, y: (u - y) ** 4, lambda u, y: (u - y) ** 4),
    ],
)
def test_the_best_combination_beats_a_fine_grid(loss, formula):
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.1, 0.9, 150)
    advice = (chance[:, None] + rng.normal(0, 0.25, (150, 3))).clip(0.02, 0.98)
    y = 1.0 * (rng.random(150) < chance) if loss in ("log", "brier") else chance
    ledger = vj.Experts(loss=loss).run(advice, y)
    found = ledger.compare("convex")
    pairs = itertools.combinations_with_replacement(np.linspace(0, 1, 201), 2)
    grid = np.array([[a, b - a, 1 - b] for a, b in pairs])
    best = formula(grid @ advice.T, y).sum(1).min()
    assert found.losses == pytest.approx(formula(advice @ found.weights, y))
    assert best * 0.999 <= ledger.total - found.regret <= best + 1e-9
    assert found.weights.min() > 0.05 and found.weights.sum() == pytest.approx(1)


def test_the_best_combination_of_many_similar_experts_is_optimal():
    rng = np.random.default_rng(0)
    y = 60_000 + 5000 * rng.normal(size=40)
    advice = y[:, None] + 900 * rng.normal(size=(40, 1)) + 50 * rng.normal(size=(40, 80))
    advice[:, 1], advice[:, 2] = advice[:, 0], 1e9
    found = vj.Experts(loss="squared_error").run(advice, y).compare("convex")
    u = advice @ found.weights
    # No step towards any expert lowers the loss.
    assert ((u - y) @ (advice - u[:, None])).min() > -1e-8 * found.losses.sum()
