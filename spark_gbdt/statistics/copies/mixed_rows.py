"""Recognises a class whose rows were mixed from their neighbours, as SMOTE-NC makes them.

Such a row takes each category from another neighbour, so no grouping can hold its relatives. But two rows of that class
which share a value are then often very near in their numbers. So are those of a real cluster, such as the frauds on one
card, whose statistics are worth keeping. The class therefore also has to show signs of interpolation, or have few
isolated rows. The second also recognises jittered copies that lie too close to each other to be grouped.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import reduce
from itertools import chain, compress, dropwhile, islice, permutations
from operator import add

import numpy as np

from spark_gbdt.statistics.copies.interpolation import has_new_values, lie_on_lines
from spark_gbdt.statistics.copies.isolated_rows import Relatives, find_relatives
from spark_gbdt.statistics.copies.pairs import hash_columns, pair_rows, rank_values
from spark_gbdt.statistics.copies.whole_table import GatheredClass, WholeTable
from spark_gbdt.utils.arrays import add_in_order, mark_runs

MIN_SIGNAL = 3  # how many times as much as the copies alone a borrowed feature must explain, beyond chance
_MIN_SIGNAL_OF_ONE_VALUE = 12  # one value alone is a signal if it explains as much as this many would have to
_MAX_CLASSES, _MAX_KEY_COLUMNS = 4, 4
_MIN_PAIRS, _MAX_PAIRS = 64, 2048  # of one class
_PARTNERS = 7  # random ones for each pair; with fewer, what counts as very near varies much by chance
_MIN_VALUES = 8  # a value that more than one in this many rows of a class have, as null often is, hides the relatives
_NEAR, _VERY_NEAR = 8, 32  # one in this many random pairs is so
_MIN_VERY_NEAR_PAIRS, _MIN_DEVIATIONS = 32, 4
_MIN_INDEPENDENCE = 0.85  # a feature does not follow from a value if its rows keep this share of random rows' distance
_MIN_SOURCES = 64  # a class with fewer clusters consists of a few kinds, and was not made from as many rows


@dataclass(frozen=True)
class MixedClass:
    """A class that has mixed rows."""

    share: float  # of the table's rows
    relatives: float  # with how many of them one of its rows shares a value, which is at least 1
    has_exact_counts: bool = False  # whether every row has equally many copies, and those are its relatives
    meaningless: frozenset[int] = frozenset()  # the features of few values that explain no more than relatives do

    def explain_by_relatives(self, sampled_share: float) -> float:
        """Return how many variances of the label the relatives add to what a value explains in a sample.

        The rarer a class, the more of the variance it holds. A sample holds only some of a row's relatives.
        """
        return (1 - self.share) * self.relatives * sampled_share


@dataclass(frozen=True)
class _ClassPairs:
    """Pairs of rows of one class that share a value. The distances are in ranks, as (features, pairs)."""

    rows: np.ndarray  # all rows of the class
    left: np.ndarray
    right: np.ndarray
    distances: np.ndarray
    random_distances: np.ndarray  # of the same rows with other partners, as (features, partners, pairs)
    pairs_per_value: float  # including the pairs that were left out

    @classmethod
    def of(cls, rows: np.ndarray, keys: np.ndarray, numeric: Sequence[np.ndarray]) -> "_ClassPairs | None":
        """Pair up the `rows` of a class by their `keys`. Return None if that gives too few pairs."""
        left, right, _ = pair_rows(keys, len(rows) // _MIN_VALUES)
        if len(left) < _MIN_PAIRS:
            return None
        pairs_per_value, step = len(left) / (len(rows) - len(left)), -(-len(left) // _MAX_PAIRS)
        ends = rows[np.stack([left[::step], right[::step]])]
        first, second = np.stack([rank_values(column[ends.ravel()]).reshape(2, -1) for column in numeric], axis=1)
        shifts = np.arange(1, _PARTNERS + 1) * second.shape[1] // (_PARTNERS + 1)
        to_strangers = np.stack([np.abs(first - np.roll(second, shift, axis=1)) for shift in shifts], axis=1)
        return cls(rows, ends[0], ends[1], np.abs(first - second), to_strangers, pairs_per_value)

    def sum_distances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return for each feature the total distance of the pairs, and that of as many random pairs."""
        return self.distances.sum(axis=1), self.random_distances.sum(axis=(1, 2)) / _PARTNERS

    def mark_independent(self) -> np.ndarray:
        """Return a mask of the features in which the pairs are about as far apart as random pairs."""
        paired, random = self.sum_distances()
        return paired > _MIN_INDEPENDENCE * random

    def mark_near(self, features: np.ndarray, one_in: int) -> np.ndarray:
        """Return a mask of the pairs that are nearer in these features than all but one in so many random pairs."""
        random_distances = np.sort(self.random_distances[features].sum(axis=0), axis=None)
        return self.distances[features].sum(axis=0) < random_distances[len(random_distances) // one_in]

    def count_near(self, real: "_ClassPairs", features: np.ndarray, one_in: int) -> tuple[int, float]:
        """Return how many of the pairs are near, and how many would be by chance or among as many `real` pairs."""
        usual = max(float(real.mark_near(features, one_in).mean()), 1 / one_in)
        return int(self.mark_near(features, one_in).sum()), usual * len(self.left)


@dataclass(frozen=True)
class Suspicion:
    """A class whose pairs are very near more often than those of a `real` class."""

    suspect: _ClassPairs
    real: _ClassPairs
    features: np.ndarray  # a mask of those in which the real pairs are far apart
    excess: float  # how many more of the suspect's pairs are very near than of as many real pairs

    def count_relatives(self) -> float:
        """Return with how many relatives in the sample a row shares its value, less two standard deviations.

        Each feature is also tried alone, since neighbours are near only in those with the largest units.
        """
        shares = [0.0]
        for features in (self.features, *np.eye(len(self.features), dtype=bool)):
            for one_in in (2, _NEAR):
                near, usual = (item.mark_near(features, one_in).mean() for item in (self.suspect, self.real))
                usual = max(usual, 1 / one_in)
                if usual < 0.75:
                    deviation = math.sqrt(usual * (1 - usual) / len(self.suspect.left))
                    shares.append((near - usual - 2 * deviation) / (1 - usual))
        return float(max(shares)) * self.suspect.pairs_per_value

    def is_explained(self, are_grouped: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> bool:
        """Tell whether at least three quarters of the relatives are in the same group of copies."""
        excess = self.suspect.mark_near(self.features, _NEAR) * _NEAR - 1
        return bool(4 * excess[are_grouped(self.suspect.left, self.suspect.right)].sum() >= 3 * excess.sum())

    def find_mixed_class(
        self,
        numeric: Mapping[int, np.ndarray],
        categorical: Sequence[int],
        relatives: float,
        rows: int,
        table: WholeTable,
    ) -> MixedClass | None:
        """Return the suspect class if it is interpolated or has few isolated rows, and otherwise None.

        `relatives` is the estimate from the sample, which has this many `rows`.
        """
        share = len(self.suspect.rows) / rows
        if self._is_interpolated(numeric, table):
            return MixedClass(share, relatives)
        found = self._find_relatives_in_table(numeric, categorical, relatives, table)
        return MixedClass(share, max(relatives, found.count), found.are_exact) if found else None

    def _is_interpolated(self, numeric: Mapping[int, np.ndarray], table: WholeTable) -> bool:
        """Tell whether the class has new values in some feature, or its nearest pairs lie on lines with other rows."""
        suspect = self.suspect
        if any(has_new_values(column, suspect.rows, self.real.rows) for column in numeric.values()):
            return True
        nearest = suspect.distances.sum(axis=0).argsort(kind="stable")
        return lie_on_lines(numeric, suspect.left[nearest], suspect.right[nearest], table.count_lines)

    def _is_near_in_all_features(self) -> bool:
        """Tell whether the pairs are near in every feature, unlike a burst of payments, which is near only in time."""
        paired, random = (item[self.features] for item in self.suspect.sum_distances())
        gains = 1 - paired / random.clip(1)
        return bool(gains.min() >= gains.max() / 3 - 1 / math.sqrt(len(self.suspect.left)))

    def _find_relatives_in_table(
        self, numeric: Mapping[int, np.ndarray], categorical: Sequence[int], relatives: float, table: WholeTable
    ) -> Relatives | None:
        """Return a row's relatives if few of the class's rows are isolated. `relatives` is the sample's estimate."""
        rows, features = self.suspect.rows, dict(compress(numeric.items(), self.features))
        size, real_size = table.count_class(rows), table.count_class(self.real.rows)
        if size < _MIN_SOURCES * (1 + relatives) or not self._is_near_in_all_features():
            return None
        gathered = GatheredClass.of(rows, size, features, categorical[:_MAX_KEY_COLUMNS], table)
        return find_relatives(list(gathered.categorical), gathered.rank(), size, real_size) if gathered else None


def find_meaningless(
    coarse: Mapping[int, np.ndarray], numeric: Iterable[np.ndarray], outcomes: np.ndarray, needed: float
) -> frozenset[int]:
    """Return the `coarse` features whose values explain at most `needed` variances of the outcomes each.

    That must also hold within each value of another such feature, and within each third of a numeric one.
    """
    codes = {feature: np.unique(column, return_inverse=True)[1] for feature, column in coarse.items()}
    thirds = (rank_values(column) * 3 // 1024 for column in numeric)
    meaningless = set(codes)
    for groups in chain([np.zeros(outcomes.shape[1], np.int64)], thirds, codes.values()):
        sizes = np.bincount(groups)
        residuals = [item - (np.bincount(groups, item) / sizes.clip(1))[groups] for item in outcomes]
        limit = needed * math.fsum(add_in_order(item**2) for item in residuals) / len(groups)
        for feature in list(meaningless):
            cells = codes[feature] * len(sizes) + groups
            rows = np.bincount(cells)
            explained = reduce(add, (np.bincount(cells, item) ** 2 for item in residuals)) / rows.clip(1)
            free_values = max(int(np.count_nonzero(rows) - np.count_nonzero(sizes)), 1)
            if add_in_order(explained) > limit * free_values or explained.max() > limit * _MIN_SIGNAL_OF_ONE_VALUE:
                meaningless.remove(feature)
    return frozenset(meaningless)


def split_classes(outcomes: np.ndarray) -> list[np.ndarray]:
    """Return the rows of the largest classes, or of the quarters of a number. `outcomes` has ranks below 1,024."""
    classes = hash_columns(ranks.astype(np.uint64) // 256 for ranks in outcomes)
    values, sizes = np.unique(classes, return_counts=True)
    return [np.flatnonzero(classes == value) for value in values[np.argsort(-sizes, kind="stable")[:_MAX_CLASSES]]]


def find_suspicions(
    classes: Sequence[np.ndarray], categorical: Sequence[np.ndarray], numeric: Sequence[np.ndarray], pool: Executor
) -> list[Suspicion]:
    """Compare the classes on the first column, the first two, and so on. Those with most values come first.

    The more rows a table has, the more columns it takes until many of the rows that share their values are relatives.
    """
    if not numeric:
        return []

    def is_id(column: np.ndarray) -> bool:
        """Tell whether at most one class repeats its values, which leaves none to compare it with."""
        repeats = (len(rows) - int(mark_runs(np.sort(column[rows])).sum()) for rows in classes)
        return sum(count >= _MIN_PAIRS for count in repeats) < 2

    keys = list(islice(dropwhile(is_id, categorical), _MAX_KEY_COLUMNS))
    found = pool.map(lambda last: compare_classes(classes, keys[: last + 1], numeric), range(len(keys)))
    return list(chain.from_iterable(found))


def compare_classes(
    classes: Sequence[np.ndarray],
    keys: Sequence[np.ndarray],
    numeric: Sequence[np.ndarray],
    tries_each_number: bool = False,
) -> list[Suspicion]:
    """Pair up the rows of each class that agree in all `keys`, and compare how near they are in the `numeric` ones."""
    min_ratio = 2 if len(numeric) > 1 else 1.5  # one feature alone tells relatives from other pairs less well
    suspicions = []
    for suspect, real, features in _list_comparisons(classes, keys, numeric, tries_each_number):
        if len(suspect.rows) > 2 * len(real.rows):  # nobody oversamples a class far beyond the others
            continue
        found, expected = suspect.count_near(real, features, _VERY_NEAR)
        if found >= max(_MIN_VERY_NEAR_PAIRS, min_ratio * expected):
            suspicions.append(Suspicion(suspect, real, features, found - expected))
    return suspicions


def has_weak_clusters(classes: Sequence[np.ndarray], key: np.ndarray, numeric: Sequence[np.ndarray]) -> bool:
    """Tell whether the pairs of one class are near more often than chance allows, where those of another are not."""
    for suspect, real, features in _list_comparisons(classes, [key], numeric, tries_each_number=True):
        found, expected = suspect.count_near(real, features, _NEAR)
        if found - expected >= max(expected / 2, _MIN_DEVIATIONS * math.sqrt(expected)):
            return True
    return False


def _list_comparisons(
    classes: Sequence[np.ndarray], keys: Sequence[np.ndarray], numeric: Sequence[np.ndarray], tries_each_number: bool
) -> Iterator[tuple[_ClassPairs, _ClassPairs, np.ndarray]]:
    """Yield the pairs of a suspect and of a real class, with a mask of features in which the real ones are apart."""
    by_class = (_ClassPairs.of(rows, hash_columns(column[rows] for column in keys), numeric) for rows in classes)
    for suspect, real in permutations(filter(None, by_class), 2):
        independent = real.mark_independent()
        for features in [independent, *(np.diag(independent)[independent] if tries_each_number else [])]:
            yield suspect, real, features
