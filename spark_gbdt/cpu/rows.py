"""Kernels that send rows down the growing tree."""

from typing import Any

import numpy as np
from numpy import int32, ndarray, uint32, uint64

from spark_gbdt.cpu.intrinsics import atomic_add, borrowed, inlined, kernel, share
from spark_gbdt.cpu.sparse import sparse_bin
from spark_gbdt.records import BINS

_PARTITION_TILE = 4096
_WALK_TILE = 256
_WHOLE_BYTE = 8 << 4  # as a location


@inlined
def _place_start(grouped_bins: ndarray, place: int) -> int:
    _, rows, width = grouped_bins.shape
    return place // width * rows * width + place % width


@inlined
def dense_bins(grouped_bins: ndarray, location: int) -> tuple[ndarray, int, int]:
    """A column's bytes, one in each group width, and the shift and the mask of its bins."""
    bins = grouped_bins.reshape(-1)[_place_start(grouped_bins, location >> 8) :]
    return bins, location & 15, (1 << (location >> 4 & 15)) - 1


@kernel
def plan_partition(trees: ndarray, nodes: ndarray, ranges: ndarray, work: ndarray) -> int:
    """Start each pair's ranges at the two ends of its parent's, and lay the parents' rows end to end."""
    pairs = trees[0].batch_size // 2
    work[0] = 0
    for pair in range(pairs):
        left = trees[0].batch_first + 2 * pair
        begin, end = ranges[nodes[left].parent, 0], ranges[nodes[left].parent, 1]
        ranges[left, 0] = ranges[left, 1] = begin
        ranges[left + 1, 0] = ranges[left + 1, 1] = end
        work[pair + 1] = work[pair] + end - begin
    return work[pairs]


@kernel
def partition(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    stored: tuple[ndarray, ...],
    ranges: ndarray,
    work: ndarray,
    source: ndarray,
    target: ndarray,
) -> None:
    """Tiles land in any order, which integer sums do not mind."""
    grouped_bins, entry_starts, entries, locations, zero_bins = stored
    entry_starts, entries = borrowed(entry_starts), borrowed(entries)
    lefts, rights = np.empty(_PARTITION_TILE, int32), np.empty(_PARTITION_TILE, int32)
    goes_left, width = np.empty(BINS, np.uint8), grouped_bins.shape[2]
    at, stop = share(task, tasks, work[trees[0].batch_size // 2])
    pair = 0
    while at < stop:
        while work[pair + 1] <= at:
            pair += 1
        left = trees[0].batch_first + 2 * pair
        parent = nodes[nodes[left].parent]
        column, first = parent.column, ranges[nodes[left].parent, 0] + at - work[pair]
        is_dense = locations[column] >= 0
        bins, shift, mask = dense_bins(grouped_bins, locations[column] if is_dense else _WHOLE_BYTE)
        rows = source[first : first + min(_PARTITION_TILE, min(work[pair + 1], stop) - at)]
        at += len(rows)
        for byte in range(BINS):
            value = byte >> shift & mask
            goes_left[byte] = parent.left_bins[value >> 5] >> (value & 31) & 1

        left_count = uint64(0)
        for place in range(len(rows) if is_dense else 0):
            row = rows[place]
            lefts[left_count] = rights[uint64(place) - left_count] = row
            left_count += uint64(goes_left[bins[uint64(row * width)]])
        for place in range(0 if is_dense else len(rows)):
            row = rows[place]
            lefts[left_count] = rights[uint64(place) - left_count] = row
            left_count += uint64(goes_left[sparse_bin(entry_starts, entries, row, column, zero_bins[column])])
        to_left = int32(left_count)
        to_right = int32(len(rows) - to_left)
        left_target = target[atomic_add(ranges, 2 * left + 1, to_left) :]
        right_target = target[atomic_add(ranges, 2 * left + 2, -to_right) - to_right :]
        for place in range(to_left):
            left_target[place] = lefts[place]
        for place in range(to_right):
            right_target[place] = rights[place]


@inlined
def _child(node: Any, value: uint32) -> uint32:
    return uint32(uint32(node.left) + (~(node.left_bins[value >> uint32(5)] >> (value & uint32(31))) & 1))


@kernel
def walk(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    stored: tuple[ndarray, ...],
    margins: ndarray,
    leaves: ndarray,
) -> None:
    """Adds to `margins` or fills `leaves`. A tile of rows goes one level at a time: a leaf leads to itself."""
    grouped_bins, entry_starts, entries, locations, zero_bins = stored
    entry_starts, entries = borrowed(entry_starts), borrowed(entries)
    reached, flat_bins, width = np.empty(_WALK_TILE, uint32), grouped_bins.reshape(-1), grouped_bins.shape[2]
    count = trees[0].batch_first + trees[0].batch_size
    starts, own_locations, is_plain = np.empty(count, np.int64), np.empty(count, int32), True
    for index in range(count):
        own_locations[index] = location = locations[nodes[index].column] if nodes[index].left != index else _WHOLE_BYTE
        starts[index] = _place_start(grouped_bins, max(location, 0) >> 8)
        is_plain &= location & 255 == _WHOLE_BYTE
    begin, end = share(task, tasks, grouped_bins.shape[1])
    for first in range(begin, end, _WALK_TILE):
        size, bins = min(_WALK_TILE, end - first), flat_bins[first * width :]
        reached[:] = 0
        for _ in range(nodes[count - 1].depth):
            for row in range(size if is_plain else 0):
                reached[row] = _child(nodes[reached[row]], uint32(bins[uint64(starts[reached[row]] + row * width)]))
            for row in range(0 if is_plain else size):
                node, location = nodes[reached[row]], own_locations[reached[row]]
                if location >= 0:
                    byte = bins[uint64(starts[reached[row]] + row * width)]
                    value = uint32(byte >> (location & 15) & (1 << (location >> 4 & 15)) - 1)
                else:
                    value = uint32(sparse_bin(entry_starts, entries, first + row, node.column, zero_bins[node.column]))
                reached[row] = _child(node, value)
        own_margins, own_leaves = margins[first : first + size], leaves[first : first + size]
        for row in range(len(own_margins)):
            own_margins[row] += nodes[reached[row]].value
        for row in range(len(own_leaves)):
            own_leaves[row] = reached[row]
