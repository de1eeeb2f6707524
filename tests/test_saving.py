"""A loaded posterior is the one that was saved, and only the right model loads it."""

import datetime as dt
import re
import tracemalloc
from functools import partial
from pathlib import Path

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from streams import FEW, conjugate, normal_rows, part, regression
from truth import SIGMAS

import vovkjax as vj
from vovkjax.results.storage import archive, problem

DATA = normal_rows(60)
fit = partial(vj.fit, ess=200, seed=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "résultat 1.nc"


@pytest.fixture(scope="module")
def plain():
    return fit(regression, DATA)


def assert_same_posterior(a, b):
    assert list(a.draws) == list(b.draws) and repr(a) == repr(b)
    for site, draws in a.draws.items():
        np.testing.assert_array_equal(b.draws[site], draws, strict=True)
    np.testing.assert_array_equal(b._sample.z, a._sample.z, strict=True)
    assert (a.eta, a.diagnostics) == (b.eta, b.diagnostics)


def test_a_posterior_is_whole(plain, path):
    plain.save(str(path))
    loaded = vj.load(path, regression)
    assert_same_posterior(plain, loaded)
    log_z = conjugate(DATA)[2]
    assert loaded.log_normalizer == pytest.approx(log_z, abs=SIGMAS * loaded.log_normalizer_se)
    pd.testing.assert_frame_equal(loaded.summary(), plain.summary())
    np.testing.assert_array_equal(loaded.predict(DATA).mean, plain.predict(DATA).mean)
    for against in ("limit", "laplace"):
        a, b = (vj.laplace.check(post, against=against) for post in (plain, loaded))
        assert a.verdict == b.verdict and b.tv == pytest.approx(a.tv, abs=SIGMAS * a.tv_se)
    assert loaded.to_arviz().posterior.equals(plain.to_arviz().posterior)
    np.testing.assert_allclose(vj.combine([plain, loaded]).weights, 0.5, atol=0.02)
    learner = vj.Aggregator(loaded, particles=FEW, seed=0)
    assert learner.log_normalizer == pytest.approx(loaded.log_normalizer)

    loaded.save(path)
    again = vj.load(path, regression)
    assert again.log_normalizer == loaded.log_normalizer
    assert again.log_normalizer_se == loaded.log_normalizer_se
    pd.testing.assert_frame_equal(again.summary(), loaded.summary(), check_exact=True)


@pytest.mark.slow
def test_a_calibrated_formula(path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(50, 9, 200), "u v": rng.random(200)})
    frame["who"], frame["kind"] = np.arange(200) // 2, rng.choice(["é", "a/b", ""], 200)
    frame["vote"] = np.where(rng.logistic(size=200) < (frame.x - 50) / 9, "yes", "no")
    formula = "vote ~ scale(x) + bs(`u v`, df=3) + kind"
    model = partial(vj.glm, family="logistic", offset="x / 100", groups="who")
    post = fit(model(formula), frame, eta="sandwich")
    new = frame[:5].copy()
    frame.loc[:, "x"] = 0.0  # The posterior does not follow its user's frame.
    post.save(path)
    loaded = vj.load(path, model(formula.replace(" + ", "+")))
    assert_same_posterior(post, loaded)
    np.testing.assert_array_equal(loaded.predict(new).prob, post.predict(new).prob)
    assert list(loaded.predict(new).classes) == ["no", "yes"]
    pd.testing.assert_frame_equal(loaded.calibration.curve, post.calibration.curve)
    assert repr(loaded.calibration) == repr(post.calibration)
    pd.testing.assert_frame_equal(loaded.summary(), post.summary(), rtol=1e-4)
    for wrong, cause in [
        (model("vote ~ x"), "formula option is 'vote ~ x'"),
        (model(formula, groups=None), "groups option is None, and was 'who'"),
        (model(formula, offset="x"), "offset option"),
        (model(formula, family="point"), "family option"),
        (model(formula, prior=dist.Normal()), "prior of site 'beta'"),
        (regression, "the model is the function regression"),
        (None, r"passed again.*vj.glm\('vote ~ scale"),
    ]:
        with pytest.raises(vj.ModelError, match=cause):
            vj.load(path, wrong)


_t = np.arange(24)
COLUMNS = {
    "x": np.cos(_t),
    "n": _t % 5,
    "on": _t % 2 == 0,
    "a/b é.c": np.sin(_t),
    "axis0_24": 1.0 * _t,
    "text": np.array(["", "é", "a/b", "c d"], object)[_t % 4],
    "day": np.array([dt.date(2020, 1, 1 + k % 3) for k in _t]),
    "time": pd.to_datetime(_t % 3, unit="D"),
    "zoned": pd.to_datetime(_t % 3, unit="D", utc=True).tz_convert("Europe/Paris"),
    "band": pd.cut(_t, 3),
    "size": pd.Categorical.from_codes(_t % 2, ["small", "large", "unseen"], ordered=True),
}


@pytest.mark.parametrize(
    ("formula", "family", "data"),
    [
        ("x ~ n + on + `a/b é.c` + axis0_24", "normal", pd.DataFrame(COLUMNS)),
        ("on ~ C(n) + text + C(day) + C(time) + C(zoned) + band + size", "logistic", COLUMNS),
        ("text ~ x * C(on) + I(x**2) + poly(n, 2) + C(size, contr.sum)", "categorical", COLUMNS),
        ("day ~ on * x + C(n > 2)", "categorical", COLUMNS),
        ("band ~ x", "categorical", COLUMNS),
        ("np.log1p(n) ~ .", "point", {k: COLUMNS[k] for k in ("x", "text", "n", "on")}),
        ("n ~ M + center(x)", "poisson", COLUMNS | {"M": np.c_[_t, _t**2]}),
        (
            "n ~ text + scale(x)",
            "poisson",
            pl.DataFrame({k: COLUMNS[k] for k in ("x", "n", "text")}),
        ),
    ],
)
def test_a_formula_makes_the_same_rows_from_its_file(formula, family, data, path):
    model = vj.glm(formula, family)
    bound = model.bind(data)
    archive.write(path, "problem", problem.record(bound, bound.rows))
    contents = archive.read(path)[1]
    again, rows = problem.rejoin(contents, model)
    assert all(len(later) == 0 for later in contents["rows"].values())
    assert repr(again.labels) == repr(bound.labels) and repr(again.classes) == repr(bound.classes)
    for name, column in {**bound.rows, **bound.constants}.items():
        np.testing.assert_array_equal({**rows, **again.constants}[name], column, strict=True)
    for name, column in again.encode(data, rows)[0].items():
        np.testing.assert_allclose(column, bound.rows[name], atol=1e-12)


def test_a_formula_holds_and_writes_its_numbers_once(path):
    X = np.random.default_rng(0).standard_normal((20, 50_000))
    data, model = {f"x{j}": x for j, x in enumerate(X)}, vj.glm("x0 ~ .", "normal")
    model.bind(part(data, 0, 30))
    tracemalloc.start()
    try:
        bound = model.bind(data)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    archive.write(path, "problem", problem.record(bound, bound.rows))
    assert held < 1.1 * X.nbytes and path.stat().st_size < 1.01 * X.nbytes


def schools(school, y, z, seen, shift, link, prior=2.0, name="chain", noise=1.0, double=2):
    tau = numpyro.sample("a/b é", dist.HalfNormal(prior))
    with numpyro.plate("draw", 3):
        effect = numpyro.sample(name, dist.Normal(shift[0], tau))
    numpyro.deterministic("", double * tau)
    numpyro.sample("y", dist.Normal(link(effect[school]), 3.0).mask(seen), obs=y)
    numpyro.sample("z/z", dist.Normal(effect[school], noise), obs=z)


def gentle(forecast, y):
    return 0.05 * (forecast.mean - y) ** 2


@pytest.mark.slow
def test_a_hierarchy_with_odd_names_and_two_losses(path):
    data = {"school": pd.Categorical(["é", "", "a/b"] * 3), "z": np.cos(_t[:9])}
    data |= {"y": np.r_[np.nan, _t[:8] / 8], "seen": _t[:9] > 0, "link": jnp.asarray}

    def model(shift=(0.5, 9.0), link=jnp.asarray, **changes):
        constants = {"shift": np.array(shift)} | ({"link": link} if link else {})
        return vj.Model(partial(schools, **changes), constants=constants)

    losses = {"y": vj.scores.clipped(vj.scores.density_power(0.5), -9, 9), "z/z": gentle}
    post = fit(model(link=None), data, loss=losses, eta=1.0)
    post.save(path)
    loaded = vj.load(path, model(), {"z/z": gentle})
    assert_same_posterior(post, loaded)
    assert post._sample.target.decentred == {"chain"}
    expected = post.predict(data, "y").mean
    np.testing.assert_array_equal(loaded.predict(data, "y").mean, expected)
    error = SIGMAS * np.hypot(post.log_normalizer_se, loaded.log_normalizer_se)
    assert loaded.log_normalizer == pytest.approx(post.log_normalizer, abs=error)
    for found in (az.from_netcdf(path), loaded.to_arviz()):
        np.testing.assert_array_equal(found.posterior["chain_"], post.draws["chain"])
        assert list(found.posterior["draw_"].values) == ["", "a/b", "é"]
        assert np.isnan(found.observed_data["y"][0])
    for wrong, loss, cause in [
        (model(), None, "loss of site 'z/z' was your own, gentle"),
        (model(), losses | {"y": "crps"}, r"'y' is crps, but clipped\(density_power\(0.5\)"),
        (model(), {"z/z": lambda d, y: 1.01 * gentle(d, y)}, "or the loss of site 'z/z'"),
        (model(link=None), losses, "data had 'link', a Python object"),
        (model(shift=(0.5, 8.0)), losses, "constant 'shift'"),
        (model(name="effect"), losses, "latent sites"),
        (model(double=3), losses, "deterministic site ''"),
        (model(noise=2.0), losses, "the likelihood of site 'z/z'"),
    ]:
        with pytest.raises(vj.ModelError, match=cause):
            vj.load(path, wrong, loss)


def test_another_model_is_refused(plain, path):
    def wide(X, y=None):
        regression(jnp.c_[X, X], y)

    def shifted(X, y=None):
        regression(X + 0.001, y)

    plain.save(path)
    for wrong, loss, cause in [
        (partial(regression, sd=3.001), None, "prior of site 'beta'"),
        (shifted, None, "likelihood of site 'y'"),
        (wide, None, r"shape \(4,\), and had \(2,\)"),
        (lambda X, w, y: None, None, "needs 'w'"),
        (lambda X: None, None, "takes the columns"),
        (lambda X, y: X @ y, None, "fails on the saved data"),
        (regression, "brier", "is brier, but log was saved"),
        (None, None, r"vj.load\(path, model\). It was the function regression"),
    ]:
        with pytest.raises(vj.ModelError, match=cause):
            vj.load(path, wrong, loss)


def test_a_posterior_is_saved_as_it_was_fitted(path):
    def model(X, y=None):
        regression(X, y, sd)

    sd = 3.0
    post = fit(model, DATA)
    sd = 1.0
    post.save(path)
    with pytest.raises(vj.ModelError, match="prior of site 'beta'"):
        vj.load(path, model)
    assert_same_posterior(post, vj.load(path, regression))


@pytest.mark.slow
def test_two_modes_keep_their_normaliser(path):
    def mirror(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("t", dist.Normal(0.5, 2)) ** 2, 1), obs=y)

    y, t = np.full(20, 4.0), np.linspace(-3, 3, 6001)
    fit(mirror, {"y": y}).save(path)
    loaded = vj.load(path, mirror)
    density = np.exp(-10 * (t**2 - 4) ** 2 - (t - 0.5) ** 2 / 8) / (2 * (2 * np.pi) ** 10.5)
    assert loaded.log_normalizer_se < 0.01
    expected = np.log(density.sum() / 1000)
    assert loaded.log_normalizer == pytest.approx(expected, abs=SIGMAS * loaded.log_normalizer_se)
    assert "tied minimisers" in " ".join(vj.laplace.check(loaded).reasons)


@pytest.mark.slow
def test_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/saving.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), found := {})
    assert_same_posterior(found["post"], found["again"])
    assert found["resumed"].ledger.total == found["learner"].ledger.total


def test_displays_escape_text_and_compile_nothing(plain, monkeypatch):
    both = vj.combine({"<b>": plain, "other": plain})
    chains = vj.combine({"<b>": vj.Markov(["<b>", "a"], 1), "c": vj.Markov(["<b>", "a"], 2)})
    chains.update(["a", "<b>"])
    experts = vj.Experts(loss="log")
    experts.update({"<b>": 0.2, "c": 0.6}, 1)
    found = vj.Calibration(0.5, "coverage", 0.95, np.ones(1), np.ones((1, 1)), ["<b>"], ("<b>",))
    monkeypatch.setattr(jax, "make_jaxpr", None)
    for shown in (both, chains, chains.parts[0], experts, found):
        assert "&lt;b&gt;" in shown._repr_html_() and "<b>" not in shown._repr_html_()
    assert "beta[1]" in plain._repr_html_() and ">0.75<" in experts._repr_html_()
    assert ">4,096<" in vj.Aggregator(regression)._repr_html_()
    assert ">mlpol<" in vj.Experts(loss="absolute")._repr_html_()
    chains.parts[0].update("a")
    assert "played 3, 2 rounds" in chains._repr_html_()
    for combination in (both, chains):
        with pytest.raises(TypeError, match=r"Save each of its \.parts"):
            combination.save("never.nc")
