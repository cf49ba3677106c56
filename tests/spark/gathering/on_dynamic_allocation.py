"""Run by test_dynamic_allocation.py in a process of its own. Fits on up to two executors, and writes JSON.

The cluster starts with none, and releases an executor that has been idle for `IDLE_SECONDS`.
"""

import json
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import SparkSession

from spark_gbdt.spark.driver import training
from spark_gbdt.spark.driver.cluster import list_executors
from spark_gbdt.spark.driver.gathering import demand
from tests.spark.cluster.faulty import faulty_worker, kill_executor
from tests.spark.editions import RELEASE, lend_arrow_methods
from tests.spark.executor.handed import wait_until_none
from tests.spark.support import SPARK_CONF, flights_like, regressor

IDLE_SECONDS = 3
folder, result, warnings = Path(sys.argv[1]), {}, []
if RELEASE < (4, 0):
    lend_arrow_methods()
logging.getLogger("spark_gbdt").addFilter(lambda record: warnings.append(record.getMessage()) or True)


def fit(frame, **params):
    model = regressor(**params).fit(frame)
    seen = {name: getattr(model.summary, name) for name in ("rows", "threads", "attempts", "read_way")}
    return seen | {"fingerprint": model.booster.fingerprint()}


def leave_the_other_executor_idle(batches):
    task = TaskContext.get()
    (folder / f"computed-{task.taskAttemptId()}").touch()
    if task.partitionId() == 0:
        wait_until_none(lambda: len(list(folder.glob("computed-*"))) < 2, 120)
        time.sleep(IDLE_SECONDS + 2)
    yield from batches


conf = SPARK_CONF | {"spark.executor.cores": "2", "spark.log.level": "OFF", "spark.deploy.maxExecutorRetries": "-1"}
conf |= {f"spark.dynamicAllocation.{name}": "true" for name in ("enabled", "shuffleTracking.enabled")}
conf |= {"spark.dynamicAllocation.executorIdleTimeout": str(IDLE_SECONDS)}
conf |= {"spark.python.daemon.module": "tests.hosts.daemon", "spark.python.task.killTimeout": "100ms"}
pq.write_table(flights_like(), folder / "flights.parquet", row_group_size=100)
with SparkSession.builder.master("local-cluster[2,2,1024]").config(map=conf).getOrCreate() as spark:
    files = spark.read.schema(spark.createDataFrame(flights_like()).schema).parquet(str(folder / "flights.parquet"))
    result["executors at first"] = len(list_executors(spark))
    demand._NEW_EXECUTOR_SECONDS = 200  # for a loaded machine
    with patch.object(demand, "BYTES_PER_CORE", (folder / "flights.parquet").stat().st_size // 4 + 1):
        result["large"] = fit(files)
    result["small"] = fit(files)
    with ThreadPoolExecutor(2) as pool:
        result["at once"] = list(pool.map(lambda way: fit(files, numWorkers=2, directRead=way), ["auto", "never"]))
    frame = spark.createDataFrame(flights_like()).coalesce(2)
    result["idle"] = fit(frame.mapInArrow(leave_the_other_executor_idle, frame.schema), numWorkers=2)
    result["computed"] = len(list(folder.glob("computed-*")))
    demand._NEW_EXECUTOR_SECONDS = 1
    with (
        patch.object(training, "Worker", faulty_worker(kill_executor, 0, 3, folder / "struck")),
        patch.object(demand, "BYTES_PER_CORE", 1000),  # which asks for more executors than there can be
    ):
        result["lost"] = fit(files, directRead="never")
    result["active jobs"] = list(wait_until_none(spark.sparkContext.statusTracker().getActiveJobsIds))
(folder / "result.json").write_text(json.dumps(result | {"warnings": warnings}))
