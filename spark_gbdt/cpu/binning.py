"""Kernels that read raw values: the sketch's counts, and the bins."""

import numpy as np
from numpy import ndarray, uint32, uint64

from spark_gbdt.cpu.board import parallel
from spark_gbdt.cpu.compiling import allocates, helper, inlined
from spark_gbdt.cpu.intrinsics import bits_of, share

_SKETCH_TILE = 32_768  # enough rows of one feature to repay bringing its cells into the cache
_FEATURES_AT_ONCE = 16  # a cache line of a row-major matrix
_BUCKETS, _BUCKET_SHIFT = 4096, uint32(20)
_MISSING_KEY = uint32(0)  # no number has it
_BIN_TILE = 256
_FEW_EDGES = 16  # are compared all at once, where a search would wait for each load in turn
_LEAST_NORMAL = np.finfo(np.float32).tiny


@helper
def canonical(value: np.float32) -> np.float32:
    return np.float32(0) if abs(value) < _LEAST_NORMAL else value


@helper
def key_of(value: np.float32) -> uint32:
    """Keys order as their values do."""
    bits = bits_of(canonical(value))
    return uint32(bits ^ ((bits >> 31) | 0x80000000)) if value == value else _MISSING_KEY


@helper
def _fill_directory(directory: ndarray, highs: ndarray, first_range: int, end_range: int) -> None:
    """For each bucket of keys, the first range that does not end before it, or else the last."""
    at = np.int64(first_range)
    for bucket in range(_BUCKETS + 1):
        while at + 1 < end_range and highs[at] >> _BUCKET_SHIFT < bucket:
            at += 1
        directory[bucket] = at


@inlined
def count_key(
    key: uint32, weight: int, first: int, last: int, ranges: tuple[ndarray, ...], weights: ndarray, extremes: ndarray
) -> None:
    """Adds to the key's cell, if one of the ranges from `first` to `last` holds it."""
    lows, highs, shifts, first_cells = ranges
    at, end = uint64(first), uint64(last)
    while at < end and highs[at] < key:
        middle = (at + end) >> uint64(1)
        at, end = (middle + uint64(1), end) if highs[middle] < key else (at, middle)
    if lows[at] <= key <= highs[at] and key != _MISSING_KEY:
        cell = uint64(first_cells[at]) + uint64((key - lows[at]) >> shifts[at])
        weights[cell] += weight
        extremes[cell, 0] = max(extremes[cell, 0], 0xFFFFFFFF - np.int64(key))
        extremes[cell, 1] = max(extremes[cell, 1], np.int64(key))


@parallel
@allocates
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
    keys, directory = np.empty((_FEATURES_AT_ONCE, _SKETCH_TILE + 16), uint32), np.empty(_BUCKETS + 1, uint32)
    ranges = (lows, highs, shifts, first_cells)
    begin, end = share(task, tasks, len(features))
    for first_sketch in range(begin, end, _FEATURES_AT_ONCE):
        together = features[first_sketch : min(first_sketch + _FEATURES_AT_ONCE, end)]
        for first_row in range(0, len(matrix), _SKETCH_TILE):
            tile, tile_weights = matrix[first_row : first_row + _SKETCH_TILE], row_weights[first_row:]
            for row in range(len(tile)):
                for place in range(len(together)):
                    keys[place, row] = key_of(tile[row, together[place]])
            for place in range(len(together)):
                sketch = first_sketch + place
                _fill_directory(directory, highs, first_ranges[sketch], first_ranges[sketch + 1])
                for row in range(len(tile)):
                    key = keys[place, row]
                    bucket, weight = key >> _BUCKET_SHIFT, tile_weights[row] if len(tile_weights) else 1
                    count_key(key, weight, directory[bucket], directory[bucket + uint32(1)], ranges, weights, extremes)


@inlined
def bin_of(value: np.float32, edges: ndarray, needs_match: int) -> uint64:
    """`edges` end with NaN."""
    value, below, last = canonical(value), uint64(0), uint64(len(edges) - 1)
    if last < _FEW_EDGES:
        for edge in range(last):
            below += uint64(edges[edge] <= value)
    else:
        for level in range(7, -1, -1):
            below += uint64(edges[min(below + uint64((1 << level) - 1), last)] <= value) << uint64(level)
    return uint64(0) if needs_match and below and edges[below - uint64(1)] != value else below


@parallel
def bin_rows(
    task: int,
    tasks: int,
    matrix: ndarray,
    features: ndarray,
    is_categorical: ndarray,
    edges: ndarray,
    edge_offsets: ndarray,
    bin_counts: ndarray,
    locations: ndarray,
    by_row: ndarray,
    by_column: ndarray,
    first_row: int,
) -> None:
    width = by_row.shape[2]
    begin, end = share(task, tasks, len(matrix))
    for first in range(begin, end, _BIN_TILE):
        for column in range(len(features)):
            values = matrix[first : min(first + _BIN_TILE, end), features[column]]
            own_edges = edges[edge_offsets[column] : edge_offsets[column] + bin_counts[column]]
            place, shift, needs_match = locations[column] >> 8, uint64(locations[column] & 15), is_categorical[column]
            in_rows = by_row[place // width, first_row + first :, place % width]
            for row in range(len(values)):
                # A byte's members come in the order of their columns.
                in_rows[row] = (in_rows[row] if shift else np.uint8(0)) | bin_of(
                    values[row], own_edges, needs_match
                ) << shift
            if len(by_column):
                in_column = by_column[place, first_row + first :]
                for row in range(len(values)):
                    in_column[row] = in_rows[row]
