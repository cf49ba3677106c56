"""Adapts the encodings and the tables of statistics to rows that have copies or clusters.

A table is named by its members: one categorical feature, or those of a combination.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from spark_gbdt.backends.records import BINS
from spark_gbdt.dataset.categories import MAX_VALUES_BY_ENCODING, Categories
from spark_gbdt.features.target_statistics import combine_keys
from spark_gbdt.statistics.copies.groups import may_have_sets
from spark_gbdt.statistics.copies.mixed_rows import MIN_SIGNAL
from spark_gbdt.statistics.copies.pairs import count_equal
from spark_gbdt.statistics.outcomes import Outcomes
from spark_gbdt.statistics.rows import SAMPLE_ROWS, RowSample
from spark_gbdt.statistics.training_rows import TrainingRows
from spark_gbdt.utils.arrays import Array, add_in_order, namespace, to_host

Members = tuple[int, ...]
_MIN_ROWS_PER_VALUE = 100  # with fewer telling rows for each value, a set split fits the noise that copies repeat
_FEW_VALUES = 8  # sets of so few values fit too little noise to be worth a search for copies
_MAX_ROWS_PER_TELLING_ROW = 50  # as after a class of 4% has been oversampled to half of the rows
_MIN_ROWS_IN_ADDED_SETS = (5, 20)  # of a value in the sample, for the first column of bins and for further ones
_MIN_TELLTALE_SHARES = (0.7, 0.95)  # of the label's variance, for a single feature and for a combination


def may_avoid_sets(categories: Mapping[int, Categories], total_rows: int) -> bool:
    """Tell whether the table is so small that `avoid_sets` may change a feature, if it turns out to have copies."""
    sizes = [len(column.column_codes[0]) for column in categories.values() if _has_automatic_sets(column)]
    return any(
        size > _FEW_VALUES and total_rows < _MAX_ROWS_PER_TELLING_ROW * _MIN_ROWS_PER_VALUE * size for size in sizes
    )


def _has_automatic_sets(column: Categories) -> bool:
    return column.encoding == "sets" and column.may_combine


def avoid_sets(categories: Mapping[int, Categories], rows: TrainingRows) -> dict[int, Categories]:
    """Return the categories with "one_hot" where "auto" has chosen "sets" for rows that turn out to be few.

    Among mixed rows, an automatic feature that shows no signal gets no split at all.
    """
    assert rows.copies is not None
    squares = reduce(add, (item**2 for item in _center(rows.outcomes, rows.sample.drop_copies())))
    squares = squares / (squares.max(initial=0) or 1)
    # This many rows hold the label's variance. With a rare class, it is about the number of that class's rows.
    telling = add_in_order(squares) ** 2 / (add_in_order(squares**2) or 1)
    telling *= rows.copies.count / max(len(squares), 1)
    if mixed_class := rows.copies.rule.mixed_class:
        telling /= 1 + mixed_class.relatives

    def adapt(feature: int, column: Categories) -> Categories:
        if feature in rows.clustered:
            return column
        if mixed_class and feature in mixed_class.meaningless and column.may_combine:
            return replace(column, column_codes=[])
        if not _has_automatic_sets(column) or telling >= _MIN_ROWS_PER_VALUE * len(column.column_codes[0]):
            return column
        return replace(column, encoding="one_hot", column_codes=list(column.column_codes[0][:, np.newaxis]))

    return {feature: adapt(feature, column) for feature, column in categories.items()}


def add_sets(categories: Mapping[int, Categories], rows: TrainingRows) -> dict[int, Categories]:
    """Return the categories with set splits on the most frequent values of each clustered feature that has none.

    If every value has a few clusters, their means are alike. Only the value itself, with the numbers, finds a cluster.
    """

    def adapt(feature: int, column: Categories) -> Categories:
        columns = _list_added_sets(feature, column, rows) if feature in rows.clustered else []
        return replace(column, encoding="sets", column_codes=columns) if columns else column

    return {feature: adapt(feature, column) for feature, column in categories.items()}


def add_spare_sets(categories: Mapping[int, Categories], rows: TrainingRows) -> dict[int, Categories]:
    """Return the categories with spare set splits beside the statistics that "auto" has chosen, for a bag to try.

    With copies there are none, since a set split would learn the values that have been copied.
    """

    def adapt(feature: int, column: Categories) -> Categories:
        columns = [] if rows.copies else _list_added_sets(feature, column, rows)
        return replace(column, column_codes=columns) if columns else column

    return {feature: adapt(feature, column) for feature, column in categories.items()}


def _list_added_sets(feature: int, column: Categories, rows: TrainingRows) -> list[np.ndarray]:
    """Return the codes in each column of set splits on the most frequent values, if the feature may get any."""
    if column.encoding != "statistics" or not may_have_sets(column):
        return []
    width = BINS - 1
    counts = np.bincount(rows.sample.codes[feature], minlength=len(column.table))[: len(column.table)]
    codes = np.argsort(-counts, kind="stable")[: MAX_VALUES_BY_ENCODING["sets"]].astype(np.int32)
    codes = codes[counts[codes] >= np.where(np.arange(len(codes)) < width, *_MIN_ROWS_IN_ADDED_SETS)]
    return [np.sort(codes[first : first + width]) for first in range(0, len(codes), width)]


def drop_borrowed(tables: Sequence[Members], rows: TrainingRows, total_rows: int) -> list[Members]:
    """Drop the tables whose values the copies have taken from other rows, unless they have a much stronger signal.

    SMOTE-NC gives a new row each category of a different neighbour. No grouping can hide all those neighbours from it.
    """
    copies, sample = rows.copies, rows.sample
    if copies is None or not (copies.rule.mixed_class or (copies.rule.is_proven and copies.rule.is_oversampled)):
        return list(tables)
    residuals = _center(rows.outcomes, sample)

    def explain(members: Members) -> float:
        """Return what a table explains for each of its values, which by chance is the variance."""
        squares, values = _explain(members, sample, residuals)
        return squares / values

    variance, by_copies = (
        math.fsum(add_in_order(np.bincount(groups, item) ** 2) for item in residuals) / len(groups)
        for groups in (np.arange(len(sample.keys)), np.unique(sample.groups, return_inverse=True)[1])
    )
    if mixed_class := copies.rule.mixed_class:
        by_copies += variance * mixed_class.explain_by_relatives(min(1, SAMPLE_ROWS / total_rows))
    needed = variance + MIN_SIGNAL * (by_copies - variance)
    kept = {*rows.clustered, *(copies.rule.equal if copies.rule.is_one_sided else ())}
    return [members for members in tables if set(members) <= kept or explain(members) > needed]


def find_telltale_tables(tables: Sequence[Members], rows: TrainingRows) -> list[Members]:
    """Among mixed rows, return the tables whose values largely determine the label. They need `limit_trust`.

    A new row seldom has a value of the mixed class by chance. So their statistics cost little if the rows are only
    oversampled, and find the new rows of any real clusters among them.
    """
    rule = rows.copies.rule if rows.copies else None
    if rule is None or not rule.mixed_class or rule.is_proven or rule.may_be_real:
        return []
    residuals = _center(rows.outcomes, rows.sample)
    total = math.fsum(add_in_order(item**2) for item in residuals)
    shares = {members: _explain(members, rows.sample, residuals)[0] / total for members in tables}
    found = [members for members in tables if shares[members] >= _MIN_TELLTALE_SHARES[len(members) > 1]]
    # A combination would take the place of such a member in the trees, and fewer new rows have its values.
    return [members for members in found if len(members) == 1 or not any((item,) in found for item in members)]


def limit_trust(table: Array, members: Members, rows: TrainingRows) -> None:
    """Keep only the means that point to the mixed class, in half of the rows. The rest become those of an unseen value.

    Trees then also learn to do without the table, and never learn that the other class's values rule the mixed one out,
    which only the copies make so. `table` is (features per table, rows), and is changed in place.
    """
    xp, keys = namespace(table), combine_keys(rows.sample.codes[feature] for feature in members)
    is_shown, sizes = xp.asarray(to_host(mark_half(rows.local.keys))), count_equal(keys)
    # The mixed class is the one whose values repeat more.
    is_high = [add_in_order(item * sizes) > 0 for item in _center(rows.outcomes, rows.sample)]
    for index, column in enumerate(table[:-1]):
        points_to_class = column > 0 if is_high[index // len(rows.outcomes.priors)] else column < 0
        column[...] = xp.where(is_shown & points_to_class, column, np.float32(0))
    table[-1] = 0  # the counter


def mark_half(keys: Array) -> Array:
    """Return a mask of the random half of the rows that have the higher row keys."""
    return keys >= np.uint64(2**63)


def _explain(members: Members, sample: RowSample, residuals: Sequence[np.ndarray]) -> tuple[float, int]:
    """Return the sum of squares that the means of a table's values explain, and the number of its values."""
    keys = combine_keys(sample.codes[feature] for feature in members)
    _, values, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return math.fsum(add_in_order(np.bincount(values, item) ** 2 / sizes) for item in residuals), len(sizes)


def _center(outcomes: Outcomes, sample: RowSample) -> list[np.ndarray]:
    return [outcome - add_in_order(outcome) / max(len(outcome), 1) for outcome in outcomes.of(sample.labels)]
