"""Tells mixed rows, duplicates and real clusters apart by their categories, where the numbers cannot tell.

SMOTE-NC rounds the new rows of an integer column, so that they lie on no lines, and many coincide. So do the rows of a
real cluster. In both, near rows share their values. But after SMOTE-NC a value is seldom that of most near rows,
because the neighbours vote anew for every row. Real clusters overlap too where they are dense, so the purity of a
class is measured at its outer rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_gbdt.statistics.copies.bridges import has_bridges
from spark_gbdt.statistics.copies.interpolation import decode, may_show_lines
from spark_gbdt.statistics.copies.isolated_rows import count_relatives_of_all, has_isolated_rows
from spark_gbdt.statistics.copies.pairs import hash_columns
from spark_gbdt.statistics.copies.rule import CONTENTS, CopyRule
from spark_gbdt.statistics.copies.sample import MAX_ROWS_FOR_SIGNALS, Sample
from spark_gbdt.statistics.copies.whole_table import GatheredClass, WholeTable

_MIN_VALUES = 8  # of a feature; with fewer, near rows share a value too often by chance
_OUTER, _OUTERMOST = 8, 64  # one in this many rows is so
_MIN_TRIED_ROWS, _MAX_TRIED_ROWS, _NEIGHBOURS = 32, 512, 4
_MIN_MIXED_PURITY = 0.05  # mixing spreads a value over the new rows of only a few sources
_MAX_KEYS = 3  # the features in which copies are sought
_MOST, _NEARLY_AS_BY_CHANCE = 2 / 3, 0.8  # shares of isolated rows
_RATIO_STEPS = 20  # users ask for a ratio of the classes such as 1, 0.5 or 0.25


class _Purities(NamedTuple):
    """The limits for features of up to so many values. The fewer those are, the purer SMOTE-NC leaves the rows."""

    values: float
    mixed: float  # the outer rows of a mixed class are less pure than this
    mixed_outermost: float
    clustered: float  # outer rows that are so pure have real clusters, even in a mixed class


_PURITIES = (_Purities(16, 2 / 3, 0.9, 2 / 3), _Purities(100, 0.3, 0.5, 0.5), _Purities(math.inf, 0.3, 0.5, 1 / 3))


@dataclass(frozen=True)
class Findings:
    """What the categories tell about a class."""

    pure: Sequence[int] = ()  # the features in whose values the class has real clusters
    relatives: float | None = None  # with how many copies a row shares a value, if the class was oversampled
    are_duplicates: bool = False  # whether those are identical rows, and not mixed ones


def examine_categories(
    rows: np.ndarray, real_rows: np.ndarray, sample: Sample, rule: CopyRule | None, table: WholeTable
) -> Findings:
    """Look in the class of `rows` for oversampling that `rule` has missed, and for real clusters that it would hide.

    Since purity is only a weak sign, a class counts as oversampled only if its size is a round share of the real one's.
    """
    features = [feature for feature in sample.categorical if sample.values[feature] > _MIN_VALUES]
    mixed_class, shows_no_lines = rule and rule.mixed_class, not may_show_lines(list(sample.varied.values()), rows)
    is_mixed = shows_no_lines and mixed_class and not mixed_class.has_exact_counts
    has_duplicates = rule and rule.is_proven and CONTENTS in rule.equal
    size, real_size = table.count_class(rows), table.count_class(real_rows)
    may_be_oversampled = shows_no_lines and not mixed_class and _is_round_share(size, real_size)
    if not (features and sample.varied and (is_mixed or has_duplicates or may_be_oversampled)):
        return Findings()
    numeric = {feature: sample.columns[feature] for feature in sample.list_numeric(_MIN_VALUES)}
    if not (gathered := GatheredClass.of(rows, size, numeric, features, table)):
        return Findings()

    points = np.stack(list(map(_standardize, gathered.numeric, (column[rows] for column in numeric.values()))))
    values, limits = gathered.categorical, [_find_limits(sample.values[feature]) for feature in features]
    distinct = np.sort(np.unique(hash_columns([*gathered.numeric, *values]), return_index=True)[1])
    counted = distinct if has_duplicates else slice(None)
    purities = _measure_purities(points[:, counted], values[:, counted], _OUTER)
    purities -= _measure_in_sample(sample, real_rows, list(numeric), features)  # of a category that follows a number
    pure = [item for item, purity, limit in zip(features, purities, limits, strict=True) if purity >= limit.clustered]
    if has_duplicates:  # an id is pure after a join too, whose rows this rule does not group
        pure = [item for item in pure if not _is_id(sample.columns[item], rows, real_rows)]

    real = GatheredClass.of(real_rows, real_size, numeric, features, table) if may_be_oversampled else None
    if real is None:
        return Findings(pure)
    ranks, real_ranks = (item.rank()[: len(sample.varied)] for item in (gathered, real))
    outer, outermost = (_measure_purities(points, values, one_in) for one_in in (_OUTER, _OUTERMOST))
    for index, limit in enumerate(limits[:_MAX_KEYS]):
        relatives = count_relatives_of_all(values[index], ranks)
        # Values that recur in the real class too, as a flight's does every day, are no sign of copies.
        if relatives is None or not has_isolated_rows(real.categorical[index], real_ranks, _MOST):
            continue
        if has_isolated_rows(values[index, distinct], ranks[:, distinct], _NEARLY_AS_BY_CHANCE):
            return Findings((), relatives, are_duplicates=True)
        is_impure = _MIN_MIXED_PURITY <= outer[index] < limit.mixed and outermost[index] < limit.mixed_outermost
        if len(numeric) > 1 and is_impure:  # in one feature, even real clusters overlap that much
            return Findings(pure, relatives)
        if len(numeric) == 1 and has_bridges(gathered.numeric[0], values[index], relatives):
            return Findings([item for item in pure if item != features[index]], relatives)
    return Findings(pure)


def _measure_in_sample(sample: Sample, rows: np.ndarray, numeric: list[int], categorical: list[int]) -> np.ndarray:
    """Return the purities of a class's outer rows in the sample."""
    rows = rows[:MAX_ROWS_FOR_SIGNALS]
    points = np.stack([_standardize(column, column) for column in (sample.columns[item][rows] for item in numeric)])
    return _measure_purities(points, np.stack([sample.columns[item][rows] for item in categorical]), _OUTER)


def _is_id(column: np.ndarray, rows: np.ndarray, real_rows: np.ndarray) -> bool:
    """Tell whether most of `rows` have a value that no row of the real class has."""
    return bool(np.isin(column[rows], column[real_rows]).mean() < 0.5)


def _find_limits(values: int) -> _Purities:
    return next(limits for limits in _PURITIES if values <= limits.values)


def _is_round_share(size: int, real_size: int) -> bool:
    """Tell whether a sampler may have been asked for this size. Equal classes may have been split at random since."""
    steps = round(_RATIO_STEPS * size / real_size)
    is_exact = abs(size - steps * real_size / _RATIO_STEPS) <= 1
    return is_exact or abs(size - real_size) <= 3 * math.sqrt(size + real_size)


def _measure_purities(points: np.ndarray, categorical: np.ndarray, one_in: int) -> np.ndarray:
    """Return for each categorical feature the share of a row's neighbours that have its value, beyond chance.

    The rows are those of the `points` that are furthest from the origin. Both arrays are (features, rows).
    """
    # Imported late: a GPU fit needs Numba for little else.
    from spark_gbdt.backends.cpu.lines import list_neighbours

    count = min(max(points.shape[1] // one_in, _MIN_TRIED_ROWS), points.shape[1])
    if count <= _NEIGHBOURS:
        return np.zeros(len(categorical))
    outer = np.sort(np.argsort(-(points**2).cumsum(axis=0)[-1], kind="stable")[:count])[:_MAX_TRIED_ROWS]
    neighbours, purities = list_neighbours(np.ascontiguousarray(points), outer, 1 + _NEIGHBOURS), []
    is_other = neighbours != outer[:, np.newaxis]  # among equal points, a row need not be its own nearest
    for values in categorical:
        by_chance = (values[1:] == values[:-1]).mean()
        share = (values[neighbours] == values[outer, np.newaxis])[is_other].mean()
        purities.append((share - by_chance) / (1 - by_chance or 1))
    return np.array(purities)


def _standardize(column: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    """Return the distances from the `sampled` median, in units of the range of the middle 80%. Null becomes 0."""
    values, known = decode(column), np.sort(decode(sampled))
    known = known[np.isfinite(known)]
    low, median, high = known[np.array([1, 5, 9]) * len(known) // 10] if len(known) else (0, 0, 0)
    if low == high:
        return np.zeros(len(values))
    return np.where(np.isfinite(values), (values - median) / (high - low), 0)
