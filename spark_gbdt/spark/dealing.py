"""Carries the rows of any DataFrame to the workers."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame, functions

from spark_gbdt.spark.columns import for_arrow


def deal_rows(frame: DataFrame, workers: int) -> DataFrame:
    """A frame with one partition for each worker, which `receive_rows` reads."""
    selected = frame.select([for_arrow(field).alias(field.name) for field in frame.schema.fields])
    # Always shuffle: a barrier stage refuses unions and coalesces, and the user's own steps keep all the cores.
    if workers == 1:
        return selected.repartition(1)
    # Without a key, Spark would sort every partition first.
    return selected.repartition(workers, functions.monotonically_increasing_id())


def receive_rows(dealt: Iterable[pa.RecordBatch], names: list[str]) -> Iterator[pa.RecordBatch]:
    return (batch.rename_columns(names) for batch in dealt)
