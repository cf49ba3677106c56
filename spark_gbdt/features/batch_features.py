"""Finds the columns in each form that rows can have, and hands them to their encoders.

The forms are an Arrow table, a matrix and a single row. `device/` has those of a table that is on a GPU.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.columns import DeviceColumn
from spark_gbdt.errors import DataError, suggestion
from spark_gbdt.features.encoders import ENCODERS, describe_column, find_kind
from spark_gbdt.features.encoders.base import Encoder, InputColumn
from spark_gbdt.features.encoders.categorical import read_integers
from spark_gbdt.features.encoders.indexed import count_values, encode_values
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.single_rows import simplify_value
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.dictionaries import IndexedValues, index_values
from spark_gbdt.features.values.exact_numbers import NumberBlock, may_round
from spark_gbdt.features.values.inputs import CONVERSION_ERRORS, iterate_columns
from spark_gbdt.features.values.struct_fields import value_in_row
from spark_gbdt.features.values.text_values import check_text
from spark_gbdt.utils.arrays import Array, is_on_device, namespace, to_float32, to_host
from spark_gbdt.utils.sparse import SparseMatrix, stack_columns

# A feature's number, its values, and their row counts. A value may be listed several times, and its counts then add up.
CategoryCounts = tuple[int, pa.Array, np.ndarray]


class Features(Protocol):
    """The raw features of one batch of rows."""

    rows: int
    needs_no_copy: bool  # whether `encode` returns the user's memory, provided that there are no `exact_features`

    def describe_columns(self) -> list[InputColumn]:
        """Describe the columns that are not numeric by their type. `slots` is None if every array is null."""

    def find_strings(self) -> dict[str, pa.ChunkedArray]:
        """Return the columns of strings, and of dictionaries of strings."""

    def count_absent(self) -> int:
        """Return the number of zeros that sparse rows do not store."""

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]:
        """Count the non-null values of each `categorical` feature, in the rows of the mask `kept` or in all."""

    def locate(
        self, schema: FeatureSchema, features: Collection[int], as_integers: bool
    ) -> dict[int, tuple[DeviceColumn, int]]:
        """Return the column and the slot of those `features` that a GPU can count, as integers or as doubles."""

    def may_round(self) -> bool:
        """Return whether float32 may lack some of the numbers, as far as that shows without reading them all."""

    def read_numbers(
        self, schema: FeatureSchema, wanted: np.ndarray, rows: slice | np.ndarray, only_rounded: bool = False
    ) -> Iterator[NumberBlock]:
        """Yield blocks that hold the unrounded values of the numeric features in the mask `wanted`, and maybe others.

        If `rows` lists row numbers, the blocks are on the host. `only_rounded` leaves out what `may_round` rules out.
        """

    def encode(self, schema: FeatureSchema) -> Array:
        """Return a float32 (rows, features) matrix: a SparseMatrix, or a C- or Fortran-contiguous array."""


def column_of(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return the column with this name, or raise DataError if there is not exactly one."""
    found = table.schema.get_all_field_indices(name)
    if not found:
        raise DataError(f"The input has no column {name!r}.{suggestion(name, table.column_names)}")
    if len(found) > 1:
        raise DataError(f"The input has {len(found)} columns named {name!r}.")
    return table.column(found[0])


class TableFeatures:
    """The `Features` of an Arrow table, which are found by column name."""

    needs_no_copy = False

    def __init__(self, table: pa.Table, names: Sequence[str]) -> None:
        self.rows = table.num_rows
        self.columns = {name: column_of(table, name) for name in names}
        self._kinds = {name: find_kind(name, values.type) for name, values in self.columns.items()}

    @cached_property
    def sparse_columns(self) -> set[str]:
        """The columns that make this batch a sparse matrix."""
        return {name for name, kind in self._kinds.items() if ENCODERS[kind].is_sparse(self.columns[name])}

    def describe_columns(self) -> list[InputColumn]:
        return [
            describe_column(name, values)
            for name, values in self.columns.items()
            if self._kinds[name] != "numeric" or values.type == pa.null()
        ]

    def count_absent(self) -> int:
        return sum(ENCODERS[kind].count_absent(self.columns[name]) for name, kind in self._kinds.items())

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]:
        for index, features in groupby(sorted(categorical), schema.feature_names.find_column):
            encoder = schema.encoders[index]
            if indexed := self._index(encoder):
                rows = self._count_indices(indexed, kept)
                yield encoder.span.start, *count_values(encoder, indexed.values, rows)
                continue
            slots = [feature - encoder.span.start for feature in features]
            for slot, column in zip(slots, encoder.read_slots(self._read(encoder), slots), strict=True):
                values = columns.read_categories(encoder.column.feature_name(slot), column)
                counted = (values if kept is None else values.filter(kept)).drop_null().value_counts()
                distinct = check_text(encoder.column.name, counted.field("values"))
                yield encoder.span[slot], distinct, counted.field("counts").to_numpy()

    def locate(
        self, schema: FeatureSchema, features: Collection[int], as_integers: bool
    ) -> dict[int, tuple[DeviceColumn, int]]:
        return {}

    def may_round(self) -> bool:
        return any(map(may_round, self.columns.values()))

    def read_numbers(
        self, schema: FeatureSchema, wanted: np.ndarray, rows: slice | np.ndarray, only_rounded: bool = False
    ) -> Iterator[NumberBlock]:
        for encoder in schema.encoders:
            if encoder.column.name in self.columns and wanted[encoder.span.start : encoder.span.stop].any():
                values = self.columns[encoder.column.name]
                values = encoder.convert(values[rows] if isinstance(rows, slice) else columns.take_rows(values, rows))
                if (not only_rounded or may_round(values)) and (block := encoder.read_numbers(values)):
                    yield block

    def encode(self, schema: FeatureSchema) -> np.ndarray | SparseMatrix:
        if sparse := self.sparse_columns:
            return stack_columns([self._encode_sparse(each, each.column.name in sparse) for each in schema.encoders])
        matrix = np.empty((self.rows, len(schema.feature_names)), np.float32, "C" if len(schema.columns) == 1 else "F")
        for encoder in schema.encoders:
            self._encode_into(encoder, matrix[:, encoder.span.start : encoder.span.stop])
        return matrix

    def find_strings(self) -> dict[str, pa.ChunkedArray]:
        return {name: values for name, values in self.columns.items() if columns.holds_text(values.type)}

    def encode_column(self, encoder: Encoder) -> np.ndarray:
        """Return the features of one column as a dense, C-contiguous matrix."""
        matrix = np.empty((self.rows, len(encoder.span)), np.float32)
        self._encode_into(encoder, matrix)
        return matrix

    def _encode_into(self, encoder: Encoder, out: np.ndarray) -> None:
        if indexed := self._index(encoder):
            features = encode_values(encoder, indexed.values, self._count_indices(indexed, None))
            out[:, 0] = features.take(indexed.indices)
        else:
            encoder.encode_table(self._read(encoder), out)

    def _index(self, encoder: Encoder) -> IndexedValues | None:
        """Return the encoder's column in indexed form if it is a dictionary, and otherwise None."""
        name, values = encoder.column.name, self.columns[encoder.column.name]
        is_indexed = pa.types.is_dictionary(values.type) and encoder.column.slots is None and self.rows
        return index_values(name, values) if is_indexed else None

    def _count_indices(self, indexed: IndexedValues, kept: np.ndarray | None) -> np.ndarray:
        return np.bincount(indexed.indices if kept is None else indexed.indices[kept], minlength=len(indexed.values))

    def _encode_sparse(self, encoder: Encoder, is_sparse: bool) -> SparseMatrix:
        if is_sparse:
            return encoder.encode_sparse(self._read(encoder))
        return SparseMatrix.of_dense(self.encode_column(encoder))

    def _read(self, encoder: Encoder) -> pa.ChunkedArray:
        """Return the encoder's column, in a type that it has in the model."""
        return encoder.convert(self.columns[encoder.column.name])


class MatrixFeatures:
    """The `Features` of a NumPy, CuPy or sparse matrix, which are found by position. CuPy's stay on their device."""

    def __init__(self, matrix: Array, vector_columns: Sequence[InputColumn] = ()) -> None:
        """`vector_columns` are the input columns, if any, that have several of the matrix's columns as slots."""
        self._vector_columns = list(vector_columns)
        self.rows, self.is_on_device, self._matrix = len(matrix), is_on_device(matrix), matrix
        self._is_sparse = isinstance(matrix, SparseMatrix)
        self._is_contiguous = not self._is_sparse and (matrix.flags.c_contiguous or matrix.flags.f_contiguous)
        self.needs_no_copy: bool = self._is_contiguous and matrix.dtype == np.float32

    def describe_columns(self) -> list[InputColumn]:
        return self._vector_columns

    def find_strings(self) -> dict[str, pa.ChunkedArray]:
        return {}

    def count_absent(self) -> int:
        return self.rows * self._matrix.width - len(self._matrix.values) if self._is_sparse else 0

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]:
        xp, features = namespace(self._matrix), list(categorical)
        for feature, column in zip(features, iterate_columns(self._matrix, features), strict=False):
            values, is_counted = read_integers(schema.feature_names[feature], column)
            if kept is not None:
                is_counted = is_counted & (xp.asarray(kept) if self.is_on_device else to_host(kept))
            distinct, counts = xp.unique(values[is_counted], return_counts=True)
            yield feature, pa.array(to_host(distinct)), to_host(counts)

    def locate(
        self, schema: FeatureSchema, features: Collection[int], as_integers: bool
    ) -> dict[int, tuple[DeviceColumn, int]]:
        return {}

    def may_round(self) -> bool:
        dtype = (self._matrix.values if self._is_sparse else self._matrix).dtype
        return not np.can_cast(dtype, np.float32)

    def read_numbers(
        self, schema: FeatureSchema, wanted: np.ndarray, rows: slice | np.ndarray, only_rounded: bool = False
    ) -> Iterator[NumberBlock]:
        if isinstance(rows, slice):
            yield NumberBlock(0, self._matrix[rows])
        elif self._is_sparse:
            yield NumberBlock(0, self._matrix.take(rows))
        else:
            first, last = np.flatnonzero(wanted)[[0, -1]].tolist()
            yield NumberBlock(first, to_host(self._matrix[:, first : last + 1][namespace(self._matrix).asarray(rows)]))

    def check_width(self, schema: FeatureSchema) -> None:
        """Raise unless the matrix has a column for each of the model's features."""
        width = self._matrix.width if self._is_sparse else self._matrix.shape[1]
        if width != len(schema.feature_names):
            raise DataError(f"The matrix has {width} columns, but the model takes {len(schema.feature_names)}.")

    def encode(self, schema: FeatureSchema) -> Array:
        self.check_width(schema)
        exact = schema.exact_features
        replaced = (
            (feature, exact[feature].encode_matrix(feature - exact[feature].span.start, column))
            for feature, column in zip(exact, iterate_columns(self._matrix, list(exact)), strict=False)
        )
        if self._is_sparse:
            return self._matrix.rounded().with_columns(replaced)
        matrix = to_float32(self._matrix, copy=bool(exact) or not self._is_contiguous)
        for feature, column in replaced:
            matrix[:, feature] = column
        return matrix


def encode_row(row: Mapping[str, Any], schema: FeatureSchema) -> np.ndarray:
    """Return a dict row as a float32 matrix of shape (1, features), exactly as if it were in a table."""
    features: list[float] = []
    for encoder in schema.encoders:
        value = row[name] if (name := encoder.column.name) in row else value_in_row(row, name)
        features += encoder.encode_row(value) or _encode_with_arrow(encoder, value)
    return to_float32(np.array(features, np.float64, ndmin=2))


def _encode_with_arrow(encoder: Encoder, value: Any) -> list[float]:
    """Encode one value by way of a one-row Arrow table."""
    return list(read_row_value(encoder.column, value).encode_column(encoder)[0].tolist())


def read_row_value(column: InputColumn, value: Any) -> TableFeatures:
    """Return one value of a dict row as the features of a one-row table."""
    name, value = column.name, simplify_value(value, column)
    dtype = pa.timestamp("ns", value.tzinfo) if getattr(value, "nanosecond", 0) > 0 else None  # Arrow would drop them
    try:
        values = pa.array([value.toArray() if hasattr(value, "toArray") else value], dtype, from_pandas=True)
    except CONVERSION_ERRORS as error:
        raise DataError(f"The value of column {name!r} cannot be read: {error}") from None
    return TableFeatures(pa.table([values], [name]), [name])
