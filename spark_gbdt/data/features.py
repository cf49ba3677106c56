"""A run of rows' features, from a table or a matrix, and their encoding as one float32 matrix."""

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.arrays import Array, namespace, to_host
from spark_gbdt.data import columns
from spark_gbdt.data.schema import FeatureSchema, InputColumn
from spark_gbdt.data.sources import is_sparse
from spark_gbdt.errors import DataError, suggestion

CategoryCounts = tuple[int, pa.Array, np.ndarray]  # a feature's number, its distinct values, and their rows


class Features(Protocol):
    rows: int

    @property
    def needs_no_copy(self) -> bool:
        """Whether `encode` returns the user's own memory, given no categories."""

    def slot_counts(self) -> dict[str, int | None]:
        """By array or Vector column: its length, or None if every row is null."""

    def categorical_by_type(self) -> list[str]: ...

    def time_kinds(self) -> dict[str, str]: ...

    def absent_values(self) -> int:
        """The zeros that sparse rows leave out."""

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]: ...

    def encode(self, schema: FeatureSchema) -> Array:
        """Float32 of shape (rows, features), contiguous by row or by column. Missing and unknown values are NaN."""


def column_of(table: pa.Table, name: str) -> pa.ChunkedArray:
    found = table.schema.get_all_field_indices(name)
    if not found:
        raise DataError(f"The input has no column {name!r}.{suggestion(name, table.column_names)}")
    if len(found) > 1:
        raise DataError(f"The input has {len(found)} columns named {name!r}.")
    return table.column(found[0])


class TableFeatures:
    """Features that are found by column name."""

    needs_no_copy = False

    def __init__(self, table: pa.Table, names: Sequence[str]) -> None:
        self.rows = table.num_rows
        self._columns = {name: column_of(table, name) for name in names}
        for name, column in self._columns.items():
            columns.check_feature_type(name, column.type)

    def slot_counts(self) -> dict[str, int | None]:
        return {
            name: columns.slot_count(name, column)
            for name, column in self._columns.items()
            if columns.has_slots(column.type)
        }

    def categorical_by_type(self) -> list[str]:
        return [name for name, column in self._columns.items() if columns.is_categorical(column.type)]

    def time_kinds(self) -> dict[str, str]:
        return {name: kind for name, column in self._columns.items() if (kind := columns.time_kind(column.type))}

    def absent_values(self) -> int:
        return 0

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]:
        for column, span in schema.spans():
            chosen = [feature for feature in span if feature in categorical]
            flat = self._flat(column) if chosen else None
            for feature in chosen:
                values = columns.categories(schema.feature_names[feature], _every(flat, span, feature))
                counted = (values if kept is None else values.filter(kept)).drop_null().value_counts()
                yield (
                    feature,
                    columns.check_text(column.name, counted.field("values")),
                    counted.field("counts").to_numpy(),
                )

    def encode(self, schema: FeatureSchema) -> np.ndarray:
        """Shape (rows, features), contiguous by row or by column. Missing and unknown values are NaN."""
        shape = (self.rows, len(schema.feature_names))
        matrix = np.empty(shape, np.float32, "C" if len(schema.columns) == 1 else "F")
        for column, span in schema.spans():
            flat = self._flat(column)
            coded = [feature for feature in span if feature in schema.categories]
            if len(coded) < len(span):
                with np.errstate(over="ignore"):  # beyond float32 is infinite, which is a value like any other
                    matrix[:, span.start : span.stop] = columns.numbers(column.name, flat).reshape(-1, len(span))
            for feature in coded:
                name = schema.feature_names[feature]
                matrix[:, feature] = _codes(name, _every(flat, span, feature), schema.categories[feature])
        return matrix

    def _flat(self, expected: InputColumn) -> pa.ChunkedArray:
        name, slots, column = expected.name, expected.slots, self._columns[expected.name]
        if columns.time_kind(column.type) != expected.time and not pa.types.is_null(column.type):
            trained_on = f"{expected.time}s" if expected.time else "numbers or strings"
            raise DataError(f"Column {name!r} has type {column.type}, but the model was trained on {trained_on} there.")
        if columns.has_slots(column.type) != (slots is not None):
            shape = "single values" if slots is None else f"arrays of {slots} values"
            raise DataError(f"Column {name!r} has type {column.type}, but the model takes {shape} there.")
        if slots is None:
            return column
        found = columns.slot_count(name, column)
        if found not in (None, slots):
            raise DataError(f"Column {name!r} has {found} values in a row, but the model takes {slots}.")
        return columns.flat_slots(column, slots)


class MatrixFeatures:
    """Features that are found by position, in a NumPy, SciPy or CuPy matrix. A CuPy matrix stays on its device."""

    def __init__(self, matrix: Array) -> None:
        self.rows: int = matrix.shape[0]
        self._matrix = matrix
        self._xp = namespace(matrix)

    def slot_counts(self) -> dict[str, int | None]:
        return {}

    def categorical_by_type(self) -> list[str]:
        return []

    def time_kinds(self) -> dict[str, str]:
        return {}

    def absent_values(self) -> int:
        return 0

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]:
        for feature in categorical:
            values, present = self._integers(schema, feature)
            chosen = present if kept is None else present & self._xp.asarray(kept)
            distinct, counts = self._xp.unique(values[chosen], return_counts=True)
            yield feature, pa.array(to_host(distinct)), to_host(counts)

    def encode(self, schema: FeatureSchema) -> Array:
        """As `TableFeatures.encode`. A contiguous float32 matrix without categories is not copied."""
        xp, matrix = self._xp, _dense(self._matrix)
        if matrix.shape[1] != len(schema.feature_names):
            raise DataError(
                f"The matrix has {matrix.shape[1]} columns, but the model takes {len(schema.feature_names)}."
            )
        if matrix.dtype.kind != "f" or matrix.dtype.itemsize > 8:
            matrix = matrix.astype(np.float64)
        with np.errstate(over="ignore"):
            matrix = matrix.astype(np.float32, order="K", copy=bool(schema.categories) or not _is_contiguous(matrix))
        for feature, table in schema.categories.items():
            if not len(table):
                matrix[:, feature] = np.nan
                continue
            if columns.is_text(table.type):
                name = schema.feature_names[feature]
                raise DataError(f"Feature {name!r} has string categories, which a matrix cannot hold. Pass a table.")
            values, present = self._integers(schema, feature)
            known = xp.asarray(table.to_numpy())
            codes = xp.minimum(xp.searchsorted(known, values), len(known) - 1)
            matrix[:, feature] = xp.where(present & (known[codes] == values), codes, np.nan)
        return matrix

    @property
    def needs_no_copy(self) -> bool:
        """Whether `encode` returns the matrix itself, given no categories."""
        matrix = self._matrix
        return not is_sparse(matrix) and matrix.dtype == np.float32 and _is_contiguous(matrix)

    def _integers(self, schema: FeatureSchema, feature: int) -> tuple[Array, Array]:
        """One column as int64, and where it is not missing."""
        xp, values = self._xp, _dense(self._matrix[:, feature : feature + 1])[:, 0]
        present = values == values
        if values.dtype.kind in "fu":
            wide = values.astype(np.float64)
            offenders = wide[(xp.floor(wide) < wide) | (xp.abs(wide) >= 2.0**63)]
            columns.check_whole(schema.feature_names[feature], to_host(offenders[:1]))
        return xp.where(present, values, 0).astype(np.int64), present


def _dense(matrix: Array) -> Array:
    return matrix.toarray() if is_sparse(matrix) else matrix


def _is_contiguous(matrix: Array) -> bool:
    return bool(matrix.flags.c_contiguous or matrix.flags.f_contiguous)


def _every(flat: pa.ChunkedArray, span: range, feature: int) -> pa.ChunkedArray:
    """One feature's values out of a column's flattened slots."""
    return flat if len(span) == 1 else flat.take(np.arange(feature - span.start, len(flat), len(span)))


def _codes(name: str, column: pa.ChunkedArray, table: pa.Array) -> np.ndarray:
    values = columns.categories(name, column)
    if not len(table) or values.null_count == len(values):
        return np.full(len(values), np.nan)
    if values.type != table.type:
        expected = "strings" if columns.is_text(table.type) else "integers"
        raise DataError(f"Column {name!r} has type {column.type}, but its categories are {expected}.")
    return pc.index_in(values, value_set=table).to_numpy()
