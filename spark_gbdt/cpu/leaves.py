"""Sums by leaf, for leaves that are fitted after growth, in the order of operations of cuda/leaves.cu."""

import numpy as np
from numpy import float32, float64, int32, int64, ndarray, uint64

from spark_gbdt.cpu.intrinsics import kernel, share
from spark_gbdt.cpu.objectives import both_probabilities, exponential, logarithm
from spark_gbdt.cpu.threads import Threads, or_empty
from spark_gbdt.records import KEY_RANGE
from spark_gbdt.state import Growth, RowState


class CpuLeaves:
    """`kernels.LeafKernels` says what each method does."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    def sum_gradients(self, growth: Growth, block: RowState, output: int, sums: ndarray) -> None:
        rows = (block.bins.keys, block.key_range[1], block.leaves, block.gradients[output].view(int32))
        self._threads.summed(_sum_gradients, 2 * block.bins.rows, sums, *rows)

    def write_logits(self, block: RowState, output: int) -> None:
        arrays = (block.margins, block.bins.labels, or_empty(block.bins.weights), block.gradients[output])
        self._threads.run(_write_logits, self._threads.tasks(4 * block.margins.size), output, *arrays)

    def sum_trials(self, block: RowState, output: int, trials: ndarray, scale: float, sums: ndarray) -> None:
        rows = (block.bins.keys, block.key_range[1], block.leaves, block.gradients[output])
        self._threads.summed(_sum_trials, 30 * block.bins.rows, sums, *rows, trials, scale)

    def add_values(self, block: RowState, output: int, values: ndarray) -> None:
        block.margins[output] += values[block.leaves]


@kernel
def _sum_gradients(
    task: int, tasks: int, keys: ndarray, end_key: int, leaves: ndarray, gradients: ndarray, sums: ndarray
) -> None:
    begin, end = share(task, tasks, len(leaves))
    for row in range(begin, end):
        if int64(keys[row] >> uint64(32)) < end_key:
            sums[task, leaves[row], 0] += gradients[row, 0]
            sums[task, leaves[row], 1] += gradients[row, 1]


@kernel
def _write_logits(
    task: int, tasks: int, output: int, margins: ndarray, labels: ndarray, weights: ndarray, logits: ndarray
) -> None:
    begin, end = share(task, tasks, len(labels))
    for row in range(begin, end):
        logit, has_class = margins[output, row], labels[row] == (output if len(margins) > 1 else 1)
        if len(margins) > 1:
            largest, total = margins[int(output == 0), row], float32(0)
            for other in range(len(margins)):
                largest = largest if other == output else max(largest, margins[other, row])
            for other in range(len(margins)):
                total += float32(0) if other == output else exponential(margins[other, row] - largest)
            logit = (logit - largest) - logarithm(total)
        weight = weights[row] if len(weights) else float32(1)
        logits[row, 0], logits[row, 1] = logit, weight if has_class else -weight


@kernel
def _log_loss(logit: float32) -> float64:
    """Of a row whose own class has these log odds."""
    return float64(max(-logit, float32(0))) + float64(logarithm(float32(1) + exponential(-abs(logit))))


@kernel
def _sum_trials(
    task: int,
    tasks: int,
    keys: ndarray,
    end_key: int,
    leaves: ndarray,
    logits: ndarray,
    trials: ndarray,
    scale: float,
    sums: ndarray,
) -> None:
    begin, end = share(task, tasks, len(leaves))
    for row in range(begin, end):
        if end_key < KEY_RANGE and int64(keys[row] >> uint64(32)) >= end_key:
            continue
        leaf, weight = leaves[row], float64(logits[row, 1]) * scale
        sign = float32(1 if weight > 0 else -1)
        before, after = sign * logits[row, 0], sign * (logits[row, 0] + trials[leaf])
        right, wrong = both_probabilities(after)
        sums[task, leaf, 0] += int64(np.rint(-weight * float64(wrong)))
        sums[task, leaf, 1] += int64(np.rint(abs(weight) * float64(right * wrong)))
        sums[task, leaf, 2] += int64(np.rint(abs(weight) * (_log_loss(after) - _log_loss(before))))
