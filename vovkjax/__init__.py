"""Generalized posteriors, prior × exp(−eta · loss), for any scoring rule."""

# ArviZ 1 registers NumPyro for lazy import, and a submodule imported first would load twice.
import numpyro  # noqa: F401

from vovkjax import datasets, priors, scores
from vovkjax.errors import ConvergenceError, DataError, ModelError
from vovkjax.fit import fit
from vovkjax.models.glm import glm
from vovkjax.models.model import Model
from vovkjax.models.sites import incur
from vovkjax.results.posterior import Posterior
from vovkjax.results.predictive import Predictive
from vovkjax.target.interop import potential, tempered

__all__ = [
    "ConvergenceError",
    "DataError",
    "Model",
    "ModelError",
    "Posterior",
    "Predictive",
    "datasets",
    "fit",
    "glm",
    "incur",
    "potential",
    "priors",
    "scores",
    "tempered",
]
