"""Fits that start from a model, and scoring with its first trees."""

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import Booster, DataError, SettingError, train
from tests.fitting import loss
from tests.tables import FRESH_CASES, IDS, MIXED, id_table, modelling_table

TABLE, BY_ID = modelling_table(1500), id_table(6000)
AMOUNT = IDS | {"label": "amount", "max_iter": 10}
CONTINUED = [
    case
    for case, (_, arguments) in FRESH_CASES.items()
    if arguments.get("boosting_type") != "forest" and "early_stopping_rounds" not in arguments
]


@pytest.mark.parametrize("case", CONTINUED)
@pytest.mark.sampled(7)
def test_a_continued_fit_equals_an_unbroken_one(case, device):
    table, arguments = FRESH_CASES[case]
    first = Booster.from_bytes(train(table, **arguments | {"max_iter": 2}, device=device).to_bytes())
    continued = train(table, **arguments | {"max_iter": 1}, initial_model=first, device=device)
    whole = train(table, **arguments | {"max_iter": 3}, device=device)
    assert continued.fingerprint() == whole.fingerprint()
    assert continued.history == {name: values[2:] for name, values in whole.history.items()}
    assert np.array_equal(whole.predict(table, num_trees=2), first.predict(table))


@pytest.mark.slow
def test_fifty_and_fifty_with_sampling_statistics_and_ordered_boosting(device):
    arguments = AMOUNT | {"boosting_type": "ordered", "grow_policy": "oblivious", "max_depth": 3, "random_strength": 1}
    arguments |= {"sampling_method": "mvs", "colsample_by_tree": 0.8, "max_iter": 50, "device": device}
    continued = train(BY_ID, **arguments, initial_model=train(BY_ID, **arguments))
    assert continued.fingerprint() == train(BY_ID, **arguments | {"max_iter": 100}).fingerprint()
    assert continued.num_trees == 100 and any(len(item.features) > 1 for item in continued._contents.statistics)


@pytest.mark.parametrize("encoding", ["auto", "sets"])
def test_new_rows_leave_the_old_trees_as_they_were(encoding, device):
    """Each part has values that the earlier ones lack, so every table grows."""
    booster, losses, test = None, [], BY_ID[4500:]
    for part in (BY_ID[:400], BY_ID[400:1500], BY_ID[1500:4500]):
        last, booster = booster, train(part, **AMOUNT, category_encoding=encoding, initial_model=booster, device=device)
        booster = Booster.from_bytes(booster.to_bytes())
        assert last is None or np.array_equal(booster.predict(BY_ID, num_trees=last.num_trees), last.predict(BY_ID))
        losses.append(loss("squared", test["amount"].to_numpy(), booster.predict(test)))
    assert losses == sorted(losses, reverse=True)


def test_the_model_settles_objective_classes_and_columns():
    first = train(TABLE, "grade", **MIXED, vector_leaves=True, max_iter=2)
    two_classes = TABLE.filter(TABLE["amount"].to_numpy() < 2)
    booster = train(two_classes.select(two_classes.column_names[::-1]), "grade", initial_model=first, max_iter=2)
    assert (booster.classes, booster.input_columns, booster.num_trees) == (first.classes, first.input_columns, 4)


def test_early_stopping_keeps_a_model_that_cannot_be_improved():
    arguments = MIXED | {"label": "amount", "validation": "held", "early_stopping_rounds": 3, "step_size": 0.5}
    first = train(TABLE, **arguments)
    booster = train(TABLE, **arguments, initial_model=first)
    assert booster.fingerprint() == first.fingerprint() and len(booster.history["rmse"]) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"label": "amount", "offset": "exposure"},
        {"label": "grade", "leaf_estimation_iterations": 2},
        {"label": "grade", "vector_leaves": True},
        {"label": "amount", "objective": "absolute", "grow_policy": "oblivious"},
        {"label": "claims", "objective": "poisson", "weight": "weight"},
    ],
    ids=str,
)
def test_a_refit_on_the_same_rows_changes_only_rounding(arguments, device):
    arguments = arguments | {"features": ["normal", "level", "city", "slots"], "max_iter": 4, "device": device}
    first = train(TABLE, **arguments, min_child_weight=1.5)
    refitted = train(TABLE, **arguments, initial_model=first, refit=True, min_child_weight=1.4)
    np.testing.assert_allclose(refitted.predict(TABLE), first.predict(TABLE), atol=1e-4)


@pytest.mark.parametrize("boosting", ["plain", "forest"])
@pytest.mark.parametrize("decay", [0, 0.25, 1])
def test_a_refit_keeps_the_splits_and_follows_the_new_labels(boosting, decay):
    x = np.random.default_rng(0).integers(0, 3, (3000, 2)).astype(float)
    settings = {"boosting_type": boosting, "max_iter": 1, "step_size": 1, "reg_lambda": 0}
    first = train(x, x[:, 0], features=["f0", "f1"], **settings)
    # A boosted tree makes up for the part of the old intercept that is kept, so its labels keep their mean here.
    labels = 3 * x[:, 0].mean() - 2 * x[:, 0] + 5 * (boosting == "forest" or decay != 0.25)
    booster = train(x, labels, **settings, initial_model=first, refit=True, refit_decay=decay, metrics="mae")
    np.testing.assert_allclose(booster.predict(x), decay * x[:, 0] + (1 - decay) * labels, atol=1e-4)
    assert booster.history == {"mae": [pytest.approx(abs(booster.predict(x) - labels).mean(), abs=1e-6)]}
    assert booster.feature_importance("count") == first.feature_importance("count")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"objective": "huber"}, SettingError, "initial model's is 'softmax'"),
        ({"offset": "exposure"}, SettingError, "trained without an offset"),
        ({"boosting_type": "forest"}, SettingError, "forest"),
        ({"vector_leaves": True}, SettingError, "one tree for each output"),
        ({"initial_model": "model.gbdt"}, SettingError, "Use Booster.load"),
        ({"initial_model": None, "refit": True}, SettingError, "refit needs the model"),
        ({"features": ["normal"]}, DataError, "1 features, but the model takes 2"),
        ({"features": ["level", "flag"]}, DataError, r"\['flag'\] instead of the model's \['normal'\]"),
        ({"categorical": ["level"]}, DataError, "categorical here, but numeric in the model"),
        ({"label": pa.array(["low", "odd"] * 750)}, DataError, "'odd', which is no class of the model"),
        ({"label": "late"}, DataError, "no class of the model"),
    ],
)
def test_errors(arguments, error, message):
    given = {"label": "grade", "features": ["normal", "level"], "max_iter": 1}
    with pytest.raises(error, match=message):
        train(TABLE, **given | {"initial_model": train(TABLE, **given)} | arguments)


def test_a_missing_column_is_not_replaced_by_another():
    first = train(TABLE.select(["normal", "level", "amount"]), "amount", max_iter=1)
    with pytest.raises(DataError, match="'level'"):
        train(TABLE.select(["normal", "flag", "amount"]), "amount", initial_model=first)


def test_a_refit_without_a_class_keeps_its_intercept():
    first = train(TABLE, "grade", **MIXED, max_iter=2)
    booster = train(TABLE.filter(TABLE["amount"].to_numpy() < 3.5), "grade", initial_model=first, refit=True)
    before, after = (item.predict(TABLE[:1], output="margin", num_trees=0)[0] for item in (first, booster))
    assert (before == after).tolist() == [False, False, False, True]


def test_the_objectives_parameters_are_the_models():
    arguments = MIXED | {"label": "cost", "objective": "tweedie", "max_iter": 1}
    first = train(TABLE, **arguments, variance_power=1.2)
    assert train(TABLE, **arguments, initial_model=first)._contents.parameters == (1.2,)
    with pytest.raises(SettingError, match=r"variance_power is 1\.8, but the initial model has 1\.2"):
        train(TABLE, **arguments, initial_model=first, variance_power=1.8)


@pytest.mark.parametrize("case", ["forest", "quantiles", "constrained forest", "early stopping", "lambdarank"])
@pytest.mark.sampled(4)
def test_the_settings_in_the_metadata_give_the_model_again(case):
    table, arguments = FRESH_CASES[case]
    booster = train(table, **arguments, device="cpu")
    assert train(table, **arguments | booster.metadata["settings"], device="cpu").to_bytes() == booster.to_bytes()


def test_named_classes_do_not_go_on_with_several_labels():
    initial = train(TABLE, "grade", **MIXED, max_iter=1)
    with pytest.raises(DataError, match="'tags' holds 3 values in a row, but the model's classes are strings"):
        train(TABLE, "tags", **MIXED, initial_model=initial)
