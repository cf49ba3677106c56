"""Scores sparse rows with the dense kernels, a tile at a time, in the features that the trees use."""

from dataclasses import replace

import numpy as np

from spark_gbdt.arrays import Array
from spark_gbdt.backend import Predictor
from spark_gbdt.sparse import SparseMatrix, mask_of
from spark_gbdt.state import PackedForest

_TILE_VALUES = 1 << 24


class SparseScorer:
    def __init__(self, on_host: PackedForest, placed: PackedForest, width: int, backend: Predictor) -> None:
        self._backend, steps = backend, on_host.steps.copy()
        self._is_used = mask_of(steps["feature"], width)
        self._places = np.cumsum(self._is_used) - 1
        steps["feature"] = self._places[steps["feature"]]
        self._forest = replace(placed, steps=backend.to_device(steps))
        self._used = int(self._is_used.sum())
        self._tile_rows = max(_TILE_VALUES // self._used, 1)
        self._zeros = backend.xp.zeros(0, np.float32)

    def margins(self, matrix: SparseMatrix) -> list[Array]:
        firsts = range(0, len(matrix), self._tile_rows)
        return [self._tile_margins(matrix[first : first + self._tile_rows]) for first in firsts]

    def _tile_margins(self, matrix: SparseMatrix) -> Array:
        """The tile lies by column, since most rows take one path. Only its entries are written, and then taken back."""
        backend, (rows, features, values) = self._backend, matrix.entries(self._is_used)
        if len(self._zeros) < self._used * len(matrix):
            self._zeros = backend.xp.zeros(self._used * len(matrix), np.float32)
        tile = self._zeros[: self._used * len(matrix)]
        written = backend.to_device(self._places[features] * len(matrix) + rows)
        tile[written] = backend.to_device(values)
        margins = backend.predict_margins(self._forest, tile.reshape(self._used, len(matrix)).T)
        tile[written] = 0
        return margins
