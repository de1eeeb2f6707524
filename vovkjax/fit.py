"""The front door."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from vovkjax.engines.progress import Progress
from vovkjax.errors import ModelError
from vovkjax.models.model import Model, as_model
from vovkjax.options import generator
from vovkjax.results.posterior import Posterior
from vovkjax.scores import log
from vovkjax.target.checks import checked
from vovkjax.target.interop import learning_rate
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.target import Target, build

SAMPLERS = ("auto", "hmc", "nuts", "smc")
_MOST_VALUES = 5e7  # ess × parameters


def fit(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    eta: float | None = None,
    sampler: str = "auto",
    ess: float = 1000,
    seed: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the posterior prior × exp(−eta · summed loss).

    Args:
        model: a NumPyro function, a ``Model`` or a ``glm``.
        data: a pandas or polars frame, or a mapping from name to array or scalar.
        loss: a name, an object from ``vovkjax.scores``, a function ``(distribution, y)`` that
            returns a loss for each row, or a mapping from observed site to one of these.
        eta: the learning rate. It is 1 for log loss, and any other loss needs it stated.
        sampler: ``"auto"``, ``"hmc"``, ``"nuts"`` or ``"smc"``.
        ess: the least bulk and tail effective sample size of any parameter.
        seed: an integer or a JAX key. The same seed gives the same draws.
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
    rate, rng = 1.0 if eta is None else learning_rate(eta), generator(seed)
    with one_blas_thread(), Progress(progress) as shown:
        target = checked(build(as_model(model).bind(data), loss, rate))
        if eta is None:
            _require_log_loss(target)
        if ess * target.dim > _MOST_VALUES:
            raise ValueError(
                f"ess={ess:g} for {target.dim} parameters would not fit in memory. "
                f"Ask for at most {int(_MOST_VALUES / target.dim)}."
            )
        return Posterior(draw(target, sampler, ess, rng, shown), int(rng.integers(2**63)))


def _require_log_loss(target: Target) -> None:
    others = [f"the {score.name} loss" for score in target.scores.values() if score != log]
    others += [f"the loss of site {name!r}" for name in target.structure.incurred]
    if others:
        raise ModelError(
            f"Pass eta=: {others[0]} has no natural learning rate. eta sets the posterior's "
            "width, which is in proportion to 1/√eta."
        )
