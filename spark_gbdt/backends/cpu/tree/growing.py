"""Launches the CPU kernels that grow a tree and fit its leaves."""

import numpy as np
from numpy import ndarray

from spark_gbdt.backends.cpu.runtime.thread_pool import KernelThreadPool, or_empty
from spark_gbdt.backends.cpu.tree import (
    categorical,
    histograms,
    leaves,
    nodes,
    oblivious,
    partition,
    splits,
    update_margins,
)
from spark_gbdt.backends.cpu.tree.row_lists import RowLists
from spark_gbdt.backends.cpu.tree.sparse_histograms import add_zeros, build_sparse
from spark_gbdt.backends.records import BINS
from spark_gbdt.backends.state import GradientScaleStats, Level, NodeBatch, RowState, TreeWorkspace

_SPARE_COST = 4  # a histogram task must be this many times as long as other tasks, to repay its spare histogram


class _Scratch:
    """Each block's lists of rows, and the private sums of each task of `histograms.build`, which outsize a stack."""

    def __init__(self, lists: dict[int, RowLists]) -> None:
        self.lists = lists  # by the `id` of a block
        self.has_last_level = False  # whether the rows of the finished tree's last level have been listed
        self.spare = self.joints = np.empty((0, 0, 0, 2), np.int64)

    def reserve(self, tasks: int, layers: int, group_bins: int) -> None:
        """Make room for this many tasks, each with one group of columns."""
        if len(self.spare) < tasks or self.spare.shape[1:3] != (layers, group_bins):
            self.spare = np.empty((tasks, layers, group_bins, 2), np.int64)
            self.joints = np.empty((tasks, layers, histograms.GROUP_BINS, 2), np.int64)


class CpuGrowing:
    """Implements `protocols.GrowingKernels` on the CPU."""

    def __init__(self, threads: KernelThreadPool) -> None:
        self._run, self._count_tasks = threads.run, threads.count_tasks
        self._count_small_tasks, self._threads = threads.count_small_tasks, threads

    def allocate_scratch(self, workspace: TreeWorkspace, streams: int, depth: int, spare_bytes: int) -> _Scratch:
        return _Scratch({id(block): RowLists(block, depth, self._threads) for block in workspace.blocks})

    def start_tree(self, workspace: TreeWorkspace, scale_stats: GradientScaleStats, output: int) -> None:
        workspace.tree.view(np.uint8)[: workspace.split_params.nbytes] = workspace.split_params.view(np.uint8)
        workspace.scratch.has_last_level = False
        nodes.start_tree(scale_stats.totals[output], scale_stats.largest[output], *workspace.tables)
        for block in workspace.blocks:
            if block.owns_gradients:
                tasks, order = self._count_tasks(block.bins.rows), block.order[0, : 0 if workspace.lists_root else None]
                self._run(histograms.start_rows, tasks, workspace.tree, block.gradients[output], order)

    def start_batch(self, workspace: TreeWorkspace, first: int, size: int) -> None:
        nodes.start_batch(*workspace.tables, first, size)

    def build_histograms(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        pool, selection, layout = workspace.histograms, workspace.selection, workspace.layout
        by_column = (selection.sparse_columns, selection.sparse_work, selection.bin_offsets, layout.bin_counts)
        if not workspace.blocks:
            pool[batch.first_histogram : batch.first_histogram + batch.items] = 0
        cleared_layers = set()
        for block in workspace.blocks:
            gradients, clears = block.gradients[batch.level.output].view(np.int32), block.layer not in cleared_layers
            order, ranges = workspace.scratch.lists[id(block)].collect(workspace, batch)
            rows = (gradients, order, ranges)
            work = histograms.plan(*workspace.tables, batch.first_histogram, ranges, block.work)
            target = (*workspace.tables, batch.first_histogram, block.layer, workspace.counts_rows, clears)
            self._build_dense(workspace, block, work, (*rows, *target))
            if len(selection.sparse_columns):
                tasks, bins = self._count_tasks(selection.sparse_work[-1]), block.bins
                self._run(build_sparse, tasks, bins.entry_starts, bins.entries, *rows, *target, *by_column, pool)
            cleared_layers.add(block.layer)
        if len(selection.sparse_columns):
            tasks, zeros = self._count_tasks(batch.items * pool[0].size), (selection.dense_offsets[1], layout.zero_bins)
            self._run(add_zeros, tasks, workspace.tree, batch.first_histogram, *zeros, *by_column, pool)

    def _build_dense(self, workspace: TreeWorkspace, block: RowState, work: int, arguments: tuple) -> None:
        """Build one block's histograms of the dense columns, and then add in the tasks' spare histograms."""
        pool, selection, scratch = workspace.histograms, workspace.selection, workspace.scratch
        tasks = self._count_small_tasks(work * selection.byte_slots // _SPARE_COST)
        scratch.reserve(tasks, 1 + workspace.counts_rows, int(min(histograms.GROUP_BINS, selection.dense_offsets[-1])))
        spares = (scratch.spare, np.empty((tasks, 3), np.int64))
        bins = block.bins.for_histograms(selection)
        columns = (selection.dense_offsets, selection.slot_bits if selection.is_packed else None)
        self._run(histograms.build, tasks, bins, block.work, *arguments, *columns, pool, *spares, scratch.joints)
        if tasks > 1:
            steps = (tasks - 1) * scratch.spare[0].size
            self._run(histograms.add_spares, self._count_tasks(steps), *spares, block.layer, pool)

    def sum_root(self, workspace: TreeWorkspace) -> None:
        nodes.sum_root(*workspace.tables, workspace.histograms[0, 0, : workspace.selection.dense_offsets[1]])

    def find_candidates(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        selection, arguments = workspace.selection, _list_search_arguments(workspace)
        constraints = workspace.constraints if _is_restricted(workspace) else None
        tasks = self._count_small_tasks(10 * batch.items * selection.total_bins)
        self._run(splits.search, tasks, *arguments, constraints, batch.first_histogram, workspace.layout.is_categorical)
        if len(selection.categorical):
            tasks = self._count_small_tasks(20 * batch.items * len(selection.categorical) * selection.max_bins)
            self._run(categorical.search, tasks, *arguments, workspace.constraints, selection.categorical)

    def choose_splits(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        columns = workspace.selection.columns
        tasks = self._count_tasks(4 * batch.items * batch.members * len(columns))
        self._run(splits.choose, tasks, *workspace.tables, workspace.candidates, columns)

    def score_level(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        tasks = self._count_small_tasks(20 * batch.items * workspace.histograms[0].size)
        search = (*_list_search_arguments(workspace), workspace.constraints, batch.first_histogram)
        level = (workspace.layout.is_categorical, workspace.ranked_bins, workspace.level_scores)
        self._run(oblivious.score_level, tasks, *search, *level)

    def choose_level_split(self, workspace: TreeWorkspace) -> None:
        oblivious.choose_level_split(*workspace.tables, workspace.selection.positions, workspace.candidates)

    def apply_level_split(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        columns = (workspace.selection.columns, workspace.selection.bin_offsets, workspace.layout.bin_counts)
        oblivious.apply_level_split(*workspace.tables, workspace.histograms, *columns, workspace.candidates)

    def prune(self, workspace: TreeWorkspace, level: Level) -> None:
        count = _count_nodes(workspace)
        nodes.prune(*workspace.tables, np.zeros(count, np.bool_), np.zeros(count, np.int64))

    def drop_pruned(self, workspace: TreeWorkspace) -> None:
        has_lists, moved_to = self._complete_lists(workspace), np.zeros(_count_nodes(workspace), np.int32)
        nodes.drop_pruned(*workspace.tables, moved_to)
        for lists in workspace.scratch.lists.values() if has_lists else ():
            lists.keep(moved_to.nonzero()[0])

    def split_nodes(self, workspace: TreeWorkspace, first_histogram: int) -> None:
        nodes.split_nodes(*workspace.tables, first_histogram)

    def copy_nodes(self, workspace: TreeWorkspace, count: int) -> ndarray:
        # NumPy copies bytes much faster than records.
        copy = workspace.nodes[:count].view(np.uint8).copy().view(workspace.nodes.dtype)
        copy["left"][_count_nodes(workspace) :] = -1
        return copy

    def partition_rows(self, workspace: TreeWorkspace, level: Level) -> None:
        self._partition(workspace)

    def _partition(self, workspace: TreeWorkspace) -> None:
        goes_left = np.empty((workspace.tree["level_size"][0] // 2, BINS), np.uint8)
        if partition.tabulate_splits(*workspace.tables, workspace.layout.locations, goes_left):
            for lists in workspace.scratch.lists.values():
                lists.partition(workspace, goes_left)

    def _complete_lists(self, workspace: TreeWorkspace) -> bool:
        """List the rows of a finished tree's last level, unless some row would be in no list. Return whether it did."""
        if workspace.lists_root or _count_nodes(workspace) == 1:
            return False
        if not workspace.scratch.has_last_level:
            self._partition(workspace)
            workspace.scratch.has_last_level = True
        return True

    def add_tree(self, workspace: TreeWorkspace, block: RowState, output: int) -> None:
        self._apply(workspace, block, block.margins[output], block.leaves[:0])

    def find_leaves(self, workspace: TreeWorkspace, block: RowState) -> None:
        self._apply(workspace, block, block.margins[0, :0], block.leaves)

    def _apply(self, workspace: TreeWorkspace, block: RowState, margins: ndarray, row_leaves: ndarray) -> None:
        """Find each row's leaf, and add its value to `margins` or write it to `row_leaves`. The other is empty."""
        if id(block) in workspace.scratch.lists and self._complete_lists(workspace):
            workspace.scratch.lists[id(block)].apply(workspace, margins, row_leaves)
            return
        layout, bins = workspace.layout, block.bins.for_splits
        columns = workspace.nodes["column"][: _count_nodes(workspace)]
        lookup = block.bins.lookup(layout) if layout.stored.is_packed or len(layout.stored.sparse_columns) else None
        starts = update_margins.byte_starts(bins, layout.locations[columns])
        tasks = self._count_small_tasks(12 * block.bins.rows)
        self._run(update_margins.walk, tasks, *workspace.tables, bins, lookup, starts, margins, row_leaves)


class CpuLeaves:
    """Implements `protocols.LeafKernels` on the CPU."""

    def __init__(self, threads: KernelThreadPool) -> None:
        self._threads = threads

    def sum_gradients(self, workspace: TreeWorkspace, block: RowState, output: int, sums: ndarray) -> None:
        rows = (block.bins.keys, block.key_range[1], block.leaves, block.gradients[output].view(np.int32))
        self._threads.run_and_sum(leaves.sum_gradients, 2 * block.bins.rows, sums, *rows)

    def sum_outputs(self, block: RowState, outputs: slice, scales: ndarray, sums: ndarray) -> None:
        rows = (block.bins.keys, block.key_range[1], block.leaves, block.gradients[outputs])
        self._threads.run_and_sum(leaves.sum_outputs, 4 * len(scales) * block.bins.rows, sums, *rows, scales)

    def write_logits(self, block: RowState, output: int) -> None:
        bins = block.bins
        arrays = (block.margins, bins.labels, or_empty(bins.weights), or_empty(bins.offsets), block.gradients[output])
        self._threads.run(leaves.write_logits, self._threads.count_tasks(4 * block.margins.size), output, *arrays)

    def sum_trials(self, block: RowState, output: int, trials: ndarray, scale: float, sums: ndarray) -> None:
        rows = (block.bins.keys, block.key_range[1], block.leaves, block.gradients[output])
        self._threads.run_and_sum(leaves.sum_trials, 30 * block.bins.rows, sums, *rows, trials, scale)

    def add_values(self, block: RowState, output: int, values: ndarray) -> None:
        margins = block.margins[output : output + len(values)]
        self._threads.run(leaves.add_values, self._threads.count_tasks(margins.size), block.leaves, values, margins)


def _count_nodes(workspace: TreeWorkspace) -> int:
    return workspace.tree["level_first"][0] + workspace.tree["level_size"][0]


def _is_restricted(workspace: TreeWorkspace) -> bool:
    """Return whether anything besides the children's Hessian sums can forbid a split or change its score."""
    params = workspace.split_params[0]
    samples_features = params["node_features"] < params["tree_features"]
    return bool(workspace.counts_rows or len(workspace.constraints) or params["max_step"] > 0 or samples_features)


def _list_search_arguments(workspace: TreeWorkspace) -> tuple[ndarray, ...]:
    """Return the arrays with which the arguments of every split search begin."""
    selection = workspace.selection
    columns = (selection.columns, selection.positions, selection.bin_offsets, workspace.layout.bin_counts)
    return *workspace.tables, workspace.histograms, *columns, workspace.candidates
