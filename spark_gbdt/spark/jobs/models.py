"""A job's model: loading and saving it, and what it wants of the columns that it is to score."""

import json
import os
import posixpath
from dataclasses import replace

from pyspark.sql import SparkSession, functions

from spark_gbdt.boosting.objectives import OBJECTIVES
from spark_gbdt.data.known import ordered_like
from spark_gbdt.errors import ModelFileError
from spark_gbdt.model.booster import Booster
from spark_gbdt.spark.classification import GBDTClassificationModel
from spark_gbdt.spark.jobs.inputs.kinds import Wish, Wishes
from spark_gbdt.spark.jobs.inputs.reading import exists
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.persistence import ModelReader
from spark_gbdt.spark.ranking import GBDTRankingModel
from spark_gbdt.spark.regression import GBDTRegressionModel

_SPELLING = "reading"  # a folder beside Spark's own, with one line of JSON
MODEL_FOLDERS = {"metadata", "booster", _SPELLING}

_MODELS = {"classification": GBDTClassificationModel, "regression": GBDTRegressionModel, "ranking": GBDTRankingModel}


def load_model(spark: SparkSession, path: str) -> BoostingModel:
    """From a Spark model's folder, or from the local file that `Booster.save` wrote."""
    if not os.path.isfile(path):
        return ModelReader(*_MODELS.values()).session(spark).load(path)
    booster = Booster.load(path)
    return _MODELS[OBJECTIVES[booster.objective].task](booster).setInputCols(booster.input_columns)


def save_model(spark: SparkSession, model: BoostingModel, path: str, spelling: Wishes) -> None:
    """If -999 meant missing in training, it must in scoring."""
    model.write().session(spark).save(path)
    kept = {"missing": spelling.missing, "date_formats": spelling.date_formats, "decimal": spelling.decimal}
    if any(kept.values()):
        spark.range(1, numPartitions=1).select(functions.lit(json.dumps(kept))).write.text(
            posixpath.join(path, _SPELLING)
        )


def wishes_of(spark: SparkSession, model: BoostingModel, path: str) -> Wishes:
    contents = model.booster._contents
    names = ordered_like(model.booster.input_columns, model._feature_columns()[1])
    by_name: dict[str, Wish] = {}
    categories = {}
    for name, (column, span) in zip(names, contents.schema.spans(), strict=False):
        table = contents.schema.categories.get(span.start) if column.slots is None else None
        if table is not None and table.is_text:
            by_name[name], categories[name] = "text", table.values
        elif column.time:
            by_name[name] = "date" if column.time == "date" else "timestamp"
        else:
            by_name[name] = "number" if table is None else "whole"
    if offset := model._optional("offsetCol") or contents.offset:
        by_name[offset] = "number"
    wishes = Wishes(by_name, categories=categories, width=contents.schema.columns[0].slots)
    if os.path.isfile(path) or not exists(spark, posixpath.join(path, _SPELLING)):
        return wishes
    try:
        kept = json.loads(spark.read.text(posixpath.join(path, _SPELLING)).collect()[0].value)
        return replace(wishes, missing=kept["missing"], date_formats=kept["date_formats"], decimal=kept["decimal"])
    except (ValueError, LookupError, TypeError):
        raise ModelFileError(f"The folder {_SPELLING} of the model at {path} is damaged.") from None
