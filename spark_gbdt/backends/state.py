"""The working data of the boosting and scoring kernels: NumPy or CuPy arrays, in one layout for both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spark_gbdt.backends.bins import BinLayout, BinnedRows, ColumnLayout
from spark_gbdt.backends.records import KEY_RANGE
from spark_gbdt.utils.arrays import Array


@dataclass
class RowState:
    """The boosting state of a block of rows, or of the block's rows whose keys are in `key_range`."""

    bins: BinnedRows
    margins: Array  # (outputs, rows) float32
    # (outputs, rows, 2) float32 gradients and Hessians. With vector leaves, an extra output holds their random
    # projection.
    gradients: Array
    leaves: Array  # int32: each row's leaf, if leaf values are fitted after growth
    order: Array  # (2, rows in the range) int32: row numbers by node. The root's are in the first half
    ranges: Array  # (nodes, 2) int32: where a node's rows begin and end in `order`, while its histogram is built
    work: Array  # (nodes,) int64 scratch: the cumulative work of a level's sibling pairs
    layer: int = 0  # the histogram layer that these rows are summed into
    key_range: tuple[int, int] = (0, KEY_RANGE)

    @property
    def owns_gradients(self) -> bool:
        """False for the tail of an ordered-boosting fold, which shares the gradients of the fold's body."""
        return not self.key_range[0]

    def of_output(self, output: int) -> "RowState":
        """Return a view of one output, for a loss that treats each output separately."""
        selected, labels = slice(output, output + 1), self.bins.labels
        bins = self.bins if labels.ndim == 1 else replace(self.bins, labels=labels[:, output])
        return replace(self, bins=bins, margins=self.margins[selected], gradients=self.gradients[selected])


class RowSamplingState(NamedTuple):
    """The rule that turns a uniform random number into a row's sampling weight.

    With BY_COUNT, the weight is the number of entries of `table` at or below the random number. With BY_QUANTILE, it is
    the entry that the number indexes. With BY_SIZE, it is 1 / p if the number is below p, and otherwise 0, where p is
    the entry for the bucket of the row's gradient magnitude.
    """

    method: int
    table: Array  # float64
    hessian_factor: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class GradientScaleStats:
    """Statistics of the biased binary exponents of each output's gradients and Hessians.

    They set the fixed-point scales. The second axis is 0 for gradients and 1 for Hessians.
    """

    totals: Array  # (outputs, 2, 2) int64: the sum of the exponents that are not 0, and their number
    largest: Array  # (outputs, 2) int64

    def __getitem__(self, outputs: int | slice) -> "GradientScaleStats":
        return GradientScaleStats(self.totals[outputs], self.largest[outputs])


class RankedRows(NamedTuple):
    """A worker's rows, sorted by query and then by descending score. The arrays are in that order."""

    firsts: Array  # int64: the index at which the row's query begins
    ends: Array
    scores: Array  # float32
    gains: Array  # float32: the gain divided by the query's ideal DCG, or the label if pairs have no NDCG weights


@dataclass
class TreeWorkspace:
    """The working arrays of the tree that is being grown. `records.py` defines the record types."""

    layout: BinLayout
    selection: ColumnLayout
    blocks: list[RowState]
    evaluation_blocks: list[RowState]  # rows that only get the trees added to their margins, for metrics
    counts_rows: bool
    lists_root: bool  # whether row sampling lists the root's rows; otherwise the root has all rows, in order
    # (columns, 1 + words) int64: each column's monotone direction, and then a bit for each interaction group that
    # contains it. It has no rows if there are no constraints.
    constraints: Array
    split_params: Array  # one SPLIT_PARAMS
    tree: Array  # one TREE
    nodes: Array  # NODE
    candidates: Array  # CANDIDATE, for each node of a `NodeBatch` and each selected column
    # The histogram pool: (histograms, layers, bins, 2) int64. Layer 0 sums gradients and Hessians. Either layer 1
    # counts rows, or the layers from 1 on are the bodies and tails of the ordered-boosting folds.
    histograms: Array
    # For each split of an oblivious level, by last left bin and side of missing values: the two terms of its score, and
    # the left children's Hessian sum.
    level_scores: Array
    ranked_bins: Array  # uint8: the order in which an oblivious tree takes a categorical column's bins
    scratch: Any = None  # from the back end's `allocate_scratch`. No other code looks into it

    @property
    def tables(self) -> tuple[Array, Array]:
        """The TREE record and the node table, which most kernels take together."""
        return self.tree, self.nodes

    def in_layer(self, layer: int) -> list[RowState]:
        """Return the blocks that are summed into this histogram layer."""
        return [block for block in self.blocks if block.layer == layer]


class Level(NamedTuple):
    """The nodes at one depth of the tree, as the host knows them."""

    output: int
    depth: int
    pairs: int  # an upper bound on the number of sibling pairs; the root counts as a pair
    first_histogram: (
        int  # until the pool is full, pair p builds its lighter node's histogram at index first_histogram + p
    )
    is_last: bool  # whether its children stay leaves

    @property
    def end_histogram(self) -> int:
        """The pool index after the last histogram that this level builds."""
        return self.first_histogram + self.pairs


class NodeBatch(NamedTuple):
    """The nodes of a level whose histograms are built together. An item is a sibling pair or a single node."""

    level: Level
    items: int  # an upper bound on the number of items
    first_histogram: int
    members: int  # the nodes in an item: 1 or 2


@dataclass(frozen=True)
class PackedForest:
    """Finished trees in flat arrays, as the prediction kernels read them."""

    nodes: Array  # PACKED_NODE records, whose child links count from the first node of the first tree
    values: Array  # (nodes, leaf width) float32
    category_bits: Array  # uint32: a bit for each code that does not go the way of missing values
    roots: Array  # by tree, int32; trees serve the outputs in turn
    depths: Array  # by tree, int32
    base_margins: Array  # by output, float32
    is_oblivious: bool = False  # whether every tree is complete, in level order, and has one split for each level

    def moved(self, move: Callable[[Array], Array]) -> "PackedForest":
        """Return a copy whose arrays have been moved by `move`, such as to a GPU."""
        return replace(self, **{name: move(array) for name, array in vars(self).items() if name != "is_oblivious"})


@dataclass(frozen=True)
class ShapWalk:
    """The traversal of a `PackedForest` that the SHAP kernels follow.

    A player is a feature, or a feature combination, that has splits.
    """

    visits: Array  # VISIT
    first_visits: Array  # int64: each tree's first visit, and then the end of the last tree's
    # (traversals, nodes, row states, 2, SHAP_POINTS) float32: the factor by which the edge multiplies a path's product,
    # and the factor by which the sum below the edge is credited to its player.
    factors: Array
    players: int
    levels: int  # the number of levels in the deepest tree

    def moved(self, move: Callable[[Array], Array]) -> "ShapWalk":
        """Return a copy whose arrays have been moved by `move`, such as to a GPU."""
        return replace(self, **{name: move(getattr(self, name)) for name in ("visits", "first_visits", "factors")})
