"""Makes the calls that differ between Spark's releases, each in the form that the running release takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyspark import inheritable_thread_target
from pyspark.resource import ResourceProfile
from pyspark.sql import DataFrame, Row, SparkSession, functions

from spark_gbdt.spark.runtime.session import release

_KEYS_PER_PARTITION = 40  # candidate keys; the chance that none hashes to a given partition is e^-40


@dataclass(frozen=True)
class Stage:
    """A Spark stage that is ready to run: the DataFrame of its tasks' results."""

    frame: DataFrame
    rdd_profile: ResourceProfile | None = None  # Spark 3.5 accepts a resource profile only on an RDD

    def collect(self) -> list[Row]:
        """Run the stage and return its rows."""
        if self.rdd_profile is None:
            return self.frame.collect()
        return self.frame.rdd.withResources(self.rdd_profile).collect()


def map_in_arrow(frame: DataFrame, task: Any, schema: str, is_barrier: bool, profile: ResourceProfile | None) -> Stage:
    """Build the stage that runs `task` on each partition, with the resources of `profile`."""
    if release(frame.sparkSession) < (4, 0):
        return Stage(frame.mapInArrow(task, schema, is_barrier), profile)
    return Stage(frame.mapInArrow(task, schema, is_barrier, profile))


def repartition_by_id(frame: DataFrame, partitions: int, column: str) -> DataFrame:
    """Send each row to the partition whose number is in `column`."""
    if release(frame.sparkSession) >= (4, 1):
        return frame.repartitionById(partitions, column)
    # Earlier releases partition only by hash, so each row looks for a key that hashes to its partition.
    keys = f"sequence(0, {_KEYS_PER_PARTITION * partitions})"
    key = functions.expr(f"filter({keys}, key -> pmod(hash(key), {partitions}) = {column})[0]")
    return frame.repartition(partitions, key)


def inherit_thread_state(spark: SparkSession, function: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a function so that another thread runs it with this thread's job group, tags and scheduler pool."""
    wrap: Any = inheritable_thread_target
    return wrap(spark)(function) if release(spark) >= (4, 0) else wrap(function)  # from 4.0 on, sessions have tags
