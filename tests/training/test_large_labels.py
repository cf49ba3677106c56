"""A fit does not depend on a constant in the label or on a large offset, and its predictions keep their digits."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import Booster, DataError, ModelFileError, SettingError, train
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset import label_medians
from spark_gbdt.ensemble.inspection import tree_lines
from spark_gbdt.training.grid import group_by_key, rows_key
from tests.convert.exported import matrix_for, onnx_feed, onnx_session
from tests.fitting import CutOff, cut_off_at, fit_grid, fit_shards, fit_with_summary, point_of

ROWS = 800
_random = np.random.default_rng(0)
X, KIND = _random.random(ROWS), _random.integers(0, 9, ROWS)
# Multiples of 2^-8, so that adding a constant is exact.
SIGNAL = np.rint(256 * (10 * X + 3 * (KIND % 3) + 0.3 * _random.normal(size=ROWS))) / 256
BASELINE = 1.7e9 + _random.integers(0, 3 * 10**7, ROWS)
TABLE = pa.table({"x": X, "kind": KIND.astype(str), "baseline": BASELINE, "held": np.arange(ROWS) % 5 == 0})
FIT = {"features": ["x", "kind"], "max_iter": 12, "step_size": 0.4, "max_depth": 3, "category_encoding": "sets"}
KINDS = {
    "squared": {},
    "absolute": {"objective": "absolute"},
    "huber": {"objective": "huber"},
    "quantiles": {"objective": "quantile", "quantile_probabilities": [0.2, 0.5, 0.8]},
    "forest": {"boosting_type": "forest", "step_size": None, "max_depth": 6},
    "statistics": {"column_encodings": {"kind": "statistics"}},
}


def fit(labels, **settings):
    given = {name: value for name, value in (FIT | settings).items() if value is not None}
    return train(TABLE, labels, **given, num_threads=1)


def error(predictions, labels):
    """The root of the mean squared error of the middle output."""
    predictions = predictions.reshape(len(labels), -1)
    return np.sqrt(np.mean((predictions[:, predictions.shape[1] // 2] - labels) ** 2))


def with_label(labels):
    return TABLE.append_column("y", [labels])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(4)
def test_a_constant_in_the_label_moves_the_predictions_by_that_constant(kind, device):
    plain = fit(SIGNAL, **KINDS[kind], device=device).predict(TABLE)
    assert plain.dtype == np.float32
    constants = np.rint(10 ** np.random.default_rng(len(kind)).uniform(5, 12, 2)) * [1, -1]
    first, second = (fit(SIGNAL + shift, **KINDS[kind], device=device).predict(TABLE) - shift for shift in constants)
    np.testing.assert_allclose(first, second, rtol=0, atol=2e-4)  # float64's spacing at 1e12
    assert error(first, SIGNAL) < 1.15 * error(plain, SIGNAL) < 0.7 * SIGNAL.std()
    if kind in ("squared", "huber"):  # the others break ties, or sample rows, by the labels' bits
        np.testing.assert_allclose(first, plain, rtol=0, atol=1e-3)


@pytest.mark.parametrize("objective", ["poisson", "gamma", "tweedie"])
@pytest.mark.parametrize("constant", [1e5, 1e10])
def test_a_log_link_fits_labels_that_vary_little(objective, constant, device):
    booster = fit(SIGNAL + constant, objective=objective, metrics=["rmse"], device=device)
    found = error(booster.predict(TABLE), SIGNAL + constant)
    assert found < 0.2 * SIGNAL.std()
    assert booster.history["rmse"][-1] == pytest.approx(found, rel=1e-4)
    np.testing.assert_allclose(np.exp(booster.predict(TABLE, output="margin")), booster.predict(TABLE), rtol=1e-12)


@pytest.mark.parametrize("objective", ["poisson", "gamma", "tweedie"])
@pytest.mark.sampled(1)
def test_a_log_link_fits_rates_that_vary_little(objective, device, tmp_path):
    exposures = np.random.default_rng(1).uniform(0.2, 3, ROWS)
    table = with_label((1e8 + SIGNAL) * exposures).append_column("exposure", [np.log(exposures)])
    arguments = FIT | KINDS["statistics"] | {"label": "y", "offset": "exposure", "objective": objective}
    booster = Booster.from_bytes(train(table, **arguments, device=device).to_bytes())
    predictions = booster.predict(table, device=device)
    assert error(predictions / exposures, 1e8 + SIGNAL) < 0.25 * SIGNAL.std()
    held, validated = table.filter(table["held"]), train(table, **arguments, validation="held", metrics=["rmse"])
    assert validated.history["rmse"][-1] == pytest.approx(error(validated.predict(held), held["y"].to_numpy()), 1e-4)
    for refit in (False, True):
        later = train(table, "y", offset="exposure", initial_model=booster, refit=refit, max_iter=2, device=device)
        assert error(later.predict(table) / exposures, 1e8 + SIGNAL) < 0.25 * SIGNAL.std()
    booster.export(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, onnx_feed(session, table))[0][:, 0], predictions, rtol=1e-11)


@pytest.mark.parametrize("objective", ["squared", "poisson", "gamma", "tweedie"])
def test_the_unit_of_the_label_does_not_decide_the_fit(objective, device):
    labels = np.exp(SIGNAL / 5)
    for unit in (1e-12, 1e-4, 1e15):
        booster = fit(labels * unit, objective=objective, device=device)
        assert error(booster.predict(TABLE) / unit, labels) < 0.3 * labels.std()
    refitted = fit(1e-9 / labels, initial_model=booster, refit=True, device=device)
    assert error(refitted.predict(TABLE) * 1e9, 1 / labels) < 0.4 * (1 / labels).std()


@pytest.mark.parametrize("objective", ["poisson", "tweedie"])
def test_a_large_target_does_not_stop_the_splits_of_a_small_one(objective):
    labels = np.exp(SIGNAL / 5)
    predictions = fit(np.column_stack([labels * 1e9, labels]), objective=objective).predict(TABLE)
    assert error(predictions[:, 1], labels) < 0.3 * labels.std()


@pytest.mark.parametrize("vector_leaves", [False, True])
def test_each_target_has_its_own_origin(vector_leaves):
    labels, shifts = np.column_stack([SIGNAL, -SIGNAL, SIGNAL]), np.array([1e9, -3e11, 0])
    plain, shifted = (fit(labels + shift, vector_leaves=vector_leaves).predict(TABLE) for shift in (0, shifts))
    np.testing.assert_allclose(shifted - shifts, plain, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: labels.astype(np.float32),  # which holds them exactly
        lambda labels: labels.astype(np.int64),
        lambda labels: pa.array(map(Decimal, labels.tolist()), pa.decimal128(20, 2)),
    ],
    ids=["float32", "int64", "decimal"],
)
def test_labels_of_any_type_give_one_model(convert):
    labels = 1e7 + np.rint(SIGNAL)
    booster = fit(convert(labels))
    assert booster.fingerprint() == fit(labels).fingerprint()
    assert error(booster.predict(TABLE), labels) < 0.2 * SIGNAL.std()


def test_integers_that_float64_blurs_are_refused():
    with pytest.raises(DataError, match="differ only in their last digits"):
        fit(10**17 + np.rint(SIGNAL).astype(np.int64))


@pytest.mark.parametrize(
    "labels",
    [
        SIGNAL + 1000,
        np.where(X < 0.8, 5, np.rint(4 * X)),  # most rows have one value
        np.where(X < 0.6, 0, 1e6 * SIGNAL),
        np.where(X < 0.01, 1e15, SIGNAL),
        np.full(ROWS, 0.1),
        SIGNAL * 1e15,
    ],
)
def test_ordinary_labels_keep_float32(labels):
    assert fit(labels, max_iter=1).predict(TABLE).dtype == np.float32


def test_sentinels_and_rows_that_do_not_train_leave_the_origin_alone():
    is_sentinel, is_weightless = np.arange(ROWS) % 20 == 1, np.arange(ROWS) % 3 > 0
    labels = np.where(is_sentinel | is_weightless, -999, 1.7e9 + SIGNAL)
    booster, is_real = fit(labels, objective="absolute", weight=1.0 - is_weightless, max_iter=30), labels > 0
    assert error(booster.predict(TABLE)[is_real], labels[is_real]) < 0.5 * SIGNAL.std()


def test_the_quick_test_for_ordinary_labels_never_changes_the_answer(monkeypatch, device):
    monkeypatch.setattr(label_medians, "_MIN_ROWS_FOR_GPU", 0)
    random = np.random.default_rng(1)
    sizes = random.choice([-1, 1], 40) * 2.0 ** random.integers(-20, 40, 40)  # at the edge of a bucket
    tables = [size * (1 + random.normal(size=ROWS) / 2 ** random.uniform(8, 11)) for size in sizes]

    def find_origins():
        return [fit(labels, max_iter=1, features=["x"], device=device)._contents.origins for labels in tables]

    quick = find_origins()
    monkeypatch.setattr(label_medians, "_may_be_blurred", lambda *_: True)
    assert quick == find_origins()
    assert 5 < quick.count(()) < 35
    assert all(found in ((), (np.sort(labels)[ROWS // 2 - 1],)) for found, labels in zip(quick, tables, strict=True))


@pytest.mark.parametrize("objective", ["squared", "absolute"])
def test_a_large_offset_keeps_its_digits(objective, device):
    plain = fit(SIGNAL, objective=objective, device=device).predict(TABLE)
    booster = fit(BASELINE + SIGNAL, objective=objective, offset="baseline", device=device)
    predictions = booster.predict(TABLE, device=device)
    assert error(predictions - BASELINE, SIGNAL) < 1.15 * error(plain, SIGNAL)
    np.testing.assert_array_equal(booster.predict(TABLE, offset=BASELINE), predictions)


def test_all_ways_to_score_a_row_agree(device, tmp_path):
    booster = fit(BASELINE + 1e8 + SIGNAL, offset="baseline")
    predictions = booster.predict(TABLE, device=device)
    booster.save(tmp_path / "model.gbdt")
    for same in (
        Booster.load(tmp_path / "model.gbdt").predict(TABLE),
        booster.predict(TABLE.to_pandas(), output="margin", num_trees=booster.num_trees),
        np.concatenate([booster.predict(row) for row in TABLE.slice(0, 5).to_pylist()]),
    ):
        np.testing.assert_array_equal(same, predictions[: len(same)])
    np.testing.assert_allclose(booster.shap_values(TABLE, device=device).sum(axis=1), predictions, rtol=0, atol=1e-4)
    row = TABLE.slice(0, 1)
    (dependence,) = booster.partial_dependence(row, "x", values=X[:1])["prediction"].to_pylist()
    assert dependence == predictions[0]
    assert f"  Origin: {booster._contents.origins[0]!r}" in tree_lines(booster._contents)


@pytest.mark.gpu
def test_cupy_goes_in_and_out():
    import cupy

    matrix, settings = np.column_stack([X, KIND]), {"max_iter": 5, "max_depth": 3}
    for offset in (None, BASELINE):
        labels = SIGNAL + (1e9 if offset is None else offset)
        expected = train(matrix, labels, offset=offset, **settings, device="cpu")
        on_device = None if offset is None else cupy.asarray(offset)
        booster = train(cupy.asarray(matrix), cupy.asarray(labels), offset=on_device, **settings)
        predictions = booster.predict(cupy.asarray(matrix), offset=on_device)
        np.testing.assert_array_equal(predictions.get(), expected.predict(matrix, offset=offset))


def test_metrics_and_the_users_functions_see_the_true_labels(device):
    labels, held = BASELINE + SIGNAL, TABLE["held"].to_numpy()

    def squared(true_labels, margins):
        assert float(true_labels.min()) == labels[~held].min()
        return margins - true_labels, 1 + 0 * margins

    def mean_label_and_error(true_labels, predictions, weights):
        assert float(true_labels.max()) == labels[held].max()
        return abs(true_labels - predictions).mean()

    settings = {"offset": "baseline", "validation": "held", "metrics": ["rmse", "mae", "wape"], "device": device}
    booster = fit(labels, **settings, custom_objective=squared, custom_metric=mean_label_and_error)
    errors = np.abs(booster.predict(TABLE) - labels)[held]
    expected = [np.sqrt(np.mean(errors**2)), errors.mean(), errors.sum() / labels[held].sum(), errors.mean()]
    np.testing.assert_allclose([values[-1] for values in booster.history.values()], expected, rtol=1e-6)
    np.testing.assert_allclose(booster.predict(TABLE), fit(labels, **settings).predict(TABLE), rtol=0, atol=1e-3)


def test_a_ranker_and_ranking_metrics_tell_large_labels_apart(device):
    settings = {"query": KIND, "objective": "pairwise", "device": device}
    scores = fit(1.7e9 + SIGNAL, **settings).predict(TABLE)
    assert np.corrcoef(scores, X)[0, 1] > 0.9
    grades = np.rint(3 * X)
    settings |= {"objective": "squared", "metrics": ["ndcg@3"]}
    assert fit(grades, offset=np.full(ROWS, 1e9), **settings).history["ndcg@3"][-1] > 0.95


def test_a_continued_fit_keeps_the_origin():
    first = fit(1e9 + SIGNAL, max_iter=5)
    assert fit(1e9 + SIGNAL, max_iter=7, initial_model=first).fingerprint() == fit(1e9 + SIGNAL).fingerprint()
    later = fit(1e9 + 30 + SIGNAL, initial_model=first)
    np.testing.assert_array_equal(later.predict(TABLE, num_trees=5), first.predict(TABLE))
    assert error(later.predict(TABLE), 1e9 + 30 + SIGNAL) < 0.2 * SIGNAL.std()


@pytest.mark.parametrize(("objective", "center"), [("squared", 5e11), ("squared", 0), ("gamma", 3e9)])
def test_a_refit_follows_the_new_rows(objective, center):
    first = fit(1e9 + SIGNAL, objective=objective)
    refitted = fit(center + SIGNAL, initial_model=first, refit=True)
    assert error(refitted.predict(TABLE), center + SIGNAL) < 0.2 * SIGNAL.std()


def test_a_refit_blends_the_origins_and_can_only_measure():
    first = fit(1e9 + SIGNAL)
    blended = fit(1e9 + 8 + SIGNAL, initial_model=first, refit=True, refit_decay=0.5)
    assert 4 < (blended.predict(TABLE) - first.predict(TABLE)).mean() < 8
    measured = fit(1e9 + 8 + SIGNAL, initial_model=first, refit=True, refit_decay=1, metrics=["rmse"])
    assert measured.fingerprint() == first.fingerprint()
    assert measured.history["rmse"][-1] == pytest.approx(error(first.predict(TABLE), 1e9 + 8 + SIGNAL), rel=1e-6)


@pytest.mark.parametrize("kind", ["squared", "quantiles"])
def test_a_model_that_float32_blurred_gets_an_origin_when_it_is_continued(kind, monkeypatch):
    """Such models were stored in format version 1. Their leaves are far too large, since most of them had no effect."""
    with monkeypatch.context() as patches:
        patches.setattr(label_medians, "_may_be_blurred", lambda *_: False)
        blurred = fit(1e8 + SIGNAL, **KINDS[kind])
    assert error(blurred.predict(TABLE), 1e8 + SIGNAL) > 0.5 * SIGNAL.std()
    continued = fit(1e8 + SIGNAL, initial_model=blurred)
    np.testing.assert_array_equal(continued.predict(TABLE, num_trees=blurred.num_trees), blurred.predict(TABLE))
    assert error(continued.predict(TABLE), 1e8 + SIGNAL) < 0.25 * SIGNAL.std()


def test_a_checkpoint_is_resumed_only_with_the_same_origin(tmp_path):
    arguments = FIT | {"label": "y", "objective": "squared", "checkpoint_dir": tmp_path, "checkpoint_interval": 4}
    with pytest.raises(CutOff):
        fit_with_summary(SingleProcess(), with_label(1e9 + SIGNAL), arguments, on_round=cut_off_at(6))
    for constant, is_resumed in ((2e9, False), (1e9, True)):
        booster, summary = fit_with_summary(SingleProcess(), with_label(constant + SIGNAL), arguments)
        assert bool(summary.resumed_rounds) == is_resumed
        assert booster.fingerprint() == fit(constant + SIGNAL).fingerprint()


@pytest.mark.parametrize("offset", [None, "shift"])
def test_the_points_of_a_grid_get_the_models_of_their_own_fits(offset):
    table = with_label(1e7 + SIGNAL).append_column("shift", [X])
    arguments, grid = FIT | {"label": "y", "offset": offset, "max_iter": 2}, ["gamma", "squared", "huber", "poisson"]
    groups = group_by_key(grid, lambda name: rows_key(point_of(arguments | {"objective": name})))
    assert len(groups) == (2 if offset else 1)
    for names in groups:
        results = fit_grid(SingleProcess(), table, arguments, [{"objective": name} for name in names])
        expected = [train(table, **arguments, objective=name).fingerprint() for name in names]
        assert [result.contents.fingerprint() for result in results] == expected


def test_a_worker_without_rows_joins_a_custom_metric_and_queries():
    table = with_label(BASELINE + SIGNAL).append_column("query", [KIND])
    arguments = FIT | {"label": "y", "offset": "baseline", "query": "query", "objective": "squared", "max_iter": 2}
    arguments |= {"custom_metric": lambda labels, predictions, _: abs(labels - predictions)[:9].max()}
    expected = train(table, **arguments)
    for booster in fit_shards([table.slice(0, 0), table.slice(0, 300), table.slice(300)], arguments):
        assert (booster.fingerprint(), booster.history) == (expected.fingerprint(), expected.history)


@pytest.mark.parametrize(
    "settings",
    [{}, {"offset": "baseline"}, {"offset": "x"}, KINDS["quantiles"], {"objective": "gamma"}, KINDS["forest"]],
    ids=["squared", "offset", "offset as a feature", "quantiles", "gamma", "forest"],
)
def test_lightgbm_and_onnx_predict_the_same_digits(settings, tmp_path):
    import lightgbm

    offsets = TABLE[settings["offset"]].to_numpy() if "offset" in settings else np.zeros(ROWS)
    booster = fit(1e9 + offsets + SIGNAL, **settings, exportable_to="lightgbm")
    expected = booster.predict(TABLE).reshape(ROWS, -1)
    booster.export(path := tmp_path / "model.txt", manual_steps=["offset", "link"])
    found = lightgbm.Booster(model_file=path).predict(matrix_for(path, TABLE), num_threads=1).reshape(ROWS, -1)
    np.testing.assert_allclose(np.sort(found) + offsets[:, None], expected, rtol=0, atol=1e-3)
    booster.export(path := tmp_path / "model.onnx")
    session = onnx_session(path)
    np.testing.assert_allclose(session.run(None, onnx_feed(session, TABLE))[0], expected, rtol=0, atol=1e-3)


def test_xgboost_gets_a_float32_model_or_a_refusal(tmp_path):
    import xgboost

    path, labels = tmp_path / "model.json", 2e4 + SIGNAL
    with pytest.raises(SettingError, match="XGBoost predicts in float32"):
        fit(labels).export(path)
    fit(labels, exportable_to="xgboost").export(path)
    found = xgboost.Booster({"nthread": 1}, model_file=path).inplace_predict(matrix_for(path, TABLE))
    assert error(found, labels) < 1.01 * error(fit(labels).predict(TABLE), labels)
    with pytest.raises(DataError, match="over 16,384 times as large as their spread"):
        fit(1e7 + SIGNAL, exportable_to="xgboost")


def test_mlflow_declares_and_returns_float64(tmp_path):
    import mlflow.pyfunc

    from spark_gbdt.mlflow import save_model

    booster = fit(1e9 + SIGNAL)
    save_model(booster, tmp_path / "model", pip_requirements=[], code_paths=[])
    served = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    assert served.metadata.get_output_schema().numpy_types() == [np.float64]
    np.testing.assert_array_equal(served.predict(TABLE.select(["x", "kind"]).to_pandas()), booster.predict(TABLE))


@pytest.mark.parametrize("origins", [(1e9,), (1e9, 1e9, 2e9), (np.nan,) * 3, (1e300,) * 3, ("1",) * 3])
def test_malformed_origins_are_refused(origins):
    contents = fit(1e9 + SIGNAL, **KINDS["quantiles"], max_iter=1)._contents
    with pytest.raises(ModelFileError, match="origin"):
        Booster.from_bytes(Booster(replace(contents, origins=origins)).to_bytes())


@pytest.mark.parametrize(("objective", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2)])
@pytest.mark.parametrize("constant", [1e5, 1.7e9])
def test_early_stopping_sees_the_deviance_of_labels_that_vary_little(objective, power, constant, device):
    labels, held = SIGNAL + constant, TABLE["held"].to_numpy()
    booster = fit(labels, objective=objective, validation="held", early_stopping_rounds=2, device=device)
    means = booster.predict(TABLE)
    assert error(means, labels) < 0.5
    expected = np.mean(((labels - means) ** 2 / means**power)[held])
    assert min(booster.history[f"{objective}_deviance"]) == pytest.approx(expected, rel=1e-3, abs=0)
