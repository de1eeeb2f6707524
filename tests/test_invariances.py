"""Changes to a problem that must change no answer, or change it by a known rule."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import work
from numpy.testing import assert_allclose, assert_array_equal
from truth import SIGMAS, least_ess

import vovkjax as vj
from vovkjax import memory
from vovkjax.results.mixture import blocks

N = 40
NORMAL, LOGISTIC = vj.glm("y ~ x + w", "normal"), vj.glm("y ~ x + w", "logistic")
LOCATED = 1e-4  # sds. Modes and Hessians come from iterations and differences, and stop near here.

quick = settings(derandomize=True, deadline=None, max_examples=8, database=None)
seeds = st.integers(0, 2**31)
orders = st.permutations(range(N)).map(np.array)
etas = st.floats(0.2, 5)
units = st.floats(-6, 6).map(lambda power: 10**power)
origins = st.floats(-1e3, 1e3)


def table(seed):
    rng = np.random.default_rng(seed)
    x, w = rng.standard_normal((2, N))
    return {"x": x, "w": w, "y": 1 + x - w / 2 + rng.standard_t(5, N)}


def votes(seed):
    data = table(seed)
    return data | {"y": (data["y"] > 1).astype(int)}


def take(data, rows):
    return {name: column[rows] for name, column in data.items()}


def assert_same_gaussian(mean, cov, expected):
    sd = np.sqrt(np.diag(expected.cov))
    assert_allclose((mean - expected.mean) / sd, 0, atol=LOCATED)
    assert_allclose((cov - expected.cov) / np.outer(sd, sd), 0, atol=LOCATED)


def assert_same_mean(a, b, ess):
    """Two independent samples (chain × draw × …), each with at least this ESS."""
    error = np.sqrt((a.var(axis=(0, 1)) + b.var(axis=(0, 1))) / ess)
    np.testing.assert_array_less(abs(a.mean(axis=(0, 1)) - b.mean(axis=(0, 1))), SIGMAS * error)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["log", "crps"])
@quick
@given(seeds, orders)
def test_row_order_changes_no_gaussian_and_no_calibrated_eta(loss, seed, order):
    data = table(seed)
    for call in vj.laplace.fit, vj.laplace.limit:
        first, second = (call(NORMAL, rows, loss=loss) for rows in (data, take(data, order)))
        assert second.eta == pytest.approx(first.eta, rel=LOCATED)
        assert_same_gaussian(second.mean, second.cov, first)
    assert_allclose(second.sandwich, first.sandwich, atol=LOCATED * first.sandwich.max())


@quick
@given(seeds, orders)
def test_forecasts_follow_their_rows(seed, order):
    post, new = vj.laplace.fit(NORMAL, table(0)), table(seed)
    first, second = post.predict(new), post.predict(take(new, order))
    assert_allclose(second.mean, first.mean[order], atol=1e-12)
    assert_allclose(second.log_prob(new["y"][order]), first.log_prob(new["y"])[order], atol=1e-12)


@quick
@given(seeds, orders, st.permutations(range(4)))
def test_under_log_loss_the_order_of_rounds_and_experts_changes_no_total(seed, rounds, experts):
    rng = np.random.default_rng(seed)
    advice, y = rng.random((N, 4)), rng.integers(2, size=N)
    first, second = vj.Experts(loss="log"), vj.Experts(loss="log")
    total = first.run(advice, y).total
    assert second.run(advice[rounds][:, experts], y[rounds]).total == pytest.approx(total)
    assert_allclose(second.weights, first.weights[experts], rtol=1e-9)


@pytest.mark.slow
@quick
@given(seeds, st.sampled_from([16, 17]))
def test_the_length_of_a_block_changes_no_gaussian(seed, length):
    """The rows leave a short last block of 16 and none of 17. By default they are taken whole."""
    rng, n = np.random.default_rng(seed), 1088 + 5 * (length == 16)
    data = take(work.rows(n), rng.permutation(n))
    calls = vj.laplace.fit, vj.laplace.limit
    whole = [call(work.regression, data, loss="crps") for call in calls]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "BLOCK", length * 8 * 128)
        cut = [call(work.regression, data, loss="crps") for call in calls]
    assert whole[0]._target.layout is None and cut[0]._target.layout.length == length
    for first, second in zip(whole, cut, strict=True):
        assert second.eta == pytest.approx(first.eta, rel=LOCATED)
        assert_same_gaussian(second.mean, second.cov, first)
    assert cut[0].log_normalizer == pytest.approx(whole[0].log_normalizer, abs=LOCATED * n)


@pytest.mark.slow
@quick
@given(seeds, st.integers(1, N - 1))
def test_rows_predicted_in_pieces_get_the_same_forecasts(seed, cut):
    post, new = vj.laplace.fit(NORMAL, table(0)), table(seed)
    whole = post.predict(new).interval(0.9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BUDGET", 8 * 4096 * 4)
        parts = [post.predict(take(new, r)).interval(0.9) for r in np.split(np.arange(N), [cut])]
    assert_allclose(np.concatenate(parts), whole, atol=1e-9)


def converted(data, scales, shifts):
    """Each origin is given in the old units."""
    return {k: a * (data[k] + b) for k, a, b in zip("xwy", scales, shifts, strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "power"), [("log", 0), ("crps", 1)])
@quick
@given(seeds, st.tuples(units, units, units), st.tuples(origins, origins, origins))
def test_units_and_origins_change_no_forecast(loss, power, seed, scales, shifts):
    """CRPS has the units of y, so the calibrated eta has their inverse."""
    data, new = table(seed), table(seed + 1)
    moved, moved_new = converted(data, scales, shifts), converted(new, scales, shifts)
    fitted, refitted = (vj.erm(NORMAL, rows, loss=loss, seed=0) for rows in (data, moved))
    back = refitted.predict(moved_new).interval(0.9) / scales[2] - shifts[2]
    assert_allclose(back, fitted.predict(new).interval(0.9), atol=LOCATED)

    first, second = (
        vj.fit(NORMAL, rows, loss=loss, seed=k) for k, rows in enumerate([data, moved])
    )
    assert second.eta * scales[2] ** power == pytest.approx(first.eta, rel=10 * LOCATED)

    def forecasts(post, rows, scale, shift):
        X = np.column_stack([np.ones(N), rows["x"], rows["w"]])[:3]
        means, sigma = post.draws["beta"] @ X.T / scale - shift, post.draws["sigma"] / scale
        return np.dstack([means, sigma])

    a, b = forecasts(first, new, 1, 0), forecasts(second, moved_new, scales[2], shifts[2])
    ess, centre = min(least_ess(first), least_ess(second)), a.mean(axis=(0, 1))
    assert_same_mean(a, b, ess)
    assert_same_mean(abs(a - centre), abs(b - centre), ess)


@quick
@given(seeds, st.tuples(units, units), st.tuples(origins, origins))
def test_the_units_of_columns_change_no_normaliser(seed, scales, shifts):
    data = votes(seed)
    first = vj.laplace.fit(LOGISTIC, data)
    second = vj.laplace.fit(LOGISTIC, converted(data, (*scales, 1), (*shifts, 0)))
    back = np.diag([1, *scales])
    back[0, 1:] = np.multiply(scales, shifts)
    assert second.log_normalizer == pytest.approx(first.log_normalizer, abs=LOCATED)
    assert_same_gaussian(back @ second.mean, back @ second.cov @ back.T, first)


def rescaled(factor):
    return lambda distribution, y: factor * vj.scores.crps(distribution, y)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e-6, 1e6])  # Each is a constant of the compiled program.
@quick
@given(seeds, etas)
def test_only_the_product_of_eta_and_the_loss_matters(factor, seed, eta):
    rng, n = np.random.default_rng(seed), 101
    data = take(work.rows(n), rng.integers(n, size=N))
    plain, scaled = {"loss": "crps", "eta": eta}, {"loss": rescaled(factor), "eta": eta / factor}
    point = {"beta": rng.standard_normal(2)}
    a, b = (vj.potential(work.regression, data, **o).potential_fn(point) for o in (plain, scaled))
    assert_allclose(b, a, rtol=N * np.finfo(np.float32).eps)
    for call in vj.laplace.limit, vj.laplace.fit:
        first, second = (call(work.regression, data, **options) for options in (plain, scaled))
        assert_same_gaussian(second.mean, second.cov, first)
    assert second.log_normalizer == pytest.approx(first.log_normalizer, abs=LOCATED)


@quick
@given(seeds, etas, units)
def test_hedge_sees_only_the_product_of_eta_and_the_loss(seed, eta, factor):
    rng = np.random.default_rng(seed)
    advice, y = rng.random((N, 4)), rng.random(N)
    first = vj.Experts(loss="absolute", rule="hedge", eta=eta).run(advice, y)
    scaled = vj.Experts(loss=lambda u, y: factor * abs(u - y), rule="hedge", eta=eta / factor)
    second = scaled.run(advice, y)
    assert_allclose(second.weights, first.weights, rtol=1e-9)
    assert_allclose(second.losses / factor, first.losses, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@quick
@given(seeds, st.permutations("xwy"))
def test_a_frame_gives_the_draws_and_forecasts_of_its_arrays(frame, seed, columns):
    def framed(data):
        return frame({name: data[name] for name in columns} | {"unused": ["?"] * N})

    data, new = votes(seed), votes(seed + 1)
    first, second = (vj.fit(LOGISTIC, rows, seed=seed) for rows in (data, framed(data)))
    assert_array_equal(second.draws["beta"], first.draws["beta"])
    assert second.log_normalizer == first.log_normalizer
    assert_array_equal(
        second.predict(framed(new)).score(framed(new)["y"], "brier"),
        first.predict(new).score(new["y"], "brier"),
    )
