"""Reads a worker's rows, agrees on their meaning with the other workers, and encodes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from spark_gbdt.arrays import Array, namespace
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.data import columns, targets
from spark_gbdt.data.categories import commonest_values, table_and_codes
from spark_gbdt.data.features import Features, TableFeatures, column_of
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.schema import FeatureSchema, InputColumn
from spark_gbdt.data.sources import table_runs
from spark_gbdt.errors import DataError, suggestion

Result = TypeVar("Result")


@dataclass(frozen=True)
class RawRows:
    features: Features
    label: targets.Target
    weight: targets.Target | None


@dataclass(frozen=True)
class EncodedRows:
    """Float32 arrays on the back end's device."""

    matrix: Array  # (rows, features)
    labels: Array
    weights: Array | None


@dataclass(frozen=True)
class Dataset:
    runs: list[EncodedRows]  # this worker's rows; binning empties the list to free them
    rows: list[int]  # by worker
    schema: FeatureSchema
    classes: targets.Classes | None
    commonest_codes: dict[int, np.ndarray]  # by categorical feature: its codes, commonest first


@dataclass(frozen=True)
class _CheckedRows:
    raw: RawRows
    weights: Array | None
    kept: Array | None  # the rows of positive weight, if there are others


def rows_of_batches(batches: Iterable[pa.RecordBatch], roles: Roles) -> Iterator[RawRows]:
    for table in table_runs(batches):
        weight = None if roles.weight is None else column_of(table, roles.weight)
        yield RawRows(TableFeatures(table, roles.features), column_of(table, roles.label), weight)


def read_dataset(source: Iterable[RawRows], roles: Roles, backend: Backend, collective: Collective) -> Dataset:
    """Rows of zero weight are checked and then dropped, so that they leave no trace in the model."""
    _check_roles(roles)
    runs, own_facts = _together(collective, lambda: _survey(source, roles))
    facts_by_worker = [json.loads(payload) for payload in collective.all_gather(json.dumps(own_facts).encode())]
    facts = [run for worker in facts_by_worker for run in worker]
    rows = [sum(run["rows"] for run in worker) for worker in facts_by_worker]
    if not sum(rows):
        raise DataError(f"Every weight in column {roles.weight!r} is 0." if facts else "The input has no rows.")
    labels = [targets.LabelFacts(**run["labels"]) for run in facts]
    classes = targets.classes_of(roles.label, labels, roles.task, roles.min_classes)

    schema = _agreed_columns(roles, facts)
    categorical = _categorical_features(schema, [*roles.categorical, *facts[0]["categorical"]])
    counted = _together(
        collective,
        lambda: [counts for run in runs for counts in run.raw.features.count_categories(schema, categorical, run.kept)],
    )
    commonest_codes = {}
    for feature, values in commonest_values(counted, categorical, collective).items():
        schema.categories[feature], commonest_codes[feature] = table_and_codes(values)

    # Popping frees each run of raw rows as soon as it is encoded.
    encoded = [_encode(runs.pop(), roles, schema, classes, backend) for _ in range(len(runs))]
    return Dataset([run for run in encoded if len(run.labels)], rows, schema, classes, commonest_codes)


def _check_roles(roles: Roles) -> None:
    if not roles.features:
        raise DataError("There are no feature columns.")
    if roles.label in roles.features:
        raise DataError(f"The label column {roles.label!r} is also among the features.")
    if len(set(roles.features)) < len(roles.features):
        repeated = next(name for name in roles.features if roles.features.count(name) > 1)
        raise DataError(f"Column {repeated!r} is among the features more than once.")


def _together(collective: Collective, step: Callable[[], Result]) -> Result:
    """Run a step that makes no collective call, so that a fault in one worker's rows stops all with its cause."""
    fault = ""
    try:
        result = step()
    except DataError as error:
        fault = str(error)
    for message in collective.all_gather(fault.encode()):
        if message:
            raise DataError(message.decode())
    return result


def _survey(source: Iterable[RawRows], roles: Roles) -> tuple[list[_CheckedRows], list[dict[str, Any]]]:
    runs, facts = [], []
    for raw in source:
        if not raw.features.rows:
            continue
        weights = None if raw.weight is None else targets.checked_weights(str(roles.weight), raw.weight)
        kept = None if weights is None or weights.all() else weights > 0
        runs.append(_CheckedRows(raw, weights, kept))
        facts.append(
            {
                "rows": raw.features.rows if kept is None else int(kept.sum()),
                "slots": raw.features.slot_counts(),
                "categorical": raw.features.categorical_by_type(),
                "times": raw.features.time_kinds(),
                "labels": asdict(targets.survey_labels(roles.label, raw.label, kept, roles.task)),
            }
        )
    return runs, facts


def _agreed_columns(roles: Roles, facts: list[dict[str, Any]]) -> FeatureSchema:
    slots = {name: columns.one_length(name, {run["slots"][name] for run in facts}) for name in facts[0]["slots"]}
    for name, count in slots.items():
        if not count:
            raise DataError(f"Column {name!r} holds no values: every array in it is null or empty.")
    times = facts[0]["times"]
    schema = FeatureSchema(tuple(InputColumn(name, slots.get(name), times.get(name)) for name in roles.features))
    if len(set(schema.feature_names)) < len(schema.feature_names):
        repeated = next(name for name in roles.features if schema.feature_names.count(name) > 1)
        raise DataError(f"Column {repeated!r} has the name of a slot of another column. Rename it.")
    return schema


def _categorical_features(schema: FeatureSchema, names: list[str]) -> set[int]:
    features_by_name = {name: range(number, number + 1) for number, name in enumerate(schema.feature_names)}
    features_by_name |= {column.name: span for column, span in schema.spans()}
    for name in names:
        if name not in features_by_name:
            raise DataError(f"Categorical column {name!r} is not a feature.{suggestion(name, features_by_name)}")
    return {feature for name in names for feature in features_by_name[name]}


def _encode(
    run: _CheckedRows, roles: Roles, schema: FeatureSchema, classes: targets.Classes | None, backend: Backend
) -> EncodedRows:
    def placed(array: Array) -> Array:
        array = backend.to_device(array)
        return array if run.kept is None else array[namespace(array).asarray(run.kept)]

    return EncodedRows(
        placed(run.raw.features.encode(schema)),
        placed(targets.encode_labels(roles.label, run.raw.label, classes)),
        None if run.weights is None else placed(run.weights),
    )
