"""The worker's side of the shuffle, which decodes the blocks that `driver.shuffle` sends."""

from collections.abc import Iterable, Iterator

import pyarrow as pa


def receive_rows(shuffled: Iterable[pa.RecordBatch], names: list[str]) -> Iterator[pa.RecordBatch]:
    """Decode the shuffled blocks into batches with the column names `names`, without copying."""
    schema = None
    for batch in shuffled:
        for block, worker, shares, stored_schema in zip(*batch.columns, strict=True):
            if schema is None:
                fields = pa.ipc.read_schema(stored_schema.as_buffer())
                schema = pa.schema(zip(names, fields.types, strict=True))
            rows = pa.ipc.read_record_batch(block.as_buffer(), schema)
            yield _slice_share(rows, worker.as_py(), shares.as_py())


def _slice_share(rows: pa.RecordBatch, worker: int, shares: int) -> pa.RecordBatch:
    """Return this worker's slice of a block that `shares` workers split between them."""
    if shares == 1:
        return rows
    return rows[len(rows) * worker // shares : len(rows) * (worker + 1) // shares]
