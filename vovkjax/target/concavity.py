"""Show from a model's trace that its log posterior is concave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpyro.distributions as dist

from vovkjax.models.run import Run
from vovkjax.scores import Score, log, unwrap
from vovkjax.target.flow import AFFINE, CONSTANT, EXPONENTIAL, SCALE, SIGMOID, constant

# The log density is concave if this parameter has this form and the others are constant.
_CONCAVE: dict[type, tuple[str, str]] = {
    **dict.fromkeys((dist.Normal, dist.Laplace, dist.Logistic), ("loc", AFFINE)),
    dist.MultivariateNormal: ("loc", AFFINE),
    **dict.fromkeys((dist.BernoulliLogits, dist.BinomialLogits), ("logits", AFFINE)),
    **dict.fromkeys((dist.CategoricalLogits, dist.GeometricLogits), ("logits", AFFINE)),
    **dict.fromkeys((dist.BernoulliProbs, dist.BinomialProbs), ("probs", SIGMOID)),
    **dict.fromkeys((dist.Poisson, dist.Exponential), ("rate", EXPONENTIAL)),
}
_CONVEX_IN_LOCATION = ("squared_error", "absolute", "pinball", "crps")


def parameters(distribution: dist.Distribution) -> dict[str, Any]:
    """The parameters whose flows :func:`is_concave` reads."""
    base = unwrap(distribution)[0]
    if type(base) is dist.Delta:
        return {"loc": base.v}
    if type(base) is dist.MultivariateNormal:
        return {"loc": base.loc, "scale": base.scale_tril}
    return {p: getattr(base, p) for p in base.arg_constraints} if type(base) in _CONCAVE else {}


def is_concave(run: Run, scores: Mapping[str, Score], flow: Mapping[str, Any]) -> bool:
    """Whether every site's term is concave, with any scales in ``flow`` held fixed."""

    def term(name: str, score: Score) -> bool:
        kind = type(unwrap(run.sites[name].distribution)[0])
        if score == log and kind in _CONCAVE:
            moving, form = _CONCAVE[kind]
        elif kind in (dist.Normal, dist.Delta) and score.name.startswith(_CONVEX_IN_LOCATION):
            moving, form = "loc", AFFINE
        else:
            return False
        given = flow["parameters"][name]
        others = {value.form for parameter, value in given.items() if parameter != moving}
        return given[moving].form in (form, CONSTANT) and others <= {CONSTANT, SCALE}

    def prior(name: str) -> bool:
        form = flow["values"][name].form
        return form == SCALE or (form == AFFINE and (run.latents[name].improper or term(name, log)))

    def loss(name: str) -> bool:
        known = name in scores and scores[name].built_in
        return known and constant(flow["rest"][name]) and term(name, scores[name])

    return not run.prior_factors and all(map(prior, run.latents)) and all(map(loss, run.outcomes))
