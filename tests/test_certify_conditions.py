"""What a certificate refuses, the range that it assumes, and the constant shown beside it."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import optimize, special, stats

import vovkjax as vj
from vovkjax.estimators.baseline import baseline_risk
from vovkjax.estimators.certify_conditions import examine, mixture_factor, row_range
from vovkjax.scores import clipped, density_power, pinball
from vovkjax.target.building import build

RNG = np.random.default_rng(0)
N = 60
X = RNG.normal(size=N)
DATA = {
    "x": X,
    "y": (X + RNG.normal(size=N) > 0.5).astype(int),
    "v": 3 + X + RNG.normal(size=N),
    "k": RNG.choice(3, N, p=[0.2, 0.5, 0.3]),
    "w": RNG.uniform(1, 2, N),
    "g": np.arange(N) % 20,
}


def slope(prior=None):
    return numpyro.sample("b", prior or dist.Normal())


def observe(t, y):
    numpyro.sample("y", dist.Bernoulli(logits=t), obs=y)


def plain(x, y):
    observe(slope() * x, y)


def with_factor(x, y):
    numpyro.factor("shrink", -((b := slope()) ** 4))
    observe(b * x, y)


def flat(x, y):
    observe(slope(dist.ImproperUniform(dist.constraints.unit_interval, (), ())) * x, y)


def powered(x, y):
    with handlers.scale(scale=2.0):
        plain(x, y)


def peeking(x, y):
    observe(slope(dist.Normal(0, 1 / x.std())) * x, y)


def centring(x, y):
    observe(slope() * (x - x.mean()), y)


def weighted(x, y, w):
    b = slope()
    with handlers.scale(scale=w):
        observe(b * x, y)


def self_weighted(x, y):
    b = slope()
    with handlers.scale(scale=jnp.exp(b)):
        observe(b * x, y)


def effects(g, y):
    observe(slope(dist.Normal().expand([20]))[g], y)


def stating(x, y):
    vj.incur("miss", 3 * jnp.tanh(slope() * x - y) ** 2)


def normal(x, v):
    sd = numpyro.sample("sd", dist.LogNormal())
    numpyro.sample("v", dist.Normal(slope() * x, sd), obs=v)


def point(x, v):
    numpyro.sample("v", dist.Delta(slope() * x), obs=v)


def classes(x, k):
    numpyro.sample(
        "k", dist.Categorical(logits=x[:, None] * slope(dist.Normal().expand([3]))), obs=k
    )


def counts(x, k):
    numpyro.sample("k", dist.Poisson(jnp.exp(slope() * x)), obs=k)


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (plain, "log", r"bounded loss.*'y'.*scores\.clipped"),
        (plain, lambda d, y: d.probs * y, "no known bound"),
        (normal, clipped("log", -np.inf, 3), "finite ends"),
        (plain, clipped("brier", 2, 3), "nothing to certify"),
        (stating, "brier", "'miss'.*loss_range"),
        (weighted, "brier", "scale of site 'y' varies"),
        (self_weighted, "brier", "scale of site 'y' varies"),
        (vj.Model(with_factor, factors="prior"), "brier", "'shrink' multiplies"),
        (flat, "brier", "'b' is improper"),
        (powered, "brier", "'b' to a power"),
        (peeking, "brier", "rows that do not interact"),
        (centring, "brier", "depends on other rows"),
        (vj.Model(effects, groups="g"), "brier", "'g' gives each unit an effect"),
        (vj.glm("y ~ x", "logistic"), "brier", "default prior.*prior="),
        (vj.glm("y ~ scale(x)", "logistic", prior=dist.Normal()), "brier", r"fits scale\(x\)"),
    ],
)
def test_what_would_void_the_theorem_is_refused(model, loss, message):
    with pytest.raises(vj.ModelError, match=message):
        vj.certify(model, DATA, loss=loss, seed=0)


@pytest.mark.parametrize(
    "options",
    [
        *({"etas": etas} for etas in ([], 0, [1, -1], [np.inf], [np.nan], "one", [[1, 2]])),
        *({"delta": delta} for delta in (0, 1, None)),
        *({"learn_prior": share} for share in (0, 1, True)),
        *({"loss_range": ends} for ends in (1, (1, 0), (0, np.inf), (0, 1, 2))),
        {"particles": 1},
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vj.certify(plain, DATA, loss="brier", **options)


def test_a_stated_range_is_used_and_checked():
    with pytest.raises(vj.ModelError, match=r"Row \d+ has the loss .* outside the range \[0, 1\]"):
        vj.certify(stating, DATA, loss="log", loss_range=(0, 1), seed=0)
    cert = vj.certify(stating, DATA, loss="log", loss_range=(0, 3), seed=0)
    losses = 3 * np.tanh(cert.draws["b"][:, None] * X - DATA["y"]) ** 2
    assert cert.empirical_risk == pytest.approx(losses.mean())
    assert cert.empirical_risk < cert.risk_bound < 3
    assert cert.baseline_risk is cert.mixture_risk_bound is None
    assert "not certified" in cert._repr_html_()


@pytest.mark.slow
def test_the_fewest_rows():
    one, two = ({name: column[:n] for name, column in DATA.items()} for n in (1, 2))
    assert vj.certify(plain, one, loss="brier", seed=0).risk_bound > 0.95
    assert vj.certify(plain, two, loss="brier", learn_prior=0.5, seed=0).risk_bound > 0.95
    with pytest.raises(vj.DataError, match="leaves 0 for the prior"):
        vj.certify(plain, two, loss="brier", learn_prior=0.1)


@pytest.mark.slow
def test_a_loss_of_nan_is_an_error():
    def undefined(x, y):
        observe(jnp.log(slope()) * x, y)

    with pytest.raises(vj.ModelError, match="site 'y' is NaN"):
        vj.certify(undefined, DATA, loss="brier", seed=0)


def examined(model, loss, data=DATA):
    target = build(vj.Model(model).bind(data), loss, 1.0)
    return target, examine(target, np.random.default_rng(0))


def several(x, y, pair, seen):
    b = slope()
    with handlers.scale(scale=0.5):
        observe(b * x, y)
    with handlers.scale(scale=np.array([1.0, 2.0])), handlers.mask(mask=seen):
        numpyro.sample("pair", dist.Delta(b * x[:, None] * jnp.ones(2)), obs=pair)


@pytest.mark.slow
def test_sites_scales_and_masks_make_the_range():
    seen = np.c_[DATA["k"] > 0, DATA["k"] < 2]
    pair = np.where(seen, np.c_[DATA["v"], -DATA["v"]], np.nan)
    loss = {"y": "brier", "pair": clipped("absolute", 1, 4)}
    cert = vj.certify(several, DATA | {"pair": pair, "seen": seen}, loss=loss, seed=0)
    assert cert.loss_range == (0, 0.5 + 3 * 4)

    def misses(u):
        return np.nan_to_num(np.clip(abs(u - pair), 1, 4)) * [1, 2]

    t = cert.draws["b"][:, None] * X
    total = 0.5 * (special.expit(t) - DATA["y"]) ** 2 + misses(t[..., None]).sum(axis=-1)
    assert cert.empirical_risk == pytest.approx(total.mean())
    least = misses(np.linspace(-6, 6, 2401)[:, None, None]).mean(axis=1).min(axis=0).sum()
    assert cert.baseline_risk == pytest.approx(0.5 * DATA["y"].var() + least, rel=2e-3)


@pytest.mark.parametrize(
    ("model", "loss", "factor", "ends"),
    [
        (plain, "brier", 1, (0, 1)),
        (plain, "squared_error", 1, (0, 0.5)),
        (plain, clipped("brier", 0.1, 1), 1, (0.1, 1)),
        (plain, clipped("brier", 0, 0.5), None, (0, 0.5)),
        (plain, density_power(0.5), 1, (2 / 3 - 2, 2 / 3)),
        (plain, density_power(2), None, (1 / 3 - 1 / 2, 1 / 3)),
        (plain, "spherical", None, (0, 1)),
        (plain, pinball(0.2), None, (0, 0.8)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_mixture_is_covered_only_under_a_convex_loss(model, loss, factor, ends):
    target, sites = examined(model, loss)
    found, why_not = mixture_factor(target, sites)
    assert found == factor
    assert (why_not is None) == (factor is not None)
    assert row_range(target, sites) == pytest.approx(ends)


def test_the_mixture_is_not_covered_where_the_parameters_weigh_the_loss():
    assert mixture_factor(*examined(weighted, "brier")) == (1, None)
    assert "depends on the parameters" in mixture_factor(*examined(self_weighted, "brier"))[1]


def least(function, start):
    return optimize.minimize(function, start, method="Powell", tol=1e-10).fun


FREQUENCIES = np.bincount(DATA["k"]) / N


@pytest.mark.parametrize(
    ("model", "loss", "expected"),
    [
        (classes, "brier", (1 - FREQUENCIES @ FREQUENCIES) / 2),
        (
            classes,
            "hellinger",
            least(lambda t: FREQUENCIES @ (1 - special.softmax(t) ** 0.5) ** 2, np.zeros(3)),
        ),
        (point, clipped("squared_error", 0, 50), DATA["v"].var() / 2),
        (normal, clipped("log", -9, 50), stats.norm(0, DATA["v"].std()).entropy()),
        (counts, clipped("log", 0, 50), -stats.poisson.logpmf(DATA["k"], DATA["k"].mean()).mean()),
        (counts, "zero_one", 1 - FREQUENCIES.max()),
    ],
    ids=["brier", "hellinger", "point", "normal", "poisson", "mode"],
)
def test_the_best_constant(model, loss, expected):
    target = build(vj.Model(model).bind(DATA), loss, 1.0)
    z = np.random.default_rng(0).normal(size=(6, target.dim))
    assert baseline_risk(target, z, np.full(N, 1 / N)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_votes_among_labels_and_among_counts():
    data = DATA | {"label": np.array(["a", "b", "c"])[DATA["k"]]}
    model = vj.glm("label ~ x + C(y)", "categorical", prior=dist.Normal())
    cert = vj.certify(model, data, loss="zero_one", seed=0)
    forecast = cert.predict(data)
    assert forecast.classes.tolist() == ["a", "b", "c"]
    assert 1 - forecast.prob[np.arange(N), DATA["k"]].mean() == pytest.approx(cert.empirical_risk)
    assert forecast.score(data["label"], "zero_one").mean() <= 2 * cert.empirical_risk

    cert = vj.certify(counts, DATA, loss="zero_one", seed=0)
    vote = stats.mode(np.floor(np.exp(cert.draws["b"][:, None] * X))).mode
    np.testing.assert_array_equal(
        cert.predict(DATA).score(DATA["k"], "zero_one"), vote != DATA["k"]
    )


@pytest.mark.slow
def test_a_loss_or_prior_that_looks_at_other_rows_is_refused():
    def trimmed(distribution, y):
        losses = vj.scores.brier(distribution, y)
        return jnp.where(losses > jnp.median(losses), 0, losses)

    def signed(x, y):
        observe(numpyro.sample("b", dist.Normal(jnp.sign(jnp.sum(x * (y - 0.5))))) * x, y)

    model = vj.glm("y ~ x", "logistic", prior=dist.Normal())
    with pytest.raises(vj.ModelError, match="depends on other rows"):
        vj.certify(model, DATA, loss=clipped(trimmed, 0, 1))
    with pytest.raises(vj.ModelError, match="prior depends on the rows"):
        vj.certify(signed, {"x": np.abs(X), "y": np.ones(len(X), int)}, loss="brier")
    dummies = vj.glm("y ~ C(g)", "logistic", prior=dist.Normal(), groups="g")
    with pytest.raises(vj.ModelError, match="an effect of its own"):
        vj.certify(dummies, DATA | {"g": np.arange(len(X)) % 8}, loss="brier")


@pytest.mark.slow
def test_masked_rows_do_not_dilute_the_risk():
    def model(x, seen, y):
        b = numpyro.sample("b", dist.Normal())
        with handlers.mask(mask=seen):
            observe(b * x, y)

    rng = np.random.default_rng(0)
    data = {
        "x": rng.normal(size=500),
        "y": rng.integers(2, size=500),
        "seen": np.arange(500) >= 400,
    }
    cert = vj.certify(model, data, loss="zero_one", learn_prior=0.5, seed=0)
    assert cert.n == 50 and cert.prior_rows.min() >= 400
    assert cert.risk_bound > 0.5 and "400 masked rows" in cert.statement
