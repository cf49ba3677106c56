"""Finds the columns of a matrix that hold the label, and keeps the trees from using them.

Such a column cannot be removed, since the model must take matrices of the same width. So it is set to 0 in a copy.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spark_gbdt.features.leaks.target_copies import ROWS_PER_CLASS, are_equal, read_matrix
from spark_gbdt.features.targets import Target
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.inputs import iterate_columns
from spark_gbdt.utils.arrays import Array, to_host
from spark_gbdt.utils.sparse import SparseMatrix

_PROBED_ROWS = 32


def find_label_columns(batches: Sequence[Array], label: Target) -> list[int]:
    """Return the columns that repeat the label, or any one of several labels. In a few rows that may be chance."""
    if len(label) < ROWS_PER_CLASS or (isinstance(label, pa.ChunkedArray) and label.null_count):
        return []
    if not isinstance(batches[0], SparseMatrix):  # the first rows clear most matrices without a pass over the label
        head = to_host(batches[0][:_PROBED_ROWS])
        if not any(are_equal(head, values[:, None]).all(axis=0).any() for values in _read_labels(label[: len(head)])):
            return []
    found: set[int] = set()
    for values in _read_labels(label):
        lowest, highest = int(values.argmin()), int(values.argmax())
        if not values[lowest] < values[highest]:
            continue
        probed = [_find_value(batches, row, values[row : row + 1]) for row in (lowest, highest) if values[row]]
        likely, first = sorted(set.intersection(*probed)), 0
        for batch in batches if likely else ():
            wanted, first = values[first : first + len(batch)], first + len(batch)
            pairs = zip(likely, iterate_columns(batch, likely), strict=False)
            likely = [feature for feature, column in pairs if are_equal(to_host(column), wanted).all()]
        found.update(likely)
    return sorted(found)


def clear_columns(batch: Array, features: list[int]) -> Array:
    """Return a copy of the batch in which these columns are 0."""
    if isinstance(batch, SparseMatrix):
        values = batch.values.copy()
        values[np.isin(batch.features, features)] = 0
        return replace(batch, values=values)
    batch = batch.copy()
    for feature in features:
        batch[:, feature] = 0
    return batch


def _read_labels(label: Target) -> np.ndarray:
    """Return the labels on the host, with shape (labels, rows). Text that is no number gives NaN."""
    if isinstance(label, pa.ChunkedArray):
        return read_matrix("<label>", columns.decode(label)).T
    return to_host(label).reshape(len(label), -1).T


def _find_value(batches: Sequence[Array], row: int, value: np.ndarray) -> set[int]:
    """Return the columns that have a value, which is not 0, in one row."""
    for batch in batches:
        if row < len(batch):
            break
        row -= len(batch)
    if isinstance(part := batch[row : row + 1], SparseMatrix):
        return set(part.features[are_equal(part.values, value)].tolist())
    return set(np.flatnonzero(are_equal(to_host(part)[0], value)).tolist())
