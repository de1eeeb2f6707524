"""What a certificate's theorem asks of a model, and what it then says of the mixture."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from vovkjax.engines.ladder_moves import Particles, UnitLoss
from vovkjax.errors import DataError, ModelError
from vovkjax.models.run import Run, can_draw
from vovkjax.scores import Score, custom, density_rules, distance_rules, unwrap
from vovkjax.target import views
from vovkjax.target.checks import check_nan, undefined
from vovkjax.target.forecast import require_separate_rows
from vovkjax.target.target import Target
from vovkjax.theory.checks import ROUNDING

JOB = "A certificate"
_STATE = "state the least and greatest loss that any row can have, as loss_range=(low, high)"
_CONVEX = (
    density_rules.Log,
    density_rules.Brier,
    density_rules.Hellinger,
    density_rules.SquaredProbability,
    distance_rules.Crps,
    distance_rules.SquaredError,
)


class Site(NamedTuple):
    """An observed site's loss, as the certificate needs to know it.

    Attributes:
        low, high: the range of one entry's loss. A masked entry has the loss 0.
        weight: the sum of the scales of a row's entries, or NaN if rows or parameters decide it.
        factor: the mixture's loss is at most this many times a random draw's, or NaN.
        total: the sum of the scales of all unmasked entries, or NaN if parameters decide it.
    """

    low: Any
    high: Any
    weight: Any
    factor: Any
    total: Any


class Masks(NamedTuple):
    """Which rows have any entry that is not masked, and the masked share of those rows' entries."""

    kept: np.ndarray
    share: float


def masks(target: Target) -> Masks:
    """A wholly masked row is absent. Counted as a loss of 0, it would dilute the risk."""
    n, seen = target.structure.terms, []
    first, second = (target.entries(k * np.cos(np.arange(target.dim))) for k in (0.7, -1.3))
    for name, losses in first["losses"].items():
        one, other = (at["observed"].get(name, (0, True))[1] for at in (first, second))
        fixed = one if np.array_equal(one, other) else True  # or else the parameters decide it
        seen.append(np.broadcast_to(fixed, losses.shape).reshape(n, -1).astype(bool))
    counted = np.hstack(seen)
    if not (kept := counted.sum(axis=1) > 0).any():
        raise DataError("Every row is masked, so there is nothing to certify.")
    return Masks(kept, float(1 - counted[kept].mean()))


def examine(target: Target, rng: np.random.Generator) -> dict[str, Site]:
    """Refuse a model for which the theorem does not hold, and describe its observed sites."""
    target.program(_require_exact_prior)
    z = rng.uniform(-1, 1, (8, target.dim))
    require_separate_rows(target, z[:2], JOB, ", and choose the prior without the data")
    _refuse_unit_effects(target)
    found = {}
    for name, site in target.evaluate(_sites, z, len(z)).items():
        found[name] = Site(*(float(v[0]) if np.all(v == v[0]) else math.nan for v in site))
    return found


def _require_exact_prior(target: Target, run: Run) -> None:
    need = f"{JOB} needs exact draws from a normalised prior"
    for name in run.prior_factors:
        raise ModelError(
            f"{need}, and site {name!r} multiplies it by a factor. Write that factor into a "
            "distribution, such as dist.TruncatedNormal for a constraint."
        )
    for name, site in run.latents.items():
        if not can_draw(site.distribution):
            raise ModelError(
                f"{need}, and site {name!r} is improper, masked or cannot be sampled. Give it a "
                "proper distribution, such as dist.Normal or dist.Uniform."
            )
        if site.scale is not None and not (np.isscalar(site.scale) and site.scale == 1):
            raise ModelError(
                f"{need}, and handlers.scale raises the prior of site {name!r} to a power. Move "
                "the site out of that handler, and widen or narrow its distribution instead."
            )


def _refuse_unit_effects(target: Target) -> None:
    """A parameter for each unit is fitted to that unit, and says nothing about the next."""
    count, units = target.unit_count, target.units
    for name in sorted(set(target.bound.rows) - set(target.structure.observed)):
        column = target.bound.rows[name].reshape(len(units), -1)
        if name in target.structure.indexes:
            pairs = np.column_stack([units, column])
            own = count == len(np.unique(column, axis=0)) == len(np.unique(pairs, axis=0))
        elif own := column.shape[1] >= count - 1:  # It may hold a dummy for each unit but one.
            owners = (np.unique(units[x != 0]) for x in column.T)
            own = len({int(found[0]) for found in owners if len(found) == 1}) >= count - 1
        if count > 4 and own:
            raise ModelError(
                f"{JOB} speaks of new units, but column {name!r} gives each unit an effect of its "
                "own, which a new one would lack. Drop that effect, or drop groups= to certify "
                "new rows of these same groups."
            )


def _sites(target: Target, run: Run) -> dict[str, Site]:
    found = {}
    for name, score in target.scores.items():
        outcome = run.outcomes[name]
        base, mask = unwrap(outcome.distribution)
        low, high = score.range(base)
        if mask is not None:
            low, high = min(low, 0), max(high, 0)
        shape, scale = outcome.losses(score).shape, jnp.asarray(outcome.scale, float)
        per_row = scale.ndim == len(shape) and scale.shape[0] > 1
        weight = math.nan if per_row else jnp.broadcast_to(scale, shape)[0].sum()
        total = jnp.sum(scale if mask is None else scale * mask)
        found[name] = Site(low, high, weight, _mixture_factor(score, base), total)
    return jax.tree.map(lambda value: jnp.asarray(value, float), found)


def _mixture_factor(score: Score, base: dist.Distribution) -> float:
    """1 by Jensen's inequality. Or 2 for a vote, which errs only if half its weight does."""
    if isinstance(score, custom.Clipped):
        # A floor keeps a loss convex, and a ceiling does not.
        low, high = score.loss.range(base)
        inner = _mixture_factor(score.loss, base)
        return inner if high <= score.high and (inner == 1 or score.low <= low) else math.nan
    if isinstance(score, distance_rules.ZeroOne):
        return 2.0
    if isinstance(score, density_rules.DensityPower):
        convex = score.beta <= 1
    elif isinstance(score, distance_rules.Pinball | distance_rules.Absolute):
        convex = isinstance(base, dist.Delta)
    else:
        convex = isinstance(score, _CONVEX)
    return 1.0 if convex else math.nan


def row_range(target: Target, sites: dict[str, Site]) -> tuple[float, float]:
    """The least and greatest loss of any row that could be seen, summed over its sites."""
    if names := stated(target):
        raise ModelError(
            f"{JOB} needs a bounded loss, and site {names[0]!r} gives its losses itself. Bound "
            f"them, with jnp.clip if need be, and {_STATE}."
        )
    for name, site in sites.items():
        if not math.isfinite(site.high - site.low):
            raise ModelError(
                f"{JOB} needs a bounded loss, and the {target.scores[name].name} loss of site "
                f"{name!r} has no known bound. Use vj.scores.clipped(loss, low, high) with finite "
                "ends chosen in advance, or a loss such as 'brier' or 'zero_one' for classes. If "
                f"the model keeps the loss bounded, {_STATE}."
            )
        if math.isnan(site.weight):
            raise ModelError(
                f"{JOB} needs the range of the loss in advance, but the scale of site {name!r} "
                f"varies with the rows or the parameters. Make it a constant, or {_STATE}."
            )
    low = sum(site.weight * site.low for site in sites.values())
    high = sum(site.weight * site.high for site in sites.values())
    if not low < high:
        raise ModelError(
            f"The loss is {high:g} whatever the forecast, so there is nothing to certify. If it is "
            "clipped, widen the limits."
        )
    return low, high


def stated(target: Target) -> list[str]:
    """The sites whose losses come from ``incur`` or ``factor``."""
    sites = target.program(views.entries).shapes["losses"]
    return [name for name in sites if name not in target.structure.observed]


def mixture_factor(target: Target, sites: dict[str, Site]) -> tuple[float | None, str | None]:
    """How many times a random draw's risk the mixture's can be; or None, and the reason."""
    if names := stated(target):
        return None, f"site {names[0]!r} gives its losses itself, and forecasts nothing to mix"
    for name, site in sites.items():
        if math.isnan(site.total):
            return None, f"the scale or mask of site {name!r} depends on the parameters"
        if math.isnan(site.factor):
            score = target.scores[name]
            verb = "is not" if score.built_in else "is not known to be"
            return None, f"the {score.name} loss {verb} convex in this forecast"
    factor = max(site.factor for site in sites.values())
    if factor > 1 and any(site.low < 0 for site in sites.values()):
        return None, "a vote's factor of 2 cannot be applied to losses that may be negative"
    return factor, None


def audited(problem: UnitLoss, z: np.ndarray) -> Particles:
    """The particles at ``z``, unless a loss there is undefined or outside its claimed range."""
    target, z = problem.target, z.astype(np.float64)
    particles, least, greatest = problem.measure(z)
    possible = np.isfinite(particles.log_prior)
    slack = ROUNDING * (problem.high - problem.low)
    outside = possible & ((least < problem.low - slack) | (greatest > problem.high + slack))
    for point in z[outside][:1]:
        losses = target.losses(point)
        row = np.nanargmax(np.maximum(problem.low - losses, losses - problem.high))
        raise ModelError(
            f"Row {row} has the loss {losses[row]:.6g} at some parameters, outside the range "
            f"[{problem.low:g}, {problem.high:g}] on which the certificate rests. Correct "
            "loss_range, or use vj.scores.clipped(loss, low, high)."
        )
    usable = possible & np.isfinite(particles.loss)
    if not usable.any():
        raise undefined(target, z[0])
    if (bad := possible & ~usable).any():
        check_nan(target, z[bad], z[usable][0], common=bad.mean() > 0.02)
    return particles
