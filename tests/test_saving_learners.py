"""A restored learner goes on, bit for bit, as one that never stopped."""

import datetime as dt
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from streams import FEW, coin_rows, logistic, normal_rows, part, regression

import vovkjax as vj


@pytest.fixture
def reloaded(tmp_path):
    def reload(result, *code, **named):
        result.save(tmp_path / "learner.nc")
        return vj.load(tmp_path / "learner.nc", *code, **named)

    return reload


def assert_identical(a, b):
    assert repr(a) == repr(b)
    for name in ("predictions", "losses", "mix_losses", "weights"):
        np.testing.assert_array_equal(getattr(a.ledger, name), getattr(b.ledger, name), strict=True)
    assert repr((a.ledger.names, a.ledger.classes)) == repr((b.ledger.names, b.ledger.classes))
    assert a.ledger.loss_bound == b.ledger.loss_bound
    if isinstance(a, vj.Aggregator):
        a, b = a._course, b._course
        assert a.rng.bit_generator.state == b.rng.bit_generator.state and a.credits == b.credits
        np.testing.assert_equal(tuple(a.cloud), tuple(b.cloud))
        np.testing.assert_equal(tuple(a.reservoir), tuple(b.reservoir))


def huber(forecast, y):
    return np.sqrt(1 + (forecast - y) ** 2)


_rng = np.random.default_rng(0)
POINTS = np.where(_rng.random((60, 11)) < 0.1, np.nan, _rng.random((60, 11))), _rng.random(60)
TABLES = _rng.dirichlet(np.ones(3), (60, 11))
DAYS = np.array([dt.date(2020, 1, day) for day in (3, 1, 2)])
NAMES = ["a/b", "", "é .", True, 7, dt.date(2020, 1, 1), ("x", 1), 0.5, "$array", b"b", None]
PRIOR = dict(zip(NAMES[::-1], _rng.random(11), strict=True))


@pytest.mark.parametrize("stop", [0, 2, 40])
@pytest.mark.parametrize(
    ("options", "advice", "y"),
    [
        ({"loss": vj.scores.pinball(0.3), "delay": 3}, *POINTS),
        ({"loss": "absolute", "rule": "adahedge", "share": 0.01, "delay": 1}, *POINTS),
        ({"loss": "absolute", "rule": "hedge", "bounds": (0, 1)}, *POINTS),
        ({"loss": huber, "eta": 2.0}, *POINTS),
        ({"loss": "log", "delay": 5}, TABLES[..., 0], POINTS[1] < 0.4),
        ({"loss": "brier", "classes": DAYS}, TABLES, DAYS[_rng.integers(3, size=60)]),
        ({"loss": "crps", "bounds": (0, 1)}, TABLES.cumsum(axis=2).clip(max=1), POINTS[1]),
        (
            {"loss": "squared_error", "bounds": (0, 1), "eta": 4.0, "prior": PRIOR},
            pd.DataFrame(POINTS[0], columns=pd.Index(NAMES, object, tupleize_cols=False)),
            POINTS[1],
        ),
    ],
)
def test_experts(options, advice, y, stop, reloaded):
    learner = vj.Experts(**options)
    if stop:
        learner.update(advice[:stop], y[:stop])
    restored = reloaded(learner, loss=huber if options["loss"] is huber else None)
    np.testing.assert_array_equal(restored.predict(advice[:9]), learner.predict(advice[:9]))
    for one in (learner, restored):
        one.update(advice[stop : stop + 1], y[stop : stop + 1])
        one.update(advice[stop + 1 :], y[stop + 1 :])
    assert_identical(learner, restored)


def test_experts_need_their_own_loss_and_no_model(reloaded):
    learner = vj.Experts(loss=huber, eta=2.0)
    learner.update(*POINTS)
    for code, cause in [
        ({}, "your own, huber"),
        ({"loss": "absolute"}, "is absolute, but huber was saved"),
        ({"loss": lambda forecast, y: abs(forecast - y)}, "other values"),
        ({"model": huber}, "no model"),
    ]:
        with pytest.raises(vj.ModelError, match=cause):
            reloaded(learner, **code)


@pytest.mark.parametrize("stop", [0, 1, 200])
@pytest.mark.parametrize("alphabet", ["ab/é\0", NAMES])
def test_markov(alphabet, stop, reloaded):
    symbols = [alphabet[k] for k in np.random.default_rng(0).integers(len(alphabet), size=300)]
    learner = vj.Markov(alphabet, 9)
    learner.update(symbols[:stop])
    restored = reloaded(learner)
    np.testing.assert_array_equal(restored.predict(), learner.predict())
    for one in (learner, restored):
        one.update(symbols[stop:])
    assert_identical(learner, restored)
    assert restored.ledger.regret() == learner.ledger.regret()


@pytest.mark.slow
def test_aggregator_in_a_new_process(tmp_path, reloaded):
    data, path = normal_rows(200), tmp_path / "stream.nc"
    learner = reloaded(vj.Aggregator(regression, particles=FEW, keep=16, seed=0), regression)
    learner.update(part(data, 0, 9))
    learner.save(path)
    script = (
        "import sys, streams as s, vovkjax as vj; learner = vj.load(sys.argv[1], s.regression); "
        "learner.update(s.part(s.normal_rows(200), 9)); learner.save(sys.argv[1])"
    )
    here = Path(__file__).parent
    script = f"import sys; sys.path[:0] = {[str(here), str(here.parent)]!r}; {script}"
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=300)
    unbroken = vj.Aggregator(regression, particles=FEW, keep=16, seed=0)
    unbroken.update(data)
    assert_identical(unbroken, vj.load(path, regression))
    with pytest.raises(vj.ModelError, match="prior of site 'beta'"):
        vj.load(path, partial(regression, sd=2.0))


@pytest.mark.slow
def test_aggregator_that_watches_for_modes(reloaded):
    data = coin_rows(80)
    learner = vj.Aggregator(logistic, loss="brier", particles=FEW, keep=16, seed=0)
    learner.update(part(data, 0, 30))
    restored = reloaded(learner, logistic)
    assert restored._course.cloud.watch.modes
    for one in (learner, restored):
        one.update(part(data, 30))
    assert_identical(learner, restored)


def hierarchy(g, y=None):
    tau = numpyro.sample("tau", dist.HalfNormal(2.0))
    effect = numpyro.sample("effect", dist.Normal(0, tau).expand([3]))
    numpyro.sample("y", dist.Normal(effect[g] ** 2, 0.3), obs=y)


@pytest.mark.slow
def test_aggregator_with_tuned_moves_in_decentred_coordinates(reloaded):
    g = np.arange(6) % 3
    data = {"g": pd.Categorical.from_codes(g, ["é", "", "a/b"]), "y": 2 + np.cos(range(6))}
    learner = vj.Aggregator(hierarchy, particles=FEW, keep=16, seed=0)
    while (stop := len(learner.ledger)) == 0 or not learner._course.cloud.stage:
        learner.update(part(data, stop, stop + 1))
    restored = reloaded(learner, hierarchy)
    assert restored._course.cloud.stage and restored._course.cloud.decentred
    for one in (learner, restored):
        one.update(part(data, stop))
    assert_identical(learner, restored)
    assert_identical(learner, reloaded(restored, hierarchy))


@pytest.mark.slow
def test_a_formula_from_stream_to_posterior_to_stream(reloaded):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.random(90) + 1, "who": [DAYS[0], *DAYS[rng.integers(3, size=89)]]}
    )
    frame["kind"] = pd.Categorical(rng.choice(["b", "a/é"], 90))
    frame["y"] = rng.poisson(frame.x)
    model = vj.glm("y ~ np.log(x) + kind", "poisson", prior=dist.Normal(), groups="who")
    learner = vj.Aggregator(model, particles=1024, seed=0)
    learner.update(frame[:2])
    learner.update(frame[2:30])
    restored = reloaded(learner, model)
    for one in (learner, restored):
        one.update(frame[30:60])
    assert_identical(learner, restored)

    post, loaded = learner.posterior(), reloaded(restored.posterior(), model)
    np.testing.assert_array_equal(loaded.draws["beta"], post.draws["beta"])
    np.testing.assert_array_equal(loaded._sample.target.units, post._sample.target.units)
    np.testing.assert_array_equal(loaded.predict(frame).mean, post.predict(frame).mean)

    learner = vj.Aggregator(loaded, particles=1024, seed=0)
    restored = reloaded(learner, model)
    for one in (learner, restored):
        one.update(frame[60:])
    assert_identical(learner, restored)
    for one in (learner, restored):
        units = one.posterior()._sample.target.units
        np.testing.assert_array_equal(units, pd.factorize(frame["who"], sort=True)[0])
