"""A model that is packed for one back end's kernels, ready to score many batches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from spark_gbdt.arrays import Array
from spark_gbdt.backend import Predictor
from spark_gbdt.data.features import Features, TableFeatures
from spark_gbdt.data.matrices import MatrixFeatures
from spark_gbdt.data.sources import is_matrix, matrix_runs, open_table, table_runs
from spark_gbdt.data.statistics.tables import Deriver
from spark_gbdt.model.sparse_scoring import SparseScorer
from spark_gbdt.sparse import SparseMatrix

if TYPE_CHECKING:
    from spark_gbdt.model.booster import Booster


_LEAST_SHARE = np.float32(2**-20)  # no class is impossible, though no tree has seen it in a row's leaf


class Scorer:
    def __init__(self, booster: "Booster", backend: Predictor, rounds: int | None = None) -> None:
        self._contents, self._backend = booster._contents, backend
        self._packed = packed = booster._packed
        if rounds is not None:
            roots = packed.roots[: rounds * self._contents.forest.trees_per_round]
            # A forest's leaves are stored divided by the number of all its trees.
            share = len(packed.roots) / len(roots) if self._contents.is_average and rounds else 1
            packed = replace(
                packed, roots=roots, values=packed.values if share == 1 else packed.values * np.float32(share)
            )
        self._forest = packed.moved(backend.to_device)
        self._deriver = Deriver(self._contents.statistics, self._contents.schema.categories, backend.to_device)

    def margins(self, data: Any) -> Array:
        """Shape (rows, outputs), float32, on the back end's device."""
        backend = self._backend
        parts = [part for run in self._runs(data) for part in self._margins(run)]
        if not parts:
            return backend.xp.empty((0, len(self._forest.base_margins)), np.float32)
        return parts[0] if len(parts) == 1 else backend.xp.concatenate(parts)

    def responses(self, margins: Array) -> Array:
        if self._contents.classes is None:
            return margins
        return _as_probabilities(margins) if self._contents.is_average else self._backend.probabilities(margins)

    def _margins(self, run: Features) -> list[Array]:
        matrix = self._deriver.widened(run.encode(self._contents.schema))
        if isinstance(matrix, SparseMatrix):
            return self._sparse.margins(matrix)
        return [self._backend.predict_margins(self._forest, self._backend.to_device(matrix))]

    @cached_property
    def _sparse(self) -> SparseScorer:
        return SparseScorer(self._packed, self._forest, self._contents.width, self._backend)

    def _runs(self, data: Any) -> Iterator[Features]:
        if is_matrix(data):
            return map(MatrixFeatures, matrix_runs(data, is_cut=bool(self._contents.statistics)))
        names = [column.name for column in self._contents.schema.columns]
        return (TableFeatures(table, names) for table in table_runs(open_table(data, names)))


def _as_probabilities(shares: Array) -> Array:
    """Each class has trees of its own, so their shares need not sum to 1. They are added in one order on any device."""
    shares = shares.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
    return shares if shares.shape[1] == 1 else shares / reduce(add, shares.T)[:, None]
