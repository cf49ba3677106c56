"""Searches a sample of the rows for the rule by which they are copies of each other.

Copies agree on some features and always on the label, whereas rows that agree by chance often differ in the label. So
the search pairs up the rows that agree on some features, and compares the differences of their labels with those of
random pairs. Every sum is an integer, so all machines find the same rule.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from spark_gbdt.backends.hashing import mixed
from spark_gbdt.statistics.copies.pairs import count_equal, hash_columns, measure_dispersion, pair_rows
from spark_gbdt.statistics.copies.rule import (
    CONTENTS,
    MIN_GROUPS,
    CopyRule,
    limit_group_size,
    measure_distances,
    rank_rows,
)
from spark_gbdt.statistics.copies.sample import MIN_VARIED_VALUES, Sample
from spark_gbdt.utils.arrays import add_in_order
from spark_gbdt.utils.sparse import mask_of

_RANKS = 256
_MIN_EVIDENCE = 16  # in repeated values, of which chance would give about half two different labels
_MIN_SHARE = 0.02  # of the labels' variance, which the copies must hold
# The most by which the labels of copies may differ, as a share of what chance gives. With other signs of oversampling,
# more rows may be taken for copies that only happen to be alike.
_MAX_NOISE, _MAX_NOISE_IF_OVERSAMPLED = 0.02, 0.25
_KEPT_SHARES = (0.97, 0.8)  # copies keep a feature if the pairs that agree on it hold this share of the evidence
_MAX_DEVIATIONS = 2.5  # by which the spread of the numbers of copies may differ from a sampler's
_MAX_NEAR_FEATURES = 8  # that are compared to find near copies
_TOLERANCES = (32, 16, 8, 4, 2)  # in ranks


@dataclass(frozen=True)
class _Pairs:
    """Pairs of rows, with the squared difference of their labels, and what it would be with a random partner."""

    left: np.ndarray
    right: np.ndarray
    is_first: np.ndarray  # whether no earlier pair has the same value
    observed: np.ndarray
    expected: np.ndarray

    def select(self, mask: np.ndarray) -> "_Pairs":
        """Return the pairs for which `mask` is true."""
        return _Pairs(*(array[mask] for array in vars(self).values()))

    @property
    def evidence(self) -> int:
        """Return by how much the labels differ less than by chance."""
        return int(self.expected.sum() - self.observed.sum())


class GroupSearch:
    """Finds the rule by which a sample's rows form groups of copies."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        # The mean squared difference of each row's label from the others, halved since a pair has two rows.
        self._expected = np.zeros(sample.rows, np.int64)
        for ranks in sample.outcomes:
            squares = (ranks - int(ranks.sum()) // sample.rows) ** 2
            self._expected += (squares + int(squares.sum()) // sample.rows) // 2
        total = max(int(self._expected.sum()), 1)
        # This is the size of one typical disagreement, however rare the labels that cause most of the variance are.
        self._unit = max(int(add_in_order(self._expected.astype(np.float64) ** 2)) // total, 1)
        self._min_evidence = max(_MIN_EVIDENCE * self._unit, _MIN_SHARE * sample.share * total)

    def find_rule(self, needs_category: bool = True) -> CopyRule | None:
        """Return the rule that has the most evidence, or None if the rows form no groups.

        Rows that share no category cannot meet in any statistic, so by default they are not taken for copies.
        """
        sample = self.sample
        identifying = [(feature,) for feature in sample.columns if sample.values[feature] > MIN_GROUPS // 2]
        seeds = dict.fromkeys(filter(None, [*identifying, sample.categorical, sample.repeated]))
        best, best_score = None, 0
        sharing_all = sample.pool.submit(self._pair_up, sample.categorical) if sample.categorical else None
        extended = sample.pool.map(lambda seed: list(self._extend(seed)), reversed(seeds))  # the longest first
        for equal in dict.fromkeys(chain.from_iterable(reversed(list(extended)))):
            if not needs_category or any(sample.values[item] > 2 for item in equal if item in sample.categorical):
                pairs = self._pair_up(equal)
                score = pairs.evidence - int(pairs.observed.sum())
                if score > best_score and (rule := self._make_rule(equal, pairs)):
                    best, best_score = rule, score
        return best or (self._find_near_rule(sharing_all.result()) if sharing_all else None)

    def has_duplicates(self) -> bool:
        """Tell whether the identical rows are proven copies."""
        rule = self._make_rule((CONTENTS, *self.sample.repeated), self._pair_up((CONTENTS,)))
        return rule is not None and rule.is_proven

    def is_id_of_groups(self, feature: int) -> bool:
        """Tell whether the rows that share a value of this feature mostly have one label."""
        pairs = self._pair_up((feature,))
        return bool(pairs.observed.sum() < _MAX_NOISE_IF_OVERSAMPLED * pairs.expected.sum())

    def _pair_up(self, features: tuple[int, ...]) -> _Pairs:
        """Pair each row with the next row that is equal in these features."""
        sample = self.sample
        hashes = hash_columns(sample.columns[feature] for feature in features)
        left, right, is_first = pair_rows(hashes, limit_group_size(sample.rows))
        observed = np.sum([(ranks[left] - ranks[right]) ** 2 for ranks in sample.outcomes], axis=0)
        return _Pairs(left, right, is_first, observed, self._expected[left] + self._expected[right])

    def _extend(self, seed: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Yield the seed with the other features that its copies keep, which rule out rows that agree by chance."""
        # Imported late: a GPU fit needs Numba for little else.
        from spark_gbdt.backends.cpu.pairing import compare_pairs

        sample = self.sample
        columns = [sample.columns[feature] for feature in seed]
        observed, expected = compare_pairs(columns, sample.outcomes, self._expected, limit_group_size(sample.rows))
        evidence = expected - observed
        if evidence >= max(self._min_evidence, observed / 8):
            pairs = self._pair_up(seed)
            gains = pairs.expected - pairs.observed
            kept = {
                feature: int(gains @ (column[pairs.left] == column[pairs.right])) / evidence
                for feature, column in sample.columns.items()
            }
            yield from dict.fromkeys(tuple(item for item in kept if kept[item] >= share) for share in _KEPT_SHARES)

    def _make_rule(self, equal: tuple[int, ...], pairs: _Pairs) -> CopyRule | None:
        """Return the rule of these pairs, if there are enough and their labels differ far less than by chance."""
        if pairs.evidence < self._min_evidence or pairs.select(pairs.is_first).evidence < _MIN_EVIDENCE * self._unit:
            return None
        noise = int(pairs.observed.sum()) / int(pairs.expected.sum())
        if noise > _MAX_NOISE_IF_OVERSAMPLED:
            return None
        are_close = self._find_close_features(pairs)
        is_whole = all(are_close) and set(self.sample.categorical) <= set(equal)
        rule = CopyRule(equal, sum(are_close) / max(len(are_close), 1), is_whole, self._are_one_sided(equal, pairs))
        if noise > _MAX_NOISE and not (is_whole and rule.is_one_sided):
            return None
        return replace(rule, is_proven=self._is_proven(rule))

    def _is_proven(self, rule: CopyRule) -> bool:
        """Tell whether rows that agree on every feature that repeats are copies, rather than recurring events.

        Two equal numbers show that. One may be a repeated amount, so then each row must have about equally many copies,
        or in one class as many as sampling with replacement gives.
        """
        sample = self.sample
        numbers, are_identical = len(set(sample.varied) & set(rule.equal)), CONTENTS in rule.equal
        if not (numbers and set(sample.repeated) <= set(rule.equal) and (are_identical or rule.is_one_sided)):
            return False
        if numbers > 1 and (are_identical or rule.is_oversampled):
            return True
        hashes = hash_columns(sample.columns[feature] for feature in rule.equal)
        dispersion = measure_dispersion([hashes[rows] for rows in sample.classes])
        return dispersion <= (_MAX_DEVIATIONS if are_identical and rule.is_one_sided else -_MAX_DEVIATIONS)

    def _find_near_rule(self, pairs: _Pairs) -> CopyRule | None:
        """Look for jittered copies among the pairs that share all categories, as many others do by chance."""
        sample = self.sample
        features = sample.numeric[:_MAX_NEAR_FEATURES]
        if pairs.evidence < self._min_evidence / 2 or not (edges := self._find_edges(features)):
            return None
        ranks = rank_rows(sample.columns, edges)
        distances = measure_distances(ranks[pairs.left], ranks[pairs.right])
        random_distances = measure_distances(ranks[pairs.left], np.roll(ranks[pairs.right], len(distances) // 2, 0))
        for tolerance in _TOLERANCES:
            is_near = distances <= tolerance
            is_cluster = np.count_nonzero(is_near) > 3 * np.count_nonzero(random_distances <= tolerance)
            if is_cluster and (rule := self._make_rule(sample.categorical, pairs.select(is_near))):
                return replace(rule, edges=edges, tolerance=tolerance)
        return None

    def _find_edges(self, features: Sequence[int]) -> dict[int, np.ndarray]:
        """Return the quantiles of those features that have enough values for nearness to mean something."""
        sample = self.sample
        places = np.arange(1, _RANKS) * sample.rows // _RANKS
        return {
            item: np.sort(sample.columns[item])[places] for item in features if sample.values[item] > MIN_VARIED_VALUES
        }

    def _find_close_features(self, pairs: _Pairs) -> list[bool]:
        """Tell for each numeric feature whether the pairs are much closer in it than random pairs of their labels."""
        sample = self.sample
        edges = self._find_edges(sample.numeric)
        if not edges:
            return []
        ranks = rank_rows(sample.columns, edges).astype(np.int16)
        by_label = np.lexsort([mixed(pairs.left.astype(np.uint64)), *(item[pairs.left] for item in sample.outcomes)])
        left, right = ranks[pairs.left[by_label]], ranks[pairs.right[by_label]]
        paired, random = (np.abs(left - other).sum(axis=0) for other in (right, np.roll(right, 1, axis=0)))
        return (paired < 0.75 * random).tolist()

    def _are_one_sided(self, equal: tuple[int, ...], pairs: _Pairs) -> bool:
        """Tell whether the rows at either end of some outcome are in pairs far less often than the others."""
        sample = self.sample
        sizes = count_equal(hash_columns(sample.columns[item] for item in equal))
        may_pair = sizes <= limit_group_size(sample.rows)
        is_paired = mask_of(np.append(pairs.left, pairs.right), sample.rows)
        ends = (is_paired[is_at_end & may_pair] for is_at_end in self._mark_ends())
        return any(len(end) >= _MIN_EVIDENCE and end.mean() < is_paired[may_pair].mean() / 3 for end in ends)

    def _mark_ends(self) -> Iterator[np.ndarray]:
        """Yield masks of the lowest and the highest eighth of each outcome, with their ties. Most are one class."""
        sample = self.sample
        for ranks in sample.outcomes:
            low, high = np.sort(ranks)[[sample.rows // 8, -1 - sample.rows // 8]]
            yield from (ranks <= low, ranks >= high)
