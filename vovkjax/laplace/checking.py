"""Test a Gaussian against the samples of a posterior."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.special import ndtr, ndtri

from vovkjax.engines.newton import describe
from vovkjax.engines.progress import Progress
from vovkjax.engines.sandwich import Spreads, spreads, too_few_units
from vovkjax.engines.search import find_modes
from vovkjax.errors import ModelError
from vovkjax.laplace import departures, report
from vovkjax.laplace.distance import total_variation
from vovkjax.laplace.forecasts import forecast_distance
from vovkjax.laplace.gaussians import NO_ETA, Gaussian, Limit, approximation
from vovkjax.options import fraction
from vovkjax.results.export import compared
from vovkjax.results.posterior import Posterior
from vovkjax.results.predictor import Predictor
from vovkjax.target.names import exact_names
from vovkjax.target.programs import one_blas_thread, precision
from vovkjax.target.rounding import fastest_precision

if TYPE_CHECKING:
    import pandas as pd

_HEAVY = 10_000  # rows × parameters, beyond which float32 saves more than its probe costs


def check(
    post: Posterior, *, against: str = "limit", tolerance: float = 0.1, level: float = 0.95
) -> Check:
    """May a Gaussian stand in for this posterior, and is its width honest?

    Args:
        against: ``"limit"`` for the Gaussian of ``laplace.limit``, or ``"laplace"`` for that of
            ``laplace.fit``.
        tolerance: the total variation, or largest error in any probability, that still passes.
        level: the nominal coverage of the credible intervals.
    """
    if not isinstance(post, Posterior):
        raise TypeError(f"check takes the Posterior from vj.fit; got {type(post).__name__}.")
    options = checked_options(against, tolerance, level)
    post._sample.target.require_unchanged()
    with one_blas_thread():
        return Check(post, *options)


def checked_options(against: str, tolerance: float, level: float) -> tuple[str, float, float]:
    if against not in ("limit", "laplace"):
        raise ValueError(f"against must be 'limit' or 'laplace'; got {against!r}.")
    return against, fraction("tolerance", tolerance), fraction("level", level)


class Check:
    """A posterior beside its Gaussian. Printing it gives a report.

    Attributes:
        tv, tv_se: the total variation between the two, and its standard error. They are NaN where
            the Gaussian does not apply.
        verdict: ``"gaussian"`` or ``"not gaussian"`` if ``tv`` is two standard errors below or
            above ``tolerance``, else ``"inconclusive"``; or ``"does not apply"``.
        reasons: why the verdict is not ``"gaussian"``.
        notes: whatever qualifies the coverage.
        gaussian: what ``laplace.limit`` or ``laplace.fit`` returns, or None.
        names: the parameters.
    """

    def __init__(self, post: Posterior, against: str, tolerance: float, level: float) -> None:
        self._post, self._sample = post, post._sample
        self.against, self.tolerance, self.level, self.eta = against, tolerance, level, post.eta
        self.tv = self.tv_se = np.nan
        self._ess = float(np.nanmin(self._sample.convergence.ess_bulk))
        rng, target = np.random.default_rng([post._seed, 1]), self._sample.target
        found = self._gaussian(rng)
        self.gaussian = None if isinstance(found, str) else found
        self.names = (
            self.gaussian.names if self.gaussian else exact_names(target.in_own_coordinates())
        )
        self._spreads, self.notes = self._sampling_error()
        self._coverage = self._real_coverage()
        if isinstance(found, str):
            self.verdict, self.reasons = "does not apply", [found]
            return
        form = found._target
        if self._sample.dtype is np.float32 and form.terms * form.dim > _HEAVY:
            form = fastest_precision(form, self._draws[:, -4:].reshape(-1, form.dim)[:32], 1e-3)
        self.tv, self.tv_se, self._log_ratios = total_variation(
            form, found._frame, self._draws, tolerance, rng
        )
        if abs(self.tv - tolerance) < 2 * self.tv_se:
            self.verdict = "inconclusive"
        else:
            self.verdict = "gaussian" if self.tv < tolerance else "not gaussian"
        self.reasons = [] if self.verdict == "gaussian" else self._explained(found)

    def _gaussian(self, rng: np.random.Generator) -> Gaussian | str:
        target, modes = self._sample.target, self._sample.modes
        if self.against == "limit":
            minimum = self._post._minimum if self.eta > 0 else None
            if minimum is None or minimum.trouble:
                return str(minimum.trouble) if minimum else NO_ETA
            return Limit(minimum)
        if not modes and "flat" not in target.smoothness:
            modes = tuple(mode.frame for mode in find_modes(target, rng, Progress(False)).found)
        return approximation(target, modes)

    def _sampling_error(self) -> tuple[Spreads, list[str]]:
        post, target = self._post, self._sample.target
        why = NO_ETA if self.eta == 0 else post._minimum.trouble or too_few_units(target)
        if not why and (interaction := post._interaction):
            why = f"the model's rows interact: {interaction}"
        if why:
            unknown = Spreads(*np.full((2, target.dim), np.nan))
            stated = self.against == "limit" and self.gaussian is None
            return unknown, [] if stated else [f"the coverage is unknown, because {why}"]
        rival = "another local minimiser fits almost as well, and the coverage ignores it"
        notes = [rival] * (post._minimum.rival is not None)
        return spreads(post._minimum, self._coordinates), notes

    def _real_coverage(self) -> np.ndarray:
        """The limit's coverage, unless the prior holds a parameter far from the limit. Its interval
        is then taken as biased by that distance, and as moving less with the data."""
        limit, sandwich = self._spreads
        coverage = self._spreads.coverage(self.level)
        if np.isnan(coverage).all():
            return coverage
        bias = self._draws.mean(axis=(0, 1)) - self._coordinates(self._post._minimum.z[None])[0]
        sd = self._draws.std(axis=(0, 1))
        if not (held := (np.abs(bias) > sd) | (sd < limit / 2)).any():
            return coverage
        named = ", ".join(np.array(self.names)[held][:4]) + ", …" * int(held.sum() > 4)
        self.notes.append(
            f"the posterior of {named} is far from the limit, so its coverage is a rough figure "
            "that allows for the bias"
        )
        reach, moves = ndtri((1 + self.level) / 2) * sd, sandwich * np.minimum(sd / limit, 1) ** 2
        with np.errstate(divide="ignore"):
            rough = ndtr((reach - bias) / moves) - ndtr((-reach - bias) / moves)
        return np.where(held, rough, coverage)

    def _coordinates(self, z: np.ndarray) -> np.ndarray:
        """The sampler's points, in the coordinates of the Gaussian."""
        target = self._sample.target
        if self.against == "limit" or self.gaussian is None:
            return target.own_values(z)
        return z if self.gaussian._target.decentred == target.decentred else target.centred(z)

    @cached_property
    def _draws(self) -> np.ndarray:
        z = self._sample.z
        return self._coordinates(z.reshape(-1, z.shape[2])).reshape(z.shape)

    @property
    def _q(self) -> Gaussian:
        if self.gaussian is None:
            raise ModelError(f"There is no Gaussian to compare, because {self.reasons[0]}.")
        return self.gaussian

    @cached_property
    def _marginals(self) -> departures.Departures:
        return departures.by_parameter(self._q._frame, self._draws, self._ess)

    @cached_property
    def _directions(self) -> departures.Departures:
        return departures.by_direction(self._q._frame, self._draws, self._ess)

    def _explained(self, q: Gaussian) -> list[str]:
        side = "above" if self.verdict == "not gaussian" else "too near"
        reasons = [f"the total variation is {side} the tolerance of {self.tolerance:g}"]
        reasons += [f"{self.names[i]}: {how}" for i, how in self._marginals.worst(3)]
        for i, how in self._directions.worst(1):
            if self._directions.sizes[i].sum() > 1.2 * self._marginals.sizes.sum(axis=1).max():
                along = describe(q._target, self._directions.loadings[i].round(2), most=4)
                reasons.append(f"the standardised combination {along}: {how}")
        if len(reasons) == 1:
            reasons.append("no one parameter or direction stands out: small departures add up")
        return reasons

    @cached_property
    def pareto_k(self) -> float:
        """The tail index of posterior / Gaussian under the Gaussian (Vehtari et al. 2024).

        Above 0.7, importance sampling from the Gaussian cannot be trusted to correct it.
        """
        from blackjax.diagnostics import psis_weights

        if self.gaussian is None or not np.isfinite(self._log_ratios).any():
            return np.nan
        with precision(np.float64):
            return float(jax.jit(psis_weights)(self._log_ratios - self._log_ratios.max())[1])

    @property
    def coverage(self) -> pd.Series:
        """How often each parameter's credible interval would hold the minimiser of the true risk,
        in large samples. NaN where there is no sandwich."""
        import pandas as pd

        return pd.Series(self._coverage, self.names, name="coverage")

    def summary(self) -> pd.DataFrame:
        """Each parameter under the posterior and the Gaussian, with its departures and coverage."""
        import pandas as pd

        x, q = self._draws.reshape(-1, len(self.names)), self.gaussian
        columns = {"mean": x.mean(axis=0), "sd": x.std(axis=0, ddof=1)}
        if q is not None:
            columns |= {"gaussian_mean": q.mean, "gaussian_sd": np.diag(q.cov) ** 0.5}
            columns |= zip(departures.MOMENTS, self._marginals.moments.T, strict=True)
        columns |= {"sandwich_sd": self._spreads.sandwich}
        return pd.DataFrame(columns | {"coverage": self._coverage}, self.names)

    @property
    def directions(self) -> pd.DataFrame:
        """The combinations of standardised parameters that depart most, with their loadings."""
        import pandas as pd

        values = np.hstack([self._directions.moments, self._directions.loadings])
        return pd.DataFrame(values, departures.DIRECTIONS, [*departures.MOMENTS, *self.names])

    def predictive_tv(self, new: Any, site: str | None = None) -> np.ndarray:
        """For each new row, the total variation between the mixture's forecast and the plug-in
        forecast at the Gaussian's centre."""
        mixture, q = self._post.predict(new, site), self._q
        return forecast_distance(mixture, Predictor(q._target, q.mean[None]).predict(new, site))

    def _sites(self) -> dict[str, dict[str, np.ndarray]]:
        """Source -> site -> draws. Where the Gaussian does not apply, only the posterior's."""
        sources = {"posterior": self._sample.draws}
        if (q := self.gaussian) is not None:
            self._sample.target.require_unchanged()
            shape, rng = self._sample.z.shape, np.random.default_rng([self._post._seed, 2])
            sources["gaussian"] = q._target.constrain(q._frame.colour(rng.standard_normal(shape)))
        return sources

    def to_arviz(self) -> Any:
        """Draws of both, along the dimension ``source``, so that ArviZ sets them side by side."""
        sources = self._sites()
        draws = {k: np.stack([v[k] for v in sources.values()], -1) for k in self._sample.draws}
        return compared(self._sample.target, draws, {"source": list(sources)})

    def __repr__(self) -> str:
        return report.brief(self)

    def __str__(self) -> str:
        return report.text(self)

    def _repr_html_(self) -> str:
        return report.markup(self)
