"""Recognises an oversampled class by how few of its rows are isolated, which needs only one numeric feature.

A row is isolated in a categorical feature if no near row of its class has its value. Oversampling leaves few such rows
in any feature, whereas a real class has rows outside its clusters, or features that its clusters do not share.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_gbdt.statistics.copies.pairs import count_equal

_MIN_ROWS, _MAX_TRIED_ROWS = 64, 2048
_MIN_VALUES = 8  # a value that more than one in this many rows have, as null often is, is near every row
_NEAR = 8  # the radius holds at most one in this many rows, and at least one in this many controls is beyond it
# The shares of isolated rows up to which nearly all rows have relatives, most rows have, and many have.
# Doubling a class leaves about a quarter isolated, and tripling it a twentieth.
_NEARLY_ALL, _MOST, _MANY = 0.1, 0.35, 0.6
_FEW, _MAX_ISOLATED_PER_SOURCE = 0.22, 2  # the limits where other signs point to oversampling too
_MAX_IMBALANCE = 8  # a class is large if the real one has at most this many times its rows
_MAX_AGREEMENT = 0.75  # as a share of the least that real clusters have


@dataclass(frozen=True)
class Relatives:
    """The near rows of a class that share a value with one of its rows."""

    count: float
    are_exact: bool  # whether every row has equally many copies, as no real clusters do


@dataclass(frozen=True)
class _Isolation:
    """How near the rows of a class are to the rows that share their value in one feature."""

    values: np.ndarray
    share: float  # of the rows that are isolated, divided by the share that chance gives
    radius: int  # a row is isolated if the nearest is further away
    median_distance: int  # to the nearest
    pairs: np.ndarray  # the rows that are not isolated and their nearest rows, as (2, rows)
    relatives: float  # how many more near rows share a row's value than by chance


def find_relatives(
    categorical: Sequence[np.ndarray], points: np.ndarray, size: int, real_size: int
) -> Relatives | None:
    """Return the relatives of the rows of a class, or None if the class may well be real.

    `categorical` has the features with the most values first, and `points` has integer ranks as (features, rows). The
    rows are in a random order. The whole class has `size` rows, and a real class has `real_size`.

    Even relatives for nearly all rows are no proof, since every fraud may be one of several on its card. The rows must
    also have equally many copies each, or take each feature from a different relative, as those of SMOTE-NC do.
    """
    tested: list[_Isolation] = []
    for values in categorical:
        found = _measure_isolation(values, points)
        # A feature with few values tells nothing if chance gives nearer rows than the relatives are.
        if found and (not tested or found.radius >= tested[0].median_distance):
            if found.share > _MANY:
                return None
            tested.append(found)
    is_complete = any(item.share <= _NEARLY_ALL for item in tested)
    if is_complete and _has_exact_counts(tested[0]):
        return Relatives(tested[0].relatives, are_exact=True)
    # A ring of fraudsters may use several cards and several shops, so two features need further evidence.
    is_enough = len(tested) > 2 or (len(tested) == 2 and is_complete and size * _MAX_IMBALANCE >= real_size)
    return Relatives(tested[0].relatives, are_exact=False) if is_enough and _are_borrowed(*tested[:2]) else None


def count_relatives_of_all(values: np.ndarray, points: np.ndarray) -> float | None:
    """Return the number of a row's relatives in one feature, or None if more are isolated than oversampling leaves.

    Those are some of the originals, which are the fewer the more relatives a row has.
    """
    found = _measure_isolation(values, points)
    if found is None or found.share > min(_FEW, _MAX_ISOLATED_PER_SOURCE / max(found.relatives, 1)):
        return None
    return found.relatives


def has_isolated_rows(values: np.ndarray, points: np.ndarray, share: float) -> bool:
    """Tell whether more rows are isolated in one feature than this share of those that chance would leave so."""
    found = _measure_isolation(values, points)
    return found is not None and found.share > share


def _has_exact_counts(found: _Isolation) -> bool:
    """Tell whether each row was copied equally often, and has few other relatives, as a real cluster's row would.

    A round ratio of the classes is no such sign, since undersampling gives one too.
    """
    copies = int(np.gcd.reduce(np.unique(found.values, return_counts=True)[1]))
    return copies > 1 and found.relatives < 2 * copies


def _are_borrowed(first: _Isolation, second: _Isolation) -> bool:
    """Tell whether most rows have relatives by both features, but seldom the same ones.

    If a share p of a real cluster's rows have its value in each feature, then relatives agree in p * p of the cases.
    """
    if (first.share + second.share) / 2 > _MOST:
        return False
    agreement = np.equal(*second.values[first.pairs]).mean()
    return bool(agreement <= _MAX_AGREEMENT * (1 - first.share) * (1 - second.share))


def _measure_isolation(values: np.ndarray, points: np.ndarray) -> _Isolation | None:
    """Compare the distance from each row to the nearest with its value, and to the nearest with another row's value.

    The second is the control: for a row that belongs to no cluster, the two are alike. Return None if the values are so
    few or so frequent that they occur near nearly every row.
    """
    rows = np.flatnonzero(count_equal(values) <= len(values) // _MIN_VALUES)
    if len(rows) < max(_MIN_ROWS, len(values) / 2):
        return None
    tried, others = rows[:_MAX_TRIED_ROWS], np.roll(rows, len(rows) // 2)[:_MAX_TRIED_ROWS]
    place = len(tried) // _NEAR
    at_random = np.sort(np.abs(points[:, tried] - points[:, others]).sum(axis=0))
    # Relatives may be far apart, since categories also decide who is a neighbour. So they are counted among the nearer
    # half of the rows, where the control has half as many.
    reach = int(at_random[len(tried) // 2])
    nearest, distances, counts = _find_near_rows(tried, values[tried], values, points, reach)
    _, control_distances, control_counts = _find_near_rows(tried, values[others], values, points, reach)
    radius = int(min(at_random[place], np.sort(control_distances)[-place]))
    if (by_chance := np.count_nonzero(control_distances > radius)) < place / 2:
        return None
    return _Isolation(
        values=values,
        share=np.count_nonzero(distances > radius) / by_chance,
        radius=radius,
        median_distance=int(np.sort(distances)[len(tried) // 2]),
        pairs=np.stack([tried, nearest])[:, distances <= radius],
        relatives=2 * int(counts.sum() - control_counts.sum()) / len(tried),
    )


def _find_near_rows(
    rows: np.ndarray, wanted: np.ndarray, values: np.ndarray, points: np.ndarray, reach: int
) -> np.ndarray:
    """For each of `rows`, look at the other rows that have its `wanted` value.

    Return the nearest, its distance, and the number within `reach`, as (3, rows).
    """
    order = values.argsort(kind="stable")
    values, grouped = values[order], points[:, order]
    spans = map(slice, values.searchsorted(wanted), values.searchsorted(wanted, "right"))
    found = []
    for row, span in zip(rows, spans, strict=True):
        distances = np.abs(grouped[:, span] - points[:, row, np.newaxis]).sum(axis=0)
        distances[order[span] == row] = np.iinfo(np.int64).max
        nearest = distances.argmin()
        found.append((order[span][nearest], distances[nearest], np.count_nonzero(distances <= reach)))
    return np.array(found).T
