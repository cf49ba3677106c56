"""Waits for the tasks of a failed job, which Spark is still killing when it reports the failure."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

from spark_gbdt.spark.runtime.session import SPARK_ERRORS

_MAX_SECONDS, _POLL_SECONDS = 10, 0.05


@contextmanager
def outlast_failed_tasks(spark: SparkSession) -> Iterator[None]:
    """Hold back an error until the tasks of aborted stages have ended. They could make a deleted draft again."""
    scheduler = spark.sparkContext._jsc.sc().taskScheduler()
    try:
        yield
    except Exception:
        deadline = time.monotonic() + _MAX_SECONDS
        with suppress(*SPARK_ERRORS):  # the JVM may be what failed
            running = scheduler.taskIdToTaskSetManager().entrySet()
            while time.monotonic() < deadline and any(task.getValue().isZombie() for task in running):
                time.sleep(_POLL_SECONDS)
        raise
