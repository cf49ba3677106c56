"""Kernels that read raw values: the sketch's counts, and the bins."""

import numpy as np
from numpy import ndarray, uint32, uint64

from spark_gbdt.cpu.intrinsics import bits_of, kernel, share

_SKETCH_TILE = 2048  # rows that stay in cache while a row-major matrix is read column by column
_BIN_TILE = 256
_LEAST_NORMAL = np.finfo(np.float32).tiny


@kernel
def _canonical(value: np.float32) -> np.float32:
    return np.float32(0) if abs(value) < _LEAST_NORMAL else value


@kernel
def count_cells(
    task: int,
    tasks: int,
    matrix: ndarray,
    row_weights: ndarray,
    features: ndarray,
    first_ranges: ndarray,
    lows: ndarray,
    highs: ndarray,
    shifts: ndarray,
    first_cells: ndarray,
    weights: ndarray,
    extremes: ndarray,
) -> None:
    """Tasks take different features. `row_weights` is empty if every row weighs 1."""
    keys, found = np.empty(_SKETCH_TILE, np.uint32), np.empty(_SKETCH_TILE, np.uint32)
    begin, end = share(task, tasks, len(features))
    for first_row in range(0, len(matrix), _SKETCH_TILE):
        rows = min(_SKETCH_TILE, len(matrix) - first_row)
        for sketch in range(begin, end):
            values = matrix[first_row : first_row + rows, features[sketch]]
            for row in range(rows):
                bits = bits_of(_canonical(values[row]))
                keys[row] = bits ^ ((bits >> 31) | 0x80000000)
                found[row] = first_ranges[sketch]
            # One step of every row's binary search at a time, so that no load waits for the one before.
            remaining = np.int64(first_ranges[sketch + 1] - first_ranges[sketch])
            while remaining > 1:
                half = uint32(remaining >> 1)
                for row in range(rows):
                    found[row] += half * uint32(lows[uint64(found[row]) + uint64(half)] <= keys[row])
                remaining -= np.int64(half)
            for row in range(rows):
                key, at = keys[row], found[row]
                if lows[at] <= key <= highs[at] and values[row] == values[row]:
                    cell = uint64(first_cells[at]) + uint64((key - lows[at]) >> shifts[at])
                    weights[cell] += row_weights[first_row + row] if len(row_weights) else 1
                    extremes[cell, 0] = max(extremes[cell, 0], 0xFFFFFFFF - np.int64(key))
                    extremes[cell, 1] = max(extremes[cell, 1], np.int64(key))


@kernel
def bin_rows(
    task: int,
    tasks: int,
    matrix: ndarray,
    features: ndarray,
    is_categorical: ndarray,
    edges: ndarray,
    by_row: ndarray,
    by_column: ndarray,
    first_row: int,
) -> None:
    values, bins = np.empty(_BIN_TILE, np.float32), np.empty(_BIN_TILE, np.uint32)
    width = by_row.shape[2]
    begin, end = share(task, tasks, len(matrix))
    for first in range(begin, end, _BIN_TILE):
        rows = min(_BIN_TILE, end - first)
        for column in range(len(features)):
            source, own_edges = matrix[first : first + rows, features[column]], edges[column]
            for row in range(rows):
                values[row], bins[row] = _canonical(source[row]), 0
            for level in range(7, -1, -1):
                step, ahead = uint32(1 << level), uint64((1 << level) - 1)
                for row in range(rows):
                    bins[row] += step * uint32(own_edges[uint64(bins[row]) + ahead] <= values[row])
            if is_categorical[column]:
                for row in range(rows):
                    if bins[row] and own_edges[bins[row] - 1] != values[row]:
                        bins[row] = 0
            in_column = by_column[column, first_row + first :]
            in_rows = by_row[column // width, first_row + first :, column % width]
            for row in range(rows):
                in_column[row] = in_rows[row] = bins[row]
