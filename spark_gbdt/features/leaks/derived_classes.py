"""Refuses a table with a column from which the classes of a label's array seem to have been computed, as by `y > 0`.

Such a column cannot just be left out, since a feature may decide a label in the same way. But classes that really lie
apart have a gap between them, and a computed border runs through the values like any other cut.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.leaks.target_copies import ROWS_PER_CLASS, make_hashable, read_matrix, take_rows
from spark_gbdt.features.values import columns

_MAX_VALUES = 32  # of the label, and of a column whose values it groups. More are ids, which may each have one class
_MIN_ROWS = 5  # of the smallest class. Fewer rows may have a column's extreme values by chance
_PROBED_ROWS = 128
_NEIGHBOURS = 10  # on each side of a border: the steps between values that its own step is compared with


def refuse_class_sources(table: pa.Table, names: Collection[str], label: pa.ChunkedArray) -> None:
    """Raise DataError if a column among `names` decides the class of every row, and no column shows a gap."""
    if (classes := _index_classes(make_hashable(label))) is None:
        return
    members = [np.flatnonzero(classes == index) for index in range(classes.max() + 1)]
    places = np.linspace(0, 1, _PROBED_ROWS // len(members))
    rows = np.unique([each[(places * (len(each) - 1)).astype(np.int64)] for each in members])
    sources = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in names or not (columns.is_number(column.type) or columns.holds_text(column.type)):
            continue
        probe = take_rows(column, rows.tolist())
        if _count_grouped(probe, classes[rows]) and 0 < _count_grouped(column, classes) * ROWS_PER_CLASS <= len(column):
            sources.append(name)
        elif _find_ranges(read_matrix(name, probe)[:, 0], classes[rows]) is not None:
            numbers = read_matrix(name, column)[:, 0].astype(np.float64)
            if (ranges := _find_ranges(numbers, classes)) is None or _is_sorted(numbers):
                continue  # a serial number parts the classes of any table that is sorted by them
            if _has_gap(numbers, ranges):
                return
            sources.append(name)
    if sources:
        raise DataError(
            f"Column {sources[0]!r} alone decides the label of every row, so the label may have been computed from it. "
            "If so, drop the column. If it is a feature, list the features in `features`."
        )


def _index_classes(label: pa.ChunkedArray) -> np.ndarray | None:
    """Return each row's class index, or None unless the label has a few values with enough rows to rule out chance."""
    if label.null_count or not (columns.is_number(label.type) or columns.is_text(label.type)):
        return None
    if len(label[:1000].unique()) > _MAX_VALUES:
        return None
    values = label.unique()
    if not 2 <= len(values) <= min(_MAX_VALUES, len(label) // ROWS_PER_CLASS):
        return None
    classes = np.asarray(pc.index_in(label, values))
    return classes if np.bincount(classes).min() >= _MIN_ROWS else None


def _count_grouped(column: pa.ChunkedArray, classes: np.ndarray) -> int:
    """Return the number of the column's values, with null as one, if they are few and each has one class. Else 0."""
    column = make_hashable(column)
    if len(values := column.unique()) > _MAX_VALUES:
        return 0
    codes, by_code = np.asarray(pc.index_in(column, values)), np.empty(len(values), classes.dtype)
    by_code[codes] = classes
    return len(values) if np.array_equal(by_code[codes], classes) else 0


def _find_ranges(numbers: np.ndarray, classes: np.ndarray) -> np.ndarray | None:
    """Return the ascending (lowest, highest) numbers of the classes, or None if they overlap or most are missing."""
    is_present = ~np.isnan(numbers)
    parts = [numbers[is_present & (classes == index)] for index in range(classes.max() + 1)]
    if 2 * np.count_nonzero(is_present) < len(numbers) or not all(map(len, parts)):
        return None
    ranges = np.array(sorted((part.min(), part.max()) for part in parts), np.float64)
    return ranges if (ranges[:-1, 1] < ranges[1:, 0]).all() else None


def _is_sorted(numbers: np.ndarray) -> bool:
    return bool((numbers[:-1] <= numbers[1:]).all() or (numbers[:-1] >= numbers[1:]).all())


def _has_gap(numbers: np.ndarray, ranges: np.ndarray) -> bool:
    """Tell whether the step from one class to the next is over three times as long as any near it, at every border.

    A class of one value is no sign of a gap, since `amount > 0` parts the zeros from amounts of any size.
    """
    if (ranges[:, 0] == ranges[:, 1]).any():
        return False
    distinct = np.unique(numbers[np.isfinite(numbers)])
    steps = np.diff(distinct)
    for border in distinct.searchsorted(ranges[:-1, 1]).tolist():
        near = np.append(steps[max(border - _NEIGHBOURS, 0) : border], steps[border + 1 : border + 1 + _NEIGHBOURS])
        if not (steps[border : border + 1] > 3 * near.max(initial=0)).any():
            return False
    return True
