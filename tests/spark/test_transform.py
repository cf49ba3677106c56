import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from pyspark import cloudpickle
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row, functions

from spark_gbdt import DataError, GBDTClassificationModel, GBDTClassifier, GBDTRegressor, SettingError
from tests.spark.support import FEATURES, SMALL

pytestmark = pytest.mark.spark


@pytest.fixture(scope="module")
def binary(frame):
    return GBDTClassifier(inputCols=FEATURES, labelCol="late", **SMALL).fit(frame)


@pytest.fixture(scope="module")
def multiclass(frame):
    return GBDTClassifier(inputCols=FEATURES, labelCol="band", predictedLabelCol="guess", **SMALL).fit(frame)


@pytest.fixture(scope="module")
def vectors_on_disk(spark, frame, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("vectors") / "rows")
    frame.withColumn("features", array_to_vector(functions.array("hour", "weight"))).write.parquet(path)
    return spark.read.parquet(path)


@pytest.fixture(scope="module")
def vector_model(vectors_on_disk):
    return GBDTClassifier(labelCol="late", **SMALL).fit(vectors_on_disk)


def outputs(scored):
    rows = scored.orderBy("id").collect()
    return {name: np.array([row[name] for row in rows]) for name in scored.columns}


@pytest.mark.quick
def test_binary_outputs(binary, frame, table):
    scored = binary.transform(frame)
    assert scored.dtypes == [
        *frame.dtypes,
        ("rawPrediction", "vector"),
        ("probability", "vector"),
        ("prediction", "double"),
    ]
    found = outputs(scored)
    margins = binary.booster.predict(table, output="margin")
    np.testing.assert_array_equal(found["rawPrediction"], np.column_stack([-margins, margins]))
    np.testing.assert_array_equal(found["probability"][:, 1], binary.booster.predict(table))
    np.testing.assert_allclose(found["probability"].sum(axis=1), 1)
    np.testing.assert_array_equal(found["prediction"], margins > 0)


@pytest.mark.quick
def test_multiclass_outputs_and_text_labels(multiclass, frame, table):
    found = outputs(multiclass.transform(frame))
    probabilities = multiclass.booster.predict(table)
    np.testing.assert_array_equal(found["probability"], probabilities)
    np.testing.assert_array_equal(found["prediction"], probabilities.argmax(axis=1))
    assert found["guess"].tolist() == [multiclass.booster.classes[int(index)] for index in found["prediction"]]
    assert set(found["guess"]) == set(found["band"])


def test_thresholds_and_outputs_that_are_off(binary, frame, table):
    changes = {binary.thresholds: [0.42, 0.58], binary.rawPredictionCol: "", binary.probabilityCol: ""}
    scored = binary.transform(frame, changes)
    assert scored.columns == [*frame.columns, "prediction"]
    np.testing.assert_array_equal(outputs(scored)["prediction"], binary.booster.predict(table) > 0.58)
    assert binary.copy({binary.thresholds: [1, 0]}).predict({"hour": 0, "wind": -3.0, "carrier": "AA"}) == 1


@pytest.mark.quick
def test_one_row_equals_transform(multiclass, vector_model, frame, vectors_on_disk):
    for row in multiclass.transform(frame.where("id < 2 or wind is null")).take(4):
        assert multiclass.predict(row) == row.prediction
        assert multiclass.predictRaw(row) == row.rawPrediction
        assert multiclass.predictProbability(row.asDict()) == row.probability
    row = vector_model.transform(vectors_on_disk).first()
    assert vector_model.predictProbability(row.features) == vector_model.predictProbability(row) == row.probability


def test_regression_with_another_features_column(vectors_on_disk):
    model = GBDTRegressor(labelCol="delay", **SMALL).fit(vectors_on_disk)
    rows = vectors_on_disk.sparkSession.createDataFrame([Row(other=Vectors.dense(20, 1)), Row(other=None)])
    predictions = [row.prediction for row in model.setFeaturesCol("other").transform(rows).collect()]
    assert predictions == [model.predict(Vectors.dense(20, 1)), model.predict([np.nan, np.nan])]


def test_model_properties(multiclass):
    assert (multiclass.numFeatures, multiclass.numClasses, multiclass.hasSummary) == (3, 3, True)
    gains = np.array(list(multiclass.booster.feature_importance().values()))
    np.testing.assert_allclose(multiclass.featureImportances, gains / gains.sum())


@pytest.mark.parametrize("vector_is", ["the input", "passed through", "converted", "assembled"])
def test_a_full_write_over_a_parquet_scan_with_vectors(
    spark, binary, vector_model, vectors_on_disk, tmp_path, vector_is
):
    scalars = vectors_on_disk.drop("features")
    model, source = {
        "the input": (vector_model, vectors_on_disk),
        "passed through": (binary, vectors_on_disk),
        "converted": (vector_model, vectors_on_disk.withColumn("features", vector_to_array("features"))),
        "assembled": (
            vector_model,
            VectorAssembler(inputCols=["hour", "weight"], outputCol="features").transform(
                spark.read.parquet(written(scalars, tmp_path / "scalars"))
            ),
        ),
    }[vector_is]
    scored = spark.read.parquet(written(model.transform(source), tmp_path / "scored")).collect()
    assert len(scored) == 600
    assert all(row.probability == model.predictProbability(row) for row in scored[:20])


def written(frame, path):
    frame.write.parquet(str(path))
    return str(path)


@pytest.mark.parametrize(("model", "read"), [("binary", "id hour wind carrier"), ("vector_model", "id features")])
@pytest.mark.classic("a client cannot walk the physical plan")
def test_filters_and_column_pruning_reach_the_scan(request, vectors_on_disk, model, read):
    def plan(frame):
        return frame._jdf.queryExecution().executedPlan()

    def columns_read(frame):
        return set(plan(frame).collectLeaves().head().schema().fieldNames())

    scored = request.getfixturevalue(model).transform(vectors_on_disk)
    narrowed = scored.where("id = 5").select("probability", "prediction")
    assert "EqualTo(id,5)" in plan(narrowed).toString() and plan(narrowed).toString().count("GbdtScore") == 1
    assert columns_read(narrowed) == set(read.split())
    assert columns_read(scored.select("late")) == {"late"}
    assert "gbdt_margins" not in plan(scored.select("late")).toString()


def test_a_filter_on_the_prediction_over_a_scan_with_vectors(vector_model, vectors_on_disk):
    scored = vector_model.transform(vectors_on_disk)
    expected = [row for row in scored.collect() if row.prediction == 1]
    assert expected and scored.where("prediction = 1").collect() == expected


def test_a_stream(spark, vector_model, vectors_on_disk, tmp_path):
    stream = spark.readStream.schema(vectors_on_disk.schema).parquet(written(vectors_on_disk, tmp_path / "rows"))
    writer = vector_model.transform(stream).writeStream.option("checkpointLocation", str(tmp_path / "checkpoint"))
    assert writer.trigger(availableNow=True).format("parquet").start(str(tmp_path / "out")).awaitTermination(120)
    streamed = outputs(spark.read.parquet(str(tmp_path / "out")))
    np.testing.assert_array_equal(
        streamed["probability"], outputs(vector_model.transform(vectors_on_disk))["probability"]
    )


def test_numbers_may_come_as_text(binary, frame):
    texts = frame.withColumn("wind", frame.wind.cast("string"))
    assert binary.transform(texts).select("probability").take(50) == binary.transform(frame).select("probability").take(
        50
    )


def test_transform_is_lazy_and_checks_at_once(binary, frame, no_spark_job):
    scored = binary.transform(frame)
    with pytest.raises(DataError, match="already has a column 'rawPrediction'"):
        binary.transform(scored)
    with pytest.raises(DataError, match="inputCols names 'wind'"):
        binary.transform(frame.drop("wind"))
    with pytest.raises(DataError, match="'wind' has type date32"):
        binary.transform(frame.withColumn("wind", frame.carrier.cast("date")))
    with pytest.raises(SettingError, match=r"names 1 column\(s\), but the model needs 3"):
        binary.transform(frame, {binary.inputCols: ["hour"]})
    with pytest.raises(SettingError, match="thresholds has 3 values, but the model has 2 classes"):
        binary.transform(frame, {binary.thresholds: [1, 1, 1]})
    with pytest.raises(SettingError, match="probabilityCol and predictionCol are both"):
        binary.transform(frame, {binary.probabilityCol: "prediction"})


def test_another_width_names_both(vector_model, frame):
    with pytest.raises(Exception, match="has 1 values in a row, but the model takes 2"):
        vector_model.transform(frame.withColumn("features", functions.array("hour"))).collect()


def test_a_model_that_was_fitted_on_a_gpu_scores_anywhere(binary, frame, monkeypatch):
    monkeypatch.setattr(
        "spark_gbdt.spark.estimator.train_on_cluster",
        lambda *_: [SimpleNamespace(contents=binary.booster._contents, summary=binary.summary)],
    )
    model = GBDTClassifier(inputCols=FEATURES, labelCol="late", device="cuda").fit(frame)
    assert isinstance(model, GBDTClassificationModel) and model.getDevice() == "auto"
    assert model.transform(frame).collect() == binary.transform(frame).collect()


@pytest.mark.parametrize("kind", ["float", "double"])
@pytest.mark.parametrize("names", [["hour", "weight"], ["hour", "wind"]], ids=["whole", "with nulls"])
def test_floats_of_one_type_score_in_python_as_a_table_does(frame, kind, names, without_jar):
    floats = frame.select("id", "delay", *(functions.col(name).cast(kind) for name in names))
    model = GBDTRegressor(inputCols=names, categoricalCols=["hour"], labelCol="delay", **SMALL).fit(floats)
    expected = model.booster.predict(floats.orderBy("id").toArrow())
    np.testing.assert_array_equal(outputs(model.transform(floats))["prediction"], expected)


@pytest.mark.since((4, 1), "scores pass through pandas")
def test_a_new_worker_scores_floats_without_the_slow_imports(frame, monkeypatch, without_jar):
    floats = frame.select("late", *(functions.col(name).cast("float") for name in ("hour", "weight")))
    model = GBDTClassifier(inputCols=["hour", "weight"], labelCol="late", **SMALL).fit(floats)
    sent, arrow_udf = [], functions.arrow_udf
    monkeypatch.setattr(functions, "arrow_udf", lambda *udf: (sent.append(udf), arrow_udf(*udf))[1])
    model.transform(floats)
    batch = floats.select(functions.array("hour", "weight")).toArrow().to_batches()[0]
    worker = """
import pickle, sys
from pyspark import TaskContext
TaskContext._getOrCreate()._cpus = 1
(score, _), batch = pickle.load(sys.stdin.buffer)
print(len(next(score([(None, *batch.columns)]))), {"numba", "pandas", "pyspark.ml"} & set(sys.modules))
"""
    payload = cloudpickle.dumps((sent[0], batch))
    printed = subprocess.run([sys.executable, "-c", worker], input=payload, stdout=subprocess.PIPE, check=True).stdout
    assert printed.decode().strip() == f"{len(batch)} set()"


@pytest.mark.parametrize("label", ["late", "band"])
def test_a_forest_scores_with_its_shares(frame, table, label):
    model = GBDTClassifier(inputCols=FEATURES, labelCol=label, boostingType="forest", **SMALL).fit(frame)
    scored = model.transform(frame).orderBy("id").collect()
    raw, probability = (np.array([row[name].toArray() for row in scored]) for name in ("rawPrediction", "probability"))
    assert np.array_equal(probability[:, -1], model.booster.predict(table).reshape(len(table), -1)[:, -1])
    assert raw / raw.sum(axis=1, keepdims=True) == pytest.approx(probability, abs=1e-5)
    assert [row.prediction for row in scored] == probability.argmax(axis=1).tolist()
