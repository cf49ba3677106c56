"""The driver's side of a fit: a stage of workers, which read the files themselves or get their rows from Spark."""

import logging
import secrets
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, types

from spark_gbdt.backends.devices import gpu_count
from spark_gbdt.collective.sockets import ANY_PORT, Certificate
from spark_gbdt.errors import DataError, GBDTError, UnsupportedScan, WorkerError, WorkerLost
from spark_gbdt.io.filesystems import Opener
from spark_gbdt.model.booster import Booster
from spark_gbdt.params.settings import ClusterSettings
from spark_gbdt.parquet.reader import Scan
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.channel.receiver import ReportReceiver, open_receiver
from spark_gbdt.spark.channel.worker_link import Reporter
from spark_gbdt.spark.driver.callbacks import CallbackDispatcher, CallbackFailed
from spark_gbdt.spark.driver.cluster import (
    Cluster,
    describe_cluster,
    find_driver_addresses,
    find_encryption,
    has_changed,
    is_local,
    runs_tasks_here,
    task_gpus,
)
from spark_gbdt.spark.driver.hand_off import Placement, hand_off
from spark_gbdt.spark.driver.preflight import Preflight
from spark_gbdt.spark.driver.resources import StageResources, choose_driver_ports, plan_workers
from spark_gbdt.spark.driver.supervision import SupervisedStage, collect
from spark_gbdt.spark.driver.warm_up import warm_workers
from spark_gbdt.spark.executor.rendezvous import start_seconds
from spark_gbdt.spark.executor.task_devices import check_device
from spark_gbdt.spark.executor.train_task import Worker, split_off_credentials
from spark_gbdt.spark.executor.warm_task import WarmUp
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line
from spark_gbdt.spark.runtime.shipping import attach_secrets, count_free_bytes
from spark_gbdt.spark.scan.planning import plan_scan
from spark_gbdt.spark.schema.columns import select_fields
from spark_gbdt.spark.storage.checkpoints import CheckpointDir, Task
from spark_gbdt.training.progress.callbacks import Callback, Callbacks
from spark_gbdt.training.progress.display import show_progress
from spark_gbdt.training.resolve import FitConfig
from spark_gbdt.training.result import FitResult

logger = logging.getLogger("spark_gbdt")

_OBSTACLES: tuple[type[Exception], ...] = (GBDTError, *SPARK_ERRORS)


@dataclass(frozen=True)
class FitRequest:
    """One fit as an estimator's Params describe it, checked against the input's columns."""

    fields: list[types.StructField]  # the columns that the config's roles name
    config: FitConfig
    cluster_settings: ClusterSettings
    initial: Booster | None
    callbacks: Sequence[Callback] = ()
    index: int | None = None  # the fit's index in a parameter grid
    prefix: str = ""  # names the grid point at the start of errors and warnings


def train_on_cluster(dataset: DataFrame, fits: Sequence[FitRequest]) -> list[FitResult]:
    """Train one fit, or several that can share their rows, in one stage, and try again if a worker is lost.

    The fits have the same fields, cluster settings, initial model and `grid.rows_key`.
    """
    training, cluster_settings = _Training(dataset, fits), fits[0].cluster_settings
    failures: list[str] = []
    while True:
        try:
            results = training.attempt(failures[0] if failures else None)
        except CallbackFailed as failure:
            error = failure.error
            break
        except WorkerLost as loss:
            failures.append(str(loss))
            if len(failures) > cluster_settings.max_retries:
                raise WorkerError(_describe_failures(failures)) from None
            logger.warning("%s Trying again (%d of %d).", loss, len(failures), cluster_settings.max_retries)
        else:
            training.log_warnings((fit, text) for fit, result in enumerate(results) for text in result.summary.warnings)
            results = training.delete_checkpoints(results, was_retried=bool(failures))
            return [result.with_summary(attempts=len(failures) + 1) for result in results]
    raise error  # outside the handler, so that its traceback is the callback's alone


def _describe_failures(losses: list[str]) -> str:
    if len(losses) == 1:
        return losses[0]
    return f"{losses[0]}\nAll {len(losses)} attempts lost a worker (maxRetries). The last: {losses[-1]}"


class _Training:
    """The driver's state for one stage of fits, which lasts through all attempts."""

    def __init__(self, dataset: DataFrame, fits: Sequence[FitRequest]) -> None:
        fields, settings, cluster_settings = fits[0].fields, fits[0].config.settings, fits[0].cluster_settings
        # mapInArrow fails on a name with a dot, so the workers put the names back.
        self._frame = select_fields(dataset, fields).toDF(*(f"column_{index}" for index in range(len(fields))))
        if self._frame.isStreaming:
            raise DataError(
                "A streaming DataFrame cannot be trained on. Fit on a static one; the model can score streams."
            )
        self._spark, self._fits = dataset.sparkSession, fits
        self._settings, self._cluster_settings = settings, cluster_settings
        local, self._runs_here = is_local(self._spark), runs_tasks_here(self._spark)
        self._is_out_of_reach, self._encryption = False, find_encryption(self._spark)
        check_device(settings.device, local, task_gpus(self._spark), self._runs_here)
        self._checkpoint_dir = CheckpointDir(self._spark, settings.checkpoint_dir) if settings.checkpoint_dir else None
        self._cluster, self._driver_ports = Cluster(local), ANY_PORT
        self._logged_warnings: set[tuple[int, str]] = set()
        self._callbacks = [Callbacks(fit.callbacks, fit.config.rounds, fit.index) for fit in fits]
        names, configs = [field.name for field in fields], [fit.config for fit in fits]
        self._worker = Worker(
            names, configs, settings.device, cluster_settings, local, fits[0].initial, self._encryption.spill_files
        )

    def attempt(self, first_loss: str | None) -> list[FitResult]:
        """Run the fits once, reading the files directly if possible. `first_loss` is the first failure, on a retry.

        The resources are planned again each time, since the cluster may have lost an executor.
        """
        try:
            plan, will_report = self._plan_resources(self._cluster_settings.worker_timeout if first_loss else 0)
        except _OBSTACLES as error:
            if first_loss is None or isinstance(error, WorkerLost):
                raise
            raise WorkerError(f"{first_loss}\nThe fit cannot be tried again: {first_line(error)}") from None

        if first_loss:
            self._frame = self._frame.select("*")  # a new query, since an adaptive plan remembers a failed stage
        choice = self._cluster_settings.direct_read
        if choice == "never":
            return self._run_on_hand_off(plan, will_report, "directRead is 'never'")
        try:
            return self._run_on_files(plan, will_report, plan_scan(self._frame))
        except UnsupportedScan as refusal:  # by the driver, or by a worker before any tree
            reason = str(refusal)
        if choice == "always":
            raise DataError(f"directRead is 'always', but {reason}. Set it to 'auto' to let Spark read such input.")
        return self._run_on_hand_off(plan, will_report, reason)

    def log_warnings(self, warnings: Iterable[tuple[int, str]]) -> None:
        """Log each warning of each fit once, whether it comes in a report or with the model."""
        for fit, text in warnings:
            if (fit, text) not in self._logged_warnings:
                self._logged_warnings.add((fit, text))
                logger.warning("%s%s", self._fits[fit].prefix, text)

    def delete_checkpoints(self, results: list[FitResult], was_retried: bool) -> list[FitResult]:
        """Delete the checkpoints that no fit is to keep, and add a failure of that to the summaries."""
        keys = [result.summary.checkpoint_key for result in results]
        kept = {key for key, fit in zip(keys, self._fits, strict=True) if fit.config.settings.keep_checkpoints}
        unwanted = {key for key in keys if key and key not in kept}
        if self._checkpoint_dir is None or not unwanted:
            return results
        warning = self._checkpoint_dir.delete_fits(unwanted, was_retried and not kept, self._run_on_executors)
        if not warning:
            return results
        return [result.with_summary(warnings=[*result.summary.warnings, warning]) for result in results]

    @property
    def _executors(self) -> int:
        return max(self._cluster.executors, 1)

    def _plan_resources(self, patience: float) -> tuple[StageResources, bool]:
        """Return the stage's resources, and whether its workers are known to reach the driver.

        `patience` is the seconds to wait for executors.
        """
        requested, device = self._cluster_settings.num_workers, self._settings.device
        cluster = describe_cluster(self._spark, requested, patience)
        counts_gpus = self._runs_here and device != "cpu" and requested is None
        plan = plan_workers(cluster, requested, device, gpu_count() if counts_gpus else 0)
        logger.info("Training on %d worker(s).", plan.workers)
        self._cluster = cluster
        self._driver_ports = choose_driver_ports(self._spark, cluster, plan, self._cluster_settings.ports)
        return plan, self._runs_here or self._preflight(cluster)

    def _preflight(self, cluster: Cluster) -> bool:
        """Check the executors, and return whether every one of them reached the driver."""
        folder = self._checkpoint_dir.folder_for_workers if self._checkpoint_dir else None
        with self._open_receiver() as receiver:
            check = Preflight(self._settings, folder, Reporter(), cluster.is_local)
            with attach_secrets(self._spark, check, reporter=receiver.reporter) as task:
                self._run_on_executors(task, receiver)
        # Workers would wait for a blocked port, and behind NAT a client's address may be another machine's to them.
        self._is_out_of_reach = not receiver.received
        return len(receiver.checked_tasks) == self._executors

    def _run_on_executors(self, task: Task, receiver: ReportReceiver | None = None) -> None:
        """Run as many short tasks as there are executors. Spark spreads them over those."""
        stage = StageResources(1).stage(self._spark.range(self._executors, numPartitions=self._executors), task)
        # One executor may have reported while another is still starting Python.
        timeout = start_seconds(self._cluster_settings.worker_timeout)
        outcome.raise_failure(collect(SupervisedStage(stage, receiver or ReportReceiver(), timeout, True)))

    def _run_on_files(self, plan: StageResources, will_report: bool, scan: Scan) -> list[FitResult]:
        """Train on workers that read the files of `scan` themselves."""
        scan, credentials = split_off_credentials(scan)
        if credentials and count_free_bytes(self._spark) < 0:
            raise UnsupportedScan(
                "spark.broadcast.UDFCompressionThreshold is so low that PySpark would write the keys for S3 to a file"
            )
        reason = f"the input is a plain scan of {len(scan.files):,} Parquet file(s)"
        logger.info("Reading the files directly, because %s.", reason)
        shards = self._spark.range(plan.workers, numPartitions=plan.workers)
        results = self._run(plan, will_report, shards, replace(self._worker, scan=scan), credentials)
        return [result.with_summary(read_way="direct", read_reason=reason) for result in results]

    def _run_on_hand_off(self, plan: StageResources, will_report: bool, reason: str) -> list[FitResult]:
        """Train on the rows that Spark computes. `reason` says why the workers do not read files."""
        logger.info("Reading through Spark, because %s.", reason)
        timeout = self._cluster_settings.worker_timeout
        if self._checkpoint_dir:  # so that a folder that nobody can write to is refused before any row is computed
            self._checkpoint_dir.choose_writer(will_report, self._run_on_executors)

        def place() -> Placement:
            nonlocal plan, will_report
            if has_changed(self._spark, self._cluster):
                plan, will_report = self._plan_resources(timeout)
            return Placement(plan.workers, self._executors, start_seconds(timeout))

        fit = self._fits[0]
        strings = [field.name for field in fit.fields if isinstance(field.dataType, types.StringType)]
        warm_up = WarmUp(fit.config, strings, self._worker.is_local, plan.local_threads)
        with (
            warm_workers(self._spark, plan, warm_up) as await_warm_up,
            hand_off(self._frame, self._worker.column_names, fit.config.roles, place) as rows,
        ):
            await_warm_up()
            if rows.shuffle_reason:
                logger.info("Shuffling the rows to the workers, because %s.", rows.shuffle_reason)
            worker = replace(self._worker, is_shuffled=rows.shuffle_reason is not None)
            results = self._run(plan, will_report, rows.shards, worker)
        way = {"hand_off_seconds": rows.seconds, "shuffle_reason": rows.shuffle_reason}
        return [result.with_summary(read_way="general", read_reason=reason, **way) for result in results]

    def _run(
        self,
        plan: StageResources,
        will_report: bool,
        shards: DataFrame,
        worker: Worker,
        credentials: Opener | None = None,
    ) -> list[FitResult]:
        """Launch a worker on each partition of `shards`, and return the results."""
        worker = replace(worker, uses_barrier=plan.workers > 1, local_threads=plan.local_threads)
        certificate = Certificate.generate() if self._encryption.between_workers and plan.workers > 1 else None
        keys = {"secret": secrets.token_bytes(32), "certificate": certificate, "credentials": credentials}
        try:
            with (
                show_progress([callbacks.rounds for callbacks in self._callbacks]) as display,
                self._open_receiver() as receiver,
            ):
                will_report = will_report and receiver.reporter.address is not None
                dispatcher = CallbackDispatcher(self._callbacks, display, receiver)
                if self._checkpoint_dir:
                    self._checkpoint_dir.choose_writer(will_report, self._run_on_executors)
                    worker = replace(worker, checkpoints=self._checkpoint_dir.grant_access(receiver))

                def show() -> None:
                    self.log_warnings(receiver.warnings)
                    dispatcher.show()

                with attach_secrets(self._spark, worker, reporter=receiver.reporter, **keys) as task:
                    stage, timeout = plan.stage(shards, task), self._cluster_settings.worker_timeout
                    rows = collect(SupervisedStage(stage, receiver, timeout, will_report, worker.is_shuffled, show))
                results = outcome.read_outcome(rows, receiver.models, lambda fit: self._fits[fit].prefix)
                dispatcher.finish(results)
        except WorkerLost as loss:
            if receiver.rounds.latest is None:
                raise WorkerLost(f"Before the first reported round: {loss}") from None
            fit, done = receiver.rounds.latest
            raise WorkerLost(f"{self._fits[fit].prefix}After round {done}: {loss}") from None
        summary = results[0].summary
        for name, why in dict.fromkeys(zip(summary.decoders or (), summary.decoder_reasons or (), strict=True)):
            logger.info("The decoder was %s: %s.", name, why)
        return [self._apply_callback_stop(fit, result) for fit, result in enumerate(results)]

    def _apply_callback_stop(self, fit: int, result: FitResult) -> FitResult:
        """Truncate the model to the round at which a callback stopped it.

        The stop request may have reached the workers late or never, so they may have trained further.
        """
        callbacks, request = self._callbacks[fit], self._fits[fit]
        result = result.stopped(callbacks.stop_round, callbacks.rounds, request.config.settings)
        if result.summary.resumed_rounds:
            logger.info("%sThe first %d rounds came from a checkpoint.", request.prefix, result.summary.resumed_rounds)
        return result

    def _open_receiver(self) -> AbstractContextManager[ReportReceiver]:
        """Open the receiver of the workers' reports, or an idle one if they cannot reach the driver."""
        if self._is_out_of_reach:
            return nullcontext(ReportReceiver())
        return open_receiver(*find_driver_addresses(self._spark), self._driver_ports, self._encryption.to_driver)
