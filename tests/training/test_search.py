"""A fit without `max_iter` chooses its rounds and its trees on held-out rows."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from scripts.benchmarks.oversampling import drop_meaningless, make_tables
from spark_gbdt import Booster, DataError, SettingError, train
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.statistics.copies.near_copies import has_near_copies
from spark_gbdt.statistics.copies.rule import CONTENTS
from spark_gbdt.statistics.copies.sample import Sample
from spark_gbdt.training import holdout
from spark_gbdt.training.search import trials
from spark_gbdt.utils.arrays import ordered_bits
from tests.collective.workers import run_in_threads
from tests.fitting import CutOff, cut_off_at, fit_grid, fit_shards, fit_with_summary, shuffled

NUMBERS = {"features": ["a", "b", "c"], "label": "label", "objective": "logistic"}
QUICK = NUMBERS | {"step_size": 0.3}


def draw(rows, seed=0, strength=1.0, shift=0.0):
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, rows))
    chances = 1 / (1 + np.exp(shift - strength * (a + b * c)))
    ids = {"row": np.arange(rows), "customer": np.arange(rows) // 10}
    return pa.table({"a": a, "b": b, "c": c, "label": (random.random(rows) < chances).astype(int)} | ids)


def loss_of(booster, table):
    return log_loss(table["label"], booster.predict(table).astype(float))


@cache
def default_model():
    return train(draw(3000), **NUMBERS)


@pytest.fixture
def folds(monkeypatch):
    """The folds of the trials, which do not run."""
    seen = []

    def run(_, plan, candidates, folds):
        seen.extend(folds)
        return trials.Outcome(candidates[0], 1, 0.0, 0.0)

    monkeypatch.setattr(trials.Trials, "run", run)
    return seen


def assert_on_one_side(folds, units):
    assert folds
    for fold in folds:
        assert not set(units[fold.is_held_out]) & set(units[fold.is_fitted])
        assert 0.1 < fold.is_held_out.mean() < 0.3 and (fold.is_fitted ^ fold.is_held_out).all()


def test_the_chosen_model_beats_a_hundred_rounds():
    test = draw(20_000, seed=1)
    assert loss_of(default_model(), test) < 0.98 * loss_of(train(draw(3000), **NUMBERS, max_iter=100), test)


def test_the_recorded_settings_give_the_same_model_on_all_rows():
    metadata = default_model().metadata
    chosen = {name: metadata["settings"][name] for name in metadata["chosen"]["settings"]}
    assert chosen["max_iter"] == default_model().num_trees and metadata["rows"] == 3000
    again = train(draw(3000), **NUMBERS, **chosen)
    assert again.fingerprint() == default_model().fingerprint() and "chosen" not in again.metadata
    assert Booster.from_bytes(default_model().to_bytes()).metadata == metadata


def test_a_strong_signal_gets_more_rounds_than_noise():
    noise, strong = (train(draw(3000, strength=strength), **NUMBERS) for strength in (0, 8))
    assert noise.num_trees < 30 and strong.num_trees > 150
    assert loss_of(noise, draw(20_000, seed=1, strength=0)) < np.log(2) + 0.003


def test_a_target_of_large_noise_does_not_stop_the_others():
    table, test = draw(3000), draw(3000, seed=1)
    signal, expected = (np.array(rows["a"]) + np.array(rows["b"]) * np.array(rows["c"]) for rows in (table, test))
    labels = np.column_stack([np.random.default_rng(2).normal(0, 100, 3000), signal, np.ones(3000)])
    booster = train(table, labels, features=["a", "b", "c"], step_size=0.3)
    assert np.mean((booster.predict(test)[:, 1] - expected) ** 2) < 0.1 * expected.var()


@pytest.mark.parametrize("wild", [1e3, -1e5])
def test_one_wild_label_does_not_stop_the_fit(wild):
    matrix, new = np.random.default_rng(0).normal(size=(2, 3000, 3))
    labels = np.append(wild, matrix[1:, 0] + matrix[1:, 1] * matrix[1:, 2])
    booster = train(matrix, labels)
    errors = booster.predict(new) - new[:, 0] - new[:, 1] * new[:, 2]
    assert np.median(abs(errors)) < 0.5 and booster.metadata["chosen"]["by"] == "wild labels"
    shards = pa.table({"a": matrix[:, 0], "label": labels})
    arguments = {"features": ["a"], "label": "label", "objective": "squared"}
    assert (
        fit_shards([shards[:0], shards[:9], shards[9:]], arguments)[0].to_bytes()
        == train(shards, **arguments).to_bytes()
    )


def test_a_long_tail_is_not_wild():
    table = draw(3000)
    booster = train(table, np.exp(1.5 * np.array(table["a"])), features=["a", "b"], step_size=0.5)
    assert booster.metadata["chosen"]["by"] == "random rows"


def test_a_rare_class_is_no_worse_than_its_rate():
    table, test = draw(4000, strength=0.5, shift=5.5), draw(100_000, seed=1, strength=0.5, shift=5.5)
    booster = train(table, **NUMBERS)
    constant = log_loss(test["label"], np.full(len(test), np.mean(table["label"])))
    assert booster.metadata["chosen"]["folds"] == 3 and loss_of(booster, test) < 1.01 * constant


@pytest.mark.parametrize("objective", ["logistic", "softmax", "poisson", "tweedie", "quantile", "lambdarank"])
@pytest.mark.parametrize("rare", [[7], [7, 107, 207, 217]], ids=["one", "four"])
def test_very_few_rows_with_another_label(objective, rare):
    table = draw(300).drop_columns("label").append_column("label", [np.isin(np.arange(300), rare).astype(int)])
    query = "customer" if objective == "lambdarank" else None
    booster = train(table, **QUICK | {"objective": objective}, query=query)
    assert np.isfinite(booster.predict(table)).all()
    assert booster.metadata["chosen"]["by"] == ("nothing" if len(rare) == 1 else "random rows")


def test_a_tiny_table_gets_fixed_settings():
    booster = train(draw(40), **NUMBERS)
    assert booster.fingerprint() == train(draw(40), **NUMBERS, max_iter=100).fingerprint()
    assert booster.metadata["chosen"] == {"settings": ["derive_features", "max_iter"], "by": "nothing"}


@pytest.mark.parametrize(
    "given",
    [
        {"step_size": 0.5},
        {"max_depth": 2},
        {"grow_policy": "leafwise", "max_leaves": 5},
        {"grow_policy": "oblivious", "random_strength": 0.0},
        {"grow_policy": "oblivious", "boosting_type": "ordered", "max_depth": 3},
        {"min_instances_per_node": 30},
        {"subsampling_rate": 0.5, "colsample_by_tree": 0.7},
        {"sampling_method": "bayesian"},
        {"objective": "softmax", "vector_leaves": False},
        {"objective": "softmax", "leaf_estimation_iterations": 2},
        {"monotone_constraints": {"a": 1}},
    ],
    ids=str,
)
def test_what_is_set_is_kept(given):
    arguments = QUICK | given
    booster = train(draw(600), **arguments)
    settings, names = booster.metadata["settings"], booster.metadata["chosen"]["settings"]
    assert {name: settings[name] for name in given} == given and not set(names) & set(arguments)
    assert settings["sampling_method"] == "uniform" or "subsampling_rate" not in given
    assert (
        train(draw(600), **arguments, **{name: settings[name] for name in names}).fingerprint() == booster.fingerprint()
    )


def test_validation_rows_change_nothing_without_early_stopping():
    marked = draw(1500).append_column("held", [np.arange(1500) >= 1000])
    booster = train(marked, **QUICK, validation="held", metrics=["auc"])
    assert booster.fingerprint() == train(draw(1500).slice(0, 1000), **QUICK).fingerprint()
    assert len(booster.history["auc"]) == booster.num_trees


def test_early_stopping_needs_no_trials_and_may_pass_a_hundred_rounds():
    marked = draw(4000, strength=8).append_column("held", [np.arange(4000) >= 3000])
    booster = train(marked, **NUMBERS, validation="held", early_stopping_rounds=30)
    assert booster.metadata["chosen"]["by"] == "validation rows"
    assert 100 < booster.num_trees == np.argmin(booster.history["logloss"]) + 1


def test_a_custom_objective_and_a_forest_have_a_hundred_rounds():
    def squared(labels, margins):
        return margins - labels, np.ones_like(margins)

    for arguments in {"custom_objective": squared}, {"boosting_type": "forest"}:
        booster = train(draw(200), features=["a", "b"], label="c", max_depth=2, **arguments)
        assert booster.num_trees == 100 and "chosen" not in booster.metadata


@pytest.mark.parametrize("other", [{"max_iter": 5}, {"boosting_type": "forest"}], ids=str)
def test_a_fraction_that_would_do_nothing_is_refused(other):
    with pytest.raises(SettingError, match="validation_fraction holds out rows to choose the rounds"):
        train(draw(100), **NUMBERS, validation_fraction=0.3, **other)


@pytest.mark.parametrize(("rows", "given", "share", "count"), [(1000, None, 0.2, 3), (20_000, 0.4, 0.4, 1)])
def test_the_share_and_the_number_of_folds(folds, rows, given, share, count):
    train(draw(rows), **NUMBERS, validation_fraction=given)
    assert [fold.held_out_rows / rows for fold in folds] == pytest.approx([share] * count, abs=0.04)
    assert sum(fold.is_held_out.astype(int) for fold in folds).max() == 1


@pytest.mark.parametrize("role", ["group", "query"])
def test_groups_and_queries_stay_on_one_side(folds, role):
    table = draw(3000)
    train(table, **NUMBERS, **{role: "customer"})
    assert_on_one_side(folds, table["customer"].to_numpy())


def test_a_group_is_no_feature_and_needs_a_value():
    table = draw(100).drop_columns("row")
    assert train(table, group="customer", max_iter=1).feature_names == ["a", "b", "c"]
    with pytest.raises(DataError, match=r"Group column .* holds a null. Every row needs a group"):
        train(table, group=[None, *range(99)])


@pytest.mark.parametrize("extra", [[], ["row"], ["shop"]], ids=str)
def test_copies_stay_on_one_side(folds, extra):
    table = draw(3000, shift=2).append_column("shop", [(np.arange(3000) * 7919 % 500).astype(str)])
    sources = np.repeat(np.arange(3000), 1 + 4 * table["label"].to_numpy())
    copied = (
        table.take(sources).drop_columns("row").append_column("row", [np.random.default_rng(0).random(len(sources))])
    )
    train(copied, **NUMBERS | {"features": ["a", "b", "c", *extra]})
    assert_on_one_side(folds, sources)


@pytest.mark.parametrize("kind", ["jitter", "SMOTE", "SMOTE-NC, one category", "SMOTE-NC, three integers"])
def test_near_copies_that_form_no_groups_limit_the_rounds(kind):
    table, test = make_tables(kind, 5000, seed=0)
    if kind != "SMOTE-NC, one category":
        table = drop_meaningless(table)
    booster, fixed = (train(table, objective="logistic", **rounds) for rounds in ({}, {"max_iter": 100}))
    assert booster.num_trees == booster.metadata["chosen"]["limit_for_copies"] == 200
    assert roc_auc_score(test["label"], booster.predict(test)) > roc_auc_score(test["label"], fixed.predict(test))
    assert "limit_for_copies" not in default_model().metadata["chosen"]


@pytest.mark.parametrize(
    ("kind", "auc"),
    [("real bursts, SMOTE-NC", 0.97), ("real bursts, one number", 0.93), ("real repeated amounts", 0.91)],
)
def test_real_clusters_keep_their_signal(kind, auc):
    table, test = make_tables(kind, 5000, seed=0)
    assert roc_auc_score(test["label"], train(table, objective="logistic").predict(test)) > auc


def test_real_clusters_of_whole_numbers_do_not_limit_the_rounds_after_smote(folds):
    table = drop_meaningless(make_tables("real bursts, integers, SMOTE-NC", 2000, seed=0)[0])
    assert "limit_for_copies" not in train(table, objective="logistic").metadata["chosen"]


def test_repeated_visits_in_one_class_are_no_near_copies():
    """A patient's rows have one height and one weight, and nearly one age."""
    table = draw(3000, shift=1)
    visits = table.take(np.repeat(np.arange(3000), 1 + 3 * table["label"].to_numpy()))
    ages = visits["c"].to_numpy() + np.random.default_rng(0).normal(0, 0.02, len(visits))
    points = np.column_stack([visits["a"], visits["b"], ages]).astype(np.float32)
    jittered = points + np.random.default_rng(1).normal(0, 0.01, points.shape).astype(np.float32)
    with ThreadPoolExecutor(1) as pool:
        for matrix, expected in (points, False), (jittered, True):
            order = np.random.default_rng(2).permutation(len(matrix))
            columns = {CONTENTS: order} | dict(enumerate(ordered_bits(matrix[order].T.copy())))
            sample = Sample(columns, [], [visits["label"].to_numpy()[order]], 1.0, pool)
            assert has_near_copies(sample) == expected


def test_rows_that_are_alike_by_chance_are_no_copies():
    """Each of 512 kinds of row has its own label, which only rows of that kind can tell."""
    random = np.random.default_rng(0)
    kinds, labels = random.integers(0, 512, 20_000), random.integers(0, 2, 512)
    matrix = np.column_stack([kinds % 8, kinds // 8 % 8, kinds // 64])
    booster = train(matrix, labels[kinds], objective="logistic", step_size=0.5)
    assert np.mean((booster.predict(matrix) > 0.5) == labels[kinds]) > 0.99


def test_a_rule_of_a_few_flags_is_learned_in_full():
    flags = np.random.default_rng(0).integers(0, 2, (6000, 10))
    labels = flags[:, :4].sum(axis=1) % 2
    booster = train(flags, labels, objective="logistic")
    assert "limit_for_copies" not in booster.metadata["chosen"] and log_loss(labels, booster.predict(flags)) < 0.02


def test_the_latest_rows_are_held_out(folds):
    table = shuffled(draw(3000))
    assert train(table, **NUMBERS, time="row").metadata["chosen"]["by"] == "latest rows"
    assert np.array_equal(folds[0].is_held_out, table["row"].to_numpy() >= 2400) and len(folds) == 1


def test_the_groups_that_began_last_are_held_out(folds):
    table = draw(3000)
    times = table["customer"].to_numpy() + np.arange(3000) % 10 * 50
    train(table, **NUMBERS, time=times, group="customer")
    assert np.array_equal(folds[0].is_held_out, table["customer"].to_numpy() >= 240)


def test_groups_that_all_began_together_are_held_out_at_random(folds):
    table = draw(3000)
    train(table, **NUMBERS, time=np.arange(3000) % 10, group="customer")
    assert_on_one_side(folds, table["customer"].to_numpy())


def test_a_single_group_cannot_be_split():
    assert train(draw(300), **NUMBERS, group=np.zeros(300, int)).metadata["chosen"]["by"] == "nothing"


def test_the_trials_of_a_large_table_use_a_sample(monkeypatch):
    monkeypatch.setattr(holdout, "MAX_TRIAL_ROWS", 2000)
    table = draw(8000)
    booster = train(table, **QUICK)
    assert 1000 < booster.metadata["chosen"]["held_out_rows"] < 1400 and booster.metadata["rows"] == 8000
    assert fit_shards([table.slice(5000), table.slice(0, 5000)], QUICK)[0].to_bytes() == booster.to_bytes()


@pytest.mark.parametrize("ordered", [{}, {"grow_policy": "oblivious", "boosting_type": "ordered"}], ids=str)
def test_continuing_on_a_few_rows_does_no_harm(ordered):
    first, day, test = train(draw(8000), **QUICK, **ordered), draw(300, seed=2), draw(20_000, seed=1)
    assert loss_of(train(day, initial_model=first, max_iter=100), test) > 1.05 * loss_of(first, test)
    assert loss_of(train(day, initial_model=first), test) < 1.005 * loss_of(first, test)


def test_continuing_adds_no_round_unless_that_helps():
    first = train(draw(3000, strength=0), **NUMBERS, max_iter=1, step_size=1, max_depth=6, reg_lambda=1e9)
    same = train(draw(3000, seed=1, strength=0), initial_model=first, reg_lambda=0)
    assert same.metadata["settings"]["max_iter"] == 0 and same.num_trees == 1
    assert np.array_equal(same.predict(draw(100)), first.predict(draw(100)))
    better = train(draw(3000), initial_model=Booster.from_bytes(same.to_bytes()), step_size=0.2)
    assert loss_of(better, draw(5000, seed=1)) < 0.62


@pytest.mark.parametrize("rows", [10, 49, 60])
def test_too_few_rows_leave_the_model_as_it_is(rows, caplog):
    same = train(draw(rows, seed=5), initial_model=default_model())
    assert np.array_equal(same.predict(draw(100)), default_model().predict(draw(100)))
    assert "No round was added" in caplog.text


def test_continuing_keeps_the_chosen_trees():
    more = train(draw(3000, seed=3, shift=2), initial_model=default_model())
    changed = {
        name for name, value in more.metadata["settings"].items() if default_model().metadata["settings"][name] != value
    }
    assert changed <= {"max_iter", "derive_features"} and more.num_trees > default_model().num_trees


def test_callbacks_see_only_the_final_rounds():
    seen = []
    booster = train(draw(1000), **QUICK, metrics=["logloss"], callbacks=[seen.append])
    assert [(call.round, call.rounds) for call in seen] == [
        (done + 1, booster.num_trees) for done in range(booster.num_trees)
    ]
    assert [call.metrics["logloss"] for call in seen] == booster.history["logloss"]


def test_the_log_and_the_summary_say_what_was_chosen(caplog):
    with caplog.at_level(logging.INFO, "spark_gbdt"):
        booster = train(draw(1000), **QUICK, max_depth=3)
    rows = booster.metadata["chosen"]["held_out_rows"]
    text = (
        f"{booster.num_trees} round(s) of depthwise trees at a learning rate of 0.3, by trials on 3 fold(s) with {rows}"
    )
    assert "Training: choosing settings, fold 1/3, round 1" in caplog.text and f"Chosen: {text}" in caplog.text
    summary = fit_with_summary(SingleProcess(), draw(1000), QUICK | {"max_depth": 3})[1]
    assert text in str(summary) and "trials" in summary.seconds


def test_a_resumed_fit_does_not_repeat_its_trials(tmp_path):
    table, arguments = draw(3000), NUMBERS | {"checkpoint_dir": tmp_path, "checkpoint_interval": 10}
    with pytest.raises(CutOff):
        fit_with_summary(SingleProcess(), table, arguments, on_round=cut_off_at(10))
    for other in {"max_iter": 1000, "callbacks": [lambda _: True]}, {"max_depth": 6}:  # these only look the same
        assert train(table, **arguments, **other).to_bytes() == train(table, **NUMBERS, **other).to_bytes()
    booster, summary = fit_with_summary(SingleProcess(), table, arguments)
    assert summary.resumed_rounds >= 10 and "trials" not in summary.seconds
    assert booster.to_bytes() == default_model().to_bytes()


def test_a_grid_gives_each_point_its_own_choice():
    table, grid = draw(1000), [{}, {"max_iter": 3}, {"max_depth": 2, "validation_fraction": 0.5}, {"seed": 1}]
    shards = [table.slice(0, 300), table.slice(300)]
    results = run_in_threads(2, lambda collective: fit_grid(collective, shards[collective.rank], QUICK, grid))[0]
    for changes, result in zip(grid, results, strict=True):
        assert Booster(result.contents).to_bytes() == train(table, **QUICK | changes).to_bytes()
