"""Gaussian approximations to a generalized posterior, and tests of them against its samples."""

from vovkjax.laplace.checking import Check, check
from vovkjax.laplace.curves import Curve, curve
from vovkjax.laplace.gaussians import Approximation, Limit, fit, limit

__all__ = ["Approximation", "Check", "Curve", "Limit", "check", "curve", "fit", "limit"]
