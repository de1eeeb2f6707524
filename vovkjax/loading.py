"""Open what was saved."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from vovkjax.errors import DataError, ModelError
from vovkjax.models.model import Model
from vovkjax.results.posterior import Posterior
from vovkjax.target.programs import one_blas_thread


def load(
    path: str | os.PathLike[str], model: Model | Callable[..., Any] | None = None, loss: Any = None
) -> Any:
    """The ``Posterior``, ``Aggregator``, ``Experts`` or ``Markov`` that ``.save(path)`` wrote.

    The training rows are in the file. No code is stored in it or run from it: the caller supplies
    that, and it must give the numbers that it gave before.

    Args:
        model: the model of a posterior or an Aggregator, with the same prior and options.
        loss: needed only where it was a function of your own.

    Raises:
        DataError: if the file is foreign, damaged, or in a newer format.
        ModelError: if the model or the loss is missing, or is not the saved one.
    """
    # These import xarray, and the Aggregator's imports BlackJAX, which starts JAX's backend.
    from vovkjax.online.storage import experts, markov
    from vovkjax.results.storage import archive, posterior

    kind, contents = archive.read(path)
    with one_blas_thread():
        if kind == "posterior":
            return Posterior._restored(posterior.load(contents, model, loss))
        if kind == "aggregator":
            from vovkjax.online.storage import aggregator

            return aggregator.load(contents, model, loss)
    if kind not in ("experts", "markov"):
        raise DataError(f"{os.fspath(path)!r} holds a {kind!r}, which needs a newer vovkjax.")
    if model is not None:
        raise ModelError(
            f"The file holds {kind.title()}, a learner with no model. Leave model out, and pass "
            "a custom loss as loss=."
        )
    return experts.load(contents, loss) if kind == "experts" else markov.load(contents, loss)
