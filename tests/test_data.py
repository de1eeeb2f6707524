"""How a NumPyro model is joined to frames and mappings."""

import subprocess
import sys
from decimal import Decimal
from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpyro import handlers

from vovkjax.errors import DataError, ModelError
from vovkjax.models.model import Model, as_model, refuse_nonfinite

X, Y = [0.5, 1.5, -2.0], [1, 0, 3]


def model(x, y=None):
    """Binding reads a model's signature, and never calls it."""


def bind(data):
    return Model(model).bind(data)


CONTAINERS = {
    "lists": {"y": Y, "x": X, "unused": ["a"]},
    "jax": {"x": jnp.array(X), "y": jnp.array(Y)},
    "narrow": {"x": np.float16(X), "y": np.uint8(Y)},
    "series": {"x": pd.Series(X, index=[2, 0, 1]), "y": pl.Series(Y)},
    "pandas": pd.DataFrame({"y": Y, "note": ["a", None, "c"], "x": X}, index=[9, 3, 3]),
    "nullable": pd.DataFrame({"x": X, "y": Y}).convert_dtypes(),
    "arrow": pd.DataFrame({"x": X, "y": Y}).convert_dtypes(dtype_backend="pyarrow"),
    "objects": pd.DataFrame({"x": X, "y": Y}, dtype=object),
    "numeric categories": pd.DataFrame({"x": X, "y": pd.Categorical(Y)}),
    "decimal": pd.DataFrame({"x": map(Decimal, X), "y": Y}),
    "polars": pl.DataFrame({"x": X, "y": Y, "unused": [None] * 3}),
    "polars decimal": pl.DataFrame({"x": list(map(Decimal, X)), "y": Y}),
    "pyarrow": {"x": pa.array(X), "y": pa.chunked_array([Y])},
}


@pytest.mark.parametrize("data", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_gives_the_same_rows(data):
    bound = bind(data)
    for rows in (bound.rows, bound.encode(data, ["x", "y"])[0]):
        assert list(rows) == ["x", "y"]
        np.testing.assert_array_equal(rows["x"], np.float64(X), strict=True)
        np.testing.assert_array_equal(rows["y"], np.int64(Y), strict=True)


@pytest.mark.parametrize(
    "column",
    [
        [1, None, 3],
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([1, None, 3], dtype="float64[pyarrow]"),
        pd.Series([1, pd.NA, 3], dtype=object),
        pl.Series([1, None, 3]),
        pa.array([1, None, 3]),
        np.ma.masked_equal([1, -99, 3], -99),
    ],
)
def test_missing_values_become_nan_in_training_and_are_refused_in_new_data(column):
    bound = bind({"x": column})
    np.testing.assert_array_equal(bound.rows["x"], [1, np.nan, 3])
    with pytest.raises(DataError, match="'x' has a missing value .* row 1"):
        bound.encode({"x": column}, ["x"])


def test_a_nonfinite_cell_of_a_matrix_is_located():
    with pytest.raises(DataError, match="'X' has -inf in row 2, entry 1"):
        refuse_nonfinite("X", np.array([[0, 0], [0, 0], [0, -np.inf]]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": Y}, "needs 'x'"),
        ({"x": X, "y": Y[:2]}, "'x' has 3 rows but column 'y' has 2.*constants="),
        ({"x": [], "y": []}, "zero rows"),
        (pd.DataFrame({"x": []}, dtype=object), "zero rows"),
        ({"x": [1.0, "n/a", 2.0]}, "'x' has 'n/a' in row 1"),
        (pd.DataFrame({"x": ["1", "2", "?"]}), r"'x' has '\?' in row 2"),
        (pl.DataFrame({"x": ["1", "2"]}), "'x' has '1' in row 0.*convert"),
        ({"x": [[1, 2], [3]]}, "different lengths"),
        ({"x": [1j, 2]}, "complex"),
        (pd.DataFrame({"x": pd.date_range("2020", periods=2)}), "dates"),
        (pd.DataFrame({"x": pd.date_range("2020", periods=2, tz="UTC")}), "dates"),
        (pd.DataFrame({"x": [[1, 2], [3, 4]]}), "mapping"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "several columns"),
        (pd.DataFrame({"x": pd.Categorical(["a", None])}), "missing value .* row 1"),
        (np.ones((3, 2)), "mapping"),
    ],
)
def test_unusable_data_are_refused_with_the_reason(data, message):
    with pytest.raises(DataError, match=message):
        bind(data)


def test_rows_are_private_copies():
    x = np.array(X)
    bound = bind({"x": x})
    x[0] = 99
    assert bound.rows["x"].tolist() == X


def test_scalars_are_static_and_constants_are_not_rows():
    def fn(x, k, link, knots, shape, names, absent=None): ...

    constants = {"knots": [1.0, 2.0], "shape": (2, 3), "names": ["a", "b"]}
    data = {"x": pd.DataFrame({"a": X, "b": Y}), "k": np.int32(4), "link": "log", "knots": "unused"}
    bound = Model(fn, constants=constants).bind(data)
    assert bound.rows["x"].shape == (3, 2)
    assert bound.static == {"k": 4, "link": "log", "shape": (2, 3), "names": ["a", "b"]}
    assert type(bound.static["k"]) is int
    assert bound.constants["knots"].tolist() == [1.0, 2.0]
    with pytest.raises(DataError, match="'k' was 4"):
        bound.encode({**data, "k": 5}, ["x"])


@pytest.mark.parametrize("data", [None, {}])
def test_a_model_without_arguments_needs_no_data(data):
    assert as_model(lambda: None).bind(data).n is None


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (handlers.reparam(model, config={}), ["x", "y"]),
        (handlers.scale(scale=2.0)(model), ["x", "y"]),
        (partial(handlers.seed(model, 0), y=np.zeros(3)), ["x"]),
        (handlers.seed(partial(model, np.zeros(3)), 0), ["y"]),
        (lambda y, **rest: None, ["y", "w", "x"]),
    ],
)
def test_a_wrapped_model_gets_the_columns_that_it_names(fn, names):
    assert list(as_model(fn).bind({"x": X, "y": Y, "w": Y}).rows) == names


@pytest.mark.parametrize(
    "options", [{"factors": "both"}, {"constants": {"typo": 1}}, {"groups": [1, 2]}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ModelError, match=next(iter(options))):
        Model(model, **options)


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["hi", "lo", "hi"], categories=["lo", "hi"]),
        pl.Series(["hi", "lo", "hi"], dtype=pl.Enum(["lo", "hi"])),
    ],
)
def test_categories_become_codes_that_are_fixed_in_fitting(column):
    bound = bind({"x": X, "y": column})
    assert bound.rows["y"].tolist() == [1, 0, 1]
    assert bound.classes["y"].tolist() == ["lo", "hi"]
    assert bound.encode({"y": pd.Categorical(["hi"])}, ["y"])[0]["y"].tolist() == [1]
    assert bound.encode_outcome("obs", ["lo", "hi"]).tolist() == [0, 1]
    with pytest.raises(DataError, match="'y' has 'mid' in row 1"):
        bound.encode({"y": ["lo", "mid"]}, ["y"])


def test_new_rows_keep_the_training_dtype_unless_that_would_round_them():
    encode = bind({"x": Y}).encode
    assert encode({"x": [2.0]}, ["x"])[0]["x"].dtype == np.int64
    assert encode({"x": [2.5]}, ["x"])[0]["x"].tolist() == [2.5]
    assert encode(pd.DataFrame(index=range(4)), []) == ({}, 4)
    with pytest.raises(DataError, match=r"shape \(2,\).*\(rows, 2\)"):
        bind({"x": np.ones((3, 2))}).encode({"x": np.ones(2)}, ["x"])


def test_groups_are_codes_from_a_column_that_the_model_need_not_name():
    grouped = Model(model, groups="who")
    assert grouped.bind({"x": X, "who": ["b", "a", "b"]}).groups.tolist() == [1, 0, 1]
    with pytest.raises(DataError, match="'who' has a missing value .* row 2"):
        grouped.bind({"x": X, "who": [1, 2, np.nan]})
    with pytest.raises(DataError, match="'who' has 2"):
        grouped.bind({"x": X, "who": [1, 2]})


def test_frame_libraries_are_loaded_only_when_needed():
    program = """
import sys
sys.modules["pyarrow"] = None
from vovkjax.models.glm import glm
from vovkjax.models.model import Model
Model(lambda x: None).bind({"x": [1.0]})
assert not {"pandas", "polars", "formulaic"} & set(sys.modules)

import polars as pl
g = pl.Series(["hi", "lo", "hi"], dtype=pl.Enum(["lo", "hi"]))
frame = pl.DataFrame({"g": g, "x": [1, 2, 4], "y": ["a", "b", "b"]})
print(glm("y ~ g + np.log2(x)", "logistic").bind(frame).rows["X"].tolist())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "[[1.0, 1.0, 0.0], [1.0, 0.0, 1.0], [1.0, 1.0, 2.0]]", done.stderr
