"""The two Gaussians: Laplace's at the posterior's mode, and the limit at the risk minimiser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vovkjax.calibration.choose import prepared
from vovkjax.display import card
from vovkjax.engines import curvature
from vovkjax.engines.frame import Frame
from vovkjax.engines.minimiser import Minimum, minimise
from vovkjax.engines.newton import climb
from vovkjax.engines.progress import Progress
from vovkjax.engines.sandwich import too_few_units
from vovkjax.engines.search import find_modes
from vovkjax.errors import ModelError
from vovkjax.models.model import Model
from vovkjax.results.predictive import Predictive
from vovkjax.results.predictor import Predictor
from vovkjax.target.devices import devices_and_generator
from vovkjax.target.forecast import require_separate_rows
from vovkjax.target.names import exact_names
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.target import Target

if TYPE_CHECKING:
    import pandas as pd

NO_ETA = "at eta = 0 the posterior is the prior"


class Gaussian:
    """A multivariate Normal over the parameters. Abstract.

    Attributes:
        mean, cov: in the order of ``names``.
        names: one for each coordinate.
        eta: the learning rate.
    """

    _title: str

    def __init__(self, target: Target, frame: Frame) -> None:
        self._target, self._frame = target, frame
        self.mean, self.cov = frame.mean.copy(), frame.scale @ frame.scale.T
        self.names, self.eta = exact_names(target), target.eta

    def summary(self) -> pd.DataFrame:
        """Each coordinate's mean and sd."""
        import pandas as pd

        return pd.DataFrame({"mean": self.mean, "sd": np.diag(self.cov) ** 0.5}, self.names)

    def __repr__(self) -> str:
        sites, loss = ", ".join(self._target.structure.shapes), self._target.loss_name
        return f"<{self._title} of {sites}: {loss} loss, eta {self.eta:.4g}>"

    def _repr_html_(self) -> str:
        facts = {"Loss": self._target.loss_name, "eta": self.eta}
        facts["Log normaliser"] = getattr(self, "log_normalizer", None)
        return card(self._title, facts, self.summary())


class Approximation(Gaussian):
    """The Gaussian at the posterior's highest mode, in unconstrained coordinates.

    Attributes:
        log_normalizer: Laplace's estimate of log ∫ exp(−eta · summed loss) d prior.
    """

    _title = "Laplace approximation"

    def __init__(self, target: Target, frame: Frame) -> None:
        super().__init__(target, frame)
        peak = target.value_and_grad(frame.mean[None])[0][0]
        self.log_normalizer = float(peak + frame.log_volume)

    @cached_property
    def _predictor(self) -> Predictor:
        u = np.random.default_rng(0).standard_normal((2048, len(self.mean)))
        return Predictor(self._target, self._frame.colour(np.concatenate([u, -u])))

    def predict(self, new: Any, site: str | None = None) -> Predictive:
        """The mixture of the model's forecasts over 4096 draws from the Gaussian."""
        return self._predictor.predict(new, site)


class Limit(Gaussian):
    """N(θ̂, (eta · n · H)⁻¹) in the model's own coordinates, where θ̂ minimises the summed loss.

    Attributes:
        H: the Hessian of the mean loss at θ̂. For a loss with kinks, an estimate of its expectation.
    """

    _title = "Gaussian limit"

    def __init__(self, minimum: Minimum) -> None:
        target = minimum.target
        scale = curvature.jacobian(target.own_values, minimum.frame)
        super().__init__(
            target.in_own_coordinates(), Frame(target.own_values(minimum.z[None])[0], scale)
        )
        self._minimum, self._n, self._inverse = minimum, target.weights.sum(), np.linalg.inv(scale)
        self.H = self._inverse.T @ self._inverse / (self.eta * self._n)

    @cached_property
    def _meat(self) -> np.ndarray:
        target, frame = self._minimum.target, self._minimum.frame
        target.require_unchanged()
        require_separate_rows(target, frame.colour(np.eye(2, target.dim) / 10), "The sandwich")
        if few := too_few_units(target):
            raise ModelError(f"There is no sandwich, because {few}.")
        return self._minimum.meat

    @property
    def J(self) -> np.ndarray:
        """Σ g gᵀ / n, over the gradients g of each row's loss, or of each group's summed loss."""
        return self._inverse.T @ self._meat @ self._inverse / (self.eta**2 * self._n)

    @property
    def sandwich(self) -> np.ndarray:
        """H⁻¹JH⁻¹ / n, the covariance of θ̂ from one data set to the next."""
        return self._frame.scale @ self._meat @ self._frame.scale.T


def fit(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    eta: Any = None,
    seed: Any = 0,
    mesh: Any = None,
) -> Approximation:
    """Laplace's approximation: the Gaussian at the posterior's mode, prior included.

    The arguments are those of ``vovkjax.fit``. ``seed`` drives the search for the highest mode.
    """
    (devices, rng), quiet = devices_and_generator(mesh, seed), Progress(False)
    with one_blas_thread():
        target = prepared(model, data, loss, eta, rng, quiet, devices)[0]
        flat = "flat" in target.smoothness
        modes = [] if flat else [mode.frame for mode in find_modes(target, rng, quiet).found]
        found = approximation(target, modes)
    if isinstance(found, str):
        raise ModelError(f"Laplace's approximation does not apply, because {found}. Use vj.fit.")
    return found


def approximation(target: Target, modes: Sequence[Frame]) -> Approximation | str:
    """The Gaussian at the first of these modes, or the reason why there is none."""
    kind = "flat" if not modes else curvature.smoothness(target, modes[0]) if target.eta else ""
    if kind == "flat":
        return "the loss is piecewise constant, so it has no curvature"
    ascend = partial(climb, tolerance=1e-3, kinked=kind == "kinked")
    mode = ascend(target, modes[0])
    if target.decentred:  # A funnel has no mode when centred, and then stays as it is.
        start = Frame(
            target.centred(mode.frame.mean[None])[0], curvature.jacobian(target.centred, mode.frame)
        )
        centred = ascend(target.without_decentring(), start, limit=30)
        if centred.settled and start.radius(centred.frame.mean) < 3 + target.dim**0.5:
            target, mode = target.without_decentring(), centred
    exact = curvature.polish(lambda z: target.value_and_grad(z)[1], mode.frame)
    if exact is None and not mode.settled:
        return "the posterior's mode could not be located"
    return Approximation(target, exact or mode.frame)


def limit(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    eta: Any = None,
    seed: Any = 0,
    mesh: Any = None,
) -> Limit:
    """The Gaussian of the Bernstein–von Mises theorem, with the sandwich covariance.

    The arguments are those of ``vovkjax.fit``. ``seed`` drives the search for the minimiser.

    Raises:
        ModelError: for a minimiser on a boundary or at infinity, a singular Hessian or a tie.
    """
    devices, rng = devices_and_generator(mesh, seed)
    with one_blas_thread():
        target = prepared(model, data, loss, eta, rng, Progress(False), devices)[0]
        minimum = minimise(target, rng) if target.eta > 0 else None
        if minimum is None or minimum.trouble:
            why = minimum.trouble if minimum else NO_ETA
            raise ModelError(f"The Gaussian limit does not apply, because {why}.")
        return Limit(minimum)
