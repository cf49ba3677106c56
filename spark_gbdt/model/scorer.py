"""A model that is packed for one back end's kernels, ready to score many batches."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from spark_gbdt.arrays import Array, normal_float32
from spark_gbdt.backend import Predictor
from spark_gbdt.data.features import Features, TableFeatures, column_of
from spark_gbdt.data.matrices import MatrixFeatures
from spark_gbdt.data.sources import is_matrix, matrix_runs, open_table, table_runs
from spark_gbdt.data.statistics.tables import Deriver
from spark_gbdt.data.targets import Target, as_target, checked_offsets
from spark_gbdt.errors import DataError
from spark_gbdt.model.links import responses
from spark_gbdt.model.matrix_scoring import MatrixScorer

if TYPE_CHECKING:
    from spark_gbdt.model.booster import Booster


class Scorer:
    def __init__(self, booster: "Booster", backend: Predictor, rounds: int | None = None) -> None:
        contents = self._contents = booster._contents
        self._backend, packed = backend, booster._packed
        self._trees = slice(None if rounds is None else rounds * contents.forest.trees_per_round)
        if contents.is_average and rounds:  # a forest's leaves are stored divided by the number of all its trees
            packed = replace(packed, values=packed.values * np.float32(booster.num_trees / rounds))
        self._matrices = MatrixScorer(packed, contents.width, backend)
        self._deriver = Deriver(contents.statistics, contents.schema.categories, backend.to_device)

    def margins(self, data: Any, offset: Any = None, offset_name: str = "<offset>") -> Array:
        """Shape (rows, outputs), float32, on the back end's device. `offset` is an array or a column's name."""
        contents, xp = self._contents, self._backend.xp
        offset = contents.offset if offset is None else offset
        parts = []
        for run, offsets in self._runs(data, offset if isinstance(offset, str) else None):
            margins = self._matrices.margins(self._deriver.widened(run.encode(contents.schema)), self._trees)
            parts.append(margins if offsets is None else self._shifted(margins, offset, offsets))
        parts = parts or [xp.empty((0, len(contents.forest.base_margins)), np.float32)]
        margins = parts[0] if len(parts) == 1 else xp.concatenate(parts)
        if offset is None or isinstance(offset, str):
            return margins
        return self._shifted(margins, offset_name, as_target("offset", offset, len(margins)))

    def responses(self, margins: Array) -> Array:
        return responses(self._contents.objective, self._contents.is_average, margins, self._backend)

    def _shifted(self, margins: Array, name: str, offsets: Target) -> Array:
        return normal_float32(
            normal_float32(margins) + self._backend.to_device(checked_offsets(name, offsets))[:, None]
        )

    def _runs(self, data: Any, offset: str | None) -> Iterator[tuple[Features, Target | None]]:
        names = [column.name for column in self._contents.schema.columns]
        reader = None if is_matrix(data) else open_table(data, names if offset is None else [*names, offset])
        if offset is not None and (reader is None or offset not in reader.schema.names):
            raise DataError(
                f"Scoring needs the offset, but the input has no column {offset!r}. "
                "Pass `offset` as an array or as a column's name."
            )
        if reader is None:
            yield from ((MatrixFeatures(run), None) for run in matrix_runs(data, bool(self._contents.statistics)))
            return
        for table in table_runs(reader):
            yield TableFeatures(table, names), None if offset is None else column_of(table, offset)
