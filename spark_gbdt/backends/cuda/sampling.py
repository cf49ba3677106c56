"""Launches the kernels that sample rows and columns."""

import numpy as np

from spark_gbdt.backends.bins import BinLayout, BinnedRows, ColumnLayout
from spark_gbdt.backends.cuda.arrays import functions as xp
from spark_gbdt.backends.cuda.launcher import Launcher, blocks, strided
from spark_gbdt.backends.cuda.source import SHAPES
from spark_gbdt.backends.state import GradientScaleStats, RowSamplingState, RowState
from spark_gbdt.utils.arrays import Array


class CudaSampling:
    """The CUDA implementation of `protocols.SamplingKernels`, which documents the methods."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def hash_rows(self, matrix: Array) -> Array:
        hashes = xp.empty((len(matrix), 2), np.uint64)
        self._launch("hash_rows", (blocks(len(matrix)),), *strided(matrix), matrix.shape[1], hashes)
        return hashes

    def count_sizes(self, gradients: Array, hessian_factor: float, counts: Array) -> None:
        self._launch("count_sizes", self._grid(len(gradients)), len(gradients), gradients, hessian_factor, counts)

    def sample_rows(
        self, sampling: RowSamplingState, block: RowState, scale_stats: GradientScaleStats, output: int
    ) -> None:
        block.ranges[0].fill(0)
        rows = (block.bins.keys, block.bins.rows, *block.key_range, block.gradients[output])
        results = (block.order, block.ranges, scale_stats.totals[output], scale_stats.largest[output])
        self._launch("sample_rows", self._grid(block.bins.rows), *sampling, len(sampling.table), *rows, *results)

    def select_bins(self, layout: BinLayout, selection: ColumnLayout, bins: BinnedRows) -> None:
        source, target = bins.for_splits, bins.for_histograms(selection)
        self._launch(
            "select_bins",
            (blocks(bins.rows), len(target)),
            *(source, *source.shape[1:], layout.locations),
            *(selection.slot_columns, selection.slot_bits, selection.byte_slots, target, target.shape[2]),
        )

    def _grid(self, rows: int) -> tuple[int]:
        return (min(self._launch.resident("sample_rows"), blocks(rows, SHAPES["SAMPLE_TILE"])),)
