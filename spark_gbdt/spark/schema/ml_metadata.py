"""Reads slot names, categorical features and class counts from ML metadata. A slot is a Vector's or array's element."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

from pyspark.sql import types

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.indexers import check_label_indexer, describe_indexers
from spark_gbdt.ensemble.slot_matching import find_slot_order, list_indicator_slots, list_slot_names
from spark_gbdt.errors import SettingError, suggestion
from spark_gbdt.features.roles import slot_name
from spark_gbdt.features.slot_order import SlotOrders
from spark_gbdt.features.values.columns import has_slots
from spark_gbdt.spark.schema.columns import Columns, arrow_type


def named_slots(features: Sequence[types.StructField]) -> dict[str, tuple[str, ...]]:
    """Return the slot names of each column whose ML metadata names all of its slots.

    A column is left out if one of its names could also mean another feature.
    """
    named = {field.name: names for field in features if (names := _slot_names(field))}
    uses = Counter(name for names in named.values() for name in names)
    uses.update(field.name for field in features)
    with_slots = {field.name for field in features if has_slots(arrow_type(field))}

    def is_distinct(name: str) -> bool:
        slot = _as_slot(name)
        return uses[name] == 1 and not (slot and slot[0] in with_slots)

    return {column: names for column, names in named.items() if all(map(is_distinct, names))}


def indicator_slots(features: Sequence[types.StructField]) -> dict[str, list[int]]:
    """Return, by column, the slots whose names may hold a category's value."""
    return {field.name: slots for field in features if (slots := list_indicator_slots(_ml_attribute(field)))}


def find_indexers(
    features: Sequence[types.StructField], label: types.StructField, initial: ModelContents | None
) -> dict[str, dict[int, str]]:
    """Describe the indexers of a fit's columns, after checking the label's against the initial model's."""
    if initial:
        check_label_indexer(initial, label.name, _ml_attribute(label))
    fields = [*features, *[label] * ("vals" in _ml_attribute(label))]
    return {field.name: found for field in fields if (found := describe_indexers(_ml_attribute(field)))}


def _slot_names(field: types.StructField) -> tuple[str, ...]:
    names = tuple(list_slot_names(_ml_attribute(field)))
    return names if all(names) and has_slots(arrow_type(field)) else ()


def match_slots(
    model: ModelContents, features: Sequence[types.StructField]
) -> tuple[list[types.StructField], SlotOrders]:
    """Return the orders that put the slots of `features` in the model's order, after the fields as they then are."""
    fields, orders = [], {}
    for index, field in enumerate(features):
        attribute = _ml_attribute(field)
        if order := find_slot_order(model, index, field.name, attribute):
            places = {source: place for place, source in enumerate(order)}
            groups = {
                kind: [slot | {"idx": places[slot["idx"]]} for slot in slots]
                for kind, slots in attribute["attrs"].items()
            }
            field, orders[field.name] = copy(field), order
            field.metadata = field.metadata | {"ml_attr": attribute | {"attrs": groups}}
        fields.append(field)
    return fields, orders


def check_label_slots(columns: Columns, features: Sequence[types.StructField], label: types.StructField) -> None:
    """Raise SettingError if the metadata shows that the label, or one of several, was assembled into the features."""
    parts = list_slot_names(_ml_attribute(label)) or [""] * declared_slots(label)
    # VectorAssembler names the slots of a Vector after the column, and after their own names or numbers.
    names = [label.name, *parts, *(f"{label.name}_{part or index}" for index, part in enumerate(parts))]
    labels = set(map(columns.fold, filter(None, names)))
    for field in features:
        if field.name in parts:
            raise SettingError(f"The feature {field.name!r} is also a slot of the label column {label.name!r}.")
        for name in list_slot_names(_ml_attribute(field)):
            if columns.fold(name) in labels:
                raise SettingError(
                    f"The label {name!r} is also a slot of the feature column {field.name!r}. "
                    "Leave it out of the columns that you assemble."
                )


def _as_slot(name: str) -> tuple[str, int] | None:
    """Parse a name such as "features[3]" into the column and the index, or return None."""
    slot = re.fullmatch(r"(.*)\[([0-9]+)\]", name, re.DOTALL)
    return (slot[1], int(slot[2])) if slot else None


def declared_features(
    columns: Columns, features: Sequence[types.StructField], declared: Iterable[str], param: str
) -> list[str]:
    """Resolve the columns and slots that a Param names to the names that `Roles` uses."""
    by_name = {field.name: field for field in features}
    slots = {
        name: slot_name(column, index)
        for column, names in named_slots(features).items()
        for index, name in enumerate(names)
    }
    return [_declared_feature(columns, by_name, slots, name, param) for name in declared]


def nominal_features(features: Sequence[types.StructField]) -> list[str]:
    """Return the columns and slots that ML metadata marks nominal."""
    names = []
    for field in features:
        attribute = _ml_attribute(field)
        if attribute.get("type") == "nominal":
            names.append(field.name)
        names += [slot_name(field.name, slot["idx"]) for slot in attribute.get("attrs", {}).get("nominal", [])]
    return names


def _declared_feature(
    columns: Columns, features: dict[str, types.StructField], slots: dict[str, str], name: str, param: str
) -> str:
    def feature(spelled: str) -> types.StructField | None:
        return next((field for field in columns.matching(spelled) if field.name in features), None)

    if name in slots:
        return slots[name]
    if (field := feature(name)) is not None:
        return field.name
    slot = _as_slot(name)
    if slot and (field := feature(slot[0])) is not None and has_slots(arrow_type(field)):
        return slot_name(field.name, slot[1])
    alike = [found for known, found in slots.items() if columns.fold(known) == columns.fold(name)]
    if len(alike) == 1:
        return alike[0]
    hint = suggestion(name, [*features, *slots])
    raise SettingError(f"{param} names {name!r}, which is not a feature column or a slot of one.{hint}")


def declared_classes(label: types.StructField) -> int:
    """Return the class count in the label's ML metadata, or 0.

    `StringIndexer(handleInvalid="keep")` lists a further value for unseen labels, which must not turn a binary
    classifier into one of three classes unless a row has it.
    """
    attribute = _ml_attribute(label)
    if attribute.get("type") != "nominal":
        return 0
    values = attribute.get("vals", [])
    return 2 if values[2:] == ["__unknown"] else attribute.get("num_vals", len(values))


def declared_slots(field: types.StructField) -> int:
    """Return the length of a Vector or array in its ML metadata, or 0."""
    return max(_ml_attribute(field).get("num_attrs", 0), 0)


def _ml_attribute(field: types.StructField) -> dict[str, Any]:
    return (field.metadata or {}).get("ml_attr", {})
