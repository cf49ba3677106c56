"""Finds the categorical features in whose values one class has clusters that only the numbers tell apart."""

from collections.abc import Iterable
from functools import partial
from itertools import compress

import numpy as np

from spark_gbdt.dataset.categories import MAX_FOR_SETS
from spark_gbdt.statistics.copies.interpolation import find_rows_off_lines
from spark_gbdt.statistics.copies.mixed_rows import compare_classes, has_weak_clusters, split_classes
from spark_gbdt.statistics.copies.pairs import rank_values
from spark_gbdt.statistics.copies.rule import CopyRule
from spark_gbdt.statistics.copies.sample import MAX_ROWS_FOR_SIGNALS, Sample
from spark_gbdt.statistics.copies.search import GroupSearch

_TRIED_ROWS, _MIN_TRIED_ROWS = 512, 128  # of a class, whose neighbours are compared with them
# The fewer values a feature has, the more often the vote of SMOTE-NC gives all new rows of a place the same one.
_MIN_VALUES = 16
_MIN_PURITIES = (1 / 2, 1 / 3)  # for up to MAX_FOR_SETS values, and for more


def find_clustered(search: GroupSearch, features: Iterable[int], rule: CopyRule | None) -> list[int]:
    """Return the features whose clusters may be real, and so need set splits.

    Those are any of `features` with clusters that `rule` misses, and the rule's own if it rests on that feature and one
    number. With more numbers, sets would cost more among copies than they gain among real clusters.
    """
    sample = search.sample
    if not sample.varied or (rule and (rule.is_proven or rule.mixed_class)):
        return []
    rows, numeric = slice(MAX_ROWS_FOR_SIGNALS), list(sample.varied.values())
    tried = [feature for feature in features if feature in sample.categorical]
    classes = split_classes(sample.outcomes[:, rows]) if tried else []

    def is_clustered(feature: int) -> bool:
        suspicions = compare_classes(classes, [sample.columns[feature][rows]], numeric, tries_each_number=True)
        return any(not (rule and item.is_explained(partial(rule.are_grouped, sample.columns))) for item in suspicions)

    found = set(compress(tried, sample.pool.map(is_clustered, tried)))
    shared = {*rule.equal, *rule.edges} if rule else set()
    if len(shared & set(sample.categorical)) == len(shared & set(sample.varied)) == 1:
        found |= {feature for feature in shared & set(sample.categorical) if not search.is_id_of_groups(feature)}
    return sorted(found)


def find_weakly_clustered(sample: Sample) -> list[int]:
    """Return the features in whose values one class has wider clusters, beyond what chance gives.

    That is worth knowing among the sources of mixed rows, where such a feature would otherwise be left out.
    """
    if not sample.varied:  # SMOTE gives many values to features that had few
        return []
    is_clustered = partial(has_weak_clusters, sample.classes, numeric=list(sample.varied.values()))
    columns = [sample.columns[feature] for feature in sample.categorical]
    return list(compress(sample.categorical, sample.pool.map(is_clustered, columns)))


def find_pure_features(sample: Sample) -> list[int]:
    """Among mixed rows whose sources are unknown, return the features whose value most of a row's neighbours share.

    Mixing gives each new row the value of one of several neighbours, so only real clusters are that pure. Rows on a
    line prove nothing, since their neighbours have the same source, and so are left out, as are the two nearest.
    """
    # Imported late: a GPU fit needs Numba for little else.
    from spark_gbdt.backends.cpu.lines import list_neighbours

    numeric = list(sample.varied.values())
    features = [feature for feature in sample.categorical if sample.values[feature] > _MIN_VALUES]

    def measure(rows: np.ndarray) -> list[float] | None:
        """Return for each feature the share of neighbours with a row's value, beyond what chance gives."""
        if len(tried := find_rows_off_lines(numeric, rows, _TRIED_ROWS)) < _MIN_TRIED_ROWS:
            return None
        points = np.stack([rank_values(column[rows]) for column in numeric]).astype(np.float64)
        neighbours, purities = list_neighbours(points, tried, 5)[:, 3:], []
        for values in (sample.columns[feature][rows] for feature in features):
            by_chance = (values[1:] == values[:-1]).mean()
            share = (values[neighbours] == values[tried, np.newaxis]).mean()
            purities.append((share - by_chance) / (1 - by_chance or 1))
        return purities

    classes = split_classes(sample.outcomes[:, :MAX_ROWS_FOR_SIGNALS]) if features else []
    by_class = list(filter(None, sample.pool.map(measure, classes)))
    needed = [_MIN_PURITIES[sample.values[feature] > MAX_FOR_SETS] for feature in features]
    return list(compress(features, np.ptp(by_class, axis=0) >= needed)) if by_class else []
