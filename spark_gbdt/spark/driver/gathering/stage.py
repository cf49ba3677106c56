"""Runs the stage of a gathering: waits for its tasks, seats the workers, and watches them until they finish.

The workers' rows come over their streams. A task's own result would not do, since Spark keeps that of whichever
attempt ends first.
"""

import json
import logging
from concurrent.futures import wait
from dataclasses import asdict

from spark_gbdt.errors import WorkerLost
from spark_gbdt.spark.channel.arrivals import Arrival
from spark_gbdt.spark.driver.gathering.demand import Demand
from spark_gbdt.spark.driver.supervision import (
    ENDING_SECONDS,
    MEMORY_ADVICE,
    Query,
    StartWatch,
    SupervisedStage,
    running,
)
from spark_gbdt.spark.executor.rendezvous import start_seconds

logger = logging.getLogger("spark_gbdt")

_STEP_SECONDS = 0.05
_CANCEL_SECONDS = 0.5  # in which a job that the user has cancelled says so, after its workers have gone
_LEAVING_SECONDS = 2  # tasks that end by themselves leave their Python processes for the next stage


def gather(supervised: SupervisedStage, demand: Demand) -> list[tuple[str, bytes]]:
    """Run the stage and return the workers' rows. Any exception, including Ctrl-C, also cancels its tasks."""
    with running(supervised) as query:
        gathering = _Gathering(supervised, query, demand)
        try:
            gathering.seat_workers()
            rows = gathering.watch_workers()
        except WorkerLost:
            if wait([query.rows], _CANCEL_SECONDS).done:
                query.rows.result()
            raise
        gathering.release_slots()
        return rows


class _Gathering:
    """The driver's state for one stage. Time is counted in polling steps, in case the driver itself is paused."""

    def __init__(self, supervised: SupervisedStage, query: Query, demand: Demand) -> None:
        self._supervised, self._query, self._demand = supervised, query, demand
        self._arrivals = supervised.receiver.arrivals
        self._workers: list[Arrival] = []
        self._held: set[int] = set()  # the partitions of the workers, and of the tasks that keep cores for them
        self._dismissed: set[Arrival] = set()

    def seat_workers(self) -> None:
        """Wait until the demand is met or overdue, and tell the chosen tasks their seats."""
        start, count, idle, waited = StartWatch(self._supervised, self._query), 0, 0.0, 0.0
        deadline = start_seconds(self._supervised.timeout)
        while True:
            places = self._group_by_place()
            slots = [len(tasks) for tasks in places.values()]
            idle, count = idle + _STEP_SECONDS if sum(slots) == count else 0, sum(slots)
            waited = waited + _STEP_SECONDS if places else 0
            if self._demand.is_met(slots, idle, self._are_more_starting) or waited > deadline:
                break
            if not places:
                start.check(_STEP_SECONDS)
            if wait([self._query.rows], _STEP_SECONDS).done:
                raise WorkerLost("No task of the fit reached the driver (workerPorts).")
        seats = self._demand.assign_seats(places)
        if len(seats) < self._demand.needed:
            logger.warning(
                "Training on %d of the %d workers that the fit asked for, because Spark had no executors for the "
                "others after %.0f s. The model is the same.",
                *(len(seats), self._demand.needed, waited),
            )
        logger.info("Training on %d worker(s).", len(seats))
        self._workers = list(seats)
        self._held = {task.partition for worker in seats for task in places[worker.place]}
        for worker, seat in seats.items():
            worker.answer(json.dumps(asdict(seat)).encode())

    def watch_workers(self) -> list[tuple[str, bytes]]:
        """Pass on the workers' addresses, and return their rows once all have finished. Raise if one is lost."""
        workers, timeout, have_met = self._workers, self._supervised.timeout, False
        signs, silent = [0] * len(workers), [0.0] * len(workers)
        while True:
            has_ended = bool(wait([self._query.rows], _STEP_SECONDS).done)
            self._dismiss_others()
            if not have_met and (have_met := all(worker.endpoint for worker in workers)):
                endpoints = b"[%b]" % b",".join(worker.endpoint or b"" for worker in workers)
                for worker in workers:
                    worker.answer(endpoints)
            self._supervised.show()
            for rank, worker in enumerate(workers):
                silent[rank] = silent[rank] + _STEP_SECONDS if worker.signs == signs[rank] else 0
                signs[rank] = worker.signs
                _check_worker(worker, rank, has_ended, timeout if silent[rank] > timeout else None)
            if all(worker.has_finished and not worker.loss for worker in workers):
                return [row for worker in workers for row in worker.rows]

    def release_slots(self) -> None:
        """Dismiss all tasks, and cancel those that do not end at once, such as those that never got an executor."""
        self._held = set()
        for _ in range(round(_LEAVING_SECONDS / _STEP_SECONDS)):
            self._dismiss_others()
            if wait([self._query.rows], _STEP_SECONDS).done:
                return
        self._query.end(ENDING_SECONDS)

    def _are_more_starting(self) -> bool:
        return self._query.count_running() > sum(task.is_connected for task in self._arrivals[:])

    def _group_by_place(self) -> dict[str, list[Arrival]]:
        """Return the tasks that are waiting. Of several attempts at one partition, only the first counts."""
        first: dict[int, Arrival] = {}
        for task in self._arrivals[:]:
            if task.is_connected:
                first.setdefault(task.partition, task)
        places: dict[str, list[Arrival]] = {}
        for task in first.values():
            places.setdefault(task.place, []).append(task)
        return places

    def _dismiss_others(self) -> None:
        """Send away the tasks that the fit has no use for.

        A speculative copy of a task that it does use has to wait, since Spark kills the original when the copy ends.
        """
        for task in self._arrivals[:]:
            if task.partition not in self._held and task not in self._dismissed and task not in self._workers:
                self._dismissed.add(task)
                task.answer(b"")


def _check_worker(worker: Arrival, rank: int, has_stage_ended: bool, silent_seconds: float | None) -> None:
    is_gone = has_stage_ended or not worker.is_connected  # read first, since a worker finishes before it goes
    if worker.loss:
        raise WorkerLost(worker.loss)
    if worker.has_finished:
        return
    if is_gone:
        raise WorkerLost(f"Rank {rank} was lost, or its executor or its connection to the driver. {MEMORY_ADVICE}")
    if silent_seconds:
        raise WorkerLost(f"Rank {rank} gave no sign of life for {silent_seconds:g} s (workerTimeout).")
