"""The short ways of prediction: NumPy's kernels and programs, and models that are traced once."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from test_mixture_exact import Arrays, normal_pairs

import vovkjax as vj
from vovkjax.results.mixture import blocks
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.target.building import build
from vovkjax.target.devices import precision
from vovkjax.target.eager import eager
from vovkjax.target.forecast import Forecasts
from vovkjax.target.programs import Program

RNG = np.random.default_rng(3)
T = RNG.normal(size=5) + 0.4 * RNG.normal(size=(300, 5))
POSITIVE = RNG.lognormal(0.5, 0.2, size=(300, 5))
W = RNG.dirichlet(np.ones(300))
X = RNG.normal(size=(600, 3))
Z = np.array([0.5, -0.3, 0.2, 0.1]) + 0.1 * RNG.normal(size=(400, 4))


def predictor(model, z=Z, **columns):
    data = {"X": X[:20], "y": np.ones(20)} | columns
    return Predictor(build(vj.Model(model).bind(data), "squared_error", 1.0), z)


def regression(forecast):
    def model(X, y=None):
        beta = numpyro.sample("beta", dist.Normal().expand([3]).to_event(1))
        numpyro.sample("y", forecast(X @ beta, numpyro.sample("s", dist.Exponential())), obs=y)

    return model


@pytest.mark.parametrize("by_row", [False, True])
def test_normals_on_a_grid(by_row):
    loc, scale = 6 * T, POSITIVE if by_row else POSITIVE[:, 0]
    forecast, y = Predictive(Arrays(dist.Normal, (loc, scale)), weights=W), np.arange(5.0)
    assert forecast._blocks.first.host.grid.masses.shape[1] > 40  # more than one run of nodes
    scale = np.broadcast_to(scale.reshape(300, -1), loc.shape)
    crps, square = np.transpose([normal_pairs(W, loc[:, i], scale[:, i], y[i]) for i in range(5)])
    parts = stats.norm(loc, scale)
    np.testing.assert_allclose(forecast.score(y, "crps"), crps, rtol=1e-10)
    np.testing.assert_allclose(
        forecast.score(y, "brier") + W @ parts.pdf(y), square / 2, rtol=1e-10
    )
    for q in (0.001, 0.4, 0.999):
        np.testing.assert_allclose(W @ parts.cdf(forecast.quantile(q)), q, atol=1e-10)


COUNTS = {
    "poisson": (dist.Poisson, (np.exp(T + 3),), stats.poisson(np.exp(T + 3))),
    "geometric": (dist.GeometricLogits, (T,), stats.geom(special.expit(T), -1)),
    **{
        name: (
            dist.NegativeBinomial2,
            (np.exp(T + 1), r.squeeze()),
            stats.nbinom(r, r / (r + np.exp(T + 1))),
        )
        for name, r in {"shared": POSITIVE[:, :1], "by row": POSITIVE}.items()
    },
}


@pytest.mark.parametrize("name", COUNTS)
def test_listed_counts(name):
    make, parameters, parts = COUNTS[name]
    forecast, y = Predictive(Arrays(make, parameters), weights=W), np.array([0, 3, 8, 16, 200])
    k = np.arange(1200)[:, None]
    pmf = W @ parts.pmf(k[..., None])
    np.testing.assert_allclose(forecast.cdf(y - 0.5), W @ parts.cdf(y - 1), atol=1e-11)
    expected = [(pmf.cumsum(0) < q).sum(0) for q in (0.05, 0.95)]
    np.testing.assert_array_equal(forecast.interval(0.9).T, expected)
    np.testing.assert_allclose(forecast.log_prob(y), np.log(W @ parts.pmf(y)), rtol=1e-11)
    np.testing.assert_allclose(forecast.variance, (k**2 * pmf).sum(0) - (k * pmf).sum(0) ** 2)
    crps = ((pmf.cumsum(0) - (k >= y)) ** 2).sum(0)
    np.testing.assert_allclose(forecast.score(y, "crps"), crps, rtol=1e-10)
    below = (forecast.sample(20_000, 0) <= 2).mean(axis=1)
    np.testing.assert_allclose(below, W @ parts.cdf(2), atol=0.02)


def test_samples_of_classes():
    forecast = Predictive(Arrays(dist.CategoricalLogits, (np.stack([T, -T, 0 * T], -1),)))
    shares = (forecast.sample(20_000, 0)[..., None] == np.arange(3)).mean(axis=1)
    np.testing.assert_allclose(shares, forecast.prob, atol=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: jnp.einsum("ijk,lk->lji", a, b),
        lambda a, b: jnp.einsum("ijk,jk->ji", a, b),
        lambda a, b: (a[0, 0] @ b[1], b @ a[1, 2], a[:, ::2, 1:] ** 2),
        lambda a, b: jnp.pad(jax.nn.softplus(a).sum(1), ((1, 0), (0, 2)), constant_values=3),
        lambda a, b: jnp.concatenate([jnp.where(b > 0, b, jnp.arange(4)), jax.nn.softmax(a[0])]),
    ],
)
def test_programs_in_numpy(function):
    a, b = RNG.normal(size=(5, 3, 4)), RNG.normal(size=(3, 4))
    with precision(np.float64):
        found, expected = eager(Program(function, a, b))(a, b), jax.jit(function)(a, b)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-12, strict=True), found, expected)


@pytest.mark.parametrize("link", [lambda t: t + 1, jnp.tanh, jnp.arctan])
@pytest.mark.parametrize("by_row", [False, True])
def test_moments_of_linear_and_other_forecasts(link, by_row):
    def forecast(t, s):
        return dist.Normal(link(t), s * jnp.exp(t) if by_row else s)

    found, t = predictor(regression(forecast)).predict({"X": X}), Z[:, :3] @ X.T
    with precision(np.float64):
        loc, noise = np.asarray(link(t)), np.exp(2 * Z[:, 3:] + 2 * t * by_row).mean(0)
    np.testing.assert_allclose(found.mean, loc.mean(0), atol=1e-13)
    np.testing.assert_allclose(found.variance, loc.var(0) + noise, rtol=1e-12)
    np.testing.assert_allclose(found.score(1, "squared_error"), (loc.mean(0) - 1) ** 2 / 2)


def test_a_changed_global_never_reaches_a_forecast():
    shift, calls = [0.0], []

    def forecast(t, s):
        calls.append(1)
        return dist.Poisson(jnp.exp(t + shift[0]))

    fitted = predictor(regression(forecast))
    before, pending = fitted.predict({"X": X[:1]}).mean, fitted.predict({"X": X})
    shift[0], traced = 5.0, len(calls)
    np.testing.assert_array_equal(fitted.predict({"X": X[:1]}).mean, before)
    assert len(calls) == traced
    with pytest.raises(vj.ModelError, match="has changed"):
        _ = pending.mean
    assert "Poisson" in pending._repr_html_()
    shift[0] = 0.0
    np.testing.assert_allclose(pending.mean, np.exp(Z[:, :3] @ X.T).mean(0))


def test_many_blocks(monkeypatch):
    fitted = predictor(regression(lambda t, s: dist.Normal(t, 1e-9 + 0 * s)))
    draws = fitted.predict({"X": X}).sample(100, 1)
    used = np.linalg.lstsq(X, draws)[0].T  # All rows of a column share one draw.
    assert np.abs(used[:, None] - Z[:, :3]).max(axis=2).min(axis=1).max() < 1e-8
    monkeypatch.setattr(blocks, "BUDGET", 2**16)
    np.testing.assert_allclose(fitted.predict({"X": X}).sample(100, 1), draws, atol=1e-14)
    loc = np.zeros((300, 200))
    loc[7, [90, 95, 150]] = np.nan
    with pytest.raises(vj.ModelError, match="row 90"):
        Predictive(Arrays(dist.Normal, (loc, np.ones(300)))).log_prob(0)


def test_a_million_rows_are_shown_at_once_and_not_sampled_without_end():
    class Spy(Arrays):
        def block(self, index):
            assert index.max() < 4
            return super().block(index)

    parts = Spy(dist.BernoulliLogits, (np.broadcast_to(0.0, (10, 10**6)),), site="<b>")
    forecast = Predictive(parts, classes=["<i>", "&"])
    page = forecast._repr_html_()
    assert "<b>" not in page and "<i>" not in page and "P(&lt;i&gt;)" in page and "0.5" in page
    assert repr(forecast).endswith("family=BernoulliLogits, rows=1000000, draws=10)")
    with pytest.raises(ValueError, match="1,000,000 samples would take 7.45e.03 GiB"):
        forecast.sample(10**6)


def test_blocks_make_room_for_a_hidden_layer_and_for_wide_rows(monkeypatch):
    lengths, block = [], Forecasts.block
    monkeypatch.setattr(Forecasts, "block", lambda f, i: lengths.append(len(i)) or block(f, i))
    monkeypatch.setattr(blocks, "BUDGET", 2**20)

    @jax.jit
    def network(t):
        return jnp.tanh(t[:, None] + np.linspace(-1, 1, 40)).sum(axis=1)

    predictor(regression(lambda t, s: dist.Normal(network(t), s))).predict({"X": X}).log_prob(0)
    assert 2**19 < 8 * len(Z) * 40 * max(lengths) <= 2**20

    def wide(X, y=None):
        regression(dist.Normal)(X[:, :3], y)

    rows = np.tile(X, 1000)
    found = predictor(wide, X=rows[:20]).predict({"X": rows}).mean
    np.testing.assert_allclose(found, X @ Z[:, :3].mean(0), atol=1e-14)
    assert rows[: max(lengths)].nbytes <= 2**20


def test_a_global_array_changed_in_place_never_reaches_a_forecast():
    factors = np.array([1.0, 2.0, 3.0])
    fitted = predictor(regression(lambda t, s: dist.Normal(t * (s * factors).sum(), s)))
    before = fitted.predict({"X": X[:3]}).mean
    factors *= 10
    np.testing.assert_array_equal(fitted.predict({"X": X[:3]}).mean, before)


def test_rows_that_share_a_mean_and_differ_in_scale():
    forecast = predictor(regression(lambda t, s: dist.Normal(s, jnp.exp(t)))).predict({"X": X[:3]})
    parts = stats.norm(np.exp(Z[:, 3:]), np.exp(Z[:, :3] @ X[:3].T))
    np.testing.assert_allclose(forecast.variance, parts.var().mean(0) + np.exp(Z[:, 3]).var())
    np.testing.assert_allclose(parts.cdf(forecast.quantile(1e-4)).mean(0), 1e-4, rtol=1e-6)


def test_counts_whose_draws_disagree_by_orders_of_magnitude():
    rates = np.exp(np.random.default_rng(0).normal([1, 2, 11], [0.1, 7, 2], (3000, 3)))
    forecast, parts = Predictive(Arrays(dist.Poisson, (rates,))), stats.poisson(rates)
    y = np.array([3, 3, 1e5])
    np.testing.assert_allclose(forecast.cdf(y), parts.cdf(y).mean(0), rtol=1e-8)
    for q in (0.0105, 0.5005, 0.9905):
        found = forecast.quantile(q)
        assert np.all(parts.cdf(found).mean(0) > q - 1e-9)
        assert np.all(parts.cdf(found - 1).mean(0) < q + 1e-9)
    with pytest.raises(vj.ModelError, match="row 1 spreads over too many counts"):
        forecast.score(y, "crps")
