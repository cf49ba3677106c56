"""Encodes a column of categories, which are strings, integers or dates, as their codes in a `CategoryTable`."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders.base import Encoder
from spark_gbdt.features.encoders.whole_numbers import WholeNumbers
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.pandas_frames import INTERVAL, WHOLE_END
from spark_gbdt.utils.arrays import Array, is_on_device, namespace

_INTEGERS = {int, np.int64, np.int32}


class CategoricalEncoder(Encoder):
    """Looks up the values of a string or dictionary column, or of one that is declared categorical."""

    accepted_types = "strings"

    @property
    def type_name(self) -> str:
        return self.column.time or ("string" if self.tables[0].is_text else "integer")

    @staticmethod
    def accepts(dtype: pa.DataType) -> bool:
        if not pa.types.is_dictionary(dtype):
            return columns.is_text(dtype)
        values = dtype.value_type
        return columns.is_text(values) or columns.is_number(values) or bool(columns.time_kind(values))

    def read_slots(self, values: pa.ChunkedArray, slots: list[int]) -> Iterator[pa.ChunkedArray]:
        is_continued = self.tables and columns.holds_text(values.type)
        yield self._whole_numbers.respell(columns.decode(values)) if is_continued else values

    def encode_table(self, values: pa.ChunkedArray, out: np.ndarray) -> None:
        if self.holds_intervals and columns.holds_text(values.type):
            values = pc.replace_substring_regex(columns.decode(values), WHOLE_END, r"\1")
        out[:, 0] = encode_categories(self.column.name, values, self.tables[0])
        if columns.holds_text(values.type):
            self._whole_numbers.look_up(values, out[:, 0])

    def encode_matrix(self, slot: int, values: Array) -> Array:
        return encode_integers(self.column.name, values, self.tables[0])

    def encode_row(self, value: Any) -> Sequence[float] | None:
        table = self.tables[0]
        if self.column.time or self.holds_intervals:
            return None
        if value is None or (type(value) is float and value != value):
            return (math.nan,)
        if not table.is_text:
            return (table.look_up_one(int(value)),) if type(value) in _INTEGERS and abs(value) < 2**63 else None
        if type(value) is not str:
            return None
        code = table.look_up_one(value.encode(errors="surrogatepass"))
        return (code if code < len(table) else self._whole_numbers.look_up_one(value),)

    @cached_property
    def _whole_numbers(self) -> WholeNumbers:
        return WholeNumbers(self.tables[0])

    @cached_property
    def holds_intervals(self) -> bool:
        """Whether the categories are those of `pd.cut`, which pandas writes both as (0, 1] and as (0.0, 1.0]."""
        table = self.tables[0]
        if not (table.is_text and table.is_screened and len(table.values)):
            return False
        if not re.fullmatch(INTERVAL, table.values[0].as_py()):
            return False
        return not pc.match_substring_regex(table.values, WHOLE_END).true_count

    def decode(self, values: pa.Array) -> pa.Array:
        return values.cast(pa.int32()).cast(pa.date32()) if self.column.time else values

    @property
    def export_type(self) -> type:
        return object if self.tables[0].is_text else np.int64


def encode_categories(name: str, column: pa.ChunkedArray, table: CategoryTable) -> np.ndarray:
    """Return the codes of one feature's values in an Arrow table, with NaN for null."""
    values = columns.read_categories(name, column)
    if not len(table) or values.null_count == len(values):
        return np.where(values.is_null().to_numpy(), np.nan, 0)
    if values.type != table.values.type:
        expected = "strings" if table.is_text else "integers"
        raise DataError(f"Column {name!r} has type {column.type}, but its categories are {expected}.")
    return table.look_up(values)


def encode_integers(name: str, column: Array, table: CategoryTable) -> Array:
    """Return the codes of one column of a NumPy or CuPy matrix, on its device, with NaN for missing values."""
    if len(table) and table.is_text:
        raise DataError(f"Feature {name!r} has string categories, which a matrix cannot hold. Pass a table.")
    xp, (values, is_present) = namespace(column), read_integers(name, column)
    if not len(table):
        codes = xp.zeros(len(values))
    else:
        codes = table.look_up_on_device(values) if is_on_device(values) else table.look_up(pa.chunked_array([values]))
    return xp.where(is_present, codes, np.nan)


def read_integers(name: str, column: Array) -> tuple[Array, Array]:
    """Return a categorical column of a matrix as int64, and a mask of the values that are not missing."""
    xp, is_present = namespace(column), column == column
    if column.dtype.kind == "f":  # hashed ids of type uint64 keep their 64 bits
        columns.check_integers(name, column.astype(np.float64), 8 * column.dtype.itemsize)
    return xp.where(is_present, column, 0).astype(np.int64), is_present
