"""Reads a worker's rows, agrees with the other workers on the schema, classes and categories, and encodes the rows."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from spark_gbdt.backends.columns import TakesColumns
from spark_gbdt.backends.devices import Backend, open_backend
from spark_gbdt.collective.base import Collective, gather_rows, raise_on_all_ranks
from spark_gbdt.dataset.agreed_schema import InitialModelSchema, agree_on_columns, check_roles, hide_rare_slot_names
from spark_gbdt.dataset.batches import BatchPlacement, BatchStore, EncodedRows, distribute_by_query
from spark_gbdt.dataset.categories import (
    Categories,
    agree_on_categories,
    get_min_rows,
    hash_in_background,
    merge_categories,
)
from spark_gbdt.dataset.classes import agree_on_labels, find_telling_share
from spark_gbdt.dataset.counting import count_categories
from spark_gbdt.dataset.digits.agreement import agree_on_borders
from spark_gbdt.dataset.digits.reader import NumberReader
from spark_gbdt.dataset.label_medians import add_empty_exact_targets, add_exact_targets, agree_on_medians
from spark_gbdt.dataset.raw_rows import RawRows
from spark_gbdt.dataset.sparse_input import has_compressed_rows
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.dataset.text.column_types import find_undecided_strings, with_initial_types, with_session_zone
from spark_gbdt.dataset.text.decision import agree_on_text_columns
from spark_gbdt.dataset.upload import upload_rows
from spark_gbdt.dataset.validate import CheckedRows, validate_batches
from spark_gbdt.errors import DataError
from spark_gbdt.features import targets
from spark_gbdt.features.batch_features import CategoryCounts
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.formulas.encoder import Seconds, read_seconds
from spark_gbdt.features.formulas.formula import Formula, find_features
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic, count_derived_features
from spark_gbdt.features.text_targets import choose_label_type
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.limits import MAX_ROWS, check_limit
from spark_gbdt.utils.sparse import SPARSE_SHARE, SparseMatrix

_MAX_BATCHES_AT_ONCE = 16

_log = logging.getLogger("spark_gbdt")


@dataclass(frozen=True)
class Dataset:
    """The schema, classes and row counts that all workers share, and this worker's encoded rows.

    The description is immutable. The two stores of batches are not: they change in place, and binning drains them.
    """

    training: BatchStore
    validation: BatchStore
    rows: list[int]  # the number of training rows on each worker
    validation_rows: int  # the number of validation rows on all workers together
    schema: FeatureSchema
    classes: targets.Classes | None
    categories: dict[int, Categories]  # by feature index
    is_sparse: bool  # whether every matrix is a SparseMatrix, on all workers; otherwise none is
    empty_batch: EncodedRows  # an empty host batch, so that even a worker with no rows knows which arrays exist
    is_for_lightgbm: bool  # whether cuts must avoid the tiny values that LightGBM reads as 0
    warnings: tuple[str, ...] = ()  # for the fit's summary
    formulas: tuple[Formula, ...] = ()  # their features follow the schema's in every matrix
    statistics: tuple[Statistic, ...] = ()  # target statistics, whose features come last
    timestamps: tuple[int, ...] = ()  # the features whose exact values the batches have as `seconds`
    had_sparse_rows: bool = False  # whether the rows came in a sparse form, however they are stored here
    label_medians: tuple[float, ...] = ()  # of each label minus the offsets; present if the rows have exact labels
    label_centers: tuple[float, ...] = ()  # what has been subtracted from each label, if anything

    @property
    def width(self) -> int:
        """Return the number of features, including the derived ones."""
        return self.first_statistic + count_derived_features(self.statistics)

    @property
    def first_statistic(self) -> int:
        """Return the number of the first target-statistic feature."""
        return len(self.schema.feature_names) + len(self.formulas)

    @property
    def label_count(self) -> int:
        """Return the number of labels in each row."""
        return 1 if self.empty_batch.labels.ndim == 1 else self.empty_batch.labels.shape[1]

    def copy(self) -> "Dataset":
        """Return a dataset with new stores of the same batches, so that draining it leaves this one complete."""
        return replace(self, training=BatchStore(self.training), validation=BatchStore(self.validation))

    def join_on_host(self, name: str) -> np.ndarray:
        """Return one of the uint64 arrays, such as "keys", for all of this worker's training rows."""
        return np.concatenate([np.empty(0, np.uint64), *(to_host(batch.by_row[name]) for batch in self.training)])

    def get_seconds(self, batch: EncodedRows) -> Seconds:
        """Return a batch's exact timestamps by feature."""
        return {} if batch.seconds is None else dict(zip(self.timestamps, batch.seconds.T.copy(), strict=True))

    def map_training(self, change: Callable[[EncodedRows], EncodedRows]) -> "Dataset":
        """Apply `change` to each training batch in place, and return a dataset whose empty batch is changed too."""
        self.training[:] = map(change, self.training)
        return replace(self, empty_batch=change(self.empty_batch))

    def open_reader(self, backend: Backend) -> AbstractContextManager[Backend]:
        """Open the back end that reads the matrices: the CPU for sparse data, and otherwise `backend`."""
        return open_backend("cpu", backend.threads) if self.is_sparse else nullcontext(backend)


def read_dataset(
    source: Iterable[RawRows],
    roles: Roles,
    settings: Settings,
    spill_store: SpillStore,
    backend: Backend,
    collective: Collective,
    known: InitialModelSchema | None = None,
) -> Dataset:
    """Validate and encode this worker's rows. All workers must call this together.

    Rows of zero weight are checked and then dropped. Like validation rows, they do not affect the model. `known`
    describes the initial model, if there is one.
    """
    check_roles(roles)
    with closing(upload_rows(source, roles, backend)) as arriving:
        batches, local_summaries = raise_on_all_ranks(
            collective, partial(validate_batches, arriving, roles, spill_store)
        )
    payloads = collective.all_gather(json.dumps(local_summaries).encode())
    summaries = [summary for payload in payloads for summary in json.loads(payload)]
    total_rows, validation_rows = _count_rows(summaries, roles)
    summaries = choose_label_type(summaries, roles, total_rows)
    classes, label_count = agree_on_labels(summaries, roles, settings.positive_label, known)
    medians: tuple[float, ...] = ()
    if classes is None:
        has_origins = known is not None and known.has_origins
        medians = agree_on_medians(batches, roles, settings, label_count, has_origins, backend, collective)
    batches[:] = [add_exact_targets(batch, roles) if medians else batch for batch in batches]

    threads = 1 if spill_store.has_spilled else backend.threads
    schema, categories = _agree_on_schema(batches, summaries, roles, settings, classes, known, threads, collective)
    width = len(schema.feature_names)
    is_sparse = sum(summary["absent"] for summary in summaries) > (1 - SPARSE_SHARE) * total_rows * width
    schema = replace(schema, borders=known.schema.borders) if known else schema
    warnings: list[str] = []
    if known is None or known.takes_new_values:
        with ThreadPoolExecutor(min(threads, _MAX_BATCHES_AT_ONCE)) as pool:
            reader = NumberReader(batches, schema, total_rows, pool)
            find_initial_borders = known.find_borders if known else None
            borders, warnings = agree_on_borders(reader, settings, is_sparse, find_initial_borders, collective)
        if known:
            borders, merged = _keep_operands_rounded(borders, known)
            for warning in merged if not collective.rank else ():
                _log.warning(warning)
            warnings += merged
        schema = replace(schema, borders=borders)
    timestamps = schema.list_times("timestamp") if settings.derive_features else []
    timestamps = find_features(known.formulas, "seconds") if known else timestamps
    is_user_memory = all(batch.needs_no_copy for batch in batches) and not schema.exact_features

    def encode_batches() -> tuple[BatchStore, BatchStore]:
        values = width * sum(batch.rows for batch in batches)
        uploaded_bytes = sum(batch.uploaded.nbytes for batch in batches if batch.uploaded)
        placement = BatchPlacement(values, is_sparse, is_user_memory, spill_store, backend, uploaded_bytes)
        threads = 1 if spill_store.has_spilled else backend.threads
        return _encode(batches, roles, schema, timestamps, classes, placement, threads)

    try:
        parts = raise_on_all_ranks(collective, encode_batches)
    finally:
        if isinstance(backend, TakesColumns):
            backend.columns.forget_tables()
    empty_batch = _make_empty_batch(roles, label_count, width, is_sparse)
    empty_batch = add_empty_exact_targets(empty_batch) if medians else empty_batch
    empty_batch = replace(empty_batch, seconds=np.empty((0, len(timestamps))) if timestamps else None)
    if roles.query is not None and collective.size > 1:
        values = width * (total_rows + validation_rows) // collective.size
        placement = BatchPlacement(values, is_sparse, False, spill_store, backend)
        for stored in parts:
            received = distribute_by_query(stored, empty_batch, collective)
            stored[:] = [part for batch in received for part in placement.place(batch)]
    schema = hide_rare_slot_names(schema, roles.indicator_slots, known.schema if known else None, parts[0], collective)
    rows = gather_rows(np.array([sum(batch.rows for batch in parts[0])]), collective).tolist()
    is_for_lightgbm = settings.exportable_to == "lightgbm"
    found = Dataset(*parts, rows, validation_rows, schema, classes, categories, is_sparse, empty_batch, is_for_lightgbm)
    found = replace(found, warnings=tuple(warnings), label_medians=medians, timestamps=tuple(timestamps))
    has_absent = any(summary["absent"] for summary in summaries)
    return replace(found, had_sparse_rows=has_absent or has_compressed_rows(schema, found.training, collective))


def _agree_on_schema(
    batches: list[CheckedRows],
    summaries: list[dict[str, Any]],
    roles: Roles,
    settings: Settings,
    classes: targets.Classes | None,
    known: InitialModelSchema | None,
    threads: int,
    collective: Collective,
) -> tuple[FeatureSchema, dict[int, Categories]]:
    """Decide each column's kind from all workers' rows, and find the values of the categorical features."""
    total_rows = sum(summary["rows"] for summary in summaries)

    def count(schema: FeatureSchema, features: list[int]) -> list[CategoryCounts]:
        return raise_on_all_ranks(collective, lambda: count_categories(batches, schema, features, threads))

    schema, strings = with_session_zone(agree_on_columns(roles, summaries), roles), set(summaries[0]["strings"])
    if known:
        schema = with_initial_types(schema, known, strings, roles.zone, count, collective)
    declared = [*roles.categorical, *(column.name for column in schema.columns if column.kind == "categorical")]
    # The encoding that is requested for each categorical feature. A choice for a column or slot overrides the setting.
    features = [feature for name in declared for feature in schema.find_features(name, "Categorical column")]
    requested = dict.fromkeys(features, settings.category_encoding) | dict(known.encodings if known else {})
    requested |= schema.by_feature(roles.encodings, "Categorical column")
    if known:
        known.check(schema, requested)
        schema = schema.with_categories(known.schema.categories)
        requested = dict.fromkeys(schema.categories, settings.category_encoding) | requested
    categories = {}
    if requested and (known is None or known.takes_new_values):
        counted = count(schema, sorted(requested))
        undecided = find_undecided_strings(schema, strings, roles)
        schema = agree_on_text_columns(schema, undecided, counted, batches, classes, roles.zone, threads, collective)
        for feature in undecided:
            if schema.find_column(feature).text:
                del requested[feature]
        counted = [counts for counts in counted if counts[0] in requested]
        limits, may_hash = (settings.max_categories, get_min_rows(settings)), settings.exportable_to is None
        if requested:
            share = cache(partial(find_telling_share, batches, roles, classes, total_rows, collective))
            categories = agree_on_categories(counted, requested, *limits, total_rows, threads, collective, share)
        for feature, table in schema.categories.items():
            categories[feature] = merge_categories(table, categories[feature], schema.feature_names[feature], may_hash)
        schema = schema.with_categories({feature: categorical.table for feature, categorical in categories.items()})
        hash_in_background(categories.values(), threads)
    return schema, categories


def _keep_operands_rounded(
    borders: dict[int, Borders], known: InitialModelSchema
) -> tuple[dict[int, Borders], list[str]]:
    """Drop the exact borders of the operands of the initial model's formulas, and return a warning for each."""
    operands = sorted(borders.keys() & find_features(known.formulas, "number", "midnight"))
    merged = [
        f"The initial model derives features from the float32 values of {known.schema.feature_names[feature]!r}, so "
        "the fit merges those of its values that float32 cannot tell apart. To keep their digits, fit a new model."
        for feature in operands
    ]
    return {feature: found for feature, found in borders.items() if feature not in operands}, merged


def _count_rows(summaries: list[dict[str, Any]], roles: Roles) -> tuple[int, int]:
    """Return the numbers of training and validation rows over all workers, and raise if they cannot be used."""
    training, validation = (sum(summary[key] for summary in summaries) for key in ("rows", "validation_rows"))
    if not training + validation:
        raise DataError(f"Every weight in column {roles.weight!r} is 0." if summaries else "The input has no rows.")
    if roles.validation is not None and not (training and validation):
        raise DataError(f"Validation column {roles.validation!r} is {'false' if training else 'true'} in every row.")
    check_limit("The input has {} rows", training + validation, MAX_ROWS, "Train on a sample.")
    return training, validation


def _make_empty_batch(roles: Roles, label_count: int, width: int, is_sparse: bool) -> EncodedRows:
    def empty(column: str | None, dtype: type) -> np.ndarray | None:
        return None if column is None else np.empty(0, dtype)

    matrix = np.empty((0, width), np.float32)
    return EncodedRows(
        load_matrix=lambda: SparseMatrix.of_dense(matrix) if is_sparse else matrix,
        labels=np.empty(0 if label_count == 1 else (0, label_count), np.float32),
        weights=empty(roles.weight, np.float32),
        offsets=empty(roles.offset, np.float32),
        times=empty(roles.time, np.uint64),
        queries=empty(roles.query, np.uint64),
        groups=empty(roles.group, np.uint64),
    )


def _encode(
    batches: list[CheckedRows],
    roles: Roles,
    schema: FeatureSchema,
    timestamps: list[int],
    classes: targets.Classes | None,
    placement: BatchPlacement,
    threads: int,
) -> tuple[BatchStore, BatchStore]:
    """Encode and store the batches, and return the training batches and the validation batches.

    It empties `batches`, to free raw rows as soon as they are encoded.
    """

    def encode(batch: CheckedRows) -> EncodedRows:
        raw = batch.load()
        matrix, exact = raw.features.encode(schema), read_seconds(raw.features, schema, timestamps)
        labels = targets.encode_labels(roles.label, raw.label, classes)
        seconds = np.column_stack([exact[feature] for feature in timestamps]) if timestamps else None
        return EncodedRows(lambda: matrix, labels, **batch.by_row, seconds=seconds)

    def split(batch: CheckedRows, rows: EncodedRows) -> list[EncodedRows | None]:
        if placement.uses_gpu and batch.kept is not None and not isinstance(rows.load_matrix(), SparseMatrix):
            (rows,) = placement.place(rows)  # the GPU selects rows far faster than the host does
        training = rows if batch.kept is None else rows.select(batch.kept)
        return [training, None if batch.held is None else rows.select(batch.held)]

    def encode_and_split(chosen: list[CheckedRows]) -> Iterator[list[EncodedRows | None]]:
        map_batches: Callable[..., Iterator] = pool.map if concurrency > 1 else map
        are_on_gpu = placement.uses_gpu or any(batch.uploaded for batch in chosen)
        return (map if are_on_gpu else map_batches)(split, chosen, map_batches(encode, chosen))

    concurrency = min(threads, _MAX_BATCHES_AT_ONCE) if all(batch.suits_any_thread for batch in batches) else 1
    placed: tuple[BatchStore, BatchStore] = (BatchStore(), BatchStore())
    with ThreadPoolExecutor(concurrency) as pool:
        while batches:
            for parts in encode_and_split([batches.pop() for _ in range(min(concurrency, len(batches)))]):
                for stored, part in zip(placed, parts, strict=True):
                    stored.extend(placement.place(part) if part is not None and part.rows else ())
    return placed
