"""Bins a worker's rows into blocks, and finds room for them."""

import logging
from itertools import pairwise

import numpy as np

from spark_gbdt.arrays import Array, copy_into
from spark_gbdt.backend import Backend
from spark_gbdt.data.dataset import Dataset
from spark_gbdt.state import BinLayout, BinnedRows

BLOCK_ROWS = 2**30  # kernels number a block's rows with an int32
_SHARE_OF_FREE_MEMORY = 0.9

_log = logging.getLogger("spark_gbdt")


def bin_dataset(
    dataset: Dataset, layout: BinLayout, reserved_bytes: int, spill_folder: str | None, backend: Backend
) -> list[BinnedRows]:
    """Takes the runs out of `dataset`, so that only bins stay in memory. `layout` is on the back end's device.

    `reserved_bytes` of the device's memory are left for boosting.
    """
    if not dataset.runs:
        return []
    rows, is_weighted = sum(len(run.labels) for run in dataset.runs), dataset.runs[0].weights is not None
    blocks = _empty_blocks(rows, is_weighted, layout, reserved_bytes, spill_folder, backend)
    unfilled, filled = blocks[::-1], 0
    while dataset.runs:
        run, first = dataset.runs.pop(), 0
        matrix = run.load_matrix()
        while first < len(matrix):
            block = unfilled[-1]
            count = min(len(matrix) - first, block.rows - filled)
            source, target = slice(first, first + count), slice(filled, filled + count)
            backend.bin_rows(matrix[source], layout, block, filled)
            block.labels[target] = run.labels[source]
            if block.weights is not None and run.weights is not None:
                block.weights[target] = run.weights[source]
            first, filled = first + count, (filled + count) % block.rows
            if not filled:
                unfilled.pop()
    return blocks


def bin_sparse_dataset(
    dataset: Dataset, layout: BinLayout, reserved_bytes: int, spill_folder: str | None, backend: Backend
) -> list[BinnedRows]:
    """As `bin_dataset`, but with `layout` on the host, which bins each run into a block of its own."""
    from spark_gbdt.cpu.backend import CpuBackend  # a GPU needs no Numba for dense rows

    rows, is_weighted = (
        sum(len(run.labels) for run in dataset.runs),
        any(run.weights is not None for run in dataset.runs),
    )
    room = _room(rows, is_weighted, reserved_bytes, backend)

    def placed(array: np.ndarray) -> Array:
        nonlocal room
        room -= array.nbytes
        if room >= 0 or not array.size:
            return backend.to_device(array)
        overflow = backend.overflow_bytes((array.nbytes,), spill_folder).view(array.dtype).reshape(array.shape)
        copy_into(overflow, array)
        return overflow

    blocks = []
    with CpuBackend(backend.threads) as host:
        while dataset.runs:
            run = dataset.runs.pop()
            by_row, entry_starts, entries = map(placed, host.bin_sparse_rows(run.load_matrix(), layout))
            no_copy = backend.xp.empty((0, len(run.labels)), np.uint8)
            weights = None if run.weights is None else backend.to_device(run.weights)
            blocks.append(BinnedRows(by_row, no_copy, entry_starts, entries, backend.to_device(run.labels), weights))
    if room < 0:
        _log.info("Memory is short: bins are kept once, and about %d bytes of them do not fit the device.", -room)
    return blocks


def _room(rows: int, is_weighted: bool, reserved_bytes: int, backend: Backend) -> int:
    """The device's bytes for bins."""
    return int(_SHARE_OF_FREE_MEMORY * backend.free_bytes()) - reserved_bytes - 4 * (1 + is_weighted) * rows


def _empty_blocks(
    rows: int, is_weighted: bool, layout: BinLayout, reserved_bytes: int, spill_folder: str | None, backend: Backend
) -> list[BinnedRows]:
    """Short of memory, the copy by column goes first. Rows that still do not fit stay off the device."""
    xp, row_bytes = backend.xp, layout.groups * layout.group_width
    room, places = _room(rows, is_weighted, reserved_bytes, backend), len(layout.dense_columns)
    copied_columns = places if rows * (row_bytes + places) <= room else 0
    resident_rows = min(rows, max(0, room // row_bytes))
    if not copied_columns:
        _log.info("Memory is short: bins are kept once, and %d of %d rows' fit the device.", resident_rows, rows)

    blocks = []
    for first, end in pairwise(sorted({*range(0, rows, BLOCK_ROWS), resident_rows, rows})):
        shape = (layout.groups, end - first, layout.group_width)
        blocks.append(
            BinnedRows(
                by_row=xp.empty(shape, np.uint8)
                if first < resident_rows
                else backend.overflow_bytes(shape, spill_folder),
                by_column=xp.empty((copied_columns, end - first), np.uint8),
                entry_starts=xp.empty(0, np.int64),
                entries=xp.empty(0, np.uint32),
                labels=xp.empty(end - first, np.float32),
                weights=xp.empty(end - first, np.float32) if is_weighted else None,
            )
        )
    return blocks
