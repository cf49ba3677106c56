"""The record types and constants that kernels share. The CUDA back end generates its C declarations from them."""

import numpy as np


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# A node of the tree that is being grown. Sums are fixed-point; gain, cover and value are in the label's units.
NODE = _record(
    sum_gradients="i8",
    sum_hessians="i8",
    left_gradients="i8",
    left_hessians="i8",
    gain="f8",  # positive if the node has a split
    cover="f8",
    value="f4",
    column="i4",
    last_left_bin="i4",  # of a numeric split
    left="i4",  # the right child is the next node; a leaf links to itself
    parent="i4",
    histogram="i4",  # the index of its histogram in the pool
    left_bins="(8,)u4",  # a bit for each bin that goes left; all set in a leaf
    key="u8",  # a hash of its path from the root, which seeds its feature sampling
    depth="i4",
    # These fields rank the splits of a leaf-wise tree, on the GPU only. A node's `leader` is its nearest ancestor with
    # less gain. Best-first growth splits the node right after its leader, the better nodes that have the same leader,
    # and all the nodes that those lead.
    leader="i4",
    followers="i4",  # the number of splits that this node leads, directly or through others
    ahead="i4",  # the number of splits between its leader's and this node's
)

# The best split of one node on one column.
CANDIDATE = _record(
    score="f8",  # the sum of both children's scores; 0 if no split is allowed
    left_gradients="i8",
    left_hessians="i8",
    last_left_bin="i4",  # -1 for a categorical split
    missing_goes_left="i4",
    left_bins="(8,)u4",  # of a categorical split
)

_SPLIT_PARAM_FIELDS = {
    "step_size": "f8",
    "l2": "f8",
    "l1": "f8",
    "min_gain": "f8",
    "min_hessian": "f8",
    "max_step": "f8",
    "noise": "f8",  # the variance of the noise on an oblivious tree's scores, times the root's Hessian sum
    "statistic_cost": "f8",  # the extra gain required of a split on a target statistic, times the root's Hessian sum
    "first_statistic": "i8",  # the first target-statistic column
    "min_rows": "i8",
    "max_splits": "i8",  # the maximum number of splits in a leaf-wise tree, or 0
    "group_words": "i8",  # the number of words in each column's interaction constraints, or 0
    "seed": "u8",
    # The numbers of features sampled for a tree, from those for a level, and from those for a node.
    "tree_features": "i4",
    "level_features": "i4",
    "node_features": "i4",
    "is_cosine": "i4",
    "folds": "i4",
    "magnitude_bits": "i4",  # every fixed-point gradient and Hessian is below 2 to this power
}

# The split parameters of the next tree, in the label's units. The host writes them.
SPLIT_PARAMS = _record(**_SPLIT_PARAM_FIELDS)

# The state of the tree that is being grown: its split parameters on the fixed-point scales, and the nodes to be split
# next. The `level` is a `state.Level`, and the `batch` is a `state.NodeBatch` of it.
TREE = _record(
    **_SPLIT_PARAM_FIELDS,
    gradient_scale="f8",
    hessian_scale="f8",
    level_first="i4",  # the level's first node. A level is the root, or the sibling pairs at the end of the node table
    level_size="i4",
    batch_first="i4",  # the first of the level's nodes whose histograms are being processed
    batch_size="i4",
    members="i4",  # 2 if one sibling of each pair is built and the other found by subtraction, 1 if each node is built
    chosen="i4",  # the index of the candidate chosen for an oblivious level, or -1
)

# A node of a finished tree, as prediction reads it. A leaf sends every row "right", to itself.
PACKED_NODE = _record(
    feature="i4",
    threshold="f4",
    left="i4",
    route="i4",  # bit 0: missing goes left; the rest: 1 + the first word of its category bits, or 0 if numeric
)

# One of the three visits to a split in TreeSHAP's depth-first traversal. An edge is named by its lower node, and a
# player is a feature or a feature combination that gets a SHAP value.
VISIT = _record(
    move="i4",  # DOWN the left edge, ACROSS to the right one, or UP from that
    node="i4",
    left="i4",
    player="i4",
    depth="i4",  # of the children
    earlier="i4",  # the depth of the nearest edge above that has the same player, or 0
    meets_leaf="i4",
    padding="i4",
)

STRUCTS = {
    "Node": NODE,
    "Candidate": CANDIDATE,
    "SplitParams": SPLIT_PARAMS,
    "Tree": TREE,
    "PackedNode": PACKED_NODE,
    "Visit": VISIT,
}

BINS = 256  # the maximum number of bins in a column; bin 0 holds missing values
NARROW_BINS = 16  # a column with at most this many bins is searched by one GPU thread
COLUMNS_PER_SLOT = 4  # the maximum number of columns in one byte of a row
SQUARED, LOGISTIC, QUANTILE, HUBER, TWEEDIE, SOFTMAX, INDICATORS = range(7)  # the last is squared loss on 0 or 1
# Bounds on the terms of Tweedie's gradient, which keep it a normal float, and finite once it is weighted.
MIN_TERM, MAX_TERM = 1e-30, 1e19
SUM_BUCKETS = 512  # the buckets of an exact sum: one for every four binary exponents of a float64
TERM_BITS = 24  # the bits of each term that an exact sum keeps
MIN_SCORE_GAP = 0.01  # added to the score difference that divides a LambdaMART pair's weight
# This times a random signed 24-bit integer has variance 1. Random signs alone would let mirrored outputs cancel.
SKETCH_UNIT = 1.75 * 2.0**-23
MAX_PARTNERS = 256  # the maximum number of rows that a row is paired with, in pairwise ranking without NDCG weights
BY_COUNT, BY_QUANTILE, BY_SIZE = range(3)  # see `RowSamplingState`
SIZE_SHIFT, SIZE_BUCKETS = 20, 2048  # a gradient magnitude's bucket is the leading bits of its float32
KEY_RANGE = 2**32  # the number of values that the high 32 bits of a row's key can take
FOLDS = 5  # the folds of ordered boosting. Each is half as long as the last, so more would hardly change a score
MIX_OFFSET, MIX_FIRST, MIX_SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64
SHUFFLE_ROUNDS = 6  # the rounds of the Feistel permutation that samples features
NO_SCORE = -1e300  # marks an oblivious candidate that has no allowed split
MIN_GAIN = 1e-300  # the gain recorded for a node that its oblivious level's split does not improve
TYPICAL_BITS = 19  # a fixed-point gradient of the mean binary exponent is near 2^20
MAX_LISTED_CATEGORIES = 32  # the most categories that one split lists; larger sets mostly fit noise
MIN_RELATIVE_GAIN = 2.0**-45  # as a fraction of the children's score; a smaller gain is rounding error
MIN_HESSIAN = 1e-16
MIN_EXPONENT = -60.0  # the lowest argument of `exp`, which keeps every probability a normal float32
DOWN, ACROSS, UP = range(3)
FOLLOWS, STRAYS, HAD_STRAYED = range(3)  # whether a row takes all edges of one player, down to a given edge
SHAP_POINTS = 4  # the quadrature points evaluated in one traversal of a tree
SHAP_PARTIAL_SUMS = 16  # partial sums that the boosting rounds add to in turn, so that few rows can still fill a GPU
BOOLEANS, SIGNED, UNSIGNED, FLOATS, DECIMALS, TIMESTAMPS = range(6)  # the kinds of number in an uploaded column

CONSTANTS = {name: value for name, value in globals().items() if name.isupper() and isinstance(value, int | float)}
