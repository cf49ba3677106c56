"""Notices groups of near rows that share their label's noise, in any class, where no column names them.

Repeated measurements and jittered copies form such groups. The distance from a row to its neighbours then jumps where
its group ends, and so does the difference of their labels. Among independent rows both grow smoothly.

Distances are between ranks. Those are small integers, so float32 holds every sum of their products exactly, and the
product of two matrices is the same on all machines.
"""

from collections.abc import Iterable, Mapping
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import numpy as np

from spark_gbdt.statistics.copies.interpolation import decode
from spark_gbdt.statistics.copies.near_copies import MIN_CHANGED_SHARE
from spark_gbdt.statistics.copies.pairs import hash_columns
from spark_gbdt.statistics.copies.sample import Sample
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import add_in_order

_RANKS = 1024  # with a sample's twelve varied features, no sum then reaches 2^24
_MAX_ROWS, _PROBED_ROWS, _MAX_NEIGHBOURS = 2**15, 256, 1024
_MAX_CUTS = 48  # that are tried for a region
_MIN_JUMP = 1.5  # of the distance, as a multiple of its growth further out
_MAX_NOISE = 0.5  # the squared difference of the labels within groups, as a share of that between neighbouring groups
_MIN_GROUPS_PER_CLASS = 32  # a class of fewer consists of a few kinds, which a model has to learn
_ENOUGH_GROUPS = 2048


class Cut(NamedTuple):
    """Keeps the rows in which a feature is below a limit, or else all others."""

    feature: int
    limit: np.float32
    keeps_lower: bool


def choose_region(sample: Sample) -> tuple[list[Cut], float]:
    """Return the cuts around a region of the varied features, and the share of its rows that the search can take.

    A random sample of a large table would separate each row from its group, whereas a region keeps most groups whole.
    Each cut keeps the half in which the labels vary more, so that a rare class is not left out.
    """
    rows, cuts = np.arange(sample.rows), []
    for feature in islice(cycle(sample.varied), _MAX_CUTS):
        if len(rows) <= max(_MAX_ROWS * sample.share, 1):
            break
        values = decode(sample.columns[feature][rows])
        # A GPU takes subnormal numbers for 0, so that 0 would divide them differently.
        limit = np.float32(np.sort(values)[len(rows) // 2] or -np.finfo(np.float32).tiny)
        lower, upper = rows[values < limit], rows[values >= limit]
        if 4 * len(lower) >= len(rows):
            keeps_lower = _measure_variance(sample.outcomes[:, lower]) > _measure_variance(sample.outcomes[:, upper])
            cuts.append(Cut(feature, limit, keeps_lower))
            rows = lower if keeps_lower else upper
    return cuts, min(1.0, _MAX_ROWS * sample.share / len(rows))


def has_hidden_groups(sample: Sample, region: Sample, classes: int) -> bool:
    """Tell whether the rows of a sample's `region` show groups, and the sample has many of them."""
    places = np.arange(1, _RANKS) * sample.rows // _RANKS
    edges = {feature: np.sort(column)[places] for feature, column in sample.varied.items()}
    if (squared_radius := _find_squared_radius(region, edges)) is None:
        return False
    points = _rank((column[:_MAX_ROWS] for column in sample.varied.values()), edges)
    return _has_groups(min(_MIN_GROUPS_PER_CLASS * max(classes, 2), _ENOUGH_GROUPS), points, squared_radius)


def _find_squared_radius(region: Sample, edges: Mapping[int, np.ndarray]) -> float | None:
    """Return a squared distance between those within groups and those between them, or None if there are no groups."""
    columns = np.stack([region.columns[feature] for feature in edges])
    distinct = np.sort(np.unique(hash_columns(columns), return_index=True)[1])
    if len(distinct) < _PROBED_ROWS:
        return None
    columns, outcomes = columns[:, distinct], region.outcomes[:, distinct]
    neighbours, squares = _list_neighbours(_rank(columns, edges), min(_MAX_NEIGHBOURS, len(distinct) // 4))
    if (columns[:, :_PROBED_ROWS] != columns[:, neighbours[:, 0]]).mean() <= MIN_CHANGED_SHARE:
        return None
    jump, size = _find_jump(squares)
    within, between = (
        int(((outcomes[:, :_PROBED_ROWS, np.newaxis] - outcomes[:, rows]) ** 2).sum()) / rows.size
        for rows in (neighbours[:, :1], neighbours[:, 2 * size - 1 : 4 * size])
    )
    if jump < _MIN_JUMP or within >= _MAX_NOISE * between:
        return None
    near, far = np.sort(squares[:, [0, 4 * size - 1]], axis=0)[_PROBED_ROWS // 2]
    return float(np.sqrt(near * far))


def _find_jump(squares: np.ndarray) -> tuple[float, int]:
    """Return the largest jump of the distance from the k-th neighbour to the 2k-th, and its k.

    Among independent rows in d dimensions, its logarithm grows on average by (1/k + ... + 1/(2k - 1)) / d. Real rows
    fill fewer dimensions than they have features, so each step is compared with those further out.
    """
    sizes = [2**power for power in range(squares.shape[1].bit_length())]
    logarithms = [add_in_order(exact_math.log(squares[:, size - 1])) for size in sizes]
    steps = [
        (after - before) / add_in_order(1 / np.arange(size, 2 * size))
        for size, (before, after) in zip(sizes, pairwise(logarithms), strict=False)
    ]
    jumps = [step / (min(steps[index + 1 :]) or np.inf) for index, step in enumerate(steps[:-1])]
    return max(zip(jumps, sizes, strict=False))


def _list_neighbours(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest other rows of each probed row, and their squared distances, both as (probed rows, count).

    Of two that are as near, the earlier comes first. A distance is at least 1, since ranks tell no less apart.
    """
    neighbours, found = [], []
    for row, squares in enumerate(_measure_squares(points[:_PROBED_ROWS], points)):
        squares[row] = np.inf
        near = np.flatnonzero(squares <= np.partition(squares, count - 1)[count - 1])
        neighbours.append(near[squares[near].argsort(kind="stable")[:count]])
        found.append(squares[neighbours[-1]])
    return np.stack(neighbours), np.stack(found).clip(1).astype(np.float64)


def _has_groups(wanted: int, points: np.ndarray, squared_radius: float) -> bool:
    """Count the groups up to `wanted`. One forms around each row in none yet, unless most rows near it are in one."""
    is_grouped, lengths = np.zeros(len(points), bool), (points**2).sum(axis=1)

    def mark_near(centre: np.ndarray) -> np.ndarray:
        return points @ (-2 * centre) + lengths + centre @ centre <= squared_radius

    for row, point in enumerate(points):
        if wanted and not is_grouped[row]:
            near = np.flatnonzero(mark_near(point))
            if 2 * np.count_nonzero(is_grouped[near]) < len(near):
                is_grouped |= mark_near(points[near].astype(np.int64).mean(axis=0).round().astype(np.float32))
                wanted -= 1
    return not wanted


def _measure_squares(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the squared distances, as (points, others)."""
    return points @ (-2 * others.T) + (others**2).sum(axis=1) + (points**2).sum(axis=1, keepdims=True)


def _rank(columns: Iterable[np.ndarray], edges: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the ranks around 0, as float32 (rows, features)."""
    ranks = [item.searchsorted(column) - _RANKS // 2 for item, column in zip(edges.values(), columns, strict=True)]
    return np.column_stack(ranks).astype(np.float32)


def _measure_variance(outcomes: np.ndarray) -> float:
    """Return the total variance of integer outcomes, which are (outcomes, rows)."""
    rows = outcomes.shape[1]
    return sum(rows * int((ranks**2).sum()) - int(ranks.sum()) ** 2 for ranks in outcomes) / rows**2
