"""Scores raw values with finished trees."""

import numpy as np
from numpy import ndarray, uint32, uint64

from spark_gbdt.cpu.intrinsics import borrowed, kernel, share

_TILE = 128


@kernel
def _numeric_level(reached: ndarray, values: ndarray, row_stride: int, feature_stride: int, steps: ndarray) -> None:
    for row in range(len(reached)):
        step = steps[reached[row]]
        value = values[uint64(row * row_stride + step.feature * feature_stride)]
        goes_left = uint32(value < step.threshold) | (uint32(value != value) & uint32(step.route))
        reached[row] = step.left + 1 - goes_left


@kernel
def _mixed_level(
    reached: ndarray, values: ndarray, row_stride: int, feature_stride: int, steps: ndarray, category_bits: ndarray
) -> None:
    """No branch, which would be mispredicted: numeric splits and missing values look up word 0, and ignore it."""
    for row in range(len(reached)):
        step = steps[reached[row]]
        value, route = values[uint64(row * row_stride + step.feature * feature_stride)], np.int64(step.route)
        is_missing, is_categorical = np.int64(value != value), np.int64(route > 1)
        has_code = is_categorical & (1 - is_missing)
        code = np.int64(np.fmin(np.fmax(value, np.float32(0)), np.float32(2**24)))
        word = category_bits[uint64(((route >> 1) - 1 + (code >> 5)) & -has_code)]
        is_listed = (np.int64(word) >> (code & 31)) & has_code
        goes_left = np.int64(value < step.threshold) | ((route ^ is_listed) & (is_missing | is_categorical))
        reached[row] = step.left + 1 - goes_left


@kernel
def predict_margins(
    task: int,
    tasks: int,
    values: ndarray,
    row_stride: int,
    feature_stride: int,
    steps: ndarray,
    leaf_values: ndarray,
    category_bits: ndarray,
    roots: ndarray,
    depths: ndarray,
    margins: ndarray,
) -> None:
    """Adds to `margins`. A tile of rows walks each tree one level at a time, so that their loads overlap."""
    values, steps, category_bits = borrowed(values), borrowed(steps), borrowed(category_bits)
    scratch, (outputs, width) = np.empty(_TILE, uint32), (margins.shape[1], leaf_values.shape[1])
    begin, end = share(task, tasks, len(margins))
    for first in range(begin, end, _TILE):
        reached, tile, sums = scratch[: min(_TILE, end - first)], values[first * row_stride :], margins[first:]
        for tree in range(len(roots)):
            reached[:] = roots[tree]
            for _ in range(depths[tree]):
                if len(category_bits):
                    _mixed_level(reached, tile, row_stride, feature_stride, steps, category_bits)
                else:
                    _numeric_level(reached, tile, row_stride, feature_stride, steps)
            for place in range(width):
                output = uint64(tree * width % outputs + place)
                for row in range(len(reached)):
                    sums[row, output] += leaf_values[reached[row], place]
