"""The records and constants that kernels share. The CUDA back end writes its C declarations from them."""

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
    slot="i4",  # of its histogram in the pool
    left_bins="(8,)u4",  # a bit for each bin that goes left; all set in a leaf
)

# The best split of one node on one column.
CANDIDATE = _record(
    score="f8",  # of both children; 0 if no split is allowed
    left_gradients="i8",
    left_hessians="i8",
    last_left_bin="i4",  # -1 for a categorical split
    missing_goes_left="i4",
    left_bins="(8,)u4",  # of a categorical split
)

# The regularisers, in the label's units.
RULES = _record(
    step_size="f8",
    l2="f8",
    l1="f8",
    min_gain="f8",
    min_hessian="f8",
    max_step="f8",
    min_rows="i8",
    magnitude_bits="i8",  # every fixed-point gradient and Hessian is below 2 to this power
)

# The tree that is being grown: its scales, the regularisers on those scales, and the batch of nodes to be split next.
TREE = _record(
    gradient_scale="f8",
    hessian_scale="f8",
    step_size="f8",
    l2="f8",
    l1="f8",
    min_gain="f8",
    min_hessian="f8",
    max_step="f8",
    min_rows="i8",
    batch_first="i4",  # the root alone, or pairs of siblings at the end of the node table
    batch_size="i4",
)

# A node of a finished tree, as prediction reads it. A leaf sends every row "right", to itself.
STEP = _record(
    feature="i4",
    threshold="f4",
    left="i4",
    route="i4",  # bit 0: missing goes left; the rest: 1 + the first word of its category bits, or 0 if numeric
)

STRUCTS = {"Node": NODE, "Candidate": CANDIDATE, "Rules": RULES, "Tree": TREE, "Step": STEP}

BINS = 256  # of a column; bin 0 holds missing values
SQUARED, LOGISTIC, SOFTMAX = range(3)
TYPICAL_BITS = 19  # a fixed-point gradient of the mean binary exponent is near 2^20
MAX_LISTED_CATEGORIES = 32  # of one split; larger sets mostly fit noise
LEAST_RELATIVE_GAIN = 2.0**-45  # of the children's score; less is rounding error
LEAST_HESSIAN = 1e-16
LEAST_EXPONENT = -60.0  # of `exp`, which keeps every probability a normal float32

CONSTANTS = {name: value for name, value in globals().items() if name.isupper() and isinstance(value, int | float)}
