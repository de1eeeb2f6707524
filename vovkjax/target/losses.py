"""From a model's outcomes to one loss per row."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax

from vovkjax.errors import ModelError
from vovkjax.models.run import Outcome
from vovkjax.scores import Score, resolve


def scores_by_site(loss: Any, sites: Collection[str]) -> dict[str, Score]:
    """``loss`` is one loss for all observed sites, or a mapping with one for each."""
    if not isinstance(loss, Mapping):
        return dict.fromkeys(sites, resolve(loss))
    if set(loss) != set(sites):
        raise ModelError(
            f"loss names the sites {sorted(loss)}, but the model observes {sorted(sites)}. "
            "Give one loss for each observed site."
        )
    return {name: resolve(loss[name]) for name in sites}


def outcome_scores(outcomes: Mapping[str, Outcome], loss: Any) -> dict[str, Score]:
    """The score of each outcome that observes values."""
    return scores_by_site(loss, [name for name, o in outcomes.items() if o.y is not None])


def site_losses(outcomes: Mapping[str, Outcome], loss: Any) -> dict[str, jax.Array]:
    """Each outcome's losses, entry by entry."""
    scores = outcome_scores(outcomes, loss)
    return {name: outcome.losses(scores.get(name)) for name, outcome in outcomes.items()}


def by_row(losses: Mapping[str, Any], n: int | None, xp: Any = jax.numpy) -> Any:
    """One loss per row where every site leads with the rows; otherwise all entries in a line."""
    parts = [losses[name] for name in sorted(losses)]
    if all(part.shape[:1] == (n,) for part in parts):
        rows = [part.sum(tuple(range(1, part.ndim))) for part in parts]
        return sum(rows[1:], rows[0])
    return xp.concatenate([part.ravel() for part in parts])
