"""Checks a loaded model's structure. The kernels check no bounds, so whatever they rely on is checked here."""

import numpy as np
import pyarrow.compute as pc

from spark_gbdt.data.lookup import MAX_VALUES, CategoryTable
from spark_gbdt.data.statistics.tables import Statistic
from spark_gbdt.model.contents import ModelContents
from spark_gbdt.model.forest import Forest
from spark_gbdt.model.links import LINKS

_MAX_FEATURES = 2**24


def check_contents(contents: ModelContents) -> None:
    """Raises ValueError with the first rule that is broken."""
    schema, forest = contents.schema, contents.forest
    for column in schema.columns:
        _require(isinstance(column.name, str), "column names are text")
        _require(column.slots is None or (type(column.slots) is int and column.slots > 0), "arrays have slots")
        names = column.slot_names
        _require(names is None or (len(names) == column.slots and set(map(type, names)) == {str}), "slots have names")
        _require(column.time in (None, "date", "timestamp"), "times are dates or timestamps")
    feature_count = sum(column.slots or 1 for column in schema.columns)
    _require(0 < feature_count <= _MAX_FEATURES, "the number of features is in range")

    _check_outputs(contents)
    table_sizes = np.zeros(contents.width, np.int64)
    for feature, table in schema.categories.items():
        _require(type(feature) is int and 0 <= feature < feature_count, "category tables belong to features")
        _require(len(table) <= MAX_VALUES, "codes are exact as float32")
        table.values.validate(full=True)
        _require(not pc.less_equal(table.values[1:], table.values[:-1]).true_count, "category tables ascend")
        table_sizes[feature] = len(table)
    for statistic in contents.statistics:
        _check_statistic(statistic, schema.categories)
    _check_trees(forest, contents.width)
    _check_category_lists(forest, table_sizes, list(schema.categories))


def _check_outputs(contents: ModelContents) -> None:
    objective, classes, outputs = contents.objective, contents.classes, len(contents.forest.base_margins)
    _require(objective in LINKS and outputs > 0, "the objective is known, and has outputs")
    _require(isinstance(contents.is_average, bool), "a model is an average or is not")
    if LINKS[objective] in ("logistic", "softmax"):
        kinds = {type(label) for label in classes} if isinstance(classes, list) else set()
        _require(kinds in ({str}, {int}, {bool}), "classes are of one type")
        is_binary = objective == "logistic" and outputs == 1
        _require(1 < len(classes or ()) == outputs + is_binary, "the classes fit the outputs")
    else:
        _require(classes is None, "a regression has no classes")
    _require(set(map(type, contents.parameters)) <= {float}, "the objective's parameters are numbers")
    _require(objective != "quantile" or len(contents.parameters) == outputs, "each quantile has its level")
    _require(contents.offset is None or isinstance(contents.offset, str), "the offset has a name")
    curves = contents.history.values() if isinstance(contents.history, dict) else [None]
    _require(all(isinstance(own, list) and set(map(type, own)) <= {float} for own in curves), "the history is numbers")


def _check_statistic(statistic: Statistic, tables: dict[int, CategoryTable]) -> None:
    features, keys = statistic.features, statistic.keys
    are_categorical = all(type(feature) is int and feature in tables for feature in features)
    _require(bool(features) and are_categorical, "statistics belong to categorical features")
    _require(np.all(keys[1:] > keys[:-1]), "a combination's keys ascend")
    entries = len(keys) + 1 if len(features) > 1 else len(tables[features[0]]) + 2
    _require(len(statistic.values) > 0 and statistic.values.shape[1] == entries, "statistics have all their entries")
    _require(np.isfinite(statistic.values).all(), "statistics are finite")
    for feature, recodes in zip(features, statistic.recodes, strict=False):
        _require(len(features) > 1 and len(recodes) == len(tables[feature]) + 2, "a member's codes are all recoded")


def _check_trees(forest: Forest, feature_count: int) -> None:
    nodes, width = forest.values.shape
    by_node = [forest.features, forest.thresholds, forest.missing_goes_left, forest.left_children]
    by_node += [forest.category_counts, forest.gains, forest.covers]
    _require(all(len(array) == nodes for array in by_node), "the nodes' arrays have one length")
    _require(np.all(forest.tree_sizes > 0) and forest.tree_sizes.sum(dtype=np.int64) == nodes, "trees hold all nodes")
    _require(width > 0 and len(forest.base_margins) % width == 0, "the leaf width divides the outputs")
    _require(len(forest.tree_sizes) % forest.trees_per_round == 0, "rounds are whole")
    _require(np.all((forest.features >= -1) & (forest.features < feature_count)), "splits name features")
    _require(np.all(forest.missing_goes_left <= 1), "missing values go left or right")
    _require(np.isfinite(forest.values).all() and np.isfinite(forest.base_margins).all(), "values are finite")
    _require(not np.isnan(forest.thresholds).any(), "thresholds are numbers")

    splits = np.flatnonzero(forest.features >= 0)
    roots, sizes = (np.repeat(by_tree, forest.tree_sizes)[splits] for by_tree in (forest.roots, forest.tree_sizes))
    left = roots + forest.left_children[splits]
    _require(np.all((left > splits) & (left + 1 < roots + sizes)), "children follow their parent within its tree")
    children = np.concatenate([left, left + 1])
    _require(len(np.unique(children)) == len(children) == nodes - len(forest.roots), "every node has one parent")


def _check_category_lists(forest: Forest, table_sizes: np.ndarray, categorical: list[int]) -> None:
    counts = forest.category_counts
    _require(np.all(counts >= 0) and counts.sum(dtype=np.int64) == len(forest.categories), "splits hold all codes")
    _require(np.array_equal(counts > 0, np.isin(forest.features, categorical)), "categorical splits alone list codes")
    limits = np.repeat(table_sizes[forest.features], counts)
    _require(np.all((forest.categories >= 0) & (forest.categories < limits)), "listed codes are in their tables")


def _require(holds: bool | np.bool_, rule: str) -> None:
    if not holds:
        raise ValueError(f"broken rule: {rule}")
