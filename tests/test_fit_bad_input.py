"""Inputs that trip neighbouring tools. Each gets the right answer, or an error with its cause."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import integrate, stats
from truth import assert_mean, assert_moments

import vovkjax as vj

Y = {"y": np.array([1.0, 2, 3])}


def location(y=None, prior_sd=1.0):
    mu = numpyro.sample("mu", dist.Normal(0, prior_sd))
    numpyro.sample("y", dist.Normal(mu), obs=y)


def stated(prior, loss):
    def model():
        vj.incur("cost", loss(numpyro.sample("theta", prior)))

    return model


def flat_line(X, y=None):
    slope = numpyro.sample("slope", dist.ImproperUniform(constraints.real, (X.shape[1],), ()))
    numpyro.sample("y", dist.Normal(X @ slope), obs=y)


def line(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 1e4).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", X @ beta)), obs=y)


def assert_conjugate(post, X, y):
    cov = np.linalg.inv(X.T @ X + np.eye(X.shape[1]) / 1e8)
    assert_moments(post, "beta", cov @ X.T @ y, np.sqrt(np.diag(cov)))


def assert_quadrature(post, density, low, high):
    mass, first, second = (
        integrate.quad(lambda t, k=k: t**k * density(t), low, high)[0] for k in range(3)
    )
    assert_moments(post, "theta", first / mass, np.sqrt(second / mass - (first / mass) ** 2))
    assert post.log_normalizer == pytest.approx(np.log(mass), abs=0.05)


@pytest.mark.parametrize("eta", [0, 0.5, 1])
def test_the_prior_is_never_tempered(eta):
    post = vj.fit(location, Y, eta=eta, seed=0)
    assert_moments(post, "mu", 6 * eta / (1 + 3 * eta), (1 + 3 * eta) ** -0.5)


@pytest.mark.parametrize("eta", [-1, np.nan, np.inf, "1", True, [1, 2]])
def test_bad_eta(eta):
    with pytest.raises(vj.ModelError, match="eta must be"):
        vj.fit(location, Y, eta=eta)


@pytest.mark.parametrize("option", [{"sampler": "gibbs"}, {"ess": 0}, {"ess": 1e12}, {"seed": -1}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        vj.fit(location, Y, **option)


@pytest.mark.parametrize("sampler", ["auto", "smc"])
def test_infinite_loss_is_zero_weight_and_nothing_at_eta_zero(sampler):
    model = stated(dist.Normal(), lambda t: jnp.where(t > 0.6, t, jnp.inf))
    post = vj.fit(model, {}, eta=1, sampler=sampler, seed=0)
    assert_quadrature(post, lambda t: stats.norm.pdf(t) * np.exp(-t), 0.6, 10)
    assert_quadrature(vj.fit(model, {}, eta=0, sampler=sampler, seed=0), stats.norm.pdf, -10, 10)


def test_models_with_nothing_to_learn():
    with pytest.raises(vj.ModelError, match="'y' does not depend on any parameter"):
        vj.fit(location, Y, loss=lambda distribution, y: y**2, eta=1)
    with pytest.raises(vj.ModelError, match="no observed site"):
        vj.fit(lambda: numpyro.sample("mu", dist.Normal()), {})
    with pytest.raises(vj.ModelError, match="no column 'y'"):
        vj.fit(location, {})


def test_improper_prior():
    x = np.array([1.0, 2, 4])
    post = vj.fit(flat_line, {"X": x[:, None], **Y}, seed=0)
    assert_moments(post, "slope", x @ Y["y"] / (x @ x), (x @ x) ** -0.5)
    assert post.to_arviz().posterior["slope"].shape == post.draws["slope"].shape
    with pytest.raises(vj.ModelError, match="'slope' has an improper prior"):
        vj.fit(flat_line, {"X": x[:, None], **Y}, loss="brier", eta=1)
    with pytest.raises(vj.ModelError, match="No posterior exists.*'slope'"):
        vj.fit(
            flat_line,
            {"X": x[:, None], **Y},
            loss=lambda d, y: -jnp.exp(d.log_prob(y)),
            eta=50,
            seed=0,
        )


def test_flat_directions_are_shown():
    x = np.array([1.0, 2, 4])
    with pytest.raises(vj.ModelError, match=r"direction [+-]1 slope\[0\] [+-]1 slope\[1\]"):
        vj.fit(flat_line, {"X": np.column_stack([x, x]), **Y}, seed=0)
    with pytest.raises(vj.ModelError, match=r"direction \+1 slope\[1\],"):
        vj.fit(flat_line, {"X": np.column_stack([x, 0 * x]), **Y}, seed=0)


def test_separated_classes():
    def model(x, y, flat):
        prior = dist.Normal(0, 10)
        slope = numpyro.sample("theta", prior.mask(False) if flat else prior)
        numpyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)

    data = {"x": [-2, -1, 1, 2], "y": [0, 0, 1, 1]}
    post = vj.fit(model, data | {"flat": False}, seed=0)
    density = lambda t: stats.norm.pdf(t, 0, 10) * stats.logistic.cdf([t, 2 * t]).prod() ** 2  # noqa: E731
    assert_quadrature(post, density, -20, 80)
    with pytest.raises(vj.ModelError, match="No posterior exists"):
        vj.fit(model, data | {"flat": True}, seed=0)


def test_nan_loss_names_the_site_and_the_value():
    with pytest.raises(vj.ModelError, match=r"'cost' is NaN at theta = -"):
        vj.fit(stated(dist.Normal(1, 1), lambda t: jnp.log(t) ** 2), {}, eta=1, seed=0)


def test_smc_under_a_cauchy_prior_and_its_stage_cap(monkeypatch):
    model = stated(dist.Cauchy(), lambda t: 2 * (t - 2) ** 2)
    post = vj.fit(model, {}, eta=1, sampler="smc", seed=0)
    assert_quadrature(post, lambda t: stats.cauchy.pdf(t) * np.exp(-2 * (t - 2) ** 2), -5, 9)
    monkeypatch.setattr("vovkjax.engines.tempering.MOST_STAGES", 0)
    with pytest.raises(vj.ConvergenceError, match="SMC stopped after 0 stages"):
        vj.fit(model, {}, eta=1, sampler="smc", seed=0)


def test_a_posterior_a_billion_times_narrower_than_its_prior():
    post = vj.fit(stated(dist.Uniform(-5, 5), lambda t: (t - 1) ** 2 / 1e-18), {}, eta=1, seed=0)
    assert_moments(post, "theta", 1, 1e-9 / np.sqrt(2))


def test_large_counts_and_many_rows_in_default_float32():
    def counts(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1e-7))), obs=y)

    rng = np.random.default_rng(0)
    y = rng.poisson(1e7, 50)
    shape, rate = 2 + y.sum(), 1e-7 + len(y)
    assert_moments(vj.fit(counts, {"y": y}, seed=0), "rate", shape / rate, np.sqrt(shape) / rate)

    y = rng.normal(1e4, 1, 10**6)
    post = vj.fit(location, {"y": y, "prior_sd": 1e5}, seed=0)
    assert_moments(post, "mu", y.mean(), 1e-3)
    assert jnp.zeros(1).dtype == jnp.float32


def test_uncentred_column_costs_no_more_draws():
    x, lengths = np.arange(4000.0, 4060), []
    y = 0.02 * x - 70 + np.random.default_rng(0).standard_normal(60)
    for column in (x, x - x.mean()):
        X = np.column_stack([np.ones(60), column])
        post = vj.fit(line, {"X": X, "y": y}, seed=0)
        assert_conjugate(post, X, y)
        lengths.append(post.diagnostics.draws_per_chain)
    assert lengths[0] <= 1.5 * lengths[1]


@pytest.mark.parametrize("X", [np.array([[1.0, 2, 3]]), np.array([[1.0, 5, 5], [1, 2, 5]])])
def test_one_row_and_more_parameters_than_rows(X):
    y = np.arange(1.0, len(X) + 1)
    post = vj.fit(line, {"X": X, "y": y}, seed=0)
    assert_conjugate(post, X, y)
    np.testing.assert_allclose(
        post.predict({"X": X}).mean, X @ post.draws["beta"].mean(axis=(0, 1))
    )


def test_a_column_against_a_vector():
    with pytest.raises(vj.ModelError, match=r"shape \(5, 1\).*shape \(5,\)"):
        vj.fit(line, {"X": np.ones((5, 2)), "y": np.ones((5, 1))})


@pytest.mark.parametrize("loss", ["log", "brier"])
@pytest.mark.parametrize(("y", "row"), [([-1, 2], 0), ([1, 2.5], 1)])
def test_impossible_counts(loss, y, row):
    def model(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Exponential())), obs=y)

    with pytest.raises(vj.DataError, match=f"'y'.*row {row}"):
        vj.fit(model, {"y": y}, loss=loss, eta=1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_missing_values_are_never_dropped(bad):
    X, y = np.ones((5, 2)), np.ones(5)
    with pytest.raises(vj.DataError, match="'y'.*row 3"):
        vj.fit(line, {"X": X, "y": np.where(np.arange(5) == 3, bad, y)})
    X[2, 1] = bad
    with pytest.raises(vj.DataError, match="'X'.*row 2"):
        vj.fit(line, {"X": X, "y": y})


def by_column(x, y, seen):
    mu = numpyro.sample("mu", dist.Normal())
    numpyro.sample("y", dist.Normal(mu * x).mask(seen), obs=y)


def by_nan(x, y, seen):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.handlers.mask(mask=~jnp.isnan(y)):
        numpyro.sample("y", dist.Normal(mu * x), obs=y)


def by_imputation(x, y, seen):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mu * x), obs=y, obs_mask=seen == 1)


@pytest.mark.parametrize(
    ("model", "x"), [(by_column, np.nan), (by_nan, np.nan), (by_imputation, 1)]
)
def test_a_masked_row_is_as_good_as_absent(model, x):
    post = vj.fit(model, {"x": [1, x, 1], "y": [1, np.nan, 3], "seen": [1, 0, 1]}, seed=0)
    assert_moments(post, "mu", 4 / 3, 3**-0.5)
    truth = stats.multivariate_normal.logpdf([1, 3], cov=1 + np.eye(2))
    assert post.log_normalizer == pytest.approx(truth, abs=0.05)


def grouped(group, y=None):
    effects = numpyro.sample("effects", dist.Normal().expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(effects[group]), obs=y)


def test_group_indices():
    post = vj.fit(grouped, {"group": [0.0, 1.0, 1.0], **Y}, seed=0)
    assert_mean(post, post.draws["effects"], [1 / 2, 5 / 3])
    for level in (2, -1):
        with pytest.raises(vj.DataError, match=f"'group' has {level} in row 1"):
            post.predict({"group": [0, level, 1]})
        with pytest.raises(vj.DataError, match=f"'group' has {level} in row 2"):
            vj.fit(grouped, {"group": [0, 1, level], **Y})


def test_sites_that_cannot_be_sampled():
    def model(y, kind):
        mu = numpyro.sample("mu", dist.Normal())
        if kind == "discrete":
            numpyro.sample("k", dist.Bernoulli(0.5))
        elif kind == "param":
            numpyro.param("k", 1.0)
        elif kind == "factor":
            numpyro.factor("k", -(mu**2))
        elif kind == "limit":
            numpyro.sample("k", dist.Normal().expand([10**6]))
        with numpyro.plate(
            "k" if kind == "subsample" else "rows", 3, 2 if kind == "subsample" else None
        ):
            numpyro.sample("y", dist.Normal(mu), obs=y)

    for kind in ("discrete", "param", "factor", "limit", "subsample"):
        with pytest.raises(vj.ModelError, match=f"'k'.*{kind}"):
            vj.fit(model, {**Y, "kind": kind})


def test_indices_that_are_computed_or_read_with_numpy():
    def from_one(group, y=None):
        grouped(group - 1, y)

    def counted(group, y):
        effects = numpyro.sample("effects", dist.Normal().expand([len(np.unique(group))]))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    data = {"group": [1, 2, 2], **Y}
    post = vj.fit(from_one, data, seed=0)
    with pytest.raises(vj.DataError, match="'group' has 0 in row 1"):
        post.predict({"group": [1, 0]})
    with pytest.raises(vj.DataError, match="'group' goes up to 3"):
        post.predict({"group": [1, 3]})
    with pytest.raises(vj.DataError, match="'group' has 2 in row 1"):
        vj.fit(counted, data)


def test_stated_losses_that_pair_every_row_with_every_other():
    def model(y):
        vj.incur("cost", (y - numpyro.sample("mu", dist.Normal()) * y[:, None]) ** 2)

    with pytest.raises(vj.ModelError, match=r"'cost' has losses of shape \(3, 3\)"):
        vj.fit(model, Y, eta=1)


def test_arguments_that_the_data_leave_out():
    def model(y, second=None, exposure=1.0):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(mu * exposure), obs=y)
        numpyro.sample("other", dist.Normal(mu), obs=second)

    with pytest.raises(vj.ModelError, match="no column 'second', so site 'other'"):
        vj.fit(model, {**Y, "Second": Y["y"]})
    post = vj.fit(model, {**Y, "second": None}, seed=0)
    assert_moments(post, "mu", 1.5, 0.5)
    with pytest.raises(vj.DataError, match="'exposure', but was fitted without it"):
        post.predict({"exposure": [1, 100]})


def test_a_model_may_impute_a_missing_input():
    def model(x, y):
        filled = jnp.where(jnp.isnan(x), numpyro.sample("gap", dist.Normal()), x)
        numpyro.sample("y", dist.Normal(filled), obs=y)

    assert_moments(vj.fit(model, {"x": [1, np.nan, 1], **Y}, seed=0), "gap", 1, 0.5**0.5)
