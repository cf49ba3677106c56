"""Counts the values of each categorical feature over all workers, and chooses its encoding and its table.

Trees split on one value at a time ("one_hot"), on sets of values ("sets"), or on target statistics ("statistics").
Counts travel as Arrow tables with the columns "value" and "rows". Each worker sums a share of the values.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.backends.records import BINS, MAX_LISTED_CATEGORIES
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.category_frequencies import CategoryFrequencies, count_frequencies
from spark_gbdt.errors import DataError
from spark_gbdt.features.batch_features import CategoryCounts
from spark_gbdt.features.category_table import CategoryTable, HashedValues, hashes_of
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.limits import MAX_VALUES, check_limit

MAX_FOR_SETS = 2 * MAX_LISTED_CATEGORIES  # with more values, one split cannot express every partition of them
_MAX_FOR_ONE_HOT = 3  # up to this many values, one-against-the-rest splits cover every partition
_FEW_VALUES, _MIN_ROWS_PER_VALUE = 16, 50  # set splits on many values with few rows each fit noise
_PER_COLUMN = BINS - 1
MAX_VALUES_BY_ENCODING = {"one_hot": _PER_COLUMN, "sets": 4 * _PER_COLUMN}
# Each extra column of bins costs as much as a feature, which is not worthwhile for values seen once or twice.
_MIN_ROWS_PAST_ONE_COLUMN = 3
MIN_ROWS_IN_CLEAR = 3  # a value with fewer rows may identify a person, so the model stores only its hash
_MIN_VALUES_IN_BACKGROUND = 50_000
_NO_VALUES = pa.table({"value": pa.array([], pa.int64()), "rows": pa.array([], pa.int64())})


class StoredCategories(NamedTuple):
    """A feature's table with hashes in place of its rare values, and how its codes relate to those of training."""

    table: CategoryTable
    fit_codes: np.ndarray  # for each of its codes, the training code
    codes: np.ndarray  # its code for each training code, followed by the codes for unseen values and null


@dataclass(eq=False)
class Categories:
    """The encoding and the category tables of one categorical feature, for training and for the stored model."""

    encoding: str
    table: CategoryTable  # the training table, in which every value from this fit's rows is unhashed
    is_rare: np.ndarray  # for each unhashed value, whether the model keeps only its hash
    column_codes: list[np.ndarray]  # the ascending codes in each column of bins; for "statistics" none, or spare ones
    may_combine: bool
    min_rows: int = 1  # the row count below which values were dropped from a table of statistics
    is_automatic: bool = False  # whether "auto" has chosen the encoding

    @property
    def has_spare_sets(self) -> bool:
        """Whether the feature has columns for set splits that some members of a bag use in place of statistics."""
        return self.encoding == "statistics" and bool(self.column_codes)

    def __post_init__(self) -> None:
        self._stored: StoredCategories | None = None
        self._lock = threading.Lock()

    def stored(self) -> StoredCategories:
        """Return the table as the model stores it. The first call builds it, and any other waits for that."""
        with self._lock:
            if self._stored is None:
                table, fit_codes = self.table.with_hashes_for(self.is_rare)
                codes = np.arange(len(table) + 2, dtype=np.int32)
                codes[fit_codes] = codes[:-2].copy()
                self._stored = StoredCategories(table, fit_codes, codes)
            return self._stored


def hash_in_background(categories: Iterable[Categories], threads: int) -> None:
    """Start to build the stored form of the large tables, which a fit needs only much later."""
    pool = ThreadPoolExecutor(threads, "spark-gbdt")
    for column in categories:
        if len(column.table) >= _MIN_VALUES_IN_BACKGROUND:
            pool.submit(column.stored)  # if this fails, the fit's own call raises the error
    pool.shutdown(wait=False)


def get_min_rows(settings: Settings) -> int:
    """Return the minimum row count of a kept category. An export cannot hold hashes, so its fit drops rare values."""
    return 1 if settings.exportable_to is None else MIN_ROWS_IN_CLEAR


def _choose_encoding(frequencies: CategoryFrequencies, total_rows: int, find_telling_share: Callable[[], float]) -> str:
    """Choose the encoding for "auto", from the number of categories and their mean row count."""
    if frequencies.values <= _MAX_FOR_ONE_HOT and frequencies.rows == total_rows:  # only a set split can isolate null
        return "one_hot"
    if frequencies.values <= _FEW_VALUES:
        return "sets"
    needed = _MIN_ROWS_PER_VALUE * frequencies.values
    if frequencies.values > MAX_FOR_SETS or frequencies.rows < needed:  # so the labels need not be counted
        return "statistics"
    return "sets" if frequencies.rows * find_telling_share() >= needed else "statistics"


def _take_most_frequent(counted: pa.Table, limit: int) -> pa.Table:
    """Return the `limit` most frequent values, in descending order of rows. Ties go to the lower value."""
    return counted.sort_by([("rows", "descending"), ("value", "ascending")]).slice(0, limit)


def _build_categories(
    counted: pa.Table, encoding: str, is_automatic: bool, min_rows: int, total_rows: int
) -> Categories:
    """Build a feature's table and its columns of bins. `counted` has the candidate values and their row counts."""
    may_combine = (is_automatic or encoding == "statistics") and len(counted) > 2
    if encoding == "statistics":
        return Categories(encoding, *_build_table(counted), [], may_combine, min_rows, is_automatic)
    ranked = _take_most_frequent(counted, MAX_VALUES_BY_ENCODING[encoding])
    rows = ranked["rows"].to_numpy()
    kept = ranked[: max(_PER_COLUMN, np.count_nonzero(rows >= _MIN_ROWS_PAST_ONE_COLUMN))]
    table, is_rare = _build_table(kept)
    codes = pc.index_in(kept["value"], value_set=table.values).to_numpy()
    if encoding == "one_hot" and len(codes) <= 2 and rows.sum() == total_rows:
        codes = codes[1:]  # the more frequent value needs no column, since it is all the other rows
    width = 1 if encoding == "one_hot" else _PER_COLUMN
    column_codes = [np.sort(codes[first : first + width]) for first in range(0, len(codes), width)]
    return Categories(encoding, table, is_rare, column_codes, may_combine, is_automatic=is_automatic)


def _build_table(counted: pa.Table) -> tuple[CategoryTable, np.ndarray]:
    """Return the table of the sorted values, and a mask of those that are rare enough to be hashed."""
    values, is_rare = counted["value"].combine_chunks(), counted["rows"].to_numpy() < MIN_ROWS_IN_CLEAR
    if _are_ascending(counted["value"]):
        return CategoryTable(values), is_rare
    order = values.to_numpy().argsort() if values.type == pa.int64() else pc.array_sort_indices(values).to_numpy()
    return CategoryTable(values.take(order)), is_rare[order]


def merge_categories(known: CategoryTable, new: Categories, name: str, may_hash: bool) -> Categories:
    """Add the values of the initial model's table, `known`, to this fit's categories, `new`.

    A value stays hashed until it occurs often enough in the rows of one fit. The values of an unscreened table count as
    rare, unless the model is to be exported and so may not have hashes.
    """
    if not len(known):
        return new
    if len(new.table) and known.is_text != new.table.is_text:
        raise DataError(f"The model's categories of {name!r} are {'strings' if known.is_text else 'integers'}.")
    new_values = new.table.values if len(new.table) else known.values[:0]
    is_in_rows = np.zeros(len(known.hashed) + 1, bool)
    if known.hashed:
        is_in_rows[known.hashed.find(new_values)] = True
    hashed = HashedValues(known.hashed.salt, known.hashed.hashes[~is_in_rows[:-1]])
    values = pa.concat_arrays([known.values, new_values]).unique().sort()
    table = CategoryTable(values, hashed, known.is_screened or may_hash)
    check_limit(f"With the model's, {name!r} would have {{}} values", len(table), MAX_VALUES, "Lower max_categories.")
    codes = table.look_up(pa.chunked_array([new_values])).astype(np.int32)
    known_codes = table.look_up(pa.chunked_array([known.values])).astype(np.int32)
    is_rare = np.full(len(values), may_hash)
    is_rare[codes[~new.is_rare]] = False
    is_rare[known_codes] &= not known.is_screened
    return replace(new, table=table, is_rare=is_rare, column_codes=[codes[column] for column in new.column_codes])


def agree_on_categories(
    counted: Iterable[CategoryCounts],
    requested: Mapping[int, str],
    max_categories: int,
    min_rows: int,
    total_rows: int,
    threads: int,
    collective: Collective,
    find_telling_share: Callable[[], float] = lambda: 1.0,
) -> dict[int, Categories]:
    """Sum the category counts over all workers, and return each feature's encoding and kept values.

    `requested` has an encoding, or "auto", for each categorical feature. Values with fewer than `min_rows` rows are
    dropped. `find_telling_share` returns how much a row is worth, which is less than 1 if a class is rare.
    """
    parts: dict[int, list[pa.Table]] = {feature: [] for feature in sorted(requested)}
    for feature, values, rows in counted:
        parts[feature].append(pa.table({"value": values, "rows": rows}))
    features = list(parts)
    is_automatic = [requested[feature] == "auto" for feature in features]
    with ThreadPoolExecutor(threads) as pool:
        totals = list(pool.map(lambda feature: _sum_counts(parts.pop(feature)), features))
        if collective.size > 1:
            by_owner = zip(*pool.map(_split_by_owner, totals, repeat(collective.size)), strict=True)
            received = collective.all_to_all([_serialize(tables) for tables in by_owner])
            totals = list(pool.map(_sum_counts, _deserialize_by_feature(received)))
        frequency_tables = count_frequencies([table["rows"].to_numpy() for table in totals], collective)
        encodings = [
            _choose_encoding(frequencies, total_rows, find_telling_share)
            if requested[feature] == "auto"
            else requested[feature]
            for feature, frequencies in zip(features, frequency_tables, strict=True)
        ]
        limits = [
            max(min_rows, frequencies.min_rows(max_categories)) if encoding == "statistics" else min_rows
            for encoding, frequencies in zip(encodings, frequency_tables, strict=True)
        ]
        kept = list(pool.map(_drop_rare_values, totals, encodings, limits))
        if collective.size > 1:
            kept = list(map(_concat_kept, _deserialize_by_feature(collective.all_gather(_serialize(kept)))))
        found = pool.map(_build_categories, kept, encodings, is_automatic, limits, repeat(total_rows))
        return dict(zip(features, found, strict=True))


def _drop_rare_values(totals: pa.Table, encoding: str, min_rows: int) -> pa.Table:
    """Drop the values that are too rare, or beyond the number that the encoding can hold."""
    frequent = totals.filter(pc.greater_equal(totals["rows"], min_rows)) if min_rows > 1 else totals
    return frequent if encoding == "statistics" else _take_most_frequent(frequent, MAX_VALUES_BY_ENCODING[encoding])


def _concat_kept(shares: Sequence[pa.Table]) -> pa.Table:
    """Concatenate the workers' kept values. A string column keeps its type even if empty, as with a single worker."""
    return pa.concat_tables([share for share in shares if not share.equals(_NO_VALUES)] or [_NO_VALUES])


def _sum_counts(parts: Sequence[pa.Table]) -> pa.Table:
    """Add up the rows of each value. Empty tables are left out, since they may have the wrong value type."""
    of_strings = [part for part in parts if part["value"].type != pa.int64()]  # so that they stay strings if all null
    counts = pa.concat_tables([part for part in parts if part.num_rows] or of_strings or [_NO_VALUES])
    if _are_ascending(counts["value"]):  # as from a GPU, which has counted all batches at once
        return counts
    numbered = counts["value"].combine_chunks().dictionary_encode()  # `group_by` takes 7 times as long on large strings
    rows = np.zeros(len(numbered.dictionary), np.int64)
    np.add.at(rows, numbered.indices.to_numpy(), counts["rows"].to_numpy())
    return pa.table({"value": numbered.dictionary, "rows": rows})


def _are_ascending(values: pa.ChunkedArray) -> bool:
    """Return whether these are distinct integers in ascending order."""
    if values.type != pa.int64():
        return False
    integers = values.to_numpy()
    return bool((integers[:-1] < integers[1:]).all())


def _split_by_owner(totals: pa.Table, workers: int) -> list[pa.Table]:
    """Split the counts into one table for each worker, by the hash of the value."""
    owners = hashes_of(totals["value"].combine_chunks()) % np.uint64(workers)
    order = owners.argsort()
    return [totals.take(indices) for indices in np.split(order, owners[order].searchsorted(np.arange(1, workers)))]


def _serialize(tables: Iterable[pa.Table]) -> bytes:
    sink = pa.BufferOutputStream()
    for table in tables:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    return bytes(sink.getvalue())


def _deserialize_by_feature(payloads: Sequence[bytes]) -> Iterable[tuple[pa.Table, ...]]:
    """Deserialize payloads that each hold one table for each feature, and group the tables by feature."""

    def tables(source: pa.BufferReader) -> Iterable[pa.Table]:
        while source.tell() < source.size():
            yield pa.ipc.open_stream(source).read_all()

    return zip(*(tables(pa.BufferReader(payload)) for payload in payloads), strict=True)
