"""An Aggregator in a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from vovkjax.engines.stream.history import History, count, take
from vovkjax.models.model import Model
from vovkjax.models.origin import Coded
from vovkjax.online.aggregator import Aggregator
from vovkjax.online.continuous.course import Course
from vovkjax.online.continuous.intake import Intake
from vovkjax.online.continuous.reservoir import Reservoir
from vovkjax.online.journal import Journal
from vovkjax.online.storage import cloud
from vovkjax.results.storage import archive, losses, marks, problem
from vovkjax.target.target import Target

_LEDGER = ("predictions", "outcomes", "counts", "losses", "mix_losses")
_POINTS = 3


def save(path: archive.FilePath, learner: Aggregator) -> None:
    contents: dict[str, Any] = {
        "loss": losses.describe(learner._loss),
        "options": {
            "eta": learner._eta,
            "particles": learner._particles,
            "keep": learner._keep,
            "seed": learner._seed,
            "from_posterior": learner._model is None,
        },
    }
    if learner._course is not None:
        contents |= _record(learner._course) | {"units": _units(learner)}
    elif learner._model is not None:
        contents["model"] = learner._model._description
    archive.write(path, "aggregator", contents)


def load(contents: Mapping[str, Any], model: Any, loss: Any) -> Aggregator:
    options, model = contents["options"], problem.same_model(contents["model"], model)
    loss = losses.restore(contents["loss"], loss)
    sizes = {name: options[name] for name in ("particles", "keep")}
    learner = Aggregator(model, loss=loss, eta=options["eta"], **sizes)
    learner._seed = options["seed"]
    if "particles" in contents:
        learner._course = _resumed(contents, model, loss)
        units = contents["units"]
        learner._groups = Journal(labels=units["levels"][units["codes"]])
        learner._earlier_groups = units["earlier"]
    if options["from_posterior"]:
        learner._model = None
    return learner


def _units(learner: Aggregator) -> dict[str, Any]:
    levels: dict[Any, int] = {}
    codes = [levels.setdefault(label, len(levels)) for label in learner._groups.view()["labels"]]
    coded = Coded.of(np.array(codes, int), np.fromiter(levels, object), None)
    return {"codes": coded.codes, "levels": coded.levels, "earlier": learner._earlier_groups}


def _record(course: Course) -> dict[str, Any]:
    one, rows, columns = course.one, course.rows.view(), course.rounds.view()
    best = np.argsort(-course.cloud.weights, kind="stable")[:_POINTS]
    z, unchanged = course.cloud.z[best], marks.is_unchanged(one)
    places = marks.spread(count(rows), _POINTS)
    return problem.record(one.bound, rows) | {
        "eta": course.plan.eta,
        "seed": course.seed,
        "generator": course.rng.bit_generator.state,
        "sites": marks.sites(one),
        "particles": cloud.record(course.cloud),
        "reservoir": {"coordinates": course.reservoir.z, "due": course.reservoir.due},
        "ledger": {name: columns[name] for name in _LEDGER},
        "credits": [list(credit) for credit in course.credits],
        "marks": [
            {
                "particle": i,
                "row": row,
                **marks.taken(_on(one, rows, row), at, likelihood=unchanged),
            }
            for i, at, row in zip(best, z, np.resize(places, _POINTS), strict=True)
        ],
        "log_densities": _log_densities(one, rows, z).tolist(),
    }


def _resumed(contents: Mapping[str, Any], model: Model, loss: Any) -> Course:
    bound, rows = problem.rejoin(contents, model)
    with marks.tracing():
        intake = Intake.of(bound, loss)
    marks.require_sites(contents["sites"], intake.one)
    particles, options = cloud.restore(contents["particles"]), contents["options"]
    if particles.decentred not in (intake.one.decentred, frozenset()):
        raise problem.mismatch(f"the priors of {sorted(particles.decentred)} have another form")
    if particles.z.shape[1] != intake.one.dim:
        raise problem.mismatch("the prior has another support")
    rng = np.random.Generator(np.random.PCG64())
    course = Course(intake, contents["eta"], options["particles"], 0, rng, particles)
    one, rows = course.one, intake.typed(rows)
    z = particles.z[[mark["particle"] for mark in contents["marks"]]]
    for mark, at in zip(contents["marks"], z, strict=True):
        marks.require(mark, _on(one, rows, mark["row"]), at)
    if not marks.close(contents["log_densities"], _log_densities(one, rows, z), 1):
        raise problem.mismatch("the likelihood or the loss of some rows has changed")
    rng.bit_generator.state, course.seed = contents["generator"], contents["seed"]
    kept = contents["reservoir"]
    course.reservoir = Reservoir(kept["coordinates"], kept["due"], course.seed)
    course.rows = Journal(**rows)
    course.rounds = Journal(**{name: contents["ledger"][name] for name in _LEDGER})
    course.credits = tuple((round_, amount) for round_, amount in contents["credits"])
    return course


def _on(one: Target, rows: problem.Rows, row: int) -> Target:
    return one.with_values(take(rows, slice(row, row + 1)))


def _log_densities(one: Target, rows: problem.Rows, z: np.ndarray) -> np.ndarray:
    """Over all the rows. The width is that of a program which the learner compiles anyway."""
    return History(one, rows).parts(z, 16)[1]
