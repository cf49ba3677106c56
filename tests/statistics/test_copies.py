"""Copied rows, and rows that a model has seen, must not show a row its own label."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.metrics import roc_auc_score

from scripts.benchmarks.oversampling import TABLES, drop_meaningless, fit_spark_gbdt, make_tables, score
from spark_gbdt import train
from spark_gbdt.features.roles import Roles
from tests.fitting import loss
from tests.statistics.test_statistics import derive
from tests.tables import copied_table

COPIED = copied_table()
ROLES = Roles("label", ("x", "z", "id", "shop"), task="classification")


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.sampled(4)
def test_meaningless_columns_cost_under_two_hundredths(name):
    task, (table, test) = TABLES[name][0], make_tables(name, 3000, seed=0, test_rows=5000)
    with_them, without = (
        score(task, test["label"].to_numpy(), fit_spark_gbdt(task, item, test, max_iter=30))
        for item in (table, drop_meaningless(table))
    )
    assert with_them > without - 0.02


def append_days(table, days):
    return table.append_column("day", [days])


@pytest.mark.parametrize(
    ("table", "roles"),
    [
        (COPIED, ROLES),
        (COPIED, replace(ROLES, weight="weight")),
        (append_days(COPIED, np.arange(len(COPIED)) * 7 % 1000), replace(ROLES, time="day")),
        (append_days(COPIED, np.arange(len(COPIED)) % 97), replace(ROLES, query="day", task="ranking")),
    ],
    ids=["plain", "weights", "times", "queries"],
)
def test_no_row_sees_or_counts_its_copies(table, roles, device):
    table = table.set_column(2, "label", [table["label"].to_numpy().astype(np.int32)])
    statistics, _, training, _ = derive(table, roles, device, max_combinations=0)
    assert [statistic.features for statistic in statistics] == [(2,), (3,)]
    assert not training[:, :3].any()
    _, firsts, sources = np.unique(table["id"].to_numpy(), return_index=True, return_inverse=True)
    assert np.array_equal(training, training[firsts[sources]])
    assert training[:, 3].any()


def test_the_stored_statistics_are_those_of_the_table_without_copies(device):
    distinct = COPIED.take(np.unique(COPIED["id"].to_numpy(), return_index=True)[1])
    found, expected = (derive(table, ROLES, device, max_combinations=0)[0] for table in (COPIED, distinct))
    for statistic, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(statistic.values, other.values, atol=1e-6)


def test_copies_do_not_decide_which_values_a_row_sees():
    """Three rows keep a value here, which a shop reaches with one other row only if one of the two is copied."""
    training = derive(COPIED, ROLES, max_combinations=0, exportable_to="onnx")[2]
    assert set(np.unique(training[:, 5])[:2]) == {0, 2}


def copy_exactly(table):
    _, firsts, sources = np.unique(table["id"].to_numpy(), return_index=True, return_inverse=True)
    return table.take(firsts[sources])


def test_copies_are_found_in_sparse_rows():
    table = copy_exactly(COPIED)
    ids = table["id"].to_numpy().astype(float) + 1
    matrix = scipy.sparse.csr_matrix(np.column_stack([table["x"], ids, table["z"], np.zeros((len(ids), 60))]))
    booster = train(matrix, table["label"].to_numpy(), categorical=[1], max_iter=5)
    assert not booster._contents.statistics


def test_copies_are_found_in_a_sample_of_a_large_table():
    table = copy_exactly(copied_table(60_000)).select(["x", "z", "id", "label"])
    assert not train(table, "label", max_iter=2)._contents.statistics


def visits(customers, visits_each, changes, seed):
    """The visits of customers, whose label changes in this share of them. Other seeds have other customers."""
    random = np.random.default_rng(seed)
    income = random.normal(size=customers)
    label = income + random.logistic(size=customers) > 1
    who = random.integers(0, customers, customers * visits_each)
    columns = {"id": (who + seed * customers).astype(str), "income": income[who], "spent": random.normal(size=len(who))}
    return pa.table(columns | {"label": label[who] ^ (random.random(len(who)) < changes)})


@pytest.mark.parametrize("changes", [0, 0.03])
@pytest.mark.parametrize(("customers", "visits_each"), [(1000, 8), (200, 40)])
def test_an_id_whose_rows_differ_still_predicts_those_who_come_again(customers, visits_each, changes, device):
    table, strangers = visits(customers, visits_each, changes, seed=0), visits(3000, 1, changes, seed=1)
    booster = train(table[:4000], "label", max_iter=20, device=device)
    assert roc_auc_score(table["label"][4000:], booster.predict(table[4000:])) > 0.98 - 1.5 * changes
    assert roc_auc_score(strangers["label"], booster.predict(strangers)) > 0.65


def test_such_an_id_may_be_null_or_have_dropped_values():
    table = visits(1000, 6, 0, seed=0)
    is_null = table["income"].to_numpy() < -1
    table = table.set_column(0, "id", pa.array(table["id"].to_numpy(), mask=is_null))
    booster = train(table[:5000], "label", max_iter=20, exportable_to="onnx")
    test = table[5000:].filter(~is_null[5000:])
    assert roc_auc_score(test["label"], booster.predict(test)) > 0.95


def test_a_refit_on_rows_that_the_model_has_seen(device):
    random = np.random.default_rng(0)
    x, ids = random.normal(size=12_000), random.integers(0, 2500, 12_000)
    label = x + 1.5 * random.normal(size=2500)[ids] + random.logistic(size=len(x)) > 1
    table, settings = pa.table({"x": x, "id": ids.astype(str), "label": label}), {"max_iter": 30, "device": device}
    first, test = train(table[:5000], "label", **settings), table[7000:]
    for rows in (table[:5000], table[:6000], table[2000:7000], table[5000:7000]):
        refitted = train(rows, "label", initial_model=first, refit=True, **settings)
        before, after = (loss("logistic", label[7000:], item.predict(test)) for item in (first, refitted))
        assert after < before + 0.005


@pytest.mark.parametrize(("numbers", "values"), [(1, 10**9), (2, 1000)], ids=["an id", "a category"])
@pytest.mark.parametrize("copies", ["one class", "all rows", "with replacement", "with row ids"])
def test_the_trees_do_not_lean_on_a_category_that_exact_copies_share(numbers, values, copies):
    random = np.random.default_rng(0)
    x = random.normal(size=(numbers, 3000))
    label = random.random(3000) < 1 / (1 + np.exp(2.5 - 1.5 * x[0]))
    table = pa.table({f"x{index}": column for index, column in enumerate(x)} | {"label": label})
    table = table.append_column("id", [[f"u{value}" for value in random.integers(0, values, 3000)]])
    counts = {"all rows": 3, "with replacement": np.where(label, random.poisson(5, 3000), 1)}
    table = table.take(np.repeat(np.arange(3000), counts.get(copies, np.where(label, 5, 1))))
    if copies == "with row ids":
        table = table.append_column("row", [random.permutation(len(table))])
    gains = train(table, "label", max_iter=30, device="cpu").feature_importance("gain")
    assert gains["id"] < 0.2 * sum(gains.values())
