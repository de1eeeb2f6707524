"""From what the user said about eta to a number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vovkjax.engines.progress import Progress
from vovkjax.errors import ModelError
from vovkjax.models.model import Model
from vovkjax.options import fraction, whole
from vovkjax.results.calibration import Calibration
from vovkjax.target.devices import Devices, devices_and_generator
from vovkjax.target.dividing import problem as checked_problem
from vovkjax.target.forecast import require_separate_rows
from vovkjax.target.interop import learning_rate
from vovkjax.target.programs import one_blas_thread
from vovkjax.target.target import Target

METHODS = ("sandwich", "coverage", "safebayes")


def calibrate(
    model: Model | Callable[..., Any],
    data: Any,
    *,
    loss: Any = "log",
    method: str | None = None,
    level: float = 0.95,
    target: str | Sequence[str] | None = None,
    bootstraps: int | None = None,
    etas: Sequence[float] | None = None,
    variant: str = "R",
    seed: Any = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Calibration:
    """Choose eta from the data.

    Args:
        method: ``"sandwich"`` matches the posterior's covariance to the estimate's, on average.
            ``"coverage"`` makes each parameter's interval cover in the bootstrap. ``"safebayes"``
            takes the eta that best predicts each row from the earlier ones. The default is the
            first for a smooth loss and the second for any other.
        level: the nominal coverage, from 0.5 to 0.995.
        target: the sites or entries, such as ``"beta[age]"``, whose intervals must cover. By
            default, each parameter's must.
        bootstraps: for ``"coverage"``. By default 10 / (1 − level), and at least 200.
        etas: the grid of ``"safebayes"``. By default ten rates, up to 1 for log loss.
        variant: for ``"safebayes"``. ``"R"`` scores a draw from each posterior, ``"I"`` its mean.

    The other arguments are those of ``fit``.
    """
    if method is not None and not (isinstance(method, str) and method in METHODS):
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
    if not 0.5 <= (level := fraction("level", level)) <= 0.995:
        raise ValueError(f"level must be from 0.5 to 0.995; got {level!r}.")
    if variant not in ("R", "I"):
        raise ValueError(f"variant must be 'R' or 'I'; got {variant!r}.")
    options: dict[str, Any] = {"level": level, "wanted": target, "variant": variant}
    if bootstraps is not None:
        options["bootstraps"] = whole("bootstraps", bootstraps, round(1 / (1 - level)), 10_000)
    if etas is not None:
        options["etas"] = np.unique([learning_rate(eta) for eta in np.ravel(etas)])
        if not 0 < len(options["etas"]) <= 100 or options["etas"][0] == 0:
            raise ValueError(f"etas must be 1 to 100 positive numbers; got {etas!r}.")
    unused: dict[str, Any] = {"target": target} if method == "safebayes" else {"etas": etas}
    unused |= {"bootstraps": bootstraps} if method in ("sandwich", "safebayes") else {}
    for name in (name for name, value in unused.items() if value is not None):
        raise ValueError(f"{name}= has no meaning for method={method!r}.")
    devices, rng = devices_and_generator(mesh, seed)
    with one_blas_thread(), Progress(progress) as shown:
        problem = checked_problem(model, data, loss, 1.0, devices)
        return _calibrated(problem, method, rng, shown, **options)


def prepared(
    model: Model | Callable[..., Any],
    data: Any,
    loss: Any,
    eta: Any,
    rng: np.random.Generator,
    progress: Progress,
    devices: Devices | None = None,
) -> tuple[Target, Calibration | None]:
    """The checked problem at the eta that ``fit`` would use, and its calibration if it has one."""
    found = eta if isinstance(eta, Calibration) else None
    if isinstance(eta, str) and eta not in METHODS:
        raise ModelError(f"eta must be a number or one of {', '.join(METHODS)}; got {eta!r}.")
    to_choose = eta is None or isinstance(eta, str)
    rate = 1.0 if to_choose else learning_rate(found.eta if found else eta)
    target = checked_problem(model, data, loss, rate, devices)
    if not to_choose or (eta is None and target.is_likelihood):
        return target, found
    found = _calibrated(target, eta, rng, progress)
    return target.at(found.eta), found


def _calibrated(
    problem: Target,
    method: str | None,
    rng: np.random.Generator,
    progress: Progress,
    *,
    level: float = 0.95,
    wanted: str | Sequence[str] | None = None,
    bootstraps: int | None = None,
    etas: np.ndarray | None = None,
    variant: str = "R",
) -> Calibration:
    # Importing BlackJAX starts JAX's backend.
    from vovkjax.calibration.coverage import by_coverage
    from vovkjax.calibration.job import Job
    from vovkjax.calibration.safebayes import by_safebayes
    from vovkjax.calibration.sandwich import NoSandwich, by_sandwich

    job = Job(problem, level, wanted, rng, progress)
    job.names  # noqa: B018  (a misspelt target is refused before any work)
    require_separate_rows(problem, job.probes, "Choosing eta", ", or give eta as a number")
    if problem.unit_count < 3:
        raise ModelError("Choosing eta needs at least three rows or groups. Give it as a number.")
    if method == "safebayes":
        return by_safebayes(job, etas, variant)
    count = min(len(job.names), problem.dim)
    if problem.bound.groups is not None and problem.unit_count <= count:
        raise ModelError(
            f"{problem.unit_count} groups cannot show the sampling error of {count} parameters. "
            "Name the few that matter with vj.calibrate(..., target=), or give eta as a number."
        )
    if method == "sandwich" or (method is None and job.minimum.smoothness == "smooth"):
        try:
            return by_sandwich(job)
        except NoSandwich:
            if method:
                raise
    return by_coverage(job, bootstraps or max(200, round(10 / (1 - level))))
