"""A column from which the label's array was taken is no feature."""

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.datasets import load_iris

from spark_gbdt import DataError, train
from spark_gbdt.features.values import inputs
from tests.tables import vectors

RANDOM = np.random.default_rng(0)
X, Y, Z = RANDOM.normal(size=(3, 200))
SMALL = {"max_iter": 2, "num_threads": 1}
FORMS = {
    "column": lambda column: column,
    "values": lambda column: column.to_pandas().values,
    "list": lambda column: column.to_pylist(),
    "copy": lambda column: np.array(column.to_pylist()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "label",
    [
        Y,
        Y > 0,
        np.arange(200) == 77,
        np.where(Y > 0, "yes", "no"),
        pa.array(np.where(Y > 0, "a", "b")).dictionary_encode(),
    ],
    ids=["number", "boolean", "rare", "text", "dictionary"],
)
@pytest.mark.sampled(4)
def test_an_array_gives_the_model_that_the_name_gives(label, form, device):
    table = pa.table({"x": X, "y": label, "never": np.zeros(200), "city": np.where(Z > 0, "yes", "no")})
    booster = train(table, FORMS[form](table["y"]), **SMALL, device=device)
    assert booster.to_bytes() == train(table, "y", **SMALL, device=device).to_bytes()


def test_a_label_that_was_cast():
    assert train(pa.table({"x": X, "y": Y.astype(str)}), Y, **SMALL).feature_names == ["x"]
    assert train(pa.table({"x": X, "y": Y}), Y.astype(np.float32), **SMALL).feature_names == ["x"]
    assert train(pa.table({"x": X, "y": Y > 0}), (Y > 0).astype(int), **SMALL).feature_names == ["x"]


@pytest.mark.parametrize("stored", [np.where(Y > 0, "yes", "no"), 1 + (Y > 0), Y <= 0])
@pytest.mark.parametrize("label", [Y > 0, (Y > 0).astype(float), np.where(Y > 0, "stays", "leaves")])
def test_a_label_that_was_recoded(stored, label):
    table = pa.table({"x": X, "y": stored, "nearly": (Y > 0) ^ (np.arange(200) == 150)})
    assert train(table, label, **SMALL).feature_names == ["x", "nearly"]
    assert train(table, label, features=["x", "y"], **SMALL).feature_names == ["x", "y"]


def test_a_column_that_differs_in_one_row_stays():
    assert train(pa.table({"x": X, "y": Y + (np.arange(200) == 3)}), Y, **SMALL).feature_names == ["x", "y"]


def test_several_labels():
    labels = np.column_stack([Y, Z])
    table = pa.table({"z": Z, "x": X, "y": Y, "both": labels.tolist()})
    assert train(table, labels, **SMALL).feature_names == train(table, table["both"], **SMALL).feature_names == ["x"]


def test_weights_and_validation_flags():
    table = pa.table({"w": abs(Z), "x": X, "held": Z > 1, "y": Y, "shop": np.arange(200) % 3})
    arrays = {"weight": abs(Z), "validation": Z > 1}
    booster = train(table, Y, **arrays, categorical=[4], **SMALL)
    assert booster.feature_names == ["x", "shop"] and booster.metadata["schema"][1]["categories"] == {"shop": 3}
    assert train(table, Y, features=["w", "x"], **arrays, **SMALL).feature_names == ["w", "x"]


@pytest.mark.parametrize(
    ("columns", "features", "message"),
    [
        ({"x": X, "y": Y}, ["x", "y"], "feature 'y' holds the same values as the label"),
        ({"v": np.column_stack([X, Y]).tolist()}, None, r"feature 'v\[1\]' holds the same values"),
        ({"v": vectors(np.column_stack([Y, X]), lambda row: row % 2)}, None, r"feature 'v\[0\]' holds the same"),
        ({"x": X, "y": np.sinh(Y)}, None, "'y' orders the rows exactly as the label does"),
    ],
)
def test_what_cannot_be_left_out_is_named(columns, features, message):
    with pytest.raises(DataError, match=message):
        train(pa.table(columns), Y, features=features, **SMALL)


PRICE = np.exp(Y).round(2)
DERIVED = {
    "logarithm": (PRICE, np.log1p(PRICE)),
    "float32": (PRICE, np.log1p(PRICE.astype(np.float32))),
    "standardised": (PRICE, (PRICE.mean() - PRICE) / PRICE.std()),
    "clipped": (PRICE, np.sqrt(PRICE.clip(0.3, 4))),
    "filled": (pa.array(PRICE, mask=Z > 1), np.where(Z > 1, 0, PRICE)),
    "text": (PRICE.astype(str), np.log(PRICE)),
    "few values": (np.arange(200) % 5 + 1, np.log(np.arange(200) % 5 + 1)),
    "mostly zero": (PRICE * (Z > 1), np.log1p(PRICE * (Z > 1))),
    "sorted": (np.sort(PRICE), np.log(np.sort(PRICE))),
    "several": (PRICE, np.column_stack([np.log(PRICE), PRICE**2])),
}


@pytest.mark.parametrize("kind", DERIVED)
def test_a_label_that_was_computed_from_a_column(kind, caplog):
    stored, label = DERIVED[kind]
    table = pa.table({"x": X, "y": stored, "nearly": np.log(PRICE) + X / 20})
    assert train(table, label, **SMALL).to_bytes() == train(table.drop_columns("y"), label, **SMALL).to_bytes()
    assert "function of column 'y'" in caplog.text
    assert train(table, label, features=["x", "y"], **SMALL).feature_names == ["x", "y"]


def test_columns_that_only_look_like_the_source_stay():
    table = pa.table({"x": X, "day": np.arange(200), "level": np.arange(200) % 3})
    for label in (abs(Y).cumsum(), np.arange(200) >= 80, np.arange(200) // 20, np.ones(200)):
        assert train(table, label, **SMALL).feature_names == ["x", "day", "level"]


STATUS = np.array(["open", "paid", "lost"])[np.arange(200) % 3]
CLASSES = {
    "threshold": (Y, Y > 0),
    "rare": (Y, (Y < -1.5).astype(float)),
    "bands": (Y, np.array(["low", "middle", "high"])[np.digitize(Y, [-0.5, 0.5])]),
    "integers": ((20 * Y).astype(int), 20 * Y >= 15),
    "any amount": ((Z > 0.5) * (500 + PRICE), Z > 0.5),
    "nulls": (pa.array(Y, mask=Z > 1), (Y > 0) & (Z <= 1)),
    "text": (Y.astype(str), Y > 0),
    "half floats": (Y.astype(np.float16), (Y > 0).astype(np.float16)),
    "category": (STATUS, STATUS == "paid"),
    "dictionary": (pa.array(STATUS).dictionary_encode(), STATUS != "lost"),
    "code": (np.arange(200) % 5, np.arange(200) % 5 == 2),
}


@pytest.mark.parametrize("kind", CLASSES)
def test_classes_that_were_computed_from_a_column_are_refused(kind):
    stored, label = CLASSES[kind]
    table = pa.table({"x": X, "y": stored})
    with pytest.raises(DataError, match=r"'y' alone decides the label.*drop the column.*`features`"):
        train(table, label, **SMALL)
    assert train(table, label, features=["x", "y"], **SMALL).feature_names == ["x", "y"]
    assert train(table.select(["y"]), label, **SMALL).feature_names == ["y"]


def test_a_feature_may_decide_a_label_whose_own_column_is_known():
    table = pa.table({"x": X, "y": Y, "label": Y > 0})
    frame = table.to_pandas()
    named = frame.pop("label")
    for data, label in [(table, "label"), (table, Y > 0), (frame, named)]:
        assert train(data, label, **SMALL).feature_names == ["x", "y"]
    assert train(frame, frame.y > 0, **SMALL).feature_names == ["x"]


def test_classes_that_really_lie_apart_are_taken():
    iris, order = load_iris(), RANDOM.permutation(150)
    table = pa.table(dict(zip("abcd", iris.data[order].T, strict=True)))
    for label in (iris.target[order], iris.target[order] == 0):
        assert train(table, label, **SMALL).feature_names == list("abcd")
    for label in ((Y > 0) ^ (np.arange(200) == 150), np.sort(Y)[-3] < Y):
        assert train(pa.table({"x": X, "y": Y}), label, **SMALL).feature_names == ["x", "y"]
    assert train(pa.table({"x": X, "y": Y + 9 * (Z > 0)}), Z > 0, **SMALL).feature_names == ["x", "y"]


@pytest.mark.parametrize("label", [Y, np.exp(Y)])
def test_the_only_column_stays(label):
    for data in (pa.table({"y": Y}), pa.table({"y": Y}).to_pandas().set_axis(range(1), axis=1), Y[:, None]):
        assert len(set(train(data, label, **SMALL).predict(data).tolist())) > 10


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("label", [Y, np.arange(200) == 177, -abs(Y) * (Z > 1)], ids=["number", "rare", "negative"])
def test_no_tree_uses_the_column_of_a_matrix_that_holds_the_label(label, is_sparse, device, caplog, monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_ROWS", 64)
    dense = np.column_stack([X, label, np.zeros(200), Z])
    matrix, settings = scipy.sparse.csr_array(dense) if is_sparse else dense.copy(), SMALL | {"device": device}
    booster = train(matrix, label, **settings)
    assert "Column 1 of the matrix holds the label" in caplog.text
    np.testing.assert_array_equal(matrix.toarray() if is_sparse else matrix, dense)
    without = train(dense[:, [0, 3]], label, **settings)
    np.testing.assert_array_equal(booster.predict(matrix), without.predict(dense[:, [0, 3]]))
    assert 1 not in train(matrix, label, initial_model=booster, **settings)._contents.forest.features


def test_a_matrix_keeps_the_label_if_its_columns_are_named_or_a_row_differs():
    matrix = np.column_stack([X, Y])
    named = train(matrix, Y, features=["x", "y"], **SMALL)
    longer = train(matrix, Y, features=["x", "y"], **SMALL | {"max_iter": 4})
    assert train(matrix, Y, initial_model=named, **SMALL).fingerprint() == longer.fingerprint()
    assert named._contents.forest.features[0] == 1
    assert train(matrix, Y + (np.arange(200) == 99) / 100, **SMALL)._contents.forest.features[0] == 1


@pytest.mark.gpu
def test_the_label_in_a_matrix_on_the_gpu():
    import cupy

    matrix = np.column_stack([X, Y])
    on_device = cupy.asarray(matrix)
    assert train(on_device, on_device[:, 1], **SMALL).fingerprint() == train(matrix, Y, **SMALL).fingerprint()
