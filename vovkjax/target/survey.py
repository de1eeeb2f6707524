"""Recognise a model that has been seen before, so that its compiled code is used again.

A cache keyed on the model object would go stale when a notebook global changes. So every public
call traces the model once, and looks its structure up by what that trace contains.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from vovkjax.errors import ModelError
from vovkjax.models.run import Run
from vovkjax.scores import unwrap
from vovkjax.target.devices import precision
from vovkjax.target.losses import outcome_scores
from vovkjax.target.programs import Program
from vovkjax.target.structure import ANY_POINT, Structure, analyse

_KEPT = 32  # structures whose compiled code stays in memory
_cache: OrderedDict[Hashable, Structure] = OrderedDict()
_lock = threading.Lock()

# Their densities depend on their arrays alone, so tracing those would take time and tell nothing.
_STOCK = frozenset(
    getattr(dist, name)
    for name in """BernoulliLogits BernoulliProbs Beta BinomialLogits BinomialProbs Cauchy Delta
    CategoricalLogits CategoricalProbs Exponential Gamma GeometricLogits HalfCauchy HalfNormal
    Laplace Logistic MultivariateNormal Normal Poisson StudentT""".split()
)


def survey(
    execute: Callable[[jax.Array, Any], Run],
    arrays: Mapping[str, np.ndarray],
    loss: Any,
    *,
    n: int | None,
    rows: Collection[str],
    absent: Collection[str],
) -> Structure:
    """The model's structure as it stands now, from the cache if it is there.

    ``absent`` names the model's arguments that the data do not supply.
    """
    facts: list[Any] = [n, tuple(rows), tuple(absent)]

    def sketch(z: jax.Array, arrays: Any) -> Any:
        run = execute(z, arrays)
        _require_sites(run, absent)
        scores = outcome_scores(run.outcomes, loss)
        facts.append(repr(run.plates))
        values: list[Any] = [run.deterministic, run.prior_factors]
        for name, site in run.sites.items():
            fn = site.distribution
            base, mask = unwrap(fn)
            facts.append((name, type(base), fn.batch_shape, fn.event_shape, base.event_shape))
            values += [jax.tree.leaves(base), mask, site.scale]
        for latent in run.latents.values():
            stock = type(unwrap(latent.distribution)[0]) in _STOCK
            values += [latent.value, latent.log_det, None if stock else latent.log_prob()]
        for name, outcome in run.outcomes.items():
            score = scores.get(name)
            stock = type(unwrap(outcome.distribution)[0]) in _STOCK
            known = score if score is not None and score.built_in else None
            facts.append((known, outcome.incurred))
            values += [outcome.y, None if known and stock else outcome.losses(score)]
        return values

    with precision(np.float64):
        key = Program(sketch, ANY_POINT, arrays).fingerprint(), tuple(facts)
        structure = _cache.get(key)
        if structure is None:
            structure = replace(analyse(execute, arrays, loss, n, rows), key=key)
            _require_outcomes(execute, arrays, structure, absent)
    with _lock:
        _cache[key] = structure
        _cache.move_to_end(key)
        if len(_cache) > _KEPT:
            _cache.popitem(last=False)
    return structure


def _require_outcomes(
    execute: Callable[[jax.Array, Any], Run],
    arrays: Mapping[str, np.ndarray],
    structure: Structure,
    absent: Collection[str],
) -> None:
    """An outcome whose column is missing or misspelt would become a parameter in silence."""
    for argument in absent:
        observed: set[str] = set()
        # The stand-in has no right shape or type, and an argument that rejects it is no outcome.
        with suppress(Exception):
            Program(
                lambda z, given, seen=observed: seen.update(execute(z, given).outcomes),
                ANY_POINT,
                {**arrays, argument: np.zeros((), int)},
            )
        for site in observed & set(structure.shapes):
            raise ModelError(
                f"The data have no column {argument!r}, so site {site!r} is not observed. Add the "
                f"column, or pass {argument!r}: None to sample the site as a parameter."
            )


def _require_sites(run: Run, absent: Collection[str]) -> None:
    if not run.outcomes:
        hint = f" The data have no column {' or '.join(map(repr, absent))}." if absent else ""
        raise ModelError(
            f"The model has no observed site, so there is nothing to score.{hint} Pass the "
            "outcome to numpyro.sample(..., obs=), or add losses with vj.incur."
        )
    if not any(site.coordinates.size for site in run.latents.values()):
        raise ModelError("The model has no parameters: every numpyro.sample site is observed.")
