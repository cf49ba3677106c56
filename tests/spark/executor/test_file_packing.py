"""The hand-off spreads a scan's files evenly over the task slots, unless the rows depend on Spark's partitions."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions

from tests.spark.executor.handed import join_batches, received
from tests.spark.support import configured

pytestmark = pytest.mark.spark

ROWS = 2500  # in each of nine files. Spark gives each task two, so one of the three slots reads four


@pytest.fixture
def scan(spark, tmp_path):
    for file in range(9):
        table = pa.table({"id": np.arange(ROWS) + file * ROWS})
        pq.write_table(table, tmp_path / f"{file}.parquet", use_dictionary=False, compression="none")
    size = (tmp_path / "0.parquet").stat().st_size
    settings = {"files.openCostInBytes": "0", "files.maxPartitionBytes": str(5 * size // 2)}
    with configured(spark, settings):
        yield spark.read.parquet(str(tmp_path))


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
        lambda scan: scan.where("id % 3 > 0").selectExpr(
            "id", "explode(array(id, -id)) as signed"
        ),  # past a head start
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


def test_tasks_that_fill_the_slots_stay_as_they_are(spark, scan, tmp_path):
    assert hand_over(spark.read.parquet(*(str(tmp_path / f"{file}.parquet") for file in range(6)))) == [2, 2, 2]
