"""Restates a model in the terms of a later fit, so that the trees of both make one model."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import numpy as np
import pyarrow as pa

from spark_gbdt.data.lookup import CategoryTable
from spark_gbdt.data.schema import FeatureSchema
from spark_gbdt.data.statistics.tables import Statistic, derived_features
from spark_gbdt.model.contents import ModelContents
from spark_gbdt.model.forest import Forest


def restated(contents: ModelContents, schema: FeatureSchema, fresh: Sequence[Statistic]) -> ModelContents:
    """A model that predicts the same, with a schema whose tables hold all values of its own.

    Its statistics are the `fresh` ones, and then those of its own that are not among them.
    """
    old_tables, forest = contents.schema.categories, contents.forest
    grown = {
        feature: _recodes(table, old_tables[feature])
        for feature, table in schema.categories.items()
        if len(table) > len(old_tables[feature])
    }
    codes, listers = forest.categories.copy(), forest.listers
    for feature, recodes in grown.items():
        codes[listers == feature] = np.flatnonzero(recodes < len(old_tables[feature]))[codes[listers == feature]]

    first_derived = len(schema.feature_names)
    statistics, numbers = list(fresh), list(range(first_derived))
    for statistic in (_recoded(own, grown, old_tables) for own in contents.statistics):
        rows = _rows_among(statistic, statistics)
        if rows is None:
            rows = derived_features(statistics) + np.arange(len(statistic.values))
            statistics.append(statistic)
        numbers += list(first_derived + rows)
    features = np.array([*numbers, -1], forest.features.dtype)[forest.features]
    forest = replace(forest, features=features, categories=codes)
    return replace(contents, schema=schema, forest=forest, statistics=tuple(statistics))


def joined(forests: Sequence[Forest]) -> Forest:
    names = [array.name for array in fields(Forest) if array.name != "base_margins"]
    return replace(forests[0], **{name: np.concatenate([getattr(own, name) for own in forests]) for name in names})


def _recodes(table: CategoryTable, old: CategoryTable) -> np.ndarray:
    """By code of `table`, with those of unseen and null: its code in `old`."""
    codes = old.codes(pa.chunked_array([table.values])) if len(old) else np.zeros(len(table))
    return np.append(codes, [len(old), len(old) + 1]).astype(np.int32)


def _recoded(
    statistic: Statistic, grown: Mapping[int, np.ndarray], old_tables: Mapping[int, CategoryTable]
) -> Statistic:
    features = statistic.features
    if not grown.keys() & features:
        return statistic
    if len(features) == 1:
        return replace(statistic, values=statistic.values.take(grown[features[0]], axis=1))
    earlier = statistic.recodes or [np.arange(len(old_tables[feature]) + 2, dtype=np.int32) for feature in features]
    recodes = (own[grown.get(feature, slice(None))] for feature, own in zip(features, earlier, strict=True))
    return replace(statistic, recodes=tuple(recodes))


def _rows_among(statistic: Statistic, others: Sequence[Statistic]) -> np.ndarray | None:
    """The numbers of its derived features among theirs. They are there if the training rows are the same."""
    for place, other in enumerate(others):
        is_recoded = bool(statistic.recodes or other.recodes)
        if other.features == statistic.features and not is_recoded and np.array_equal(other.keys, statistic.keys):
            if np.array_equal(other.values, statistic.values):  # even if two of its rows are equal
                return derived_features(others[:place]) + np.arange(len(other.values))
            is_equal = np.array([(other.values == row).all(axis=1) for row in statistic.values])
            if is_equal.any(axis=1).all():
                return derived_features(others[:place]) + is_equal.argmax(axis=1)
    return None
