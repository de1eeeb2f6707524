"""The problems that the device tests solve, with or without a mesh, each with a known answer."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import vovkjax as vj

SD = 3.0
MANY, FEW, STREAM = 9001, 101, 403  # No number of devices divides them.
NEW = {"X": np.array([[1.0, -1.0], [1.0, 0.5], [1.0, 2.0]])}


def regression(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, SD).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta), obs=y)


def centring(X, y=None):
    regression(X - jnp.mean(X, axis=0) + 1, y)


def rows(n):
    """The slope drifts and the noise grows, so no part of the rows has the answer of all."""
    rng, drift = np.random.default_rng(n), np.linspace(0, 1, n)
    X = np.column_stack([np.ones(n), rng.standard_normal(n)])
    noise = (0.5 + drift) * (rng.standard_normal(n) + rng.standard_normal(n)[np.arange(n) // 3])
    return {"X": X, "y": 1 + drift * X[:, 1] + noise, "unit": np.arange(n) // 3}


def conjugate(n):
    X, y = rows(n)["X"], rows(n)["y"]
    cov = np.linalg.inv(X.T @ X + np.eye(2) / SD**2)
    mean = cov @ X.T @ y
    log_z = mean @ X.T @ y - y @ y - n * np.log(2 * np.pi) + np.linalg.slogdet(cov / SD**2)[1]
    return mean, cov, log_z / 2


def described(post):
    draws = post.draws["beta"].reshape(-1, 2)
    return {
        "mean": draws.mean(axis=0),
        "sd": draws.std(axis=0),
        "ess": min(post.diagnostics.ess_bulk, post.diagnostics.ess_tail),
        "log_z": post.log_normalizer,
        "log_z_se": post.log_normalizer_se,
    }


def results(mesh, own=lambda data: data):
    """``own`` picks this process's rows."""
    many, few = own(rows(MANY)), own(rows(FEW))
    grouped = vj.Model(regression, groups="unit")
    post = vj.fit(grouped, many, mesh=mesh, seed=0)
    limit = vj.laplace.limit(grouped, many, mesh=mesh)
    learner = vj.Aggregator(regression, seed=0)
    ledger = learner.run(own(rows(STREAM)), mesh=mesh)
    curve = vj.laplace.curve(regression, few, sizes=[FEW // 2], eta=0.5, mesh=mesh, seed=0)
    return {
        "many": described(post),
        "few": described(vj.fit(regression, few, mesh=mesh, seed=0)),
        "smc": described(vj.fit(regression, few, sampler="smc", mesh=mesh, seed=0)),
        "online": described(learner.posterior()),
        "forecast": post.predict(NEW).mean,
        "limit": limit.mean,
        "sandwich": limit.sandwich,
        "sandwich_sd": post.summary()["sandwich_sd"].to_numpy(),
        "eta": vj.calibrate(regression, many, mesh=mesh, seed=0).eta,
        "laplace": vj.laplace.fit(regression, many, mesh=mesh).log_normalizer,
        "tv": vj.laplace.check(post).tv,
        "curve": curve.checks[0].gaussian.mean,
        "total": ledger.total,
    }
