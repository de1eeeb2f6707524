"""Posteriors on which chains from the mode go wrong with clean diagnostics."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from reference import hard_cases
from scipy import special, stats
from truth import assert_mean, assert_moments, reference, score

import vovkjax as vj
from vovkjax.engines.progress import Progress
from vovkjax.engines.search import find_modes
from vovkjax.target.building import build

CASES = {case["name"]: case for case in reference("hard_cases")["cases"]}


def fit(name, **options):
    case = CASES[name]
    loss = score(case["loss"], **case["loss_params"])
    return vj.fit(*hard_cases.build(case), loss=loss, eta=case["eta"], **options)


@pytest.mark.parametrize("name", CASES)
def test_right_on_every_seed(name, seeds):
    truth = CASES[name]["truth"]
    event = truth["event"]
    for seed in seeds:
        post = fit(name, seed=seed)
        share = (post.draws["theta"][..., event["index"]] > event["threshold"]).mean()
        assert share == pytest.approx(event["probability"], abs=0.06)
        assert post.log_normalizer == pytest.approx(truth["log_z"], abs=0.2)


@pytest.mark.parametrize("name", ["leverage_outliers", "brier_poisson_plateau"])
def test_chains_that_would_be_wrong_are_refused(name):
    with pytest.raises(vj.ConvergenceError, match="sampler='auto'") as raised:
        fit(name, sampler="hmc", seed=0)
    assert raised.value.draws["theta"].shape[2:] == (CASES[name]["dim"],)


def test_both_labellings_of_a_mixture(seeds):
    def model(y):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
        with numpyro.plate("components", 2):
            normals = dist.Normal(
                numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("sd", dist.LogNormal())
            )
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), normals), obs=y)

    for seed in seeds:
        rng = np.random.default_rng(seed)
        y = np.concatenate([rng.normal(-2, 1, 60), rng.normal(3, 0.5, 40)])
        post = vj.fit(model, {"y": y}, seed=seed)
        assert_mean(post, post.draws["mu"][..., 0] < 0, 0.5)


def test_a_search_that_cannot_list_the_modes_says_so():
    """Six arbitrary signs make 64 modes. A sample from 32 of them would pass R-hat and ESS."""

    def model(y):
        roots = numpyro.sample("roots", dist.Normal(0, 3).expand([6]))
        numpyro.sample("y", dist.Normal(roots**2, 0.3), obs=y)

    target = build(vj.Model(model).bind({"y": np.full(6, 4.0)}), "log", 1.0)
    assert not find_modes(target, np.random.default_rng(0), Progress(False)).complete


def test_a_hierarchy_of_many_groups():
    """Its joint mode has a group sd that is ten times too large, or else is zero."""

    def model(group, y):
        tau = numpyro.sample("tau", dist.HalfNormal(5))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([250]))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    rng, group = np.random.default_rng(0), np.repeat(np.arange(250), 4)
    y = rng.normal(0, 0.5, 250)[group] + rng.standard_normal(1000)
    grid, means = np.linspace(0, 2, 2001), y.reshape(250, 4).mean(axis=1)
    log_density = stats.norm.logpdf(means[:, None], 0, np.hypot(grid, 0.5)).sum(axis=0)
    weights = special.softmax(log_density + stats.norm.logpdf(grid, 0, 5))
    mean = weights @ grid
    post = vj.fit(model, {"group": group, "y": y}, seed=0)
    assert_moments(post, "tau", mean, np.sqrt(weights @ (grid - mean) ** 2))


def test_a_prior_that_the_data_contradict(seeds):
    """One mode believes the data. The other believes the prior, and blames a large noise."""

    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(mu, numpyro.sample("sd", dist.LogNormal(0, 5))), obs=y)

    y = 10 + 0.055 * np.random.default_rng(0).standard_normal(10)
    grid, step = np.linspace(-7, 6, 1301, retstep=True)
    log_joint = [
        stats.multivariate_normal.logpdf(y, cov=1 + np.exp(2 * s) * np.eye(10)) for s in grid
    ]
    log_joint += stats.norm.logpdf(grid, 0, 5)
    believed = special.softmax(log_joint)[grid < 0].sum()
    assert 0.1 < believed < 0.9
    for seed in seeds:
        post = vj.fit(model, {"y": y}, seed=seed)
        assert_mean(post, post.draws["sd"] < 1, believed)
        assert post.log_normalizer == pytest.approx(
            special.logsumexp(log_joint) + np.log(step), abs=0.05
        )
