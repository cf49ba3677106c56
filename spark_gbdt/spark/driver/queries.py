"""Runs a frame's query on a background thread, tells its state, and cancels it, in a classic or a Connect session."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from pyspark.sql import DataFrame

from spark_gbdt.collective.background import in_background
from spark_gbdt.spark.compat.api_changes import inherit_thread_state
from spark_gbdt.spark.driver.cluster import allocates_dynamically
from spark_gbdt.spark.runtime.session import SPARK_ERRORS

_POLL_SECONDS = 0.1
# These texts mark an error as a worker's. The user's steps end in a shuffle, so they are in no barrier stage, and their
# tasks pass no batch from Python to a client.
_SIGNS_OF_A_WORKER = ("barrier ResultStage", "spark_gbdt.errors.WorkerLost", "in make_importable")
_FRAMES_OF_A_WORKER = ("PythonArrowOutput", "ArrowConverters$ArrowBatch")


class ClassicQuery:
    """The Spark jobs of one query in a classic session.

    The query runs on a background thread, with the caller's job group, tags and scheduler pool.
    """

    def __init__(self, frame: DataFrame, action: Callable[[], Any]) -> None:
        self._frame, self._spark = frame, frame.sparkSession
        # Keep these now: `spark.stop()` removes them, and an AttributeError would hide that it has ended the fit.
        context = self._spark.sparkContext
        self._context, self._tracker = context._jsc.sc(), context.statusTracker()
        self._pool = self._context.taskScheduler().rootPool()
        self._tag = f"spark-gbdt-{uuid.uuid4().hex}"

        def run() -> Any:
            self._context.addJobTag(self._tag)
            try:
                return action()
            finally:
                self._context.removeJobTag(self._tag)

        self.rows: Future[Any] = in_background(inherit_thread_state(self._spark, run))

    def is_running(self) -> bool:
        """Return whether the last stage has running tasks."""
        return self.count_running() > 0

    def count_running(self) -> int:
        """Return the last stage's running tasks.

        This asks the scheduler, since the status tracker may lag by an executor's heartbeat.
        """
        stage = self._find_last_stage()
        info = None if stage is None else self._tracker.getStageInfo(stage)
        tasks = info and self._pool.getSchedulableByName(f"TaskSet_{stage}.{info.currentAttemptId}")
        return int(tasks.runningTasks()) if tasks else 0

    def is_past_shuffle(self) -> bool:
        """Return whether the query has reached its final stage. Only an adaptive plan shows that."""
        try:
            plan = self._frame._jdf.queryExecution().executedPlan()
        except SPARK_ERRORS:  # planning failed, which the query reports
            return False
        if plan.nodeName() != "AdaptiveSparkPlan":
            return False
        # From Spark 4.0 on, a plan is final only once its last stage has ended.
        return bool(plan.isFinalPlan() or plan.executedPlan().nodeName() == "ResultQueryStage")

    def failed_in_a_worker(self, report: str) -> bool:
        """Return whether the error came from a worker, and not from the user's steps before the shuffle."""
        return self.is_past_shuffle()

    def cannot_start(self) -> bool:
        """Return whether the stage has no reason to wait: no task is running, and no executor can be requested."""
        return not (self._pool.runningTasks() or allocates_dynamically(self._spark))

    def is_stranded(self) -> bool:
        """Return whether tasks are left and none can start. A large result on its way to Python does not count."""
        job = self._find_last_job()
        return job is not None and job.status == "RUNNING" and self.cannot_start()

    def end(self, seconds: float) -> None:
        """Cancel the jobs, and wait up to `seconds` for the tasks to free their cores and GPUs."""
        deadline = time.monotonic() + seconds
        wait([in_background(self._cancel)], seconds)
        with suppress(*SPARK_ERRORS):  # the JVM may be what failed
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _cancel(self) -> None:
        while not self.rows.done():  # the query may be between two jobs
            self._context.cancelJobsWithTag(self._tag)
            wait([self.rows], _POLL_SECONDS)

    def _find_last_job(self) -> Any:
        jobs = list(self._context.statusTracker().getJobIdsForTag(self._tag))
        return self._tracker.getJobInfo(max(jobs)) if jobs else None

    def _find_last_stage(self) -> int | None:
        job = self._find_last_job()
        return max(job.stageIds, default=None) if job else None


class ConnectQuery:
    """One query over Spark Connect, where only progress reports and error texts show its state."""

    def __init__(self, frame: DataFrame, action: Callable[[], Any]) -> None:
        self._spark = spark = frame.sparkSession
        self._tag = f"spark-gbdt-{uuid.uuid4().hex}"
        self._thread: threading.Thread | None = None
        self._tasks: int | None = None  # the number of running tasks, or None until the server has reported

        def run() -> Any:
            self._thread = threading.current_thread()
            spark.addTag(self._tag)  # the tag applies to this thread only
            spark.registerProgressHandler(self._record_progress)  # type: ignore[arg-type]
            try:
                return action()
            finally:
                with suppress(ValueError):  # the user may have cleared the handlers
                    spark.removeProgressHandler(self._record_progress)  # type: ignore[arg-type]

        self.rows: Future[Any] = in_background(inherit_thread_state(spark, run))

    def _record_progress(self, inflight_tasks: int, **_: Any) -> None:
        if threading.current_thread() is self._thread:  # a handler is called for all the session's queries
            self._tasks = inflight_tasks

    def is_running(self) -> bool:
        """Return False only if the server's last report showed no running task."""
        return self._tasks != 0

    def count_running(self) -> int:
        """Return the running tasks of the server's last report."""
        return self._tasks or 0

    def is_past_shuffle(self) -> bool:
        """Return False, since progress reports do not say which stage is the last."""
        return False

    def failed_in_a_worker(self, report: str) -> bool:
        """Return whether an error's text shows that it came from a worker, and not from the user's steps."""
        has_frames = all(frame in report for frame in _FRAMES_OF_A_WORKER)
        return has_frames or any(sign in report for sign in _SIGNS_OF_A_WORKER)

    def cannot_start(self) -> bool:
        """Return False, since a client cannot see other jobs that the stage may be waiting behind."""
        return False

    def is_stranded(self) -> bool:
        """Return False, since a client cannot tell whether tasks are left that cannot start."""
        return False

    def end(self, seconds: float) -> None:
        """Interrupt the query, and wait up to `seconds` for the server to end it. Its tasks end a moment later."""
        deadline = time.monotonic() + seconds

        def interrupt() -> None:
            while not self.rows.done() and time.monotonic() < deadline:  # the query may not have arrived yet
                self._spark.interruptTag(self._tag)
                wait([self.rows], _POLL_SECONDS)

        wait([in_background(interrupt)], seconds)
