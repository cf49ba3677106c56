"""Notices near copies in the numeric features alone, where nothing says which rows are copies of which.

Jitter and SMOTE put a row much nearer to its nearest neighbour than to its next dozen. How much nearer real rows are
depends on the number of features, so one class is compared with the others.
"""

from typing import NamedTuple

import numpy as np

from spark_gbdt.statistics.copies.sample import MAX_DISTINCT_SHARE, Sample

_MAX_FEATURES = 8
_MIN_ROWS, _PROBED_ROWS, _MAX_ROWS = 100, 128, 2**15  # of a class
_MIN_SIZE = 0.2  # of a class, as a share of the largest. Oversampling leaves none that small
_FAR_NEIGHBOUR = 16
_MAX_RATIO = 2 / 3  # of one class's spacing to another's
MIN_CHANGED_SHARE = 0.5  # real rows that are near each other, as those of one person are, agree in most features


class _Spacing(NamedTuple):
    """How near the rows of a class are to their nearest neighbours. The first two numbers are medians over rows."""

    ratio: float  # of that distance to the distance from a farther neighbour
    changed_share: float  # of the features, in which the two rows differ
    distinct_share: float  # of the rows


def has_near_copies(sample: Sample, has_duplicates: bool = False) -> bool:
    """Tell whether the distinct rows of some class are spaced far less evenly than those of another.

    `has_duplicates` tells that one class alone has duplicates. SMOTE makes some where it rounds to whole numbers, and
    its near rows then agree in most features too. If it makes many, the originals already were in real clusters.
    """
    columns = list(sample.varied.values())[:_MAX_FEATURES]
    if len(columns) < 2:
        return False
    ranks = np.stack(list(sample.pool.map(lambda column: np.sort(column).searchsorted(column), columns)))
    classes = [rows for rows in sample.classes if len(rows) >= _MIN_SIZE * len(sample.classes[0])]
    found = sample.pool.map(lambda rows: _measure_spacing(ranks[:, rows[:_MAX_ROWS]].astype(np.int32)), classes)
    spacings = sorted(spacing for spacing in found if spacing is not None)
    if not spacings or spacings[0].ratio >= _MAX_RATIO * spacings[-1].ratio:
        return False
    is_rounded = has_duplicates and spacings[0].distinct_share > MAX_DISTINCT_SHARE
    return is_rounded or spacings[0].changed_share > MIN_CHANGED_SHARE


def _measure_spacing(points: np.ndarray) -> _Spacing | None:
    """Return the spacing of a class, or None if it has few rows. `points` is (features, rows), in a random order."""
    rows = points.shape[1]
    points = points[:, np.sort(np.unique(points, axis=1, return_index=True)[1])].copy(order="C")
    if points.shape[1] < _MIN_ROWS:
        return None

    def compare(point: np.ndarray) -> tuple[float, float]:
        distances = np.abs(points - point[:, None]).sum(axis=0)
        near, far = np.partition(distances, [1, _FAR_NEIGHBOUR])[[1, _FAR_NEIGHBOUR]].tolist()
        return near / far, np.count_nonzero(points[:, np.argmax(distances == near)] != point) / len(point)

    ratio, changed_share = np.median(list(map(compare, points.T[:_PROBED_ROWS])), axis=0).tolist()
    return _Spacing(ratio, changed_share, points.shape[1] / rows)
