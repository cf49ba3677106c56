"""Describes what a `transform` reads and what it gives, for the JVM and for Python workers alike."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.types import DataType, StructField

from spark_gbdt.features.batch_features import TableFeatures
from spark_gbdt.features.slot_order import SlotOrders
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.spark.executor.score_task import Result
from spark_gbdt.spark.schema.columns import arrow_type


class StoredVector(VectorUDT):
    """A Vector type that is pickled as its underlying struct, so that a Python worker need not import pyspark.ml."""

    def __reduce__(self) -> tuple[Any, ...]:
        return types.StructType, (self.sqlType().fields,)

    def jsonValue(self) -> dict[str, Any]:
        return VectorUDT().jsonValue()


@dataclass(frozen=True)
class Scores:
    """What scoring gives for a row: a struct of `spark_type`, which `compute` builds for a batch in a Python worker.

    The JVM computes the same fields from `thresholds` and `main_output`.
    """

    spark_type: DataType
    compute: Result
    thresholds: Sequence[float] | None = None
    main_output: int = 0


@dataclass(frozen=True)
class Output:
    """An output column: a field of the scores, or all of them, with its ML attributes and any last step."""

    field: str | None
    attributes: dict[str, Any] | None = None
    finish: Callable[[Column], Column] = lambda value: value

    def build(self, value: Column, name: str) -> Column:
        """Return the output column for the field's value."""
        return self.finish(value).alias(name, **({"metadata": {"ml_attr": self.attributes}} if self.attributes else {}))


@dataclass(frozen=True)
class ScoringInput:
    """The columns that a booster, or its first `rounds` rounds, scores. `features` are in the booster's order."""

    booster: Booster
    rounds: int | None
    features: list[StructField]
    slot_orders: SlotOrders
    offset: StructField | None

    def check_types(self) -> None:
        """Encode an empty table, to raise on the driver if a column has, say, dates where the model takes numbers."""
        names = self.booster.input_columns
        empty = pa.table([pa.array([], arrow_type(feature)) for feature in self.features], names=names)
        TableFeatures(empty, names).encode(contents_of(self.booster).schema)


def add_guard(frame: DataFrame) -> tuple[DataFrame, str]:
    """Return the frame with one more column, and its name. A function that takes it sees only this frame's rows.

    Spark moves a filter on a function's result down, below joins and among other filters. There the function would
    get rows that the user has removed, and might refuse them. The column is one exploded element, so a filter that
    needs it stays above. Unlike a non-deterministic step, it lets filters on the other columns through.
    """
    name = f"gbdt_{uuid.uuid4().hex}"
    return frame.withColumn(name, functions.explode(functions.array(functions.lit(True)))), name
