"""Run by test_two_gpus.py in a process of its own. Fits on one executor with four cores and two made-up GPUs."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from pyspark.sql import SparkSession

from spark_gbdt.spark.driver import executors, training
from spark_gbdt.spark.driver.preflight import Preflight
from spark_gbdt.spark.executor.task_devices import choose_task_device
from spark_gbdt.spark.executor.train_task import Worker
from tests.spark.editions import lend_arrow_methods
from tests.spark.support import SPARK_CONF, flights_like, half_a_gpu_for_each_task, regressor

folder = Path(sys.argv[1])
lend_arrow_methods()


class RecordsItsGpu(Worker):
    def _train(self, batches, task, rendezvous, link):
        gpu = choose_task_device(task, self.device, self.is_local)[1]
        (folder / f"worker-{rendezvous.rank}").write_text(json.dumps([gpu, rendezvous.cores]))
        return Worker._train(replace(self, device="cpu"), batches, task, rendezvous, link)


class TakesTheGpuOnTrust(Preflight):
    def _check(self, task):
        pass


training.Worker, executors.Preflight = RecordsItsGpu, TakesTheGpuOnTrust
conf = SPARK_CONF | half_a_gpu_for_each_task(folder, ["5", "6"])
conf |= {f"spark.{role}.resource.gpu.amount": "2" for role in ("worker", "executor")}
with SparkSession.builder.master("local-cluster[1,4,1024]").config(map=conf).getOrCreate() as spark:
    model = regressor(device="cuda").fit(spark.createDataFrame(flights_like()))
(folder / "fingerprint").write_text(model.booster.fingerprint())
