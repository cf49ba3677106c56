"""Runs the jobs that apply a saved model to rows: scoring and evaluation."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt.errors import SettingError, suggestion
from spark_gbdt.jobs import labels
from spark_gbdt.jobs.catalog import TableName
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.jobs.inputs.categories import warn_of_spellings
from spark_gbdt.jobs.inputs.job_input import JobInput, restore_originals
from spark_gbdt.jobs.inputs.reading import find_input_paths, read_input
from spark_gbdt.jobs.inputs.type_hints import TypeHints
from spark_gbdt.jobs.job_file import Job
from spark_gbdt.jobs.models import collect_role_hints, derive_type_hints, load_model
from spark_gbdt.jobs.outputs.exact_types import cast_exact_types
from spark_gbdt.jobs.outputs.output import Output
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.spark.evaluation import evaluate
from spark_gbdt.spark.model import BoostingModel

logger = logging.getLogger("spark_gbdt")

_READING_PARAMS = ("device", "featuresCol", "inputCols", "numTreesToUse", "offsetCol")
_OUTPUT_PARAMS = ("predictedLabelCol", "predictionCol", "predictionsCol", "probabilityCol", "rawPredictionCol")
SCORING_PARAMS = (*_READING_PARAMS, *_OUTPUT_PARAMS, "leafCol", "quantilesCol", "shapCol", "thresholds")
EVALUATION_PARAMS = (*_READING_PARAMS, "labelCol", "numWorkers", "queryCol", "weightCol")


def check_params(params: Mapping[str, Any], known: Sequence[str], purpose: str) -> None:
    """Raise `SettingError` for a Param that is not in `known`. `purpose` names the operation in the message."""
    for name in params:
        if name not in known:
            hint = suggestion(name, known) or f" Those are {', '.join(sorted(known))}."
            raise SettingError(f"{name!r} is not a parameter of {purpose}.{hint}")


def run_scoring(spark: SparkSession, job: Job, params: Mapping[str, Any]) -> int:
    """Score the data, write the output, and return the number of rows written.

    `params` override the saved model's Params. The job's Params are for training, and are ignored here.
    """
    check_params(params, SCORING_PARAMS, "scoring")
    data, model_path, output_path = job.require_data("score"), job.require_model(), job.require_output()
    if job.output.is_table:
        names = (TableName.of(spark, source.path) for source in (data, job.train) if source.path and source.is_table)
        if str(TableName.of(spark, output_path)).lower() in (str(name).lower() for name in names):
            raise SettingError(f"Writing to {output_path} would replace the data. Choose another table.")
    inputs = [*find_input_paths(spark, data), *find_input_paths(spark, job.train), model_path]
    output = Output(spark, job.output, output_path, job.overwrite, inputs)

    model = load_model(spark, model_path)._set(**params)
    hints = replace(derive_type_hints(spark, model, model_path), copies="text" if output.text_writer else "values")
    rows = _read_for_model(spark, data, hints, model)
    if output.text_writer:
        output.text_writer.suit_input(rows, data)
    classes = model.booster.classes or []
    is_named = bool(classes) and isinstance(classes[0], str | bool)
    if is_named and not model.isSet("predictedLabelCol"):  # `prediction` is only an index
        model.setPredictedLabelCol("predictedLabel")
    scored = restore_originals(model.transform(rows.frame))
    if rows.conventions.separator and output.short_name != "csv":  # the input is CSV, and the output has types
        scored = cast_exact_types(scored, restore_originals(rows.frame))
    written = output.write(scored, model)
    return rows.frame.count() if written is None else written  # counting reads the input again, but scores nothing


def run_evaluation(
    spark: SparkSession, job: Job, params: Mapping[str, Any], metrics: Sequence[str] = ()
) -> tuple[int, dict[str, float]]:
    """Evaluate the saved model on labelled data. Return the number of rows, and each metric's value."""
    check_params(params, EVALUATION_PARAMS, "evaluation")
    model = load_model(spark, job.require_model())._set(**params)
    names = metrics or OBJECTIVES[model.booster.objective].metrics
    if not model.getNumTrees:
        raise SettingError("A model is measured after a round, and this one is to use none.")
    hints, label = derive_type_hints(spark, model, job.require_model()), model.getLabelCol()
    roles = collect_role_hints(model, ["weightCol", "queryCol"]) | {label: labels.HINTS[model._task]}
    hints = replace(hints, by_name={**roles, **hints.by_name}, label=label)
    data = _read_for_model(spark, job.require_data("score"), hints, model)
    with labels.advise_on_errors(label), _suppress_progress():
        workers = model.getOrDefault("numWorkers") if "numWorkers" in params else None
        frame = labels.match_model_classes(model, data, data.find_column(label, "--label"))
        history, rows = evaluate(model, model.booster, frame, names, workers)
    return rows, {name: values[-1] for name, values in history.items()}


def _read_for_model(spark: SparkSession, data_source: DataSource, hints: TypeHints, model: BoostingModel) -> JobInput:
    """Read rows, and check that they have the model's features.

    The model's error for a missing column would name a Param that the user never set.
    """
    data = read_input(spark, data_source, hints)
    for name in model._feature_columns()[1]:
        data.find_column(name, "a feature of the model")
    warn_of_spellings(data.profiles, hints)
    return data


@contextmanager
def _suppress_progress() -> Iterator[None]:
    """Suppress progress messages, which would describe an evaluation as training."""
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def describe_metrics(rows: int, metrics: Mapping[str, float], as_json: bool) -> str:
    """Format an evaluation's row count and metrics as aligned lines, or as one JSON object."""
    if as_json:
        return json.dumps({"rows": rows, **metrics})
    width = max(map(len, metrics))
    return "\n".join([f"On {rows:,} rows:", *(f"  {name:<{width}}  {value:.6g}" for name, value in metrics.items())])
