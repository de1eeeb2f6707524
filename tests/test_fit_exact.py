"""Posteriors that are known by quadrature, under every sampler."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from truth import SIGMAS, assert_mean, reference, score

import vovkjax as vj

CASES = {case["name"]: case for case in reference("exact_values")["posteriors"]}
LOSSES = {"squared": "squared_probability", "quadratic": "brier"}
FORECASTS = {
    "logistic": lambda t, theta: dist.Bernoulli(logits=t),
    "normal": lambda t, theta: dist.Normal(t),
    "poisson": lambda t, theta: dist.Poisson(jnp.exp(t)),
    "geometric": lambda t, theta: dist.Geometric(logits=t),
    "linear_quantile": lambda t, theta: dist.Delta(t),
    "normal_location_scale": lambda t, theta: dist.Normal(theta[0], jnp.exp(theta[1])),
}
DENSITIES = {
    "logistic": lambda t, theta, y: stats.bernoulli.pmf(y, special.expit(t)),
    "normal": lambda t, theta, y: stats.norm.pdf(y, t),
    "poisson": lambda t, theta, y: stats.poisson.pmf(y, np.exp(t)),
    "geometric": lambda t, theta, y: stats.geom.pmf(y + 1, special.expit(t)),
    "normal_location_scale": lambda t, theta, y: stats.norm.pdf(
        y, theta[..., :1], np.exp(theta[..., 1:])
    ),
}
# NUTS and SMC take seconds to compile, so they get the cases that differ most from each other.
RUNS = [(name, "auto") for name in CASES]
RUNS += [(name, "hmc") for name in ("logistic_hellinger", "normal_crps")]
RUNS += [
    (name, "nuts") for name in ("logistic_quadratic", "logistic_ball_boundary", "quantile_pinball")
]
RUNS += [
    (name, "smc")
    for name in ("logistic_squared", "poisson_log", "logistic_ball_interior", "poisson_quadratic")
]


def problem(case):
    def model(X, y=None):
        if case["prior"]["kind"] == "normal":
            prior = dist.Normal(0, case["prior"]["sd"]).expand([case["d"]]).to_event(1)
        else:
            prior = vj.priors.UniformBall(case["prior"]["radius"], case["d"])
        theta = numpyro.sample("theta", prior)
        t = X @ theta[: X.shape[1]]
        numpyro.sample("y", FORECASTS[case["family"]](t, theta), obs=y)

    parameters = {"level": case["level"]} if "level" in case else {}
    loss = score(LOSSES.get(case["loss"], case["loss"]), **parameters)
    return model, {"X": case["X"], "y": case["y"]}, loss


@pytest.mark.parametrize(("name", "sampler"), RUNS)
def test_posterior_matches_quadrature(name, sampler):
    case = CASES[name]
    model, data, loss = problem(case)
    post = vj.fit(model, data, loss=loss, eta=case["eta"], sampler=sampler, ess=4000, seed=0)
    assert sampler in ("auto", post.diagnostics.sampler)

    theta = post.draws["theta"]
    centred = theta - case["posterior_mean"]
    assert_mean(post, theta, case["posterior_mean"])
    assert_mean(post, centred[..., None] * centred[..., None, :], case["posterior_cov"])
    error = abs(post.log_normalizer - case["log_z"])
    assert error < min(0.05, SIGMAS * post.log_normalizer_se)

    X, y = np.array(case["X_test"]), np.array(case["y_test"])
    t, predictive = theta[..., : X.shape[1]] @ X.T, post.predict({"X": X})
    if "predictive" in case:
        densities = DENSITIES[case["family"]](t, theta, y)
        assert_mean(post, densities, case["predictive"])
        np.testing.assert_allclose(np.exp(predictive.log_prob(y)), densities.mean(axis=(0, 1)))
    else:
        np.testing.assert_allclose(predictive.mean, t.mean(axis=(0, 1)))
