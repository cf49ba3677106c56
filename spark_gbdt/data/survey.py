"""Checks a worker's rows as they arrive, and works out the features from what all workers found."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from spark_gbdt.arrays import Array, is_on_device
from spark_gbdt.data import columns, targets
from spark_gbdt.data.device_features import DeviceFeatures
from spark_gbdt.data.matrices import MatrixFeatures
from spark_gbdt.data.raw import RawRows, shelved
from spark_gbdt.data.roles import Roles, slot_name
from spark_gbdt.data.schema import FeatureSchema, InputColumn
from spark_gbdt.data.shelf import Shelf
from spark_gbdt.errors import DataError, suggestion


@dataclass(frozen=True)
class CheckedRows:
    load: Callable[[], RawRows]
    encodes_on_host: bool  # with no call to CuPy, whose stream belongs to the worker's thread
    counts_on_host: bool
    needs_no_copy: bool  # unless it has categories
    rows: int  # that are kept
    weights: Array | None
    times: np.ndarray | None
    kept: Array | None  # the rows of positive weight, if there are others


def check_roles(roles: Roles) -> None:
    if not roles.features:
        raise DataError("There are no feature columns.")
    if roles.label in roles.features:
        raise DataError(f"The label column {roles.label!r} is also among the features.")
    if roles.time == roles.label:
        raise DataError(f"The label column {roles.label!r} is also the time column.")
    if len(set(roles.features)) < len(roles.features):
        repeated = next(name for name in roles.features if roles.features.count(name) > 1)
        raise DataError(f"Column {repeated!r} is among the features more than once.")


def survey(source: Iterable[RawRows], roles: Roles, shelf: Shelf) -> tuple[list[CheckedRows], list[dict[str, Any]]]:
    """The runs that have rows to train on, and the facts about every run, as JSON values."""
    runs, facts = [], []
    for raw in source:
        if not raw.features.rows:
            continue
        weights = None if raw.weight is None else targets.checked_weights(str(roles.weight), raw.weight)
        times = None if raw.time is None else targets.checked_times(str(roles.time), raw.time)
        kept = None if weights is None or not (weights == 0).sum() else weights > 0
        rows = raw.features.rows if kept is None else int(kept.sum())
        if rows:
            counts_on_host = not (isinstance(raw.features, MatrixFeatures) and raw.features.is_on_device)
            uses_gpu = isinstance(raw.features, DeviceFeatures) or is_on_device(raw.label) or is_on_device(weights)
            runs.append(
                CheckedRows(
                    load=shelved(raw, roles, shelf),
                    encodes_on_host=counts_on_host and not uses_gpu,
                    counts_on_host=counts_on_host,
                    needs_no_copy=raw.features.needs_no_copy and kept is None,
                    rows=rows,
                    weights=weights,
                    times=times,
                    kept=kept,
                )
            )
        facts.append(
            {
                "rows": rows,
                "absent": raw.features.absent_values() * rows // raw.features.rows,
                "slots": raw.features.slot_counts(),
                "categorical": raw.features.categorical_by_type(),
                "times": raw.features.time_kinds(),
                "labels": asdict(targets.survey_labels(roles.label, raw.label, kept, roles.task)),
            }
        )
    return runs, facts


def agreed_columns(roles: Roles, facts: list[dict[str, Any]]) -> FeatureSchema:
    slots = {name: columns.one_length(name, {run["slots"][name] for run in facts}) for name in facts[0]["slots"]}
    for name, count in slots.items():
        if not count:
            raise DataError(f"Column {name!r} holds no values: every array in it is null or empty.")
    times = facts[0]["times"]
    names = {name: given for name, given in roles.slot_names.items() if len(given) == slots.get(name)}
    schema = FeatureSchema(
        tuple(InputColumn(name, slots.get(name), times.get(name), names.get(name)) for name in roles.features)
    )
    if len(set(schema.feature_names)) < len(schema.feature_names):
        repeated = next(name for name in roles.features if schema.feature_names.count(name) > 1)
        raise DataError(f"Column {repeated!r} has the name of a slot of another column. Rename it.")
    return schema


def requested_encodings(
    schema: FeatureSchema, names: list[str], chosen: dict[str, str], default: str
) -> dict[int, str]:
    """By categorical feature. A choice for one slot overrides that for its column."""
    features_by_name = {
        slot_name(column.name, slot): span[slot : slot + 1]
        for column, span in schema.spans()
        for slot in range(column.slots or 0)
    }
    features_by_name |= {name: range(number, number + 1) for number, name in enumerate(schema.feature_names)}
    features_by_name |= {column.name: span for column, span in schema.spans()}
    for name in names:
        if name not in features_by_name:
            raise DataError(f"Categorical column {name!r} is not a feature.{suggestion(name, features_by_name)}")
    requested = {feature: default for name in names for feature in features_by_name[name]}
    for name in sorted(chosen, key=lambda name: -len(features_by_name[name])):
        requested |= dict.fromkeys(features_by_name[name], chosen[name])
    return requested
