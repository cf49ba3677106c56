"""Reads a worker's rows, agrees on their meaning with the other workers, and encodes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from spark_gbdt.arrays import Array, is_on_device, namespace, to_host
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.data import targets
from spark_gbdt.data.categories import commonest_values, table_and_codes
from spark_gbdt.data.raw import RawRows
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.schema import FeatureSchema
from spark_gbdt.data.shelf import Shelf
from spark_gbdt.data.survey import CheckedRows, agreed_columns, categorical_features, check_roles, survey
from spark_gbdt.errors import DataError
from spark_gbdt.sparse import SPARSE_SHARE, SparseMatrix

Result = TypeVar("Result")

_SHARE_OF_GPU = 0.4  # of its free memory that raw values may take, since their bins must fit beside them
_MOST_RUNS_AT_ONCE = 8
_VALUES_MADE_DENSE_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class EncodedRows:
    """Float32 arrays on the back end's device, or in a sparse dataset on the host."""

    load_matrix: Callable[[], Array]  # (rows, features); it may come from the host or from disk
    labels: Array
    weights: Array | None
    keys: Array | None = None  # uint64, if rows are to be drawn


@dataclass(frozen=True)
class Dataset:
    runs: list[EncodedRows]  # this worker's rows; binning empties the list to free them
    rows: list[int]  # by worker
    schema: FeatureSchema
    classes: targets.Classes | None
    commonest_codes: dict[int, np.ndarray]  # by categorical feature: its codes, commonest first
    is_sparse: bool  # whether every matrix is a SparseMatrix, on all workers; otherwise none is


def read_dataset(
    source: Iterable[RawRows], roles: Roles, shelf: Shelf, backend: Backend, collective: Collective
) -> Dataset:
    """Rows of zero weight are checked and then dropped, so that they leave no trace in the model."""
    check_roles(roles)
    runs, own_facts = _together(collective, lambda: survey(source, roles, shelf))
    facts_by_worker = [json.loads(payload) for payload in collective.all_gather(json.dumps(own_facts).encode())]
    facts = [run for worker in facts_by_worker for run in worker]
    rows = [sum(run["rows"] for run in worker) for worker in facts_by_worker]
    if not sum(rows):
        raise DataError(f"Every weight in column {roles.weight!r} is 0." if facts else "The input has no rows.")
    labels = [targets.LabelFacts(**run["labels"]) for run in facts]
    classes = targets.classes_of(roles.label, labels, roles.task, roles.min_classes)

    schema = agreed_columns(roles, facts)
    categorical = categorical_features(schema, [*roles.categorical, *facts[0]["categorical"]])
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

    is_sparse = sum(run["absent"] for run in facts) > (1 - SPARSE_SHARE) * sum(rows) * len(schema.feature_names)
    place = partial(_sparse_runs, shelf) if is_sparse else _dense_placer(runs, schema, shelf, backend)
    encoded = _together(
        collective,
        lambda: [run for arrays in _encode(runs, roles, schema, classes, shelf, backend) for run in place(*arrays)],
    )
    return Dataset(encoded, rows, schema, classes, commonest_codes, is_sparse)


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


def _encode(
    runs: list[CheckedRows],
    roles: Roles,
    schema: FeatureSchema,
    classes: targets.Classes | None,
    shelf: Shelf,
    backend: Backend,
) -> Iterator[list[Array]]:
    """Each run's matrix, labels and weights. Empties `runs`, so that raw rows are freed as soon as they are encoded."""

    def encoded(run: CheckedRows) -> list[Array]:
        raw = run.load()
        matrix = raw.features.encode(schema)
        arrays: list[Array] = [matrix, targets.encode_labels(roles.label, raw.label, classes), run.weights]
        if run.kept is not None:
            arrays = [
                array[namespace(array).asarray(run.kept) if is_on_device(array) else to_host(run.kept)]
                for array in arrays
            ]
        return arrays

    # CuPy's stream belongs to this thread, and rows that have spilled leave no memory for several runs at once.
    is_parallel = all(run.is_table for run in runs) and not shelf.has_spilled
    width = min(backend.threads, _MOST_RUNS_AT_ONCE) if is_parallel else 1
    with ThreadPoolExecutor(width) as pool:
        while runs:
            together = (runs.pop() for _ in range(min(width, len(runs))))
            yield from (pool.map if width > 1 else map)(encoded, together)


def _sparse_runs(shelf: Shelf, matrix: Array, labels: Array, weights: Array | None) -> Iterator[EncodedRows]:
    sparse = matrix if isinstance(matrix, SparseMatrix) else SparseMatrix.of_dense(matrix)
    width, (starts, features, values) = sparse.width, map(shelf.keep, (sparse.starts, sparse.features, sparse.values))
    yield EncodedRows(
        lambda: SparseMatrix(starts.load(), features.load(), values.load(), width),
        to_host(labels),
        None if weights is None else to_host(weights),
    )


def _dense_placer(
    runs: list[CheckedRows], schema: FeatureSchema, shelf: Shelf, backend: Backend
) -> Callable[[Array, Array, Array | None], Iterator[EncodedRows]]:
    matrix_bytes = 4 * len(schema.feature_names) * sum(run.rows for run in runs)
    fits_on_gpu = backend.name == "cuda" and matrix_bytes <= _SHARE_OF_GPU * backend.free_bytes()
    is_the_users = all(run.needs_no_copy for run in runs) and not schema.categories
    if not fits_on_gpu and not is_the_users:
        shelf.check_room(matrix_bytes)

    def place(matrix: Array, labels: Array, weights: Array | None) -> Iterator[EncodedRows]:
        if isinstance(matrix, SparseMatrix):
            step = max(1, _VALUES_MADE_DENSE_AT_ONCE // matrix.width)
            for rows in (slice(first, first + step) for first in range(0, len(matrix), step)):
                yield from place(matrix[rows].dense(), labels[rows], None if weights is None else weights[rows])
            return
        if fits_on_gpu:
            matrix = backend.to_device(matrix)
        load = (lambda: matrix) if is_the_users or is_on_device(matrix) else shelf.keep(matrix).load
        weights = None if weights is None else backend.to_device(weights)
        yield EncodedRows(lambda: backend.to_device(load()), backend.to_device(labels), weights)

    return place
