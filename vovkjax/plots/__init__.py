"""Figures. Each takes Matplotlib Axes as ``ax``, or makes its own, and returns them."""

from vovkjax.plots.gaussian import distance, eta, marginals, quantiles

__all__ = ["distance", "eta", "marginals", "quantiles"]
