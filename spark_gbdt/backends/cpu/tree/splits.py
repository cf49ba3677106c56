"""Finds each node's best split, in float64 and in the same order of operations as its CUDA twin, splits.cu.

`search` reads the histogram pool and writes a CANDIDATE for each node and column, with tasks over (item, column).
`choose` writes each node's best candidate to the node table, with tasks over nodes.
"""

from typing import Any

from numpy import float64, int64, ndarray, uint64

from spark_gbdt.backends.cpu.random_bits import is_sampled
from spark_gbdt.backends.cpu.runtime.intrinsics import flat, max_of, prefetch, scratch, share, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel, unrolled
from spark_gbdt.backends.cpu.tree.histograms import batch_items, built_node, totals_of
from spark_gbdt.backends.cpu.tree.scores import (
    children_score,
    direction_of,
    goes_wrong_way,
    node_score,
    shares_group,
    shrink,
    unclipped_score,
)
from spark_gbdt.backends.records import BINS, MIN_RELATIVE_GAIN


@helper
def _add_up(sums: ndarray, missing_goes_left: int, gradients: ndarray, hessians: ndarray) -> None:
    """Write the left child's gradient and Hessian sums for each choice of its last bin (prefix sums)."""
    left_gradients, left_hessians = missing_goes_left * sums[0, 0], missing_goes_left * sums[0, 1]
    gradients[0], hessians[0] = left_gradients, left_hessians
    for last in range(uint64(1), uint64(len(sums))):
        prefetch(sums, 2 * int64(last + uint64(BINS)))  # the next column
        left_gradients, left_hessians = left_gradients + sums[last, 0], left_hessians + sums[last, 1]
        gradients[last], hessians[last] = left_gradients, left_hessians


@helper
def _restrict(
    scores: ndarray, lefts: tuple, counts: ndarray, missing_goes_left: int, direction: int, node: Any, tree: Any
) -> None:
    """Rescore splits with clipped steps, and give 0 to those that break `min_rows` or the monotone direction.

    `counts` is empty if rows are not counted.
    """
    rows, left_rows = totals_of(counts)[0], 0
    for last in range(len(scores)):
        gradients, hessians = lefts[0][last], lefts[1][last]
        if rows and (last or missing_goes_left):
            left_rows += counts[last, 0]
        is_barred = rows > 0 and (left_rows < tree.min_rows or rows - left_rows < tree.min_rows)
        if direction and last:
            is_barred |= goes_wrong_way(direction, gradients, hessians, node.sum_gradients, node.sum_hessians, tree)
        if is_barred:
            scores[last] = 0.0
        elif tree.max_step > 0:
            scores[last] = children_score(gradients, hessians, node, tree)


@helper
def _find_argmax(scores: ndarray, count: int) -> int:
    """Return the argmax of the first `count` scores, or -1 if none is positive.

    The scores after them are zeroed, up to a multiple of 16.
    """
    for index in range(count, (count + 15) & ~15):
        stay_scalar()
        scores[uint64(index)] = 0.0
    largest, found = 0.0, -1
    for first in range(0, count, 16):
        vector_max = max_of(scores, first)
        found = first if vector_max > largest else found
        largest = vector_max if vector_max > largest else largest
    while found >= 0 and scores[found] != largest:
        found += 1
    return found


@helper
def _search_numeric(
    layers: ndarray, begin: int, end: int, column: int, constraints: ndarray | None, node: Any, tree: Any, best: Any
) -> None:
    """Write a numeric column's best split to `best`. Ties go to the lowest bin, then to missing values on the right."""
    sums = layers[0, begin:end]
    gradients, hessians, scores = scratch((BINS,), int64), scratch((BINS,), int64), scratch((BINS,), float64)
    all_gradients, all_hessians, penalties = node.sum_gradients, node.sum_hessians, (tree.l1, tree.l2, tree.min_hessian)
    best.score, best.left_gradients, best.left_hessians, best.last_left_bin, best.missing_goes_left = 0.0, 0, 0, 0, 0
    for missing_goes_left in range(1 + (sums[0, 1] > 0)):
        _add_up(sums, missing_goes_left, gradients, hessians)
        # The last bin is not a valid split, but including it makes a full column a multiple of the vector size.
        for last in range(len(sums)):
            scores[last] = unclipped_score(gradients[last], hessians[last], all_gradients, all_hessians, penalties)
        if constraints is not None:
            counts, direction = layers[-1, begin : end if len(layers) > 1 else begin], direction_of(constraints, column)
            if direction or len(counts) or tree.max_step > 0:
                _restrict(scores[: len(sums)], (gradients, hessians), counts, missing_goes_left, direction, node, tree)
        best_bin = _find_argmax(scores, len(sums) - 1)
        score = scores[best_bin] if best_bin >= 0 else -1.0
        if score > best.score or (score == best.score and best_bin < best.last_left_bin):
            best.score, best.last_left_bin, best.missing_goes_left = score, best_bin, missing_goes_left
            best.left_gradients, best.left_hessians = gradients[best_bin], hessians[best_bin]
    if not sums[0, 1]:
        best.missing_goes_left = best.left_hessians > all_hessians - best.left_hessians


@inlined
def subtract_sibling(
    trees: ndarray, nodes: ndarray, first_histogram: int, member: int, histograms: ndarray, begin: int, end: int
) -> None:
    """If this node's histogram was not built, get bins `begin:end` of it by subtracting its sibling from its parent."""
    item, index = member // trees[0].members, trees[0].batch_first + member
    if index != built_node(trees, nodes, first_histogram, item):
        for layer in range(histograms.shape[1]):
            parent = flat(histograms[nodes[index].histogram, layer, begin:end], int64)
            sibling = flat(histograms[first_histogram + item, layer, begin:end], int64)
            for counter in range(len(parent)):
                parent[counter] -= sibling[counter]


@helper
def may_split(tree: Any, nodes: ndarray, index: int, position: int, column: int, constraints: ndarray | None) -> bool:
    """Return whether the node's Hessian sum, feature sampling and interaction constraints allow this column."""
    is_allowed = nodes[index].sum_hessians >= 1.99 * tree.min_hessian and 0 <= position < tree.tree_features
    if constraints is not None:
        return (
            is_allowed and is_sampled(tree, nodes[index], position) and shares_group(constraints, nodes, index, column)
        )
    return is_allowed


@unrolled
@parallel
def search(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    histograms: ndarray,
    columns: ndarray,
    positions: ndarray,
    bin_offsets: ndarray,
    bin_counts: ndarray,
    candidates: ndarray,
    constraints: ndarray | None,
    first_histogram: int,
    is_categorical: ndarray,
) -> None:
    """Subtract sibling histograms for all columns, and find the best split of each numeric column.

    Tasks take equal ranges of all (item, column) pairs. `constraints` is None if the tree has none, and does not sample
    features, count rows or clip steps either.
    """
    tree = trees[0]
    first_part, end_part = share(task, tasks, batch_items(trees) * len(columns))
    for part in range(first_part, end_part):
        item, index = part // len(columns), part % len(columns)
        column = columns[index]
        begin, end = bin_offsets[column], bin_offsets[column] + bin_counts[column]
        for member in range(tree.members * item, tree.members * (item + 1)):
            node, best = nodes[tree.batch_first + member], candidates[member * len(columns) + index]
            subtract_sibling(trees, nodes, first_histogram, member, histograms, begin, end)
            if is_categorical[column] or not may_split(
                tree, nodes, tree.batch_first + member, positions[index], column, constraints
            ):
                best.score = 0.0
            else:
                _search_numeric(histograms[node.histogram], begin, end, column, constraints, node, tree, best)


@parallel
def choose(task: int, tasks: int, trees: ndarray, nodes: ndarray, candidates: ndarray, columns: ndarray) -> None:
    """Give each node of the node batch its best candidate, if that gains enough. Ties go to the lowest column."""
    tree = trees[0]
    cost = tree.statistic_cost / max(float64(nodes[0].sum_hessians), 1.0)
    first_member, end_member = share(task, tasks, tree.batch_size)
    for member in range(first_member, end_member):
        node, by_column = nodes[tree.batch_first + member], candidates[member * len(columns) :]
        index, net_score = 0, 0.0
        for other in range(len(columns)):
            score = by_column[other].score - (cost if columns[other] >= tree.first_statistic else 0.0)
            if score > net_score:
                index, net_score = other, score
        best = by_column[index]
        gradient, curvature = shrink(node.sum_gradients, tree.l1), float64(node.sum_hessians) + tree.l2
        unsplit = node_score(gradient, curvature, tree.max_step)
        gain = best.score - unsplit
        if not (net_score - unsplit > tree.min_gain and gain > best.score * MIN_RELATIVE_GAIN):
            continue
        node.gain = gain * tree.hessian_scale / tree.gradient_scale / tree.gradient_scale
        node.column, node.last_left_bin = columns[index], best.last_left_bin
        node.left_gradients, node.left_hessians = best.left_gradients, best.left_hessians
        for word in range(BINS // 32):
            numeric_bits = (1 << min(max(best.last_left_bin + 1 - 32 * word, 0), 32)) - 1
            node.left_bins[word] = best.left_bins[word] if best.last_left_bin < 0 else numeric_bits
        node.left_bins[0] = (int64(node.left_bins[0]) & ~1) | best.missing_goes_left
