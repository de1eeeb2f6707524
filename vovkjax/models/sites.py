"""Run a NumPyro model from a flat unconstrained vector, and sort its sites.

This is the only module that reads NumPyro's site dictionaries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to

from vovkjax.errors import ModelError
from vovkjax.scores import unwrap

MAX_DIM = 5000
"""The most parameters that a model may have. Whitening holds dense d × d matrices."""

_INCURRED = "vovkjax_incurred"
_COORDINATES = "/vovkjax_coordinates"
_STAND_IN = 10.0  # the sd of the Normal that replaces a prior which cannot be drawn from
_LOCATION_SCALE = (dist.Normal, dist.Laplace, dist.Cauchy, dist.Logistic, dist.StudentT)

Site = dict[str, Any]


def incur(name: str, losses: ArrayLike) -> None:
    """Add per-row losses that come from no distribution. Call it inside a model.

    They are tempered by eta like the losses of observed sites. Under NumPyro's own inference
    the site acts as ``numpyro.factor(name, -losses)``.
    """
    unit = dist.Unit(-jnp.asarray(losses, dtype=float))
    numpyro.sample(name, unit, obs=unit.sample(None), infer={"is_auxiliary": True, _INCURRED: True})


class Latent(NamedTuple):
    """A parameter. ``coordinates`` are its entries of the flat vector, and ``centred`` is what
    they would be if the site were not decentred."""

    distribution: Distribution
    value: Array
    coordinates: Array
    centred: Array
    improper: bool
    spread: Array | None  # the scale by which the site could be decentred


class Outcome(NamedTuple):
    """An observed site or, where ``y`` is None, losses that the model states itself."""

    distribution: Distribution
    y: Array | None
    scale: ArrayLike
    incurred: bool

    def losses(self, score: Callable[[Distribution, Array], Array]) -> Array:
        """The loss of each entry, scaled as the site is."""
        if self.y is None:
            return -self.scale * self.distribution.log_prob(jnp.empty((0,)))
        return self.scale * score(self.distribution, self.y)


@dataclass(frozen=True)
class Run:
    """One execution of a model.

    ``log_prior`` is the prior's log density in the flat coordinates. ``log_base`` is that of
    the draws which :func:`run` makes from a key; it leaves out prior factors, and has a proper
    stand-in for each improper site.
    """

    latents: dict[str, Latent]
    outcomes: dict[str, Outcome]
    deterministic: dict[str, Array]
    prior_factors: dict[str, Array]
    log_priors: dict[str, Array]
    log_base: Array

    @property
    def log_prior(self) -> Array:
        return sum([*self.log_priors.values(), *self.prior_factors.values()], jnp.zeros(()))

    def flat(self, *, centred: bool = False) -> Array:
        """The flat vector of this run, or its counterpart with no site decentred."""
        parts = [s.centred if centred else s.coordinates for s in self.latents.values()]
        return jnp.concatenate([jnp.ravel(part) for part in parts])


def run(
    model: Callable[[], Any],
    *,
    z: Array | None = None,
    key: Array | None = None,
    factors: str | None = None,
    decentred: Collection[str] = (),
) -> Run:
    """Execute the model at ``z``, which may be longer than it needs, or at a prior draw.

    A site named in ``decentred`` takes the value loc + scale · coordinates.
    """
    with _Parameters(z, key, decentred) as parameters, handlers.trace() as trace:
        model()
    latents, outcomes, deterministic, prior_factors, log_priors = {}, {}, {}, {}, {}
    log_base = jnp.zeros(())
    for name, site in trace.items():
        if site["type"] == "deterministic" and not name.endswith(_COORDINATES):
            deterministic[name] = site["value"]
        if site["type"] != "sample":
            continue
        if _is_outcome(site, factors):
            outcomes[name] = _outcome(site)
            continue
        placed = parameters.placed.get(name) or trace.get(name + _COORDINATES, {}).get("value")
        if placed is None:
            if site["is_observed"]:
                prior_factors[name] = jnp.sum(_scale(site) * site["fn"].log_prob(site["value"]))
            continue
        fn = _prior(site)
        if name in decentred:
            log_prob, log_det = _standard(unwrap(fn)[0]).log_prob(placed.coordinates), 0.0
        else:
            log_prob, log_det = fn.log_prob(site["value"]), jnp.sum(placed.log_det)
        log_priors[name] = jnp.sum(_scale(site) * log_prob) + log_det
        if _can_draw(fn):
            log_base += jnp.sum(log_prob) + log_det
        else:
            log_base += jnp.sum(jax.scipy.stats.norm.logpdf(placed.coordinates, 0, _STAND_IN))
        plain = name in parameters.placed and site["scale"] is None
        latents[name] = Latent(
            fn,
            site["value"],
            placed.coordinates,
            site["value"] if name in decentred else placed.coordinates,
            _is_improper(fn),
            _spread(fn) if plain else None,
        )
    return Run(latents, outcomes, deterministic, prior_factors, log_priors, log_base)


def divert(model: Callable[[], Any], factors: str | None) -> tuple[Any, dict[str, Outcome]]:
    """Run the model with its outcomes hidden from outer handlers. Returns its result and them."""

    def hide(site: Site) -> bool:
        return site["type"] == "sample" and _is_outcome(site, factors)

    with handlers.block(hide_fn=hide), handlers.trace() as trace:
        result = model()
    return result, {name: _outcome(site) for name, site in trace.items() if hide(site)}


class _Placed(NamedTuple):
    coordinates: Array
    log_det: Array


class _Parameters(handlers.substitute):
    """Gives each latent site the next entries of ``z``, or a draw from its prior."""

    def __init__(self, z: Array | None, key: Array | None, decentred: Collection[str]) -> None:
        super().__init__(substitute_fn=self._value)
        self.z, self.key, self.decentred = z, key, decentred
        self.placed: dict[str, _Placed] = {}
        self._starts: dict[str, int] = {}
        self._used = 0
        self._steps = 1

    def __enter__(self) -> _Parameters:
        super().__enter__()
        return self

    def process_message(self, msg: Site) -> None:
        name = msg.get("name")
        if msg["type"] == "control_flow" and len(msg["args"]) == 5:
            _, _, xs, length, _ = msg["args"]
            self._steps = len(jax.tree.leaves(xs)[0]) if length is None else length
        elif msg["type"] == "param" and msg["value"] is None:
            raise ModelError(
                f"Site {name!r} is a numpyro.param, which has no prior. Make it a numpyro.sample, "
                "or fix its value with numpyro.handlers.substitute."
            )
        elif msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ModelError(
                f"Plate {name!r} subsamples, which would change the posterior at every step. "
                "Remove its subsample_size."
            )
        super().process_message(msg)

    def _value(self, site: Site) -> Array | None:
        if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
            return None
        name, fn = site["name"], _prior(site)
        base = unwrap(fn)[0]
        if isinstance(base, dist.Delta):
            return jnp.broadcast_to(base.v, fn.shape())
        transform = _bijection(name, fn)
        shape = transform.inverse_shape(fn.shape(site["kwargs"].get("sample_shape", ())))
        step = site["infer"].get("_scan_current_index")
        start = self._reserve(name, math.prod(shape) * (1 if step is None else self._steps))
        if self.z is not None:
            if step is None:
                coordinates = self.z[start : start + math.prod(shape)].reshape(shape)
            else:
                series = self.z[start : start + self._steps * math.prod(shape)]
                coordinates = series.reshape(self._steps, *shape)[step]
        else:
            assert self.key is not None
            key = jax.random.fold_in(self.key, start + (0 if step is None else step))
            if name in self.decentred:
                coordinates = _standard(base).expand(shape).sample(key)
            elif _can_draw(fn):
                coordinates = transform.inv(fn.sample(key, site["kwargs"].get("sample_shape", ())))
            else:
                coordinates = _STAND_IN * jax.random.normal(key, shape)
        if name in self.decentred:
            if isinstance(base, dist.MultivariateNormal):
                value = base.loc + (base.scale_tril @ coordinates[..., None])[..., 0]
            else:
                value = base.loc + base.scale * coordinates
            placed = _Placed(coordinates, jnp.zeros(()))
        else:
            value = transform(coordinates)
            placed = _Placed(coordinates, transform.log_abs_det_jacobian(coordinates, value))
        if step is None:
            self.placed[name] = placed
        else:  # Values leave a scan only through its trace.
            numpyro.deterministic(name + _COORDINATES, placed)
        return value

    def _reserve(self, name: str, size: int) -> int:
        """Where the site's entries start. JAX may trace the body of a scan twice."""
        if name not in self._starts:
            self._starts[name] = self._used
            self._used += size
        if self._used > MAX_DIM:
            raise ModelError(
                f"With site {name!r} the model has {self._used} parameters, and the limit is "
                f"{MAX_DIM}. If that site is an outcome, its column is missing from the data."
            )
        return self._starts[name]


def _bijection(name: str, fn: Distribution) -> Any:
    if fn.support.is_discrete:
        raise ModelError(
            f"Site {name!r} is discrete and not observed. If it is an outcome, add its column "
            f"({name!r}, or whichever argument goes to obs=) to the data. A discrete parameter "
            "must be summed out, for example with dist.MixtureSameFamily."
        )
    try:
        return biject_to(fn.support)
    except NotImplementedError:
        raise ModelError(
            f"The support of site {name!r}, {fn.support}, has no unconstrained coordinates. "
            "Reparameterise it with numpyro.handlers.reparam."
        ) from None


def _prior(site: Site) -> Distribution:
    """``obs_mask`` leaves unused entries without a density. Unmasked, they integrate to one."""
    fn = site["fn"]
    if site["name"].endswith("_unobserved") and isinstance(fn, dist.MaskedDistribution):
        return fn.base_dist
    return fn


def _scale(site: Site) -> ArrayLike:
    return 1.0 if site["scale"] is None else site["scale"]


def _is_outcome(site: Site, factors: str | None) -> bool:
    if not site["is_observed"]:
        return False
    if site["infer"].get(_INCURRED) or not site["infer"].get("is_auxiliary"):
        return True
    if factors is None:
        raise ModelError(
            f"Site {site['name']!r} is a numpyro.factor, which may be part of the prior or of the "
            "loss. Say which with vj.Model(fn, factors='prior') or factors='loss'. To have both, "
            "use 'prior' and write the losses with vj.incur."
        )
    return factors == "loss"


def _outcome(site: Site) -> Outcome:
    fn, y = site["fn"], site["value"]
    if site["infer"].get("is_auxiliary"):
        return Outcome(fn, None, _scale(site), bool(site["infer"].get(_INCURRED)))
    given, expected = jnp.shape(y), fn.shape()
    try:
        repeated = math.prod(jnp.broadcast_shapes(given, expected)) > math.prod(given) > 1
    except ValueError:
        repeated = True
    if repeated:
        raise ModelError(
            f"Site {site['name']!r} observes values of shape {given}, but its distribution has "
            f"shape {expected}. Give the two the same shape, for example with .ravel()."
        )
    return Outcome(fn, jnp.asarray(y), _scale(site), False)


def _is_flat(fn: Distribution) -> bool:
    base, mask = unwrap(fn)
    return mask is not None or isinstance(base, dist.ImproperUniform)


def _can_draw(fn: Distribution) -> bool:
    return not _is_flat(fn) and type(unwrap(fn)[0]).sample is not Distribution.sample


def _is_improper(fn: Distribution) -> bool:
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    bounded = isinstance(support, constraints.interval) or any(
        support is c for c in (constraints.simplex, constraints.corr_cholesky)
    )
    return _is_flat(fn) and not bounded


def _spread(fn: Distribution) -> Array | None:
    base, mask = unwrap(fn)
    if mask is not None:
        return None
    if type(base) is dist.MultivariateNormal:
        return base.scale_tril
    return base.scale if type(base) in _LOCATION_SCALE else None


def _standard(base: Distribution) -> Distribution:
    """The distribution of a decentred site's coordinates."""
    if isinstance(base, dist.StudentT):
        return dist.StudentT(base.df)
    return dist.Normal() if isinstance(base, dist.MultivariateNormal) else type(base)()
