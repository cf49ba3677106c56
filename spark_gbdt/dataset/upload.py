"""Takes a worker's Arrow batches to the GPU while later ones arrive, and counts their values there."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice

import pyarrow as pa

from spark_gbdt.backends.columns import TakesColumns
from spark_gbdt.backends.devices import Backend
from spark_gbdt.dataset.raw_rows import RawRows, rows_of_table
from spark_gbdt.features.batch_features import TableFeatures
from spark_gbdt.features.device.cudf_features import CudfFeatures
from spark_gbdt.features.device.upload import Upload, UploadedColumns
from spark_gbdt.features.roles import Roles
from spark_gbdt.utils.memory import free_host_bytes

# The share of free GPU memory that the columns may take. As much again is needed while they are encoded.
_SHARE_OF_GPU = 0.4
_SHARE_BESIDE_CUDF = 0.1  # for the other columns of rows that cuDF has decoded
# Every later step has a cost for each batch, which on a GPU exceeds that of a small one's rows. So batches are joined,
# and more of them if both the host and the GPU have much memory.
_MIN_JOINED, _MAX_JOINED = 3, 8
_FREE_BYTES_PER_JOINED = 4 << 30
_BATCHES_IN_FLIGHT = 2
_MAX_THREADS = 6  # more would mostly wait for each other to give up the GIL


def upload_rows(source: Iterable[RawRows], roles: Roles, backend: Backend) -> Generator[RawRows, None, None]:
    """Yield the same rows, with the features of Arrow tables also on the back end's GPU as far as they fit there."""
    if not isinstance(backend, TakesColumns):
        yield from source
        return
    free_bytes, used_share = backend.free_bytes(), 0.0
    joined = min(max(min(free_bytes, free_host_bytes()) // _FREE_BYTES_PER_JOINED, _MIN_JOINED), _MAX_JOINED)
    pending: deque[tuple[RawRows, Future[UploadedColumns]]] = deque()

    def finish() -> RawRows:
        raw, upload = pending.popleft()
        return raw.with_upload(upload.result(), roles)

    with ThreadPoolExecutor(min(backend.threads, _MAX_THREADS), "spark-gbdt") as pool:
        for parts in _group_batches(source, joined):
            raw = _join(parts, roles)
            is_cudf = isinstance(raw.features, CudfFeatures)
            features = raw.features.host if isinstance(raw.features, CudfFeatures) else raw.features
            if not isinstance(features, TableFeatures) or features.sparse_columns or not features.rows:
                yield from parts
                continue
            upload = Upload(features.columns, roles.categorical)
            allowed = (_SHARE_BESIDE_CUDF if is_cudf else _SHARE_OF_GPU) * free_bytes
            used_share += max(upload.nbytes, upload.encoded_bytes) / max(allowed, 1)
            if used_share > 1 or not upload.nbytes:
                yield from parts
                continue
            pending.append((raw, upload.start(backend.columns, pool)))
            if len(pending) > _BATCHES_IN_FLIGHT:
                yield finish()
        while pending:
            yield finish()


def _group_batches(source: Iterable[RawRows], size: int) -> Iterator[list[RawRows]]:
    """Yield groups of up to `size` consecutive batches that may be joined."""

    def describe(raw: RawRows) -> pa.Schema | None:
        is_dense_table = isinstance(raw.features, TableFeatures) and not raw.features.sparse_columns
        return raw.table.schema if raw.table is not None and is_dense_table else None

    for schema, alike in groupby(source, describe):
        while parts := list(islice(alike, 1 if schema is None else size)):
            yield parts


def _join(parts: Sequence[RawRows], roles: Roles) -> RawRows:
    if len(parts) == 1:
        return parts[0]
    return rows_of_table(pa.concat_tables(raw.table for raw in parts), roles, parts[0].is_spillable)
