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
    dictionaries, indices, row, start = [], np.empty(len(column), np.int32), 0, 1
    # Each call on a chunk's rows gives up the GIL, and the threads of an upload wait long for it. So there are few.
    for _, group in groupby(filter(len, column.chunks), _identify_dictionary):
        chunks = list(group)
        own = chunks[0].indices if len(chunks) == 1 else pa.concat_arrays([chunk.indices for chunk in chunks])
        positions, target = (own.fill_null(0) if own.null_count else own).to_numpy(), indices[row : row + len(own)]
        dictionary = chunks[0].dictionary
        if own.null_count < len(own) and not _are_below(positions, len(dictionary)):
            raise DataError(f"Column {name!r} is a malformed dictionary: it has an index that no value has.")
        np.add(positions, start, out=target, dtype=np.int32, casting="unsafe")
        if own.null_count:
            target *= own.is_valid().to_numpy(zero_copy_only=False)
        dictionaries.append(dictionary)
        row, start = row + len(own), start + len(dictionary)
    values = pa.chunked_array(dictionaries, column.type.value_type).cast(dtype)
    return IndexedValues(pa.concat_arrays([pa.nulls(1, dtype), *values.chunks]), indices)


def _are_below(positions: np.ndarray, count: int) -> bool:
    """Return whether all these integers are from 0 to `count - 1`. Read as unsigned, a negative one is too large."""
    return int(positions.view(f"u{positions.itemsize}").max()) < min(count, np.iinfo(positions.dtype).max + 1)


def _identify_dictionary(chunk: pa.DictionaryArray) -> tuple[int | None, ...]:
    """Return where a chunk's dictionary is in memory. Comparing the values would cost as much as reading them."""
    dictionary = chunk.dictionary
    return dictionary.offset, len(dictionary), *(buffer.address if buffer else None for buffer in dictionary.buffers())
