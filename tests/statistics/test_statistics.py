"""Target statistics, counters and combinations: against a plain reference, and by what they must never do."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import DataError, train
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.load import read_dataset
from spark_gbdt.dataset.raw_rows import rows_of_table
from spark_gbdt.dataset.row_keys import add_keys
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.target_statistics import TargetStatisticEncoder
from spark_gbdt.params.settings import Settings
from spark_gbdt.statistics.builder import add_statistics
from spark_gbdt.statistics.outcomes import Outcomes
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.memory import SpillFolder
from tests.fitting import loss
from tests.tables import IDS, id_table

TABLE = id_table(1500)
TABLE = TABLE.filter(TABLE["weight"].to_numpy() > 0)
ROLES = Roles("late", tuple(IDS["features"]), tuple(IDS["categorical"]))


def derive(table, roles, device="cpu", **settings):
    """The statistics, the rows' keys, and their derived features when training and when scored."""
    with open_backend(device, 1) as backend, SpillStore(SpillFolder()) as spill_store:
        settings, alone = Settings(**settings), SingleProcess()
        dataset = read_dataset([rows_of_table(table, roles)], roles, settings, spill_store, backend, alone)
        plain = dataset.training[0].load_matrix()
        add_keys(dataset.training, 0, backend, alone)
        dataset, _ = add_statistics(dataset, settings, SpillFolder(), backend, alone)
        scored = TargetStatisticEncoder(dataset.statistics, dataset.schema.categories, backend.to_device).transform(
            plain
        )
        matrices = (to_host(item)[:, plain.shape[1] :] for item in (dataset.training[0].load_matrix(), scored))
        return dataset.statistics, to_host(dataset.training[0].keys), *matrices


def rounded_down(count):
    return max(step for power in range(20) for step in (0, 2**power, 1.5 * 2**power) if step <= count)


def reference(values, outcomes, weights, priors, order_keys, has_times):
    """As docs/guides/categories.md states it. Returns the derived features when training and when scored."""
    weights, rows_by_value = weights / weights.mean(), defaultdict(list)
    for row, value in enumerate(values):
        rows_by_value[value].append(row)
    centred = [outcome - np.average(outcome, weights=weights) for outcome in outcomes]

    def means(rows):
        return [item[rows] @ weights[rows] / (weights[rows].sum() + prior) for item in centred for prior in priors]

    training, scored = [], []
    for row, value in enumerate(values):
        alike = np.array(rows_by_value[value])
        earlier = alike[order_keys[alike] < order_keys[row]]
        others = (
            len(earlier) * len(values) / max(1, (order_keys < order_keys[row]).sum()) if has_times else len(alike) - 1
        )
        training.append([*means(earlier), rounded_down(others)])
        scored.append([*means(alike), rounded_down(len(alike))])
    return np.array(training), np.array(scored)


@pytest.mark.parametrize("time", [None, "day"])
@pytest.mark.parametrize(("label", "weight"), [("late", None), ("amount", "weight"), ("grade", "weight")])
@pytest.mark.sampled(4)
def test_against_a_plain_reference(label, weight, time, device):
    task = "regression" if label == "amount" else "classification"
    statistics, keys, *found = derive(TABLE, replace(ROLES, label=label, weight=weight, time=time, task=task), device)
    labels = TABLE[label].to_numpy().astype(float)
    outcomes, priors = [labels.clip(*np.sort(labels)[[1, -2]])], (0.5, 5)
    if label == "grade":
        outcomes, priors = [*(labels % 16 == digit for digit in range(16)), labels < 16, labels >= 16], (2,)
    weights = TABLE[weight].to_numpy() if weight else np.ones(len(TABLE))
    order_keys = TABLE[time].to_numpy() if time else keys
    expected = []
    for statistic in statistics:
        values = list(zip(*(TABLE[ROLES.features[feature]].to_pylist() for feature in statistic.features), strict=True))
        expected.append(reference(values, outcomes, weights, priors, order_keys, bool(time)))
    assert {len(statistic.features) for statistic in statistics} >= ({1} if label == "grade" else {1, 2})
    for item, parts in zip(found, zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(item, np.hstack(parts), atol=2e-6)


def test_no_row_learns_from_its_own_time_or_a_later_one(device):
    roles, days = replace(ROLES, time="day"), TABLE["day"].to_numpy()
    is_past, labels = days < np.sort(days)[700], TABLE["late"].to_numpy()
    labels = labels.copy()
    labels[~is_past] = np.roll(labels[~is_past], 1)  # the mean of all rows, which is the prior, stays
    changed = TABLE.drop_columns("late").append_column("late", [labels])
    before, after = (derive(table, roles, device, max_combinations=0)[2] for table in (TABLE, changed))
    up_to_then = days <= np.sort(days)[700]
    assert np.array_equal(before[up_to_then], after[up_to_then])
    assert not np.array_equal(before, after)


def test_an_instant_has_one_place_whatever_its_type():
    days = TABLE["day"]
    forms = [days, days.cast(pa.timestamp("ms")), days.cast(pa.int32()).to_numpy() - 19_030.5]
    found = [
        derive(
            TABLE.append_column("at", [form] if isinstance(form, np.ndarray) else form),
            replace(ROLES, time="at"),
            max_combinations=0,
        )[2]
        for form in forms
    ]
    assert np.array_equal(found[0], found[1]) and np.array_equal(found[0], found[2])


def test_many_classes_need_few_outcomes():
    assert [Outcomes(classes).count for classes in (2, 3, 16, 17, 256, 10_000)] == [1, 3, 16, 18, 32, 51]
    described = np.column_stack(list(Outcomes(300).of(np.arange(300.0))))
    assert len(np.unique(described, axis=0)) == 300


def parities(columns, values, rows=30_000):
    """The label is a random function of the first `columns` features together, and of no fewer."""
    random = np.random.default_rng(0)
    ids = random.integers(0, values, (5, rows))
    label = random.choice([-1.0, 1.0], [values] * columns)[tuple(ids[:columns])] + random.normal(0, 0.3, rows)
    table = pa.table({name: item.astype(str) for name, item in zip("abcde", ids, strict=True)} | {"label": label})
    return table[: rows * 5 // 6], table[rows * 5 // 6 :]


def held_out_loss(booster, test):
    return loss(booster.objective, test["label"].to_numpy(), booster.predict(test))


def combinations_of(booster):
    return [statistic.features for statistic in booster._contents.statistics if len(statistic.features) > 1]


def test_the_pair_that_matters_is_found_and_its_members_share_the_importance(device):
    table, test = parities(2, 70)
    booster = train(table, max_iter=50, device=device)
    assert combinations_of(booster)[-1] == (0, 1)
    assert (
        held_out_loss(booster, test) < 0.15 < 0.9 < held_out_loss(train(table, max_combinations=0, max_iter=50), test)
    )
    gains = booster.feature_importance()
    assert list(gains) == list("abcde")
    assert sum(gains.values()) == pytest.approx(booster._contents.forest.gains.sum())
    assert [gains[name] / sum(gains.values()) for name in "ab"] == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_caps_on_combinations():
    table, _ = parities(3, 12)
    assert (0, 1, 2) in combinations_of(train(table, max_iter=9))
    assert {len(item) for item in combinations_of(train(table, max_iter=9, max_combination_size=2))} == {2}
    assert len(combinations_of(train(table, max_iter=9, max_combinations=1))) == 1
    assert not combinations_of(train(table, max_iter=9, column_encodings=dict.fromkeys("abcd", "sets")))
    capped = train(table, max_iter=9, max_combination_entries=900)._contents.statistics
    assert 500 < sum(len(statistic.keys) for statistic in capped) <= 900


def test_a_model_keeps_no_table_that_no_tree_uses():
    ids = np.arange(6000)
    table = pa.table({"id": (ids // 2).astype(str), "x": ids % 2, "label": ids % 2})
    booster = train(table, max_iter=3)
    assert len(booster.to_bytes()) < 3000  # less than a byte for each id
    assert np.array_equal(booster.predict(table) > 0.5, ids % 2)


POLICIES = {
    "depthwise": {},
    "leafwise": {"grow_policy": "leafwise"},
    "oblivious": {"grow_policy": "oblivious"},
    "ordered": {"grow_policy": "oblivious", "boosting_type": "ordered"},
    "forest": {"boosting_type": "forest", "colsample_by_node": 1},  # else any useless column takes others' draws
}


def with_useless_ids(objective, rows_per_id, rows=25_000):
    random = np.random.default_rng(rows_per_id)
    values = random.normal(size=(4, rows))
    signal = values[0] * values[1] + np.abs(values[2]) + random.normal(size=rows)
    label = {"squared": signal, "logistic": signal > 1, "softmax": np.digitize(signal, [0, 1.5])}[objective]
    ids = (random.permutation(rows) // rows_per_id).astype(str)
    table = pa.table({f"x{number}": item for number, item in enumerate(values)} | {"id": ids, "label": label})
    return table[: rows * 4 // 5], table[rows * 4 // 5 :]


each_useless_id = pytest.mark.parametrize(
    ("objective", "policy", "rows_per_id"),
    [
        (objective, policy, rows_per_id)
        for objective, policies in {"logistic": POLICIES, "squared": ["depthwise"], "softmax": ["depthwise"]}.items()
        for policy in policies
        for rows_per_id in (1, 10)
    ],
)


@each_useless_id
@pytest.mark.sampled(7)
def test_a_column_of_ids_that_mean_nothing_costs_under_a_hundredth(objective, policy, rows_per_id):
    table, test = with_useless_ids(objective, rows_per_id)
    settings = POLICIES[policy] | {"objective": objective, "max_iter": 100}
    with_ids, without = (held_out_loss(train(item, **settings), test) for item in (table, table.drop_columns("id")))
    assert with_ids < 1.01 * without


@each_useless_id
@pytest.mark.sampled(5)
def test_such_a_column_alone_is_as_good_as_a_constant(objective, policy, rows_per_id):
    table, test = with_useless_ids(objective, rows_per_id)
    booster = train(table, features=["id"], objective=objective, **POLICIES[policy])
    constant = loss(objective, test["label"].to_numpy(), booster.predict(test, num_trees=0))
    assert held_out_loss(booster, test) < 1.01 * constant


def test_oversampled_rows_get_no_combination_that_singles_them_out():
    random = np.random.default_rng(0)
    x = np.column_stack([random.normal(size=6000), random.integers(0, 500, (6000, 2))])
    y = x[:, 0] + random.logistic(size=len(x)) > 1
    rows = np.append(np.arange(4000), np.flatnonzero(y[:4000]))
    booster = train(x[rows], y[rows], categorical=[1, 2], max_iter=30)
    assert all(len(item.features) == 1 for item in booster._contents.statistics)
    assert loss("logistic", y[4000:], booster.predict(x[4000:])) < 0.62


@pytest.mark.parametrize("form", [lambda ids: ids[:, None], lambda ids: pa.table({"f0": ids})], ids=["matrix", "table"])
def test_null_is_a_value_even_if_all_others_are_rare(form, device):
    ids = np.where(np.arange(2000) % 2, np.arange(2000), np.nan)
    booster = train(form(ids), np.isnan(ids), categorical=[0], max_categories=10, max_iter=30, device=device)
    null, unseen = booster.predict(form(np.array([np.nan, -5])))
    assert null > 0.9 > 0.1 > unseen


def test_hashed_ids_keep_all_their_bits():
    ids = np.uint64(2**64 - 1) - np.arange(2000, dtype=np.uint64) % np.uint64(100)
    table = pa.table({"id": ids, "label": ids % np.uint64(2) == 0})
    assert np.array_equal(train(table, categorical=["id"], max_iter=10).predict(table) > 0.5, table["label"])
    matrix, label = ids[:, None], table["label"].to_numpy()
    assert np.array_equal(train(matrix, label, categorical=[0], max_iter=10).predict(matrix) > 0.5, label)


def test_one_time_for_all_rows_is_an_error():
    with pytest.raises(DataError, match="The rows have one time"):
        train(TABLE, "late", **IDS, time=np.zeros(len(TABLE)))
