"""Launches the kernels that grow a tree. `kernels.GrowingKernels` says what each method does."""

from typing import Any

from spark_gbdt.arrays import Array
from spark_gbdt.cuda.launcher import Launcher, blocks
from spark_gbdt.cuda.source import SHAPES
from spark_gbdt.records import BINS
from spark_gbdt.state import Batch, Growth, Magnitudes, RowState, Window

_HISTOGRAM_SHARED_BYTES = BINS * 64 * 4
_HISTOGRAM_KERNELS = ("build_histograms", "build_packed_histograms")
_RANKING_BLOCKS = 2048
_SEARCH_THREADS, _WALK_THREADS = 32 * SHAPES["SEARCH_WARPS"], 1024


class CudaGrowing:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def start_tree(self, growth: Growth, magnitudes: Magnitudes, output: int) -> None:
        tallies = (magnitudes.totals[output], magnitudes.largest[output])
        self._launch("start_tree", (1,), growth.rules, *tallies, growth.tree, growth.nodes, threads=1)

    def open_window(self, growth: Growth, first: int, size: int) -> None:
        self._launch("open_window", (blocks(size),), growth.tree, growth.nodes, first, size)

    def build_histograms(self, growth: Growth, window: Window) -> None:
        selection, pool = growth.selection, growth.histograms
        if not growth.blocks:
            self._plan(growth, window, None)
        planes, sparse = (pool, *pool.shape[1:3]), len(selection.sparse_columns)
        kernel = _HISTOGRAM_KERNELS[selection.is_packed]
        for block in growth.blocks:
            work = (growth.tree, growth.nodes, window.first_slot, block.ranges, block.work)
            order, gradients = _order(growth, block, window.batch.depth), block.gradients[window.batch.output]
            by_row = block.bins.for_histograms(selection)
            self._plan(growth, window, block)
            for counts in range(1 + growth.counts_rows):
                self._launch(
                    kernel,
                    (self._launch.resident(kernel, SHAPES["HISTOGRAM_THREADS"], _HISTOGRAM_SHARED_BYTES),),
                    *(*work, order, None if counts else gradients, by_row, *by_row.shape[1:], selection.places),
                    *(selection.dense_offsets, selection.place_bits, *planes, block.plane + counts),
                    threads=SHAPES["HISTOGRAM_THREADS"],
                    shared_bytes=_HISTOGRAM_SHARED_BYTES,
                )
            if sparse:
                resident = self._launch.resident("build_sparse_histograms")
                self._launch(
                    "build_sparse_histograms",
                    (min(resident, blocks(block.bins.rows * SHAPES["SPARSE_LANES"])),),
                    *(*work, order, gradients, block.bins.entry_starts, block.bins.entries, selection.bin_offsets),
                    *(*planes, block.plane, int(growth.counts_rows)),
                )
        if sparse:
            self._launch(
                "add_zeros",
                (window.items * blocks(sparse, BINS), pool.shape[1]),
                *(growth.tree, window.first_slot, selection.dense_offsets, selection.sparse_columns, sparse),
                *(growth.layout.zero_bins, selection.bin_offsets, growth.layout.bin_counts, pool, pool.shape[2]),
                threads=BINS,
            )

    def _plan(self, growth: Growth, window: Window, block: RowState | None) -> None:
        pool = growth.histograms
        cleared = pool.shape[1] * pool.shape[2] if block is None or block is growth.blocks[0] else 0
        grid = (min(4 * self._launch.resident("plan_histograms"), blocks(window.items * cleared, 1024)),)
        self._launch(
            "plan_histograms", grid, growth.tree, growth.nodes, window.first_slot, *_lists(block), pool, cleared
        )

    def sum_root(self, growth: Growth) -> None:
        arguments = (growth.tree, growth.nodes, growth.histograms, growth.selection.dense_offsets)
        self._launch("sum_root", (1,), *arguments, threads=BINS)

    def find_splits(self, growth: Growth, window: Window) -> None:
        selection, arguments = growth.selection, search_arguments(growth, window)
        nodes, is_last = window.items * window.members, int(window.batch.is_last)
        if count := len(selection.narrow):
            self._launch(
                "search_narrow",
                (blocks(window.items * count, _SEARCH_THREADS),),
                *arguments,
                selection.narrow,
                count,
                threads=_SEARCH_THREADS,
            )
        if count := len(selection.broad):
            self._launch(
                "search_64_bins" if selection.most_bins <= 64 else "search_256_bins",
                (blocks(window.items * count, SHAPES["SEARCH_WARPS"]),),
                *(*arguments, selection.broad, count, is_last),
                threads=_SEARCH_THREADS,
            )
        if count := len(selection.categorical):
            self._launch("search_categorical", (nodes * count,), *arguments, selection.categorical, count, threads=BINS)
        self._launch(
            "choose_splits",
            (nodes,),
            growth.tree,
            growth.nodes,
            growth.candidates,
            selection.columns,
            len(selection.columns),
        )

    def prune(self, growth: Growth, batch: Batch) -> None:
        nodes = 2 * batch.end_slot
        self._launch("count_ahead", (min(nodes, _RANKING_BLOCKS),), growth.tree, growth.nodes, threads=128)
        self._launch("prune", (blocks(nodes),), growth.tree, growth.nodes)

    def drop_pruned(self, growth: Growth) -> None:
        self._launch("drop_pruned", (1,), growth.tree, growth.nodes)

    def split_nodes(self, growth: Growth, first_slot: int) -> None:
        self._launch(
            "split_nodes",
            (1,),
            growth.tree,
            growth.nodes,
            first_slot,
            *_lists(growth.blocks[0] if growth.blocks else None),
        )

    def partition_rows(self, growth: Growth, batch: Batch) -> None:
        for block in growth.blocks:
            bins, work = block.bins.for_splits, (growth.tree, growth.nodes, block.ranges, block.work)
            if block is not growth.blocks[0]:
                self._launch("plan_partition", (1,), *work)
            self._launch(
                "partition_rows",
                (block.order.shape[1] // SHAPES["PARTITION_TILE"] + batch.pairs,),
                *(*work, bins, *bins.shape[1:], *block.bins.lookup(growth.layout)),
                *(_order(growth, block, batch.depth - 1), _order(growth, block, batch.depth)),
                threads=SHAPES["PARTITION_THREADS"],
            )

    def add_tree(self, growth: Growth, block: RowState, output: int) -> None:
        self._walk(growth, block, block.margins[output], None)

    def find_leaves(self, growth: Growth, block: RowState) -> None:
        self._walk(growth, block, None, block.leaves)

    def _walk(self, growth: Growth, block: RowState, margins: Array | None, leaves: Array | None) -> None:
        bins = block.bins.by_row
        is_short = len(bins) == 1 and not len(growth.layout.stored.sparse_columns)
        self._launch(
            "walk",
            (min(self._launch.resident("walk", _WALK_THREADS), blocks(block.bins.rows, _WALK_THREADS)),),
            *(growth.tree, growth.nodes, bins, *bins.shape[1:], *block.bins.lookup(growth.layout)),
            *(int(is_short), margins, leaves),
            threads=_WALK_THREADS,
        )


def search_arguments(growth: Growth, window: Window) -> tuple[Any, ...]:
    """Those of SEARCH_PARAMETERS."""
    layout, selection, pool = growth.layout, growth.selection, growth.histograms
    return (
        *(
            growth.tree,
            growth.nodes,
            window.first_slot,
            pool,
            *pool.shape[1:3],
            selection.columns,
            len(selection.columns),
        ),
        *(selection.positions, selection.bin_offsets, layout.bin_counts, layout.is_categorical),
        *(growth.constraints if len(growth.constraints) else None, growth.candidates),
    )


def _lists(block: RowState | None) -> tuple[Array | None, Array | None]:
    return (None, None) if block is None else (block.ranges, block.work)


def _order(growth: Growth, block: RowState, depth: int) -> Array | None:
    return block.order[depth % 2] if depth or growth.lists_root else None
