"""The driver's side of the shuffle, which carries a DataFrame's rows to the workers where the jar cannot be used.

The rows travel in blocks: binary values that each hold an Arrow batch without its schema.
"""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types

from spark_gbdt.spark.compat.api_changes import repartition_by_id
from spark_gbdt.spark.schema.columns import arrow_type, for_arrow, path_of, suits_arrow

# The first block of this many partitions is split among all workers, so that a small input reaches every worker too.
_SHARED_BLOCKS = 8
_INDEX_BITS = 33  # the low bits of monotonically_increasing_id, which number the rows within a partition

# The JVM copies a block several times on its way to a worker. That is twice as fast while it fits the CPU's cache.
_BLOCK_BYTES = 1 << 20


def repartition_to_workers(frame: DataFrame, workers: int) -> DataFrame:
    """Distribute the rows' blocks round-robin into one partition per worker, which `receive_rows` reads.

    The columns are `block`, `worker`, `shares` (how many workers split the block) and the Arrow `schema`.
    """
    selected = frame.select(*map(_prepare_column, frame.schema))
    numbered = _encode_blocks(selected).withColumn("id", functions.monotonically_increasing_id())
    partition, index = functions.shiftright("id", _INDEX_BITS), functions.col("id") % (1 << _INDEX_BITS)
    is_shared = (index == 0) & (partition < _SHARED_BLOCKS)
    all_workers = functions.sequence(functions.lit(0), functions.lit(workers - 1))
    round_robin = (partition + index) % workers
    addressed = numbered.select(
        "block",
        functions.explode(functions.when(is_shared, all_workers).otherwise(functions.array(round_robin.cast("int")))),
        functions.when(is_shared, workers).otherwise(1),
    ).toDF("block", "worker", "shares")
    # Always shuffle: a barrier stage refuses unions and coalesces, and the user's steps keep all the cores.
    shuffled = repartition_by_id(addressed, workers, "worker")
    schema = pa.schema((field.name, arrow_type(field)) for field in selected.schema)
    return shuffled.withColumn("schema", functions.lit(schema.serialize().to_pybytes()))


def _prepare_column(field: types.StructField) -> Column | str:
    return path_of(field) if suits_arrow(field) else for_arrow(field).alias(field.name, metadata=field.metadata)


def _encode_blocks(frame: DataFrame) -> DataFrame:
    """Return a DataFrame with the one binary column `block`, which holds the rows in blocks of about 1 MB."""

    # A local function is pickled by value, so the tasks do not import this package and pyspark.ml.
    def serialize(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            # A block has no schema, so its layout must not depend on useLargeVarTypes.
            columns = [
                column.cast(pa.string()) if column.type == pa.large_string() else column for column in batch.columns
            ]
            rows = pa.record_batch(columns, names=batch.schema.names)
            step = max(-(-len(rows) // max(rows.nbytes // _BLOCK_BYTES, 1)), 1)
            for start in range(0, len(rows), step):
                block = rows.slice(start, step).serialize().to_pybytes()
                yield pa.record_batch({"block": pa.array([block], pa.binary())})

    return frame.mapInArrow(serialize, "block binary")
