"""Near rows that share their label's noise must not make the trials reward learning them by heart."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_friedman1, make_moons
from sklearn.metrics import log_loss, mean_squared_error

from spark_gbdt import train
from spark_gbdt.statistics.copies import groups, hidden_groups
from spark_gbdt.training.search import trials
from tests.fitting import fit_shards, shuffled
from tests.tables import GROUPED, grouped_table


@pytest.fixture
def found(monkeypatch):
    """What each search for hidden groups has returned. The trials do not run."""
    results, find = [], groups.has_hidden_groups
    monkeypatch.setattr(groups, "has_hidden_groups", lambda *args: results.append(find(*args)) or results[-1])
    monkeypatch.setattr(trials.Trials, "run", lambda _, plan, candidates, folds: trials.Outcome(candidates[0], 1, 0, 0))
    return results


def assert_no_worse_than_a_hundred_rounds(loss, tests, *rows, **arguments):
    chosen, fixed = (train(*rows, **arguments, **rounds) for rounds in ({}, {"max_iter": 100}))
    assert chosen.metadata["chosen"]["limit_for_copies"] == 100
    for features, labels in tests:
        assert loss(labels, chosen.predict(features)) < 1.02 * loss(labels, fixed.predict(features))


@pytest.mark.parametrize(("size", "jitter"), [(20, 0.05), (5, 0.2)])
@pytest.mark.parametrize(
    ("label", "objective", "loss"), [("label", "logistic", log_loss), ("amount", "squared", mean_squared_error)]
)
def test_neither_new_nor_known_groups_lose_by_the_trials(size, jitter, label, objective, loss):
    table, new = shuffled(grouped_table(4000, size, jitter)), grouped_table(5000, 1, jitter, seed=1)
    tests = [(rows, rows[label]) for rows in (new, table[3000:])]
    arguments = GROUPED | {"label": label, "objective": objective}
    assert_no_worse_than_a_hundred_rounds(loss, tests, table[:3000], **arguments)


@pytest.mark.parametrize("towns", [300, 1000])
def test_the_prices_of_towns_are_learned_from_coordinates(towns):
    random = np.random.default_rng(2)
    town = random.integers(towns, size=12_000)
    places = random.random((towns, 2))[town] + random.normal(0, 0.001, (len(town), 2))
    prices = random.normal(size=towns)[town] + random.normal(0, 0.3, len(town))
    tests = [(places[6000:], prices[6000:])]
    assert_no_worse_than_a_hundred_rounds(mean_squared_error, tests, places[:6000], prices[:6000])


@pytest.mark.parametrize(("size", "jitter"), [(2, 0.1), (5, 1e-5), (5, 0.15), (40, 0.1)])
def test_groups_of_any_size_are_noticed(size, jitter, found):
    train(grouped_table(4000, size, jitter), **GROUPED)
    assert found == [True]


def test_a_large_table_shows_its_groups_in_a_region(found, monkeypatch, device):
    """Its random sample has hardly any two rows of a group. One feature has its median at 0, and one has nulls."""
    monkeypatch.setattr(groups, "_SAMPLE_FACTOR", 8)
    monkeypatch.setattr(hidden_groups, "_MAX_ROWS", 2000)
    table = grouped_table(30_000, 5, 0.05)
    x0, x1 = table["x0"].to_numpy(), table["x1"].to_numpy()
    table = table.set_column(0, "x0", [np.where(abs(x0) < 0.2, 0, x0)])
    table = table.set_column(1, "x1", [np.where(table["owner"].to_numpy() % 10, x1, np.nan)])
    train(table, **GROUPED, device=device)
    table = shuffled(table)
    fit_shards([table[:0], table[:9000], table[9000:]], GROUPED)
    assert found == [True] * 4


@pytest.mark.parametrize("role", ["group", "time"])
def test_a_named_group_or_time_is_trusted(role, found):
    train(grouped_table(2000, 5, 0.05), **GROUPED, **{role: "owner"})
    assert not found


@pytest.mark.parametrize(
    "rows",
    [
        make_friedman1(3000, random_state=0),
        make_moons(3000, noise=0.1, random_state=0),
        make_blobs(4000, 8, centers=100, random_state=0),
    ],
    ids=["a smooth function", "curved classes", "a cluster for each class"],
)
def test_structure_that_a_model_must_learn_forms_no_groups(rows, found):
    train(*rows, objective="softmax" if rows[1].dtype.kind == "i" else "squared")
    assert found == [False]


def test_near_rows_with_independent_labels_form_no_groups(found):
    table = grouped_table(3000, 5, 0.05)
    labels = table["x0"].to_numpy() + np.random.default_rng(0).logistic(size=3000) > 0
    train(table.drop_columns("label").append_column("label", [labels]), **GROUPED)
    assert found == [False]
