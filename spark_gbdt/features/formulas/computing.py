"""Computes formulas by one set of steps for arrays, for single rows and for an ONNX graph. Formula.java is its twin.

Each step is one correctly rounded operation on doubles, and each formula's result is then rounded to float32. So all
ways to score give the same bits.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spark_gbdt.features.formulas.formula import INPUTS, OPERATORS, REFERENCES, Formula
from spark_gbdt.features.values.inputs import iterate_columns
from spark_gbdt.utils.arrays import Array, flush_subnormals, namespace

SECONDS_PER_DAY = 86_400.0
MIN_NORMAL = float(np.finfo(np.float32).tiny)

Doubles = Any  # a value for each row, which takes +, -, * and / with its like and with floats


class Calculator(ABC):
    """Computes formulas for some rows. A subclass has the rows, and the steps that are not plain arithmetic."""

    def compute(self, formula: Formula) -> Doubles:
        """Return the formula's values. They are missing where an operand is, or where a divisor is 0."""
        operation, feature = formula.operation, formula.feature
        if feature is not None and operation in REFERENCES:
            return self.look_up(formula.table, feature)
        if feature is not None and operation in INPUTS:
            if operation == "seconds":
                return self.read_seconds(feature)
            return self.read(feature) * SECONDS_PER_DAY if operation == "midnight" else self.read(feature)
        if operation not in OPERATORS:
            return self._read_calendar(operation, self.compute(formula.operands[0]), formula.table)
        left, right = map(self.compute, formula.operands)
        if operation == "/":
            return self.round(left / self.without_zero(right))
        return self.round(left + right if operation == "+" else left - right if operation == "-" else left * right)

    def _read_calendar(self, part: str, seconds: Doubles, offsets: Array) -> Doubles:
        """Return the hour from 0, or the weekday, the day or the month from 1. Monday is the first weekday.

        The day and the month follow H. Hinnant's `civil_from_days`, whose years begin in March and whose eras have 400.
        """
        floor = self.floor
        local = floor(seconds) + self.find_offsets(offsets, seconds)
        days = floor(local / SECONDS_PER_DAY)
        if part == "hour":
            return floor(local / 3600.0) - days * 24.0
        if part == "weekday":
            return days + 4.0 - floor((days + 3.0) / 7.0) * 7.0
        days = days + 719_468.0
        of_era = days - floor(days / 146_097.0) * 146_097.0
        year = floor((of_era - floor(of_era / 1460.0) + floor(of_era / 36_524.0) - floor(of_era / 146_096.0)) / 365.0)
        of_year = of_era - (year * 365.0 + floor(year / 4.0) - floor(year / 100.0))
        month = floor((of_year * 5.0 + 2.0) / 153.0)
        if part == "day":
            return of_year - floor((month * 153.0 + 2.0) / 5.0) + 1.0
        return month + 3.0 - floor(month / 10.0) * 12.0

    @abstractmethod
    def read(self, feature: int) -> Doubles:
        """Return a numeric feature's float32 values, with 0 for a subnormal one."""

    @abstractmethod
    def read_seconds(self, feature: int) -> Doubles:
        """Return a timestamp's unrounded seconds since 1970."""

    @abstractmethod
    def look_up(self, table: Array, feature: int) -> Doubles:
        """Return the table's entry for each code of a categorical feature. The last entry is for null."""

    @abstractmethod
    def find_offsets(self, offsets: Array, seconds: Doubles) -> Doubles:
        """Return the offset that a result of `list_offsets` has for each time. Any will do for a missing time."""

    @abstractmethod
    def round(self, values: Doubles) -> Doubles:
        """Round to float32, with 0 for a subnormal result."""

    @abstractmethod
    def floor(self, values: Doubles) -> Doubles:
        """Round down to whole numbers."""

    @abstractmethod
    def without_zero(self, values: Doubles) -> Doubles:
        """Replace 0 by NaN."""


class ArrayCalculator(Calculator):
    """Computes on the device of an encoded matrix, where `seconds` and the formulas' tables must be too."""

    def __init__(self, matrix: Array, seconds: Mapping[int, Array]) -> None:
        self._matrix, self._seconds = matrix, seconds

    def compute_feature(self, formula: Formula) -> Array:
        """Return the formula's values as float32."""
        with np.errstate(all="ignore"):  # infinity is a valid value, and NaN a missing one
            return self.compute(formula).astype(np.float32)

    def read(self, feature: int) -> Array:
        return self.round(next(iterate_columns(self._matrix, [feature])))

    def read_seconds(self, feature: int) -> Array:
        return self._seconds[feature]

    def look_up(self, table: Array, feature: int) -> Array:
        codes = next(iterate_columns(self._matrix, [feature]))
        return table[namespace(codes).fmin(codes, np.float32(len(table) - 1)).astype(np.int32)].astype(np.float64)

    def find_offsets(self, offsets: Array, seconds: Array) -> Array:
        xp = namespace(seconds)
        return offsets[1][xp.searchsorted(offsets[0], xp.fmax(seconds, -math.inf), side="right") - 1]

    def round(self, values: Array) -> Array:
        return flush_subnormals(values).astype(np.float64)

    def floor(self, values: Array) -> Array:
        return namespace(values).floor(values)

    def without_zero(self, values: Array) -> Array:
        return namespace(values).where(values == 0, np.float64(np.nan), values)


class RowCalculator(Calculator):
    """Computes for one row in Python floats, which is many times faster than with one-element arrays."""

    def __init__(self, values: Sequence[float], seconds: Mapping[int, Array]) -> None:
        self._values, self._seconds = values, seconds

    def read(self, feature: int) -> float:
        return 0.0 if abs(value := self._values[feature]) < MIN_NORMAL else value

    def read_seconds(self, feature: int) -> float:
        return float(self._seconds[feature][0])

    def look_up(self, table: np.ndarray, feature: int) -> float:
        code = self._values[feature]
        return float(table[int(code) if code == code else -1])

    def find_offsets(self, offsets: np.ndarray, seconds: float) -> float:
        return float(offsets[1, offsets[0].searchsorted(seconds, "right") - 1])

    def round(self, values: float) -> float:
        return 0.0 if abs(values) < MIN_NORMAL else array("f", [values])[0]

    def floor(self, values: float) -> float:
        return values // 1

    def without_zero(self, values: float) -> float:
        return values or math.nan
