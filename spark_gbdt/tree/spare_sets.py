"""Lets a tree split either on the spare sets of a categorical feature or on its target statistic, but not on both."""

import numpy as np

from spark_gbdt.dataset.load import Dataset


def rule_out_one_encoding(table: np.ndarray, dataset: Dataset, features: np.ndarray, takes_sets: bool) -> np.ndarray:
    """Return `TreeWorkspace.constraints` in which the columns that the tree must not use are in no interaction group.

    `features` has the feature of each column of bins.
    """
    spare = [feature for feature, column in dataset.categories.items() if column.has_spare_sets]
    if not spare:
        return table
    replaced = [
        len(each.features) == 1 and each.features[0] in spare for each in dataset.statistics for _ in each.values
    ]
    first = dataset.first_statistic
    is_ruled_out = np.isin(features, first + np.flatnonzero(replaced) if takes_sets else spare)
    if table.shape[1] == 1:  # without the user's groups, all other columns form one
        directions = table[:, 0] if len(table) else np.zeros(len(features), np.int64)
        table = np.column_stack([directions, np.ones(len(features), np.int64)])
    return np.column_stack([table[:, 0], table[:, 1:] * ~is_ruled_out[:, None]])
