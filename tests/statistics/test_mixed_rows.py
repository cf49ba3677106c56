"""Rows that SMOTE-NC has mixed must not show each other their label, and real clusters must keep their statistics."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from scripts.benchmarks.copied_rows import draw_rows, interpolate, with_one_number
from scripts.benchmarks.oversampling import drop_meaningless, make_tables
from spark_gbdt import train
from spark_gbdt.statistics.copies import groups, whole_table
from tests.tables import interpolated_table

NUMBERS, CATEGORIES = [f"x{number}" for number in range(5)], ["branch", "device", "town", "shop"]


@pytest.fixture
def find_mixed_class(monkeypatch):
    """Return a function that fits a table, and returns the mixed class that the fit found."""
    rules, examine = [], groups.examine
    monkeypatch.setattr(groups, "examine", lambda *args: rules.append(examine(*args)) or rules[-1])

    def find(columns, features=(*NUMBERS, *CATEGORIES)):
        train(pa.table({name: columns[name] for name in [*features, "label"]}), "label", max_iter=1)
        return rules[-1][0] and rules[-1][0].mixed_class

    return find


def oversample(change=lambda columns: {}, rows=3000, task="binary"):
    random = np.random.default_rng(0)
    columns = draw_rows(rows, task, random)
    return interpolate(columns | change(columns), random, borrows=True)


def test_smote_nc_without_an_id_or_round_numbers_is_as_good_as_without_categories(device):
    table, test = make_tables("SMOTE-NC, no id", 5000, seed=0, test_rows=5000)
    assert roc_auc_score(test["label"], train(table, "label", max_iter=50, device=device).predict(test)) > 0.78


@pytest.mark.parametrize(
    "change",
    [
        lambda columns: {},
        lambda columns: {"x4": columns["x4"] * 1000},
        lambda columns: {name: columns[name] + 100 for name in NUMBERS},
        lambda columns: {"shop": np.where(columns["id"] < "5", "none", columns["shop"])},
    ],
    ids=["plain", "one large unit", "far from zero", "a frequent value"],
)
def test_the_relatives_of_a_mixed_row_are_counted(change, find_mixed_class):
    columns = oversample(change)
    found = find_mixed_class(columns)
    assert found.share == pytest.approx(columns["label"].mean())
    assert 2.5 < found.relatives < 5.5  # each row with label 1 has become five


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_mixed_rows_are_found_in_other_tasks(task, find_mixed_class):
    assert find_mixed_class(oversample(task=task))


def test_mixed_rows_are_found_beside_nulls_and_numbers_that_were_cut_off(find_mixed_class):
    columns = oversample()
    changed = {"x0": np.floor(columns["x0"] * 1e5), "x1": np.where(columns["x4"] > 0, np.nan, columns["x1"])}
    assert find_mixed_class(columns | changed)


def test_one_number_is_enough_if_the_real_rows_round_it(find_mixed_class):
    columns = oversample(lambda columns: {name: columns[name].round(2) * (name == "x0") for name in NUMBERS})
    assert find_mixed_class(columns, ["x0", *CATEGORIES])


def test_mixed_rows_are_found_in_a_sample_of_a_larger_table(find_mixed_class, monkeypatch):
    monkeypatch.setattr(groups, "_SAMPLE_FACTOR", 30)
    assert 2.5 < find_mixed_class(oversample(rows=12_000)).relatives < 5.5


def test_the_table_of_the_parity_tests_has_mixed_rows(find_mixed_class):
    assert find_mixed_class(interpolated_table(), ["x", "z", "shop", "kind"])
    assert find_mixed_class(interpolated_table(z_scale=0), ["x", "shop", "kind"])


@pytest.mark.parametrize(
    "name", ["SMOTE-NC, one number", "SMOTE-NC, doubled", "jitter, one number", "jitter, one number, 40 values"]
)
def test_rows_without_signs_of_interpolation_are_as_good_as_without_categories(name, device):
    table, test = make_tables(name, 5000, seed=0, test_rows=5000)
    with_them, without = (train(item, "label", max_iter=50, device=device) for item in (table, drop_meaningless(table)))
    assert all(len(item.features) > 1 for item in with_them._contents.statistics)
    assert (
        roc_auc_score(test["label"], with_them.predict(test))
        > roc_auc_score(test["label"], without.predict(test)) - 0.02
    )


def oversample_one_number(rows, change=lambda columns: {}):
    random = np.random.default_rng(0)
    columns = draw_rows(rows, "binary", random)
    return with_one_number(partial(interpolate, borrows=True))(columns | change(columns), random)


def test_isolated_rows_are_counted_in_a_part_of_a_large_class(find_mixed_class, monkeypatch):
    monkeypatch.setattr(groups, "_SAMPLE_FACTOR", 30)
    monkeypatch.setattr(whole_table, "_MAX_GATHERED_ROWS", 2000)
    assert 2.5 < find_mixed_class(oversample_one_number(12_000), ["x0", *CATEGORIES]).relatives < 5.5


@pytest.mark.parametrize(
    "signal",
    [
        lambda x, branch, device: 2 * x * (-1) ** device,
        lambda x, branch, device: x + 2 * (device == 7),
        lambda x, branch, device: 1.5 * (-1) ** (branch + device),
    ],
    ids=["with a number", "in one value", "with a category"],
)
def test_a_coarse_feature_with_a_signal_is_not_taken_for_meaningless(signal, find_mixed_class):
    def add_signal(columns):
        random = np.random.default_rng(1)
        margin = signal(columns["x0"], columns["branch"].astype(int) % 2, columns["device"].astype(int))
        label, noise = margin + random.logistic(size=5000) > 3, random.integers(0, 20, 5000).astype(str)
        return {
            "label": label,
            "is_rare": label,
            "branch": (columns["branch"].astype(int) % 2).astype(str),
            "town": noise,
        }

    found = find_mixed_class(oversample(add_signal, rows=5000))
    assert found.meaningless - {5} == {7}


def clustered(rows, seed):
    """Most rows with label 1 belong to one of 100 clusters, each with its own numbers and favourite categories."""
    columns, random = draw_rows(rows, "binary", np.random.default_rng(seed)), np.random.default_rng(seed + 1)
    members = np.flatnonzero(columns["is_rare"] & (random.random(rows) < 0.8))
    clusters, centres = random.integers(0, 100, len(members)), draw_rows(100, "binary", np.random.default_rng(9))
    for name in NUMBERS:
        columns[name][members] = centres[name][clusters] + random.normal(0, 0.3, len(members))
    for name in CATEGORIES:
        is_loyal = random.random(len(members)) < 0.7
        columns[name][members[is_loyal]] = centres[name][clusters[is_loyal]]
    return columns


@pytest.mark.parametrize(
    "change",
    [
        lambda columns: {},
        lambda columns: {name: columns[name].round(1) for name in NUMBERS},
        lambda columns: {name: columns[name].round(2) * (name < "x2") for name in NUMBERS},
        lambda columns: {name: (columns[name] * 16).round() for name in NUMBERS},
        lambda columns: {name: columns["x0"] * factor for factor, name in enumerate(NUMBERS, 1)},
    ],
    ids=["plain", "on a grid", "on a fine grid in a plane", "whole numbers", "multiples of one number"],
)
def test_real_clusters_are_not_taken_for_mixed_rows(change, find_mixed_class):
    columns = clustered(6000, seed=0)
    assert not find_mixed_class(columns | change(columns))


def undersample_rings(rings=150, share=1, loyalty=1, near=("x0",), shared=CATEGORIES, favourites=1):
    """Half of the rows have label 1. A `share` of those are in rings, which have their own numbers and categories."""
    random = np.random.default_rng(0)
    columns, centres = draw_rows(3000, "binary", random), draw_rows(rings * favourites, "binary", random)
    columns["label"] = np.arange(3000) < 1500
    members = np.arange(int(1500 * share))
    ring = random.integers(0, rings, len(members))
    for name in near:
        columns[name][members] = centres[name][ring] + random.normal(0, 0.02, len(members))
    for name in shared:
        values = centres[name][ring + rings * random.integers(0, favourites, len(members))]
        columns[name][members] = np.where(random.random(len(members)) < loyalty, values, columns[name][members])
    return columns


@pytest.mark.parametrize(
    ("rings", "features"),
    [
        ({"share": 0.7}, ["x0", "town"]),
        ({"share": 0.6, "favourites": 3}, ["x0", *CATEGORIES]),
        ({"loyalty": 0.8}, ["x0", *CATEGORIES]),
        ({"shared": ["shop"]}, ["x0", *CATEGORIES]),
        ({}, ["x0", "x1", "town"]),
        ({"rings": 10, "favourites": 3, "near": NUMBERS}, [*NUMBERS, "town", "shop"]),
    ],
    ids=["rows outside", "several favourites", "the same relatives", "one category", "one of two numbers", "few kinds"],
)
def test_real_rings_in_a_balanced_table_are_not_taken_for_mixed_rows(rings, features, find_mixed_class):
    assert not find_mixed_class(undersample_rings(**rings), features)


@pytest.mark.parametrize("rows", [3000, 2250, 2900])
def test_a_class_that_is_all_clusters_is_real_even_if_the_classes_are_in_a_round_ratio(rows, find_mixed_class):
    columns = {name: values[-rows:] for name, values in undersample_rings(rings=200, shared=["device"]).items()}
    assert not find_mixed_class(columns, ["x0", "device"])


@pytest.mark.parametrize("share", [0.2, 1])
def test_bursts_that_differ_in_one_number_are_not_taken_for_mixed_rows(share, find_mixed_class):
    columns, random = clustered(6000, seed=0), np.random.default_rng(0)
    is_repeated = columns["is_rare"] & (random.random(6000) < share / 4)
    sources = np.repeat(np.arange(6000), np.where(is_repeated, 4, 1))
    columns = {name: values[sources] for name, values in columns.items()}
    columns["x0"] += random.normal(0, 0.01, len(sources))
    columns["device"] = random.integers(0, 40, len(sources)).astype(str)
    assert not find_mixed_class(columns)


def test_a_strong_signal_keeps_its_statistics():
    def add_signal(columns):
        label = (
            columns["x0"] + 4 * (columns["town"].astype(int) % 5 == 0) + np.random.default_rng(1).logistic(size=4000)
        )
        return {"label": label > 4, "is_rare": label > 4}

    columns = oversample(add_signal, rows=4000)
    booster = train(pa.table({name: columns[name] for name in [*NUMBERS, *CATEGORIES, "label"]}), "label", max_iter=10)
    kept = [item.features for item in booster._contents.statistics]
    assert (7,) in kept
    assert all(7 in features for features in kept)


@pytest.mark.parametrize("numbers", [2, 5])
def test_the_duplicates_among_whole_numbers_do_not_make_mixed_rows_count_as_originals(numbers, monkeypatch):
    results, examine = [], groups.examine
    monkeypatch.setattr(groups, "examine", lambda *args: results.append(examine(*args)) or results[-1])
    random, names = np.random.default_rng(0), NUMBERS[:numbers]
    columns = {
        name: values for name, values in draw_rows(3000, "binary", random).items() if name not in NUMBERS[numbers:]
    }
    columns = interpolate(columns | {name: (columns[name] * 20).round() for name in names}, random, True, copies=30)
    table = pa.table(
        {name: columns[name].round() for name in names} | {name: columns[name] for name in ("town", "label")}
    )
    train(table, "label", max_iter=1)
    rule, clustered = results[-1]
    assert rule.has_duplicates and not clustered
