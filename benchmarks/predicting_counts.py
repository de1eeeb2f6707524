"""The Brier loss and the CRPS of counts as a fit needs them, and as a plain truncated sum."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from vovkjax import scores

CHAINS, ROWS, MEANS, TAIL = 8, 500, (3, 30, 300), 1e-5

# From a mean m and a further parameter r: NumPyro's distribution, and SciPy's.
COUNTS = {
    "poisson": (lambda m, r, n: dist.Poisson(m), lambda m, r, n: stats.poisson(m)),
    "negative_binomial": (
        lambda m, r, n: dist.NegativeBinomial2(m, r),
        lambda m, r, n: stats.nbinom(r, r / (r + m)),
    ),
    "geometric": (
        lambda m, r, n: dist.Geometric(logits=-jnp.log(m)),
        lambda m, r, n: stats.geom(1 / (1 + m), -1),
    ),
    "binomial": (
        lambda m, r, n: dist.Binomial(n, logits=jnp.log(m / (n - m))),
        lambda m, r, n: stats.binom(n, m / n),
    ),
}


def truncated(loss, last):
    """What a user would write, knowing that no row has more than ``TAIL`` beyond ``last``."""
    k = np.arange(last + 1)[:, None]

    def losses(d, y):
        p = jnp.exp(d.log_prob(k))
        if loss == "brier":
            return ((p - (k == y)) ** 2).sum(0) / 2
        return ((p.cumsum(0) - (k >= y)) ** 2).sum(0)

    return losses


def contest(family, loss, mean):
    """Two compiled calls, vovkjax's and the plain one. Each gives every chain's mean loss and its
    gradient, in float32."""
    (make, reference), rng, trials = COUNTS[family], np.random.default_rng(0), 3 * mean
    x, z = rng.uniform(-1, 1, ROWS), np.array([np.log(mean), 0.5, np.log(4)])
    truth = reference(np.exp(z[0] + z[1] * x), np.exp(z[2]), trials)
    y, z = truth.rvs(random_state=rng), z + 0.01 * rng.normal(size=(CHAINS, 3))

    def compiled(losses):
        def risk(z, x, y):
            return losses(make(jnp.exp(z[0] + z[1] * x), jnp.exp(z[2]), trials), y).mean()

        each = jax.jit(jax.vmap(jax.value_and_grad(risk), (0, None, None)))
        arguments = jax.device_put((z, x, y))
        return lambda _: np.column_stack(each(*arguments))

    last = int(max(truth.isf(TAIL).max(), y.max()))
    return compiled(scores.resolve(loss)), compiled(truncated(loss, last))
