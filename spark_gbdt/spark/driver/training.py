"""The driver's side of a fit: a stage of workers, which read the files themselves or get their rows from Spark."""

import itertools
import logging
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from pyspark.sql import DataFrame, SparkSession, types

from spark_gbdt.collective.base import NCCL_ADVICE
from spark_gbdt.collective.sockets import Certificate
from spark_gbdt.errors import DataError, GBDTError, SettingError, UnsupportedScan, WorkerError, WorkerLost
from spark_gbdt.io.filesystems import Opener
from spark_gbdt.model.booster import Booster
from spark_gbdt.params.settings import ClusterSettings
from spark_gbdt.parquet.reader import Scan
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.driver.callbacks import CallbackDispatcher, CallbackFailed
from spark_gbdt.spark.driver.cluster import (
    describe_idle_limit,
    find_encryption,
    find_idle_limit,
    is_local,
    runs_tasks_here,
    task_gpus,
)
from spark_gbdt.spark.driver.executors import Executors
from spark_gbdt.spark.driver.gathering.demand import Demand
from spark_gbdt.spark.driver.gathering.stage import gather
from spark_gbdt.spark.driver.hand_off import hand_off
from spark_gbdt.spark.driver.resources import StageResources
from spark_gbdt.spark.driver.supervision import SupervisedStage, collect
from spark_gbdt.spark.driver.warm_up import warm_workers
from spark_gbdt.spark.executor.container import find_container
from spark_gbdt.spark.executor.task_devices import check_device
from spark_gbdt.spark.executor.train_task import Worker, split_off_credentials
from spark_gbdt.spark.executor.warm_task import WarmUp
from spark_gbdt.spark.runtime.rapids import avoid_full_pool
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, cluster_setting, first_line
from spark_gbdt.spark.runtime.shipping import attach_secrets, count_free_bytes
from spark_gbdt.spark.scan.planning import plan_scan
from spark_gbdt.spark.schema.columns import select_fields
from spark_gbdt.spark.storage.checkpoints import CheckpointDir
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

    def on(self, device: str) -> Self:
        """Return the same fit on that device."""
        return replace(self, config=replace(self.config, settings=replace(self.config.settings, device=device)))


def train_on_cluster(dataset: DataFrame, fits: Sequence[FitRequest]) -> list[FitResult]:
    """Train one fit, or several that can share their rows, in one stage, and try again if a worker is lost.

    The fits have the same fields, cluster settings, initial model and `grid.rows_key`. Only the losses since the newest
    checkpoint count against maxRetries. There are only so many checkpoints, so a fit that always fails still ends.
    """
    device = avoid_full_pool(dataset.sparkSession, fits[0].config.settings.device)
    training, cluster_settings = _Training(dataset, [fit.on(device) for fit in fits]), fits[0].cluster_settings
    failures: list[str] = []
    for attempts in itertools.count(1):
        reached = training.checkpoint
        try:
            results = training.attempt(failures[0] if failures else None)
        except CallbackFailed as failure:
            error = failure.error
            break
        except WorkerLost as loss:
            failures = [*failures, str(loss)] if training.checkpoint == reached else [str(loss)]
            if len(failures) > cluster_settings.max_retries:
                raise WorkerError(_describe_failures(failures)) from None
            logger.warning("%s Trying again (%d of %d).", loss, len(failures), cluster_settings.max_retries)
            if cluster_settings.transport == "auto" and NCCL_ADVICE in str(loss):
                training.use_tcp()
        else:
            training.log_warnings((fit, text) for fit, result in enumerate(results) for text in result.summary.warnings)
            results = training.delete_checkpoints(results, was_retried=bool(failures))
            return [result.with_summary(attempts=attempts) for result in results]
    raise error  # outside the handler, so that its traceback is the callback's alone


def _describe_failures(losses: list[str]) -> str:
    if len(losses) == 1:
        return losses[0]
    return f"{losses[0]}\nAll {len(losses)} attempts lost a worker (maxRetries). The last: {losses[-1]}"


def _check_idle_limit(spark: SparkSession, seconds: float, error: WorkerError) -> None:
    """Raise if Spark has ended the workers for sending it nothing, as it would in every attempt."""
    is_loss = isinstance(error, WorkerLost) or "spark.task.maxFailures" in str(error)
    with suppress(*SPARK_ERRORS):  # the application may have ended
        if is_loss and (limit := find_idle_limit(spark)) and seconds > limit:
            raise SettingError(f"{describe_idle_limit(limit)} {error}") from None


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
        self._cluster_settings, self._encryption = cluster_settings, find_encryption(self._spark)
        local = is_local(self._spark)
        check_device(settings.device, local, task_gpus(self._spark), runs_tasks_here(self._spark))
        self._checkpoint_dir = CheckpointDir(self._spark, settings.checkpoint_dir) if settings.checkpoint_dir else None
        encrypts = self._encryption.to_driver
        self._executors = Executors(self._spark, settings, cluster_settings, self._checkpoint_dir, encrypts)
        self.checkpoint = (0, 0)  # the furthest fit, and the number of checkpoints that it is known to have passed
        self._logged_warnings: set[tuple[int, str]] = set()
        self._callbacks = [Callbacks(fit.callbacks, fit.config.rounds, fit.index) for fit in fits]
        names, configs = [field.name for field in fields], [fit.config for fit in fits]
        self._worker = Worker(
            names, configs, settings.device, cluster_settings, local, fits[0].initial, self._encryption.spill_files
        )
        self._worker.container = find_container(partial(cluster_setting, self._spark))
        if not local:
            self._worker.driver_host = cluster_setting(self._spark, "spark.driver.host")

    def attempt(self, first_loss: str | None) -> list[FitResult]:
        """Run the fits once, reading the files directly if possible. `first_loss` is the first failure, on a retry.

        The resources are planned again each time, since the cluster may have lost an executor.
        """
        try:
            self._executors.prepare(is_retry=first_loss is not None)
        except _OBSTACLES as error:
            if first_loss is None or isinstance(error, WorkerLost):
                raise
            raise WorkerError(f"{first_loss}\nThe fit cannot be tried again: {first_line(error)}") from None

        if first_loss:
            self._frame = self._frame.select("*")  # a new query, since an adaptive plan remembers a failed stage
        choice = self._cluster_settings.direct_read
        if choice == "never":
            return self._run_on_hand_off("directRead is 'never'")
        try:
            return self._run_on_files(plan_scan(self._frame))
        except UnsupportedScan as refusal:  # by the driver, or by a worker before any tree
            reason = str(refusal)
        if choice == "always":
            raise DataError(f"directRead is 'always', but {reason}. Set it to 'auto' to let Spark read such input.")
        return self._run_on_hand_off(reason)

    def use_tcp(self) -> None:
        """Have later attempts reduce over TCP. NCCL may pass its small trial, and fail again on the histograms."""
        logger.warning("The workers now reduce over TCP, since NCCL has failed.")
        self._worker.cluster_settings = replace(self._cluster_settings, transport="tcp")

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
        warning = self._checkpoint_dir.delete_fits(unwanted, was_retried and not kept, self._executors.run_on_each)
        if not warning:
            return results
        return [result.with_summary(warnings=[*result.summary.warnings, warning]) for result in results]

    def _run_on_files(self, scan: Scan) -> list[FitResult]:
        """Train on workers that read the files of `scan` themselves."""
        scan, credentials = split_off_credentials(scan)
        if credentials and count_free_bytes(self._spark) < 0:
            raise UnsupportedScan(
                "spark.broadcast.UDFCompressionThreshold is so low that PySpark would write the keys for S3 to a file"
            )
        reason = f"the input is a plain scan of {len(scan.files):,} Parquet file(s)"
        logger.info("Reading the files directly, because %s.", reason)
        tasks, demand = self._executors.plan.workers, None
        if sizing := self._executors.plan_sizing():
            size = sum(file.size for file in scan.files)
            demand = sizing.make_demand(size, tasks := sizing.count_tasks(size))
        shards = self._spark.range(tasks, numPartitions=tasks)
        results = self._run(shards, demand, replace(self._worker, scan=scan), credentials)
        return [result.with_summary(read_way="direct", read_reason=reason) for result in results]

    def _run_on_hand_off(self, reason: str) -> list[FitResult]:
        """Train on the rows that Spark computes. `reason` says why the workers do not read files."""
        logger.info("Reading through Spark, because %s.", reason)
        executors, fit = self._executors, self._fits[0]
        if self._checkpoint_dir:  # so that a folder that nobody can write to is refused before any row is computed
            self._checkpoint_dir.choose_writer(executors.will_report, executors.run_on_each)
        strings = [field.name for field in fit.fields if isinstance(field.dataType, types.StringType)]
        warm_up = WarmUp(
            fit.config, strings, self._worker.is_local, executors.plan.local_threads, executors.have_several_gpus
        )
        with (
            warm_workers(self._spark, executors.plan, warm_up) as await_warm_up,
            hand_off(self._frame, self._worker.column_names, fit.config.roles, executors.place) as rows,
        ):
            await_warm_up()
            if rows.shuffle_reason:
                logger.info("Shuffling the rows to the workers, because %s.", rows.shuffle_reason)
                if executors.plan_sizing():
                    executors.forgo_gathering(f"the rows must be shuffled, since {rows.shuffle_reason}")
            worker = replace(self._worker, is_shuffled=rows.shuffle_reason is not None)
            results = self._run(rows.shards, rows.demand, worker)
        way = {"hand_off_seconds": rows.seconds, "shuffle_reason": rows.shuffle_reason}
        return [result.with_summary(read_way="general", read_reason=reason, **way) for result in results]

    def _run(
        self, shards: DataFrame, demand: Demand | None, worker: Worker, credentials: Opener | None = None
    ) -> list[FitResult]:
        """Launch a task on each partition of `shards`, and return the results. With a `demand`, gather the workers."""
        executors, timeout, started = self._executors, self._cluster_settings.worker_timeout, time.monotonic()
        plan = StageResources(1) if demand else executors.plan
        if not demand:
            logger.info("Training on %d worker(s).", plan.workers)
        worker = replace(
            worker, uses_barrier=plan.workers > 1, is_gathered=bool(demand), local_threads=plan.local_threads
        )
        encrypts = self._encryption.between_workers and (demand or plan).workers > 1
        certificate = Certificate.generate() if encrypts else None
        keys = {"secret": secrets.token_bytes(32), "certificate": certificate, "credentials": credentials}
        try:
            with (
                show_progress([callbacks.rounds for callbacks in self._callbacks]) as display,
                executors.open_receiver() as receiver,
            ):
                will_report = executors.will_report and receiver.reporter.address is not None
                dispatcher = CallbackDispatcher(self._callbacks, display, receiver)
                if self._checkpoint_dir:
                    self._checkpoint_dir.choose_writer(will_report or bool(demand), executors.run_on_each)
                    worker = replace(worker, checkpoints=self._checkpoint_dir.grant_access(receiver))

                def show() -> None:
                    self.log_warnings(receiver.warnings)
                    dispatcher.show()

                with attach_secrets(self._spark, worker, reporter=receiver.reporter, **keys) as task:
                    stage = SupervisedStage(
                        plan.stage(shards, task),
                        receiver,
                        timeout,
                        will_report,
                        worker.is_shuffled,
                        show,
                        executors.has_shrunk,
                    )
                    rows = gather(stage, demand) if demand else collect(stage)
                results = outcome.read_outcome(rows, receiver.models, lambda fit: self._fits[fit].prefix)
                dispatcher.finish(results)
        except WorkerError as loss:
            _check_idle_limit(self._spark, time.monotonic() - started, loss)
            if not isinstance(loss, WorkerLost):
                raise
            if receiver.rounds.latest is None:
                raise WorkerLost(f"Before the first reported round: {loss}") from None
            fit, done = receiver.rounds.latest
            if self._checkpoint_dir:  # a round is reported before its checkpoint is stored
                passed = (done - 1) // self._fits[fit].config.settings.checkpoint_interval
                self.checkpoint = max(self.checkpoint, (fit, passed))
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
