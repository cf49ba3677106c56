"""Finds the cuts of numeric features with a distributed weighted quantile sketch.

Values are counted by their order-preserving 32-bit keys in equal-width buckets, which workers merge by integer sum.
Each further round subdivides the buckets that are still too coarse. No step depends on how the rows are ordered or
partitioned.
"""

from collections.abc import Sequence

import numpy as np

from spark_gbdt.backends.bins import KeyRanges
from spark_gbdt.backends.devices import Backend
from spark_gbdt.binning.cuts import ZERO_KEY, SketchBuckets, choose_cuts, find_heavy_buckets
from spark_gbdt.binning.missing_as_zero import ValueShares
from spark_gbdt.binning.sparse_cuts import WeightedBatches, divide_numeric_features, find_shares, find_sparse_cuts
from spark_gbdt.collective.base import Collective, agree_on_scale, to_integer_weights
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.params.lightgbm_zero import outside_lightgbm_zero
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.sparse import FeatureCounts

_FIRST_ROUND_BITS = 12
_MIN_BITS, _MAX_BITS = 4, 12  # a later round splits a bucket into at most 2**bits parts
_BUCKETS_PER_BIN = 4
_FEATURES_AT_ONCE = 256
_LAST_KEY = 2**32 - 1


class _FeatureSketch:
    """One feature's finished buckets, and the key ranges that the next round will count.

    Range `i` covers the keys from `lows[i]` to `highs[i]` inclusive, in buckets of 2**`shifts[i]` keys.
    """

    def __init__(self, feature: int, max_bins: int) -> None:
        self.feature = feature
        self.cuts: np.ndarray | None = None  # None until no bucket is too coarse
        self.weight = 0  # the total weight of the values that are not missing
        self.zero_weight = self.mode_weight = 0  # the weights of 0, which never shares a bucket, and of the mode
        self._finished = np.empty((3, 0), np.int64)  # finished buckets; the rows are the fields of `SketchBuckets`
        self.lows, self.highs = np.array([0], np.int64), np.array([_LAST_KEY], np.int64)
        self.shifts = np.array([32 - _FIRST_ROUND_BITS], np.int64)
        self._max_bins = max_bins

    def absorb(self, counted: np.ndarray) -> None:
        """Add a round's non-empty buckets, int64 (3, buckets), and then set either the cuts or the next ranges."""
        if self._finished.size:
            counted = np.concatenate([self._finished, counted], axis=1)
            counted = counted.take(counted[0].argsort(kind="stable"), axis=1)
        buckets = SketchBuckets(*counted)
        heavy, self.weight = find_heavy_buckets(buckets, self._max_bins), int(buckets.weights.sum())
        limit = (self.weight - int(buckets.weights[heavy].sum())) // (_BUCKETS_PER_BIN * self._max_bins)
        may_fit_one_bin_each = len(heavy) <= self._max_bins
        coarse = (buckets.lows < buckets.highs) & (buckets.weights > (0 if may_fit_one_bin_each else limit))
        if not coarse.any():
            self.cuts, self._finished = choose_cuts(buckets, heavy, self._max_bins), counted[:, :0].copy()
            self.zero_weight = int(buckets.weights[buckets.lows == ZERO_KEY].sum())
            self.mode_weight = int(buckets.weights[buckets.lows == buckets.highs].max(initial=0))
            return
        self._finished = counted.compress(~coarse, axis=1)
        self.lows, self.highs = buckets.lows[coarse], buckets.highs[coarse]
        bits = np.clip(_bit_length(buckets.weights[coarse] / max(limit, 1)) + 1, _MIN_BITS, _MAX_BITS)
        self.shifts = np.maximum(_bit_length(self.highs - self.lows) - bits, 0)


def find_cuts(
    dataset: Dataset, value_counts: FeatureCounts, max_bins: int, backend: Backend, collective: Collective
) -> tuple[dict[int, np.ndarray], dict[int, ValueShares]]:
    """Return the ascending float32 cuts of each numeric feature that can split, and the shares of its values.

    `backend` must be able to read the dataset's matrices.
    """
    weights = [batch.weights for batch in dataset.training if batch.weights is not None]
    scale = agree_on_scale(weights, sum(dataset.rows), collective)
    batches = [
        (batch.load_matrix, None if batch.weights is None else to_integer_weights(batch.weights, scale))
        for batch in dataset.training
    ]
    sketched, sparse = divide_numeric_features(dataset, value_counts)
    numeric = sketched.tolist()
    cuts = find_sparse_cuts(sparse, value_counts[sparse], batches, max_bins, collective)
    shares = find_shares(dataset, sparse, value_counts[sparse], collective)
    batch_weights = [
        len(batch.labels) if row_weights is None else int(row_weights.sum())
        for batch, (_, row_weights) in zip(dataset.training, batches, strict=True)
    ]
    total = np.array([sum(batch_weights)], np.int64)
    collective.sum(total)
    for first in range(0, len(numeric), _FEATURES_AT_ONCE):
        sketches = [_FeatureSketch(feature, max_bins) for feature in numeric[first : first + _FEATURES_AT_ONCE]]
        while unfinished := [sketch for sketch in sketches if sketch.cuts is None]:
            _count_round(unfinished, batches, backend, collective)
        for sketch in sketches:
            # A feature with one value has no cuts, but can still split that value from missing ones.
            if sketch.cuts is not None and (len(sketch.cuts) or 0 < sketch.weight < total[0]):
                cuts[sketch.feature] = sketch.cuts
            zeros, weight = sketch.zero_weight, int(total[0])
            shares[sketch.feature] = ValueShares(zeros / weight, zeros == sketch.mode_weight, sketch.weight < weight)
    if dataset.is_for_lightgbm:
        cuts = {feature: outside_lightgbm_zero(feature_cuts) for feature, feature_cuts in cuts.items()}
    return cuts, shares


def _count_round(
    sketches: Sequence[_FeatureSketch], batches: WeightedBatches, backend: Backend, collective: Collective
) -> None:
    """Count all workers' rows in the buckets of each sketch's ranges, and pass the results to the sketches."""
    lows = np.concatenate([sketch.lows for sketch in sketches])
    highs = np.concatenate([sketch.highs for sketch in sketches])
    shifts = np.concatenate([sketch.shifts for sketch in sketches])
    first_ranges = np.cumsum([0, *(len(sketch.lows) for sketch in sketches)])
    first_buckets = np.concatenate([[0], np.cumsum(((highs - lows) >> shifts) + 1)])
    features = [sketch.feature for sketch in sketches]
    tables = (features, first_ranges, lows, highs, shifts, first_buckets)
    ranges = KeyRanges(*(backend.to_device(np.array(table, np.uint32)) for table in tables))

    weights = backend.xp.zeros(int(first_buckets[-1]), np.int64)
    extremes = backend.xp.zeros((len(weights), 2), np.int64)
    for load_matrix, row_weights in batches:
        backend.count_buckets(load_matrix(), row_weights, ranges, weights, extremes)
    collective.sum(weights)
    collective.max(extremes)

    # Most buckets of the first round are empty, so they are dropped before the copy to the host.
    filled = backend.xp.flatnonzero(weights)
    counted = to_host(backend.xp.stack([_LAST_KEY - extremes[:, 0][filled], extremes[:, 1][filled], weights[filled]]))
    bounds = to_host(backend.xp.searchsorted(filled, backend.to_device(first_buckets[first_ranges]))).tolist()
    for sketch, begin, end in zip(sketches, bounds, bounds[1:], strict=False):
        sketch.absorb(counted[:, begin:end])


def _bit_length(values: np.ndarray) -> np.ndarray:
    return np.frexp(values.astype(np.float64))[1].astype(np.int64)
