"""Encodes and counts a table's features on the GPU, from the columns that have been uploaded.

The table on the host remains the reference. It serves whatever the kernels do not, such as a conversion between time
zones or a lookup among hashed values, and it raises every error.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.columns import DeviceColumn, NumberType
from spark_gbdt.backends.records import BOOLEANS, FLOATS, SIGNED, UNSIGNED
from spark_gbdt.features.batch_features import TableFeatures
from spark_gbdt.features.device.upload import UploadedColumns
from spark_gbdt.features.encoders import CategoricalEncoder, NumericEncoder, TemporalEncoder, VectorEncoder
from spark_gbdt.features.encoders.base import Encoder
from spark_gbdt.features.encoders.indexed import encode_values
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.values.dictionaries import IndexedValues
from spark_gbdt.features.values.exact_numbers import NumberBlock, may_round
from spark_gbdt.utils.arrays import Array

_FLOAT32 = NumberType(FLOATS, 4)
_HAVE_KERNELS = (NumericEncoder, TemporalEncoder, CategoricalEncoder, VectorEncoder)


class UploadedFeatures(TableFeatures):
    """The `Features` of an Arrow table whose columns are also on the GPU. Any thread may use them."""

    def __init__(self, table: pa.Table, names: Sequence[str], uploaded: UploadedColumns) -> None:
        super().__init__(table, names)
        self._uploaded, self._kernels = uploaded, uploaded.kernels

    def may_round(self) -> bool:
        numbers = self._uploaded.numbers
        return bool(self._uploaded.rounded) or any(
            may_round(v) for name, v in self.columns.items() if name not in numbers
        )

    def locate(
        self, schema: FeatureSchema, features: Collection[int], as_integers: bool
    ) -> dict[int, tuple[DeviceColumn, int]]:
        located: dict[int, tuple[DeviceColumn, int]] = {}
        for index, group in groupby(sorted(features), schema.feature_names.find_column):
            encoder = schema.encoders[index]
            if column := self._find_integers(encoder) if as_integers else self._find_doubles(encoder):
                located |= {feature: (column, feature - encoder.span.start) for feature in group}
        return located

    def read_numbers(
        self, schema: FeatureSchema, wanted: np.ndarray, rows: slice | np.ndarray, only_rounded: bool = False
    ) -> Iterator[NumberBlock]:
        on_host, on_device = wanted.copy(), {}
        for encoder in schema.encoders if only_rounded or not isinstance(rows, slice) else ():
            span = slice(encoder.span.start, encoder.span.stop)
            if not (wanted[span].any() and (column := self._find_doubles(encoder))):
                continue
            if only_rounded and encoder.column.name not in self._uploaded.rounded:
                on_host[span] = False
            elif not isinstance(rows, slice):  # the host would first have to join the column's chunks
                on_host[span], on_device[span.start] = False, column
        if on_device and not isinstance(rows, slice):
            yield from map(NumberBlock, on_device, self._kernels.read_doubles(list(on_device.values()), rows))
        yield from super().read_numbers(schema, on_host, rows, only_rounded)

    def encode(self, schema: FeatureSchema) -> Array:
        matrix = self._kernels.allocate((len(schema.feature_names), self.rows), np.float32)
        for encoder in schema.encoders:
            self.write_column(encoder, matrix[encoder.span.start : encoder.span.stop])
        return matrix.T

    def write_column(self, encoder: Encoder, out: Array) -> None:
        """Write the features of one column into `out`, which is on the GPU and has the shape (features, rows)."""
        kernels = self._kernels
        if indexed := self._index(encoder):
            entries = encode_values(encoder, indexed.values, self._count_indices(indexed, None))
            kernels.write_entries(indexed.indices, entries, out)
        elif not (self._write_codes(encoder, out) if encoder.tables else self._write_numbers(encoder, out)):
            encoded = kernels.upload(self.encode_column(encoder).reshape(-1).view(np.uint8))
            kernels.write_numbers(DeviceColumn(encoded, None, _FLOAT32, self.rows, len(out)), out)

    def _write_codes(self, encoder: Encoder, out: Array) -> bool:
        """Write a categorical column's codes if the kernels can, and return whether they could."""
        if type(encoder) is not CategoricalEncoder or not (column := self._find_integers(encoder)):
            return False
        table = encoder.tables[0]
        if table.is_text or table.hashed:
            return False
        self._kernels.write_codes(column, table.values.to_numpy(), out)
        return True

    def _write_numbers(self, encoder: Encoder, out: Array) -> bool:
        """Write a column's rounded numbers and ranks if the kernels can, and return whether they could."""
        column = self._find_doubles(encoder) if encoder.borders else self._find_numbers(encoder)
        if not column:
            return False
        # The host checks that such values have the digits that the borders need.
        if any(column.type == _FLOAT32 or borders.divides_doubles.any() for borders in encoder.borders.values()):
            return False
        self._kernels.write_numbers(column, out)
        for slot, borders in encoder.borders.items():
            self._kernels.write_ranks(column, slot, borders.doubles, borders.below_zero, out[slot])
        return True

    def _find_numbers(self, encoder: Encoder) -> DeviceColumn | None:
        """Return the encoder's column on the GPU, if it is there and the model takes its values as they are."""
        column = self._uploaded.numbers.get(name := encoder.column.name)
        return (
            column if column and type(encoder) in _HAVE_KERNELS and self._read(encoder) is self.columns[name] else None
        )

    def _find_doubles(self, encoder: Encoder) -> DeviceColumn | None:
        """Likewise, if doubles hold all its digits."""
        return None if encoder.column.name in self._uploaded.has_remainders else self._find_numbers(encoder)

    def _find_integers(self, encoder: Encoder) -> DeviceColumn | None:
        """Likewise, if its type is one of whole numbers."""
        column = self._find_numbers(encoder)
        return column if column and column.type.kind in (SIGNED, UNSIGNED, BOOLEANS) else None

    def _index(self, encoder: Encoder) -> IndexedValues | None:
        return self._uploaded.indexed.get(encoder.column.name) if encoder.column.slots is None else None

    def _count_indices(self, indexed: IndexedValues, kept: np.ndarray | None) -> np.ndarray:
        if kept is None and indexed.rows is not None:
            return indexed.rows
        return self._kernels.count_indices(indexed.indices, len(indexed.values), kept)
