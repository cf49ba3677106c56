"""The rule by which rows are copies of each other, which the search finds and the grouping applies."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from spark_gbdt.statistics.copies.mixed_rows import MixedClass

CONTENTS = -1  # stands for a feature whose value is the hash of all features
MIN_GROUPS = 64  # a value that more than one in this many rows have, as null often is, marks no copies


@dataclass(frozen=True)
class CopyRule:
    """Rows are copies if they are equal in the features `equal`, and within `tolerance` ranks in those of `edges`."""

    equal: tuple[int, ...]
    closeness: float  # the share of the numeric features in which copies are much closer than other rows of their label
    is_whole: bool  # whether they are that close in every numeric feature, and share every category that repeats
    is_one_sided: bool  # whether the rows of some labels have almost no copies, as after oversampling
    edges: Mapping[int, np.ndarray] = field(default_factory=dict)  # by feature, the values at which its rank rises
    tolerance: int = 0
    is_proven: bool = False  # whether the copies are known not to be real clusters
    has_duplicates: bool = False  # whether identical rows are proven copies, even if the groups are not
    mixed_class: MixedClass | None = None  # a class whose rows mix several others, so that no group can hold them

    @property
    def is_oversampled(self) -> bool:
        """Return whether the copies look as if they were made to give some labels more rows."""
        return self.is_one_sided and self.closeness >= 0.75

    @property
    def may_be_real(self) -> bool:
        """Return whether the groups could be real clusters. Among mixed rows, identical ones are taken for copies."""
        return not (self.is_proven or (self.mixed_class and CONTENTS in self.equal))

    def are_grouped(self, columns: Mapping[int, np.ndarray], left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs of rows that are copies by this rule."""
        ends = [{feature: columns[feature][rows] for feature in (*self.equal, *self.edges)} for rows in (left, right)]
        are_equal = np.all([ends[0][feature] == ends[1][feature] for feature in self.equal], axis=0)
        if not self.edges:
            return are_equal
        return are_equal & (measure_distances(*(rank_rows(end, self.edges) for end in ends)) <= self.tolerance)


def limit_group_size(rows: int) -> int:
    """Return the most copies that one row can have among this many rows."""
    return max(rows // MIN_GROUPS, MIN_GROUPS)


def rank_rows(columns: Mapping[int, np.ndarray], edges: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the rank of each row in each feature of `edges`, as uint8 (rows, features)."""
    return np.column_stack([edges[feature].searchsorted(columns[feature]).astype(np.uint8) for feature in edges])


def measure_distances(ranks: np.ndarray, other_ranks: np.ndarray) -> np.ndarray:
    """Return each pair's largest difference in rank. Of three or more, one is ignored, which may be a row's number."""
    differences = np.sort(np.maximum(ranks, other_ranks) - np.minimum(ranks, other_ranks), axis=1)
    return differences[:, -2 if ranks.shape[1] > 2 else -1]
