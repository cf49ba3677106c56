"""Builds the histograms of sparse columns, and finds a row's bin in one. The CUDA twin is sparse_histograms.cu.

The bins are `entries`, each 256 x column + bin, with `entry_starts` of shape (rows + 1,). Tasks take different columns.
"""

from typing import Any

from numpy import int64, ndarray, uint32, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import add_pair, prefetch, share
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.cpu.tree.histograms import batch_items, built_node, clear, totals_of

_PREFETCH_ROWS = 4


@inlined
def _find_first_entry(entries: ndarray, begin: int, end: int, column: int) -> Any:
    """Return the index of the first entry in `begin:end` whose column is at least `column`, by binary search."""
    index, remaining, min_entry = uint64(begin), uint64(end - begin), uint32(column << 8)
    while remaining > uint64(1):
        half = remaining >> uint64(1)
        index += half * uint64(entries[index + half - uint64(1)] < min_entry)
        remaining -= half
    return int64(index) + (remaining > uint64(0) and entries[index] < min_entry)


@inlined
def sparse_bin(lookup: tuple[ndarray, ...], row: int, column: int) -> int64:
    """Return a row's bin in a sparse column. `lookup` comes from `BinnedRows.lookup`."""
    entry_starts, entries, _, zero_bins = lookup
    end = entry_starts[row + 1]
    index = _find_first_entry(entries, entry_starts[row], end, column)
    return int64(entries[index] & 255) if index < end and (entries[index] >> 8) == column else int64(zero_bins[column])


@helper
def _count_below(ascending: ndarray, value: int) -> int:
    """Return how many of these numbers are below `value`, by binary search."""
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@helper
def _assign_columns(task: int, tasks: int, sparse_work: ndarray) -> tuple[int, int]:
    """Return this task's range of the sparse columns, chosen so that tasks have about equal work."""
    work_begin, work_end = share(task, tasks, sparse_work[-1])
    return _count_below(sparse_work, work_begin), _count_below(sparse_work, work_end)


@parallel
def build_sparse(
    task: int,
    tasks: int,
    entry_starts: ndarray,
    entries: ndarray,
    gradients: ndarray,
    order: ndarray,
    ranges: ndarray,
    trees: ndarray,
    nodes: ndarray,
    first_histogram: int,
    first_layer: int,
    counts_rows: bool,
    clears: bool,
    sparse_columns: ndarray,
    sparse_work: ndarray,
    bin_offsets: ndarray,
    bin_counts: ndarray,
    histograms: ndarray,
) -> None:
    """Sum the stored entries into the sparse columns' histograms for the node batch. `add_zeros` completes them.

    Tasks take different columns, as a copy of so large a histogram for each task would cost more than the sums.
    """
    first_index, end_index = _assign_columns(task, tasks, sparse_work)
    columns = sparse_columns[first_index:end_index]
    if not len(columns):
        return
    first_column, last_column = columns[0], columns[-1]
    end_bin = bin_offsets[last_column] + bin_counts[last_column]
    for item in range(batch_items(trees)):
        out = histograms[first_histogram + item, first_layer : first_layer + 1 + counts_rows]
        node = built_node(trees, nodes, first_histogram, item)
        rows, sums, counts = order[ranges[node, 0] : ranges[node, 1]], out[0], out[-1]
        for layer in range(len(out) if clears else 0):
            clear(out[layer, bin_offsets[first_column] : end_bin + end_bin % 2])
        for index in range(len(rows)):
            if index + 2 * _PREFETCH_ROWS < len(rows):
                prefetch(entry_starts, rows[index + 2 * _PREFETCH_ROWS])
                prefetch(entries, entry_starts[rows[index + _PREFETCH_ROWS]])
            row = rows[index]
            gradient, hessian, end = int64(gradients[row, 0]), int64(gradients[row, 1]), entry_starts[row + 1]
            for entry_index in range(_find_first_entry(entries, entry_starts[row], end, first_column), end):
                entry = int64(entries[uint64(entry_index)])
                if (entry >> 8) > last_column:
                    break
                offset = bin_offsets[uint64(entry >> 8)]
                if offset < 0:
                    continue
                counter = 2 * (offset + (entry & 255))
                add_pair(sums, counter, gradient, hessian)
                if counts_rows:
                    add_pair(counts, counter, 1, 0)


@parallel
def add_zeros(
    task: int,
    tasks: int,
    trees: ndarray,
    first_histogram: int,
    first_column_bins: int,
    zero_bins: ndarray,
    sparse_columns: ndarray,
    sparse_work: ndarray,
    bin_offsets: ndarray,
    bin_counts: ndarray,
    histograms: ndarray,
) -> None:
    """Add the rows that have no entry to each sparse column's bin of 0.

    Their sums are the totals of the first column, which is dense, minus the sparse column's own totals.
    """
    first_index, end_index = _assign_columns(task, tasks, sparse_work)
    columns = sparse_columns[first_index:end_index]
    for item in range(batch_items(trees)):
        for layer in range(histograms.shape[1]):
            sums = histograms[first_histogram + item, layer]
            all_gradients, all_hessians = totals_of(sums[:first_column_bins])
            for column in columns:
                gradients, hessians, first = all_gradients, all_hessians, uint64(bin_offsets[column])
                for bin_index in range(first, first + uint64(bin_counts[column])):
                    gradients, hessians = gradients - sums[bin_index, 0], hessians - sums[bin_index, 1]
                add_pair(sums, 2 * (bin_offsets[column] + zero_bins[column]), gradients, hessians)
