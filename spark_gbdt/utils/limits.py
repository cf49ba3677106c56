"""The size limits of a fit and a model, with the reason for each. See docs/reference/limits.md."""

from spark_gbdt.errors import DataError, GBDTError

MAX_FEATURES = 2**24  # an export names each, and SHAP values and importances have a number for each
MAX_MATRIX_COLUMNS = 2**16  # a wider matrix without names is one input column, since each costs time and memory
MAX_LISTED_FEATURES = 2**20  # with more, names and importances are made on demand
MAX_NAME_CHARACTERS = 2**30  # of all features together. Every slot repeats its column's name
MAX_COLUMNS = 2**23 - 1  # so that a column and its bin, and the bins of all columns, can be numbered in 32 bits
MAX_GPU_ROW_BYTES = 32 * 65_535  # each 32 bytes of a row's dense bins take one of a CUDA grid's rows
MAX_OUTPUTS = 10_000  # classes, labels of a row or quantiles. Each takes one of a CUDA grid's 65,535 rows
MAX_VALUES = 2**24 - 2  # of a category table, so that every code is exact as a float32, with unseen and null
MAX_ROWS = 2**40  # of a fit, so that fixed-point gradients keep 22 bits and their sum fits an int64
BLOCK_ROWS = 2**30  # kernels number a block's rows with an int32. A worker may have any number of blocks
MAX_MAGNITUDE = 1e18  # of a label or a weight, so that their product is a finite float32
MAX_WEIGHT_RATIO = 2**24  # leaves a lighter row 7 of the 31 bits in which histograms take a gradient
MAX_OBLIVIOUS_DEPTH = 16  # such a tree has every leaf, reached or not
MAX_NODES = 2**31 - 1  # of a model, whose links are int32
MAX_REPLAYED_NODES = 2**24  # of one tree, since the leaf that a row reaches is returned as a float32
MAX_JVM_MODEL_BYTES = 2_147_483_000  # Spark broadcasts a model as one Java array
MAX_CATEGORY_WORDS = 2**30 - 1  # of all splits' bits. A packed node's `route` has 30 bits for their offset


def check_limit(what: str, count: int, limit: int, remedy: str, error: type[GBDTError] = DataError) -> None:
    """Raise `error` if `count` exceeds `limit`. `what` begins the message, and has `{}` for the count."""
    if count > limit:
        before, _, after = what.rpartition("{}")  # a column's name may hold braces too
        raise error(f"{before}{count:,}{after}, and the limit is {limit:,}. {remedy}")


def check_feature_count(count: int) -> None:
    """Raise DataError if there are more than `MAX_FEATURES` features."""
    check_limit("The input has {} features", count, MAX_FEATURES, "Select some, or hash them into fewer slots.")
