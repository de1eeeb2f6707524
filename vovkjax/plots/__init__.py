"""Figures. Each takes Matplotlib Axes as ``ax``, or makes its own, and returns them."""

from vovkjax.plots.calibration import pit, reliability
from vovkjax.plots.forecasts import bands
from vovkjax.plots.gaussian import distance, eta, marginals, quantiles
from vovkjax.plots.online import regret, weights

__all__ = [
    "bands",
    "distance",
    "eta",
    "marginals",
    "pit",
    "quantiles",
    "regret",
    "reliability",
    "weights",
]
