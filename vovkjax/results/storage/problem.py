"""A model's description and its data in a file, and joining the caller's model to them again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from vovkjax.errors import DataError, ModelError
from vovkjax.models.bound import Bound
from vovkjax.models.model import Model, as_model
from vovkjax.models.origin import Coded
from vovkjax.results.storage.values import can_pack

Rows = Mapping[str, np.ndarray]


def mismatch(cause: str) -> ModelError:
    return ModelError(
        f"This is not what was saved: {cause}. Pass the model and the loss as they were then."
    )


def record(bound: Bound, rows: Rows) -> dict[str, Any]:
    """The entries ``model``, ``data``, ``rows`` and ``problem``, for ``bound`` on these rows."""
    origin = bound.origin
    assert origin is not None
    data: dict[str, Any] = {}
    scalars, unsaved = {}, []
    for name, value in origin.data(rows).items():
        if isinstance(value, Coded):
            data[name] = {"codes": value.codes, "levels": value.levels, "ordered": value.ordered}
        elif isinstance(value, np.ndarray) and value.ndim:
            data[name] = value
        elif can_pack(value):
            scalars[name] = value
        else:
            unsaved.append(name)
    shared = _length(rows) if origin.rows is None else _common_start(origin.rows, rows)
    constants = {} if "formula" in origin.model else bound.constants
    return {
        "model": origin.model,
        "data": data,
        "rows": {name: column[shared:] for name, column in rows.items()},
        "problem": {
            "scalars": scalars,
            "unsaved": unsaved,
            "shared_rows": shared,
            "constants": {name: _digest(value) for name, value in constants.items()},
            "terms": bound.labels.get("beta", {}).get("term"),
        },
    }


def same_model(saved: Mapping[str, Any], model: Any) -> Model:
    """The caller's model, if its options are the saved ones. A formula is compared as text."""
    if model is None:
        raise ModelError(
            "A file holds no code, so the model must be passed again, with its prior and "
            f"constants: vj.load(path, model). It was {_call(saved)}. To see a posterior's draws "
            "without its model, use az.from_netcdf(path)."
        )
    model = as_model(model)
    found = model._description
    if ("formula" in saved) != ("formula" in found):
        raise mismatch(f"the model is {_call(found)}, and was {_call(saved)}")
    for option, value in saved.items():
        same = value == found[option] or option == "function"
        if option in ("formula", "offset") and value and found[option]:
            same = "".join(value.split()) == "".join(found[option].split())
        if not same:
            raise mismatch(f"the {option} option is {found[option]!r}, and was {value!r}")
    return model


def rejoin(contents: Mapping[str, Any], model: Model) -> tuple[Bound, dict[str, np.ndarray]]:
    """The model joined to the saved data, and all the saved rows."""
    facts, later = contents["problem"], contents["rows"]
    data = {
        name: Coded(v["codes"], v["levels"], v["ordered"]).column() if isinstance(v, dict) else v
        for name, v in contents["data"].items()
    }
    if model.groups is not None and model.groups not in data:  # The units are saved apart.
        data[model.groups] = np.zeros(_length(data), np.int8)
    for name in facts["unsaved"]:
        if name not in model.constants:
            raise ModelError(
                f"The data had {name!r}, a Python object that a file cannot hold. Pass it again, "
                f"as vj.Model(fn, constants={{{name!r}: ...}})."
            )
    try:
        bound = model.bind(data | facts["scalars"])
    except DataError as error:
        raise mismatch(f"the model cannot read the saved data. {str(error).rstrip('.')}") from error
    if bound.rows.keys() != later.keys():
        raise mismatch(f"the model takes the columns {list(bound.rows)}, and took {list(later)}")
    if (terms := bound.labels.get("beta", {}).get("term")) != facts["terms"]:
        raise mismatch(f"the formula gives the terms {terms}, and gave {facts['terms']}")
    for name in facts["constants"].keys() & bound.constants.keys():
        was, now = facts["constants"][name], _digest(bound.constants[name])
        rounding = 1e-6 * was["sums"][0]
        if was["shape"] != now["shape"] or not np.allclose(now["sums"], was["sums"], 0, rounding):
            raise mismatch(f"the constant {name!r} has other values")
    rows = {}
    for name, rest in later.items():
        first = bound.rows[name][: facts["shared_rows"]].astype(rest.dtype, copy=False)
        rows[name] = np.concatenate([first, rest]) if len(rest) else first
    return bound, rows


def _length(rows: Mapping[str, Any]) -> int:
    return next(map(len, rows.values()), 0)


def _common_start(a: Rows, b: Rows) -> int:
    """How many of the first rows are the same."""
    n = min(_length(a), _length(b))
    for name, column in a.items():
        if n and column is not b[name]:
            differs = (column[:n] != b[name][:n]).reshape(n, -1).any(axis=1)
            n = int(differs.argmax()) if differs.any() else n
    return n


def _digest(constant: np.ndarray) -> dict[str, Any]:
    """Enough of a constant to say that it is the one which has changed."""
    x = np.nan_to_num(constant.ravel().astype(float), posinf=1, neginf=-1)
    sums = [float(np.abs(x).sum()), float(x @ np.cos(np.arange(len(x))))]
    return {"shape": list(constant.shape), "sums": sums}


def _call(model: Mapping[str, Any]) -> str:
    """The model as its user wrote it, roughly."""
    options = [f"{k}={model[k]!r}" for k in ("offset", "factors", "groups") if model.get(k)]
    if "formula" in model:
        return f"vj.glm({', '.join([repr(model['formula']), repr(model['family']), *options])})"
    name = model["function"]
    return f"vj.Model({', '.join([name, *options])})" if options else f"the function {name}"
