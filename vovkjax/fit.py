"""The front door."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from vovkjax import memory
from vovkjax.calibration.choose import prepared
from vovkjax.engines.progress import Progress
from vovkjax.models.model import Model
from vovkjax.results.calibration import Calibration
from vovkjax.results.posterior import Posterior
from vovkjax.target.devices import devices_and_generator
from vovkjax.target.programs import one_blas_thread

SAMPLERS = ("auto", "hmc", "nuts", "smc")
_BYTES_A_VALUE = 80  # a few draws for each effective one, in a few forms


def fit(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    eta: float | str | Calibration | None = None,
    sampler: str = "auto",
    ess: float = 1000,
    seed: Any = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the posterior prior × exp(−eta · summed loss).

    Args:
        model: a NumPyro function, a ``Model`` or a ``glm``.
        data: a pandas or polars frame, or a mapping from name to array or scalar.
        loss: a name, an object from ``vovkjax.scores``, a function ``(distribution, y)`` that
            returns a loss for each row, or a mapping from observed site to one of these.
        eta: the learning rate. A number, or a method or result of ``calibrate``. By default it is
            1 for log loss, ``"sandwich"`` for another smooth loss and ``"coverage"`` for the rest.
        sampler: ``"auto"``, ``"hmc"``, ``"nuts"`` or ``"smc"``.
        ess: the least bulk and tail effective sample size of any parameter.
        seed: an integer or a JAX key. The same seed gives the same draws.
        mesh: a ``jax.sharding.Mesh`` or a list of devices, which divide the rows or the chains. If
            they belong to several processes, each makes this call with its own rows.
        progress: whether to show progress. By default, long runs do in a terminal or notebook.

    Raises:
        DataError: for data that the model cannot use.
        ModelError: for a model or loss that defines no posterior.
        ConvergenceError: if no sample reached R-hat ≤ 1.01 and ``ess``, or mass was missed.
    """
    from vovkjax.engines.choose import draw  # Importing BlackJAX starts JAX's backend.

    if sampler not in SAMPLERS:
        raise ValueError(f"sampler must be one of {', '.join(SAMPLERS)}; got {sampler!r}.")
    if isinstance(ess, bool) or not isinstance(ess, numbers.Real) or not 0 < float(ess) < np.inf:
        raise ValueError(f"ess must be a positive number; got {ess!r}.")
    devices, rng = devices_and_generator(mesh, seed)
    with one_blas_thread(), Progress(progress) as shown:
        target, calibration = prepared(model, data, loss, eta, rng, shown, devices)
        what = f"ess={ess:g} for {target.dim} parameters"
        memory.require(_BYTES_A_VALUE * ess * target.dim, what, "Ask for a smaller ess.")
        sample = draw(target, sampler, ess, rng, shown)
        return Posterior(sample, int(rng.integers(2**63)), calibration)
