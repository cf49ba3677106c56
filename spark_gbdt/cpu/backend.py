"""Runs the CPU kernels on threads. `backend.Backend` says what each method does."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy import ndarray

from spark_gbdt.cpu import binning, histograms, nodes, objectives, rows, sparse, splits
from spark_gbdt.cpu.predictor import CpuPredictor
from spark_gbdt.memory import free_host_bytes, mapped_file_bytes
from spark_gbdt.sparse import SparseMatrix, starts_of
from spark_gbdt.state import Batch, BinLayout, BinnedRows, Growth, KeyRanges, Magnitudes, PackedForest, RowState

# Waking a thread costs about as much as this many simple steps, such as adding one row to one column's histogram.
_LEAST_STEPS_PER_TASK = 100_000


class CpuBackend:
    """Its own threads, not Numba's: those are shared by the whole process, and survive neither fork nor two fits."""

    name = "cpu"
    gpu_identity: str | None = None
    xp: Any = np

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "spark-gbdt")

    def __enter__(self) -> "CpuBackend":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def to_device(self, array: ndarray) -> ndarray:
        return array

    def records(self, kind: np.dtype, count: int) -> ndarray:
        return np.zeros(count, kind)

    def free_bytes(self) -> int:
        return free_host_bytes()

    def overflow_bytes(self, shape: tuple[int, ...], spill_folder: str | None) -> ndarray:
        return mapped_file_bytes(shape, spill_folder)

    def finish_phase(self) -> None:
        pass

    def replayable(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def count_cells(
        self,
        matrix: ndarray | SparseMatrix,
        row_weights: ndarray | None,
        ranges: KeyRanges,
        weights: ndarray,
        extremes: ndarray,
    ) -> None:
        row_weights = np.empty(0, np.int64) if row_weights is None else row_weights
        tasks = self._tasks(8 * len(matrix) * len(ranges.features))
        arguments = (row_weights, *vars(ranges).values(), weights, extremes)
        if isinstance(matrix, SparseMatrix):
            self._run(sparse.count_cells, tasks, *_compressed(matrix), *arguments)
        else:
            self._run(binning.count_cells, tasks, _read_only(matrix), *arguments)

    def bin_rows(self, matrix: ndarray, layout: BinLayout, block: BinnedRows, first_row: int) -> None:
        self._run(
            binning.bin_rows,
            self._tasks(8 * len(matrix) * layout.columns),
            *(_read_only(matrix), layout.features, *_edges(layout), block.by_row, block.by_column, first_row),
        )

    def bin_sparse_rows(self, matrix: SparseMatrix, layout: BinLayout) -> tuple[ndarray, ndarray, ndarray]:
        """A block's `by_row`, `entry_starts` and `entries`. The GPU's back end leaves this to the host."""
        zeros = np.zeros((layout.groups, 1, layout.group_width), np.uint8)
        zeros.reshape(-1)[: len(layout.dense_columns)] = layout.zero_bins[layout.dense_columns]
        by_row = np.repeat(zeros, len(matrix), axis=1)
        entries_by_feature = np.bincount(layout.features[layout.sparse_columns], minlength=matrix.width)
        entry_starts = starts_of(entries_by_feature.astype(np.uint8)[matrix.features])[matrix.starts]
        entries = np.empty(entry_starts[-1], np.uint32)
        first_columns = layout.features.searchsorted(np.arange(matrix.width + 1))
        self._run(
            sparse.bin_rows,
            self._tasks(8 * len(matrix.values)),
            *(*_compressed(matrix), first_columns, *_edges(layout), layout.places, by_row, entry_starts, entries),
        )
        return by_row, entry_starts, entries

    def compute_gradients(self, loss: int, block: RowState, magnitudes: Magnitudes) -> None:
        tasks = self._tasks(4 * block.margins.size)
        totals, largest = (np.zeros((tasks, *array.shape), np.int64) for array in vars(magnitudes).values())
        weights = np.empty(0, np.float32) if block.bins.weights is None else block.bins.weights
        arguments = (block.margins, block.bins.labels, weights, block.gradients, totals, largest)
        self._run(objectives.compute_gradients, tasks, loss, *arguments)
        magnitudes.totals[:] += totals.sum(axis=0)
        np.maximum(magnitudes.largest, largest.max(axis=0), out=magnitudes.largest)

    def start_tree(self, growth: Growth, magnitudes: Magnitudes, output: int) -> None:
        nodes.start_tree(growth.rules, magnitudes.totals[output], magnitudes.largest[output], growth.tree, growth.nodes)
        for block in growth.blocks:
            self._run(
                histograms.start_rows,
                self._tasks(block.bins.rows),
                growth.tree,
                block.gradients[output],
                block.order[0],
            )

    def build_histograms(self, growth: Growth, batch: Batch) -> None:
        pool, layout = growth.histograms, growth.layout
        if not growth.blocks:
            pool[batch.first_slot : batch.first_slot + batch.pairs] = 0
        for block in growth.blocks:
            work = histograms.plan(growth.tree, growth.nodes, batch.first_slot, block.ranges, block.work)
            tasks = self._tasks(work * len(layout.dense_columns))
            spare = np.empty((tasks, pool.shape[1], layout.dense_offsets[-1], 2), np.int64)
            spare_targets = np.zeros((tasks, 3), np.int64)
            self._run(
                histograms.build,
                tasks,
                *(block.bins.by_row.view(np.uint32), block.gradients[batch.output].view(np.int32)),
                *(block.order[batch.depth % 2], block.ranges, block.work),
                *(growth.tree, growth.nodes, batch.first_slot, block is growth.blocks[0]),
                *(layout.dense_offsets, pool, spare, spare_targets),
            )
            for task, (slot, begin, end) in enumerate(spare_targets.tolist()):
                pool[slot, :, begin:end] += spare[task, :, begin:end]
        if len(layout.sparse_columns):
            self._build_sparse_histograms(growth, batch)

    def _build_sparse_histograms(self, growth: Growth, batch: Batch) -> None:
        layout = growth.layout
        tasks = self._tasks(layout.sparse_work[-1])
        columns, pool = (
            (layout.sparse_columns, layout.sparse_work),
            (layout.bin_offsets, layout.bin_counts, growth.histograms),
        )
        for block in growth.blocks:
            self._run(
                sparse.build,
                tasks,
                *(block.bins.entry_starts, block.bins.entries, block.gradients[batch.output].view(np.int32)),
                *(block.order[batch.depth % 2], block.ranges, growth.tree, growth.nodes, batch.first_slot),
                *(block is growth.blocks[0], *columns, *pool),
            )
        first_column_bins = layout.dense_offsets[1]
        self._run(
            sparse.add_zeros, tasks, growth.tree, batch.first_slot, first_column_bins, *columns, layout.zero_bins, *pool
        )

    def find_splits(self, growth: Growth, batch: Batch) -> None:
        layout = growth.layout
        if batch.depth == 0:
            nodes.sum_root(growth.tree, growth.nodes, growth.histograms[0, 0, : layout.dense_offsets[1]])
        self._run(
            splits.search,
            self._tasks(10 * batch.pairs * layout.total_bins),
            *(growth.tree, growth.nodes, batch.first_slot, growth.histograms),
            *(layout.bin_offsets, layout.bin_counts, layout.is_categorical, growth.candidates),
        )
        splits.choose(growth.tree, growth.nodes, growth.candidates, layout.columns)

    def split_nodes(self, growth: Growth, first_slot: int) -> None:
        nodes.split_nodes(growth.tree, growth.nodes, first_slot)

    def partition_rows(self, growth: Growth, batch: Batch) -> None:
        for block in growth.blocks:
            work = rows.plan_partition(growth.tree, growth.nodes, block.ranges, block.work)
            self._run(
                rows.partition,
                self._tasks(2 * work),
                *(growth.tree, growth.nodes, _stored(block, growth), block.ranges, block.work),
                *(block.order[1 - batch.depth % 2], block.order[batch.depth % 2]),
            )

    def add_tree(self, growth: Growth, output: int) -> None:
        depth = nodes.tree_depth(growth.tree, growth.nodes)
        for block in growth.blocks:
            tasks = self._tasks(2 * depth * block.bins.rows)
            self._run(
                rows.add_tree, tasks, growth.tree, growth.nodes, depth, _stored(block, growth), block.margins[output]
            )

    def predict_margins(self, forest: PackedForest, matrix: ndarray) -> ndarray:
        return CpuPredictor(self.threads).predict_margins(forest, matrix)

    def probabilities(self, margins: ndarray) -> ndarray:
        return CpuPredictor(self.threads).probabilities(margins)

    def _tasks(self, steps: int) -> int:
        return max(1, min(self.threads, steps // _LEAST_STEPS_PER_TASK))

    def _run(self, kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
        others = [self._pool.submit(kernel, task, tasks, *arguments) for task in range(1, tasks)]
        kernel(0, tasks, *arguments)
        for other in others:
            other.result()


def _stored(block: RowState, growth: Growth) -> tuple[ndarray, ...]:
    return block.bins.for_splits, *block.bins.sparse_lookup(growth.layout)


def _edges(layout: BinLayout) -> tuple[ndarray, ...]:
    return layout.is_categorical, layout.edges, layout.bin_offsets, layout.bin_counts


def _compressed(matrix: SparseMatrix) -> Iterator[ndarray]:
    return map(_read_only, (matrix.starts, matrix.features, matrix.values))


def _read_only(matrix: ndarray) -> ndarray:
    """Numba compiles a kernel anew for read-only arrays. Making every matrix one halves the variants."""
    view = matrix.view()
    view.flags.writeable = False
    return view
