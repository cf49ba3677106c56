"""Opens the matrices and tables that users pass, and cuts them into batches of a size that is efficient to encode."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.features.values.columns import read_numbers
from spark_gbdt.features.values.pandas_frames import frame_to_table
from spark_gbdt.features.values.spark_times import check_pandas_times
from spark_gbdt.features.values.struct_fields import add_arrow_fields, add_pandas_fields
from spark_gbdt.features.values.vectors import unpacked_row_bytes
from spark_gbdt.utils.arrays import Array, is_on_device
from spark_gbdt.utils.limits import BLOCK_ROWS, check_feature_count
from spark_gbdt.utils.memory import count_bytes
from spark_gbdt.utils.sparse import SparseMatrix

CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError)  # from converting objects to Arrow
_BATCH_BYTES = 128 << 20  # the target size of a batch


def is_matrix(data: Any) -> bool:
    """Return whether `data` is a NumPy, CuPy or SciPy matrix rather than a table."""
    return isinstance(data, np.ndarray) or is_on_device(data) or _is_scipy(data)


def is_spark_frame(data: Any) -> bool:
    """Return whether `data` comes from PySpark, without importing PySpark."""
    return type(data).__module__.startswith("pyspark.")


def matrix_batches(matrix: Any, is_cut: bool) -> Iterator[Array]:
    """Check a matrix and yield it in batches of rows. A SciPy matrix yields `SparseMatrix` batches.

    A dense matrix is best left in one batch, up to `BLOCK_ROWS` rows. Set `is_cut` for small batches if its rows
    will be copied anyway.
    """
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise DataError(
            f"A matrix must have two dimensions and hold numbers, but has shape {matrix.shape} and type {matrix.dtype}."
        )
    check_feature_count(matrix.shape[1])
    if isinstance(matrix, np.ma.MaskedArray):
        matrix = np.ma.filled(matrix.astype(np.float64), np.nan)
    if not _is_scipy(matrix):
        matrix, rows = matrix if is_on_device(matrix) else np.asarray(matrix), max(len(matrix), 1)
        step = max(1, _BATCH_BYTES // (8 * max(matrix.shape[1], 1))) if is_cut else BLOCK_ROWS
        yield from (matrix[first : first + step] for first in range(0, rows, step))
        return
    compressed = _to_csr(matrix)
    entries_per_batch = _BATCH_BYTES // 16
    bounds = compressed.starts.searchsorted(np.arange(entries_per_batch, len(compressed.values), entries_per_batch))
    for first, end in pairwise(sorted({*range(0, len(compressed), BLOCK_ROWS), *bounds.tolist(), len(compressed)})):
        yield compressed[first:end]


def _to_csr(matrix: Any) -> SparseMatrix:
    """Convert a SciPy matrix, sharing its memory if it is canonical CSR. Duplicate entries add up, as in SciPy."""
    # Check a new object, since SciPy's checks modify the matrix, and it caches their outcome.
    given = matrix.tocsr()
    try:
        rows = type(given)((given.data, given.indices, given.indptr), shape=given.shape)
        rows.check_format()
    except ValueError as error:
        raise DataError(f"The sparse matrix is malformed: {error}.") from None
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    starts, features = rows.indptr.astype(np.int64), rows.indices.astype(np.int32, copy=False)
    return SparseMatrix(starts, features, rows.data, rows.shape[1])


def iterate_columns(matrix: Array, features: Sequence[int]) -> Iterator[Array]:
    """Yield the values of each of `features` as a dense column, whether the matrix is dense or sparse."""
    if isinstance(matrix, SparseMatrix):
        return matrix.dense_columns(features)
    return (matrix[:, feature] for feature in features)


def open_table(
    data: Any, wanted: Sequence[str] | None = None, zones: Mapping[str, str] | None = None
) -> pa.RecordBatchReader:
    """Open any supported table as an Arrow stream. Columns other than `wanted` may be left out.

    A `wanted` field of a struct, such as `address.city`, becomes a column of that name. `zones` has the zone in which
    a model reads naive times, by column.
    """
    reader = _with_seconds(add_arrow_fields(_open_columns(data, wanted), wanted))
    if not (zones and "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)):
        return reader
    table = reader.read_all()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in zones and pa.types.is_timestamp(column.type) and column.type.tz is None:
            check_pandas_times(name, column, zones[name])
    return table.to_reader()


def _open_columns(data: Any, wanted: Sequence[str] | None) -> pa.RecordBatchReader:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        data = add_pandas_fields(data, wanted)
        present = [str(name) for name in data.columns]
        if wanted is not None and set(wanted) <= set(present):
            data = data.loc[:, np.isin(present, wanted)]
        try:
            return frame_to_table(data).to_reader()
        except CONVERSION_ERRORS as error:
            raise DataError(f"The pandas frame cannot be read: {'; '.join(map(str, error.args))}") from None
    cudf = sys.modules.get("cudf")
    if cudf is not None and isinstance(data, cudf.DataFrame):  # its Arrow stream would hold the index as a column
        if wanted is not None and set(wanted) <= set(data.columns):
            data = data[list(dict.fromkeys(wanted))]
        return data.to_arrow(preserve_index=False).to_reader()
    if isinstance(data, pa.RecordBatch):
        return pa.Table.from_batches([data]).to_reader()
    if is_spark_frame(data):
        raise DataError("A Spark DataFrame goes to GBDTClassifier, GBDTRegressor or their models.")
    if not hasattr(data, "__arrow_c_stream__"):
        raise DataError(
            f"Cannot read a {type(data).__name__}. Pass an Arrow table or stream, a pandas, Polars or cuDF frame, "
            "or a NumPy, CuPy or SciPy matrix."
        )
    try:
        return pa.RecordBatchReader.from_stream(data)
    except CONVERSION_ERRORS as error:
        raise DataError(f"The {type(data).__name__} cannot be read as a table: {error}") from None


def _with_seconds(reader: pa.RecordBatchReader) -> pa.RecordBatchReader:
    """Return the stream with each column of durations as a number of seconds."""
    schema = reader.schema
    if not (durations := [index for index, dtype in enumerate(schema.types) if pa.types.is_duration(dtype)]):
        return reader
    for index in durations:
        schema = schema.set(index, pa.field(schema.names[index], pa.float64()))

    def convert(batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = batch.columns
        for index in durations:
            arrays[index] = pa.array(read_numbers(schema.names[index], pa.chunked_array([arrays[index]])))
        return pa.record_batch(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(convert, reader))


def table_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield tables of roughly `_BATCH_BYTES`, by joining small batches and slicing large ones without copying."""
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0.0
    for batch in batches:
        row_bytes = max(1.0, count_bytes(batch) / max(1, batch.num_rows)) + sum(map(unpacked_row_bytes, batch.columns))
        step = max(1, int(_BATCH_BYTES / row_bytes))
        for first in range(0, batch.num_rows, step):
            pending.append(batch if step >= batch.num_rows else batch.slice(first, step))
            pending_bytes += row_bytes * pending[-1].num_rows
            if pending_bytes >= _BATCH_BYTES / 2:
                yield pa.Table.from_batches(pending)
                pending, pending_bytes = [], 0.0
    if pending:
        yield pa.Table.from_batches(pending)


def _is_scipy(data: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(data))
