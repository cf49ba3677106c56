"""The node table: a tree's scales, its root, and the children of its splits."""

from typing import Any

import numpy as np
from numpy import float64, ndarray

from spark_gbdt.cpu.intrinsics import float_of, kernel
from spark_gbdt.cpu.splits import shrunk
from spark_gbdt.records import BINS, TYPICAL_BITS


@kernel
def _scale(exponent_total: int, count: int, largest_exponent: int, magnitude_bits: int) -> float:
    typical_exponent = exponent_total // count if count else 127
    shift = min(TYPICAL_BITS + 127 - typical_exponent, magnitude_bits + 126 - largest_exponent)
    return float64(float_of(np.int32((min(max(shift, -126), 127) + 127) << 23)))


@kernel
def _make_leaf(nodes: ndarray, index: int, parent: int, slot: int) -> None:
    node = nodes[index]
    node.gain, node.column, node.last_left_bin = 0.0, 0, 0
    node.left, node.parent, node.slot = index, parent, slot
    for word in range(BINS // 32):
        node.left_bins[word] = 0xFFFFFFFF


@kernel
def _set_sums(node: Any, gradients: int, hessians: int, tree: Any) -> None:
    node.sum_gradients, node.sum_hessians = gradients, hessians
    node.cover = float64(hessians) / tree.hessian_scale
    step = shrunk(gradients, tree.l1) / (float64(hessians) + tree.l2) if hessians else 0.0
    if tree.max_step > 0:
        step = min(step, tree.max_step)
    step = step * tree.hessian_scale / tree.gradient_scale * tree.step_size
    node.value = -step if gradients > 0 else step


@kernel
def start_tree(all_rules: ndarray, totals: ndarray, largest: ndarray, trees: ndarray, nodes: ndarray) -> None:
    rules, tree = all_rules[0], trees[0]
    gradient_scale = _scale(totals[0, 0], totals[0, 1], largest[0], rules.magnitude_bits)
    hessian_scale = _scale(totals[1, 0], totals[1, 1], largest[1], rules.magnitude_bits)
    tree.gradient_scale, tree.hessian_scale = gradient_scale, hessian_scale
    tree.step_size, tree.min_rows = rules.step_size, rules.min_rows
    tree.l2, tree.l1 = rules.l2 * hessian_scale, rules.l1 * gradient_scale
    tree.min_gain = rules.min_gain * gradient_scale * gradient_scale / hessian_scale
    tree.min_hessian = max(rules.min_hessian * hessian_scale, 1.0)
    tree.max_step = rules.max_step * gradient_scale / hessian_scale
    tree.batch_first, tree.batch_size = 0, 1
    _make_leaf(nodes, 0, 0, 0)


@kernel
def sum_root(trees: ndarray, nodes: ndarray, first_column: ndarray) -> None:
    _set_sums(nodes[0], first_column[:, 0].sum(), first_column[:, 1].sum(), trees[0])


@kernel
def split_nodes(trees: ndarray, nodes: ndarray, first_slot: int) -> None:
    """The lighter child gets a new slot, the left one in a tie. The heavier takes over its parent's."""
    tree = trees[0]
    first_child, pairs = tree.batch_first + tree.batch_size, 0
    for parent in range(tree.batch_first, first_child):
        node = nodes[parent]
        if node.gain > 0:
            left, right_hessians = first_child + 2 * pairs, node.sum_hessians - node.left_hessians
            builds_left = node.left_hessians <= right_hessians
            _make_leaf(nodes, left, parent, first_slot + pairs if builds_left else node.slot)
            _make_leaf(nodes, left + 1, parent, node.slot if builds_left else first_slot + pairs)
            _set_sums(nodes[left], node.left_gradients, node.left_hessians, tree)
            _set_sums(nodes[left + 1], node.sum_gradients - node.left_gradients, right_hessians, tree)
            node.left = left
            pairs += 1
    tree.batch_first, tree.batch_size = first_child, 2 * pairs


@kernel
def tree_depth(trees: ndarray, nodes: ndarray) -> int:
    """The depth of the last node, which is the deepest."""
    node, depth = trees[0].batch_first + trees[0].batch_size - 1, 0
    while node:
        node, depth = nodes[node].parent, depth + 1
    return depth
