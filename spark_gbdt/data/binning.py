"""Lays the features out as columns of one-byte bins, and bins a worker's rows into blocks."""

import numpy as np

from spark_gbdt.backend import Backend
from spark_gbdt.data.categories import CATEGORIES_PER_COLUMN
from spark_gbdt.data.dataset import Dataset
from spark_gbdt.records import BINS
from spark_gbdt.state import BinLayout, BinnedRows

BLOCK_ROWS = 2**30  # kernels number a block's rows with an int32


def lay_out(dataset: Dataset, cuts: dict[int, np.ndarray]) -> BinLayout:
    """A numeric feature takes one column. A categorical one takes a column for each 255 values, commonest first."""
    columns = []
    for feature in range(len(dataset.schema.feature_names)):
        if feature in cuts:
            # The first edge lies below every value, so that bin 0 is left for missing ones.
            columns.append((feature, False, np.concatenate([[-np.inf], cuts[feature]])))
            continue
        codes = dataset.commonest_codes[feature]
        for first in range(0, max(len(codes), 1), CATEGORIES_PER_COLUMN):
            columns.append((feature, True, np.sort(codes[first : first + CATEGORIES_PER_COLUMN])))

    edges = np.full((len(columns), BINS), np.nan, np.float32)
    for column, (_, _, values) in enumerate(columns):
        edges[column, : len(values)] = values
    bin_counts = np.array([len(values) + 1 for _, _, values in columns], np.int32)
    # Even offsets start every column on a 32-byte boundary.
    offsets = np.concatenate([[0], np.cumsum(bin_counts + bin_counts % 2)])
    is_categorical = np.array([categorical for _, categorical, _ in columns], np.uint8)
    return BinLayout(
        features=np.array([feature for feature, _, _ in columns], np.int32),
        is_categorical=is_categorical,
        categorical_columns=np.flatnonzero(is_categorical).astype(np.int32),
        edges=edges,
        bin_counts=bin_counts,
        bin_offsets=offsets[:-1].astype(np.int32),
        total_bins=int(offsets[-1]),
    )


def bin_dataset(dataset: Dataset, layout: BinLayout, backend: Backend) -> list[BinnedRows]:
    """Takes the runs out of `dataset`, so that only bins stay in memory. `layout` is on the back end's device."""
    blocks: list[BinnedRows] = []
    unplaced, filled = sum(len(run.labels) for run in dataset.runs), 0
    while dataset.runs:
        run, first = dataset.runs.pop(), 0
        while first < len(run.labels):
            if not blocks or filled == blocks[-1].rows:
                blocks.append(_empty_block(min(unplaced, BLOCK_ROWS), run.weights is not None, layout, backend))
                filled = 0
            block = blocks[-1]
            count = min(len(run.labels) - first, block.rows - filled)
            source, target = slice(first, first + count), slice(filled, filled + count)
            backend.bin_rows(run.matrix[source], layout, block, filled)
            block.labels[target] = run.labels[source]
            if block.weights is not None and run.weights is not None:
                block.weights[target] = run.weights[source]
            first, filled, unplaced = first + count, filled + count, unplaced - count
    return blocks


def _empty_block(rows: int, weighted: bool, layout: BinLayout, backend: Backend) -> BinnedRows:
    xp = backend.xp
    return BinnedRows(
        by_row=xp.zeros((layout.groups, rows, layout.group_width), np.uint8),
        by_column=xp.empty((layout.columns, rows), np.uint8),
        labels=xp.empty(rows, np.float32),
        weights=xp.empty(rows, np.float32) if weighted else None,
    )
