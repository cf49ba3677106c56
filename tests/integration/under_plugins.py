"""The checks of test_plugins.py. The arguments are a key of `SETUPS`, the plugin's jar and an empty folder."""

import logging.handlers
import os
import sys
from functools import partial

import numpy as np
import pyarrow.parquet as pq
from pyarrow import csv
from pyspark.sql import SparkSession, functions

import tests.spark.conftest  # noqa: F401 (it adapts PySpark 3.5)
from spark_gbdt import GBDTRegressor, train
from spark_gbdt.cli import main
from spark_gbdt.spark.runtime.jar import USE_JAR
from tests.manual import ROOT, read_properties
from tests.spark.executor.handed import received
from tests.spark.executor.test_hand_off import VALUES, assert_sparks_rows, is_columnar
from tests.spark.support import FEATURES, SPARK_CONF, flights_like, regressor, train_small

CONF = SPARK_CONF | {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
}
COMET = {
    "spark.plugins": "org.apache.spark.CometPlugin",
    "spark.shuffle.manager": "org.apache.spark.sql.comet.execution.shuffle.CometShuffleManager",
    "spark.memory.offHeap.enabled": "true",
    "spark.memory.offHeap.size": "1g",
    "spark.comet.batchSize": "256",  # so that a task takes many batches
    "spark.comet.scan.unsignedSmallIntSafetyCheck": "false",  # or else Spark itself scans a table with a short
}
GPU_CLUSTER = {
    "spark.master": "local-cluster[1,4,4096]",
    "spark.executor.memory": "4g",
    "spark.executorEnv.PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    "spark.worker.resource.gpu.amount": "1",
    "spark.worker.resource.gpu.discoveryScript": str(ROOT / "conf/find-gpus.sh"),
    "spark.executor.resource.gpu.amount": "1",
    "spark.task.resource.gpu.amount": "0.25",
    "spark.rapids.sql.reader.batchSizeRows": "256",
    "spark.rapids.sql.batchSizeBytes": "16384",  # so that a task takes many batches
}
TABLE = flights_like(3000)


def assert_gives_vectors(frame, prefix):
    assert is_columnar(frame), frame._jdf.queryExecution().executedPlan().toString()
    assert prefix in frame._jdf.queryExecution().executedPlan().toString()


def check_every_type(prefix, left_out, spark, folder):
    values = {name: value for name, value in VALUES.items() if name not in left_out}
    columns = [f"if(hash(id, '{name}') % 4 = 0, null, {value}) as {name}" for name, value in values.items()]
    spark.range(2500, numPartitions=2).selectExpr("id", *columns).write.parquet(f"{folder}/typed")
    frame = spark.read.parquet(f"{folder}/typed").where("id % 7 > 0")
    assert_sparks_rows(frame, received(frame, 2))
    assert_gives_vectors(frame, prefix)


def read_rows(spark, folder):
    pq.write_table(TABLE, f"{folder}/rows.parquet")
    return spark.read.parquet(f"{folder}/rows.parquet")


def score(model, frame):
    return [row.prediction for row in model.transform(frame).orderBy("id").select("prediction").collect()]


def check_fits_and_scores(prefix, params, spark, folder):
    rows, expected = read_rows(spark, folder), train_small(TABLE, "delay")
    features, labels = rows.select("id", *FEATURES), rows.select("id", "delay")
    plans = {
        "scan": lambda: rows,
        "computed": lambda: rows.where("hour >= 0").withColumn("hour", rows["hour"] * 2 - rows["hour"]),
        "broadcast join": lambda: features.join(labels.hint("broadcast"), "id"),
        "shuffled join": lambda: features.join(labels.hint("merge"), "id"),
    }
    for name, plan in plans.items():
        assert_gives_vectors(plan().select(*FEATURES, "delay"), prefix)
        model = regressor(**params).fit(plan())
        assert model.booster.fingerprint() == expected.fingerprint(), name
        assert model.summary.read_way == "general" and model.summary.shuffle_reason is None
        assert score(model, plan()) == expected.predict(TABLE).tolist(), name
    assert "in the JVM" in model.explainScoring(spark)


def check_both_transitions(spark, folder):
    """Comet has two operators that make rows."""
    for is_native in ("false", "true"):
        spark.conf.set("spark.comet.exec.columnarToRow.native.enabled", is_native)
        check_fits_and_scores("Comet", {"numWorkers": 2}, spark, folder)


def check_default_fit(device, spark, folder):
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("spark_gbdt").addHandler(log)
    model = GBDTRegressor(inputCols=FEATURES, labelCol="delay").fit(read_rows(spark, folder))
    assert model.booster.fingerprint() == train(TABLE, "delay", features=FEATURES, device="cpu").fingerprint()
    assert model.summary.devices == [device]
    assert any("allocFraction" in record.getMessage() for record in log.buffer) == (device == "cpu")


def check_operators_on_rows(spark, folder):
    """A Python function and the cache lead from the GPU to rows and back."""
    rows, expected = read_rows(spark, folder), train_small(TABLE, "delay")
    frame = rows.withColumn("hour", functions.udf(int, "long")("hour")).cache()
    assert regressor(device="cuda").fit(frame).booster.fingerprint() == expected.fingerprint()


def check_scoring_in_python(spark, folder):
    rows = read_rows(spark, folder)
    model = regressor().fit(rows).setDevice("cuda")
    assert "in the JVM" not in model.explainScoring(spark)
    assert score(model, rows) == model.booster.predict(TABLE).tolist()


def check_times_and_explanations(spark, folder):
    """The Accelerator's own exchange with Python would drop the zone of a timestamp."""
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    rows = read_rows(spark, folder).withColumn("at", functions.timestamp_seconds(functions.col("hour") * 3600))
    model = regressor(inputCols=["at", "wind"]).fit(rows)
    expected = score(model, rows)
    scored = model.setShapCol("shap").transform(rows).orderBy("id").select("prediction", "shap").collect()
    assert [row.prediction for row in scored] == expected
    np.testing.assert_allclose([row.shap.toArray().sum() for row in scored], expected, atol=1e-4)
    spark.conf.set("spark.sql.session.timeZone", "UTC")


def check_command(spark, folder):
    csv.write_csv(TABLE.select([*FEATURES, "delay"]), f"{folder}/rows.csv")
    main(["train", f"{folder}/rows.csv", "--label", "delay", "--model", f"{folder}/model", "--set", "maxIter=4"])
    main(["score", f"{folder}/rows.csv", "--model", f"{folder}/model", "--output", f"{folder}/scores.csv"])
    scores = csv.read_csv(f"{folder}/scores.csv").sort_by("delay")["prediction"]
    expected = train(TABLE, "delay", features=FEATURES, max_iter=4, device="cpu").predict(TABLE.sort_by("delay"))
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def check_fit_without_jar(spark, folder):
    spark.conf.set(USE_JAR, "false")
    model = regressor(device="auto").fit(read_rows(spark, folder))
    assert model.summary.shuffle_reason and model.booster.fingerprint() == train_small(TABLE, "delay").fingerprint()
    assert score(model, read_rows(spark, folder)) == model.booster.predict(TABLE).tolist()


def start_comet(jar):
    conf = COMET | {"spark.master": "local[3]", "spark.driver.extraClassPath": jar}
    return conf, [partial(check_every_type, "Comet", []), check_both_transitions]


def start_rapids(jar):
    return GPU_CLUSTER | read_properties("rapids") | {"spark.jars": jar}, [
        partial(check_default_fit, "cuda"),
        partial(check_every_type, "Gpu", ["wall_time"]),  # a type that the Accelerator does not have
        partial(check_fits_and_scores, "Gpu", {"device": "auto"}),
        partial(check_fits_and_scores, "Gpu", {"device": "auto", "numWorkers": 2}),
        check_operators_on_rows,
        check_scoring_in_python,
        check_times_and_explanations,
        check_command,
        check_fit_without_jar,
    ]


def start_rapids_with_full_pool(jar):
    conf = GPU_CLUSTER | {"spark.plugins": "com.nvidia.spark.SQLPlugin", "spark.jars": jar}
    return conf, [partial(check_default_fit, "cpu"), check_fit_without_jar]


SETUPS = {"comet": start_comet, "rapids": start_rapids, "rapids-full-pool": start_rapids_with_full_pool}

if __name__ == "__main__":
    setup, jar, folder = sys.argv[1:]
    conf, checks = SETUPS[setup](jar)
    with SparkSession.builder.config(map=CONF | conf).getOrCreate() as session:
        for check in checks:
            check(session, folder)
