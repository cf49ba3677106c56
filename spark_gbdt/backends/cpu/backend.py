"""The CPU back end, which runs Numba kernels on a private thread pool."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray

from spark_gbdt.backends.bins import BinLayout, BinnedRows, KeyRanges
from spark_gbdt.backends.cpu import binning, sparse_binning
from spark_gbdt.backends.cpu.losses import CpuLosses
from spark_gbdt.backends.cpu.runtime.thread_pool import KernelThreadPool, csr_arrays
from spark_gbdt.backends.cpu.sampling import CpuSampling
from spark_gbdt.backends.cpu.scoring.predictor import CpuPredictor, Threads
from spark_gbdt.backends.cpu.tree.growing import CpuGrowing, CpuLeaves
from spark_gbdt.backends.cpu.warm_up import compile_early
from spark_gbdt.backends.expected_work import ExpectedWork
from spark_gbdt.backends.traits import CPU_TRAITS
from spark_gbdt.utils.arrays import running_sums
from spark_gbdt.utils.memory import SpillFolder, free_host_bytes, mapped_file_bytes
from spark_gbdt.utils.sparse import SparseMatrix


class CpuBackend(CpuPredictor):
    """Implements `devices.Backend` on the CPU. Use it as a context manager, which stops its threads on exit."""

    name = "cpu"
    traits = CPU_TRAITS
    gpu_identity: str | None = None

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._threads, self._thread_pool = Threads(threads), KernelThreadPool(threads)
        super().__init__(self._threads)
        self.losses, self.growing = CpuLosses(self._thread_pool), CpuGrowing(self._thread_pool)
        self.sampling, self.leaves = CpuSampling(self._thread_pool), CpuLeaves(self._thread_pool)

    def __enter__(self) -> "CpuBackend":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread_pool.close()
        self._threads.close()

    def warm_up(self, work: ExpectedWork) -> None:
        compile_early(work)

    def records(self, dtype: np.dtype, count: int) -> ndarray:
        return np.zeros(count, dtype)

    def free_bytes(self) -> int:
        return free_host_bytes()

    def overflow_bytes(self, shape: tuple[int, ...], spill_folder: SpillFolder) -> ndarray:
        return mapped_file_bytes(shape, spill_folder)

    def finish_phase(self) -> None:
        pass

    def capture_graph(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def run_on_streams(self, works: Sequence[Callable[[], None]]) -> None:
        for work in works:
            work()

    def fetch(self, array: ndarray) -> Callable[[], ndarray]:
        return lambda: array

    def count_buckets(
        self,
        matrix: ndarray | SparseMatrix,
        row_weights: ndarray | None,
        ranges: KeyRanges,
        weights: ndarray,
        extremes: ndarray,
    ) -> None:
        row_weights = np.empty(0, np.int64) if row_weights is None else row_weights
        tasks = min(self._thread_pool.count_tasks(8 * len(matrix) * len(ranges.features)), len(ranges.features))
        arguments = (row_weights, *vars(ranges).values(), weights, extremes)
        if isinstance(matrix, SparseMatrix):
            sketches, present = np.full(matrix.width, -1, np.int32), np.zeros(len(ranges.features), np.int64)
            sketches[ranges.features] = np.arange(len(ranges.features))
            self._thread_pool.run(
                sparse_binning.count_buckets, tasks, *csr_arrays(matrix), *arguments, sketches, present
            )
        else:
            key_tiles = binning.new_key_tiles(tasks)
            self._thread_pool.run(binning.count_buckets, tasks, matrix, *arguments, key_tiles)

    def bin_rows(self, matrix: ndarray, layout: BinLayout, block: BinnedRows, first_row: int) -> None:
        tasks = self._thread_pool.count_small_tasks(8 * len(matrix) * len(layout.features))
        arguments = (layout.features, *_list_column_arrays(layout), block.by_row, block.by_column, first_row)
        self._thread_pool.run(binning.bin_rows, tasks, matrix, *arguments)

    def bin_sparse_rows(self, matrix: SparseMatrix, layout: BinLayout) -> tuple[ndarray, ndarray, ndarray]:
        """Bin a sparse matrix, and return a block's `by_row`, `entry_starts` and `entries`.

        The CUDA back end also bins sparse rows here, on the host.
        """
        zeros, is_dense = np.zeros(layout.stored.row_shape(1), np.uint8), layout.locations >= 0
        locations = layout.locations[is_dense]
        np.add.at(zeros.reshape(-1), locations >> 8, layout.zero_bins[is_dense] << (locations & 15).astype(np.uint8))
        by_row = np.repeat(zeros, len(matrix), axis=1)
        entries_by_feature = np.bincount(layout.features[~is_dense], minlength=matrix.width)
        entry_starts = running_sums(entries_by_feature.astype(np.uint8)[matrix.features])[matrix.starts]
        entries = np.empty(entry_starts[-1], np.uint32)
        first_columns = layout.features.searchsorted(np.arange(matrix.width + 1))
        tasks = self._thread_pool.count_small_tasks(8 * len(matrix.values))
        arguments = (first_columns, *_list_column_arrays(layout), by_row, entry_starts, entries)
        self._thread_pool.run(sparse_binning.bin_rows, tasks, *csr_arrays(matrix), *arguments)
        return by_row, entry_starts, entries


def _list_column_arrays(layout: BinLayout) -> tuple[ndarray, ...]:
    return layout.is_categorical, layout.edges, layout.edge_offsets, layout.bin_counts, layout.locations
