"""Classifies and converts one Arrow column, which holds numbers, categories, or a fixed number of slots per row.

A slot is one element of an array or of a Spark Vector.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.values import vectors
from spark_gbdt.features.values.text_values import parse_numbers
from spark_gbdt.features.values.time_zones import TICKS_PER_SECOND
from spark_gbdt.utils.arrays import Array, namespace, to_host

_LONG_CHUNK_ROWS = 20_000
_EXACT_POWERS_OF_TEN = 22  # the largest exponent for which a double holds the power


def is_text(dtype: pa.DataType) -> bool:
    """Return whether the type is one of Arrow's string types."""
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def holds_text(dtype: pa.DataType) -> bool:
    """Return whether the type is a string type, or a dictionary of one."""
    return is_text(dtype.value_type if pa.types.is_dictionary(dtype) else dtype)


def is_all_missing(column: pa.ChunkedArray) -> bool:
    """Return whether the column has the null type, or has rows and only null or NaN in them."""
    if column.null_count == len(column):
        return len(column) > 0 or pa.types.is_null(column.type)
    is_float = column.type in (pa.float32(), pa.float64())
    return is_float and bool(pc.all(pc.is_null(column, nan_is_null=True)).as_py())


def is_number(dtype: pa.DataType) -> bool:
    """Return whether the type is read as numbers, which includes booleans and the null type."""
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
    return any(check(dtype) for check in checks)


def is_list(dtype: pa.DataType) -> bool:
    """Return whether the type is one of Arrow's list types."""
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def has_slots(dtype: pa.DataType) -> bool:
    """Return whether the type is a Spark Vector or a list of numbers."""
    return vectors.is_vector(dtype) or (is_list(dtype) and is_number(dtype.value_type))


def time_kind(dtype: pa.DataType) -> str | None:
    """Return "date" or "timestamp" for those types, even if dictionary-encoded, and otherwise None."""
    values = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return "date" if pa.types.is_date(values) else "timestamp" if pa.types.is_timestamp(values) else None


def decode(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode a dictionary column, and cast text to large_string, the one string type that all Arrow kernels take."""
    if pa.types.is_dictionary(column.type):
        values = pa.large_string() if is_text(column.type.value_type) else column.type.value_type
        return pa.chunked_array([chunk.dictionary.cast(values).take(chunk.indices) for chunk in column.chunks], values)
    return column.cast(pa.large_string()) if is_text(column.type) else column


def has_long_chunks(column: pa.ChunkedArray) -> bool:
    """Return whether a call for each chunk costs less than copying the chunks into one array."""
    return bool(len(column) > _LONG_CHUNK_ROWS * column.num_chunks)


def take_rows(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Return the rows with these ascending numbers, as `decode` would give them."""
    # Arrow first joins all chunks. That costs less than a call for each only if they are short.
    if column.type == pa.string_view() or not (pa.types.is_dictionary(column.type) or has_long_chunks(column)):
        return decode(column).take(rows)
    ends = np.cumsum([len(chunk) for chunk in column.chunks])
    parts = zip(column.chunks, np.split(rows, rows.searchsorted(ends[:-1])), ends, strict=True)
    return decode(pa.chunked_array([chunk.take(own - (end - len(chunk))) for chunk, own, end in parts], column.type))


def read_numbers(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Return the values as float64, or as float32 if they already are, with NaN for null.

    Dates become days, and timestamps seconds, since 1970. Durations become seconds. Text must be plain numbers.
    """
    column = decode(column)
    dtype = column.type
    if pa.types.is_timestamp(dtype) or pa.types.is_duration(dtype):
        per_second = TICKS_PER_SECOND[dtype.unit]
        # Split first, so that one instant rounds the same way in every unit.
        seconds, ticks = np.divmod(column.cast(pa.int64()).fill_null(0).to_numpy(), per_second)
        return np.where(column.is_null().to_numpy(), np.nan, seconds + ticks / per_second)
    if pa.types.is_date(dtype):
        column = column.cast(pa.date32()).cast(pa.int32())
    elif pa.types.is_decimal(dtype):
        if (quotients := _divide_decimals(column)) is not None:
            return quotients
        column = column.cast(pa.large_string())  # Arrow's direct cast does not round correctly; its parser does
    elif is_text(dtype):
        column = parse_numbers(name, column)
    elif not is_number(dtype):
        raise DataError(f"Column {name!r} must hold numbers, but has type {dtype}.")
    return (column if dtype == pa.float32() else column.cast(pa.float64(), safe=False)).to_numpy()


def _divide_decimals(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return decimals as the nearest doubles, or None if they have too many digits for one division to find those.

    That takes a numerator and a power of ten that are both exact as doubles.
    """
    dtype = column.type
    if dtype.bit_width != 128 or not 0 <= dtype.scale <= _EXACT_POWERS_OF_TEN or not len(column):
        return None
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    low, high = np.frombuffer(array.buffers()[1], np.int64, 2 * len(array), 16 * array.offset).reshape(-1, 2).T
    if not (-(2**53) <= low.min() <= low.max() <= 2**53 and np.array_equal(high, low >> 63)):
        return None
    quotients = low / float(10**dtype.scale)
    if array.null_count:
        quotients[array.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return quotients


def read_categories(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the exact values of a categorical column as strings or int64, with null for NaN."""
    column = decode(column)
    if is_text(column.type):
        return column
    if pa.types.is_floating(column.type):
        values = read_numbers(name, column).astype(np.float64)
        check_integers(name, values, column.type.bit_width)
        column = pa.chunked_array([pa.array(values, from_pandas=True)])
        return column.cast(pa.int64(), safe=False)
    if pa.types.is_date(column.type):
        column = column.cast(pa.date32()).cast(pa.int32())
    elif pa.types.is_timestamp(column.type):
        raise DataError(f"Column {name!r} holds timestamps, which cannot be categories. Cast it to date or string.")
    try:
        return column.cast(pa.int64(), safe=column.type != pa.uint64())  # hashed ids keep their 64 bits
    except pa.ArrowInvalid as error:
        raise DataError(f"Categorical column {name!r} must hold 64-bit integers or strings: {error}") from None


def check_integers(name: str, doubles: Array, bits: int) -> None:
    """Raise DataError unless a categorical column, which came as floats of this many bits, holds exact integers."""
    xp, digits = namespace(doubles), np.finfo(f"float{min(bits, 64)}").nmant + 1
    for value in to_host(doubles[(xp.floor(doubles) < doubles) | (xp.abs(doubles) >= 2.0**digits)][:1]).tolist():
        if not value.is_integer() or abs(value) >= 2.0**64:
            raise DataError(
                f"Categorical column {name!r} holds {value!r}, which is not a 64-bit integer. "
                "Cast the column to string, or leave it numeric."
            )
        raise DataError(
            f"Categorical column {name!r} holds {value!r} as a {bits}-bit float. From 2^{digits} on, such ids have "
            "lost digits, and several look alike. Keep them as integers or strings from the source. In pandas, the "
            "type 'Int64' keeps integers exact beside a null, and in Spark they must not pass through a Vector."
        )


def count_slots(name: str, values: pa.ChunkedArray) -> int | None:
    """Return the length that all rows of an array or Vector column share, or None if every row is null."""
    lengths = vectors.lengths(values) if vectors.is_vector(values.type) else pc.list_value_length(values)
    return check_one_length(name, set(pc.min_max(lengths).as_py().values()))


def check_one_length(name: str, lengths: set[int | None]) -> int | None:
    """Return the only length in `lengths`, ignoring None. Raise DataError if there are several."""
    known = sorted(length for length in lengths if length is not None)
    if len(known) > 1:
        raise DataError(f"Column {name!r} has rows of {known[0]} and of {known[-1]} values. All must have one length.")
    return known[0] if known else None


def flatten_slots(name: str, column: pa.ChunkedArray, width: int) -> pa.ChunkedArray:
    """Flatten a column to rows * width values in row-major order. Every slot of a null row is missing."""
    if vectors.is_vector(column.type):
        return pa.chunked_array([vectors.as_dense(name, column, width).ravel()])
    flat = pc.list_flatten(column)
    if not column.null_count:
        return flat
    absent = np.repeat(column.is_null().to_numpy(), width)
    return flat.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
