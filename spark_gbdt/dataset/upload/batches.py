"""Hands each Arrow batch to cuDF while the next ones arrive."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.backends.cuda.cudf_source import CudfFallback, DeviceFloats, cudf_kind
from spark_gbdt.dataset.raw_rows import RawRows, rows_of_table, rows_on_device
from spark_gbdt.dataset.upload.decoder import CudfBudget, Decoder, import_cudf_early, needs_host
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values.columns import time_kind
from spark_gbdt.features.values.inputs import table_batches

_MAX_BATCHES_AT_ONCE = 4  # batches in flight; each is held twice in host memory, and twice in GPU memory


def import_cudf_for(batches: Iterator[pa.RecordBatch], roles: Roles) -> Iterator[pa.RecordBatch]:
    """Start importing cuDF in the background if it would take any of these columns. Return the same batches."""
    first = list(islice(batches, 1))
    with suppress(CudfFallback):  # `upload_batches` gets the same exception, and reports it
        if first and _select_numeric_columns(first[0].schema, roles):
            import_cudf_early()
    return chain(first, batches)


def upload_batches(
    batches: Iterable[pa.RecordBatch], roles: Roles, decoder: Decoder, threads: int, free_bytes: int
) -> Iterator[RawRows]:
    """Yield the rows in batches, with their numeric features on the GPU where possible.

    All `batches` must have one schema. Rows that cuDF does not take stay on the host, and `decoder` records why.
    """

    def on_host(table: pa.Table, reason: object) -> RawRows:
        decoder.note_host(reason)
        return rows_of_table(table, roles, is_spillable=True)

    budget = CudfBudget(free_bytes)
    arriving = table_batches(batches)
    held = deque(islice(arriving, 1))
    if not held:
        return
    host_tables = chain(_drain(held), arriving)
    try:
        names = _select_numeric_columns(held[0].schema, roles)
        times = [time_kind(dtype) for dtype in held[0].select(names).schema.types]
        _hold_during_import(arriving, held, decoder, budget.host_bytes)
        tables = decoder.load_cudf()
    except CudfFallback as reason:
        for table in host_tables:
            yield on_host(table, reason)
        return
    max_in_flight, upload = min(threads, _MAX_BATCHES_AT_ONCE), tables.on_this_stream(_upload_table)
    uploads: deque[Future[tuple[pa.Table, DeviceFloats | CudfFallback]]] = deque()

    def finish_upload() -> RawRows:
        table, floats = uploads.popleft().result()
        if isinstance(floats, CudfFallback):
            return on_host(table, floats)
        decoder.note_device(len(names), len(roles.features))
        columns = map(InputColumn.of_numbers, names, floats.widths, times)
        budget.exact_bytes -= floats.exact_bytes
        return rows_on_device(floats, list(columns), table, roles, threads)

    with ThreadPoolExecutor(max_in_flight, "spark-gbdt") as pool:
        for table in host_tables:
            budget.gpu_bytes -= _count_float_bytes(table.select(names))
            budget.host_bytes -= table.drop_columns(names).nbytes
            if budget.shortage:
                yield on_host(table, budget.shortage)
            else:
                uploads.append(pool.submit(upload, table, names, tables))
            while uploads and (len(uploads) > max_in_flight or uploads[0].done()):
                yield finish_upload()
        while uploads:
            yield finish_upload()


def _select_numeric_columns(schema: pa.Schema, roles: Roles) -> list[str]:
    """Return the names of the columns that cuDF takes, in feature order, or raise `CudfFallback`."""
    types = dict(zip(schema.names, schema.types, strict=True))
    dtypes = {name: types[name] for name in roles.features if name not in roles.targets}
    if any(map(pa.types.is_struct, dtypes.values())):
        raise CudfFallback("the input has a Vector, which may be sparse")
    names = [
        name
        for name, dtype in dtypes.items()
        if cudf_kind(dtype) and not needs_host(name, pa.types.is_list(dtype), roles)
    ]
    if not names:
        raise CudfFallback("no feature is of a type that cuDF is used for")
    return names


def _hold_during_import(
    arriving: Iterator[pa.Table], held: deque[pa.Table], decoder: Decoder, max_bytes: float
) -> None:
    """Keep receiving tables into `held`, up to `max_bytes` bytes, while cuDF is being imported.

    Raise `CudfFallback` if all rows arrive first, since the host then finishes sooner than cuDF would.
    """
    while decoder.is_importing() and (max_bytes := max_bytes - held[-1].nbytes) > 0:
        if (table := next(arriving, None)) is not None:
            held.append(table)
        elif decoder.is_importing():
            raise CudfFallback("all rows arrived before cuDF had been imported")


def _drain(held: deque[pa.Table]) -> Iterator[pa.Table]:
    while held:
        yield held.popleft()


def _upload_table(table: pa.Table, names: list[str], tables: Any) -> tuple[pa.Table, DeviceFloats | CudfFallback]:
    """Upload the columns `names` as floats, and return the remaining columns with those floats.

    If cuDF cannot take them, return all columns and the reason.
    """
    table = _combine_chunks(table)
    try:
        return table.drop_columns(names), tables.to_floats(list(tables.upload(table.select(names)).values()), None)
    except CudfFallback as reason:
        return table, reason.with_traceback(None)


def _combine_chunks(table: pa.Table) -> pa.Table:
    """Copy each column into one array. Even one chunk is copied, since it keeps its entire block in memory."""
    if table.column(0).num_chunks > 1:
        return table.combine_chunks()
    return pa.table([pa.concat_arrays(column.chunks) for column in table.columns], schema=table.schema)


def _count_float_bytes(numbers: pa.Table) -> int:
    """Return the table's size as a float32 matrix, with each array column as wide as its longest array."""
    arrays = [numbers.column(index) for index, dtype in enumerate(numbers.schema.types) if pa.types.is_list(dtype)]
    slots = sum(pc.max(pc.list_value_length(column)).as_py() or 0 for column in arrays)
    return int(4 * numbers.num_rows * (numbers.num_columns - len(arrays) + slots))
