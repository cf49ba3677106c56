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
from spark_gbdt.data.categories import agree_on_categories
from spark_gbdt.data.encodings import Categories
from spark_gbdt.data.features import CategoryCounts
from spark_gbdt.data.raw import RawRows
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.schema import FeatureSchema
from spark_gbdt.data.shelf import Shelf
from spark_gbdt.data.statistics.tables import Statistic, derived_features
from spark_gbdt.data.survey import CheckedRows, agreed_columns, check_roles, requested_encodings, survey
from spark_gbdt.errors import DataError
from spark_gbdt.settings import Settings
from spark_gbdt.sparse import SPARSE_SHARE, SparseMatrix

Result = TypeVar("Result")

_SHARE_OF_GPU = 0.4  # of its free memory that raw values may take, since their bins must fit beside them
_MOST_RUNS_AT_ONCE = 16
_VALUES_MADE_DENSE_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class EncodedRows:
    """Float32 arrays on the back end's device, or in a sparse dataset on the host."""

    load_matrix: Callable[[], Array]  # (rows, features); it may come from the host or from disk
    labels: Array
    weights: Array | None
    times: np.ndarray | None  # uint64, on the host
    keys: Array | None = None  # uint64, if rows are to be drawn or ordered


@dataclass(frozen=True)
class Dataset:
    runs: list[EncodedRows]  # this worker's rows; binning empties the list to free them
    rows: list[int]  # by worker
    schema: FeatureSchema
    classes: targets.Classes | None
    categories: dict[int, Categories]  # by feature
    is_sparse: bool  # whether every matrix is a SparseMatrix, on all workers; otherwise none is
    has_weights: bool
    has_times: bool
    statistics: tuple[Statistic, ...] = ()  # their features follow the schema's in every matrix

    @property
    def width(self) -> int:
        return len(self.schema.feature_names) + derived_features(self.statistics)


def read_dataset(
    source: Iterable[RawRows], roles: Roles, settings: Settings, shelf: Shelf, backend: Backend, collective: Collective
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
    declared = [*roles.categorical, *facts[0]["categorical"]]
    requested = requested_encodings(schema, declared, roles.encodings, settings.category_encoding)
    categories = {}
    if requested:
        threads = 1 if shelf.has_spilled else backend.threads
        counted = _together(collective, lambda: _count_categories(runs, schema, list(requested), threads))
        categories = agree_on_categories(counted, requested, settings.max_categories, sum(rows), threads, collective)
        schema.categories.update({feature: own.table for feature, own in categories.items()})

    is_sparse = sum(run["absent"] for run in facts) > (1 - SPARSE_SHARE) * sum(rows) * len(schema.feature_names)
    place = partial(_sparse_runs, shelf) if is_sparse else _dense_placer(runs, schema, shelf, backend)
    encoded = _together(
        collective,
        lambda: [run for arrays in _encode(runs, roles, schema, classes, shelf, backend) for run in place(*arrays)],
    )
    has_weights, has_times = roles.weight is not None, roles.time is not None
    return Dataset(encoded, rows, schema, classes, categories, is_sparse, has_weights, has_times)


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


def _count_categories(
    runs: list[CheckedRows], schema: FeatureSchema, features: list[int], threads: int
) -> list[CategoryCounts]:
    def counted(run: CheckedRows, chosen: list[int]) -> list[CategoryCounts]:
        return list(run.load().features.count_categories(schema, set(chosen), run.kept))

    groups = min(len(features), -(-threads // max(len(runs), 1)))
    tasks = [(run, features[group::groups]) for run in runs for group in range(groups)]
    with ThreadPoolExecutor(threads) as pool:
        is_parallel = all(run.counts_on_host and not is_on_device(run.kept) for run in runs)
        return [
            counts for part in (pool.map if is_parallel else map)(lambda task: counted(*task), tasks) for counts in part
        ]


def _encode(
    runs: list[CheckedRows],
    roles: Roles,
    schema: FeatureSchema,
    classes: targets.Classes | None,
    shelf: Shelf,
    backend: Backend,
) -> Iterator[list[Array]]:
    """Each run's matrix, labels, weights and times. Empties `runs`, to free raw rows as soon as they are encoded."""

    def encoded(run: CheckedRows) -> list[Array]:
        raw = run.load()
        matrix = raw.features.encode(schema)
        arrays: list[Array] = [matrix, targets.encode_labels(roles.label, raw.label, classes), run.weights, run.times]
        return arrays if run.kept is None else [_kept(array, run.kept) for array in arrays]

    # Rows that have spilled leave no memory for several runs at once.
    is_parallel = all(run.encodes_on_host for run in runs) and not shelf.has_spilled
    width = min(backend.threads, _MOST_RUNS_AT_ONCE) if is_parallel else 1
    with ThreadPoolExecutor(width) as pool:
        while runs:
            together = (runs.pop() for _ in range(min(width, len(runs))))
            yield from (pool.map if width > 1 else map)(encoded, together)


def _kept(array: Array | None, kept: Array) -> Array | None:
    return None if array is None else array[namespace(array).asarray(kept) if is_on_device(array) else to_host(kept)]


def _sparse_runs(
    shelf: Shelf, matrix: Array, labels: Array, weights: Array | None, times: np.ndarray | None
) -> Iterator[EncodedRows]:
    sparse = matrix if isinstance(matrix, SparseMatrix) else SparseMatrix.of_dense(matrix)
    width, (starts, features, values) = sparse.width, map(shelf.keep, (sparse.starts, sparse.features, sparse.values))
    yield EncodedRows(
        lambda: SparseMatrix(starts.load(), features.load(), values.load(), width),
        to_host(labels),
        None if weights is None else to_host(weights),
        times,
    )


def _dense_placer(
    runs: list[CheckedRows], schema: FeatureSchema, shelf: Shelf, backend: Backend
) -> Callable[..., Iterator[EncodedRows]]:
    matrix_bytes = 4 * len(schema.feature_names) * sum(run.rows for run in runs)
    fits_on_gpu = backend.name == "cuda" and matrix_bytes <= _SHARE_OF_GPU * backend.free_bytes()
    is_the_users = all(run.needs_no_copy for run in runs) and not schema.categories
    if not fits_on_gpu and not is_the_users:
        shelf.check_room(matrix_bytes)

    def place(matrix: Array, labels: Array, weights: Array | None, times: np.ndarray | None) -> Iterator[EncodedRows]:
        if isinstance(matrix, SparseMatrix):
            step = max(1, _VALUES_MADE_DENSE_AT_ONCE // matrix.width)
            for rows in (slice(first, first + step) for first in range(0, len(matrix), step)):
                yield from place(
                    matrix[rows].dense(), *(None if own is None else own[rows] for own in (labels, weights, times))
                )
            return
        if fits_on_gpu:
            matrix = backend.to_device(matrix)
        load = (lambda: matrix) if is_the_users or is_on_device(matrix) else shelf.keep(matrix).load
        weights = None if weights is None else backend.to_device(weights)
        yield EncodedRows(lambda: backend.to_device(load()), backend.to_device(labels), weights, times)

    return place
