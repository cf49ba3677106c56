"""Reads a worker's rows, agrees on their meaning with the other workers, and encodes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import starmap
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from spark_gbdt.arrays import Array, is_on_device, namespace, to_host
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.data import columns, targets
from spark_gbdt.data.categories import commonest_values, table_and_codes
from spark_gbdt.data.features import Features, TableFeatures, column_of
from spark_gbdt.data.roles import Roles, slot_name
from spark_gbdt.data.schema import FeatureSchema, InputColumn
from spark_gbdt.data.shelf import Shelf
from spark_gbdt.data.sources import table_runs
from spark_gbdt.errors import DataError, suggestion

Result = TypeVar("Result")

_SHARE_OF_GPU = 0.4  # of its free memory that raw values may take, since their bins must fit beside them
_MOST_RUNS_AT_ONCE = 8


@dataclass(frozen=True)
class RawRows:
    features: Features
    label: targets.Target
    weight: targets.Target | None
    spillable: pa.Table | None = None  # all of these columns, if spilling them would free their memory


@dataclass(frozen=True)
class EncodedRows:
    """Float32 arrays on the back end's device."""

    load_matrix: Callable[[], Array]  # (rows, features); it may come from the host or from disk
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
    load: Callable[[], RawRows]
    is_table: bool
    rows: int  # that are kept
    weights: Array | None
    kept: Array | None  # the rows of positive weight, if there are others


def rows_of_batches(batches: Iterable[pa.RecordBatch], roles: Roles, is_stream: bool = True) -> Iterator[RawRows]:
    """Batches that are no stream stay in memory whatever is done with them here."""
    return (_rows_of_table(table, roles, is_stream) for table in table_runs(batches))


def _rows_of_table(table: pa.Table, roles: Roles, is_spillable: bool = False) -> RawRows:
    features, label = TableFeatures(table, roles.features), column_of(table, roles.label)
    weight = None if roles.weight is None else column_of(table, roles.weight)
    used = dict.fromkeys(name for name in (*roles.features, roles.label, roles.weight) if name is not None)
    return RawRows(features, label, weight, table.select(list(used)) if is_spillable else None)


def _loader(raw: RawRows, roles: Roles, shelf: Shelf) -> Callable[[], RawRows]:
    if raw.spillable is None:
        return lambda: raw
    shelved = shelf.keep(raw.spillable)
    return lambda: _rows_of_table(shelved.load(), roles)


def read_dataset(
    source: Iterable[RawRows], roles: Roles, shelf: Shelf, backend: Backend, collective: Collective
) -> Dataset:
    """Rows of zero weight are checked and then dropped, so that they leave no trace in the model."""
    _check_roles(roles)
    runs, own_facts = _together(collective, lambda: _survey(source, roles, shelf))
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
        lambda: [
            counts
            for run in runs
            if categorical
            for counts in run.load().features.count_categories(schema, categorical, run.kept)
        ],
    )
    commonest_codes = {}
    for feature, values in commonest_values(counted, categorical, collective).items():
        schema.categories[feature], commonest_codes[feature] = table_and_codes(values)

    return Dataset(list(_encode(runs, roles, schema, classes, shelf, backend)), rows, schema, classes, commonest_codes)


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


def _survey(source: Iterable[RawRows], roles: Roles, shelf: Shelf) -> tuple[list[_CheckedRows], list[dict[str, Any]]]:
    runs, facts = [], []
    for raw in source:
        if not raw.features.rows:
            continue
        weights = None if raw.weight is None else targets.checked_weights(str(roles.weight), raw.weight)
        kept = None if weights is None or weights.all() else weights > 0
        rows = raw.features.rows if kept is None else int(kept.sum())
        if rows:
            is_table = isinstance(raw.features, TableFeatures)
            runs.append(_CheckedRows(_loader(raw, roles, shelf), is_table, rows, weights, kept))
        facts.append(
            {
                "rows": rows,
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
    names = {name: given for name, given in roles.slot_names.items() if len(given) == slots.get(name)}
    schema = FeatureSchema(
        tuple(InputColumn(name, slots.get(name), times.get(name), names.get(name)) for name in roles.features)
    )
    if len(set(schema.feature_names)) < len(schema.feature_names):
        repeated = next(name for name in roles.features if schema.feature_names.count(name) > 1)
        raise DataError(f"Column {repeated!r} has the name of a slot of another column. Rename it.")
    return schema


def _categorical_features(schema: FeatureSchema, names: list[str]) -> set[int]:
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
    return {feature for name in names for feature in features_by_name[name]}


def _encode(
    runs: list[_CheckedRows],
    roles: Roles,
    schema: FeatureSchema,
    classes: targets.Classes | None,
    shelf: Shelf,
    backend: Backend,
) -> Iterator[EncodedRows]:
    """Empties `runs`, so that each run of raw rows is freed as soon as it is encoded."""
    matrix_bytes = 4 * len(schema.feature_names) * sum(run.rows for run in runs)
    fits_on_gpu = backend.name == "cuda" and matrix_bytes <= _SHARE_OF_GPU * backend.free_bytes()

    def encoded(run: _CheckedRows) -> tuple[list[Array], bool]:
        raw = run.load()
        matrix = raw.features.encode(schema)
        arrays = [matrix, targets.encode_labels(roles.label, raw.label, classes), run.weights]
        if run.kept is not None:
            arrays = [
                array[namespace(array).asarray(run.kept) if is_on_device(array) else to_host(run.kept)]
                for array in arrays
            ]
        return arrays, raw.features.is_source_of(arrays[0])

    def placed(arrays: list[Array], is_the_users: bool) -> EncodedRows:
        matrix, labels, weights = arrays
        if fits_on_gpu:
            matrix = backend.to_device(matrix)
        load = (lambda: matrix) if is_the_users or is_on_device(matrix) else shelf.keep(matrix).load
        weights = None if weights is None else backend.to_device(weights)
        return EncodedRows(lambda: backend.to_device(load()), backend.to_device(labels), weights)

    # CuPy's stream belongs to this thread, and rows that have spilled leave no memory for several runs at once.
    is_parallel = all(run.is_table for run in runs) and not shelf.spilled_bytes
    width = min(backend.threads, _MOST_RUNS_AT_ONCE) if is_parallel else 1
    with ThreadPoolExecutor(width) as pool:
        while runs:
            together = (runs.pop() for _ in range(min(width, len(runs))))
            yield from starmap(placed, (pool.map if width > 1 else map)(encoded, together))
