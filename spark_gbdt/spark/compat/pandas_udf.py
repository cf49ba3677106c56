"""Wraps a function of Arrow columns as a pandas UDF, for Spark before 4.1, which has no Arrow UDF.

pandas would round long integers beside a null, and shift or overflow times. So those are sent in other forms.
"""

from collections.abc import Iterator, Sequence

import pandas as pd
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, functions, types

from spark_gbdt.spark.compat.pandas_task import PandasTask, Run
from spark_gbdt.spark.runtime.shipping import Shipped
from spark_gbdt.spark.schema.columns import arrow_type, for_arrow


def call_through_pandas(
    run: Run, fields: Sequence[types.StructField], result_type: types.DataType, guard: Column
) -> Column:
    """Return the column that `run` computes from the fields.

    `run` gets one array for each field, and yields arrays of `result_type`. Vectors inside a struct must be dense.
    `guard` is one more argument of the UDF, which `run` does not get.
    """
    task = Shipped(PandasTask(run, list(map(arrow_type, fields))))
    arguments = [guard, *(part for field in fields for part in _encode_column(for_arrow(field), field.dataType))]

    def gbdt_score(batches: Iterator[tuple[pd.Series, ...]]) -> Iterator[pd.Series]:
        return task(batch[1:] for batch in batches)

    is_vector = isinstance(result_type, VectorUDT)
    score = functions.pandas_udf(gbdt_score, _to_pandas_udf_type(VectorUDT.sqlType() if is_vector else result_type))  # type: ignore[call-overload]
    return _to_vector(score(*arguments)) if is_vector else _restore_vectors(score(*arguments), result_type)


def _to_vector(stored: Column) -> Column:
    """Convert a Vector's stored fields to a Vector, through JSON.

    A pandas UDF cannot return a Vector, and only the JSON reader makes a sparse one from its stored fields.
    """
    text = functions.to_json(functions.struct(stored.alias("vector")))
    return functions.from_json(text, types.StructType().add("vector", VectorUDT()))["vector"]


def _encode_column(column: Column, dtype: types.DataType) -> list[Column]:
    """Encode a column as one or two that pass through pandas exactly. `PandasTask` decodes them."""
    match dtype:
        case types.DateType():
            return [functions.unix_date(column)]
        case types.TimestampType():
            return _encode_column(functions.unix_micros(column), types.LongType())
        case types.TimestampNTZType():  # by its fields, since a cast would pass through the session's zone
            hours = functions.unix_date(column.cast("date")).cast("long") * 24 + functions.hour(column)
            micros = (functions.extract(functions.lit("SECOND"), column) * 10**6).cast("long")
            return _encode_column((hours * 60 + functions.minute(column)) * (60 * 10**6) + micros, types.LongType())
        case types.LongType():
            return [functions.coalesce(column, functions.lit(0)), column.isNull()]
        case types.ArrayType(elementType=types.LongType()):
            return [column.cast("array<string>")]
    return [column]


def _to_pandas_udf_type(dtype: types.DataType) -> types.DataType:
    """Return the type as Arrow gives it back: every field and element is nullable, and Vectors are arrays."""
    if isinstance(dtype, types.ArrayType):
        return types.ArrayType(dtype.elementType)
    if isinstance(dtype, types.StructType):
        return types.StructType([types.StructField(field.name, _to_pandas_udf_type(field.dataType)) for field in dtype])
    return types.ArrayType(types.DoubleType()) if isinstance(dtype, VectorUDT) else dtype


def _restore_vectors(result: Column, dtype: types.DataType) -> Column:
    if isinstance(dtype, types.StructType):
        members = (_restore_vectors(result[field.name], field.dataType).alias(field.name) for field in dtype)
        return functions.struct(*members)
    return array_to_vector(result) if isinstance(dtype, VectorUDT) else result
