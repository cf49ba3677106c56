"""Runs the kernels that grow a tree. `kernels.GrowingKernels` says what each method does."""

import numpy as np
from numpy import ndarray

from spark_gbdt.cpu import histograms, nodes, rows, sparse, splits
from spark_gbdt.cpu.threads import Threads
from spark_gbdt.state import Batch, Growth, Magnitudes, RowState, Window


class CpuGrowing:
    def __init__(self, threads: Threads) -> None:
        self._run, self._tasks = threads.run, threads.tasks

    def start_tree(self, growth: Growth, magnitudes: Magnitudes, output: int) -> None:
        growth.tree.view(np.uint8)[: growth.rules.nbytes] = growth.rules.view(np.uint8)
        nodes.start_tree(magnitudes.totals[output], magnitudes.largest[output], growth.tree, growth.nodes)
        for block in growth.blocks:
            if block.owns_gradients:
                order = block.order[0, : 0 if growth.lists_root else None]
                self._run(
                    histograms.start_rows, self._tasks(block.bins.rows), growth.tree, block.gradients[output], order
                )

    def open_window(self, growth: Growth, first: int, size: int) -> None:
        nodes.open_window(growth.tree, growth.nodes, first, size)

    def build_histograms(self, growth: Growth, window: Window) -> None:
        pool, selection, cleared = growth.histograms, growth.selection, set()
        if not growth.blocks:
            pool[window.first_slot : window.first_slot + window.items] = 0
        for block in growth.blocks:
            target = (growth.tree, growth.nodes, window.first_slot, block.plane, growth.counts_rows)
            listed = (
                block.gradients[window.batch.output].view(np.int32),
                block.order[window.batch.depth % 2],
                block.ranges,
            )
            self._build_dense(growth, window, block, (*listed, *target, block.plane not in cleared))
            if len(selection.sparse_columns):
                self._run(
                    sparse.build,
                    self._tasks(selection.sparse_work[-1]),
                    *(block.bins.entry_starts, block.bins.entries, *listed, *target, block.plane not in cleared),
                    *_sparse_columns(growth),
                )
            cleared.add(block.plane)
        if len(selection.sparse_columns):
            self._run(
                sparse.add_zeros,
                self._tasks(window.items * pool[0].size),
                *(growth.tree, window.first_slot, selection.dense_offsets[1], growth.layout.zero_bins),
                *_sparse_columns(growth),
            )

    def _build_dense(self, growth: Growth, window: Window, block: RowState, arguments: tuple) -> None:
        pool, selection = growth.histograms, growth.selection
        work = histograms.plan(growth.tree, growth.nodes, window.first_slot, block.ranges, block.work)
        tasks = self._tasks(work * selection.places)
        spare = np.empty((tasks, 1 + growth.counts_rows, selection.dense_offsets[-1], 2), np.int64)
        spare_targets = np.zeros((tasks, 3), np.int64)
        self._run(
            histograms.build,
            tasks,
            *(block.bins.for_histograms(selection).view(np.uint32), block.work, *arguments),
            *(selection.dense_offsets, selection.place_bits, pool, spare, spare_targets),
        )
        for task, (slot, begin, end) in enumerate(spare_targets.tolist()):
            pool[slot, block.plane : block.plane + spare.shape[1], begin:end] += spare[task, :, begin:end]

    def sum_root(self, growth: Growth) -> None:
        nodes.sum_root(growth.tree, growth.nodes, growth.histograms[0, 0, : growth.selection.dense_offsets[1]])

    def find_candidates(self, growth: Growth, window: Window) -> None:
        layout, selection = growth.layout, growth.selection
        self._run(
            splits.search,
            self._tasks(10 * window.items * selection.total_bins),
            *(growth.tree, growth.nodes, window.first_slot, growth.histograms, selection.columns, selection.positions),
            *(selection.bin_offsets, layout.bin_counts, layout.is_categorical, growth.constraints, growth.candidates),
        )

    def choose_splits(self, growth: Growth, window: Window) -> None:
        splits.choose(growth.tree, growth.nodes, growth.candidates, growth.selection.columns)

    def prune(self, growth: Growth, batch: Batch) -> None:
        nodes.prune(growth.tree, growth.nodes)

    def drop_pruned(self, growth: Growth) -> None:
        nodes.drop_pruned(growth.tree, growth.nodes)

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

    def add_tree(self, growth: Growth, block: RowState, output: int) -> None:
        self._walk(growth, block, block.margins[output], block.leaves[:0])

    def find_leaves(self, growth: Growth, block: RowState) -> None:
        self._walk(growth, block, block.margins[0, :0], block.leaves)

    def _walk(self, growth: Growth, block: RowState, margins: ndarray, leaves: ndarray) -> None:
        tasks = self._tasks(12 * block.bins.rows)
        self._run(rows.walk, tasks, growth.tree, growth.nodes, _stored(block, growth), margins, leaves)


def _stored(block: RowState, growth: Growth) -> tuple[ndarray, ...]:
    return block.bins.for_splits, *block.bins.lookup(growth.layout)


def _sparse_columns(growth: Growth) -> tuple[ndarray, ...]:
    selection = growth.selection
    return (
        selection.sparse_columns,
        selection.sparse_work,
        selection.bin_offsets,
        growth.layout.bin_counts,
        growth.histograms,
    )
