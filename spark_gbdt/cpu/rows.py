"""Kernels that send rows down the growing tree."""

from typing import Any

import numpy as np
from numpy import int32, ndarray, uint32, uint64

from spark_gbdt.cpu.board import parallel
from spark_gbdt.cpu.compiling import inlined, kernel
from spark_gbdt.cpu.intrinsics import atomic_add, flat, scratch, share, stay_scalar
from spark_gbdt.cpu.sparse import sparse_bin
from spark_gbdt.records import BINS

_PARTITION_TILE = 4096
_WALK_TILE = 256
_WHOLE_BYTE = 8 << 4  # as a location


@inlined
def _place_start(grouped_bins: ndarray, place: Any) -> Any:
    _, rows, width = grouped_bins.shape
    return place // width * rows * width + place % width


@inlined
def dense_column(grouped_bins: ndarray, location: int) -> tuple[int, int, int]:
    """The first of a column's bytes, of which each group width has one, and the shift and the mask of its bins."""
    return _place_start(grouped_bins, location >> 8), location & 15, (1 << (location >> 4 & 15)) - 1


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
    """Tiles land in any order, which integer sums do not mind. `lookup` is None if no column is sparse."""
    lefts, rights = scratch((_PARTITION_TILE,), int32), scratch((_PARTITION_TILE,), int32)
    goes_left, width = scratch((BINS,), np.uint8), grouped_bins.shape[2]
    at, stop = share(task, tasks, work[trees[0].batch_size // 2])
    pair = 0
    while at < stop:
        while work[pair + 1] <= at:
            pair += 1
        left = trees[0].batch_first + 2 * pair
        parent = nodes[nodes[left].parent]
        column, first = parent.column, ranges[nodes[left].parent, 0] + at - work[pair]
        is_dense = locations[column] >= 0
        start, shift, mask = dense_column(grouped_bins, locations[column] if is_dense else _WHOLE_BYTE)
        bins = flat(grouped_bins, np.uint8)[start:]
        rows = source[first : first + min(_PARTITION_TILE, min(work[pair + 1], stop) - at)]
        at += len(rows)
        for byte in range(BINS):
            stay_scalar()
            value = byte >> shift & mask
            goes_left[byte] = parent.left_bins[value >> 5] >> (value & 31) & 1

        left_count = uint64(0)
        for place in range(len(rows) if is_dense else 0):
            row = rows[place]
            lefts[left_count] = rights[uint64(place) - left_count] = row
            left_count += uint64(goes_left[bins[uint64(row * width)]])
        if lookup is not None:
            for place in range(0 if is_dense else len(rows)):
                row = rows[place]
                lefts[left_count] = rights[uint64(place) - left_count] = row
                left_count += uint64(goes_left[sparse_bin(lookup, row, column)])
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


def byte_starts(grouped_bins: ndarray, locations: ndarray) -> ndarray:
    """For `walk`: where the bytes of these columns start."""
    return _place_start(grouped_bins, np.maximum(locations, 0, dtype=np.int64) >> 8)


@parallel
def walk(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    grouped_bins: ndarray,
    lookup: tuple[ndarray, ...] | None,
    starts: ndarray,
    margins: ndarray,
    leaves: ndarray,
) -> None:
    """Adds to `margins` or fills `leaves`. A tile of rows goes one level at a time: a leaf leads to itself.

    `starts` is by node. `lookup` is None if every column has whole bytes.
    """
    reached, width = scratch((_WALK_TILE,), uint32), grouped_bins.shape[2]
    begin, end = share(task, tasks, grouped_bins.shape[1])
    for first in range(begin, end, _WALK_TILE):
        size, bins = min(_WALK_TILE, end - first), flat(grouped_bins, np.uint8)[first * width :]
        for row in range(size):
            reached[row] = 0
        for _ in range(nodes[trees[0].batch_first + trees[0].batch_size - 1].depth):
            for row in range(size):
                stay_scalar()
                node, value = nodes[reached[row]], uint32(bins[uint64(starts[reached[row]] + row * width)])
                if lookup is not None:
                    location = lookup[2][node.column] if node.left != reached[row] else _WHOLE_BYTE
                    if location >= 0:
                        value = uint32(value >> (location & 15) & (1 << (location >> 4 & 15)) - 1)
                    else:
                        value = uint32(sparse_bin(lookup, first + row, node.column))
                reached[row] = _child(node, value)
        own_margins, own_leaves = margins[first : first + size], leaves[first : first + size]
        for row in range(len(own_margins)):
            stay_scalar()
            own_margins[row] += nodes[reached[row]].value
        for row in range(len(own_leaves)):
            own_leaves[row] = reached[row]
