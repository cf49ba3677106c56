"""The texts "1" and "1.0" are one category if the model knows only one of them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import Booster, train
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.model.booster import contents_of
from tests.convert.exported import matrix_for, onnx_feed, onnx_session

SMALL = {"max_iter": 4, "step_size": 1, "num_threads": 1, "categorical": ["code"]}
CODES = np.arange(240) % 8 - 2
LABELS = CODES * 5 % 8 * 1.0


def spell(fraction, codes=CODES):
    return pa.table({"code": [f"{code}{fraction}" for code in codes]})


@pytest.mark.parametrize("encoding", ["sets", "statistics"])
@pytest.mark.parametrize(("known", "other"), [("", ".0"), (".0", "")])
@pytest.mark.sampled(2)
def test_the_other_spelling_scores_and_continues_alike(known, other, encoding, device, tmp_path):
    booster = train(spell(known), LABELS, category_encoding=encoding, **SMALL, device=device)
    expected, table = booster.predict(spell(known)), spell(other)
    assert len(set(expected.tolist())) >= 4
    for rows in (table, table.to_pandas().astype("category")):
        np.testing.assert_array_equal(booster.predict(rows, device=device), expected)
    assert [booster.predict(row)[0] for row in table[:8].to_pylist()] == expected[:8].tolist()
    others = pa.table({"code": ["new", "77", "77.0", "1.00", "1.5", "01", "1.0.0", "1\n", ".0"]})
    assert len({*booster.predict(others), *(booster.predict(row)[0] for row in others.to_pylist())}) == 1

    forms = (spell(known), table, table.to_pandas().astype("category"))
    continued = [train(rows, LABELS, initial_model=booster, **SMALL, device=device) for rows in forms]
    assert len({each.fingerprint() for each in continued}) == 1

    booster.export(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, onnx_feed(session, table))[0][:, 0], expected, atol=1e-5)
    lightgbm = pytest.importorskip("lightgbm")
    booster.export(path := tmp_path / "model.txt")
    np.testing.assert_allclose(lightgbm.Booster(model_file=path).predict(matrix_for(path, table)), expected, atol=1e-5)


def test_a_model_that_knows_both_keeps_them_apart():
    table = pa.table({"code": ["1", "1.0"] * 50})
    booster = train(table, [0.0, 1.0] * 50, **SMALL)
    np.testing.assert_allclose(booster.predict(table)[:2], [0, 1], atol=0.01)


def test_a_table_of_format_version_1_has_no_other_spellings():
    contents = contents_of(train(spell(""), LABELS, **SMALL))
    tables = {0: CategoryTable(contents.schema.categories[0].values, is_screened=False)}
    booster = Booster(replace(contents, schema=contents.schema.with_categories(tables)))
    assert {*booster.predict(spell(".0")), *booster.predict({"code": "1.0"})} == {*booster.predict({"code": "new"})}
