"""The kernels of the searches for combinations and for copies, against plain versions of what they compute."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import train
from spark_gbdt.backends.cpu.combining import Workspace, group_by_code, sort_by_group
from spark_gbdt.backends.cpu.pairing import compare_pairs
from spark_gbdt.statistics import builder
from spark_gbdt.statistics.copies.pairs import hash_columns, pair_rows

UNSEEN = 40


def draw_codes(rows, values):
    """Three skewed features. With enough values, they also have the codes of unseen values and of null."""
    return (values * np.random.default_rng(0).random((3, rows)) ** 2).astype(np.int32)


def list_keys(codes):
    return [row if UNSEEN in values else tuple(values) for row, values in enumerate(codes.T.tolist())]


def combine(codes, workspace):
    grouping = group_by_code(codes[0], UNSEEN)
    for other in codes[1:]:
        grouping = workspace.combine(sort_by_group(grouping), group_by_code(other, UNSEEN))
    return grouping


def regress(keys, weights, outcome):
    """Return the gain and the residuals."""
    sums, means, sizes = defaultdict(lambda: np.zeros(2)), np.zeros(len(keys)), Counter(keys)
    for row, key in enumerate(keys):
        means[row] = sums[key][0] / (sums[key][1] + 4)
        sums[key] += weights[row] * outcome[row], weights[row]
    rarities = np.array([sizes[key] for key in keys]) ** -0.5
    rarities -= np.average(rarities, weights=weights)
    step = max(weights @ (outcome * means), 0) / (weights @ means**2)
    left = outcome - min(step, 1) * means
    rarity_step = weights @ (left * rarities) / (weights @ rarities**2)
    explained = step**2 * (weights @ means**2) + rarity_step**2 * (weights @ rarities**2)
    return explained / np.mean((weights * outcome) ** 2), left - rarity_step * rarities


@pytest.mark.parametrize("members", [1, 2, 3])
@pytest.mark.parametrize("values", [1, 5, UNSEEN + 2])
@pytest.mark.parametrize("rows", [1, 2, 3, 10, 1001])
def test_rows_share_a_group_if_they_share_their_known_values(rows, values, members):
    codes = draw_codes(rows, values)[:members]
    keys, grouping = list_keys(codes), combine(codes, Workspace(rows))
    sizes = Counter(keys)
    assert [grouping.sizes[group] if group else 1 for group in grouping.groups] == [sizes[key] for key in keys]
    assert grouping.count_values() == len(sizes) == len(set(zip(keys, grouping.groups.tolist(), strict=True)))


@pytest.mark.parametrize("members", [1, 2, 3])
def test_gains_are_those_of_a_weighted_regression_in_any_order_of_the_members(members):
    random, codes, workspace = np.random.default_rng(1), draw_codes(3001, UNSEEN + 2)[:members], Workspace(3001)
    weights = random.random(3001)
    weights /= weights.mean()
    residuals = random.normal(size=(2, 3001)) + codes.sum(axis=0) % 2 - 0.5
    gains, left = zip(*(regress(list_keys(codes), weights, outcome) for outcome in residuals), strict=True)
    gain = workspace.explain(combine(codes, workspace), weights, residuals, subtracts=False)
    assert gain == pytest.approx(np.mean(gains), rel=1e-10)
    assert workspace.explain(combine(codes[::-1], workspace), weights, residuals, subtracts=True) == gain
    np.testing.assert_allclose(residuals, left, atol=1e-12)


@pytest.mark.parametrize("max_rows", [1, 3, 2000])
def test_pairs_are_compared_as_if_they_were_listed(max_rows):
    random = np.random.default_rng(0)
    columns = [random.integers(0, 30, 2000, np.uint32), random.integers(0, 30, 2000, np.uint64) << np.uint64(40)]
    outcomes, expected = random.integers(0, 1024, (2, 2000)), random.integers(0, 10**6, 2000)
    left, right, _ = pair_rows(hash_columns(columns), max_rows)
    sums = ((outcomes[:, left] - outcomes[:, right]) ** 2).sum(), (expected[left] + expected[right]).sum()
    assert compare_pairs(columns, outcomes, expected, max_rows) == sums


def test_a_fit_without_room_for_every_possible_combination_gives_the_same_model(monkeypatch):
    random = np.random.default_rng(0)
    codes = random.integers(0, [[30], [40], [900]], (3, 6000))
    label = random.normal(size=(30, 40))[codes[0], codes[1]] + random.normal(size=900)[codes[2]]
    table = pa.table([*codes.astype(str), label], ["a", "b", "c", "label"])
    roomy = train(table, max_iter=3)
    assert {len(statistic.features) for statistic in roomy._contents.statistics} >= {1, 2}
    monkeypatch.setattr(builder, "_SHARE_FOR_UNKNOWN_TABLES", 0)
    assert train(table, max_iter=3).fingerprint() == roomy.fingerprint()
