"""Two signs that rows were interpolated between others, which real rows do not show however much they cluster.

Columns are the unsigned integers of `ordered_bits`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from spark_gbdt.collective.base import Collective
from spark_gbdt.statistics.pairs import count_equal

# Takes features, and the two ends of lines in them as (features, lines). Returns how many lines a third row lies on.
LineCounter = Callable[[Sequence[int], np.ndarray, np.ndarray], int]

_MIN_ROWS = 64
_MIN_NEW_SHARE = 0.3  # of a class's rows, which must have values of their own to count as interpolated
_MAX_LINES, _MIN_LINES = 256, 8  # how many are tried, and how many of them must have a third row
_MAX_DIMENSIONS = 3
_MAX_STEPS, _MIN_STEP = 4, 0.01  # the distance of a third row from a line's ends, in lengths of the line
_ROUNDING = 2.0**-22  # the relative error of three float32 values
_MIN_LENGTH = 256 * _ROUNDING  # in each feature, relative to the values


def has_new_values(column: np.ndarray, suspect: np.ndarray, real: np.ndarray) -> bool:
    """Tell whether many `suspect` rows have a value of their own, where the `real` rows have round ones that recur.

    Only the middle of the real rows' range counts, since a rare class may well have rare values beyond it.
    """
    low, high = np.sort(column[real])[np.array([1, 9]) * len(real) // 10]
    is_unique, is_inside = count_equal(column) == 1, (low <= column) & (column <= high)
    new, usual = (is_unique[rows[is_inside[rows]]] for rows in (suspect, real))
    return len(new) >= _MIN_ROWS and bool(new.mean() >= max(_MIN_NEW_SHARE, 20 * usual.mean()))


def lie_on_lines(columns: Mapping[int, np.ndarray], left: np.ndarray, right: np.ndarray, count: LineCounter) -> bool:
    """Tell whether the lines through pairs of rows meet a third row far more often than parallel lines through others.

    The likeliest pairs and features come first.
    """
    ends = {feature: _decode(column[np.stack([left, right])]) for feature, column in columns.items()}
    features = [feature for feature, values in ends.items() if _is_continuous(values[0])][:_MAX_DIMENSIONS]
    if len(features) < 2:
        return False
    starts, stops = np.stack([ends[feature] for feature in features], axis=1)
    with np.errstate(invalid="ignore"):  # null is infinite, and makes no line
        is_long = np.abs(stops - starts) > _MIN_LENGTH * (np.abs(starts) + np.abs(stops))
    lines = np.flatnonzero(is_long.all(axis=0))[:_MAX_LINES]
    starts, stops, others = starts[:, lines], stops[:, lines], np.roll(starts[:, lines], 1, axis=1)
    found = count(features, starts, stops)
    # Rows also line up if they are dense, lie on a grid, or have features that are multiples of each other.
    return found >= _MIN_LINES and found >= _MIN_LINES + 3 * count(features, others, others + (stops - starts))


def _is_continuous(values: np.ndarray) -> bool:
    """Tell whether a feature may have kept interpolated values, which whole numbers and a coarse grid have not."""
    values = values[np.isfinite(values)]
    return bool((values != values.round()).any() and 2 * len(np.unique(values)) > len(values))


def count_third_rows(
    batches: Iterable[Iterable[np.ndarray]], starts: np.ndarray, stops: np.ndarray, collective: Collective
) -> int:
    """Return how many of the lines meet a row other than their ends. All workers call this with their batches' columns.

    Every row is tried, because the sample of a large table would hardly ever hold all three.
    """
    met = np.zeros(starts.shape[1], np.int64)
    for columns in batches:
        first, *others = columns
        order = first.argsort()
        points = [_decode(column[order]) for column in (first, *others)]
        for line in np.flatnonzero(met == 0):
            met[line] = _meets_a_point(points, starts[:, line], stops[:, line])
    collective.sum(met)
    return int(np.count_nonzero(met))


def _meets_a_point(points: Sequence[np.ndarray], start: np.ndarray, stop: np.ndarray) -> bool:
    """Tell whether one of the points, which ascend in the first feature, lies on the line to within rounding."""
    lengths, sizes = stop - start, np.abs(start) + np.abs(stop)
    slopes, reach = lengths / lengths[0], _MAX_STEPS * abs(lengths[0])
    errors = _ROUNDING * (sizes + sizes[0] * np.abs(slopes))
    first, end = points[0].searchsorted([start[0] - reach, start[0] + reach])
    misses = points[0][first:end] * slopes[1]  # nearly all points fail this first test, so it works in place
    misses -= points[1][first:end]
    misses += start[1] - start[0] * slopes[1]
    rows = first + np.flatnonzero(np.abs(misses, out=misses) <= errors[1] * (1 + _MAX_STEPS))
    offsets = np.stack([values[rows] for values in points], axis=1) - start
    steps = offsets[:, :1] / lengths[0]
    steps = steps[(np.abs(offsets - steps * lengths) <= errors * (1 + np.abs(steps))).all(axis=1)]
    return bool((np.minimum(np.abs(steps), np.abs(steps - 1)) > _MIN_STEP).any())


def _decode(bits: np.ndarray) -> np.ndarray:
    """Undo `ordered_bits`, and return float64."""
    return np.where(bits >> 31, bits ^ np.uint32(2**31), ~bits).view(np.float32).astype(np.float64)
