"""Kernels that send rows down the growing tree."""

from typing import Any

import numpy as np
from numpy import int32, ndarray, uint32, uint64

from spark_gbdt.cpu.intrinsics import atomic_add, borrowed, inlined, kernel, share
from spark_gbdt.cpu.sparse import sparse_bin
from spark_gbdt.records import BINS

_PARTITION_TILE = 4096
_WALK_TILE = 256


@kernel
def _place_start(grouped_bins: ndarray, place: int) -> int:
    _, rows, width = grouped_bins.shape
    return place // width * rows * width + place % width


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
    grouped_bins, entry_starts, entries, places, zero_bins = stored
    entry_starts, entries = borrowed(entry_starts), borrowed(entries)
    lefts, rights = np.empty(_PARTITION_TILE, int32), np.empty(_PARTITION_TILE, int32)
    goes_left, flat_bins, width = np.empty(BINS, np.uint8), grouped_bins.reshape(-1), grouped_bins.shape[2]
    at, stop = share(task, tasks, work[trees[0].batch_size // 2])
    pair = 0
    while at < stop:
        while work[pair + 1] <= at:
            pair += 1
        left = trees[0].batch_first + 2 * pair
        parent = nodes[nodes[left].parent]
        column, first = parent.column, ranges[nodes[left].parent, 0] + at - work[pair]
        is_dense, bins = places[column] >= 0, flat_bins[_place_start(grouped_bins, max(places[column], 0)) :]
        rows = source[first : first + min(_PARTITION_TILE, min(work[pair + 1], stop) - at)]
        at += len(rows)
        for value in range(BINS):
            goes_left[value] = parent.left_bins[value >> 5] >> (value & 31) & 1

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
def add_tree(
    task: int, tasks: int, trees: ndarray, nodes: ndarray, depth: int, stored: tuple[ndarray, ...], margins: ndarray
) -> None:
    """Walks a tile of rows one level at a time, with no branch: a leaf leads to itself."""
    grouped_bins, entry_starts, entries, places, zero_bins = stored
    entry_starts, entries = borrowed(entry_starts), borrowed(entries)
    reached, flat_bins, width = np.empty(_WALK_TILE, uint32), grouped_bins.reshape(-1), grouped_bins.shape[2]
    starts = np.empty(trees[0].batch_first + trees[0].batch_size, np.int64)
    for index in range(len(starts)):
        place = places[nodes[index].column] if nodes[index].left != index else 0
        starts[index] = _place_start(grouped_bins, place) if place >= 0 else -1
    is_dense = starts.min() >= 0
    begin, end = share(task, tasks, len(margins))
    for first in range(begin, end, _WALK_TILE):
        own, bins = margins[first : min(first + _WALK_TILE, end)], flat_bins[first * width :]
        reached[:] = 0
        for _ in range(depth):
            for row in range(len(own) if is_dense else 0):
                reached[row] = _child(nodes[reached[row]], uint32(bins[uint64(starts[reached[row]] + row * width)]))
            for row in range(0 if is_dense else len(own)):
                node, start = nodes[reached[row]], starts[reached[row]]
                if start >= 0:
                    value = uint32(bins[start + row * width])
                else:
                    value = uint32(sparse_bin(entry_starts, entries, first + row, node.column, zero_bins[node.column]))
                reached[row] = _child(node, value)
        for row in range(len(own)):
            own[row] += nodes[reached[row]].value
