"""Play rounds between two moves: predict, score, and reweight, in one compiled loop.

The loop takes a block of rows and stops at the first one after which the particles need attention.
Each pass sees a single row, so no prediction can depend on a later one. And the same compiled pass
serves a block of any length, so the way in which rows are split between calls changes no number.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from vovkjax.engines.stream.cloud import Cloud
from vovkjax.engines.stream.history import Rows, constants, count, take
from vovkjax.models.run import Run
from vovkjax.online.continuous import forecasts, whole
from vovkjax.online.continuous.plans import Plan, Site
from vovkjax.results.mixture import given, kernels
from vovkjax.results.mixture.kernels import Stack
from vovkjax.scores import unwrap
from vovkjax.scores.families import view
from vovkjax.target.forecast import Forecast
from vovkjax.target.losses import site_losses
from vovkjax.target.programs import Program
from vovkjax.target.target import Target

FINE, UNEVEN, UNDEFINED, RULED_OUT, IMPOSSIBLE = range(5)
"""Why the loop stopped. With the last three, its last row was not played."""


class Played(NamedTuple):
    """Some rounds. ``before`` and ``after`` are the cloud either side of the last row tried."""

    status: int
    before: Cloud
    after: Cloud
    columns: dict[str, np.ndarray]


class _Seen(NamedTuple):
    """One site under one particle. ``counts`` is each entry's scale, and 0 where it is masked."""

    forecast: Any
    y: Any
    counts: Any
    possible: Any


def _particle(target: Target, run: Run) -> tuple[dict[str, Array], dict[str, _Seen]]:
    losses, seen = site_losses(run.outcomes, target.loss), {}
    for name in target.structure.observed:
        outcome, forecast = run.outcomes[name], Forecast(name)(target, run)
        y, mask, possible = outcome.observed()
        y = jnp.broadcast_to(y, forecast.shape()).astype(float)
        mask = jnp.broadcast_to(mask, forecast.batch_shape).astype(bool)
        if unwrap(outcome.distribution)[1] is not None:
            kept = mask.reshape(mask.shape + (1,) * forecast.event_dim)
            y = jnp.where(kept, y, view(forecast).feasible(y))
        moving = name in target.structure.moving_support
        fine = jnp.all(possible | ~mask) | moving
        seen[name] = _Seen(forecast, y, jnp.where(mask, outcome.scale, 0.0), fine)
    return {name: part.sum() for name, part in losses.items()}, seen


@dataclass(frozen=True, eq=False)
class Player:
    """``one`` is the problem on a single row, in the cloud's coordinates."""

    one: Target
    plan: Plan

    def __post_init__(self) -> None:
        self.one.program(_particle)
        for name in self.one.structure.needs.keys() - self.one.structure.deterministic:
            self.one.program(Forecast(name))

    @property
    def page(self) -> int:
        """The most rows in one call. Some scorings need every round's particles on the host."""
        scorings = {site.scoring for site in self.plan.sites}
        return 1 if "whole" in scorings else 4 if "substituted" in scorings else 128

    def play(self, cloud: Cloud, z: Array, rows: Rows, seed: Any) -> Played:
        """Play up to ``page`` rows. ``z`` is the cloud's on the device, as d × particles: a row's
        products then vectorise."""
        one, page, n = self.one, self.page, count(rows)
        program = one.program(_particle)
        loop = program.compiled(self.plan.sites, lambda: partial(_loop, program, self.plan.sites))
        padded = take(rows, np.minimum(np.arange(page), n - 1))
        numbers = np.array([n, one.eta, cloud.least_ess, cloud.log_z])
        state = np.concatenate([cloud.log_weights, cloud.weights, numbers])
        state, table, extras = one._call(loop, z, state, padded, constants(one))
        before, logs, weights = state[:-4].reshape(3, -1)
        (tried, status), (log_z_before, log_z) = map(int, state[-4:-2]), state[-2:].tolist()
        after = cloud._replace(log_weights=logs, weights=weights, log_z=log_z)
        if status != FINE:
            cloud = cloud._replace(log_weights=before, weights=np.exp(before), log_z=log_z_before)
        done = tried - (status > UNEVEN)
        table = table[:done]
        if extras and done:
            table = table.copy()
            self._finish(table, jax.tree.map(lambda a: a[:done], extras), z, rows, seed)
        end = 2 + self.plan.width
        middle = (end + table.shape[1]) // 2
        columns = {"predictions": table[:, 2:end], "outcomes": table[:, end:middle]}
        columns["counts"] = table[:, middle:]
        return Played(
            status, cloud, after, columns | {"losses": table[:, 1], "mix_losses": table[:, 0]}
        )

    def _finish(self, table: np.ndarray, extras: Any, z: Array, rows: Rows, seed: Any) -> None:
        """Fill in the sites that compiled code leaves to the host."""
        (weights, parts), estimated = extras, False
        ends = np.cumsum([2, *(math.prod(site.prediction_shape) for site in self.plan.sites)])
        for site, start, end in zip(self.plan.sites, ends, ends[1:], strict=False):
            if site.name not in parts:
                continue
            y, counts, advice = parts[site.name]
            if site.substitution:
                predictions = forecasts.substitute(site, weights, advice)
                table[:, start:end] = predictions.reshape(len(table), -1)
                losses = forecasts.substituted_losses(site, predictions, y)
            else:
                row = forecasts.OneRow(self.one, z, {**rows, **constants(self.one)}, site.name)
                losses, rough = whole.losses(site.score, row, weights[0], y, seed)
                estimated |= rough
            counted = np.where(counts != 0, losses, 0) * counts
            table[:, 1] += counted.reshape(len(table), -1).sum(axis=1)
        if estimated and not self.plan.why_no_bound:  # The true loss is known to be no more.
            table[:, 1] = np.minimum(table[:, 1], table[:, 0])


def _loop(
    program: Program, sites: tuple[Site, ...], z: Array, state: Array, rows: Any, constants: Any
) -> Any:
    """Few arrays go in and out, because each costs about as much time as a row does."""
    logs, weights = state[:-4].reshape(2, -1)
    n, eta, least_ess, log_z = state[-4:]

    def round_(i: Array, logs: Array, weights: Array) -> Any:
        row = {name: jax.lax.dynamic_slice_in_dim(column, i, 1) for name, column in rows.items()}
        by_site, seen = jax.vmap(program, (1, None))(z, row | constants)
        live = logs > -jnp.inf
        total = sum(by_site.values())
        gain, new_logs, new_weights = _reweighted(jnp.where(live, logs - eta * total, -jnp.inf))
        loss, predictions, extras = _incurred(sites, by_site, seen, logs, weights, eta, gain)
        possible = jnp.all(jnp.array([True, *(part.possible[0] for part in seen.values())]))
        status = jnp.select(
            [
                ~possible,
                gain == -jnp.inf,
                ~(gain < jnp.inf),
                new_weights @ new_weights * least_ess > 1,
            ],
            [IMPOSSIBLE, RULED_OUT, UNDEFINED, UNEVEN],
            FINE,
        )
        outcomes = [seen[site.name].y[0] for site in sites]
        counts = [seen[site.name].counts[0].ravel() for site in sites]
        counts = [c.repeat(y.size // c.size) for c, y in zip(counts, outcomes, strict=True)]
        parts = [jnp.stack([-gain / eta, loss]), *predictions, *outcomes, *counts]
        line = jnp.concatenate([part.ravel() for part in parts])
        return status, gain, new_logs, new_weights, (line, (weights, extras) if extras else ())

    def step(carry: Any) -> Any:
        i, _, _, logs, weights, _, log_z, records = carry
        status, gain, new_logs, new_weights, record = round_(i, logs, weights)
        records = jax.tree.map(lambda held, part: held.at[i].set(part), records, record)
        return i + 1, status, logs, new_logs, new_weights, log_z, log_z + gain, records

    page, zero = count(rows), jnp.zeros((), int)
    record = jax.eval_shape(round_, zero, logs, weights)[-1]
    records = jax.tree.map(lambda part: jnp.zeros((page, *part.shape)), record)
    i, status, *vectors, log_z_before, log_z, records = jax.lax.while_loop(
        lambda carry: (carry[0] < n) & (carry[1] == FINE),
        step,
        (zero, zero, logs, logs, weights, log_z, log_z, records),
    )
    return jnp.concatenate([*vectors, jnp.stack([i, status, log_z_before, log_z])]), *records


def _reweighted(logs: Array) -> tuple[Array, Array, Array]:
    """log Σ exp(logs), and the weights that they stand for, in logs and as they are."""
    top = logs.max()
    raised = jnp.exp(logs - jnp.where(top > -jnp.inf, top, 0))
    total = raised.sum()
    log_total = top + jnp.log(total)
    return log_total, logs - log_total, raised * (1 / total)


def _incurred(
    sites: tuple[Site, ...],
    by_site: dict[str, Array],
    seen: dict[str, _Seen],
    logs: Array,
    weights: Array,
    eta: Array,
    gain: Array,
) -> tuple[Array, list[Array], dict[str, Any]]:
    """The round's loss and predictions, and what the host needs for the sites left to it."""
    stated = [losses for name, losses in by_site.items() if name not in seen]
    loss = sum((jnp.where(weights > 0, weights * part, 0).sum() for part in stated), jnp.zeros(()))
    if joint := [by_site[site.name] for site in sites if site.scoring == "joint"]:

        def log_mixture() -> Array:
            return _reweighted(jnp.where(logs > -jnp.inf, logs - sum(joint), -jnp.inf))[0]

        bayes = (eta == 1) & (len(joint) == len(by_site))
        loss -= jax.lax.cond(bayes, lambda: gain, log_mixture)
    predictions, extras = [], {}
    for site in sites:
        stack = Stack.of(seen[site.name].forecast, weights)
        y, counts = seen[site.name].y[0], seen[site.name].counts[0]
        if site.substitution:
            predictions.append(jnp.zeros(site.prediction_shape))
            extras[site.name] = y[0], counts[0], forecasts.advice(site, stack)[0]
            continue
        mixed = forecasts.probabilities(site, stack) if site.classes else kernels.mean(stack)
        predictions.append(jnp.broadcast_to(mixed, (1, *site.prediction_shape)))
        if site.scoring == "whole":
            extras[site.name] = y[0], counts[0], ()
        elif site.scoring != "joint":
            losses = _scored(site, stack, predictions[-1], y).reshape(*counts.shape, -1).sum(-1)
            loss += jnp.where(counts != 0, counts * losses, 0).sum()
    return loss, predictions, extras


def _scored(site: Site, stack: Stack, mixed: Array, y: Array) -> Array:
    """The mixture's losses, from the one average that the score reads."""
    if site.scoring == "probs":
        table = given.over_two_classes if site.binary else given.over_classes
        return site.score(table(mixed), y.astype(int))
    if site.point:
        events = stack.tree.unflatten(stack.leaves).event_dim
        return site.score(dist.Delta(mixed, event_dim=events), y)
    forecast: Any = SimpleNamespace(mean=mixed, log_prob=partial(kernels.log_prob, stack))
    return site.score.of(forecast, y)
