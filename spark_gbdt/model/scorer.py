"""A model that is packed for one back end's kernels, ready to score many batches."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from spark_gbdt.arrays import Array
from spark_gbdt.backend import Predictor
from spark_gbdt.data.features import Features, TableFeatures
from spark_gbdt.data.matrices import MatrixFeatures
from spark_gbdt.data.sources import is_matrix, matrix_runs, open_table, table_runs
from spark_gbdt.model.contents import ModelContents
from spark_gbdt.model.sparse_scoring import SparseScorer
from spark_gbdt.records import STEP
from spark_gbdt.sparse import SparseMatrix
from spark_gbdt.state import PackedForest

if TYPE_CHECKING:
    from spark_gbdt.model.booster import Booster

# A negative subnormal counts as 0 and so is not below a threshold of 0. It is not below this one either.
_THRESHOLD_FOR_ZERO = -np.nextafter(np.finfo(np.float32).tiny, np.float32(0))


class Scorer:
    def __init__(self, booster: "Booster", backend: Predictor, rounds: int | None = None) -> None:
        self._contents, self._backend = booster._contents, backend
        self._packed = packed = booster._packed
        trees = slice(None if rounds is None else rounds * self._contents.forest.trees_per_round)
        arrays = vars(packed) | {"roots": packed.roots[trees]}
        self._forest = PackedForest(**{name: backend.to_device(array) for name, array in arrays.items()})

    def margins(self, data: Any) -> Array:
        """Shape (rows, outputs), float32, on the back end's device."""
        backend = self._backend
        parts = [part for run in self._runs(data) for part in self._margins(run.encode(self._contents.schema))]
        if not parts:
            return backend.xp.empty((0, len(self._forest.base_margins)), np.float32)
        return parts[0] if len(parts) == 1 else backend.xp.concatenate(parts)

    def responses(self, margins: Array) -> Array:
        return margins if self._contents.classes is None else self._backend.probabilities(margins)

    def _margins(self, matrix: Array) -> list[Array]:
        if isinstance(matrix, SparseMatrix):
            return self._sparse.margins(matrix)
        return [self._backend.predict_margins(self._forest, self._backend.to_device(matrix))]

    @cached_property
    def _sparse(self) -> SparseScorer:
        return SparseScorer(self._packed, self._forest, len(self._contents.schema.feature_names), self._backend)

    def _runs(self, data: Any) -> Iterator[Features]:
        if is_matrix(data):
            return map(MatrixFeatures, matrix_runs(data))
        names = [column.name for column in self._contents.schema.columns]
        return (TableFeatures(table, names) for table in table_runs(open_table(data, names)))


def pack(contents: ModelContents) -> PackedForest:
    forest = contents.forest
    is_leaf, counts = forest.features < 0, forest.category_counts
    words_by_feature = np.zeros(len(contents.schema.feature_names), np.int64)
    for feature, table in contents.schema.categories.items():
        words_by_feature[feature] = -(-len(table) // 32)
    words = np.where(counts > 0, words_by_feature[forest.features], 0)
    first_words = np.cumsum(words) - words
    bits = np.zeros(words.sum(), np.uint32)
    codes = forest.categories
    np.bitwise_or.at(bits, np.repeat(first_words, counts) + codes // 32, np.uint32(1) << (codes % 32).astype(np.uint32))

    steps = np.empty(len(is_leaf), STEP)
    steps["feature"] = np.maximum(forest.features, 0)
    thresholds = np.where(forest.thresholds == 0, _THRESHOLD_FOR_ZERO, forest.thresholds)
    steps["threshold"] = np.where(is_leaf | (counts > 0), -np.inf, thresholds)
    children = np.repeat(forest.roots, forest.tree_sizes) + forest.left_children
    steps["left"] = np.where(is_leaf, np.arange(len(is_leaf)) - 1, children)
    steps["route"] = np.where(is_leaf, 0, forest.missing_goes_left) + 2 * np.where(counts > 0, first_words + 1, 0)
    roots = forest.roots.astype(np.int32)
    return PackedForest(
        steps, np.ascontiguousarray(forest.values), bits, roots, _depths(steps, roots), forest.base_margins
    )


def _depths(steps: np.ndarray, roots: np.ndarray) -> np.ndarray:
    depths, level, trees = np.zeros(len(roots), np.int32), roots, np.arange(len(roots))
    while len(level):
        left = steps["left"][level]
        left, trees = left[left > level], trees[left > level]
        depths[trees] += 1
        level, trees = np.concatenate([left, left + 1]), np.tile(trees, 2)
    return depths
