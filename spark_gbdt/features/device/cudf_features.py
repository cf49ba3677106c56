"""Encodes a table whose numeric features cuDF has decoded on the GPU, and whose other columns are Arrow's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.columns import DeviceColumn
from spark_gbdt.features.batch_features import CategoryCounts, TableFeatures
from spark_gbdt.features.device.uploaded_features import UploadedFeatures
from spark_gbdt.features.encoders.base import Encoder, InputColumn
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.values.exact_numbers import ExactNumbers, NumberBlock
from spark_gbdt.utils.arrays import Array, copy_into, namespace, to_host
from spark_gbdt.utils.sparse import mask_of


class CudfFeatures:
    """The `Features` of a table whose `device_columns` cuDF has already cast to float32 on the GPU.

    `values` has shape (slots, rows), and holds their slots in feature order. `host` has the other columns. `exact`
    is as in `DeviceFloats`: it has the unrounded values of the slots that the cast has changed.
    """

    needs_no_copy = False

    def __init__(
        self,
        values: Array,
        exact: Mapping[int, Array],
        device_columns: Sequence[InputColumn],
        host: TableFeatures,
        threads: int,
    ) -> None:
        self.rows: int = values.shape[1]
        self._values, self._exact, self.host, self._threads = values, exact, host, threads
        self._columns = {column.name: column for column in device_columns}

    def with_host(self, host: TableFeatures) -> "CudfFeatures":
        """Return the same features with another form of their other columns."""
        return CudfFeatures(self._values, self._exact, list(self._columns.values()), host, self._threads)

    def describe_columns(self) -> list[InputColumn]:
        return self.host.describe_columns() + [column for column in self._columns.values() if column.kind != "numeric"]

    def find_strings(self) -> dict[str, pa.ChunkedArray]:
        return self.host.find_strings()

    def count_absent(self) -> int:
        return 0

    def count_categories(
        self, schema: FeatureSchema, categorical: Collection[int], kept: Array | None
    ) -> Iterator[CategoryCounts]:
        return self.host.count_categories(schema, categorical, kept)

    def locate(
        self, schema: FeatureSchema, features: Collection[int], as_integers: bool
    ) -> dict[int, tuple[DeviceColumn, int]]:
        return self.host.locate(schema, features, as_integers)

    def may_round(self) -> bool:
        return bool(self._exact) or self.host.may_round()

    def read_numbers(
        self, schema: FeatureSchema, wanted: np.ndarray, rows: slice | np.ndarray, only_rounded: bool = False
    ) -> Iterator[NumberBlock]:
        yield from self.host.read_numbers(schema, wanted, rows, only_rounded)
        yield from self._read_device_numbers(schema, wanted, rows, only_rounded)

    def _read_device_numbers(
        self, schema: FeatureSchema, wanted: np.ndarray, rows: slice | np.ndarray, only_rounded: bool = False
    ) -> Iterator[NumberBlock]:
        xp, slot = namespace(self._values), 0
        features = [feature for column, span in schema.spans() if column.name in self._columns for feature in span]
        chosen = rows if isinstance(rows, slice) else xp.asarray(rows)
        while slot < len(features):
            source = self._exact.get(slot, None if only_rounded else self._values[slot : slot + 1])
            width = 1 if source is None else len(source)
            if source is not None and wanted[features[slot] : features[slot] + width].any():
                doubles, remainders = ExactNumbers.of_array(source.T[chosen])
                if source.dtype == np.int64:  # only the floats show which values are missing
                    floats = self._values[slot : slot + width].T[chosen]
                    doubles = xp.where(floats == floats, doubles, np.nan)
                parts = (doubles, remainders) if isinstance(rows, slice) else (to_host(doubles), to_host(remainders))
                yield NumberBlock(features[slot], *parts)
            slot += width

    def encode(self, schema: FeatureSchema) -> Array:
        # The cast happened before the schema was known, so the readers must leave categories on the host.
        assert not any(schema.find_column(feature).name in self._columns for feature in schema.categories)
        on_host = [encoder for encoder in schema.encoders if encoder.column.name not in self._columns]
        if not (on_host or schema.borders):
            return self._values.T
        xp = namespace(self._values)
        matrix, from_device = xp.empty((len(schema.feature_names), self.rows), np.float32), 0

        def encode(encoder: Encoder) -> np.ndarray | None:
            if not isinstance(self.host, UploadedFeatures):
                return np.ascontiguousarray(self.host.encode_column(encoder).T)
            self.host.write_column(encoder, matrix[encoder.span.start : encoder.span.stop])
            return None

        # One task for each column, since these batches are encoded one at a time.
        with ThreadPoolExecutor(self._threads) as pool:
            encoded = pool.map(encode, on_host)
            for column, span in schema.spans():
                target = matrix[span.start : span.stop]
                if column.name in self._columns:
                    xp.copyto(target, self._values[from_device : from_device + len(span)])
                    from_device += len(span)
                elif (features := next(encoded)) is not None:
                    copy_into(target, features)
        ranked = mask_of(list(schema.borders), len(matrix))
        for block in self._read_device_numbers(schema, ranked, slice(None)) if schema.borders else ():
            for feature, _, numbers in block.iterate_columns(ranked):
                matrix[feature] = schema.borders[feature].rank(numbers)
        return matrix.T
