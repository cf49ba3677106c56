"""Prepares trees for XGBoost to score sparse rows. It reads an absent entry as missing, and the model reads it as 0."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from spark_gbdt.convert.plain_model import PlainTree
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.errors import SettingError

_log = logging.getLogger("spark_gbdt")


def route_missing_as_zero(
    trees: Iterable[PlainTree], contents: ModelContents, never_zero: Collection[int], may_lose_missing: bool
) -> Iterator[PlainTree]:
    """Yield the trees with missing values going the way of 0, except in the features that are `never_zero`.

    Unless `may_lose_missing`, raise SettingError if that changes the way of values that were missing in training,
    and warn if it changes only the way of those that training never had.
    """
    record, names, has_warned = contents.sparse_input, contents.schema.feature_names, False
    for tree in trees:
        goes_left = tree.thresholds > 0
        goes_left[list(tree.right_codes)] = [codes[0] != 0 for codes in tree.right_codes.values()]
        is_changed = (goes_left != tree.missing_goes_left) & ~np.isin(tree.features, [-1, *never_zero])
        if record and not may_lose_missing:
            for feature in tree.features[is_changed & record.had_missing(tree.features)][:1].tolist():
                raise SettingError(
                    f"The model cannot be exported to xgboost exactly: its sparse training rows have missing values "
                    f"in {names[feature]!r}, which it tells from 0, and XGBoost reads an absent entry as missing too. "
                    "Export it to lightgbm or onnx. Or pass sparse=False (--no-sparse in the command) if you will "
                    "score dense matrices, or sparse=True (--sparse) if your sparse rows will have no missing values."
                )
            if is_changed.any() and not has_warned:
                has_warned = True
                _log.warning(
                    "The export is for sparse rows, as in training, so unlike the model it reads NaN as 0: XGBoost "
                    "cannot tell NaN from an absent entry. For dense rows with NaN, pass sparse=False (--no-sparse)."
                )
        yield replace(tree, missing_goes_left=tree.missing_goes_left ^ is_changed)
