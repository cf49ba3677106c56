"""Fit on a cluster that runs speculative tasks and has a /dev/shm of 64 MB, and check the models and the files left.

From the repository's root: PYTHONPATH=. python scripts/check_hand_off.py
Spark speculates only on another host, so the cluster has two loopback addresses. It runs in namespaces of its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession

from spark_gbdt import GBDTRegressor, train
from tests.spark.executor.handed import find_named_files, wait_until_none
from tests.spark.support import SPARK_CONF

_ROWS, _FILES, _FEATURES = 3_000_000, 6, ["a", "b", "c"]  # 96 MB
_MASTER = "spark://127.0.0.1:7077"
_ISOLATE = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && ip link set lo up && exec "$@"'
_CONF = {
    "spark.speculation": "true",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.task.duration.threshold": "2s",
    "spark.speculation.efficiency.enabled": "false",
    "spark.locality.wait": "0",
    "spark.sql.files.minPartitionNum": "1",
    "spark.sql.files.maxPartitionBytes": "40m",
}


def main() -> None:
    if sys.argv[1:] != ["isolated"]:
        command = ["unshare", "-Urmn", "sh", "-c", _ISOLATE, "sh", sys.executable, __file__, "isolated"]
        sys.exit(subprocess.run(command, check=False).returncode)
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        expected = _write_table(folder / "table")
        _start_cluster(folder, stack)
        spark = stack.enter_context(SparkSession.builder.master(_MASTER).config(map=SPARK_CONF | _CONF).getOrCreate())
        frame = spark.read.parquet(str(folder / "table"))
        for winner, workers in (1, 2), (0, 1):
            marks = folder / f"attempt {winner} wins"
            marks.mkdir()
            estimator = GBDTRegressor(inputCols=_FEATURES, maxIter=3, device="cpu", numWorkers=workers)
            model = estimator.fit(_race(frame, marks, winner))
            assert (marks / "0").exists() and (marks / "1").exists() and not (marks / f"{1 - winner} ended").exists()
            assert (sum(model.summary.rows), model.summary.attempts) == (_ROWS, 1)
            assert model.summary.shuffle_reason is None and model.booster.fingerprint() == expected
            assert not wait_until_none(lambda: find_named_files(folder))
            print(f"Attempt {winner} of a task won, on {workers} worker(s). The model is right, and no file is left.")
        spark.sparkContext.setJobGroup("scan", "")
        model = GBDTRegressor(inputCols=_FEATURES, maxIter=3, device="cpu", directRead="never").fit(
            frame.where("a >= 0")
        )
        assert model.booster.fingerprint() == expected
        assert (frame.rdd.getNumPartitions(), max(_count_tasks(spark, "scan"))) == (3, 4)
        print("The files of a scan were packed anew. The model is right.")


def _count_tasks(spark: SparkSession, group: str) -> Iterator[int]:
    """Yield the number of tasks in each stage of a job group."""
    tracker = spark.sparkContext.statusTracker()
    for job in filter(None, map(tracker.getJobInfo, tracker.getJobIdsForGroup(group))):
        yield from (stage.numTasks for stage in map(tracker.getStageInfo, job.stageIds) if stage)


def _write_table(folder: Path) -> str:
    """Write the rows, and return the fingerprint of their model."""
    random = np.random.default_rng(0)
    table = pa.table({name: random.random(_ROWS) for name in [*_FEATURES, "label"]})
    folder.mkdir()
    for file in range(_FILES):
        rows = table.slice(file * _ROWS // _FILES, _ROWS // _FILES)
        pq.write_table(rows, folder / f"{file}.parquet", use_dictionary=False)
    return train(table, objective="squared", max_iter=3, device="cpu").fingerprint()


def _start_cluster(folder: Path, stack: ExitStack) -> None:
    def start(role: str, host: str, *arguments: str) -> None:
        launcher = Path(pyspark.__path__[0], "bin", "spark-class")
        environment = os.environ | {"SPARK_LOCAL_IP": host, "SPARK_LOCAL_DIRS": str(folder / host)}
        log = stack.enter_context((folder / f"{host}.log").open("w"))
        command = [str(launcher), f"org.apache.spark.deploy.{role}", "--host", host, *arguments]
        process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        stack.callback(process.terminate)

    start("master.Master", "127.0.0.1")
    for host in "127.0.0.2", "127.0.0.3":
        start("worker.Worker", host, "--cores", "1", "--memory", "1g", "--work-dir", str(folder / host), _MASTER)


def _race(frame: DataFrame, marks: Path, winner: int) -> DataFrame:
    """Give the same rows. Two attempts at the first partition give all of theirs, and only `winner` then ends."""

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield from batches
        task = TaskContext.get()
        assert task is not None
        if task.partitionId() == 0:
            attempt, deadline = task.attemptNumber(), time.monotonic() + 300
            (marks / str(attempt)).touch()
            while time.monotonic() < deadline and not (attempt == winner and (marks / str(1 - winner)).exists()):
                time.sleep(0.1)
            (marks / f"{attempt} ended").touch()

    return frame.mapInArrow(run, frame.schema)


if __name__ == "__main__":
    main()
