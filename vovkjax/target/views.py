"""What a Target's programs pick from one run of the model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from vovkjax.models.run import Run
from vovkjax.target.losses import by_row, site_losses

if TYPE_CHECKING:
    from vovkjax.target.target import Target


def losses(target: Target, run: Run) -> Array:
    return by_row(site_losses(run.outcomes, target.loss), target.bound.n).astype(target.dtype)


def density(target: Target, run: Run) -> tuple[Array, Array, Array]:
    return run.log_base, run.log_prior, losses(target, run)


def entries(target: Target, run: Run) -> dict[str, Any]:
    """Each site's losses and log prior, and each observed site's values, mask and validity."""
    observed = {name: run.outcomes[name].observed() for name in target.structure.observed}
    by_site = site_losses(run.outcomes, target.loss)
    return {"losses": by_site, "observed": observed, "priors": run.log_priors}


def site_values(target: Target, run: Run) -> dict[str, Array]:
    kept = {name: run.deterministic[name] for name in target.structure.deterministic}
    return {name: site.value for name, site in run.latents.items()} | kept


def flat(target: Target, run: Run) -> Array:
    return run.flat()


def centred(target: Target, run: Run) -> Array:
    return run.flat(centred=True)


def own(target: Target, run: Run) -> Array:
    return jnp.concatenate([jnp.ravel(site.own) for site in run.latents.values()])
