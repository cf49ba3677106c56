"""Decides how many workers a fit gets, how many cores and GPUs each of them requests, and the driver's ports."""

import logging
import math
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import pyarrow as pa
from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.collective.sockets import ANY_PORT, listen
from spark_gbdt.errors import SettingError
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.compat.api_changes import Stage, map_in_arrow
from spark_gbdt.spark.driver.cluster import Cluster, list_executors
from spark_gbdt.spark.runtime.session import is_connect
from spark_gbdt.spark.runtime.shipping import Shipped

logger = logging.getLogger("spark_gbdt")


@dataclass(frozen=True)
class StageResources:
    """The number of workers in a stage, and the cores and GPUs of each."""

    workers: int
    local_threads: int | None = None  # in local mode, where Spark cannot give one stage larger tasks
    task_cpus: int | None = None  # None keeps the application's task size
    task_gpus: float = 0
    prefers_gathering: bool = False  # if so, this plan serves only where the workers cannot be gathered

    def stage(self, shards: DataFrame, task: Callable[..., Iterator[pa.RecordBatch]]) -> Stage:
        """Build the stage that runs `task` on each partition. With several workers it is a barrier stage."""
        return map_in_arrow(shards, Shipped(task), outcome.SCHEMA, self.workers > 1, self.profile())

    def profile(self) -> ResourceProfile | None:
        """Return the resource profile for the tasks, or None to keep the application's default."""
        if self.task_cpus is None:
            return None
        requests = TaskResourceRequests().cpus(self.task_cpus)
        if self.task_gpus:
            requests.resource("gpu", self.task_gpus)
        return ResourceProfileBuilder().require(requests).build


def plan_workers(cluster: Cluster, requested: int | None, device: str, local_gpus: int = 0) -> StageResources:
    """Choose the number of workers, and their cores and GPUs. `requested` is numWorkers, if that is set.

    Few large workers are preferred: threads share one histogram, while workers must send theirs to each other.
    """
    if cluster.dynamic_allocation:  # under which Spark refuses barrier stages
        return StageResources(1, prefers_gathering=True)
    if not cluster.is_known:
        if requested is None:
            logger.warning("Training on one worker, because the server does not show its executors. Set numWorkers.")
        return StageResources(requested or 1)
    if requested is not None and requested > max(cluster.count_most_workers(device), 1):
        raise SettingError(_describe_shortage(cluster, requested))
    if cluster.is_local:
        workers = requested or max(1, min(local_gpus, cluster.slots))
        return StageResources(workers, local_threads=max(1, cluster.executor_cores // workers))
    if not cluster.slots or not cluster.executors:
        return StageResources(requested or 1)

    gpu_workers = cluster.count_gpu_workers(device)
    # Where tasks cannot be larger, only a worker for each slot uses all cores.
    workers = requested or gpu_workers or (cluster.executors if cluster.takes_profiles else cluster.slots)
    has_own_gpus = workers <= gpu_workers
    # Spark would give all tasks of an executor its first GPU.
    may_collide = has_own_gpus and cluster.task_gpus < 1 < min(cluster.executor_gpus, workers)
    if not cluster.takes_profiles:
        return StageResources(workers, prefers_gathering=may_collide)
    per_executor = math.ceil(workers / cluster.executors)
    cpus = max(cluster.executor_cores // per_executor, math.ceil(cluster.task_cpus))
    gpus = 1 if has_own_gpus else cluster.task_gpus
    is_default = (cpus, gpus) == (cluster.task_cpus, cluster.task_gpus)
    if is_default or cpus * per_executor > cluster.executor_cores:
        return StageResources(workers)
    gathers = may_collide and per_executor > 1 and not cluster.profiles_split_gpus
    return StageResources(workers, task_cpus=cpus, task_gpus=gpus, prefers_gathering=gathers)


def describe_shortfall(cluster: Cluster, plan: StageResources, requested: int | None, device: str) -> str | None:
    """Return a warning if a cluster of fixed size has fewer executors or GPUs than the fit should have."""
    if cluster.is_local or cluster.dynamic_allocation or not cluster.is_known:
        return None
    if cluster.count_missing_executors(requested, device):
        return (
            f"Training on {cluster.executors} of the {cluster.expected_executors} executors that "
            "spark.executor.instances asks for, because the others have not come. The model is the same."
        )
    if cluster.uses_gpus(device) and 0 < (gpus := cluster.executors * cluster.executor_gpus) < plan.workers:
        return f"The {plan.workers} workers share {gpus} GPU(s). One worker for each GPU is faster (numWorkers)."
    return None


def explain_ungathered(cluster: Cluster, requested: int | None, obstacle: str) -> str:
    """Return the warning that `obstacle` keeps the workers from being gathered, or raise if numWorkers needs that."""
    if not cluster.dynamic_allocation:
        return (
            f"The workers of an executor may all get its first GPU, because {obstacle}. "
            "Set spark.task.resource.gpu.amount to 1."
        )
    reason = f"spark.dynamicAllocation.enabled is true, and {obstacle}"
    if requested is not None and requested > 1:
        raise SettingError(
            f"numWorkers is {requested}, but the workers cannot be started together, because {reason}. "
            "Change one of those, or set numWorkers to 1."
        )
    return f"Training on one worker with {cluster.task_cpus:g} core(s), because {reason}."


def _describe_shortage(cluster: Cluster, requested: int) -> str:
    sizes = f"executors: {cluster.executors}, cores each: {cluster.executor_cores}"
    sizes += f", spark.task.cpus: {cluster.task_cpus:g}"
    if cluster.task_gpus:
        sizes += f", GPUs each: {cluster.executor_gpus}, spark.task.resource.gpu.amount: {cluster.task_gpus:g}"
    return (
        f"numWorkers is {requested}, but Spark can run only {cluster.slots} at once ({sizes}). "
        "All workers must run together: lower numWorkers, or give the application more resources."
    )


def choose_driver_ports(spark: SparkSession, cluster: Cluster, plan: StageResources, worker_ports: range) -> range:
    """Return the ports on which the driver may listen, so that it never takes one that a worker needs.

    That is the workers' range, which a firewall leaves open, unless the workers on this host may need all of it.
    """
    is_connect_client = is_connect(spark)
    if worker_ports == ANY_PORT or (cluster.is_local and not is_connect_client):
        return ANY_PORT
    if plan.workers == 1 or plan.workers < len(worker_ports):  # a single worker does not listen
        return worker_ports
    if is_connect_client:  # which cannot tell where the executors are
        return ANY_PORT
    may_be_here, task_cpus = cache(_may_be_this_host), plan.task_cpus or cluster.task_cpus
    workers_here = sum(cores // task_cpus for host, cores in list_executors(spark) if may_be_here(host))
    return worker_ports if workers_here < len(worker_ports) else ANY_PORT


def _may_be_this_host(host: str) -> bool:
    """Tell whether this process can listen at the host's address. A name that it cannot resolve may be any host's."""
    try:
        listen(host).close()
    except OSError as error:
        return isinstance(error, socket.gaierror)
    return True
