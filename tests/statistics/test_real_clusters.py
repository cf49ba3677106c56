"""Real clusters look like copies, but new rows come from them, so a fit must not give up what they tell."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from scripts.benchmarks.copied_rows import draw_rows, interpolate, jitter
from scripts.benchmarks.oversampling import REAL_TABLES, RealClusters, fit_lightgbm, fit_spark_gbdt, make_tables
from spark_gbdt import train
from spark_gbdt.errors import DataError
from spark_gbdt.features.roles import Roles
from spark_gbdt.statistics.copies import groups
from tests.fitting import fit_shards
from tests.statistics.test_statistics import derive
from tests.tables import clustered_table, copied_table


@pytest.mark.parametrize("name", REAL_TABLES)
def test_real_clusters_are_learned_about_as_well_as_by_lightgbm(name, device):
    table, test = make_tables(name, 2000, seed=0, test_rows=5000)
    found = roc_auc_score(test["label"], fit_spark_gbdt("binary", table, test, device=device))
    assert found > roc_auc_score(test["label"], fit_lightgbm("binary", table, test, num_threads=1)) - 0.02


@pytest.mark.parametrize(
    "copy", [jitter, interpolate, partial(interpolate, borrows=True)], ids=["jitter", "SMOTE", "NC"]
)
def test_real_clusters_keep_their_signal_when_they_are_oversampled(copy):
    table, test = RealClusters(("id", "device"), spread=0.3, is_undersampled=False).draw(
        6000, 5000, np.random.default_rng(0)
    )
    columns = {name: table[name].to_numpy() for name in table.column_names}
    unused = {name: np.zeros(len(table)) for name in ("branch", "town", "shop")}
    copied = copy(columns | unused | {"is_rare": columns["label"] == 1}, np.random.default_rng(1))
    table = pa.table({name: copied[name] for name in columns})
    assert roc_auc_score(test["label"], fit_spark_gbdt("binary", table, test, max_iter=30)) > 0.98


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_meaningless_category_that_seldom_repeats_costs_little_among_mixed_rows(is_flipped, device):
    random = np.random.default_rng(0)
    tables = [draw_rows(5000, "binary", random) | {"shop": random.integers(0, 12_000, 5000).astype(str)} for _ in "ab"]
    names = ["x0", "x1", "x2", "x3", "x4", "shop"]
    table, test = (
        pa.table({name: columns[name] for name in names} | {"label": columns["label"] != is_flipped})
        for columns in (interpolate(tables[0], random, borrows=True, copies=9), tables[1])
    )
    with_it, without = (
        roc_auc_score(test["label"], fit_spark_gbdt("binary", item, test, max_iter=30, device=device))
        for item in (table, table.drop_columns("shop"))
    )
    assert with_it > without - 0.02


def test_rings_that_count_as_mixed_rows_give_one_model_on_any_workers_and_device(device):
    table = make_tables("real rings", 2000, seed=0, test_rows=1)[0]
    arguments = {"label": "label", "features": table.column_names[:-1], "objective": "squared", "max_iter": 3}
    expected = train(table, **arguments, device="cpu")
    assert [item.features for item in expected._contents.statistics] == [(5,)]
    boosters = [train(table, **arguments, device=device), *fit_shards([table[:500], table[500:]], arguments)]
    assert {booster.fingerprint() for booster in boosters} == {expected.fingerprint()}


def test_with_a_time_column_a_cluster_is_seen_by_its_later_rows():
    table, test = make_tables("real cards with an id", 2000, seed=0, test_rows=5000)
    days = np.random.default_rng(0).integers(0, 100, len(table))
    assert roc_auc_score(test["label"], fit_spark_gbdt("binary", table, test, time=days, max_iter=30)) > 0.93


def test_half_of_the_rows_see_a_group_that_may_be_real_and_the_model_counts_every_row(device):
    table = copied_table(3000).select(["x", "z", "id", "label"])
    table = table.filter(np.random.default_rng(0).random(len(table)) < 0.8)
    table = table.set_column(3, "label", [table["label"].to_numpy().astype(np.int32)])
    (statistic,), _, training, _ = derive(table, Roles("label", ("x", "z", "id"), task="classification"), device)
    _, ids, sizes = np.unique(table["id"].to_numpy(), return_inverse=True, return_counts=True)
    others, is_shown = sizes[ids] - 1, training[:, 2] > 0
    assert is_shown[others > 0].mean() == pytest.approx(0.5, abs=0.05)
    assert np.array_equal(training[is_shown, 2], others[is_shown])
    assert not training[~is_shown].any()
    assert (training[is_shown, 0] > 0).mean() > 0.75  # all but the first of a group
    assert statistic.values[2].max() == 4


@pytest.mark.parametrize(
    ("settings", "has_sets"),
    [({}, True), ({"column_encodings": {"shop": "statistics"}}, False), ({"category_encoding": "statistics"}, False)],
)
def test_only_an_automatic_encoding_gets_sets_for_its_clusters(settings, has_sets):
    booster = train(clustered_table(), "label", max_iter=5, **settings)
    assert (1 in booster._contents.forest.features) == has_sets


def test_a_feature_without_clusters_gets_no_sets():
    table = clustered_table()
    shuffled = pa.array(np.random.default_rng(0).permutation(table["shop"].to_numpy()))
    assert 1 not in train(table.set_column(1, "shop", shuffled), "label", max_iter=5)._contents.forest.features


def test_a_card_that_repeats_its_amount_is_not_taken_for_copies():
    """Oversampling would not leave so many of the frauds single."""
    cards = RealClusters(("id", "shop"), numbers=1, spread=0, share=0.85, is_undersampled=False)
    table, test = cards.draw(8000, 5000, np.random.default_rng(0))
    assert roc_auc_score(test["label"], fit_spark_gbdt("binary", table, test, max_iter=30)) > 0.92


@pytest.mark.parametrize("is_null", [False, True])
def test_a_row_may_see_its_group_but_never_its_duplicates(is_null, device):
    random = np.random.default_rng(0)
    ids = np.repeat(np.arange(3000), random.geometric(0.4, 3000))
    x, shop, label = random.normal(size=3000)[ids], random.integers(0, 300, 3000)[ids], random.integers(0, 2, 3000)[ids]
    columns = {"x": x, "price": random.random(len(ids)), "id": pa.array(ids, mask=is_null & (x > 1.5)), "shop": shop}
    table, rows = pa.table(columns | {"label": label}), np.arange(3 * len(ids)) // 3
    roles = Roles("label", tuple(columns), categorical=("id", "shop"), task="classification")
    training = derive(table.take(rows), roles, device, max_combinations=0)[2]
    is_alone, has_id = (np.bincount(ids) == 1)[ids[rows]], table["id"].is_valid().to_numpy()[rows]
    assert not training[is_alone & has_id, :3].any()
    assert (training[~is_alone & has_id, 2] > 0).mean() == pytest.approx(0.5, abs=0.05)
    by_shop = training[is_alone, 3].reshape(-1, 3)
    assert by_shop.any() and (by_shop == by_shop[:, :1]).all()


def test_duplicates_at_several_times_give_one_model_on_any_workers():
    """The rows without an id are too many to be a group, so only their duplicates are grouped."""
    random = np.random.default_rng(0)
    ids = np.repeat(np.arange(3000), random.geometric(0.4, 3000))
    x, shop, label = random.normal(size=3000)[ids], random.integers(0, 300, 3000)[ids], random.integers(0, 2, 3000)[ids]
    has_id = x < 0.8
    columns = {
        "x": x * has_id,
        "price": random.random(len(x)),
        "id": pa.array(ids, mask=~has_id),
        "shop": shop * has_id,
    }
    table = pa.table(columns | {"label": label}).take(np.arange(3 * len(ids)) // 3)
    table = table.append_column("day", [random.integers(0, 4, len(table))])
    arguments = {"label": "label", "features": list(columns), "categorical": ["id", "shop"], "time": "day"}
    arguments |= {"objective": "logistic", "max_iter": 3}
    found = fit_shards([table[:5000], table[5000:9000], table[9000:]], arguments)[0]
    assert found.fingerprint() == train(table, **arguments).fingerprint()


def test_a_table_that_repeats_its_first_day_is_told_why_it_has_one_time():
    random = np.random.default_rng(0)
    columns = {"x": random.random(2000), "z": random.random(2000), "shop": random.integers(0, 200, 2000).astype(str)}
    table = pa.table(columns | {"label": random.integers(0, 2, 2000)}).take(np.arange(4000) // 2)
    with pytest.raises(DataError, match="one time if each copy takes the time of its first row"):
        train(table, time=np.arange(4000) % 2)


def test_ratings_that_only_smote_has_given_many_values_are_fitted():
    random = np.random.default_rng(0)
    columns = draw_rows(2500, "binary", random)
    names = ["x0", "x1", "x2", "x3", "x4"]
    columns |= {name: (2 * columns[name]).round() / 2 for name in names}
    columns = interpolate(columns, random, borrows=True)
    table = pa.table({name: columns[name] for name in (*names, "town", "label")})
    assert train(table, "label", max_iter=5).feature_importance("gain")["town"] == 0


@pytest.mark.parametrize("is_real", [True, False])
def test_a_sample_that_shows_few_lines_tells_real_clusters_by_their_purity(is_real, monkeypatch):
    monkeypatch.setattr(groups, "_SAMPLE_FACTOR", 40)
    name, rows = ("real bursts, SMOTE-NC", 4000) if is_real else ("SMOTE-NC, one category", 16_000)
    table = make_tables(name, rows, seed=0, test_rows=1)[0]
    assert (train(table, "label", max_iter=5).feature_importance("gain")["town"] > 0) == is_real
