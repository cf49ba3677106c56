"""A fit with `quality="best"` merges a bag of differing fits into one ordinary model."""

import logging
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import xgboost
from sklearn.metrics import log_loss

from spark_gbdt import Booster, SettingError, train
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.training import binned_dataset, members
from spark_gbdt.training.bag import choice, search
from spark_gbdt.training.grid import trees_key
from tests.collective.workers import run_in_threads
from tests.fitting import CutOff, cut_off_at, fit_grid, fit_with_summary, point_of, shuffled
from tests.training.test_search import NUMBERS, draw, loss_of

BEST = NUMBERS | {"quality": "best", "derive_features": False}
QUICK = BEST | {"step_size": 0.5, "validation_fraction": 0.5}  # so that the trials are few and short


def with_validation(table):
    return table.append_column("is_new", [np.arange(table.num_rows) % 3 == 0])


def members_of(booster):
    return booster.metadata["chosen"]["members"]


@cache
def bag():
    return train(draw(1500), **QUICK, metrics=["logloss"])


def test_the_bag_beats_a_standard_fit_within_its_budget():
    test, chosen = draw(20_000, seed=1), bag().metadata["chosen"]
    assert loss_of(bag(), test) < 0.99 * loss_of(train(draw(1500), **QUICK | {"quality": "standard"}), test)
    assert len(chosen["members"]) == 8 and len({member["grow_policy"] for member in chosen["members"]}) > 1
    assert bag().num_trees == sum(member["max_iter"] for member in chosen["members"])
    assert bag().num_trees * 1500 < chosen["work"] <= chosen["budget"]


def test_a_small_budget_has_fewer_candidates_and_members(monkeypatch):
    monkeypatch.setattr(search, "BUDGET", 2)
    chosen = train(draw(1000), **QUICK).metadata["chosen"]
    assert chosen["candidates"] < 10 and len(chosen["members"]) < 8 and chosen["work"] <= chosen["budget"]


def test_the_margin_is_the_mean_of_single_fits():
    table, margins = draw(1000), []
    booster = train(table, **QUICK)
    for number, member in enumerate(members_of(booster)):
        settings = {name: value for name, value in member.items() if name not in members.NO_SETTINGS}
        settings |= {name: member.get(factor, 1) for factor, name in members.FACTORS.items()}
        margins.append(fit_single(table, settings, members.seed_of(0, members._MEMBERS, number)))
    np.testing.assert_allclose(booster.predict(table, output="margin"), np.mean(margins, axis=0), atol=1e-5)


def fit_single(table, settings, seed):
    """A member's trees have their own seed, but its rows have the keys of the bag's."""
    with pytest.MonkeyPatch.context() as patch:
        add_keys = binned_dataset.add_keys
        patch.setattr(binned_dataset, "add_keys", lambda batches, _, *others: add_keys(batches, 0, *others))
        return train(table, **NUMBERS, **settings, step_size=0.5, seed=seed).predict(table, output="margin")


def test_the_history_measures_the_first_rounds_of_the_merged_model():
    table, losses = draw(1500), bag().history["logloss"]
    assert len(losses) == bag().num_trees
    for rounds in 1, len(losses) // 3, len(losses):
        predictions = bag().predict(table, num_trees=rounds).astype(float)
        assert losses[rounds - 1] == pytest.approx(log_loss(table["label"], predictions), rel=1e-5)
    assert losses[0] - losses[len(losses) // 2] > 0.8 * (losses[0] - losses[-1])  # as all members are halfway


def test_progress_and_the_summary_tell_what_happens(caplog):
    seen = []
    with caplog.at_level(logging.INFO, "spark_gbdt"):
        booster = train(draw(1000), **QUICK, callbacks=[seen.append])
    assert [(each.round, each.rounds) for each in seen] == [
        (n + 1, booster.num_trees) for n in range(booster.num_trees)
    ]
    assert "choosing settings, fold 1/2, candidate 1/10, round 1" in caplog.text
    assert f"Chosen: {booster.num_trees} round(s) of a bag of 8 fit(s) (" in caplog.text
    stopped = train(draw(1000), **QUICK, callbacks=[lambda progress: progress.round == 9])
    assert np.array_equal(stopped.predict(draw(50)), booster.predict(draw(50), num_trees=9))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.sampled(4)
def test_every_objective_learns(objective):
    table = draw(600, strength=3)
    grades = 1 + table["label"].to_numpy() + (table["a"].to_numpy() > 0)
    arguments = QUICK | {"objective": objective, "metrics": [OBJECTIVES[objective].metric], "max_iter": 40}
    arguments |= {"query": "customer"} if OBJECTIVES[objective].task == "ranking" else {}
    arguments |= {"quantile_probabilities": [0.2, 0.8]} if objective == "quantile" else {}
    arguments |= {} if objective == "logistic" else {"label": "grade"}
    booster = train(table.append_column("grade", [grades]), **arguments)
    (values,) = booster.history.values()
    assert booster.num_trees == 40 and members_of(booster)
    assert values[-1] > values[0] if "query" in arguments else values[-1] < 0.9 * values[0]


@pytest.mark.parametrize("rounds, size", [(1, 1), (37, 1), (400, 4)])
def test_max_iter_is_the_number_of_rounds_of_all_members(rounds, size):
    booster = train(draw(600), **BEST, max_iter=rounds, validation_fraction=0.5)
    assert booster.num_trees == rounds == sum(member["max_iter"] for member in members_of(booster))
    assert len(members_of(booster)) == size


def test_rounds_are_shared_by_need_and_the_rate_follows():
    picks = [({"step_size": 0.1}, rounds) for rounds in (10, 30, 20, 20)]
    assert choice._allot(picks, 1000, False)[:2] == [{"step_size": 0.05, "max_iter": n} for n in (20, 60)]
    assert choice._allot(picks, 50, True) == [
        {"step_size": 0.0833, "max_iter": 12},
        {"step_size": 0.0789, "max_iter": 38},
    ]
    assert choice._allot([({}, 10), ({}, 30)], 1000, False) == [{"max_iter": 10}, {"max_iter": 30}]


def test_what_is_set_holds_for_every_member():
    given = {"max_depth": 2, "reg_lambda": 2.0, "subsampling_rate": 0.9, "step_size": 0.5}
    booster = train(draw(600), **QUICK | given)
    assert not any(member.keys() & {*given, "reg_lambda_factor", "sampling_method"} for member in members_of(booster))
    assert booster._contents.forest.tree_sizes.max() == 7 and len(members_of(booster)) == 8


def shops(rows, seed):
    """Each shop has its own slope, and all have the same mean, which is all that a target statistic shows."""
    random = np.random.default_rng(seed)
    shop, price = random.integers(0, 60, rows), random.normal(size=rows)
    label = np.where(shop % 2, price, -price) + random.normal(size=rows) / 4
    return pa.table({"shop": shop.astype(str), "price": price, "label": label})


def test_members_may_split_on_sets_in_place_of_statistics():
    arguments = {"features": ["shop", "price"], "label": "label", "step_size": 0.5, "validation_fraction": 0.5}
    arguments["derive_features"] = False
    standard, booster = (train(shops(1500, 0), **arguments, quality=quality) for quality in ("standard", "best"))
    test = shops(3000, 1)
    errors = [np.std(model.predict(test) - test["label"].to_numpy()) for model in (standard, booster)]
    assert members_of(booster)[0]["set_splits"] and errors[1] < 0.8 * errors[0]


def test_a_member_uses_either_sets_or_statistics(monkeypatch):
    def fit(candidate):
        monkeypatch.setattr(choice, "list_portfolio", lambda *_: ([candidate], 1))
        contents = train(shops(1500, 0), "label", quality="best", max_iter=5, derive_features=False)._contents
        return contents.forest.category_counts.any(), bool(contents.statistics)

    assert fit({"set_splits": True}) == (True, False) and fit({}) == (False, True)


def test_a_fold_that_has_stopped_goes_on_getting_worse():
    assert search._extend(np.array([5.0, 2.0, 3.0, 3.0]), 6).tolist() == [5, 2, 3, 3, 3.5, 4]


def test_constraints_hold_and_the_model_exports(tmp_path):
    constraints = {"monotone_constraints": {"b": 1}, "interaction_constraints": [["a"], ["b", "c"]]}
    booster = train(draw(600), **QUICK, **constraints, exportable_to="xgboost")
    a, b, c = np.meshgrid([-1.0, 1.0], np.linspace(-3, 3, 30), [-1.0, 1.0], indexing="ij")
    grid = pa.table({"a": a.ravel(), "b": b.ravel(), "c": c.ravel()})
    margins = booster.predict(grid, output="margin").reshape(a.shape)
    assert (np.diff(margins, axis=1) >= -1e-6).all() and np.ptp(margins[1] - margins[0]) < 1e-5 < np.ptp(margins[0])
    booster.export(path := tmp_path / "model.json", "xgboost")
    exported = xgboost.Booster(model_file=path)
    np.testing.assert_allclose(exported.inplace_predict(grid.to_pandas()), booster.predict(grid), atol=1e-5)


def test_early_stopping_lets_the_validation_rows_choose():
    table = with_validation(draw(900))
    arguments = BEST | {"step_size": 0.5, "validation": "is_new", "early_stopping_rounds": 5}
    booster = train(table, **arguments, early_stopping_metric="auc")
    single = train(table, **arguments | {"quality": "standard"}, early_stopping_metric="auc")
    assert booster.metadata["chosen"]["by"] == "validation rows" and len(members_of(booster)) > 1
    assert booster.num_trees == len(booster.history["auc"]) and booster.history["auc"][-1] > single.history["auc"][0]
    assert train(table, **arguments, max_iter=6).num_trees <= 6


def test_a_custom_objective_is_judged_by_early_stopping():
    def squared(labels, margins):
        return margins - labels, np.ones_like(margins)

    def closeness(labels, predictions, weights):
        return -abs(labels - predictions).mean()

    arguments = BEST | {"objective": "squared", "custom_objective": squared, "step_size": 0.5, "validation": "is_new"}
    arguments |= {"custom_metric": closeness, "early_stopping_metric": "custom", "early_stopping_rounds": 3}
    values = train(with_validation(draw(900, strength=3)), **arguments).history["custom"]
    assert values[-1] > values[0] + 0.1


@pytest.mark.parametrize(
    "setting, reason",
    [
        ({"boosting_type": "forest"}, "a forest is a bag already"),
        ({"refit": True}, "a refit grows no trees"),
        ({"custom_objective": max}, "only early stopping"),
        ({"quality": "better"}, "'standard'"),
    ],
)
def test_what_has_no_meaning_is_refused(setting, reason):
    with pytest.raises(SettingError, match=reason):
        train(draw(100), **BEST | setting)


def test_a_table_that_cannot_be_split_gets_a_single_fit_that_says_so():
    booster, summary = fit_with_summary(SingleProcess(), draw(40), BEST | {"max_iter": 7})
    assert booster.num_trees == 7 and "no rows could be held out" in summary.chosen


def test_a_bag_continues_a_model_and_is_continued():
    test, first = draw(5000, seed=1), train(draw(1000), **NUMBERS, max_iter=2)
    booster = train(draw(1000, seed=2), **QUICK, initial_model=first)
    assert np.array_equal(booster.predict(test, num_trees=2), first.predict(test))
    assert len(members_of(booster)) == 8 and loss_of(booster, test) < 0.95 * loss_of(first, test)
    later = train(draw(1000, seed=3), **NUMBERS, initial_model=booster, max_iter=3)
    assert later.num_trees == booster.num_trees + 3 and later.metadata["settings"]["quality"] == "standard"
    assert train(draw(300, seed=4), **QUICK, initial_model=bag()).num_trees == bag().num_trees


def test_a_refit_takes_the_share_of_the_rate_that_each_tree_has():
    refitted, test = train(draw(1500, seed=2), **NUMBERS, initial_model=bag(), refit=True), draw(5000, seed=1)
    assert refitted.metadata["settings"]["step_size"] == 0.5 / 8 and loss_of(refitted, test) < 1.02 * loss_of(
        bag(), test
    )


def test_early_stopping_adds_nothing_to_a_model_that_no_candidate_improves():
    new, opposite = draw(300, strength=5), draw(600, seed=1, strength=-5)
    table = pa.concat_tables([new, opposite]).append_column("is_new", [np.arange(900) < 300])
    first = train(new, **NUMBERS, max_iter=50)
    arguments = BEST | {"validation": "is_new", "early_stopping_rounds": 2}
    assert train(table, **arguments, initial_model=first).num_trees == 50


@pytest.mark.parametrize("boosting", [{}, {"boosting_type": "ordered", "grow_policy": "oblivious"}], ids=str)
@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("cut_off", [1, 12])
@pytest.mark.sampled(3)
def test_a_resumed_bag_is_the_same_without_trials(boosting, continues, cut_off, tmp_path):
    table, arguments = (
        with_validation(draw(600)),
        QUICK | boosting | {"validation": "is_new", "step_size": 0.8},
    )
    arguments |= {"initial_model": train(table, **NUMBERS, max_iter=2)} if continues else {}
    saving = arguments | {"checkpoint_dir": tmp_path, "checkpoint_interval": cut_off}
    with pytest.raises(CutOff):
        fit_with_summary(SingleProcess(), table, saving, on_round=cut_off_at(cut_off))
    booster, summary = fit_with_summary(SingleProcess(), shuffled(table), saving | {"checkpoint_interval": 100})
    assert summary.resumed_rounds == cut_off and "trials" not in summary.seconds and len(members_of(booster)) > 1
    assert booster.to_bytes() == train(table, **arguments).to_bytes()


def test_a_bag_derives_features_and_resumes_with_them(tmp_path):
    table = draw(1500)
    wave = np.sin(4 * (table["b"].to_numpy() - table["c"].to_numpy()))
    table = table.append_column("amount", [wave + np.random.default_rng(5).normal(size=1500) / 3])
    arguments = NUMBERS | {"label": "amount", "objective": "squared", "quality": "best", "step_size": 0.8}
    saving = arguments | {"checkpoint_dir": tmp_path, "checkpoint_interval": 3}
    with pytest.raises(CutOff):
        fit_with_summary(SingleProcess(), table, saving, on_round=cut_off_at(3))
    booster, summary = fit_with_summary(SingleProcess(), table, saving | {"checkpoint_interval": 100})
    assert summary.resumed_rounds and summary.derived_features and len(members_of(booster)) == 8
    assert booster.to_bytes() == train(table, **arguments).to_bytes()


def test_leaves_that_cannot_be_divided_exactly_are_not_stored_in_a_checkpoint(tmp_path):
    table = draw(600)
    table = table.append_column("tiny", [table["a"].to_numpy() * 1e-37])
    arguments = QUICK | {"label": "tiny", "objective": "squared", "checkpoint_dir": tmp_path, "checkpoint_interval": 20}
    (warning,) = fit_with_summary(SingleProcess(), table, arguments)[1].warnings
    assert "No more checkpoints are stored" in warning


def test_a_grid_gives_each_point_its_own_bag():
    table, grid = draw(600), [{"max_iter": 30}, {"max_iter": 8}, {"quality": "standard"}]
    shards = [table.slice(0, 200), table.slice(200)]
    results = run_in_threads(2, lambda collective: fit_grid(collective, shards[collective.rank], QUICK, grid))[0]
    for changes, result in zip(grid, results, strict=True):
        assert Booster(result.contents).to_bytes() == train(table, **QUICK | changes).to_bytes()
    assert trees_key(point_of(QUICK | grid[0])) != trees_key(point_of(QUICK | grid[1]))
