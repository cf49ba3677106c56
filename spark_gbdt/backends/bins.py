"""Data structures for binned features, as both back ends' kernels read them. Arrays are NumPy or CuPy arrays.

A column is a binned feature, or part of one that has over 255 bins. Dense columns are stored in a row's byte slots,
and columns with few bins may share a byte slot.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from spark_gbdt.backends.records import COLUMNS_PER_SLOT
from spark_gbdt.utils.arrays import Array


@dataclass(frozen=True)
class KeyRanges:
    """The key ranges that one round of the quantile sketch counts, each divided into equal buckets.

    A key is a uint32 that sorts as its float32 value does. All arrays are uint32.
    """

    features: Array
    first_ranges: Array  # (features + 1,): the index of each feature's first range
    lows: Array  # each range's lowest key, ascending within a feature
    highs: Array
    shifts: Array  # a key's bucket is first_bucket + ((key - low) >> shift)
    first_buckets: Array


def group_width(byte_slots: int) -> int:
    """Return the bytes in a group: the part of a row whose histograms are built together in fast memory.

    A group's bytes are contiguous. A GPU may store several groups of a row side by side.
    """
    return 16 if byte_slots <= 16 else 32


def row_bytes(byte_slots: int) -> int:
    """Return the bytes of a binned row with this many byte slots, padded to complete groups."""
    return -(-byte_slots // group_width(byte_slots)) * group_width(byte_slots)


@dataclass(frozen=True)
class ColumnFacts:
    """The host-side properties of the columns, from which a `ColumnLayout` is made. Arrays are indexed by column."""

    feature_count: int  # the number of features that have a column
    first_statistic: int  # the first target-statistic column, or the number of columns if there is none
    positions: np.ndarray  # the index of the column's feature among the features that have a column
    bin_counts: np.ndarray
    is_categorical: np.ndarray
    is_dense: np.ndarray
    value_counts: np.ndarray  # the number of rows in which the column's feature is not 0
    # Whether columns may share a byte. It may differ by worker, as histogram offsets do not depend on it.
    may_pack: bool = True


@dataclass(frozen=True)
class ColumnLayout:
    """Where some or all columns lie in a row's byte slots and in a histogram. Arrays are int32."""

    columns: Array  # the selected columns, ascending. A column's index here is also that of its split candidates
    positions: Array  # for each of `columns`: its feature's index among the tree's features, or -1 if it may not split
    narrow: Array  # indexes into `columns` of the numeric columns with few bins, if there are many such columns
    broad: Array  # all other indexes
    categorical: Array
    # The first histogram bin of each `BinLayout` column, or -1. Dense columns come first, by byte slot.
    bin_offsets: Array
    slot_columns: Array  # COLUMNS_PER_SLOT entries for each byte slot: its columns from the low bits up, or -1
    slot_bits: Array  # by byte slot: the bits that each of its columns takes, which is 8, 4 or 2
    dense_offsets: Array  # the first histogram bin of each entry of `slot_columns`, and then the end of the last
    sparse_columns: Array
    total_bins: int
    max_bins: int
    is_packed: bool  # whether any byte slot holds several columns
    sparse_work: np.ndarray  # on the host: the cumulative cost of building the sparse columns' histograms

    @property
    def byte_slots(self) -> int:
        """The number of byte slots in a row."""
        return len(self.slot_bits)

    def row_shape(self, rows: int) -> tuple[int, int, int]:
        """Return the shape (groups, rows, group width) of these columns' row-major bins."""
        width = group_width(self.byte_slots)
        return row_bytes(self.byte_slots) // width, rows, width

    @property
    def max_table_length(self) -> int:
        """An upper bound on the total length of the arrays, for any selection of columns from the same `BinLayout`."""
        return (6 + 2 * COLUMNS_PER_SLOT) * len(self.bin_offsets) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes that kernel launches depend on. Layouts with equal shapes are launched alike."""
        lengths = (len(array) for array in vars(self).values() if not isinstance(array, int))
        return self.total_bins, self.max_bins, self.is_packed, *lengths

    def moved(self, move: Callable[[Array], Array]) -> "ColumnLayout":
        """Return a copy with the int32 arrays moved by `move`, in one transfer, as each tree may have a new layout."""
        arrays = {name: array for name, array in vars(self).items() if getattr(array, "dtype", None) == np.int32}
        buffer, ends = move(np.concatenate(list(arrays.values()))), accumulate(map(len, arrays.values()))
        views = {name: buffer[end - len(array) : end] for (name, array), end in zip(arrays.items(), ends, strict=True)}
        return replace(self, **views)


@dataclass(frozen=True)
class BinLayout:
    """The bin edges and storage of all columns. A value's bin is the number of its column's edges at or below it.

    In a categorical column the edges are category codes. A code that is not among them gets bin 0, like a missing
    value.
    """

    facts: ColumnFacts
    stored: ColumnLayout  # all columns, as the blocks hold them
    features: Array  # each column's feature, ascending
    is_categorical: Array
    bin_counts: Array  # by column, including the missing bin
    edges: Array  # float32: the edges of all columns, with a NaN after each column's
    edge_offsets: Array
    locations: Array  # by column, in `stored`: 256 x byte slot + 16 x bits + shift, or -1 for a sparse column
    zero_bins: Array  # uint8, by column: the bin of a row that has no sparse entry
    missing_as_zero: np.ndarray  # on the host, by column: whether finished trees send a missing value the way of 0

    def moved(self, move: Callable[[Array], Array]) -> "BinLayout":
        """Return a copy whose arrays have been moved by `move`, such as to a GPU. What no kernel reads stays."""
        others = ("facts", "stored", "missing_as_zero")
        arrays = {name: move(array) for name, array in vars(self).items() if name not in others}
        return replace(self, stored=self.stored.moved(move), **arrays)


@dataclass(frozen=True)
class BinnedRows:
    """A block of binned rows, with their labels and other per-row data.

    Histograms read complete rows and partitioning reads one column, so the bins are stored both ways if they fit.
    """

    by_row: Array  # (groups, rows, group width) uint8
    by_column: Array  # (byte slots, rows) uint8, or of length 0 if this copy is not kept
    selected: Array  # uint8: a buffer for one tree's columns by row, if columns are sampled for each tree
    entry_starts: Array  # (rows + 1,) int64: where each row's entries begin. Empty if no column is sparse
    entries: Array  # uint32, ascending in a row: 256 x a sparse column + its bin
    labels: Array  # (rows,), or column-major (rows, targets)
    keys: Array  # uint64 row keys for sampling, or empty if rows are not sampled
    weights: Array | None = None
    offsets: Array | None = None  # added to the margins wherever a loss is computed, and never stored in them
    queries: Array | None = None  # uint64
    margins: Array | None = None  # column-major (rows, outputs): the initial model's margins
    # These float64 arrays are present if `labels` have had a centre and the offsets subtracted. No kernel reads them.
    exact_labels: Array | None = None
    exact_offsets: Array | None = None

    @property
    def true_labels(self) -> Array:
        """The labels as the user gave them."""
        return self.labels if self.exact_labels is None else self.exact_labels

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def for_splits(self) -> Array:
        """The best copy of the bins to read one column from, with the axes (groups, rows, group width)."""
        return self.by_column.reshape(-1, self.rows, 1) if len(self.by_column) else self.by_row

    def for_histograms(self, selection: ColumnLayout) -> Array:
        """Return the row-major bins of the selected columns, with the axes (groups, rows, group width)."""
        if not len(self.selected):
            return self.by_row
        return self.selected[: row_bytes(selection.byte_slots) * self.rows].reshape(selection.row_shape(self.rows))

    def lookup(self, layout: BinLayout) -> tuple[Array, ...]:
        """Return the arrays that a kernel needs, besides the dense bins, to find any row's bin in any column."""
        return self.entry_starts, self.entries, layout.locations, layout.zero_bins
