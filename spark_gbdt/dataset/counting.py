"""Counts the distinct values of features in a worker's batches.

A GPU counts the numbers of all uploaded batches at once. Counts by batch would list a value once for each batch that
has it, and the host would have to add them up.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.columns import CountedSlot
from spark_gbdt.dataset.validate import CheckedRows
from spark_gbdt.features.batch_features import CategoryCounts
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.utils.arrays import is_on_device

_FEATURES_AT_ONCE = 4  # while the counts of one go to the host, the GPU sorts another
_FREE_BYTES_PER_ROW = 512  # a count takes 32, so those in progress take a quarter of the memory

Weighing = Callable[[CheckedRows], tuple[np.ndarray | None, np.ndarray | None]]


def count_categories(
    batches: list[CheckedRows], schema: FeatureSchema, features: list[int], threads: int
) -> list[CategoryCounts]:
    """Count the categories of the training rows. With more threads than batches, a batch's features are divided too."""
    on_device = DeviceCounts(batches, schema, features, as_integers=True)

    def count(batch: CheckedRows, chosen: list[int]) -> list[CategoryCounts]:
        return list(batch.load().features.count_categories(schema, set(chosen), batch.kept))

    groups = -(-threads // max(len(batches), 1))
    left = [(batch, sorted(set(features).difference(on_device.list_features(batch)))) for batch in batches]
    tasks = [(batch, own[group::groups]) for batch, own in left for group in range(min(groups, len(own)))]
    with ThreadPoolExecutor(threads) as pool:
        is_parallel = all(batch.counts_on_host and not is_on_device(batch.kept) for batch in batches)
        parts = (pool.map if is_parallel else map)(lambda task: count(*task), tasks)
        integers = on_device.count(lambda batch: (batch.kept, None))
        return [*((feature, pa.array(values), rows) for feature, values, rows in integers), *chain.from_iterable(parts)]


class DeviceCounts:
    """The counts of those features and batches that the GPU has. The caller counts the others."""

    def __init__(
        self, batches: Sequence[CheckedRows], schema: FeatureSchema, features: Collection[int], as_integers: bool
    ) -> None:
        self._batches, self._as_integers = [batch for batch in batches if batch.uploaded], as_integers
        self._located = {
            id(batch): batch.load().features.locate(schema, features, as_integers) for batch in self._batches
        }

    def list_features(self, batch: CheckedRows) -> list[int]:
        """Return the features of this batch that `count` covers."""
        return list(self._located.get(id(batch), ()))

    def count(self, weigh: Weighing) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield features with their ascending distinct values and their counts, in parts if memory is short.

        `weigh` returns the mask of a batch's rows that count and their int64 weights, each on the host or None.
        """
        parts: dict[int, list[CountedSlot]] = defaultdict(list)
        for batch in self._batches:
            if located := self._located[id(batch)]:
                kept, weights = weigh(batch)
                for feature, (column, slot) in located.items():
                    parts[feature].append(CountedSlot(column, slot, kept, weights))
        if not parts or (uploaded := self._batches[0].uploaded) is None:
            return
        kernels = uploaded.kernels
        max_rows = kernels.free_bytes() // _FREE_BYTES_PER_ROW
        tasks = [(feature, group) for feature, own in parts.items() for group in _group(own, max_rows)]
        with ThreadPoolExecutor(_FEATURES_AT_ONCE) as pool:
            yield from pool.map(lambda task: (task[0], *kernels.count_distinct(task[1], self._as_integers)), tasks)


def _group(parts: list[CountedSlot], max_rows: int) -> list[list[CountedSlot]]:
    size = max(max_rows // max(part.column.rows for part in parts), 1)
    return [parts[first : first + size] for first in range(0, len(parts), size)]
