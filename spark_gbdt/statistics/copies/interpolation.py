"""Two signs that rows were interpolated between others, which real rows do not show however much they cluster.

Columns are the unsigned integers of `ordered_bits`.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from spark_gbdt.collective.base import Collective
from spark_gbdt.statistics.copies.pairs import count_equal

_MIN_ROWS = 64
_MIN_NEW_SHARE = 0.3  # of a class's rows, which must have values of their own to count as interpolated
_MAX_LINES, _MIN_LINES = 256, 8  # how many are tried, and how many of them must have a third row
_MAX_DIMENSIONS = 8
_SOME_ON_LINES, _MOST_ON_LINES = 0.25, 0.6  # shares of a class's rows
_MIN_SOURCES, _MAX_ROWS_PER_SOURCE = 4, 256  # fewer ends of several lines are found by chance
_MAX_STEPS = 2  # the distance of a third row from a line's middle, in lengths of the line
_ROUNDING = 2.0**-23  # the relative spacing of float32 values
_MIN_LENGTH = 8  # of a line, in units of rounding; a third row must be half as far from its ends


@dataclass(frozen=True)
class Lines:
    """Straight lines through the space of some numeric features. The arrays are (lines, features)."""

    features: list[int]
    starts: np.ndarray
    stops: np.ndarray
    units: np.ndarray  # the spacing of the values to which rows near the line were rounded


def has_new_values(column: np.ndarray, suspect: np.ndarray, real: np.ndarray) -> bool:
    """Tell whether many `suspect` rows have a value of their own, where the `real` rows have round ones that recur.

    Only the middle of the real rows' range counts, since a rare class may well have rare values beyond it.
    """
    low, high = np.sort(column[real])[np.array([1, 9]) * len(real) // 10]
    is_unique, is_inside = count_equal(column) == 1, (low <= column) & (column <= high)
    new, usual = (is_unique[rows[is_inside[rows]]] for rows in (suspect, real))
    return len(new) >= _MIN_ROWS and bool(new.mean() >= max(_MIN_NEW_SHARE, 20 * usual.mean()))


def lie_on_lines(
    columns: Mapping[int, np.ndarray], left: np.ndarray, right: np.ndarray, count: Callable[[Lines], int]
) -> bool:
    """Tell whether the lines through pairs of rows meet a third row far more often than parallel lines through others.

    The likeliest pairs and features come first. `count` returns how many lines meet a third row of the table.
    """
    features = list(columns)[:_MAX_DIMENSIONS]
    if len(features) < 2:
        return False
    starts, stops = (np.column_stack([decode(columns[item][rows]) for item in features]) for rows in (left, right))
    is_known = np.isfinite(starts).all(axis=1) & np.isfinite(stops).all(axis=1)
    starts, stops = starts[is_known], stops[is_known]
    grids = np.array([_find_spacing(columns[feature]) for feature in features])
    units = np.maximum(grids, _ROUNDING * (np.abs(starts) + np.abs(stops)))
    lengths = np.abs(stops - starts) / units
    # Rows that repeat most of their numbers, as a burst of equal payments does, are on a line without interpolation.
    is_slanted = 4 * np.count_nonzero(lengths > 0.5, axis=1) > 3 * len(features)
    chosen = np.flatnonzero(is_slanted & (_add_squares(lengths) >= _MIN_LENGTH**2))[:_MAX_LINES]
    lines = Lines(features, starts[chosen], stops[chosen], units[chosen])
    # Rows also line up if they are dense, lie on a grid, or have features that are multiples of each other.
    others = np.roll(lines.starts, 1, axis=0)
    parallels = replace(lines, starts=others, stops=others + (lines.stops - lines.starts))
    found = count(lines)
    return found >= _MIN_LINES and found >= _MIN_LINES + 2 * count(parallels)


@dataclass(frozen=True)
class Sources:
    """The rows of a class from which its other rows were interpolated."""

    rows: np.ndarray
    are_typical: bool  # whether most were found; otherwise they are above all those with very near neighbours


def find_sources(columns: Sequence[np.ndarray], classes: Sequence[np.ndarray], pool: Executor) -> list[Sources | None]:
    """Return the sources of each class of distinct rows, or None for a class that was not interpolated.

    A source is the end of several lines, whereas an interpolated row lies on only one. Real rows line up too. On a grid
    or a curve they mostly do so in the other classes as well, and also if each value is replaced by the next higher.
    The lines of a fixed rate, or of each customer's steady trend, have no common ends.
    """
    # Imported late: a GPU fit needs Numba for little else.
    from spark_gbdt.backends.cpu.lines import count_lines

    def search(rows: np.ndarray) -> Sources | None:
        features, exact = _order_features(columns, rows)

        def measure(points: np.ndarray) -> float:
            """Return the share of the first points that are on a line."""
            return np.count_nonzero(count_lines(points, exact, np.arange(points.shape[1])[:_MIN_ROWS])) / _MIN_ROWS

        def stands_out_from(other: np.ndarray) -> bool:
            has_few_lines = 4 * measure(_read_points(features, other)[1]) < share
            return has_few_lines or any(has_new_values(column, rows, other) for column in features[:exact])

        if exact < 2:
            return None
        known, points = _read_points(features, rows)
        if (share := measure(points)) < _SOME_ON_LINES or 4 * measure(_shift_to_next_values(points)) >= share:
            return None
        if not any(stands_out_from(other) for other in classes if other is not rows and 2 * len(other) >= len(rows)):
            return None
        parts = np.array_split(np.arange(len(known)), len(known) // _MAX_LINES + 1)
        counts = np.concatenate(list(pool.map(partial(count_lines, points, exact), parts)))
        sources, new_rows = known[counts > 1], int(np.count_nonzero(counts == 1))
        if not max(_MIN_SOURCES, new_rows / _MAX_ROWS_PER_SOURCE) <= len(sources) <= new_rows:
            return None
        return Sources(sources, len(sources) + new_rows >= _MOST_ON_LINES * len(rows))

    return list(map(search, classes))


def find_rows_off_lines(columns: Sequence[np.ndarray], rows: np.ndarray, tried: int) -> np.ndarray:
    """Return the positions of those of a class's first rows that are on no line, or none if no line could show."""
    from spark_gbdt.backends.cpu.lines import count_lines

    features, exact = _order_features(columns, rows)
    if exact < 2:
        return np.empty(0, np.int64)
    known, points = _read_points(features, rows)
    return rows.searchsorted(known[:tried][count_lines(points, exact, np.arange(len(known))[:tried]) == 0])


def may_show_lines(columns: Sequence[np.ndarray], rows: np.ndarray) -> bool:
    """Tell whether the interpolated ones among a class's `rows` could be told from their sources."""
    return _order_features(columns, rows)[1] >= 2


def _order_features(columns: Sequence[np.ndarray], rows: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Return the columns with those first that may show a class's lines, and how many do."""
    is_exact = [_is_exact(column[rows]) for column in columns]
    return [columns[index] for index in np.argsort(np.logical_not(is_exact), kind="stable")], sum(is_exact)


def _is_exact(column: np.ndarray) -> bool:
    """Tell whether a feature has many values, and was not rounded to whole numbers after any interpolation."""
    return 8 * len(np.unique(column)) > len(column) and has_fractions(column)


def has_fractions(column: np.ndarray) -> bool:
    """Tell whether a feature has any value that is not a whole number."""
    values = decode(column)
    return bool((values != values.round()).any())


def _read_points(columns: Sequence[np.ndarray], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return those of the rows that have no null, and their values as float64 (features, rows)."""
    points = np.stack([decode(column[rows]) for column in columns])
    is_known = np.isfinite(points).all(axis=0)
    return rows[is_known], np.ascontiguousarray(points[:, is_known])


def _shift_to_next_values(points: np.ndarray) -> np.ndarray:
    """Replace each value by the next higher one of its feature, if any. That breaks lines, but keeps a grid."""
    by_feature = (np.unique(row, return_inverse=True) for row in points)
    return np.stack([values.take(ranks + 1, mode="clip") for values, ranks in by_feature])


def _find_spacing(column: np.ndarray) -> float:
    """Return the spacing of the grid that a feature's values lie on. One value, such as a mean, may be off it."""
    values = decode(np.unique(column))
    return float(np.sort(np.diff(values[np.isfinite(values)]))[2])


def count_third_rows(batches: Iterable[Iterable[np.ndarray]], lines: Lines, collective: Collective) -> int:
    """Return how many of the lines meet a row other than their ends. All workers call this with their batches' columns.

    Every row is tried, because the sample of a large table would hardly ever hold all three.
    """
    met = np.zeros(len(lines.starts), np.int64)
    for columns in batches:
        first, *others = columns
        order = first.argsort()
        points = [decode(column[order]) for column in (first, *others)]
        for line in np.flatnonzero(met == 0):
            met[line] = _meets_a_point(points, lines.starts[line], lines.stops[line], lines.units[line])
    collective.sum(met)
    return int(np.count_nonzero(met))


def _meets_a_point(points: Sequence[np.ndarray], start: np.ndarray, stop: np.ndarray, units: np.ndarray) -> bool:
    """Tell whether one of the points, which ascend in the first feature, lies on the line to within rounding."""
    middle, direction = (start + stop) / 2, (stop - start) / units
    # In each feature, no point that the exact test accepts is further from the line than this many units.
    margin = math.sqrt(_limit_miss(np.float64(_MAX_STEPS), len(start)))
    reach = (_MAX_STEPS * abs(direction[0]) + margin) * units[0]
    first, end = points[0].searchsorted([middle[0] - reach, middle[0] + reach])
    across = np.array([direction[1], -direction[0]]) / units[:2]
    with np.errstate(invalid="ignore"):  # null is infinite, and is on no line
        misses = points[0][first:end] * across[0]  # nearly all points fail this test in two features
        misses += points[1][first:end] * across[1]
        misses -= middle[0] * across[0] + middle[1] * across[1]
        rows = first + np.flatnonzero(np.abs(misses, out=misses) <= margin * math.sqrt(_add_squares(direction[:2])))
        offsets = (np.column_stack([values[rows] for values in points]) - middle) / units
        squared_length = _add_squares(direction)
        steps = (offsets * direction).cumsum(axis=1)[:, -1] / squared_length
        is_on_line = _add_squares(offsets - steps[:, np.newaxis] * direction) <= _limit_miss(steps, len(start))
    steps = np.abs(steps[is_on_line])
    return bool(((steps <= _MAX_STEPS) & ((steps - 0.5) ** 2 * squared_length >= _MIN_LENGTH**2 / 4)).any())


def _limit_miss(steps: Any, dimensions: int) -> Any:
    """Return how far rounding can well put a point from a line, squared and in units, at `steps` from its middle."""
    return 1.5 * (dimensions - 1) * (1.5 + 2 * steps**2) / 12  # one rounding has the variance 1 / 12


def _add_squares(vectors: np.ndarray) -> np.ndarray:
    """Return the squared lengths along the last axis, added in order so that all machines agree."""
    return (vectors**2).cumsum(axis=-1)[..., -1]


def decode(bits: np.ndarray) -> np.ndarray:
    """Undo `ordered_bits`, and return float64."""
    return np.where(bits >> 31, bits ^ np.uint32(2**31), ~bits).view(np.float32).astype(np.float64)
