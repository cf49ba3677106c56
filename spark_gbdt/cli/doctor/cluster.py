"""Checks a live cluster: its settings, then its executors, then a path and a small fit. Every step has a time limit."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from pyspark.sql import SparkSession

from spark_gbdt.cli.doctor import settings
from spark_gbdt.cli.doctor.executors import check_executors
from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.cli.doctor.table_formats import check_table_formats, find_jar
from spark_gbdt.cli.doctor.time_limit import time_limit
from spark_gbdt.cli.doctor.trials import Trial, check_path
from spark_gbdt.cli.session import open_session
from spark_gbdt.errors import SettingError
from spark_gbdt.spark.driver.cluster import describe_cluster, find_idle_limit
from spark_gbdt.spark.runtime.session import cluster_setting, is_connect

_NOT_STARTED = (
    "Check that the cluster manager has room for the application, with spark.executor.instances executors. "
    "To wait longer, pass --set workerTimeout=SECONDS."
)


def check_cluster(arguments: Namespace) -> Iterator[Finding]:
    """Start or join a Spark application, and yield each finding as soon as it is known."""
    trial = Trial(arguments.set)
    with ExitStack() as stack:
        try:
            with time_limit(trial.patience):
                spark = stack.enter_context(open_session(arguments))
        except TimeoutError as error:
            yield Finding("Spark", f"did not start: {error}", _NOT_STARTED)
            return
        if is_connect(spark):
            raise SettingError("A Spark Connect client cannot inspect the cluster. Run jobs/doctor.py on the cluster.")
        yield from _check_settings(spark, trial.device)
        executors = check_executors(spark, trial.device, trial.timeout)
        yield from executors
        if any(finding.is_fault for finding in executors):
            yield Finding("Fit", "not tried, because of the executors")
            return
        for path in arguments.path:
            yield check_path(spark, path, trial.patience)
        yield from trial.run(spark)


def _check_settings(spark: SparkSession, device: str) -> Iterator[Finding]:
    setting, cluster = partial(cluster_setting, spark), describe_cluster(spark)
    yield Finding("Spark", f"{spark.version}, with the master {spark.sparkContext.master}")
    yield from settings.check_scheduling(cluster, setting)
    yield from settings.check_memory(setting)
    yield from settings.check_idle_limit(find_idle_limit(spark))
    yield from settings.check_rapids(setting, device)
    catalogs = {key: value for key, value in spark.sparkContext.getConf().getAll() if ".sql.catalog." in key}
    scala = spark._jvm.scala.util.Properties.versionNumberString()  # type: ignore[union-attr]
    extensions = setting("spark.sql.extensions")
    yield from check_table_formats(partial(find_jar, spark), extensions, catalogs, spark.version, scala)
