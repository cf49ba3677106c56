"""Lays the features out as columns of bins: where each lies in a histogram, and how its rows are stored."""

import numpy as np

from spark_gbdt.data.categories import CATEGORIES_PER_COLUMN
from spark_gbdt.data.dataset import Dataset
from spark_gbdt.errors import DataError
from spark_gbdt.sparse import SPARSE_SHARE, starts_of
from spark_gbdt.state import BinLayout

_MOST_COLUMNS = 2**23  # so that a column and its bin, and the bins of all columns, can be numbered in 32 bits


def lay_out(dataset: Dataset, cuts: dict[int, np.ndarray], value_counts: np.ndarray) -> BinLayout:
    """`value_counts` has each feature's rows that are not 0. One that has none cannot split, and takes no column."""
    useful = np.flatnonzero(value_counts).tolist() or [0]
    columns = [(feature, edges) for feature in useful for edges in _column_edges(dataset, cuts, feature)]
    if len(columns) >= _MOST_COLUMNS:
        raise DataError(f"The features take {len(columns):,} columns of bins. The limit is {_MOST_COLUMNS - 1:,}.")
    features = np.array([feature for feature, _ in columns], np.int32)
    is_categorical = np.isin(features, list(dataset.schema.categories))
    edge_counts = np.array([len(edges) for _, edges in columns], np.int32)
    all_edges = np.concatenate([edges for _, edges in columns]).astype(np.float32)
    edge_columns = np.repeat(np.arange(len(columns)), edge_counts)

    is_dense = (value_counts[features] >= SPARSE_SHARE * sum(dataset.rows)) | (not dataset.is_sparse)
    is_dense[value_counts[features].argmax()] = True  # a node's totals are read from the first dense column
    dense, sparse = np.flatnonzero(is_dense).astype(np.int32), np.flatnonzero(~is_dense).astype(np.int32)
    stored, bin_counts = np.concatenate([dense, sparse]), edge_counts + 1
    # Even offsets start every column on a 32-byte boundary.
    offsets = starts_of(bin_counts[stored] + bin_counts[stored] % 2)
    bin_offsets = np.empty(len(columns), np.int32)
    bin_offsets[stored] = offsets[:-1]

    edges = np.full(offsets[-1], np.nan, np.float32)
    edges[np.arange(len(all_edges)) + (bin_offsets - starts_of(edge_counts)[:-1])[edge_columns]] = all_edges
    precedes_zero = all_edges <= 0  # no code is negative, so this holds for categories too
    return BinLayout(
        features=features,
        is_categorical=is_categorical.astype(np.uint8),
        categorical_columns=np.flatnonzero(is_categorical).astype(np.int32),
        edges=edges,
        bin_counts=bin_counts,
        bin_offsets=bin_offsets,
        total_bins=int(offsets[-1]),
        places=np.where(is_dense, np.cumsum(is_dense) - 1, -1).astype(np.int32),
        dense_columns=dense,
        dense_offsets=offsets[: len(dense) + 1].astype(np.int32),
        sparse_columns=sparse,
        sparse_work=starts_of(value_counts[features[sparse]] + bin_counts[sparse]),
        zero_bins=np.bincount(edge_columns[precedes_zero], minlength=len(columns)).astype(np.uint8),
    )


def _column_edges(dataset: Dataset, cuts: dict[int, np.ndarray], feature: int) -> list[np.ndarray]:
    """A numeric feature takes one column. A categorical one takes a column for each 255 values, commonest first."""
    if feature in cuts:
        # The first edge lies below every value, so that bin 0 is left for missing ones.
        return [np.concatenate([[-np.inf], cuts[feature]])]
    codes = dataset.commonest_codes[feature]
    firsts = range(0, max(len(codes), 1), CATEGORIES_PER_COLUMN)
    return [np.sort(codes[first : first + CATEGORIES_PER_COLUMN]) for first in firsts]
