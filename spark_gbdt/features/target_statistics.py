"""The target statistics that a model stores, and the encoder that appends them to rows as "derived" features."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spark_gbdt.backends.hashing import mixed
from spark_gbdt.features.category_table import CategoryTable, HashIndex
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.values.inputs import iterate_columns
from spark_gbdt.utils.arrays import Array, namespace
from spark_gbdt.utils.sparse import SparseMatrix, stack_columns


@dataclass(frozen=True)
class Statistic:
    """A lookup table of the target statistics of one categorical feature, or of a combination of several.

    Each row of `values` gives one derived feature. All of them are 0 for an unseen or rare value.
    """

    features: tuple[int, ...]  # ascending
    keys: np.ndarray  # ascending uint64 hashes of a combination's values; empty for a single feature
    # (derived features, entries) float32. A single feature's entries are its codes, unseen and null. A combination's
    # are its keys, and unseen.
    values: np.ndarray
    # For each member of a combination, a map from its current codes to those that `keys` were hashed from.
    # It is empty if the codes have not changed.
    recodes: tuple[np.ndarray, ...] = ()

    def look_up(self, codes: Mapping[int, Array]) -> Array:
        """Look up the derived features for each member's codes. The result has shape (derived features, rows)."""
        members = [codes[feature] for feature in self.features]
        if self.recodes:
            members = [recodes[part] for recodes, part in zip(self.recodes, members, strict=True)]
        return self.values.take(members[0] if len(members) == 1 else self._index.find(combine_keys(members)), axis=1)

    def find_entry(self, codes: Mapping[int, int]) -> int:
        """Return the column of `values` for a single row's codes."""
        if len(self.features) == 1:
            return codes[self.features[0]]
        key = 0
        for member, feature in enumerate(self.features):
            key = mixed(key + (int(self.recodes[member][codes[feature]]) if self.recodes else codes[feature]))
        position = int(self.keys.searchsorted(np.uint64(key)))
        return position if position < len(self.keys) and self.keys.item(position) == key else len(self.keys)

    def moved(self, move: Callable[[Array], Array]) -> "Statistic":
        """Return this statistic with its arrays passed through `move`, such as a copy to a GPU."""
        keys = move(self.keys)
        if keys is self.keys:
            return self
        return Statistic(self.features, keys, move(self.values), tuple(map(move, self.recodes)))

    @cached_property
    def _index(self) -> HashIndex:
        return HashIndex(self.keys)


class TargetStatisticEncoder:
    """Appends target-statistic features to encoded matrices, on the device that `to_device` copies to."""

    def __init__(
        self, statistics: Sequence[Statistic], tables: Mapping[int, CategoryTable], to_device: Callable[[Array], Array]
    ) -> None:
        self._statistics, self._to_device = statistics, to_device
        self._tables = {feature: tables[feature] for statistic in statistics for feature in statistic.features}

    def transform(self, matrix: Array) -> Array:
        """Return `matrix` with the derived features appended as columns. A sparse matrix stays on the host."""
        if not self._statistics:
            return matrix
        is_sparse = isinstance(matrix, SparseMatrix)
        matrix = matrix if is_sparse else self._to_device(matrix)
        if isinstance(matrix, np.ndarray) and len(matrix) == 1:
            return self._append_to_row(matrix[0])
        codes = dict(read_codes(matrix, self._tables))
        statistics = self._statistics if is_sparse else self._on_device
        return append_features(matrix, [statistic.look_up(codes) for statistic in statistics])

    def _append_to_row(self, row: np.ndarray) -> np.ndarray:
        """Do the same for one row in Python integers, which is about ten times faster than with one-element arrays."""
        values = row.tolist()
        codes = {
            feature: int(values[feature]) if values[feature] == values[feature] else len(table) + 1
            for feature, table in self._tables.items()
        }
        return np.concatenate([row, *(stat.values[:, stat.find_entry(codes)] for stat in self._statistics)])[np.newaxis]

    @cached_property
    def _on_device(self) -> list[Statistic]:
        return [statistic.moved(self._to_device) for statistic in self._statistics]


def trim_recodes(recodes: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return a combination's `recodes`, or none if they would change no code."""
    return () if all(np.array_equal(codes, np.arange(len(codes))) for codes in recodes) else tuple(recodes)


def count_derived_features(statistics: Iterable[Statistic]) -> int:
    """Return the total number of features that these statistics add."""
    return sum(len(statistic.values) for statistic in statistics)


def list_members(formulas: Iterable[Formula], statistics: Iterable[Statistic]) -> list[tuple[int, ...]]:
    """Return for each derived feature, in their order, the input features that it comes from."""
    members = [formula.features for formula in formulas]
    return members + [statistic.features for statistic in statistics for _ in statistic.values]


def read_codes(matrix: Array, tables: Mapping[int, CategoryTable]) -> Iterator[tuple[int, Array]]:
    """Yield (feature, int32 codes) for each feature in `tables`. Null gets the code after that of unseen values."""
    for (feature, table), column in zip(tables.items(), iterate_columns(matrix, list(tables)), strict=True):
        yield feature, namespace(column).fmin(column, np.float32(len(table) + 1)).astype(np.int32)


def combine_keys(codes: Iterable[Array]) -> Array:
    """Hash the codes of a combination's members into one uint64 key per row."""
    keys: Array = np.uint64(0)
    for member_codes in codes:
        keys = mixed(member_codes.astype(np.uint64) + keys)
    return keys


def append_features(matrix: Array, derived: Sequence[Array]) -> Array:
    """Append columns to a matrix. Each of `derived` has shape (features, rows), and is on the matrix's device."""
    if isinstance(matrix, SparseMatrix):
        return stack_columns([matrix, *(SparseMatrix.of_dense(part.T) for part in derived)])
    widened = namespace(matrix).empty((matrix.shape[1] + sum(map(len, derived)), len(matrix)), np.float32)
    return namespace(matrix).concatenate([matrix.T, *derived], out=widened).T
