"""Launches the kernels that compute gradients, rank rows and sum the terms of losses."""

import numpy as np

from spark_gbdt.backends.cuda.arrays import functions as xp
from spark_gbdt.backends.cuda.launcher import THREADS, Launcher, blocks
from spark_gbdt.backends.records import INDICATORS, SOFTMAX
from spark_gbdt.backends.state import GradientScaleStats, RankedRows, RowState
from spark_gbdt.utils.arrays import Array, ordered_bits

_MAX_COUNTED_ROWS = 2048  # rows in a query at which ranking by counting costs about as much as sorting
_BY_CLASS = {SOFTMAX: "softmax_gradients", INDICATORS: "indicator_gradients"}


class CudaLosses:
    """The CUDA implementation of `protocols.LossKernels`, which documents the methods."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def compute_gradients(self, loss: int, parameter: float, block: RowState, scale_stats: GradientScaleStats) -> None:
        (outputs, rows), bins = block.margins.shape, block.bins
        arrays = (block.margins, bins.labels, bins.weights, block.gradients)
        if loss in _BY_CLASS:
            self._launch(_BY_CLASS[loss], (blocks(rows),), rows, outputs, *arrays)
            self.add_exponents(block.gradients[:outputs], scale_stats)
        else:
            arguments = (loss, np.float32(parameter), rows, bins.offsets, *arrays, *vars(scale_stats).values())
            self._launch("compute_gradients", (self._resident(rows),), *arguments)

    def add_exponents(self, gradients: Array, scale_stats: GradientScaleStats) -> None:
        outputs, rows, _ = gradients.shape
        grid = (blocks(self._resident(rows), blocks(outputs, 8)), outputs)
        self._launch("add_exponents", grid, rows, gradients, *vars(scale_stats).values())

    def sketch_gradients(self, block: RowState, seed: int) -> None:
        self._launch("sketch_gradients", (blocks(block.bins.rows),), *block.margins.shape, seed, block.gradients)

    def add_terms(self, terms: Array, buckets: Array) -> None:
        self._launch("add_terms", (self._resident(len(terms)),), len(terms), terms, buckets)

    def logarithms(self, values: Array) -> Array:
        out = xp.empty(values.shape, np.float64)
        self._launch("logarithms", (blocks(values.size),), values.size, xp.ascontiguousarray(values), out)
        return out

    def rank_rows(self, scores: Array, firsts: Array, ends: Array, longest: int) -> Array:
        if longest > _MAX_COUNTED_ROWS:
            return ((firsts.view(np.uint64) << np.uint64(32)) | (~ordered_bits(scores)).astype(np.uint64)).argsort()
        order = xp.empty(len(scores), np.int64)
        self._launch("rank_rows", (blocks(len(scores)),), len(scores), scores, firsts, ends, order)
        return order

    def pair_gradients(self, rows: RankedRows, discounts: Array, truncation: int) -> Array:
        count = len(rows.scores)
        sums = xp.empty((3, count), np.float64)
        self._launch("pair_gradients", (blocks(count),), count, *rows, discounts, truncation, sums)
        return sums

    def _resident(self, rows: int) -> int:
        """Return the number of blocks for a grid-stride loop over `rows`: at most what the GPU runs at once."""
        return min(self._launch.resident("compute_gradients"), blocks(rows, 4 * THREADS))
