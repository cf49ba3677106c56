"""The driver's side of a fit: one stage of workers, which read the files themselves or get rows through a shuffle."""

import logging
import re
import secrets
from dataclasses import replace

from py4j.protocol import Py4JJavaError
from pyspark.sql import DataFrame, Row, types

from spark_gbdt.backend import gpu_count
from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.data.roles import Roles
from spark_gbdt.errors import DataError, WorkerError
from spark_gbdt.model.booster import Booster
from spark_gbdt.settings import ClusterSettings, Settings
from spark_gbdt.spark import outcome
from spark_gbdt.spark.cluster import describe_cluster, is_local, task_gpus
from spark_gbdt.spark.columns import column_of
from spark_gbdt.spark.dealing import deal_rows
from spark_gbdt.spark.devices import check_device
from spark_gbdt.spark.direct.planning import plan_scan
from spark_gbdt.spark.direct.refusal import Refusal
from spark_gbdt.spark.direct.scan import Scan
from spark_gbdt.spark.progress import show_progress
from spark_gbdt.spark.resources import plan_workers
from spark_gbdt.spark.worker import Worker

logger = logging.getLogger("spark_gbdt")


def train_on_cluster(
    dataset: DataFrame,
    fields: list[types.StructField],
    roles: Roles,
    settings: Settings,
    cluster_settings: ClusterSettings,
    initial: Booster | None,
) -> tuple[Booster, FitSummary]:
    """`fields` are the columns that `roles` names."""
    # mapInArrow fails on a name with a dot, so the workers put the names back.
    frame = dataset.select([column_of(field).alias(f"column_{at}") for at, field in enumerate(fields)])
    if frame.isStreaming:
        raise DataError("A streaming DataFrame cannot be trained on. Fit on a static one; the model can score streams.")
    context = frame.sparkSession.sparkContext
    check_device(settings.device, is_local(context), task_gpus(context))
    cluster = describe_cluster(context, cluster_settings.num_workers)
    counts_gpus = cluster.is_local and settings.device != "cpu" and cluster_settings.num_workers is None
    plan = plan_workers(cluster, cluster_settings.num_workers, settings.device, gpu_count() if counts_gpus else 0)
    logger.info("Training on %d worker(s).", plan.workers)

    conf = context.getConf()
    host = conf.get("spark.driver.host", "localhost")

    def run(scan: Scan | None, reason: str) -> tuple[Booster, FitSummary]:
        way = "general" if scan is None else "direct"
        logger.info("Reading the %s way, because %s.", way, reason)
        with show_progress(
            initial.num_trees if initial and settings.refit else settings.max_iter,
            host,
            conf.get("spark.driver.bindAddress", host),
        ) as reporter:
            worker = Worker(
                column_names=[field.name for field in fields],
                roles=roles,
                settings=settings,
                cluster_settings=cluster_settings,
                uses_barrier=plan.workers > 1,
                is_local=cluster.is_local,
                local_threads=plan.local_threads,
                secret=secrets.token_bytes(32),
                reporter=reporter,
                scan=scan,
                initial=initial,
            )
            if scan is None:
                shards = deal_rows(frame, plan.workers)
            else:
                shards = frame.sparkSession.range(plan.workers, numPartitions=plan.workers)
            stage = shards.mapInArrow(worker, outcome.SCHEMA, barrier=worker.uses_barrier, profile=plan.profile())
            booster, summary = outcome.read_outcome((row.kind, row.payload) for row in _collect(stage))
        for name, why in dict.fromkeys(zip(summary.decoders or (), summary.decoder_reasons or (), strict=True)):
            logger.info("The decoder was %s: %s.", name, why)
        return booster, replace(summary, read_way=way, read_reason=reason)

    if cluster_settings.direct_read == "never":
        return run(None, "directRead is 'never'")
    try:
        scan = plan_scan(frame)
        return run(scan, f"the input is a plain scan of {len(scan.files):,} Parquet file(s)")
    except Refusal as refusal:  # by the driver, or by a worker before any tree
        reason = str(refusal)
    if cluster_settings.direct_read == "always":
        raise DataError(f"directRead is 'always', but {reason}. Set it to 'auto' to let Spark read such input.")
    return run(None, reason)


def _collect(stage: DataFrame) -> list[Row]:
    try:
        return stage.collect()
    except Py4JJavaError as error:
        # Errors of the user's own steps arise before the shuffle, and pass through as Spark raised them.
        text = str(error)
        lost = re.search(r"Python worker exited unexpectedly|ExecutorLostFailure[^\n]*", text)
        if lost is None or "barrier ResultStage" not in text:
            raise
        raise WorkerError(
            f"A worker was lost during the fit: {lost[0]}. If it ran out of memory, "
            "raise spark.executor.memoryOverhead or numWorkers."
        ) from None
