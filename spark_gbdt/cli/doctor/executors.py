"""Runs the doctor's task on every executor, and sums up the answers."""

import os
import pickle
import socket
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pyspark import cloudpickle
from pyspark.sql import SparkSession

from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.cli.doctor.inspection import Inspection, inspect_executor
from spark_gbdt.cli.doctor.time_limit import time_limit
from spark_gbdt.cli.messages import explain_error
from spark_gbdt.spark.driver.cluster import Cluster, describe_cluster
from spark_gbdt.spark.driver.executors import await_executors
from spark_gbdt.spark.executor.rendezvous import start_seconds
from spark_gbdt.spark.runtime.session import SPARK_ERRORS
from spark_gbdt.spark.runtime.shipping import Shipped

Answer = tuple[str, int, Inspection | str]  # the host, the executor's Python daemon, and the inspection or its error

_MAX_HOSTS = 5  # that a finding names
_OTHER_PYTHON = (
    "Point spark.pyspark.python at a Python that is on every executor, is of the driver's release, and has spark-gbdt."
)
_NO_EXECUTOR = (
    "Check that a machine has spark.executor.cores, spark.executor.memory with its overhead, and "
    "spark.executor.resource.gpu.amount to spare, and that it can reach spark.driver.host. "
    "To wait longer, pass --set workerTimeout=SECONDS."
)
_SHARED = (
    "Make spark.executor.resource.gpu.discoveryScript print only the executor's own GPUs. "
    "On YARN, turn on the isolation of GPUs."
)


def check_executors(spark: SparkSession, device: str, timeout: float) -> list[Finding]:
    """Wait for the executors as a fit would, and return the findings about them."""
    cluster = await_executors(spark, None, device, timeout, is_retry=False)
    try:
        answers = _ask(spark, cluster, device, start_seconds(timeout))
    except TimeoutError as error:
        if not describe_cluster(spark).executors:
            return [Finding("Executors", "none has come", _NO_EXECUTOR)]
        advice = "They may be busy with other jobs. To wait longer, pass --set workerTimeout=SECONDS."
        return [Finding("Executors", f"run no task: {error}", advice)]
    except SPARK_ERRORS as error:
        return [Finding("Executors", f"cannot run Python: {explain_error(error)}", _OTHER_PYTHON)]
    return list(summarize(answers, describe_cluster(spark)))


def _ask(spark: SparkSession, cluster: Cluster, device: str, seconds: float) -> list[Answer]:
    """Run as many tasks as there are executors, which Spark spreads over those. An RDD works without PyArrow."""
    inspect = cloudpickle.dumps(Shipped(partial(inspect_executor, device, cluster.is_local)))

    def answer(_: Any) -> Answer:  # is pickled by value, so it runs even where this package cannot be imported
        try:
            result = pickle.loads(inspect)()
        except Exception as error:
            result = " ".join(str(error).split())
        return socket.gethostname(), os.getppid(), result

    context, count, tag = spark.sparkContext, max(cluster.executors, 1), f"spark-gbdt-{uuid.uuid4().hex}"
    context.addJobTag(tag)
    try:
        with time_limit(seconds):
            return context.parallelize(range(count), count).map(answer).collect()
    finally:
        context.cancelJobsWithTag(tag)
        context.removeJobTag(tag)


def summarize(answers: Sequence[Answer], cluster: Cluster) -> Iterator[Finding]:
    """Yield each distinct finding once, with its hosts unless all executors have it."""
    results = {(host, daemon): result for host, daemon, result in answers}
    found = f"{cluster.executors}, with {cluster.executor_cores} core(s) and {cluster.executor_gpus} GPU(s) each"
    unasked = cluster.executors - len(results)
    yield Finding("Executors", found + f". {unasked} ran no task, and were not checked" * (unasked > 0))

    hosts_by_finding, hosts_by_gpu = defaultdict(list), defaultdict(list)
    for (host, _), result in results.items():
        if isinstance(result, str):
            advice = result if "spark.pyspark.python" in result else f"{result.rstrip('.')}. {_OTHER_PYTHON}"
            result = Inspection((Finding("Python", "cannot run a worker", advice),))
        for finding in result.findings:
            hosts_by_finding[finding].append(host)
        hosts_by_gpu[result.gpu].append(host)
    for finding, hosts in hosts_by_finding.items():
        is_common = len(hosts) == len(results) and not finding.is_fault
        yield finding if is_common else finding._replace(found=f"on {_name_hosts(hosts)}: {finding.found}")
    for gpu, hosts in hosts_by_gpu.items():
        if gpu and len(hosts) > 1:
            yield Finding("GPU", f"on {_name_hosts(hosts)}: {len(hosts)} executors share {gpu}", _SHARED)


def _name_hosts(hosts: Sequence[str]) -> str:
    names = sorted(set(hosts))
    return ", ".join(names[:_MAX_HOSTS]) + f" and {len(names) - _MAX_HOSTS} more" * (len(names) > _MAX_HOSTS)
