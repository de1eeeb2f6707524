"""From formula and frame to design matrix and outcomes."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest

from vovkjax.errors import DataError, ModelError
from vovkjax.models.glm import glm

N = 24


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.poisson(2, N),
            "x": rng.normal(size=N),
            "z": rng.uniform(1, 2, N),
            "k": np.arange(N) % 4,
            "g": np.resize(["b", "a", "c"], N),
            "c": pd.Categorical(np.repeat(["hi", "lo"], N // 2), ["lo", "hi", "none"]),
            "âge en années": rng.integers(20, 60, N),
            "flag": rng.random(N) < 0.5,
            "junk": [np.nan, np.inf] * (N // 2),
        }
    )


def changed(frame, name, row, value):
    cells = frame[name].tolist()
    cells[row] = value
    return frame.assign(**{name: cells})


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "x + z + flag",
        "0 + x",
        "g + x + C(k) + c",
        "0 + g + x",
        "x * g + z",
        "x:g + z:flag + g:C(k)",
        "np.log(z) + I(x**2) + x + scale(z)",
        "poly(x, 2) + bs(z, df=4) + C(g, contr.sum)",
        "C(g, levels=['c', 'b', 'a', 'd']) + C(x > 0) + C(flag)",
        "`âge en années` + np.sqrt(`âge en années`) + I(g == 'a')",
        "C(np.where(x > 0, 'up', 'down'))",
        "x.clip(0, 1) + Q('âge en années') + 2:z",
    ],
)
def test_matrix_and_labels_are_formulaics_for_old_rows_and_new(frame, terms):
    expected = formulaic.model_matrix(terms, frame, context={}, na_action="ignore")
    bound = glm(f"y ~ {terms}", "poisson").bind(frame)
    assert bound.labels["beta"] == {"term": list(expected.columns)}
    np.testing.assert_allclose(bound.rows["X"], expected.to_numpy(float), atol=1e-13)
    for rows in ([5], [7, 0, 2]):
        new = frame.drop(columns="y").iloc[rows, ::-1]
        encoded, n = bound.encode(new, ["X"])
        assert n == len(rows)
        np.testing.assert_allclose(encoded["X"], bound.rows["X"][rows], atol=1e-13)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.set_axis(np.arange(N)[::-1] // 2),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype({"k": float, "y": float}),
        lambda frame: frame.to_dict("list"),
        lambda frame: pl.DataFrame(frame.to_dict("list")),
        lambda frame: pl.DataFrame(frame.to_dict("list"), schema_overrides={"g": pl.Categorical}),
    ],
)
def test_containers_and_dtypes_do_not_matter(frame, convert):
    model = glm("y ~ x * g + C(k) + flag + np.log(z)", "poisson")
    clean, other = model.bind(frame), model.bind(convert(frame))
    assert other.labels == clean.labels
    for rows in (
        other.rows,
        other.encode(frame, ["X", "y"])[0],
        clean.encode(convert(frame), ["X", "y"])[0],
    ):
        for name in ("X", "y"):
            np.testing.assert_array_equal(rows[name], clean.rows[name], strict=True)


def test_a_dot_is_every_other_column_and_a_matrix_is_several(frame):
    model = glm("y ~ . - flag", "poisson", offset="np.log(z)", groups="k")
    bound = model.bind(frame[["x", "y", "z", "k", "flag"]])
    assert bound.labels["beta"]["term"] == ["Intercept", "x"]
    np.testing.assert_array_equal(bound.rows["offset"], np.log(frame.z))
    np.testing.assert_array_equal(bound.groups, frame.k)
    wide = glm("y ~ 0 + X", "poisson").bind({"X": frame[["x", "z"]].to_numpy(), "y": frame.y})
    assert wide.labels["beta"]["term"] == ["X[0]", "X[1]"]
    np.testing.assert_array_equal(wide.rows["X"], frame[["x", "z"]])


def test_formulas_see_the_callers_names_but_never_take_a_column_from_them(frame):
    def twice(values):
        return 2 * values

    power, C, w = 3, "not the transform", frame.x  # noqa: F841
    bound = glm("np.log(z) ~ 0 + twice(x) + I(x**power) + C(g)", "normal").bind(frame)
    np.testing.assert_allclose(bound.rows["X"][:, :2], np.c_[twice(frame.x), frame.x**power])
    np.testing.assert_allclose(bound.rows["y"], np.log(frame.z))
    with pytest.raises(DataError, match="needs 'w'"):
        glm("y ~ w", "normal").bind(frame)


def test_a_term_that_looks_at_other_rows_can_be_fitted_but_not_predicted(frame):
    bound = glm("y ~ I(x - x.mean())", "normal").bind(frame)
    with pytest.raises(ModelError, match=r"center\(\)"):
        bound.encode(frame, ["X"])


@pytest.mark.parametrize("terms", ["x", "np.exp(x)", "x * g"])
@pytest.mark.parametrize("cell", [np.nan, None, np.inf, "n/a"])
def test_a_bad_cell_is_named_by_column_and_row(frame, terms, cell):
    model, bad = glm(f"y ~ {terms}", "poisson"), changed(frame, "x", 7, cell)
    with pytest.raises(DataError, match="'x' has .* in row 7"):
        model.bind(bad)
    with pytest.raises(DataError, match="'x' has .* in row 7"):
        model.bind(frame).encode(bad, ["X"])


def test_a_numeric_column_read_as_text_is_categorical_only_on_request(frame):
    text = changed(frame.astype({"k": str}), "k", 9, "?")
    with pytest.raises(DataError, match=r"'k' has '\?' in row 9"):
        glm("y ~ k", "poisson").bind(text)
    assert glm("y ~ C(k)", "poisson").bind(text).rows["X"].shape == (N, 5)


@pytest.mark.parametrize(
    ("terms", "name", "level"),
    [
        ("g", "g", "d"),
        ("x:g", "g", "d"),
        ("c", "c", "mid"),
        ("C(k)", "k", 9),
        ("C(k):x", "k", 1.5),
        ("C(k // 2)", "k", 8),
        ("g", "g", None),
    ],
)
def test_an_unseen_level_is_an_error(frame, terms, name, level):
    bound = glm(f"y ~ {terms}", "poisson").bind(frame)
    with pytest.raises(DataError, match=f"{name}.* has .* in row 3") as error:
        bound.encode(changed(frame, name, 3, level), ["X"])
    assert level in (None, 8) or repr(level) in str(error.value)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        ([1, 0, 1], [0, 1]),
        ([1.0, 0.0, 1.0], [0, 1]),
        ([1, -1, 1], [-1, 1]),
        ([2, 1, 2], [1, 2]),
        ([True, False, True], [False, True]),
        (["yes", "no", "yes"], ["no", "yes"]),
        (pd.Categorical(["a", "b", "a"], ["b", "a"]), ["b", "a"]),
        (pd.Categorical(["a", "b", "a"], ["b", "unused", "a"]), ["b", "a"]),
        (pl.Series(["a", "b", "a"], dtype=pl.Enum(["b", "a"])), ["b", "a"]),
    ],
)
def test_binary_codings_agree_and_survive_a_batch_of_one_class(y, classes):
    bound = glm("y ~ 1", "logistic").bind({"y": y})
    assert bound.rows["y"].tolist() == [1, 0, 1]
    assert repr(bound.classes["y"].tolist()) == repr(classes)
    assert bound.encode_outcome("y", y[:1]).tolist() == [1]
    assert bound.encode({"y": y[1:2]}, ["X", "y"])[0]["y"].tolist() == [0]


@pytest.mark.parametrize(
    ("y", "code"),
    [([0, 0], 0), ([1], 1), ([-1], 0), ([True], 1), (pd.Categorical(["b"], ["a", "b"]), 1)],
)
def test_training_on_one_class_of_a_known_coding(y, code):
    bound = glm("y ~ 1", "logistic").bind({"y": y})
    assert set(bound.rows["y"]) == {code}
    assert len(bound.classes["y"]) == 2


@pytest.mark.parametrize(
    ("family", "cells", "message"),
    [
        ("poisson", [1, -1, 2], "-1 in row 1"),
        ("geometric", [1, 0, 2.5], "2.5 in row 2"),
        ("negative_binomial", [1, np.inf], "inf in row 1"),
        ("normal", [1, None], "row 1"),
        ("point", [1, "two"], "'two' in row 1"),
        ("logistic", [2, 2, 0, 1], "2 in row 0"),
        ("logistic", ["no", "Yes", "yes", "no", "yes"], "'Yes' in row 1"),
        ("logistic", [0, 0.5], "0.5 in row 1"),
        ("logistic", [0, "?", 1], "row 1"),
        ("logistic", ["yes", None, "no"], "row 1"),
        ("logistic", ["yes", "yes"], "only the class 'yes'"),
        ("categorical", ["1", "2", "?", "3"], "row 2"),
        ("categorical", [3, 3], "only the class 3"),
    ],
)
def test_bad_outcomes_are_refused(family, cells, message):
    with pytest.raises(DataError, match=f"'my outcome' has .*{message}"):
        glm("`my outcome` ~ 1", family).bind({"my outcome": cells})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ np.log(k)", r"'np.log\(k\)' has -inf in row 0"),
        ("y ~ np.log(absent)", "needs 'absent'"),
        ("y ~ unknown(x)", "unknown"),
        ("y ~ np.where(x > 0, 'up', 'down')", "label inside C"),
        ("y ~ np.log(g)", r"np.log\(g\)"),
        ("y ~ C(g, levels=['a', 'b'])", "'g' has 'c' in row 2"),
    ],
)
def test_a_term_that_cannot_be_computed_is_named(frame, formula, message):
    with pytest.raises(DataError, match=message):
        glm(formula, "normal").bind(frame)


@pytest.mark.parametrize(
    "formula", ["x + z", "y ~ (x", "y + z ~ x", "y ~ x + (1|g)", "y ~ 0", "y ~ x + y"]
)
def test_a_malformed_formula_is_refused(frame, formula):
    with pytest.raises(ModelError, match="formula"):
        glm(formula, "normal").bind(frame)


def test_a_stray_space_makes_no_new_level(frame):
    frame.loc[4, "g"] = " a"
    with pytest.raises(DataError, match="'g' has ' a' in row 4.*spaces"):
        glm("y ~ g", "poisson").bind(frame)
