"""Lays the features out as columns of one-byte bins, and bins a worker's rows into blocks."""

import logging
from itertools import pairwise

import numpy as np

from spark_gbdt.backend import Backend
from spark_gbdt.data.categories import CATEGORIES_PER_COLUMN
from spark_gbdt.data.dataset import Dataset
from spark_gbdt.records import BINS
from spark_gbdt.state import BinLayout, BinnedRows

BLOCK_ROWS = 2**30  # kernels number a block's rows with an int32
_SHARE_OF_FREE_MEMORY = 0.9

_log = logging.getLogger("spark_gbdt")


def lay_out(dataset: Dataset, cuts: dict[int, np.ndarray]) -> BinLayout:
    """A numeric feature takes one column. A categorical one takes a column for each 255 values, commonest first."""
    columns = []
    for feature in range(len(dataset.schema.feature_names)):
        if feature in cuts:
            # The first edge lies below every value, so that bin 0 is left for missing ones.
            columns.append((feature, False, np.concatenate([[-np.inf], cuts[feature]])))
            continue
        codes = dataset.commonest_codes[feature]
        for first in range(0, max(len(codes), 1), CATEGORIES_PER_COLUMN):
            columns.append((feature, True, np.sort(codes[first : first + CATEGORIES_PER_COLUMN])))

    edges = np.full((len(columns), BINS), np.nan, np.float32)
    for column, (_, _, values) in enumerate(columns):
        edges[column, : len(values)] = values
    bin_counts = np.array([len(values) + 1 for _, _, values in columns], np.int32)
    # Even offsets start every column on a 32-byte boundary.
    offsets = np.concatenate([[0], np.cumsum(bin_counts + bin_counts % 2)])
    is_categorical = np.array([categorical for _, categorical, _ in columns], np.uint8)
    return BinLayout(
        features=np.array([feature for feature, _, _ in columns], np.int32),
        is_categorical=is_categorical,
        categorical_columns=np.flatnonzero(is_categorical).astype(np.int32),
        edges=edges,
        bin_counts=bin_counts,
        bin_offsets=offsets[:-1].astype(np.int32),
        total_bins=int(offsets[-1]),
    )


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


def _empty_blocks(
    rows: int, is_weighted: bool, layout: BinLayout, reserved_bytes: int, spill_folder: str | None, backend: Backend
) -> list[BinnedRows]:
    """Short of memory, the copy by column goes first. Rows that still do not fit stay off the device."""
    xp, row_bytes = backend.xp, layout.groups * layout.group_width
    room = int(_SHARE_OF_FREE_MEMORY * backend.free_bytes()) - reserved_bytes - 4 * (1 + is_weighted) * rows
    copied_columns = layout.columns if rows * (row_bytes + layout.columns) <= room else 0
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
                labels=xp.empty(end - first, np.float32),
                weights=xp.empty(end - first, np.float32) if is_weighted else None,
            )
        )
    return blocks
