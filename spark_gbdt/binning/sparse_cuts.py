"""Counts each feature's non-zero values, and finds the cuts of mostly-zero features in a wide table.

Such a table has too many features to sketch each in turn. Its sparse features share a budget of bins, because one
histogram would be larger than the data if each had the full number.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from spark_gbdt.binning.cuts import ZERO_KEY, find_midpoints, to_keys
from spark_gbdt.binning.missing_as_zero import ValueShares
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import count_rows_where
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.utils.arrays import Array, namespace, running_sums, to_host
from spark_gbdt.utils.sparse import SPARSE_SHARE, FeatureCounts, SparseMatrix, is_not_zero

WIDE_FEATURES = 4096  # a table with more features is called wide
_SHARED_BINS = 2**19  # the budget that the sparse features share
_MIN_BINS_PER_FEATURE = 6  # what each gets besides its share
_VALUES_AT_ONCE = 1 << 22
_MAX_PASSES = 16

# For each batch: a function that loads its matrix, and its rows' integer weights (None if unweighted).
WeightedBatches = Sequence[tuple[Callable[[], Array], Array | None]]


def count_values(dataset: Dataset, collective: Collective) -> FeatureCounts:
    """Return for each feature the number of rows, over all workers, in which it is not 0.

    A dense table that is not wide is not read: all its rows count for every feature.
    """
    if not dataset.is_sparse and dataset.width <= WIDE_FEATURES:
        return FeatureCounts(np.arange(dataset.width), np.full(dataset.width, sum(dataset.rows), np.int64))
    return count_rows_where(is_not_zero, dataset.training, dataset.width, collective)


def divide_numeric_features(dataset: Dataset, value_counts: FeatureCounts) -> tuple[np.ndarray, np.ndarray]:
    """Return the numeric features to sketch, and the mostly-zero ones of a wide table, for `find_sparse_cuts`.

    A feature that is 0 in every row is in neither, since it cannot split.
    """
    is_numeric = ~np.isin(value_counts.features, list(dataset.schema.categories))
    is_sparse = (value_counts.counts < SPARSE_SHARE * sum(dataset.rows)) & (dataset.width > WIDE_FEATURES)
    return value_counts.features[is_numeric & ~is_sparse], value_counts.features[is_numeric & is_sparse]


def find_shares(
    dataset: Dataset, features: np.ndarray, counts: np.ndarray, collective: Collective
) -> dict[int, ValueShares]:
    """Return the shares of the values of these mostly-zero features, which are not 0 in `counts` rows."""
    if not len(features):
        return {}
    missing = count_rows_where(lambda values: values != values, dataset.training, dataset.width, collective)
    found = zip(features.tolist(), (counts / sum(dataset.rows)).tolist(), missing[features].tolist(), strict=True)
    return {feature: ValueShares(1 - filled, True, rows > 0) for feature, filled, rows in found}


def find_sparse_cuts(
    features: np.ndarray,
    counts: np.ndarray,
    batches: WeightedBatches,
    max_bins: int,
    collective: Collective,
) -> dict[int, np.ndarray]:
    """Return the ascending float32 cuts of each of `features`, which are not 0 in `counts` rows.

    Each worker receives the distinct values and weights of some features, and computes their exact quantiles.
    """
    if not len(features):
        return {}
    cumulative = running_sums(counts + 1)
    shared_bins = (counts * (_SHARED_BINS / cumulative[-1])).astype(np.int64)
    limits = FeatureCounts(features, np.minimum(_MIN_BINS_PER_FEATURE + shared_bins, max_bins))
    passes = min(-(-int(cumulative[-1]) // (_VALUES_AT_ONCE * collective.size)), _MAX_PASSES)
    shares = passes * collective.size
    bounds = cumulative.searchsorted([int(cumulative[-1]) * share // shares for share in range(shares + 1)])
    found = []
    for first in range(0, shares, collective.size):
        by_worker = bounds[first : first + collective.size + 1]
        buckets = _count_local_values(features[by_worker[0] : by_worker[-1]], batches)
        ends = buckets[:, 0].searchsorted(np.append(features, features[-1] + 1)[by_worker[1:-1]] << 32)
        received = collective.all_to_all([part.tobytes() for part in np.split(buckets, ends)])
        buckets = _merge_counts([np.frombuffer(payload, np.int64).reshape(-1, 2) for payload in received])
        gathered = collective.all_gather(_find_cuts(buckets, limits).tobytes())
        found += [np.frombuffer(payload, np.int32) for payload in gathered]
    cut_features, cuts = np.concatenate(found).reshape(-1, 2).T
    by_feature = np.split(cuts.copy().view(np.float32), cut_features.searchsorted(features[1:]))
    return dict(zip(features.tolist(), by_feature, strict=True))


def _count_local_values(features: np.ndarray, batches: WeightedBatches) -> np.ndarray:
    """Return this worker's distinct values as ascending int64 rows of (feature << 32 | key, weight).

    Every feature has a row for the value 0, with a weight of 0.
    """
    parts = [np.column_stack([(features << 32) | ZERO_KEY, np.zeros_like(features)])]
    for load_matrix, row_weights in batches:
        for rows, entry_features, values in _iterate_entries(load_matrix(), features):
            counted = is_not_zero(values) & (values == values)
            keys = (entry_features[counted].astype(np.int64) << 32) | to_keys(values[counted])
            if row_weights is None:
                parts.append(np.column_stack(np.unique(keys, return_counts=True)))
            else:
                parts.append(_merge_counts([np.column_stack([keys, to_host(row_weights)[rows[counted]]])]))
    return _merge_counts(parts)


def _iterate_entries(matrix: Array, features: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the (rows, features, values) of the matrix's sparse entries in `features`, a part at a time."""
    if isinstance(matrix, SparseMatrix):
        rows, columns, values = matrix.select_columns(features).entries()
        yield rows, features[columns], values
        return
    step = max(1, 4 * _VALUES_AT_ONCE // matrix.shape[1])
    for first in range(0, len(matrix), step):
        part = matrix[first : first + step][:, namespace(matrix).asarray(features)]
        rows, columns, values = SparseMatrix.of_dense(part).entries()
        yield first + rows, features[columns], values


def _merge_counts(parts: list[np.ndarray]) -> np.ndarray:
    """Merge arrays of (feature and key, weight) into one sorted array, and sum the weights of equal keys."""
    buckets = np.concatenate(parts)
    buckets = buckets.take(buckets[:, 0].argsort(kind="stable"), axis=0)
    firsts = np.flatnonzero(np.diff(buckets[:, 0], prepend=-1))
    return np.column_stack([buckets[firsts, 0], np.add.reduceat(buckets[:, 1], firsts)])


def _find_cuts(buckets: np.ndarray, limits: FeatureCounts) -> np.ndarray:
    """Return ascending int32 rows of (feature, bit pattern of a float32 cut). `limits` has each feature's maximum bins.

    The value 0 gets a separate bin, and the other values are cut at their quantiles.
    """
    features, keys, weights = buckets[:, 0] >> 32, buckets[:, 0] & 0xFFFFFFFF, buckets[:, 1]
    is_first = np.diff(features, prepend=-1) > 0
    firsts, groups = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    sizes, bin_limits = np.diff(firsts, append=len(buckets)), limits[features[firsts]]
    cumulative = np.cumsum(weights) - weights  # the sum may overflow, but differences within one feature stay correct
    bins_per_weight = (bin_limits - 2) / np.maximum(np.add.reduceat(weights, firsts), 1)
    quantiles = np.floor((cumulative - cumulative[firsts][groups] + weights / 2) * bins_per_weight[groups])
    quantiles = np.minimum(quantiles, bin_limits[groups] - 3)
    is_zero = keys == ZERO_KEY
    is_start = (np.diff(quantiles, prepend=0) > 0) | (sizes <= bin_limits)[groups] | is_zero | np.roll(is_zero, 1)
    starts = np.flatnonzero(is_start & ~is_first)
    # Two bins cannot keep 0 apart from both signs.
    ranks = np.arange(len(starts)) - starts.searchsorted(firsts)[groups[starts]]
    starts = starts[ranks < bin_limits[groups[starts]] - 1]
    cuts = find_midpoints(keys[starts - 1], keys[starts])
    return np.column_stack([features[starts].astype(np.int32), cuts.view(np.int32)])
