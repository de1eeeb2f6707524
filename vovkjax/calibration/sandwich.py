"""The eta at which the posterior's covariance matches the sandwich on average."""

from __future__ import annotations

import numpy as np

from vovkjax.calibration.job import Job
from vovkjax.engines import curvature
from vovkjax.engines.minimiser import Minimum
from vovkjax.engines.newton import climb
from vovkjax.engines.sandwich import Spreads, spreads
from vovkjax.errors import ModelError
from vovkjax.results.calibration import Calibration

_AROUND = 2.0 ** np.linspace(-3, 3, 13)
_PERFECT = (
    "The model can fit every row perfectly, as when classes are separated or each row has its own "
    "effect, so the data show no sampling error for eta to match. Give eta as a number."
)


class NoSandwich(ModelError):
    """The sandwich rule has no answer for this problem."""


def by_sandwich(job: Job) -> Calibration:
    """eta = d / tr(H⁻¹J), which no change of units alters.

    For k named parameters it is k / tr(A⁻¹B), with A and B their blocks of H⁻¹ and H⁻¹JH⁻¹.
    """
    minimum = job.minimum
    if minimum.trouble is None or minimum.trouble.kind == "tie":
        slopes = _slopes(job, minimum)
        eta = minimum.target.eta * _ratio(slopes, np.eye(len(slopes)), minimum.meat)
        return with_limit_curve(job, minimum.at(eta), "sandwich")
    if minimum.smoothness == "smooth" and (found := _at_the_mode(job)):
        return found
    raise NoSandwich(
        f"The sandwich rule does not apply, because {minimum.trouble}. Use 'coverage', or give eta "
        "as a number."
    )


def with_limit_curve(job: Job, minimum: Minimum, method: str, *notes: str) -> Calibration:
    """The answer ``minimum.target.eta``, with the Gaussian limit's coverages near it."""
    eta, (posterior, sandwich) = minimum.target.eta, spreads(minimum, job.values)
    coverage = Spreads(posterior / np.sqrt(_AROUND)[:, None], sandwich).coverage(job.level)
    return Calibration(eta, method, job.level, eta * _AROUND, coverage, job.names, notes)


def _slopes(job: Job, minimum: Minimum) -> np.ndarray:
    """An orthonormal basis, in the frame's coordinates, of what the wanted parameters measure."""
    if job.wanted is None:
        return np.eye(minimum.target.dim)
    slopes = curvature.jacobian(job.values, minimum.frame)
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
    axes, sizes, _ = np.linalg.svd(slopes.T, full_matrices=False)
    return axes[:, sizes > 1e-7]


def _ratio(basis: np.ndarray, bread: np.ndarray, meat: np.ndarray) -> float:
    claimed, real = (float(np.sum(basis * (matrix @ basis))) for matrix in (bread, meat))
    if not real > 1e-24 * abs(claimed):
        raise ModelError(_PERFECT)
    return claimed / real


def _at_the_mode(job: Job) -> Calibration | None:
    """Where the minimiser is irregular, the prior holds the mode in place. With Σ the posterior's
    covariance there, solve eta = tr(ΣH) / tr(ΣJ), which is the same rule when the prior has no say.

    None if that does not settle.
    """
    eta, frame = job.target.eta, job.modes[0]
    for attempt in range(25):
        target = job.target.at(eta)
        frame = climb(target, frame, tolerance=0.01).frame
        mode = Minimum(target, frame, "smooth")
        bread = curvature.hessian(curvature.loss_gradients(target), frame)
        ratio = _ratio(_slopes(job, mode), bread, mode.meat)
        if not ratio > 0:
            return None
        if attempt > 2 and ratio > 1 and eta > 100 * job.target.eta:
            raise ModelError(_PERFECT)
        if abs(np.log(ratio)) < 0.01:
            note = f"the rule was applied at the posterior's mode, because {job.minimum.trouble}"
            return with_limit_curve(job, mode, "sandwich", note)
        eta *= ratio
    return None
