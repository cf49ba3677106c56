"""The sample of rows that all workers search for copies, with its features sorted into kinds."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property

import numpy as np

from spark_gbdt.statistics.copies.mixed_rows import split_classes
from spark_gbdt.statistics.copies.pairs import rank_values
from spark_gbdt.statistics.copies.rule import CONTENTS
from spark_gbdt.utils.arrays import mark_runs

MAX_ROWS_FOR_SIGNALS = 2**16  # the searches that need no pairs of copies read only so many of the first rows
MIN_VARIED_VALUES = 32  # with up to this many values, nearness in a numeric feature means little
MAX_DISTINCT_SHARE = 2 / 3  # of the rows of a class that was oversampled by duplicates. SMOTE leaves more distinct
_MAX_VARIED_FEATURES = 12
_MIN_REPEATS = 16


class Sample:
    """Rows in a random order, which are `share` of the table.

    `columns` has unsigned integers by feature, which sort as the values do if the feature is numeric. `outcomes` are
    numbers that describe the labels, and become ranks.
    """

    def __init__(
        self,
        columns: Mapping[int, np.ndarray],
        categorical: Sequence[int],
        outcomes: Iterable[np.ndarray],
        share: float,
        pool: Executor,
    ) -> None:
        self.columns, self.rows, self.share, self.pool = columns, len(columns[CONTENTS]), share, pool
        value_counts = pool.map(lambda column: np.count_nonzero(mark_runs(np.sort(column))), columns.values())
        self.outcomes = np.stack(list(pool.map(rank_values, outcomes)))
        self.values = dict(zip(columns, map(int, value_counts), strict=True))
        # A feature that hardly ever repeats is a row's id, or has been jittered.
        max_values = self.rows - max(_MIN_REPEATS, self.rows * share / 200)
        self.repeated = tuple(item for item in columns if item != CONTENTS and self.values[item] <= max_values)
        self.categorical = tuple(feature for feature in self.repeated if feature in categorical)
        numeric = [feature for feature in columns if feature not in (CONTENTS, *categorical)]
        self.numeric = sorted(numeric, key=lambda feature: -self.values[feature])
        self.varied = {feature: columns[feature] for feature in self.list_numeric(MIN_VARIED_VALUES)}

    def list_numeric(self, few_values: int) -> list[int]:
        """Return the numeric features with the most values, in that order, unless they have only `few_values`."""
        return [feature for feature in self.numeric if self.values[feature] > few_values][:_MAX_VARIED_FEATURES]

    @cached_property
    def classes(self) -> list[np.ndarray]:
        """Return the rows of the largest classes."""
        return split_classes(self.outcomes)

    @property
    def share_for_signals(self) -> float:
        """Return the share of the table that the first MAX_ROWS_FOR_SIGNALS rows are."""
        return self.share * min(1, MAX_ROWS_FOR_SIGNALS / self.rows)

    def take(self, rows: np.ndarray, share: float) -> "Sample":
        """Return these rows, which must ascend, as a sample that has `share` of the rows of their kind."""
        columns = {feature: column[rows] for feature, column in self.columns.items()}
        categorical = [feature for feature in columns if feature not in (CONTENTS, *self.numeric)]
        return Sample(columns, categorical, self.outcomes[:, rows], share, self.pool)
