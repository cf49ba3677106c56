"""Run by test_local_cluster.py in a process of its own. Fits on two executors, and writes what it saw as JSON."""

import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from spark_gbdt import GBDTClassifier, SettingError
from spark_gbdt.spark import training
from spark_gbdt.spark.devices import task_device
from spark_gbdt.spark.worker import Worker
from tests.spark.support import FEATURES, SMALL, SPARK_CONF, flights_like

folder = Path(sys.argv[1])


class RecordsItsTask(Worker):
    def _train(self, batches, task, rendezvous):
        seen = {
            "gpu": task_device(task, self.settings.device, self.is_local)[1],
            "cpus": task.cpus(),
            "parent": os.getppid(),
        }
        (folder / f"task-{rendezvous.rank}.json").write_text(json.dumps(seen))
        on_cpu = replace(self, settings=replace(self.settings, device="cpu"))  # the GPU is made up
        return Worker._train(on_cpu, batches, task, rendezvous)


discovery = folder / "find-gpus"
discovery.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["5", "6"]}'\n""")
discovery.chmod(0o755)
conf = SPARK_CONF | {
    "spark.worker.resource.gpu.amount": "1",
    "spark.worker.resource.gpu.discoveryScript": str(discovery),
    "spark.executor.resource.gpu.amount": "1",
    "spark.task.resource.gpu.amount": "0.5",
}
training.Worker = RecordsItsTask
with SparkSession.builder.master("local-cluster[2,2,1024]").config(map=conf).getOrCreate() as spark:
    frame = spark.createDataFrame(flights_like())
    estimator = GBDTClassifier(inputCols=FEATURES, labelCol="band", **SMALL)
    model = estimator.fit(frame, {estimator.device: "cuda"}).setDevice("cpu")
    pq.write_table(flights_like(), folder / "flights.parquet", row_group_size=100)
    direct = estimator.fit(spark.read.parquet(str(folder / "flights.parquet")), {estimator.device: "cuda"})
    try:
        estimator.fit(frame, {estimator.numWorkers: 5})
    except SettingError as error:
        refusal = str(error)
    result = {
        "refusal": refusal,
        "fingerprint": model.booster.fingerprint(),
        "summary": asdict(model.summary),
        "direct": {"fingerprint": direct.booster.fingerprint(), **asdict(direct.summary)},
        "predictions": [row.prediction for row in model.transform(frame).collect()],
    }
(folder / "result.json").write_text(json.dumps(result))
