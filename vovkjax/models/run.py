"""One execution of a model, with its sites sorted by the part that they play."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from vovkjax.scores.wrappers import entry_shape, unwrap

STAND_IN = 10.0
"""The sd of the Normal that stands in for a prior which cannot be drawn from."""

_LOCATION_SCALE = (dist.Normal, dist.Laplace, dist.Cauchy, dist.Logistic, dist.StudentT)


class Latent(NamedTuple):
    """A parameter, with its entries of the flat vector and the log Jacobian from them.

    Attributes:
        scale: NumPyro's weight on the site's log density, or None.
        decentred: whether the value is loc + scale · coordinates.
        scanned: whether the site is inside a ``scan``.
    """

    distribution: Distribution
    value: Array
    scale: ArrayLike | None
    coordinates: Array
    log_det: Array
    decentred: bool
    scanned: bool

    def log_prob(self) -> Array:
        if self.decentred:
            return standard(unwrap(self.distribution)[0]).log_prob(self.coordinates)
        return self.distribution.log_prob(self.value)

    @property
    def own(self) -> Array:
        """The value, in as many numbers as it has freedom: a simplex drops its last entry, and
        any other value with more entries than coordinates is left as its coordinates."""
        if is_simplex(self.distribution):
            return self.value[..., :-1]
        return self.value if self.value.shape == self.coordinates.shape else self.coordinates

    @property
    def improper(self) -> bool:
        support = _entry_support(self.distribution)
        bounded = isinstance(support, constraints.interval) or any(
            support is c for c in (constraints.simplex, constraints.corr_cholesky)
        )
        return _is_flat(self.distribution) and not bounded

    @property
    def spread(self) -> Array | None:
        """The scale by which the site could be decentred, if it could."""
        base, mask = unwrap(self.distribution)
        if mask is not None or self.scale is not None or self.scanned:
            return None
        if type(base) is dist.MultivariateNormal:
            return base.scale_tril
        return base.scale if type(base) in _LOCATION_SCALE else None


class Outcome(NamedTuple):
    """An observed site or, where ``y`` is None, losses that the model states itself."""

    distribution: Distribution
    y: Array | None
    scale: Array | float
    incurred: bool

    def losses(self, score: Callable[[Distribution, Array], Array] | None) -> Array:
        """The loss of each entry, scaled as the site is."""
        if self.y is None or score is None:
            return -self.scale * self.distribution.log_prob(jnp.empty((0,)))
        return self.scale * score(self.distribution, self.y)

    def observed(self) -> tuple[Array, Array | bool, Array]:
        """The values, which entries count, and which lie in the distribution's support."""
        base, mask = unwrap(self.distribution)
        assert self.y is not None
        return self.y, True if mask is None else mask, base.support(self.y)


@dataclass(frozen=True)
class Run:
    """The sites of one execution. Densities are computed only when asked for."""

    latents: dict[str, Latent]
    outcomes: dict[str, Outcome]
    deterministic: dict[str, Array]
    prior_factors: dict[str, Array]
    plates: dict[str, dict[int, tuple[str, int]]]  # site -> axis, from the right -> name and size

    @property
    def sites(self) -> dict[str, Latent | Outcome]:
        return {**self.latents, **self.outcomes}

    @cached_property
    def _log_probs(self) -> dict[str, Array]:
        return {name: site.log_prob() for name, site in self.latents.items()}

    @property
    def log_priors(self) -> dict[str, Array]:
        """Each site's term in the prior's log density over the flat coordinates."""
        return self.prior_factors | {
            name: jnp.sum(self._log_probs[name] * (1 if site.scale is None else site.scale))
            + jnp.sum(site.log_det)
            for name, site in self.latents.items()
        }

    @property
    def log_prior(self) -> Array:
        return sum(self.log_priors.values(), jnp.zeros(()))

    @property
    def log_base(self) -> Array:
        """The log density of prior draws: no factors, and a stand-in for each improper site."""
        terms = [
            jnp.sum(self._log_probs[name]) + jnp.sum(site.log_det)
            if can_draw(site.distribution)
            else jnp.sum(dist.Normal(0, STAND_IN).log_prob(site.coordinates))
            for name, site in self.latents.items()
        ]
        return sum(terms, jnp.zeros(()))

    def weighted(self, weights: Array) -> Run:
        """The same run with each row's losses multiplied by its weight."""
        outcomes = {}
        for name, outcome in self.outcomes.items():
            fn = outcome.distribution
            entries = entry_shape(fn, unwrap(fn)[0])
            events = unwrap(fn)[0].event_dim
            axes = max(len(entries), 0 if outcome.y is None else outcome.y.ndim - events)
            scale = outcome.scale * weights.reshape(-1, *[1] * (axes - 1))
            outcomes[name] = outcome._replace(scale=scale)
        return replace(self, outcomes=outcomes)

    def penalised(self, name: str, shares: Array) -> Run:
        """The same run with further losses: ``shares`` times minus the log prior density of the
        sites' values, which has no Jacobian."""
        terms = [
            jnp.sum(s.distribution.log_prob(s.value) * (1 if s.scale is None else s.scale))
            for s in self.latents.values()
        ]
        unit = dist.Unit(shares * sum([*terms, *self.prior_factors.values()]))
        return replace(self, outcomes=self.outcomes | {name: Outcome(unit, None, 1.0, True)})

    def flat(self, *, centred: bool = False) -> Array:
        """The flat vector of this run, or its counterpart with no site decentred."""
        parts = [
            s.value if centred and s.decentred else s.coordinates for s in self.latents.values()
        ]
        return jnp.concatenate([jnp.ravel(part) for part in parts])


def _entry_support(fn: Distribution) -> constraints.Constraint:
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_simplex(fn: Distribution) -> bool:
    return _entry_support(fn) is constraints.simplex


def _is_flat(fn: Distribution) -> bool:
    base, mask = unwrap(fn)
    return mask is not None or isinstance(base, dist.ImproperUniform)


def can_draw(fn: Distribution) -> bool:
    return not _is_flat(fn) and type(unwrap(fn)[0]).sample is not Distribution.sample


def standard(base: Distribution) -> Distribution:
    """The distribution of a decentred site's coordinates."""
    if isinstance(base, dist.StudentT):
        return dist.StudentT(base.df)
    return dist.Normal() if isinstance(base, dist.MultivariateNormal) else type(base)()
