"""Launches the kernels that score rows with finished trees. `devices.Predictor` documents the results."""

import cupy
import numpy as np

from spark_gbdt.backends.cuda.launcher import Launcher, blocks, strided
from spark_gbdt.backends.cuda.source import SHAPES
from spark_gbdt.backends.records import SHAP_PARTIAL_SUMS, SHAP_POINTS
from spark_gbdt.backends.state import PackedForest, ShapWalk
from spark_gbdt.utils.arrays import Array, namespace

_MIN_STAGED_ROUNDS = 8  # from here on, copying rows to shared memory pays off
_MIN_WIDE_ROUNDS = 16  # enough trees to keep a warp's lanes busy
_MAX_STAGED_NODES = 1 << (32 - SHAPES["SHORT_LINK_SHIFT"])
_SCRATCH_BYTES = 1 << 29


def predict_margins(launch: Launcher, forest: PackedForest, matrix: Array) -> Array:
    """Return float32 margins of shape (rows, outputs), from the kernel that suits the matrix and the model."""
    (rows, features), outputs, (nodes, leaf_width) = matrix.shape, len(forest.base_margins), forest.values.shape
    margins = namespace(matrix).empty((rows, outputs), np.float32)
    trees = (forest.nodes, forest.values, leaf_width, forest.category_bits, forest.roots, len(forest.roots))
    rounds = len(forest.roots) * leaf_width // outputs
    if features <= SHAPES["MAX_STAGED_FEATURES"] and rounds >= _MIN_STAGED_ROUNDS and nodes < _MAX_STAGED_NODES:
        short_nodes, threads = cupy.empty(nodes, np.uint64), SHAPES["STAGED_ROWS"]
        launch("shorten_nodes", (blocks(nodes),), forest.nodes, nodes, short_nodes)
        launch(
            "predict_staged",
            (blocks(rows, threads), outputs),
            *(*strided(matrix), features, short_nodes, len(forest.category_bits), *trees),
            *(forest.depths, forest.base_margins, margins),
            threads=threads,
            shared_bytes=4 * threads * features,
        )
    elif matrix.strides[1] == matrix.itemsize and rounds >= _MIN_WIDE_ROUNDS:
        threads = SHAPES["WIDE_THREADS"]
        grid = (blocks(32 * rows, threads), outputs)
        launch("predict_wide", grid, *strided(matrix)[:3], *trees, forest.base_margins, margins, threads=threads)
    else:
        depths = forest.depths if forest.is_oblivious else None
        grid = (blocks(rows), outputs)
        launch("predict_margins", grid, *strided(matrix), *trees, depths, forest.base_margins, margins)
    return margins


def shap_values(launch: Launcher, forest: PackedForest, walk: ShapWalk, matrix: Array) -> Array:
    """Return float32 SHAP values of shape (rows, outputs, players). Rows go in tiles, to bound scratch memory."""
    outputs, (nodes, leaf_width) = len(forest.base_margins), forest.values.shape
    totals = namespace(matrix).empty((outputs, walk.players, len(matrix)), np.float32)
    levels = walk.levels * (walk.levels > SHAPES["SHAP_LOCAL_LEVELS"])
    row_bytes = outputs * SHAP_PARTIAL_SUMS * (4 * walk.players + (4 * SHAP_POINTS + 5) * levels) + 4 * matrix.shape[1]
    tile_rows = max(_SCRATCH_BYTES // row_bytes, 1)
    for first in range(0, len(matrix) * bool(walk.players), tile_rows):
        tile = namespace(matrix).asfortranarray(matrix[first : first + tile_rows])
        rows, values_per_output = len(tile), walk.players * len(tile)
        partial_sums = cupy.zeros((outputs, SHAP_PARTIAL_SUMS, values_per_output), np.float32)
        entries = levels * outputs * SHAP_PARTIAL_SUMS * rows
        stacks = [cupy.empty(entries * size, np.uint8) for size in (4 * SHAP_POINTS, 4, 1) if levels]
        launch(
            "shap_of_deep_trees" if levels else "shap_of_shallow_trees",
            (blocks(rows), SHAP_PARTIAL_SUMS, outputs),
            *(tile, rows, forest.nodes, forest.category_bits, forest.values, leaf_width, nodes, len(forest.roots)),
            *(walk.visits, walk.first_visits, walk.factors, len(walk.factors), walk.players, partial_sums, *stacks),
        )
        summed = cupy.empty((outputs, walk.players, rows), np.float32)
        launch("add_partial_sums", (blocks(values_per_output), outputs), partial_sums, values_per_output, summed)
        totals[:, :, first : first + tile_rows] = summed
        del partial_sums, stacks
    return totals.transpose(2, 0, 1)
