"""Adds score columns to a DataFrame lazily: with functions in the JVM where it can, and else in Python workers."""

import logging
import uuid
from collections.abc import Mapping

from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.model.booster import contents_of
from spark_gbdt.spark.driver.python_scoring import add_python_scores
from spark_gbdt.spark.driver.score_columns import Output, Scores, ScoringInput, add_guard
from spark_gbdt.spark.runtime.jar import JarUnavailable
from spark_gbdt.spark.schema.columns import path_of
from spark_gbdt.spark.scoring.functions import check_session, open_function
from spark_gbdt.spark.scoring.messages import Signature

logger = logging.getLogger(__name__)


def add_scores(
    frame: DataFrame, source: ScoringInput, device: str, scores: Scores, outputs: Mapping[str, Output]
) -> DataFrame:
    """Append a column for each name in `outputs`."""
    if reason := find_python_reason(frame.sparkSession, device):
        level = logging.INFO if device == "cuda" else logging.WARNING
        logger.log(level, "transform scores in Python workers and not in the JVM, because %s.", reason)
        return add_python_scores(frame, source, device, scores, outputs)
    return _add_jvm_scores(frame, source, scores, outputs)


def find_python_reason(spark: SparkSession, device: str) -> str | None:
    """Return why Python workers must compute the scores, as a clause, or None if the JVM can."""
    if device == "cuda":
        return "device is 'cuda'"
    try:
        check_session(spark)
    except JarUnavailable as error:
        return str(error)
    return None


def _add_jvm_scores(frame: DataFrame, source: ScoringInput, scores: Scores, outputs: Mapping[str, Output]) -> DataFrame:
    """Append the columns. One expression gives the margins, and each column follows from those."""
    orders = [source.slot_orders.get(field.name, ()) for field in source.features]
    offsets, margins = [source.offset] if source.offset else [], f"gbdt_{uuid.uuid4().hex}"
    offset_name = source.offset.name if source.offset else None
    signature = Signature(source.booster.input_columns, offset_name, orders, scores.thresholds, scores.main_output)
    frame, guard = add_guard(frame)
    with open_function(frame.sparkSession, contents_of(source.booster), source.rounds, signature) as call:
        frame = frame.withColumn(margins, call("margins", [*map(path_of, source.features + offsets), guard]))
        built = [output.build(call(str(output.field), [margins]), name) for name, output in outputs.items()]
        return frame.select("*", *built).drop(guard, margins)
