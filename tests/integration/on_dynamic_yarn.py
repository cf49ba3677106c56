"""A job for test_yarn.py: a fit whose second worker kills its executor in the third round."""

import json
import sys
from pathlib import Path

from faulty import faulty_worker, kill_executor
from pyspark.sql import SparkSession

from spark_gbdt import GBDTRegressor
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.driver.cluster import list_executors

folder, log = sys.argv[1:]
training.Worker = faulty_worker(kill_executor, 1, 3, Path(log))
with SparkSession.builder.getOrCreate() as spark:
    # With a schema, reading runs no job.
    rows = spark.read.schema("hour long, wind double, carrier string, delay double").parquet(f"{folder}/rows")
    seen = {"executors_at_first": len(list_executors(spark))}
    estimator = GBDTRegressor(labelCol="delay", inputCols=["hour", "wind", "carrier"], maxIter=4, maxDepth=3)
    # So few rows would not be worth a second worker.
    model = estimator.setParams(numWorkers=2, checkpointDir=f"{folder}/checkpoints", checkpointInterval=2).fit(rows)
seen |= {"attempts": model.summary.attempts, "resumed_rounds": model.summary.resumed_rounds}
print(json.dumps(seen | {"fingerprint": model.booster.fingerprint()}))
