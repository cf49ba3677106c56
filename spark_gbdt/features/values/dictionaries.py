"""Reads a column as a list of values and an index for each row, so that work is done once for each value."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.features.values import columns
from spark_gbdt.utils.arrays import Array


@dataclass(frozen=True)
class IndexedValues:
    """A column whose row `i` holds `values[indices[i]]`.

    The first value is null. The others are the dictionaries of the column's chunks, one after another, so a value may
    be listed several times, and may be in no row.
    """

    values: pa.Array
    indices: Array  # int32, on the host or on a GPU
    rows: np.ndarray | None = None  # the number of rows of each value, if they have been counted


def index_values(name: str, column: pa.ChunkedArray) -> IndexedValues:
    """Return a column of single values in indexed form. One that is no dictionary is encoded as one first."""
    if not pa.types.is_dictionary(column.type):
        column = (columns.decode(column) if column.type == pa.string_view() else column).dictionary_encode()
    dtype = pa.large_string() if columns.holds_text(column.type) else column.type.value_type
    parts, indices, row, start = [pa.nulls(1, dtype)], np.empty(len(column), np.int32), 0, 1
    for _, group in groupby(filter(len, column.chunks), _identify_dictionary):
        chunks = list(group)
        own, dictionary = pa.concat_arrays([chunk.indices for chunk in chunks]), chunks[0].dictionary
        positions, target = (own.fill_null(0) if own.null_count else own).to_numpy(), indices[row : row + len(own)]
        if own.null_count < len(own) and not 0 <= positions.min() <= positions.max() < len(dictionary):
            raise DataError(f"Column {name!r} is a malformed dictionary: it has an index that no value has.")
        np.add(positions, start, out=target, dtype=np.int32, casting="unsafe")
        if own.null_count:
            target *= own.is_valid().to_numpy(zero_copy_only=False)
        parts.append(dictionary.cast(dtype))
        row, start = row + len(own), start + len(dictionary)
    return IndexedValues(pa.concat_arrays(parts), indices)


def _identify_dictionary(chunk: pa.DictionaryArray) -> tuple[int | None, ...]:
    """Return where a chunk's dictionary is in memory. Comparing the values would cost as much as reading them."""
    dictionary = chunk.dictionary
    return dictionary.offset, len(dictionary), *(buffer.address if buffer else None for buffer in dictionary.buffers())
