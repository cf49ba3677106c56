"""Describes the Spark application: its executors, task slots and GPUs, the driver's address, and what it encrypts."""

import math
import re
import socket
import time
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession

from spark_gbdt.spark.runtime.session import cluster_setting, is_connect

# As long as Spark itself waits for the first executors on YARN and Kubernetes. A standalone cluster does not wait.
_START_UP_SECONDS = 30
_POLL_SECONDS = 1
# `spark.ssl.enabled` is not among them: it covers the web pages only, and Spark's RPC does not inherit it.
_NETWORK_SETTINGS = ("spark.network.crypto.enabled", "spark.authenticate.enableSaslEncryption", "spark.ssl.rpc.enabled")
_DISK_SETTING = "spark.io.encryption.enabled"
_PARALLELISM = ("spark.default.parallelism", "spark.sql.leafNodeDefaultParallelism")


@dataclass(frozen=True)
class Cluster:
    """A snapshot of the application's executors, and of the resources that each task gets by default."""

    is_local: bool  # local[n], where the driver is the only executor
    slots: int = 0  # tasks that can run at once
    executors: int = 0
    executor_cores: int = 0  # of the smallest executor
    task_cpus: float = 1
    executor_gpus: int = 0
    task_gpus: float = 0
    dynamic_allocation: bool = False
    is_known: bool = True  # a Connect client cannot always tell the slots and the executors


@dataclass(frozen=True)
class Encryption:
    """Which of a fit's connections and files must be encrypted."""

    between_workers: bool
    to_driver: bool
    spill_files: bool


def describe_cluster(spark: SparkSession, workers: int | None, patience: float = 0) -> Cluster:
    """Return the cluster's current state, after waiting for executors that may still be starting.

    It waits only soon after the application's start or an executor's loss, or for up to `patience` seconds.
    """
    if is_connect(spark):
        return _estimate_over_connect(spark)
    cluster = _take_snapshot(spark)
    if cluster.is_local or cluster.dynamic_allocation:
        return cluster
    deadline = max(_find_last_disruption(spark) + _START_UP_SECONDS, time.time() + patience)
    while time.time() < deadline and (workers is None or cluster.slots < workers):
        time.sleep(_POLL_SECONDS)
        earlier, cluster = cluster, _take_snapshot(spark)
        if workers is None and cluster.slots > 0 and cluster == earlier:
            break
    return cluster


def has_changed(spark: SparkSession, cluster: Cluster) -> bool:
    """Return whether a cluster of fixed size is known to have lost or gained executors since it was described."""
    if cluster.is_local or cluster.dynamic_allocation or is_connect(spark):
        return False
    return _take_snapshot(spark) != cluster


def is_local(spark: SparkSession) -> bool:
    """Return whether Spark runs in local mode. Over Spark Connect this describes the server."""
    master = cluster_setting(spark, "spark.master") if is_connect(spark) else spark.sparkContext.master
    return str(master).partition("[")[0] == "local"


def runs_tasks_here(spark: SparkSession) -> bool:
    """Return whether tasks run on this machine, and so see this process's GPUs and files."""
    return not is_connect(spark) and is_local(spark)


def task_gpus(spark: SparkSession) -> float:
    """Return the number of GPUs that Spark assigns to a task, which may be a fraction."""
    return float(cluster_setting(spark, "spark.task.resource.gpu.amount", "0"))


def allocates_dynamically(spark: SparkSession) -> bool:
    """Return whether Spark adds and removes executors on demand."""
    return not is_local(spark) and cluster_setting(spark, "spark.dynamicAllocation.enabled").lower() == "true"


def find_driver_addresses(spark: SparkSession) -> tuple[str, str]:
    """Return the address at which workers reach this process, and the address on which it listens."""
    if is_connect(spark):
        return (address := _find_client_address(spark)), address
    if is_local(spark):
        return "localhost", "localhost"
    host = cluster_setting(spark, "spark.driver.host", "localhost")
    return host, cluster_setting(spark, "spark.driver.bindAddress", host)


def find_encryption(spark: SparkSession) -> Encryption:
    """Decide what to encrypt from Spark's settings. A setting that a Connect server hides counts as turned on."""
    hides_all = is_connect(spark) and not cluster_setting(spark, "spark.master")

    def is_on(key: str) -> bool:
        return hides_all or cluster_setting(spark, key, if_hidden="true").strip().lower() == "true"

    on_network = any(map(is_on, _NETWORK_SETTINGS))
    # A Connect client is outside the cluster, so the cluster's settings say nothing about the network that leads to it.
    return Encryption(on_network, on_network or is_connect(spark), is_on(_DISK_SETTING))


def list_executors(spark: SparkSession) -> list[tuple[str, int]]:
    """Return the host and the number of cores of each executor of a classic session."""
    # spark.executor.cores does not tell: left unset on a standalone cluster, it means all of a machine's cores.
    summaries = spark.sparkContext._jsc.sc().statusStore().executorList(True)
    executors = (summaries.apply(index) for index in range(summaries.size()))
    return [
        (executor.hostPort().rpartition(":")[0], executor.totalCores())
        for executor in executors
        if executor.id() != "driver" and executor.totalCores()
    ]


def _take_snapshot(spark: SparkSession) -> Cluster:
    scala_context = spark.sparkContext._jsc.sc()
    profile = scala_context.resourceProfileManager().defaultResourceProfile()
    if is_local(spark):
        cores = [scala_context.schedulerBackend().totalCores()]
    else:
        cores = [count for _, count in list_executors(spark)]
    slots = scala_context.maxNumConcurrentTasks(profile)
    return replace(_read_settings(spark), slots=slots, executors=len(cores), executor_cores=min(cores, default=0))


def _estimate_over_connect(spark: SparkSession) -> Cluster:
    cluster = _read_settings(spark)
    cores = _estimate_executor_cores(spark, math.ceil(cluster.task_cpus), cluster.task_gpus)
    if cores is None:
        return replace(cluster, is_known=False)
    slots = cores[0] / cluster.task_cpus
    if cluster.task_gpus and not cluster.is_local:
        slots = min(slots, cluster.executor_gpus / cluster.task_gpus)
    return replace(cluster, slots=int(slots) * len(cores), executors=len(cores), executor_cores=cores[0])


def _read_settings(spark: SparkSession) -> Cluster:
    """Return a `Cluster` with only what the settings tell. Its slots, executors and cores are 0."""
    return Cluster(
        is_local=is_local(spark),
        task_cpus=float(cluster_setting(spark, "spark.task.cpus", "1")),
        executor_gpus=int(cluster_setting(spark, "spark.executor.resource.gpu.amount", "0")),
        task_gpus=task_gpus(spark),
        dynamic_allocation=allocates_dynamically(spark),
    )


def _find_last_disruption(spark: SparkSession) -> float:
    """Return when the application started or last lost an executor, in seconds since the epoch."""
    summaries = spark.sparkContext._jsc.sc().statusStore().executorList(False)
    losses = (summaries.apply(index).removeTime() for index in range(summaries.size()))
    return max([spark.sparkContext.startTime, *(loss.get().getTime() for loss in losses if loss.isDefined())]) / 1000


def _estimate_executor_cores(spark: SparkSession, task_cpus: int, task_gpus: float) -> list[int] | None:
    """Return the cores of each of a Connect server's executors, or None if its settings do not tell.

    A client cannot list the executors.
    """
    master = cluster_setting(spark, "spark.master")
    if local := re.fullmatch(r"local(?:\[(?:(\d+)|(\*))\s*(?:,\s*\d+)?\])?", master):
        cores = _count_total_cores(spark) if local[2] else int(local[1] or 1)
        return [cores] if cores else None
    if not master:
        return None
    is_standalone = master.startswith(("spark:", "local-cluster"))  # where an executor takes all of a machine's cores
    cores_each = int(cluster_setting(spark, "spark.executor.cores", "0" if is_standalone else "1"))
    if not cores_each and task_gpus:
        return None
    total = _count_total_cores(spark) or cores_each * int(cluster_setting(spark, "spark.executor.instances", "0"))
    cores_each = cores_each or task_cpus  # a worker for each slot still uses every core
    return [cores_each] * (total // cores_each) or None


def _count_total_cores(spark: SparkSession) -> int:
    """Return the cluster's total cores, read from the number of splits in a range's plan. No job runs.

    Return 0 if a setting overrides that number.
    """
    if any(cluster_setting(spark, key) for key in _PARALLELISM):
        return 0
    [(plan,)] = spark.sql("EXPLAIN SELECT * FROM range(2)").collect()
    splits = re.search(r"splits=(\d+)", plan)
    return int(splits[1]) if splits else 0


def _find_client_address(spark: SparkSession) -> str:
    """Return the local address from which this process reaches the server.

    Only a task can find out whether executors can reach that address.
    """
    try:
        family, *_, server = socket.getaddrinfo(spark.client.host.strip("[]"), 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(server)  # sends nothing, and only has the system choose a route
            return str(probe.getsockname()[0])
    except OSError:  # such as a name that only a proxy knows
        return "localhost"
