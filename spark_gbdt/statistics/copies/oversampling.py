"""Decides how a sample was oversampled, from its groups, its near rows and the rows that it was made from."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from spark_gbdt.dataset.categories import MAX_FOR_SETS
from spark_gbdt.statistics.copies.clusters import find_clustered, find_pure_features, find_weakly_clustered
from spark_gbdt.statistics.copies.interpolation import find_sources, has_fractions
from spark_gbdt.statistics.copies.mixed_rows import (
    MIN_SIGNAL,
    MixedClass,
    Suspicion,
    find_meaningless,
    find_suspicions,
    split_classes,
)
from spark_gbdt.statistics.copies.pairs import hash_columns
from spark_gbdt.statistics.copies.purity import examine_categories
from spark_gbdt.statistics.copies.rule import CONTENTS, CopyRule
from spark_gbdt.statistics.copies.sample import MAX_DISTINCT_SHARE, MAX_ROWS_FOR_SIGNALS, Sample
from spark_gbdt.statistics.copies.search import GroupSearch
from spark_gbdt.statistics.copies.whole_table import WholeTable

_MIN_SOURCES = 128  # with fewer, a class's real clusters would go unnoticed


def examine(sample: Sample, may_need_sets: Sequence[int], table: WholeTable) -> tuple[CopyRule | None, list[int]]:
    """Return the rule of the copies, if there are any, and the features in whose values a class has real clusters.

    Duplicates and interpolated rows can be told from their originals. The originals are then searched alone, since any
    groups or clusters among them are not the work of oversampling.
    """
    if not sample.categorical:
        return None, []
    search, categorical = GroupSearch(sample), [sample.columns[feature] for feature in sample.categorical]
    groups = search.find_rule()
    suspicions = find_suspicions(sample.classes, categorical, list(sample.varied.values()), sample.pool)
    relatives = max([1.0, *(item.count_relatives() / sample.share for item in suspicions)])
    rule = _look_for_proof(sample, groups, suspicions, relatives, table)
    if rule is None and not suspicions:  # lines alone are too weak a sign, since real rows can have them
        return None, find_clustered(search, may_need_sets, None)
    rule, pure = _look_at_categories(sample, rule, suspicions, relatives, table)
    has_duplicates = rule is not None and search.has_duplicates()
    originals, interpolated = _find_originals(sample, has_duplicates and not (rule and rule.mixed_class))
    inner, clustered = _search_originals(originals, sample.categorical, are_sources=interpolated is not None)
    if interpolated:
        if rule and rule.mixed_class:
            mixed_class = rule.mixed_class
        else:
            mixed_class = _describe(sample, replace(interpolated, relatives=relatives) if suspicions else interpolated)
        is_proven = originals is not None and not (inner or clustered)
        rule = _allow_for_interpolation(rule, groups, inner, mixed_class, is_proven)
    elif inner and not (rule and rule.mixed_class):
        rule = inner
    if originals is None:
        is_mixed = rule and rule.mixed_class and not rule.may_be_real
        clustered = find_pure_features(sample) if is_mixed else find_clustered(search, may_need_sets, rule)
        if is_mixed or (rule and rule.is_proven):
            clustered = sorted({*clustered, *pure})
    return rule and replace(rule, has_duplicates=has_duplicates), clustered


def _search_originals(
    originals: Sample | None, features: Sequence[int], are_sources: bool
) -> tuple[CopyRule | None, list[int]]:
    """Return the rule of the original rows' own groups, and those of the `features` in which they have clusters."""
    if originals is None or not originals.categorical:
        return None, []
    search = GroupSearch(originals)
    rule = search.find_rule()
    clustered = find_clustered(search, features, rule)
    if are_sources and not rule:
        clustered = sorted({*clustered, *find_weakly_clustered(originals)})
    return rule, clustered


def _allow_for_interpolation(
    rule: CopyRule | None, groups: CopyRule | None, inner: CopyRule | None, mixed_class: MixedClass, is_proven: bool
) -> CopyRule | None:
    """Return what becomes of `rule` once a class is known to be interpolated.

    `groups` is the rule of the groups among all rows, and `inner` that among the originals. `is_proven` tells that the
    originals were searched, and have neither groups nor clusters.
    """
    if groups and not groups.is_one_sided:  # a join, of which one class was then oversampled
        return replace(inner or groups, is_one_sided=False, mixed_class=mixed_class)
    if rule and rule.is_whole and not (rule.edges or rule.mixed_class):  # new rows keep their source's categories
        return replace(rule, is_proven=rule.is_proven or is_proven)
    return rule if inner else replace(_mixed_rule(mixed_class), is_proven=is_proven)


def _look_for_proof(
    sample: Sample, rule: CopyRule | None, suspicions: list[Suspicion], relatives: float, table: WholeTable
) -> CopyRule | None:
    """Return `rule` with any further proof of it, or the rule of mixed rows if it misses a class's relatives."""
    unexplained = [
        item for item in suspicions if not (rule and item.is_explained(partial(rule.are_grouped, sample.columns)))
    ]
    if not suspicions or (rule and rule.is_proven and not unexplained):
        return rule
    strongest = max(unexplained or suspicions, key=lambda item: item.excess)
    found = strongest.find_mixed_class(sample.varied, sample.categorical, relatives, sample.rows, table)
    if found is None:
        return rule
    if rule and not unexplained:
        # Interpolation does not prove that a group was one row, since real clusters may be oversampled too.
        return replace(rule, is_proven=found.has_exact_counts)
    return _mixed_rule(_describe(sample, found))


def _look_at_categories(
    sample: Sample, rule: CopyRule | None, suspicions: list[Suspicion], relatives: float, table: WholeTable
) -> tuple[CopyRule | None, list[int]]:
    """Return the rule that the suspect class's categories point to, and the features that have real clusters."""
    is_join = rule and not (rule.is_one_sided or CONTENTS in rule.equal)
    if suspicions and not is_join:
        strongest = max(suspicions, key=lambda item: item.excess)
        rows, real_rows = strongest.suspect.rows, strongest.real.rows
    elif rule and rule.is_one_sided and len(sample.classes) > 1:
        groups = hash_columns(sample.columns[feature] for feature in rule.equal)
        rows, *_, real_rows = sorted(sample.classes, key=lambda rows: len(np.unique(groups[rows])) / len(rows))
    else:
        return rule, []
    found = examine_categories(rows, real_rows, sample, rule, table)
    if found.are_duplicates and rule and not rule.edges:
        rule = replace(rule, is_proven=True)
    elif found.relatives is not None:
        mixed_class = MixedClass(len(rows) / sample.rows, relatives if suspicions else max(1.0, found.relatives))
        rule = _mixed_rule(_describe(sample, mixed_class))
    return rule, list(found.pure)


def _mixed_rule(mixed_class: MixedClass) -> CopyRule:
    return CopyRule((CONTENTS,), closeness=1.0, is_whole=True, is_one_sided=True, mixed_class=mixed_class)


def _describe(sample: Sample, mixed_class: MixedClass) -> MixedClass:
    """Add the features of few values that have no signal, alone or together with any other feature."""
    rows = slice(MAX_ROWS_FOR_SIGNALS)
    features = (item for item in sample.categorical if sample.values[item] <= MAX_FOR_SETS + 1)
    coarse = {item: sample.columns[item][rows] for item in features}
    numeric = (sample.columns[item][rows] for item in sample.numeric)
    needed = 1 + MIN_SIGNAL * mixed_class.explain_by_relatives(sample.share_for_signals)
    return replace(mixed_class, meaningless=find_meaningless(coarse, numeric, sample.outcomes[:, rows], needed))


def _find_originals(sample: Sample, has_duplicates: bool) -> tuple[Sample | None, MixedClass | None]:
    """Return the rows that are neither duplicates nor interpolated, and the largest interpolated class.

    The first is None if the sample has neither kind of copy, or shows too few of a class's originals.
    """
    rows = np.sort(np.unique(sample.columns[CONTENTS][:MAX_ROWS_FOR_SIGNALS], return_index=True)[1])
    classes = [rows[members] for members in split_classes(sample.outcomes[:, rows])]
    by_class = zip(classes, find_sources(list(sample.varied.values()), classes, sample.pool), strict=True)
    interpolated = [(members, sources) for members, sources in by_class if sources is not None]
    if not interpolated:
        is_explained = has_duplicates and _are_mostly_duplicates(sample, rows)
        return sample.take(rows, sample.share_for_signals) if is_explained else None, None
    members, sources = interpolated[0]
    rows_per_source = len(members) / max(len(sources.rows), _MIN_SOURCES / 2)
    mixed_class = MixedClass(len(members) / len(rows), max(1.0, rows_per_source))
    for members, sources in interpolated:
        if not sources.are_typical or len(sources.rows) < _MIN_SOURCES:
            return None, mixed_class
        rows = np.union1d(np.setdiff1d(rows, members), sources.rows)
    return sample.take(rows, sample.share_for_signals), mixed_class


def _are_mostly_duplicates(sample: Sample, distinct: np.ndarray) -> bool:
    """Tell whether duplicates are how a class was oversampled, so that the `distinct` rows are its originals.

    SMOTE makes some duplicates too, and many if it rounds to whole numbers, but leaves most of its rows distinct.
    """
    classes = split_classes(sample.outcomes[:, :MAX_ROWS_FOR_SIGNALS])
    shares = (np.isin(members, distinct).mean() for members in classes)
    return min(shares) <= MAX_DISTINCT_SHARE and any(map(has_fractions, sample.varied.values()))
