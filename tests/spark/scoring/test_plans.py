"""Where `transform` scores, and how its function lives in plans and sessions."""

import gc
import logging
import re
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions

from spark_gbdt import GBDTClassificationModel, GBDTRegressionModel, train
from spark_gbdt.cli.messages import explain_error
from spark_gbdt.spark.scoring import functions as model_functions
from tests.spark.scoring.support import assert_scores_as_booster, count_warm_up_rows, plan_of
from tests.spark.support import configured, frame_of, train_small
from tests.tables import sparse_values, vectors

pytestmark = pytest.mark.spark


@pytest.fixture(scope="module")
def model(table):
    return GBDTClassificationModel(train_small(table, "band"))


@pytest.fixture(scope="module")
def stored(spark, frame, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("scoring") / "rows")
    frame.coalesce(1).write.parquet(path)
    return spark.read.parquet(path)


def list_functions(spark):
    return {name for (name,) in spark.sql("SHOW USER FUNCTIONS").collect() if "gbdt_" in name}


def test_the_trees_are_walked_once_for_the_outputs_that_are_used(model, stored, capsys):
    scored = model.copy().setShapCol("shap").transform(stored)
    plan = plan_of(scored.select("probability", "prediction"), capsys)
    assert re.findall(r"GbdtScore .*", re.sub(r"#\d+", "", plan)) == [
        "GbdtScore gbdt_margins, [probability, prediction]"
    ]
    assert "gbdt_margins(" not in plan
    assert "Python" not in plan and "Python" in plan_of(scored.select("shap"), capsys)
    assert "gbdt_margins" not in plan_of(scored.select("shap"), capsys)


def test_the_way_is_explained(spark, model):
    assert model.explainScoring(spark) == "transform scores in the JVM."
    assert model.copy().setShapCol("shap").explainScoring(spark).endswith("JVM. Python workers compute shapCol.")
    assert model.copy().setDevice("cuda").explainScoring(spark).endswith("Python workers, because device is 'cuda'.")


def test_without_the_jar_python_gives_the_same_scores_and_says_why(spark, model, stored, table, without_jar, caplog):
    with caplog.at_level(logging.WARNING, "spark_gbdt"):
        assert_scores_as_booster(model, stored, table)
    for text in (caplog.text, model.explainScoring(spark)):
        assert "in Python workers" in text and "because spark.gbdt.useJar is false." in text


def test_a_spark_that_lacks_a_call_of_the_jar_is_noticed(spark, model, monkeypatch):
    monkeypatch.setattr(model_functions, "_checked", set())
    monkeypatch.setattr(model_functions, "_send", lambda *_: "java.lang.NoSuchMethodError: genCode")
    assert model.explainScoring(spark).endswith("does not work with this Spark: java.lang.NoSuchMethodError: genCode.")


@pytest.mark.parametrize("settings", [{}, {"codegen.factoryMode": "NO_CODEGEN"}], ids=["by operator", "interpreted"])
def test_without_whole_stage_code(spark, model, stored, table, settings):
    with configured(spark, {"codegen.wholeStage": "false", "codegen.factoryMode": "CODEGEN_ONLY"} | settings):
        assert_scores_as_booster(model, stored, table)


def test_the_generated_code_compiles_and_needs_no_fallback(spark, model, stored, table):
    with configured(spark, {"codegen.fallback": "false"}):
        assert_scores_as_booster(model, stored, table)


def test_thousands_of_columns(spark):
    random = np.random.default_rng(0)
    table = pa.table({f"x{number}": values for number, values in enumerate(random.normal(size=(2000, 30)))})
    model = GBDTRegressionModel(train(table, random.normal(size=30), max_iter=20, min_child_weight=0, device="cpu"))
    with configured(spark, {"codegen.factoryMode": "CODEGEN_ONLY"}):
        assert_scores_as_booster(model, spark.createDataFrame(table).localCheckpoint(), table)


def test_sparse_vectors_whose_slots_have_another_order(spark):
    (matrix, label), order = sparse_values(300, 50), np.random.default_rng(0).permutation(50)
    table = pa.table({f"x{slot}": matrix[:, slot] for slot in range(50)})
    booster = train(table, label, categorical=["x3"], max_iter=9, device="cpu")
    slots = [{"idx": slot, "name": f"x{source}"} for slot, source in enumerate(order)]
    frame = frame_of(spark, pa.table({"features": vectors(matrix[:, order], lambda row: row % 3)}))
    frame = frame.withMetadata("features", {"ml_attr": {"num_attrs": 50, "attrs": {"numeric": slots}}})
    assert_scores_as_booster(GBDTRegressionModel(booster), frame, table)


@pytest.mark.parametrize("indices", ["1, 0", "0, 2", "-1, 0", "0"])
def test_a_malformed_vector(spark, table, indices):
    model = GBDTRegressionModel(train_small(table, "delay", ["hour", "weight"]))
    vector = f"named_struct('type', 0Y, 'size', 2, 'indices', array({indices}), 'values', array(1D, 2D)) AS features"
    with pytest.raises(Exception, match="'features' holds a malformed sparse Vector"):
        model.transform(spark.range(1).selectExpr(vector)).collect()


def test_text_that_is_not_utf8(model, stored):
    with pytest.raises(Exception, match="not valid UTF-8") as raised:
        model.transform(stored.withColumn("wind", functions.expr("CAST(X'FF' AS STRING)"))).select("prediction").first()
    shown = explain_error(raised.value)  # by the command
    assert shown == "Column 'wind' holds a string that is not valid UTF-8. Decode or clean it first."


@pytest.mark.parametrize("way", ["jvm", "python"])
def test_rows_that_were_removed_are_not_scored_for_a_filter_on_the_result(request, spark, tmp_path, way):
    model = GBDTRegressionModel(train(pa.table({"x": np.arange(99.0)}), np.arange(99.0), max_iter=3, device="cpu"))
    pq.write_table(pa.table({"id": [1, 2, 3], "x": ["1", "90", "oops"], "ok": [1, 1, None]}), tmp_path / "x.parquet")
    rows, wanted = spark.read.parquet(str(tmp_path)), spark.range(1, 3)
    if way == "python":
        request.getfixturevalue("without_jar")
    for kept in (
        rows.withColumn("number", functions.expr("try_cast(x AS INT)")).where("number IS NOT NULL"),
        rows.where("ok IS NOT NULL"),
        rows.join(wanted, "id"),
        rows.join(wanted, "id", "left_semi"),
    ):
        assert [row.id for row in model.transform(kept).where("prediction > 49").collect()] == [2]


@pytest.mark.classic("a client cannot walk the plan")
def test_the_warm_up_takes_vectors_and_offsets(spark, frame, table):
    model = GBDTRegressionModel(train_small(table, "delay", ["hour", "id"], offset="weight"))
    scored = model.setFeaturesCol("both").transform(frame.selectExpr("array(hour, id) AS both", "weight"))
    assert count_warm_up_rows(spark, scored) > 0


def test_a_frame_outlives_its_model_and_leaves_no_function(spark, stored, table):
    booster = train_small(table, "weight")
    scored = GBDTRegressionModel(booster).transform(stored).select("prediction")
    gc.collect()
    GBDTRegressionModel(booster).transform(stored)  # which drops the functions that are no longer used
    assert [value for (value,) in scored.collect()] == booster.predict(table).tolist()
    scored.createOrReplaceTempView("scored")
    del scored
    gc.collect()
    GBDTRegressionModel(booster).transform(stored)
    assert len(list_functions(spark)) <= 1  # over Connect, that of the last call
    assert [value for (value,) in spark.table("scored").collect()] == booster.predict(table).tolist()


def test_a_model_is_uploaded_in_parts_and_once(stored, table, monkeypatch):
    model = GBDTClassificationModel(train_small(table, "late", objective="logistic", step_size=0.123))
    actions, send = [], model_functions._send
    monkeypatch.setattr(model_functions, "_PART_BYTES", 100)
    monkeypatch.setattr(model_functions, "_send", lambda *head, **rest: actions.append(head[1]) or send(*head, **rest))
    held = model.transform(stored)
    assert actions.count("upload") > 10
    actions.clear()
    assert_scores_as_booster(model.setThresholds([1, 2]), stored, table)
    assert "upload" not in actions and held.count() == len(table)


def test_a_cached_frame_serves_the_same_model_and_no_other(model, stored, table, capsys):
    cached = model.transform(stored).cache()
    try:
        assert "InMemoryTableScan" in plan_of(model.transform(stored), capsys)
        assert_scores_as_booster(model.copy().setNumTreesToUse(1), stored, table)
        for other in (model.copy().setThresholds([1, 2, 9]), model.copy().setNumTreesToUse(1)):
            assert "InMemoryTableScan" not in plan_of(other.transform(stored), capsys)
    finally:
        cached.unpersist()


@pytest.mark.classic("a client cannot collect the JVM's garbage")
def test_a_model_leaves_the_jvm_with_its_last_plan(spark, stored, table):
    broadcasts = spark._jvm.java.lang.Class.forName(
        "sparkgbdt.scoring.sql.Registry", True, spark._jsparkSession.sharedState().jarClassLoader()
    ).getDeclaredField("BROADCASTS")
    broadcasts.setAccessible(True)

    def list_alive():
        gc.collect()
        spark._jvm.System.gc()
        # Not `get`, since Py4J would then keep the model alive until it has released the result.
        return {key for key, reference in dict(broadcasts.get(None)).items() if not reference.refersTo(None)}

    before = list_alive()
    scored = GBDTRegressionModel(train_small(table, "delay", step_size=0.321)).transform(stored)
    (added,) = list_alive() - before
    del scored
    deadline = time.monotonic() + 60
    while added in list_alive():  # Py4J releases its objects in the background
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.classic("the function would run on the server")
def test_each_batch_of_a_stream_in_its_own_session(spark, model, stored, table, tmp_path):
    found = []
    stream = spark.readStream.schema(stored.schema).parquet(stored.inputFiles()[0].rpartition("/")[0])
    writer = stream.writeStream.foreachBatch(lambda batch, _: found.extend(model.transform(batch).collect()))
    assert writer.trigger(availableNow=True).option("checkpointLocation", str(tmp_path)).start().awaitTermination(120)
    assert found == model.transform(stored).collect()
