"""Adds the features of formulas to encoded rows, and reads the exact timestamps that some of them need."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from spark_gbdt.features.batch_features import Features
from spark_gbdt.features.formulas.computing import ArrayCalculator, RowCalculator
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.utils.arrays import Array, namespace, to_host
from spark_gbdt.utils.sparse import SparseMatrix, mask_of

Seconds = Mapping[int, np.ndarray]  # by feature, a timestamp's float64 seconds since 1970, on the host


def read_seconds(batch: Features, schema: FeatureSchema, timestamps: Sequence[int]) -> Seconds:
    """Return the seconds of these timestamp features, with NaN for null. Their encoded values lack the digits."""
    if not timestamps:
        return {}
    wanted, seconds = mask_of(timestamps, len(schema.feature_names)), {}
    for block in batch.read_numbers(schema, wanted, slice(None)):
        for feature, rows, numbers in block.iterate_columns(wanted):
            doubles, seconds[feature] = to_host(numbers.doubles), np.zeros(batch.rows)
            # Row keys hash these bits, so NaN and 0 get one form each.
            seconds[feature][slice(None) if rows is None else rows] = np.where(
                doubles == doubles, doubles + 0.0, np.nan
            )
    return seconds


class FormulaEncoder:
    """Computes the formulas' features, on the device that `to_device` copies to. Sparse rows stay on the host."""

    def __init__(self, formulas: Sequence[Formula], schema: FeatureSchema, to_device: Callable[[Array], Array]) -> None:
        self._formulas, self._first, self._to_device = formulas, len(schema.feature_names), to_device

    def transform(self, matrix: Array, seconds: Seconds) -> Array:
        """Return `matrix` with the formulas' features after those of the schema."""
        if not self._formulas:
            return matrix
        matrix = matrix if isinstance(matrix, SparseMatrix) else self._to_device(matrix)
        if isinstance(matrix, np.ndarray) and len(matrix) == 1:
            row = matrix[0].tolist()
            row[self._first : self._first] = map(RowCalculator(row.copy(), seconds).compute, self._formulas)
            return np.array([row], np.float32)
        return insert_features(matrix, self._first, self.compute(matrix, seconds))

    def compute(self, matrix: Array, seconds: Seconds) -> Array:
        """Return float32 of shape (formulas, rows). A dense matrix must be on the device."""
        if isinstance(matrix, SparseMatrix):
            return np.stack(list(map(ArrayCalculator(matrix, seconds).compute_feature, self._formulas)))
        calculator = ArrayCalculator(matrix, {feature: self._to_device(part) for feature, part in seconds.items()})
        return namespace(matrix).stack(list(map(calculator.compute_feature, self._on_device)))

    @cached_property
    def _on_device(self) -> list[Formula]:
        return [formula.with_tables(lambda part: self._to_device(part.table)) for formula in self._formulas]


def insert_features(matrix: Array, first: int, columns: Array) -> Array:
    """Return a matrix whose features from `first` on are `columns`, of shape (features, rows), and then its others."""
    if isinstance(matrix, SparseMatrix):
        rows, features, values = matrix.entries()
        new_rows, new_features, new_values = SparseMatrix.of_dense(columns.T).entries()
        moved = features + len(columns) * (features >= first)
        parts = [(rows, moved, values), (new_rows, new_features + first, new_values)]
        return SparseMatrix.of_entries((len(matrix), matrix.width + len(columns)), parts)
    xp = namespace(matrix)
    parts = [matrix.T[:first], columns] + [matrix.T[first:]] * (first < matrix.shape[1])
    return xp.concatenate(parts, out=xp.empty((matrix.shape[1] + len(columns), len(matrix)), np.float32)).T
