"""Finds a point's neighbours, and the straight lines that it shares with two or more of them. There is no CUDA twin."""

import numpy as np
from numpy import ndarray

from spark_gbdt.backends.cpu.runtime.kernel import kernel

_NEIGHBOURS = 64
_ROUNDING = 2.0**-23  # the relative spacing of float32 values
# The odds against chance that it takes for a point's best line, and for all its other lines together.
_MIN_ODDS, _MIN_FURTHER_ODDS, _MAX_ODDS = 4.0, 2.0**6, 2.0**100


def count_lines(points: ndarray, exact: int, tried: ndarray) -> ndarray:
    """Return for each `tried` point whether it is on 0, 1, or 2 and more lines. `points` is float64 (features, points).

    All features decide which points are neighbours, but only the first `exact` ones whether they are on a line.
    """
    counts, size = np.zeros(len(tried), np.int64), min(_NEIGHBOURS, points.shape[1])
    distances, nearest, offsets = np.empty(points.shape[1]), np.empty(size, np.int64), np.empty((size, exact))
    for index, point in enumerate(tried.tolist()):
        find_nearest(points, point, distances, nearest)
        counts[index] = count_directions(points[:exact], point, nearest, offsets, distances)
    return counts


def list_neighbours(points: ndarray, tried: ndarray, count: int) -> ndarray:
    """Return the `count` nearest of each `tried` point, in order, as (tried, count). The first is usually itself."""
    distances, nearest = np.empty(points.shape[1]), np.empty((len(tried), count), np.int64)
    for point, found in zip(tried.tolist(), nearest, strict=True):
        find_nearest(points, point, distances, found)
    return nearest


@kernel
def find_nearest(points: ndarray, point: int, distances: ndarray, nearest: ndarray) -> None:
    """Fill `nearest` with the points that are nearest to `point`, in order. Of two as near, the earlier comes first."""
    for other in range(len(distances)):
        distances[other] = 0.0
    for feature in range(len(points)):
        centre = points[feature, point]
        for other in range(len(distances)):
            difference = points[feature, other] - centre
            distances[other] += difference * difference
    last, limit = len(nearest) - 1, np.inf
    for other in range(len(distances)):
        if distances[other] < limit:
            place = min(other, last)
            while place > 0 and distances[nearest[place - 1]] > distances[other]:
                nearest[place] = nearest[place - 1]
                place -= 1
            nearest[place] = other
            if other >= last:
                limit = distances[nearest[last]]


@kernel
def count_directions(points: ndarray, point: int, nearest: ndarray, offsets: ndarray, squares: ndarray) -> int:
    """Count up to 2 directions from `point` in which two or more of the `nearest` lie, within the rounding of float32.

    `offsets` and `squares` are work space. A square of 0 marks a neighbour that is already on a line.
    """
    for near in range(len(nearest)):
        squares[near] = 0.0
    for feature in range(len(points)):
        largest = 1e-30
        for near in range(len(nearest)):
            largest = max(largest, abs(points[feature, nearest[near]]))
        for near in range(len(nearest)):
            offset = (points[feature, nearest[near]] - points[feature, point]) / (_ROUNDING * largest)
            offsets[near, feature] = offset
            squares[near] += offset * offset
    equal = 0
    for near in range(len(nearest)):
        equal += squares[near] == 0
    if equal > 1:  # of points that coincide, none can be told to be the end of a line
        return 0
    best, further = 1.0, 1.0
    for far in range(len(nearest) - 1, 0, -1):
        odds = 2 / _NEIGHBOURS
        for near in range(far if squares[far] > 0 else 0):
            product = 0.0
            for feature in range(len(points)):
                product += offsets[near, feature] * offsets[far, feature]
            if squares[near] > 0 and squares[near] - product * product / squares[far] <= len(points):
                # A point could have missed the line in every feature but one, by its distance from the nearer end.
                squares[near], room, longest = 0.0, 1.0, 1.0
                for feature in range(len(points)):
                    offset = offsets[near, feature]
                    length = max(1.0, min(abs(offset), abs(offsets[far, feature] - offset)) / 2)
                    room, longest = room * length, max(longest, length)
                odds = min(_MAX_ODDS, odds * max(1.0, room / longest / _NEIGHBOURS))
        best, further = max(best, odds), min(_MAX_ODDS, further * max(1.0, min(best, odds)))
    return 2 if further >= _MIN_FURTHER_ODDS else int(best >= _MIN_ODDS)
