"""Chooses one split for all nodes of a level, in float64 and in the order of operations of its twin, oblivious.cu.

A split's score comes from two sums over the children: of step x negative gradient, and of step x step x Hessian. In
ordered boosting, the step comes from a fold's body, and the gradient and Hessian from its tail.

Scoring reads the histogram pool, accumulates `level_scores` of shape (bins, 2, 3), and writes a CANDIDATE for each
column. Tasks take different columns. The other kernels run on the calling thread.
"""

from typing import Any

from numpy import float64, ndarray

from spark_gbdt.backends.cpu.random_bits import is_sampled, normal
from spark_gbdt.backends.cpu.runtime.intrinsics import scratch, share, square_root
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import kernel, parallel
from spark_gbdt.backends.cpu.tree.categorical import ranking_step
from spark_gbdt.backends.cpu.tree.histograms import totals_of
from spark_gbdt.backends.cpu.tree.scores import direction_of, goes_wrong_way, node_score, shares_group, shrink
from spark_gbdt.backends.cpu.tree.splits import subtract_sibling
from spark_gbdt.backends.records import BINS, MAX_LISTED_CATEGORIES, MIN_GAIN, MIN_RELATIVE_GAIN, NO_SCORE


@inlined
def _negate_and_shrink(gradients: int, l1: float) -> float:
    """Return the negative of a gradient sum, after the L1 penalty."""
    return -shrink(gradients, l1) if gradients > 0 else shrink(gradients, l1)


@inlined
def _compute_terms(
    body_gradients: int, body_hessians: int, gradients: int, hessians: int, tree: Any
) -> tuple[float, float]:
    """Return one child's two terms of the score, or zeros if its body is below `min_hessian`."""
    if float64(body_hessians) < tree.min_hessian:
        return 0.0, 0.0
    step = _negate_and_shrink(body_gradients, tree.l1) / (float64(body_hessians) + tree.l2)
    if tree.max_step > 0:
        step = min(max(step, -tree.max_step), tree.max_step)
    curvature = float64(hessians) + (0.0 if tree.is_cosine or tree.folds else tree.l2)
    return step * _negate_and_shrink(gradients, tree.l1), step * step * curvature


@helper
def _score(sums: ndarray, tree: Any) -> float:
    """Combine a split's two sums into its cosine score or its L2 score."""
    if tree.is_cosine:
        return sums[0] * abs(sums[0]) / sums[1] if sums[1] > 0 else 0.0
    return 2.0 * sums[0] - sums[1]


@helper
def _add_node(body: ndarray, tail: ndarray, ranked: ndarray, tree: Any, direction: int, scores: ndarray) -> None:
    """Add one node's terms to the scores of all splits of a column.

    `body` and `tail` are the column's histograms, and are the same unless boosting is ordered.
    """
    totals = totals_of(body) + totals_of(tail)
    missing = (body[0, 0], body[0, 1], tail[0, 0], tail[0, 1])
    has_missing = missing != (0, 0, 0, 0)
    for side in range(1 + has_missing):
        left = (side * missing[0], side * missing[1], side * missing[2], side * missing[3])
        for last in range(len(ranked)):
            if last:
                bin_index = ranked[last]
                left = (
                    left[0] + body[bin_index, 0],
                    left[1] + body[bin_index, 1],
                    left[2] + tail[bin_index, 0],
                    left[3] + tail[bin_index, 1],
                )
            one = _compute_terms(left[0], left[1], left[2], left[3], tree)
            other = _compute_terms(
                totals[0] - left[0], totals[1] - left[1], totals[2] - left[2], totals[3] - left[3], tree
            )
            if direction and last and goes_wrong_way(direction, left[0], left[1], totals[0], totals[1], tree):
                # The leaves will be pooled.
                one, other = _compute_terms(totals[0], totals[1], totals[2], totals[3], tree), (0.0, 0.0)
            for target in range(side, side + 1 if has_missing else 2):
                scores[last, target, 0] += one[0] + other[0]
                scores[last, target, 1] += one[1] + other[1]
                scores[last, target, 2] += float64(left[3])


@helper
def _rank(sums: ndarray, is_categorical: bool, tree: Any, ranked: ndarray) -> None:
    """Write the order in which a column's bins are split.

    Categories are sorted by `ranking_step` at the root, and then by bin. The missing bin stays first.
    """
    steps = scratch((BINS,), float64)
    for bin_index in range(len(ranked)):
        step, index = ranking_step(sums[bin_index, 0], sums[bin_index, 1], tree) if is_categorical else 0.0, bin_index
        while index > 1 and steps[index - 1] > step:
            steps[index], ranked[index] = steps[index - 1], ranked[index - 1]
            index -= 1
        steps[index], ranked[index] = step, bin_index


@helper
def _find_best(scores: ndarray, ranked: ndarray, is_categorical: bool, tree: Any, best: Any) -> None:
    """Write a column's best split of the level to `best`.

    Ties go to the lowest bin, then to missing values on the right. The last entry of `scores` sends every row left, and
    is the baseline for the gain.
    """
    end = len(ranked) - 1
    best_score, best_last, best_side = NO_SCORE, 0, 0
    for last in range(end):
        if not is_categorical or min(last, end - last) <= MAX_LISTED_CATEGORIES:
            for side in range(2):
                if _score(scores[last, side], tree) > best_score:
                    best_score, best_last, best_side = _score(scores[last, side], tree), last, side
    gain = best_score - _score(scores[end, 1], tree)
    best.score = best_score if gain > tree.min_gain and gain > abs(best_score) * MIN_RELATIVE_GAIN else NO_SCORE
    best.last_left_bin = -1 if is_categorical else best_last
    left_hessians = scores[best_last, 0, 2]
    if scores[0, 1, 2] == 0 and best_last:
        best_side = left_hessians > scores[end, 1, 2] - left_hessians
    for word in range(BINS // 32):
        best.left_bins[word] = 0
    for bin_index in ranked[1 - best_side : best_last + 1]:
        best.left_bins[bin_index >> 5] |= 1 << (bin_index & 31)


@parallel
def score_level(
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
    first_histogram: int,
    is_categorical: ndarray,
    ranked_bins: ndarray,
    level_scores: ndarray,
) -> None:
    """Score the node batch's splits. Tasks take different columns, since the nodes must be added in order."""
    tree = trees[0]
    first_index, end_index = share(task, tasks, len(columns))
    for index in range(first_index, end_index):
        column = columns[index]
        begin, end = bin_offsets[column], bin_offsets[column] + bin_counts[column]
        ranked, scores = ranked_bins[begin:end], level_scores[begin:end]
        if not tree.level_first:
            _rank(histograms[0, 0, begin:end], is_categorical[column] > 0, tree, ranked)
        if tree.batch_first == tree.level_first:
            scores[:] = 0
        is_allowed = is_sampled(tree, nodes[tree.batch_first], positions[index])
        is_allowed = is_allowed and shares_group(constraints, nodes, tree.batch_first, column)
        direction = direction_of(constraints, column)
        for member in range(tree.batch_size):
            layers = histograms[nodes[tree.batch_first + member].histogram]
            subtract_sibling(trees, nodes, first_histogram, member, histograms, begin, end)
            adds_nothing = not (tree.folds or nodes[tree.batch_first + member].sum_hessians)
            for fold in range(max(tree.folds, 1) if is_allowed and not adds_nothing else 0):
                body, tail = (2 * fold + 1, 2 * fold + 2) if tree.folds else (0, 0)
                _add_node(layers[body, begin:end], layers[tail, begin:end], ranked, tree, direction, scores)
        candidates[index].score = NO_SCORE
        if is_allowed:
            _find_best(scores, ranked, is_categorical[column] > 0, tree, candidates[index])


@kernel
def choose_level_split(trees: ndarray, nodes: ndarray, positions: ndarray, candidates: ndarray) -> None:
    """Set `tree.chosen` to the best candidate after noise, or to -1.

    Noise is added to the square root of a score, whose standard deviation does not depend on the score's size.
    """
    tree, best_score = trees[0], NO_SCORE
    noise_std = square_root(tree.noise / max(float64(nodes[0].sum_hessians), 1.0))
    tree.chosen = -1
    for index in range(len(positions)):
        score = candidates[index].score
        if noise_std > 0 and score > NO_SCORE:
            root = square_root(abs(score))
            noise = normal(tree, nodes[tree.level_first].depth, positions[index])
            score = (root if score > 0 else -root) + noise_std * noise
        if score > best_score:
            tree.chosen, best_score = index, score


@helper
def _score_node(gradients: int, hessians: int, tree: Any) -> float:
    """Return a node's ordinary score, or 0 if it is below `min_hessian`."""
    if float64(hessians) < tree.min_hessian:
        return 0.0
    return node_score(shrink(gradients, tree.l1), float64(hessians) + tree.l2, tree.max_step)


@kernel
def apply_level_split(
    trees: ndarray,
    nodes: ndarray,
    histograms: ndarray,
    columns: ndarray,
    bin_offsets: ndarray,
    bin_counts: ndarray,
    candidates: ndarray,
) -> None:
    """Apply the chosen split to each node of the node batch, with that node's left sums and gain."""
    tree = trees[0]
    if tree.chosen < 0:
        return
    best, column = candidates[tree.chosen], columns[tree.chosen]
    for index in range(tree.batch_first, tree.batch_first + tree.batch_size):
        node = nodes[index]
        sums, gradients, hessians = histograms[node.histogram, 0, bin_offsets[column] :], 0, 0
        for bin_index in range(bin_counts[column]):
            if (best.left_bins[bin_index >> 5] >> (bin_index & 31)) & 1:
                gradients, hessians = gradients + sums[bin_index, 0], hessians + sums[bin_index, 1]
        right = _score_node(node.sum_gradients - gradients, node.sum_hessians - hessians, tree)
        gain = _score_node(gradients, hessians, tree) + right - _score_node(node.sum_gradients, node.sum_hessians, tree)
        node.gain = max(gain * tree.hessian_scale / tree.gradient_scale / tree.gradient_scale, MIN_GAIN)
        node.column, node.last_left_bin = column, best.last_left_bin
        node.left_gradients, node.left_hessians = gradients, hessians
        for word in range(BINS // 32):
            node.left_bins[word] = best.left_bins[word]
