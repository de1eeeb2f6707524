"""An Aggregator's particles in a file, with the tuning of their moves, which decides the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vovkjax.engines.frame import Frame
from vovkjax.engines.mixture import Mixture
from vovkjax.engines.smc_moves import Stage
from vovkjax.engines.stream.cloud import Cloud
from vovkjax.engines.stream.guard import Watch

Record = Mapping[str, Any]


def record(cloud: Cloud) -> dict[str, Any]:
    stage, watch = cloud.stage, cloud.watch
    return {
        "coordinates": cloud.z,
        "decentred": sorted(cloud.decentred),
        "weights": cloud.weights,
        "log_weights": cloud.log_weights,
        "log_normalizer": cloud.log_z,
        "anchor": cloud.anchor,
        "least_ess": cloud.least_ess,
        "shape": _gaussians([cloud.frame])[0],
        "moves": stage and _moves(stage),
        "search": watch and _search(watch),
    }


def restore(saved: Record) -> Cloud:
    moves, search = saved["moves"], saved["search"]
    return Cloud(
        z=saved["coordinates"],
        weights=saved["weights"],
        log_weights=saved["log_weights"],
        log_z=saved["log_normalizer"],
        anchor=saved["anchor"],
        least_ess=saved["least_ess"],
        frame=_frames([saved["shape"]])[0],
        stage=moves and _stage(moves),
        decentred=frozenset(saved["decentred"]),
        watch=search and _watch(search),
    )


def _gaussians(frames: Sequence[Frame]) -> list[Record]:
    return [{"mean": np.asarray(f.mean), "scale": np.asarray(f.scale)} for f in frames]


def _frames(saved: Sequence[Record]) -> tuple[Frame, ...]:
    return tuple(Frame(one["mean"], one["scale"]) for one in saved)


def _moves(stage: Stage) -> Record:
    proposal = stage.proposal
    return {
        "log_weights": proposal.log_weights,
        "means": proposal.means,
        "scales": proposal.scales,
        "walk_size": stage.walk,
        "step_size": stage.step,
        "leapfrog_steps": stage.kicks,
        "sweeps": stage.sweeps,
    }


def _stage(saved: Record) -> Stage:
    proposal = Mixture.of(list(map(Frame, saved["means"], saved["scales"])))
    return Stage(
        beta=1.0,
        proposal=proposal._replace(log_weights=saved["log_weights"]),
        walk=saved["walk_size"],
        step=saved["step_size"],
        kicks=saved["leapfrog_steps"],
        sweeps=saved["sweeps"],
    )


def _search(watch: Watch) -> Record:
    return {
        "modes": _gaussians(watch.modes),
        "contested": watch.contested,
        "last_search": watch.searched,
        "next_search": watch.due,
        "last_look": watch.looked,
    }


def _watch(saved: Record) -> Watch:
    return Watch(
        modes=_frames(saved["modes"]),
        contested=saved["contested"],
        searched=saved["last_search"],
        due=saved["next_search"],
        looked=saved["last_look"],
    )
