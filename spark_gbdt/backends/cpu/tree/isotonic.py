"""Makes a tree monotone by pooling leaf values (isotonic regression).

It runs on one host thread for both back ends, and has no CUDA twin.

Two rows that differ only in a constrained feature separate at a split on that feature. So it is enough that each leaf
on such a split's low side is no higher than the leaves on its high side that overlap it in all other features.
"""

from typing import Any

import numpy as np
from numpy import float32, float64, int64, ndarray

from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import kernel

_NONE = -1  # ends a linked list


def project(left_children: ndarray, directions: ndarray, splits: Any, covers: ndarray, values: ndarray) -> ndarray:
    """Return a monotone copy of `values`, (outputs, nodes), by generalised pooling of adjacent violators.

    `directions` is the monotone direction of each node's split, and `covers` weights the means. `splits` holds
    (features, thresholds, missing_goes_left, category counts, category codes).
    """
    nodes, list_ends = len(left_children), splits[3].cumsum(dtype=int64)
    stack, pairs = np.empty((nodes + 1, 2), int64), np.empty((16 * nodes, 2), int64)
    tree = (left_children, directions, splits, list_ends, np.zeros((2, nodes), int64), stack)
    while (count := _find_ordered_pairs(*tree, pairs)) > len(pairs):
        pairs = np.empty((count, 2), int64)
    leaves = np.empty(nodes, int64)
    leaves = leaves[: _order_leaves(left_children, directions, splits[0], stack, leaves)]
    projected = values.copy()
    for output_values in projected:
        means, pools, by_node = output_values.astype(float64), np.arange(nodes), np.full((2, nodes), _NONE)
        _pool(leaves, pairs[:count].copy(), means, covers.copy(), pools, by_node)
        output_values[leaves] = means[leaves].astype(float32)
    return projected


@helper
def _exclude_each_other(
    splits: Any, list_ends: ndarray, one: int, one_is_left: bool, other: int, other_is_left: bool
) -> bool:
    """Return whether no value can take both of these sides of two splits on one feature."""
    _, thresholds, missing_goes_left, counts, codes = splits
    one_has_missing = missing_goes_left[one] == one_is_left
    other_has_missing = missing_goes_left[other] == other_is_left
    if one_has_missing and other_has_missing:
        return False
    if counts[one]:
        shared = 0
        for code in codes[list_ends[one] - counts[one] : list_ends[one]]:
            for listed in codes[list_ends[other] - counts[other] : list_ends[other]]:
                shared += code == listed
        return shared == (counts[other] if one_has_missing else counts[one] if other_has_missing else 0)
    low = max(-np.inf if one_is_left else thresholds[one], -np.inf if other_is_left else thresholds[other])
    high = min(thresholds[one] if one_is_left else np.inf, thresholds[other] if other_is_left else np.inf)
    return (one_is_left or other_is_left) and low >= high


@kernel
def _find_ordered_pairs(
    left_children: ndarray,
    directions: ndarray,
    splits: Any,
    list_ends: ndarray,
    by_node: ndarray,
    stack: ndarray,
    pairs: ndarray,
) -> int:
    """Count the pairs of leaves (low, high) in which `low` must be no higher than `high`, and write those that fit.

    `by_node` is zeroed scratch of shape (2, nodes), and `stack` is scratch for the pairs of nodes still to be opened.
    """
    features, parents, depths, count = splits[0], by_node[0], by_node[1], 0
    for node in range(len(features)):
        for child in range(left_children[node], left_children[node] + 2 * (features[node] >= 0)):
            parents[child], depths[child] = node, depths[node] + 1
    for top in range(len(features)):
        left, direction = left_children[top], directions[top]
        stack[0, 0], stack[0, 1], height = left + (direction < 0), left + (direction > 0), int64(direction != 0)
        while height:
            height -= 1
            low, high = stack[height, 0], stack[height, 1]
            if features[low] < 0 and features[high] < 0:
                if count < len(pairs):
                    pairs[count, 0], pairs[count, 1] = low, high
                count += 1
                continue
            opens_low = features[high] < 0 or (features[low] >= 0 and depths[low] <= depths[high])
            opened, other = (low, high) if opens_low else (high, low)
            for side in range(2):
                is_same_feature = features[opened] == features[top]
                # Only missing values go left of a threshold of minus infinity.
                are_disjoint = is_same_feature and side == 0 and splits[1][opened] == -np.inf
                descendant = other
                while not (is_same_feature or are_disjoint) and parents[descendant] != top:
                    ancestor = parents[descendant]
                    if features[ancestor] == features[opened]:
                        are_disjoint = _exclude_each_other(
                            splits, list_ends, opened, side == 0, ancestor, descendant == left_children[ancestor]
                        )
                    descendant = ancestor
                if not are_disjoint:
                    child = left_children[opened] + side
                    stack[height, 0], stack[height, 1] = (child, high) if opens_low else (low, child)
                    height += 1
    return count


@kernel
def _order_leaves(
    left_children: ndarray, directions: ndarray, features: ndarray, stack: ndarray, leaves: ndarray
) -> int:
    """Write the leaves in depth-first order, with the low side of each constrained split first. Return their number."""
    stack[0, 0], height, count = 0, 1, 0
    while height:
        height -= 1
        node = stack[height, 0]
        if features[node] < 0:
            leaves[count], count = node, count + 1
        else:
            stack[height, 0] = left_children[node] + (directions[node] >= 0)
            stack[height + 1, 0] = left_children[node] + (directions[node] < 0)
            height += 2
    return count


@helper
def _find_pool(pools: ndarray, leaf: int) -> int:
    """Return the leaf that represents this leaf's pool (union-find, with path halving)."""
    while pools[leaf] != leaf:
        pools[leaf] = pools[pools[leaf]]
        leaf = pools[leaf]
    return leaf


@helper
def _join_lists(links: ndarray, heads: ndarray, pools: ndarray, seen_by: ndarray, leaf: int, absorbed: int) -> None:
    """Make the leaf's list hold each other pool that is below it or below `absorbed`, once."""
    head = _NONE
    for owner in (leaf, absorbed):
        link = heads[owner]
        while link != _NONE:
            pool, following = _find_pool(pools, links[link, 0]), links[link, 1]
            if pool != leaf and seen_by[pool] != absorbed:
                links[link, 0], links[link, 1], seen_by[pool], head = pool, head, absorbed, link
            link = following
    heads[leaf] = head


@kernel
def _pool(leaves: ndarray, links: ndarray, means: ndarray, weights: ndarray, pools: ndarray, by_node: ndarray) -> None:
    """Let each leaf in turn absorb the highest pool that must lie below it but exceeds it, until none is left.

    Afterwards `means` has the mean of each leaf's pool. `links` starts as the ordered pairs, and becomes a linked list
    for each leaf of those below it, as (leaf, next link). Ties go to the first in a list, or to the lowest node once
    lists are joined. `by_node` is scratch of shape (2, nodes), filled with -1.
    """
    heads, seen_by = by_node[0], by_node[1]
    for link in range(len(links) - 1, -1, -1):
        high = links[link, 1]
        links[link, 1], heads[high] = heads[high], link
    for leaf in leaves:
        is_joined = False
        while True:
            highest, link = leaf, heads[leaf]
            while link != _NONE:
                pool, link = _find_pool(pools, links[link, 0]), links[link, 1]
                wins_tie = is_joined and highest != leaf and pool < highest and means[pool] == means[highest]
                highest = pool if means[pool] > means[highest] or wins_tie else highest
            if highest == leaf:
                break
            total = weights[leaf] + weights[highest]
            mean = (means[leaf] * weights[leaf] + means[highest] * weights[highest]) / total
            means[leaf], weights[leaf], pools[highest], is_joined = min(mean, means[highest]), total, leaf, True
            _join_lists(links, heads, pools, seen_by, leaf, highest)
    for leaf in leaves:
        means[leaf] = means[_find_pool(pools, leaf)]
