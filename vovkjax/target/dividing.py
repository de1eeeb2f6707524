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
from vovkjax.target.start import starting_point
from vovkjax.target.target import Target, build

_IN_CACHE = 1024  # rows whose losses at a batch of points stay in a CPU's cache
_WHOLE = 64  # with fewer blocks than this, a CPU gains less than they take to compile
_ROWS_A_DEVICE = 1024  # with fewer, the devices divide the points


def problem(
    model: Model | Callable[..., Any], data: Any, loss: Any, eta: float, devices: Devices | None
) -> Target:
    """The checked Target. With devices of several processes, ``data`` are this one's rows."""
    if not (devices and devices.several_processes):
        return divided(checked(build(as_model(model).bind(data), loss, eta, devices)))
    with peers.together():
        model = as_model(model)
        own = checked(build(model.bind(data), loss, eta, devices))
        require_unfitted(own.bound, "A fit across processes")
        probes = _probes(own)
        _require_divisible(why_losses_interact(own, probes))
        block = _block(own, _length(own))
    require_one_model(own.bound, {"the parameters": own.structure.shapes})
    probes = peers.gather(probes)[0]
    _require_same_numbers(block, probes)
    counts = tuple(peers.joined(np.array([own.terms])).tolist())
    layout = Layout(block.structure, counts, True, _groups(model, data, own.bound))
    _require_divisible(_why_blocks_differ(target := replace(own, layout=layout), probes))
    return target


def divided(whole: Target) -> Target:
    """The problem with its rows in blocks and on its devices, where that is possible and pays."""
    n, length, devices = whole.terms, _length(whole), whole.devices
    count = len(devices.members) if devices and not devices.several_processes else 1
    by_rows = count > 1 and n >= count * _ROWS_A_DEVICE
    if not by_rows and n < length * (_WHOLE if fill() == 1 else 2):
        return whole
    probes = _probes(whole)
    if not (why := why_losses_interact(whole, probes)):
        block = _block(whole, min(length, -(-n // count)) if by_rows else length)
        target = replace(whole, layout=Layout(block.structure, (n,), by_rows, whole.bound.groups))
        if not (why := _why_blocks_differ(target, probes)):
            return target
    remedy = f"Its rows cannot be taken in blocks, because {why}."
    memory.require(16 * 8 * n, f"Evaluating the model on {n:,} rows at once", remedy)
    return whole


def _why_blocks_differ(target: Target, probes: np.ndarray) -> str | None:
    """A few subsets can miss an interaction among a few rows. The sum over all cannot."""
    whole, losses = target.at(1), target.losses(probes[0])
    prior = sum(target.entries(probes[0])["priors"].values())
    gap = abs(whole.value_and_grad(probes[:1])[0][0] - prior + losses.sum())
    if gap > 1e-11 * (np.abs(losses).sum() + abs(prior)):
        return "some row's loss depends on its position or on other rows"
    return None


def _require_divisible(why: str | None) -> None:
    if why:
        raise ModelError(
            f"Processes cannot divide this model's rows, because {why}. Compute lags and "
            "scalings in the data, or fit it in one process."
        )


def _length(target: Target) -> int:
    """The rows in a block. Each block also pays for the parameters, so many call for more."""
    room = memory.BLOCK * fill() // (8 * 128)
    if fill() > 1:
        return room
    return max(min(room, _IN_CACHE), 1 << (4 * target.dim).bit_length())


def _block(target: Target, length: int) -> Target:
    return target.subset(np.arange(length) % target.terms)


def _probes(target: Target) -> np.ndarray:
    """Two arbitrary points at which the losses are finite."""
    z = np.stack([somewhere(target), -3 * somewhere(target)[::-1]])
    if all(np.isfinite(target.losses(point)).all() for point in z):
        return z
    alone, rng = replace(target, devices=None, _on_device={}), np.random.default_rng(0)
    return np.stack([starting_point(alone, rng) for _ in range(2)])


def _require_same_numbers(block: Target, probes: np.ndarray) -> None:
    """A constant of the model's own, such as a global, shows only in what it computes."""
    first = {name: peers.gather(column[:1])[0] for name, column in sorted(block.bound.rows.items())}
    same = block.with_values({k: v.repeat(block.terms, axis=0) for k, v in first.items()})
    values = [*same.entries(probes[0])["priors"].values(), same.losses(probes[0])[0]]
    facts = {"the prior or the loss of one row": [f"{value:.9g}" for value in values]}
    peers.require_same(facts, "Give them all the same model and loss.")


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
