"""Writes a model as the two messages that the Java package `sparkgbdt.scoring` reads.

The signature is small, and stays on the driver. The model is broadcast. Neither is ever stored, and both sides are of
one version, so the layout is simply the order of the calls here and in the constructors there.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.ensemble.indexers import get_indexers
from spark_gbdt.ensemble.packing import check_packable
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders.categorical import CategoricalEncoder
from spark_gbdt.features.encoders.whole_numbers import WholeNumbers
from spark_gbdt.features.formulas.formula import CALENDAR, OPERATIONS, REFERENCES, Formula
from spark_gbdt.features.roles import slot_name
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic
from spark_gbdt.features.targets import is_reversed
from spark_gbdt.features.values.struct_fields import split_path
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.utils.limits import MAX_JVM_MODEL_BYTES, check_limit


@dataclass(frozen=True)
class Signature:
    """How a model is called: with which columns, and by which rules its margins become outputs."""

    names: Sequence[str]  # of the input's columns, in the model's order
    offset: str | None = None  # the name of a column that follows them
    slot_orders: Sequence[Sequence[int]] | None = None  # by column. None leaves it to each call's ML metadata
    thresholds: Sequence[float] | None = None
    main_output: int = 0


class Message:
    """Collects little-endian numbers and arrays. Each array and text follows its length."""

    def __init__(self) -> None:
        self._parts: list[Any] = []

    def numbers(self, *numbers: int) -> None:
        """Add integers or flags, as int32."""
        self._parts.append(np.array(numbers, "<i4"))

    def array(self, values: Any, dtype: str) -> None:
        """Add the flattened values."""
        flat = np.ascontiguousarray(values, dtype).reshape(-1)
        self._parts += [len(flat).to_bytes(4, "little"), flat]

    def text(self, text: str | None) -> None:
        """Add a text as UTF-8. None is the empty text."""
        self.array(bytearray((text or "").encode()), "u1")

    def texts(self, texts: Sequence[str]) -> None:
        """Add a list of texts."""
        self.numbers(len(texts))
        for text in texts:
            self.text(text)

    def finish(self) -> bytes:
        """Return the message."""
        size = sum(memoryview(part).nbytes for part in self._parts)
        remedy = "Fit fewer or smaller trees, or lower max_categories."
        check_limit("The model takes {} bytes when it is sent to Spark", size, MAX_JVM_MODEL_BYTES, remedy)
        return b"".join(self._parts)


def write_signature(contents: ModelContents, signature: Signature) -> bytes:
    """Return the message for Signature.java."""
    message, schema, orders = Message(), contents.schema, signature.slot_orders
    indexers = sorted((int(key), str(text)) for key, text in get_indexers(contents).items() if key.isdecimal())
    message.numbers(len(schema.columns))
    for index, encoder in enumerate(schema.encoders):
        column, is_categorical = encoder.column, isinstance(encoder, CategoricalEncoder)
        message.text(repr(column.name))
        message.numbers(column.slots or 0)
        for text in (column.time, column.text, column.clock, column.zone):
            message.text(text)
        holds_intervals = isinstance(encoder, CategoricalEncoder) and encoder.holds_intervals
        message.numbers(is_categorical, column.is_empty, holds_intervals)
        message.array(orders[index] if orders else (), "<i4")
        slot_names = enumerate(column.slot_names or () if orders is None else ())
        message.texts(["" if name == slot_name(column.name, slot) else name for slot, name in slot_names])
        indexed = indexers[bisect_left(indexers, (encoder.span.start,)) : bisect_left(indexers, (encoder.span.stop,))]
        message.array([feature - encoder.span.start for feature, _ in indexed], "<i4")
        message.texts([description for _, description in indexed])
    message.text(signature.offset and repr(signature.offset))
    names = [*signature.names, signature.offset] if signature.offset else signature.names
    message.texts(names)
    for name in names:
        message.texts(split_path(name))
    message.text(OBJECTIVES[contents.objective].link)
    message.numbers(contents.is_average, bool(contents.origins), contents.classes is not None)
    message.numbers(is_reversed(contents.classes), signature.main_output)
    message.array(signature.thresholds or (), "<f8")
    labels = (contents.classes or [])[:: -1 if is_reversed(contents.classes) else 1]
    message.text(type(labels[0]).__name__ if labels else None)
    message.texts([str(label) for label in labels])
    return message.finish()


def write_model(contents: ModelContents, rounds: int | None) -> bytes:
    """Return the message for Model.java, with the first `rounds` rounds.

    It leaves out the slots and the derived features that no tree reads, and numbers the other features anew.
    """
    check_packable(contents)
    message, schema, forest = Message(), contents.schema, _shorten(contents, rounds)
    in_trees = np.unique(forest.features[forest.features >= 0])
    statistics = _find_used_statistics(contents, in_trees)
    single_values = [span.start for column, span in schema.spans() if column.slots is None]
    checked = np.array([*single_values, *schema.categories, *schema.borders], np.int64)  # these may be refused
    first_formula, last = len(schema.feature_names), contents.first_statistic
    formulas = [contents.formulas[feature - first_formula] for feature in in_trees if first_formula <= feature < last]
    operands = np.array([feature for formula in formulas for feature in formula.features], np.int64)
    kept = np.union1d(in_trees, np.append(checked, operands))
    message.numbers(len(kept), len(schema.columns))
    for column, span in schema.spans():
        features = kept[slice(*kept.searchsorted([span.start, span.stop]))]
        message.array(features - span.start, "<i4")
        for feature in features.tolist():
            _write_feature(message, schema, feature, column.feature_name(feature - span.start))
    message.numbers(int(kept.searchsorted(first_formula)), len(formulas))
    for formula in formulas:
        _write_formula(message, formula, kept)
    message.numbers(len(statistics))
    for first, statistic in statistics.items():
        _write_statistic(message, schema, statistic, kept, first)
    message.array(contents.origins, "<f8")
    _write_trees(message, forest, kept)
    return message.finish()


def _shorten(contents: ModelContents, rounds: int | None) -> TreeEnsemble:
    """Return the first rounds. A random forest's leaves are stored divided by its number of rounds."""
    forest = contents.forest if rounds is None else contents.forest.first(rounds)
    if contents.is_average and rounds:
        return replace(forest, values=forest.values * np.float32(contents.forest.rounds / rounds))
    return forest


def _find_used_statistics(contents: ModelContents, in_trees: np.ndarray) -> dict[int, Statistic]:
    """Return the statistics with only the derived features that trees use, by the number of the first of those."""
    used, first = {}, contents.first_statistic
    for statistic in contents.statistics:
        features = in_trees[slice(*in_trees.searchsorted([first, first + len(statistic.values)]))]
        if len(features):
            used[int(features[0])] = replace(statistic, values=statistic.values[features - first])
        first += len(statistic.values)
    return used


def _write_feature(message: Message, schema: FeatureSchema, feature: int, name: str) -> None:
    table, borders = schema.categories.get(feature), schema.borders.get(feature)
    message.text(repr(name))
    message.numbers(table is not None)
    if table is not None:
        _write_table(message, table)
    message.numbers(borders is not None)
    if borders is not None:
        _write_borders(message, borders)


def _write_table(message: Message, table: CategoryTable) -> None:
    integers, starts, texts = ((), *table.arrays) if table.is_text else (table.arrays[0], (), ())
    respells = table.is_text and table.is_screened
    message.numbers(table.is_text, respells, respells and WholeNumbers(table).has_fractions)
    message.array(integers, "<i8")
    message.array(starts, "<i4")
    message.array(texts, "u1")
    message.array(bytearray(table.hashed.salt), "u1")
    message.array(table.hashed.hashes, "<u8")


def _write_borders(message: Message, borders: Borders) -> None:
    for values in (borders.doubles, borders.points.imag, borders.find_unclear(32), borders.find_unclear(64)):
        message.array(values, "<f8")
    message.numbers(borders.below_zero)


def _write_formula(message: Message, formula: Formula, kept: np.ndarray) -> None:
    is_reference, feature = formula.operation in REFERENCES, formula.feature
    message.numbers(OPERATIONS.index(formula.operation), -1 if feature is None else int(kept.searchsorted(feature)))
    message.array(formula.table if is_reference else (), "<f4")
    for row in formula.table if formula.operation in CALENDAR else ((), ()):
        message.array(row, "<f8")
    operands = () if is_reference else formula.operands
    message.numbers(len(operands))
    for operand in operands:
        _write_formula(message, operand, kept)


def _write_statistic(
    message: Message, schema: FeatureSchema, statistic: Statistic, kept: np.ndarray, first: int
) -> None:
    message.array(kept.searchsorted(statistic.features), "<i4")
    message.array([len(schema.categories[feature]) + 1 for feature in statistic.features], "<i4")
    message.numbers(len(statistic.recodes))
    for codes in statistic.recodes:
        message.array(codes, "<i4")
    message.array(statistic.keys, "<u8")
    message.numbers(int(kept.searchsorted(first)), len(statistic.values))
    message.array(statistic.values.T, "<f4")


def _write_trees(message: Message, forest: TreeEnsemble, kept: np.ndarray) -> None:
    message.array(forest.base_margins, "<f4")
    message.numbers(forest.values.shape[1])
    message.array(np.append(forest.roots, len(forest.features)), "<i4")
    message.array(np.where(forest.features < 0, -1, kept.searchsorted(forest.features)), "<i4")
    message.array(forest.strict_thresholds, "<f4")
    message.array(forest.missing_goes_left, "u1")
    lefts = np.repeat(forest.roots, forest.tree_sizes) + forest.left_children
    message.array(np.where(forest.features < 0, 0, lefts), "<i4")
    message.array(np.append(0, forest.category_counts.cumsum()), "<i4")
    message.array(forest.categories, "<i4")
    message.array(forest.values, "<f4")
