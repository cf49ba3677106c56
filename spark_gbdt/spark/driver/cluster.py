"""Describes the Spark application: its executors, task slots and GPUs, the driver's address, and what it encrypts."""

import math
import re
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession

from spark_gbdt.collective.sockets import find_source_address
from spark_gbdt.spark.runtime.session import cluster_setting, is_connect

_UNBOUNDED = 2**31 - 1
_STANDALONE = ("spark:", "local-cluster")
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
    max_executors: int = _UNBOUNDED  # under dynamic allocation
    expected_executors: int = 0  # those that a cluster of fixed size has asked for, if its settings tell
    takes_profiles: bool = True  # whether a stage can ask for tasks of another size
    profiles_split_gpus: bool = True  # whether such tasks get separate GPUs where the default task takes a fraction

    def uses_gpus(self, device: str) -> bool:
        """Return whether a fit on `device` computes on GPUs that Spark assigns."""
        return self.task_gpus > 0 and device != "cpu"

    def count_gpu_workers(self, device: str) -> int:
        """Return how many workers can each have a GPU of their own."""
        if self.is_local or not self.uses_gpus(device):
            return 0
        if not self.takes_profiles:
            return min(self.slots, self.executors * int(self.executor_gpus // max(1, self.task_gpus)))
        return self.executors * min(self.executor_gpus, int(self.executor_cores / self.task_cpus))

    def count_most_workers(self, device: str) -> int:
        """Return how many workers can run at once. A worker takes one GPU, even where a task takes several."""
        return max(self.slots, self.count_gpu_workers(device))

    def count_missing_executors(self, workers: int | None, device: str) -> int:
        """Return how many executors have yet to come, of those that a fit with numWorkers `workers` would use."""
        each = max(1, self.executor_gpus) if self.uses_gpus(device) else 1
        useful = math.ceil(workers / each) if workers else _UNBOUNDED
        return max(0, min(useful, self.expected_executors) - self.executors)


@dataclass(frozen=True)
class Encryption:
    """Which of a fit's connections and files must be encrypted."""

    between_workers: bool
    to_driver: bool
    spill_files: bool


def describe_cluster(spark: SparkSession) -> Cluster:
    """Return the cluster's current state. A Connect client can only estimate it."""
    return _estimate_over_connect(spark) if is_connect(spark) else _take_snapshot(spark)


def takes_task_profiles(master: str, version: tuple[int, ...]) -> bool:
    """Return whether Spark accepts a task resource profile without dynamic allocation, given its master and version."""
    return master.startswith(_STANDALONE) or (master.startswith(("yarn", "k8s:")) and version >= (3, 5, 1))


def find_idle_limit(spark: SparkSession) -> float | None:
    """Return the seconds after which Spark kills a Python process that has sent it nothing, if it does."""

    def read(name: str) -> str:
        general = cluster_setting(spark, f"spark.python.worker.{name}")
        return (spark.conf.get(f"spark.sql.execution.pyspark.udf.{name}", None) or general).strip().lower()

    limit = re.fullmatch(r"(\d+)(s|m|min|h|d)?", read("idleTimeoutSeconds"))
    if not limit or read("killOnIdleTimeout") != "true":
        return None
    return int(limit[1]) * {"m": 60, "min": 60, "h": 3600, "d": 86400}.get(limit[2], 1) or None


def describe_idle_limit(seconds: float) -> str:
    """Say what an idle limit does to a fit, and how to lift it."""
    return (
        f"Spark kills a Python process that sends it nothing for {seconds:g} s, and a worker sends nothing while it "
        "trains. Set spark.python.worker.killOnIdleTimeout to false, and spark.sql.execution.pyspark.udf."
        "killOnIdleTimeout too if you have set it."
    )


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
    smallest = min(cores, default=int(cluster_setting(spark, "spark.executor.cores", "0")))
    return replace(_read_settings(spark), slots=slots, executors=len(cores), executor_cores=smallest)


def _estimate_over_connect(spark: SparkSession) -> Cluster:
    cluster = _read_settings(spark)
    cores = _estimate_executor_cores(spark, math.ceil(cluster.task_cpus), cluster.task_gpus)
    if cores is None:
        return replace(cluster, is_known=False, executor_cores=int(cluster_setting(spark, "spark.executor.cores", "0")))
    slots = cores[0] / cluster.task_cpus
    if cluster.task_gpus and not cluster.is_local:
        slots = min(slots, cluster.executor_gpus / cluster.task_gpus)
    return replace(cluster, slots=int(slots) * len(cores), executors=len(cores), executor_cores=cores[0])


def _read_settings(spark: SparkSession) -> Cluster:
    """Return a `Cluster` with only what the settings tell. Its slots, executors and cores are 0."""
    master, version = cluster_setting(spark, "spark.master"), tuple(map(int, re.findall(r"\d+", spark.version)[:3]))
    # A standalone master ignores the number of instances.
    instances = "0" if master.startswith(_STANDALONE) else cluster_setting(spark, "spark.executor.instances", "0")
    return Cluster(
        is_local=is_local(spark),
        task_cpus=float(cluster_setting(spark, "spark.task.cpus", "1")),
        executor_gpus=int(cluster_setting(spark, "spark.executor.resource.gpu.amount", "0")),
        task_gpus=task_gpus(spark),
        dynamic_allocation=allocates_dynamically(spark),
        max_executors=int(cluster_setting(spark, "spark.dynamicAllocation.maxExecutors", str(_UNBOUNDED))),
        expected_executors=int(instances),
        takes_profiles=takes_task_profiles(master, version),
        profiles_split_gpus=version >= (4, 0),  # SPARK-45527
    )


def find_last_disruption(spark: SparkSession) -> float:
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
    is_standalone = master.startswith(_STANDALONE)  # where an executor takes all of a machine's cores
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
        return find_source_address(spark.client.host)
    except OSError:  # such as a name that only a proxy knows
        return "localhost"
