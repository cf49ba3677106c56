"""Counts how many categories have each number of rows over all workers, which decides how many of them are kept."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from spark_gbdt.collective.base import Collective, gather_rows
from spark_gbdt.utils.arrays import Array, is_on_device, namespace, to_host

# Above this many categories, drop those that occur only once. They make up most of the table and carry the least
# signal.
MAX_VALUES_WITH_SINGLES = 2**18
_SMALL_COUNT = 1024


class CategoryFrequencies:
    """A histogram of category frequencies over all workers: `values[i]` categories have `rows[i]` rows each.

    The attributes `values` and `rows` are the total numbers of categories and of rows.
    """

    def __init__(self, rows: np.ndarray, values: np.ndarray) -> None:
        most_frequent_first = np.argsort(-rows)
        self._rows, self._passed = rows[most_frequent_first], values[most_frequent_first].cumsum()
        self.values, self.rows = int(values.sum()), int((rows * values).sum())

    def min_rows(self, max_values: int) -> int:
        """Return the smallest row count that at most `max_values` categories reach, or 2 to drop a long tail."""
        if self.values > max_values:
            return int(self._rows[self._passed.searchsorted(max_values, "right")]) + 1
        return 1 if self.values <= MAX_VALUES_WITH_SINGLES else 2


def count_frequencies(row_counts: Sequence[Array], collective: Collective) -> list[CategoryFrequencies]:
    """Return the frequency histogram over all workers for each array of `row_counts`.

    An array holds the total row counts of those categories of one table that this worker, and no other, has summed.
    """
    local_counts = [np.empty((0, 3), np.int64)]
    for index, counts in enumerate(row_counts):
        if len(counts):
            rows, values = _tally(counts)
            local_counts.append(np.column_stack([np.full(len(rows), index), rows, values]))
    all_counts = gather_rows(np.concatenate(local_counts), collective)
    all_counts = all_counts[all_counts[:, 0].argsort()]
    bounds = all_counts[:, 0].searchsorted(np.arange(len(row_counts) + 1))
    return [CategoryFrequencies(*all_counts[first:end, 1:].T) for first, end in pairwise(bounds)]


def _tally(counts: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct row counts, and how many categories have each."""
    if is_on_device(counts):
        rows, values = namespace(counts).unique(counts, return_counts=True)
        return to_host(rows), to_host(values)
    is_small = counts < _SMALL_COUNT  # as nearly all are in a large table, and those need no sorting
    small, large = np.bincount(counts[is_small]), np.unique(counts[~is_small], return_counts=True)
    return np.append(np.flatnonzero(small), large[0]), np.append(small[small > 0], large[1])
