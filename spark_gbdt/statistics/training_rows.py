"""Collects what target statistics need of a worker's training rows, and appends the results to their batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.hashing import mixed, seed_of
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.target_statistics import append_features, read_codes
from spark_gbdt.statistics.copies.groups import Copies, find_copy_groups, search_rows
from spark_gbdt.statistics.outcomes import Outcomes
from spark_gbdt.statistics.rows import RowSample, take_row_sample
from spark_gbdt.utils.arrays import Array, copy_into, running_sums, to_host
from spark_gbdt.utils.memory import SpillFolder, free_host_bytes, mapped_file_bytes

# The share of free memory for each of: the codes, the statistic features, and the tables in progress.
SHARE_OF_MEMORY = 0.4


@dataclass(frozen=True)
class TrainingRows:
    """All of this worker's training rows, with their copies, and the sample that all workers share."""

    local: RowSample  # without groups, and in the order that the rows would have if they had no copies
    copies: Copies | None
    sample: RowSample
    outcomes: Outcomes
    is_weighted: bool
    clustered: Sequence[int] = ()  # the features in whose values one class has clusters that may be real


def collect_rows(
    dataset: Dataset,
    features: list[int],
    seed: int,
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
    without_offset: Callable[[EncodedRows], EncodedRows],
) -> TrainingRows:
    """Collect the rows with their codes of `features`, as if they had no copies. The batches must have row keys."""
    empty_batch = without_offset(replace(dataset.empty_batch, keys=np.empty(0, np.uint64)))
    codes = _collect_codes(dataset, features, spill_folder, backend)
    local = _collect_local_rows([empty_batch, *map(without_offset, dataset.training)], codes, seed, backend)
    return _add_sample(local, None, empty_batch.weights is not None, dataset, backend, collective)


def find_copies(rows: TrainingRows, dataset: Dataset, backend: Backend, collective: Collective) -> TrainingRows:
    """Return the result of `collect_rows` with its copies and its clustered features."""
    rule, clustered = search_rows(dataset, backend.threads, collective)
    local = rows.local
    if rule and (copies := find_copy_groups(rule, dataset, to_host(local.keys), to_host(local.order_keys), collective)):
        rows = _add_sample(local, copies, rows.is_weighted, dataset, backend, collective)
    return replace(rows, clustered=clustered)


def _add_sample(
    local: RowSample,
    copies: Copies | None,
    is_weighted: bool,
    dataset: Dataset,
    backend: Backend,
    collective: Collective,
) -> TrainingRows:
    sample = take_row_sample(group_copies(local, copies, backend), sum(dataset.rows), collective)
    has_class_indices = dataset.classes and dataset.label_count == 1
    outcomes = Outcomes(len(dataset.classes or ())) if has_class_indices else Outcomes.of_numbers(sample.labels)
    return TrainingRows(local, copies, sample, outcomes, is_weighted)


def group_copies(rows: RowSample, copies: Copies | None, backend: Backend) -> RowSample:
    """Return the rows with their groups, if they have any, and with one place in the order for each group."""
    if copies is None:
        return rows
    arrays = {"groups": copies.groups, "order_keys": copies.order_keys, "contents": copies.contents}
    return replace(rows, **{name: backend.to_device(array) for name, array in arrays.items() if array is not None})


def append_columns(batches: list[EncodedRows], columns: Array, backend: Backend) -> list[EncodedRows]:
    """Return batches whose matrices, when loaded, also have their part of `columns`, which is (features, rows)."""

    def append_to(batch: EncodedRows, span: slice) -> EncodedRows:
        return replace(
            batch, load_matrix=lambda: append_features(batch.load_matrix(), [backend.to_device(columns[:, span])])
        )

    return list(map(append_to, batches, _find_spans(batches)))


def _find_spans(batches: list[EncodedRows]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(running_sums(np.array([batch.rows for batch in batches], int)))]


def allocate(shape: tuple[int, ...], dtype: type, spill_folder: SpillFolder, backend: Backend) -> Array:
    """Allocate an array on the device if it fits there, and otherwise in host memory or on disk."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= SHARE_OF_MEMORY * backend.free_bytes():
        return backend.xp.empty(shape, dtype)
    if size <= SHARE_OF_MEMORY * free_host_bytes():
        return np.empty(shape, dtype)
    return mapped_file_bytes((size,), spill_folder).view(dtype).reshape(shape)


def _collect_codes(
    dataset: Dataset, features: list[int], spill_folder: SpillFolder, backend: Backend
) -> dict[int, Array]:
    """Return for each feature the int32 category codes of all this worker's training rows."""
    tables = {feature: dataset.schema.categories[feature] for feature in features}
    shape = (len(features), sum(batch.rows for batch in dataset.training))
    codes = dict(zip(features, allocate(shape, np.int32, spill_folder, backend), strict=True))
    for batch, span in zip(dataset.training, _find_spans(dataset.training), strict=True):
        for feature, batch_codes in read_codes(batch.load_matrix(), tables):
            copy_into(codes[feature][span], batch_codes)
    return codes


def _collect_local_rows(batches: list[EncodedRows], codes: dict[int, Array], seed: int, backend: Backend) -> RowSample:
    """Concatenate this worker's per-row arrays, and give each row its order key.

    That is the row's time, or else a hash of its query, or else its row key. A query's rows are scored together, so
    none of them should count as earlier than another.
    """
    xp = backend.xp
    names = batches[0].by_row.keys() - {"seconds"}
    arrays = {name: xp.concatenate([backend.to_device(batch.by_row[name]) for batch in batches]) for name in names}
    keys = arrays["keys"]
    hashes = mixed(arrays["queries"] + np.uint64(seed_of(seed))) if "queries" in arrays else keys
    order_keys = arrays.get("times", hashes)
    weights = arrays["weights"] if "weights" in arrays else xp.ones(len(keys), np.float32)
    return RowSample(keys, order_keys, arrays["labels"], weights, codes)
