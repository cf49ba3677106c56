"""What the search for copies asks of all rows, where its sample would separate rows from their relatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from spark_gbdt.statistics.copies.interpolation import Lines

_MAX_GATHERED_ROWS = 2**16  # of one class


class WholeTable(Protocol):
    """The rows of all workers, which call each method together. A class is given by its rows in the sample."""

    def count_lines(self, lines: Lines) -> int:
        """Return how many of the lines meet a third row."""

    def count_class(self, rows: np.ndarray) -> int:
        """Return the number of rows of a class."""

    def gather_class(self, rows: np.ndarray, features: Sequence[int], low: int, high: int) -> np.ndarray:
        """Return, as (features, rows) in a random order, a class's rows whose first feature is in this closed range."""


@dataclass(frozen=True)
class GatheredClass:
    """All rows of a class, or of a large class those in the middle of the first numeric feature."""

    numeric: np.ndarray  # as (features, rows), with the rows in a random order
    categorical: np.ndarray
    parts: int  # the rows are one in this many of the class

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        size: int,
        numeric: dict[int, np.ndarray],
        categorical: Sequence[int],
        table: WholeTable,
    ) -> "GatheredClass | None":
        """Gather the class that has `size` rows, of which `rows` are in the sample's `numeric` columns.

        Return None if one value fills the middle of a large class.
        """
        first, parts = np.sort(next(iter(numeric.values()))[rows]), -(-size // _MAX_GATHERED_ROWS)
        skipped = (len(rows) - len(rows) // parts) // 2
        low, high = first[[skipped, -1 - skipped]].tolist() if parts > 1 else (0, 2**32 - 1)
        if np.count_nonzero((low <= first) & (first <= high)) > 4 * len(rows) / parts:
            return None
        columns = table.gather_class(rows, [*numeric, *categorical], low, high)
        return cls(columns[: len(numeric)].astype(np.uint32), columns[len(numeric) :], parts)

    def rank(self) -> np.ndarray:
        """Return the numeric features as ranks, in which a step means the same share of the class in every feature."""
        points = np.stack([np.sort(column).searchsorted(column) for column in self.numeric])
        points[1:] *= self.parts
        return points
