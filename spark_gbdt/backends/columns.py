"""Arrow columns in a GPU's memory, and the kernels that a back end with such memory has for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.records import BOOLEANS, DECIMALS, FLOATS, SIGNED, TIMESTAMPS, UNSIGNED
from spark_gbdt.utils.arrays import Array

_DIGITS_OF_UNIT = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_MAX_SCALE = 38


class NumberType(NamedTuple):
    """How the kernels read the values of an Arrow type."""

    kind: int  # such as `FLOATS`
    bytes: int  # of one value; 0 for a boolean, which is a bit
    scale: int = 0  # the decimal digits of a decimal's fraction, or of a timestamp's second


def find_number_type(dtype: pa.DataType) -> NumberType | None:
    """Return how the kernels read this type, or None if they cannot."""
    if pa.types.is_boolean(dtype):
        return NumberType(BOOLEANS, 0)
    if pa.types.is_integer(dtype) or dtype == pa.date32():
        return NumberType(UNSIGNED if pa.types.is_unsigned_integer(dtype) else SIGNED, dtype.byte_width)
    if dtype in (pa.float32(), pa.float64()):
        return NumberType(FLOATS, dtype.byte_width)
    if pa.types.is_timestamp(dtype):
        return NumberType(TIMESTAMPS, 8, _DIGITS_OF_UNIT[dtype.unit])
    if pa.types.is_decimal(dtype) and dtype.byte_width <= 16 and 0 <= dtype.scale <= _MAX_SCALE:
        return NumberType(DECIMALS, dtype.byte_width, dtype.scale)
    return None


@dataclass(frozen=True)
class DeviceColumn:
    """Numbers on a GPU in Arrow's layout, `width` for each row. The arrays are uint8."""

    values: Array
    valid: Array | None  # a bit for each value; None if none is null
    type: NumberType
    rows: int
    width: int = 1


class CountedSlot(NamedTuple):
    """One feature's values in one batch, and how its rows count. The arrays are on the host."""

    column: DeviceColumn
    slot: int
    kept: np.ndarray | None = None  # a mask of the rows that count
    weights: np.ndarray | None = None  # int64


class ColumnKernels(Protocol):
    """Kernels that turn uploaded columns into float32 features. Any thread may call them.

    `out` is a contiguous float32 array on the device. Other arrays are on the host, unless a method says otherwise.
    """

    def free_bytes(self) -> int:
        """Return how many more bytes of the device's memory can be allocated."""

    def allocate(self, shape: tuple[int, ...], dtype: type) -> Array:
        """Return an array of zeros on the device."""

    def copy_in(self, target: Array, *sources: np.ndarray) -> None:
        """Copy the bytes of contiguous arrays, end to end, to the start of one on the device. They may then change."""

    def upload(self, array: np.ndarray) -> Array:
        """Return a copy of an array on the device."""

    def examine(self, columns: Sequence[DeviceColumn]) -> np.ndarray:
        """Return bool (columns, 2): whether float32 lacks any of a column's values, and whether a double may."""

    def write_numbers(self, column: DeviceColumn, out: Array) -> None:
        """Round the values to float32, with NaN for null. `out` has the shape (width, rows)."""

    def write_ranks(self, column: DeviceColumn, slot: int, borders: np.ndarray, below_zero: int, out: Array) -> None:
        """Write how many of the ascending doubles `borders` each value of a slot has reached, less `below_zero`."""

    def write_codes(self, column: DeviceColumn, table: np.ndarray, out: Array) -> None:
        """Write each integer's position in the ascending int64 `table`, or its length if it is not there.

        The table is uploaded once, and stays on the device until `forget_tables` is called.
        """

    def forget_tables(self) -> None:
        """Free the tables of `write_codes`."""

    def write_entries(self, indices: Array, entries: np.ndarray, out: Array) -> None:
        """Write the float32 entry at each of `indices`, which are int32 on the device."""

    def count_indices(self, indices: Array, count: int, kept: np.ndarray | None) -> np.ndarray:
        """Return how often each number below `count` is among the kept `indices`, which are int32 on the device."""

    def read_doubles(self, columns: Sequence[DeviceColumn], rows: np.ndarray) -> list[np.ndarray]:
        """Return for each column the nearest doubles of the rows with these numbers, as (rows, width)."""

    def count_distinct(self, parts: Sequence[CountedSlot], as_integers: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending distinct values of all parts, as int64 or as doubles, and their rows or weights.

        Missing values are left out. Either all parts have weights, or none has. It needs 32 bytes for each row.
        """


@runtime_checkable
class TakesColumns(Protocol):
    """A back end that encodes Arrow columns in its own memory."""

    columns: ColumnKernels
