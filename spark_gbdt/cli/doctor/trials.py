"""Tries what a job would do on the cluster: a small fit with its scores, and writing and reading a path."""

import logging
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
from pyspark.sql import SparkSession

from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.cli.doctor.time_limit import time_limit
from spark_gbdt.cli.messages import explain_error
from spark_gbdt.errors import GBDTError, SettingError
from spark_gbdt.jobs.job_file import parse_assignment
from spark_gbdt.local import train
from spark_gbdt.params.settings import ClusterSettings, Settings
from spark_gbdt.spark.driver.cluster import describe_cluster, find_encryption
from spark_gbdt.spark.driver.executors import Executors
from spark_gbdt.spark.executor.rendezvous import start_seconds
from spark_gbdt.spark.regression import GBDTRegressor
from spark_gbdt.spark.runtime.jar import USE_JAR
from spark_gbdt.spark.runtime.session import SPARK_ERRORS
from spark_gbdt.spark.storage.hadoop import HadoopFiles

_PARAMS = ("device", "numWorkers", "transport", "workerHost", "workerPorts", "workerTimeout")  # that --set may give
_WORKER_TIMEOUT = 120  # less than a fit's, since somebody is waiting
_COMPILING_SECONDS = 120
_ROWS = 4000
_FEATURES = {"hour": "id % 24", "wind": "id * 37 % 101 / 8", "carrier": "concat('c', id % 7)"}
_LABEL = "id % 24 / 4 + id % 7 * id % 5"
_FAILURES: tuple[type[Exception], ...] = (GBDTError, OSError, *SPARK_ERRORS)  # TimeoutError is an OSError
_OPEN_PORTS = "Open a range of ports {} and pass it as workerPorts."
_NO_JAR = f"Rows then pass through Python, which is slower. Leave {USE_JAR} unset, and let sessions add jars."
_DIFFERS = "Check that every executor has the driver's build of spark-gbdt, or none, in spark.pyspark.python."


class Trial:
    """A small fit, with the Params that `--set` gives."""

    def __init__(self, assignments: Sequence[str]) -> None:
        params = dict(map(parse_assignment, assignments))
        if unknown := params.keys() - set(_PARAMS):
            raise SettingError(f"doctor takes only {', '.join(_PARAMS)} with --set, not {', '.join(sorted(unknown))}.")
        params = {"workerTimeout": _WORKER_TIMEOUT, "maxRetries": 0, "maxIter": 3, "maxDepth": 3} | params
        self._estimator = GBDTRegressor(inputCols=list(_FEATURES), labelCol="label", **params)
        self.device: str = self._estimator.getOrDefault("device")
        self.timeout: float = self._estimator.getOrDefault("workerTimeout")
        self.patience = start_seconds(self.timeout)

    def run(self, spark: SparkSession) -> list[Finding]:
        """Check the way to the driver, and then fit. What the fit warns of is among the findings."""
        findings = []
        with _capture_warnings() as warnings:
            try:
                # A fit may wait once for its workers to come, and once for them to connect.
                with time_limit(2 * self.patience + _COMPILING_SECONDS):
                    findings.append(self._reach_driver(spark))
                    findings += self._fit(spark)
            except _FAILURES as error:
                advice = "If workers cannot connect: " + _OPEN_PORTS.format("between the executors,")
                advice += " If they listen on the wrong network, set workerHost. For NCCL, try --set transport=tcp."
                findings.append(Finding("Fit", f"failed: {explain_error(error)}", advice))
        return findings + [Finding("Fit", "warns", text, is_from_log=True) for text in dict.fromkeys(warnings)]

    def _reach_driver(self, spark: SparkSession) -> Finding:
        settings = ClusterSettings(**self._estimator._given(ClusterSettings))
        executors = Executors(spark, Settings(device=self.device), settings, None, find_encryption(spark).to_driver)
        executors.prepare(is_retry=False)
        if executors.will_report:
            return Finding("Network", "every executor reaches the driver")
        advice = _OPEN_PORTS.format("on the driver,") + " Check spark.driver.host too."
        return Finding("Network", "not every executor reaches the driver", advice)

    def _fit(self, spark: SparkSession) -> Iterator[Finding]:
        columns = [f"{expression} as {name}" for name, expression in (_FEATURES | {"label": _LABEL}).items()]
        frame, estimator, cluster = spark.range(_ROWS).selectExpr(*columns), self._estimator, describe_cluster(spark)
        if cluster.dynamic_allocation and not estimator.isSet("numWorkers"):  # so few rows would get one worker
            estimator = estimator.copy({estimator.getParam("numWorkers"): min(2, cluster.max_executors)})
        model = estimator.fit(frame)
        summary, workers = model.summary, len(model.summary.devices)
        found = f"{workers} workers reach each other, with {summary.transport.upper()}"
        yield Finding("Network", found if workers > 1 else "not tried between workers, since the fit had only one")
        if summary.shuffle_reason:
            yield Finding("Jar", f"not used, because {summary.shuffle_reason}", _NO_JAR, is_optional=True)
        else:
            yield Finding("Jar", f"hands the rows to the workers, and {model.explainScoring(spark).rstrip('.')}")

        scored = pa.Table.from_pylist([row.asDict() for row in model.transform(frame).collect()])
        expected = train(scored, label="label", features=list(_FEATURES), max_iter=3, max_depth=3, device="cpu")
        found = f"on {workers} worker(s), with {' and '.join(sorted(set(summary.devices)))},"
        if model.booster.fingerprint() != expected.fingerprint():
            yield Finding("Fit", f"{found} has another fingerprint than `train`", _DIFFERS)
        elif scored["prediction"].to_pylist() != expected.predict(scored).tolist():
            yield Finding("Fit", f"{found} has other scores than `train`", _DIFFERS)
        else:
            yield Finding("Fit", f"{found} has the fingerprint and the scores of `train`")


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Collect the package's warnings, and show none of its messages."""
    logger, warnings = logging.getLogger("spark_gbdt"), []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return False

    logger.addFilter(keep)
    try:
        yield warnings
    finally:
        logger.removeFilter(keep)


def check_path(spark: SparkSession, path: str, seconds: float) -> Finding:
    """Have the executors write rows in a new folder under `path` and read them, and delete the folder."""
    tasks = max(describe_cluster(spark).slots, 1)
    try:
        with time_limit(seconds):
            files = HadoopFiles(spark, path)
            # Readers skip a name with an underscore, so a table at `path` stays as it is.
            folder, is_new = posixpath.join(files.location, f"_spark-gbdt-{uuid.uuid4().hex}"), not files.exists(path)
            try:
                spark.range(_ROWS, numPartitions=tasks).write.parquet(f"{folder}/rows")
                rows = len(spark.read.parquet(f"{folder}/rows").collect())
            finally:
                files.delete(folder, is_recursive=True)
                if is_new and files.exists(path) and not files.list_names(path):
                    files.delete(path)
        if rows != _ROWS:
            raise OSError(f"{rows} of {_ROWS} rows came back")
    except _FAILURES as error:
        advice = (
            "All machines must share the path, and may write there. A store needs its connector in "
            "spark.jars.packages, and its settings under spark.hadoop, such as spark.hadoop.fs.s3a.endpoint."
        )
        return Finding("Path", f"{path} cannot be used: {explain_error(error)}", advice)
    return Finding("Path", f"{path} can be written and read")
