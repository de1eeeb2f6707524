"""Recognise a model and its loss by the numbers that they give at a few points.

Unlike a hash of the traced program, these numbers outlast a change of JAX or of the machine.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from vovkjax.errors import DataError, ModelError
from vovkjax.results.storage.problem import mismatch
from vovkjax.target.target import Target

TOLERANCE = 1e-6  # relative; a constant may have been rounded to float32
_ENTRIES = 16

Marks = dict[str, Any]


def spread(count: int, most: int) -> np.ndarray:
    """Up to ``most`` positions among ``count``, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def sites(target: Target) -> Marks:
    structure = target.structure
    return {
        "latent": {name: list(shape) for name, shape in structure.value_shapes.items()},
        "observed": sorted(structure.observed),
    }


def require_sites(saved: Marks, target: Target) -> None:
    found = sites(target)
    for kind in ("latent", "observed"):
        if list(found[kind]) != list(saved[kind]):
            raise mismatch(
                f"the model has the {kind} sites {list(found[kind])}, and had {list(saved[kind])}"
            )
    for name, shape in saved["latent"].items():
        if (now := found["latent"][name]) != shape:
            raise mismatch(f"site {name!r} has shape {tuple(now)}, and had {tuple(shape)}")


def taken(target: Target, z: np.ndarray, *, likelihood: bool) -> Marks:
    """Each site's log prior or losses at the point ``z``.

    With ``likelihood`` it adds the log losses, since another loss may ignore part of a forecast.
    """
    entries = target.entries(z)
    found = {"prior": entries["priors"], "loss": entries["losses"]}
    if likelihood and (plain := target.surrogate()) is not target:
        with suppress(NotImplementedError):  # A forecast need not have a density.
            found["likelihood"] = plain.entries(z)["losses"]
    return {kind: {k: _digest(v) for k, v in values.items()} for kind, values in found.items()}


def require(saved: Marks, target: Target, z: np.ndarray) -> None:
    """Raise unless the target gives the saved marks at ``z``."""
    found = taken(target, z, likelihood="likelihood" in saved)
    words = {
        "prior": "the prior of site {!r}",
        "likelihood": "the likelihood of site {!r}",
        "loss": "the likelihood or the loss of site {!r}",
    }
    if target.is_likelihood:
        words["loss"] = words["likelihood"]
    for kind in filter(saved.__contains__, words):
        # Log densities are in nats, whereas a loss has units of its own.
        least, given = 0.0 if kind == "loss" else 1.0, found.get(kind, {})
        for site in {**saved[kind], **given}:
            was, now = saved[kind].get(site), given.get(site)
            if was is None or now is None or not _agree(was, now, least):
                raise mismatch(
                    f"{words[kind].format(site)}, or a value that it reads, has changed (at a "
                    f"saved point it gives {_shown(now)}, and gave {_shown(was)})"
                )


def close(was: Any, now: Any, size: Any) -> bool:
    """Whether two arrays agree, to within rounding at the magnitude ``size``."""
    if np.shape(was) != np.shape(now):
        return False
    return bool(np.isclose(now, was, TOLERANCE, TOLERANCE * size, equal_nan=True).all())


def is_unchanged(target: Target) -> bool:
    """Whether the model can be traced again. If not, only its frozen programs may be run."""
    try:
        target.require_unchanged()
    except ModelError:
        return False
    return True


@contextmanager
def tracing() -> Iterator[None]:
    """A model that fails on the saved data is not the saved model."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        kind = "" if isinstance(error, DataError | ModelError) else f"{type(error).__name__}: "
        cause = f"the model fails on the saved data ({kind}{str(error).rstrip('.')})"
        raise mismatch(cause) from error


def _digest(values: np.ndarray) -> Marks:
    flat = np.ravel(values).astype(float)
    finite = flat[np.isfinite(flat)]
    return {
        "count": len(flat),
        "sum": float(finite.sum()),
        "size": float(np.abs(finite).sum()),
        "entries": flat[spread(len(flat), _ENTRIES)].tolist() if len(flat) > 1 else [],
    }


def _agree(was: Mapping[str, Any], now: Mapping[str, Any], least: float) -> bool:
    size = was["size"] + least + 1e-6
    return (
        was["count"] == now["count"]
        and close(was["sum"], now["sum"], size)
        and close(was["entries"], now["entries"], size / max(was["count"], 1))
    )


def _shown(digest: Mapping[str, Any] | None) -> str:
    return "nothing" if digest is None else f"{digest['sum']:.8g}"
