"""Reads a column of numbers or dates that are stored as text. A value that is neither raises an error."""

import reprlib
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.values.numbers_and_dates import (
    MARKERS,
    SHAPES,
    WITH_ZONE,
    matches,
    to_mask,
    to_numbers,
    to_times,
    undecorate,
)
from spark_gbdt.features.values.time_zones import to_instants, to_wall_clock

# The values of `InputColumn.text`. Numbers are named by their decimal mark, and dates by their first part.
MARKS = {"point": ".", "comma": ","}
DATE_ORDERS = ("year first", "day first", "month first")
PLAIN_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NOT_A_NUMBER = r"[-+]?(?i:nan)(?:\(\w*\))?"  # the spellings that Arrow's parser takes, as C's does


def trim_texts(texts: pa.Array) -> pa.Array:
    """Remove the padding of each text, and turn empty texts and the markers of missing values into null."""
    trimmed = pc.utf8_trim_whitespace(texts.cast(pa.string()))
    is_missing = pc.is_in(trimmed, pa.array(["", *MARKERS]))
    return pc.if_else(is_missing, pa.nulls(len(texts), pa.string()), trimmed)


def parse_numbers(name: str, column: pa.ChunkedArray, mark: str | None = None) -> pa.ChunkedArray:
    """Return the numbers as float64, or as int64 if they are whole and float64 would round some.

    `mark` is a key of `MARKS`, or None to take only plain numbers such as -1.5.
    """
    if mark != "comma":
        with suppress(pa.ArrowInvalid):  # Arrow's parser is many times faster, if every value is plain
            if not _has_large(numbers := column.cast(pa.float64())):
                return numbers
    texts, indices = _find_distinct(name, column)
    texts = pc.if_else(matches(texts, _NOT_A_NUMBER), pa.nulls(len(texts), pa.string()), texts)
    plain = undecorate(texts) if mark else texts
    pattern = f"[-+]?(?:{SHAPES[mark][0]}|(?i:inf|infinity))" if mark else PLAIN_NUMBER
    _refuse(name, texts, ~matches(plain, pattern), "numbers" + " with a decimal comma" * (mark == "comma"))
    numbers = to_numbers(plain, MARKS[mark or "point"])
    if _has_large(numbers):
        with suppress(pa.ArrowInvalid):
            numbers = plain.cast(pa.int64())
    return pa.chunked_array([numbers.take(indices)])


def _has_large(numbers: pa.Array | pa.ChunkedArray) -> bool:
    return (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53


def parse_dates(name: str, column: pa.ChunkedArray, order: str | None) -> pa.ChunkedArray:
    """Return the dates. They may have a time of day if it is midnight, as JSON writers often add it."""
    texts, indices = _find_distinct(name, column)
    times = _parse_distinct_times(name, texts, order, "dates")
    dates = times.cast(pa.date32())
    _refuse(name, texts, to_mask(pc.not_equal(times, dates.cast(times.type))), "dates without a time of day")
    return pa.chunked_array([dates.take(indices)])


def parse_timestamps(name: str, column: pa.ChunkedArray, order: str | None, zone: str, clock: str) -> pa.ChunkedArray:
    """Return the timestamps, all as instants or all as wall-clock times in `zone`, as `clock` says."""
    texts, indices = _find_distinct(name, column)
    times = pa.chunked_array([_parse_distinct_times(name, texts, order, "timestamps")])
    if zone != "UTC":
        is_as_wanted = pc.equal(pc.match_substring_regex(texts, WITH_ZONE), clock == "instant")
        converted = (to_instants if clock == "instant" else to_wall_clock)(times, zone)
        times = pc.if_else(is_as_wanted, times, converted.cast(times.type))
    return times.cast(pa.timestamp("us", "UTC" if clock == "instant" else None)).take(indices)


def _parse_distinct_times(name: str, texts: pa.Array, order: str | None, noun: str) -> pa.Array:
    """Parse the texts. Unless `order` says whether the day or the month is first, 01/02/2024 is refused."""
    by_day, by_month = to_times(texts)
    if order in ("day first", "month first"):
        times = by_day if order == "day first" else by_month
        _refuse(name, texts, to_mask(times.is_null()), f"{noun} with the {order}")
        return times
    times = pc.coalesce(by_day, by_month)
    is_wrong = to_mask(times.is_null()) | to_mask(pc.not_equal(by_day, by_month))
    _refuse(name, texts, is_wrong, f"{noun} such as 2024-01-31" + "T17:30:00" * (noun == "timestamps"))
    return times


def _find_distinct(name: str, column: pa.ChunkedArray) -> tuple[pa.Array, pa.Array]:
    """Return the trimmed distinct texts, with null for those that mean missing, and each row's index among them."""
    encoded = column.combine_chunks().dictionary_encode()
    return trim_texts(check_text(name, encoded.dictionary)), encoded.indices


def check_text(name: str, distinct: pa.Array) -> pa.Array:
    """Return `distinct`, or raise DataError if it is not valid UTF-8.

    Spark lets a string hold any bytes, but a model's tables must be text.
    """
    try:
        distinct.validate(full=True)
    except pa.ArrowInvalid:
        raise DataError(f"Column {name!r} holds a string that is not valid UTF-8. Decode or clean it first.") from None
    return distinct


def _refuse(name: str, texts: pa.Array, is_wrong: np.ndarray, noun: str) -> None:
    if len(wrong := texts.filter(is_wrong).drop_null()):
        raise DataError(f"Column {name!r} must hold {noun}, but has the string {reprlib.repr(wrong[0].as_py())}.")
