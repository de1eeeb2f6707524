"""An Aggregator once its model has met a row: the frozen programs, and the state they act on."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from vovkjax.engines.sample import Sample
from vovkjax.engines.stream.cloud import Cloud
from vovkjax.engines.stream.history import Rows, constants, count, take
from vovkjax.engines.stream.tracker import Tracker
from vovkjax.errors import DataError, ModelError
from vovkjax.online.continuous import forecasts, plans, rounds
from vovkjax.online.continuous.intake import Intake
from vovkjax.online.continuous.referee import ParticleReferee
from vovkjax.online.continuous.reservoir import Reservoir
from vovkjax.online.journal import Journal
from vovkjax.online.ledger import Ledger
from vovkjax.results.predictive import Components, Predictive
from vovkjax.target.forecast import Forecasts
from vovkjax.target.programs import one_blas_thread, precision
from vovkjax.target.target import Target

_BEYOND_NOISE = 2.0  # in log Z


class Course:
    """The state is ``cloud``, ``reservoir``, the journals ``rows`` and ``rounds``, and ``rng``.

    ``start`` is a sample and its log normaliser. Its rows come first, and are not rounds.
    Or it is a saved cloud, and the caller restores the rest of the state.
    ``credits`` lists the rounds whose mix loss proved far too high, as the first one's is under a
    vague prior, each with the amount.
    """

    def __init__(
        self,
        intake: Intake,
        eta: float | None,
        particles: int,
        keep: int,
        rng: np.random.Generator,
        start: tuple[Sample, float] | Cloud | None = None,
    ) -> None:
        self.intake, self.plan, self.rng = intake, plans.plan(intake.one, eta), rng
        one = intake.one.at(self.plan.eta)
        if one.structure.improper and start is None:
            raise ModelError(
                f"Site {one.structure.improper[0]!r} has an improper prior, which predicts nothing "
                "and cannot be drawn from. Give it a proper prior, or fit the first rows and "
                "start from there, with vj.Aggregator(posterior)."
            )
        self.seed = int(rng.integers(2**63))
        self.tracker = Tracker(one, particles, rng)
        self.players = {k: rounds.Player(form, self.plan) for k, form in self.tracker.forms.items()}
        self.rows = Journal(**take(one.bound.rows, slice(0)))
        entries = sum(math.prod(site.shape) for site in self.plan.sites)
        self.credits: tuple[tuple[int, float], ...] = ()
        self.rounds = Journal(
            predictions=np.empty((0, self.plan.width)),
            outcomes=np.empty((0, entries)),
            counts=np.empty((0, entries)),
            losses=np.empty(0),
            mix_losses=np.empty(0),
        )
        self.reservoir = Reservoir.empty(keep, one.dim, self.seed)
        if start is None:
            self.cloud = self.tracker.from_prior(one.decentred)
        elif isinstance(start, Cloud):
            self.cloud = start
        else:
            earlier = intake.typed(start[0].target.bound.rows)
            self.rows.extend(count(earlier), **earlier)
            self.cloud = self.tracker.from_sample(*start, earlier)
        self._on_device: tuple[Any, Any] = (None, None)
        self._custom = not all(site.score.built_in for site in self.plan.sites)
        self._traced = not self._custom

    @property
    def one(self) -> Target:
        return self.tracker.forms[self.cloud.decentred]

    @property
    def _z(self) -> jax.Array:
        if self._on_device[0] is not self.cloud.z:
            with precision(np.float64):
                self._on_device = self.cloud.z, jax.device_put(np.ascontiguousarray(self.cloud.z.T))
        return self._on_device[1]

    def predict(self, new: Any, site: str | None) -> Predictive:
        one, sites = self.one, {planned.name: planned for planned in self.plan.sites}
        name = next(iter(sites)) if site is None and len(sites) == 1 else site
        components: Components | None = None
        if name in sites:
            needs = one.structure.needs[name]
            rows, n = self.intake.inputs(new, needs) if needs or _any(new) else ({}, 1)
            if n == 1:
                arrays = self.intake.completed(rows) | constants(one)
                components = forecasts.OneRow(one, self._z, arrays, name)
        if components is None:
            components = Forecasts(self.trial(self.cloud), self.cloud.z, new, site)
        return forecasts.predictive(one, components, self.cloud.weights, sites.get(components.site))

    def trial(self, cloud: Cloud) -> Target:
        """A problem from which blocks of rows can be predicted, which traces the model again."""
        self.one.require_unchanged()
        return replace(self.intake.trial, decentred=cloud.decentred)

    def checkpoint(self) -> Callable[[], None]:
        """A call that takes back whatever is played after this one."""
        saved = self.cloud, self.credits, self.reservoir, self.rng.bit_generator.state
        seen, played = len(self.rows), len(self.rounds)

        def restore() -> None:
            self.cloud, self.credits, self.reservoir, self.rng.bit_generator.state = saved
            self.rows.truncate(seen)
            self.rounds.truncate(played)

        return restore

    def update(self, rows: Rows) -> None:
        """Play all the rows, or raise and change nothing."""
        restore = self.checkpoint()
        try:
            self._play(rows)
        except BaseException:
            restore()
            raise

    def _play(self, rows: Rows) -> None:
        done, total = 0, count(rows)
        if self._custom and (not self._traced or self.players[self.cloud.decentred].page == 1):
            self.one.require_unchanged()  # The user's loss is about to run on a mixture.
            self._traced = True
        while done < total:
            cloud, player = self.cloud, self.players[self.cloud.decentred]
            if self.reservoir.next_round == len(self.rounds) + 1:
                self.reservoir = self.reservoir.filled(len(self.rounds) + 1, cloud.z, cloud.weights)
            most = min(player.page, self.reservoir.next_round - 1 - len(self.rounds))
            if cloud.watch:
                most = min(most, cloud.watch.next_look - len(self.rows))
            block = take(rows, slice(done, done + int(most)))
            played = player.play(cloud, self._z, block, [self.seed, len(self.rows), 2])
            n = len(played.columns["losses"])
            self.rows.extend(n, **take(block, slice(n)))
            self.rounds.extend(n, **played.columns)
            done += n
            self.cloud = played.after
            if played.status or cloud.watch and len(self.rows) == cloud.watch.next_look:
                with one_blas_thread():
                    self.cloud = self._attended(played, rows, done)
                gain = self.cloud.log_z - played.after.log_z
                if played.status <= rounds.UNEVEN and gain > _BEYOND_NOISE:
                    self.credits += ((len(self.rounds) - 1, gain / self.plan.eta),)
                if self.cloud.decentred != cloud.decentred:
                    self._recentre(cloud)

    def _attended(self, played: rounds.Played, rows: Rows, done: int) -> Cloud:
        tracker, cloud = self.tracker, played.after
        if played.status == rounds.UNDEFINED:
            return tracker.excused(played.before, take(rows, slice(done, done + 1)))
        if played.status > rounds.UNDEFINED:
            self.intake.refuse(rows)
            raise DataError(
                f"Row {done} has an infinite loss under every particle, so the posterior rules it "
                "out. Correct the row, or use a model or a loss that allows it."
            )
        if played.status == rounds.UNEVEN:
            cloud = tracker.renewed(played.before, cloud, self.rows.view())
        if cloud.watch and len(self.rows) == cloud.watch.next_look:
            cloud = tracker.looked(cloud, self.rows.view(), self.rounds.view()["mix_losses"])
        return cloud

    def _recentre(self, old: Cloud) -> None:
        """Keep the reservoir in the cloud's coordinates, which only ever become centred."""
        self._traced = not self._custom
        if len(self.reservoir.z):
            z = self.tracker.forms[old.decentred].centred(self.reservoir.z)
            self.reservoir = self.reservoir._replace(z=z)

    def sample(self) -> Sample:
        """It has its own random numbers, so that asking changes no later prediction."""
        tracker = copy.copy(self.tracker)
        tracker.rng = np.random.default_rng([self.seed, len(self.rows), 1])
        with one_blas_thread():
            return tracker.sample(self.cloud, self.rows.view())

    def ledger(self, title: str) -> Ledger:
        columns, sites = self.rounds.view(), self.plan.sites
        rows = take(self.rows.view(), slice(len(self.rows) - len(self.rounds), None))
        problem = partial(self.tracker.whole, self.cloud, rows)
        referee = ParticleReferee(problem, self.cloud.z, self.plan.why_no_bound, self.seed)
        labels: list[Any] | None = None
        if len(sites) == 1:
            shape = (len(self.rounds), *sites[0].prediction_shape)
            columns["predictions"] = columns["predictions"].reshape(shape)
            if sites[0].prediction_shape != sites[0].shape:
                labels = self._classes(sites[0])
        else:
            labels = [label for site in sites for label in self._entries(site)]
        return Ledger(columns, referee, title=title, classes=labels)

    def _classes(self, site: plans.Site) -> list[Any]:
        return self.one.bound.classes.get(site.name, np.arange(site.classes)).tolist()

    def _entries(self, site: plans.Site) -> list[str]:
        if not site.shape and site.prediction_shape:
            return [f"{site.name}={label}" for label in self._classes(site)]
        places = np.ndindex(site.prediction_shape)
        return [", ".join(map(str, (site.name, *place))) for place in places]


def _any(new: Any) -> bool:
    """A model with no inputs can predict from nothing."""
    return new is not None and len(new) > 0
