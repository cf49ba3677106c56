"""Matches the slots of a Vector or array with a model's, by the names in Spark's ML metadata."""

import json
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.indexers import check_feature_indexers, get_indexers
from spark_gbdt.errors import DataError
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.name_matching import pair_names, pair_renamed
from spark_gbdt.features.roles import slot_name
from spark_gbdt.features.slot_order import SlotOrders, reorder_slots
from spark_gbdt.features.target_statistics import list_members

SPARK_METADATA = b"SPARK::metadata::json"  # the key under which PySpark puts a column's metadata in an Arrow field
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"  # and that of the schema in a Parquet file from Spark


def list_slot_names(attribute: Mapping[str, Any]) -> list[str]:
    """Return the name of each slot in a column's `ml_attr`, with "" for a slot that has none. Empty if none has."""
    names = {slot.get("idx"): slot.get("name") for group in attribute.get("attrs", {}).values() for slot in group}
    return [names.get(index) or "" for index in range(attribute.get("num_attrs", 0))] if any(names.values()) else []


def list_indicator_slots(attribute: Mapping[str, Any]) -> list[int]:
    """Return the slots in a column's `ml_attr` whose names may hold a category's value.

    OneHotEncoder and RFormula mark such slots binary. Interaction makes them numeric, and joins their names with ":".
    """
    groups = attribute.get("attrs", {})
    products = [slot for slot in groups.get("numeric", []) if ":" in (slot.get("name") or "")]
    return [slot["idx"] for slot in (*groups.get("binary", []), *products) if "idx" in slot]


def find_slot_order(model: ModelContents, index: int, name: str, attribute: Mapping[str, Any]) -> list[int] | None:
    """Return the order that the input's column `name` needs to serve as the model's column `index`, if it needs one.

    `attribute` is the column's `ml_attr`. Raise DataError if it shows that the column holds other features or indexes.
    """
    order = _order_by_names(model, index, name, attribute)
    check_feature_indexers(model, index, name, attribute, order)
    return order


def _order_by_names(model: ModelContents, index: int, name: str, attribute: Mapping[str, Any]) -> list[int] | None:
    column, subject = model.schema.columns[index], f"Column {name!r}"
    if not (known := column.slot_names) or not (given := list_slot_names(attribute)) or list(known) == given:
        return None
    hidden = {slot for slot, known_name in enumerate(known) if known_name == slot_name(column.name, slot)}
    pairs = pair_names(["" if slot in hidden else known_name for slot, known_name in enumerate(known)], given)
    if not pairs and known == tuple(f"f{slot}" for slot in range(len(known))):
        return None  # the model is from a matrix, whose columns had no names
    renamed = [slot for slot in range(len(known)) if slot not in pairs and slot not in hidden]
    if len(given) != len(known):
        lacking = f" It lacks {reprlib.repr([known[slot] for slot in renamed])}." if renamed else ""
        raise DataError(f"{subject} has {len(given)} values in a row, but the model takes {len(known)}.{lacking}")
    span, new = model.schema.feature_names.find_span(index), set(range(len(given))).difference(pairs.values())
    _check_new_names(model, span, [given[slot] for slot in sorted(new)], subject)
    indicators = new.intersection(list_indicator_slots(attribute))
    for slot in renamed:
        if slot in indicators and not _is_same_value(known[slot], given[slot]):
            raise _make_indexer_error(subject, f"has no slot {known[slot]!r}")
    has_moved = any(place != source for place, source in pairs.items())
    pairs = pair_renamed(known, given, pairs, renamed, subject)
    if not has_moved:
        return None
    if not find_used_features(model).isdisjoint(span[slot] for slot in hidden):
        raise _make_indexer_error(subject, "has its slots in another order, and the model has no names for rare ones")
    pairs |= dict(zip(sorted(hidden), sorted(new.difference(renamed)), strict=True))  # no tree reads these
    return [pairs[slot] for slot in range(len(known))]


def _check_new_names(model: ModelContents, span: range, names: Collection[str], subject: str) -> None:
    """Raise DataError if a slot has the name of a feature that the model takes from another column."""
    for name in names:
        if (feature := model.schema.find_feature(name)) is not None and feature not in span:
            other = model.schema.find_column(feature).name
            raise DataError(f"{subject} has a slot {name!r}, but the model takes that feature from column {other!r}.")


def _is_same_value(known: str, given: str) -> bool:
    """Return whether a one-hot slot has only had its column renamed, as from `city_Oslo` to `town_Oslo`."""
    return known.partition("_")[2] == given.partition("_")[2] != ""


def _make_indexer_error(subject: str, finding: str) -> DataError:
    return DataError(
        f"{subject} {finding}, so its one-hot slots may stand for other categories than in training. "
        "Build it with the fitted indexers, encoders and assembler that the model was trained with."
    )


def find_used_features(model: ModelContents) -> set[int]:
    """Return the features that a split, a formula or a target statistic reads."""
    return set(model.forest.features.tolist()).union(*list_members(model.formulas, model.statistics))


def find_slot_orders(model: ModelContents, schema: pa.Schema, names: Sequence[str]) -> SlotOrders:
    """Return the orders that an Arrow table from Spark needs. `names` are its columns for those of the model."""
    columns, has_indexers = model.schema.columns, bool(get_indexers(model))
    named = {name: index for index, name in enumerate(names) if has_indexers or columns[index].slot_names}
    if not named:
        return {}
    stored = json.loads((schema.metadata or {}).get(_SPARK_SCHEMA, "{}")).get("fields", [])
    metadata = {field["name"]: field.get("metadata", {}) for field in stored}
    orders = {}
    for field in (field for field in schema if field.name in named):
        own = (field.metadata or {}).get(SPARK_METADATA)
        attribute = (json.loads(own) if own else metadata.get(field.name, {})).get("ml_attr", {})
        if order := find_slot_order(model, named[field.name], field.name, attribute):
            orders[field.name] = order
    return orders


def match_slots(model: ModelContents, schema: pa.Schema, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield tables of this schema with their slots in the model's order, and without the metadata of the old one."""
    orders = find_slot_orders(model, schema, [column.name for column in model.schema.columns])
    return (reorder_slots(table, orders).replace_schema_metadata() for table in tables) if orders else tables


def assemble_columns(model: ModelContents, name: str) -> ModelContents:
    """Return the model with its columns of numbers as the slots of one column, so that it takes a Vector."""
    schema = model.schema
    for column, span in schema.spans():
        table = schema.categories.get(span.start)
        if column.slots is not None or column.time or (table is not None and table.is_text):
            raise DataError(
                f"The model takes {len(schema.columns)} column(s), and {name!r} cannot stand for them all, since "
                f"{column.name!r} is not a single number. Pass them as separate columns."
            )
    assembled = InputColumn.of_numbers(name, len(schema.columns), slot_names=tuple(schema.feature_names))
    return replace(model, schema=replace(schema, columns=(assembled,)))
