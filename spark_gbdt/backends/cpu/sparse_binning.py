"""Kernels that read sparse raw values: the quantile sketch's counts, and binning. A GPU has no twin of them.

The values come as CSR arrays. The bins of sparse columns are written as `entries`, each 256 x column + bin, with
`entry_starts` of shape (rows + 1,). Tasks take different features for the sketch, and different rows for binning.
"""

import numpy as np
from numpy import int64, ndarray, uint64

from spark_gbdt.backends.cpu.binning import canonical, count_key, key_of
from spark_gbdt.backends.cpu.runtime.intrinsics import share
from spark_gbdt.backends.cpu.runtime.jit import inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel

_FEW_EDGES = 16  # fewer edges than this are all compared, since a binary search would wait for each load in turn


@parallel
def count_buckets(
    task: int,
    tasks: int,
    starts: ndarray,
    entry_features: ndarray,
    values: ndarray,
    row_weights: ndarray,
    features: ndarray,
    first_ranges: ndarray,
    lows: ndarray,
    highs: ndarray,
    shifts: ndarray,
    first_buckets: ndarray,
    weights: ndarray,
    extremes: ndarray,
    sketches: ndarray,
    present: ndarray,
) -> None:
    """Do as `binning.count_buckets` for CSR rows. The weight of the rows that lack a feature is counted at 0.

    `sketches` has each feature's position in `features`, or -1. `present` is zeroed scratch for each of `features`.
    """
    begin, end = share(task, tasks, len(features))
    if begin == end:
        return
    ranges = (lows, highs, shifts, first_buckets)
    first, last, total = features[begin], features[end - 1], 0
    for row in range(len(starts) - 1):
        weight = row_weights[row] if len(row_weights) else 1
        total += weight
        for entry in range(starts[row], starts[row + 1]):
            feature = entry_features[entry]
            if first <= feature <= last and sketches[feature] >= 0:
                sketch_index, key = sketches[feature], key_of(values[entry])
                present[sketch_index] += weight
                first_range, last_range = first_ranges[sketch_index], first_ranges[sketch_index + 1] - 1
                count_key(key, weight, first_range, last_range, ranges, weights, extremes)
    for sketch_index in range(begin, end):
        if total > present[sketch_index]:
            key, absent = key_of(np.float32(0)), total - present[sketch_index]
            first_range, last_range = first_ranges[sketch_index], first_ranges[sketch_index + 1] - 1
            count_key(key, absent, first_range, last_range, ranges, weights, extremes)


@inlined
def _find_bin(value: np.float32, edges: ndarray, needs_match: int) -> uint64:
    """Return a value's bin. `edges` ends with NaN. With `needs_match`, a value that equals no edge gets bin 0."""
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
    starts: ndarray,
    features: ndarray,
    values: ndarray,
    first_columns: ndarray,
    is_categorical: ndarray,
    edges: ndarray,
    edge_offsets: ndarray,
    bin_counts: ndarray,
    locations: ndarray,
    by_row: ndarray,
    entry_starts: ndarray,
    entries: ndarray,
) -> None:
    """Bin CSR rows, writing dense columns to `by_row` and sparse columns to `entries`.

    `by_row` must already hold the bins of the value 0. `first_columns` has each feature's first column, and then the
    end.
    """
    width = by_row.shape[2]
    begin, end = share(task, tasks, len(starts) - 1)
    for row in range(begin, end):
        written = entry_starts[row]
        for entry in range(starts[row], starts[row + 1]):
            for column in range(first_columns[features[entry]], first_columns[features[entry] + 1]):
                column_edges = edges[edge_offsets[column] : edge_offsets[column] + bin_counts[column]]
                bin_index = int64(_find_bin(values[entry], column_edges, is_categorical[column]))
                location = locations[column]
                if location >= 0:
                    group, byte_slot = divmod(location >> 8, width)
                    others = by_row[group, row, byte_slot] & ~(((1 << ((location >> 4) & 15)) - 1) << (location & 15))
                    by_row[group, row, byte_slot] = others | (bin_index << (location & 15))
                else:
                    entries[written] = (column << 8) | bin_index
                    written += 1
