"""The arrays that the back ends' kernels work on. They are NumPy or CuPy arrays, in one layout for both."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from spark_gbdt.arrays import Array


@dataclass(frozen=True)
class KeyRanges:
    """The ranges of keys that one round of the sketch counts, each in equal cells. All are uint32."""

    features: Array
    first_ranges: Array  # (features + 1,)
    lows: Array  # by range, ascending within a feature
    highs: Array
    shifts: Array  # a key's cell is first_cell + ((key - low) >> shift)
    first_cells: Array


@dataclass(frozen=True)
class BinLayout:
    """The columns of bins. A value's bin is the number of its column's edges that do not exceed it.

    In a categorical column the edges are codes, and a code that is not among them has bin 0, as a missing value has.
    """

    features: Array  # by column, ascending
    is_categorical: Array
    categorical_columns: Array
    edges: Array  # float32 at each column's offset, followed by NaN
    bin_counts: Array  # with the missing bin
    bin_offsets: Array  # of each column in a histogram, which has the dense columns first
    total_bins: int
    places: Array  # by column: which of a row's dense bytes holds its bin, or -1 if it is sparse
    dense_columns: Array  # by place
    dense_offsets: Array  # by place, and then where the last one's bins end
    sparse_columns: Array
    sparse_work: Array  # what each sparse column costs a histogram, laid end to end
    zero_bins: Array  # by column, uint8: the bin of a row that has no entry

    @property
    def columns(self) -> int:
        return len(self.features)

    @property
    def group_width(self) -> int:
        """The places that lie side by side in a row, and share one histogram in fast memory."""
        return 16 if len(self.dense_columns) <= 16 else 32

    @property
    def groups(self) -> int:
        return -(-len(self.dense_columns) // self.group_width)

    def moved(self, move: Callable[[Array], Array]) -> "BinLayout":
        return replace(self, **{name: move(array) for name, array in vars(self).items() if name != "total_bins"})


@dataclass(frozen=True)
class BinnedRows:
    """A block of rows. Histograms read whole rows and partitioning one column, so bins are kept twice if they fit."""

    by_row: Array  # (groups, rows, group width) uint8
    by_column: Array  # (places, rows) uint8, or no places
    entry_starts: Array  # (rows + 1,) int64: where each row's entries begin. Empty if no column is sparse
    entries: Array  # uint32, ascending in a row: 256 x a sparse column + its bin
    labels: Array
    weights: Array | None

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def for_splits(self) -> Array:
        """The best copy to read one column from, in the shape of `by_row`."""
        return self.by_column.reshape(-1, self.rows, 1) if len(self.by_column) else self.by_row

    def sparse_lookup(self, layout: BinLayout) -> tuple[Array, ...]:
        """What a kernel needs besides the dense bins to find any row's bin in any column."""
        return self.entry_starts, self.entries, layout.places, layout.zero_bins


@dataclass
class RowState:
    """What boosting keeps for a block of rows."""

    bins: BinnedRows
    margins: Array  # (outputs, rows) float32
    gradients: Array  # (outputs, rows, 2) float32, with the Hessians
    order: Array  # (2, rows) int32: row numbers grouped by node, for even and for odd depths
    ranges: Array  # (nodes, 2) int32: where each node's rows begin and end in `order`
    work: Array  # (nodes,) int64 scratch: the work of a batch's pairs, laid end to end


@dataclass(frozen=True)
class Magnitudes:
    """The biased binary exponents of each output's gradients and Hessians, which set their fixed-point scales."""

    totals: Array  # (outputs, 2, 2) int64: the sum of the exponents that are not 0, and their number
    largest: Array  # (outputs, 2) int64


@dataclass
class Growth:
    """The tree that is being grown. Records are those of `records.py`."""

    layout: BinLayout
    blocks: list[RowState]
    rules: Array  # one RULES
    tree: Array  # one TREE
    nodes: Array  # NODE
    candidates: Array  # CANDIDATE, for each node of a batch and each column
    # (slots, planes, bins, 2) int64. Plane 0 sums gradients and Hessians; plane 1, if there is one, counts rows.
    histograms: Array


@dataclass(frozen=True)
class Batch:
    """The nodes whose splits are found together."""

    output: int
    depth: int
    pairs: int  # no fewer than the batch has; the root counts as a pair
    first_slot: int  # pair p builds the histogram of its lighter node in slot first_slot + p
    is_last: bool  # whether its children stay leaves


@dataclass(frozen=True)
class PackedForest:
    """Finished trees, as prediction reads them."""

    steps: Array  # STEP, with links that count from the forest's first node
    values: Array  # (nodes, leaf width) float32
    category_bits: Array  # uint32: a bit for each code that does not go the way of missing values
    roots: Array  # by tree, int32; trees serve the outputs in turn
    depths: Array  # by tree, int32
    base_margins: Array  # by output, float32
