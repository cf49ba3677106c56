"""A compressed sparse row (CSR) matrix on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.utils.arrays import Array, namespace, running_sums, to_float32, to_host

# Data is sparse if less than this share of it is non-zero. An entry takes several times the bytes of a dense value.
SPARSE_SHARE = 1 / 8
_COLUMNS_PER_ENTRY = 16  # up to this width, a table of all columns is faster than a search for each entry
_MIN_NORMAL = np.finfo(np.float32).tiny


def is_not_zero(values: Array) -> Array:
    """Return a mask of the non-zero float32 values. A subnormal counts as 0, and NaN does not."""
    return ~(abs(values) < _MIN_NORMAL)


@dataclass(frozen=True)
class SparseMatrix:
    """A CSR matrix, whose absent entries are 0.

    Kernels rely on each row's features being ascending and below `width`.
    """

    starts: np.ndarray  # (rows + 1,) int64: the offset of each row's entries, from 0
    features: np.ndarray  # int32: the column of each entry
    values: np.ndarray
    width: int

    @classmethod
    def of_entries(
        cls, shape: tuple[int, int], parts: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]
    ) -> "SparseMatrix":
        """Build a matrix from parts, each of which is (rows, features, values) in row-major order.

        No two parts may have an entry at the same position.
        """
        rows, features, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        if sum(len(part[0]) > 0 for part in parts) > 1:
            order = np.argsort(rows.astype(np.int64) * shape[1] + features, kind="stable")
            features, values = features[order], values[order]
        return cls(running_sums(np.bincount(rows, minlength=shape[0])), features.astype(np.int32), values, shape[1])

    @classmethod
    def of_dense(cls, matrix: Array) -> "SparseMatrix":
        """Build a matrix from dense float32 values, which may be on a GPU."""
        rows, features = namespace(matrix).nonzero(is_not_zero(matrix))
        return cls.of_entries(matrix.shape, [(to_host(rows), to_host(features), to_host(matrix[rows, features]))])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseMatrix":
        """Select a contiguous slice of rows, whose entries are not copied, or the rows of a boolean mask."""
        if isinstance(rows, slice):
            first, end, _ = rows.indices(len(self))
            starts = self.starts[first : end + 1]
            chosen: slice | np.ndarray = slice(starts[0], starts[-1])
            starts = starts - starts[0]
        else:
            lengths = np.diff(self.starts)
            starts, chosen = running_sums(lengths[rows]), np.repeat(rows, lengths)
        return SparseMatrix(starts, self.features[chosen], self.values[chosen], self.width)

    def take(self, rows: np.ndarray) -> "SparseMatrix":
        """Select the rows with these numbers, which may repeat."""
        lengths = np.diff(self.starts)[rows]
        starts = running_sums(lengths)
        chosen = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], lengths)
        return SparseMatrix(starts, self.features[chosen], self.values[chosen], self.width)

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (rows, features, values) of all entries."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts)), self.features, self.values

    def select_columns(self, chosen: np.ndarray) -> "SparseMatrix":
        """Return a matrix of only the ascending features `chosen`, which are numbered from 0."""
        if self.width <= _COLUMNS_PER_ENTRY * len(self.features):
            numbers = np.full(self.width, -1, np.int32)
            numbers[chosen] = np.arange(len(chosen))
            columns = numbers[self.features]
            kept = np.flatnonzero(columns >= 0)
        else:
            columns = chosen.searchsorted(self.features).astype(np.int32)
            kept = np.flatnonzero(np.append(chosen, -1)[columns] == self.features)
        return SparseMatrix(kept.searchsorted(self.starts), columns[kept], self.values[kept], len(chosen))

    def dense(self) -> np.ndarray:
        """Return the matrix as a dense array of shape (rows, width)."""
        matrix = np.zeros((len(self), self.width), self.values.dtype)
        rows, features, values = self.entries()
        matrix[rows, features] = values
        return matrix

    def dense_columns(self, chosen: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the chosen columns as dense arrays, one at a time, since together they may not fit in memory."""
        if not len(chosen):
            return
        distinct, numbers = np.unique(chosen, return_inverse=True)
        rows, columns, values = self.select_columns(distinct).entries()
        order = np.argsort(columns, kind="stable")
        begins, ends = (columns[order].searchsorted(numbers, side) for side in ("left", "right"))
        for begin, end in zip(begins, ends, strict=True):
            column = np.zeros(len(self), values.dtype)
            column[rows[order[begin:end]]] = values[order[begin:end]]
            yield column

    def with_columns(self, columns: Iterator[tuple[int, np.ndarray]]) -> "SparseMatrix":
        """Return this float32 matrix with some columns replaced, each given as (feature, dense values)."""
        replaced, parts = [], []
        for feature, column in columns:
            replaced.append(feature)
            rows = np.flatnonzero(column)
            parts.append((rows, np.full(len(rows), feature, np.int32), column[rows].astype(np.float32)))
        if not parts:
            return self
        is_kept, (rows, features, values) = ~np.isin(self.features, replaced), self.entries()
        return self.of_entries((len(self), self.width), [(rows[is_kept], features[is_kept], values[is_kept]), *parts])

    def rounded(self) -> "SparseMatrix":
        """Return the matrix with its values rounded to float32."""
        return replace(self, values=to_float32(self.values))


@dataclass(frozen=True)
class FeatureCounts:
    """A count for each feature. Only those that are not 0 are stored, since most features may be empty."""

    features: np.ndarray  # ascending int64
    counts: np.ndarray  # int64

    @classmethod
    def of(cls, features: np.ndarray, width: int, counts: np.ndarray | None = None) -> "FeatureCounts":
        """Count how often each feature below `width` occurs in `features`, or add up its `counts`."""
        if counts is None and width <= len(features):
            totals = np.bincount(features)
            return cls(np.flatnonzero(totals), totals[totals > 0])
        distinct, indices = np.unique(features, return_inverse=True)
        totals = np.zeros(len(distinct), np.int64)
        np.add.at(totals, indices, 1 if counts is None else counts)
        return cls(distinct[totals > 0].astype(np.int64), totals[totals > 0])

    def __getitem__(self, features: np.ndarray) -> np.ndarray:
        """Return the counts of an array of features."""
        indices = self.features.searchsorted(features)
        return np.where(np.append(self.features, -1)[indices] == features, np.append(self.counts, 0)[indices], 0)


def stack_columns(matrices: Sequence[SparseMatrix]) -> SparseMatrix:
    """Stack matrices that have the same number of rows horizontally."""
    if len(matrices) == 1:
        return matrices[0]
    parts, width = [], 0
    for matrix in matrices:
        rows, features, values = matrix.entries()
        parts.append((rows, features + width, values))
        width += matrix.width
    return SparseMatrix.of_entries((len(matrices[0]), width), parts)


def mask_of(chosen: Sequence[int] | np.ndarray, length: int) -> np.ndarray:
    """Return a boolean mask of this length that is true at the `chosen` indices."""
    mask = np.zeros(length, bool)
    mask[np.asarray(chosen, np.int64)] = True
    return mask
