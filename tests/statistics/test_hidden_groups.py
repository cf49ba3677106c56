"""Near rows that share their label's noise must not make the trials reward learning them by heart."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_friedman1, make_moons
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score

from spark_gbdt import train
from spark_gbdt.statistics.copies import groups, hidden_groups
from spark_gbdt.training.search import trials
from tests.fitting import fit_shards, shuffled
from tests.tables import GROUPED, grouped_table


@pytest.fixture
def folds(monkeypatch):
    """The folds of the trials, which do not run."""
    seen = []

    def run(_, plan, candidates, folds):
        seen.extend(folds)
        return trials.Outcome(candidates[0], 1, 0.0, 0.0)

    monkeypatch.setattr(trials.Trials, "run", run)
    return seen


@pytest.fixture
def found(monkeypatch, folds):
    """What each search for hidden groups has returned."""
    results, find = [], groups.find_hidden_groups
    monkeypatch.setattr(groups, "find_hidden_groups", lambda *args: results.append(find(*args)) or results[-1])
    return results


def share_known(fold, table):
    """Return the share of the held-out rows whose group has fitted rows."""
    owners = table["owner"].to_numpy()
    return np.isin(owners[fold.is_held_out], owners[fold.is_fitted]).mean()


@pytest.mark.parametrize(("size", "jitter"), [(20, 0.05), (5, 0.2)])
@pytest.mark.parametrize(
    ("label", "objective", "loss"), [("label", "logistic", log_loss), ("amount", "squared", mean_squared_error)]
)
def test_new_groups_have_a_lower_loss_than_after_a_hundred_rounds(size, jitter, label, objective, loss):
    table, new = grouped_table(3000, size, jitter), grouped_table(5000, 1, jitter, seed=1)
    arguments = GROUPED | {"label": label, "objective": objective}
    chosen, fixed = (train(table, **arguments, **rounds).predict(new) for rounds in ({}, {"max_iter": 100}))
    assert loss(new[label], chosen) < 0.97 * loss(new[label], fixed)


def test_groups_that_recur_are_still_told_apart():
    table = shuffled(grouped_table(4000, 20, 0.05))
    assert roc_auc_score(table["label"][3000:], train(table[:3000], **GROUPED).predict(table[3000:])) > 0.98


@pytest.mark.parametrize(("size", "jitter"), [(2, 0.1), (5, 1e-5), (5, 0.15), (40, 0.1)])
def test_most_held_out_rows_have_no_fitted_row_in_their_group(size, jitter, folds):
    table = grouped_table(4000, size, jitter)
    train(table, **GROUPED)
    assert len(folds) == 2 and not (folds[0].is_held_out & folds[1].is_held_out).any()
    assert all(0.08 < share_known(fold, table) < 0.35 and 0.1 < fold.is_held_out.mean() < 0.3 for fold in folds)


def test_a_large_table_holds_out_the_few_groups_that_have_centres(folds, monkeypatch, device):
    """Its random sample has hardly any two rows of a group. One feature has its median at 0, and one has nulls."""
    monkeypatch.setattr(groups, "_SAMPLE_FACTOR", 8)
    monkeypatch.setattr(hidden_groups, "_MAX_ROWS", 2000)
    monkeypatch.setattr(hidden_groups, "_MAX_GROUPS", 300)
    table = grouped_table(30_000, 5, 0.05)
    x0, x1 = table["x0"].to_numpy(), table["x1"].to_numpy()
    table = table.set_column(0, "x0", [np.where(abs(x0) < 0.2, 0, x0)])
    table = table.set_column(1, "x1", [np.where(table["owner"].to_numpy() % 10, x1, np.nan)])
    train(table, **GROUPED, device=device)
    (fold,) = folds
    assert 1200 < fold.held_out_rows < 1800 and 0.1 < share_known(fold, table) < 0.3

    folds.clear()
    table = shuffled(table)
    fit_shards([table[:0], table[:9000], table[9000:]], GROUPED)
    assert [item.held_out_rows for item in folds] == [fold.held_out_rows] * 3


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
    assert found == [None]


def test_near_rows_with_independent_labels_form_no_groups(found):
    table = grouped_table(3000, 5, 0.05)
    labels = table["x0"].to_numpy() + np.random.default_rng(0).logistic(size=3000) > 0
    train(table.drop_columns("label").append_column("label", [labels]), **GROUPED)
    assert found == [None]
