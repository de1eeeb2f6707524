"""Keep a Cloud on the posterior: start it, and renew it when its weights have grown uneven."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vovkjax.engines.choose import draw
from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import around
from vovkjax.engines.normalizer import log_normalizer
from vovkjax.engines.progress import Progress
from vovkjax.engines.sample import Sample, diagnosed
from vovkjax.engines.stream import guard
from vovkjax.engines.stream.cloud import Cloud
from vovkjax.engines.stream.guard import Watch
from vovkjax.engines.stream.history import History, Rows, count, take
from vovkjax.engines.stream.moves import MOST_MODES, Mover, Swarm, moments
from vovkjax.engines.tempering import Stalled, next_beta, temper
from vovkjax.errors import ConvergenceError
from vovkjax.target import views
from vovkjax.target.checks import check_nan, check_quadrature, undefined
from vovkjax.target.devices import Devices
from vovkjax.target.dividing import divided
from vovkjax.target.target import Target

_SURPRISING = 0.6  # a row that takes the ESS below this share of its limit is tempered in
_MOST_STAGES = 60  # beyond which a fit from scratch is quicker, and lags less
_CHAINS = 4


class Tracker:
    """``one`` is the problem on a single row. Its programs are all traced here, and then frozen."""

    def __init__(self, one: Target, size: int, rng: np.random.Generator) -> None:
        self.size, self.rng = size, rng
        self.sentinels = 0 if one.structure.concave else size // 8
        self.forms = {one.decentred: one}
        if one.decentred:
            self.forms[frozenset()] = one.without_decentring()
            one.program(views.centred)
        self._singles = {key: _in_float32(form) for key, form in self.forms.items()}
        for form in self.forms.values():
            for view in (views.density, views.entries, views.site_values):
                form.program(view)
            form.program(views.flat, from_key=True)

    def on(self, devices: Devices | None) -> Tracker:
        """The same tracker, with these devices dividing the particles in their moves."""
        if devices is None:
            return self
        other = copy.copy(self)
        other.forms = {key: replace(form, devices=devices) for key, form in self.forms.items()}
        other._singles = {k: v and replace(v, devices=devices) for k, v in self._singles.items()}
        return other

    def from_prior(self, decentred: frozenset[str]) -> Cloud:
        """Prior draws, tempered to the prior itself where factors make the two differ."""
        one = self.forms[decentred]
        nothing = take(one.bound.rows, slice(0))
        z, usable = guard.finite(one.prior_draws(self.rng, self.size), np.zeros(one.dim))
        log_base, log_prior = History(one, nothing).parts(z)
        usable &= np.isfinite(log_base)
        if not np.isfinite(log_prior[usable]).any():
            raise undefined(one, z[0])
        watch = Watch((), False, 0, one.dim + 2, 0) if self.sentinels else None
        swarm = Swarm(z, log_base, around(z[usable]), None)
        cloud = Cloud.of(swarm, np.where(usable, 0, -np.inf), -np.log(self.size), decentred, watch)
        if np.allclose(log_base[usable], log_prior[usable], rtol=1e-9):
            return cloud

        def log_ratio(z: np.ndarray) -> np.ndarray:
            log_base, log_prior = History(one, nothing).parts(z)
            return log_prior - log_base

        try:
            return self._bridged(cloud, lambda beta: History(one, nothing, factors=beta), log_ratio)
        except Stalled as stalled:
            raise ConvergenceError(
                f"The prior's factors could not be reached from its draws: {stalled}. Give the "
                "sites distributions closer to the whole prior, or start from a fitted posterior."
            ) from None

    def from_sample(self, sample: Sample, log_z: float, rows: Rows) -> Cloud:
        """Particles from a converged sample of the posterior given ``rows``."""
        z, modes = sample.z.reshape(-1, sample.target.dim), sample.modes[:MOST_MODES]
        decentred = sample.target.decentred
        if decentred not in self.forms:
            z, modes, decentred = sample.target.centred(z), (), frozenset()
        n, history = count(rows), History(self.forms[decentred], rows)
        z = z[np.resize(self.rng.permutation(len(z)), self.size - self.sentinels)]
        swarm = Swarm(z, history.parts(z)[1], moments(z, around(z))[0], None)
        watch = Watch(modes, len(modes) > 1, n, n + 2 + n // 4, n) if self.sentinels else None
        return self._settled(history, swarm, log_z, watch)

    def renewed(self, before: Cloud, after: Cloud, rows: Rows) -> Cloud:
        """Even weights again. ``before`` and ``after`` are the cloud around the last row."""
        one = self.forms[after.decentred]
        if after.ess >= _SURPRISING * after.least_ess:
            return self._moved(after, rows)
        last = one.with_values(take(rows, slice(-1, None)))

        def log_ratio(z: np.ndarray) -> np.ndarray:
            return -one.eta * last.evaluate(views.density, z, 1024)[2][:, 0]

        try:
            return self._bridged(before, lambda beta: History(one, rows, last=beta), log_ratio)
        except Stalled:
            return self._refitted(after, rows)

    def looked(self, cloud: Cloud, rows: Rows, mix_losses: np.ndarray) -> Cloud:
        """The cloud after a look at its recent losses, and a search for modes if one is due."""
        watch, n = cloud.watch, count(rows)
        assert watch is not None
        early = watch.surprised(mix_losses, n)
        if early or n >= watch.due:
            return self._searched(cloud, rows, early)
        return cloud._replace(watch=watch._replace(looked=n))

    def sample(self, cloud: Cloud, rows: Rows) -> Sample:
        """A sample that has passed a fit's checks: the particles, if they can vouch for it.

        One population cannot show that it weighs several regions rightly. So unless independent
        draws from one t renew nearly all of it, the rows are fitted as a batch.
        """
        ess = min(1000, self.size / 4)
        if cloud.watch:
            cloud = self._searched(cloud, rows, False)
        target = self.whole(cloud, rows)
        if self.size >= 1024 and not (cloud.watch and cloud.watch.contested):
            swarm = cloud.resampled(self.size - self.size % _CHAINS, self.rng)
            mover = self._mover(cloud.decentred, cloud.watch)._replace(patience=0.01)
            swarm = mover.move(self._history(cloud, rows), swarm)[0]
            if not (swarm.stage and cloud.watch):
                z, lp = (a.reshape(_CHAINS, -1, *a.shape[1:]) for a in swarm[:2])
                sample = diagnosed(target, z, {"lp": lp}, swarm.shape, "smc", ess)
                if not sample.failure:
                    check_quadrature(target, z[:, -1])
                    found = "no other mode found" if cloud.watch else "it is log-concave"
                    notes = ("the learner's particles, resampled and moved", found)
                    return replace(sample, notes=notes, modes=self._modes(cloud.watch))
        sample = draw(target, "auto", 1000, self.rng, Progress(False))
        return replace(sample, notes=("the learner's rows, fitted as a batch", *sample.notes))

    def whole(self, cloud: Cloud, rows: Rows) -> Target:
        """The problem on all of ``rows``. It is traced afresh, so the model must be unchanged."""
        one = self.forms[cloud.decentred]
        one.require_unchanged()
        return divided(one.with_rows({name: np.array(column) for name, column in rows.items()}))

    def excused(self, cloud: Cloud, row: Rows) -> Cloud:
        """The cloud less the particles whose loss on ``row`` is NaN. Raises if they matter."""
        target = self.forms[cloud.decentred].with_values(row)
        losses = target.evaluate(views.density, cloud.z, 1024)[2][:, 0]
        bad = ~(losses > -np.inf) & (cloud.log_weights > -np.inf)
        share, best = cloud.weights[bad].sum(), np.where(bad, -np.inf, cloud.log_weights - losses)
        if not np.isfinite(best).any() or np.isneginf(losses[bad]).any():
            raise undefined(target, cloud.z[bad.argmax()])
        if share > 1e-9:
            check_nan(target, cloud.z[bad], cloud.z[np.nanargmax(best)], common=share > 0.02)
        return cloud.without(bad)

    def _history(self, cloud: Cloud, rows: Rows) -> History:
        level = cloud.log_density[cloud.weights.argmax()]
        return History(self.forms[cloud.decentred], rows, level)

    def _modes(self, watch: Watch | None) -> tuple[Frame, ...]:
        return watch.modes if watch else ()

    def _mover(self, decentred: frozenset[str], watch: Watch | None) -> Mover:
        return Mover(self._singles[decentred], self._modes(watch), 0.1 if watch else 0.2, self.rng)

    def _moved(self, cloud: Cloud, rows: Rows, *, sweep: bool = False) -> Cloud:
        swarm = cloud.resampled(self.size - self.sentinels, self.rng)
        return self._settled(self._history(cloud, rows), swarm, cloud.log_z, cloud.watch, sweep)

    def _settled(
        self, history: History, swarm: Swarm, log_z: float, watch: Watch | None, sweep: bool = False
    ) -> Cloud:
        mover = self._mover(history.one.decentred, watch)
        swarm, history = mover.move(history, swarm, sweep=sweep)
        return self._guarded(history, swarm, log_z, watch)

    def _guarded(self, history: History, swarm: Swarm, log_z: float, watch: Watch | None) -> Cloud:
        one = self.forms[history.one.decentred]
        log_weights = np.full(len(swarm.z), -np.log(len(swarm.z)))
        if watch:
            z, values, log_weights = guard.with_sentinels(
                history, one, swarm, log_z, watch.modes, self.sentinels, self.rng
            )
            swarm = swarm._replace(z=z, log_density=values)
        return Cloud.of(swarm, log_weights, log_z, one.decentred, watch)

    def _bridged(
        self,
        cloud: Cloud,
        at: Callable[[float], History],
        log_ratio: Callable[[np.ndarray], np.ndarray],
    ) -> Cloud:
        swarm = cloud.resampled(self.size - self.sentinels, self.rng)
        path = _Bridge(self._mover(cloud.decentred, cloud.watch), swarm, at, log_ratio)
        (gain,) = temper(path, swarm.z[None], self.rng)[1]
        return self._guarded(path.history, path.swarm, cloud.log_z + gain, cloud.watch)

    def _searched(self, cloud: Cloud, rows: Rows, early: bool) -> Cloud:
        cloud = self._recentred(cloud)
        assert cloud.watch is not None
        watch = guard.search(self.forms[cloud.decentred], rows, cloud.watch, early, self.rng)
        # The search's modes join the sweep only after the sentinels have weighed them.
        swarm = cloud.resampled(self.size - self.sentinels, self.rng)
        mover = self._mover(cloud.decentred, cloud.watch)
        swarm, history = mover.move(self._history(cloud, rows), swarm)
        cloud = self._guarded(history, swarm, cloud.log_z, watch)._replace(stage=None)
        if cloud.ess < min(10 * cloud.z.shape[1] + 20, self.size / 8):
            return self._refitted(cloud, rows)
        return self._moved(cloud, rows, sweep=True) if cloud.ess < self.size / 2 else cloud

    def _recentred(self, cloud: Cloud) -> Cloud:
        """The cloud in centred coordinates, once the rows make it more nearly Gaussian there.

        Up to a constant, the divergence from the best Gaussian is E log π + ½ log det Σ.
        """
        if not cloud.decentred:
            return cloud
        forms = self.forms[cloud.decentred], self.forms[frozenset()]
        swarm = cloud.resampled(self.size, self.rng)
        points = swarm.z, forms[0].centred(swarm.z)
        nothing = take(forms[0].bound.rows, slice(0))
        old, new = (History(one, nothing).parts(z)[1] for one, z in zip(forms, points, strict=True))
        frames = [moments(z, around(z))[0] for z in points]
        if not (new - old).mean() + frames[1].log_volume < frames[0].log_volume:
            return cloud
        swarm = Swarm(points[1], swarm.log_density + new - old, frames[1], None)
        watch = cloud.watch and cloud.watch._replace(modes=())
        even = np.full(self.size, -np.log(self.size))
        return Cloud.of(swarm, even, cloud.log_z, frozenset(), watch)

    def _refitted(self, cloud: Cloud, rows: Rows) -> Cloud:
        """Start again from a batch fit, where the particles cannot get to the posterior."""
        sample = draw(self.whole(cloud, rows), "auto", 1000, self.rng, Progress(False))
        return self.from_sample(sample, log_normalizer(sample, self.rng)[0], rows)


class _Bridge:
    """The path along ``at(beta)``, whose log density rises by ``log_ratio`` from 0 to 1."""

    def __init__(
        self,
        mover: Mover,
        swarm: Swarm,
        at: Callable[[float], History],
        log_ratio: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.mover, self.swarm, self.at, self._log_ratio = mover, swarm, at, log_ratio
        self.history, self.beta, self.stages = at(0.0), 0.0, 0

    def log_ratio(self, z: np.ndarray) -> np.ndarray:
        self.ratio = self._log_ratio(z[0])
        return self.ratio[None]

    def step(self, ratio: np.ndarray, beta: np.ndarray) -> np.ndarray:
        self.stages += 1
        # Infinite losses take particles at any temperature. A few survivors are no sample.
        if self.stages > _MOST_STAGES or np.isfinite(ratio).mean() < 0.02:
            raise Stalled(self.stages, self.beta, self.swarm.z)
        return next_beta(ratio, beta)

    def move(self, z: np.ndarray, parents: np.ndarray, beta: np.ndarray) -> np.ndarray:
        swarm = self.swarm.take(parents)
        values = swarm.log_density + (beta[0] - self.beta) * self.ratio[parents]
        self.beta, history = beta[0], replace(self.at(beta[0]), level=values[0])
        self.swarm, self.history = self.mover.move(history, swarm._replace(log_density=values))
        return self.swarm.z[None]


def _in_float32(one: Target) -> Target | None:
    single = replace(one, dtype=np.float32)
    try:
        single.program(views.density)
    except (TypeError, ValueError, OverflowError):  # The model insists on 64 bits.
        return None
    return single
