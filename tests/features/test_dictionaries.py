"""Dictionaries and decimals are read without work for each row, and give the bits that their plain values give."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import DataError, train
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.raw_rows import rows_of_batches
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.columns import read_numbers, take_rows
from spark_gbdt.features.values.dictionaries import index_values
from tests.dataset.uploads import every_type
from tests.fitting import fit_source


def as_dictionaries(table, names, rows=170):
    """Each two batches share a dictionary, which also has a null, a value that is no text, and one in no row."""
    unused = pa.array([b"\xff", None, b"in no row"]).view(pa.string())
    batches = []
    for first in range(0, len(table), 2 * rows):
        part = table[first : first + 2 * rows].combine_chunks()
        for name in names:
            own = part[name].chunk(0).dictionary_encode()
            values = pa.DictionaryArray.from_arrays(own.indices, pa.concat_arrays([own.dictionary, unused]))
            part = part.set_column(part.schema.get_field_index(name), name, values)
        batches += part.to_batches(rows)
    return batches


def text_table(rows=1500):
    random = np.random.default_rng(0)
    shops, amounts = random.zipf(1.3, rows) % 400, random.integers(0, 900, rows) / 4
    texts = {
        "shop": pa.array([f"shop {shop}" for shop in shops], mask=random.random(rows) < 0.1),
        "amount": pa.array([f"{amount:.2f}" for amount in amounts], mask=random.random(rows) < 0.1),
        "nothing": pa.nulls(rows, pa.string()),
    }
    return pa.table(texts | {"label": shops % 3 + amounts / 100, "weight": random.integers(0, 3, rows)})


def test_sparks_dictionaries_are_plain_strings(device):
    table, names = text_table(), ("shop", "amount", "nothing")

    def fit(batches, zone):
        roles = Roles("label", names, weight="weight", zone=zone)
        with open_backend(device, 2) as backend:
            return fit_source(rows_of_batches(batches, roles), roles, backend, SingleProcess(), max_iter=3)

    plain, encoded = fit(table.to_batches(), "UTC"), fit(as_dictionaries(table, names), "UTC")
    assert plain.fingerprint() == encoded.fingerprint()
    assert np.array_equal(plain.predict(table), plain.predict(pa.Table.from_batches(as_dictionaries(table, names))))
    declared = train(table, features=names, categorical=names, weight="weight", max_iter=3, device=device)
    assert fit(as_dictionaries(table, names), None).fingerprint() == declared.fingerprint() != plain.fingerprint()


@pytest.mark.parametrize("index_type", [pa.int8(), pa.uint8(), pa.int64()])
def test_indices_point_into_the_joined_dictionaries(index_type):
    words = pa.array([str(number) for number in range(120)])
    chunks = [
        pa.DictionaryArray.from_arrays(pa.array(indices, index_type), dictionary)
        for indices, dictionary in [([119, None], words), ([3], words), ([], words), ([118, 0], words[1:])]
    ]
    column = pa.chunked_array([*chunks, pa.nulls(2, chunks[0].type)])
    indexed = index_values("x", column)
    assert indexed.values.take(indexed.indices).to_pylist() == column.to_pylist()
    assert len(indexed.values) <= 1 + 120 + 119 + 1
    assert take_rows(column, np.array([0, 0, 1, 4, 6])).to_pylist() == ["119", "119", None, "1", None]


@pytest.mark.parametrize(("index", "dtype"), [(-1, "int64"), (300, "int64"), (-1, "int8"), (2**63, "uint64")])
def test_an_index_outside_the_dictionary_is_refused(index, dtype):
    column = pa.DictionaryArray.from_arrays(np.array([0, index], dtype), list(map(str, range(300))), safe=False)
    with pytest.raises(DataError, match="'x' is a malformed dictionary"):
        index_values("x", pa.chunked_array([column]))


@pytest.mark.parametrize("scale", [0, 2, 9, 22, 23])
@pytest.mark.parametrize("bits", [20, 53, 54, 62])
def test_decimals_become_the_nearest_doubles(scale, bits):
    numbers = [
        Decimal(int(whole)).scaleb(-scale) for whole in np.random.default_rng(0).integers(-(2**bits), 2**bits, 99)
    ]
    values = pa.array([None, *numbers, None], pa.decimal128(38, scale))
    for column in ([values[1:]], [values[1:40], values[40:]]):
        expected = [*map(float, numbers), np.nan]
        assert np.array_equal(read_numbers("x", pa.chunked_array(column)), expected, equal_nan=True)


def test_long_chunks_are_read_one_by_one(monkeypatch):
    table = every_type(400).drop_columns(["slots", "weight"])
    booster = train(table, max_iter=2, device="cpu")
    monkeypatch.setattr(columns, "_LONG_CHUNK_ROWS", 10)
    chunks = pa.concat_tables([table[:90], table[:0], table[90:]])
    assert train(chunks, max_iter=2, device="cpu").fingerprint() == booster.fingerprint()
