"""Run by test_hand_off_faults.py in a process of its own. Fits while tasks and executors fail, and writes JSON."""

import json
import os
import signal
import stat
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession, functions

from spark_gbdt.spark.driver import training
from tests.spark.editions import RELEASE, lend_arrow_methods
from tests.spark.executor.handed import find_named_files, join_batches, open_hand_off, read_shards, wait_until_none
from tests.spark.support import SPARK_CONF, flights_like, regressor

folder, result = Path(sys.argv[1]), {}
scratch = folder / "scratch"
os.environ["SPARK_LOCAL_DIRS"] = str(scratch)
if RELEASE < (4, 0):
    lend_arrow_methods()


def find_executor():
    """In a task: the JVM is the parent of the daemon that forked this process."""
    return int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(") ")[2].split()[1])


def list_runs(name):
    """The partition and the executor's process of each task that has passed `noting(name)`."""
    return [tuple(map(int, path.name.split("-")[1:3])) for path in folder.glob(f"{name}-*")]


def noting(frame, name, act=lambda task: None):
    """Give the same rows. Each task calls `act` after its last."""

    def run(batches):
        yield from batches
        task = TaskContext.get()
        (folder / f"{name}-{task.partitionId()}-{find_executor()}-{task.taskAttemptId()}").touch()
        act(task)

    return frame.mapInArrow(run, frame.schema)


def kill_the_other_executor(name):
    def act(task):
        if task.partitionId() == 2 and not (folder / f"killed {name}").exists():
            assert not wait_until_none(lambda: len(list_runs(name)) < 3)
            time.sleep(1)  # for the driver to get the others' results
            [other] = {process for _, process in list_runs(name)} - {find_executor()}
            (folder / f"killed {name}").touch()
            os.kill(other, signal.SIGKILL)
            time.sleep(2)  # for the driver to notice

    return act


def describe(model):
    return {"fingerprint": model.booster.fingerprint(), "rows": model.summary.rows, "attempts": model.summary.attempts}


def find_remains():
    return [path.name for path in wait_until_none(lambda: find_named_files(scratch))]


def fail_once(task):
    assert task.attemptNumber() > 0, "The first attempt fails."


with SparkSession.builder.master("local-cluster[2,1,1024]").config(map=SPARK_CONF).getOrCreate() as spark:
    frame = spark.createDataFrame(flights_like()).repartition(3, "id")
    result["skewed"] = describe(regressor(numWorkers=2).fit(frame.coalesce(1)))

    # Each task fails after it has written a block.
    many = noting(spark.range(6_000_000, numPartitions=2), "retried", fail_once)
    with open_hand_off(many.select(functions.col("id").cast("int"), functions.col("id").alias("long")), 2, 2) as rows:
        result["modes"] = sorted({stat.S_IMODE(path.stat().st_mode) for path in find_named_files(scratch)})
        listed = rows.shards.collect()
        result["mapped"] = all(block.path for block in listed)
        result["unlisted"] = len(set(map(str, find_named_files(scratch))) - {block.path for block in listed})
        ids = join_batches(read_shards(rows.shards, 2))["id"].to_numpy()
        result["retried"] = [len(list_runs("retried")), len(ids), int(ids.sum(dtype="int64"))]
    result["remains"] = find_remains()

    for name, source in {"lost": frame, "drawn": frame.where(functions.rand() < 2 + functions.col("id"))}.items():
        model = regressor(numWorkers=2).fit(noting(source, name, kill_the_other_executor(name)))
        result[name] = describe(model) | {"partitions": sorted(partition for partition, _ in list_runs(name))}

    hand_off = training.hand_off

    @contextmanager
    def losing_an_executor(*arguments):
        training.hand_off = hand_off
        with hand_off(*arguments) as rows:
            os.kill(list_runs("late")[0][1], signal.SIGKILL)
            yield rows

    training.hand_off = losing_an_executor
    result["late"] = describe(regressor(numWorkers=1).fit(noting(frame, "late")))
    time.sleep(1)  # executors delete a moment after the fit
    result["cached"] = len(spark.sparkContext._jsc.getPersistentRDDs())
    remains = find_named_files(scratch)
# An executor that ends in order deletes its folder, so a file that has gone since was a living executor's.
result["remains of living executors"] = [path.name for path in remains if not path.exists()]
(folder / "result.json").write_text(json.dumps(result))
