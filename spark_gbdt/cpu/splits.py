"""The search for each node's best split, in float64 and in the order of operations of cuda/splits.cu."""

from typing import Any

import numpy as np
from numpy import float64, ndarray

from spark_gbdt.cpu.constraints import direction_of, goes_wrong_way, shares_group
from spark_gbdt.cpu.draws import is_drawn
from spark_gbdt.cpu.histograms import built_node, window_items
from spark_gbdt.cpu.intrinsics import borrowed, inlined, kernel, share
from spark_gbdt.records import BINS, LEAST_RELATIVE_GAIN, MAX_LISTED_CATEGORIES


@kernel
def shrunk(gradients: int, l1: float) -> float:
    """The magnitude of a gradient sum after the L1 penalty."""
    return max(abs(float64(gradients)) - l1, 0.0)


@kernel
def node_score(pull: float, curvature: float, max_step: float) -> float:
    if max_step > 0 and pull > max_step * curvature:
        return max_step * (2.0 * pull - curvature * max_step)
    return pull * pull / curvature


@inlined
def _children_score(left_gradients: int, left_hessians: int, node: Any, tree: Any) -> float:
    """0 if a child is too light."""
    left_mass, right_mass = float64(left_hessians), float64(node.sum_hessians - left_hessians)
    if left_mass < tree.min_hessian or right_mass < tree.min_hessian:
        return 0.0
    left, right = shrunk(left_gradients, tree.l1), shrunk(node.sum_gradients - left_gradients, tree.l1)
    left_curvature, right_curvature, max_step = left_mass + tree.l2, right_mass + tree.l2, tree.max_step
    if max_step > 0 and (left > max_step * left_curvature or right > max_step * right_curvature):
        return node_score(left, left_curvature, max_step) + node_score(right, right_curvature, max_step)
    return (left * left * right_curvature + right * right * left_curvature) / (left_curvature * right_curvature)


@kernel
def _search_numeric(sums: ndarray, counts: ndarray, node: Any, tree: Any, direction: int, best: Any) -> None:
    """Ties go to the lowest bin, then to missing values on the right. `counts` is empty if rows are not counted."""
    rows = counts[:, 0].sum()
    best_score, best_bin, best_side, best_gradients, best_hessians = 0.0, 0, 0, 0, 0
    for missing_goes_left in range(1 + (sums[0, 1] > 0)):
        gradients, hessians = missing_goes_left * sums[0, 0], missing_goes_left * sums[0, 1]
        left_rows = missing_goes_left * counts[0, 0] if rows else 0
        for last in range(len(sums) - 1):
            if last:
                if not (rows or sums[last, 0] or sums[last, 1]):
                    continue  # the same split as the last
                gradients, hessians = gradients + sums[last, 0], hessians + sums[last, 1]
                left_rows += counts[last, 0] if rows else 0
            if rows and min(left_rows, rows - left_rows) < tree.min_rows:
                continue
            score = _children_score(gradients, hessians, node, tree)
            if score >= best_score and (score > best_score or last < best_bin):
                if last and goes_wrong_way(direction, gradients, hessians, node.sum_gradients, node.sum_hessians, tree):
                    continue
                best_score, best_bin, best_side = score, last, missing_goes_left
                best_gradients, best_hessians = gradients, hessians
    best.score, best.left_gradients, best.left_hessians = best_score, best_gradients, best_hessians
    best.last_left_bin = best_bin
    best.missing_goes_left = best_side if sums[0, 1] else best_hessians > node.sum_hessians - best_hessians


@kernel
def ranking_step(gradients: int, hessians: int, tree: Any) -> float:
    """A category that is too light to be a child counts as 0, unless its gradients are large: few labels are noise."""
    pull, mass = float64(gradients), float64(hessians)
    is_telling = (
        mass >= tree.min_hessian or abs(pull) >= 2.0 * tree.min_hessian * tree.gradient_scale / tree.hessian_scale
    )
    return pull / (mass + tree.l2) if hessians and is_telling else 0.0


@kernel
def _ranked_bins(sums: ndarray, tree: Any, ranked: ndarray, steps: ndarray) -> int:
    """Fill `ranked` with the categories by their leaf values and then by bin, and return how many it has."""
    present = 0
    for category in range(1, len(sums)):
        if sums[category, 1]:
            step, place = ranking_step(sums[category, 0], sums[category, 1], tree), present
            while place and steps[place - 1] > step:
                steps[place], ranked[place] = steps[place - 1], ranked[place - 1]
                place -= 1
            steps[place], ranked[place] = step, category
            present += 1
    return present


@kernel
def _search_categorical(
    sums: ndarray, counts: ndarray, node: Any, tree: Any, best: Any, ranked: ndarray, steps: ndarray
) -> None:
    """Sends left the categories from one end of their ranking, or else all. Ties go to the low end, then to fewer."""
    rows, present = counts[:, 0].sum(), _ranked_bins(sums, tree, ranked, steps)
    best.score, best.left_hessians, best.last_left_bin = 0.0, 0, -1
    best_first = best_size = 0
    for from_top in range(2):
        gradients = hessians = left_rows = 0
        for size in range(1, min(present, MAX_LISTED_CATEGORIES) + 1):
            category = ranked[present - size if from_top else size - 1]
            gradients, hessians = gradients + sums[category, 0], hessians + sums[category, 1]
            left_rows += counts[category, 0] if rows else 0
            if rows and min(left_rows, rows - left_rows) < tree.min_rows:
                continue
            score = _children_score(gradients, hessians, node, tree)
            if score > best.score:
                best.score, best.left_gradients, best.left_hessians = score, gradients, hessians
                best_first, best_size = from_top * (present - size), size
    best.missing_goes_left = not sums[0, 1] and best.left_hessians > node.sum_hessians - best.left_hessians
    for word in range(BINS // 32):
        best.left_bins[word] = 0
    for place in range(best_first, best_first + best_size):
        best.left_bins[ranked[place] >> 5] |= 1 << (ranked[place] & 31)
    if best.missing_goes_left:
        for category in range(BINS):
            if category >= len(sums) or not sums[category, 1]:
                best.left_bins[category >> 5] |= 1 << (category & 31)

    gradients, hessians = node.sum_gradients - sums[0, 0], node.sum_hessians - sums[0, 1]
    score = _children_score(gradients, hessians, node, tree)
    if score > best.score and not (rows and min(counts[0, 0], rows - counts[0, 0]) < tree.min_rows):
        best.score, best.left_gradients, best.left_hessians = score, gradients, hessians
        for word in range(BINS // 32):
            best.left_bins[word] = 0xFFFFFFFF  # `choose` sets the missing bin's bit


@inlined
def subtract_sibling(
    trees: ndarray, nodes: ndarray, first_slot: int, member: int, histograms: ndarray, begin: int, end: int
) -> None:
    """If a node of the window was not built, turns these bins of its parent's histogram into its own."""
    item, index = member // trees[0].members, trees[0].window_first + member
    if index != built_node(trees, nodes, first_slot, item):
        for plane in range(histograms.shape[1]):
            parent = histograms[nodes[index].slot, plane, begin:end].reshape(-1)
            sibling = histograms[first_slot + item, plane, begin:end].reshape(-1)
            for cell in range(len(parent)):
                parent[cell] -= sibling[cell]


@kernel
def search(
    task: int,
    tasks: int,
    trees: ndarray,
    nodes: ndarray,
    first_slot: int,
    histograms: ndarray,
    columns: ndarray,
    positions: ndarray,
    bin_offsets: ndarray,
    bin_counts: ndarray,
    is_categorical: ndarray,
    constraints: ndarray,
    candidates: ndarray,
) -> None:
    """Tasks take equal parts of all items and columns."""
    trees, nodes, histograms = borrowed(trees), borrowed(nodes), borrowed(histograms)
    constraints = borrowed(constraints)
    tree, ranked, steps = trees[0], np.empty(BINS, np.int64), np.empty(BINS, float64)
    first_part, end_part = share(task, tasks, window_items(trees) * len(columns))
    for part in range(first_part, end_part):
        item, index = divmod(part, len(columns))
        column = columns[index]
        begin, end = bin_offsets[column], bin_offsets[column] + bin_counts[column]
        for member in range(tree.members * item, tree.members * (item + 1)):
            node, best = nodes[tree.window_first + member], candidates[member * len(columns) + index]
            subtract_sibling(trees, nodes, first_slot, member, histograms, begin, end)
            own = histograms[node.slot]
            sums, counts = own[0, begin:end], own[-1, begin : end if len(own) > 1 else begin]
            is_open = node.sum_hessians >= 1.99 * tree.min_hessian and is_drawn(tree, node, positions[index])
            if not (is_open and shares_group(constraints, nodes, tree.window_first + member, column)):
                best.score = 0.0
            elif is_categorical[column]:
                _search_categorical(sums, counts, node, tree, best, ranked, steps)
            else:
                _search_numeric(sums, counts, node, tree, direction_of(constraints, column), best)


@kernel
def choose(trees: ndarray, nodes: ndarray, candidates: ndarray, columns: ndarray) -> None:
    """Give each node of the window its best candidate, if that gains enough. Ties go to the lowest column."""
    tree = trees[0]
    cost = tree.derived_cost / max(float64(nodes[0].sum_hessians), 1.0)
    for member in range(tree.window_size):
        node, own, index, net_score = nodes[tree.window_first + member], candidates[member * len(columns) :], 0, 0.0
        for other in range(len(columns)):
            score = own[other].score - (cost if columns[other] >= tree.first_derived else 0.0)
            if score > net_score:
                index, net_score = other, score
        best = own[index]
        pull, curvature = shrunk(node.sum_gradients, tree.l1), float64(node.sum_hessians) + tree.l2
        unsplit = node_score(pull, curvature, tree.max_step)
        gain = best.score - unsplit
        if not (net_score - unsplit > tree.min_gain and gain > best.score * LEAST_RELATIVE_GAIN):
            continue
        node.gain = gain * tree.hessian_scale / tree.gradient_scale / tree.gradient_scale
        node.column, node.last_left_bin = columns[index], best.last_left_bin
        node.left_gradients, node.left_hessians = best.left_gradients, best.left_hessians
        for word in range(BINS // 32):
            numeric_bits = (1 << min(max(best.last_left_bin + 1 - 32 * word, 0), 32)) - 1
            node.left_bins[word] = best.left_bins[word] if best.last_left_bin < 0 else numeric_bits
        node.left_bins[0] = (np.int64(node.left_bins[0]) & ~1) | best.missing_goes_left
