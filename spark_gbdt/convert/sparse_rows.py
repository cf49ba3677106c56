"""Prepares trees for XGBoost to score sparse rows. It reads an absent entry as missing, and the model reads it as 0."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from spark_gbdt.convert.plain_model import PlainTree
from spark_gbdt.errors import SettingError
from spark_gbdt.features.schema import FeatureSchema


def route_missing_as_zero(
    trees: Iterable[PlainTree], schema: FeatureSchema, never_zero: Collection[int], may_lose_missing: bool
) -> Iterator[PlainTree]:
    """Yield the trees with missing values going the way of 0, except in the features that are `never_zero`.

    Unless `may_lose_missing`, raise SettingError if the model sends them another way.
    """
    for tree in trees:
        goes_left = tree.thresholds > 0
        goes_left[list(tree.right_codes)] = [codes[0] != 0 for codes in tree.right_codes.values()]
        is_changed = (goes_left != tree.missing_goes_left) & ~np.isin(tree.features, [-1, *never_zero])
        if is_changed.any() and not may_lose_missing:
            raise SettingError(_describe_refusal(schema, int(tree.features[is_changed][0])))
        yield replace(tree, missing_goes_left=tree.missing_goes_left ^ is_changed)


def _describe_refusal(schema: FeatureSchema, feature: int) -> str:
    remedy = (
        "Or pass manual_steps=['codes'] (--manual-steps codes), and replace the integers with their codes."
        if feature in schema.categories
        else "Or, if that feature has no missing values, fit with exportable_to='xgboost' (exportableTo in Spark)."
    )
    return (
        "The model cannot be exported to xgboost exactly: it was trained on sparse rows, and tells missing values in "
        f"{schema.feature_names[feature]!r} from 0, while XGBoost reads an absent entry as missing too. Export it to "
        "lightgbm or onnx. Or pass sparse=False (--no-sparse in the command) if you will score dense matrices, or "
        f"sparse=True (--sparse) if your sparse rows will have no missing values. {remedy}"
    )
