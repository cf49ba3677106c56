"""Searches a sample of the rows for the rule by which they are copies of each other.

Copies agree on some features and always on the label, whereas rows that agree by chance often differ in the label. So
the search pairs up the rows that agree on some features, and compares the differences of their labels with those of
random pairs. Every sum is an integer, so all machines find the same rule.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress

import numpy as np

from spark_gbdt.backends.hashing import mixed
from spark_gbdt.dataset.categories import MAX_FOR_SETS
from spark_gbdt.statistics.mixed_rows import (
    MIN_SIGNAL,
    MixedClass,
    Suspicion,
    WholeTable,
    compare_classes,
    find_meaningless,
    find_suspicions,
    split_classes,
)
from spark_gbdt.statistics.pairs import count_equal, hash_columns, pair_rows, rank_values
from spark_gbdt.utils.arrays import add_in_order, mark_runs
from spark_gbdt.utils.sparse import mask_of

CONTENTS = -1  # stands for a feature whose value is the hash of all features
_RANKS = 256
_MIN_GROUPS = 64  # a value that more than one in this many rows have, as null often is, marks no copies
_MIN_EVIDENCE = 16  # in repeated values, of which chance would give about half two different labels
_MIN_SHARE = 0.02  # of the labels' variance, which the copies must hold
# The most by which the labels of copies may differ, as a share of what chance gives. With other signs of oversampling,
# more rows may be taken for copies that only happen to be alike.
_MAX_NOISE, _MAX_NOISE_IF_OVERSAMPLED = 0.02, 0.25
_KEPT_SHARES = (0.97, 0.8)  # copies keep a feature if the pairs that agree on it hold this share of the evidence
_MIN_ID_SHARE = 0.97  # an id has at least this many values for each distinct row
_MAX_NEAR_FEATURES, _MAX_VARIED_FEATURES = 8, 12  # that are compared to find near copies, and mixed rows
_TOLERANCES = (32, 16, 8, 4, 2)  # in ranks
_MAX_ROWS_FOR_SIGNALS = 2**16


@dataclass(frozen=True)
class CopyRule:
    """Rows are copies if they are equal in the features `equal`, and within `tolerance` ranks in those of `edges`."""

    equal: tuple[int, ...]
    closeness: float  # the share of the numeric features in which copies are much closer than other rows of their label
    is_whole: bool  # whether they are that close in every numeric feature, and share every category that repeats
    is_one_sided: bool  # whether the rows of some labels have almost no copies, as after oversampling
    edges: Mapping[int, np.ndarray] = field(default_factory=dict)  # by feature, the values at which its rank rises
    tolerance: int = 0
    is_proven: bool = False  # whether a group is one row with its copies, as exact copies or exact counts show
    mixed_class: MixedClass | None = None  # a class whose rows mix several others, so that no group can hold them

    @property
    def is_oversampled(self) -> bool:
        """Return whether the copies look as if they were made to give some labels more rows."""
        return self.is_one_sided and self.closeness >= 0.75


def limit_group_size(rows: int) -> int:
    """Return the most copies that one row can have among this many rows."""
    return max(rows // _MIN_GROUPS, _MIN_GROUPS)


def rank_rows(columns: Mapping[int, np.ndarray], edges: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the rank of each row in each feature of `edges`, as uint8 (rows, features)."""
    return np.column_stack([edges[feature].searchsorted(columns[feature]).astype(np.uint8) for feature in edges])


def measure_distances(ranks: np.ndarray, other_ranks: np.ndarray) -> np.ndarray:
    """Return each pair's largest difference in rank. Of three or more, one is ignored, which may be a row's number."""
    differences = np.sort(np.maximum(ranks, other_ranks) - np.minimum(ranks, other_ranks), axis=1)
    return differences[:, -2 if ranks.shape[1] > 2 else -1]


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


class CopySearch:
    """Finds the rule of a sample's copies.

    `columns` has unsigned integers by feature, which sort as the values do if the feature is numeric. `outcomes` are
    numbers that describe the labels. The rows are in a random order, and are `sampled_share` of the table.
    """

    def __init__(
        self,
        columns: Mapping[int, np.ndarray],
        categorical: Sequence[int],
        outcomes: Iterable[np.ndarray],
        sampled_share: float,
        pool: Executor,
    ) -> None:
        self._columns, self._rows = columns, len(columns[CONTENTS])
        self._sampled_share, self._pool = sampled_share, pool
        value_counts = pool.map(lambda column: np.count_nonzero(mark_runs(np.sort(column))), columns.values())
        self._outcomes = np.stack(list(pool.map(rank_values, outcomes)))
        # The mean squared difference of each row's label from the others, halved since a pair has two rows.
        self._expected = np.zeros(self._rows, np.int64)
        for ranks in self._outcomes:
            squares = (ranks - int(ranks.sum()) // self._rows) ** 2
            self._expected += (squares + int(squares.sum()) // self._rows) // 2
        total = max(int(self._expected.sum()), 1)
        # This is the size of one typical disagreement, however rare the labels that cause most of the variance are.
        self._unit = max(int(add_in_order(self._expected.astype(np.float64) ** 2)) // total, 1)
        self._min_evidence = max(_MIN_EVIDENCE * self._unit, _MIN_SHARE * sampled_share * total)
        self._values = dict(zip(columns, map(int, value_counts), strict=True))
        # A feature that hardly ever repeats is a row's id, or has been jittered.
        max_values = self._rows - max(_MIN_EVIDENCE, self._rows * sampled_share / 200)
        self._repeated = tuple(item for item in columns if item != CONTENTS and self._values[item] <= max_values)
        self._categorical = tuple(feature for feature in self._repeated if feature in categorical)
        numeric = [feature for feature in columns if feature not in (CONTENTS, *categorical)]
        self._numeric = sorted(numeric, key=lambda feature: -self._values[feature])
        varied = [feature for feature in self._numeric if self._values[feature] > _RANKS // 8]
        self._varied = {feature: columns[feature] for feature in varied[:_MAX_VARIED_FEATURES]}

    def find_rule(self, table: WholeTable) -> CopyRule | None:
        """Return the rule that has the most evidence, or None if the rows have no copies."""
        if not self._categorical:
            return None
        identifying = [(feature,) for feature in self._columns if self._values[feature] > _MIN_GROUPS // 2]
        seeds = dict.fromkeys([*identifying, self._categorical, self._repeated])
        best, best_score = None, 0
        sharing_all = self._pool.submit(self._pair_up, self._categorical)
        extended = self._pool.map(lambda seed: list(self._extend(seed)), reversed(seeds))  # the longest first
        categorical = [self._columns[feature] for feature in self._categorical]
        suspicions = find_suspicions(
            split_classes(self._outcomes), categorical, list(self._varied.values()), self._pool
        )
        for equal in dict.fromkeys(chain.from_iterable(reversed(list(extended)))):
            # Rows that share no category cannot meet in any statistic.
            if any(self._values[feature] > 2 for feature in equal if feature in self._categorical):
                pairs = self._pair_up(equal)
                score = pairs.evidence - int(pairs.observed.sum())
                if score > best_score and (rule := self._make_rule(equal, pairs)):
                    best, best_score = rule, score
        return self._look_for_proof(best or self._find_near_rule(sharing_all.result()), suspicions, table)

    def _pair_up(self, features: tuple[int, ...]) -> _Pairs:
        """Pair each row with the next row that is equal in these features."""
        hashes = hash_columns(self._columns[feature] for feature in features)
        left, right, is_first = pair_rows(hashes, limit_group_size(self._rows))
        observed = np.sum([(ranks[left] - ranks[right]) ** 2 for ranks in self._outcomes], axis=0)
        return _Pairs(left, right, is_first, observed, self._expected[left] + self._expected[right])

    def _extend(self, seed: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Yield the seed with the other features that its copies keep, which rule out rows that agree by chance."""
        # Imported late: a GPU fit needs Numba for little else.
        from spark_gbdt.backends.cpu.pairing import compare_pairs

        columns = [self._columns[feature] for feature in seed]
        observed, expected = compare_pairs(columns, self._outcomes, self._expected, limit_group_size(self._rows))
        evidence = expected - observed
        if evidence >= max(self._min_evidence, observed / 8):
            pairs = self._pair_up(seed)
            gains = pairs.expected - pairs.observed
            kept = {
                feature: int(gains @ (column[pairs.left] == column[pairs.right])) / evidence
                for feature, column in self._columns.items()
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
        is_whole = all(are_close) and set(self._categorical) <= set(equal)
        rule = CopyRule(equal, sum(are_close) / max(len(are_close), 1), is_whole, self._are_one_sided(equal, pairs))
        # One equal number may be a repeated amount, but not if each id has only one distinct row.
        are_exact = set(self._repeated) <= set(equal) and len(set(self._varied) & set(equal)) > 1
        are_ids = max(self._values[item] for item in self._categorical) >= _MIN_ID_SHARE * self._values[CONTENTS]
        are_duplicates = CONTENTS in equal and len(self._varied) >= (1 if are_ids else 2)
        rule = replace(rule, is_proven=are_duplicates or (are_exact and rule.is_oversampled))
        return rule if noise <= _MAX_NOISE or (is_whole and rule.is_one_sided) else None

    def _find_near_rule(self, pairs: _Pairs) -> CopyRule | None:
        """Look for jittered copies among the pairs that share all categories, as many others do by chance."""
        if pairs.evidence < self._min_evidence / 2 or not (
            edges := self._find_edges(self._numeric[:_MAX_NEAR_FEATURES])
        ):
            return None
        ranks = rank_rows(self._columns, edges)
        distances = measure_distances(ranks[pairs.left], ranks[pairs.right])
        random_distances = measure_distances(ranks[pairs.left], np.roll(ranks[pairs.right], len(distances) // 2, 0))
        for tolerance in _TOLERANCES:
            is_near = distances <= tolerance
            is_cluster = np.count_nonzero(is_near) > 3 * np.count_nonzero(random_distances <= tolerance)
            if is_cluster and (rule := self._make_rule(self._categorical, pairs.select(is_near))):
                return replace(rule, edges=edges, tolerance=tolerance)
        return None

    def find_clustered(self, features: Iterable[int], rule: CopyRule | None) -> list[int]:
        """Return the features whose values hold clusters that may be real, and that only the numbers tell apart.

        Those are any of `features` with clusters that `rule` misses, and the rule's own if it rests on that feature
        and one number. With more numbers, sets would cost more among copies than they gain among real clusters.
        """
        if not self._varied or (rule and (rule.is_proven or rule.mixed_class)):
            return []
        rows, numeric = slice(_MAX_ROWS_FOR_SIGNALS), list(self._varied.values())
        tried = [feature for feature in features if feature in self._categorical]
        classes = split_classes(self._outcomes[:, rows]) if tried else []

        def is_clustered(feature: int) -> bool:
            suspicions = compare_classes(classes, [self._columns[feature][rows]], numeric, tries_each_number=True)
            return not all(item.is_explained(partial(self._are_grouped, rule)) for item in suspicions)

        found = set(compress(tried, self._pool.map(is_clustered, tried)))
        shared = {*rule.equal, *rule.edges} if rule else set()
        if len(shared & set(self._categorical)) == len(shared & set(self._varied)) == 1:
            (feature,) = shared & set(self._categorical)
            pairs = self._pair_up((feature,))
            if pairs.observed.sum() >= _MAX_NOISE_IF_OVERSAMPLED * pairs.expected.sum():  # it is not the groups' id
                found.add(feature)
        return sorted(found)

    def _are_grouped(self, rule: CopyRule | None, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs of rows that are copies by `rule`."""
        if rule is None:
            return np.zeros(len(left), bool)
        ends = [{feature: column[rows] for feature, column in self._columns.items()} for rows in (left, right)]
        are_equal = np.all([ends[0][feature] == ends[1][feature] for feature in rule.equal], axis=0)
        if not rule.edges:
            return are_equal
        return are_equal & (measure_distances(*(rank_rows(end, rule.edges) for end in ends)) <= rule.tolerance)

    def _look_for_proof(self, rule: CopyRule | None, suspicions: list[Suspicion], table: WholeTable) -> CopyRule | None:
        """Return `rule` with any further proof of it, or the rule of mixed rows if it misses a class's relatives."""
        unexplained = [item for item in suspicions if not item.is_explained(partial(self._are_grouped, rule))]
        if not suspicions or (rule and rule.is_proven and not unexplained):
            return rule
        strongest = max(unexplained or suspicions, key=lambda item: item.excess)
        relatives = max(1.0, max(item.count_relatives() for item in suspicions) / self._sampled_share)
        found = strongest.find_mixed_class(self._varied, self._categorical, relatives, self._rows, table)
        if found is None:
            return rule
        if rule and not unexplained:
            # Interpolation does not prove that a group was one row, since real clusters may be oversampled too.
            return replace(rule, is_proven=found.has_exact_counts)
        found = replace(found, meaningless=self._find_meaningless(found))
        return CopyRule((CONTENTS,), 1.0, True, True, mixed_class=found)

    def _find_meaningless(self, mixed_class: MixedClass) -> frozenset[int]:
        """Return the features of few values that have no signal, alone or together with any other feature."""
        rows = min(self._rows, _MAX_ROWS_FOR_SIGNALS)
        columns = {feature: column[:rows] for feature, column in self._columns.items()}
        coarse = {item: columns[item] for item in self._categorical if self._values[item] <= MAX_FOR_SETS + 1}
        needed = 1 + MIN_SIGNAL * mixed_class.explain_by_relatives(self._sampled_share * rows / self._rows)
        return find_meaningless(coarse, (columns[item] for item in self._numeric), self._outcomes[:, :rows], needed)

    def _find_edges(self, features: Sequence[int]) -> dict[int, np.ndarray]:
        """Return the quantiles of those features that have enough values for nearness to mean something."""
        places = np.arange(1, _RANKS) * self._rows // _RANKS
        return {item: np.sort(self._columns[item])[places] for item in features if self._values[item] > _RANKS // 8}

    def _find_close_features(self, pairs: _Pairs) -> list[bool]:
        """Tell for each numeric feature whether the pairs are much closer in it than random pairs of their labels."""
        edges = self._find_edges(self._numeric)
        if not edges:
            return []
        ranks = rank_rows(self._columns, edges).astype(np.int16)
        by_label = np.lexsort([mixed(pairs.left.astype(np.uint64)), *(item[pairs.left] for item in self._outcomes)])
        left, right = ranks[pairs.left[by_label]], ranks[pairs.right[by_label]]
        paired, random = (np.abs(left - other).sum(axis=0) for other in (right, np.roll(right, 1, axis=0)))
        return (paired < 0.75 * random).tolist()

    def _are_one_sided(self, equal: tuple[int, ...], pairs: _Pairs) -> bool:
        """Tell whether the rows at either end of some outcome are in pairs far less often than the others."""
        may_pair = count_equal(hash_columns(self._columns[item] for item in equal)) <= limit_group_size(self._rows)
        is_paired = mask_of(np.append(pairs.left, pairs.right), self._rows)
        ends = (is_paired[is_at_end & may_pair] for is_at_end in self._mark_ends())
        return any(len(end) >= _MIN_EVIDENCE and end.mean() < is_paired[may_pair].mean() / 3 for end in ends)

    def _mark_ends(self) -> Iterator[np.ndarray]:
        """Yield masks of the lowest and the highest eighth of each outcome, with their ties. Most are one class."""
        for ranks in self._outcomes:
            low, high = np.sort(ranks)[[self._rows // 8, -1 - self._rows // 8]]
            yield from (ranks <= low, ranks >= high)
