"""Scores raw values with finished trees."""

import numpy as np
from numpy import ndarray, uint32

from spark_gbdt.cpu.intrinsics import kernel, share

_TILE = 128


@kernel
def predict_margins(
    task: int,
    tasks: int,
    matrix: ndarray,
    steps: ndarray,
    values: ndarray,
    category_bits: ndarray,
    roots: ndarray,
    margins: ndarray,
) -> None:
    """Adds to `margins`. A tile of rows walks each tree one level at a time, so that their loads overlap."""
    reached = np.empty(_TILE, uint32)
    begin, end = share(task, tasks, len(matrix))
    for first in range(begin, end, _TILE):
        rows, sums = matrix[first : min(first + _TILE, end)], margins[first:]
        for tree in range(len(roots)):
            reached[:] = roots[tree]
            is_walking = True
            while is_walking:
                is_walking = False
                for row in range(len(rows)):
                    step = steps[reached[row]]
                    value = rows[row, uint32(step.feature)]
                    goes_left = (value < step.threshold) | ((value != value) & step.route)
                    if step.route > 1 and value == value:
                        code = int(value)
                        goes_left = (category_bits[(step.route >> 1) - 1 + (code >> 5)] >> (code & 31)) ^ step.route
                    reached[row] = step.left + 1 - (goes_left & 1)
                    is_walking |= steps[reached[row]].left > reached[row]
            for width in range(values.shape[1]):
                output = uint32(tree * values.shape[1] % margins.shape[1] + width)
                for row in range(len(rows)):
                    sums[row, output] += values[reached[row], width]
