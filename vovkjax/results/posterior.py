"""The result of a fit."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from vovkjax.display import MOST_ROWS, card
from vovkjax.engines.diagnostics import scalars
from vovkjax.engines.normalizer import log_normalizer
from vovkjax.engines.sample import Sample
from vovkjax.errors import ModelError
from vovkjax.results.calibration import Calibration
from vovkjax.results.export import to_arviz
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.results.storage import shapes
from vovkjax.target import views
from vovkjax.target.forecast import why_losses_interact
from vovkjax.target.names import scalar_names
from vovkjax.target.programs import one_blas_thread

if TYPE_CHECKING:
    import pandas as pd

    from vovkjax.engines.minimiser import Minimum
    from vovkjax.results.storage.posterior import Saved


@dataclass(frozen=True)
class Diagnostics:
    """How a sample was made and how good it is.

    Attributes:
        sampler: ``"hmc"``, ``"nuts"`` or ``"smc"``.
        r_hat: the largest rank-normalised split R-hat of any parameter.
        ess_bulk: the smallest bulk effective sample size.
        ess_tail: the smallest tail effective sample size.
        divergences: the number of divergent transitions among the draws.
        precision: ``"float32"`` or ``"float64"``, in which the sampler ran.
        notes: what the search found, and any attempts that failed.
    """

    sampler: str
    chains: int
    draws_per_chain: int
    r_hat: float
    ess_bulk: float
    ess_tail: float
    divergences: int
    precision: str
    notes: tuple[str, ...]


class Posterior:
    """A converged sample of prior × exp(−eta · summed loss). ``vovkjax.fit`` makes one.

    Attributes:
        draws: site -> array of shape chain × draw × …, constrained and equally weighted. It holds
            the latent sites, and the deterministic ones that are not per row.
        eta: the learning rate.
        calibration: how eta was chosen from the data, or None if it was not.
        diagnostics: see :class:`Diagnostics`.
    """

    def __init__(self, sample: Sample, seed: int, calibration: Calibration | None = None) -> None:
        self._sample, self._seed = sample, seed
        sample.target.program(views.entries)  # Frozen now, it outlasts a change of the model.
        self._predictor = Predictor(sample.target, sample.z.reshape(-1, sample.target.dim))
        self.draws = dict(sample.draws)
        self.eta, self.calibration = sample.target.eta, calibration
        self.diagnostics = Diagnostics(
            sample.sampler,
            chains=sample.z.shape[0],
            draws_per_chain=sample.z.shape[1],
            r_hat=sample.convergence.worst_r_hat,
            ess_bulk=float(np.nanmin(sample.convergence.ess_bulk)),
            ess_tail=float(np.nanmin(sample.convergence.ess_tail)),
            divergences=int(np.sum(sample.statistics.get("diverging", 0))),
            precision=np.dtype(sample.dtype).name,
            notes=sample.notes,
        )

    @classmethod
    def _restored(cls, saved: Saved) -> Posterior:
        post = cls(saved.sample, saved.seed, saved.calibration)
        computed = {"_normalizer": saved.normalizer, "_sandwich_sd": saved.sandwich_sd}
        vars(post).update({name: value for name, value in computed.items() if value is not None})
        return post

    def __repr__(self) -> str:
        found = self.diagnostics
        how = f" by {self.calibration.method}" if self.calibration else ""
        return (
            f"<Posterior of {', '.join(self.draws)}: {self._sample.target.loss_name} loss, "
            f"eta {self.eta:.4g}{how}, {found.chains} × {found.draws_per_chain} draws by "
            f"{found.sampler}, R-hat {found.r_hat:.3f}, "
            f"ESS {min(found.ess_bulk, found.ess_tail):.0f}>"
        )

    def _repr_html_(self) -> str:
        found, count = self.diagnostics, len(self._sample.convergence.r_hat)
        how = f" by {self.calibration.method}" if self.calibration else ""
        facts = {
            "loss": self._sample.target.loss_name,
            "eta": f"{self.eta:.4g}{how}",
            "rows": self._sample.target.bound.n,
            "draws": f"{found.chains} × {found.draws_per_chain} by {found.sampler}",
            "worst R-hat": f"{found.r_hat:.3f}",
            "least ESS": round(min(found.ess_bulk, found.ess_tail)),
            "divergences": found.divergences or None,
            "notes": "; ".join(found.notes) or None,
            "shown": f"{MOST_ROWS} of {count:,}; see .summary()" if count > MOST_ROWS else None,
        }
        return card("Posterior", facts, self._table(slice(MOST_ROWS)))

    @cached_property
    def _normalizer(self) -> tuple[float, float]:
        with one_blas_thread():
            sample = self._sample
            if sample.shape is None:  # It came from a file.
                sample = replace(sample, shape=shapes.shape(sample))
            return log_normalizer(sample, np.random.default_rng(self._seed))

    @property
    def log_normalizer(self) -> float:
        """log ∫ exp(−eta · summed loss) d prior, computed at first use.

        Under log loss at eta = 1 it is the log marginal likelihood. An improper prior counts as
        a density of 1.
        """
        return self._normalizer[0]

    @property
    def log_normalizer_se(self) -> float:
        """The Monte Carlo standard error of :attr:`log_normalizer`."""
        return self._normalizer[1]

    @cached_property
    def _minimum(self) -> Minimum:
        """The risk minimiser. The caller has checked that the model is unchanged."""
        from vovkjax.engines.minimiser import minimise  # Importing Optax starts JAX's backend.

        return minimise(self._sample.target, np.random.default_rng(self._seed), self._sample.modes)

    @cached_property
    def _interaction(self) -> str | None:
        return why_losses_interact(self._sample.target, self._sample.z[:2, -1])

    @cached_property
    def _sandwich_sd(self) -> np.ndarray | float:
        from vovkjax.engines.sandwich import site_scalars, spreads, too_few_units

        target = self._sample.target
        # A large hierarchy has a singular Hessian, which would take long to confirm.
        large = target.structure.hierarchical and target.dim > 200
        if target.eta == 0 or too_few_units(target) or large:
            return np.nan
        try:
            target.require_unchanged()
        except ModelError:
            return np.nan
        with one_blas_thread():
            if self._interaction or self._minimum.trouble:
                return np.nan
            return spreads(self._minimum, site_scalars(target)).sandwich

    def summary(self) -> pd.DataFrame:
        """One row per parameter: mean, sd, median, central 95% interval and diagnostics.

        ``sandwich_sd`` is how far the estimate would move between data sets, which an honest ``sd``
        matches. It is NaN where there is no sandwich, and ``laplace.check`` says why.
        """
        table = self._table(slice(None))
        table.insert(2, "sandwich_sd", self._sandwich_sd)
        return table

    def _table(self, which: slice) -> pd.DataFrame:
        """What the draws alone say of some of the parameters."""
        import pandas as pd

        sample = self._sample
        names = scalar_names(sample.target, {k: v.shape[2:] for k, v in sample.draws.items()})
        x = scalars(sample.draws).reshape(-1, len(names))[:, which].astype(float)
        low, median, high = np.quantile(x, [0.025, 0.5, 0.975], axis=0)
        columns = {"mean": x.mean(axis=0), "sd": x.std(axis=0, ddof=1)}
        columns |= {"2.5%": low, "50%": median, "97.5%": high}
        r_hat, bulk, tail = (values[which] for values in sample.convergence)
        columns |= {"ess_bulk": bulk.round(), "ess_tail": tail.round(), "r_hat": r_hat}
        return pd.DataFrame(columns, index=names[which])

    def predict(self, new: Any, site: str | None = None, *, mesh: Any = None) -> Predictive:
        """The mixture over the draws of the model's forecast, for each row of ``new``.

        ``new`` needs no outcome column. ``site`` names an observed site where there are several,
        or a per-row deterministic site, which is then treated as a point forecast.

        ``mesh``, a ``jax.sharding.Mesh`` or a list of devices, defaults to the fit's. Blocks of
        rows are dealt out among those of its devices that belong to this process.
        """
        return self._predictor.predict(new, site, mesh=mesh)

    def to_arviz(self, *, log_likelihood: bool = False, loss: bool = False) -> Any:
        """The draws, sampler statistics and observed data, in the installed ArviZ's container.

        Args:
            log_likelihood: add the group ``log_likelihood``, each row's untempered log
                probability under each draw. ``az.loo`` needs it.
            loss: add the group ``loss``, each row's loss under each draw, without eta.
        """
        return to_arviz(self._sample, log_likelihood=log_likelihood, loss=loss)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file, training rows included, for ``vovkjax.load`` or ``az.from_netcdf``.

        An existing file is replaced wholly or not at all.
        """
        from vovkjax.results.storage.posterior import Saved, save

        computed = vars(self).get("_normalizer"), vars(self).get("_sandwich_sd")
        save(path, Saved(self._sample, self._seed, self.calibration, *computed))
