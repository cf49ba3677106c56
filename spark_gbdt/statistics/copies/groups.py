"""Groups the training rows that are copies or near copies of each other, over all workers.

Oversampling and joins make such rows. For target statistics a group counts as one row, since a row would otherwise read
its own label from its copies. But real clusters look the same, so without a proof half of the rows do see their groups.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from spark_gbdt.backends.hashing import mixed
from spark_gbdt.collective.base import AllToAllExchange, Collective, gather_rows
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.categories import MAX_VALUES_BY_ENCODING, Categories
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.values.inputs import iterate_columns
from spark_gbdt.statistics.copies.hidden_groups import Cut, choose_region, has_hidden_groups
from spark_gbdt.statistics.copies.interpolation import Lines, count_third_rows
from spark_gbdt.statistics.copies.near_copies import has_near_copies
from spark_gbdt.statistics.copies.oversampling import examine
from spark_gbdt.statistics.copies.pairs import hash_columns
from spark_gbdt.statistics.copies.rule import CONTENTS, CopyRule, limit_group_size, measure_distances, rank_rows
from spark_gbdt.statistics.copies.sample import Sample
from spark_gbdt.statistics.copies.search import GroupSearch
from spark_gbdt.statistics.outcomes import Outcomes
from spark_gbdt.utils.arrays import flush_subnormals, mark_runs, namespace, number_runs, ordered_bits, to_host, unsort

# The sample has this many rows for each square root of the table's rows, so that it always holds as many pairs.
_SAMPLE_FACTOR = 96
_MAX_CATEGORICAL, _MAX_NUMERIC, _MAX_LABELS = 48, 32, 16  # the numbers of columns that the search compares
_MAX_VALUES_FOR_SETS = 4 * MAX_VALUES_BY_ENCODING["sets"]  # of more, sets would hold too small a part
_NEIGHBOURS = 8  # how many earlier rows, in the order of their ranks, a row may be a near copy of
_MIN_KINDS_PER_ROW = 100  # where few-valued features allow fewer kinds of row, independent rows are often identical
_MANY_ROWS = 10  # groups of this mean size may well be customers or the like, who will come again


@dataclass(frozen=True)
class Copies:
    """The groups of copies. The arrays are on the host, and have one item for each of this worker's rows."""

    groups: np.ndarray  # the lowest row key in the row's group
    sizes: np.ndarray  # the number of rows in its group
    order_keys: np.ndarray  # its group's place in the order of the rows
    count: int  # the number of groups on all workers, including those of one row
    rule: CopyRule
    # Whether a group could also be a real cluster, such as the frauds on one card, of which new rows will come.
    may_recur: bool
    contents: np.ndarray | None  # the hash of each row's features, if such a cluster's identical rows are copies


class Relatives(NamedTuple):
    """What is known of the rows that have their labels from each other."""

    copies: Copies | None
    has_near_copies: bool = False  # whether some class has more of them, which form no groups
    has_hidden_groups: bool = False  # whether all rows come in groups of near ones, which new rows may or may not share


def may_have_sets(column: Categories) -> bool:
    """Tell whether the fit may choose a feature's encoding, and whether its values are few enough for set splits."""
    return column.is_automatic and len(column.table) <= _MAX_VALUES_FOR_SETS


def search_rows(dataset: Dataset, threads: int, collective: Collective) -> tuple[CopyRule | None, list[int]]:
    """Return the rule of the training rows' copies, and the features that need set splits for a class's clusters.

    All workers call this together. They gather one sample of the rows, and each searches it.
    """
    may_need_sets = [
        feature
        for feature, column in dataset.categories.items()
        if column.encoding == "statistics" and may_have_sets(column)
    ]
    with ThreadPoolExecutor(threads) as pool:
        labels, sample = _sample_rows(dataset, pool, collective)
        return examine(sample, may_need_sets, _TrainingTable(dataset, labels, collective))


def find_relatives(
    dataset: Dataset, known: Copies | None, is_searched: bool, threads: int, collective: Collective
) -> Relatives:
    """Return the rows that would tell a trial each other's labels.

    `known` is what the search of the target statistics has found, if `is_searched`. All workers call this together.
    """
    with ThreadPoolExecutor(threads) as pool:
        sample = _sample_rows(dataset, pool, collective)[1]
        kinds = math.prod(count for feature, count in sample.values.items() if feature != CONTENTS)
        if not sample.varied and kinds < _MIN_KINDS_PER_ROW * sum(dataset.rows):
            return Relatives(None)
        if known is not None:
            return Relatives(known, known.rule.mixed_class is not None)
        if not is_searched and (rule := GroupSearch(sample).find_rule(needs_category=False)):
            keys = dataset.join_on_host("keys")
            order_keys = keys if dataset.empty_batch.times is None else dataset.join_on_host("times")
            known = find_copy_groups(rule, dataset, keys, order_keys, collective)
        # Identical rows may be all that the search has grouped of the near ones.
        if known is not None and CONTENTS not in known.rule.equal:
            return Relatives(known)
        is_uneven = has_near_copies(sample, has_duplicates=known is not None and known.rule.is_one_sided)
        if is_uneven and dataset.classes:
            return Relatives(known, has_near_copies=True)
        is_told = any(role in dataset.empty_batch.by_row for role in ("groups", "queries", "times"))
        return Relatives(
            known, has_hidden_groups=not is_told and (is_uneven or _search_region(sample, dataset, collective))
        )


def _search_region(sample: Sample, dataset: Dataset, collective: Collective) -> bool:
    """Gather the rows of one region of the sample's varied features, and tell whether they show hidden groups."""
    if len(sample.varied) < 2:
        return False
    region = sample
    if sample.share < 1:
        cuts, share = choose_region(sample)
        region = _take_sample(dataset, list(sample.varied), share, cuts, sample.pool, collective)[1]
    return has_hidden_groups(sample, region, len(dataset.classes or ()))


def _sample_rows(dataset: Dataset, pool: Executor, collective: Collective) -> tuple[np.ndarray, Sample]:
    """Return the sample that the search compares, and its labels."""
    tables, width = dataset.schema.categories, len(dataset.schema.feature_names)
    categorical = sorted(tables, key=lambda feature: (-len(tables[feature]), feature))[:_MAX_CATEGORICAL]
    step = max(1, -(-(width - len(tables)) // _MAX_NUMERIC))
    features = [*categorical, *(feature for feature in range(0, width, step) if feature not in tables)]
    share = min(1.0, _SAMPLE_FACTOR / math.sqrt(sum(dataset.rows)))
    return _take_sample(dataset, features, share, [], pool, collective)


def find_copy_groups(
    rule: CopyRule, dataset: Dataset, keys: np.ndarray, order_keys: np.ndarray, collective: Collective
) -> Copies | None:
    """Return the groups of copies among the training rows, or None if there are none. All workers call this together.

    The arrays have the keys of this worker's rows, and the order keys that they have without groups.
    """
    has_times, total_rows = dataset.empty_batch.times is not None, sum(dataset.rows)
    blocks, ranks = _apply_rule(rule, dataset)
    if has_times and rule.may_be_real:  # what recurs at a later time is taken as real
        blocks = mixed(blocks + order_keys)
    exchange = AllToAllExchange((blocks % np.uint64(collective.size)).view(np.int64), collective)
    blocks, ranks, row_keys, order_keys = map(exchange.send, (blocks, ranks, keys, order_keys))
    grouped = _group_rows(blocks, ranks, row_keys, order_keys, rule.tolerance, limit_group_size(total_rows))
    contents = None
    if rule.has_duplicates and rule.may_be_real:
        contents = dataset.join_on_host("contents")
        identical = mixed(blocks + exchange.send(contents))  # only the rows of one block are sure to share a worker
        duplicates = _group_rows(identical, ranks, row_keys, order_keys, 0, limit_group_size(total_rows))
        grouped = np.where(grouped[:, 1:2] > 0, grouped, duplicates)  # for rows whose value is too frequent to group
    groups, sizes, order_keys = exchange.answer(grouped).T.copy()
    counts = np.array([[np.count_nonzero(groups == keys), np.count_nonzero(sizes == 0)]])
    count, frequent = gather_rows(counts, collective).sum(axis=0).tolist()
    are_large = total_rows - frequent >= _MANY_ROWS * (count - frequent) and not rule.is_one_sided
    are_real = are_large and not (rule.closeness or rule.mixed_class or rule.has_duplicates or has_times)
    if are_real or (count == total_rows and not rule.mixed_class):
        return None
    # Large groups have low minima, so without hashing again a row's place would tell whether it has been copied.
    order_keys = order_keys if has_times else mixed(~order_keys)
    may_recur = rule.may_be_real and not has_times
    return Copies(groups, sizes.astype(np.float64).clip(1), order_keys, count, rule, may_recur, contents)


@dataclass(frozen=True)
class _TrainingTable:
    """The `WholeTable` of the training rows. Each method reads all batches again."""

    dataset: Dataset
    sampled_labels: np.ndarray
    collective: Collective

    def count_lines(self, lines: Lines) -> int:
        batches = (_read_columns(batch, lines.features, self.dataset) for batch in self.dataset.training)
        return count_third_rows(batches, lines, self.collective)

    def count_class(self, rows: np.ndarray) -> int:
        count = np.array([sum(map(np.count_nonzero, self._mark_class(rows)))], np.int64)
        self.collective.sum(count)
        return int(count[0])

    def gather_class(self, rows: np.ndarray, features: Sequence[int], low: int, high: int) -> np.ndarray:
        parts = [np.empty((0, 1 + len(features)), np.uint64)]
        for batch, is_wanted in zip(self.dataset.training, self._mark_class(rows), strict=True):
            columns = _read_columns(batch, features, self.dataset)
            first = next(columns)
            is_wanted &= (low <= first) & (first <= high)
            parts.append(np.column_stack([item[is_wanted] for item in chain([to_host(batch.keys), first], columns)]))
        gathered = gather_rows(np.concatenate(parts), self.collective)
        return gathered[gathered[:, 0].argsort(), 1:].T

    def _mark_class(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield for each batch a mask of the rows whose labels lie within those of these sampled rows."""
        low, high = self.sampled_labels[rows].min(axis=0), self.sampled_labels[rows].max(axis=0)
        for batch in self.dataset.training:
            labels = to_host(batch.labels)
            yield ((low <= labels) & (labels <= high)).reshape(len(labels), low.size).all(axis=1)


def _take_sample(
    dataset: Dataset, features: Sequence[int], share: float, cuts: Sequence[Cut], pool: Executor, collective: Collective
) -> tuple[np.ndarray, Sample]:
    """Return the labels and the sample of a share of those rows of all workers that the cuts keep."""
    limit, hashes = np.uint64(min(int(share * 2**64), 2**64 - 1)), np.empty(0, np.uint64)
    parts = [[hashes, dataset.empty_batch.labels, hashes, *np.empty((len(features), 0), np.float32)]]
    for batch in dataset.training:
        assert batch.keys is not None and batch.contents is not None
        matrix, is_sampled = batch.load_matrix(), mixed(batch.keys) <= limit
        for cut, column in zip(cuts, iterate_columns(matrix, [cut.feature for cut in cuts]), strict=True):
            is_sampled &= (column < cut.limit) if cut.keeps_lower else ~(column < cut.limit)
        sampled = namespace(batch.keys).flatnonzero(is_sampled)
        stored = [column[sampled] for column in iterate_columns(matrix, features)]
        by_row = (to_host(array[sampled]) for array in (batch.keys, batch.labels, batch.contents))
        parts.append([*by_row, *to_host(namespace(sampled).stack(stored))])  # one copy, since each waits for a GPU
    joined = pool.map(np.concatenate, zip(*parts, strict=True))
    keys, labels, contents, *columns = (gather_rows(array, collective) for array in joined)
    order = keys.argsort()
    labels, contents = labels[order], contents[order]
    converted = pool.map(
        lambda feature, values: _to_integers(feature, values[order], contents, dataset), features, columns
    )
    by_feature = {CONTENTS: contents} | dict(zip(features, converted, strict=True))
    outcomes = list(labels.reshape(len(labels), -1).T[:_MAX_LABELS])
    if dataset.classes and dataset.label_count == 1:
        outcomes = list(Outcomes(len(dataset.classes)).of(labels))
    categorical = [feature for feature in features if feature in dataset.schema.categories]
    return labels, Sample(by_feature, categorical, outcomes, share, pool)


def _read_columns(batch: EncodedRows, features: Sequence[int], dataset: Dataset) -> Iterator[np.ndarray]:
    """Yield the features of a batch on the host, as unsigned integers that sort as numeric values do."""
    assert batch.contents is not None
    contents = to_host(batch.contents)
    stored = iterate_columns(batch.load_matrix(), [feature for feature in features if feature != CONTENTS])
    for feature in features:
        yield contents if feature == CONTENTS else _to_integers(feature, to_host(next(stored)), contents, dataset)


def _to_integers(feature: int, values: np.ndarray, contents: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return one feature's values as unsigned integers.

    The values that a category table has dropped share one code, so they are told apart by the rest of the row.
    """
    values, tables = flush_subnormals(np.fmin(values, np.float32(np.inf))), dataset.schema.categories
    bits = ordered_bits(values)
    return np.where(values == len(tables[feature]), contents, bits) if feature in tables else bits


def _apply_rule(rule: CopyRule, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return for each row a hash of the features in which copies are equal, and its ranks in those where they are near.

    The ranks are uint8 (rows, features), or one column of zeros if the rule has no such features.
    """
    blocks, ranks = [np.empty(0, np.uint64)], [np.empty((0, len(rule.edges) or 1), np.uint8)]
    for batch in dataset.training:
        columns = _read_columns(batch, [*rule.edges, *rule.equal], dataset)
        near = {feature: next(columns) for feature in rule.edges}
        ranks.append(rank_rows(near, rule.edges) if near else np.zeros((batch.rows, 1), np.uint8))
        blocks.append(hash_columns(columns))
    return np.concatenate(blocks), np.concatenate(ranks)


def _group_rows(
    blocks: np.ndarray, ranks: np.ndarray, keys: np.ndarray, order_keys: np.ndarray, tolerance: int, max_size: int
) -> np.ndarray:
    """Return for each row its group's lowest key, size and lowest order key, as uint64 (rows, 3).

    A group of more than `max_size` rows is a frequent value, so its rows stay single, with a size of 0.
    The labels play no part. If rows saw only those of other labels, that would give their own label away.
    """
    if not len(keys):
        return np.empty((0, 3), np.uint64)
    names = _link_near_rows(blocks, ranks, tolerance) if tolerance else blocks
    order = names.argsort()
    firsts, groups = number_runs(mark_runs(names[order]))
    lowest_keys, lowest_order_keys = (np.minimum.reduceat(array[order], firsts) for array in (keys, order_keys))
    sizes = np.diff(firsts, append=len(keys)).astype(np.uint64)
    grouped = np.column_stack([lowest_keys, sizes, lowest_order_keys])[unsort(groups, order)]
    return np.where(grouped[:, 1:2] <= max_size, grouped, np.column_stack([keys, np.zeros_like(keys), order_keys]))


def _link_near_rows(blocks: np.ndarray, ranks: np.ndarray, tolerance: int) -> np.ndarray:
    """Return a number for each row, which is the same for rows of one block that a chain of near rows connects."""
    order = np.lexsort([*ranks.T[::-1], blocks])
    blocks, ranks = blocks[order], ranks[order]
    links = []
    for step in range(1, _NEIGHBOURS + 1):
        rows = np.flatnonzero(blocks[step:] == blocks[:-step])
        rows = rows[measure_distances(ranks[rows], ranks[rows + step]) <= tolerance]
        links.append(np.stack([rows, rows + step]))
    ends, roots = np.hstack(links), np.arange(len(order))
    while ends.size:
        np.minimum.at(roots, ends.max(axis=0), ends.min(axis=0))
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
        ends = roots[ends]
        ends = ends[:, ends[0] != ends[1]]
    return unsort(roots, order)
