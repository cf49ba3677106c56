"""The CPU's histograms of dense columns, at the limits of the tiles whose sums fit 32 bits."""

import numpy as np
import pytest

from spark_gbdt.backends import records
from spark_gbdt.backends.cpu.tree import histograms

ROWS = 7000
LARGEST = 2**31 - 1
# Each gives gradients and Hessians. 2,048 rows of 2^20 are the first whose sum does not fit an int32.
VALUES = {
    "usual": lambda random: (random.normal(0, 2**20, ROWS), random.uniform(0, 2**20, ROWS)),
    "just fitting": lambda _: (2**20 - 1, 2**21 - 1),
    "just fitting, negative": lambda _: (1 - 2**20, 0),
    "gradients just too large": lambda _: (2**20, 1),
    "gradients just too small": lambda _: (-(2**20) - 1, 1),
    "Hessians just too large": lambda _: (-1, 2**21),
    "cancelling": lambda _: (np.resize([2**21, -(2**21)], ROWS), 1),
    "outliers": lambda random: np.where(random.random((2, ROWS)) < 0.001, [[-LARGEST], [LARGEST]], 2**19),
    "largest": lambda _: (LARGEST, LARGEST),
}


def build_root(bins, pairs, order, columns):
    """Return the gradient, Hessian and count sums of the rows in `order`, for `columns` columns of 256 bins."""
    tree, nodes = np.zeros(1, records.TREE), np.zeros(1, records.NODE)
    tree["batch_size"] = tree["members"] = 1
    ranges, work = np.array([[0, len(order)]], np.int32), np.zeros(2, np.int64)
    histograms.plan(tree, nodes, 0, ranges, work)
    offsets = (-(-np.arange(4 * columns + 1) // 4) * 256).astype(np.int32)
    pool = np.full((1, 2, 256 * columns, 2), 77)
    spares = (np.empty((1, 2, 0, 2), np.int64), np.empty((1, 3), np.int64), np.empty((1, 2, 0, 2), np.int64))
    histograms.build(bins, work, pairs, order, ranges, tree, nodes, 0, 0, True, True, offsets, None, pool, *spares)
    return pool[0, 0, :, 0], pool[0, 0, :, 1], pool[0, 1, :, 0]


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("columns", [1, 7, 16, 31, 50])
def test_sums_are_exact(name, columns):
    random, width = np.random.default_rng(0), 16 if columns <= 16 else 32
    by_column = random.integers(0, 256, (-(-columns // width) * width, ROWS), np.uint8)
    by_column[::3] = 255  # one bin gets every row
    by_column[1] = np.arange(ROWS) % 2  # and here each sign of the cancelling gradients has its own
    bins = np.ascontiguousarray(by_column.reshape(-1, width, ROWS).transpose(0, 2, 1))
    pairs = np.empty((ROWS, 2), np.int32)
    pairs[:, 0], pairs[:, 1] = VALUES[name](random)
    for order in np.arange(ROWS), random.permutation(ROWS)[:2500], np.arange(511):
        indexes = (by_column[:columns, order] + 256 * np.arange(columns)[:, None]).ravel()
        amounts = (*pairs[order].T, np.ones(len(order)))
        expected = [np.bincount(indexes, np.tile(each, columns), 256 * columns) for each in amounts]
        assert np.array_equal(build_root(bins, pairs, order.astype(np.int32), columns), expected)
