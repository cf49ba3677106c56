"""Copies the feature columns of one Arrow table to the GPU, on several threads.

Numbers and times go as they are, and strings and dictionaries as indices into their values, which stay on the host.
"""

from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.columns import ColumnKernels, DeviceColumn, NumberType, find_number_type
from spark_gbdt.backends.records import SIGNED
from spark_gbdt.features.values import columns, vectors
from spark_gbdt.features.values.dictionaries import IndexedValues, index_values
from spark_gbdt.utils.arrays import Array

_TASK_BYTES = 32 << 20
_ALIGNMENT = 256
_INDICES = NumberType(SIGNED, 4)


@dataclass(frozen=True)
class UploadedColumns:
    """The columns of one table that are on the GPU, by name. The table itself stays on the host."""

    kernels: ColumnKernels
    numbers: dict[str, DeviceColumn]
    indexed: dict[str, IndexedValues]
    rounded: set[str]  # those of `numbers` that have a value which float32 lacks
    has_remainders: set[str]  # those that may have a value which even a double lacks
    nbytes: int


@dataclass(frozen=True)
class _Layout:
    """The form and the sizes of one column on the GPU."""

    type: NumberType
    rows: int
    width: int = 1
    has_nulls: bool = False
    is_indexed: bool = False

    def count_bytes(self, rows: int) -> tuple[int, int]:
        """Return the bytes that this many rows take for their values, and for their bits of validity."""
        bits = -(-rows * self.width // 8)
        return rows * self.width * self.type.bytes or bits, bits * self.has_nulls

    @property
    def padded_bytes(self) -> list[int]:
        """The bytes that are set aside for the values and for the bits."""
        return [-(-size // _ALIGNMENT) * _ALIGNMENT for size in self.count_bytes(self.rows)]


class Upload:
    """The upload of a table's columns. It leaves out those of a type that the kernels cannot read."""

    def __init__(self, table: Mapping[str, pa.ChunkedArray], categorical: Collection[str]) -> None:
        """Plan the upload. `categorical` names the columns that are declared so."""
        layouts = {name: _lay_out(name, values, name in categorical) for name, values in table.items()}
        self._layouts = {name: layout for name, layout in layouts.items() if layout}
        self._table = table
        self.nbytes = sum(sum(layout.padded_bytes) for layout in self._layouts.values())
        # The size of the float32 matrix that will replace the columns.
        self.encoded_bytes = sum(4 * len(table[name]) * (item.width if item else 1) for name, item in layouts.items())

    def start(self, kernels: ColumnKernels, pool: ThreadPoolExecutor) -> "Future[UploadedColumns]":
        """Allocate the memory, and give all further work to the threads of `pool`."""
        self._kernels, memory, used = kernels, kernels.allocate((self.nbytes,), np.uint8), 0
        self._numbers: dict[str, DeviceColumn] = {}
        self._indexed: dict[str, Future[IndexedValues]] = {}
        self._copies: list[Future[None]] = []
        for name, layout in sorted(self._layouts.items(), key=lambda item: not item[1].is_indexed):  # they take longest
            value_bytes, valid_bytes = layout.padded_bytes
            values, valid = memory[used : used + value_bytes], memory[used + value_bytes :][:valid_bytes]
            used += value_bytes + valid_bytes
            if layout.is_indexed:
                self._indexed[name] = pool.submit(self._copy_indices, name, values.view(np.int32)[: layout.rows])
                continue
            self._numbers[name] = DeviceColumn(
                values, valid if valid_bytes else None, layout.type, layout.rows, layout.width
            )
            step = 8 * max(_TASK_BYTES // layout.count_bytes(8)[0], 1)  # so that each task starts at a byte of the bits
            self._copies += [pool.submit(self._copy_rows, name, first, step) for first in range(0, layout.rows, step)]
        return pool.submit(self._finish)  # a pool starts its tasks in order, so this waits only for running ones

    def _finish(self) -> UploadedColumns:
        indexed = {name: future.result() for name, future in self._indexed.items()}
        for future in self._copies:
            future.result()
        findings = self._kernels.examine(list(self._numbers.values()))
        rounded, has_remainders = (
            {name for name, is_found in zip(self._numbers, found, strict=True) if is_found} for found in findings.T
        )
        return UploadedColumns(self._kernels, self._numbers, indexed, rounded, has_remainders, self.nbytes)

    def _copy_indices(self, name: str, target: Array) -> IndexedValues:
        indexed = index_values(name, self._table[name])
        self._kernels.copy_in(target, indexed.indices)
        return IndexedValues(indexed.values, target, self._kernels.count_indices(target, len(indexed.values), None))

    def _copy_rows(self, name: str, first: int, count: int) -> None:
        layout, column, rows = self._layouts[name], self._numbers[name], self._table[name].slice(first, count)
        flat = columns.flatten_slots(name, rows, layout.width) if columns.has_slots(rows.type) else rows
        (value_start, valid_start), (_, valid_bytes) = map(layout.count_bytes, (first, len(rows)))
        if size := layout.type.bytes:
            chunks = filter(len, flat.chunks) if columns.has_long_chunks(flat) else [flat.combine_chunks()]
            values = [
                np.frombuffer(part.buffers()[1], np.uint8, size * len(part), size * part.offset) for part in chunks
            ]
        else:
            values = [_join_bits(flat)]
        self._kernels.copy_in(column.values[value_start:], *values)
        if column.valid is not None:
            bits = _join_bits(flat.is_valid()) if flat.null_count else np.full(valid_bytes, 255, np.uint8)
            self._kernels.copy_in(column.valid[valid_start:], bits)


def _join_bits(flags: pa.ChunkedArray) -> np.ndarray:
    """Return the bits of a boolean column as bytes. Joining chunks also moves the first bit to the start of a byte."""
    return np.frombuffer(pa.concat_arrays(flags.chunks).buffers()[1], np.uint8, -(-len(flags) // 8))


def _lay_out(name: str, values: pa.ChunkedArray, is_categorical: bool) -> _Layout | None:
    """Return a column's layout, or None if it stays on the host."""
    dtype, rows = values.type, len(values)
    if columns.has_slots(dtype):
        number_type = find_number_type(pa.float64() if vectors.is_vector(dtype) else dtype.value_type)
        width = columns.count_slots(name, values)
        return _Layout(number_type, rows, width, has_nulls=True) if number_type and width else None
    has_float_categories = is_categorical and dtype in (pa.float32(), pa.float64())
    if pa.types.is_dictionary(dtype) or columns.is_text(dtype) or has_float_categories:
        return _Layout(_INDICES, rows, is_indexed=True)
    number_type = find_number_type(dtype)
    return _Layout(number_type, rows, has_nulls=values.null_count > 0) if number_type else None
