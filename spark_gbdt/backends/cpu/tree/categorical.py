"""Finds the best splits of categorical columns, in the same order of operations as its CUDA twin, categorical.cu.

It reads the histogram pool, and writes a CANDIDATE for each node and categorical column. Tasks take equal ranges of
those (node, column) pairs.
"""

from typing import Any

from numpy import float64, int64, ndarray

from spark_gbdt.backends.cpu.runtime.intrinsics import scratch, share
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.cpu.tree.histograms import totals_of
from spark_gbdt.backends.cpu.tree.scores import children_score
from spark_gbdt.backends.cpu.tree.splits import may_split
from spark_gbdt.backends.records import BINS, MAX_LISTED_CATEGORIES


@helper
def ranking_step(gradients: int, hessians: int, tree: Any) -> float:
    """Return G / (H + L2), by which categories are sorted before they are split.

    A category below `min_hessian` gets 0 unless its gradient sum is large, since a few labels are mostly noise.
    """
    gradient, hessian = float64(gradients), float64(hessians)
    is_informative = (
        hessian >= tree.min_hessian
        or abs(gradient) >= 2.0 * tree.min_hessian * tree.gradient_scale / tree.hessian_scale
    )
    return gradient / (hessian + tree.l2) if hessians and is_informative else 0.0


@helper
def _rank_bins(sums: ndarray, tree: Any, ranked: ndarray, steps: ndarray) -> int:
    """Fill `ranked` with the present categories, sorted by `ranking_step` and then by bin, and return their number."""
    present = 0
    for category in range(1, len(sums)):
        if sums[category, 1]:
            step, index = ranking_step(sums[category, 0], sums[category, 1], tree), present
            while index and steps[index - 1] > step:
                steps[index], ranked[index] = steps[index - 1], ranked[index - 1]
                index -= 1
            steps[index], ranked[index] = step, category
            present += 1
    return present


@helper
def _search_column(
    sums: ndarray, counts: ndarray, node: Any, tree: Any, best: Any, ranked: ndarray, steps: ndarray
) -> None:
    """Write a categorical column's best split to `best`.

    It sends left some categories from one end of their ranking, or else all of them, which splits off the missing
    values. Ties go to the low end, then to fewer categories.
    """
    rows, present = totals_of(counts)[0], _rank_bins(sums, tree, ranked, steps)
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
            score = children_score(gradients, hessians, node, tree)
            if score > best.score:
                best.score, best.left_gradients, best.left_hessians = score, gradients, hessians
                best_first, best_size = from_top * (present - size), size
    best.missing_goes_left = not sums[0, 1] and best.left_hessians > node.sum_hessians - best.left_hessians
    for word in range(BINS // 32):
        best.left_bins[word] = 0
    for index in range(best_first, best_first + best_size):
        best.left_bins[ranked[index] >> 5] |= 1 << (ranked[index] & 31)
    if best.missing_goes_left:
        for category in range(BINS):
            if category >= len(sums) or not sums[category, 1]:
                best.left_bins[category >> 5] |= 1 << (category & 31)

    gradients, hessians = node.sum_gradients - sums[0, 0], node.sum_hessians - sums[0, 1]
    score = children_score(gradients, hessians, node, tree)
    if score > best.score and not (rows and min(counts[0, 0], rows - counts[0, 0]) < tree.min_rows):
        best.score, best.left_gradients, best.left_hessians = score, gradients, hessians
        for word in range(BINS // 32):
            best.left_bins[word] = 0xFFFFFFFF  # `choose` sets the missing bin's bit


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
    constraints: ndarray,
    indexes: ndarray,
) -> None:
    """Search the categorical columns, whose positions in `columns` are `indexes`.

    It must run after `splits.search`, which subtracts these columns' histograms too, and gives them a score of 0.
    """
    tree, ranked, steps = trees[0], scratch((BINS,), int64), scratch((BINS,), float64)
    first_part, end_part = share(task, tasks, tree.batch_size * len(indexes))
    for part in range(first_part, end_part):
        member, index = part // len(indexes), indexes[part % len(indexes)]
        node, column = nodes[tree.batch_first + member], columns[index]
        if may_split(tree, nodes, tree.batch_first + member, positions[index], column, constraints):
            layers, begin, end = (
                histograms[node.histogram],
                bin_offsets[column],
                bin_offsets[column] + bin_counts[column],
            )
            sums, counts = layers[0, begin:end], layers[-1, begin : end if len(layers) > 1 else begin]
            _search_column(sums, counts, node, tree, candidates[member * len(columns) + index], ranked, steps)
