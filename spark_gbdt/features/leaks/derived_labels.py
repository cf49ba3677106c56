"""Finds the columns of a table from which a label that was given as an array has been computed, as by a logarithm.

Such a column orders the rows exactly as the label does, or exactly in reverse, which no measured feature does.
"""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.features.leaks.target_copies import ROWS_PER_CLASS, read_matrix, take_rows
from spark_gbdt.features.values import columns

_PROBED_ROWS = 32
_MIN_DISTINCT = 10  # fewer values may agree by chance, unless each has many rows
_KNOTS = 256
_ROUNDING, _SLOPE_ROUNDING = 1e-6, 1e-3  # the relative errors that computing a label in float32 may cause


def find_sources(table: pa.Table, names: Collection[str], label: pa.ChunkedArray) -> set[str]:
    """Return the columns among `names` of which the label, or each of several, is a convex or concave function.

    That covers logarithms, powers and scaling, also with clipped ends or filled nulls. Any other column that has the
    label's order raises DataError, since it may be the label or the time of a running total. But in a table that is
    sorted by the label it stays, because a serial number has that order too.
    """
    found: set[str] = set()
    if label.null_count or len(label) < _MIN_DISTINCT:
        return found
    for labels in read_matrix("<label>", columns.decode(label)).T:
        if not (sources := set(_iterate_sources(table, names, labels))):
            return set()
        found |= sources
    return found


def _iterate_sources(table: pa.Table, names: Collection[str], labels: np.ndarray) -> Iterator[str]:
    spread = np.linspace(0, len(labels) - 1, _PROBED_ROWS).astype(np.int64)
    # Rows of other labels than the typical one let the probe rule out columns even if the label is nearly constant.
    rows = np.union1d(spread, np.flatnonzero(labels != np.median(labels[spread]))[:_PROBED_ROWS]).tolist()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in names or not (columns.is_number(column.type) or columns.is_text(column.type)):
            continue
        probe = _sort_present(read_matrix(name, take_rows(column, rows))[:, 0], labels[rows])
        if not (_is_monotone(*probe) and (curve := _trace(read_matrix(name, column)[:, 0], labels))):
            continue
        if _is_convex_or_concave(*curve):
            yield name
        elif not _is_monotone(np.arange(len(labels)), labels.astype(np.float64)):
            raise DataError(
                f"Column {name!r} orders the rows exactly as the label does, so the label may have been computed "
                "from it. If so, drop the column. If it is a feature, list the features in `features`."
            )


def _sort_present(numbers: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero(np.isfinite(numbers) & np.isfinite(labels))
    rows = rows[numbers[rows].argsort()]
    return numbers[rows].astype(np.float64), labels[rows].astype(np.float64)


def _is_monotone(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether the labels are a function of two or more ascending numbers that never falls, or never rises."""
    if len(labels) < 2:
        return False
    steps = np.diff(labels)
    steps[abs(steps) <= _ROUNDING * np.ptp(labels)] = 0
    return not steps[np.diff(numbers) == 0].any() and not ((steps > 0).any() and (steps < 0).any())


def _trace(numbers: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a number for each distinct label, and those labels, if the labels have the numbers' order."""
    rows, (numbers, labels) = len(labels), _sort_present(numbers, labels)
    if 2 * len(numbers) < rows or not _is_monotone(numbers, labels):
        return None
    is_new_number = np.append(True, numbers[1:] != numbers[:-1])
    is_first = is_new_number & np.append(True, labels[1:] != labels[:-1])
    distinct = np.count_nonzero(is_first)
    is_no_chance = distinct >= _MIN_DISTINCT or 1 < distinct <= len(numbers) // ROWS_PER_CLASS
    # A label of few values may be a threshold on a feature, and so must have a value for each of the column's.
    needed = np.count_nonzero(is_new_number) / (2 if distinct >= _MIN_DISTINCT else 1)
    return (numbers[is_first], labels[is_first]) if is_no_chance and distinct >= needed else None


def _is_convex_or_concave(numbers: np.ndarray, labels: np.ndarray) -> bool:
    """Tell whether the curve's slope only grows or only shrinks, apart from its two ends, which may be clipped."""
    numbers, labels = numbers[1:-1], labels[1:-1]
    knots = np.linspace(0, len(numbers) - 1, min(_KNOTS, len(numbers))).astype(np.int64)
    slopes = abs(np.diff(labels[knots]) / np.diff(numbers[knots]))
    changes, limits = np.diff(slopes), _SLOPE_ROUNDING * slopes[1:]
    return not ((changes > limits).any() and (changes < -limits).any())
