"""Chooses the cuts between a feature's bins from its quantile sketch.

A key is an unsigned 32-bit integer that sorts in the same order as the float32 value that it stands for.
"""

import heapq
from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from spark_gbdt.utils.arrays import ordered_bits, running_sums

ZERO_KEY = 2**31


class SketchBuckets(NamedTuple):
    """Disjoint, non-empty ranges of a feature's values, in ascending order. The arrays are int64 (buckets,)."""

    lows: np.ndarray  # the key of the smallest value in each bucket
    highs: np.ndarray  # the key of the largest value
    weights: np.ndarray


def choose_cuts(buckets: SketchBuckets, heavy: np.ndarray, max_bins: int) -> np.ndarray:
    """Return at most `max_bins - 1` ascending float32 cuts. A value below a cut belongs to a bin before it."""
    fits_one_bin_each = len(buckets.weights) <= max_bins
    starts = np.arange(1, len(buckets.weights)) if fits_one_bin_each else _find_bin_starts(buckets, heavy, max_bins)
    return find_midpoints(buckets.highs[starts - 1], buckets.lows[starts])


def find_heavy_buckets(buckets: SketchBuckets, max_bins: int) -> np.ndarray:
    """Return a mask of the heavy buckets: single values with enough weight to get a separate bin.

    Values are tried heaviest first. One qualifies if it weighs as much as the mean of the remaining bins, unless that
    would leave the ranges of lighter values too few bins to keep each within twice the mean.
    """
    heavy = np.zeros(len(buckets.weights), bool)
    light_weight, light_bins = int(buckets.weights.sum()), max_bins
    if len(heavy) <= max_bins or int(buckets.weights.max()) * light_bins < light_weight:
        return heavy
    candidates = np.where(buckets.lows == buckets.highs, buckets.weights, 0)
    before = running_sums(buckets.weights)
    # The light range `i`, which may be empty, lies between the buckets `bounds[i]` and `bounds[i + 1]`.
    bounds, ranges = [-1, len(heavy)], np.array([light_weight], np.int64)
    while light_bins > 1:
        bucket = int(candidates.argmax())
        weight = int(candidates[bucket])
        if weight * light_bins < light_weight:
            break
        candidates[bucket], at = 0, bisect_left(bounds, bucket)
        halves = (before[bucket] - before[bounds[at - 1] + 1], before[bounds[at]] - before[bucket + 1])
        divided = np.concatenate([ranges[: at - 1], halves, ranges[at:]])
        largest_bin = 2 * (light_weight - weight) / (light_bins - 1)
        if np.ceil(divided / largest_bin).sum() < light_bins:
            heavy[bucket], ranges, light_weight, light_bins = True, divided, light_weight - weight, light_bins - 1
            bounds.insert(at, bucket)
    return heavy


def _find_light_ranges(buckets: SketchBuckets, heavy: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first bucket, the end and the weight of each range of consecutive buckets that are not heavy."""
    begins, ends = np.flatnonzero(np.diff(heavy, prepend=True, append=True)).reshape(-1, 2).T
    return begins, ends, np.add.reduceat(np.where(heavy, 0, buckets.weights), begins)


def _find_bin_starts(buckets: SketchBuckets, heavy: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the first bucket of every bin but the first. Each range between heavy values is cut at its quantiles."""
    is_start = np.zeros(len(heavy) + 1, bool)
    ranges = [(0, len(heavy), max_bins)]
    if heavy.any():
        is_start[:-1] = heavy
        is_start[1:] |= heavy
        begins, ends, weights = _find_light_ranges(buckets, heavy)
        ranges = list(zip(begins, ends, _allocate_bins(weights.tolist(), max_bins - int(heavy.sum())), strict=True))
    for begin, end, bins in ranges:
        cumulative = np.zeros(end - begin + 1)
        cumulative[1:] = buckets.weights[begin:end].cumsum()
        quantiles = np.arange(1, bins) * cumulative[-1] / bins
        above = cumulative.searchsorted(quantiles)
        is_start[begin + above - (quantiles - cumulative[above - 1] < cumulative[above] - quantiles)] = True
    return is_start[1:-1].nonzero()[0] + 1


def _allocate_bins(weights: list[int], bins: int) -> list[int]:
    """Give each range one bin, and each further bin to the range whose bins are then the heaviest."""
    shares = [1] * len(weights)
    queue = sorted((-float(weight), index) for index, weight in enumerate(weights))
    for _ in range(bins - len(weights)):
        index = queue[0][1]
        shares[index] += 1
        heapq.heapreplace(queue, (-float(weights[index]) / shares[index], index))
    return shares


def to_keys(values: np.ndarray) -> np.ndarray:
    """Return the keys of float32 values, as int64. No value may be NaN, subnormal or -0.0."""
    return ordered_bits(values).astype(np.int64)


def from_keys(keys: np.ndarray) -> np.ndarray:
    """Return the float32 values that the keys stand for."""
    return np.where(keys >= 2**31, keys - 2**31, 2**32 - 1 - keys).astype(np.uint32).view(np.float32)


def find_midpoints(keys_below: np.ndarray, keys_above: np.ndarray) -> np.ndarray:
    """Return a float32 cut between each pair of keys: the midpoint of their values, with subnormals flushed to 0.

    If the midpoint is not above the lower value, the cut is the upper value.
    """
    below, above = from_keys(keys_below), from_keys(keys_above)
    with np.errstate(invalid="ignore", under="ignore"):
        middle = ((below.astype(np.float64) + above) / 2).astype(np.float32)
    middle[np.abs(middle) < np.finfo(np.float32).tiny] = 0
    return np.where(middle > below, middle, above)
