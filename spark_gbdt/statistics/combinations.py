"""Chooses combinations of categorical features by their gain, on a sample that all workers share.

The search fits the label greedily: it subtracts from the residuals each single feature's statistics, and then those of
the best combination, in turn. So a combination gains only what its members and earlier combinations have not explained.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import combinations

import numpy as np

from spark_gbdt.backends.cpu.combining import explain, find_groups
from spark_gbdt.dataset.categories import MAX_FOR_SETS
from spark_gbdt.params.settings import Settings
from spark_gbdt.statistics.outcomes import Outcomes
from spark_gbdt.statistics.rows import RowSample

_MIN_GAIN = 4.0  # in units of one row's variance, so this is two standard deviations
_MIN_SHARE = 1e-4  # the minimum share of the variance that a combination must explain
_RESCORED_AT_ONCE = 16
_KEPT_GROUPINGS = 48

Members = tuple[int, ...]  # the features of a combination, ascending


def choose_combinations(
    sample: RowSample,
    unseen_codes: Mapping[int, int],
    outcomes: Outcomes,
    may_combine: Callable[[Members], bool],
    settings: Settings,
    threads: int,
) -> list[Members]:
    """Return the chosen combinations, best first.

    `unseen_codes` maps each candidate feature to its code for unseen values.
    """
    features = sorted(unseen_codes)
    codes = np.stack([sample.codes[feature] for feature in features])
    for feature_codes, feature in zip(codes, features, strict=True):
        rare = np.flatnonzero(feature_codes == unseen_codes[feature])
        feature_codes[rare] = -1 - rare  # give each a unique code, since such rows share no category
    weights = sample.weights.astype(np.float64)
    weights /= weights.cumsum()[-1] / len(weights)  # `sum` adds in an order that depends on the machine
    residuals = np.stack(
        [outcome - (outcome * weights).cumsum()[-1] / len(outcome) for outcome in outcomes.of(sample.labels)]
    )

    @lru_cache(_KEPT_GROUPINGS)  # half of the work, which a subtraction would otherwise repeat on one thread
    def group(members: Members) -> tuple[np.ndarray, int]:
        return find_groups(codes, np.array(members))

    def gain(members: Members, subtracts: bool = False) -> float:
        groups, count = group(members)
        return (
            explain(groups, count, weights, residuals, subtracts) if len(members) == 1 or count > MAX_FOR_SETS else 0.0
        )

    with ThreadPoolExecutor(threads) as pool:

        def gains_of(candidates: list[Members]) -> dict[Members, float]:
            candidates = [members for members in candidates if may_combine(tuple(features[index] for index in members))]
            return dict(zip(candidates, pool.map(gain, candidates), strict=True))

        for single in _sort_by_gain(gains_of([(index,) for index in range(len(features))])):
            gain(single, subtracts=True)
        gains = gains_of(list(combinations(range(len(features)), 2)))
        tried, fresh, min_gain = set(gains), set(gains), max(_MIN_GAIN, _MIN_SHARE * len(weights))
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
            gain(best, subtracts=True)
            del gains[best]
            larger = {tuple(sorted({*best, index})) for index in range(len(features))} - tried
            fresh = larger if len(best) < settings.max_combination_size else set()
            gains, tried = gains | gains_of(list(fresh)), tried | fresh
    return [tuple(features[index] for index in members) for members in chosen]


def _sort_by_gain(gains: Mapping[Members, float]) -> list[Members]:
    return sorted(gains, key=lambda members: (-gains[members], members))
