"""Run by test_local_cluster.py in a process of its own. Fits on two executors, and writes what it saw as JSON."""

import json
import os
import sys
import sysconfig
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from spark_gbdt import DeviceError, GBDTClassifier, SettingError
from spark_gbdt.spark.driver import executors, training
from spark_gbdt.spark.driver.preflight import Preflight
from spark_gbdt.spark.executor.task_devices import choose_task_device
from spark_gbdt.spark.executor.train_task import Worker
from tests.spark.editions import RELEASE, lend_arrow_methods
from tests.spark.executor.handed import find_named_files, open_hand_off, wait_until_none
from tests.spark.support import FEATURES, SMALL, SPARK_CONF, find_two_free_ports, flights_like, half_a_gpu_for_each_task

folder = Path(sys.argv[1])
os.environ["SPARK_LOCAL_DIRS"] = str(folder / "scratch")
if RELEASE < (4, 0):
    lend_arrow_methods()


class RecordsItsTask(Worker):
    def _train(self, batches, task, rendezvous, link):
        seen = {
            "gpu": choose_task_device(task, self.device, self.is_local)[1],
            "cpus": task.cpus(),
            "encrypts": [bool(self.certificate), bool(self.reporter.certificate), self.encrypts_spill],
            "parent": os.getppid(),
            "package": sys.modules["spark_gbdt"].__file__,
        }
        (folder / f"task-{rendezvous.rank}.json").write_text(json.dumps(seen))
        on_cpu = replace(self, device="cpu")  # the GPU is made up
        return Worker._train(on_cpu, batches, task, rendezvous, link)


class TakesTheGpuOnTrust(Preflight):
    def _check(self, task):
        pass


conf = SPARK_CONF | half_a_gpu_for_each_task(folder, ["5", "6"])
# Without `site`, Python finds the libraries but not an editable install.
lacking = folder / "python"
lacking.write_text(f'#!/bin/sh\nPYTHONPATH={sysconfig.get_path("purelib")} exec {sys.executable} -S -P "$@"\n')
lacking.chmod(0o755)
os.environ["PYSPARK_PYTHON"] = str(lacking)
training.Worker, executors.Preflight = RecordsItsTask, TakesTheGpuOnTrust
conf |= {f"spark.{name}": "true" for name in ("authenticate", "network.crypto.enabled", "io.encryption.enabled")}
conf |= {"spark.authenticate.secret": "made up"}
with SparkSession.builder.master("local-cluster[2,2,1024]").config(map=conf).getOrCreate() as spark:
    frame = spark.createDataFrame(flights_like())
    estimator = GBDTClassifier(inputCols=FEATURES, labelCol="band", **SMALL)
    # One executor computes all rows, so one worker gets them decrypted, and the other fetched as well.
    model = estimator.fit(frame.coalesce(1), {estimator.device: "cuda"}).setDevice("cpu")
    assert not wait_until_none(lambda: find_named_files(folder))
    with open_hand_off(frame):
        stored = [path.read_bytes() for path in find_named_files(folder)]
    pq.write_table(flights_like(), folder / "flights.parquet", row_group_size=100)
    # Both workers are on the driver's host and need the two ports. The ballast makes their task a broadcast.
    ballast = os.urandom(1_200_000)
    demanding = estimator.copy().setParams(workerPorts=find_two_free_ports(), customMetric=lambda *_: len(ballast))
    direct = demanding.fit(spark.read.parquet(str(folder / "flights.parquet")), {demanding.device: "cuda"})
    try:
        estimator.fit(frame, {estimator.numWorkers: 5})
    except SettingError as error:
        refusal = str(error)
    executors.Preflight = Preflight
    started = spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs()
    try:
        estimator.fit(frame, {estimator.device: "cuda"})
    except DeviceError as error:
        no_gpu = [str(error), spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs() - started]
    result = {
        "no GPU": no_gpu,
        "refusal": refusal,
        "is plain": [b"carrier" in content or "東京".encode() in content for content in stored],
        "fingerprint": model.booster.fingerprint(),
        "summary": asdict(model.summary),
        "direct": {"fingerprint": direct.booster.fingerprint(), **asdict(direct.summary)},
        "scoring": model.explainScoring(spark),
        "predictions": [row.prediction for row in model.transform(frame).collect()],
    }
(folder / "result.json").write_text(json.dumps(result))
