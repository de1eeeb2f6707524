"""Decide how a checked problem's rows are divided."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from hashlib import sha1
from typing import Any

import jax
import numpy as np

from vovkjax import memory
from vovkjax.errors import DataError, ModelError
from vovkjax.models import columns
from vovkjax.models.bound import Bound, require_unfitted
from vovkjax.models.model import Model, as_model
from vovkjax.target import peers
from vovkjax.target.checks import checked, somewhere
from vovkjax.target.devices import Devices, fill
from vovkjax.target.forecast import why_losses_interact
from vovkjax.target.layout import Layout
from vovkjax.target.target import Target, build

_IN_CACHE = 1024  # rows whose losses at a batch of points stay in a CPU's cache
_WHOLE = 16  # a CPU gains nothing from fewer blocks than this
_ROWS_A_DEVICE = 1024  # with fewer, the devices divide the points


def problem(
    model: Model | Callable[..., Any], data: Any, loss: Any, eta: float, devices: Devices | None
) -> Target:
    """The checked Target. With devices of several processes, ``data`` are this one's rows."""
    several = bool(devices and devices.several_processes)
    with peers.together(several):
        model = as_model(model)
        target = checked(build(model.bind(data), loss, eta, devices))
        if not several:
            return divided(target)
        require_unfitted(target.bound, "A fit across processes")
        if why := why_losses_interact(target, _probes(target)):
            raise ModelError(
                f"Processes cannot divide this model's rows, because {why}. Compute lags and "
                "scalings in the data, or fit it in one process."
            )
    require_one_model(target.bound, {"the parameters": target.structure.shapes})
    block = _block(target, _length(target))
    # A constant of the model's own, such as a global, shows only in its numbers.
    first = {name: peers.gather(column[:1])[0] for name, column in sorted(block.bound.rows.items())}
    same = block.with_values({k: v.repeat(block.terms, axis=0) for k, v in first.items()})
    values = [f"{value:.9g}" for value in np.ravel(_seen(same))]
    peers.require_same({"a row's loss or the prior": values}, "Give all the same model and loss.")
    counts = tuple(peers.joined(np.array([target.terms])).tolist())
    groups = _groups(model, data, target.bound)
    return replace(target, layout=Layout(block.structure, counts, True, groups))


def divided(target: Target) -> Target:
    """The problem with its rows in blocks and on its devices, where that is possible and pays."""
    n, length, devices = target.terms, _length(target), target.devices
    count = len(devices.members) if devices and not devices.several_processes else 1
    by_rows = count > 1 and n >= count * _ROWS_A_DEVICE
    if not by_rows and n < length * (_WHOLE if fill() == 1 else 2):
        return target
    if why := why_losses_interact(target, _probes(target)):
        remedy = f"Its rows cannot be taken in blocks, because {why}."
        memory.require(16 * 8 * n, f"Evaluating the model on {n:,} rows at once", remedy)
        return target
    block = _block(target, min(length, -(-n // count)) if by_rows else length)
    return replace(target, layout=Layout(block.structure, (n,), by_rows, target.bound.groups))


def _length(target: Target) -> int:
    """The rows in a block. Each block also pays for the parameters, so many call for more."""
    room = memory.BLOCK * fill() // (8 * 128)
    if fill() > 1:
        return room
    return max(min(room, _IN_CACHE), 1 << (4 * target.dim).bit_length())


def _block(target: Target, length: int) -> Target:
    return target.subset(np.arange(length) % target.terms)


def _probes(target: Target) -> np.ndarray:
    return np.stack([somewhere(target), -3 * somewhere(target)[::-1]])


def _seen(target: Target) -> list[list[float]]:
    return [
        [target.losses(z)[0], sum(target.entries(z)["priors"].values())] for z in _probes(target)
    ]


def require_one_model(bound: Bound, facts: dict[str, Any]) -> None:
    """Refuse processes whose own rows have led them to read the data differently."""
    facts = {
        "the terms": bound.labels,
        "the categories": {site: levels.tolist() for site, levels in bound.classes.items()},
        "the columns": {k: (v.dtype.name, v.shape[1:]) for k, v in sorted(bound.rows.items())},
        "the constants": {k: peers.checksum(v) for k, v in sorted(bound.constants.items())},
        **facts,
    }
    peers.require_same(
        facts,
        "Give each column the same dtype in every process, and a column of labels a categorical "
        "dtype that lists them all.",
    )


def _groups(model: Model, data: Any, bound: Bound) -> np.ndarray | None:
    """The groups' codes in the whole table. The sandwich sums each group where it lies."""
    if model.groups is None or bound.groups is None:
        return None
    labels = columns.labels(model.groups, columns.Table(data)[model.groups])
    labels = labels[np.unique(bound.groups, return_index=True)[1]]
    names = [str(label).removesuffix(".0").encode() for label in labels.tolist()]
    held = peers.gather(np.frombuffer(b"".join(sha1(x).digest()[:8] for x in names), np.int64))
    if len(np.unique(np.concatenate(held))) < sum(map(len, held)):
        raise DataError(
            f"Some group of column {model.groups!r} has rows in more than one process. Divide the "
            "rows so that each group lies whole in one, with a label that no other process uses."
        )
    return peers.joined(bound.groups + sum(map(len, held[: jax.process_index()])))
