"""Runs the job that trains and saves a model. It chooses the features and the task where the job omits them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql.types import DataType, StructField, StructType

from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.jobs import labels
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.jobs.inputs.categories import warn_of_spellings
from spark_gbdt.jobs.inputs.job_input import JobInput
from spark_gbdt.jobs.inputs.reading import find_input_paths, read_input
from spark_gbdt.jobs.inputs.type_hints import Conventions, TypeHint, TypeHints
from spark_gbdt.jobs.job_file import Job
from spark_gbdt.jobs.job_record import record_job
from spark_gbdt.jobs.models import collect_role_hints, derive_type_hints, load_model, save_model
from spark_gbdt.model.booster import contents_of
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.spark.classification import GBDTClassifier
from spark_gbdt.spark.estimator import BoostingEstimator
from spark_gbdt.spark.lineage.record import describe_sources
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.params import BoostingParams
from spark_gbdt.spark.ranking import GBDTRanker
from spark_gbdt.spark.regression import GBDTRegressor
from spark_gbdt.spark.schema.columns import VECTOR_TYPES, Columns, join_path
from spark_gbdt.spark.storage.checkpoints import postpone_checkpoint_deletion
from spark_gbdt.spark.storage.destinations import Destination

logger = logging.getLogger("spark_gbdt")

_ESTIMATORS = {"classification": GBDTClassifier, "regression": GBDTRegressor, "ranking": GBDTRanker}
_CLASSIFIERS_ONLY = ("classWeights", "positiveLabel", "thresholds", "probabilityCol", "predictedLabelCol")
_MAX_NAMES = 30


def build_estimator(job: Job, task: str | None = None) -> BoostingEstimator:
    """Create the job's estimator, which validates its Params. It is a classifier while the task is still unknown."""
    return _ESTIMATORS[task or _find_stated_task(job) or "classification"](**job.params)


@postpone_checkpoint_deletion()
def run_training(spark: SparkSession, job: Job) -> BoostingModel:
    """Check the model's path, and then fit a model and save it there."""
    estimator, model_path = build_estimator(job), job.require_model()
    inputs, destination = find_input_paths(spark, job.require_data("train")), Destination(spark, model_path)
    destination.check(job.overwrite, inputs)
    if (checkpoints := estimator._optional("checkpointDir")) and destination.encloses(checkpoints):
        raise SettingError(
            f"checkpointDir {checkpoints} lies in the model's folder {model_path}, which may hold only the model. "
            "Set checkpointDir to a folder outside it."
        )
    model, conventions = fit_job(spark, job)
    with destination.draft(job.overwrite) as draft:
        save_model(spark, model, draft, conventions)
    return model


def fit_job(spark: SparkSession, job: Job) -> tuple[BoostingModel, Conventions]:
    """Read the training data, infer the features and task if the job omits them, and fit a model.

    Return it with the conventions of the data's files.
    """
    estimator, task = build_estimator(job), _find_stated_task(job)
    params, label, hints = dict(job.params), estimator.getLabelCol(), TypeHints()
    if is_verbatim := label in estimator.getCategoricalCols():
        task = task or "classification"
        params["categoricalCols"] = [name for name in estimator.getCategoricalCols() if name != label]
    initial = load_model(spark, params["initialModel"]) if params.get("initialModel") else None
    if initial is not None:
        task, hints = task or initial._task, derive_type_hints(spark, initial, params["initialModel"])
        params["initialModel"] = initial.booster
    hints = _build_training_hints(estimator, job.train, task, hints)
    data, label_field = _read_training_rows(spark, job.train, hints)

    if _lists_features(estimator):
        if job.train.ignore:
            raise SettingError("--ignore cannot go with a list of the features. Leave those columns out of the list.")
    elif initial is not None:
        params["inputCols"] = initial.booster.input_columns
    else:
        params |= _choose_features(data, [label, *collect_role_hints(estimator), *job.train.ignore])
    if initial is None:
        frame = labels.normalize_text_classes(data, label_field, is_verbatim)
        frame, task = labels.choose_task(frame, label_field, task)
    else:
        frame = labels.match_model_classes(initial, data, label_field)
    params = labels.name_class_weights(params, frame, label, initial)

    with labels.advise_on_errors(label):
        model = build_estimator(replace(job, params=params), task).fit(frame)
    model._lineage["job"] = record_job(spark, job, data.format)
    return model, data.conventions if data.profiles else hints.conventions


def _read_training_rows(spark: SparkSession, source: DataSource, hints: TypeHints) -> tuple[JobInput, StructField]:
    """Return the rows and their label column, after checking that the columns that the flags name exist."""
    with labels.advise_on_errors(hints.label):
        data = read_input(spark, source, hints)
        label_field = data.find_column(hints.label, "--label")
    for flag, names in (("--ignore", source.ignore), ("--numeric", source.numeric)):
        for name in names:
            # A name that the header repeats has a position suffix by now, so it is not looked up.
            if not any(column.lower().startswith(f"{name.lower()}_") for column in data.not_features):
                data.find_column(name, flag)
    warn_of_spellings(data.profiles, hints)
    return data, label_field


def _lists_features(stage: BoostingParams) -> bool:
    """Return whether the stage's Params list the features explicitly."""
    return stage.isSet("inputCols") or stage.isSet("featuresCol")


def _build_training_hints(stage: BoostingParams, data: DataSource, task: str | None, initial: TypeHints) -> TypeHints:
    """Return the type hints for reading training data. Those of the `initial` model take precedence."""
    label, features = stage.getLabelCol(), stage._feature_columns()[1] if _lists_features(stage) else []
    by_name: dict[str, TypeHint] = dict.fromkeys([label, *features], "any")
    by_name |= dict.fromkeys([*stage.getCategoricalCols(), *stage.getColumnEncodings()], "category")
    by_name |= dict.fromkeys(data.numeric, "number")
    by_name |= dict.fromkeys(data.ignore, "unused")
    by_name |= {label: labels.HINTS[task]} if task else {}
    by_name |= collect_role_hints(stage) | dict(initial.by_name)
    return replace(initial, by_name=by_name, label=label, others="unused" if features or initial.by_name else "any")


def _find_stated_task(job: Job) -> str | None:
    """Return the task that the job's settings state or imply, or None if the label must decide."""
    if job.task:
        return job.task
    if (objective := str(job.params.get("objective"))) in OBJECTIVES:
        return OBJECTIVES[objective].task
    if any(name in job.params for name in _CLASSIFIERS_ONLY):
        return "classification"
    return "ranking" if job.params.get("queryCol") else None


def _choose_features(data: JobInput, taken: Sequence[str]) -> dict[str, Any]:
    """Return the `inputCols` or `featuresCol` Param that lists every usable column except those in `taken`."""
    columns, features = data.columns, []
    excluded = {columns.fold(field.name) for name in taken for field in columns.matching(name)}
    for name, dtype in _walk_leaves(columns, columns.fields, [], excluded):
        reason = data.not_features.get(name)
        try:
            features += [] if reason else columns.features([name], "--features")
        except DataError:
            reason = f"it is {dtype.simpleString()}"
        if reason:
            logger.warning("Column %r is no feature, since %s.", name, reason)
    if not features:
        raise DataError("The data has no column that can be a feature.")
    if len(features) == 1 and isinstance(features[0].dataType, VECTOR_TYPES):
        return {"featuresCol": features[0].name}
    return {"inputCols": [field.name for field in features]}


def _walk_leaves(
    columns: Columns, fields: Sequence[StructField], parents: list[str], left_out: set[str]
) -> Iterator[tuple[str, DataType]]:
    """Yield the name and type of each field that is not in `left_out`, descending into structs."""
    for field in fields:
        name = join_path([*parents, field.name]) if parents else field.name
        if columns.fold(name) in left_out:
            continue
        if isinstance(field.dataType, StructType):
            yield from _walk_leaves(columns, field.dataType.fields, [*parents, field.name], left_out)
        else:
            yield name, field.dataType


def describe_fit(model: BoostingModel) -> str:
    """Describe a trained model: its size, each metric's first and last value, and the training summary."""
    booster = model.booster
    lines = [f"Trained {booster.num_trees:,} rounds ({booster.objective}) on {model.numFeatures:,} features."]
    for name, values in booster.history.items():
        lines.append(f"  {name}: {values[0]:.6g} after the first round, {values[-1]:.6g} after round {len(values):,}")
    sources = describe_sources((model.lineage or {}).get("sources", []))
    return "\n".join([*lines, indent(str(model.summary), "  "), *[f"  Source          {sources}"] * bool(sources)])


def describe_features(model: BoostingModel) -> str:
    """List the model's features, grouped as numeric, dates and categorical."""
    schema = contents_of(model.booster).schema
    names: dict[str, list[str]] = {"numeric": [], "dates": [], "categorical": []}
    for column, span in schema.spans():
        if column.slots is not None:
            names["numeric"].append(f"{column.name} ({column.slots:,} slots)")
            names["categorical"] += [schema.feature_names[index] for index in schema.categories if index in span]
        else:
            group = "categorical" if span.start in schema.categories else "dates" if column.time else "numeric"
            names[group].append(column.name)
    return "\n".join(f"  {group}: {_join_names(members)}" for group, members in names.items() if members)


def _join_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + more
