"""Chooses combinations of categorical features by their gain, on a sample that all workers share.

The search fits the label greedily: it subtracts from the residuals each single feature's statistics, and then those of
the best combination, in turn. So a combination gains only what its members and earlier combinations have not explained.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import combinations

import numpy as np

from spark_gbdt.backends.cpu.combining import Grouping, Workspace, group_by_code, sort_by_group
from spark_gbdt.dataset.categories import MAX_FOR_SETS
from spark_gbdt.params.settings import Settings
from spark_gbdt.statistics.outcomes import Outcomes
from spark_gbdt.statistics.rows import RowSample
from spark_gbdt.utils.arrays import add_in_order

_MIN_GAIN = 4.0  # in units of one row's variance, so this is two standard deviations
_MIN_SHARE = 1e-4  # the minimum share of the variance that a combination must explain
_RESCORED_AT_ONCE = 16

Members = tuple[int, ...]  # the features of a combination, ascending


def choose_combinations(
    sample: RowSample,
    unseen_codes: Mapping[int, int],
    outcomes: Outcomes,
    may_combine: Callable[[Members], bool],
    settings: Settings,
    threads: int,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> list[Members]:
    """Return the chosen combinations, best first. The result of a search that is cancelled means nothing.

    `unseen_codes` maps each candidate feature to its code for unseen values.
    """
    features = sorted(unseen_codes)
    with ThreadPoolExecutor(threads) as pool:
        residuals = _Residuals(sample, unseen_codes, outcomes, pool)

        def gains_of(candidates: list[Members]) -> dict[Members, float]:
            candidates = list(filter(may_combine, candidates))
            found = pool.map(lambda members: 0.0 if is_cancelled() else residuals.explain(members), candidates)
            return dict(zip(candidates, found, strict=True))

        for single in _sort_by_gain(gains_of([(feature,) for feature in features])):
            if is_cancelled():
                return []
            residuals.explain(single, subtracts=True)
        gains = gains_of(list(combinations(features, 2)))
        tried, fresh, min_gain = set(gains), set(gains), max(_MIN_GAIN, _MIN_SHARE * len(sample.keys))
        chosen: list[Members] = []
        # Gains mostly fall as the residuals shrink, so only the leading candidates are rescored.
        while ranked := [members for members in _sort_by_gain(gains) if gains[members] >= min_gain]:
            best = ranked[0]
            if best not in fresh:
                stale = [members for members in ranked if members not in fresh][:_RESCORED_AT_ONCE]
                gains, fresh = gains | gains_of(stale), fresh.union(stale)
                continue
            chosen.append(best)
            if len(chosen) == settings.max_combinations:
                break
            may_grow = len(best) < settings.max_combination_size
            residuals.explain(best, subtracts=True, may_grow=may_grow)
            del gains[best]
            fresh = {tuple(sorted({*best, feature})) for feature in features} - tried if may_grow else set()
            gains, tried = gains | gains_of(list(fresh)), tried | fresh
    return chosen


class _Residuals:
    """What the chosen statistics leave unexplained of a sample's outcomes. Threads may measure gains at once."""

    def __init__(self, sample: RowSample, unseen_codes: Mapping[int, int], outcomes: Outcomes, pool: Executor) -> None:
        def prepare(feature: int) -> tuple[Grouping, np.ndarray]:
            grouping = group_by_code(sample.codes[feature], unseen_codes[feature])
            return grouping, sort_by_group(grouping)

        prepared = pool.map(prepare, unseen_codes)
        self._weights = weights = sample.weights.astype(np.float64)
        weights /= add_in_order(weights) / len(weights)
        self._values = np.stack(
            [item - add_in_order(item * weights) / len(item) for item in outcomes.of(sample.labels)]
        )
        self._singles: dict[int, Grouping] = {}
        self._ordered: dict[Members, np.ndarray] = {}  # the rows by group, of each combination that others extend
        for feature, (grouping, ordered) in zip(unseen_codes, prepared, strict=True):
            self._singles[feature], self._ordered[feature,] = grouping, ordered
        self._of_thread = threading.local()

    def explain(self, members: Members, subtracts: bool = False, may_grow: bool = False) -> float:
        """Return a feature's or a combination's gain. `may_grow` allows later calls with one more member."""
        if not hasattr(self._of_thread, "workspace"):
            self._of_thread.workspace = Workspace(len(self._weights))
        workspace: Workspace = self._of_thread.workspace
        if len(members) == 1:
            return workspace.explain(self._singles[members[0]], self._weights, self._values, subtracts)
        others = {last: tuple(item for item in members if item != last) for last in members}
        last = min(
            (item for item in members if others[item] in self._ordered),
            key=lambda item: len(self._ordered[others[item]]),
        )
        grouping = workspace.combine(self._ordered[others[last]], self._singles[last])
        if may_grow:
            self._ordered[members] = sort_by_group(grouping)
        if grouping.count_values() <= MAX_FOR_SETS:
            return 0.0
        return workspace.explain(grouping, self._weights, self._values, subtracts)


def _sort_by_gain(gains: Mapping[Members, float]) -> list[Members]:
    return sorted(gains, key=lambda members: (-gains[members], members))
