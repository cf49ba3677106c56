"""Waits for a fit's executors, checks them, and plans the workers that they are to run."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext

from pyspark.sql import SparkSession

from spark_gbdt.backends.devices import gpu_count
from spark_gbdt.collective.sockets import ANY_PORT
from spark_gbdt.params.settings import ClusterSettings, Settings
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.channel.receiver import ReportReceiver, open_receiver
from spark_gbdt.spark.channel.worker_link import Reporter
from spark_gbdt.spark.driver.cluster import (
    Cluster,
    describe_cluster,
    find_driver_addresses,
    find_last_disruption,
    is_local,
    runs_tasks_here,
)
from spark_gbdt.spark.driver.gathering.demand import Sizing, plan_sizing
from spark_gbdt.spark.driver.hand_off import Placement
from spark_gbdt.spark.driver.preflight import Preflight
from spark_gbdt.spark.driver.resources import (
    StageResources,
    choose_driver_ports,
    describe_shortfall,
    explain_ungathered,
    plan_workers,
)
from spark_gbdt.spark.driver.supervision import SupervisedStage, collect
from spark_gbdt.spark.executor.rendezvous import start_seconds
from spark_gbdt.spark.runtime.session import is_connect
from spark_gbdt.spark.runtime.shipping import attach_secrets
from spark_gbdt.spark.storage.checkpoints import CheckpointDir, Task

logger = logging.getLogger("spark_gbdt")

# As long as Spark itself waits for the first executors on YARN and Kubernetes. A standalone cluster does not wait.
_START_UP_SECONDS = 30
_POLL_SECONDS = 1


class Executors:
    """What the driver knows of a fit's executors, and its plan for the next stage of workers."""

    def __init__(
        self,
        spark: SparkSession,
        settings: Settings,
        cluster_settings: ClusterSettings,
        checkpoint_dir: CheckpointDir | None,
        encrypts: bool,
    ) -> None:
        self._spark, self._settings, self._cluster_settings = spark, settings, cluster_settings
        self._checkpoint_dir, self._encrypts = checkpoint_dir, encrypts
        self._cluster, self._driver_ports, self._is_out_of_reach = Cluster(is_local(spark)), ANY_PORT, False
        self.plan = StageResources(1)
        self.will_report = False  # whether all executors are known to reach the driver

    def prepare(self, is_retry: bool) -> None:
        """Wait for the executors, plan the workers, and check that they can run."""
        spark, requested, device = self._spark, self._cluster_settings.num_workers, self._settings.device
        cluster = await_executors(spark, requested, device, self._cluster_settings.worker_timeout, is_retry)
        counts_gpus = runs_tasks_here(spark) and device != "cpu" and requested is None
        self._cluster, self.plan = cluster, plan_workers(cluster, requested, device, gpu_count() if counts_gpus else 0)
        self._driver_ports = choose_driver_ports(spark, cluster, self.plan, self._cluster_settings.ports)
        self.will_report = runs_tasks_here(spark) or self._preflight()
        if not cluster.executors and not cluster.dynamic_allocation and self._has_changed():
            self.prepare(is_retry)  # the check has waited for the first executor
        elif self.plan.prefers_gathering and self._is_out_of_reach:
            where = "this Spark Connect client" if is_connect(spark) else "the driver"
            self.forgo_gathering(f"the executors cannot connect to {where} (workerPorts), which would gather them")
        elif warning := describe_shortfall(cluster, self.plan, requested, device):
            logger.warning("%s", warning)

    @property
    def have_several_gpus(self) -> bool:
        """Whether the workers of one executor may have different GPUs."""
        return self.plan.workers > 1 if self._cluster.is_local else self._cluster.executor_gpus > 1

    def plan_sizing(self) -> Sizing | None:
        """Return the sizing for the executors that there are now, if the workers are to be gathered."""
        if not self.plan.prefers_gathering or self._is_out_of_reach:
            return None
        requested, timeout = self._cluster_settings.num_workers, self._cluster_settings.worker_timeout
        return plan_sizing(describe_cluster(self._spark), requested, self._settings.device, timeout)

    def forgo_gathering(self, obstacle: str) -> None:
        """Warn that the workers cannot be gathered, or raise if numWorkers needs that."""
        logger.warning("%s", explain_ungathered(self._cluster, self._cluster_settings.num_workers, obstacle))

    def place(self) -> Placement:
        """Return the workers that are to get the rows of a hand-off, during which executors may have come and gone."""
        if not self._cluster.dynamic_allocation and self._has_changed():
            self.prepare(is_retry=True)
        seconds = start_seconds(self._cluster_settings.worker_timeout)
        return Placement(self.plan.workers, self._count, seconds, self.plan_sizing())

    def has_shrunk(self) -> bool:
        """Return whether the cluster has fewer task slots than the plan was made for."""
        return self._has_changed() and describe_cluster(self._spark).slots < self._cluster.slots

    def run_on_each(self, task: Task, receiver: ReportReceiver | None = None) -> None:
        """Run as many short tasks as there are executors. Spark spreads them over those."""
        stage = StageResources(1).stage(self._spark.range(self._count, numPartitions=self._count), task)
        # One executor may have reported while another is still starting Python.
        timeout = start_seconds(self._cluster_settings.worker_timeout)
        outcome.raise_failure(collect(SupervisedStage(stage, receiver or ReportReceiver(), timeout, True)))

    def open_receiver(self) -> AbstractContextManager[ReportReceiver]:
        """Open the receiver of the workers' reports, or an idle one if they cannot reach the driver."""
        if self._is_out_of_reach:
            return nullcontext(ReportReceiver())
        return open_receiver(*find_driver_addresses(self._spark), self._driver_ports, self._encrypts)

    @property
    def _count(self) -> int:
        return max(self._cluster.executors, 1)

    def _has_changed(self) -> bool:
        cluster = self._cluster
        return not (cluster.is_local or is_connect(self._spark)) and describe_cluster(self._spark) != cluster

    def _preflight(self) -> bool:
        """Check the executors, and return whether every one of them reached the driver."""
        folder = self._checkpoint_dir.folder_for_workers if self._checkpoint_dir else None
        with self.open_receiver() as receiver:
            check = Preflight(self._settings, folder, Reporter(), self._cluster.is_local)
            with attach_secrets(self._spark, check, reporter=receiver.reporter) as task:
                self.run_on_each(task, receiver)
        # Workers would wait for a blocked port, and behind NAT a client's address may be another machine's to them.
        self._is_out_of_reach = not receiver.received
        return len(receiver.checked_tasks) == self._count


def await_executors(spark: SparkSession, workers: int | None, device: str, timeout: float, is_retry: bool) -> Cluster:
    """Return the cluster's state, after waiting for those executors of a cluster of fixed size that are still starting.

    Executors that the settings ask for get `timeout` seconds from the application's start. So does, from now, what a
    retry cannot do without. Otherwise it waits only soon after the start or an executor's loss.
    """
    cluster = describe_cluster(spark)
    if is_connect(spark) or cluster.is_local or cluster.dynamic_allocation:
        return cluster
    settled = find_last_disruption(spark) + _START_UP_SECONDS
    for_all = max(settled, spark.sparkContext.startTime / 1000 + timeout)
    for_enough = max(for_all if cluster.expected_executors else settled, time.time() + timeout * is_retry)
    if (missing := cluster.count_missing_executors(workers, device)) and time.time() < for_all:
        logger.warning("Waiting up to %.0f s for %d more executor(s).", for_all - time.time(), missing)
    is_growing = workers is None and not cluster.expected_executors
    while (
        (cluster.count_most_workers(device) < (workers or 1) and time.time() < for_enough)
        or (cluster.count_missing_executors(workers, device) and time.time() < for_all)
        or (is_growing and time.time() < settled)
    ):
        time.sleep(_POLL_SECONDS)
        earlier, cluster = cluster, describe_cluster(spark)
        is_growing = is_growing and (cluster != earlier or not cluster.slots)
    return cluster
