"""Reads columns with cuDF, and converts them to float32 on the GPU.

All work is on CuPy's current stream, which orders the calls of the two libraries. cuDF's allocator holds a column only
until it is converted. The floats are in the fit's memory pool, and so are the exact values of a column that they round.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import cupy
import numpy as np
import pyarrow as pa
import pylibcudf

from spark_gbdt.backends.cuda.arrays import functions as xp
from spark_gbdt.backends.cuda.cudf_source import (
    FINDINGS,
    HAS_ARRAY,
    HAS_MISSING,
    HAS_OTHER_LENGTH,
    HAS_ROUNDED,
    TYPE_CODES,
    CudfFallback,
    DeviceFloats,
    cudf_kind,
    program,
)
from spark_gbdt.backends.cuda.source import OPTIONS

_THREADS = 256
_MAX_SLOT_BLOCKS = 16


def read_row_groups(files: Sequence[tuple[str, list[int]]], schema: pa.Schema, rows: int) -> dict[str, Any]:
    """Read the columns of `schema` from these row groups of local files, which must all have one Parquet schema."""
    with _fall_back_on_failure():
        source = pylibcudf.io.SourceInfo([path for path, _ in files])
        builder = pylibcudf.io.parquet.ParquetReaderOptions.builder(source)
        options = builder.use_pandas_metadata(False).use_arrow_schema(False).build()
        options.set_column_names(schema.names)
        options.set_row_groups([row_groups for _, row_groups in files])
        read = pylibcudf.io.parquet.read_parquet(options, stream=cupy.cuda.get_current_stream())
    return _check_columns(dict(zip(read.column_names(), read.tbl.columns(), strict=True)), schema, rows)


def to_floats(columns: Sequence[Any], chosen: np.ndarray | None) -> DeviceFloats:
    """Convert the `chosen` rows of these columns, or all rows if it is None. There must be at least one row."""
    rows = columns[0].size() if chosen is None else len(chosen)
    widths = [_width(column) for column in columns]
    values = xp.empty((sum(width or 1 for width in widths), rows), np.float32)
    findings = cupy.zeros((len(columns), len(FINDINGS)), np.uint8)
    device_chosen = None
    if chosen is not None:
        device_chosen = cupy.empty(rows, np.int32)
        device_chosen.set(chosen.astype(np.int32, copy=False))
    kernel, first_slots = _kernel(cupy.cuda.Device().id), [0, *accumulate(width or 1 for width in widths)]

    def convert(index: int, exact_values: Any) -> None:
        column, width = columns[index], widths[index]
        leaf = _leaf(column)
        arrays = (_address(column.child(0).data()), _mask(column)) if width else (0, 0)
        source = (_address(leaf.data()), TYPE_CODES[leaf.type().id().name], _mask(leaf), *arrays, width or 1)
        grid = (-(-rows // _THREADS), min(width or 1, _MAX_SLOT_BLOCKS))
        results = (values[first_slots[index]], exact_values, findings[index])
        kernel(grid, (_THREADS,), (*source, device_chosen, rows, *results))

    for index in range(len(columns)):
        convert(index, None)
    flags = findings.get()
    if any(width and (row[HAS_OTHER_LENGTH] or not row[HAS_ARRAY]) for width, row in zip(widths, flags, strict=True)):
        raise CudfFallback("arrays differ in length, or are all null")
    exact = {}
    for index in np.flatnonzero(flags[:, HAS_ROUNDED]).tolist():
        dtype = np.int64 if _leaf(columns[index]).type().id().name == "INT64" else np.float64
        with _fall_back_on_failure():
            exact[first_slots[index]] = xp.empty((widths[index] or 1, rows), dtype)
        convert(index, exact[first_slots[index]])
    cupy.cuda.get_current_stream().synchronize()  # the columns may now be freed
    return DeviceFloats(values, widths, flags[:, HAS_MISSING].astype(bool).tolist(), exact)


@cache
def _kernel(device: int) -> Any:
    return cupy.RawModule(code=program(), options=OPTIONS).get_function("to_floats")


@contextmanager
def _fall_back_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # cuDF raises most of the built-in types
        raise CudfFallback(f"cuDF failed with {type(error).__name__}: {' '.join(str(error).split())}") from None


def _check_columns(columns: dict[str, Any], schema: pa.Schema, rows: int) -> dict[str, Any]:
    """Return the columns if their sizes, types and offsets are as expected, since the kernel reads raw memory."""
    for field in schema:
        column = columns.get(field.name)
        if (
            column is None
            or (column.size(), _is_list(column)) != (rows, pa.types.is_list(field.type))
            or _leaf(column).type().id().name != cudf_kind(field.type)
            or any(part.offset() for part in (column, *column.children()))
            or (_is_list(column) and column.child(0).type().id() != pylibcudf.TypeId.INT32)
        ):
            raise CudfFallback(f"cuDF does not give {field.name!r} as {rows:,} rows of {field.type}")
    return columns


def _is_list(column: Any) -> bool:
    return bool(column.type().id() == pylibcudf.TypeId.LIST)


def _leaf(column: Any) -> Any:
    """Return the column that holds the values: a list column's elements, or else the column itself."""
    return column.child(1) if _is_list(column) else column


def _width(column: Any) -> int | None:
    """Return the length that a list column's arrays have if all are equally long, which the kernel checks."""
    return max(_leaf(column).size() // max(column.size() - column.null_count(), 1), 1) if _is_list(column) else None


def _mask(column: Any) -> int:
    return _address(column.null_mask()) if column.null_count() else 0


def _address(span: Any) -> int:
    return 0 if span is None else int(span.ptr)
