"""The exact borders of a feature whose values float32 would merge, and the ranks that stand for those values.

Trees split such a feature on its rank among the borders, a small whole number. So the kernels need only float32.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.features.values.exact_numbers import WHOLE_IN_DOUBLE, ExactNumbers, count_nanoseconds
from spark_gbdt.params.lightgbm_zero import LIGHTGBM_ZERO
from spark_gbdt.utils.arrays import Array, flush_subnormals, namespace, to_float32, to_host

_BEYOND_FLOAT32 = 2.0**128
_LARGEST_SUBNORMAL = np.nextafter(np.finfo(np.float32).tiny, np.float32(0))


def find_least_doubles(thresholds: np.ndarray) -> np.ndarray:
    """Return for each float32 threshold the least double that is not below it once it has been rounded to float32."""
    thresholds = np.where(thresholds == 0, -_LARGEST_SUBNORMAL, thresholds)  # a subnormal number counts as 0
    with np.errstate(over="ignore"):
        ends = np.array([np.nextafter(thresholds, np.float32(-np.inf)), thresholds], np.float64)
    middles = ends.clip(-_BEYOND_FLOAT32, _BEYOND_FLOAT32).mean(axis=0)
    return np.where(to_float32(middles) < thresholds, np.nextafter(middles, np.inf), middles)


def round_to_cells(doubles: np.ndarray) -> np.ndarray:
    """Return the float32 value that the trees would see for each double."""
    return flush_subnormals(to_float32(doubles))


@dataclass(frozen=True, eq=False)
class Borders:
    """Ascending borders. A value's rank is the number of borders that it has reached, less that of the value 0.

    So 0 has the rank 0, and a sparse column stays sparse.
    """

    # As in `ExactNumbers.to_points`. The remainder is minus infinity if a value's double alone decides its side.
    points: np.ndarray

    @classmethod
    def of_doubles(cls, doubles: np.ndarray) -> "Borders":
        """Return the borders that a value reaches if its double does."""
        distinct = np.unique(doubles) + 0.0
        return cls(ExactNumbers(distinct, np.full(len(distinct), -np.inf)).to_points())

    def __len__(self) -> int:
        return len(self.points)

    def __or__(self, other: "Borders") -> "Borders":
        return Borders(np.unique(np.concatenate([self.points, other.points])))

    @cached_property
    def doubles(self) -> np.ndarray:
        """The borders without their remainders."""
        return self.points.real.copy()

    @cached_property
    def divides_doubles(self) -> np.ndarray:
        """A mask of the borders that lie between two values with the same double."""
        return np.isfinite(self.points.imag)

    @cached_property
    def float32_thresholds(self) -> np.ndarray:
        """For each border, the float32 threshold that divides all values in the same way, or NaN if there is none."""
        cells = round_to_cells(self.doubles)
        is_same = (find_least_doubles(cells) == self.doubles) & (cells > -np.inf) & ~self.divides_doubles
        return np.where(is_same, cells, np.float32(np.nan))

    @cached_property
    def below_zero(self) -> int:
        """The number of borders that the value 0 has reached."""
        return bisect_right(self._pairs, (0, 0))

    def rank(self, numbers: ExactNumbers) -> Array:
        """Return the float32 rank of each number, on its device, with NaN for a missing one."""
        xp, doubles = namespace(numbers.doubles), numbers.doubles
        if self.divides_doubles.any() or not len(self):  # CuPy's search suits neither
            reached = xp.asarray(self.points.searchsorted(numbers.to_points(), "right"))
        else:
            reached = xp.searchsorted(xp.asarray(self.doubles), xp.ascontiguousarray(doubles), side="right")
        return xp.where(doubles == doubles, (reached - self.below_zero).astype(np.float32), np.float32(np.nan))

    def rank_column(self, name: str, column: pa.ChunkedArray) -> np.ndarray:
        """Return the ranks of an Arrow column."""
        numbers = ExactNumbers.of_column(name, column)
        if pa.types.is_floating(column.type):
            self._check_digits(name, numbers.doubles, column.type.bit_width)
        return self.rank(numbers)

    def rank_array(self, name: str, values: Array) -> Array:
        """Return the ranks of one column of a NumPy or CuPy matrix."""
        numbers = ExactNumbers.of_array(values)
        if values.dtype.kind == "f":
            self._check_digits(name, numbers.doubles, 8 * values.dtype.itemsize)
        return self.rank(numbers)

    def rank_one(self, value: Any) -> float | None:
        """Return the rank of a Python number, or None to leave it to `rank_column`."""
        if type(value) in (int, np.int64, np.int32) and abs(whole := int(value)) < _BEYOND_FLOAT32:
            return bisect_right(self._pairs, (float(whole), whole - int(float(whole)))) - self.below_zero
        if isinstance(value, float) and abs(value) < WHOLE_IN_DOUBLE:
            return bisect_right(self._pairs, (value, 0)) - self.below_zero
        return math.nan if value is None else None

    def find_thresholds(self, points: np.ndarray) -> np.ndarray:
        """Return the float32 thresholds on the ranks that stand for these of the borders."""
        return (self.points.searchsorted(points) - self.below_zero + 0.5).astype(np.float32)

    def find_indices(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the index of the border that each finite threshold on the ranks stands for."""
        return np.ceil(thresholds).astype(np.int64) + self.below_zero - 1

    def find_integer(self, index: int) -> int:
        """Return the least integer that reaches a finite border."""
        double, remainder = self._pairs[index]
        if abs(double) < WHOLE_IN_DOUBLE:
            return math.ceil(double)
        if math.isfinite(remainder):
            return int(double) + int(remainder)
        middle = (int(math.nextafter(double, 0 if double > 0 else -math.inf)) + int(double)) // 2
        return middle + (float(middle) < double)

    def find_unexportable(self, format: str | None, time: str | None) -> np.ndarray:
        """Return a mask of the borders at which an export cannot split.

        XGBoost compares float32 values, LightGBM doubles, and ONNX also int64 values, though not for times.
        """
        if format == "xgboost":
            return np.isnan(self.float32_thresholds)
        if format == "lightgbm":
            is_tiny = (self.doubles > -float(LIGHTGBM_ZERO)) & (self.doubles <= float(LIGHTGBM_ZERO))
            return self.divides_doubles | (is_tiny & (self.float32_thresholds != 0))
        return self.divides_doubles & (bool(time) | (abs(self.doubles) >= 2.0**63)) & (format == "onnx")

    def find_unclear(self, bits: int) -> np.ndarray:
        """Return the ascending floats of this many bits that stand for numbers on both sides of a border."""
        if bits > 32:
            return self.doubles[self.divides_doubles & (abs(self.doubles) >= WHOLE_IN_DOUBLE)]
        cells = round_to_cells(self.doubles[np.isnan(self.float32_thresholds)])
        return cells[np.isfinite(cells) & (cells != 0)]

    def format(self, index: int, time: str | None) -> str:
        """Return a border as a decimal number with all its digits."""
        double, remainder = self._pairs[index]
        if time and math.isfinite(remainder):
            return f"{Decimal(count_nanoseconds(self.points[index])).scaleb(-9):f}"
        return str(self.find_integer(index)) if WHOLE_IN_DOUBLE <= abs(double) < 1e38 else repr(double)

    @cached_property
    def _pairs(self) -> list[tuple[float, float]]:
        return [(point.real, point.imag) for point in self.points.tolist()]

    def _check_digits(self, name: str, doubles: Array, bits: int) -> None:
        """Raise DataError if a value came as a float that stands for numbers on both sides of a border."""
        unclear = self.find_unclear(bits)
        if len(unclear) and len(found := np.intersect1d(to_host(doubles), unclear)):
            raise DataError(
                f"Feature {name!r} holds {float(found[0])!r} as a {bits}-bit float, which has lost digits that the "
                "model splits on. Pass it in the type that the model was trained on. In pandas, the type 'Int64' keeps "
                "integers exact beside a null."
            )
