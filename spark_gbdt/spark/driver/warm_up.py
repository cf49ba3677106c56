"""Starts and warms the workers' Python processes while Spark computes the rows of a fit."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

from pyspark.sql import SparkSession

from spark_gbdt.spark.driver.resources import StageResources
from spark_gbdt.spark.driver.supervision import ENDING_SECONDS, start_query
from spark_gbdt.spark.executor.warm_task import WarmUp

_IDLE_SECONDS = 60  # after which Spark ends an executor's idle Python processes
_PATIENCE_SECONDS = 30

_last_fit_ends: WeakKeyDictionary[SparkSession, float] = WeakKeyDictionary()


@contextmanager
def warm_workers(spark: SparkSession, plan: StageResources, task: WarmUp) -> Iterator[Callable[[], None]]:
    """Run `task` in the background for a fit, which this block holds, unless the last fit's processes are still there.

    This yields a function that waits for the tasks. A worker that started before they end would get a new process.
    Their errors are ignored, because the workers meet the same ones and report them.
    """
    query = None
    if spark not in _last_fit_ends or time.monotonic() - _last_fit_ends[spark] > _IDLE_SECONDS:
        # The tasks are as large as the workers', since Spark keeps separate Python processes for each size.
        stage = replace(plan, workers=1).stage(spark.range(plan.workers, numPartitions=plan.workers), task)
        query = start_query(stage.frame, stage.collect)

    def finish(seconds: float = _PATIENCE_SECONDS) -> None:
        if query and wait([query.rows], seconds).not_done:
            query.end(ENDING_SECONDS)

    try:
        yield finish
        _last_fit_ends[spark] = time.monotonic()
    finally:
        finish(0)
