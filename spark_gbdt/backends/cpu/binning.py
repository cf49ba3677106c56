"""Kernels that read dense raw values: the quantile sketch's counts, and binning. The CUDA twin is binning.cu.

Both read a float32 matrix of shape (rows, features). `count_buckets` adds to the sketch's buckets, with tasks over
features. `bin_rows` writes the uint8 bins of a `BinnedRows`, with tasks over rows.
"""

import numpy as np
from numpy import ndarray, uint32, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import (
    bits_of,
    count_not_above,
    flat,
    float_of,
    prefetch,
    scratch,
    share,
    stay_scalar,
)
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.records import BINS

_SKETCH_TILE = 32_768  # enough rows of one feature to repay loading its buckets into the cache
_FEATURES_AT_ONCE = 16  # a cache line of a row-major matrix
_BUCKET_SHIFT, _DIRECTORY_SIZE = uint32(20), 4096 + 1
_MISSING_KEY = uint32(0)  # no number maps to this key
_BIN_TILE = 256
_PREFETCH_ROWS = 16
_MIN_NORMAL = np.finfo(np.float32).tiny


def new_key_tiles(tasks: int) -> ndarray:
    """Allocate the `key_tiles` scratch of `count_buckets`. The padding keeps features from sharing cache sets."""
    return np.empty((tasks, _FEATURES_AT_ONCE, _SKETCH_TILE + 16), uint32)


@helper
def canonical(value: np.float32) -> np.float32:
    """Return the value with subnormals and -0.0 replaced by 0."""
    return np.float32(0) if abs(value) < _MIN_NORMAL else value


@helper
def key_of(value: np.float32) -> uint32:
    """Return a uint32 key that sorts as the value does, or `_MISSING_KEY` for NaN."""
    bits = bits_of(canonical(value))
    return uint32(bits ^ ((bits >> 31) | 0x80000000)) if value == value else _MISSING_KEY


@helper
def _write_keys(tile: ndarray, features: ndarray, keys: ndarray) -> None:
    """Transpose these features of a tile into `keys`, and then convert the values to keys in a vectorised loop."""
    values, step = flat(keys, np.float32), tile.strides[0] // 4
    first, last = features[0] * (tile.strides[1] // 4), features[-1] * (tile.strides[1] // 4)
    for row in range(len(tile)):
        prefetch(tile, (row + _PREFETCH_ROWS) * step + first)
        prefetch(tile, (row + _PREFETCH_ROWS) * step + last)
        for index in range(len(features)):
            stay_scalar()
            values[uint64(index * keys.shape[1] + row)] = tile[row, features[index]]
    for index in range(len(features)):
        feature_keys = keys[index]
        for row in range(len(tile)):
            feature_keys[row] = key_of(float_of(np.int32(feature_keys[row])))


@helper
def _fill_directory(directory: ndarray, highs: ndarray, first_range: int, end_range: int) -> None:
    """Index a feature's ranges by a key's leading bits.

    Each entry is the first range that does not end before the keys with those bits, or else the last range.
    """
    range_index = np.int64(first_range)
    for prefix in range(_DIRECTORY_SIZE):
        while range_index + 1 < end_range and (highs[range_index] >> _BUCKET_SHIFT) < prefix:
            range_index += 1
        directory[prefix] = range_index


@inlined
def count_key(
    key: uint32, weight: int, first: int, last: int, ranges: tuple[ndarray, ...], weights: ndarray, extremes: ndarray
) -> None:
    """Add `weight` to the key's bucket and update its extremes, if a range from `first` to `last` holds the key."""
    lows, highs, shifts, first_buckets = ranges
    index, end = uint64(first), uint64(last)
    while index < end and highs[index] < key:
        middle = (index + end) >> uint64(1)
        index, end = (middle + uint64(1), end) if highs[middle] < key else (index, middle)
    if lows[index] <= key <= highs[index] and key != _MISSING_KEY:
        bucket = uint64(first_buckets[index]) + uint64((key - lows[index]) >> shifts[index])
        weights[bucket] += weight
        extremes[bucket, 0] = max(extremes[bucket, 0], 0xFFFFFFFF - np.int64(key))
        extremes[bucket, 1] = max(extremes[bucket, 1], np.int64(key))


@parallel
def count_buckets(
    task: int,
    tasks: int,
    matrix: ndarray,
    row_weights: ndarray,
    features: ndarray,
    first_ranges: ndarray,
    lows: ndarray,
    highs: ndarray,
    shifts: ndarray,
    first_buckets: ndarray,
    weights: ndarray,
    extremes: ndarray,
    key_tiles: ndarray,
) -> None:
    """Count the matrix's values in the sketch's buckets. `row_weights` is empty if every row has weight 1."""
    keys, directory = key_tiles[task], scratch((_DIRECTORY_SIZE,), uint32)
    ranges = (lows, highs, shifts, first_buckets)
    begin, end = share(task, tasks, len(features))
    for first_sketch in range(begin, end, _FEATURES_AT_ONCE):
        tile_features = features[first_sketch : min(first_sketch + _FEATURES_AT_ONCE, end)]
        for first_row in range(0, len(matrix), _SKETCH_TILE):
            tile, tile_weights = matrix[first_row : first_row + _SKETCH_TILE], row_weights[first_row:]
            _write_keys(tile, tile_features, keys)
            for index in range(len(tile_features)):
                sketch = first_sketch + index
                _fill_directory(directory, highs, first_ranges[sketch], first_ranges[sketch + 1])
                for row in range(len(tile)):
                    key = keys[index, row]
                    prefix, weight = key >> _BUCKET_SHIFT, tile_weights[row] if len(tile_weights) else 1
                    count_key(key, weight, directory[prefix], directory[prefix + uint32(1)], ranges, weights, extremes)


@helper
def _find_bins(values: ndarray, edges: ndarray, needs_match: int, bins: ndarray) -> None:
    """Write each value's bin. `edges` ends with NaN. With `needs_match`, a value that equals no edge gets bin 0.

    One vector comparison finds a range of 16 edges, and a second finds the position within it.
    """
    padded, range_ends = scratch((BINS,), np.float32), scratch((16,), np.float32)
    for edge in range(len(edges)):
        padded[edge] = edges[edge]
    for edge in range(len(edges), BINS):
        padded[uint64(edge)] = np.nan
    for range_index in range(16):
        range_ends[range_index] = padded[16 * range_index + 15]
    for row in range(len(values)):
        value = canonical(values[row])
        below = 16 * count_not_above(range_ends, 0, value)
        below += count_not_above(padded, below, value)
        bins[row] = 0 if needs_match and below and padded[below - 1] != value else below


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
    """Bin the matrix into `by_row`, and into `by_column` unless that is empty, from `first_row` on."""
    width, values, bins = by_row.shape[2], scratch((_BIN_TILE,), np.float32), scratch((_BIN_TILE,), np.uint8)
    begin, end = share(task, tasks, len(matrix))
    for first in range(begin, end, _BIN_TILE):
        tile = matrix[first : min(first + _BIN_TILE, end)]
        for column in range(len(features)):
            feature = uint64(features[column])
            for row in range(len(tile)):
                stay_scalar()
                values[row] = tile[row, feature]
            column_edges = edges[edge_offsets[column] : edge_offsets[column] + bin_counts[column]]
            _find_bins(values[: len(tile)], column_edges, is_categorical[column], bins)
            byte_slot, shift = locations[column] >> 8, locations[column] & 15
            in_rows = flat(by_row[byte_slot // width, first_row + first :], np.uint8)[byte_slot % width :]
            for row in range(len(tile)):
                stay_scalar()
                offset = uint64(row * width)
                if shift:  # columns that share a byte come in order, so its lower bits are already written
                    bins[row] = in_rows[offset] | (bins[row] << shift)
                in_rows[offset] = bins[row]
            if len(by_column):
                in_column = by_column[byte_slot, first_row + first :]
                for row in range(len(tile)):
                    in_column[row] = bins[row]
