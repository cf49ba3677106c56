"""Kernels that sample rows and columns, in the same order of operations as their CUDA twin, sampling.cu.

They hash raw rows to (rows, 2) uint64, weight gradients of shape (rows, 2) in place, and copy a tree's columns to bins
of shape (groups, rows, group width). Tasks take equal ranges of rows.
"""

import numpy as np
from numpy import float32, float64, int32, int64, ndarray, uint32, uint64

from spark_gbdt.backends.bins import BinLayout, BinnedRows, ColumnLayout
from spark_gbdt.backends.cpu.binning import canonical
from spark_gbdt.backends.cpu.random_bits import mixed
from spark_gbdt.backends.cpu.runtime.intrinsics import atomic_add, bits_of, flat, scratch, share, square_root
from spark_gbdt.backends.cpu.runtime.jit import inlined
from spark_gbdt.backends.cpu.runtime.kernel import parallel, unrolled
from spark_gbdt.backends.cpu.runtime.thread_pool import KernelThreadPool, csr_arrays
from spark_gbdt.backends.cpu.tree.partition import dense_column
from spark_gbdt.backends.records import BY_COUNT, BY_QUANTILE, COLUMNS_PER_SLOT, SIZE_BUCKETS, SIZE_SHIFT
from spark_gbdt.backends.state import GradientScaleStats, RowSamplingState, RowState
from spark_gbdt.utils.sparse import SparseMatrix

_TILE = 2048
_LARGEST = np.finfo(float32).max


class CpuSampling:
    """Implements `protocols.SamplingKernels` on the CPU."""

    def __init__(self, threads: KernelThreadPool) -> None:
        self._threads = threads

    def hash_rows(self, matrix: ndarray | SparseMatrix) -> ndarray:
        hashes, run = np.zeros((len(matrix), 2), uint64), self._threads.run
        if isinstance(matrix, SparseMatrix):
            run(_hash_entries, self._threads.count_tasks(4 * len(matrix.values)), *csr_arrays(matrix), hashes)
        else:
            run(hash_values, self._threads.count_tasks(4 * matrix.size), matrix, hashes)
        return hashes

    def count_sizes(self, gradients: ndarray, hessian_factor: float, counts: ndarray) -> None:
        self._threads.run_and_sum(count_sizes, 4 * len(gradients), counts, gradients, hessian_factor)

    def sample_rows(
        self, sampling: RowSamplingState, block: RowState, scale_stats: GradientScaleStats, output: int
    ) -> None:
        block.ranges[0] = 0
        rows = (block.bins.keys, *block.key_range, block.gradients[output], block.order[0], block.ranges)
        self._threads.run_and_tally(_sample_rows, 8 * block.bins.rows, scale_stats[output], *sampling, *rows)

    def select_bins(self, layout: BinLayout, selection: ColumnLayout, bins: BinnedRows) -> None:
        tasks, target = self._threads.count_tasks(bins.rows * selection.byte_slots), bins.for_histograms(selection)
        columns = (layout.locations, selection.slot_columns, selection.slot_bits)
        self._threads.run(_select_bins, tasks, bins.for_splits, *columns, target)


@inlined
def _add_value(hashes: ndarray, row: int, feature: int, value: float32) -> None:
    """Add a nonzero value to its row's hashes. They are sums, so neither feature order nor zeros affect them."""
    if canonical(value) != 0:
        item = (uint64(feature) << uint64(32)) | uint64(uint32(bits_of(value)) if value == value else uint32(0))
        hashes[row, 0] += mixed(item)
        hashes[row, 1] += mixed(~item)


@parallel
def hash_values(task: int, tasks: int, matrix: ndarray, hashes: ndarray) -> None:
    begin, end = share(task, tasks, len(matrix))
    for first in range(begin, end, 64):
        for feature in range(matrix.shape[1]):
            for row in range(first, min(first + 64, end)):
                _add_value(hashes, row, feature, matrix[row, feature])


@parallel
def _hash_entries(task: int, tasks: int, starts: ndarray, features: ndarray, values: ndarray, hashes: ndarray) -> None:
    begin, end = share(task, tasks, len(hashes))
    for row in range(begin, end):
        for entry in range(starts[row], starts[row + 1]):
            _add_value(hashes, row, features[entry], values[entry])


@inlined
def _size_bucket(gradient: float32, hessian: float32, hessian_factor: float) -> int:
    """Return the bucket of the Euclidean norm of (gradient, Hessian x factor)."""
    g, h = float64(gradient), float64(hessian) * hessian_factor
    return (bits_of(float32(square_root(g * g + h * h))) >> SIZE_SHIFT) & (SIZE_BUCKETS - 1)  # NaN may have a sign


@parallel
def count_sizes(task: int, tasks: int, gradients: ndarray, hessian_factor: float, counts: ndarray) -> None:
    begin, end = share(task, tasks, len(gradients))
    buckets, task_counts = scratch((_TILE,), uint32), counts[task]
    for first in range(begin, end, _TILE):
        pairs = flat(gradients[first : min(first + _TILE, end)], float32)
        for row in range(len(pairs) // 2):  # a loop of its own, so that the roots are taken with vector instructions
            buckets[row] = _size_bucket(pairs[2 * row], pairs[2 * row + 1], hessian_factor)
        for row in range(len(pairs) // 2):
            task_counts[buckets[row]] += 1


@parallel
def _sample_rows(
    task: int,
    tasks: int,
    method: int,
    table: ndarray,
    hessian_factor: float,
    seed: int,
    keys: ndarray,
    min_key: int,
    end_key: int,
    gradients: ndarray,
    order: ndarray,
    ranges: ndarray,
    totals: ndarray,
    largest: ndarray,
) -> None:
    # Kept local, as tasks' `totals` share cache lines.
    kept_rows, stats = scratch((_TILE,), int32), scratch((2, 3), int64)
    for channel in range(2):
        stats[channel, 0] = stats[channel, 1] = stats[channel, 2] = 0
    begin, end = share(task, tasks, len(keys))
    for first in range(begin, end, _TILE):
        count = int64(0)
        for row in range(first, min(first + _TILE, end)):
            if not min_key <= int64(keys[row] >> uint64(32)) < end_key:
                continue
            uniform = float64(int64(mixed(keys[row] + uint64(seed)) >> uint64(11))) * 2.0**-53
            weight = float32(0)
            if method == BY_COUNT:
                for bound in table:
                    weight += float32(bound <= uniform)
            elif method == BY_QUANTILE:
                weight = float32(table[int64(uniform * len(table))])
            else:
                probability = table[_size_bucket(gradients[row, 0], gradients[row, 1], hessian_factor)]
                weight = float32(1 / probability if uniform < probability else 0)
            for channel in range(2):
                gradients[row, channel] = min(max(gradients[row, channel] * weight, -_LARGEST), _LARGEST)
                exponent = (bits_of(gradients[row, channel]) >> 23) & 255
                stats[channel, 0] += exponent
                stats[channel, 1] += exponent > 0
                stats[channel, 2] = max(stats[channel, 2], exponent)
            kept_rows[count] = row
            count += weight > 0
        target = order[atomic_add(ranges, 1, int32(count)) :]
        for index in range(count):
            target[index] = kept_rows[index]
    for channel in range(2):
        totals[task, channel, 0], totals[task, channel, 1] = stats[channel, 0], stats[channel, 1]
        largest[task, channel] = stats[channel, 2]


@unrolled
@parallel
def _select_bins(
    task: int,
    tasks: int,
    source: ndarray,
    locations: ndarray,
    slot_columns: ndarray,
    slot_bits: ndarray,
    target: ndarray,
) -> None:
    width, source_width = target.shape[2], source.shape[2]
    begin, end = share(task, tasks, target.shape[1])
    for first in range(begin, end, _TILE // 4):
        for byte_slot in range(len(slot_bits)):
            out = target[byte_slot // width, first : min(first + _TILE // 4, end), byte_slot % width]
            for member in range(COLUMNS_PER_SLOT):
                column = slot_columns[COLUMNS_PER_SLOT * byte_slot + member]
                if column < 0:
                    break
                start, shift, mask = dense_column(source, locations[column])
                bins = flat(source, np.uint8)[start:]
                for row in range(len(out)):
                    value = (bins[uint64((first + row) * source_width)] >> shift) & mask
                    out[row] = (out[row] if member else 0) | (value << (member * slot_bits[byte_slot]))
