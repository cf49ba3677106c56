"""Loads and saves a job's model, and derives from it the types of the columns to score."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from pyspark.sql import SparkSession, functions

from spark_gbdt.errors import ModelFileError
from spark_gbdt.features.name_matching import order_like_model
from spark_gbdt.io import uri
from spark_gbdt.jobs.accents import fold
from spark_gbdt.jobs.inputs.categories import CategoryMatcher, is_category
from spark_gbdt.jobs.inputs.reading import exists
from spark_gbdt.jobs.inputs.type_hints import Conventions, TypeHint, TypeHints
from spark_gbdt.model.booster import contents_of
from spark_gbdt.spark.classification import GBDTClassificationModel
from spark_gbdt.spark.executor.score_task import StoredBooster
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.params import BoostingParams
from spark_gbdt.spark.persistence import ModelReader
from spark_gbdt.spark.ranking import GBDTRankingModel
from spark_gbdt.spark.regression import GBDTRegressionModel
from spark_gbdt.spark.storage.destinations import find_interruption

_FOLDER = "reading"  # a folder in the model's, which holds the conventions as one line of JSON
_VERSION = 2  # version 1 has no version field, and only `missing`, `date_formats` and `decimal`

_MODELS = (GBDTClassificationModel, GBDTRegressionModel, GBDTRankingModel)
# The type hint for the column that each of these Params names.
_ROLE_HINTS: dict[str, TypeHint] = {
    "weightCol": "number",
    "offsetCol": "number",
    "queryCol": "category",
    "groupCol": "category",
    "timeCol": "any",
    "validationIndicatorCol": "number",
}


def load_model(spark: SparkSession, path: str) -> BoostingModel:
    """Load a model from a Spark model's folder, or from a file that `Booster.save` wrote."""
    return ModelReader(*_MODELS).session(spark).load(path)


def save_model(spark: SparkSession, model: BoostingModel, path: str, conventions: Conventions) -> None:
    """Save the model with its training file's conventions: if -999 meant missing in training, it must in scoring."""
    model.write().session(spark).save(path)
    line = functions.lit(json.dumps({"version": _VERSION, **asdict(conventions)}))
    spark.range(1, numPartitions=1).select(line).write.text(uri.join(path, _FOLDER))


def derive_type_hints(spark: SparkSession, model: BoostingModel, path: str) -> TypeHints:
    """Return the column types, categories and file conventions that the model, loaded from `path`, expects."""
    contents, stored = contents_of(model.booster), StoredBooster.of(model.booster)
    param, names = model._feature_columns()
    names = order_like_model(model.booster.input_columns, names, param)
    by_name: dict[str, TypeHint] = {}
    categories = {}
    for name, (column, span) in zip(names, contents.schema.spans(), strict=False):
        table = contents.schema.categories.get(span.start) if column.slots is None else None
        if table is not None and table.is_text:
            by_name[name] = "text"
            categories[fold(name)] = CategoryMatcher(name, partial(is_category, stored, span.start))
        elif column.time:
            by_name[name] = "date" if column.time == "date" else "timestamp"
        else:
            by_name[name] = "number" if table is None else "integer"
    if offset := model._optional("offsetCol") or contents.offset:
        by_name[offset] = "number"
    conventions = _load_conventions(spark, path, [*by_name, model.getLabelCol()])
    return TypeHints(by_name, conventions=conventions, categories=categories, width=contents.schema.columns[0].slots)


def collect_role_hints(stage: BoostingParams, params: Sequence[str] = tuple(_ROLE_HINTS)) -> dict[str, TypeHint]:
    """Return the type hints of the columns that `params` name, such as the weight and query columns."""
    return {name: _ROLE_HINTS[param] for param in params if (name := stage._optional(param))}


def _load_conventions(spark: SparkSession, path: str, names: Sequence[str]) -> Conventions:
    """Load the conventions saved in the model's `reading` folder.

    Version 1 stores a single decimal mark, which is applied to all the columns in `names`.
    """
    folder = uri.join(path, _FOLDER)
    if interruption := find_interruption(spark, path):  # the folder may be just what has not arrived
        raise ModelFileError(interruption)
    if os.path.isfile(path) or not exists(spark, folder):
        return Conventions(separator=None)
    try:
        lines = spark.read.text(folder).collect()
        saved = json.loads(lines[0].value if lines else "{}")  # overwriting over Spark Connect leaves the folder empty
        if saved.pop("version", 1) <= _VERSION:
            marks = dict.fromkeys(map(fold, names), mark) if (mark := saved.pop("decimal", None)) else {}
            return Conventions(**{"separator": None, "marks": marks} | saved)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ModelFileError(f"The folder {_FOLDER} of the model at {path} is damaged.") from None
    raise ModelFileError(f"The model at {path} was saved by a newer release of spark-gbdt. Upgrade to read it.")
