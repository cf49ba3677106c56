"""Applies a newly grown tree to binned rows. The CUDA twin is update_margins.cu.

Both kernels update a margin or a leaf index for each row. Rows on all of which the tree has grown are already listed by
leaf. Other rows walk the tree, by their bins of shape (groups, rows, group width), in equal ranges for each task.
"""

from typing import Any

import numpy as np
from numpy import ndarray, uint32, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import flat, prefetch, scratch, share, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.cpu.tree.partition import FULL_BYTE, slot_start
from spark_gbdt.backends.cpu.tree.sparse_histograms import sparse_bin

_WALK_TILE = 256


@inlined
def _child(node: Any, value: uint32) -> uint32:
    """Return the index of the child that a row in bin `value` goes to."""
    return uint32(uint32(node.left) + (~(node.left_bins[value >> uint32(5)] >> (value & uint32(31))) & 1))


def byte_starts(grouped_bins: ndarray, locations: ndarray) -> ndarray:
    """Return the flat offset in row 0 of each column in `locations`, for the `starts` of `walk`."""
    return slot_start(grouped_bins, np.maximum(locations, 0, dtype=np.int64) >> 8)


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
    """Add each row's leaf value to `margins`, or write its leaf to `leaves`. The other array is empty.

    A tile of rows descends one level at a time, and a leaf leads to itself. `starts` is indexed by node. `lookup` is
    None if every column is dense and has a byte to itself.
    """
    reached, width = scratch((_WALK_TILE,), uint32), grouped_bins.shape[2]
    begin, end = share(task, tasks, grouped_bins.shape[1])
    for first in range(begin, end, _WALK_TILE):
        size, bins = min(_WALK_TILE, end - first), flat(grouped_bins, np.uint8)[first * width :]
        for row in range(size):
            reached[row] = 0
        for _ in range(nodes[trees[0].level_first + trees[0].level_size - 1].depth):
            for row in range(size):
                stay_scalar()
                node, value = nodes[reached[row]], uint32(bins[uint64(starts[reached[row]] + row * width)])
                if lookup is not None:
                    location = lookup[2][node.column] if node.left != reached[row] else FULL_BYTE
                    if location >= 0:
                        value = uint32((value >> (location & 15)) & ((1 << ((location >> 4) & 15)) - 1))
                    else:
                        value = uint32(sparse_bin(lookup, first + row, node.column))
                reached[row] = _child(node, value)
        tile_margins, tile_leaves = margins[first : first + size], leaves[first : first + size]
        for row in range(len(tile_margins)):
            stay_scalar()
            tile_margins[row] += nodes[reached[row]].value
        for row in range(len(tile_leaves)):
            tile_leaves[row] = reached[row]


@parallel
def apply_lists(
    segment: int,
    segments: int,
    trees: ndarray,
    nodes: ndarray,
    bounds: ndarray,
    order: ndarray,
    margins: ndarray,
    leaves: ndarray,
) -> None:
    """Do as `walk` for one segment of the lists that `partition` has made. The root must have a split."""
    first, end = share(segment, segments, len(margins))
    for row in range(first, end, 16):  # in order, the segment's margins load faster than leaf by leaf
        prefetch(margins, row)
    for index in range(trees[0].level_first + trees[0].level_size):
        if nodes[index].left == index:
            rows, value = order[bounds[index, segment, 0] : bounds[index, segment, 1]], nodes[index].value
            for position in range(len(rows) if len(margins) else 0):
                stay_scalar()
                margins[uint32(rows[position])] += value
            for position in range(len(rows) if len(leaves) else 0):
                stay_scalar()
                leaves[uint32(rows[position])] = index
