"""Which encoding a categorical feature gets, which values are kept, and where the others go."""

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import DataError, SettingError, train
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.categories import MAX_VALUES_BY_ENCODING, agree_on_categories
from spark_gbdt.features import category_table
from spark_gbdt.features.category_table import CategoryTable, HashIndex
from tests.tables import IDS, id_table

ENCODINGS = ["one_hot", "sets", "statistics"]


def agreed(ids, encoding="auto", nulls=0, max_categories=10**6):
    values, rows = np.unique(ids, return_counts=True)
    counted = [(0, pa.array(values), rows)]
    return agree_on_categories(counted, {0: encoding}, max_categories, 1, len(ids) + nulls, 1, SingleProcess())[0]


def kept(*arguments, **keywords):
    return agreed(*arguments, **keywords).table.values.to_pylist()


@pytest.mark.parametrize(
    ("values", "rows_each", "nulls", "expected"),
    [
        (3, 100, 0, "one_hot"),
        (3, 100, 1, "sets"),
        (4, 100, 0, "sets"),
        (16, 1, 0, "sets"),
        (17, 49, 0, "statistics"),
        (64, 50, 0, "sets"),
        (65, 1000, 0, "statistics"),
    ],
)
def test_the_automatic_choice(values, rows_each, nulls, expected):
    assert agreed(np.repeat(np.arange(values), rows_each), nulls=nulls).encoding == expected


@pytest.mark.parametrize(("positives", "has_sets"), [(240, False), (260, True)])
@pytest.mark.parametrize("names", [[0, 1], ["no", "yes"]], ids=str)
def test_sets_need_enough_rows_of_a_rare_class(positives, has_sets, names):
    """Twenty values need 1,000 rows, and each row of the rare class counts for four."""
    rows = np.arange(6000)
    shops = [f"shop {row % (5 if row < positives else 20)}" for row in rows]
    table = pa.table({"shop": shops, "label": np.array(names)[(rows < positives) * 1]})
    contents = train(table, objective="logistic", max_iter=3)._contents
    assert (len(contents.forest.categories) > 0, len(contents.statistics) > 0) == (has_sets, not has_sets)


def test_which_values_sets_and_one_hot_keep():
    assert kept(np.arange(255), "sets") == list(range(255))
    thrice_at_the_end = np.concatenate([np.arange(5000), np.repeat(np.arange(4700, 5000), 2)])
    assert kept(thrice_at_the_end, "sets") == list(range(4700, 5000))
    for encoding, most in MAX_VALUES_BY_ENCODING.items():
        assert kept(np.repeat(np.arange(5000), 3), encoding) == list(range(most))


def test_which_values_statistics_keep(monkeypatch):
    ids = np.repeat(np.arange(8), [9, 1, 1, 2, 5, 5, 1, 7])
    assert kept(ids, "statistics") == list(range(8))
    assert kept(ids, "statistics", max_categories=4) == [0, 4, 5, 7]
    assert kept(ids, "statistics", max_categories=3) == [0, 7]  # values of equal rows go together
    monkeypatch.setattr("spark_gbdt.dataset.category_frequencies.MAX_VALUES_WITH_SINGLES", 7)
    assert kept(ids, "statistics") == [0, 3, 4, 5, 7]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_large_ids_stay_apart(encoding):
    ids = 2**60 + np.arange(4000) % 4
    table = pa.table({"id": ids, "label": ids % 2})
    booster = train(table, column_encodings={"id": encoding}, max_iter=60)
    assert booster.predict(table[:4]) == pytest.approx([0, 1, 0, 1], abs=0.01)


@pytest.mark.parametrize("encoding", ["sets", "statistics"])
def test_many_values_are_learned(encoding, device):
    ids = np.arange(900 * 30) % 900
    label = np.random.default_rng(1).integers(0, 2, 900)[ids]
    table = pa.table({"id": ids.astype(str), "label": label})
    booster = train(table, step_size=0.5, category_encoding=encoding, device=device)
    assert np.abs(booster.predict(table) - label).max() < 0.1


@pytest.mark.parametrize("encoding", ["one_hot", "sets"])
def test_without_statistics_an_unseen_value_goes_the_way_of_null(encoding, device):
    table = pa.table({"city": ["a", "b", None, "b"] * 50, "label": [0, 1, 5, 1] * 50})
    booster = train(table, category_encoding=encoding, device=device)
    scores = booster.predict(pa.table({"city": ["a", "b", None, "new"]}), device=device)
    assert scores == pytest.approx([0, 1, 5, 5], abs=0.01)


def test_with_statistics_null_is_a_value_and_an_unseen_one_is_like_the_rare(device):
    cities = ["a", "b", None] * 500 + [f"village {number}" for number in range(500)]
    table = pa.table({"city": cities, "label": [0, 1, 5] * 500 + [9] * 500})
    booster = train(table, max_categories=2, device=device)
    scores = booster.predict(pa.table({"city": ["a", "b", None, "village 7", "new"]}), device=device)
    assert scores == pytest.approx([0, 1, 5, 9, 9], abs=0.15)


def test_a_null_that_training_never_saw_is_unseen(device):
    table = id_table().drop_null()
    booster = train(table, "amount", **IDS, max_iter=10, device=device)
    rows = table[:200].drop_columns("user")
    null, new = (rows.append_column("user", pa.array([value] * 200, pa.string())) for value in (None, "new"))
    assert np.array_equal(booster.predict(null, device=device), booster.predict(new, device=device))
    assert not np.array_equal(booster.predict(null), booster.predict(table[:200]))


def test_a_choice_for_a_slot_overrides_that_for_its_column_and_the_default():
    ids = np.random.default_rng(0).integers(0, 8, (2000, 3))
    table = pa.table({"pair": list(ids[:, :2]), "other": ids[:, 2].astype(str), "label": (ids % 2).sum(axis=1)})
    chosen = {"pair[1]": "statistics", "pair": "sets"}
    contents = train(table, column_encodings=chosen, category_encoding="one_hot", max_iter=20)._contents
    forest = contents.forest
    assert [statistic.features for statistic in contents.statistics] == [(1,)]
    assert [forest.category_counts[forest.features == feature].max() > 1 for feature in (0, 2)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"column_encodings": {"usr": "sets"}}, DataError, "'usr' is not a feature.*'user'"),
        ({"column_encodings": {"user": "target"}}, SettingError, r"column_encodings\['user'\] must be one of"),
        ({"column_encodings": ["user"]}, SettingError, "must map features' names"),
        ({"time": "kind"}, DataError, "'kind' must hold timestamps such as"),
        ({"time": "item"}, DataError, "'item' holds a null"),
        ({"time": "amount"}, DataError, "also the time column"),
        ({"time": "dai"}, DataError, "no column 'dai'"),
    ],
)
def test_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        train(id_table(100), "amount", **IDS, **arguments)


@pytest.mark.parametrize(
    "spell",
    [int, str, lambda number: f"{number}{'é' * 90}", lambda number: "\0" * (number % 20) + str(number // 20 or "")],
    ids=["integers", "texts", "texts that end alike and so share hashes", "texts of zero bytes"],
)
def test_a_large_table_finds_what_a_dict_finds(spell):
    known = sorted({spell(number) for number in range(0, 3 * category_table._SMALL_TABLE, 2)})
    wanted = [None, known[0], known[-1], *map(spell, np.random.default_rng(0).integers(0, 20_000, 900).tolist())]
    kind = pa.int64() if spell is int else pa.large_string()
    table, codes = CategoryTable(pa.array(known, kind)), {value: code for code, value in enumerate(known)}
    found = table.look_up(pa.chunked_array([wanted[:9], pa.array(wanted, kind)[9:]], kind))
    np.testing.assert_array_equal(
        found, [np.nan if value is None else codes.get(value, len(known)) for value in wanted]
    )


@pytest.mark.parametrize("hashes", [[], [0], [2**64 - 1], [*range(5, 20), 2**63, 2**64 - 2]])
def test_hashes_that_are_not_spread_evenly(hashes):
    wanted = [0, 4, 5, 12, 19, 20, 2**63, 2**64 - 2, 2**64 - 1]
    found = HashIndex(np.array(hashes, np.uint64)).find(np.array(wanted, np.uint64))
    assert found.tolist() == [hashes.index(key) if key in hashes else len(hashes) for key in wanted]


def test_tables_that_are_hashed_in_the_background_give_the_same_model(monkeypatch):
    ids = np.random.default_rng(0).zipf(1.2, 3000) % 2000
    table, settings = (
        pa.table({"id": ids, "label": ids % 3 / 2}),
        {"categorical": ["id"], "max_iter": 2, "device": "cpu"},
    )
    expected = train(table, **settings)
    monkeypatch.setattr("spark_gbdt.dataset.categories._MIN_VALUES_IN_BACKGROUND", 1)
    assert expected._contents.schema.categories[0].hashed and train(table, **settings).to_bytes() == expected.to_bytes()
