"""The checks of test_comet.py. The arguments are Comet's jar and an empty folder."""

import sys

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import tests.spark.conftest  # noqa: F401 (it adapts PySpark 3.5)
from tests.spark.executor.handed import received
from tests.spark.executor.test_hand_off import VALUES, assert_sparks_rows, is_columnar
from tests.spark.support import FEATURES, SPARK_CONF, flights_like, regressor, train_small

CONF = SPARK_CONF | {
    "spark.plugins": "org.apache.spark.CometPlugin",
    "spark.shuffle.manager": "org.apache.spark.sql.comet.execution.shuffle.CometShuffleManager",
    "spark.memory.offHeap.enabled": "true",
    "spark.memory.offHeap.size": "1g",
    "spark.comet.batchSize": "256",  # so that a task takes many batches
    "spark.comet.scan.unsignedSmallIntSafetyCheck": "false",  # or else Spark itself scans a table with a short
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
}


def assert_comet_gives_vectors(frame):
    assert is_columnar(frame), frame._jdf.queryExecution().executedPlan().toString()
    assert "Comet" in frame._jdf.queryExecution().executedPlan().toString()


def check_every_type(spark, folder):

    columns = [f"if(hash(id, '{name}') % 4 = 0, null, {value}) as {name}" for name, value in VALUES.items()]
    spark.range(2500, numPartitions=2).selectExpr("id", *columns).write.parquet(f"{folder}/typed")
    frame = spark.read.parquet(f"{folder}/typed").where("id % 7 > 0")
    assert_sparks_rows(frame, received(frame, 2))
    assert_comet_gives_vectors(frame)


def check_fits_and_scores(spark, folder):
    table = flights_like(3000)
    pq.write_table(table, f"{folder}/rows.parquet")
    rows, expected = spark.read.parquet(f"{folder}/rows.parquet"), train_small(table, "delay")
    features, labels = rows.select("id", *FEATURES), rows.select("id", "delay")
    plans = {
        "scan": lambda: rows,
        "computed": lambda: rows.where("hour >= 0").withColumn("hour", rows["hour"] * 2 - rows["hour"]),
        "broadcast join": lambda: features.join(labels.hint("broadcast"), "id"),
        "shuffled join": lambda: features.join(labels.hint("merge"), "id"),
    }
    for native_rows in ("true", "false"):  # Comet has two operators that make rows
        spark.conf.set("spark.comet.exec.columnarToRow.native.enabled", native_rows)
        for name, plan in plans.items():
            assert_comet_gives_vectors(plan().select(*FEATURES, "delay"))
            model = regressor(numWorkers=2).fit(plan())
            assert model.booster.fingerprint() == expected.fingerprint(), name
            assert model.summary.read_way == "general" and "Comet" in model.summary.read_reason
            assert model.summary.shuffle_reason is None
            scores = model.transform(plan()).orderBy("id").select("prediction").collect()
            assert [row.prediction for row in scores] == expected.predict(table).tolist(), name
    assert "in the JVM" in model.explainScoring(spark)


if __name__ == "__main__":
    jar, folder = sys.argv[1:]
    builder = SparkSession.builder.master("local[3]").config(map=CONF).config("spark.driver.extraClassPath", jar)
    with builder.getOrCreate() as session:
        check_every_type(session, folder)
        check_fits_and_scores(session, folder)
