"""How each observed site is predicted, and the largest eta that keeps the guarantee.

Suppose that entry k of a row, scaled by cₖ, is ηₖ-mixable. By Hölder's inequality their sum is
η-mixable where 1/η = Σ cₖ/ηₖ. So k equal losses divide eta by k. Log losses are the exception:
their sum is one joint log loss, and counts once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import numpyro.distributions as dist

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.models.run import Outcome
from vovkjax.online import games
from vovkjax.online.settings import ROUNDING
from vovkjax.results.mixture.scoring import unclipped
from vovkjax.scores import Score
from vovkjax.scores.families import finite, points, view
from vovkjax.scores.families.base import Family, is_static
from vovkjax.target.devices import precision
from vovkjax.target.programs import Program
from vovkjax.target.target import Target, execute

_ON_PROBABILITY = (scores.log, scores.hellinger, scores.squared_probability)


class Substitution(NamedTuple):
    """Vovk's substitution function, applied to each particle's ``source``.

    The rule is the game's at the rate ``eta``. A "cdf" omits its last value, which is 1.
    """

    game: games.Game
    eta: float
    source: Literal["probs", "cdf", "mean"]


class Site(NamedTuple):
    """An observed site.

    Attributes:
        shape: of one row's outcome.
        classes: their number, if the forecast is a table of probabilities; otherwise 0.
        scoring: how the loss of the prediction is found. A "joint" log loss follows from the
            particles' losses. "probs", "mean" and "density" name the average over particles that
            the score needs. Anything else takes the "whole" mixture, or a ``substitution``.
    """

    name: str
    score: Score
    shape: tuple[int, ...]
    classes: int
    binary: bool
    point: bool
    scoring: Literal["joint", "probs", "mean", "density", "whole", "substituted"]
    substitution: Substitution | None = None

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        """The ledger holds a table's probabilities, and any other forecast's mean."""
        return (*self.shape, self.classes) if self.classes and not self.as_point else self.shape

    @property
    def as_point(self) -> bool:
        """Whether substitution gives a mean, from which no distribution follows."""
        return bool(self.substitution and self.substitution.source == "mean")


class Plan(NamedTuple):
    """``why_no_bound`` is None if every round's loss is at most its mix loss."""

    sites: tuple[Site, ...]
    eta: float
    why_no_bound: str | None

    @property
    def width(self) -> int:
        """How many numbers a round's predictions are."""
        return sum(math.prod(site.prediction_shape) for site in self.sites)


class _Limits(NamedTuple):
    """A site with the 1/η that it takes up under the mixture, and at best."""

    site: Site
    by_mixture: float
    at_best: float
    why_none: str = ""


def require_possible_guarantee(losses: Iterable[Score]) -> None:
    """Refuse, before any row, a loss that is not mixable even on two classes."""
    family = view(dist.BernoulliProbs(np.float64(0.5), validate_args=False))
    for score in losses:
        if score.facts(family).mixability is None:
            raise _needs_eta(f"The {score.name} loss is not known to be mixable at any eta.")


def _needs_eta(why: str) -> ModelError:
    return ModelError(f"Pass eta=. {why} So no learning rate has a regret guarantee.")


def plan(one: Target, eta: float | None) -> Plan:
    """The plan for the one-row problem ``one``: by the mixture if eta allows that."""
    found: list[_Limits] = []
    stated: list[str] = []

    def trace(z: Any, arrays: Any) -> None:
        for name, outcome in execute(one.bound, one.baked, arrays, z=z).outcomes.items():
            if name in one.scores:
                found.append(_limits(name, outcome, one.scores[name]))
            else:
                stated.append(f"Site {name!r} states its own loss, which forecasts nothing.")

    with precision(np.float64):
        Program(trace, np.zeros(one.dim), one.host_arrays)
    joint = any(limits.site.scoring == "joint" for limits in found)
    by_mixture = joint + sum(limits.by_mixture for limits in found)
    at_best = joint + sum(limits.at_best for limits in found)
    why = next(iter(stated + [limits.why_none for limits in found if limits.why_none]), None)
    if eta is None:
        if why:
            raise _needs_eta(why)
        eta = 1 / at_best
    if not why and eta * at_best > ROUNDING:
        why = f"eta={eta:g} is too large: here the bound needs eta ≤ {1 / at_best:g}."
    substitutes = not why and eta * by_mixture > ROUNDING

    def settled(site: Site) -> Site:
        if not (substitutes and site.substitution):
            return site._replace(substitution=None)
        rule = site.substitution._replace(eta=site.substitution.eta * eta * at_best)
        return site._replace(scoring="substituted", substitution=rule)

    return Plan(tuple(settled(limits.site) for limits in found), eta, why)


def _limits(name: str, outcome: Outcome, score: Score) -> _Limits:
    family, scale = view(outcome.distribution), outcome.scale
    assert outcome.y is not None
    shape = np.broadcast_shapes(outcome.y.shape, outcome.distribution.shape())[1:]
    classes = int(family.support_bounds()[1]) + 1 if isinstance(family, finite.Table) else 0
    binary = isinstance(family, finite.BernoulliLogits | finite.BernoulliProbs)
    point, facts, inner = isinstance(family, points.Delta), score.facts(family), unclipped(score)
    site = Site(name, score, shape, classes, binary, point, "whole")
    if score == scores.log and is_static(scale) and np.all(scale == 1):
        return _Limits(site._replace(scoring="joint"), 0, 0)
    if inner in _ON_PROBABILITY:
        site = site._replace(scoring="density")
    elif classes:
        site = site._replace(scoring="probs")
    elif inner == scores.squared_error or point and inner != scores.zero_one:
        site = site._replace(scoring="mean")
    if facts.exp_concavity is None or facts.mixability is None:
        why = f"The {score.name} loss of a {type(family.d).__name__} is not known to be mixable."
        return _Limits(site, math.inf, math.inf, why)
    if not (is_static(scale) and np.all(np.asarray(scale) >= 0)):
        why = f"Site {name!r} is scaled by weights that have no known limit."
        return _Limits(site, math.inf, math.inf, why)
    entries = shape[: len(shape) - family.d.event_dim]
    weight = float(np.broadcast_to(scale, (1, *entries)).sum())
    site = site._replace(substitution=_substitution(inner, family, site, facts.mixability))
    best = facts.mixability if site.substitution else facts.exp_concavity
    return _Limits(site, weight / facts.exp_concavity, weight / best)


def _substitution(score: Score, family: Family, site: Site, limit: float) -> Substitution | None:
    """The rule at the largest eta, where its prediction can be stated in finitely many numbers."""
    if score == scores.brier and site.classes:
        return Substitution(games.Brier(), limit, "probs")
    if score == scores.squared_probability and site.classes == 2:
        return Substitution(games.SquaredProbability(), limit, "probs")
    if score == scores.crps and site.classes or score == scores.squared_error and site.classes == 2:
        return Substitution(games.Square((0.0, 1.0)), 4.0, "cdf")
    if score == scores.squared_error and not family.d.event_dim:
        return Substitution(games.Square(family.static_bounds()), limit, "mean")
    return None
