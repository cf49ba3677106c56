"""Sends single-valued columns of one type to Python as one array, which the JVM writes to Arrow far faster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, functions, types

from spark_gbdt.spark.columns import for_arrow

_PACKED_TYPES = (types.NumericType, types.BooleanType, types.DateType, types.TimestampType, types.TimestampNTZType)


@dataclass(frozen=True)
class Packing:
    """Spark measures every Arrow column again after each row, so few columns are cheaper. No value is converted."""

    groups: list[list[int]]  # the positions of the columns that travel together

    @classmethod
    def of(cls, fields: Sequence[types.StructField]) -> "Packing":
        groups: dict[types.DataType | int, list[int]] = {}
        for position, field in enumerate(fields):
            key = field.dataType if isinstance(field.dataType, _PACKED_TYPES) else position
            groups.setdefault(key, []).append(position)
        return cls(list(groups.values()))

    def pack(self, fields: Sequence[types.StructField]) -> Column:
        groups = [[for_arrow(fields[position]) for position in group] for group in self.groups]
        packed = [functions.array(group) if len(group) > 1 else group[0] for group in groups]
        return functions.struct([column.alias(f"group_{index}") for index, column in enumerate(packed)])

    def unpack(self, packed: pa.StructArray) -> list[pa.Array]:
        """The columns in their first order, each contiguous."""
        rows = len(packed)
        columns: dict[int, pa.Array] = {}
        for group, array in zip(self.groups, packed.flatten(), strict=True):
            if len(group) > 1:
                array = array.flatten().take((np.arange(len(group))[:, None] + len(group) * np.arange(rows)).ravel())
            columns |= {position: array.slice(index * rows, rows) for index, position in enumerate(group)}
        return [columns[position] for position in range(len(columns))]
