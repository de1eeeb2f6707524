"""UniformBall and its bijection, against SciPy's chi-square and beta distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

from vovkjax.errors import ModelError
from vovkjax.priors import UniformBall


def to_ball(radius, dim):
    return dist.biject_to(UniformBall(radius, dim).support)


def points(dim, squares):
    z = np.random.default_rng(dim).normal(size=(len(squares), dim))
    return z * (np.sqrt(squares) / np.linalg.norm(z, axis=1))[:, None]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dim", [1, 2, 3, 10, 51, 400])
def test_map_has_the_chi_square_radius_and_its_derivative(dim, x64):
    tails = [1e-30, 1e-9, 1e-3, *np.linspace(0.02, 0.98, 25), 1 - 1e-3, 1 - 1e-9]
    squares = np.array([*stats.chi2.ppf(tails, dim), dim + 2 - 1e-9, dim + 2, 1e4, 1e30])
    z, transform = points(dim, squares), to_ball(2.0, dim)
    direction = z / np.sqrt(squares)[:, None]
    with jax.enable_x64(x64):
        both = jax.jit(lambda z, v: jax.jvp(transform, (z,), (v,)))
        y, slope = map(np.asarray, both(z, direction))
    log_cdf = stats.chi2.logcdf(squares, dim)
    radius = 2 * np.exp(log_cdf / dim)
    radial = radius / dim * np.exp(stats.chi2.logpdf(squares, dim) - log_cdf) * 2 * np.sqrt(squares)
    tolerance = 1e-12 if x64 else 3e-6
    np.testing.assert_allclose(y, direction * radius[:, None], rtol=tolerance, atol=1e-37)
    np.testing.assert_allclose(np.sum(slope * direction, axis=1), radial, atol=tolerance)
    assert np.isfinite(slope).all()


@pytest.mark.parametrize("dim", [1, 2, 7])
def test_log_determinant_is_that_of_the_jacobian_even_at_zero(dim):
    transform, z = to_ball(3.0, dim), points(dim, np.array([0, 1e-20, 0.5, dim + 2, 20]))
    with jax.enable_x64(True):
        jacobians = np.asarray(jax.jit(jax.vmap(jax.jacrev(transform)))(z))
        claimed = np.asarray(transform.log_abs_det_jacobian(z, None))
    np.testing.assert_allclose(claimed, np.linalg.slogdet(jacobians)[1], atol=1e-9)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dim", [1, 4, 301])
def test_inverse_is_finite_up_to_the_boundary_and_undoes_the_map(dim, x64):
    fractions = np.array([0, 1e-12, 0.1, 0.7, 0.99, 0.9999, 1])
    y, transform = points(dim, (2 * fractions) ** 2), to_ball(2.0, dim)
    with jax.enable_x64(x64):
        z, back = map(np.asarray, jax.jit(lambda y: (z := transform.inv(y), transform(z)))(y))
        assert transform.codomain(back).all()
    assert np.isfinite(z).all()
    np.testing.assert_allclose(back, y, rtol=1e-12 if x64 else 5e-6)


def test_density_is_one_over_the_volume_inside_and_zero_outside():
    ball = UniformBall(2.0, 3, validate_args=False)
    values = jnp.array([[0.0, 0, 0], [0, 2, 0], [1.2, 1.2, 1.2]])
    inside = -np.log(4 / 3 * np.pi * 8)
    np.testing.assert_allclose(ball.log_prob(values), [inside, inside, -np.inf], rtol=1e-6)
    traced = jax.jit(lambda d: (d.log_prob(values), d.variance, d.mean))(ball)
    np.testing.assert_allclose(traced[0], [inside, inside, -np.inf], rtol=1e-6)
    np.testing.assert_allclose(traced[1:], [[0.8] * 3, [0] * 3], rtol=1e-6)


def test_draws_from_a_batch_of_balls_are_uniform():
    radii = np.array([1.0, 5.0])
    ball = UniformBall(radii, 4).expand((3, 2))
    draws = np.asarray(ball.sample(jax.random.key(0), (2000,)))
    assert draws.shape == (2000, 3, 2, 4)
    assert ball.log_prob(draws).shape == (2000, 3, 2)
    unit = (draws / radii[:, None]).reshape(-1, 4)
    assert stats.kstest(np.linalg.norm(unit, axis=1) ** 4, "uniform").pvalue > 1e-4
    assert stats.kstest((unit[:, 0] + 1) / 2, stats.beta(2.5, 2.5).cdf).pvalue > 1e-4


@pytest.mark.parametrize(("radius", "dim"), [(0, 2), (-1.0, 2), (np.inf, 2), (1, 0), (1, 2.5)])
def test_impossible_balls_are_refused(radius, dim):
    with pytest.raises(ModelError, match="UniformBall"):
        UniformBall(radius, dim)


def test_numpyro_nuts_samples_a_posterior_piled_against_the_boundary():
    def model():
        theta = numpyro.sample("theta", UniformBall(1.0, 3))
        numpyro.factor("pull", 20 * theta[0])

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    first = np.asarray(mcmc.get_samples()["theta"][:, 0])
    grid = np.linspace(-1, 1, 20001)
    exact = np.average(grid, weights=(1 - grid**2) * np.exp(20 * grid))
    error = first.std() / np.sqrt(numpyro.diagnostics.effective_sample_size(first[None]))
    assert error < 0.003
    assert abs(first.mean() - exact) < 4 * error
