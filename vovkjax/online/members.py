"""What a combination needs to know of each kind of online learner."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vovkjax import scores
from vovkjax.errors import ModelError
from vovkjax.online.aggregator import Aggregator
from vovkjax.online.continuous import forecasts
from vovkjax.online.continuous.plans import Site
from vovkjax.online.experts import Experts
from vovkjax.online.journal import Journal
from vovkjax.online.ledger import Columns
from vovkjax.online.markov import Markov
from vovkjax.online.play import Setup, targets
from vovkjax.results.mixture import given
from vovkjax.scores import Score
from vovkjax.target.devices import precision

Learner = Aggregator | Experts | Markov


class Terms(NamedTuple):
    """How a learner is scored, and how predictions like its own are pooled.

    Attributes:
        eta: None if it is not known before the first round.
        pool: ``pool(weights, predictions)``, from rounds × parts and parts × rounds × ….
        losses: ``losses(predictions, columns)``, or None if predictions do not determine them.
    """

    scores: frozenset[Score]
    eta: float | None
    pool: Callable[[np.ndarray, np.ndarray], np.ndarray]
    losses: Callable[[np.ndarray, Columns], np.ndarray] | None = None


def terms(part: Learner) -> Terms:
    if isinstance(part, Markov):
        return Terms(frozenset({scores.log}), 1.0, _average)
    if isinstance(part, Experts):
        options, setup = part._options, part._setup
        if options.delay or part.rule not in ("aggregating", "hedge") or setup and not part.eta:
            raise ModelError(
                "Experts have a normaliser only at a fixed eta and with no delay. Use "
                "rule='aggregating', or give the parts' predictions to another Experts as advice."
            )
        known = Terms(frozenset({options.score}), part.eta, _average)
        if setup is None:
            return known
        return known._replace(pool=partial(by_game, setup), losses=partial(_game_losses, setup))
    known = Terms(part._scores, part.eta, _average)
    if part._course is None or len(sites := part._course.plan.sites) != 1:
        return known
    site, alone = sites[0], not part._course.one.structure.incurred
    if site.substitution:
        known = known._replace(pool=partial(forecasts.pool, site))
    stated = site.classes and site.scoring != "mean" or site.scoring in ("mean", "substituted")
    return known._replace(losses=partial(_site_losses, site)) if stated and alone else known


def evidence(part: Learner) -> np.ndarray:
    """Each round's share of −(log Z)/η: its mix loss, unless the particles erred grossly there."""
    shares = part.ledger.mix_losses
    if isinstance(part, Aggregator) and part._course and part._course.credits:
        shares = shares.copy()
        np.subtract.at(shares, *map(np.array, zip(*part._course.credits, strict=True)))
    return shares


def checkpoint(part: Aggregator | Experts) -> Callable[[], None]:
    """A call that takes back later updates. These learners replace their state, and only append
    to their journals."""
    saved = dict(vars(part))
    undo = [partial(v.truncate, len(v)) for v in saved.values() if isinstance(v, Journal)]
    steps: list[Any] = [partial(vars(part).update, saved), *undo]
    if isinstance(part, Aggregator) and part._course:
        steps.append(part._course.checkpoint())

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _average(weights: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    shares = weights.T.reshape(*predictions.shape[:2], *[1] * (predictions.ndim - 2))
    return (shares * np.where(shares > 0, predictions, 0)).sum(axis=0)


def _entries(setup: Setup, predictions: np.ndarray) -> np.ndarray:
    """Parts × rounds × …, as a game takes them."""
    if predictions.ndim == 3:
        return np.moveaxis(predictions, -1, 0)
    return np.stack([1 - predictions, predictions])[2 - setup.layout.entries :]


def by_game(setup: Setup, weights: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    if setup.substitution is None or setup.game is None:
        return _average(weights, predictions)
    found = setup.game.substitute(weights.T, _entries(setup, predictions), setup.substitution)
    return found[:, 0].T if predictions.ndim == 3 else found[-1, 0]


def _game_losses(setup: Setup, predictions: np.ndarray, columns: Columns) -> np.ndarray:
    assert setup.game is not None
    outcomes = targets(setup, columns["outcomes"].ravel())
    return setup.game.loss(_entries(setup, predictions[None]), outcomes)[0]


def _site_losses(site: Site, predictions: np.ndarray, columns: Columns) -> np.ndarray:
    n = len(predictions)
    y = columns["outcomes"].reshape(n, *site.shape)
    if site.prediction_shape == site.shape:
        forecast = given.at_points
    else:
        forecast, y = given.over_two_classes if site.binary else given.over_classes, y.astype(int)
    with precision(np.float64):
        losses = np.asarray(site.score(forecast(predictions), y)).reshape(n, -1)
    counts = columns.get("counts", 1.0)
    return (np.where(counts != 0, losses, 0) * counts).sum(axis=1)
