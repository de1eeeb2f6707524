"""Each kind of difficulty with twenty parameters, against answers worked out independently."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats
from truth import assert_moments

import vovkjax as vj

D = 20


def regression(X, y=None):
    theta = numpyro.sample("theta", dist.Normal(0, 10).expand([D]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ theta), obs=y)


def assert_right(post, event, probability, log_z):
    assert event.mean() == pytest.approx(probability, abs=0.06)
    assert post.log_normalizer == pytest.approx(log_z, abs=0.2)


def planted_masses(X, y, planted, rng):
    """The modes near the planted fits under density power ½, and their log masses by importance
    sampling."""

    def log_density(theta):
        losses = (2 * np.pi) ** -0.25 * (1.5**-1.5 - 2 * np.exp(-((y - theta @ X.T) ** 2) / 4))
        return stats.norm.logpdf(theta, 0, 10).sum(axis=-1) - losses.sum(axis=-1)

    modes, masses = [], []
    for start in planted:
        modes.append(optimize.minimize(lambda theta: -log_density(theta), start).x)
        square = (y - X @ modes[-1]) ** 2
        curvature = (2 * np.pi) ** -0.25 * np.exp(-square / 4) * (1 - square / 2)
        proposal = stats.multivariate_t(modes[-1], 1.1 * np.linalg.inv(X.T * curvature @ X), df=30)
        theta = proposal.rvs(20_000, random_state=rng)
        masses.append(
            special.logsumexp(log_density(theta) - proposal.logpdf(theta)) - np.log(20_000)
        )
    return np.array(modes), np.array(masses)


def two_lines(rng):
    """Half the rows follow one coefficient vector and half another; least squares fits neither."""
    X, planted = rng.standard_normal((250, D)), 2 * rng.standard_normal((2, D))
    noise = rng.standard_normal(250)
    return np.vstack([X, X]), np.concatenate([X @ line + noise for line in planted]), planted


def masked_cluster(rng):
    """A fifth of the rows lie far out, and pull least squares into a mode that has no mass."""
    X, line = rng.standard_normal((500, D)), rng.standard_normal(D)
    y = X @ line + rng.standard_normal(500)
    X[:100] = 0.3 * X[:100] + 8 * np.eye(D)[0]
    y[:100] = X[:100] @ line - 60 + rng.standard_normal(100)
    return X, y, [line, np.linalg.lstsq(X, y)[0]]


@pytest.mark.parametrize("make", [two_lines, masked_cluster])
def test_hidden_modes(make, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        X, y, planted = make(rng)
        modes, masses = planted_masses(X, y, planted[: 2 if make is two_lines else 1], rng)
        post = vj.fit(
            regression, {"X": X, "y": y}, loss=vj.scores.density_power(0.5), eta=1, seed=seed
        )
        first = np.linalg.norm(post.draws["theta"] - modes[0], axis=-1) < 2
        assert_right(post, first, special.softmax(masses)[0], special.logsumexp(masses))


def test_needle_in_a_plateau(seeds):
    """A quadratic loss, capped where the plateau and the needle have about the same mass."""
    centre, sd, cap = np.linspace(-1, 1, D), 0.1, 50.0

    def model(y):
        theta = numpyro.sample("theta", dist.Normal().expand([D]).to_event(1))
        numpyro.sample("y", dist.MultivariateNormal(theta, sd**2 * jnp.eye(D)), obs=y)

    constant = D * np.log(sd * np.sqrt(2 * np.pi))
    needle = stats.norm.logpdf(centre, 0, np.hypot(1, sd)).sum() + constant
    log_z = np.logaddexp(needle, -cap) - constant
    loss = vj.scores.clipped("log", -np.inf, cap + constant)
    for seed in seeds:
        post = vj.fit(model, {"y": centre[None]}, loss=loss, eta=1, seed=seed)
        inside = np.linalg.norm(post.draws["theta"] - centre, axis=-1) < 1
        assert_right(post, inside, special.expit(needle + cap), log_z)


def test_flat_loss(seeds):
    """0/1 loss on rotated axes: each rotated coordinate is positive with odds exp(3)."""
    axes = stats.ortho_group.rvs(D, random_state=0)

    def model(X, y=None):
        theta = numpyro.sample("theta", dist.Normal().expand([D]).to_event(1))
        numpyro.sample("y", dist.Delta(jnp.where(X @ theta > 0, 1.0, 0.0)), obs=y)

    for seed in seeds:
        post = vj.fit(model, {"X": axes, "y": np.ones(D)}, loss="zero_one", eta=3, seed=seed)
        perfect = (post.draws["theta"] @ axes.T > 0).all(axis=-1)
        assert_right(post, perfect, special.expit(3) ** D, D * np.log((1 + np.exp(-3)) / 2))


@pytest.mark.parametrize("noise", [10.0, 1.0, 0.01])
def test_funnel_whether_the_data_are_weak_or_strong(noise, seeds):
    def model(y, sd):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        log_tau = numpyro.sample("log_tau", dist.Normal(0, 1.5))
        with numpyro.plate("groups", len(y)):
            effects = numpyro.sample("effects", dist.Normal(mean, jnp.exp(log_tau)))
            numpyro.sample("y", dist.Normal(effects, sd), obs=y)

    y = np.random.default_rng(0).normal(2, np.hypot(1, noise), D - 2)
    grid, step = np.linspace(-9, 7, 801, retstep=True)
    covariances = 25 + (np.exp(2 * grid) + noise**2)[:, None, None] * np.eye(D - 2)
    log_joint = [stats.multivariate_normal.logpdf(y, cov=c) for c in covariances]
    log_joint += stats.norm.logpdf(grid, 0, 1.5)
    weights = special.softmax(log_joint)
    mean = weights @ grid
    for seed in seeds:
        post = vj.fit(model, {"y": y, "sd": np.full(D - 2, noise)}, seed=seed)
        assert_moments(post, "log_tau", mean, np.sqrt(weights @ (grid - mean) ** 2))
        assert post.log_normalizer == pytest.approx(
            special.logsumexp(log_joint) + np.log(step), abs=0.2
        )


def test_columns_in_wildly_different_units():
    rng = np.random.default_rng(0)
    X = (100 + rng.standard_normal((500, D))) * np.geomspace(1e-4, 1e6, D)
    y = X @ (1 / np.geomspace(1, 1e6, D)) + rng.standard_normal(500)
    post = vj.fit(regression, {"X": X, "y": y}, seed=0)
    q, r = np.linalg.qr(np.vstack([X, np.eye(D) / 10]))
    root = np.linalg.inv(r)
    assert_moments(post, "theta", root @ q[:500].T @ y, np.linalg.norm(root, axis=1))
