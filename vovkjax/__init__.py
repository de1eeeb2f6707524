"""Generalized posteriors, prior × exp(−eta · loss), for any scoring rule."""

import importlib
from typing import TYPE_CHECKING, Any

# ArviZ 1 registers NumPyro for lazy import, and a submodule imported first would load twice.
import numpyro  # noqa: F401

from vovkjax import datasets, priors, scores
from vovkjax.calibration.choose import calibrate
from vovkjax.errors import ConvergenceError, DataError, ModelError
from vovkjax.estimators.aha import aha
from vovkjax.estimators.certify import certify
from vovkjax.estimators.point import erm, generalized_map
from vovkjax.fit import fit
from vovkjax.loading import load
from vovkjax.models.glm import glm
from vovkjax.models.model import Model
from vovkjax.models.sites import incur
from vovkjax.online.aggregator import Aggregator
from vovkjax.online.combine import combine
from vovkjax.online.experts import Experts
from vovkjax.online.ledger import Ledger
from vovkjax.online.markov import Markov
from vovkjax.results.calibration import Calibration
from vovkjax.results.posterior import Posterior
from vovkjax.results.predictive import Predictive
from vovkjax.target.interop import potential, tempered

if TYPE_CHECKING:
    from vovkjax import laplace, plots, theory

__all__ = [
    "Aggregator",
    "Calibration",
    "ConvergenceError",
    "DataError",
    "Experts",
    "Ledger",
    "Markov",
    "Model",
    "ModelError",
    "Posterior",
    "Predictive",
    "aha",
    "calibrate",
    "certify",
    "combine",
    "datasets",
    "erm",
    "fit",
    "generalized_map",
    "glm",
    "incur",
    "laplace",
    "load",
    "plots",
    "potential",
    "priors",
    "scores",
    "tempered",
    "theory",
]


def __getattr__(name: str) -> Any:
    """These load at first use: importing BlackJAX would start JAX's backend."""
    if name in ("laplace", "plots", "theory"):
        return importlib.import_module(f"vovkjax.{name}")
    raise AttributeError(f"module 'vovkjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
