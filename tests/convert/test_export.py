"""XGBoost, LightGBM, Treelite and ONNX Runtime load each export, and predict what the model does."""

import json
from dataclasses import replace
from functools import cache

import lightgbm
import numpy as np
import onnx
import pyarrow as pa
import pytest
import scipy.sparse
import treelite
import xgboost

from spark_gbdt import Booster, SettingError, train
from tests.convert.exported import category_file, matrix_for, onnx_feed, onnx_session, xgboost_input
from tests.tables import FRESH_CASES, IDS, MIXED, PARITY_CASES, id_table, modelling_table

ROWS, STEPS = 300, ["codes", "offset", "link"]
LINKS = {
    None: lambda margins: margins,
    "exp": np.exp,
    "sort": lambda margins: np.sort(margins, axis=1),
    "normalize": lambda margins: (shares := margins.clip(2**-20, 1 - 2**-20)) / shares.sum(axis=1, keepdims=True),
}
SMALL = MIXED | {"max_iter": 3, "max_depth": 4}
OTHER_CASES = {
    "many counts": SMALL | {"label": ["claims", "cost"], "objective": "poisson"},
    "tweedie of power 1": SMALL | {"label": "cost", "objective": "tweedie", "variance_power": 1},
    "tweedie of power 2": SMALL | {"label": "size", "objective": "tweedie", "variance_power": 2},
    "one quantile": SMALL | {"label": "amount", "objective": "quantile"},
    "one huber": SMALL | {"label": "amount", "objective": "huber"},
    "forest of two classes": SMALL | {"label": "late", "objective": "logistic", "boosting_type": "forest"},
    "forest of many labels": SMALL | {"label": "tags", "objective": "logistic", "boosting_type": "forest"},
    "softmax of two classes": SMALL | {"label": "late", "objective": "softmax"},
    "offset as a feature": SMALL | {"label": "amount", "offset": "level", "categorical": ["shop", "level"]},
    "no split": SMALL | {"label": "grade", "min_info_gain": 1e9},
}
SAME_AS_ANOTHER = ("rebuilt", "packed", "63 bins", "wide", "counted", "regularised", "repeated", "Newton", "sparse and")
CASES = [case for case in FRESH_CASES if not any(word in case for word in SAME_AS_ANOTHER)] + list(OTHER_CASES)


def unusual(table, booster):
    """Rows with, here and there, a null, an unseen category, or a number at or next to a threshold."""
    table, random, contents = table.slice(0, ROWS), np.random.default_rng(0), booster._contents
    for column, span in contents.schema.spans():
        if column.slots or column.time:
            continue
        values, forest = table[column.name].to_pylist(), contents.forest
        if span.start in contents.schema.categories:
            kind = table[column.name].type
            others = ["never seen", "None", "nan"] if kind == pa.string() else [-7, 123]
        elif span.start in contents.schema.borders:
            at, kind = contents.schema.borders[span.start].doubles, pa.float64()
            others = np.concatenate([at, np.nextafter(at, -np.inf), [0, np.nan]]).tolist()
            values = [None if value is None else float(value) for value in values]
        else:
            at = forest.thresholds[forest.features == span.start]
            below, above = (np.nextafter(at, np.float32(end)) for end in (-np.inf, np.inf))
            with np.errstate(invalid="ignore"):
                between = (below.astype(np.float64) + at) / 2  # where rounding to float32 changes sides
            edges = [at, below, above, between, np.nextafter(between, -np.inf), np.nextafter(between, np.inf)]
            others, kind = [*np.concatenate(edges).tolist(), 0.0, -0.0, 1e-40, -1e-40, -1e-36, np.nan], pa.float64()
            values = [None if value is None else float(value) for value in values]
        for row in np.flatnonzero(random.random(len(values)) < 0.3):
            values[row] = None if random.random() < 0.2 and column.name != contents.offset else random.choice(others)
        if column.name == contents.offset:
            continue
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        table = table.set_column(table.schema.get_field_index(column.name), column.name, pa.array(values, kind))
    return table


@cache
def fitted(case):
    table, arguments = FRESH_CASES[case] if case in FRESH_CASES else (modelling_table(1000), OTHER_CASES[case])
    arguments = arguments | {"exportable_to": "lightgbm", "derive_features": False}
    booster = train(table.slice(0, 1500), **arguments, device="cpu", num_threads=1)
    return booster, unusual(with_text_parsed(table, booster), booster)


def with_text_parsed(table, booster):
    """An export takes the numbers and times that the model reads from text."""
    parsed = table
    for column in (column for column in booster._contents.schema.columns if column.text):
        texts = table[column.name].to_pylist()
        numbers = [None if text == "NA" else text.replace(",", ".") for text in texts]
        values = pa.array(np.array(texts, "datetime64[s]")) if column.time else pa.array(numbers).cast(pa.float64())
        parsed = parsed.set_column(table.schema.get_field_index(column.name), column.name, values)
    assert parsed is table or np.array_equal(booster.predict(parsed), booster.predict(table))
    return parsed


def assert_close(found, booster, table, output):
    expected = booster.predict(table, output=output).reshape(len(table), -1)
    scale = np.abs(expected).max()
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, rtol=0, atol=1e-5 * scale)


def offsets_of(path, table):
    name = category_file(path)["offset"]
    return None if name is None else table[name].to_numpy().astype(np.float32)[:, None]


def check_treelite(model, path, booster, table):
    matrix, offsets = matrix_for(path, table), offsets_of(path, table)
    with np.errstate(over="ignore"):
        matrix = matrix.astype(model.input_type)
    margins = treelite.gtil.predict(model, matrix, pred_margin=True, nthread=1).reshape(len(table), -1)
    assert_close(margins if offsets is None else margins + offsets, booster, table, "margin")
    if offsets is None:
        responses = treelite.gtil.predict(model, matrix, nthread=1).reshape(len(table), -1)
        assert_close(LINKS[category_file(path)["link"]](responses), booster, table, "response")


def check_xgboost(booster, table, folder, data=None):
    if booster._contents.schema.borders:
        with pytest.raises(SettingError, match="values that the format does not tell apart"):
            booster.export(folder / "model.json", "xgboost", data, sparse=False, manual_steps=STEPS)
        return
    booster.export(path := folder / "model.json", "xgboost", data, sparse=False, manual_steps=STEPS)
    json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)
    model, matrix = xgboost.Booster({"nthread": 1}, model_file=path), matrix_for(path, table)
    offsets, outputs = offsets_of(path, table), len(booster._contents.forest.base_margins)
    offsets = None if offsets is None else offsets.repeat(outputs, axis=1)
    assert model.num_boosted_rounds() == booster.num_trees
    assert_close(model.inplace_predict(matrix, predict_type="margin", base_margin=offsets), booster, table, "margin")
    responses = model.inplace_predict(matrix, base_margin=offsets)
    assert_close(LINKS[category_file(path)["link"]](responses), booster, table, "response")
    check_treelite(treelite.frontend.load_xgboost_model(path), path, booster, table)


def check_lightgbm(booster, table, folder, data=None):
    booster.export(path := folder / "model.txt", "lightgbm", data, manual_steps=STEPS)
    model, matrix, offsets = lightgbm.Booster(model_file=path), matrix_for(path, table), offsets_of(path, table)
    assert len(model.dump_model()["tree_info"]) == booster.num_trees * model.num_model_per_iteration()
    with np.errstate(over="ignore"):
        narrow = [] if booster._contents.schema.borders else [matrix.astype(np.float32)]
        for given in (matrix, *narrow, scipy.sparse.csr_matrix(matrix)):
            margins = model.predict(given, raw_score=True, num_threads=1).reshape(len(table), -1)
            assert_close(margins if offsets is None else margins + offsets, booster, table, "margin")
    if offsets is None:
        assert_close(LINKS[category_file(path)["link"]](model.predict(matrix)), booster, table, "response")
    if "\nobjective=" in path.read_text("utf-8"):  # Treelite takes several outputs from classifiers only
        check_treelite(treelite.frontend.load_lightgbm_model(path), path, booster, table)


def check_onnx(booster, table, folder, data=None):
    booster.export(path := folder / "model.onnx", "onnx", data)
    onnx.checker.check_model(path, full_check=True)
    session = onnx_session(path)
    for found, output in zip(session.run(None, onnx_feed(session, table)), ("response", "margin"), strict=True):
        assert_close(found, booster, table, output)


each_format = pytest.mark.parametrize("check", [check_xgboost, check_lightgbm, check_onnx])


@each_format
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(7)
def test_others_predict_the_same(case, check, tmp_path):
    check(*fitted(case), tmp_path)


@pytest.mark.parametrize("case", ["combinations", "statistics of many classes", "rare values", "continued"])
@pytest.mark.sampled(4)
def test_onnx_holds_combinations(case, tmp_path):
    table, arguments = PARITY_CASES[case]
    booster = train(table, **arguments, device="cpu")
    combined = [statistic for statistic in booster._contents.statistics if len(statistic.features) > 1]
    assert combined and (case != "continued" or any(statistic.recodes for statistic in combined))
    check_onnx(
        booster, unusual(table, booster), tmp_path, FRESH_CASES["combinations"][0] if case == "continued" else table
    )


@each_format
@pytest.mark.parametrize("encoding", ["one_hot", "sets", "statistics"])
@pytest.mark.sampled(4)
def test_hashed_values_are_taken_from_the_rows(check, encoding, tmp_path):
    table = id_table(600)
    arguments = IDS | {"label": "amount", "category_encoding": encoding, "max_combinations": 0, "max_iter": 20}
    booster = train(table, **arguments, device="cpu")
    with pytest.raises(SettingError, match="cannot be exported without"):
        check(booster, table, tmp_path)
    check(booster, unusual(table, booster), tmp_path, table)
    assert all(booster.fingerprint().encode() in file.read_bytes() for file in tmp_path.iterdir())


@each_format
def test_a_feature_with_both_sets_and_statistics(check, tmp_path):
    arguments = {"label": "amount", "features": ["user", "noise"], "max_iter": 3, "device": "cpu"}
    first = train(id_table().slice(0, 2000), **arguments, category_encoding="sets")
    booster = train(id_table().slice(1000), **arguments, category_encoding="statistics", initial_model=first)
    assert {0, 2} <= set(booster._contents.forest.features)
    check(booster, unusual(id_table(), booster), tmp_path, id_table())


@each_format
@pytest.mark.parametrize("encoding", ["sets", "statistics"])
def test_times_large_ids_and_categorical_slots(check, encoding, tmp_path):
    random = np.random.default_rng(0)
    parts = random.integers(0, 40, (9, 1200))
    table = pa.table(
        {
            "day": pa.array(parts[0].astype(np.int32) + 19_000).cast(pa.date32()),
            "holiday": pa.array(parts[1].astype(np.int32) - 9, mask=parts[1] == 5).cast(pa.date32()),
            "moment": pa.array(parts[2] * 100_000_123 + 1_700_000_000 * 10**6).cast(pa.timestamp("us")),
            "id": pa.array(np.where(parts[3] < 20, -(2**63) + parts[3], 2**62 + parts[3]), mask=parts[3] == 30),
            "flag": parts[4] % 2 == 0,
            "doubles": pa.array(list(np.where(parts[5:7] == 3, np.nan, parts[5:7] + 2.0**30 * np.eye(2, 1)).T)),
            "longs": pa.array(list((parts[7:9] + np.array([[2**60], [0]])).T), mask=parts[7] == 1),
            "label": random.normal(size=(9, 40))[np.arange(9)[:, None], parts].sum(axis=0) + parts[4] % 2,
        }
    )
    categorical = ["holiday", "id", "flag", "doubles[0]", "longs[0]"]
    settings = {"category_encoding": encoding, "exportable_to": "lightgbm", "max_iter": 12, "step_size": 0.5}
    settings |= {"exportable_to": "xgboost"} if check is check_xgboost else {}
    booster = train(table.slice(200), label="label", categorical=categorical, **settings, device="cpu")
    assert all(booster.feature_importance().values())
    check(booster, table.slice(0, 400), tmp_path)


@each_format
@pytest.mark.parametrize("encoding", ["sets", "statistics"])
@pytest.mark.sampled(4)
def test_awkward_names_and_categories(check, encoding, tmp_path):
    names = [
        "a b",
        "a_b",
        "a\nb",
        'say "x"',
        "x[0]",
        "x_0_",
        "<=1",
        "東京",
        "a\\b",
        "{a:b,c}",
        "margin",
        "value_0",
        "\x01",
    ]
    names += ["Tree=0", "average_output", "it's\u2028`"]
    texts = [*names, "", " ", "<null>", "<null_>", "null", "a\0b", "a", "\U0001f600", None]
    random = np.random.default_rng(0)
    parts = random.integers(0, len(texts), (len(names), 1500))
    columns = {
        name: [texts[part] for part in codes] if number % 2 else codes
        for number, (name, codes) in enumerate(zip(names, parts, strict=True))
    }
    table = pa.table(columns | {"label": random.normal(size=len(texts))[parts].sum(axis=0)})
    settings = {"category_encoding": encoding, "exportable_to": "xgboost", "max_iter": 6}
    booster = train(table, label="label", **settings, device="cpu")
    check(booster, unusual(table, booster), tmp_path)
    if check is check_onnx:
        assert [output.name for output in onnx_session(tmp_path / "model.onnx").get_outputs()] == [
            "prediction",
            "margin_2",
        ]
        return
    (path,) = [file for file in tmp_path.iterdir() if "categories" not in file.name]
    is_xgboost = check is check_xgboost
    loaded = (
        xgboost_input(path, table)[0].feature_names if is_xgboost else lightgbm.Booster(model_file=path).feature_name()
    )
    assert loaded == [feature["name"] for feature in category_file(path)["features"]]
    assert len(set(loaded)) == len(names)
    assert [loaded[1], loaded[5], loaded[7]] == [name + "_code" * is_xgboost for name in ("a_b", "x_0_", "東京")]


@each_format
@pytest.mark.parametrize("threshold", [-np.inf, -np.finfo("f").max, -1.0, 0.0, 16_777_218.0, np.finfo("f").max, np.inf])
def test_thresholds_at_the_ends_of_float32(check, threshold, tmp_path):
    stump = train(pa.table({"x": [0.0, 1.0], "y": [1.0, 9.0]}), label="y", max_iter=1, device="cpu")._contents
    booster = Booster(replace(stump, forest=replace(stump.forest, thresholds=np.float32([threshold, 0, 0]))))
    ends = [np.inf, 1e39, 2.0**128 - 2.0**103, 3.4028235e38, 3.4028233e38, 16_777_217, 16_777_217.5, 1, 1e-34, 1e-40, 0]
    check(booster, pa.table({"x": [*ends, *np.negative(ends), -1 - 2**-24, -1 - 2**-23, np.nan]}), tmp_path)


@each_format
def test_a_split_on_a_statistic_that_no_value_passes(check, tmp_path):
    booster, table = fitted("combinations")
    forest, first = booster._contents.forest, len(booster.feature_names)
    assert forest.features.max() >= first
    thresholds = np.where(forest.features == forest.features.max(), np.float32(1e9), forest.thresholds)
    check(Booster(replace(booster._contents, forest=replace(forest, thresholds=thresholds))), table, tmp_path)


@each_format
@pytest.mark.sampled(3)
def test_many_small_leaves_beside_a_large_base_margin(check, tmp_path, monkeypatch):
    """A model of format version 1 has no origin, however large its labels."""
    monkeypatch.setattr("spark_gbdt.dataset.label_medians._may_be_blurred", lambda *_: False)
    table = modelling_table(300)
    labels = table["amount"].to_numpy()[:, None] + [1.4e5, -3e4]
    booster = train(table, labels, features=["normal"], max_iter=500, step_size=0.003, max_depth=2, device="cpu")
    check(booster, table, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"label": "amount", "weight": "weight"},
        {"label": "grade", "objective": "softmax", "vector_leaves": True},
        {"label": "amount", "grow_policy": "oblivious", "max_depth": 7},
    ],
)
@pytest.mark.sampled(3)
def test_their_shap_values_are_the_models(settings, tmp_path):
    table, features = id_table(2000), ["noise", "user", "item", "store"]
    arguments = {"features": features, "categorical": ["item", "store"], "max_iter": 9, "exportable_to": "xgboost"}
    booster = train(table, **arguments, **settings, device="cpu")
    contents, table = booster._contents, unusual(table, booster)
    assert contents.statistics and ("grow_policy" not in settings or not contents.forest.covers.all())
    expected = booster.shap_values(table)

    booster.export(tmp_path / "model.json", "xgboost", manual_steps=STEPS)
    booster.export(tmp_path / "model.txt", "lightgbm", manual_steps=STEPS)
    model, matrix = xgboost_input(tmp_path / "model.json", table)
    other = lightgbm.Booster(model_file=tmp_path / "model.txt")
    for found in (
        model.predict(matrix, pred_contribs=True),
        other.predict(matrix_for(tmp_path / "model.txt", table), pred_contrib=True),
    ):
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("kind", "theirs"), [("gain", "total_gain"), ("cover", "total_cover"), ("count", "weight")])
def test_xgboost_finds_the_same_importances(kind, theirs, tmp_path):
    booster, table = fitted("combinations")
    booster.export(tmp_path / "model.json", "xgboost", manual_steps=STEPS)
    found = xgboost_input(tmp_path / "model.json", table)[0].get_score(importance_type=theirs)
    assert {name.removesuffix("_code"): total for name, total in found.items()} == pytest.approx(
        {name: total for name, total in booster.feature_importance(kind).items() if total}, 1e-5
    )


def test_values_that_no_split_tells_apart_share_a_code(tmp_path):
    fitted("combinations")[0].export(tmp_path / "model.json", "xgboost", manual_steps=STEPS)
    user = category_file(tmp_path / "model.json")["features"][0]
    assert 1 < len(set(user["codes"])) < len(user["values"]) / 2
