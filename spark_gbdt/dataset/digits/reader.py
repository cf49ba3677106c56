"""Reads the unrounded values of chosen features from a worker's raw batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

import numpy as np

from spark_gbdt.collective.base import Collective, agree_on_scale, gather_rows, raise_on_all_ranks, to_integer_weights
from spark_gbdt.dataset.counting import DeviceCounts
from spark_gbdt.dataset.validate import CheckedRows
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.values.exact_numbers import ExactNumbers
from spark_gbdt.utils.arrays import Array, is_on_device, mark_runs, namespace, running_sums, to_host
from spark_gbdt.utils.sparse import mask_of

_VALUES_AT_ONCE = 1 << 26

Result = TypeVar("Result")
Counts = tuple[np.ndarray, np.ndarray]  # ascending distinct points, and their int64 weights


class NumberReader:
    """A worker's raw batches. The threads of `pool` share those that are on the host."""

    def __init__(self, batches: Sequence[CheckedRows], schema: FeatureSchema, total_rows: int, pool: Executor) -> None:
        """`total_rows` counts the training rows of all workers."""
        self.batches, self.schema, self.total_rows, self.pool = batches, schema, total_rows, pool

    def map(self, work: Callable[[CheckedRows], Result], collective: Collective) -> list[Result]:
        """Return the result of `work` for each batch. If it finds bad input on any worker, all raise."""
        map_batches: Callable[..., Iterator] = self.pool.map if all(b.suits_any_thread for b in self.batches) else map
        return raise_on_all_ranks(collective, lambda: list(map_batches(work, self.batches)))

    def count_values(
        self, features: np.ndarray, collective: Collective
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each feature with this worker's `Counts` of its values in the training rows."""
        if not len(features):
            return
        weights = [batch.by_row["weights"] for batch in self.batches if "weights" in batch.by_row]
        kept_weights = [_keep(part, batch.kept) for part, batch in zip(weights, self.batches, strict=False)]
        scale = agree_on_scale([part for part in kept_weights if len(part)], self.total_rows, collective)
        most_rows = int(gather_rows(np.array([sum(batch.rows for batch in self.batches)]), collective).max())
        step = max(_VALUES_AT_ONCE // most_rows, 1)
        for first in range(0, len(features), step):
            group = features[first : first + step].tolist()
            on_device = self.find_on_device(group, collective)
            by_batch = self.map(partial(self._count_batch, group, on_device, scale), collective)
            for feature, doubles, counts in on_device.count(partial(_weigh, scale)):
                by_batch.append({feature: [(ExactNumbers(doubles).to_points(), counts)]})
            for feature in group:
                yield feature, *_merge([part for counts in by_batch for part in counts.pop(feature, [])])

    def find_on_device(self, features: list[int], collective: Collective) -> DeviceCounts:
        """Return what a GPU can count of these features. If that finds bad input on any worker, all raise."""
        return raise_on_all_ranks(collective, lambda: DeviceCounts(self.batches, self.schema, features, False))

    def mask_others(self, features: list[int], on_device: DeviceCounts, batch: CheckedRows) -> np.ndarray:
        """Return a mask of those of a batch's `features` that the GPU does not count."""
        wanted = mask_of(features, len(self.schema.feature_names))
        wanted[on_device.list_features(batch)] = False
        return wanted

    def _count_batch(
        self, group: list[int], on_device: DeviceCounts, scale: float, batch: CheckedRows
    ) -> dict[int, list[Counts]]:
        if not (wanted := self.mask_others(group, on_device, batch)).any():
            return {}
        features, counts, (kept, weights) = batch.load().features, defaultdict(list), _weigh(scale, batch)
        training_weights = None if weights is None else _keep(weights, kept)
        rows = features.rows if kept is None else int(kept.sum())
        total = rows if training_weights is None else int(training_weights.sum())
        for block in features.read_numbers(self.schema, wanted, slice(None)):
            like = np.empty(0) if block.is_sparse else block.values
            block_weights, block_kept = (None if part is None else _move(part, like) for part in (weights, kept))
            for feature, stored, numbers in block.iterate_columns(wanted):
                at = slice(None) if stored is None else stored
                row_weights = None if block_weights is None else block_weights[at]
                if block_kept is not None:
                    numbers = numbers.select(block_kept[at])
                    row_weights = None if row_weights is None else row_weights[block_kept[at]]
                counts[feature].append(count_distinct(numbers, row_weights))
                if stored is not None:
                    zeros = total - (len(numbers.doubles) if row_weights is None else int(row_weights.sum()))
                    counts[feature] += [(np.zeros(1, np.complex128), np.array([zeros]))] * (zeros > 0)
        return counts


def _weigh(scale: float, batch: CheckedRows) -> tuple[Array | None, Array | None]:
    """Return the mask of a batch's training rows, and the integer weights of all its rows, if it has either."""
    weights, kept = batch.by_row.get("weights"), batch.kept
    if weights is not None:  # a validation row may weigh more than the scale allows
        weights = to_integer_weights(weights if kept is None else weights * _move(kept, weights), scale)
    return kept, weights


def count_distinct(numbers: ExactNumbers, weights: Array | None) -> Counts:
    """Return the `Counts` of the numbers that are not missing. They are sorted on their own device."""
    xp, is_present = namespace(numbers.doubles), numbers.doubles == numbers.doubles
    if not is_present.all():
        numbers, weights = numbers.select(is_present), None if weights is None else weights[is_present]
    if not len(numbers.doubles):
        return _merge([])
    if numbers.remainders is None and weights is None:
        distinct, counts = xp.unique(numbers.doubles + 0.0, return_counts=True)
        return ExactNumbers(distinct).to_points(), to_host(counts).astype(np.int64)
    doubles, remainders = numbers.doubles + 0.0, numbers.remainders
    order = doubles.argsort() if remainders is None else xp.lexsort(xp.stack([remainders, doubles]))
    is_first = mark_runs(doubles[order])
    if remainders is not None:
        is_first |= mark_runs(remainders[order])
    firsts = xp.flatnonzero(is_first)
    sums = running_sums(xp.ones(len(order), np.int64) if weights is None else weights[order])
    counts = np.diff(to_host(sums[firsts]), append=int(sums[-1]))
    return ExactNumbers(doubles, remainders).select(order[firsts]).to_points(), counts


def _merge(parts: list[Counts]) -> Counts:
    if len(parts) < 2:
        return parts[0] if parts else (np.empty(0, np.complex128), np.empty(0, np.int64))
    points, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    order = points.argsort(kind="stable")  # this merges the sorted parts
    firsts = np.flatnonzero(mark_runs(points[order]))
    return points[order[firsts]], np.add.reduceat(weights[order], firsts)


def _keep(values: Array, kept: Array | None) -> Array:
    return values if kept is None else values[_move(kept, values)]


def _move(array: Array, like: Array) -> Array:
    """Return the array on the device of `like`."""
    return namespace(like).asarray(array) if is_on_device(like) else to_host(array)
