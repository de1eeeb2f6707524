"""Export to ArviZ."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from vovkjax import memory, scores
from vovkjax.engines.sample import Sample
from vovkjax.errors import ModelError
from vovkjax.models.run import Run
from vovkjax.target.losses import site_losses
from vovkjax.target.names import labelled_axes
from vovkjax.target.target import Target

Axes = Mapping[str, Sequence[Any]]


def to_arviz(sample: Sample, *, log_likelihood: bool, loss: bool) -> Any:
    """A DataTree for ArviZ 1, or an InferenceData for earlier versions."""
    return _container(datasets(sample, log_likelihood=log_likelihood, loss=loss))


def datasets(sample: Sample, *, log_likelihood: bool = False, loss: bool = False) -> dict[str, Any]:
    """ArviZ's groups, by name. Those of the sample keep the order of its sites."""
    target = sample.target
    drawn = _drawn(sample.z)

    def group(values: Mapping[str, Any], leading: Axes, by_row: bool = False) -> Any:
        return _group(target, values, leading, {}, by_row).assign_attrs(sampler=sample.sampler)

    observed = target.entries(sample.z[0, 0])["observed"]
    groups = {
        "posterior": group(sample.draws, drawn),
        "sample_stats": group(sample.statistics, drawn),
    }
    if observed:
        values = {site: _as_observed(*seen[:2]) for site, seen in observed.items()}
        groups["observed_data"] = group(values, {}, by_row=True)
    for name, view in {"log_likelihood": _log_likelihood, "loss": _losses}.items():
        if {"log_likelihood": log_likelihood, "loss": loss}[name]:
            groups[name] = group(_pointwise(sample, view), drawn, by_row=True)
    return groups


def free_name(name: str, taken: Collection[str]) -> str:
    """``name``, changed as little as it must be for a DataTree and netCDF to accept it."""
    name = "".join(c if c.isprintable() else "_" for c in name[:200].replace("/", "."))
    name = name if name[:1].isalnum() or name[:1] == "_" else f"_{name}"
    while name in taken or name.endswith(" "):
        name += "_"
    return name


def compared(target: Target, draws: Mapping[str, np.ndarray], axes: Axes) -> Any:
    """An export of several sets of draws, which lie along ``axes`` after each site's own."""
    drawn = _drawn(next(iter(draws.values())))
    return _container({"posterior": _group(target, draws, drawn, axes, by_row=False)})


def _drawn(draws: np.ndarray) -> Axes:
    return {"chain": range(draws.shape[0]), "draw": range(draws.shape[1])}


def _group(
    target: Target, values: Mapping[str, Any], leading: Axes, trailing: Axes, by_row: bool
) -> Any:
    import xarray

    # A site may have the name of an added dimension, as when "size" is a dispersion.
    trailing = {f"{name}_" if name in values else name: trailing[name] for name in trailing}
    names: dict[str, str] = {}
    for site in values:
        names[site] = free_name(site, {"chain", "draw", *names.values(), *values.keys() - {site}})
    variables, dims = {}, {**leading, **trailing}
    reserved = {"chain", "draw", *dims, *names.values()}
    for site, value in values.items():
        shape = value.shape[len(leading) : value.ndim - len(trailing)]
        axes = labelled_axes(target, site, shape)
        if by_row and shape[:1] == (target.bound.n,) and f"{site}_dim_0" in axes:
            axes = {"row": range(shape[0]), **dict(list(axes.items())[1:])}
        axes = {f"{site}_{name}" if name in trailing else name: axes[name] for name in axes}
        own: dict[str, Sequence[Any]] = {}
        for name, labels in axes.items():
            others = {k for k in dims if k.startswith(name) and not _same(dims[k], labels)}
            own[free_name(name, {*reserved, *others, *own})] = labels
        dims |= own
        coords = {k: _labels(labels) for k, labels in {**leading, **own, **trailing}.items()}
        variables[names[site]] = xarray.DataArray(np.array(value), coords, list(coords))
    return xarray.Dataset(variables, attrs={"inference_library": "vovkjax", "eta": target.eta})


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return a == b or list(a) == list(b)


def _labels(labels: Sequence[Any]) -> np.ndarray:
    if isinstance(labels, range):
        return np.arange(len(labels))
    nested = any(isinstance(label, tuple) for label in labels)
    return np.fromiter(labels, object) if nested else np.asarray(labels)


def _container(groups: Mapping[str, Any]) -> Any:
    import arviz
    import xarray

    tree = xarray.DataTree.from_dict(groups)
    return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree


def _as_observed(y: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A masked entry was not observed, whatever value stands in its place."""
    return y if mask.all() or mask.ndim > y.ndim else np.where(mask, y, np.nan)


def _pointwise(sample: Sample, view: Any) -> dict[str, np.ndarray]:
    target = sample.target
    target.require_unchanged()
    z = sample.z.reshape(-1, target.dim)
    size = len(z) * sum(math.prod(s.shape) for s in target.program(view).shapes.values())
    remedy = "Score held-out rows with .predict(new).score()."
    memory.require(8 * size, "A value for every draw and row", remedy)
    values = target.evaluate(view, z, target.width(256))
    return {site: v.reshape(sample.z.shape[:2] + v.shape[1:]) for site, v in values.items()}


def _losses(target: Target, run: Run) -> Any:
    return site_losses(run.outcomes, target.loss)


def _log_likelihood(target: Target, run: Run) -> Any:
    outcomes = {name: outcome for name, outcome in run.outcomes.items() if not outcome.incurred}
    if not outcomes:
        raise ModelError("The model has losses but no likelihood. Ask for loss=True instead.")
    return {name: -o._replace(scale=1.0).losses(scores.log) for name, o in outcomes.items()}
