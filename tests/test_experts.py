"""The rules of Experts, against stored values and against the algorithms written out plainly."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scoringrules
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, softmax
from truth import reference

import vovkjax as vj
from benchmarks import experts as problems
from vovkjax.online.advance import WORTH_COMPILING

CASES = {case["name"]: case for case in reference("exact_values")["experts"]}
HEDGE_ETA = CASES["hedge_zero_one"]["eta"]
needs_data = pytest.mark.skipif(
    not problems.DATA.is_dir(), reason=f"the reference data are not at {problems.DATA}"
)


def close(found, expected, tolerance=1e-9):
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def points(rounds, experts=4, absent=0.0):
    rng = np.random.default_rng(0)
    y = rng.uniform(0, 1, rounds)
    advice = y[:, None] + rng.normal(0, np.linspace(0.2, 0.3, experts), (rounds, experts))
    advice[:, 1:][rng.random((rounds, experts - 1)) < absent] = np.nan
    return advice.clip(0, 1), y


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("log_mixture", {"loss": "log"}),
        ("brier_mixture", {"loss": "brier", "eta": 0.5}),
        ("brier_substitution", {"loss": "brier"}),
        ("square_mixture", {"loss": "squared_error", "eta": 1 / 16, "bounds": (-1, 3)}),
        (
            "square_substitution",
            {"loss": "squared_error", "rule": "aggregating", "bounds": (-1, 3)},
        ),
        (
            "hedge_zero_one",
            {"loss": "absolute", "rule": "hedge", "eta": HEDGE_ETA, "bounds": (0, 1)},
        ),
        (
            "hedge_zero_one",
            {"loss": "zero_one", "rule": "hedge", "eta": HEDGE_ETA, "bounds": (0, 1)},
        ),
    ],
)
def test_exact_values(name, options, stepwise):
    case = CASES[name]
    learner = vj.Experts(prior=case["prior"], **options)
    if stepwise:
        for t, (advice, y) in enumerate(zip(case["advice"], case["outcomes"], strict=True)):
            close(learner.predict(advice), case["predictions"][t])
            learner.update(advice, y)
    else:
        learner.run(case["advice"], case["outcomes"])
    ledger = learner.ledger
    for column in ("weights", "predictions", "losses", "mix_losses"):
        close(getattr(ledger, column), case[column])
    close(learner.eta, case["eta"])
    close(learner.weights, case["final_weights"])
    close(ledger.total, case["cumulative_loss"])
    slack = len(ledger) * case["eta"] / 8 * name.startswith("hedge")
    close(ledger.loss_bound, slack - case["log_z"] / case["eta"])
    for k, total in enumerate(np.sum(case["expert_losses"], axis=0)):
        close(ledger.regret(k), case["cumulative_loss"] - total)
        close(ledger.compare(k).bound + total, case["loss_bound_per_expert"][k])


def test_exact_adahedge():
    case = CASES["adahedge"]
    ledger = vj.Experts(loss="absolute", rule="adahedge").run(case["expert_losses"], np.zeros(12))
    close(ledger.weights, case["weights"])
    close(ledger.losses, case["losses"])
    close(ledger.regret(), case["regret"])
    close(ledger.regret_bound, 2 * case["cumulative_gap"])


def test_fixed_share_with_absences():
    advice, y = points(80, absent=0.3)
    w, expected = np.array([0.4, 0.3, 0.2, 0.1]), []
    learner = vj.Experts(loss="absolute", rule="hedge", eta=3, prior=w, share=0.05)
    for x, outcome in zip(advice, y, strict=True):
        here = ~np.isnan(x)
        expected.append(w * here / w[here].sum())
        factors = np.exp(-3 * abs(x - outcome))
        w = w * np.where(here, factors, np.nansum(expected[-1] * factors))
        w = 0.95 * w / w.sum() + 0.05 / 4
    close(learner.run(advice, y).weights, expected)
    close(learner.weights, w)


def pinball(u, y):
    return max(0.8 * (y - u), 0.2 * (u - y))


SLOPES = {
    "squared": lambda u, y: u - y,
    "pinball": lambda u, y: (u > y) - 0.8,
    "absolute": lambda u, y: np.sign(u - y),
}


@pytest.mark.parametrize(
    ("loss", "slope"),
    [
        ("squared_error", "squared"),
        ("absolute", "absolute"),
        (vj.scores.pinball(0.8), "pinball"),
        (pinball, "pinball"),
        (vj.scores.clipped("squared_error", 0, 5), "squared"),
        (lambda d, y: jnp.square(d.mean - y), "squared"),
        (lambda d, y: np.square(d.mean - y), "squared"),
        (lambda u, y: (u - y) ** 2, "squared"),
        (lambda u, y: np.abs(u - y), "absolute"),
        (lambda u, y: math.pow(u - y, 2), "squared"),
    ],
)
def test_mlpol(loss, slope):
    advice, y = points(40, absent=0.2)
    regrets, squares, largest, expected = np.zeros(4), np.zeros(4), 0, []
    for x, outcome in zip(advice, y, strict=True):
        here = ~np.isnan(x)
        w = here * regrets.clip(0) / (squares + largest) if (regrets[here] > 0).any() else here
        expected.append(np.nansum(w * x) / w.sum())
        r = np.nan_to_num(SLOPES[slope](expected[-1], outcome) * (expected[-1] - x))
        regrets, squares, largest = regrets + r, squares + r**2, max(largest, max(r**2))
    close(vj.Experts(loss=loss).run(advice, y).predictions, expected, 1e-8)


@pytest.mark.parametrize(
    "loss",
    ["log", "brier", "hellinger", "squared_probability", lambda d, y: -d.log_prob(y)]
    + [pytest.param("spherical", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("rule", [None, "mlpol"])
def test_losses_are_the_packages_scores(loss, rule):
    case = CASES["log_mixture"]
    ledger = vj.Experts(loss=loss, rule=rule).run(case["advice"], case["outcomes"])
    scored = vj.scores.resolve(loss)(
        dist.Categorical(ledger.predictions), jnp.array(case["outcomes"])
    )
    close(ledger.losses, scored, 1e-5)


def test_crps_of_normals():
    rng = np.random.default_rng(0)
    means, y = rng.normal(size=(60, 3)), rng.normal(size=60)
    grid = np.linspace(-8, 8, 1601)
    ledger = vj.Experts(loss="crps", bounds=(-8, 8)).run(stats.norm.cdf(grid, means[..., None]), y)
    close(ledger.compare(1).losses, scoringrules.crps_normal(y, means[:, 1], 1.0), 0.005)
    assert (np.diff(ledger.predictions) >= 0).all()
    assert (ledger.losses <= ledger.mix_losses + 1e-12).all()
    close(ledger.regret_bound, np.log(3) * 16 / 2)
    cdfs = stats.norm.cdf(grid, means[0, :, None])
    rule = 0.5 - (logsumexp(-2 * cdfs**2, 0) - logsumexp(-2 * (1 - cdfs) ** 2, 0)) / 4
    close(ledger.predictions[0], rule)


RULES = [
    {"rule": "aggregating"},
    {"rule": "aggregating", "share": 0.02, "prior": [3, 2, 1, 0]},
    {"rule": "adahedge"},
    {"rule": "adahedge", "share": 0.02, "delay": 2},
    {"rule": "hedge", "loss": "absolute", "delay": 5},
    {"rule": "mlpol"},
    {"rule": "mlpol", "share": 0.02, "delay": 1},
]


def learner_for(options):
    return vj.Experts(**{"loss": "squared_error", "bounds": (0, 1)} | options)


@pytest.mark.parametrize("absent", [0, 0.2])
@pytest.mark.parametrize("options", RULES)
def test_updates_agree_with_runs(options, absent):
    advice, y = points(50, absent=absent)
    whole, single, pieces = (learner_for(options) for _ in range(3))
    ledger = whole.run(advice, y)
    for t in range(50):
        close(single.predict(advice[t]), ledger.predictions[t])
        single.update(advice[t], y[t])
    for rows in np.split(np.arange(50), [1, 3, 3, 20]):
        pieces.run(advice[rows], y[rows])
    for other in (single, pieces):
        close(other.ledger.weights, ledger.weights)
        close(other.ledger.mix_losses, ledger.mix_losses)
        close(other.weights, whole.weights)


SCANNED = [RULES[1], RULES[2], RULES[3], {"loss": lambda u, y: (u - y) ** 4, "share": 0.01}]


@pytest.mark.parametrize(
    "options", [RULES[5], *(pytest.param(each, marks=pytest.mark.slow) for each in SCANNED)]
)
def test_the_compiled_scan_agrees_with_the_loop(options):
    advice, y = points(WORTH_COMPILING + 7, absent=0.1)
    scanned, looped = learner_for(options), learner_for(options)
    scanned.run(advice, y)
    for rows in np.array_split(np.arange(len(y)), 2):
        looped.run(advice[rows], y[rows])
    close(scanned.ledger.weights, looped.ledger.weights)
    close(scanned.weights, looped.weights)
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize("options", RULES)
def test_no_prediction_sees_an_outcome_too_soon(options):
    advice, y = points(30)
    changed = np.where(np.arange(30) >= 12, 1 - y, y)
    before, after = (learner_for(options).run(advice, v).predictions for v in (y, changed))
    known = 13 + options.get("delay", 0)
    assert_array_equal(before[:known], after[:known])
    assert (before[known:] != after[known:]).any()


def test_delay():
    advice, y = points(30)
    learner = vj.Experts(loss="absolute", rule="hedge", eta=2, bounds=(0, 1), delay=3)
    learner.run(advice[:20], y[:20])
    live = learner.predict(advice[20:24])
    ledger = learner.run(advice[20:], y[20:])
    losses = abs(advice - y[:, None])
    close(ledger.weights, [softmax(-2 * losses[: max(t - 3, 0)].sum(0)) for t in range(30)])
    close(live, ledger.predictions[20:24])


@pytest.mark.parametrize("rule", ["mlpol", "adahedge"])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_self_tuning_rules_ignore_units(rule, scale):
    advice, y = points(100)
    plain, scaled = (
        vj.Experts(loss="squared_error", rule=rule).run(c * advice, c * y) for c in (1, scale)
    )
    close(scaled.weights, plain.weights)
    close(scaled.regret("convex") / scale**2, plain.regret("convex"))
    close(scaled.regret_bound / scale**2, plain.regret_bound)


def test_totals_over_a_million_rounds():
    rng = np.random.default_rng(0)
    advice, y = rng.uniform(0.3, 0.7, (10**6, 3)), rng.random(10**6) < 0.5
    learner = vj.Experts(loss="log")
    ledger = learner.run(advice, y)
    totals = np.array([math.fsum(-np.log(np.where(y, p, 1 - p))) for p in advice.T])
    close(ledger.total, np.log(3) - logsumexp(-totals), 1e-8)
    assert_allclose(learner.weights, softmax(-totals), rtol=1e-8, atol=1e-200)
    close(ledger.regret_bound, np.log(3))
    assert ledger.regret() <= ledger.regret_bound


@needs_data
def test_operas_published_results():
    def errors(**options):
        for error, problem in (problems.rmse, problems.weekly), (problems.mape, problems.regional):
            advice, y = problem()
            yield error(vj.Experts(loss="squared_error", **options).run(advice, y).predictions, y)

    weekly, regional = errors()
    assert weekly <= 1460 and round(regional, 2) <= 1.38
    shared = list(errors(share=0.01))
    assert shared[0] < weekly and shared[1] < regional


@needs_data
@pytest.mark.parametrize("loss", ["log", "brier"])
def test_election_forecasts_with_certainties(loss):
    import pandas as pd

    table = pd.read_csv(problems.DATA / "experts" / "forecast_results_2018.csv")
    table["won"] = table["Democrat_Won"].where(table["uncalled"] == 0)
    races = table.pivot(index=["branch", "race"], columns="version")
    advice, y = races["Democrat_WinProbability"], races["won"]["classic"]
    learner = vj.Experts(loss=loss)
    with pytest.raises(vj.DataError, match=f"round {y.isna().argmax()} .*missing"):
        learner.run(advice, y)
    ledger = learner.run(advice[y.notna()], y.dropna())
    assert len(ledger) == 504 and ledger.names == ("classic", "deluxe", "lite")
    assert ledger.regret() <= ledger.regret_bound
    assert ledger.regret() - 1e-9 <= ledger.regret("convex") < np.inf
