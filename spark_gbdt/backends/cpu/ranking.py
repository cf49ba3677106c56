"""Sorts rows within queries and computes pairwise gradients, in the order of operations of its twin, ranking.cu.

The inputs have one entry for each row, grouped by query. The outputs are an order, (rows,), and sums, (3, rows). Tasks
take equal ranges of rows, and a query is sorted by the task that has its first row.
"""

from numpy import float64, ndarray

from spark_gbdt.backends.cpu.objectives import both_probabilities
from spark_gbdt.backends.cpu.runtime.intrinsics import share
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.records import MAX_PARTNERS, MIN_SCORE_GAP

_RUN = 16  # this many rows are sorted by insertion before they are merged


@inlined
def _ranks_higher(score: float, other: float) -> bool:
    """Return whether a row with `score` comes strictly before one with `other`. NaN comes last."""
    return score > other or (other != other and score == score)


@helper
def _merge_runs(scores: ndarray, source: ndarray, run: int, target: ndarray) -> None:
    """Merge each two neighbouring sorted runs of `run` rows. Ties go to the earlier run."""
    for begin in range(0, len(source), 2 * run):
        middle, end = min(begin + run, len(source)), min(begin + 2 * run, len(source))
        one, other = begin, middle
        for place in range(begin, end):
            if one == middle or (other < end and _ranks_higher(scores[source[other]], scores[source[one]])):
                target[place], other = source[other], other + 1
            else:
                target[place], one = source[one], one + 1


@helper
def _sort_query(scores: ndarray, first: int, order: ndarray, spare: ndarray) -> None:
    """Write the rows from `first` on to `order`, by descending score and then by row (a stable merge sort)."""
    for index in range(len(order)):
        place = index
        while place % _RUN and _ranks_higher(scores[first + index], scores[order[place - 1]]):
            order[place], place = order[place - 1], place - 1
        order[place] = first + index
    run = _RUN
    while run < len(order):
        _merge_runs(scores, order, run, spare)
        _merge_runs(scores, spare, 2 * run, order)
        run *= 4


@parallel
def rank_rows(
    task: int, tasks: int, scores: ndarray, firsts: ndarray, ends: ndarray, order: ndarray, spare: ndarray
) -> None:
    """Sort each query's rows into `order`. `spare` is scratch of the same shape."""
    begin, end = share(task, tasks, len(scores))
    for row in range(begin, end):
        if firsts[row] == row:
            _sort_query(scores, row, order[row : ends[row]], spare[row : ends[row]])


@parallel
def pair_gradients(
    task: int,
    tasks: int,
    firsts: ndarray,
    ends: ndarray,
    scores: ndarray,
    gains: ndarray,
    discounts: ndarray,
    truncation: int,
    sums: ndarray,
) -> None:
    begin, end = share(task, tasks, len(scores))
    for row in range(begin, end):
        first, last = firsts[row], ends[row] - 1
        rank, stride = row - first, 1 if truncation else (last - first) // MAX_PARTNERS + 1
        gradient = hessian = total_magnitude = 0.0
        for other in range(first + rank % stride, first + truncation if 0 < truncation <= rank else last + 1, stride):
            if gains[other] == gains[row]:
                continue
            is_better, distance = gains[row] > gains[other], scores[row] - scores[other]
            weight = stride / float64(last - first)
            if truncation:
                gain_gap = float64(gains[row]) - float64(gains[other])
                weight = abs(gain_gap * (discounts[rank] - discounts[other - first]))
                if scores[first] != scores[last]:
                    weight /= MIN_SCORE_GAP + float64(abs(distance))
            right, wrong = both_probabilities(distance if is_better else -distance)
            magnitude = weight * float64(wrong)
            gradient += -magnitude if is_better else magnitude
            hessian += magnitude * float64(right)
            total_magnitude += magnitude
        sums[0, row], sums[1, row], sums[2, row] = gradient, hessian, total_magnitude
