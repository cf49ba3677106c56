"""Decides how many executors a gathering asks for, when it has waited enough, and which tasks become workers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from spark_gbdt.spark.channel.arrivals import Arrival, Seat
from spark_gbdt.spark.driver.cluster import Cluster

BYTES_PER_CORE = 128 << 20  # as Spark gives to a task of a scan
BYTES_PER_GPU = 4 << 30
SMALLEST_BYTES_PER_CORE = 1 << 20  # with less, an executor adds more traffic than it takes work
_MAX_NEW_EXECUTORS = 64  # every worker has a connection to every other
_NEW_EXECUTOR_SECONDS = 30
_BUSY_SLOT_SECONDS = 3
_SETTLING_SECONDS = 0.2  # a larger executor has further tasks on their way


@dataclass(frozen=True)
class Demand:
    """The tasks of a gathering, and the workers that it hopes to make of them."""

    tasks: int
    workers: int
    needed: int  # the workers that are worth waiting for while Spark starts executors
    slots_each: int  # the tasks that fill a worker's executor or GPU
    cores_per_slot: float
    patience: float  # the seconds to wait for the next needed worker

    def is_met(self, slots: Sequence[int], idle_seconds: float, are_more_starting: Callable[[], bool]) -> bool:
        """Return whether to start, given the tasks at each place and the seconds since the last of them came.

        A task that has its slot but must first start Python is waited for as long as a needed worker.
        """
        if not slots or sum(slots) >= self.tasks:
            return bool(slots)
        if sum(count >= self.slots_each for count in slots) >= self.workers:
            return idle_seconds >= _SETTLING_SECONDS
        if idle_seconds >= self.patience:
            return True
        return len(slots) >= self.needed and idle_seconds >= _BUSY_SLOT_SECONDS and not are_more_starting()

    def assign_seats(self, places: Mapping[str, Sequence[Arrival]]) -> dict[Arrival, Seat]:
        """Make a worker of the first task at each of the fullest places, with the cores of all tasks there."""
        chosen = sorted(places.values(), key=len, reverse=True)[: self.workers]
        return {
            tasks[0]: Seat(rank, len(chosen), max(1, int(len(tasks) * self.cores_per_slot)))
            for rank, tasks in enumerate(chosen)
        }


@dataclass(frozen=True)
class Sizing:
    """The rule by which an input's size gives a `Demand`. The Java class `HandOff` repeats `count_tasks`."""

    slots: int  # of one executor
    cores: int  # of one executor
    workers_each: int
    fewest: int  # executors. Spark spreads tasks over all that there are, so fewer tasks would fill none
    most: int
    bytes_each: int  # of input, for each executor
    requested: int | None
    timeout: float

    def count_tasks(self, input_bytes: int) -> int:
        """Return the tasks of the stage. Dynamic allocation starts the executors that they need."""
        return self.slots * max(self.fewest, min(self.most, math.ceil(input_bytes / self.bytes_each)))

    def make_demand(self, input_bytes: int, tasks: int) -> Demand:
        """Return the demand of a stage of `tasks`. It also takes executors that are not needed, if they are there."""
        needed = max(1, min(self.most, math.ceil(input_bytes / self.bytes_each)))
        useful = math.ceil(input_bytes / (SMALLEST_BYTES_PER_CORE * self.cores))
        executors = tasks // self.slots
        workers = min(self.requested or max(needed, useful) * self.workers_each, executors * self.workers_each)
        return Demand(
            tasks,
            workers,
            needed=workers if self.requested else min(workers, needed * self.workers_each),
            slots_each=max(1, self.slots // self.workers_each),
            cores_per_slot=self.cores / self.slots,
            patience=self.timeout if self.requested else min(self.timeout, _NEW_EXECUTOR_SECONDS),
        )


def plan_sizing(cluster: Cluster, requested: int | None, device: str, timeout: float) -> Sizing:
    """Return the sizing of a fit. `requested` is numWorkers, if that is set, and `timeout` is workerTimeout."""
    cores = max(cluster.executor_cores, math.ceil(cluster.task_cpus))
    slots, workers_each, bytes_each = int(cores / cluster.task_cpus), 1, cores * BYTES_PER_CORE
    if cluster.task_gpus:
        slots = max(1, min(slots, int(cluster.executor_gpus / cluster.task_gpus)))
    if cluster.uses_gpus(device):
        workers_each = max(1, min(math.ceil(slots * min(cluster.task_gpus, 1)), cluster.executor_gpus))
        bytes_each = workers_each * BYTES_PER_GPU
    present = max(1, math.ceil(cluster.slots / slots))
    limit = cluster.max_executors if cluster.dynamic_allocation else present
    most = min(limit, math.ceil(requested / workers_each) if requested else max(present, _MAX_NEW_EXECUTORS))
    fewest = max(present, most if requested else 1)
    return Sizing(slots, cores, workers_each, fewest, most, bytes_each, requested, timeout)
