"""Chooses the numeric features in which the trees send a missing value the way of 0.

Training had no missing value in them, so it says nothing about that way. XGBoost cannot tell NaN from an entry that a
sparse row leaves out, so only such trees have an exact export for sparse rows. The choice depends on the values alone,
since dense and sparse rows must give the same model.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.utils.arrays import Array, namespace
from spark_gbdt.utils.sparse import SparseMatrix

_MIN_ZERO_SHARE = 0.05  # among values that hardly recur, a few zeros are the most common value without being typical


class ValueShares(NamedTuple):
    """What the search for cuts has learned about the zeros and the missing values of a numeric feature."""

    zero_share: float
    is_zero_most_common: bool
    has_missing: bool


def choose_features(dataset: Dataset, shares: Mapping[int, ValueShares], is_for_xgboost: bool) -> np.ndarray:
    """Return the features without missing values in which 0 is typical, or all of them if the fit is for XGBoost.

    Where 0 is not typical, reading a missing value as 0 makes worse predictions than following most rows does.
    """
    width = len(dataset.schema.feature_names)  # further features are derived

    def is_chosen(found: ValueShares) -> bool:
        is_zero_typical = found.is_zero_most_common and found.zero_share >= _MIN_ZERO_SHARE
        return not found.has_missing and (is_for_xgboost or is_zero_typical)

    return np.array(sorted(feature for feature in shares if feature < width and is_chosen(shares[feature])), np.int64)


def fill_missing(batches: list[EncodedRows], features: np.ndarray) -> list[EncodedRows]:
    """Return batches whose matrices, when loaded, have 0 for a missing value in `features`.

    Validation rows need this: they take the splits as the search left them, and must reach the model's leaves.
    """

    def load(batch: EncodedRows) -> Array:
        matrix = batch.load_matrix()
        if isinstance(matrix, SparseMatrix):
            is_filled = np.isnan(matrix.values)
            is_filled[is_filled] = np.isin(matrix.features[is_filled], features)
            return replace(matrix, values=np.where(is_filled, np.float32(0), matrix.values))
        xp = namespace(matrix)
        is_filled = (matrix != matrix) & xp.asarray(np.isin(np.arange(matrix.shape[1]), features))
        return xp.where(is_filled, np.float32(0), matrix) if xp.count_nonzero(is_filled) else matrix

    return [replace(batch, load_matrix=partial(load, batch)) if len(features) else batch for batch in batches]
