"""Losses: functions from a forecast and an outcome to a number, lower being better.

>>> import numpyro.distributions as dist
>>> float(brier(dist.Bernoulli(probs=0.75), 1))
0.0625
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from vovkjax.errors import ModelError
from vovkjax.scores import custom, density_rules, distance_rules, functionals
from vovkjax.scores.forecast import Forecast
from vovkjax.scores.score import Score
from vovkjax.scores.wrappers import unwrap

__all__ = [
    "Forecast",
    "Loss",
    "Score",
    "absolute",
    "brier",
    "clipped",
    "crps",
    "density_power",
    "functionals",
    "hellinger",
    "log",
    "pinball",
    "resolve",
    "spherical",
    "squared_error",
    "squared_probability",
    "unwrap",
    "zero_one",
]

Loss = str | Score | Callable[..., Any]

log: Score = density_rules.Log()
brier: Score = density_rules.Brier()
hellinger: Score = density_rules.Hellinger()
spherical: Score = density_rules.Spherical()
squared_probability: Score = density_rules.SquaredProbability()
crps: Score = distance_rules.Crps()
squared_error: Score = distance_rules.SquaredError()
absolute: Score = distance_rules.Absolute()
zero_one: Score = distance_rules.ZeroOne()

NAMED = {
    score.name: score
    for score in (log, brier, hellinger, spherical, squared_probability)
    + (crps, squared_error, absolute, zero_one)
}


def pinball(level: float) -> Score:
    """The loss that elicits the ``level``-quantile: max(level × r, (level − 1) × r), r = y − u."""
    level = _number("pinball", "level", level)
    if not 0 < level < 1:
        raise ModelError(f"pinball needs a level strictly between 0 and 1, not {level}.")
    return distance_rules.Pinball(level)


def density_power(beta: float) -> Score:
    """∫ p^(1+β) / (1 + β) − p(y)^β / β: like log loss for small β, and more robust as it grows."""
    beta = _number("density_power", "beta", beta)
    if not 0 < beta < math.inf:
        raise ModelError(
            f'density_power needs a finite beta above 0, not {beta}. The limit at 0 is "log".'
        )
    return density_rules.DensityPower(beta)


def clipped(loss: Loss, low: float, high: float) -> Score:
    """``loss``, held within [low, high]. ``high`` is finite; ``low`` may be minus infinity."""
    low, high = _number("clipped", "low", low), _number("clipped", "high", high)
    if not low < high < math.inf:
        raise ModelError(f"clipped needs low < high < infinity, not {low} and {high}.")
    return custom.Clipped(resolve(loss), low, high)


def resolve(loss: Loss) -> Score:
    """The Score for a name, a Score, or a function ``(distribution, y) -> losses``."""
    if isinstance(loss, Score):
        return loss
    if isinstance(loss, str) and loss in NAMED:
        return NAMED[loss]
    if callable(loss) and not any(loss is maker for maker in (pinball, density_power, clipped)):
        return custom.Function(loss)
    raise ModelError(
        f"{getattr(loss, '__name__', loss)!r} is not a loss. Give one of "
        f"{', '.join(map(repr, NAMED))}; call vovkjax.scores.pinball(level), "
        ".density_power(beta) or .clipped(loss, low, high); or pass a function "
        "(distribution, y) -> losses."
    )


def _number(loss: str, argument: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ModelError(f"{loss} needs one fixed number as {argument}, not {value!r}.") from None
