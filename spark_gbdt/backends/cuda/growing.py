"""Launches the kernels that grow a tree and fit its leaves."""

from typing import Any

import numpy as np

from spark_gbdt.backends.cuda.arrays import functions as xp
from spark_gbdt.backends.cuda.histograms import (
    CudaHistograms,
    HistogramScratch,
    count_bins_cleared_by_partition,
    get_row_order,
    get_row_ranges,
)
from spark_gbdt.backends.cuda.launcher import THREADS, Launcher, blocks
from spark_gbdt.backends.cuda.source import SHAPES
from spark_gbdt.backends.records import BINS, NODE
from spark_gbdt.backends.state import GradientScaleStats, Level, NodeBatch, RowState, TreeWorkspace
from spark_gbdt.utils.arrays import Array

_PRUNING_BLOCKS = 2048
_SEARCH_THREADS, _WALK_THREADS = 32 * SHAPES["SEARCH_WARPS"], 1024
_SHORT_ROW_BYTES = 32


class CudaGrowing:
    """The CUDA implementation of `protocols.GrowingKernels`, which documents the methods."""

    def __init__(self, launch: Launcher) -> None:
        self._launch, self._histograms = launch, CudaHistograms(launch)

    def allocate_scratch(
        self, workspace: TreeWorkspace, streams: int, depth: int, spare_bytes: int
    ) -> HistogramScratch:
        return self._histograms.allocate_scratch(workspace, streams, depth, spare_bytes)

    def start_tree(self, workspace: TreeWorkspace, scale_stats: GradientScaleStats, output: int) -> None:
        exponent_stats = (scale_stats.totals[output], scale_stats.largest[output])
        self._launch("start_tree", (1,), workspace.split_params, *exponent_stats, *workspace.tables, threads=1)

    def start_batch(self, workspace: TreeWorkspace, first: int, size: int) -> None:
        self._launch("start_batch", (blocks(size),), *workspace.tables, first, size)

    def build_histograms(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        self._histograms.build(workspace, batch)

    def sum_root(self, workspace: TreeWorkspace) -> None:
        arguments = (*workspace.tables, workspace.histograms, workspace.selection.dense_offsets)
        self._launch("sum_root", (1,), *arguments, threads=BINS)

    def find_candidates(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        selection, arguments = workspace.selection, _list_search_arguments(workspace, batch)
        if count := len(selection.narrow):
            grid = (blocks(batch.items * count, _SEARCH_THREADS),)
            self._launch("search_narrow", grid, *arguments, selection.narrow, count, threads=_SEARCH_THREADS)
        if count := len(selection.broad):
            kernel = "search_64_bins" if selection.max_bins <= 64 else "search_256_bins"
            grid, is_last = (blocks(batch.items * count, SHAPES["SEARCH_WARPS"]),), int(batch.level.is_last)
            self._launch(kernel, grid, *arguments, selection.broad, count, is_last, threads=_SEARCH_THREADS)
        if count := len(selection.categorical):
            grid = (batch.items * batch.members * count,)
            self._launch("search_categorical", grid, *arguments, selection.categorical, count, threads=BINS)

    def choose_splits(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        columns, grid = workspace.selection.columns, (batch.items * batch.members,)
        self._launch("choose_splits", grid, *workspace.tables, workspace.candidates, columns, len(columns))

    def score_level(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        selection, pool, search = workspace.selection, workspace.histograms, _list_search_arguments(workspace, batch)
        if batch.members == 2:
            node_bins = pool.shape[1] * pool.shape[2]
            grid = (batch.items * blocks(node_bins),)
            self._launch("subtract_siblings", grid, *workspace.tables, batch.first_histogram, pool, node_bins)
        for indexes, threads in ((selection.narrow, 32), (selection.broad, 32 * blocks(selection.max_bins, 32))):
            if len(indexes):
                arguments = (*search, indexes, workspace.ranked_bins, workspace.level_scores)
                shared_bytes = 18 * threads * SHAPES["LEVEL_HISTOGRAMS"]  # 16 bytes a bin, plus padding between banks
                self._launch("score_level", (len(indexes),), *arguments, threads=threads, shared_bytes=shared_bytes)

    def choose_level_split(self, workspace: TreeWorkspace) -> None:
        positions = workspace.selection.positions
        self._launch("choose_level_split", (1,), *workspace.tables, positions, len(positions), workspace.candidates)

    def apply_level_split(self, workspace: TreeWorkspace, batch: NodeBatch) -> None:
        grid = (batch.items * batch.members,)
        self._launch("apply_level_split", grid, *_list_search_arguments(workspace, batch), threads=BINS)

    def prune(self, workspace: TreeWorkspace, level: Level) -> None:
        nodes = 2 * level.end_histogram
        self._launch("count_ahead", (min(nodes, _PRUNING_BLOCKS),), *workspace.tables, threads=128)
        self._launch("prune", (blocks(nodes),), *workspace.tables)

    def drop_pruned(self, workspace: TreeWorkspace) -> None:
        self._launch("drop_pruned", (1,), *workspace.tables)

    def split_nodes(self, workspace: TreeWorkspace, first_histogram: int) -> None:
        first_block = workspace.blocks[0] if workspace.blocks else None
        self._launch("split_nodes", (1,), *workspace.tables, first_histogram, *get_row_ranges(first_block))

    def copy_nodes(self, workspace: TreeWorkspace, count: int) -> Array:
        copy = xp.empty((count, NODE.itemsize), np.uint8)
        self._launch("copy_nodes", (blocks(count, 32),), *workspace.tables, count, copy, threads=32)
        return copy

    def partition_rows(self, workspace: TreeWorkspace, level: Level) -> None:
        for block in workspace.blocks:
            bins, work = block.bins.for_splits, (*workspace.tables, block.ranges, block.work)
            if block is not workspace.blocks[0]:
                self._launch("plan_partition", (1,), *work)
            self._launch(
                "partition_rows",
                (block.order.shape[1] // SHAPES["PARTITION_TILE"] + level.pairs,),
                *(*work, bins, *bins.shape[1:], *block.bins.lookup(workspace.layout)),
                *(get_row_order(workspace, block, level.depth - 1), get_row_order(workspace, block, level.depth)),
                *(level.first_histogram, workspace.histograms, count_bins_cleared_by_partition(workspace, level)),
                threads=SHAPES["PARTITION_THREADS"],
            )

    def add_tree(self, workspace: TreeWorkspace, block: RowState, output: int) -> None:
        self._walk(workspace, block, block.margins[output], None)

    def find_leaves(self, workspace: TreeWorkspace, block: RowState) -> None:
        self._walk(workspace, block, None, block.leaves)

    def _walk(self, workspace: TreeWorkspace, block: RowState, margins: Array | None, leaves: Array | None) -> None:
        """Find each row's leaf, and either add its value to `margins` or write its index to `leaves`."""
        groups, rows, width = block.bins.by_row.shape
        is_short = groups * width <= _SHORT_ROW_BYTES and not len(workspace.layout.stored.sparse_columns)
        bins = block.bins.by_row if is_short else block.bins.for_splits
        shared_bytes = is_short * _SHORT_ROW_BYTES * _WALK_THREADS
        self._launch(
            "walk",
            (min(self._launch.resident("walk", _WALK_THREADS, shared_bytes), blocks(rows, _WALK_THREADS)),),
            *(*workspace.tables, bins, *bins.shape[1:], *block.bins.lookup(workspace.layout)),
            *(int(is_short), margins, leaves),
            threads=_WALK_THREADS,
            shared_bytes=shared_bytes,
        )


class CudaLeaves:
    """The CUDA implementation of `protocols.LeafKernels`, which documents the methods."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def sum_gradients(self, workspace: TreeWorkspace, block: RowState, output: int, sums: Array) -> None:
        self._sum("sum_gradients", block, output, sums, workspace.tree)

    def sum_outputs(self, block: RowState, outputs: slice, scales: Array, sums: Array) -> None:
        self._sum("sum_outputs", block, outputs, sums, scales)

    def write_logits(self, block: RowState, output: int) -> None:
        arrays = (block.margins, block.bins.labels, block.bins.weights, block.bins.offsets, block.gradients[output])
        self._launch("write_logits", (blocks(block.bins.rows),), *block.margins.shape, output, *arrays)

    def sum_trials(self, block: RowState, output: int, trials: Array, scale: float, sums: Array) -> None:
        self._sum("sum_trials", block, output, sums, trials, scale)

    def add_values(self, block: RowState, output: int, values: Array) -> None:
        rows = block.bins.rows
        self._launch("add_values", (blocks(rows),), rows, block.leaves, values, *values.shape, block.margins[output])

    def _sum(self, kernel: str, block: RowState, output: int | slice, sums: Array, *arguments: object) -> None:
        rows = (block.bins.rows, block.bins.keys, block.key_range[1], block.leaves, block.gradients[output])
        outputs = len(sums) if isinstance(output, slice) else 1
        resident = blocks(self._launch.resident("sum_trials"), blocks(outputs, 4))
        grid = (min(resident, blocks(block.bins.rows, 16 * THREADS)), outputs)
        self._launch(kernel, grid, *rows, sums, sums.shape[-2], *arguments)


def _list_search_arguments(workspace: TreeWorkspace, batch: NodeBatch) -> tuple[Any, ...]:
    """Return the kernel arguments that match the macro SEARCH_PARAMETERS in splits.cu."""
    layout, selection, pool = workspace.layout, workspace.selection, workspace.histograms
    return (
        *(*workspace.tables, batch.first_histogram, pool, *pool.shape[1:3], selection.columns, len(selection.columns)),
        *(selection.positions, selection.bin_offsets, layout.bin_counts, layout.is_categorical),
        *(workspace.constraints if len(workspace.constraints) else None, workspace.candidates),
    )
