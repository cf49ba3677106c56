"""A fit finds the features that trees cannot, keeps them only if they help, and everything else still holds."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from spark_gbdt import Booster, DataError, SettingError, train
from spark_gbdt.features.formulas.formula import list_tables
from spark_gbdt.model.booster import contents_of
from spark_gbdt.training.formulas import sample
from tests.collective.workers import run_in_threads
from tests.convert.exported import onnx_feed, onnx_session
from tests.fitting import fit_grid, fit_shards, shuffled
from tests.formula_tables import SALES, sales_table

QUICK = SALES | {"max_iter": 30, "step_size": 0.3, "max_depth": 4}
DERIVED = QUICK | {"derive_features": True}
TABLE, NEW_ROWS = sales_table(), sales_table(seed=1)


@cache
def model():
    return train(TABLE, **DERIVED)


def error_of(booster, table=NEW_ROWS):
    return np.sqrt(np.mean((booster.predict(table) - table["amount"].to_numpy()) ** 2))


def names_of(booster):
    return booster.metadata.get("derived_features", [])


def with_column(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


def test_every_kind_is_found():
    assert {"hour of sold", "hour of paid"} & set(names_of(model()))
    assert {"paid - sold", "weekday of born"} < set(names_of(model()))
    assert any("total" in name and "units" in name and name.endswith("by product)") for name in names_of(model()))
    assert error_of(model()) < 0.4 * error_of(train(TABLE, **QUICK))


def test_only_a_fit_that_runs_trials_looks_by_default():
    automatic = SALES | {"step_size": 0.5, "max_depth": 3}
    booster = train(TABLE, **automatic)
    assert names_of(booster) and "derive_features" in booster.metadata["chosen"]["settings"]
    for changes in {"max_iter": 5}, {"derive_features": False}, {"exportable_to": "lightgbm"}:
        assert not names_of(train(TABLE, **automatic | changes))


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_kept_where_trees_need_no_help(seed, tmp_path):
    random = np.random.default_rng(seed)
    matrix = random.integers(0, 50, (2000, 5))
    booster = train(matrix, (matrix[:, 0] > 20) + random.normal(size=2000), derive_features=True, max_iter=5)
    assert not names_of(booster)
    booster.export(tmp_path / "model.json")


def test_the_hour_is_that_of_the_trained_zone_whatever_the_input_says():
    in_tokyo = NEW_ROWS
    for name in "sold", "paid":
        in_tokyo = with_column(in_tokyo, name, NEW_ROWS[name].combine_chunks().cast(pa.timestamp("ns", "Asia/Tokyo")))
    assert Booster.from_bytes(model().to_bytes()).predict(in_tokyo).tobytes() == model().predict(NEW_ROWS).tobytes()


def test_explanations_go_to_the_columns():
    booster = model()
    values, gains = booster.shap_values(NEW_ROWS), booster.feature_importance()
    np.testing.assert_allclose(values.sum(axis=1), booster.predict(NEW_ROWS), atol=1e-4)
    assert list(gains) == SALES["features"] and values.shape == (len(NEW_ROWS), 7)
    assert sum(gains.values()) == pytest.approx(booster.trees_table()["gain"].drop_null().to_numpy().sum())
    assert np.corrcoef(values[:, 5], NEW_ROWS["born"].cast(pa.int32()).to_numpy() % 7 == 2)[0, 1] > 0.95
    assert np.corrcoef(values[:, :3].sum(axis=1), NEW_ROWS["discounted"])[0, 1] > 0.9


def test_partial_dependence_moves_the_derived_features_too():
    times = NEW_ROWS["sold"].combine_chunks()[:3]
    found = model().partial_dependence(NEW_ROWS, "sold", values=times)["prediction"].to_numpy()
    changed = (with_column(NEW_ROWS, "sold", pa.repeat(time, len(NEW_ROWS))) for time in times)
    np.testing.assert_allclose(found, [model().predict(table).mean() for table in changed], rtol=1e-5)
    assert len(model().partial_dependence(NEW_ROWS, "sold")) == 20


def test_constrained_features_are_no_operands():
    groups = [["total", "units", "product"], ["sold"]]
    booster = train(TABLE, **DERIVED, monotone_constraints={"units": 1}, bin_borders={"born": [4000]})
    assert names_of(booster) and not any("units" in name or "born" in name for name in names_of(booster))
    by_units = [booster.predict(with_column(NEW_ROWS, "units", np.full(len(NEW_ROWS), units))) for units in range(10)]
    assert np.diff(by_units, axis=0).min() >= 0

    booster = train(TABLE, **DERIVED, interaction_constraints=groups)
    assert "hour of sold" in names_of(booster) and "paid - sold" not in names_of(booster)
    moved, other = (with_column(NEW_ROWS, name, TABLE[name].combine_chunks()) for name in ("sold", "total"))
    both = with_column(moved, "total", TABLE["total"].combine_chunks())
    effects = [booster.predict(after) - booster.predict(before) for before, after in ((NEW_ROWS, moved), (other, both))]
    np.testing.assert_allclose(*effects, atol=1e-5)


def test_numbers_with_exact_borders_keep_their_digits():
    shifted = with_column(TABLE, "units", TABLE["units"].to_numpy() + 2**60)
    booster = train(shifted, **DERIVED)
    assert names_of(booster) and not any("units" in name for name in names_of(booster))


def test_a_continued_model_keeps_its_formulas_and_their_tables():
    renamed = [name and name.replace("p1", "q") for name in NEW_ROWS["product"].to_pylist()]
    rows = with_column(NEW_ROWS, "product", renamed)
    more = train(rows, **SALES, max_iter=10, initial_model=model())
    assert names_of(more) == names_of(model()) and error_of(more, rows) < error_of(model(), rows)
    for table in TABLE, rows:
        assert more.predict(table, num_trees=30).tobytes() == model().predict(table).tobytes()


def test_new_trees_keep_to_a_new_constraint_and_a_refit_refuses_it():
    arguments = SALES | {"initial_model": model(), "monotone_constraints": {"units": 1}}
    nodes = train(NEW_ROWS, **arguments, max_iter=10).trees_table().to_pylist()
    split = {node["feature"] for node in nodes if node["round"] >= 30 and node["feature"]}
    assert "paid - sold" in split and all(name == "units" for name in split if "units" in name)
    with pytest.raises(DataError, match="cannot make the model monotone in 'units'"):
        train(NEW_ROWS, **arguments, refit=True)


def test_an_operand_gets_no_exact_borders_from_later_rows(caplog):
    rows = with_column(NEW_ROWS, "units", NEW_ROWS["units"].to_numpy() + 2**40 * (np.arange(len(NEW_ROWS)) % 2))
    more = train(rows, **SALES, max_iter=2, initial_model=model())
    assert "float32 values of 'units'" in caplog.text
    assert Booster.from_bytes(more.to_bytes()).predict(rows, num_trees=30).tobytes() == model().predict(rows).tobytes()


def test_a_refit_learns_new_leaves():
    doubled = with_column(NEW_ROWS, "amount", 2 * NEW_ROWS["amount"].to_numpy())
    refitted = train(doubled, **SALES, initial_model=model(), refit=True)
    assert names_of(refitted) == names_of(model()) and error_of(refitted, doubled) < 2.5 * error_of(model())


def test_rare_categories_have_no_references():
    contents = contents_of(model())
    tables = [table for part, table in list_tables(contents.formulas) if part.feature == 2]
    clear = len(contents.schema.categories[2].values)
    assert tables and contents.schema.categories[2].hashed
    assert all(np.isnan(table[clear:-1]).all() and np.isfinite(table[:clear]).any() for table in tables)


def test_exports(tmp_path):
    for suffix in "json", "txt":
        with pytest.raises(SettingError, match=r"splits on the derived feature .* exportable_to="):
            model().export(tmp_path / f"model.{suffix}")
    with pytest.raises(SettingError, match="derive_features=True cannot go with exportable_to='xgboost'"):
        train(TABLE, **DERIVED, exportable_to="xgboost")
    model().export(tmp_path / "model.onnx", data=TABLE)
    session = onnx_session(tmp_path / "model.onnx")
    found = session.run(None, onnx_feed(session, NEW_ROWS))[0][:, 0]
    np.testing.assert_allclose(found, model().predict(NEW_ROWS), atol=1e-5)


def test_sparse_rows_get_no_search_but_continue_a_model_as_dense_ones_do():
    random = np.random.default_rng(0)
    matrix = np.column_stack([random.normal(size=(1500, 2)), random.random((1500, 30)) < 0.01]).astype(np.float32)
    label, arguments = matrix[:, 0] > matrix[:, 1], {"derive_features": True, "max_iter": 5, "objective": "logistic"}
    forms = matrix, scipy.sparse.csr_array(matrix)
    assert not names_of(train(forms[1], label, **arguments))
    initial = train(matrix, label, **arguments)
    dense, sparse = (train(rows, label, max_iter=3, initial_model=initial) for rows in forms)
    assert "f0 - f1" in names_of(sparse) and sparse.fingerprint() == dense.fingerprint()


def test_the_samples_of_a_large_table_do_not_depend_on_the_workers(monkeypatch, device):
    for name, rows in {"SAMPLED": 1000, "FITTED": 700, "HELD_OUT": 250, "REFERENCE": 1100}.items():
        monkeypatch.setattr(sample, f"_{name}_ROWS", rows)
    alone, table = train(TABLE, **DERIVED, device=device), shuffled(TABLE)
    assert names_of(alone) and alone.fingerprint() != train(TABLE, **QUICK).fingerprint()
    for booster in fit_shards([table.slice(0, 400), table.slice(400), table.slice(0, 0)], DERIVED):
        assert booster.to_bytes() == alone.to_bytes()


def test_a_grid_gives_each_point_its_own_formulas():
    grid = [{}, {"max_depth": 2}, {"monotone_constraints": {"units": 1}}]
    (results,) = run_in_threads(1, lambda collective: fit_grid(collective, TABLE, DERIVED, grid))
    for changes, result in zip(grid, results, strict=True):
        assert Booster(result.contents).to_bytes() == train(TABLE, **DERIVED | changes).to_bytes()


def test_a_ranking_and_a_forest_derive_features_too():
    ranking = DERIVED | {"label": "discounted", "objective": "lambdarank", "query": "basket", "max_iter": 3}
    forest = SALES | {"boosting_type": "forest", "derive_features": True, "max_iter": 3}
    for arguments in ranking, forest:
        assert any(name.endswith("by product)") for name in names_of(train(TABLE, **arguments)))
