"""Finds the columns of a table that hold the same values as a target that was given as an array.

An array has no name, so only its values show that it was taken from the table.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.roles import slot_name
from spark_gbdt.features.values import columns, vectors
from spark_gbdt.features.values.text_values import MARKS, parse_numbers

ROWS_PER_CLASS = 20


def find_copies(table: pa.Table, names: Sequence[str], target: pa.ChunkedArray) -> dict[str, str | None]:
    """Return the columns among `names` that repeat the target, or any one of several labels.

    Each is mapped to None, or if it has other slots too, to the name of a slot that repeats the target.
    """
    wanted = set(names)
    candidates = [pair for pair in zip(table.column_names, table.columns, strict=True) if pair[0] in wanted]
    target = columns.decode(target)
    if not len(target) or target.null_count:  # the fit refuses these
        return {}
    if columns.is_text(target.type):
        copies: dict[str, str | None] = {name: None for name, column in candidates if _equals_text(column, target)}
        numbers = _parse_text(target, None)
        return copies if numbers is target else copies | find_copies(table, names, numbers)
    firsts = read_matrix("<label>", target[:1])[0]
    candidates = [(name, _parse_text(column, firsts)) for name, column in candidates]
    slots: dict[str, set[int]] = {}
    for values in _read_slots("<label>", target, None):
        # Three rows rule out nearly all columns, even if the target is nearly constant.
        rows = [int(values.argmin()), int(values.argmax()), len(values) // 2]
        for name, column in candidates:
            stored, matrix = _read_stored_slots(name, take_rows(column, rows))
            likely = stored[are_equal(matrix, values[rows, None]).all(axis=0)].tolist()
            for slot, found in zip(likely, _read_slots(name, column, likely), strict=False):
                if are_equal(found, values).all():
                    slots.setdefault(name, set()).add(slot)
    widths = {name: _count_slots(name, column) for name, column in candidates if name in slots}
    return {name: None if len(found) == widths[name] else slot_name(name, min(found)) for name, found in slots.items()}


def find_recodings(table: pa.Table, names: Sequence[str], label: pa.ChunkedArray) -> set[str]:
    """Return the columns among `names` that have one value for each class of the label, as "yes" has for True.

    The label must be booleans, text or class indexes, and have too many rows for that to be chance.
    """
    label = make_hashable(label)
    found: set[str] = set()
    if label.null_count or not (columns.is_text(label.type) or columns.is_number(label.type)):
        return found
    classes = label.unique()
    if len(classes) < 2 or len(label) < ROWS_PER_CLASS * len(classes):
        return found
    if not columns.is_text(label.type) and set(classes.to_pylist()) != set(range(len(classes))):
        return found
    indexes = pc.index_in(label, classes).to_numpy()
    for name, column in zip(table.column_names, table.columns, strict=True):
        dtype = _get_value_type(column)
        if name in names and (columns.is_text(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)):
            # Both number their values in the order of first appearance. The first rows rule out nearly all columns.
            parts = (columns.decode(part) for part in (column[:1000], column))
            if all(np.array_equal(pc.index_in(part, part.unique()), indexes[: len(part)]) for part in parts):
                found.add(name)
    return found


def make_hashable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the column's values in a type whose distinct values Arrow can find, which excludes the narrowest ones."""
    column = columns.decode(column)
    return column.cast(pa.float64()) if pa.types.is_float16(column.type) or pa.types.is_decimal(column.type) else column


def take_rows(column: pa.ChunkedArray, rows: Sequence[int]) -> pa.ChunkedArray:
    """Return a few rows of a column. Arrow's `take` would first join all chunks."""
    return pa.chunked_array([chunk for row in rows for chunk in column.slice(row, 1).chunks], column.type)


def _parse_text(column: pa.ChunkedArray, firsts: np.ndarray | None) -> pa.ChunkedArray:
    """Return a column of numbers that are stored as text as those numbers, and any other column unchanged.

    To save time, it is also left unchanged if its first number is none of `firsts`.
    """
    for mark in MARKS if columns.holds_text(column.type) else ():
        with suppress(DataError):
            first = parse_numbers("", columns.decode(column[:1]), mark).to_numpy()
            if firsts is None or are_equal(first, firsts).any():
                return parse_numbers("", columns.decode(column), mark)
    return column


def _equals_text(column: pa.ChunkedArray, target: pa.ChunkedArray) -> bool:
    if not columns.is_text(_get_value_type(column)) or not columns.decode(column[:1]).equals(target[:1]):
        return False
    return bool(pc.all(pc.equal(columns.decode(column), target), skip_nulls=False).as_py())


def are_equal(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compare numbers in the narrower of their two types, since a target is often cast to float32."""
    dtype = np.float32 if np.float32 in (left.dtype, right.dtype) else np.float64
    with np.errstate(over="ignore"):
        return np.asarray(left.astype(dtype, copy=False) == right.astype(dtype, copy=False))


def _get_value_type(column: pa.ChunkedArray) -> pa.DataType:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


def _count_slots(name: str, column: pa.ChunkedArray) -> int:
    """Return how many numbers a column has in each row, which is 0 for times and the like. Text may spell one."""
    if columns.has_slots(column.type):
        return columns.count_slots(name, column) or 0
    return int(columns.is_number(_get_value_type(column)) or columns.is_text(_get_value_type(column)))


def read_matrix(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Return a column's numbers, with shape (rows, slots)."""
    if not (width := _count_slots(name, column)):
        return np.empty((len(column), 0))
    if columns.is_text(_get_value_type(column)):
        try:
            column = pc.utf8_trim_whitespace(columns.decode(column)).cast(pa.float64())
        except pa.ArrowInvalid:
            return np.full((len(column), 1), np.nan)
    flat = columns.flatten_slots(name, column, width) if columns.has_slots(column.type) else column
    return columns.read_numbers(name, flat).reshape(-1, width)


def _read_stored_slots(name: str, column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots that any row stores, and their numbers. Sparse Vectors may have millions of others."""
    if not vectors.is_vector(column.type):
        matrix = read_matrix(name, column)
        return np.arange(matrix.shape[1]), matrix
    sparse = vectors.as_sparse(name, column, _count_slots(name, column))
    return (stored := np.unique(sparse.features)), sparse.select_columns(stored).dense()


def _read_slots(name: str, column: pa.ChunkedArray, slots: list[int] | None) -> Iterator[np.ndarray]:
    """Yield the numbers in each of `slots`, or in all, without making a sparse column dense."""
    if slots is not None and vectors.is_vector(column.type):
        yield from vectors.as_sparse(name, column, _count_slots(name, column)).dense_columns(slots)
    else:
        matrix = read_matrix(name, column)
        yield from (matrix[:, slot] for slot in (range(matrix.shape[1]) if slots is None else slots))
