"""Finds a task's rank, and exchanges the workers' addresses: in one barrier `allGather`, or through the driver."""

import ipaddress
import json
import os
import socket
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from pyspark import BarrierTaskContext, TaskContext

from spark_gbdt.collective.background import in_background
from spark_gbdt.collective.sockets import find_source_address, listen
from spark_gbdt.errors import WorkerError, WorkerLost
from spark_gbdt.spark.channel.arrivals import Seat
from spark_gbdt.spark.channel.worker_link import DriverLink

_MIN_START_SECONDS = 30


def start_seconds(timeout: float) -> float:
    """Return how long to wait for a worker to start.

    That is at least 30 s, since a Python process sends no heartbeat until it has imported its libraries.
    """
    return min(max(timeout, _MIN_START_SECONDS), threading.TIMEOUT_MAX)


class Rendezvous(ABC):
    """A worker's rank, the number of workers, the cores that Spark keeps for it, and the workers' one exchange."""

    def __init__(self, seat: Seat, timeout: float, seen_host: str | None = None) -> None:
        self.rank, self.size, self.cores = seat.rank, seat.size, seat.threads
        self._has_met, self._seconds, self._seen_host = False, start_seconds(timeout), seen_host

    def find_host(self, driver_host: str) -> str:
        """Return the address at which the other workers reach this one, unless workerHost says otherwise.

        Behind NAT or a proxy, the address that Spark's driver sees is not the executor's own.
        """
        for name in ("SPARK_LOCAL_IP", "SPARK_EXECUTOR_POD_IP"):
            if os.environ.get(name, "") not in ("", "0.0.0.0", "::"):
                return os.environ[name]
        if self._seen_host and _is_own_interface(self._seen_host):
            return self._seen_host
        with suppress(OSError):
            return find_source_address(driver_host)
        return self._seen_host or socket.gethostname()

    def exchange(self, message: str) -> list[str]:
        """Send a message to all workers, and return everyone's by rank. Raise if one of them has withdrawn."""
        messages = self._meet(message)
        if None in messages:
            raise WorkerError(f"Worker {messages.index(None)} failed before the workers had connected.")
        return messages

    def withdraw(self) -> None:
        """Release the peers of a failed worker, which would wait for it in `exchange`."""
        if self.size > 1 and not self._has_met:
            self._meet(None)

    def _meet(self, message: str | None) -> list:
        self._has_met = True
        try:  # Spark's deadline is a year
            return in_background(lambda: self._all_gather(json.dumps(message))).result(self._seconds)
        except TimeoutError:
            raise WorkerLost(
                f"Rank {self.rank} waited {self._seconds:g} s (workerTimeout) for the other workers to start."
            ) from None

    @abstractmethod
    def _all_gather(self, text: str) -> list:
        """Return the values of all workers' JSON texts, by rank."""


class StageRendezvous(Rendezvous):
    """Every task of the stage is a worker. If there are several, it is a barrier stage."""

    def __init__(self, task: TaskContext, timeout: float) -> None:
        self._barrier = task if isinstance(task, BarrierTaskContext) else None
        # Spark may run fewer tasks than were asked for, when it can prove that there are few rows.
        addresses = [info.address for info in self._barrier.getTaskInfos()] if self._barrier else ["localhost:0"]
        seat = Seat(task.partitionId(), len(addresses), task.cpus())
        super().__init__(seat, timeout, addresses[seat.rank].rpartition(":")[0].strip("[]"))

    def _all_gather(self, text: str) -> list:
        assert self._barrier is not None
        return [json.loads(gathered) for gathered in self._barrier.allGather(text)]


class DriverRendezvous(Rendezvous):
    """The driver has chosen the workers among the tasks that joined its gathering."""

    def __init__(self, seat: Seat, link: DriverLink, timeout: float) -> None:
        super().__init__(seat, timeout)
        self._link = link

    def _all_gather(self, text: str) -> list:
        try:
            return list(json.loads(self._link.request({"kind": "exchange"}, text.encode()).result()))
        except ConnectionError as error:
            raise WorkerLost(f"Rank {self.rank} cannot meet the other workers: {error}.") from None


def join_gathering(task: TaskContext, device: str, link: DriverLink) -> Seat | None:
    """Report to the driver, and wait for a seat. Return None once the fit has no use for this task or its slot."""
    gpu = None if device == "cpu" else task.resources().get("gpu")
    # The scratch folders of each executor have a random name. Python is not told the executor's id.
    place = [socket.gethostname(), os.environ.get("SPARK_LOCAL_DIRS"), gpu and gpu.addresses]
    try:
        seat = link.request({"kind": "join", "partition": task.partitionId(), "place": json.dumps(place)}).result()
    except ConnectionError:  # the fit has ended, or goes on without this executor
        return None
    return Seat(**json.loads(seat)) if seat else None


def _is_own_interface(host: str) -> bool:
    try:
        with listen(host) as listener:
            return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    except OSError:
        return False
