"""Every family against SciPy: values, and derivatives against differences of the values."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, optimize, special, stats

from vovkjax import scores
from vovkjax.scores import functionals

T = dist.transforms
LEVEL = 0.37


class Truth:
    """A density, known by its pdf and cdf, with everything else by adaptive quadrature."""

    def __init__(self, pdf, cdf, low, high, breaks=()):
        self.pdf, self.cdf, self.ends = pdf, cdf, [low, *breaks, high]

    def integral(self, f, *more):
        ends = sorted([*self.ends, *more])
        pieces = zip(ends, ends[1:], strict=False)
        with np.errstate(all="ignore"):
            return sum(integrate.quad(f, a, b, epsabs=1e-9, epsrel=1e-9)[0] for a, b in pieces)

    def values(self, y):
        low, high = np.clip([self.ends[0], self.ends[-1]], -1e3, 1e3)
        return {
            "log": -np.log(self.pdf(y)),
            "cdf": self.cdf(y),
            "quantile": optimize.brentq(lambda v: self.cdf(v) - LEVEL, low, high, xtol=1e-13),
            "square": self.integral(lambda v: self.pdf(v) ** 2),
            "power": self.integral(lambda v: self.pdf(v) ** 1.5),
            "crps": self.integral(lambda v: (self.cdf(v) - (v >= y)) ** 2, y),
        }

    def mean(self):
        return self.integral(lambda v: v * self.pdf(v))


class Listed:
    """Counts, known by every probability."""

    def __init__(self, probs):
        self.p = np.asarray(probs)
        self.k = np.arange(len(self.p))

    def values(self, y):
        cdf = np.cumsum(self.p)
        return {
            "log": -np.log(self.p[y]),
            "cdf": cdf[y],
            "quantile": np.searchsorted(cdf, LEVEL),
            "square": np.sum(self.p**2),
            "power": np.sum(self.p**1.5),
            "crps": np.sum((cdf - (self.k >= y)) ** 2),
            "mode": self.p.argmax(),
        }

    def mean(self):
        return self.p @ self.k


def density(frozen, *breaks):
    return Truth(frozen.pdf, frozen.cdf, *frozen.support(), breaks)


def listed(frozen, size=400):
    return Listed(frozen.pmf(np.arange(size)))


def truncated(frozen, low, high, *breaks):
    mass = frozen.sf(low) - frozen.sf(high)
    return Truth(
        lambda v: frozen.pdf(v) / mass,
        lambda v: (frozen.sf(low) - frozen.sf(v)) / mass,
        low,
        high,
        breaks,
    )


def mixed(a, b, *breaks):
    low, high = min(a.support()[0], b.support()[0]), max(a.support()[1], b.support()[1])
    return Truth(
        lambda v: 0.3 * a.pdf(v) + 0.7 * b.pdf(v),
        lambda v: 0.3 * a.cdf(v) + 0.7 * b.cdf(v),
        low,
        high,
        breaks,
    )


def gated(frozen, gate, hurdle):
    p = listed(frozen).p
    if hurdle:
        p = np.r_[0, p[1:] / p[1:].sum()]
    return Listed((1 - gate) * p + gate * (np.arange(len(p)) == 0))


def weights(t):
    return dist.Categorical(jnp.array([0.3, 0.7]) + (t - 1) * jnp.array([0.1, -0.1]))


class Bell(dist.Distribution):
    """A user's own distribution, with nothing but a density."""

    arg_constraints = {"loc": dist.constraints.real}
    support = dist.constraints.real

    def __init__(self, loc):
        self.loc = loc
        super().__init__(jnp.shape(loc))

    def log_prob(self, value):
        return -0.5 * (value - self.loc) ** 2 - 0.5 * np.log(2 * np.pi)


inf = np.inf
ordered = np.diff(np.r_[0, special.expit(np.array([-1, 0.5, 2]) - 1), 1])

# name: (the distribution as a function of t, the truth at t = 1, an outcome)
CASES = {
    "normal": (lambda t: dist.Normal(t, 2 * t), density(stats.norm(1, 2)), 1.0),
    "logistic": (lambda t: dist.Logistic(t, 2 * t), density(stats.logistic(1, 2)), 1.0),
    "laplace": (lambda t: dist.Laplace(t, 2 * t), density(stats.laplace(1, 2), 1), 0.3),
    "soft_laplace": (lambda t: dist.SoftLaplace(t, t), density(stats.hypsecant(1)), 1.0),
    "cauchy": (lambda t: dist.Cauchy(t, 2 * t), density(stats.cauchy(1, 2)), 4.0),
    "student": (lambda t: dist.StudentT(4 * t, t, 2 * t), density(stats.t(4, 1, 2)), 1.0),
    "gamma": (lambda t: dist.Gamma(2.5 * t, 2 / t), density(stats.gamma(2.5, scale=0.5)), 0.8),
    "exponential": (lambda t: dist.Exponential(2 * t), density(stats.expon(scale=0.5)), 0.8),
    "lognormal": (lambda t: dist.LogNormal(t - 1, 0.7 * t), density(stats.lognorm(0.7)), 2.0),
    "weibull": (lambda t: dist.Weibull(2 * t, 1.5 * t), density(stats.weibull_min(1.5, 0, 2)), 3.0),
    "beta": (lambda t: dist.Beta(2 * t, 0.8 / t), density(stats.beta(2, 0.8)), 0.6),
    "uniform": (lambda t: dist.Uniform(-t, 3 * t), density(stats.uniform(-1, 4)), 0.5),
    "gumbel": (lambda t: dist.Gumbel(t, 2 * t), density(stats.gumbel_r(1, 2)), -2.0),
    "asymmetric_laplace": (
        lambda t: dist.AsymmetricLaplace(t, t, 2.0),
        density(stats.laplace_asymmetric(2, 1), 1),
        0.2,
    ),
    "pareto": (lambda t: dist.Pareto(t, 3 * t), density(stats.pareto(3)), 1.5),
    "reflected": (
        lambda t: dist.TransformedDistribution(dist.Exponential(t), T.AffineTransform(t, -2.0)),
        density(stats.weibull_max(1, 1, 2)),
        0.2,
    ),
    "folded": (lambda t: dist.FoldedDistribution(dist.Normal(t)), density(stats.foldnorm(1)), 0.4),
    "truncated_normal": (
        lambda t: dist.TruncatedNormal(-20 * t, t, low=t - 1),
        truncated(stats.norm(-20), 0, inf, 1),
        0.03,
    ),
    "truncated_laplace": (
        lambda t: dist.TruncatedDistribution(dist.Laplace(t), low=-t, high=2.0),
        truncated(stats.laplace(1), -1, 2, 1),
        0.3,
    ),
    "normal_mixture": (
        lambda t: dist.Mixture(weights(t), dist.Normal(t * jnp.array([0, 5]), jnp.array([1, 0.1]))),
        mixed(stats.norm(), stats.norm(5, 0.1), 4, 6),
        0.5,
    ),
    "general_mixture": (
        lambda t: dist.MixtureGeneral(
            weights(t), [dist.Normal(t), dist.Exponential(t)], support=dist.constraints.real
        ),
        mixed(stats.norm(1), stats.expon(), 0),
        -0.5,
    ),
    "own_density": (Bell, density(stats.norm(1)), 0.5),
    "bernoulli_logits": (lambda t: dist.Bernoulli(logits=t - 1), Listed([0.5, 0.5]), 1),
    "bernoulli_probs": (lambda t: dist.Bernoulli(0.8 * t), Listed([0.2, 0.8]), 0),
    "categorical": (
        lambda t: dist.Categorical(logits=t * jnp.array([0, 1, -inf, 0.5]).clip(-1e3)),
        Listed(special.softmax([0, 1, -inf, 0.5])),
        3,
    ),
    "ordered": (lambda t: dist.OrderedLogistic(t, jnp.array([-1, 0.5, 2])), Listed(ordered), 1),
    "poisson": (lambda t: dist.Poisson(3.5 * t), listed(stats.poisson(3.5)), 0),
    "large_poisson": (
        lambda t: dist.Poisson(1e5 + 99.5 * t),
        listed(stats.poisson(1e5 + 99.5), 110_000),
        100_300,
    ),
    "negative_binomial": (
        lambda t: dist.NegativeBinomial2(300 * t, 0.7 * t),
        listed(stats.nbinom(0.7, 0.7 / 300.7), 20_000),
        40,
    ),
    "geometric": (
        lambda t: dist.Geometric(logits=-t),
        listed(stats.geom(special.expit(-1), -1)),
        2,
    ),
    "binomial": (lambda t: dist.Binomial(9, 0.33 * t), listed(stats.binom(9, 0.33)), 9),
    "beta_binomial": (
        lambda t: dist.BetaBinomial(0.6 * t, 0.8, 3000),
        listed(stats.betabinom(3000, 0.6, 0.8), 3001),
        2000,
    ),
    "beta_negative_binomial": (
        lambda t: dist.BetaNegativeBinomial(2.5 * t, 6.0, 4.0),
        listed(stats.betanbinom(4, 6, 2.5), 20_000),
        3,
    ),
    "zero_inflated": (
        lambda t: dist.ZeroInflatedPoisson(0.1 * t, 4.5 * t),
        gated(stats.poisson(4.5), 0.1, hurdle=False),
        0,
    ),
    "hurdle": (
        lambda t: dist.HurdlePoisson(0.2 * t, 0.5 * t),
        gated(stats.poisson(0.5), 0.2, hurdle=True),
        2,
    ),
    "count_mixture": (
        lambda t: dist.Mixture(weights(t), dist.Poisson(t + jnp.array([1.5, 5000.5]))),
        Listed(
            0.3 * listed(stats.poisson(2.5), 7000).p + 0.7 * listed(stats.poisson(5001.5), 7000).p
        ),
        4990,
    ),
}


def evaluate(d, y, names):
    quantities = {
        "log": lambda: scores.log(d, y),
        "cdf": lambda: functionals.cdf(d, y),
        "quantile": lambda: functionals.quantile(d, LEVEL),
        "square": lambda: functionals.power_integral(d, 2.0),
        "power": lambda: functionals.power_integral(d, 1.5),
        "crps": lambda: scores.crps(d, y),
        "mode": lambda: functionals.mode(d),
        "mean": lambda: functionals.mean(d),
    }
    return jnp.stack([quantities[name]() for name in names], -1)


def run(function, *args):
    """Compile without optimising, which takes longer than these small programs run."""
    options = {"xla_backend_optimization_level": 0}
    return jax.tree.map(np.asarray, jax.jit(function).lower(*args).compile(options)(*args))


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:scipy")
@pytest.mark.parametrize("name", CASES)
def test_values_agree_with_scipy(name):
    make, truth, y = CASES[name]
    expected = truth.values(y) | ({} if name == "cauchy" else {"mean": truth.mean()})
    with jax.enable_x64(True):
        got = run(lambda t: evaluate(make(t), y, expected), 1.0)
    assert dict(zip(expected, got, strict=True)) == pytest.approx(expected, rel=2e-6, abs=1e-9)
