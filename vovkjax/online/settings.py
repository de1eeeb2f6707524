"""The options of ``Experts``, checked, and the game and rule that they choose."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import numpyro.distributions as dist

from vovkjax import options, scores
from vovkjax.errors import ModelError
from vovkjax.online import games
from vovkjax.online.rules import Adaptive, Exponential, MLPoly, Rule
from vovkjax.scores.custom import Clipped, Function
from vovkjax.scores.distance_rules import DistanceRule, Pinball
from vovkjax.scores.families import view
from vovkjax.scores.score import Facts

Kind = Literal["points", "classes", "grid"]
RULES = ("aggregating", "mlpol", "hedge", "adahedge")
ROUNDING = 1 + 1e-12  # an eta that the user computed as the limit counts as the limit

_ON_CLASSES: dict[scores.Score, games.Game] = {
    scores.log: games.Log(),
    scores.brier: games.Brier(),
    scores.hellinger: games.Hellinger(),
    scores.squared_probability: games.SquaredProbability(),
    scores.zero_one: games.ZeroOne(),
}


class Settings(NamedTuple):
    """All that is known before any advice. ``kind`` is None if only the advice can tell."""

    score: scores.Score
    kind: Kind | None
    rule: str
    eta: float | None
    prior: np.ndarray | None
    names: tuple[Any, ...] | None
    bounds: tuple[float, float] | None
    share: float
    delay: int
    classes: tuple[Any, ...] | None
    grid: tuple[float, ...] | None


def settle(
    loss: Any, rule: Any, eta: Any, prior: Any, bounds: Any, share: Any, delay: Any,
    classes: Any, grid: Any,
) -> Settings:  # fmt: skip
    """Check each option, and each against the others."""
    score = scores.resolve(loss)
    kind = _kind(score)
    if eta is not None and not 0 < (eta := _real("eta", eta)) < math.inf:
        raise ModelError(f"eta must be positive and finite; got {eta}.")
    if not 0 <= (share := _real("share", share)) < 1:
        raise ModelError(f"share must be at least 0 and less than 1; got {share}.")
    bounds = None if bounds is None else _increasing("bounds", bounds, pair=True)
    if grid is not None:
        grid = _increasing("grid", grid, pair=False)
        if kind != "grid" or bounds not in (None, (grid[0], grid[-1])):
            raise ModelError('grid is for loss="crps", and its ends are the bounds.')
        bounds = grid[0], grid[-1]
    if kind == "grid" and bounds is None:
        raise ModelError(
            "The CRPS loss must know where the distribution functions are given. Pass grid=, or "
            "bounds=(low, high) for evenly spaced points from low to high."
        )
    if classes is not None:
        if kind not in ("classes", None):
            raise ModelError(f"classes is for probabilities, which {score.name} does not score.")
        kind, classes = "classes", distinct("classes", classes, 2)
    if kind == "classes" and bounds not in (None, (0, 1)):
        raise ModelError(f"{score.name} scores classes, which need no bounds. Leave them out.")
    weights, names = _prior(prior)
    rule = _rule(score, rule, eta)
    delay = options.whole("delay", delay, 0)
    found = Settings(score, kind, rule, eta, weights, names, bounds, share, delay, classes, grid)
    provisional_rule(found)
    return found


def provisional_rule(settings: Settings) -> Rule:
    """The rule before any advice is seen. It raises if the options leave eta undetermined."""
    return rule_for(settings, facts(settings, len(settings.classes or (0, 1))), np.ones(1))


def distinct(name: str, labels: Any, least: int) -> tuple[Any, ...]:
    """The labels as a tuple, if there are enough of them and no two are equal."""
    try:
        found = tuple(labels.tolist() if hasattr(labels, "tolist") else labels)
        valid = not isinstance(labels, set | frozenset) and len(set(found)) == len(found) >= least
    except TypeError:
        valid = False
    if not valid:
        raise ModelError(f"{name} must list {least} or more distinct labels; got {labels!r}.")
    return found


def by_name(value: Any) -> tuple[tuple[Any, ...], list[Any]] | None:
    """The names and entries of a mapping or a labelled pandas Series; None for anything else."""
    if isinstance(value, Mapping):
        return tuple(value), list(value.values())
    index = getattr(value, "index", None)
    if not hasattr(index, "tolist") or value.ndim != 1:
        return None
    unlabelled = (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)
    return None if unlabelled else (tuple(value.index.tolist()), value.tolist())


def facts(settings: Settings, entries: int) -> Facts:
    """The loss's range and constants, for forecasts with this many entries."""
    score = settings.score
    if score in _ON_CLASSES:
        uniform = dist.CategoricalProbs(np.full(entries, 1 / entries), validate_args=False)
        return score.facts(view(uniform))
    if not isinstance(score, DistanceRule) or settings.bounds is None:
        return Facts()
    worst, eta = score.on_interval(settings.bounds[1] - settings.bounds[0])
    return Facts(0, worst, eta, None if eta is None else 4 * eta)


def game_for(settings: Settings, entries: int) -> games.Game | None:
    """The loss as a formula on arrays, if it has one."""
    score = settings.score
    if score == scores.squared_error:
        return games.Square(settings.bounds)
    if score == scores.absolute:
        return games.Kinked(1.0, 1.0)
    if isinstance(score, Pinball):
        return games.Kinked(score.level, 1 - score.level)
    if score == scores.crps and settings.bounds:
        return games.Crps(settings.grid or tuple(np.linspace(*settings.bounds, entries).tolist()))
    return _ON_CLASSES.get(score)


def rule_for(settings: Settings, known: Facts, prior: np.ndarray) -> Rule:
    """The rule, with the largest eta that keeps its guarantee unless the user chose one."""
    prior, share = prior[:, None], settings.share or None
    log_count = math.log(max(int(np.count_nonzero(prior)), 2))
    if settings.rule == "mlpol":
        return MLPoly(prior, share)
    if settings.rule == "adahedge":
        return Adaptive(prior, share, log_count, None)
    hedge = settings.rule == "hedge"
    if eta := settings.eta or (known.exp_concavity if hedge else known.mixability):
        return Exponential(prior, share, eta)
    if hedge and known.high < math.inf:
        # Regret is at most (log M)/η_n + Σ η_t c²/8 for losses of range c; this pace balances them.
        return Adaptive(prior, share, log_count, 2 * math.sqrt(log_count) / known.high)
    score = settings.score
    bounds_help = score == scores.squared_error or hedge and isinstance(score, DistanceRule)
    raise ModelError(
        f"No eta is known to keep the guarantee of rule={settings.rule!r} for {score.name}. "
        f"Give {'bounds=(low, high) or ' * bounds_help}eta=, or use rule='mlpol' or 'adahedge', "
        "which tune themselves."
    )


def _kind(score: scores.Score) -> Kind | None:
    if isinstance(score, Clipped):
        if (inner := _kind(score.loss)) == "grid":
            raise ModelError("Experts cannot clip CRPS. On a grid it is bounded already.")
        return inner
    if isinstance(score, Function):
        return None
    if isinstance(score, DistanceRule):
        return "grid" if score == scores.crps else "points"
    return "classes"


def _rule(score: scores.Score, rule: Any, eta: float | None) -> str:
    if rule is None:
        if score == scores.crps or score in _ON_CLASSES and score != scores.zero_one:
            return "aggregating"
        if eta is None:
            return "mlpol"
        return "aggregating" if score == scores.squared_error else "hedge"
    if not isinstance(rule, str) or rule not in RULES:
        raise ModelError(f"rule must be one of {', '.join(map(repr, RULES))}; got {rule!r}.")
    if eta is not None and rule in ("mlpol", "adahedge"):
        raise ModelError(f"rule={rule!r} sets its own rates. Leave eta out, or use rule='hedge'.")
    return rule


def _real(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real) or isinstance(number, bool):
        raise ModelError(f"{name} must be a number; got {value!r}.")
    return float(number)


def vector(value: Any) -> np.ndarray:
    """The value as a vector of finite floats, or an empty vector if it is no such thing."""
    try:
        found = np.array(value, float)
    except (TypeError, ValueError):
        return np.empty(0)
    return found if found.ndim == 1 and np.isfinite(found).all() else np.empty(0)


def _increasing(name: str, value: Any, *, pair: bool) -> tuple[float, ...]:
    found = vector(value)
    if len(found) < 2 or pair and len(found) > 2 or (np.diff(found) <= 0).any():
        what = "(low, high), with low < high" if pair else "two or more increasing numbers"
        raise ModelError(f"{name} must be {what}, all finite; got {value!r}.")
    return tuple(found.tolist())


def _prior(prior: Any) -> tuple[np.ndarray | None, tuple[Any, ...] | None]:
    if prior is None:
        return None, None
    names, entries = by_name(prior) or (None, prior)
    weights = vector(entries)
    if (weights < 0).any() or not weights.any():
        raise ModelError(
            "prior must be one finite weight per expert, none negative and not all zero, as a "
            f"list or a mapping from names; got {prior!r}."
        )
    weights /= weights.max()
    return weights / weights.sum(), names and distinct("prior", names, 1)
