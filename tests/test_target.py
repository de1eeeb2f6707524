"""The density that a model and a loss define, and its use by other samplers."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy
from scipy import stats
from truth import SIGMAS, assert_moments

import vovkjax as vj
from vovkjax.models.model import as_model
from vovkjax.target.building import build

Y = np.array([1.0, 2, 3])


def dynamic_support(y):
    top = numpyro.sample("top", dist.Exponential())
    inner = numpyro.sample("inner", dist.Uniform(0, top))
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(3)))
    numpyro.factor("tilt", -top)
    with numpyro.handlers.scale(scale=2.5), numpyro.handlers.mask(mask=y < 2.5):
        numpyro.sample("y", dist.Normal(inner, weights), obs=y)


def random_walk(y):
    def step(state, y):
        state = numpyro.sample("state", dist.Normal(state, numpyro.sample("sd", dist.LogNormal())))
        numpyro.sample("y", dist.Normal(state), obs=y)
        return state, None

    scan(step, numpyro.sample("start", dist.Normal()), y)


def hierarchy(y):
    tau = numpyro.sample("tau", dist.HalfNormal())
    with numpyro.plate("rows", 3):
        numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.StudentT(4, 1, tau))), obs=y)


def location(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)


@pytest.mark.parametrize("fn", [dynamic_support, random_walk, hierarchy])
def test_log_loss_gives_numpyro_s_potential(fn):
    with jax.enable_x64(True):
        ours = vj.potential(vj.Model(fn, factors="prior"), {"y": Y}, loss="log", eta=1)
        theirs = lambda params: potential_energy(fn, (jnp.asarray(Y),), {}, params)  # noqa: E731
        found, expected = (
            jax.jit(jax.value_and_grad(f))(ours.init_params) for f in (ours.potential_fn, theirs)
        )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), found, expected)


def test_latent_sites_inside_scan():
    def model(y):
        def step(state, y):
            state = numpyro.sample("state", dist.Normal(state))
            numpyro.sample("y", dist.Normal(state), obs=y)
            return state, None

        scan(step, 0.0, y)

    prior = np.minimum.outer(*[np.arange(1, 4)] * 2)
    cov = np.linalg.inv(np.linalg.inv(prior) + np.eye(3))
    assert_moments(vj.fit(model, {"y": Y}, seed=0), "state", cov @ Y, np.sqrt(np.diag(cov)))


@pytest.mark.parametrize(("factors", "precision"), [("prior", 1 + 4 + 1.5), ("loss", 1 + 2 + 1.5)])
def test_factors_are_tempered_only_as_losses(factors, precision):
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.factor("pull", -2 * mu**2)
        vj.incur("fit", (y - mu) ** 2 / 2)

    post = vj.fit(vj.Model(model, factors=factors), {"y": Y}, eta=0.5, seed=0)
    assert_moments(post, "mu", 3 / precision, precision**-0.5)


def test_each_site_takes_its_own_loss():
    def model(a=None, b=None):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("a", dist.Normal(mu, 2), obs=a)
        numpyro.sample("b", dist.Delta(mu), obs=b)

    data = {"a": Y, "b": -Y}
    post = vj.fit(model, data, loss={"a": "log", "b": "squared_error"}, eta=1, seed=0)
    assert_moments(post, "mu", (1.5 - 6) / 4.75, 4.75**-0.5)
    np.testing.assert_allclose(post.predict(data, site="a").variance, 4 + post.draws["mu"].var())
    with pytest.raises(vj.ModelError, match="which site"):
        post.predict(data)
    with pytest.raises(vj.ModelError, match="one loss for each"):
        vj.fit(model, data, loss={"a": "log"})


@pytest.mark.parametrize(
    ("forecast", "loss", "concave"),
    [
        (lambda b, x: dist.Bernoulli(logits=b * x + 1), "log", True),
        (lambda b, x: dist.Poisson(x * jnp.exp(b)), "log", True),
        (lambda b, x: dist.Delta(b / x), "absolute", True),
        (lambda b, x: dist.Bernoulli(logits=b * x), "brier", False),
        (lambda b, x: dist.Normal(b * b * x), "log", False),
        (lambda b, x: dist.Normal(x / b), "log", False),
        (lambda b, x: dist.Normal(jnp.where(b > 0, b, -b)), "log", False),
        (lambda b, x: dist.Normal(b.astype(int) * x), "log", False),
        (lambda b, x: dist.Normal(b, jnp.exp(b)), "log", False),
        (lambda b, x: dist.Poisson(jnp.exp(b * x) + jnp.exp(-b)), "log", False),
        (lambda b, x: dist.Cauchy(b * x), "log", False),
    ],
)
def test_the_search_is_skipped_only_where_the_density_is_log_concave(forecast, loss, concave):
    def model(x, y):
        numpyro.sample("y", forecast(numpyro.sample("b", dist.Normal()), x), obs=y)

    bound = as_model(model).bind({"x": Y, "y": [0, 1, 1]})
    assert build(bound, loss, 1.0).structure.concave == concave


def assert_half_tempered(draws):
    """mu ~ N(0, 1) and half the squared errors of Y, at eta ½."""
    draws = np.asarray(draws).reshape(1, -1)
    for values, truth in ((draws, 1.2), ((draws - 1.2) ** 2, 0.4)):
        assert (
            abs(values.mean() - truth)
            < SIGMAS * values.std() / effective_sample_size(values) ** 0.5
        )


def run_numpyro(kernel, init_params=None, **data):
    mcmc = MCMC(kernel, num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=init_params, **data)
    return mcmc.get_samples()


def test_tempered_under_numpyro():
    assert_half_tempered(run_numpyro(NUTS(vj.tempered(location, "squared_error", 0.5)), y=Y)["mu"])
    model = vj.tempered(vj.glm("y ~ 1", "point", prior=dist.Normal()), "squared_error", 0.5)
    assert_half_tempered(run_numpyro(NUTS(model), **pd.DataFrame({"y": Y}))["beta"])


def test_potential_under_numpyro_and_blackjax():
    potential_fn, start, postprocess = vj.potential(
        location, {"y": Y}, loss="squared_error", eta=0.5
    )
    assert_half_tempered(run_numpyro(NUTS(potential_fn=potential_fn), start)["mu"])

    kernel = blackjax.hmc(lambda params: -potential_fn(params), 0.3, jnp.ones(1), 3)

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, postprocess(state.position)["mu"]

    draws = jax.lax.scan(step, kernel.init(start), jax.random.split(jax.random.key(0), 3000))[1]
    assert_half_tempered(draws[100:])
    expected = -stats.norm.logpdf(1.0) + 0.5 * (0 + 1 + 4) / 2
    assert potential_fn({"mu": jnp.array(1.0)}) == pytest.approx(expected)


def test_tempered_leaves_the_jacobian_alone_and_checks_counts():
    def counts(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=y)

    model = vj.tempered(vj.Model(counts, factors="loss"), "log", 0.5)
    energies = [potential_energy(model, (Y,), {}, {"rate": jnp.log(r)}) for r in (1.0, 3.0)]
    truth = [stats.gamma.logpdf(r, 2 + 3, scale=1 / 2.5) + np.log(r) for r in (1.0, 3.0)]
    assert energies[0] - energies[1] == pytest.approx(truth[1] - truth[0], abs=1e-4)
    with pytest.raises(vj.DataError, match="row 1"):
        run_numpyro(NUTS(vj.tempered(counts, "brier", 1)), y=np.array([1, 2.5]))


def test_a_correlation_matrix_is_no_index_out_of_range():
    def model(g, y):
        root = numpyro.sample("root", dist.LKJCholesky(2, 2.0))
        v = numpyro.sample("v", dist.Normal(jnp.zeros(3), 1))
        numpyro.sample("y", dist.Normal(v[g] * root[1, 1], 1), obs=y)

    data = {"g": np.array([0, 1, 2, 1]), "y": np.arange(4.0)}
    found = vj.potential(model, data, loss="log", eta=1)
    assert np.isfinite(found.potential_fn(found.init_params))
    with pytest.raises(vj.DataError, match="'g' has 3 in row 2"):
        vj.potential(model, data | {"g": data["g"] + 1}, loss="log", eta=1)
