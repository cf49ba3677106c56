"""A GPU worker's side of the general way: each run of Arrow rows becomes a cuDF table as it arrives."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from spark_gbdt.cuda.table_source import cudf_kind
from spark_gbdt.data.columns import time_kind
from spark_gbdt.data.device_features import SHARE_OF_GPU, SHARE_OF_HOST, NeedsHost, is_categorical, rows_on_device
from spark_gbdt.data.raw import RawRows, rows_of_table
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.schema import InputColumn
from spark_gbdt.data.sources import table_runs
from spark_gbdt.memory import free_host_bytes
from spark_gbdt.spark.decoder import Decoder


def upload_runs(
    batches: Iterable[pa.RecordBatch], roles: Roles, decoder: Decoder, free_bytes: int
) -> Iterator[RawRows]:
    """Rows that cuDF does not take stay on the host, and `decoder` is told why."""
    gpu_room, host_room = SHARE_OF_GPU * free_bytes, SHARE_OF_HOST * free_host_bytes()
    for table in table_runs(batches):
        try:
            numbers = table.select(_plain_numbers(table.schema, roles))
            if numbers.nbytes > gpu_room or table.nbytes > host_room:
                raise NeedsHost("the rows may not fit in memory")
            tables = decoder.tables()
            floats = tables.to_floats(list(tables.upload(numbers).values()), None)
        except NeedsHost as reason:
            decoder.note_host(reason)
            yield rows_of_table(table, roles, is_spillable=True)
            continue
        decoder.note_device(numbers.num_columns, len(roles.features))
        # A copy, since each column is a view that would keep its whole block in memory.
        others = table.drop_columns(numbers.column_names)
        rest = pa.table([pa.concat_arrays(column.chunks) for column in others.columns], schema=others.schema)
        gpu_room, host_room = gpu_room - floats.values.nbytes, host_room - rest.nbytes
        columns = [
            InputColumn(field.name, width, time_kind(field.type))
            for field, width in zip(numbers.schema, floats.widths, strict=True)
        ]
        yield rows_on_device(floats.values, columns, rest, roles)


def _plain_numbers(schema: pa.Schema, roles: Roles) -> list[str]:
    kinds = {name: schema.field(name).type for name in roles.features if name not in (roles.label, roles.weight)}
    if any(map(pa.types.is_struct, kinds.values())):
        raise NeedsHost("the input has a Vector, which may be sparse")
    names = [
        name
        for name, kind in kinds.items()
        if cudf_kind(kind) and not is_categorical(name, pa.types.is_list(kind), roles)
    ]
    if not names:
        raise NeedsHost("no feature is of a type that cuDF is used for")
    return names
