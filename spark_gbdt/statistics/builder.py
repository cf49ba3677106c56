"""Computes a dataset's ordered target statistics, and appends them to its training rows as features.

A table holds the statistics of one categorical feature, or of one combination of such features. As many tables are
computed at once as memory allows.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective, gather_rows
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.categories import MAX_FOR_SETS, Categories, get_min_rows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.errors import DataError
from spark_gbdt.features.target_statistics import Statistic, combine_keys, trim_recodes
from spark_gbdt.params.settings import Settings
from spark_gbdt.statistics.copies.groups import Copies
from spark_gbdt.statistics.copy_tables import (
    add_sets,
    add_spare_sets,
    avoid_sets,
    drop_borrowed,
    find_telltale_tables,
    limit_trust,
    mark_half,
    may_avoid_sets,
)
from spark_gbdt.statistics.ordered import CategorySums, OrderedRows
from spark_gbdt.statistics.outcomes import Outcomes, Terms
from spark_gbdt.statistics.rows import RowOrder, RowSample
from spark_gbdt.statistics.training_rows import (
    SHARE_OF_MEMORY,
    TrainingRows,
    allocate,
    append_columns,
    collect_rows,
    find_copies,
    group_copies,
)
from spark_gbdt.utils.arrays import Array, copy_into, namespace, to_host
from spark_gbdt.utils.memory import SpillFolder, free_host_bytes

_MAX_COMBINED = 48  # the maximum number of candidate features, since every pair of them is tried
_MAX_COMBINATIONS_OF_CLUSTERS = 4  # that are added to tell the groups apart, if those may be real clusters
_WORK_BYTES, _WORK_BYTES_PER_OUTCOME = 112, 40  # working memory per row of a table in progress
_SHARE_FOR_UNKNOWN_TABLES = 0.2  # of free memory, for the features of as many tables as there could be
_RARE_COMBINATION = 0  # the key of a combination in which some member has the code for unseen values

Tables = list[tuple[int, ...]]  # the features of each table


def may_have_statistics(dataset: Dataset, settings: Settings) -> bool:
    """Return whether any feature is encoded by target statistics, or could be part of a combination.

    A small table also takes this step if copies would change the encoding of a feature.
    """
    has_tables = _find_single_features(dataset.categories) or _find_combinable_features(dataset.categories, settings)
    return bool(has_tables) or may_avoid_sets(dataset.categories, sum(dataset.rows))


def add_statistics(
    dataset: Dataset,
    settings: Settings,
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
    may_combine: Callable[[tuple[int, ...]], bool] = lambda _: True,
    without_offset: Callable[[EncodedRows], EncodedRows] = lambda batch: batch,
) -> tuple[Dataset, Copies | None]:
    """Compute the target statistics, append them to the training batches in place, and return a dataset that has them.

    Also return the copies among the rows. The batches must have their row keys, and `backend` must be able to read
    their matrices.
    """
    singles: Tables = [(feature,) for feature in _find_single_features(dataset.categories)]
    combinable = _find_combinable_features(dataset.categories, settings)
    features = sorted({*(members[0] for members in singles), *combinable})
    unseen_codes = {feature: len(dataset.schema.categories[feature]) for feature in features}
    rows = collect_rows(dataset, features, settings.seed, spill_folder, backend, collective, without_offset)
    outcomes, local_rows, entries = rows.outcomes, len(rows.local.keys), settings.max_combination_entries
    statistics: list[Statistic] = []

    def choose(sample: RowSample, is_cancelled: Callable[[], bool] = lambda: False) -> Tables:
        """Return the best combinations last, so that they get the table entries that the others leave."""
        if not combinable:
            return []
        # Imported late: a GPU fit needs Numba for little else.
        from spark_gbdt.statistics.combinations import choose_combinations

        codes = {feature: unseen_codes[feature] for feature in combinable}
        return choose_combinations(sample, codes, outcomes, may_combine, settings, backend.threads, is_cancelled)[::-1]

    def allocate_tables(count: int) -> Array:
        return allocate((count, outcomes.features_per_table, local_rows), np.float32, spill_folder, backend)

    # Most tables have no copies. So the search for combinations assumes that, and runs beside the search for copies and
    # the statistics of single features.
    with _in_background(partial(choose, rows.sample)) as get_combinations:
        rows = find_copies(rows, dataset, backend, collective)
        order_keys = rows.sample.order_keys
        if dataset.empty_batch.times is not None and singles and order_keys[0] == order_keys[-1]:
            cause = "The rows have one time" + " if each copy takes the time of its first row" * bool(rows.copies)
            raise DataError(f"{cause}, so none has earlier rows for its statistics. Use a finer time, or none.")
        if rows.copies is None and (singles or get_combinations()):
            tables = len(singles) + settings.max_combinations * bool(combinable)
            if 4 * tables * outcomes.features_per_table * local_rows > _SHARE_FOR_UNKNOWN_TABLES * backend.free_bytes():
                tables = len(singles + get_combinations())
            encoded = allocate_tables(tables)
            builder = OrderedStatisticsBuilder(dataset, rows, settings, backend, collective)
            statistics += builder.build(singles, entries, encoded)
            statistics += builder.build(get_combinations(), entries, encoded[len(singles) :])
        # Unless they are proven, the copies may be real clusters, which the combinations of all rows would tell apart.
        of_clusters = get_combinations() if rows.copies and not rows.copies.rule.is_proven else []
    if rows.copies is not None:
        dataset = replace(dataset, categories=avoid_sets(dataset.categories, rows))
        telltale = find_telltale_tables(singles + of_clusters, rows)
        is_hedged = rows.copies.may_recur and not rows.copies.rule.mixed_class
        added = of_clusters[-_MAX_COMBINATIONS_OF_CLUSTERS:] if is_hedged else telltale
        chosen = drop_borrowed(singles + choose(rows.sample.drop_copies()), rows, sum(dataset.rows))
        wanted = _merge_tables(chosen, added, settings.max_combinations)
        encoded = allocate_tables(len(wanted))
        if wanted:
            builder = OrderedStatisticsBuilder(dataset, rows, settings, backend, collective)
            statistics += builder.build(wanted, entries, encoded)
        for index, members in enumerate(wanted):
            if members in telltale:
                limit_trust(encoded[index], members, rows)
    dataset = replace(dataset, categories=add_sets(dataset.categories, rows))
    if settings.quality == "best":
        dataset = replace(dataset, categories=add_spare_sets(dataset.categories, rows))
    if not statistics:
        return dataset, rows.copies
    columns = encoded[: len(statistics)].reshape(len(statistics) * outcomes.features_per_table, local_rows)
    dataset.training[:] = append_columns(dataset.training, columns, backend)
    return replace(dataset, statistics=tuple(statistics)), rows.copies


@contextmanager
def _in_background(work: Callable[[Callable[[], bool]], Tables]) -> Iterator[Callable[[], Tables]]:
    """Start `work`, and yield a function that waits for its result. Its argument tells when the block has been left."""
    has_ended = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(work, has_ended.is_set).result
        finally:
            has_ended.set()


def _merge_tables(chosen: Tables, added: Tables, max_combinations: int) -> Tables:
    """Return the single features of both lists, and then as many of their last combinations as are allowed."""
    tables = [members for members in chosen if members not in added] + added
    combinations = [members for members in tables if len(members) > 1]
    return [members for members in tables if len(members) == 1] + combinations[::-1][:max_combinations][::-1]


def _find_single_features(categories: Mapping[int, Categories]) -> list[int]:
    return [feature for feature, categorical in categories.items() if categorical.encoding == "statistics"]


def _find_combinable_features(categories: Mapping[int, Categories], settings: Settings) -> list[int]:
    """Return the features that may be combined, most categories first, or [] if no combination is worth trying."""
    sizes = {feature: len(column.table) + 1 for feature, column in categories.items() if column.may_combine}
    largest = sorted(sizes, key=lambda feature: -sizes[feature])[:_MAX_COMBINED]
    is_wanted = settings.max_combinations and settings.max_combination_size > 1 and len(largest) > 1
    return largest if is_wanted and sizes[largest[0]] * sizes[largest[1]] > MAX_FOR_SETS else []


class OrderedStatisticsBuilder:
    """Puts the training rows in one global order, and computes each table's statistics in that order.

    A row and its copies divide the weight of one row among them. If they may be a real cluster, each keeps its weight,
    and the statistics are those of a table without copies, except that half of the rows do not see their own group.
    """

    def __init__(
        self, dataset: Dataset, rows: TrainingRows, settings: Settings, backend: Backend, collective: Collective
    ) -> None:
        total_rows, self._tables = sum(dataset.rows), dataset.schema.categories
        local, copies, outcomes = group_copies(rows.local, rows.copies, backend), rows.copies, rows.outcomes
        self._codes, self._collective = local.codes, collective
        self._categories, self._min_rows = dataset.categories, get_min_rows(settings)  # a refit has no categories
        self._move, self._at_once = _plan_placement(total_rows // collective.size, outcomes, backend, collective)
        self._row_order = row_order = RowOrder(local, rows.sample.order_keys, self._move, collective)
        weights = row_order.sort(local.weights) if rows.is_weighted else None
        self._has_copies, groups, sees_group, contents = False, total_rows, None, None
        if copies is not None and copies.may_recur:
            sees_group = mark_half(row_order.sort(local.keys))
            contents = None if local.contents is None else row_order.sort(local.contents)
        elif copies is not None:
            weights = (1.0 if weights is None else weights.astype(np.float64)) / row_order.sort(copies.sizes)
            self._has_copies, groups = True, copies.count
        terms = Terms.of(outcomes, row_order.sort(local.labels), weights, total_rows, groups, collective)
        has_times = dataset.empty_batch.times is not None
        self._ordered_rows = OrderedRows(row_order, terms, outcomes.priors, total_rows, has_times, sees_group, contents)

    def build(self, wanted: Tables, entries_left: int, encoded: Array) -> Iterator[Statistic]:
        """Yield the model's statistic for each feature tuple in `wanted`, and write the training rows' values.

        `encoded` is float32 (tables, features per table, rows), and is complete once the iterator is exhausted. Each
        combination may take an equal share of the table entries that are left.
        """
        with ThreadPoolExecutor(self._at_once) as pool:
            map_tables: Callable[..., Iterator] = pool.map if self._at_once > 1 and self._move is to_host else map
            for first in range(0, len(wanted), self._at_once):
                group = wanted[first : first + self._at_once]
                codes = [[self._row_order.sort(self._codes[feature]) for feature in members] for members in group]
                category_sums = list(map_tables(self._sum_by_category, group, codes))
                for index in range(first, first + len(group)):
                    max_entries = entries_left // (len(wanted) - index)
                    statistic = self._build_statistic(wanted[index], category_sums[index - first], max_entries)
                    entries_left -= len(statistic.keys)
                    yield statistic
                for index, columns in enumerate(map_tables(CategorySums.compute_features, category_sums), first):
                    for target, column in zip(encoded[index], columns, strict=True):
                        copy_into(target, self._row_order.send_back(column))
                del codes, category_sums

    def _sum_by_category(self, features: tuple[int, ...], codes: list[Array]) -> CategorySums:
        if len(features) == 1:
            return CategorySums(codes[0], len(self._tables[features[0]]), self._ordered_rows)
        recodes = self._find_recodes(features)
        stored = (
            namespace(feature_codes).asarray(by_code)[feature_codes]
            for by_code, feature_codes in zip(recodes, codes, strict=True)
        )
        keys = combine_keys(stored if recodes else codes)
        for feature, feature_codes in zip(features, codes, strict=True):
            keys *= feature_codes != len(self._tables[feature])
        return CategorySums(keys, _RARE_COMBINATION, self._ordered_rows)

    def _find_recodes(self, features: tuple[int, ...]) -> tuple[np.ndarray, ...]:
        """Return the maps from training codes to stored codes, or () if they are not needed.

        Keys are built from the stored codes, because training codes would reveal the sort order of hashed values.
        """
        return trim_recodes([self._categories[feature].stored().codes for feature in features if self._categories])

    def _build_statistic(self, features: tuple[int, ...], sums: CategorySums, max_entries: int) -> Statistic:
        """Merge a table's sums over all workers, and build the statistic that the model stores."""
        if len(features) > 1:
            keys, values = sums.merge_workers(max_entries, self._min_rows, self._collective)
            return Statistic(features, keys, np.pad(values, [(0, 0), (0, 1)]), self._find_recodes(features))
        # A value that only its copies have saved from being dropped would show that its rows have been copied.
        min_groups = self._categories[features[0]].min_rows if self._has_copies and self._categories else 1
        codes, values = sums.merge_workers(None, min_groups, self._collective)
        by_code = np.zeros((len(values), len(self._tables[features[0]]) + 2), np.float32)
        is_range = not len(codes) or codes[-1] == len(codes) - 1  # as usual, and a slice is written much faster
        by_code[:, slice(len(codes)) if is_range else codes] = values
        return Statistic(features, np.empty(0, np.uint64), by_code)


def _plan_placement(
    rows: int, outcomes: Outcomes, backend: Backend, collective: Collective
) -> tuple[Callable[[Array], Array], int]:
    """Return a function that moves arrays to the GPU or the host, whichever has room for the work.

    Also return how many tables to process at once, which is the same on all workers.
    """
    table_bytes = max(rows, 1) * (_WORK_BYTES + _WORK_BYTES_PER_OUTCOME * outcomes.count)
    is_on_gpu = backend.traits.has_separate_memory and table_bytes <= 2 * SHARE_OF_MEMORY * backend.free_bytes()
    concurrency = 1 if is_on_gpu else min(backend.threads, int(SHARE_OF_MEMORY * free_host_bytes() / table_bytes))
    at_once = max(1, int(gather_rows(np.array([concurrency]), collective).min()))
    return backend.to_device if is_on_gpu else to_host, at_once
