"""Fits leaf values after growth, in the same order of operations as its CUDA twin, leaves.cu.

The kernels read each row's leaf, (rows,), and gradients, (rows, 2), and add to int64 sums of shape (nodes, 3). Tasks
take equal ranges of rows, and each has its own copy of the sums.
"""

import numpy as np
from numpy import float32, float64, int64, ndarray, uint64

from spark_gbdt.backends.cpu.objectives import both_probabilities, exponential, logarithm
from spark_gbdt.backends.cpu.runtime.intrinsics import share
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.records import KEY_RANGE


@parallel
def add_values(task: int, tasks: int, leaves: ndarray, values: ndarray, margins: ndarray) -> None:
    begin, end = share(task, tasks, len(leaves))
    for output in range(len(values)):
        for row in range(begin, end):
            margins[output, row] += values[output, leaves[row]]


@parallel
def sum_gradients(
    task: int, tasks: int, keys: ndarray, end_key: int, leaves: ndarray, gradients: ndarray, sums: ndarray
) -> None:
    begin, end = share(task, tasks, len(leaves))
    for row in range(begin, end):
        if int64(keys[row] >> uint64(32)) < end_key:
            sums[task, leaves[row], 0] += gradients[row, 0]
            sums[task, leaves[row], 1] += gradients[row, 1]


@parallel
def sum_outputs(
    task: int,
    tasks: int,
    keys: ndarray,
    end_key: int,
    leaves: ndarray,
    gradients: ndarray,
    scales: ndarray,
    sums: ndarray,
) -> None:
    begin, end = share(task, tasks, len(leaves))
    for output in range(len(scales)):
        pairs, totals = gradients[output], sums[task, output]
        gradient_scale, hessian_scale = scales[output, 0], scales[output, 1]
        for row in range(begin, end):
            if end_key == KEY_RANGE or int64(keys[row] >> uint64(32)) < end_key:
                totals[leaves[row], 0] += int64(np.rint(float64(pairs[row, 0]) * gradient_scale))
                totals[leaves[row], 1] += int64(np.rint(float64(pairs[row, 1]) * hessian_scale))


@parallel
def write_logits(
    task: int,
    tasks: int,
    output: int,
    margins: ndarray,
    labels: ndarray,
    weights: ndarray,
    offsets: ndarray,
    logits: ndarray,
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
        elif len(offsets):
            logit += offsets[row]
        weight = weights[row] if len(weights) else float32(1)
        logits[row, 0], logits[row, 1] = logit, weight if has_class else -weight


@helper
def _log_loss(logit: float32) -> float64:
    """Return the log loss of a row whose true class has these log odds."""
    return float64(max(-logit, float32(0))) + float64(logarithm(float32(1) + exponential(-abs(logit))))


@parallel
def sum_trials(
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
