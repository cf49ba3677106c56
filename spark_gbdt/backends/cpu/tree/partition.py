"""Keeps the list of each node's rows. The CUDA twin is partition.cu, which arranges the lists differently.

The root's list, `RowState.order[0]`, is cut into segments, and each is a task. A segment is partitioned in place and
keeps its rows in order, so a task needs no other, and its bins and margins stay in its cache. `bounds`, of shape
(nodes, segments, 2), records where each node's rows begin and end. Histograms need a node's rows in one piece, so those
of the nodes that are built are copied to `order[1]`, where `RowState.ranges` finds them.
"""

from typing import Any

from numpy import int32, int64, ndarray, uint8, uint32, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import atomic_add, flat, prefetch, share, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import inlined
from spark_gbdt.backends.cpu.runtime.kernel import kernel, parallel, unrolled
from spark_gbdt.backends.cpu.tree.histograms import batch_items, built_node
from spark_gbdt.backends.cpu.tree.sparse_histograms import sparse_bin
from spark_gbdt.backends.records import BINS

FULL_BYTE = 8 << 4  # the `BinLayout.locations` value of a column that fills byte slot 0
_PREFETCH_ROWS = 96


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
def tabulate_splits(trees: ndarray, nodes: ndarray, locations: ndarray, goes_left: ndarray) -> int:
    """Write which values go left, for the parent of each of the level's pairs, and return the number of pairs.

    For a dense column, a value is that of its whole byte.
    """
    pairs = trees[0].level_size // 2
    for pair in range(pairs):
        parent = nodes[nodes[trees[0].level_first + 2 * pair].parent]
        location = locations[parent.column] if locations[parent.column] >= 0 else FULL_BYTE
        for byte in range(BINS):
            stay_scalar()
            value = (byte >> (location & 15)) & ((1 << ((location >> 4) & 15)) - 1)
            goes_left[pair, byte] = (parent.left_bins[value >> 5] >> (value & 31)) & 1
    return pairs


@inlined
def _separate(bins: ndarray, width: uint64, sides: ndarray, rows: ndarray, rights: ndarray, is_thin: bool) -> Any:
    """Move the `rows` that go left to its front and copy the others to `rights`. Return how many go left.

    With `is_thin`, the rows are too far apart for the processor to prefetch their bins by itself.
    """
    left_count, prefetching = uint64(0), uint64(max(len(rows) - _PREFETCH_ROWS, 0) if is_thin else 0)
    for index in range(prefetching):
        prefetch(bins, uint32(rows[index + uint64(_PREFETCH_ROWS)]) * width)
        row = uint32(rows[index])
        rows[left_count] = rights[index - left_count] = row
        left_count += sides[bins[row * width]]
    for index in range(prefetching, uint64(len(rows))):
        row = uint32(rows[index])
        rows[left_count] = rights[index - left_count] = row
        left_count += sides[bins[row * width]]
    return int64(left_count)


@unrolled
@parallel
def partition(
    segment: int,
    segments: int,
    trees: ndarray,
    nodes: ndarray,
    grouped_bins: ndarray,
    locations: ndarray,
    lookup: tuple[ndarray, ...] | None,
    goes_left: ndarray,
    ranges: ndarray,
    bounds: ndarray,
    order: ndarray,
) -> None:
    """Move each parent's rows that go left to the front of its list, for the level's pairs.

    The rows that go right wait in `order[1]`. `lookup` is None if no column is sparse.
    """
    width = uint64(grouped_bins.shape[2])
    first, end = share(segment, segments, ranges[0, 1])
    rights = order[1, first:]
    for pair in range(trees[0].level_size // 2):
        left = trees[0].level_first + 2 * pair
        parent = nodes[left].parent
        begin, stop = (bounds[parent, segment, 0], bounds[parent, segment, 1]) if parent else (first, end)
        column, sides, rows = nodes[parent].column, goes_left[pair], order[0, begin:stop]
        if lookup is not None and locations[column] < 0:
            left_count = 0
            for index in range(len(rows)):
                row = rows[index]
                rows[uint64(left_count)] = rights[uint64(index - left_count)] = row
                left_count += sides[sparse_bin(lookup, row, column)]
        else:
            bins = flat(grouped_bins, uint8)[slot_start(grouped_bins, locations[column] >> 8) :]
            left_count = _separate(bins, width, sides, rows, rights, 4 * len(rows) < end - first)
        middle = begin + left_count
        _copy(rights, order[0, middle:stop])
        bounds[left, segment, 0], bounds[left, segment, 1] = begin, middle
        bounds[left + 1, segment, 0], bounds[left + 1, segment, 1] = middle, stop


@inlined
def _copy(source: ndarray, target: ndarray) -> None:
    """Fill `target` from the start of `source`."""
    for index in range(len(target)):
        target[index] = source[index]


@kernel
def plan_collecting(trees: ndarray, nodes: ndarray, first_histogram: int, bounds: ndarray, ranges: ndarray) -> int:
    """Give each built node of the batch an empty range, with room for its rows after it. Return the total of rows."""
    total = 0
    for item in range(batch_items(trees)):
        node = built_node(trees, nodes, first_histogram, item)
        ranges[node, 0] = ranges[node, 1] = total
        for segment in range(bounds.shape[1]):
            stay_scalar()
            total += bounds[node, segment, 1] - bounds[node, segment, 0]
    return total


@parallel
def collect(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    first_histogram: int,
    bounds: ndarray,
    ranges: ndarray,
    order: ndarray,
) -> None:
    """Copy the rows of the batch's built nodes to their ranges. They land in any order, which does not affect sums."""
    first, end = share(task, tasks, bounds.shape[1])
    for item in range(batch_items(trees)):
        node = built_node(trees, nodes, first_histogram, item)
        for segment in range(first, end):
            count = bounds[node, segment, 1] - bounds[node, segment, 0]
            target = order[1, atomic_add(ranges, 2 * node + 1, int32(count)) :]
            _copy(order[0, bounds[node, segment, 0] :], target[:count])
