"""Finds the categorical features in whose values one class has clusters that only the numbers tell apart."""

from collections.abc import Iterable
from functools import partial
from itertools import compress

from spark_gbdt.statistics.copies.mixed_rows import compare_classes, has_weak_clusters, split_classes
from spark_gbdt.statistics.copies.rule import CopyRule
from spark_gbdt.statistics.copies.sample import MAX_ROWS_FOR_SIGNALS, Sample
from spark_gbdt.statistics.copies.search import GroupSearch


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
    is_clustered = partial(has_weak_clusters, sample.classes, numeric=list(sample.varied.values()))
    columns = [sample.columns[feature] for feature in sample.categorical]
    return list(compress(sample.categorical, sample.pool.map(is_clustered, columns)))
