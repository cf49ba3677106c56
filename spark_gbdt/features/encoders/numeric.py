"""Encodes columns whose value is their feature: numbers, booleans, dates and timestamps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.features.borders import Borders
from spark_gbdt.features.encoders.base import Encoder, InputColumn
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.exact_numbers import ExactNumbers, NumberBlock
from spark_gbdt.utils.arrays import Array

_NUMBERS = {int, bool, np.float64, np.float32, np.int64, np.int32}


class NumericEncoder(Encoder):
    """Rounds a number to float32, or gives its rank if the feature has exact borders.

    An integer is rounded by way of float64, so that it rounds alike in every input.
    """

    accepted_types = "numbers, booleans"
    accepts = staticmethod(columns.is_number)

    @property
    def type_name(self) -> str:
        return self.column.time or "number"

    def read_numbers(self, values: pa.ChunkedArray) -> NumberBlock:
        return NumberBlock.of_numbers(self.span, ExactNumbers.of_column(self.column.name, values))

    def encode_table(self, values: pa.ChunkedArray, out: np.ndarray) -> None:
        if self.borders:
            out[:, 0] = self.borders[0].rank_column(self.column.name, values)
        elif values.num_chunks > 1 and columns.has_long_chunks(values):
            parts = np.split(out, np.cumsum([len(chunk) for chunk in values.chunks]))
            for chunk, part in zip(values.chunks, parts, strict=False):
                write_numbers(self.column.name, pa.chunked_array([chunk]), part)
        else:
            write_numbers(self.column.name, values, out)

    @staticmethod
    def is_cast(column: InputColumn) -> bool:
        return True

    def encode_matrix(self, slot: int, values: Array) -> Array:
        return self.borders[0].rank_array(self.column.name, values)

    def encode_row(self, value: Any) -> Sequence[float] | None:
        if self.borders:
            return None if (rank := self.borders[0].rank_one(value)) is None else (rank,)
        if type(value) is float:
            return (value,)
        if value is None:
            return (math.nan,)
        return (float(value),) if type(value) in _NUMBERS and abs(value) < 2**63 else None

    @property
    def export_type(self) -> type:
        return choose_number_type(self.borders.values())


class TemporalEncoder(NumericEncoder):
    """Encodes a date as days, and a timestamp as seconds, since 1970. Matrices and exports hold those numbers."""

    accepted_types = "dates, timestamps"

    @staticmethod
    def accepts(dtype: pa.DataType) -> bool:
        return columns.time_kind(dtype) is not None

    def encode_row(self, value: Any) -> None:
        return None

    def decode(self, values: pa.Array) -> pa.Array:
        if self.column.time == "date":
            return values.cast(pa.int32()).cast(pa.date32())
        dtype = pa.timestamp("us", None if self.column.clock == "wall" else "UTC")
        return pa.array(np.rint(values.to_numpy().astype(np.float64) * 1e6).astype(np.int64), dtype)


def choose_number_type(ranked: Iterable[Borders]) -> type:
    """Return the first of float32, float64 and int64 in which numbers can be compared with all these borders."""
    needs_integers = [borders.divides_doubles.any() for borders in ranked]
    return np.int64 if any(needs_integers) else np.float64 if needs_integers else np.float32


def write_numbers(name: str, values: pa.ChunkedArray, out: np.ndarray) -> None:
    """Round numbers or times to float32, and write them row by row into `out`, which has shape (rows, features)."""
    with np.errstate(over="ignore"):  # overflow gives infinity, which is a valid feature value
        out[:] = columns.read_numbers(name, values).reshape(out.shape)
