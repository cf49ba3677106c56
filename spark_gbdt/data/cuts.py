"""From a feature's sketch to the cuts between its bins."""

import heapq
from typing import NamedTuple

import numpy as np


class Cells(NamedTuple):
    """Disjoint ranges of a feature's values in ascending order, none of them empty. All are int64."""

    lows: np.ndarray  # the key of the least value in each
    highs: np.ndarray  # the key of the greatest
    weights: np.ndarray


def choose_cuts(cells: Cells, max_bins: int) -> np.ndarray:
    """At most `max_bins - 1` ascending float32 values. A value below a cut belongs to a bin before it."""
    few = len(cells.weights) <= max_bins
    starts = np.arange(1, len(cells.weights)) if few else _bin_starts(cells, max_bins)
    return _between(_values(cells.highs[starts - 1]), _values(cells.lows[starts]))


def heavy_cells(cells: Cells, max_bins: int) -> np.ndarray:
    """Which cells are single values that get a bin of their own.

    Heaviest first, a value does if it weighs as much as a mean bin of those that remain, and if every stretch of
    lighter values can then still have a bin.
    """
    count = len(cells.weights)
    heavy = np.zeros(count, bool)
    if count <= max_bins:
        return heavy
    candidates = np.where(cells.lows == cells.highs, cells.weights, 0)
    light_weight, light_bins, stretches = int(cells.weights.sum()), max_bins, 1
    while True:
        cell = int(candidates.argmax())
        weight = int(candidates[cell])
        if weight * light_bins < light_weight:
            return heavy
        candidates[cell] = 0
        light_neighbours = sum(0 <= beside < count and not heavy[beside] for beside in (cell - 1, cell + 1))
        if stretches + light_neighbours <= light_bins:
            heavy[cell] = True
            light_weight, light_bins, stretches = (
                light_weight - weight,
                light_bins - 1,
                stretches + light_neighbours - 1,
            )


def _bin_starts(cells: Cells, max_bins: int) -> np.ndarray:
    """The first cell of every bin but the first. Each stretch between heavy values is cut at its own quantiles."""
    count = len(cells.weights)
    heavy = np.flatnonzero(heavy_cells(cells, max_bins))
    before = np.concatenate([[0], np.cumsum(cells.weights)])
    stretches = [(begin, end) for begin, end in zip([0, *(heavy + 1)], [*heavy, count], strict=True) if begin < end]
    weights = [int(before[end] - before[begin]) for begin, end in stretches]
    starts = [heavy, heavy + 1]
    for (begin, end), weight, bins in zip(stretches, weights, _share(weights, max_bins - len(heavy)), strict=True):
        passed = (before[begin : end + 1] - before[begin]).astype(np.float64)
        quantiles = np.arange(1, bins) * float(weight) / bins
        above = np.searchsorted(passed, quantiles)
        starts.append(begin + above - (quantiles - passed[above - 1] < passed[above] - quantiles))
    distinct = np.unique(np.concatenate(starts))
    return distinct[(distinct > 0) & (distinct < count)]


def _share(weights: list[int], bins: int) -> list[int]:
    """One bin for each stretch, and each further one to the stretch whose bins are heaviest."""
    if len(weights) == 1:
        return [bins]
    shares = [1] * len(weights)
    queue = sorted((-float(weight), stretch) for stretch, weight in enumerate(weights))
    for _ in range(bins - len(weights)):
        stretch = queue[0][1]
        shares[stretch] += 1
        heapq.heapreplace(queue, (-float(weights[stretch]) / shares[stretch], stretch))
    return shares


def _values(keys: np.ndarray) -> np.ndarray:
    return np.where(keys >= 2**31, keys - 2**31, 2**32 - 1 - keys).astype(np.uint32).view(np.float32)


def _between(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """The midpoints, or `above` where there is no midpoint that is finite, above `below` and not subnormal."""
    with np.errstate(invalid="ignore", under="ignore"):
        middle = ((below.astype(np.float64) + above) / 2).astype(np.float32)
    middle[np.abs(middle) < np.finfo(np.float32).tiny] = 0
    return np.where(middle > below, middle, above)
