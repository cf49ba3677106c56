"""Running a job: train and save a model, or load one and write its scores."""

import os
from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.errors import SettingError, suggestion
from spark_gbdt.spark.classification import GBDTClassificationModel, GBDTClassifier
from spark_gbdt.spark.columns import Columns, reference
from spark_gbdt.spark.job_file import Job, Storage
from spark_gbdt.spark.persistence import ModelReader
from spark_gbdt.spark.regression import GBDTRegressionModel, GBDTRegressor
from spark_gbdt.spark.stages import BoostingEstimator, BoostingModel

_ESTIMATORS = {"classifier": GBDTClassifier, "regressor": GBDTRegressor}
_SCORING_PARAMS = (
    "device",
    "featuresCol",
    "inputCols",
    "predictedLabelCol",
    "predictionCol",
    "probabilityCol",
    "rawPredictionCol",
    "thresholds",
)


def build_estimator(job: Job) -> BoostingEstimator:
    if job.estimator is None:
        raise SettingError('The job file must say estimator = "classifier" or estimator = "regressor".')
    return _ESTIMATORS[job.estimator](**job.params)


def run_training(spark: SparkSession, job: Job) -> BoostingModel:
    estimator = build_estimator(job)
    data_path = _required(job.train.path, "train.path", "--data")
    model_path = _required(job.model, "model", "--model")
    destination = _HadoopPath(spark, model_path)
    _check_destination(destination, job.overwrite, inputs=[data_path])
    if destination.exists() and not destination.child_names() <= {"metadata", "booster"}:
        raise SettingError(f"{model_path} holds something other than a saved model, so it is not overwritten.")
    model = estimator.fit(_read(spark, job.train))
    (model.write().overwrite() if job.overwrite else model.write()).save(model_path)
    return model


def run_scoring(spark: SparkSession, job: Job, params: Mapping[str, Any]) -> BoostingModel:
    """Score with the saved model's own Params, changed by `params`. The job's Params are those of training."""
    for name in params:
        if name not in _SCORING_PARAMS:
            hint = suggestion(name, _SCORING_PARAMS) or f" Those are {', '.join(_SCORING_PARAMS)}."
            raise SettingError(f"{name!r} is not a parameter of scoring.{hint}")
    data_path = _required(job.score.path, "score.path", "--data")
    model_path = _required(job.model, "model", "--model")
    output_path = _required(job.output.path, "output.path", "--output")
    inputs = [data_path, model_path, *filter(None, [job.train.path])]
    _check_destination(_HadoopPath(spark, output_path), job.overwrite, inputs)

    model = ModelReader(GBDTClassificationModel, GBDTRegressionModel).session(spark).load(model_path)
    scored = model._set(**params).transform(_read(spark, job.score))
    if job.output.columns:
        columns = Columns.of(scored)
        scored = scored.select([reference(columns.find(name, "output.columns").name) for name in job.output.columns])
    writer = scored.write.format(job.output.format).options(**job.output.options)
    writer.mode("overwrite" if job.overwrite else "errorifexists").save(output_path)
    return model


def _required(path: str | None, key: str, flag: str) -> str:
    if not path:
        raise SettingError(f"No path for {key}. Set it in the job file, or pass {flag}.")
    return path


def _read(spark: SparkSession, storage: Storage) -> DataFrame:
    reader = spark.read.format(storage.format).options(**storage.options)
    return (reader.schema(storage.schema) if storage.schema else reader).load(storage.path)


class _HadoopPath:
    """A path on any file system that Spark can reach."""

    def __init__(self, spark: SparkSession, text: str) -> None:
        self.spark = spark
        self.text = text
        path = spark._jvm.org.apache.hadoop.fs.Path(text)  # type: ignore[union-attr]
        self._file_system = path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
        self._path = self._file_system.makeQualified(path)

    def exists(self) -> bool:
        return self._file_system.exists(self._path)

    def child_names(self) -> set[str]:
        return {status.getPath().getName() for status in self._file_system.listStatus(self._path)}

    def holds(self, pattern: "_HadoopPath") -> bool:
        """Whether anything that `pattern` matches is this path or lies under it."""
        folder = self._resolved(self._path)
        matches = pattern._file_system.globStatus(pattern._path) or []
        return any(pattern._resolved(status.getPath()).startswith(folder) for status in matches)

    def _resolved(self, path: Any) -> str:
        if path.toUri().getScheme() == "file":  # Hadoop does not follow local links
            return os.path.realpath(path.toUri().getPath()).rstrip("/") + "/"
        return path.toString().rstrip("/") + "/"


def _check_destination(destination: _HadoopPath, overwrite: bool, inputs: list[str]) -> None:
    if not destination.exists():
        return
    for path in inputs:
        source = _HadoopPath(destination.spark, path)
        if destination.holds(source) or source.holds(destination):
            raise SettingError(f"Writing to {destination.text} would destroy {path}. Choose another path.")
    if not overwrite:
        raise SettingError(f"{destination.text} already exists. Pass --overwrite to replace it.")
