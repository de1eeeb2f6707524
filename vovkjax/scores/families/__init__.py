"""NumPyro's distributions, seen as forecasts."""

from __future__ import annotations

from collections.abc import Callable

import numpyro.distributions as dist
from numpyro.distributions import Distribution

from vovkjax.scores.families import (
    continuous,
    counts,
    derived,
    finite,
    location_scale,
    mixtures,
    points,
    skewed,
)
from vovkjax.scores.families.base import Family
from vovkjax.scores.quadrature import Grid
from vovkjax.scores.wrappers import unwrap

# Keyed by name, since NumPyro releases differ in which classes they have.
FAMILIES: dict[str, Callable[..., Family]] = {
    "BernoulliLogits": finite.BernoulliLogits,
    "BernoulliProbs": finite.BernoulliProbs,
    "CategoricalLogits": finite.CategoricalLogits,
    "CategoricalProbs": finite.CategoricalProbs,
    "OrderedLogistic": finite.OrderedLogistic,
    "Poisson": counts.Poisson,
    "GammaPoisson": counts.NegativeBinomial,
    "GeometricLogits": counts.Geometric,
    "GeometricProbs": counts.Geometric,
    "BinomialLogits": counts.Binomial,
    "BinomialProbs": counts.Binomial,
    "BetaBinomial": counts.BetaBinomial,
    "BetaNegativeBinomial": counts.BetaNegativeBinomial,
    "Normal": location_scale.Normal,
    "Logistic": location_scale.Logistic,
    "Laplace": location_scale.Laplace,
    "SoftLaplace": location_scale.SoftLaplace,
    "Cauchy": location_scale.Cauchy,
    "StudentT": location_scale.StudentT,
    "Gamma": skewed.Gamma,
    "Exponential": skewed.Exponential,
    "LogNormal": skewed.LogNormal,
    "Weibull": skewed.Weibull,
    "Beta": skewed.Beta,
    "Kumaraswamy": skewed.Kumaraswamy,
    "Uniform": skewed.Uniform,
    "AsymmetricLaplace": skewed.AsymmetricLaplace,
    "AsymmetricLaplaceQuantile": skewed.AsymmetricLaplace,
    "VonMises": skewed.VonMises,
    "Delta": points.Delta,
    "Dirichlet": points.Dirichlet,
    "MultivariateStudentT": points.MultivariateStudentT,
    **dict.fromkeys(["Gumbel", "Gompertz", "HalfNormal", "Dagum"], continuous.Invertible),
    **dict.fromkeys(["HalfCauchy", "Levy"], continuous.Meanless),
    **dict.fromkeys(
        [f"{side}TruncatedDistribution" for side in ("Left", "Right", "TwoSided")],
        derived.Truncated,
    ),
    **dict.fromkeys(
        [f"{side}TruncatedGamma" for side in ("Left", "Right", "TwoSided")], derived.TruncatedGamma
    ),
    "FoldedDistribution": derived.folded,
    "TransformedDistribution": derived.transformed,
    "ZeroInflatedProbs": mixtures.ZeroInflated,
    "HurdleProbs": mixtures.hurdle,
    "_MixtureBase": mixtures.mixture,
    **dict.fromkeys(
        ["MultivariateNormal", "LowRankMultivariateNormal", "MatrixNormal", "GaussianRandomWalk"],
        points.Gaussian,
    ),
    **dict.fromkeys(["CAR", "CirculantNormal", "GaussianStateSpace"], points.Gaussian),
    **dict.fromkeys(
        [f"{side}CensoredDistribution" for side in ("Left", "Right", "Interval")], points.Uneven
    ),
}


def view(distribution: Distribution, grid: Grid | None = None) -> Family:
    """The forecast that the distribution inside any wrappers makes."""
    d = unwrap(distribution)[0]
    shared = grid or Grid()
    return _family(d)(d, shared, lambda part: view(part, shared))


def _family(d: Distribution) -> Callable[..., Family]:
    for cls in type(d).__mro__:
        if cls.__module__.startswith(dist.__name__):
            if cls.__name__ in FAMILIES:
                return FAMILIES[cls.__name__]
        elif "log_prob" in vars(cls):
            break  # A subclass with its own density cannot use its parent's formulas.
    if d.event_dim:
        return points.Opaque
    return counts.OtherCounts if d.support and d.support.is_discrete else continuous.OtherContinuous
