"""Derivatives at ties, at zero and in the tails, and limits under overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from test_scores_families import CASES, evaluate, run

from vovkjax import scores
from vovkjax.scores import functionals, incomplete

both_precisions = pytest.mark.parametrize("x64", [False, True])


def orders(f):
    """t -> the value and the first two derivatives."""

    def all_three(t):
        pair = lambda t: jax.jacrev(lambda t: (f(t),) * 2, has_aux=True)(t)  # noqa: E731
        (first, value), (second, _) = jax.jvp(pair, (t,), (jnp.ones_like(t),))
        return jnp.stack([value, first, second])

    return jax.vmap(all_three, out_axes=1)


@pytest.mark.parametrize(
    ("name", "quantities"),
    [
        ("normal", ["log", "crps", "power"]),
        ("logistic", ["log", "crps"]),
        ("poisson", ["log", "square"]),
        ("negative_binomial", ["log", "square"]),
        ("gamma", ["crps"]),
        ("truncated_laplace", ["log"]),
        ("gumbel", ["crps"]),
        ("folded", ["quantile"]),
    ],
)
def test_derivatives_match_differences(name, quantities):
    make, _, y = CASES[name]
    h = 1e-4
    with jax.enable_x64(True):
        f = orders(lambda t: evaluate(make(t), y, quantities))
        got = run(f, np.array([1 - h, 1, 1 + h]))
    np.testing.assert_allclose(got[1:, 1], (got[:2, 2] - got[:2, 0]) / (2 * h), 1e-5, 1e-7)


@both_precisions
def test_bernoulli_logits_at_zero_and_in_the_tails(x64):
    t = np.array([-1000, -40, 0, 40, 1000.0])

    def losses(t):
        return jnp.stack([s(dist.Bernoulli(logits=t), 1) for s in (scores.log, scores.brier)])

    with jax.enable_x64(x64):
        log, brier = np.moveaxis(run(orders(losses), t), -1, 0)
    p, q = special.expit(t), special.expit(-t)
    np.testing.assert_allclose(log[:2], [np.logaddexp(0, -t), -q], rtol=1e-5)
    np.testing.assert_allclose(log[2], p * q, atol=1e-12)
    np.testing.assert_allclose(
        brier, [q * q, -2 * p * q * q, 2 * p * q * q * (2 * p - q)], atol=1e-12
    )


@both_precisions
def test_student_t_at_its_location(x64):
    def gradient(x):
        return jax.grad(lambda x: functionals.cdf(dist.StudentT(3.0), x))(x)

    x = np.array([0, 1e-4, 2e-3, -30])
    with jax.enable_x64(x64):
        np.testing.assert_allclose(run(jax.vmap(gradient), x), stats.t.pdf(x, 3), rtol=1e-4)


def test_ties_have_a_subgradient():
    def losses(u):
        return jnp.stack([s(dist.Delta(u), 1.0) for s in (scores.absolute, scores.pinball(0.75))])

    np.testing.assert_allclose(run(jax.jacrev(losses), 1.0), [0, -0.25])


@both_precisions
@pytest.mark.parametrize("make", [dist.Poisson, lambda mean: dist.NegativeBinomial2(mean, 2.0)])
def test_overflowing_means_give_the_limit(make, x64):
    def losses(t):
        d, y = make(jnp.exp(t)[:, None]), np.array([0, 3])
        return jnp.stack([s(d, y) for s in (scores.log, scores.brier, scores.spherical)])

    with jax.enable_x64(x64):
        log, brier, spherical = run(losses, np.array([-1000, 1000.0]))
    np.testing.assert_allclose(log, [[0, np.inf], [np.inf, np.inf]], atol=1e-6)
    np.testing.assert_allclose(brier, [[0, 1], [0.5, 0.5]], atol=1e-6)
    np.testing.assert_allclose(spherical, [[0, 1], [1, 1]], atol=1e-6)


def test_a_hurdle_whose_rate_underflows_predicts_one():
    got = run(lambda t: scores.log(dist.HurdlePoisson(0.2, jnp.exp(t)), np.arange(3)), -1000.0)
    np.testing.assert_allclose(got, [-np.log(0.2), -np.log(0.8), np.inf], rtol=1e-6)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-3), (True, 1e-10)])
def test_poisson_log_loss_near_ten_million(x64, tolerance):
    y, gap = 10**7, np.array([-5000.0, 0, 3000])
    x = gap / y
    exact = y * (x**2 / 2 - x**3 / 3 + x**4 / 4) + 0.5 * np.log(2 * np.pi * y) + 1 / (12 * y)
    with jax.enable_x64(x64):
        got = run(lambda rate: scores.log(dist.Poisson(rate), y), y + gap)
    np.testing.assert_allclose(got, exact, rtol=0, atol=tolerance)


def test_incomplete_beta_and_its_derivative_in_a_shape():
    a, b = np.array([0.03, 2, 40, 1e7, 1e7]), np.array([5, 0.5, 70, 0.5, 1e7])
    x, h = special.betaincinv(a, b, 0.3), 1e-4 * np.minimum(a, np.sqrt(a))

    def both(a):
        f = lambda a: incomplete.betainc(a, b, special.logit(x))  # noqa: E731
        return jnp.stack(jax.jvp(f, (a,), (h,)))

    with jax.enable_x64(True):
        value, change = run(both, a)
    np.testing.assert_allclose(value, 0.3, rtol=1e-6)
    expected = (special.betainc(a + h, b, x) - special.betainc(a - h, b, x)) / 2
    np.testing.assert_allclose(change, expected, rtol=1e-4)
