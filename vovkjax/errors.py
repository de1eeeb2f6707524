"""The package's exceptions. Each message names the column, row or site, and the remedy."""

from __future__ import annotations

import numpy as np


class DataError(ValueError):
    """The data cannot be used as they are."""


class ModelError(ValueError):
    """The model, the loss or their combination defines no posterior that can be computed."""


class ConvergenceError(RuntimeError):
    """No sampler reached the required R-hat and effective sample size.

    ``draws`` maps each site to the last attempt's draws (chain × draw × …). They are there to
    show what went wrong, and are not a sample of the posterior.
    """

    def __init__(self, message: str, draws: dict[str, np.ndarray] | None = None) -> None:
        super().__init__(message)
        self.draws = draws or {}
