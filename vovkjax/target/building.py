"""Make a Target from a bound model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax

from vovkjax.models.bound import Bound
from vovkjax.target.devices import Devices
from vovkjax.target.execution import as_integers, structure_of
from vovkjax.target.target import Target

_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
)


def build(bound: Bound, loss: Any, eta: float, devices: Devices | None = None) -> Target:
    """Trace the model with as many of its arrays traced as it allows.

    A model may index with a column that holds integers as floats, or call NumPy on its data.
    """
    baked, first = frozenset[str](), None
    while True:
        try:
            structure = structure_of(bound, loss, baked)
        except (TypeError, IndexError) as error:
            first = first or error
            if not isinstance(error, _NEEDS_VALUES) and (whole := as_integers(bound.rows)):
                bound = replace(bound, rows={**bound.rows, **whole})
            elif not baked and bound.constants:
                baked = frozenset(bound.constants)
            elif not baked >= set(bound.rows):
                baked = frozenset({*bound.constants, *bound.rows})
            else:
                raise first from None
        else:
            return Target(
                bound, loss, eta, structure, baked, structure.hierarchical, devices=devices
            )
