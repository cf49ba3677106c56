"""What a training job chooses where it is not told: the task and the features."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types

from spark_gbdt.boosting.objectives import OBJECTIVES
from spark_gbdt.errors import DataError, suggestion
from spark_gbdt.spark.columns import VECTOR_TYPES, Columns, NestedField, column_of, reference
from spark_gbdt.spark.jobs.inputs.cells import tally
from spark_gbdt.spark.jobs.inputs.kinds import warn_if_not_words
from spark_gbdt.spark.jobs.inputs.rows import Rows
from spark_gbdt.spark.jobs.inputs.text import Input
from spark_gbdt.spark.jobs.job_file import Job
from spark_gbdt.spark.names import join_path

logger = logging.getLogger("spark_gbdt")

_CLASSIFIERS_ONLY = ("classWeights", "positiveLabel", "thresholds", "probabilityCol", "predictedLabelCol")
_MOST_NUMBERED_CLASSES = 10
_FIRST_LABELS = 10_000  # they settle most regressions without a look at all rows
_FIRST_TEXTS = 1000
_MOST_NAMES = 20


def stated_task(job: Job) -> str | None:
    """The task that the job's settings leave no doubt about."""
    objective = str(job.params.get("objective"))
    if job.task:
        return job.task
    if objective in OBJECTIVES:
        return OBJECTIVES[objective].task
    if any(name in job.params for name in _CLASSIFIERS_ONLY):
        return "classification"
    return "ranking" if job.params.get("queryCol") else None


def named_column(columns: Columns, name: str, flag: str) -> types.StructField:
    if not columns.matching(name):
        names = [field.name for field in columns.fields]
        listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        hint = suggestion(name, names) or f" Its columns are {listed}."
        raise DataError(f"The data has no column {name!r} ({flag}).{hint}")
    return columns.find(name, flag, nested=True)


def with_task(
    frame: DataFrame, label: types.StructField, task: str | None, params: dict[str, Any]
) -> tuple[DataFrame, str]:
    """Numbers that name classes and cannot be their indexes, such as -1 and 1, become text.

    The larger of two stays the positive class, for which `params` may gain a `positiveLabel`.
    """
    is_number = isinstance(label.dataType, types.NumericType)
    values = _few_values(frame, label) if is_number and task in (None, "classification") else []
    is_whole = bool(values) and all(value == value // 1 for value in values)
    if task is None:
        task, reason = _task_of(label, values if is_whole else [])
        other = "regression" if task == "classification" else "classification"
        choice = f" --task {other} chooses otherwise." if is_number else ""
        logger.info("The task is %s, since %r holds %s.%s", task, label.name, reason, choice)
    if task == "classification" and is_whole and (values[0] < 0 or (len(values) == 2 and values != [0, 1])):
        frame = with_text_label(frame, label)
        if len(values) == 2 and params.get("objective", "auto") in ("auto", "logistic"):
            larger = _as_text(functions.lit(values[1]).cast(label.dataType))
            params.setdefault("positiveLabel", frame.sparkSession.range(1).select(larger).collect()[0][0])
    return frame, task


def with_text_label(frame: DataFrame, label: types.StructField) -> DataFrame:
    if isinstance(label, NestedField) or not isinstance(label.dataType, types.NumericType | types.BooleanType):
        return frame
    text = _as_text(reference(label.name))
    return frame.withColumn(label.name, functions.when(text != "NaN", text))


def _as_text(value: Column) -> Column:
    return functions.regexp_replace(value.cast("string"), r"\.0+$", "")


def _task_of(label: types.StructField, whole_values: Sequence[Any]) -> tuple[str, str]:
    if isinstance(label.dataType, types.BooleanType):
        return "classification", "true and false"
    if isinstance(label.dataType, types.StringType):
        return "classification", "text"
    if len(whole_values) == 2:
        return "classification", "only {} and {}".format(*map(int, whole_values))
    if len(whole_values) > 2 and whole_values[0] in (0, 1) and whole_values[-1] - whole_values[0] < len(whole_values):
        return "classification", f"just the whole numbers from {int(whole_values[0])} to {int(whole_values[-1])}"
    return "regression", "numbers"


def _few_values(frame: DataFrame, label: types.StructField) -> list[Any]:
    """In order, or none if there are many."""
    labels = frame.select(column_of(label).alias("label")).dropna()
    first = [row.label for row in labels.limit(_FIRST_LABELS).collect()]
    values = set(first)
    if len(first) == _FIRST_LABELS and len(values) <= _MOST_NUMBERED_CLASSES:
        values = {row.label for row in labels.distinct().limit(_MOST_NUMBERED_CLASSES + 1).collect()}
    return sorted(values) if len(values) <= _MOST_NUMBERED_CLASSES else []


def default_features(data: Input, taken: Sequence[str]) -> dict[str, Any]:
    """The Param that names all columns which can be features, but those that are `taken`."""
    columns = Columns.of(data.frame)
    others = {columns.fold(field.name) for name in taken for field in columns.matching(name)}
    features = []
    for name, kind in _leaves(columns, columns.fields, [], others):
        reason = data.not_features.get(name)
        try:
            features += [] if reason else columns.features([name], "--features")
        except DataError:
            reason = f"it is {kind.simpleString()}"
        if reason:
            logger.warning("Column %r is no feature, since %s.", name, reason)
    if not features:
        raise DataError("The data has no column that can be a feature.")
    if len(features) == 1 and isinstance(features[0].dataType, VECTOR_TYPES):
        return {"featuresCol": features[0].name}
    return {"inputCols": [field.name for field in features]}


def check_text_features(data: Input, features: Sequence[str], categorical: Sequence[str]) -> None:
    """Spark makes strings of a CSV's numbers unless it is told not to, and they stay so in Parquet and tables."""
    columns = Columns.of(data.frame)
    settled = {*data.surveyed, *(field.name for name in categorical for field in columns.matching(name))}
    fields = [field for name in features for field in columns.matching(name) if field.name not in settled]
    fields = [field for field in fields if isinstance(field.dataType, types.StringType)]
    rows = data.frame.select([*map(column_of, fields)]).limit(_FIRST_TEXTS).collect() if fields else []
    for field, cells in zip(fields, zip(*rows, strict=True), strict=False):
        warn_if_not_words(field.name, tally(Rows(pa.record_batch({"cells": pa.array(cells, pa.string())})), 0, (), ()))


def _leaves(
    columns: Columns, fields: Sequence[types.StructField], parents: list[str], left_out: set[str]
) -> Iterator[tuple[str, types.DataType]]:
    for field in fields:
        name = join_path([*parents, field.name]) if parents else field.name
        if columns.fold(name) in left_out:
            continue
        if isinstance(field.dataType, types.StructType):
            yield from _leaves(columns, field.dataType.fields, [*parents, field.name], left_out)
        else:
            yield name, field.dataType
