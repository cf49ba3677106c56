"""Defines a batch of encoded rows, and decides where it stays until it is binned.

That is the GPU, the host or disk, and for a ranking the worker that has the other rows of its query.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import AllToAllExchange, Collective, gather_rows
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.utils.arrays import Array, is_on_device, namespace, running_sums, to_host
from spark_gbdt.utils.sparse import FeatureCounts, SparseMatrix

_SHARE_OF_GPU = 0.4  # the share of free GPU memory for raw values; their bins must fit beside them
_VALUES_TESTED_AT_ONCE = 1 << 24
_VALUES_MADE_DENSE_AT_ONCE = 1 << 24
_VALUES_UPLOADED_AT_ONCE = 1 << 27  # applies to a table that does not stay on the GPU
_ON_HOST = ("times", "queries", "groups", "seconds")


@dataclass(frozen=True)
class EncodedRows:
    """A batch of encoded rows: a feature matrix, and arrays with one item for each row.

    After placement the arrays are on the back end's device, or on the host if the dataset is sparse. They are float32
    unless noted.
    """

    load_matrix: Callable[[], Array]  # (rows, features); it may come from the host or from disk
    labels: Array  # (rows,), or (rows, targets)
    weights: Array | None = None
    offsets: Array | None = None
    times: np.ndarray | None = None  # uint64, on the host
    queries: np.ndarray | None = None  # uint64 hashes, on the host
    groups: np.ndarray | None = None  # likewise; the rows of a group are held out together
    keys: Array | None = None  # uint64 row keys; present if rows are to be sampled or ordered
    contents: Array | None = None  # uint64 feature hashes, computed with the keys, for target statistics
    margins: Array | None = None  # (rows, outputs), predicted by the initial model
    exact_labels: Array | None = None  # float64; present if float32 would blur the labels
    exact_offsets: Array | None = None  # float64; likewise
    seconds: np.ndarray | None = (
        None  # float64 (rows, `Dataset.timestamps`), on the host, until formulas have read them
    )

    @property
    def rows(self) -> int:
        """Return the number of rows."""
        return len(self.labels)

    @property
    def by_row(self) -> dict[str, Array]:
        """Return the per-row arrays that are present, by field name."""
        return {name: array for name, array in vars(self).items() if array is not None and name != "load_matrix"}

    def select(self, mask: Array) -> "EncodedRows":
        """Return a batch of the rows where the boolean `mask` is true."""
        view = self.view(mask)
        matrix = view.load_matrix()
        return replace(view, load_matrix=lambda: matrix)

    def view(self, mask: Array) -> "EncodedRows":
        """Like `select`, but the matrix is taken from this batch's whenever it is loaded."""
        indices = namespace(mask).flatnonzero(mask)
        indices_by_device = {is_on_device(indices): indices}

        def take(array: Array) -> Array:
            if isinstance(array, SparseMatrix):
                return array[to_host(mask)]
            if is_on_device(array) not in indices_by_device:
                indices_by_device[is_on_device(array)] = namespace(array).asarray(to_host(indices))
            return array[indices_by_device[is_on_device(array)]]

        arrays = {name: take(array) for name, array in self.by_row.items()}
        return EncodedRows(lambda: take(self.load_matrix()), **arrays)

    def moved(self, move: Callable[[Array], Array], load_matrix: Callable[[], Array]) -> "EncodedRows":
        """Return a copy with a new matrix loader, and with `move` applied to each array that may leave the host."""
        arrays = {name: move(array) for name, array in self.by_row.items() if name not in _ON_HOST}
        return replace(self, load_matrix=load_matrix, **arrays)


class BatchStore(list[EncodedRows]):
    """A worker's batches, held in this one place so that a batch's memory is freed as soon as it leaves the store.

    A step that changes the batches replaces them in place, and a step that consumes them calls `drain`.
    """

    def drain(self) -> Iterator[EncodedRows]:
        """Remove and yield each batch, starting with the last."""
        while self:
            yield self.pop()


class BatchPlacement:
    """Decides whether each encoded batch is kept on the GPU, in host memory or on disk."""

    def __init__(
        self,
        values: int,
        is_sparse: bool,
        is_user_memory: bool,
        spill_store: SpillStore,
        backend: Backend,
        uploaded_bytes: int = 0,
    ) -> None:
        """Plan for about `values` feature values in total.

        `is_user_memory` means that the matrices are the caller's memory, so keeping them costs nothing. Encoding
        frees `uploaded_bytes` of the GPU's memory.
        """
        self._is_sparse, self._is_user_memory = is_sparse, is_user_memory
        self._spill_store, self._backend = spill_store, backend
        may_use_gpu = backend.traits.has_separate_memory and not is_sparse
        self.uses_gpu = may_use_gpu and 4 * values <= _SHARE_OF_GPU * (backend.free_bytes() + uploaded_bytes)
        if not (self.uses_gpu or is_user_memory or is_sparse):
            spill_store.check_room(4 * values)

    def place(self, batch: EncodedRows) -> Iterator[EncodedRows]:
        """Yield the batch in its stored form, split into smaller batches if it is too large to densify or upload."""
        matrix, backend = batch.load_matrix(), self._backend
        if self._is_sparse:
            yield batch.moved(to_host, self._store_sparse(matrix))
        elif isinstance(matrix, SparseMatrix):
            for rows, arrays in _split_batch(batch, _VALUES_MADE_DENSE_AT_ONCE // matrix.width):
                yield from self.place(EncodedRows(matrix[rows].dense, **arrays))
        elif backend.traits.has_separate_memory and not (self.uses_gpu or is_on_device(matrix)):
            for rows, arrays in _split_batch(batch, _VALUES_UPLOADED_AT_ONCE // matrix.shape[1]):
                yield EncodedRows(batch.load_matrix, **arrays).moved(backend.to_device, self._store_dense(matrix[rows]))
        else:
            stored = backend.to_device(matrix) if self.uses_gpu else matrix
            yield batch.moved(backend.to_device, self._store_dense(stored))

    def _store_dense(self, matrix: Array) -> Callable[[], Array]:
        load = (lambda: matrix) if self._is_user_memory or is_on_device(matrix) else self._spill_store.keep(matrix).load
        return lambda: self._backend.to_device(load())

    def _store_sparse(self, matrix: Array) -> Callable[[], Array]:
        sparse = matrix if isinstance(matrix, SparseMatrix) else SparseMatrix.of_dense(matrix)
        width = sparse.width
        buffers = [self._spill_store.keep(array) for array in (sparse.starts, sparse.features, sparse.values)]
        return lambda: SparseMatrix(buffers[0].load(), buffers[1].load(), buffers[2].load(), width)


def _split_batch(batch: EncodedRows, max_rows: int) -> Iterator[tuple[slice, dict[str, Array]]]:
    step = max(max_rows, 1)
    for rows in (slice(first, first + step) for first in range(0, batch.rows, step)):
        yield rows, {name: array[rows] for name, array in batch.by_row.items()}


def count_rows_where(
    test: Callable[[Array], Array], batches: Iterable[EncodedRows], width: int, collective: Collective
) -> FeatureCounts:
    """Return for each feature the number of rows, over all workers, whose value passes `test`. It must fail for 0."""
    local = FeatureCounts(np.empty(0, np.int64), np.empty(0, np.int64))
    for batch in batches:
        found = _count_in_matrix(test, batch.load_matrix(), width)
        local = FeatureCounts.of(
            np.append(local.features, found.features), width, np.append(local.counts, found.counts)
        )
    features = FeatureCounts.of(gather_rows(local.features.astype(np.int32), collective), width).features
    counts = local[features]
    if len(counts):
        collective.sum(counts)
    return FeatureCounts(features, counts)


def _count_in_matrix(test: Callable[[Array], Array], matrix: Array, width: int) -> FeatureCounts:
    if isinstance(matrix, SparseMatrix):
        return FeatureCounts.of(matrix.features[test(matrix.values)], width)
    counts, step = np.zeros(width, np.int64), max(1, _VALUES_TESTED_AT_ONCE // width)
    for first in range(0, len(matrix), step):
        counts += to_host(test(matrix[first : first + step]).sum(axis=0))
    return FeatureCounts(np.flatnonzero(counts), counts[counts > 0])


def distribute_by_query(batches: BatchStore, empty_batch: EncodedRows, collective: Collective) -> Iterator[EncodedRows]:
    """Send each row to the worker that its query's hash selects, and yield the batches received.

    It drains `batches`, one batch for each exchange. A worker that has run out sends `empty_batch`.
    """
    outgoing = batches.drain()
    for _ in range(gather_rows(np.array([len(batches)]), collective).max()):
        batch = _exchange_batch(next(outgoing, empty_batch), collective)
        if batch.rows:
            yield batch


def _exchange_batch(batch: EncodedRows, collective: Collective) -> EncodedRows:
    assert batch.queries is not None
    ranks, local_matrix = (batch.queries % np.uint64(collective.size)).view(np.int64), batch.load_matrix()
    row_exchange = AllToAllExchange(ranks, collective)
    if isinstance(local_matrix, SparseMatrix):
        lengths = np.diff(local_matrix.starts)
        entry_exchange = AllToAllExchange(np.repeat(ranks, lengths), collective)
        starts = running_sums(row_exchange.send(lengths))
        features = entry_exchange.send(local_matrix.features.astype(np.int32, copy=False))
        matrix: Array = SparseMatrix(starts, features, entry_exchange.send(local_matrix.values), local_matrix.width)
    else:
        matrix = row_exchange.send(to_host(local_matrix))
    arrays = {name: row_exchange.send(to_host(array)) for name, array in batch.by_row.items()}
    return EncodedRows(lambda: matrix, **arrays)
