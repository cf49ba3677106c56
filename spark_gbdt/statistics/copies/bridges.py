"""Recognises SMOTE-NC in a table with a single numeric feature, where neither lines nor purity can show it.

An original row's neighbours are the rows with almost its number, and those within about a standard deviation that have
its category. New rows towards the first pile up on the originals as spikes. Those towards the second are strewn thinly
between two spikes of one category, as a bridge. The tails of real clusters reach outwards as far as inwards.
"""

import math

import numpy as np

_CELLS = 64  # into which the numbers are divided by rank
_MIN_SPIKE, _MAX_BRIDGE = 3, _CELLS // 4  # in rows, and in cells
_MIN_SHARPNESS = 2  # the pairs of rows in one cell for each pair in adjacent cells, which is 1 in wide clusters
_MIN_DENSITY, _MIN_DEVIATIONS = 1.4, 4  # of the rows between spikes, compared with those beside them
# If the originals have real clusters, most neighbours are in a row's cluster. Few new rows then stray from the spikes,
# or else the spikes of the clusters are far higher than those of the other originals.
_MIN_STRAY_SHARE, _MAX_RELATIVES_PER_SPIKE = 0.055, 5


def has_bridges(numbers: np.ndarray, values: np.ndarray, relatives: float) -> bool:
    """Tell whether a class's rows were mixed from originals that have no clusters in these categorical `values`.

    `relatives` is the number of near rows that share a row's value, beyond chance.
    """
    cells = np.unique(np.sort(numbers).searchsorted(numbers) * _CELLS // len(numbers), return_inverse=True)[1]
    codes, width = np.unique(values, return_inverse=True)[1], int(cells.max()) + 1
    counts = np.bincount(codes * width + cells, minlength=(codes.max() + 1) * width).reshape(-1, width)
    padded = np.pad(counts, [(0, 0), (1, 1)])
    is_spike = (counts >= _MIN_SPIKE) & (2 * counts >= 3 * (padded[:, :-2] + padded[:, 2:]))
    if not is_spike.any() or (counts * (counts - 1)).sum() < _MIN_SHARPNESS * (counts * padded[:, 2:]).sum():
        return False
    if np.count_nonzero(counts == 1) < _MIN_STRAY_SHARE * len(numbers):
        return False
    if relatives > _MAX_RELATIVES_PER_SPIKE * np.median(counts[is_spike]):
        return False
    between, beside = _count_strewn_rows(np.where(counts < _MIN_SPIKE, counts, 0), is_spike)
    return between > max(_MIN_DENSITY * beside, beside + _MIN_DEVIATIONS * math.sqrt(between + beside / 2))


def _count_strewn_rows(counts: np.ndarray, is_spike: np.ndarray) -> tuple[int, float]:
    """Return the rows between consecutive spikes, and the mean of those in as many cells before and after them.

    Both arrays are (values, cells).
    """
    sums = np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)])
    codes, cells = np.nonzero(is_spike)
    left, right, gaps = cells[:-1], cells[1:], np.diff(cells) - 1
    is_pair = (np.diff(codes) == 0) & (gaps < _MAX_BRIDGE) & (gaps <= left) & (right + gaps < counts.shape[1])
    codes, left, right, gaps = (item[is_pair] for item in (codes[1:], left, right, gaps))
    before, between, after = (
        int((sums[codes, first + gaps] - sums[codes, first]).sum()) for first in (left - gaps, left + 1, right + 1)
    )
    return between, (before + after) / 2
