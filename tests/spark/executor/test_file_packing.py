"""The hand-off spreads a scan's files evenly over the task slots, unless the rows depend on Spark's partitions."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import Column, functions

from tests.manual import ROOT
from tests.spark.editions import RELEASE
from tests.spark.executor.handed import join_batches, received
from tests.spark.support import configured

pytestmark = pytest.mark.spark

ROWS = 2500  # in each of nine files. Spark gives each task two, so one of the three slots reads four


@pytest.fixture
def folder(tmp_path):
    for file in range(9):
        table = pa.table({"id": np.arange(ROWS) + file * ROWS})
        pq.write_table(table, tmp_path / f"{file}.parquet", use_dictionary=False, compression="none")
    return tmp_path


@pytest.fixture
def scan(spark, folder):
    size = (folder / "0.parquet").stat().st_size
    settings = {"files.openCostInBytes": "0", "files.maxPartitionBytes": str(5 * size // 2)}
    with configured(spark, settings):
        yield spark.read.parquet(str(folder))


def hand_over(frame):
    """Return the number of files in each task, after checking that the rows are Spark's."""
    (batches,) = received(frame)
    rows = zip(*join_batches([batches]).to_pydict().values(), strict=True)
    assert sorted(rows) == sorted(map(tuple, frame.collect()))
    return [len(np.unique(batch["id"].to_numpy() // ROWS)) for batch in batches]


def join(scan, is_left):
    names = functions.broadcast(scan.sparkSession.range(5).selectExpr("id as key", "concat('n', id) as name"))
    facts = scan.withColumn("key", scan.id % 7)
    return names.join(facts, "key", "right") if is_left else facts.join(names, "key")


@pytest.mark.parametrize(
    "plan",
    [
        lambda scan: scan,
        # A task has more rows than its head start.
        lambda scan: scan.where("id % 3 > 0").selectExpr("id", "explode(array(id, -id)) as signed"),
        lambda scan: join(scan, is_left=False),
        lambda scan: join(scan, is_left=True),
    ],
    ids=["vectors", "rows", "join", "outer join"],
)
def test_every_slot_gets_the_same_bytes(scan, plan):
    assert hand_over(plan(scan)) == [2, 2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    "plan",
    [
        lambda scan: scan.withColumn("draw", functions.rand(1)),
        lambda scan: scan.withColumn("number", functions.monotonically_increasing_id()),
        lambda scan: scan.sample(0.5, seed=1),
        lambda scan: join(scan.where(functions.rand(1) < 0.5), is_left=True),
    ],
    ids=["random", "numbered", "sample", "random below a join"],
)
def test_rows_that_depend_on_the_partitions_keep_them(scan, plan):
    assert hand_over(plan(scan)) == [2, 2, 2, 2, 1]


@pytest.mark.classic("the function is made in the JVM, since the session has no Hive catalog")
def test_a_hive_table_function_keeps_the_rows_that_it_holds_back(spark, scan, java_doubles):
    sql, arguments = spark._jvm.org.apache.spark.sql, scan._jdf.queryExecution().analyzed().output()
    function = spark._jvm.org.apache.spark.util.Utils.classForName("DelayedRows", True, False)
    call = sql.hive.HiveUDFExpressionBuilder.makeExpression("delayed", function, arguments)
    column = sql.Column(call) if RELEASE < (4, 0) else sql.classic.ExpressionUtils.column(call)
    assert hand_over(scan.select(Column(column))) == [2, 2, 2, 2, 1]


def test_tasks_that_fill_the_slots_stay_as_they_are(spark, scan, folder):
    assert hand_over(spark.read.parquet(*(str(folder / f"{file}.parquet") for file in range(6)))) == [2, 2, 2]


WITH_KRYO = """
import sys
from pathlib import Path
from pyspark.sql import SparkSession
from tests.spark.executor.handed import open_hand_off
from tests.spark.support import SPARK_CONF

conf = SPARK_CONF | {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryo.registrationRequired": "true",
    "spark.sql.files.openCostInBytes": "0",
    "spark.sql.files.maxPartitionBytes": 5 * Path(sys.argv[1], "0.parquet").stat().st_size // 2,
}
with SparkSession.builder.master("local[3]").config(map=conf).getOrCreate() as spark:
    with open_hand_off(spark.read.schema("id long").parquet(sys.argv[1])):
        spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
        assert spark.sparkContext.statusTracker().getStageInfo(0).numCompletedTasks == 6
"""


@pytest.mark.slow
@pytest.mark.classic("it starts its own Spark")
def test_files_are_packed_where_kryo_refuses_unknown_classes(folder):
    subprocess.run([sys.executable, "-c", WITH_KRYO, folder], cwd=ROOT, check=True)
