"""Maintains the node table: a tree's scales, its root, the children of its splits, and pruning.

These kernels update the TREE record and the NODE array in place, on the calling thread. The CUDA twin is nodes.cu.
"""

from typing import Any

import numpy as np
from numpy import float64, ndarray, uint64

from spark_gbdt.backends.cpu.random_bits import mixed
from spark_gbdt.backends.cpu.runtime.intrinsics import float_of
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import kernel
from spark_gbdt.backends.cpu.tree.histograms import totals_of
from spark_gbdt.backends.cpu.tree.scores import shrink
from spark_gbdt.backends.records import BINS, TYPICAL_BITS


@helper
def _choose_scale(exponent_total: int, count: int, largest_exponent: int, magnitude_bits: int) -> float:
    """Return the power-of-two scale that puts typical values near 2^20, or less if the largest would not fit."""
    typical_exponent = exponent_total // count if count else 127
    shift = min(TYPICAL_BITS + 127 - typical_exponent, magnitude_bits + 126 - largest_exponent)
    return float64(float_of(np.int32((min(max(shift, -126), 127) + 127) << 23)))


@helper
def _make_leaf(node: Any, index: int) -> None:
    node.gain, node.column, node.last_left_bin, node.left = 0.0, 0, 0, index
    for word in range(BINS // 32):
        node.left_bins[word] = 0xFFFFFFFF


@helper
def _set_sums(node: Any, gradients: int, hessians: int, tree: Any) -> None:
    """Set a node's sums, cover and leaf value. A child below `min_hessian` (oblivious trees only) gets the value 0."""
    node.sum_gradients, node.sum_hessians = gradients, hessians
    node.cover = float64(hessians) / tree.hessian_scale
    has_value = float64(hessians) >= (tree.min_hessian if node.depth else 1.0)
    step = shrink(gradients, tree.l1) / (float64(hessians) + tree.l2) if has_value else 0.0
    if tree.max_step > 0:
        step = min(step, tree.max_step)
    step = step * tree.hessian_scale / tree.gradient_scale * tree.step_size
    node.value = -step if gradients > 0 else step


@kernel
def start_tree(totals: ndarray, largest: ndarray, trees: ndarray, nodes: ndarray) -> None:
    """Choose the fixed-point scales, convert the split parameters to them, and make the root a leaf.

    The caller has already copied the SPLIT_PARAMS record to the start of the TREE record.
    """
    tree, root = trees[0], nodes[0]
    gradient_scale = _choose_scale(totals[0, 0], totals[0, 1], largest[0], tree.magnitude_bits)
    hessian_scale = _choose_scale(totals[1, 0], totals[1, 1], largest[1], tree.magnitude_bits)
    tree.gradient_scale, tree.hessian_scale = gradient_scale, hessian_scale
    tree.l2, tree.l1 = tree.l2 * hessian_scale, tree.l1 * gradient_scale
    tree.min_gain = tree.min_gain * gradient_scale * gradient_scale / hessian_scale
    tree.min_hessian = max(tree.min_hessian * hessian_scale, 1.0)
    tree.max_step = tree.max_step * gradient_scale / hessian_scale
    tree.noise = tree.noise * gradient_scale * gradient_scale
    tree.statistic_cost = tree.statistic_cost * gradient_scale * gradient_scale
    tree.level_first, tree.level_size, tree.batch_first, tree.batch_size, tree.members = 0, 1, 0, 1, 1
    root.parent, root.histogram, root.depth, root.key = 0, 0, 0, mixed(tree.seed)
    _make_leaf(root, 0)


@kernel
def sum_root(trees: ndarray, nodes: ndarray, first_column: ndarray) -> None:
    """Set the root's sums to the totals of one column of its histogram."""
    gradients, hessians = totals_of(first_column)
    _set_sums(nodes[0], gradients, hessians, trees[0])


@kernel
def start_batch(trees: ndarray, nodes: ndarray, first: int, size: int) -> None:
    """Make `size` of the level's nodes the node batch, and give them histograms from pool index 0."""
    tree = trees[0]
    tree.batch_first, tree.batch_size, tree.members = tree.level_first + first, size, 1
    for histogram in range(size):
        nodes[tree.batch_first + histogram].histogram = histogram


@kernel
def split_nodes(trees: ndarray, nodes: ndarray, first_histogram: int) -> None:
    """Append the children of the level's split nodes, and make them the current level and node batch.

    The child with the smaller Hessian sum, or the left one in a tie, gets a new histogram. The other reuses its
    parent's.
    """
    tree = trees[0]
    first_child, pairs = tree.level_first + tree.level_size, 0
    for parent in range(tree.level_first, first_child):
        node = nodes[parent]
        if node.gain > 0:
            node.left, right_hessians = first_child + 2 * pairs, node.sum_hessians - node.left_hessians
            for side in range(2):
                child, is_built = nodes[node.left + side], side == (node.left_hessians > right_hessians)
                child.parent, child.histogram = parent, first_histogram + pairs if is_built else node.histogram
                child.depth, child.key = node.depth + 1, mixed(node.key + uint64((side + 1) << 48))
                _make_leaf(child, node.left + side)
                gradients = node.sum_gradients - node.left_gradients if side else node.left_gradients
                _set_sums(child, gradients, right_hessians if side else node.left_hessians, tree)
            pairs += 1
    tree.level_first, tree.level_size = first_child, 2 * pairs
    tree.batch_first, tree.batch_size, tree.members = first_child, 2 * pairs, 2


@helper
def _is_split_before(nodes: ndarray, one: int, other: int) -> bool:
    """Return whether best-first growth prefers this leaf. Ties go to the earlier node, which is no deeper."""
    return nodes[one].gain > nodes[other].gain or (nodes[one].gain == nodes[other].gain and one < other)


@helper
def _push(nodes: ndarray, heap: ndarray, size: int, leaf: int) -> None:
    """Add a leaf to a binary heap of `size` leaves."""
    place = size
    while place and _is_split_before(nodes, leaf, heap[(place - 1) >> 1]):
        heap[place], place = heap[(place - 1) >> 1], (place - 1) >> 1
    heap[place] = leaf


@helper
def _replace_first(nodes: ndarray, heap: ndarray, size: int, leaf: int) -> None:
    """Remove the best leaf from a binary heap of `size` leaves, and add `leaf`."""
    place, child = 0, 1
    while child < size:
        child += child + 1 < size and _is_split_before(nodes, heap[child + 1], heap[child])
        if _is_split_before(nodes, leaf, heap[child]):
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = leaf


@kernel
def prune(trees: ndarray, nodes: ndarray, is_reached: ndarray, heap: ndarray) -> None:
    """Simulate best-first growth, and undo the splits that it does not reach within `max_splits`.

    `is_reached` and `heap` are zeroed scratch, with an entry for each of the tree's nodes.
    """
    size = 1
    for _ in range(trees[0].max_splits):
        if not size or nodes[heap[0]].gain == 0:
            break
        index, left = heap[0], np.int64(nodes[heap[0]].left)
        is_reached[index] = True
        if left == index:  # its children have not been made yet
            size -= 1
            _replace_first(nodes, heap, size, heap[size])
        else:
            _replace_first(nodes, heap, size, left)
            _push(nodes, heap, size, left + 1)
            size += 1
    for index in range(len(is_reached)):
        if not is_reached[index]:
            _make_leaf(nodes[index], index)


@kernel
def drop_pruned(trees: ndarray, nodes: ndarray, moved_to: ndarray) -> None:
    """Remove the descendants of pruned splits from the node table, and renumber the links.

    `moved_to` is zeroed scratch, with an entry for each of the tree's nodes.
    """
    tree, kept = trees[0], 1
    for index in range(1, len(moved_to)):
        if nodes[nodes[index].parent].gain > 0:
            moved_to[index] = kept
            kept += 1
    for index in range(len(moved_to)):
        if moved_to[index] or not index:
            nodes[moved_to[index]] = nodes[index]
            node = nodes[moved_to[index]]
            node.left, node.parent = moved_to[node.left], moved_to[node.parent]
    tree.level_first, tree.level_size = kept, 0
