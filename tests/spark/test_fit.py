"""A fit through Spark gives the model that `train` gives, however the rows arrive."""

import datetime
import logging
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

from spark_gbdt import GBDTClassifier, GBDTRegressor, train
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.executor.train_task import Worker
from tests.spark.editions import all_settings
from tests.spark.scoring.support import assert_scores_as_booster
from tests.spark.support import FEATURES, SMALL, estimator_for, frame_of, regressor, train_small
from tests.tables import PARITY_CASES

pytestmark = pytest.mark.spark


@pytest.mark.parametrize("case", PARITY_CASES)
def test_spark_equals_train(spark, case):
    table, arguments = PARITY_CASES[case]
    expected = train(table, **arguments, device="cpu")
    frame = frame_of(spark, table)
    model = estimator_for(arguments, device="cpu", numWorkers=2).fit(frame)
    assert model.booster.fingerprint() == expected.fingerprint()
    assert_scores_as_booster(model, frame, table)


@pytest.mark.parametrize("case", ["statistics in time", "chosen encodings"])
@pytest.mark.quick
def test_statistics_from_parquet_to_a_loaded_model(spark, case, tmp_path, direct_read):
    table, arguments = PARITY_CASES[case]
    frame_of(spark, table).coalesce(1).write.parquet(str(tmp_path / "ids"))
    frame, expected = spark.read.parquet(str(tmp_path / "ids")), train(table, **arguments, device="cpu")
    model = estimator_for(arguments, device="cpu", directRead=direct_read).fit(frame)
    model.save(str(tmp_path / "model"))
    loaded = type(model).load(str(tmp_path / "model"))
    assert loaded.booster.to_bytes() == expected.to_bytes()
    assert loaded.getColumnEncodings() == arguments.get("column_encodings", {})
    scored = loaded.transform(frame.drop("day"))
    column = vector_to_array("probability")[1] if expected.classes else "prediction"
    np.testing.assert_array_equal(scored.select(column).toArrow()[0], expected.predict(table))


def test_sparse_vectors_from_parquet(spark, tmp_path, direct_read):
    table, arguments = PARITY_CASES["wide and sparse"]
    frame_of(spark, table).coalesce(1).write.parquet(str(tmp_path / "terms"))
    frame, expected = spark.read.parquet(str(tmp_path / "terms")), train(table, **arguments, device="cpu")
    model = estimator_for(arguments, device="cpu", directRead=direct_read).fit(frame)
    assert model.booster.fingerprint() == expected.fingerprint()
    np.testing.assert_array_equal(model.transform(frame).select("prediction").toArrow()[0], expected.predict(table))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_worker_count_and_row_order_do_not_matter(frame, table, workers):
    model = regressor(numWorkers=workers, weightCol="weight").fit(frame.orderBy(functions.rand(workers)))
    assert model.booster.fingerprint() == train_small(table, "delay", weight="weight").fingerprint()
    assert len(model.summary.rows) == workers and sum(model.summary.rows) == len(table)
    assert min(model.summary.rows) > 0.8 * len(table) / workers
    assert model.summary.transport == ("none" if workers == 1 else "tcp")


def test_by_default_local_mode_is_one_worker_with_all_cores(spark, frame, caplog):
    settings = all_settings(spark)
    with caplog.at_level(logging.INFO, "spark_gbdt"):
        model = regressor().fit(frame)
    assert model.summary.devices == ["cpu"]
    assert model.summary.threads == [3]
    assert "Training: round 4/4" in caplog.messages
    assert all_settings(spark) == settings


@pytest.mark.parametrize(
    "reshape",
    [
        pytest.param(lambda frame: frame.where("id < 9").union(frame.where("id >= 9")).coalesce(1), id="union"),
        pytest.param(lambda frame: frame.limit(10**6), id="limit"),
        pytest.param(lambda frame: frame.groupBy(frame.columns).count(), id="adaptive shuffle"),
        pytest.param(lambda frame: frame.repartition(8, "late"), id="empty partitions"),
    ],
)
def test_any_plan_trains(frame, table, reshape):
    model = regressor(numWorkers=2).fit(reshape(frame))
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()


def test_more_workers_than_rows(spark, table):
    model = regressor(numWorkers=3).fit(spark.createDataFrame(table[:2]))
    assert len(model.summary.rows) == 3 and 0 in model.summary.rows
    assert model.booster.fingerprint() == train_small(table[:2], "delay").fingerprint()


def test_the_input_is_evaluated_once(frame, table, counter):
    regressor(numWorkers=2).fit(counter.over(frame))
    assert counter.rows() == len(table)


@pytest.mark.quick
def test_odd_names_and_types(spark):
    random = np.random.RandomState(1)
    draws = random.randint(0, 50, (7, 300)).tolist()
    start = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
    table = pa.table(
        {
            "a.b": pa.array([Decimal(value) / 10 for value in draws[0]], pa.decimal128(10, 2)),
            "with space": [value > 25 for value in draws[1]],
            "back`tick": [start.date() + datetime.timedelta(value) for value in draws[2]],
            "時刻": [start + datetime.timedelta(hours=value) for value in draws[3]],
            "Id[0]": [2**60 + value // 10 if value else None for value in draws[4]],
            "pair": [[value, None] if value else None for value in draws[5]],
            "the.label": np.sum(draws, axis=0),
        }
    )
    expected = train(table, "the.label", categorical=["Id[0]"], max_iter=10, device="cpu")
    assert [name for name, gain in expected.feature_importance().items() if not gain] == ["pair[1]"]
    spelled = ["`a.b`", "WITH SPACE", "back`tick", "時刻", "Id[0]", "pair"]
    estimator = GBDTRegressor(inputCols=spelled, categoricalCols=["id[0]"], labelCol="the.label", maxIter=10)
    frame = spark.createDataFrame(table)
    model = estimator.fit(frame)
    assert model.booster.fingerprint() == expected.fingerprint()
    assert model.booster.input_columns == expected.input_columns
    scored = model.transform(frame).toArrow()
    assert scored.drop("prediction") == frame.toArrow()
    np.testing.assert_array_equal(scored["prediction"], expected.predict(table))


def test_columns_arrays_and_vectors_predict_the_same(spark):
    random = np.random.RandomState(2)
    matrix = random.choice([0, np.nan, -1.1, 0.7, 1e-50], (300, 3))
    labels = np.nan_to_num(matrix, nan=5) @ [1, 2, 3] + 4 * (matrix[:, 0] == 0)
    rows = []
    for index, (values, label) in enumerate(zip(matrix.tolist(), labels.tolist(), strict=True)):
        dense, sparse = Vectors.dense(values), Vectors.sparse(3, {i: x for i, x in enumerate(values) if x != 0})
        rows.append((*values, values, dense, sparse, dense if index % 2 else sparse, label))
    frame = spark.createDataFrame(rows, ["a", "b", "c", "array", "dense", "sparse", "mixed", "label"]).cache()
    expected = train(matrix, labels, max_iter=4, max_depth=3, device="cpu").predict(matrix)
    forms = [{"inputCols": ["a", "b", "c"]}] + [{"featuresCol": name} for name in ("array", "dense", "sparse", "mixed")]
    for form in forms:
        scored = GBDTRegressor(**form, **SMALL).fit(frame).transform(frame)
        np.testing.assert_array_equal(scored.select("prediction").toArrow()[0], expected)


def test_ml_metadata_declares_categories_and_classes(frame):
    indexer = StringIndexer(inputCols=["carrier", "band"], outputCols=["code", "label"])
    assembler = VectorAssembler(inputCols=["hour", "code"], outputCol="features")
    binned_dataset = Pipeline(stages=[indexer, assembler]).fit(frame).transform(frame).where("label < 2")
    plain = binned_dataset.select("hour", "code", "label").toArrow()
    expected = train_small(plain, "label", ["hour", "code"], categorical=["code"], objective="logistic")

    model = GBDTClassifier(**SMALL).fit(binned_dataset)
    assert model.numClasses == 3
    other = {"comment": ""}  # Spark 3.5 takes empty metadata for none given
    binary = binned_dataset.withMetadata("label", other)
    for params in ({}, {"inputCols": ["hour", "code"]}):
        assert GBDTClassifier(**params, **SMALL).fit(binary).booster.fingerprint() == expected.fingerprint()
    declared = GBDTClassifier(categoricalCols=["features[1]"], **SMALL).fit(binary.withMetadata("features", other))
    assert declared.booster.fingerprint() == expected.fingerprint()


@pytest.mark.parametrize("is_reached", [True, False])
def test_a_model_travels_in_chunks(frame, table, monkeypatch, is_reached):
    class SmallChunks(Worker):
        def __call__(self, batches):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("spark_gbdt.spark.channel.outcome.CHUNK_BYTES", 100)
                self.reporter = self.reporter if is_reached else type(self.reporter)()
                rows = list(super().__call__(batches))
            assert len(rows) == 2 if is_reached else len(rows) > 5
            return iter(rows)

    monkeypatch.setattr(training, "Worker", SmallChunks)
    assert regressor().fit(frame).booster.fingerprint() == train_small(table, "delay").fingerprint()


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_the_gpu_equals_the_cpu(frame, workers):
    estimator = GBDTClassifier(inputCols=FEATURES, labelCol="band", **SMALL)
    on_cpu = estimator.fit(frame)
    on_gpu = estimator.setParams(device="cuda", numWorkers=workers).fit(frame)
    assert on_gpu.summary.devices == ["cuda"] * workers
    assert on_gpu.booster.fingerprint() == on_cpu.booster.fingerprint()
    assert on_gpu.getDevice() == "auto"
    assert on_gpu.setDevice("cuda").transform(frame).collect() == on_cpu.transform(frame).collect()
