"""Figures. Each takes Matplotlib Axes as ``ax``, or makes its own, and returns them."""

from vovkjax.plots.gaussian import distance, eta, marginals, quantiles
from vovkjax.plots.online import regret, weights

__all__ = ["distance", "eta", "marginals", "quantiles", "regret", "weights"]
