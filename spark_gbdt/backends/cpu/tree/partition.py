"""Partitions each node's list of rows between its children. The CUDA twin is partition.cu.

Row numbers move from one half of `RowState.order` to the other, and `ranges`, (nodes, 2), records where each child's
rows lie. Tasks take equal ranges of all the parents' rows, a tile at a time.
"""

from typing import Any

import numpy as np
from numpy import int32, ndarray, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import atomic_add, flat, scratch, share, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import inlined
from spark_gbdt.backends.cpu.runtime.kernel import kernel, parallel
from spark_gbdt.backends.cpu.tree.sparse_histograms import sparse_bin
from spark_gbdt.backends.records import BINS

_PARTITION_TILE = 4096
FULL_BYTE = 8 << 4  # the `BinLayout.locations` value of a column that fills byte slot 0


@inlined
def slot_start(grouped_bins: ndarray, byte_slot: Any) -> Any:
    """Return the flat offset of row 0's byte in this byte slot, for bins of shape (groups, rows, group width)."""
    _, rows, width = grouped_bins.shape
    return byte_slot // width * rows * width + byte_slot % width


@inlined
def dense_column(grouped_bins: ndarray, location: int) -> tuple[int, int, int]:
    """Return a dense column's (flat offset in row 0, shift, mask). Its rows are one group width apart."""
    return slot_start(grouped_bins, location >> 8), location & 15, (1 << ((location >> 4) & 15)) - 1


@kernel
def plan_partition(trees: ndarray, nodes: ndarray, ranges: ndarray, work: ndarray) -> int:
    """Give each pair of children empty ranges at the two ends of their parent's, and return the total of rows.

    `work` gets the cumulative row counts of the parents.
    """
    pairs = trees[0].level_size // 2
    work[0] = 0
    for pair in range(pairs):
        left = trees[0].level_first + 2 * pair
        begin, end = ranges[nodes[left].parent, 0], ranges[nodes[left].parent, 1]
        ranges[left, 0] = ranges[left, 1] = begin
        ranges[left + 1, 0] = ranges[left + 1, 1] = end
        work[pair + 1] = work[pair] + end - begin
    return work[pairs]


@parallel
def partition(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    grouped_bins: ndarray,
    locations: ndarray,
    lookup: tuple[ndarray, ...] | None,
    ranges: ndarray,
    work: ndarray,
    source: ndarray,
    target: ndarray,
) -> None:
    """Copy each parent's rows from `source` into its children's ranges in `target`.

    Tiles land in any order, which does not affect integer sums. `lookup` is None if no column is sparse.
    """
    lefts, rights = scratch((_PARTITION_TILE,), int32), scratch((_PARTITION_TILE,), int32)
    goes_left, width = scratch((BINS,), np.uint8), grouped_bins.shape[2]
    position, stop = share(task, tasks, work[trees[0].level_size // 2])
    pair = 0
    while position < stop:
        while work[pair + 1] <= position:
            pair += 1
        left = trees[0].level_first + 2 * pair
        parent = nodes[nodes[left].parent]
        column, first = parent.column, ranges[nodes[left].parent, 0] + position - work[pair]
        is_dense = locations[column] >= 0
        start, shift, mask = dense_column(grouped_bins, locations[column] if is_dense else FULL_BYTE)
        bins = flat(grouped_bins, np.uint8)[start:]
        rows = source[first : first + min(_PARTITION_TILE, min(work[pair + 1], stop) - position)]
        position += len(rows)
        for byte in range(BINS):
            stay_scalar()
            value = (byte >> shift) & mask
            goes_left[byte] = (parent.left_bins[value >> 5] >> (value & 31)) & 1

        left_count = uint64(0)
        for index in range(len(rows) if is_dense else 0):
            row = rows[index]
            lefts[left_count] = rights[uint64(index) - left_count] = row
            left_count += uint64(goes_left[bins[uint64(row * width)]])
        if lookup is not None:
            for index in range(0 if is_dense else len(rows)):
                row = rows[index]
                lefts[left_count] = rights[uint64(index) - left_count] = row
                left_count += uint64(goes_left[sparse_bin(lookup, row, column)])
        to_left = int32(left_count)
        to_right = int32(len(rows) - to_left)
        left_target = target[atomic_add(ranges, 2 * left + 1, to_left) :]
        right_target = target[atomic_add(ranges, 2 * left + 2, -to_right) - to_right :]
        for index in range(to_left):
            left_target[index] = lefts[index]
        for index in range(to_right):
            right_target[index] = rights[index]
