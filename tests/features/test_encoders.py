"""Each kind of column has one encoder, which gives the same features in every form of input."""

import datetime
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import scipy.sparse

from spark_gbdt import Booster, DataError, ModelFileError, SettingError, train
from spark_gbdt.features.batch_features import MatrixFeatures, TableFeatures, encode_row
from spark_gbdt.features.device.cudf_features import CudfFeatures
from spark_gbdt.features.encoders import ENCODERS
from spark_gbdt.features.encoders.base import Encoder, InputColumn
from spark_gbdt.features.values.inputs import matrix_batches
from spark_gbdt.model.booster import contents_of

NUMBERS = np.arange(60)
DAYS = [datetime.date(1970, 1, 1) + datetime.timedelta(day) for day in (NUMBERS % 7).tolist()]
TABLE = pa.table(
    {
        "amount": pa.array(NUMBERS / 7, mask=NUMBERS % 9 == 0),
        "shop": NUMBERS % 5 + 2**40,
        "day": DAYS,
        "holiday": DAYS,
        "slots": np.column_stack([NUMBERS / 3, NUMBERS % 4 * 10]).tolist(),
    }
)
MATRIX = np.column_stack([TABLE["amount"], TABLE["shop"], NUMBERS % 7, NUMBERS % 7, TABLE["slots"].to_pylist()])


@pytest.fixture(scope="module")
def booster():
    categorical = ["shop", "holiday", "slots[1]"]
    return train(TABLE, NUMBERS / 2, features=TABLE.column_names, categorical=categorical, max_iter=2, device="cpu")


def test_a_model_file_gives_back_the_kinds(booster):
    columns = contents_of(booster).schema.columns
    assert [column.kind for column in columns] == ["numeric", "categorical", "temporal", "categorical", "vector"]
    assert contents_of(Booster.from_bytes(booster.to_bytes())).schema.columns == columns


def test_every_form_of_input_gives_the_same_features(booster):
    schema = contents_of(booster).schema
    expected = np.column_stack([MATRIX[:, 0], NUMBERS % 5, NUMBERS % 7, NUMBERS % 7, NUMBERS / 3, NUMBERS % 4])
    on_device = [InputColumn.of_numbers("amount"), InputColumn.of_numbers("day", time="date")]
    host = TableFeatures(TABLE, ["shop", "holiday", "slots"])
    for found in (
        TableFeatures(TABLE, TABLE.column_names).encode(schema),
        MatrixFeatures(MATRIX).encode(schema),
        MatrixFeatures(next(matrix_batches(scipy.sparse.csr_array(MATRIX), False))).encode(schema).dense(),
        CudfFeatures(MATRIX[:, [0, 2]].T.astype(np.float32), {}, on_device, host, 1).encode(schema),
        np.concatenate([encode_row(row, schema) for row in TABLE.to_pylist()]),
    ):
        np.testing.assert_array_equal(found, expected.astype(np.float32), strict=True)


def test_a_float32_matrix_of_numbers_is_not_copied(booster):
    schema = contents_of(booster).schema
    numbers = replace(schema, columns=tuple(schema.columns[::2]), categories={})
    matrix = np.ones((5, 4), np.float32)
    assert MatrixFeatures(matrix).encode(numbers) is matrix


class LengthEncoder(Encoder):
    """The smallest possible kind of column: bytes, whose one feature is their length."""

    type_name = "bytes"
    accepts = staticmethod(pa.types.is_binary)

    def encode_table(self, values, out):
        out[:, 0] = pc.binary_length(values).to_numpy()


def test_a_new_kind_serves_tables_and_rows_and_refuses_the_rest(monkeypatch, tmp_path):
    monkeypatch.setitem(ENCODERS, "length", LengthEncoder)
    table = pa.table({"blob": [b"x" * length for length in NUMBERS]})
    model = train(table, NUMBERS / 2, max_iter=2, device="cpu")
    expected = train(NUMBERS[:, None], NUMBERS / 2, max_iter=2, device="cpu").predict(NUMBERS[:, None])
    assert np.array_equal(model.predict(table), expected)
    assert model.predict({"blob": b"x" * 50}) == expected[50]
    with pytest.raises(DataError, match="matrix cannot hold the length column 'blob'"):
        model.predict(NUMBERS[:, None])
    with pytest.raises(SettingError, match="cannot compute the features of the length column 'blob'"):
        model.export(tmp_path / "model.json")
    with pytest.raises(ModelFileError, match="cannot store the length column 'blob'"):
        model.to_bytes()
