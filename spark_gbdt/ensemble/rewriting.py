"""Rewrites a model without changing its predictions.

It can get new category tables, take the schema of a later fit, or lose the derived features that no tree splits on
and the rounds that scoring leaves out.
"""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from itertools import compress

import numpy as np

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.ensemble.thresholds import replace_borders, trim_borders
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic, count_derived_features, list_members, trim_recodes
from spark_gbdt.utils.sparse import mask_of


def keep_first_rounds(contents: ModelContents, rounds: int | None) -> ModelContents:
    """Return the model that predicts, bit for bit, what this one does with its first `rounds` rounds, or all if None.

    A model must have trees, so no rounds become one round of single leaves that add 0.
    """
    if rounds is None or rounds == contents.forest.rounds:
        return contents
    forest = contents.forest.first(rounds) if rounds else _make_empty_round(contents.forest.first(1))
    if contents.is_average and rounds:  # a random forest's leaves are stored divided by its number of rounds
        forest = replace(forest, values=forest.values * np.float32(contents.forest.rounds / rounds))
    return trim_borders(trim_derived_features(replace(contents, forest=forest), ()))


def _make_empty_round(forest: TreeEnsemble) -> TreeEnsemble:
    """Return as many trees as the forest has, each of them a leaf with the value 0."""
    others = ("base_margins", "tree_sizes", "categories")
    arrays = {array.name: getattr(forest, array.name) for array in fields(forest) if array.name not in others}
    leaves = {name: np.zeros_like(array[forest.roots]) for name, array in arrays.items()}
    leaves |= {"features": leaves["features"] - 1, "covers": forest.covers[forest.roots]}
    return replace(forest, **leaves, tree_sizes=np.ones_like(forest.tree_sizes), categories=forest.categories[:0])


def recode(
    contents: ModelContents, tables: Mapping[int, CategoryTable], old_codes: Mapping[int, np.ndarray], threads: int = 1
) -> ModelContents:
    """Return the model with these `tables` in place of the old ones. They must hold every value that a split lists.

    For each of their features, `old_codes` maps each code of the new table to the code in the model's table.
    """
    sizes = {feature: len(table) for feature, table in contents.schema.categories.items()}
    changed = {
        feature: np.append(codes, [sizes[feature], sizes[feature] + 1]).astype(np.int32)  # unseen values, and null
        for feature, codes in old_codes.items()
        if not np.array_equal(codes, np.arange(sizes[feature]))
    }
    forest = _recode_splits(contents.forest, changed, sizes)
    with ThreadPoolExecutor(threads) as pool:
        statistics = tuple(pool.map(lambda item: _recode_statistic(item, changed, sizes), contents.statistics))

    def recode_table(part: Formula) -> np.ndarray:
        return np.asarray(part.table[changed[part.feature]] if part.feature in changed else part.table)

    formulas = tuple(formula.with_tables(recode_table) for formula in contents.formulas)
    schema = contents.schema.with_categories(tables)
    return replace(contents, schema=schema, forest=forest, statistics=statistics, formulas=formulas)


def _recode_splits(forest: TreeEnsemble, changed: Mapping[int, np.ndarray], sizes: Mapping[int, int]) -> TreeEnsemble:
    if not changed:
        return forest
    codes, code_features = forest.categories.copy(), forest.category_features
    splits = np.repeat(np.arange(len(forest.features)), forest.category_counts)
    for feature in changed.keys() & set(np.unique(code_features).tolist()):
        new_codes = np.zeros(sizes[feature] + 2, np.int32)
        new_codes[changed[feature]] = np.arange(len(changed[feature]))
        indices = np.flatnonzero(code_features == feature)
        listed = new_codes[codes[indices]]
        codes[indices] = listed[np.lexsort([listed, splits[indices]])]  # the old order would leak hashed values' ranks
    return replace(forest, categories=codes)


def _recode_statistic(statistic: Statistic, changed: Mapping[int, np.ndarray], sizes: Mapping[int, int]) -> Statistic:
    features = statistic.features
    if not changed.keys() & features:
        return statistic
    if len(features) == 1:
        return replace(statistic, values=statistic.values.take(changed[features[0]], axis=1))
    earlier = statistic.recodes or [np.arange(sizes[feature] + 2, dtype=np.int32) for feature in features]
    recodes = [codes[changed.get(feature, slice(None))] for feature, codes in zip(features, earlier, strict=True)]
    return replace(statistic, recodes=trim_recodes(recodes))


def remap_to_schema(contents: ModelContents, schema: FeatureSchema, fresh: Sequence[Statistic]) -> ModelContents:
    """Return a model that predicts the same but has `schema`, whose tables and borders must hold all the old ones.

    Its statistics are the `fresh` ones, followed by those of the old model that are not among them.
    """
    old_tables, tables = contents.schema.categories, schema.categories
    # A feature that has no old table was an empty column, which no tree uses.
    changed = {feature: table for feature, table in tables.items() if table is not old_tables.get(feature, table)}
    old_codes = {feature: old_tables[feature].codes_of(table) for feature, table in changed.items()}
    contents = replace_borders(recode(contents, changed, old_codes), schema.borders)

    first_derived = contents.first_statistic
    statistics, new_indices = list(fresh), []
    for statistic in contents.statistics:
        rows = _find_derived_features(statistic, statistics)
        if rows is None:
            rows = count_derived_features(statistics) + np.arange(len(statistic.values))
            statistics.append(statistic)
        new_indices += list(first_derived + rows)
    forest = _renumber_derived(contents.forest, first_derived, np.array(new_indices))
    return replace(contents, schema=schema, forest=forest, statistics=tuple(statistics))


def _renumber_derived(forest: TreeEnsemble, first: int, new_indices: np.ndarray) -> TreeEnsemble:
    """Return the trees with `new_indices` in place of the derived features, which count from `first`."""
    features, is_derived = forest.features.copy(), forest.features >= first
    features[is_derived] = new_indices[features[is_derived] - first]
    return replace(forest, features=features)


def _find_derived_features(statistic: Statistic, others: Sequence[Statistic]) -> np.ndarray | None:
    """Return the indices of a statistic's derived features among those of `others`, or None if any is absent.

    They are present if both fits had the same training rows.
    """
    for index, other in enumerate(others):
        if other.features == statistic.features and _has_same_entries(statistic, other):
            if np.array_equal(other.values, statistic.values):  # even if two of its rows are equal
                return count_derived_features(others[:index]) + np.arange(len(other.values))
            is_equal = np.array([(other.values == row).all(axis=1) for row in statistic.values])
            if is_equal.any(axis=1).all():
                return count_derived_features(others[:index]) + is_equal.argmax(axis=1)
    return None


def _has_same_entries(statistic: Statistic, other: Statistic) -> bool:
    arrays, others = [statistic.keys, *statistic.recodes], [other.keys, *other.recodes]
    return len(arrays) == len(others) and all(map(np.array_equal, arrays, others))


def trim_derived_features(contents: ModelContents, only_for_statistics: Collection[int]) -> ModelContents:
    """Return the model without its unused derived features, and with the others renumbered.

    `only_for_statistics` are the categorical features that the last fit's trees could not split on directly. Their
    tables are emptied if nothing uses them any more.
    """
    schema, forest, first = contents.schema, contents.forest, len(contents.schema.feature_names)
    if not (contents.formulas or contents.statistics or only_for_statistics):
        return contents
    is_kept = mask_of(forest.features[forest.features >= first] - first, contents.width - first)
    formulas = tuple(compress(contents.formulas, is_kept))
    statistics, start = [], len(contents.formulas)
    for statistic in contents.statistics:
        is_used, start = is_kept[start : start + len(statistic.values)], start + len(statistic.values)
        if is_used.any():
            statistics.append(statistic if is_used.all() else replace(statistic, values=statistic.values[is_used]))
    unneeded = set(only_for_statistics).difference(forest.features.tolist(), *list_members(formulas, statistics))
    emptied = {feature: CategoryTable(schema.categories[feature].values.take(np.empty(0, int))) for feature in unneeded}
    forest = _renumber_derived(forest, first, first + is_kept.cumsum() - 1)
    schema = schema.with_categories(emptied)
    return replace(contents, schema=schema, forest=forest, statistics=tuple(statistics), formulas=formulas)
