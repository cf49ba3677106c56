"""The arrays that the back ends' kernels work on. They are NumPy or CuPy arrays, in one layout for both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from spark_gbdt.arrays import Array
from spark_gbdt.records import KEY_RANGE, PLACE_MEMBERS


@dataclass(frozen=True)
class KeyRanges:
    """The ranges of keys that one round of the sketch counts, each in equal cells. All are uint32."""

    features: Array
    first_ranges: Array  # (features + 1,)
    lows: Array  # by range, ascending within a feature
    highs: Array
    shifts: Array  # a key's cell is first_cell + ((key - low) >> shift)
    first_cells: Array


def group_width(places: int) -> int:
    """The bytes that lie side by side in a row, and share one histogram in fast memory."""
    return 16 if places <= 16 else 32


def row_bytes(places: int) -> int:
    return -(-places // group_width(places)) * group_width(places)


@dataclass(frozen=True)
class ColumnFacts:
    """What the host needs to arrange columns. The arrays are by column."""

    feature_count: int  # of those that have a column
    first_derived: int  # the first column of a statistic, or the number of columns
    positions: np.ndarray  # of its feature among those
    bin_counts: np.ndarray
    is_categorical: np.ndarray
    is_dense: np.ndarray
    value_counts: np.ndarray  # the rows in which its feature is not 0
    may_pack: bool = True  # this worker's choice, which moves nothing in a histogram


@dataclass(frozen=True)
class Selection:
    """Some or all columns, arranged in a row's bytes, called places, and in a histogram. Arrays are int32."""

    columns: Array  # ascending. A column's index here is that of its candidates
    positions: Array  # by index: its feature's number among those of the tree, or -1 if it may not split
    narrow: Array  # the indexes of numeric columns with few bins, if there are many
    broad: Array  # all other indexes
    categorical: Array
    bin_offsets: Array  # by column of the layout, or -1. A histogram has the dense columns first, by place
    place_columns: Array  # PLACE_MEMBERS for each place, from the low bits up, or -1
    place_bits: Array  # of each member: 8, 4 or 2
    dense_offsets: Array  # as `place_columns`, and then where the last one's bins end
    sparse_columns: Array
    total_bins: int
    most_bins: int
    is_packed: bool  # whether any place has several members
    sparse_work: np.ndarray  # on the host: what each sparse column costs a histogram, laid end to end

    @property
    def places(self) -> int:
        return len(self.place_bits)

    def row_shape(self, rows: int) -> tuple[int, int, int]:
        width = group_width(self.places)
        return row_bytes(self.places) // width, rows, width

    @property
    def most_numbers(self) -> int:
        """That the arrays of any selection from the same layout hold together."""
        return (6 + 2 * PLACE_MEMBERS) * len(self.bin_offsets) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        """All that the launches of kernels depend on."""
        lengths = (len(array) for array in vars(self).values() if not isinstance(array, int))
        return self.total_bins, self.most_bins, self.is_packed, *lengths

    def moved(self, move: Callable[[Array], Array]) -> "Selection":
        """In one transfer, as every tree may have its own."""
        arrays = {name: array for name, array in vars(self).items() if getattr(array, "dtype", None) == np.int32}
        joined, ends = move(np.concatenate(list(arrays.values()))), accumulate(map(len, arrays.values()))
        pieces = {name: joined[end - len(array) : end] for (name, array), end in zip(arrays.items(), ends, strict=True)}
        return replace(self, **pieces)


@dataclass(frozen=True)
class BinLayout:
    """The columns of bins. A value's bin is the number of its column's edges that do not exceed it.

    In a categorical column the edges are codes, and a code that is not among them has bin 0, as a missing value has.
    """

    facts: ColumnFacts
    stored: Selection  # all columns, as the blocks hold them
    features: Array  # by column, ascending
    is_categorical: Array
    bin_counts: Array  # with the missing bin
    edges: Array  # float32: each column's, followed by NaN
    edge_offsets: Array
    locations: Array  # in `stored`: 256 x its place + 16 x its bits + its shift, or -1 if it is sparse
    zero_bins: Array  # uint8: the bin of a row that has no entry

    def moved(self, move: Callable[[Array], Array]) -> "BinLayout":
        arrays = {name: move(array) for name, array in vars(self).items() if name not in ("facts", "stored")}
        return BinLayout(self.facts, self.stored.moved(move), **arrays)


@dataclass(frozen=True)
class BinnedRows:
    """A block of rows. Histograms read whole rows and partitioning one column, so bins are kept twice if they fit."""

    by_row: Array  # (groups, rows, group width) uint8
    by_column: Array  # (places, rows) uint8, or no places
    selected: Array  # uint8: room for one tree's columns by row, if trees draw theirs
    entry_starts: Array  # (rows + 1,) int64: where each row's entries begin. Empty if no column is sparse
    entries: Array  # uint32, ascending in a row: 256 x a sparse column + its bin
    labels: Array  # (rows,), or (rows, targets) by column
    keys: Array  # uint64, or empty if no rows are drawn
    weights: Array | None = None
    offsets: Array | None = None  # added to the margins wherever a loss is computed, and never stored in them
    queries: Array | None = None  # uint64
    margins: Array | None = None  # (rows, outputs) by column, from a model that is continued

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def for_splits(self) -> Array:
        """The best copy to read one column from, in the shape of `by_row`."""
        return self.by_column.reshape(-1, self.rows, 1) if len(self.by_column) else self.by_row

    def for_histograms(self, selection: Selection) -> Array:
        if not len(self.selected):
            return self.by_row
        return self.selected[: row_bytes(selection.places) * self.rows].reshape(selection.row_shape(self.rows))

    def lookup(self, layout: BinLayout) -> tuple[Array, ...]:
        """What a kernel needs besides the dense bins to find any row's bin in any column."""
        return self.entry_starts, self.entries, layout.locations, layout.zero_bins


@dataclass
class RowState:
    """What boosting keeps for a block of rows, or for those of them whose keys are in a range."""

    bins: BinnedRows
    margins: Array  # (outputs, rows) float32
    gradients: Array  # (outputs, rows, 2) float32, with the Hessians. With vector leaves, one more holds their sketch
    leaves: Array  # int32 by row, if leaves are fitted after growth
    order: Array  # (2, rows in the range) int32: row numbers grouped by node, for even and for odd depths
    ranges: Array  # (nodes, 2) int32: where each node's rows begin and end in `order`
    work: Array  # (nodes,) int64 scratch: the work of a batch's pairs, laid end to end
    plane: int = 0  # of the histograms
    key_range: tuple[int, int] = (0, KEY_RANGE)

    @property
    def owns_gradients(self) -> bool:
        """A fold's tail shares those of its body."""
        return not self.key_range[0]

    def of_output(self, output: int) -> "RowState":
        """A view for a loss that takes each output by itself."""
        own, labels = slice(output, output + 1), self.bins.labels
        bins = self.bins if labels.ndim == 1 else replace(self.bins, labels=labels[:, output])
        return replace(self, bins=bins, margins=self.margins[own], gradients=self.gradients[own])


class RowDraw(NamedTuple):
    """How a row's weight follows from a uniform draw.

    BY_COUNT: the number of the table's entries that do not exceed it. BY_QUANTILE: the entry that it picks. BY_SIZE:
    1 / p if it is below p, the entry for the cell of the row's size, and else 0.
    """

    kind: int
    table: Array  # float64
    hessian_factor: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Magnitudes:
    """The biased binary exponents of each output's gradients and Hessians, which set their fixed-point scales."""

    totals: Array  # (outputs, 2, 2) int64: the sum of the exponents that are not 0, and their number
    largest: Array  # (outputs, 2) int64

    def __getitem__(self, outputs: slice) -> "Magnitudes":
        return Magnitudes(self.totals[outputs], self.largest[outputs])


class RankedRows(NamedTuple):
    """A worker's rows by query, and within each by falling score. The arrays are by place in that order."""

    firsts: Array  # int64: where its query begins
    ends: Array
    scores: Array  # float32
    gains: Array  # float32: over the query's best DCG, or for plain pairs the label


@dataclass
class Growth:
    """The tree that is being grown. Records are those of `records.py`."""

    layout: BinLayout
    selection: Selection
    blocks: list[RowState]
    watched: list[RowState]  # rows that only get the trees added to their margins, for metrics
    counts_rows: bool
    lists_root: bool  # whether sampling lists the root's rows; otherwise it has all, in order
    # int64, by column: its monotone direction, and then words with a bit for each group that it is in. Or no rows.
    constraints: Array
    rules: Array  # one RULES
    tree: Array  # one TREE
    nodes: Array  # NODE
    candidates: Array  # CANDIDATE, for each node of a window and each selected column
    # (slots, planes, bins, 2) int64. Plane 0 sums gradients and Hessians. The next counts rows, or those after it
    # are the bodies and tails of the folds.
    histograms: Array
    # Of an oblivious level, by last left bin and side of missing values: two terms of its score, and the left Hessians.
    level_scores: Array
    ranked_bins: Array  # uint8: the order in which an oblivious tree takes a categorical column's bins

    def in_plane(self, plane: int) -> list[RowState]:
        return [block for block in self.blocks if block.plane == plane]


class Batch(NamedTuple):
    """The nodes of one level."""

    output: int
    depth: int
    pairs: int  # no fewer than it has; the root counts as a pair
    first_slot: int  # while the pool lasts, pair p builds the histogram of its lighter node in slot first_slot + p
    is_last: bool  # whether its children stay leaves

    @property
    def end_slot(self) -> int:
        return self.first_slot + self.pairs


class Window(NamedTuple):
    """The nodes of a batch whose histograms are built together, as pairs or singly."""

    batch: Batch
    items: int  # no fewer than it has
    first_slot: int
    members: int  # of an item


@dataclass(frozen=True)
class PackedForest:
    """Finished trees, as prediction reads them."""

    steps: Array  # STEP, with links that count from the forest's first node
    values: Array  # (nodes, leaf width) float32
    category_bits: Array  # uint32: a bit for each code that does not go the way of missing values
    roots: Array  # by tree, int32; trees serve the outputs in turn
    depths: Array  # by tree, int32
    base_margins: Array  # by output, float32
    is_oblivious: bool = False  # whether every tree is complete, in level order, and has one split for each level

    def moved(self, move: Callable[[Array], Array]) -> "PackedForest":
        return replace(self, **{name: move(array) for name, array in vars(self).items() if name != "is_oblivious"})
