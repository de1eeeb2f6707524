"""The luckiness mixture: a prior over models, each with a prior of its own.

With weights vₖ the normaliser is Z = Σ vₖZₖ, and model k has posterior weight vₖZₖ/Z. The mixture
loses at most −(log vₖ)/η more than model k is bounded to: one bit, for two under log loss.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from scipy.special import logsumexp, softmax

from vovkjax.display import card, weights_table
from vovkjax.errors import DataError, ModelError
from vovkjax.online.aggregator import Aggregator
from vovkjax.online.combined import NOT_SAVED, CombinedLearners
from vovkjax.online.experts import Experts
from vovkjax.online.markov import Markov
from vovkjax.online.settings import vector
from vovkjax.results.pooling import pooled
from vovkjax.results.posterior import Posterior
from vovkjax.results.predictive import Predictive


def combine(
    parts: Iterable[Any] | Mapping[Any, Any], prior: Any = None
) -> CombinedPosteriors | CombinedLearners:
    """Mix posteriors, or online learners, by their normalisers.

    Args:
        parts: posteriors of the same outcomes under the same loss and eta; or ``Aggregator``,
            ``Experts`` or ``Markov`` learners that play the same rounds. A mapping names them.
        prior: a weight for each part, equal by default. It is normalised.

    Returns:
        An object with ``.weights``, ``.log_normalizer`` and ``.predict``. That of learners also
        has ``.update``, ``.run`` and ``.ledger``, and follows its parts as they go on.
    """
    names = tuple(parts) if isinstance(parts, Mapping) else None
    members = list(parts.values() if isinstance(parts, Mapping) else _listed(parts))
    if not members:
        raise ModelError("combine needs at least one part.")
    log_prior = _log_prior(prior, names, len(members))
    if all(isinstance(part, Posterior) for part in members):
        return CombinedPosteriors(members, log_prior, names)
    if all(isinstance(part, Aggregator | Experts | Markov) for part in members):
        return CombinedLearners(members, log_prior, names)
    raise ModelError(
        "The parts must be all posteriors, or all online learners; got "
        f"{', '.join(type(part).__name__ for part in members)}."
    )


def _listed(parts: Any) -> Iterable[Any]:
    if not isinstance(parts, Iterable):
        raise ModelError("Give the parts as one list, as in combine([simple, full]).")
    return parts


def _log_prior(prior: Any, names: tuple[Any, ...] | None, count: int) -> np.ndarray:
    if isinstance(prior, Mapping):
        prior = [prior[name] for name in names] if names and set(prior) == set(names) else []
    weights = np.ones(count) if prior is None else vector(prior)
    if weights.shape != (count,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ModelError(
            f"prior needs a weight for each of the {count} parts, none negative and not all zero."
        )
    with np.errstate(divide="ignore"):
        return np.log(weights / weights.sum())


class CombinedPosteriors:
    """The posterior over several models. ``vovkjax.combine`` makes one.

    Attributes:
        weights: each part's posterior probability, in the order of ``parts`` and ``names``.
        log_normalizer: log Σ vₖZₖ, with its Monte Carlo standard error ``log_normalizer_se``.
    """

    def __init__(
        self, parts: Sequence[Posterior], log_prior: np.ndarray, names: tuple[Any, ...] | None
    ) -> None:
        _require_comparable(parts)
        self.parts, self.names, self.eta = tuple(parts), names, parts[0].eta
        logs = log_prior + [part.log_normalizer for part in parts]
        self.weights, self.log_normalizer = softmax(logs), float(logsumexp(logs))
        errors = self.weights * [part.log_normalizer_se for part in parts]
        self.log_normalizer_se = float(np.linalg.norm(errors))

    def predict(self, new: Any, site: str | None = None) -> Predictive:
        """The mixture of the parts' forecasts. Each reads the columns of ``new`` that it needs."""
        return pooled([part.predict(new, site) for part in self.parts], self.weights)

    def save(self, path: Any) -> NoReturn:
        """Refuse, and say how to save the parts, each of which needs its own model to load."""
        raise TypeError(NOT_SAVED)

    def __repr__(self) -> str:
        return f"<{len(self.parts)} posteriors combined, weights {self.weights.round(4)}>"

    def _repr_html_(self) -> str:
        table = weights_table(self.weights, self.names)
        assert table is not None
        table["log normaliser"] = [part.log_normalizer for part in self.parts]
        facts = {"eta": self.eta, "log normaliser": self.log_normalizer}
        return card(f"{len(self.parts)} posteriors combined", facts, table)


def _require_comparable(parts: Sequence[Posterior]) -> None:
    """Normalisers can be compared only if they sum the same losses of the same outcomes."""
    facts = []
    for k, part in enumerate(parts):
        target = part._sample.target
        if improper := target.structure.improper:
            raise ModelError(
                f"Site {improper[0]!r} of part {k} has an improper prior, so the part's "
                "normaliser is arbitrary. Give the site a proper prior."
            )
        seen = target.entries(part._sample.z[0, 0])["observed"].values()
        kept = [
            y if np.all(mask) else y[np.broadcast_to(mask.T, y.T.shape).T] for y, mask, _ in seen
        ]
        outcomes = np.sort(np.concatenate([[], *map(np.ravel, kept)]))
        facts.append((part.eta, set(target.scores.values()), outcomes))
    for k, (eta, losses, outcomes) in enumerate(facts):
        if losses != facts[0][1] or not np.isclose(eta, facts[0][0], rtol=1e-12, atol=0):
            raise ModelError(
                f"Parts 0 and {k} differ in their loss or in eta ({facts[0][0]:g} and {eta:g}), so "
                "their normalisers cannot be compared. Fit them with the same loss and eta=."
            )
        if outcomes.shape != facts[0][2].shape or not np.allclose(outcomes, facts[0][2]):
            raise DataError(
                f"Parts 0 and {k} were fitted to different outcomes, so their normalisers cannot "
                "be compared. Fit them to the same rows, with the outcome on the same scale."
            )
