"""Pairs up the rows of a sample that have equal values, and ranks values so that pairs can be compared."""

import math
from collections.abc import Iterable

import numpy as np

from spark_gbdt.backends.hashing import mixed
from spark_gbdt.utils.arrays import mark_runs, number_runs, unsort


def hash_columns(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Hash each row's values in these integer columns to a uint64."""
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        hashes = mixed(hashes + column)
    return hashes


def pair_rows(hashes: np.ndarray, max_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pair each row with the next row that has its hash, unless more than `max_rows` rows have it.

    Return the earlier rows, the later rows, and for each pair whether it is the first of its hash.
    """
    rows = len(hashes)
    bits = np.uint64(rows.bit_length())
    packed = np.sort(hashes << bits | np.arange(rows, dtype=np.uint64))
    is_first = mark_runs(packed >> bits)
    firsts, runs = number_runs(is_first)
    later = np.flatnonzero(~is_first & (np.diff(firsts, append=rows) <= max_rows)[runs])
    left, right = ((packed[places] & np.uint64(2 ** int(bits) - 1)).astype(np.int64) for places in (later - 1, later))
    return left, right, is_first[later - 1]


def count_equal(values: np.ndarray) -> np.ndarray:
    """Return for each value how often it occurs."""
    _, numbers, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[numbers]


def measure_dispersion(classes: Iterable[np.ndarray]) -> float:
    """Return by how many standard deviations the counts of equal hashes vary more than Poisson counts do.

    Sampling with replacement gives about 0, equally many copies give less, and recurring events more. It compares
    factorial moments, since those hold for a sample of the rows too. The result is the highest of the classes that
    have many pairs.
    """
    moments = [_sum_factorials(np.unique(hashes, return_counts=True)[1]) for hashes in classes]
    min_pairs = max(1, *(pairs // 4 for _, pairs, _ in moments))
    return max(
        (
            (triples / pairs - pairs / rows) / math.sqrt((6 + 2 * pairs / rows) / rows)
            for rows, pairs, triples in moments
            if pairs >= min_pairs
        ),
        default=math.inf,
    )


def _sum_factorials(counts: np.ndarray) -> list[int]:
    """Return the numbers of rows, ordered pairs and ordered triples in groups of these sizes. They may pass 2^63."""
    sizes, groups = (item.tolist() for item in np.unique(counts, return_counts=True))
    return [sum(math.perm(size, k) * times for size, times in zip(sizes, groups, strict=True)) for k in (1, 2, 3)]


def rank_values(values: np.ndarray) -> np.ndarray:
    """Return each value's middle rank, from 0 to 1,023, so that outliers count no more than other values."""
    order = values.argsort()
    is_first = mark_runs(values[order])
    firsts = np.flatnonzero(is_first)
    middles = (firsts + np.append(firsts[1:], len(values)) - 1) * 512 // len(values)
    return unsort(middles[is_first.cumsum() - 1], order)
