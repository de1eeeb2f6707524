"""What users pass to Experts, right and wrong, and the ledger and figures that they get back."""

import io
import pickle

import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_docs import examples

import vovkjax as vj

matplotlib.use("agg")
NAN = np.nan
ADVICE = {"b": [0.2, 0.6, 0.9, 0.4], "a": [0.5, NAN, 0.3, 0.8], "c": [0.7, 0.1, 0.6, 0.5]}
MATRIX = np.array(list(ADVICE.values())).T
Y = np.array([1, 0, 0, 1])
EXPECTED = vj.Experts(loss="brier").run(MATRIX, Y)


@pytest.mark.parametrize(
    "advice",
    [
        ADVICE,
        pd.DataFrame(ADVICE, index=[3, 1, 2, 0]),
        pd.DataFrame(ADVICE).convert_dtypes(),
        pd.DataFrame(ADVICE).convert_dtypes(dtype_backend="pyarrow"),
        pl.DataFrame(ADVICE).fill_nan(None),
        pd.DataFrame(ADVICE).to_dict("records"),
    ],
)
def test_named_advice(advice):
    learner = vj.Experts(loss="brier")
    ledger = learner.run(advice, pl.Series(Y))
    assert_allclose(ledger.predictions, EXPECTED.predictions)
    assert list(learner.weights.index) == ["b", "a", "c"]
    assert ledger.regret("a") == ledger.regret({"a": 1}) == EXPECTED.regret(1)
    assert_array_equal(ledger.to_frame()["weight[a]"], ledger.weights[:, 1])


def test_later_rounds_are_matched_by_name():
    frame = pd.DataFrame(ADVICE)
    learner = vj.Experts(loss="brier", prior={"c": 5, "a": 3, "b": 2})
    learner.update(frame.iloc[0], Y[0])
    learner.update({"c": 0.1, "a": None, "b": 0.6}, False)
    learner.update(frame.iloc[[2], ::-1], 0)
    last = learner.predict(frame.iloc[3, ::-1])
    learner.update(pl.DataFrame(ADVICE)[3:].select("c", "b", "a"), [1.0])
    expected = vj.Experts(loss="brier", prior=[0.2, 0.3, 0.5]).run(MATRIX, Y).predictions
    assert_allclose(learner.ledger.predictions, expected)
    assert last == pytest.approx(expected[3])
    with pytest.raises(vj.DataError, match=r"round 4.*lacks \['c'\].*\['d'\]"):
        learner.update({"a": 0.1, "b": 0.2, "d": 0.3}, 1)


@pytest.mark.parametrize(
    "y",
    [
        Y == 1,
        2 * Y - 1,
        Y[:, None] * 1.0,
        jnp.array(Y),
        ["yes", "no", "no", "yes"],
        pd.Series(pd.Categorical.from_codes(Y, ["stay", "go"])),
    ],
)
def test_binary_outcomes(y):
    assert_allclose(vj.Experts(loss="brier").run(MATRIX, y).losses, EXPECTED.losses)


def test_two_classes_in_either_form():
    table = np.stack([1 - MATRIX, MATRIX], axis=-1)
    learner = vj.Experts(loss="brier", classes=["wet", "dry"])
    assert learner.predict(table[0]).shape == (2,)
    learner.update(table[0], "dry")
    learner.update([[0.4, 0.6], None, [0.9, 0.1]], "wet")
    ledger = learner.run(MATRIX[2:], ["wet", "dry"])
    assert_allclose(ledger.to_frame()["prediction[dry]"], EXPECTED.predictions)
    assert_allclose(learner.predict(table)[:, 1], learner.predict(MATRIX))
    assert vj.Experts(loss="log").predict([[0.3, 0.7]]) == pytest.approx([0.5])


def test_votes_on_labels():
    learner = vj.Experts(loss="zero_one", rule="hedge", eta=np.log(2), classes=["x", "y", "z"])
    ledger = learner.run([["x", "z"], ["y", "z"], [None, "x"]], ["x", "y", "y"])
    assert_allclose(ledger.predictions, [[0.5, 0, 0.5], [0, 2 / 3, 1 / 3], [1, 0, 0]])
    assert_allclose(ledger.losses, [0.5, 1 / 3, 1])


@pytest.mark.parametrize("losses", [[1000, 1001], [-1000, -999], [1e15, 1e15 + 1]])
def test_large_losses(losses):
    learner = vj.Experts(loss=lambda u, y: u, rule="hedge", eta=1)
    learner.update(losses, 0)
    assert_allclose(learner.weights, np.array([np.e, 1]) / (1 + np.e))


@pytest.mark.parametrize("delay", [0, 2])
def test_experts_ruled_out(delay):
    learner = vj.Experts(loss="log", delay=delay)
    learner.run([[0, 0.6]] + [[0.5, 0.5]] * delay, [1] * (1 + delay))
    assert_array_equal(learner.weights, [0, 1])
    with pytest.raises(vj.DataError, match=f"round {1 + delay} .*ruled out"):
        learner.update([0.5, 0], 1)
    with pytest.raises(vj.DataError, match="weight zero"):
        learner.predict([0.5, NAN])
    assert_array_equal(learner.weights, [0, 1])
    assert learner.ledger.regret(0) == -np.inf and len(learner.ledger) == 1 + delay


def test_an_expert_far_behind_is_not_lost():
    learner = vj.Experts(loss="log")
    ledger = learner.run([[1, 0.5]] * 2000 + [[1, 0.5]], [1] * 2000 + [0])
    assert_array_equal(learner.weights, [0, 1])
    assert ledger.total == pytest.approx(2002 * np.log(2))


@pytest.mark.parametrize("rule", ["aggregating", "adahedge", "mlpol"])
def test_absence_earns_nothing(rule):
    rng = np.random.default_rng(0)
    advice, y = rng.random((100, 3)), rng.integers(0, 2, 100)
    advice[:, 2] = NAN
    learner = vj.Experts(loss="brier", rule=rule)
    ledger = learner.run(advice, y)
    assert not ledger.weights[:, 2].any() and ledger.regret(2) == 0
    assert learner.weights[2] == pytest.approx(0 if rule == "mlpol" else 1 / 3)
    if rule != "adahedge":
        alone = vj.Experts(loss="brier", rule=rule).run(advice[:, :2], y)
        assert_allclose(ledger.predictions, alone.predictions)


def test_advice_is_clipped_to_the_bounds():
    advice, y = np.array([[-5.0, 0.4], [0.2, 9]]), [0.1, 1]
    wild, tame = (
        vj.Experts(loss="squared_error", rule="aggregating", bounds=(0, 1)).run(a, y)
        for a in (advice, advice.clip(0, 1))
    )
    assert_array_equal(wild.predictions, tame.predictions)
    assert advice[0, 0] == -5


SQUARE = {"loss": "squared_error", "bounds": (0, 1)}
TABLE = [[0.2, 0.8], [0.5, 0.5]]


@pytest.mark.parametrize(
    ("options", "good", "advice", "y", "message"),
    [
        (SQUARE, [0.1, 0.2], [0.1, 0.2], 1.5, "outside the bounds"),
        (SQUARE, [0.1, 0.2], [0.1, 0.2], NAN, "Fill in"),
        (SQUARE, [0.1, 0.2], [0.1, 0.2], "one", "number"),
        (SQUARE, [0.1, 0.2], [0.1, np.inf], 1, "expert 1 .*finite"),
        (SQUARE, [0.1, 0.2], [NAN, NAN], 1, "every expert is absent"),
        (SQUARE | {"prior": [1, 0]}, [0.1, 0.2], [NAN, 0.2], 1, "weight zero"),
        ({"loss": "squared_error"}, [0.1, 0.2], [0.1, 1e200], 1, "not finite"),
        ({"loss": "log"}, [0.1, 0.2], [0.1, 1.2], 1, "between 0 and 1"),
        ({"loss": "log"}, [0.1, 0.2], [0, 0], 1, "ruled out"),
        ({"loss": "log", "rule": "adahedge"}, [0.1, 0.2], [0, 0.5], 1, "AdaHedge"),
        ({"loss": "log"}, TABLE, [[0.2, 0.7], [0.5, 0.5]], 1, "sum to 1"),
        ({"loss": "log"}, TABLE, [[0.2, NAN], [0.5, 0.5]], 1, "every entry"),
        ({"loss": "log"}, TABLE, TABLE, -1, "not one of 0, 1"),
        ({"loss": "log"}, TABLE, TABLE, 0.5, "not one of 0, 1"),
        ({"loss": "log"}, TABLE, TABLE, None, "missing"),
        ({"loss": "crps", "bounds": (0, 1)}, TABLE, [[0.8, 0.2], [0, 1]], 1, "decrease"),
        ({"loss": lambda u, y: np.log(u), "eta": 1}, [0.1, 0.2], [-1, 1], 1, "NaN"),
    ],
)
def test_a_refused_round_changes_nothing(options, good, advice, y, message):
    learner, untouched = vj.Experts(**options), vj.Experts(**options)
    for each in learner, untouched:
        each.run([good] * 2, [1, 0])
    with pytest.raises(vj.DataError, match=f"round 2 .*{message}"):
        learner.update(advice, y)
    with pytest.raises(vj.DataError, match=f"round 5 .*{message}"):
        learner.run([good] * 3 + [advice, good], [1] * 3 + [y, 1])
    assert learner.run([good], [1]).to_frame().equals(untouched.run([good], [1]).to_frame())


def test_a_long_run_refused_near_its_end_changes_nothing():
    learner, advice = vj.Experts(loss="log"), np.full((20_000, 2), 0.5)
    advice[15_000] = 0
    for played in 0, 1:
        with pytest.raises(vj.DataError, match=f"round {15_000 + played} "):
            learner.run(advice, np.ones(20_000))
        assert len(learner.ledger) == played
        learner.update([0.2, 0.6], 1)
    assert_allclose(learner.weights, [0.1, 0.9])


@pytest.mark.parametrize(
    ("advice", "y"),
    [(MATRIX, Y[:3]), (MATRIX[:, :2], Y), (MATRIX, np.eye(4)), ([[0.1, "n/a", 0.2]], [1])],
)
def test_wrong_shapes_and_text(advice, y):
    with pytest.raises(vj.DataError):
        vj.Experts(loss="absolute", prior=[1, 1, 1]).run(advice, y)


@pytest.mark.parametrize(
    "options",
    [
        *({"eta": eta} for eta in (0, -1, NAN, np.inf, "big")),
        *({"prior": prior} for prior in ([1, -1], [0, 0], [], [1, NAN], 3, {"a": "b"})),
        *({"share": share} for share in (-0.1, 1, NAN)),
        {"delay": -1},
        {"rule": "best"},
        {"rule": "mlpol", "eta": 1},
        {"classes": ["a", "a"]},
        {"loss": "crps"},
        {"loss": "absolute", "bounds": (1, 0)},
        {"loss": "absolute", "rule": "hedge"},
        {"loss": "squared_error", "rule": "aggregating"},
    ],
)
def test_wrong_options(options):
    with pytest.raises(ValueError, match="|".join(options)):
        vj.Experts(**{"loss": "log"} | options)


def test_a_loss_that_fits_neither_form():
    with pytest.raises(vj.ModelError, match="distribution.*numbers"):
        vj.Experts(loss=lambda d, y: d.scale).run(MATRIX, Y)


@pytest.mark.parametrize("rule", ["aggregating", "hedge", "adahedge", "mlpol"])
def test_no_rounds_and_one_expert(rule):
    learner = vj.Experts(loss="brier", rule=rule)
    for ledger in learner.ledger, learner.run([], []), learner.run(np.empty((0, 3)), []):
        assert (len(ledger), ledger.total, ledger.regret(), ledger.regret_bound) == (0, 0, 0, 0)
        assert ledger.to_frame().empty
    ledger = learner.run(MATRIX[:, 0], Y)
    assert_allclose(ledger.predictions, MATRIX[:, 0])
    assert ledger.regret("convex") == pytest.approx(0) and ledger.regret() <= ledger.regret_bound


def test_a_ledger_is_a_snapshot():
    learner, advice = vj.Experts(loss="brier"), MATRIX.copy()
    ledger = learner.run(advice, Y)
    advice[:] = 0.5
    learner = pickle.loads(pickle.dumps(learner))
    assert len(learner.run(np.tile(MATRIX, (9, 1)), np.tile(1 - Y, 9))) == 40
    assert ledger.to_frame().equals(EXPECTED.to_frame()) and ledger.regret() == EXPECTED.regret()
    with pytest.raises(ValueError, match="read-only"):
        ledger.losses[0] = 0


def test_text_stays_text():
    def loss(u, y):
        return abs(u - y)

    loss.__name__ = "<b>$x^$"
    names = ["_hidden", r"$\frac$", "<i>"]
    ledger = vj.Experts(loss=loss).run(pd.DataFrame(MATRIX, columns=names), Y)
    assert "<b>" not in ledger._repr_html_() and "rounds 4" in repr(ledger)
    bands, curve = vj.plots.weights(ledger), vj.plots.regret(ledger, names[1])
    assert [text.get_text() for text in bands.get_legend().get_texts()] == names
    assert "custom" in curve.get_title("left") and len(curve.lines) == 1
    for ax in bands, curve:
        ax.figure.savefig(io.BytesIO(), dpi=30)


def test_figures():
    ax = vj.plots.regret(EXPECTED)
    regret, bound = (line.get_ydata()[-1] for line in ax.lines)
    assert (regret, bound) == pytest.approx((EXPECTED.regret(), EXPECTED.regret_bound))
    many = vj.Experts(loss="log").run(np.full((5000, 30), 0.5), np.ones(5000))
    assert vj.plots.weights(many).get_legend().get_texts()[-1].get_text() == "21 others"
    for draw in vj.plots.regret, vj.plots.weights:
        assert draw(vj.Experts(loss="log").ledger, ax=ax) is ax


def test_the_manual():
    assert examples("docs/experts.md")["chain"].weights.argmax() == 2
