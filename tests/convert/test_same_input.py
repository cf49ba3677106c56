"""An export that gets the model's own input, with no step from the user, predicts the same or has been refused."""

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import treelite
import xgboost
from scipy.sparse import csr_matrix

from spark_gbdt import Booster, SettingError, cli, train
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.raw_rows import rows_of_table
from spark_gbdt.features.roles import Roles
from tests.convert.exported import category_file, matrix_for, onnx_session
from tests.fitting import fit_source
from tests.tables import vectors

FIT = {"max_iter": 6, "max_depth": 4, "step_size": 0.5, "num_threads": 1}
LOADERS = {
    "xgboost": lambda path: xgboost.Booster({"nthread": 1}, model_file=path).inplace_predict,
    "lightgbm": lambda path: lightgbm.Booster(model_file=path).predict,
}


def sparse_rows(seed, filled=0.6, rows=400):
    """Features of both signs, and a last one of small integers. The label depends on each."""
    random = np.random.default_rng(seed)
    matrix = np.column_stack([random.normal(0.5, size=(rows, 4)), random.integers(1, 9, rows) * 3]).astype(np.float32)
    matrix *= random.random(matrix.shape) < filled
    return matrix, np.sin(3 * matrix).sum(axis=1)


def assert_same(booster, path, format, rows, **options):
    booster.export(path, format, **options)
    np.testing.assert_allclose(LOADERS[format](path)(rows), booster.predict(rows), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("format", LOADERS)
@pytest.mark.parametrize("seed", range(9))
@pytest.mark.sampled(4)
def test_the_sparse_training_rows_give_the_models_predictions(seed, format, device, tmp_path):
    matrix, label = sparse_rows(seed, filled=[0.08, 0.4, 0.9][seed % 3])
    encodings = {"f4": ["one_hot", "sets", "statistics"][seed // 3]}
    booster = train(csr_matrix(matrix), label, column_encodings=encodings, **FIT, device=device)
    booster, unseen = Booster.from_bytes(booster.to_bytes()), sparse_rows(seed + 100)[0]
    unseen[:40, 4] = np.arange(-5, 35)
    for rows in (csr_matrix(matrix), csr_matrix(unseen), unseen):
        assert_same(booster, tmp_path / "model.json", format, rows, data=matrix, sparse=True)
    load = treelite.frontend.load_xgboost_model if format == "xgboost" else treelite.frontend.load_lightgbm_model
    model = load(tmp_path / "model.json")
    rows = csr_matrix(matrix) if format == "xgboost" else matrix.astype(np.float64)
    np.testing.assert_allclose(
        treelite.gtil.predict(model, rows, nthread=1).ravel(), booster.predict(matrix), atol=1e-5
    )


def test_sparse_rows_that_also_have_missing_values_need_a_choice(tmp_path):
    (complete, label), path = sparse_rows(0), tmp_path / "model.json"
    matrix = complete.copy()
    matrix[label > 1.5, 2] = np.nan
    booster = train(csr_matrix(matrix), label, **FIT)
    with pytest.raises(SettingError, match=r"missing values in 'f2'.*lightgbm or onnx.*sparse=False.*sparse=True"):
        booster.export(path, "xgboost")
    assert not list(tmp_path.iterdir())
    assert_same(booster, path, "xgboost", matrix, sparse=False)
    assert_same(booster, path, "xgboost", csr_matrix(complete), sparse=True)
    assert_same(booster, path, "lightgbm", csr_matrix(matrix))
    for initial in (booster, train(matrix, label, **FIT)):
        for refit in (False, True):
            with pytest.raises(SettingError, match="missing values in"):
                train(csr_matrix(complete), label, **FIT, initial_model=initial, refit=refit).export(path, "xgboost")


def test_a_model_of_dense_rows_keeps_the_way_of_missing_values(tmp_path):
    matrix, label = sparse_rows(0)
    booster = train(matrix, label, **FIT)
    assert_same(booster, tmp_path / "model.json", "xgboost", csr_matrix(matrix), sparse=True)
    matrix[::3, :2] = np.nan
    assert_same(booster, tmp_path / "model.json", "xgboost", matrix)


def test_no_category_beside_a_sparse_vector_has_the_code_0(tmp_path):
    matrix, label = sparse_rows(0)
    cities = np.array(["Oslo", "Rome", None])[np.arange(400) % 3]
    table = pa.table({"city": cities, "terms": vectors(matrix, lambda row: True), "label": label + np.arange(400) % 3})
    booster = train(table, **FIT)
    booster.export(path := tmp_path / "model.json")
    rows = csr_matrix(matrix_for(path, table))
    np.testing.assert_allclose(LOADERS["xgboost"](path)(rows), booster.predict(table), atol=1e-5)


@pytest.mark.parametrize(("zeros", "expected"), [(2, False), (3, True)])
def test_assembled_rows_count_as_sparse_if_spark_would_store_one_so(zeros, expected, device):
    """A direct read gives such rows as arrays."""
    matrix = np.ones((20, 5))
    matrix[7, :zeros], matrix[9, 1] = 0, np.nan
    roles = Roles("label", ("features",), slot_names={"features": tuple("abcde")})
    table = pa.table({"features": list(matrix), "label": np.arange(20.0)})
    with open_backend(device, 1) as backend:
        booster = fit_source([rows_of_table(table, roles)], roles, backend, SingleProcess(), max_iter=1)
    assert booster._contents.had_sparse_rows == expected


@pytest.mark.parametrize(
    ("format", "step", "arguments"),
    [
        ("lightgbm", "link", {"objective": "poisson", "label": np.arange(800).reshape(400, 2) % 7}),
        ("xgboost", "link", {"objective": "quantile", "quantile_probabilities": [0.4, 0.6]}),
        ("lightgbm", "link", {"objective": "quantile", "quantile_probabilities": [0.4, 0.6]}),
        ("xgboost", "link", {"objective": "softmax", "boosting_type": "forest", "label": np.arange(400) % 3}),
        ("xgboost", "offset", {"offset": np.arange(400.0)}),
        ("lightgbm", "offset", {"offset": np.arange(400.0)}),
        ("xgboost", "codes", {"categorical": [4]}),
        ("lightgbm", "codes", {"categorical": [4]}),
    ],
)
def test_a_step_is_left_to_the_user_only_on_request(format, step, arguments, tmp_path):
    (matrix, label), path = sparse_rows(0), tmp_path / "model.json"
    matrix[:, 4] *= 1000
    booster = train(matrix, **{"label": label} | arguments, max_iter=3, num_threads=1)
    for other in {"codes", "offset", "link"} - {step}:
        with pytest.raises(SettingError, match=rf"Export to onnx.*manual_steps=\['{step}'\]"):
            booster.export(path, format, manual_steps=[other])
    assert not list(tmp_path.iterdir())
    booster.export(path, format, manual_steps=[step])
    assert bool(category_file(path)["link"]) == (step == "link")

    booster.export(path, "onnx")
    session, offset = onnx_session(path), arguments.get("offset")
    columns = [*matrix.T, offset]
    feed = {
        wanted.name: column[:, None].astype(np.int64 if "int64" in wanted.type else np.float32)
        for wanted, column in zip(session.get_inputs(), columns, strict=False)
    }
    np.testing.assert_allclose(session.run(None, feed)[0].squeeze(), booster.predict(matrix, offset=offset), 1e-5, 1e-4)


def test_integers_need_codes_if_null_has_a_statistic_of_its_own(tmp_path):
    matrix, label = sparse_rows(0)
    matrix[label > 1, 4] = np.nan
    booster = train(matrix, label, column_encodings={"f4": "statistics"}, **FIT, exportable_to="lightgbm")
    with pytest.raises(SettingError, match="in place of the integers in 'f4'"):
        booster.export(tmp_path / "model.txt")


def test_lightgbm_does_not_take_the_codes_of_pandas_for_the_models(tmp_path):
    frame = pd.DataFrame({"city": pd.Categorical(["Oslo", "Rome"] * 9, ["Rome", "Oslo"])})
    train(frame, np.arange(18.0) % 2, **FIT).export(path := tmp_path / "model.txt")
    with pytest.raises(ValueError, match="do not match"):
        LOADERS["lightgbm"](path)(frame)


def test_the_command_takes_the_same_choices(tmp_path, capsys):
    matrix, label = sparse_rows(0)
    booster = train(matrix, label, offset=label / 2, **FIT)
    booster.save(tmp_path / "model")
    booster.export(tmp_path / "expected.json", sparse=True, manual_steps="offset")
    command = ["export", str(tmp_path / "model"), "--output", str(tmp_path / "model.json")]
    with pytest.raises(SystemExit) as refusal:
        cli.main(command)
    assert "--manual-steps offset" in f"{refusal.value}{capsys.readouterr().err}"
    cli.main([*command, "--sparse", "--manual-steps", "offset"])
    assert (tmp_path / "model.json").read_bytes() == (tmp_path / "expected.json").read_bytes()


@pytest.mark.parametrize("values", [["b", "a", "d", "c"], [5, 2, 9, 7]])
def test_a_pandas_category_column_is_refused(values, tmp_path):
    frame = pd.DataFrame({"kind": pd.Categorical(values * 30), "x": np.arange(120.0)})
    booster = train(frame, [1.0, 5, 2, 9] * 30, features=list(frame), **FIT, exportable_to="xgboost")
    for format, message in (("xgboost", "feature_names mismatch"), ("lightgbm", "categorical_feature do not match")):
        booster.export(path := tmp_path / f"{format}.json", format)
        with pytest.raises(ValueError, match=message):
            LOADERS[format](path)(frame)
    model = xgboost.Booster(model_file=(path := tmp_path / "xgboost.json"))
    with pytest.raises(ValueError, match="feature_names mismatch"):
        model.predict(xgboost.DMatrix(frame, enable_categorical=True))
    coded = pd.DataFrame(matrix_for(path, pa.table(frame)), columns=["kind_code", "x"])
    np.testing.assert_allclose(model.inplace_predict(coded), booster.predict(frame), atol=1e-5)


def with_missing_values(matrix):
    """As a dense matrix, and as a sparse one that stores the NaNs."""
    matrix = np.where(np.random.default_rng(0).random(matrix.shape) < 0.3, np.float32("nan"), matrix)
    return matrix, csr_matrix(matrix)


@pytest.mark.parametrize("filled", [0.08, 0.7])
def test_sparse_tables_export_with_nothing_set_and_agree_on_missing_values(filled, tmp_path, caplog):
    matrix, label = sparse_rows(0, filled)
    first = train(csr_matrix(matrix), label, **FIT)
    for booster in (first, train(csr_matrix(matrix[::2]), -label[::2], **FIT, initial_model=first)):
        for rows in with_missing_values(matrix):
            assert_same(booster, tmp_path / "model.json", "xgboost", rows)
    assert not caplog.text


@pytest.mark.parametrize("indicators", [0, 12])
def test_a_filled_feature_among_sparse_rows_needs_a_choice_or_a_fit_for_xgboost(indicators, tmp_path):
    (matrix, label), path = sparse_rows(0, filled=1), tmp_path / "model.json"
    matrix[::2, 0] = 0
    matrix = np.hstack([matrix, np.eye(12, indicators, dtype="f4")[np.arange(400) % 12]])
    with pytest.raises(SettingError, match=r"missing values in 'f[1-4]' from 0.*exportable_to='xgboost'"):
        train(csr_matrix(matrix), label, **FIT).export(path)
    booster = train(csr_matrix(matrix), label, **FIT, exportable_to="xgboost")
    for rows in with_missing_values(matrix):
        assert_same(booster, path, "xgboost", rows)


def test_integer_categories_among_sparse_rows_need_a_choice_or_codes(tmp_path):
    (matrix, label), path = sparse_rows(0), tmp_path / "model.json"
    booster = train(csr_matrix(matrix), label, categorical=[4], **FIT)
    with pytest.raises(SettingError, match=r"missing values in 'f4' from 0.*manual_steps=\['codes'\]"):
        booster.export(path)
    booster.export(path, manual_steps="codes")
    rows, _ = with_missing_values(matrix)
    coded = matrix_for(path, pa.table({f"f{at}": pa.array(row, from_pandas=True) for at, row in enumerate(rows.T)}))
    np.testing.assert_allclose(LOADERS["xgboost"](path)(csr_matrix(coded)), booster.predict(rows), atol=1e-5)
