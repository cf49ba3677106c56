"""Launches the CUDA kernels. `backend.Backend` says what each method does. Python integers arrive as int64."""

import socket
from collections.abc import Callable
from functools import cache
from typing import Any

import cupy
import numpy as np

from spark_gbdt.arrays import Array
from spark_gbdt.cuda.source import OPTIONS, SHAPES, program
from spark_gbdt.cuda.transfers import mapped_host_bytes, upload
from spark_gbdt.records import BINS, SOFTMAX
from spark_gbdt.state import Batch, BinLayout, BinnedRows, Growth, KeyRanges, Magnitudes, PackedForest, RowState

_THREADS = 256
_HISTOGRAM_SHARED_BYTES = BINS * 64 * 4
_SKETCH_ROWS_PER_BLOCK = 4096
_MAX_GRID_Y = 65_535


@cache
def _module(device: int) -> Any:
    return cupy.RawModule(code=program(), options=OPTIONS)


@cache
def _kernel(device: int, name: str) -> Any:
    return _module(device).get_function(name)


@cache
def _properties(device: int) -> dict[str, Any]:
    return dict(cupy.cuda.runtime.getDeviceProperties(device))


def _identity(device: int) -> str:
    # CuPy ends the UUID at its first zero byte, so the host and the bus make it unique.
    uuid = _properties(device)["uuid"][:16].hex()
    return f"{socket.gethostname()}/{cupy.cuda.runtime.deviceGetPCIBusId(device)}/{uuid}"


class CudaBackend:
    name = "cuda"
    xp: Any = cupy

    def __init__(self, device: Any, stream: Any, pool: Any, threads: int) -> None:
        self.threads = threads
        self._device, self._stream, self._pool = device.id, stream, pool
        self.gpu_identity: str | None = _identity(device.id)
        _kernel(device.id, "build_histograms").max_dynamic_shared_size_bytes = _HISTOGRAM_SHARED_BYTES
        self._histogram_blocks = self._resident(
            "build_histograms", SHAPES["HISTOGRAM_THREADS"], _HISTOGRAM_SHARED_BYTES
        )
        self._gradient_blocks = self._resident("compute_gradients", _THREADS)
        self._walk_blocks = self._resident("add_tree", 1024)

    def to_device(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray):
            return array
        if array.dtype.names:
            array = array.view(np.uint8).reshape(len(array), array.itemsize)
        return upload(array, self.threads)

    def records(self, kind: np.dtype, count: int) -> Array:
        return cupy.zeros((count, kind.itemsize), np.uint8)

    def free_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0] + self._pool.free_bytes())

    def overflow_bytes(self, shape: tuple[int, ...], spill_folder: str | None) -> Array:
        return mapped_host_bytes(shape)

    def finish_phase(self) -> None:
        self._stream.synchronize()
        self._pool.free_all_blocks()

    def replayable(self, work: Callable[[], None]) -> Callable[[], None]:
        self._stream.begin_capture()
        try:
            work()
        finally:
            graph = self._stream.end_capture()
        return lambda: graph.launch(self._stream)

    def count_cells(
        self, matrix: Array, row_weights: Array | None, ranges: KeyRanges, weights: Array, extremes: Array
    ) -> None:
        grid = (len(ranges.features), min(_blocks(len(matrix), _SKETCH_ROWS_PER_BLOCK), _MAX_GRID_Y))
        self._launch("count_cells", grid, *_strided(matrix), row_weights, *vars(ranges).values(), weights, extremes)

    def bin_rows(self, matrix: Array, layout: BinLayout, block: BinnedRows, first_row: int) -> None:
        self._launch(
            "bin_rows",
            (_blocks(len(matrix)), layout.groups),
            *(*_strided(matrix), layout.columns, layout.features, layout.is_categorical, layout.edges),
            *(layout.bin_offsets, layout.bin_counts),
            *(
                block.by_row,
                block.by_column if len(block.by_column) else None,
                layout.group_width,
                block.rows,
                first_row,
            ),
        )

    def compute_gradients(self, loss: int, block: RowState, magnitudes: Magnitudes) -> None:
        outputs, rows = block.margins.shape
        arrays = (block.margins, block.bins.labels, block.bins.weights, block.gradients)
        blocks = min(self._gradient_blocks, _blocks(rows, 4 * _THREADS))
        if loss == SOFTMAX:
            self._launch("softmax_gradients", (_blocks(rows),), rows, outputs, *arrays)
            self._launch("add_exponents", (blocks, outputs), rows, block.gradients, *vars(magnitudes).values())
        else:
            self._launch("compute_gradients", (blocks,), loss, rows, *arrays, *vars(magnitudes).values())

    def start_tree(self, growth: Growth, magnitudes: Magnitudes, output: int) -> None:
        tallies = (magnitudes.totals[output], magnitudes.largest[output])
        self._launch("start_tree", (1,), growth.rules, *tallies, growth.tree, growth.nodes, threads=1)

    def build_histograms(self, growth: Growth, batch: Batch) -> None:
        layout, pool = growth.layout, growth.histograms
        fresh = pool[batch.first_slot : batch.first_slot + batch.pairs]
        fresh.data.memset_async(0, fresh.nbytes, self._stream)
        for block in growth.blocks:
            work = (growth.tree, growth.nodes, batch.first_slot, block.ranges, block.work)
            self._launch("plan_histograms", (1,), *work)
            for plane in range(pool.shape[1]):
                self._launch(
                    "build_histograms",
                    (self._histogram_blocks,),
                    *(*work, _order(block, batch.depth), None if plane else block.gradients[batch.output]),
                    *(block.bins.by_row, block.bins.rows, len(layout.dense_columns), layout.group_width),
                    *(layout.dense_offsets, pool[0, plane], pool.shape[1] * layout.total_bins),
                    threads=SHAPES["HISTOGRAM_THREADS"],
                    shared_bytes=_HISTOGRAM_SHARED_BYTES,
                )
            if len(layout.sparse_columns):
                self._launch(
                    "build_sparse_histograms",
                    (min(self._gradient_blocks, _blocks(block.bins.rows * SHAPES["SPARSE_LANES"])),),
                    *(*work, _order(block, batch.depth), block.gradients[batch.output]),
                    *(block.bins.entry_starts, block.bins.entries, layout.bin_offsets, pool, *pool.shape[1:3]),
                )
        if sparse := len(layout.sparse_columns):
            self._launch(
                "add_zeros",
                (batch.pairs * _blocks(sparse, BINS), pool.shape[1]),
                *(growth.tree, batch.first_slot, layout.dense_offsets, layout.sparse_columns, sparse, layout.zero_bins),
                *(layout.bin_offsets, layout.bin_counts, pool, layout.total_bins),
                threads=BINS,
            )

    def find_splits(self, growth: Growth, batch: Batch) -> None:
        layout, tree = growth.layout, (growth.tree, growth.nodes)
        pool = (growth.histograms, growth.histograms.shape[1], layout.total_bins)
        columns = (layout.columns, layout.bin_offsets, layout.bin_counts)
        if batch.depth == 0:
            self._launch("sum_root", (1,), *tree, growth.histograms, layout.dense_offsets, threads=BINS)
        self._launch(
            "search_numeric",
            (_blocks(batch.pairs * layout.columns, SHAPES["SEARCH_WARPS"]),),
            *(*tree, batch.first_slot, *pool, *columns, layout.is_categorical, int(batch.is_last), growth.candidates),
            threads=32 * SHAPES["SEARCH_WARPS"],
        )
        if categorical := len(layout.categorical_columns):
            self._launch(
                "search_categorical",
                (2 * batch.pairs * categorical,),
                *(*tree, *pool, *columns, layout.categorical_columns, categorical, growth.candidates),
                threads=BINS,
            )
        self._launch("choose_splits", (2 * batch.pairs,), *tree, growth.candidates, layout.columns)

    def split_nodes(self, growth: Growth, first_slot: int) -> None:
        self._launch("split_nodes", (1,), growth.tree, growth.nodes, first_slot)

    def partition_rows(self, growth: Growth, batch: Batch) -> None:
        for block in growth.blocks:
            self._launch("plan_partition", (1,), growth.tree, growth.nodes, block.ranges, block.work)
            self._launch(
                "partition_rows",
                (block.bins.rows // SHAPES["PARTITION_TILE"] + batch.pairs,),
                *(
                    growth.tree,
                    growth.nodes,
                    block.bins.for_splits,
                    *block.bins.for_splits.shape[1:],
                    *block.bins.sparse_lookup(growth.layout),
                    block.ranges,
                    block.work,
                ),
                *(_order(block, batch.depth - 1), _order(block, batch.depth)),
                threads=SHAPES["PARTITION_THREADS"],
            )

    def add_tree(self, growth: Growth, output: int) -> None:
        for block in growth.blocks:
            self._launch(
                "add_tree",
                (min(self._walk_blocks, _blocks(block.bins.rows, 1024)),),
                *(growth.tree, growth.nodes, block.bins.by_row, block.bins.rows, growth.layout.group_width),
                *(*block.bins.sparse_lookup(growth.layout), block.margins[output]),
                threads=1024,
            )

    def predict_margins(self, forest: PackedForest, matrix: Array) -> Array:
        margins = cupy.empty((len(matrix), len(forest.base_margins)), np.float32)
        self._launch(
            "predict_margins",
            (_blocks(len(matrix)), margins.shape[1]),
            *(*_strided(matrix), forest.steps, forest.values, forest.values.shape[1], forest.category_bits),
            *(forest.roots, len(forest.roots), forest.base_margins, margins),
        )
        return margins

    def probabilities(self, margins: Array) -> Array:
        out = cupy.empty_like(margins)
        self._launch("probabilities", (_blocks(len(margins)),), *margins.shape, margins, out)
        return out

    def _launch(
        self, name: str, grid: tuple[int, ...], *arguments: Any, threads: int = _THREADS, shared_bytes: int = 0
    ) -> None:
        _kernel(self._device, name)(grid, (threads,), arguments, shared_mem=shared_bytes)

    def _resident(self, name: str, threads: int, shared_bytes: int = 0) -> int:
        """The blocks of a kernel that the GPU runs at once."""
        function = _kernel(self._device, name).kernel.ptr
        each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes)
        return int(each * _properties(self._device)["multiProcessorCount"])


def _blocks(items: int, per_block: int = _THREADS) -> int:
    return max(1, -(-items // per_block))


def _strided(matrix: Array) -> tuple[Array, int, int, int]:
    return matrix, len(matrix), matrix.strides[0] // matrix.itemsize, matrix.strides[1] // matrix.itemsize


def _order(block: RowState, depth: int) -> Array | None:
    return block.order[depth % 2] if depth else None
