"""The table of each categorical feature, agreed between the workers."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.collective.base import Collective
from spark_gbdt.data.features import CategoryCounts

CATEGORIES_PER_COLUMN = 255  # a byte, less the missing bin
MAX_CATEGORIES = 4 * CATEGORIES_PER_COLUMN
# Each further column of bins costs as much as a feature, which values seen once or twice do not repay.
_LEAST_ROWS_PAST_ONE_COLUMN = 3


def commonest_values(
    counted: Iterable[CategoryCounts], categorical: Collection[int], collective: Collective
) -> dict[int, pa.Array]:
    """For each feature the values that are kept, commonest first and then in value order."""
    parts = defaultdict(list)
    for feature, values, rows in counted:
        parts[feature].append(pa.table({"value": values, "rows": rows}))
    kept = {}
    for feature in sorted(categorical):
        gathered = collective.all_gather(_serialized(_totals(parts.pop(feature, []))))
        totals = _totals([pa.ipc.open_stream(payload).read_all() for payload in gathered])
        ranked = totals.sort_by([("rows", "descending"), ("value", "ascending")]).slice(0, MAX_CATEGORIES)
        common = np.count_nonzero(ranked["rows"].to_numpy() >= _LEAST_ROWS_PAST_ONE_COLUMN)
        kept[feature] = ranked["value"].slice(0, max(CATEGORIES_PER_COLUMN, int(common))).combine_chunks()
    return kept


def table_and_codes(commonest: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values in code order, and the code of each value in the order given."""
    table = commonest.sort()
    return table, pc.index_in(commonest, value_set=table).to_numpy()


def _totals(parts: list[pa.Table]) -> pa.Table:
    parts = [part for part in parts if part.num_rows]
    if not parts:
        return pa.table({"value": pa.array([], pa.int64()), "rows": pa.array([], pa.int64())})
    summed = pa.concat_tables(parts).group_by("value", use_threads=False).aggregate([("rows", "sum")])
    return pa.table({"value": summed["value"], "rows": summed["rows_sum"]})


def _serialized(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
