"""What to call a model's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vovkjax.target.target import Target


def labelled_axes(target: Target, site: str, shape: Sequence[int]) -> dict[str, Sequence[Any]]:
    """Dimension name -> labels, for each axis of a site.

    An axis takes the name of its plate, and the levels of the one categorical index that fits it.
    """
    bound, structure = target.bound, target.structure
    given = bound.labels.get(site, {})
    if tuple(map(len, given.values())) == tuple(shape):
        return dict(given)
    levels = [bound.classes[name] for name in structure.verbatim_indexes & set(bound.classes)]
    axes: dict[str, Sequence[Any]] = {}
    for axis, size in enumerate(shape):
        plate, length = structure.plates.get(site, {}).get(axis - len(shape), ("", None))
        fitting = [labels.tolist() for labels in levels if len(labels) == length == size]
        name = plate if length == size else f"{site}_dim_{axis}"
        axes[name] = fitting[0] if len(fitting) == 1 else range(size)
    return axes


def scalar_names(target: Target, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """A name for each entry of sites with these shapes, such as ``beta[age]``."""
    names = []
    for site, shape in shapes.items():
        axes = list(labelled_axes(target, site, shape).values())
        for index in np.ndindex(shape):
            labels = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            names.append(f"{site}[{labels}]" if index else site)
    return names


def coordinate_names(target: Target) -> list[str]:
    """A name for each entry of the flat vector, after the value that it decides."""
    return scalar_names(target, target.structure.shapes)


def exact_names(target: Target) -> list[str]:
    """:func:`coordinate_names`, marked wherever an entry is not that value itself."""
    structure = target.structure
    names: list[str] = []
    for site, shape in structure.shapes.items():
        own = site in structure.simplexes or shape == structure.value_shapes[site]
        form = "decentred({})" if site in target.decentred else "{}"
        if site in structure.constrained and not (target.own and own):
            form = "unconstrained({})"
        names += map(form.format, scalar_names(target, {site: shape}))
    return names
