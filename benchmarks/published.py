"""Models whose posteriors have published reference draws. The tests use them too.

Their data are not in the repository. They are read from ``../shared/data``, or from the folder
that ``VOVKJAX_DATA`` names.
"""

import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

DATA = Path(os.environ.get("VOVKJAX_DATA", Path(__file__).parents[2] / "shared" / "data"))


def logistic(X, y=None, scale=1.0):
    beta = numpyro.sample("beta", dist.Normal(0, scale).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def with_intercept(X):
    return np.column_stack([np.ones(len(X)), (X - X.mean(axis=0)) / X.std(axis=0)])


def german_credit():
    table = np.loadtxt(DATA / "german_credit_numeric.csv", delimiter=",", skiprows=1)
    return {"X": with_intercept(table[:, :-1]), "y": table[:, -1].astype(int)}


def sonar():
    """With the scaling and prior of Chopin and Ridgway (2017): sd ½ columns, N(0, 5²)."""
    table = np.loadtxt(DATA / "sonar.csv", delimiter=",", skiprows=1, dtype=str)
    X = with_intercept(table[:, :-1].astype(float))
    X[:, 1:] /= 2
    return {"X": X, "y": (table[:, -1] == "M").astype(int), "scale": 5.0}


def eight_schools(y, sigma):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def ark(y, K):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([K]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = jnp.stack([y[K - k : len(y) - k] for k in range(1, K + 1)], axis=1)
    numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def kilpisjarvi(x, y, pmualpha, psalpha, pmubeta, psbeta):
    alpha = numpyro.sample("alpha", dist.Normal(pmualpha, psalpha))
    beta = numpyro.sample("beta", dist.Normal(pmubeta, psbeta))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def kidiq(kid_score, mom_hs, mom_iq):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (4,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    mean = beta[0] + beta[1] * mom_hs + beta[2] * mom_iq + beta[3] * mom_hs * mom_iq
    numpyro.sample("kid_score", dist.Normal(mean, sigma), obs=kid_score)


def blr(X, y):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([X.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def gauss_mix(y):
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]).to_event(1))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    which = dist.Categorical(jnp.stack([theta, 1 - theta]))
    numpyro.sample("y", dist.MixtureSameFamily(which, dist.Normal(mu, sigma)), obs=y)


def gp_poisson(x, k):
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    z = numpyro.sample("z", dist.Normal().expand([len(x)]).to_event(1))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    f = numpyro.deterministic("f", jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(x))) @ z)
    numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


POSTERIORDB = {
    "arK-arK": ark,
    "eight_schools-eight_schools_noncentered": eight_schools,
    "gp_pois_regr-gp_pois_regr": gp_poisson,
    "kidiq-kidscore_interaction": kidiq,
    "kilpisjarvi_mod-kilpisjarvi": kilpisjarvi,
    "low_dim_gauss_mix-low_dim_gauss_mix": gauss_mix,
    "sblrc-blr": blr,
}


def posteriordb(name):
    """The model, its data, and the summaries of its reference draws."""
    entry, model = (
        json.loads((DATA / "posteriordb" / f"{name}.json").read_text()),
        POSTERIORDB[name],
    )
    arguments = model.__code__.co_varnames[: model.__code__.co_argcount]
    data = {k: np.array(v) if isinstance(v, list) else v for k, v in entry["data"].items()}
    return model, {k: data[k] for k in arguments}, entry["reference"]
