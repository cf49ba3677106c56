"""Lets an encoder work on the values of an `IndexedValues` column instead of on its rows.

`rows` has the number of rows of each value. Values in no row are skipped, since they may be of any kind, even invalid.
"""

import numpy as np
import pyarrow as pa

from spark_gbdt.features.encoders.base import Encoder
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.text_values import check_text


def count_values(encoder: Encoder, values: pa.Array, rows: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Return the categories that the values stand for, without null, and their numbers of rows."""
    name, used = encoder.column.name, np.flatnonzero(rows)
    (column,) = encoder.read_slots(encoder.convert(pa.chunked_array([values.take(used)])), [0])
    categories = columns.read_categories(name, column).combine_chunks()
    is_present = categories.is_valid().to_numpy(zero_copy_only=False)
    return check_text(name, categories.drop_null()), rows[used[is_present]]


def encode_values(encoder: Encoder, values: pa.Array, rows: np.ndarray) -> np.ndarray:
    """Return the float32 feature of each value, which is NaN for one that is in no row."""
    used, features = np.flatnonzero(rows), np.full(len(values), np.nan, np.float32)
    encoded = np.empty((len(used), 1), np.float32)
    encoder.encode_table(encoder.convert(pa.chunked_array([values.take(used)])), encoded)
    features[used] = encoded[:, 0]
    return features
