"""What one trace of a model and its losses reveals, before any number is computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from vovkjax.errors import ModelError
from vovkjax.models.run import Run, is_simplex
from vovkjax.models.sites import MAX_DIM
from vovkjax.scores import unwrap
from vovkjax.target.concavity import is_concave, parameters
from vovkjax.target.flow import AFFINE, CONSTANT, Findings, Flow, constant, flows, follow
from vovkjax.target.losses import by_row, outcome_scores, site_losses
from vovkjax.target.programs import Program

ANY_POINT = jax.ShapeDtypeStruct((MAX_DIM,), np.float64)
"""A flat vector that is long enough for a model whose size is not yet known."""


@dataclass(frozen=True, eq=False)
class Structure:
    """Facts shared by every Target that traces to the same program.

    Attributes:
        shapes: latent site -> the shape of its entries in the flat vector, in order.
        observed: the sites that observe values, as opposed to stating losses.
        incurred: the sites made by ``incur``.
        terms: the number of losses. It is the number of rows where each row has its own.
        improper: the latent sites whose prior has infinite mass.
        hierarchical: the latent sites whose scale is a parameter, and which can be decentred.
        concave: whether the log posterior is known to be concave, and so has one mode.
        concave_given_scales: whether it is once its scale parameters are held fixed.
        deterministic: the deterministic sites, less those that hold a value for each row.
        constrained: the latent sites whose values are not just their slices of the flat vector.
        value_shapes: latent site -> the shape of its value.
        simplexes: the latent sites whose entries sum to one.
        moving_support: the observed sites whose support may depend on the parameters.
        needs: observed or deterministic site -> the columns that its forecast is computed from.
        prior_columns: the columns that the prior is computed from.
        indexes: the columns from which array indices are computed.
        verbatim_indexes: those of them that are used as indices just as they are.
        gathers: whether the model indexes with any array, a column or not.
        factorises: whether the model factorises a matrix at each point.
        tests_for_nan: the columns in which the model looks for missing values.
        plates: site -> axis, counted from the right -> its plate's name and size.
        stray: the outcomes whose losses do not have the rows as their first axis.
        key: equal for two structures only if their models and losses compute the same.
        programs: the traced programs, by name.
        subsets: the structures of the same model on a few rows, by their number.
    """

    shapes: dict[str, tuple[int, ...]]
    observed: tuple[str, ...]
    incurred: tuple[str, ...]
    terms: int
    improper: tuple[str, ...]
    hierarchical: frozenset[str]
    concave: bool
    concave_given_scales: bool
    deterministic: tuple[str, ...]
    constrained: frozenset[str]
    value_shapes: dict[str, tuple[int, ...]]
    simplexes: frozenset[str]
    moving_support: frozenset[str]
    needs: dict[str, frozenset[str]]
    prior_columns: frozenset[str]
    indexes: frozenset[str]
    verbatim_indexes: frozenset[str]
    gathers: bool
    factorises: bool
    tests_for_nan: frozenset[str]
    plates: dict[str, dict[int, tuple[str, int]]]
    stray: tuple[str, ...]
    key: Hashable = None
    programs: dict[Hashable, Program] = field(default_factory=dict)
    subsets: dict[int, Structure] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def _outline(run: Run, loss: Any, n: int | None) -> dict[str, Any]:
    losses = site_losses(run.outcomes, loss)
    return {
        "prior": run.log_prior,
        "losses": losses,
        "terms": by_row(losses, n),
        "parameters": {name: parameters(site.distribution) for name, site in run.sites.items()},
        "forecast": {
            name: jax.tree.leaves(unwrap(o.distribution)[0]) for name, o in run.outcomes.items()
        },
        "rest": {
            name: (o.y, o.scale, unwrap(o.distribution)[1]) for name, o in run.outcomes.items()
        },
        "support": {
            name: jax.tree.leaves(unwrap(o.distribution)[0].support)
            for name, o in run.outcomes.items()
        },
        "spread": {name: site.spread for name, site in run.latents.items()},
        "values": {name: site.value for name, site in run.latents.items()},
        "deterministic": run.deterministic,
    }


def analyse(
    execute: Callable[[jax.Array, Any], Run],
    arrays: Mapping[str, np.ndarray],
    loss: Any,
    n: int | None,
    rows: Collection[str],
) -> Structure:
    """Trace the model with its losses, and follow the parameters and columns through it."""
    runs = []

    def outline(z: jax.Array, arrays: Any) -> dict[str, Any]:
        runs.append(execute(z, arrays))
        return _outline(runs[0], loss, n)

    program = Program(outline, ANY_POINT, arrays)
    run = runs[0]
    scores = outcome_scores(run.outcomes, loss)
    inputs = [Flow(CONSTANT, frozenset({name}), frozenset({name})) for name in sorted(arrays)]
    found = Findings()
    flow, scales_held = (
        jax.tree.unflatten(
            jax.tree.structure(program.shapes),
            follow(program.jaxpr, [Flow(AFFINE), *inputs], found, hold_scales),
        )
        for hold_scales in (False, True)
    )

    def columns(tree: Any) -> frozenset[str]:
        return frozenset(rows) & frozenset().union(*(f.columns for f in flows(tree)))

    if constant(flow["terms"]):
        raise ModelError(
            f"The loss at {', '.join(map(repr, run.outcomes))} does not depend on any parameter, "
            "so the data could change nothing. Check that the parameters reach the forecast."
        )
    shapes = {name: losses.shape for name, losses in program.shapes["losses"].items()}
    for name, shape in shapes.items():
        if name not in scores and n != 1 and shape.count(n) > 1:
            raise ModelError(
                f"Site {name!r} has losses of shape {shape} for {n} rows, as when a column of "
                f"shape ({n}, 1) meets a vector of shape ({n},). Give one loss per row."
            )
    improper = tuple(name for name, site in run.latents.items() if site.improper)
    if improper and all(
        name in scores and scores[name].saturates(o.distribution)
        for name, o in run.outcomes.items()
    ):
        raise ModelError(
            f"Site {improper[0]!r} has an improper prior and the "
            f"{next(iter(scores.values())).name} loss is bounded, so no posterior exists. "
            "Give the site a proper prior."
        )
    latent_per_row = any(n in site.value.shape for site in run.latents.values())
    baked = any(name not in arrays for name in rows)

    def per_row(name: str) -> bool:
        from_rows = baked or bool(columns(flow["deterministic"][name]))
        return n in np.shape(run.deterministic[name]) and from_rows and not latent_per_row

    deterministic = tuple(
        name
        for name, value in run.deterministic.items()
        if not isinstance(value, dict | tuple | list) and not per_row(name)
    )
    return Structure(
        shapes={name: site.coordinates.shape for name, site in run.latents.items()},
        observed=tuple(scores),
        incurred=tuple(name for name, o in run.outcomes.items() if o.incurred),
        terms=program.shapes["terms"].shape[0],
        improper=improper,
        hierarchical=frozenset(name for name in run.latents if not constant(flow["spread"][name])),
        concave=is_concave(run, scores, flow),
        concave_given_scales=is_concave(run, scores, scales_held),
        deterministic=deterministic,
        constrained=frozenset(k for k, s in run.latents.items() if s.value is not s.coordinates),
        value_shapes={name: site.value.shape for name, site in run.latents.items()},
        simplexes=frozenset(k for k, s in run.latents.items() if is_simplex(s.distribution)),
        moving_support=frozenset(name for name in scores if not constant(flow["support"][name])),
        needs={
            **{name: columns(flow["forecast"][name]) for name in scores},
            **{name: columns(flow["deterministic"][name]) for name in run.deterministic},
        },
        prior_columns=columns(flow["prior"]),
        indexes=columns(found.indices),
        gathers=found.gathers,
        factorises=found.factorises,
        tests_for_nan=found.tests_for_nan,
        plates=run.plates,
        stray=tuple(name for name, shape in shapes.items() if shape[:1] != (n,)),
        verbatim_indexes=frozenset(rows) & frozenset().union(*(f.verbatim for f in found.indices)),
    )
