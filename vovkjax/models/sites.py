"""Run a NumPyro model from a flat unconstrained vector, and sort its sites.

This is the only module that reads NumPyro's site dictionaries.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from vovkjax.errors import ModelError
from vovkjax.models.run import STAND_IN, Latent, Outcome, Run, can_draw, is_simplex, standard
from vovkjax.scores import unwrap

MAX_DIM = 5000
"""The most parameters that a model may have. Whitening holds dense d × d matrices."""

_INCURRED = "vovkjax_incurred"
_JACOBIAN = re.compile(r"(^|/)_.+_log_det$")  # the factors that NumPyro's samplers add
_COORDINATES = "/vovkjax_coordinates"

Site = dict[str, Any]


def incur(name: str, losses: ArrayLike) -> None:
    """Add per-row losses that come from no distribution. Call it inside a model.

    They are tempered by eta like the losses of observed sites. Under NumPyro's own inference
    the site acts as ``numpyro.factor(name, -losses)``.
    """
    unit = dist.Unit(-jnp.asarray(losses, dtype=float))
    numpyro.sample(name, unit, obs=unit.sample(None), infer={"is_auxiliary": True, _INCURRED: True})


def run(
    model: Callable[[], Any],
    *,
    z: Array | None = None,
    key: Array | None = None,
    factors: str | None = None,
    decentred: Collection[str] = (),
    own: bool = False,
) -> Run:
    """Execute the model at ``z``, which may be longer than it needs, or at a prior draw.

    A site named in ``decentred`` takes the value loc + scale · coordinates. With ``own``, ``z``
    holds the model's own values, as :attr:`Latent.own` gives them.
    """
    with _Parameters(z, key, decentred, own) as parameters, handlers.trace() as trace:
        model()
    found = Run({}, {}, {}, {}, {})
    for name, site in trace.items():
        placed = parameters.placed.get(name) or trace.get(name + _COORDINATES, {}).get("value")
        if site["type"] in ("sample", "deterministic") and site.get("cond_indep_stack"):
            events = site["fn"].event_dim if site["type"] == "sample" else 0
            found.plates[name] = {
                p.dim - events: (p.name, p.size) for p in site["cond_indep_stack"]
            }
        if site["type"] == "deterministic" and not name.endswith(_COORDINATES):
            found.deterministic[name] = site["value"]
        elif site["type"] != "sample":
            continue
        elif _is_outcome(site, factors):
            found.outcomes[name] = _outcome(site)
        elif placed is not None:
            found.latents[name] = Latent(
                _prior(site),
                site["value"],
                site["scale"],
                placed.coordinates,
                placed.log_det,
                decentred=name in decentred,
                scanned=name not in parameters.placed,
            )
        elif site["is_observed"]:
            found.prior_factors[name] = jnp.sum(_scale(site) * site["fn"].log_prob(site["value"]))
    return found


def divert(model: Callable[[], Any], factors: str | None) -> tuple[Any, dict[str, Outcome]]:
    """Run the model with its outcomes hidden from outer handlers. Returns its result and them."""

    def hide(site: Site) -> bool:
        if site["type"] != "sample" or _JACOBIAN.search(site["name"]):
            return False
        return _is_outcome(site, factors)

    with handlers.block(hide_fn=hide), handlers.trace() as trace:
        result = model()
    return result, {name: _outcome(site) for name, site in trace.items() if hide(site)}


class _Placed(NamedTuple):
    coordinates: Array
    log_det: Array


class _Parameters(handlers.substitute):
    """Gives each latent site the next entries of ``z``, or a draw from its prior."""

    def __init__(
        self, z: Array | None, key: Array | None, decentred: Collection[str], own: bool
    ) -> None:
        super().__init__(substitute_fn=self._value)
        self.z, self.key, self.decentred, self.own = z, key, decentred, own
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
                coordinates = standard(base).expand(shape).sample(key)
            elif can_draw(fn):
                coordinates = transform.inv(fn.sample(key, site["kwargs"].get("sample_shape", ())))
            else:
                coordinates = STAND_IN * jax.random.normal(key, shape)
        if name in self.decentred:
            if isinstance(base, dist.MultivariateNormal):
                value = base.loc + (base.scale_tril @ coordinates[..., None])[..., 0]
            else:
                value = base.loc + base.scale * coordinates
            placed = _Placed(coordinates, jnp.zeros(()))
        elif self.own and (is_simplex(fn) or transform.forward_shape(shape) == shape):
            value = coordinates
            if is_simplex(fn):
                value = jnp.concatenate([value, 1 - value.sum(axis=-1, keepdims=True)], axis=-1)
            placed = _Placed(coordinates, jnp.where(fn.support(value), 0.0, -jnp.inf))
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


def _scale(site: Site) -> Array | float:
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
