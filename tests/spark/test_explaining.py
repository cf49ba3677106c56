"""`shapCol`, `leafCol` and `toDebugString`."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import SparseVector

from spark_gbdt import DataError, GBDTClassifier, GBDTRegressionModel, SettingError, train
from tests.spark.support import FEATURES, SMALL, frame_of, regressor, train_small
from tests.tables import vectors

pytestmark = pytest.mark.spark


def matrices(scored, *names):
    rows = sorted(scored.select("id", *names).collect())
    return [np.array([row[name].toArray() for row in rows]) for name in names]


def slot_names(scored, name):
    return [slot["name"] for slot in scored.schema[name].metadata["ml_attr"]["attrs"]["numeric"]]


@pytest.mark.quick
def test_the_columns_hold_the_boosters_values(frame, table, tmp_path):
    model = regressor(shapCol="why", leafCol="leaves", offsetCol="weight").fit(frame).setNumTreesToUse(3)
    model.save(str(tmp_path / "model"))
    scored = GBDTRegressionModel.load(str(tmp_path / "model")).transform(frame)
    assert scored.columns == [*frame.columns, "prediction", "leaves", "why"]
    assert slot_names(scored, "why") == [*FEATURES, "(bias)"]
    values, leaves = matrices(scored, "why", "leaves")
    assert np.array_equal(values, model.booster.shap_values(table, num_trees=3))
    assert np.array_equal(leaves, model.booster.leaves(table, num_trees=3))


def test_the_classes_lie_side_by_side(frame):
    model = GBDTClassifier(inputCols=FEATURES, labelCol="band", **SMALL).fit(frame)
    scored = model.setShapCol("why").transform(frame)
    values, margins = matrices(scored, "why", "rawPrediction")
    np.testing.assert_allclose(values.reshape(-1, 3, 4).sum(axis=2), margins, atol=1e-5)
    assert slot_names(scored, "why")[3:5] == ["0:(bias)", "1:hour"]


def test_a_wide_model_gives_sparse_vectors(spark):
    matrix = np.zeros((60, 3000))
    matrix[::2, 5], matrix[::3, 2999] = 1, 1
    table = pa.table({"id": np.arange(60), "features": vectors(matrix, lambda _: True), "label": matrix.sum(1)})
    model = GBDTRegressionModel(train(table, features=["features"], max_iter=3, device="cpu"))
    scored = model.setShapCol("why").setPredictionCol("").transform(frame_of(spark, table))
    first = scored.first()["why"]
    assert isinstance(first, SparseVector) and first.indices.tolist() == [5, 2999, 3000]
    assert np.array_equal(matrices(scored, "why")[0], model.booster.shap_values(table))


def test_a_query_without_the_values_does_not_compute_them(frame, table, capsys):
    model = GBDTRegressionModel(train_small(table, "delay")).setInputCols(FEATURES).setShapCol("why")
    counts = []
    for names in (["prediction"], ["prediction", "why"]):
        model.transform(frame).select(names).explain()
        counts.append(capsys.readouterr().out.count("gbdt_score("))
    assert counts == [0, 1]


def test_names_that_are_taken(frame, table):
    model = GBDTRegressionModel(train_small(table, "delay")).setInputCols(FEATURES)
    with pytest.raises(DataError, match=r"already has a column 'hour'.*shapCol"):
        model.setShapCol("hour").transform(frame)
    with pytest.raises(SettingError, match="leafCol and shapCol are both 'x'"):
        model.setShapCol("x").setLeafCol("x").transform(frame)


def test_the_debug_string_has_every_leaf(table):
    model = GBDTRegressionModel(train_small(table, "delay"))
    assert model.toDebugString.startswith(f"{model!r}\n")
    assert model.toDebugString.count("Predict:") == model.booster.trees_table()["feature"].null_count
