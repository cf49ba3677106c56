"""The shuffle gives every row to one worker, unchanged, in small blocks."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions

from spark_gbdt.spark.driver.shuffle import repartition_to_workers
from spark_gbdt.spark.executor.shuffled_rows import receive_rows
from spark_gbdt.spark.runtime.jar import USE_JAR
from tests.spark.editions import all_settings
from tests.spark.support import regressor, train_small

pytestmark = pytest.mark.spark


def received(frame, workers):
    """By worker, its batches."""
    dealt = repartition_to_workers(frame, workers).withColumn("task", functions.spark_partition_id()).toArrow()
    tasks = [dealt.filter(pc.field("task") == task).drop("task") for task in range(workers)]
    return [list(receive_rows(task.to_batches(), frame.columns)) for task in tasks]


@pytest.mark.parametrize(("rows", "partitions"), [(10, 1), (305_000, 1), (3600, 11)])
def test_rows_are_dealt_evenly(spark, rows, partitions):
    by_worker = received(spark.range(rows, numPartitions=partitions), 3)
    counts = [sum(map(len, batches)) for batches in by_worker]
    assert min(counts) > 0.85 * rows / 3
    table = pa.Table.from_batches([batch for batches in by_worker for batch in batches])
    assert sorted(table["id"].to_pylist()) == list(range(rows))


def test_wide_rows_come_in_small_blocks(spark):
    wide = array_to_vector(functions.array_repeat(functions.col("id").cast("double"), 1000))
    [batches] = received(spark.range(2000, numPartitions=1).select(wide.alias("wide")), 1)
    assert sum(map(len, batches)) == 2000
    assert max(batch.nbytes for batch in batches) < 3 << 20


@pytest.mark.parametrize(("name", "value"), [("useLargeVarTypes", "true"), ("maxRecordsPerBatch", "0")])
def test_the_users_arrow_settings_do_no_harm_and_stay(spark, frame, table, name, value):
    spark.conf.set(f"spark.sql.execution.arrow.{name}", value)
    try:
        settings = all_settings(spark)
        [batches] = received(frame, 1)
        assert all_settings(spark) == settings
    finally:
        spark.conf.unset(f"spark.sql.execution.arrow.{name}")
    assert pa.Table.from_batches(batches).sort_by("id").equals(table)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_session_without_the_jar_trains_the_same_model_and_says_why(spark, frame, table, workers):
    spark.conf.set(USE_JAR, "false")
    try:
        model = regressor(numWorkers=workers).fit(frame)
    finally:
        spark.conf.unset(USE_JAR)
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert (model.summary.read_way, model.summary.hand_off_seconds) == ("general", None)
    assert f"a shuffle, because {USE_JAR} is false" in str(model.summary)
