"""A certified bound on risk, with the predictor that it is about."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from vovkjax.display import card
from vovkjax.estimators import certify_conditions as conditions
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.scores.families import finite, view
from vovkjax.target.devices import precision
from vovkjax.target.forecast import Forecasts


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What ``certify`` returns. Risks are in the loss's own units, and ``print`` gives the claim.

    Attributes:
        risk_bound: with probability 1 − ``delta``, the expected loss on a new unit is at most
            this, for parameters drawn from ``draws`` with probabilities ``weights``.
        mixture_risk_bound: the same for the forecast of :meth:`predict`. It is None, with the
            reason in ``why_no_mixture_bound``, where no theorem gives one.
        empirical_risk: a random draw's mean loss on the ``n`` certifying units.
        baseline_risk: the best constant forecast's mean loss on them. It is None for a model
            that gives its losses itself.
        eta: the learning rate, which is one of the ``etas`` that the bound pays for.
        log_normalizer: the estimate of log ∫ exp(−eta · Σ units' losses) d prior.
        loss_range: the least and greatest loss of a row.
        prior_rows: the positions of the rows that went to learn the prior.
    """

    risk_bound: float
    mixture_risk_bound: float | None
    why_no_mixture_bound: str | None
    empirical_risk: float
    baseline_risk: float | None
    eta: float
    etas: tuple[float, ...]
    delta: float
    n: int
    log_normalizer: float
    loss_range: tuple[float, float]
    prior_rows: np.ndarray
    _predictor: Predictor = field(kw_only=True)
    _voting: frozenset[str] = field(kw_only=True)
    _masks: conditions.Masks = field(kw_only=True)

    @cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """Site -> its value in each certified particle."""
        return self._predictor.target.constrain(self._predictor.z)

    @property
    def weights(self) -> np.ndarray:
        """The probability with which each particle is drawn."""
        weights, count = self._predictor.weights, len(self._predictor.z)
        return np.full(count, 1 / count) if weights is None else weights.copy()

    def predict(self, new: Any, site: str | None = None) -> Predictive:
        """The mixture of the certified particles' forecasts, for each row of ``new``.

        Under 0/1 loss each particle votes for its most probable class. ``.prob`` then holds the
        shares of the vote, and ``.sample`` gives a random draw's answer.
        """
        predictor, target = self._predictor, self._predictor.target
        observed = target.structure.observed
        name = observed[0] if site is None and len(observed) == 1 else site
        if name is None or name not in self._voting:
            return predictor.predict(new, site)
        target.require_unchanged()
        return Predictive(
            _Votes(target, predictor.z, new, name),
            weights=predictor.weights,
            classes=target.bound.classes.get(name),
            encode=partial(target.bound.encode_outcome, name),
        )

    @property
    def statement(self) -> str:
        """What is certified, in words."""
        grouped = self._predictor.target.bound.groups is not None
        unit = "group" if grouped else "row"
        what = f"{self._loss} loss" + (", averaged over a group's rows," if grouped else "")
        lines = [
            f"With probability at least {1 - self.delta:.10g}, a random draw from the "
            f"{len(self.weights)} particles has an expected {what} of at most "
            f"{self._upper(self.risk_bound)} on a new {unit}, if all {unit}s are independent and "
            "identically distributed."
        ]
        if self.mixture_risk_bound is None:
            lines.append(f"Their mixture is not certified, because {self.why_no_mixture_bound}.")
        else:
            lines.append(
                f"For their {self._mixture}, which .predict gives, it is at most "
                f"{self._upper(self.mixture_risk_bound)}."
            )
        if dropped := int(np.sum(~self._masks.kept)):
            lines.append(
                f"{dropped} masked rows were left out, so it speaks of rows like the rest."
            )
        if self._masks.share:
            lines.append(f"Masked entries, {self._masks.share:.0%} of all, count as a loss of 0.")
        if len(self.prior_rows):
            lines.append(f"The prior was learned from {len(self.prior_rows)} other rows.")
        seen = f"On the {self.n} certifying {unit}s a random draw loses {self.empirical_risk:.3g}"
        if self.baseline_risk is None:
            lines.append(f"{seen}.")
        else:
            lines.append(f"{seen}, and the best constant forecast {self.baseline_risk:.3g}.")
        if self.risk_bound >= self.loss_range[1]:
            lines.append("The bound says nothing: no loss can be greater.")
        elif self.baseline_risk is not None and self.risk_bound >= self.baseline_risk:
            lines.append("The bound does not show that the model beats that constant.")
        return " ".join(lines)

    @property
    def _loss(self) -> str:
        return self._predictor.target.loss_name

    @property
    def _mixture(self) -> str:
        return "majority vote" if self._voting else "mixture"

    def _upper(self, bound: float) -> str:
        """A bound is rounded up, so that what is shown is still one."""
        low, high = self.loss_range
        step = 10.0 ** (math.floor(math.log10(bound - low or high - low)) - 2)
        return f"{min(math.ceil(bound / step) * step, max(high, bound)):.12g}"

    def __str__(self) -> str:
        return self.statement

    def __repr__(self) -> str:
        constant = "" if self.baseline_risk is None else f", best constant {self.baseline_risk:.3g}"
        return (
            f"<Certificate: a random draw's {self._loss} risk ≤ {self._upper(self.risk_bound)} "
            f"with probability {1 - self.delta:.10g}{constant}>"
        )

    def _repr_html_(self) -> str:
        mixture, baseline = self.mixture_risk_bound, self.baseline_risk
        rows = {
            "Risk bound, random draw": self._upper(self.risk_bound),
            f"Risk bound, {self._mixture}": "none" if mixture is None else self._upper(mixture),
            "Empirical risk, random draw": f"{self.empirical_risk:.3g}",
            "Empirical risk, best constant": "none" if baseline is None else f"{baseline:.3g}",
            "eta": f"{self.eta:.3g}, one of {len(self.etas)}",
        }
        return card(f"Certificate of {self._loss} risk", rows | {"Claim": self.statement})


class _Votes(Forecasts):
    """Forecasts that put all their mass on their mode.

    The mode of the averaged probabilities has no bound: a few draws that are sure and wrong can
    outweigh many that are barely right.
    """

    def block(self, index: np.ndarray) -> dist.Distribution:
        with precision(np.float64):
            return _vote(super().block(index))


@jax.jit
@jax.vmap
def _vote(forecast: dist.Distribution) -> dist.Distribution:
    family = view(forecast)
    mode = jnp.broadcast_to(family.mode, forecast.shape())
    if not isinstance(family, finite.Table):
        return dist.Delta(mode, event_dim=forecast.event_dim)
    if isinstance(forecast, dist.BernoulliLogits | dist.BernoulliProbs):
        return dist.BernoulliProbs(mode)
    mode = mode[..., None]
    return dist.CategoricalProbs(jnp.where(jnp.isnan(mode), mode, mode == family.labels))
