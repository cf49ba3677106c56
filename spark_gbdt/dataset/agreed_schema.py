"""Builds the feature schema that all workers share, and checks it against that of an initial model."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows, count_rows_where
from spark_gbdt.dataset.categories import MIN_ROWS_IN_CLEAR
from spark_gbdt.errors import DataError
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.roles import Roles, slot_name
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.targets import Classes
from spark_gbdt.features.values import columns


@dataclass(frozen=True)
class InitialModelSchema:
    """The features and classes of an existing model, which new rows must match."""

    schema: FeatureSchema
    classes: Classes | None
    takes_new_values: bool  # whether categories that the model has not seen are added to its tables
    encodings: Mapping[int, str]  # those that its last fit chose for particular features
    find_borders: Callable[[int], Borders]  # returns where its trees split a numeric feature
    has_origins: bool  # whether it needs exact labels
    formulas: Sequence[Formula]

    def check(self, schema: FeatureSchema, categorical: Collection[int]) -> None:
        """Raise DataError unless the data's features match the model's, in whose order they must be by now."""
        names, known_names = schema.feature_names, self.schema.feature_names
        if len(names) != len(known_names):
            raise DataError(f"The data has {len(names)} features, but the model takes {len(known_names)}.")
        # The other features are further slots of a column, of which there may be millions.
        for feature in sorted({*schema.list_named_features(), *self.schema.list_named_features(), *categorical}):
            name = names[feature]
            if (known_index := self.schema.find_feature(name)) not in (None, feature):
                raise DataError(f"Feature {name!r} is number {feature} here, and number {known_index} in the model.")
            if self.schema.find_column(feature).is_empty:  # no tree uses it
                continue
            unit, known_unit = (each.find_column(feature).time or "number" for each in (schema, self.schema))
            if unit != known_unit:
                raise DataError(f"Feature {name!r} holds {unit}s, but the model takes {known_unit}s.")
            if feature in categorical and feature not in self.schema.categories:
                raise DataError(f"Feature {name!r} is categorical here, but numeric in the model.")


def hide_rare_slot_names(
    schema: FeatureSchema,
    indicators: Mapping[str, Sequence[int]],
    initial: FeatureSchema | None,
    batches: Sequence[EncodedRows],
    collective: Collective,
) -> FeatureSchema:
    """Return a schema in which each indicator slot that fewer than three training rows set is named by its position.

    `indicators` lists the one-hot slots of each column. A name that the initial model has stays, since an earlier fit
    has counted its rows.
    """
    named = [(column, span) for column, span in schema.spans() if column.slot_names and indicators.get(column.name)]
    if not named:
        return schema
    # A missing value does not set a slot.
    counts = count_rows_where(lambda values: abs(values) > 0, batches, len(schema.feature_names), collective)
    columns = {column.name: column for column in schema.columns}
    for column, span in named:
        names = list(column.slot_names or ())
        slots = indicators[column.name]
        for slot, count in zip(slots, counts[span.start + np.array(slots)].tolist(), strict=True):
            is_known = initial is not None and initial.feature_names[span[slot]] == names[slot]
            if count < MIN_ROWS_IN_CLEAR and not is_known:
                names[slot] = slot_name(column.name, slot)
        columns[column.name] = replace(column, slot_names=tuple(names))
    return replace(schema, columns=tuple(columns.values()))


def check_roles(roles: Roles) -> None:
    """Raise DataError if there are no features, a feature is repeated, or the label has a conflicting role."""
    if not roles.features:
        raise DataError("There are no feature columns.")
    if roles.label in roles.features:
        raise DataError(f"The label column {roles.label!r} is also among the features.")
    for role in ("offset", "time", "query", "group", "validation"):
        if getattr(roles, role) == roles.label:
            raise DataError(f"The label column {roles.label!r} is also the {role} column.")
    if (repeated := _find_repeated(roles.features)) is not None:
        raise DataError(f"Column {repeated!r} is among the features more than once.")


def _find_repeated(names: Sequence[str]) -> str | None:
    """Return the most frequent name if any occurs twice, and otherwise None."""
    return Counter(names).most_common(1)[0][0] if len(set(names)) < len(names) else None


def agree_on_columns(roles: Roles, summaries: list[dict[str, Any]]) -> FeatureSchema:
    """Build the feature schema, still without category tables, from the batch summaries of all workers."""
    described = {name: InputColumn(**column) for name, column in summaries[0]["columns"].items()}
    for name in [name for name, column in described.items() if column.kind == "vector"]:
        slots = columns.check_one_length(name, {summary["columns"][name]["slots"] for summary in summaries})
        if not slots:
            raise DataError(f"Column {name!r} holds no values: every array in it is null or empty.")
        names = roles.slot_names.get(name, ())
        described[name] = replace(described[name], slots=slots, slot_names=names if len(names) == slots else None)
    schema = FeatureSchema(tuple(described.get(name) or InputColumn(name) for name in roles.features))
    schema.check_size()
    if (repeated := schema.find_repeated_name()) is not None:
        raise DataError(f"Column {repeated!r} has the name of a slot of another column. Rename it.")
    return schema
