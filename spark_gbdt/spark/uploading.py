"""A GPU worker's side of the general way: each run of Arrow rows becomes a cuDF table while the next ones arrive."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice

import pyarrow as pa

from spark_gbdt.cuda.table_source import cudf_kind
from spark_gbdt.data.columns import time_kind
from spark_gbdt.data.device_features import NeedsHost, rows_on_device
from spark_gbdt.data.raw import RawRows, rows_of_table
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.schema import InputColumn
from spark_gbdt.data.sources import table_runs
from spark_gbdt.memory import free_host_bytes
from spark_gbdt.spark.decoder import SHARE_OF_GPU, SHARE_OF_HOST, Decoder, import_cudf_early, may_be_categorical

_MOST_RUNS_JOINING = 4  # each is in memory twice


def import_cudf_for(batches: Iterator[pa.RecordBatch], roles: Roles) -> Iterator[pa.RecordBatch]:
    """Starts the import if cuDF would take any of these columns. Returns the same batches."""
    first = list(islice(batches, 1))
    with suppress(NeedsHost):  # `upload_runs` meets it again, and reports it
        if first and _plain_numbers(first[0].schema, roles):
            import_cudf_early()
    return chain(first, batches)


def upload_runs(
    batches: Iterable[pa.RecordBatch], roles: Roles, decoder: Decoder, threads: int, free_bytes: int
) -> Iterator[RawRows]:
    """The batches have one schema. Rows that cuDF does not take stay on the host, and `decoder` is told why."""
    gpu_room, host_room = SHARE_OF_GPU * free_bytes, SHARE_OF_HOST * free_host_bytes()
    arriving = table_runs(batches)
    held = deque(islice(arriving, 1))
    if not held:
        return
    runs = chain(_emptying(held), arriving)
    try:
        names = _plain_numbers(held[0].schema, roles)
        _hold_during_import(arriving, held, decoder, host_room)
        tables = decoder.tables()
    except NeedsHost as reason:
        decoder.note_host(reason)
        yield from (rows_of_table(table, roles, is_spillable=True) for table in runs)
        return
    at_once = min(threads, _MOST_RUNS_JOINING)
    with ThreadPoolExecutor(at_once, "spark-gbdt") as pool:
        for table in _joined_ahead(runs, pool, at_once):
            numbers, rest = table.select(names), table.drop_columns(names)
            try:
                if _float_bytes(numbers) > gpu_room:
                    raise NeedsHost("the rows may not fit in the GPU's memory")
                if rest.nbytes > host_room:
                    raise NeedsHost("the other columns may have to spill")
                floats = tables.to_floats(list(tables.upload(numbers).values()), None)
            except NeedsHost as reason:
                decoder.note_host(reason)
                yield rows_of_table(table, roles, is_spillable=True)
                continue
            decoder.note_device(len(names), len(roles.features))
            gpu_room, host_room = gpu_room - floats.values.nbytes, host_room - rest.nbytes
            columns = map(InputColumn, names, floats.widths, map(time_kind, numbers.schema.types))
            yield rows_on_device(floats.values, list(columns), rest, roles)


def _plain_numbers(schema: pa.Schema, roles: Roles) -> list[str]:
    """The columns that cuDF takes, in the order of the features."""
    types = dict(zip(schema.names, schema.types, strict=True))
    kinds = {name: types[name] for name in roles.features if name not in (roles.label, roles.weight)}
    if any(map(pa.types.is_struct, kinds.values())):
        raise NeedsHost("the input has a Vector, which may be sparse")
    names = [
        name
        for name, kind in kinds.items()
        if cudf_kind(kind) and not may_be_categorical(name, pa.types.is_list(kind), roles)
    ]
    if not names:
        raise NeedsHost("no feature is of a type that cuDF is used for")
    return names


def _hold_during_import(arriving: Iterator[pa.Table], held: deque[pa.Table], decoder: Decoder, room: float) -> None:
    """Receiving goes on meanwhile. If it ends first, the host is done sooner than cuDF would be."""
    while decoder.is_importing() and (room := room - held[-1].nbytes) > 0:
        if (table := next(arriving, None)) is not None:
            held.append(table)
        elif decoder.is_importing():
            raise NeedsHost("all rows arrived before cuDF had been imported")


def _emptying(held: deque[pa.Table]) -> Iterator[pa.Table]:
    while held:
        yield held.popleft()


def _joined_ahead(runs: Iterator[pa.Table], pool: Executor, at_once: int) -> Iterator[pa.Table]:
    joining: deque[Future[pa.Table]] = deque()
    for table in runs:
        joining.append(pool.submit(_joined, table))
        while joining and (len(joining) > at_once or joining[0].done()):
            yield joining.popleft().result()
    while joining:
        yield joining.popleft().result()


def _joined(table: pa.Table) -> pa.Table:
    """One array for each column. Even one chunk is copied, since it is a view that keeps its whole block in memory."""
    if table.column(0).num_chunks > 1:
        return table.combine_chunks()
    return pa.table([pa.concat_arrays(column.chunks) for column in table.columns], schema=table.schema)


def _float_bytes(numbers: pa.Table) -> int:
    """Of a joined table. A null array takes as much as any other."""
    arrays = [column.chunk(0) for column in numbers.columns if pa.types.is_list(column.type)]
    slots = sum(len(array.values) // max(len(array) - array.null_count, 1) for array in arrays)
    return int(4 * numbers.num_rows * (numbers.num_columns - len(arrays) + slots))
