"""Checks a loaded model's structure. The kernels check no bounds, so whatever they rely on is checked here."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from spark_gbdt.backends.cpu.scoring.blake2 import SALT_BYTES
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import LARGEST_VALUE, TreeEnsemble
from spark_gbdt.ensemble.packing import check_packable, table_sizes
from spark_gbdt.ensemble.thresholds import find_value_splits
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.formulas.formula import CALENDAR, INPUTS, OPERATIONS, OPERATORS, REFERENCES, Formula
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic
from spark_gbdt.features.values.text_values import DATE_ORDERS, MARKS
from spark_gbdt.params.objectives import OBJECTIVES, ObjectiveSpec
from spark_gbdt.utils.limits import MAX_OUTPUTS, MAX_VALUES

_LARGEST_GAIN = 1e290  # also the largest cover
_MAX_FORMULA_PARTS = 32
_TIMES_OF_INPUTS: dict[str, list[str | None]] = {
    "seconds": ["timestamp"],
    "midnight": ["date"],
    "number": ["date", None],
}


def check_contents(contents: ModelContents) -> None:
    """Check every structural rule of a model, and raise ValueError with the first that is broken."""
    schema, forest = contents.schema, contents.forest
    for column in schema.columns:
        _require(isinstance(column.name, str), "column names are text")
        _require(column.slots is None or (type(column.slots) is int and column.slots > 0), "arrays have slots")
        names = column.slot_names
        _require(names is None or (_is_list_of(str, names) and len(names) == column.slots), "slots have names")
        _require(column.time in (None, "date", "timestamp"), "times are dates or timestamps")
        _check_reading(column)
    _require(0 < len({column.name for column in schema.columns}) == len(schema.columns), "columns exist and differ")
    schema.check_size()
    feature_count = len(schema.feature_names)

    _check_outputs(contents)
    for feature, table in schema.categories.items():
        _require(type(feature) is int and 0 <= feature < feature_count, "category tables belong to features")
        _check_table(table)
    for statistic in contents.statistics:
        _check_statistic(statistic, schema.categories)
    for formula in contents.formulas:
        parts = list(formula.walk())
        _require(1 < len(parts) <= _MAX_FORMULA_PARTS, f"a formula has from 2 to {_MAX_FORMULA_PARTS} parts")
        for part in parts:
            _check_formula_part(part, schema)
    _check_trees(forest, contents.width)
    _check_category_lists(contents)
    _check_borders(contents)
    check_packable(contents)
    _require(type(contents.had_sparse_rows) is bool, "the training rows were sparse or not")


def _check_reading(column: InputColumn) -> None:
    formats = () if column.slots else DATE_ORDERS if column.time else MARKS
    _require(column.text in (None, *formats), "text has a format that suits its column")
    _require(column.clock in (None, *("instant", "wall") * (column.time == "timestamp")), "timestamps have clocks")
    _require(column.zone is None or (isinstance(column.zone, str) and bool(column.clock)), "clocks have named zones")
    is_plain = not (column.slots or column.time)
    _require(column.is_empty is False or (column.is_empty is True and is_plain), "an empty column has no type")


def _check_outputs(contents: ModelContents) -> None:
    objective, classes, outputs = contents.objective, contents.classes, len(contents.forest.base_margins)
    _require(objective in OBJECTIVES, "the objective is known")
    spec = OBJECTIVES[objective]
    _require(0 < outputs <= MAX_OUTPUTS, f"there are from 1 to {MAX_OUTPUTS:,} outputs")
    _require(outputs == 1 or spec.output_per != "row", "a ranking has one output")
    _require(isinstance(contents.is_average, bool), "a model is an average or is not")
    _require(not contents.is_average or spec.takes_forests, "forests hold means or shares")
    if spec.task == "classification":
        _check_classes(classes, objective, outputs)
    else:
        _require(classes is None, "a regression has no classes")
    _check_parameters(contents.parameters, spec, outputs)
    _check_origins(contents.origins, spec, outputs)
    _require(contents.offset is None or isinstance(contents.offset, str), "the offset has a name")
    curves = contents.history.values() if isinstance(contents.history, dict) else [None]
    _require(all(_is_list_of(float, curve) for curve in curves), "the history is numbers")
    _require(isinstance(contents.metadata, dict), "the metadata is an object")


def _check_classes(classes: Any, objective: str, outputs: int) -> None:
    _require(any(_is_list_of(label_type, classes) for label_type in (str, int, bool)), "classes are of one type")
    is_binary = objective == "logistic" and outputs == 1
    _require(1 < len(set(classes)) == len(classes) == outputs + is_binary, "the classes differ, and fit the outputs")
    if isinstance(classes[0], str):
        _require(is_binary or objective == "softmax", "several labels are numbered")
        "".join(classes).encode()  # JSON can spell half a surrogate pair, which Arrow cannot hold
    else:  # a fit that starts from this model takes such a label as the index of its output
        _require(classes in (list(range(len(classes))), [1, 0]), "classes that are numbers count from 0")


def _check_parameters(parameters: tuple[float, ...], spec: ObjectiveSpec, outputs: int) -> None:
    """Check the objective's parameters, since a fit that starts from this model takes them as its settings."""
    count = outputs if spec.output_per == "levels" else int(spec.setting is not None)
    _require(len(parameters) == count and _is_list_of(float, parameters), "the objective has its parameters")
    if spec.output_per == "levels":
        _require(all(low < high for low, high in pairwise([0, *parameters, 1])), "levels ascend between 0 and 1")
    low, high = spec.parameter_range
    _require(all(low <= value <= high for value in parameters), f"{spec.setting} is in range")


def _check_origins(origins: tuple[float, ...], spec: ObjectiveSpec, outputs: int) -> None:
    if origins:
        _require(spec.task == "regression", "this model takes no origins")
        _require(len(origins) == outputs and _is_list_of(float, origins), "each output has an origin")
        _require(all(abs(origin) <= LARGEST_VALUE for origin in origins), "origins have a finite sum")
        _require(spec.output_per != "levels" or len(set(origins)) == 1, "quantiles share their origin")


def _check_table(table: CategoryTable) -> None:
    values, hashes = table.values, table.hashed.hashes
    _require(len(table) <= MAX_VALUES, "codes are exact as float32")
    values.validate(full=True)
    _require(not pc.less_equal(values[1:], values[:-1]).true_count, "category tables ascend")
    _require(np.all(hashes[1:] >= hashes[:-1]), "hashes ascend")
    _require(len(table.hashed.salt) in (SALT_BYTES, SALT_BYTES if len(hashes) else 0), "hashes have their salt")
    _require(table.is_screened is True or (table.is_screened is False and not len(hashes)), "hashes follow screening")


def _check_statistic(statistic: Statistic, tables: dict[int, CategoryTable]) -> None:
    features, keys = statistic.features, statistic.keys
    are_categorical = all(type(feature) is int and feature in tables for feature in features)
    _require(bool(features) and are_categorical, "statistics belong to categorical features")
    _require(all(low < high for low, high in pairwise(features)), "a combination's members ascend")
    _require(np.all(keys[1:] > keys[:-1]), "a combination's keys ascend")
    _require(len(features) > 1 or not len(keys), "only combinations have keys")
    entries = len(keys) + 1 if len(features) > 1 else len(tables[features[0]]) + 2
    _require(len(statistic.values) > 0 and statistic.values.shape[1] == entries, "statistics have all their entries")
    _require(np.isfinite(statistic.values).all(), "statistics are finite")
    for feature, recodes in zip(features, statistic.recodes, strict=False):
        _require(len(features) > 1 and len(recodes) == len(tables[feature]) + 2, "a member's codes are all recoded")


def _check_formula_part(part: Formula, schema: FeatureSchema) -> None:
    operation, feature, table = part.operation, part.feature, part.table
    _require(operation in OPERATIONS, "a formula's operations are known")
    operands = 0 if operation in INPUTS else 2 if operation in OPERATORS else 1
    _require(len(part.operands) == operands, "an operation has its operands")
    _require((feature is None) == (operation in (*OPERATORS, *CALENDAR)), "inputs and references alone name features")
    if operation in CALENDAR:
        _require(part.operands[0].operation in ("seconds", "midnight"), "the calendar is read from a time")
        _require(len(table) == 2 and table.size and table[0, 0] == -np.inf, "a zone has an offset for every time")
        _require(np.all(table[0, 1:] > table[0, :-1]), "a zone's periods ascend")
        _require(np.all(abs(table[1]) < 86_400) and np.all(table[1] == np.rint(table[1])), "offsets are whole seconds")
    if feature is None:
        return
    _require(type(feature) is int and 0 <= feature < len(schema.feature_names), "formulas name features")
    _require((feature in schema.categories) == (operation in REFERENCES), "references alone read categories")
    if operation in REFERENCES:
        _require(len(table) == len(schema.categories[feature]) + 2, "references have all their entries")
        _require(not np.any((table != 0) & (abs(table) < np.finfo(np.float32).tiny)), "references are not subnormal")
        return
    column = schema.find_column(feature)
    _require(
        column.time in _TIMES_OF_INPUTS[operation] and not (column.time and column.slots), "an input suits its column"
    )
    _require(operation == "seconds" or feature not in schema.borders, "formulas do not compute with ranks")


def _check_trees(forest: TreeEnsemble, feature_count: int) -> None:
    nodes, width = forest.values.shape
    by_node = [forest.features, forest.thresholds, forest.missing_goes_left, forest.left_children]
    by_node += [forest.category_counts, forest.gains, forest.covers]
    _require(all(len(array) == nodes for array in by_node), "the nodes' arrays have one length")
    _require(len(forest.tree_sizes) > 0, "there are trees")
    _require(np.all(forest.tree_sizes > 0) and forest.tree_sizes.sum(dtype=np.int64) == nodes, "trees hold all nodes")
    _require(width in (1, len(forest.base_margins)), "a leaf serves one output or all")
    _require(len(forest.tree_sizes) % forest.trees_per_round == 0, "rounds are whole")
    _require(np.all((forest.features >= -1) & (forest.features < feature_count)), "splits name features")
    _require(np.all(forest.missing_goes_left <= 1), "missing values go left or right")
    for values in (forest.values, forest.base_margins):
        _require(-LARGEST_VALUE <= values.min() <= values.max() <= LARGEST_VALUE, "values have a finite sum")
    _require(not np.isnan(forest.thresholds).any(), "thresholds are numbers")

    splits = np.flatnonzero(forest.features >= 0)
    for amounts in (forest.gains, forest.covers):
        _require(np.all(np.abs(amounts[splits]) < _LARGEST_GAIN), "gains and covers have finite sums")
    roots, sizes = (np.repeat(by_tree, forest.tree_sizes)[splits] for by_tree in (forest.roots, forest.tree_sizes))
    left = roots + forest.left_children[splits]
    _require(np.all((left > splits) & (left + 1 < roots + sizes)), "children follow their parent within its tree")
    parents = np.bincount(np.concatenate([left, left + 1]), minlength=nodes)
    _require(parents.max() <= 1 and 2 * len(left) == nodes - len(forest.roots), "every node has one parent")


def _check_category_lists(contents: ModelContents) -> None:
    forest, categorical = contents.forest, list(contents.schema.categories)
    counts = forest.category_counts
    _require(np.all(counts >= 0) and counts.sum(dtype=np.int64) == len(forest.categories), "splits hold all codes")
    _require(np.array_equal(counts > 0, np.isin(forest.features, categorical)), "categorical splits alone list codes")
    limits = np.repeat(table_sizes(contents), counts[counts > 0])
    _require(np.all((forest.categories >= 0) & (forest.categories < limits)), "listed codes are in their tables")


def _check_borders(contents: ModelContents) -> None:
    schema = contents.schema
    for feature, borders in schema.borders.items():
        is_feature = type(feature) is int and 0 <= feature < len(schema.feature_names)
        _require(is_feature and feature not in schema.categories, "borders belong to numeric features")
        points, remainders = borders.points, borders.points.imag[borders.points.imag != -np.inf]
        _require(0 < len(points) <= MAX_VALUES and np.all(points.real > -np.inf), "borders are numbers")
        _require(np.all(abs(remainders) < np.inf) and np.all(remainders == np.rint(remainders)), "remainders are whole")
        _require(np.isfinite(borders.doubles[borders.divides_doubles]).all(), "only finite borders have remainders")
        _require(np.all(points[1:] > points[:-1]), "borders ascend")
        ranks = contents.forest.thresholds[find_value_splits(contents.forest, feature)] + np.float64(borders.below_zero)
        _require(np.all((ranks > 0) & (ranks <= len(points))), "thresholds on ranks stand for borders")


def _is_list_of(item_type: type, values: Any) -> bool:
    return isinstance(values, list | tuple) and set(map(type, values)) <= {item_type}


def _require(holds: bool | np.bool_, rule: str) -> None:
    if not holds:
        raise ValueError(f"broken rule: {rule}")
