"""A posterior in a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from vovkjax.engines.diagnostics import Convergence
from vovkjax.engines.sample import Sample
from vovkjax.results import export
from vovkjax.results.calibration import Calibration
from vovkjax.results.storage import archive, losses, marks, problem, shapes
from vovkjax.target import views
from vovkjax.target.target import Target, build

_POINTS = 3
_CALIBRATION = ("eta", "method", "level", "etas", "values", "names", "notes")


class Saved(NamedTuple):
    """All that makes a Posterior. The last two are None unless they have been computed.

    A sample from a file has no ``shape``: ``shapes.shape`` makes one.
    """

    sample: Sample
    seed: int
    calibration: Calibration | None
    normalizer: tuple[float, float] | None
    sandwich_sd: np.ndarray | float | None


def save(path: archive.FilePath, saved: Saved) -> None:
    sample, target, calibration = saved.sample, saved.sample.target, saved.calibration
    shown = export.datasets(sample)

    def as_shown(group: str, names: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {k: v.data for k, v in zip(names, shown[group].data_vars.values(), strict=True)}

    draws = as_shown("posterior", sample.draws)
    coordinates = {
        site: draws[site] if np.array_equal(part, draws[site]) else part
        for site, part in target.split(sample.z).items()
    }
    points = sample.z.reshape(-1, target.dim)
    unchanged, found = marks.is_unchanged(target), sample.convergence
    contents = problem.record(target.bound, target.bound.rows) | {
        "loss": losses.describe(target.loss),
        "eta": target.eta,
        "seed": saved.seed,
        "units": target.bound.groups,
        "sites": marks.sites(target),
        "draws": draws,
        "statistics": as_shown("sample_stats", sample.statistics),
        "coordinates": coordinates,
        "decentred": sorted(target.decentred),
        "diagnostics": {
            "sampler": sample.sampler,
            "precision": np.dtype(sample.dtype).name,
            "notes": list(sample.notes),
            "r_hat": found.r_hat,
            "ess_bulk": found.ess_bulk,
            "ess_tail": found.ess_tail,
            "modes": shapes.centres(sample),
            "sandwich_sd": saved.sandwich_sd if unchanged else None,
        },
        "log_normalizer": saved.normalizer and list(saved.normalizer),
        "calibration": calibration and {name: getattr(calibration, name) for name in _CALIBRATION},
        "marks": [
            {"draw": i, **marks.taken(target, points[i], likelihood=unchanged)}
            for i in marks.spread(len(points), _POINTS)
        ],
    }
    archive.write(path, "posterior", contents, shown)


def load(contents: Mapping[str, Any], model: Any, loss: Any) -> Saved:
    model = problem.same_model(contents["model"], model)
    loss = losses.restore(contents["loss"], loss)
    bound, rows = problem.rejoin(contents, model)
    with marks.tracing():
        target = build(replace(bound, rows=rows, groups=contents["units"]), loss, contents["eta"])
    marks.require_sites(contents["sites"], target)
    target, z = _placed(contents, target)
    _require_values(contents, target, z.reshape(-1, target.dim))
    target.program(views.density)  # As after a fit, the density is now frozen.
    found, calibration = contents["diagnostics"], contents["calibration"]
    sample = Sample(
        target=target,
        z=z,
        draws=contents["draws"],
        statistics=contents["statistics"],
        convergence=Convergence(found["r_hat"], found["ess_bulk"], found["ess_tail"]),
        shape=cast(Any, None),
        sampler=found["sampler"],
        failure="",
        dtype=np.float32 if found["precision"] == "float32" else np.float64,
        notes=tuple(found["notes"]),
        modes=cast(Any, shapes.Modes(target, z, found["modes"])) if len(found["modes"]) else (),
    )
    return Saved(
        sample,
        contents["seed"],
        calibration and Calibration(**{name: calibration[name] for name in _CALIBRATION}),
        contents["log_normalizer"] and tuple(contents["log_normalizer"]),
        found["sandwich_sd"],
    )


def _placed(contents: Mapping[str, Any], target: Target) -> tuple[Target, np.ndarray]:
    """The target in the saved coordinates, and the draws in them."""
    for site, part in contents["coordinates"].items():
        fixed = site in contents["decentred"] and site not in target.structure.hierarchical
        if fixed or part.shape[2:] != target.structure.shapes[site]:
            raise problem.mismatch(f"the prior of site {site!r} has another form")
    parts = [part.reshape(*part.shape[:2], -1) for part in contents["coordinates"].values()]
    return replace(target, decentred=frozenset(contents["decentred"])), np.concatenate(parts, 2)


def _require_values(contents: Mapping[str, Any], target: Target, z: np.ndarray) -> None:
    index = [mark["draw"] for mark in contents["marks"]]
    values, draws = target.constrain(z[index]), contents["draws"]
    if values.keys() != draws.keys():
        raise problem.mismatch(f"the model has the sites {list(values)}, and had {list(draws)}")
    for site, now in values.items():
        was = draws[site].reshape(len(z), *draws[site].shape[2:])[index].astype(float)
        if not marks.close(was, now, np.abs(was[np.isfinite(was)]).max(initial=0)):
            what = "the prior of" if site in target.structure.shapes else "the deterministic"
            raise problem.mismatch(f"{what} site {site!r}, or a value that it reads, has changed")
    for mark in contents["marks"]:
        marks.require(mark, target, z[mark["draw"]])
