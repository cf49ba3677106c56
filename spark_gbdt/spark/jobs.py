"""Running a job: train and save a model, or load one and write its scores."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.errors import SettingError, suggestion
from spark_gbdt.spark.classification import GBDTClassificationModel, GBDTClassifier
from spark_gbdt.spark.columns import Columns, reference
from spark_gbdt.spark.destinations import Destination
from spark_gbdt.spark.estimator import BoostingEstimator
from spark_gbdt.spark.job_file import Job, Storage
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.persistence import ModelReader
from spark_gbdt.spark.ranking import GBDTRanker, GBDTRankingModel
from spark_gbdt.spark.regression import GBDTRegressionModel, GBDTRegressor

_ESTIMATORS = {"classifier": GBDTClassifier, "regressor": GBDTRegressor, "ranker": GBDTRanker}
_PLAIN_FILE_FORMATS = ("avro", "csv", "json", "orc", "parquet", "text", "xml")
# Spark's own defaults bind a schema to a header by position, and turn what they cannot parse into missing values.
_STRICT_READING = {"csv": {"enforceSchema": "false", "mode": "FAILFAST"}, "json": {"mode": "FAILFAST"}}
_SCORING_PARAMS = (
    "device",
    "featuresCol",
    "inputCols",
    "numTreesToUse",
    "offsetCol",
    "predictedLabelCol",
    "predictionCol",
    "predictionsCol",
    "probabilityCol",
    "quantilesCol",
    "rawPredictionCol",
    "thresholds",
)


def build_estimator(job: Job) -> BoostingEstimator:
    if job.estimator is None:
        raise SettingError('The job file must say estimator = "classifier", "regressor" or "ranker".')
    return _ESTIMATORS[job.estimator](**job.params)


def run_training(spark: SparkSession, job: Job) -> BoostingModel:
    estimator = build_estimator(job)
    data_path = _required(job.train.path, "train.path", "--data")
    model_path = _required(job.model, "model", "--model")
    destination = Destination(spark, model_path)
    destination.check(job.overwrite, inputs=[data_path])
    if not destination.present_names() <= {"metadata", "booster"}:
        raise SettingError(f"{model_path} holds something other than a saved model, so it is not overwritten.")
    model = estimator.fit(_read(spark, job.train))
    with destination.draft(job.overwrite) as draft:
        model.write().session(spark).save(draft)
    return model


def run_scoring(spark: SparkSession, job: Job, params: Mapping[str, Any]) -> None:
    """Score with the saved model's own Params, changed by `params`. The job's Params are those of training."""
    for name in params:
        if name not in _SCORING_PARAMS:
            hint = suggestion(name, _SCORING_PARAMS) or f" Those are {', '.join(_SCORING_PARAMS)}."
            raise SettingError(f"{name!r} is not a parameter of scoring.{hint}")
    data_path = _required(job.score.path, "score.path", "--data")
    model_path = _required(job.model, "model", "--model")
    output_path = _required(job.output.path, "output.path", "--output")
    destination = Destination(spark, output_path)
    destination.check(job.overwrite, inputs=filter(None, [data_path, model_path, job.train.path]))
    is_plain = job.output.format.lower() in _PLAIN_FILE_FORMATS
    if is_plain and not all(name.startswith(("part-", "_", ".")) for name in destination.present_names()):
        raise SettingError(f"{output_path} holds something other than Spark's output, so it is not overwritten.")

    model = ModelReader(GBDTClassificationModel, GBDTRegressionModel, GBDTRankingModel).session(spark).load(model_path)
    scored = model._set(**params).transform(_read(spark, job.score))
    if job.output.columns:
        columns = Columns.of(scored)
        scored = scored.select([reference(columns.find(name, "output.columns").name) for name in job.output.columns])
    writer = scored.write.format(job.output.format).options(**job.output.options)
    if is_plain:
        with destination.draft(job.overwrite) as draft:
            writer.save(draft)
    else:  # a table format such as Delta keeps its history in the folder, and replaces its rows safely by itself
        writer.mode("overwrite" if job.overwrite else "errorifexists").save(output_path)


def _required(path: str | None, key: str, flag: str) -> str:
    if not path:
        raise SettingError(f"No path for {key}. Set it in the job file, or pass {flag}.")
    return path


def _read(spark: SparkSession, storage: Storage) -> DataFrame:
    reader = spark.read.format(storage.format).options(**_STRICT_READING.get(storage.format.lower(), {}))
    reader = reader.options(**storage.options)
    return (reader.schema(storage.schema) if storage.schema else reader).load(storage.path)
