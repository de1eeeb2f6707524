"""From points in a model's parameter space to forecasts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from vovkjax.errors import ModelError
from vovkjax.results.predictive import Predictive
from vovkjax.target.devices import Devices
from vovkjax.target.forecast import Forecasts, why_rows_interact
from vovkjax.target.target import Target


@dataclass(frozen=True, eq=False)
class Predictor:
    """The mixture of the model's forecasts at the points ``z`` (points × d)."""

    target: Target
    z: np.ndarray
    weights: np.ndarray | None = None

    @cached_property
    def interaction(self) -> str | None:
        """Why the model's rows cannot be taken one by one, if they cannot."""
        self.target.require_unchanged()
        return why_rows_interact(self.target, self.z[[len(self.z) // 2, -1]])

    def predict(self, new: Any, site: str | None = None, *, mesh: Any = None) -> Predictive:
        """The forecast for each row of ``new``. The options are those of ``Posterior.predict``."""
        target, devices = self.target, Devices.of(mesh)
        if self.interaction:
            raise ModelError(
                f"The model cannot predict new rows, because {self.interaction}. Prediction needs "
                "rows that do not interact: compute lags and scalings in the data, or pass .draws "
                "to numpyro.infer.Predictive with batch_ndims=2."
            )
        forecasts = Forecasts(target, self.z, new, site, devices)
        return Predictive(
            forecasts,
            weights=self.weights,
            classes=target.bound.classes.get(forecasts.site),
            encode=partial(target.bound.encode_outcome, forecasts.site),
        )
