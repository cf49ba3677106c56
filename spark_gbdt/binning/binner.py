"""Converts a worker's rows to blocks of bins, and decides where the blocks are stored when memory is short."""

import logging
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from spark_gbdt.backends.bins import BinLayout, BinnedRows, ColumnLayout
from spark_gbdt.backends.devices import Backend
from spark_gbdt.dataset.batches import BatchStore, EncodedRows
from spark_gbdt.utils.arrays import Array, aligned_bytes, copy_into
from spark_gbdt.utils.limits import BLOCK_ROWS
from spark_gbdt.utils.memory import SpillFolder
from spark_gbdt.utils.sparse import SparseMatrix

_SHARE_OF_FREE_MEMORY = 0.9
_MIN_PADDED_GROUPS = 15
_NOT_IN_BLOCKS = ("times", "groups", "contents", "seconds")

_log = logging.getLogger("spark_gbdt")


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that the blocks of bins must leave free, and the folder to which they may spill."""

    reserved_bytes: int  # device memory that boosting will need
    selected_row_bytes: int  # bytes per row for a copy of one tree's sampled columns
    spill_folder: SpillFolder

    def for_bins(self, batches: list[EncodedRows], backend: Backend) -> int:
        """Return the device bytes left for bins after the reserve and the per-row arrays. It may be negative."""
        target_bytes = sum(array.nbytes for batch in batches for array in _select_block_arrays(batch).values())
        return int(_SHARE_OF_FREE_MEMORY * backend.free_bytes()) - self.reserved_bytes - target_bytes


def bin_dense_batches(
    batches: BatchStore, layout: BinLayout, budget: MemoryBudget, backend: Backend
) -> list[BinnedRows]:
    """Bin dense batches into blocks. `layout` must be on the back end's device.

    It empties `batches`, starting with the last batch, so that only the bins stay in memory.
    """
    if not batches:
        return []
    blocks = _allocate_blocks(batches, layout, budget, backend)
    unfilled, filled = blocks[::-1], 0
    for batch in batches.drain():
        first = 0
        matrix = batch.load_matrix()
        while first < len(matrix):
            block = unfilled[-1]
            count = min(len(matrix) - first, block.rows - filled)
            source, target = slice(first, first + count), slice(filled, filled + count)
            backend.bin_rows(matrix[source], layout, block, filled)
            for name, array in _select_block_arrays(batch).items():
                copy_into(getattr(block, name)[target], array[source])
            first, filled = first + count, (filled + count) % block.rows
            if not filled:
                unfilled.pop()
    return blocks


def bin_sparse_batches(
    batches: BatchStore, layout: BinLayout, budget: MemoryBudget, backend: Backend
) -> list[BinnedRows]:
    """Bin each sparse batch on the host into a separate block, and empty `batches`. `layout` must be on the host."""
    from spark_gbdt.backends.cpu.backend import CpuBackend  # imported late: a GPU fit on dense rows needs no Numba

    free_bytes = budget.for_bins(batches, backend)

    def store(array: np.ndarray) -> Array:
        nonlocal free_bytes
        free_bytes -= array.nbytes
        if free_bytes >= 0 or not array.size:
            return backend.to_device(array)
        overflow = backend.overflow_bytes((array.nbytes,), budget.spill_folder).view(array.dtype).reshape(array.shape)
        copy_into(overflow, array)
        return overflow

    blocks = []
    with CpuBackend(backend.threads) as host:
        for batch in batches.drain():
            by_row, entry_starts, entries = map(
                store, host.bin_sparse_rows(*_drop_unbinned(batch.load_matrix(), layout))
            )
            selected = store(np.zeros(budget.selected_row_bytes * batch.rows, np.uint8))
            bins = {"by_row": by_row, "selected": selected, "entry_starts": entry_starts, "entries": entries}
            blocks.append(replace(make_unbinned_block(batch, backend), **bins))
    if free_bytes < 0:
        _log.info("Memory is short: bins are kept once, and about %d bytes of them do not fit the device.", -free_bytes)
    return blocks


def _drop_unbinned(matrix: SparseMatrix, layout: BinLayout) -> tuple[SparseMatrix, BinLayout]:
    """Leave out the features that have no bins, if the kernel's tables of all features would outweigh the entries."""
    if matrix.width <= len(matrix.values):
        return matrix, layout
    binned, numbers = np.unique(layout.features, return_inverse=True)
    return matrix.select_columns(binned), replace(layout, features=numbers.astype(np.int32))


def make_unbinned_block(batch: EncodedRows, backend: Backend) -> BinnedRows:
    """Return a block that has the batch's labels and other per-row arrays on the device, but no bins."""
    xp, arrays = backend.xp, _select_block_arrays(batch)
    arrays = {name: backend.to_device(array).astype(array.dtype, "F", copy=False) for name, array in arrays.items()}
    no_bins = xp.empty((0, batch.rows, 0), np.uint8), xp.empty((0, batch.rows), np.uint8), xp.empty(0, np.uint8)
    return _make_block(*no_bins, arrays, backend)


def _make_block(by_row: Array, by_column: Array, selected: Array, arrays: dict, backend: Backend) -> BinnedRows:
    """Return a block without sparse entries. Its row keys are empty unless the per-row `arrays` have some."""
    xp = backend.xp
    arrays = {"keys": xp.empty(0, np.uint64)} | arrays
    return BinnedRows(by_row, by_column, selected, xp.empty(0, np.int64), xp.empty(0, np.uint32), **arrays)


def _select_block_arrays(batch: EncodedRows) -> dict[str, Array]:
    """Return the batch's per-row arrays that a block stores."""
    return {name: array for name, array in batch.by_row.items() if name not in _NOT_IN_BLOCKS}


def _plan_groups(stored: ColumnLayout, max_width: int) -> tuple[int, int]:
    """Return the number of groups in a row of bins, and their width in bytes.

    Groups are widened up to `max_width`, as long as that adds little padding.
    """
    groups, _, width = stored.row_shape(0)
    while width < max_width and (groups % 2 == 0 or groups >= _MIN_PADDED_GROUPS):
        groups, width = -(-groups // 2), 2 * width
    return groups, width


def _allocate_blocks(
    batches: list[EncodedRows], layout: BinLayout, budget: MemoryBudget, backend: Backend
) -> list[BinnedRows]:
    """Allocate the blocks for all rows.

    If memory is short, the column-major copy is dropped first. Rows that still do not fit are stored off the device.
    """
    xp, rows, byte_slots = backend.xp, sum(len(batch.labels) for batch in batches), layout.stored.byte_slots
    groups, width = _plan_groups(layout.stored, backend.traits.max_group_bytes)
    free_bytes, min_row_bytes = budget.for_bins(batches, backend), groups * width + budget.selected_row_bytes
    copied_slots = byte_slots if rows * (min_row_bytes + byte_slots) <= free_bytes else 0
    resident_rows = min(rows, max(0, free_bytes // min_row_bytes))
    if not copied_slots:
        _log.info("Memory is short: bins are kept once, and %d of %d rows' fit the device.", resident_rows, rows)

    def allocate(shape: tuple[int, ...], is_resident: bool) -> Array:
        fits = is_resident or not all(shape)
        return aligned_bytes(shape, xp) if fits else backend.overflow_bytes(shape, budget.spill_folder)

    blocks, like = [], _select_block_arrays(batches[0])
    for first, end in pairwise(sorted({*range(0, rows, BLOCK_ROWS), resident_rows, rows})):
        count, is_resident = end - first, first < resident_rows
        by_row, by_column = allocate((groups, count, width), is_resident), xp.empty((copied_slots, count), np.uint8)
        selected = allocate((budget.selected_row_bytes * count,), is_resident)
        arrays = {name: xp.empty((count, *array.shape[1:]), array.dtype, "F") for name, array in like.items()}
        blocks.append(_make_block(by_row, by_column, selected, arrays, backend))
    return blocks
