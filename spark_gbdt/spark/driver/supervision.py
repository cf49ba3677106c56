"""Runs a Spark stage under supervision, so that it returns its rows, raises the first cause, or times out."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, Row

from spark_gbdt.errors import WorkerError, WorkerLost
from spark_gbdt.spark.channel.receiver import ReportReceiver
from spark_gbdt.spark.compat.api_changes import Stage
from spark_gbdt.spark.driver.queries import ClassicQuery, ConnectQuery
from spark_gbdt.spark.executor.rendezvous import start_seconds
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, is_connect

ENDING_SECONDS = 10  # Spark kills the Python process of a cancelled task within about 4
MEMORY_ADVICE = "If it ran out of memory, raise spark.executor.memoryOverhead or numWorkers."
_STEP_SECONDS = 0.25
_PYTHON_ERROR = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+([\w.]+)(?:: (.*))?")
_TASK = re.compile(r"ResultTask\(\d+, (?P<rank>\d+)\)|Task (?P<alone>\d+) in stage \S+ failed (?P<times>\d+) times")
_KNOWN_CAUSE = re.compile(r"Python worker exited unexpectedly|ExecutorLostFailure.*")
_NO_PYTHON = re.compile(r"Error from python worker:\n\s*(.+)")
_ANY_CAUSE = re.compile(r"[\w.]+(?:Exception|Error): .*")
_MAX_CAUSE_LENGTH = 300

Query = ClassicQuery | ConnectQuery


@dataclass(frozen=True)
class SupervisedStage:
    """A stage to run, with the receiver of its heartbeats and the seconds for which its workers may be silent."""

    stage: Stage
    receiver: ReportReceiver
    timeout: float
    will_report: bool  # whether the tasks are known to reach the receiver, or else to be brief
    follows_shuffle: bool = False  # if so, the user's jobs run first, and may be silent for any time
    show: Callable[[], None] = lambda: None  # called on the caller's thread, where it cannot delay heartbeats
    has_shrunk: Callable[[], bool] = lambda: False  # whether the cluster has lost executors that the stage needs


def collect(supervised: SupervisedStage) -> list[Row]:
    """Run the stage and return its rows. Any exception, including Ctrl-C, also cancels its tasks."""
    with running(supervised) as query:
        _watch(supervised, query)
        return query.rows.result()


@contextmanager
def running(supervised: SupervisedStage) -> Iterator[Query]:
    """Start the stage. An exception in the block cancels it, and one of Spark's is replaced by its cause."""
    query = start_query(supervised.stage.frame, supervised.stage.collect)
    try:
        yield query
    except BaseException as error:
        query.end(ENDING_SECONDS)
        if not isinstance(error, SPARK_ERRORS):
            raise
        # Errors of the user's steps arise before the shuffle, and pass through as Spark raised them.
        is_ours = supervised.receiver.received or not supervised.follows_shuffle or query.failed_in_a_worker(str(error))
        if is_ours and (failure := _parse_task_failure(str(error))):
            raise failure from None
        raise


def run_cancellably(frame: DataFrame, action: Callable[[], Any]) -> Any:
    """Run an action that computes the user's steps, with no deadline. Ctrl-C cancels its tasks."""
    query = start_query(frame, action)
    try:
        while wait([query.rows], _STEP_SECONDS).not_done:  # a notebook's interrupt does not end a wait
            pass
        return query.rows.result()
    except BaseException:
        query.end(ENDING_SECONDS)
        raise


def start_query(frame: DataFrame, action: Callable[[], Any]) -> Query:
    """Start an action on a frame in the background."""
    return ConnectQuery(frame, action) if is_connect(frame.sparkSession) else ClassicQuery(frame, action)


class StartWatch:
    """Watches a stage of which no task has reported yet."""

    def __init__(self, supervised: SupervisedStage, query: Query) -> None:
        self._supervised, self._query = supervised, query
        self._silent = self._unstarted = 0.0

    def check(self, step: float) -> None:
        """Count `step` more seconds, and raise if the tasks are overdue."""
        patience = start_seconds(self._supervised.timeout)
        self._silent += step * (self._supervised.will_report and self._query.is_running())
        self._unstarted = self._unstarted + step if self._query.cannot_start() else 0
        if self._silent > patience:
            raise WorkerLost(f"A worker did not start Python in {patience:g} s (workerTimeout).")
        if self._unstarted and self._supervised.has_shrunk():
            raise WorkerLost("An executor was lost before the workers had started.")
        if self._unstarted > patience:
            raise WorkerError(
                f"Spark has started no worker in {patience:g} s (workerTimeout), and runs no other task. "
                "Check that the application has executors, with the cores and GPUs that a task asks for."
            )


def _watch(supervised: SupervisedStage, query: Query) -> None:
    """Wait for the stage to end, and raise if its workers go silent or cannot start.

    Workers monitor each other, so a heartbeat from any one is enough. Time is counted in polling steps, not by the
    clock, in case the driver itself is paused.
    """
    step, patience = min(supervised.timeout / 4, _STEP_SECONDS), start_seconds(supervised.timeout)
    received, silent, unstarted, start = 0, 0.0, 0.0, StartWatch(supervised, query)
    while wait([query.rows], step).not_done:
        if supervised.receiver.received:
            supervised.show()
            # Spark's retry of a single worker may have to wait for a slot.
            is_quiet, received = supervised.receiver.received == received, supervised.receiver.received
            silent = silent + step if is_quiet and query.is_running() else 0
            if silent > supervised.timeout:
                raise WorkerLost(f"No worker gave a sign of life for {supervised.timeout:g} s (workerTimeout).")
            unstarted = unstarted + step if is_quiet and not silent and query.is_stranded() else 0
            if unstarted > patience:
                raise WorkerLost(
                    f"A worker was lost, and Spark has not started it again in {patience:g} s (workerTimeout)."
                )
        elif not supervised.follows_shuffle or query.is_past_shuffle():
            start.check(step)


def _parse_task_failure(report: str) -> WorkerError | None:
    """Extract the cause from Spark's error text, which is mostly stack traces.

    Return None if no task failed, as when a job is cancelled.
    """
    if python_errors := _PYTHON_ERROR.findall(report):
        error_type, message = python_errors[-1]
        if error_type.endswith(WorkerLost.__name__):
            return WorkerLost(message)
        # A worker returns its other errors as rows, so this one arose before its function started.
        return WorkerError(f"An executor cannot load the fit: {error_type}: {message}")
    _, aborted, reason = report.partition("Job aborted due to stage failure:")
    if not aborted:
        return None
    if start := _NO_PYTHON.search(reason):
        return WorkerError(f"Python does not start on an executor: {start[1][:_MAX_CAUSE_LENGTH]}")
    task, cause = _TASK.search(reason), _KNOWN_CAUSE.search(reason) or _ANY_CAUSE.search(reason.partition("\n\tat ")[0])
    who = f"Rank {task['rank'] or task['alone']}" if task else "A worker"
    text = (cause[0] if cause else reason.strip().partition("\n")[0])[:_MAX_CAUSE_LENGTH].rstrip(". ")
    if "maxResultSize" in reason:
        return WorkerError(f"The model is too large for the driver: {text}. Raise spark.driver.maxResultSize.")
    if task and int(task["times"] or 1) > 1:  # on a cluster, Spark itself retries a single worker
        return WorkerError(f"{who} was lost {task['times']} times (spark.task.maxFailures): {text}. {MEMORY_ADVICE}")
    return WorkerLost(f"{who} was lost: {text}. {MEMORY_ADVICE}")
