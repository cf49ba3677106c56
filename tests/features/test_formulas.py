"""Formulas give the values that their names say, and the same bits in every way of scoring."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from spark_gbdt import Booster, ModelFileError
from spark_gbdt.features.formulas.computing import ArrayCalculator
from spark_gbdt.features.formulas.formula import CALENDAR, Formula
from spark_gbdt.features.values.time_zones import list_offsets
from spark_gbdt.model.booster import contents_of
from tests.convert.exported import onnx_feed, onnx_session, raw_values
from tests.formula_tables import awkward_model

X, SLOT, START = Formula("number", feature=0), Formula("number", feature=1), Formula("seconds", feature=6)


@pytest.mark.parametrize(
    "zone", ["UTC", "America/New_York", "Australia/Lord_Howe", "Africa/Casablanca", "Pacific/Apia"]
)
def test_the_calendar_is_pythons(zone):
    offsets = list_offsets(zone)
    seconds = np.random.default_rng(0).integers(-2 * 10**9, 7 * 10**9, 3000)
    seconds = np.concatenate([seconds, offsets[0, 1:], offsets[0, 1:] - 1e-3, [951_782_400, 4_107_542_400, -1e-3]])
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    times = [(epoch + timedelta(seconds=second)).astimezone(ZoneInfo(zone)) for second in seconds.tolist()]
    calculator = ArrayCalculator(None, {6: seconds})
    found = [calculator.compute_feature(Formula(part, (START,), table=offsets)) for part in CALENDAR]
    np.testing.assert_array_equal(np.transpose(found), [(t.hour, t.isoweekday(), t.day, t.month) for t in times])


def test_a_missing_operand_or_a_divisor_of_zero_gives_a_missing_value():
    matrix = np.float32([[6, 3], [1, 0], [1, -0.0], [1, 1e-40], [np.nan, 1], [3e38, 0.1], [1e-30, 1e30]])
    ratios = ArrayCalculator(matrix, {}).compute_feature(Formula("/", (X, SLOT)))
    np.testing.assert_array_equal(ratios, [2, np.nan, np.nan, np.nan, np.nan, np.inf, 0])


def test_the_names():
    names = awkward_model()[0].metadata["derived_features"]
    assert names[3:5] == ["x / slots[2]", "(x * slots[2]) / (median of (x + slots[2]) by word)"]
    assert {"end - start", "hour of start", "weekday of day"} < set(names)
    assert set(awkward_model()[0].trees_table()["feature"].drop_null().to_pylist()) == set(names)


def test_single_rows_and_devices_give_the_same_bits(device):
    booster, table = awkward_model()
    expected = booster.predict(table, device="cpu")
    assert booster.predict(table, device=device).tobytes() == expected.tobytes()
    by_row = [booster.predict(row, device=device) for row in table.slice(0, 150).to_pylist()]
    assert np.concatenate(by_row).tobytes() == expected[:150].tobytes()
    assert len(booster.predict(table.slice(0, 0), device=device)) == 0


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_matrix_holds_times_as_numbers(form, device):
    booster, table = awkward_model()
    table, contents = table.set_column(2, "word", pa.array(np.arange(len(table)) % 5)), contents_of(booster)
    numbered = type(contents.schema.categories[4])(pa.array([0, 1, 2]))
    booster = Booster(replace(contents, schema=contents.schema.with_categories({4: numbered})))
    seconds = [np.divmod(table[name].cast(pa.int64()).to_numpy(), 10**6) for name in ("start", "end")]
    is_exact = abs(seconds[0][0]) < 2**32  # since NumPy has made doubles of the integers beside a null
    columns = [np.array(raw_values(table, name), np.float64) for name in table.column_names[:4]]
    matrix = np.column_stack([*columns, *(whole + micros / 1e6 for whole, micros in seconds)])[is_exact]
    assert booster.predict(form(matrix), device=device).tobytes() == booster.predict(table)[is_exact].tobytes()


def test_onnx_computes_them(tmp_path):
    booster, table = awkward_model()
    booster.export(tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    np.testing.assert_array_equal(session.run(None, onnx_feed(session, table))[1][:, 0], booster.predict(table))


@pytest.mark.parametrize(
    ("formula", "rule"),
    [
        (X, "from 2 to"),
        (Formula("**", (X,)), "operations are known"),
        (Formula("+", (X,)), "has its operands"),
        (Formula("+", (X, Formula("number", feature=8))), "formulas name features"),
        (Formula("+", (X, Formula("number", feature=4))), "alone read categories"),
        (Formula("+", (X, Formula("seconds", feature=0))), "suits its column"),
        (Formula("median", (X,), 4, np.zeros(4, np.float32)), "all their entries"),
        (Formula("hour", (X,), table=list_offsets("UTC")), "read from a time"),
        (Formula("hour", (START,), table=np.zeros((2, 1))), "an offset for every time"),
        (Formula("hour", (START,), table=np.array([[-np.inf], [1e30]])), "whole seconds"),
    ],
)
def test_a_file_with_a_bad_formula_is_refused(formula, rule):
    contents = contents_of(awkward_model()[0])
    damaged = Booster(replace(contents, formulas=(formula, *contents.formulas[1:]))).to_bytes()
    with pytest.raises(ModelFileError, match=rule):
        Booster.from_bytes(damaged)
