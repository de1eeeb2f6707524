"""The Brier loss and the CRPS of counts, and their gradients, against direct sums."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from vovkjax import scores

# Parameters are logarithms or logits. Each family: ours, SciPy's, and rows of (a, b, y).
FAMILIES = {
    "poisson": (
        lambda a, b: dist.Poisson(jnp.exp(a)),
        lambda a, b: stats.poisson(np.exp(a)),
        [(-5, 0, 0), (1, 0, 2), (4.4, 0, 80), (4.7, 0, 96), (5.2, 0, 96), (7, 0, 3), (0, 0, 90)],
    ),
    "negative_binomial": (
        lambda a, b: dist.NegativeBinomial2(jnp.exp(a), jnp.exp(b)),
        lambda a, b: stats.nbinom(np.exp(b), special.expit(b - a)),
        [(-4, 0, 0), (1, 1, 2), (3, -3, 0), (4.6, 6, 96), (6, -1, 7), (2, 9, 8), (0, -1, 60)],
    ),
}


def direct(parts, y, loss):
    k = np.arange(max(parts.isf(1e-13), y) + 2)
    if loss == "crps":
        return np.where(k < y, parts.cdf(k) ** 2, parts.sf(k) ** 2).sum()
    return ((parts.pmf(k) - (k == y)) ** 2).sum() / 2


def truth(reference, loss, a, b, y, h=1e-4):
    """The loss, and its derivatives in a and b."""

    def at(a, b):
        return direct(reference(a, b), y, loss)

    return at(a, b), (at(a + h, b) - at(a - h, b)) / 2 / h, (at(a, b + h) - at(a, b - h)) / 2 / h


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "name", ["poisson", pytest.param("negative_binomial", marks=pytest.mark.slow)]
)
def test_the_crps_at_small_and_large_counts(name, x64):
    make, reference, rows = FAMILIES[name]

    @jax.jit
    def ours(a, b, y):
        losses, pull = jax.vjp(lambda a, b: scores.crps(make(a, b), y), a, b)
        return jnp.stack([losses, *pull(jnp.ones_like(losses))], axis=1)

    for last in [(2, 1, 5), (6.5, 2, 700)]:  # One large count sends all rows the other way.
        with jax.enable_x64(x64):
            found = np.asarray(ours(*np.array([*rows, last], float).T))
        expected = np.array([truth(reference, "crps", *row) for row in (*rows, last)])
        np.testing.assert_allclose(
            found[:, 0], expected[:, 0], *[1e-6, 1e-9] if x64 else [1e-4, 1e-6]
        )
        slack = (1e-5 if x64 else 1e-3) * (np.abs(expected).max(axis=1, keepdims=True) + 1e-2)
        np.testing.assert_array_less(np.abs(found - expected) / slack, 1)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("loss", ["brier", pytest.param("crps", marks=pytest.mark.slow)])
def test_negative_binomial_chains_whose_sums_end_or_do_not(loss, x64):
    make, reference, _ = FAMILIES["negative_binomial"]
    small, y = [(-9, 0), (1, 1), (-2, -3)], np.array([0, 2, 1, 8])
    chains = np.array([[*small, last] for last in [(2.5, 7), (3.9, 7), (2, -2)]])

    @jax.jit
    @jax.vmap
    def ours(rows):
        losses, pull = jax.vjp(lambda a, b: scores.resolve(loss)(make(a, b), y), *rows.T)
        return jnp.stack([losses, *pull(jnp.ones_like(losses))], axis=1)

    expected = [[truth(reference, loss, *row) for row in np.c_[chain, y]] for chain in chains]
    with jax.enable_x64(x64):
        found = ours(chains)
    np.testing.assert_allclose(found, expected, *[1e-5, 1e-7] if x64 else [1e-3, 3e-5])


@pytest.mark.slow
@pytest.mark.parametrize("twice", [jax.hessian, lambda f: jax.jacrev(jax.grad(f))])
def test_second_derivatives_of_a_sum_that_ends(twice):
    make, reference, _ = FAMILIES["negative_binomial"]
    with jax.enable_x64(True):
        found = jax.jit(twice(lambda z: scores.brier(make(*z), 2)))(np.ones(2))

    def slopes(z):
        return np.array(truth(reference, "brier", *z, 2)[1:])

    expected = [(slopes(1 + h) - slopes(1 - h)) / 2e-3 for h in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("large", [3, 700])  # A large count sends all rows the other way.
def test_the_binomial_crps(large, x64):
    rows = [(0, 0.3, 0), (1, 0, 1), (5, -9, 0), (9, 1, 4.5), (50, 3.9, 49), (90, 12, 2), (9, 0, -2)]
    rows += [(90, -12, 80), (500, -4.7, 5), (9, 0, 11), (96, 6, 96), (1500, 0, large)]
    n, t, y = np.transpose(rows)

    @jax.jit
    def ours(t, n):
        return jax.jvp(lambda t: scores.crps(dist.Binomial(n, logits=t), y), (t,), (1 + 0 * t,))

    def summed(t):
        k = np.arange(-2, 1501)[:, None]
        below, left = stats.binom.cdf(k, n, special.expit(t)), (y - k).clip(0, 1)
        return (left * below**2 + (1 - left) * (1 - below) ** 2).sum(0)

    with jax.enable_x64(x64):
        value, slope = ours(t, n)
    np.testing.assert_allclose(value, summed(t), *[1e-9, 1e-11] if x64 else [1e-3, 1e-5])
    change = (summed(t + 1e-5) - summed(t - 1e-5)) / 2e-5
    np.testing.assert_allclose(slope, change, *[1e-6, 1e-7] if x64 else [1e-3, 1e-4])


@pytest.mark.parametrize("x64", [False, True])
def test_binomial_brier_with_a_column_of_trials(x64):
    n = np.array([0, 1, 5, 17, 18, 36, 40, 70, 500, 500, 10**5])
    t = np.array([0.3, 0, -9, 0, 0.1, 0, 0.2, -1, -4.7, 1, -9])
    y = np.round(n * special.expit(t))

    @jax.jit
    def ours(t, n):
        return jax.jvp(lambda t: scores.brier(dist.Binomial(n, logits=t), y), (t,), (1 + 0 * t,))

    def truth(t):
        parts = map(stats.binom, n, special.expit(t))
        return np.array([direct(part, k, "brier") for part, k in zip(parts, y, strict=True)])

    with jax.enable_x64(x64):
        value, slope = ours(t, n)
    np.testing.assert_allclose(value, truth(t), atol=1e-10 if x64 else 1e-5)
    change = (truth(t + 1e-5) - truth(t - 1e-5)) / 2e-5
    np.testing.assert_allclose(slope, change, atol=1e-8 if x64 else 1e-5)
