"""The rules themselves, wrappers, constants, own functions and refusals."""

import doctest
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scoringrules
from scipy import special, stats
from test_scores_families import run

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.scores import functionals

inf = math.inf


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_the_example_in_the_docstring():
    result = doctest.testmod(scores)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("y", [2, 2.0])
def test_every_rule_on_three_classes(y):
    p = np.array([0.5, 0.3, 0.2])
    expected = {
        scores.log: -np.log(0.2),
        scores.brier: 0.5 * (0.25 + 0.09 + 0.64),
        scores.hellinger: (1 - np.sqrt(0.2)) ** 2,
        scores.spherical: 1 - 0.2 / np.linalg.norm(p),
        scores.squared_probability: 0.32,
        scores.density_power(0.5): np.sum(p**1.5) / 1.5 - np.sqrt(0.2) / 0.5,
        scores.crps: 0.25 + 0.64,
        scores.squared_error: 0.5 * 1.3**2,
        scores.absolute: 2,
        scores.pinball(0.7): 0.7,
        scores.zero_one: 1,
        scores.clipped("log", 0, 1): 1,
    }
    got = run(lambda p: [score(dist.Categorical(p), y) for score in expected], p)
    np.testing.assert_allclose(got, list(expected.values()), rtol=1e-12)


def test_a_point_forecast():
    u, y = np.array([1.0, 3.0, 0.0]), np.array([1, 1, 2])
    expected = {
        scores.squared_error: [0, 2, 2],
        scores.absolute: [0, 2, 2],
        scores.crps: [0, 2, 2],
        scores.pinball(0.75): [0, 0.5, 1.5],
        scores.zero_one: [0, 1, 1],
    }
    got = run(lambda u: [score(dist.Delta(u), y) for score in expected], u)
    np.testing.assert_allclose(got, list(expected.values()))
    vector = run(lambda u: [score(dist.Delta(u, event_dim=1), y) for score in expected], u)
    np.testing.assert_allclose(vector, [4, 4, 4, 2, 1])
    assert np.isnan(run(lambda u: scores.zero_one(dist.Delta(u), 1), np.nan))


def test_crps_agrees_with_scoringrules():
    y = np.array([0.0, 0.4, 3.0, 25.0])

    def ours(y):
        families = dist.Normal(1, 2), dist.StudentT(3, 1, 2), dist.Poisson(4.0), dist.Gamma(2, 3)
        return [scores.crps(d, y) for d in families]

    theirs = [
        scoringrules.crps_normal(y, 1.0, 2.0),
        scoringrules.crps_t(y, 3.0, 1.0, 2.0),
        scoringrules.crps_poisson(y, 4.0),
        scoringrules.crps_gamma(y, 2.0, 3.0),
    ]
    np.testing.assert_allclose(run(ours, y), theirs, rtol=1e-9)


def test_vectors_under_brier():
    cov, y = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([0.3, 0.7])

    def losses(y):
        normal = dist.MultivariateNormal(jnp.zeros(2), cov)
        student = dist.MultivariateStudentT(4.0, jnp.zeros(1), jnp.eye(1))
        pairs = [
            (dist.Dirichlet(jnp.array([2.0, 3.0])), y),
            (dist.Beta(2.0, 3.0), y[0]),
            (student, y[:1]),
            (dist.StudentT(4.0), y[0]),
            (normal, y),
        ]
        return [scores.brier(*pair) for pair in pairs]

    dirichlet, beta, vector_t, scalar_t, normal = run(losses, y)
    square = stats.multivariate_normal(cov=2 * cov).pdf([0, 0])
    assert normal == pytest.approx(square / 2 - stats.multivariate_normal(cov=cov).pdf(y))
    np.testing.assert_allclose([dirichlet, vector_t], [beta, scalar_t])


def test_a_hurdle_on_a_density():
    def losses(y):
        d = dist.HurdleDistribution(dist.Exponential(1.0), gate=0.25)
        return scores.log(d, y), scores.crps(d, y), scores.absolute(d, y)

    y = np.array([0.0, 2.0])
    log, crps, absolute = run(losses, y)
    np.testing.assert_allclose(log, [np.log(4), 2 - np.log(0.75)])
    np.testing.assert_allclose(crps, y - 1.5 * (1 - np.exp(-y)) + 0.75**2 / 2, rtol=1e-6)
    np.testing.assert_allclose(absolute, np.abs(y - np.log(1.5)))


def test_a_rule_takes_any_forecast():
    coin = SimpleNamespace(
        discrete=True, log_prob=lambda y: np.log(0.75), power_integral=lambda power: 0.625
    )
    assert scores.brier.of(coin, 1) == pytest.approx(0.0625)


def test_nested_wrappers_score_entry_by_entry():
    rows, columns = np.array([True, False, True]), np.array([True, False])
    y = np.array([[1.0, np.nan], [np.nan, np.nan], [3.0, np.nan]])

    def total(loc):
        d = dist.Normal(loc).expand([2]).mask(columns).to_event(1).expand([3]).mask(rows)
        losses = scores.log(d, y)
        return losses.sum(), losses

    gradient, losses = run(jax.grad(total, has_aux=True), 0.5)
    np.testing.assert_allclose(losses, np.nan_to_num(-stats.norm.logpdf(y, 0.5)))
    assert gradient == pytest.approx(-3)
    assert run(lambda y: scores.log(dist.Gamma(2.0).mask(False), y), np.nan) == 0


def test_only_wrappers_are_unwrapped():
    d = dist.LogNormal()
    assert scores.unwrap(d.expand([2]).to_event(1)) == (d, None)


def test_boolean_outcomes():
    got = run(lambda t: scores.brier(dist.Bernoulli(logits=t), np.array([True, False])), 1.0)
    np.testing.assert_allclose(got, (special.expit(1) - np.array([1, 0])) ** 2)


def test_an_own_function_gets_the_base_and_valid_outcomes():
    score = scores.resolve(lambda d, y: jnp.log(y) * d.loc)
    mask, y = np.array([True, False]), np.array([np.e, np.nan])
    value, gradient = run(
        jax.value_and_grad(lambda t: score(dist.LogNormal(t).mask(mask), y).sum()), 2.0
    )
    assert (value, gradient) == pytest.approx((2, 1))
    assert score.smoothness == "unknown"
    assert score.range(dist.Normal()) == (-inf, inf)


@pytest.mark.parametrize(
    ("loss", "make", "message"),
    [
        ("log", dist.Delta, "log cannot score a Delta.*squared_error"),
        ("brier", dist.Delta, "brier cannot score a Delta"),
        ("squared_error", dist.Cauchy, "squared_error cannot score a Cauchy.*absolute"),
        ("zero_one", dist.Normal, "zero_one cannot score a Normal"),
        ("brier", lambda x: dist.HurdleGamma(0.5, x, 1.0), "brier cannot score a HurdleGamma"),
        ("crps", dist.Dirichlet, "crps cannot score a Dirichlet"),
        ("log", lambda x: dist.Normal(x[:2]), r"shape \(3,\).*shape \(2,\)"),
        (lambda d, y: d.log_prob(y).sum(), dist.Normal, r"shape \(\).*do not sum"),
        (lambda d, y: d.loc[:, None] - y, dist.Normal, r"shape \(3, 3\)"),
        (lambda d, y: d.icdf(0.5), dist.Poisson, "functionals"),
        ("Brier", dist.Normal, "'brier'.*pinball"),
        (scores.pinball, dist.Normal, r"pinball\(level\)"),
    ],
)
def test_refusals(loss, make, message):
    with pytest.raises(ModelError, match=message):
        jax.eval_shape(lambda x: scores.resolve(loss)(make(x), x), np.ones(3))


@pytest.mark.parametrize(
    ("maker", "arguments"),
    [
        (scores.pinball, (1,)),
        (scores.pinball, (np.nan,)),
        (scores.pinball, ("half",)),
        (scores.density_power, (0,)),
        (scores.clipped, ("log", 2, 1)),
        (scores.clipped, ("log", 0, inf)),
    ],
)
def test_bad_arguments(maker, arguments):
    with pytest.raises(ModelError, match=maker.__name__):
        maker(*arguments)


def test_invalid_parameters_give_nan():
    def losses(bad):
        families = [
            dist.Normal(0, bad),
            dist.Poisson(bad),
            dist.Bernoulli(1 - bad),
            dist.Categorical(jnp.stack([1 - bad, bad])),
            dist.NegativeBinomial2(bad, 1.0),
            dist.Uniform(0, bad),
            dist.ZeroInflatedPoisson(0.5, bad),
        ]
        rules = scores.log, scores.squared_error, scores.clipped("hellinger", 0, 1)
        return [score(d, 0) for d in families for score in rules]

    assert np.isnan(run(losses, -0.5)).all()


@pytest.mark.parametrize(
    ("score", "d", "facts"),
    [
        (scores.log, lambda: dist.Poisson(1.0), ((0, inf), 1, 1, False)),
        (scores.brier, lambda: dist.Poisson(1.0), ((0, 1), 0.5, 2, True)),
        (scores.brier, dist.Normal, ((-inf, inf), None, None, True)),
        (scores.hellinger, lambda: dist.Bernoulli(0.5), ((0, 1), 27 / 8, 27 / 8, True)),
        (scores.squared_probability, lambda: dist.Bernoulli(0.5), ((0, 0.5), 1, 4, True)),
        (scores.squared_error, lambda: dist.Binomial(4, 0.5), ((0, 8), 1 / 16, 1 / 4, True)),
        (scores.squared_error, dist.Delta, ((0, inf), None, None, False)),
        (scores.crps, lambda: dist.Uniform(1, 3), ((0, 2), 1 / 4, 1, True)),
        (scores.absolute, lambda: dist.Binomial(jnp.sum(4), 0.5), ((0, inf), None, None, True)),
        (scores.pinball(0.25), lambda: dist.Beta(1, 1), ((0, 0.75), None, None, True)),
        (scores.density_power(1), lambda: dist.Poisson(1.0), ((-0.5, 0.5), None, None, True)),
        (scores.clipped("log", -1, 5), lambda: dist.Poisson(1.0), ((0, 5), None, None, True)),
    ],
)
def test_constants_are_known_while_tracing(score, d, facts):
    def check():
        members = score.range, score.exp_concavity, score.mixability, score.saturates
        assert tuple(member(d().expand([3])) for member in members) == facts

    jax.eval_shape(check)


def test_scores_are_values():
    assert len({scores.pinball(0.5), scores.pinball(0.5), scores.pinball(0.6), scores.log}) == 3
    assert scores.resolve(max) == scores.resolve(max) != scores.resolve(min)
    assert repr(scores.clipped("log", 0, 5)) == "vovkjax.scores.clipped(log, 0.0, 5.0)"
    kinds = [scores.resolve(name).smoothness for name in ("crps", "absolute", "zero_one")]
    assert kinds == ["smooth", "kinked", "flat"]
    with pytest.raises(AttributeError):
        scores.pinball(0.5).level = 0.1


def test_outcomes():
    assert functionals.outcomes(dist.Binomial(3, 0.5)).tolist() == [0, 1, 2, 3]
    assert functionals.outcomes(dist.Poisson(1.0)) is None


def test_the_error_estimate_tells_good_quadrature_from_bad():
    def errors(sharpness):
        assert scores.crps.error(dist.Normal(sharpness), 1.0) is None
        assert scores.brier.error(dist.Binomial(9, 1 / sharpness), 1) is None
        # The integral of the squared density diverges at zero once the first shape is below ½.
        return scores.brier.error(dist.Kumaraswamy(sharpness, 2.0), 0.5)

    good, bad = run(errors, np.array([2.0, 0.4]))
    assert good < 1e-8 and bad > 1
