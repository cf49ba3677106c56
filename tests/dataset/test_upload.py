"""A table gives the same bits, categories, borders and errors whether its columns are uploaded or not."""

from collections import Counter
from dataclasses import replace
from decimal import Decimal
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import DataError, train
from spark_gbdt.backends.cpu.backend import CpuBackend
from spark_gbdt.backends.cuda.cudf_source import DeviceFloats
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset import counting, load, spill
from spark_gbdt.dataset import upload as uploading
from spark_gbdt.dataset.raw_rows import rows_of_batches, rows_on_device
from spark_gbdt.features.batch_features import TableFeatures
from spark_gbdt.features.device import upload
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values import columns, inputs
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.memory import SpillFolder
from tests.dataset.uploads import CATEGORICAL, VECTOR, HostColumns, every_type

TABLE = every_type(1201)
ROLES = Roles("label", tuple(TABLE.column_names[:-2]), CATEGORICAL)


@pytest.fixture(autouse=True)
def stands_in(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(CpuBackend, "columns", HostColumns(), raising=False)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(upload, "_TASK_BYTES", 700)
    monkeypatch.setattr(uploading, "_MAX_JOINED", 3)


def without_upload():
    return patch.object(load, "upload_rows", lambda source, *_: (raw for raw in source))


def describe(source, roles, backend):
    with spill.SpillStore(SpillFolder()) as store:
        dataset = load.read_dataset(source, roles, Settings(), store, backend, SingleProcess())
        rows = Counter()
        for is_held, batch in [
            (held, batch) for held in (0, 1) for batch in (dataset.training, dataset.validation)[held]
        ]:
            matrix = batch.load_matrix()
            matrix = np.column_stack([matrix.dense() if dataset.is_sparse else to_host(matrix), to_host(batch.labels)])
            rows.update((is_held, row.tobytes()) for row in np.where(np.isnan(matrix), np.float32("nan"), matrix))
    tables = {feature: (item.table.values, item.is_rare.tolist()) for feature, item in dataset.categories.items()}
    borders = {feature: item.points.tolist() for feature, item in dataset.schema.borders.items()}
    return {"columns": dataset.schema.columns, "tables": tables, "borders": borders, "rows": rows}


def compare(batches, roles, device):
    with open_backend(device, 3) as backend:
        with without_upload():
            expected = describe(rows_of_batches(batches, roles), roles, backend)
        assert describe(rows_of_batches(batches, roles), roles, backend) == expected
    return expected


def list_uploads(batches, roles, device):
    with open_backend(device, 2) as backend:
        rows = uploading.upload_rows(rows_of_batches(batches, roles), roles, backend)
        return [{*raw.uploaded.numbers, *raw.uploaded.indexed} if raw.uploaded else None for raw in rows]


@pytest.mark.parametrize("nulls", [0, 0.1])
def test_every_type_in_one_sliced_chunk(device, nulls):
    batches = every_type(803, nulls)[3:].to_batches()
    found = compare(batches, ROLES, device)
    assert len(found["borders"]) >= 8 and len(found["tables"]) == len(CATEGORICAL) + 4
    assert list_uploads(batches, ROLES, device) == [set(ROLES.features) - {"half", "nothing"}]


@pytest.mark.parametrize("changes", [{}, {"weight": "weight"}, {"validation": "held"}], ids=str)
def test_many_batches_and_chunks(device, small_batches, changes):
    table = TABLE.append_column("held", pa.array(np.arange(len(TABLE)) % 5 == 0))
    assert compare(table.to_batches(37), replace(ROLES, **changes), device)["rows"].total() > 700


def test_long_chunks_are_copied_without_being_joined(device, monkeypatch):
    monkeypatch.setattr(columns, "_LONG_CHUNK_ROWS", 1)
    if device == "cuda":
        monkeypatch.setattr("spark_gbdt.backends.cuda.columns._PIECE_BYTES", 1000)
        monkeypatch.setattr("spark_gbdt.backends.cuda.columns._SMALL_BYTES", 100)
    compare(TABLE[3:400].to_batches(91), ROLES, device)


def test_only_rare_types_are_encoded_on_the_host(device, monkeypatch):
    names, encode = set(), TableFeatures.encode_column
    monkeypatch.setattr(
        TableFeatures, "encode_column", lambda self, encoder: names.add(encoder.column.name) or encode(self, encoder)
    )
    with open_backend(device, 1) as backend:
        describe(rows_of_batches(TABLE.to_batches(), ROLES), ROLES, backend)
    assert names == {"half", "nothing", "ranked long", "ns", "decimal id", "no id", "slots"}


def test_rows_beyond_the_gpus_memory_stay_on_the_host(device, small_batches, monkeypatch):
    with open_backend(device, 1) as backend:
        monkeypatch.setattr(uploading, "_SHARE_OF_GPU", 200_000 / backend.free_bytes())
    monkeypatch.setattr(counting, "_FREE_BYTES_PER_ROW", 2**40)
    assert {names is None for names in list_uploads(TABLE.to_batches(50), ROLES, device)} == {False, True}
    compare(TABLE.to_batches(50), replace(ROLES, weight="weight"), device)


def test_the_hosts_copy_may_spill(device, small_batches, monkeypatch):
    monkeypatch.setattr(spill, "free_host_bytes", lambda: 1000)
    compare(TABLE[:400].to_batches(), ROLES, device)


def test_dense_batches_of_a_sparse_table(device, monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 4000)
    sparse = [{"type": 0, "size": 90, "indices": [row % 90], "values": [0.1 * row]} for row in range(900)]
    parts = [sparse, [{"type": 1, "values": [0.0] * 89 + [0.3]}] * 9]
    batches = [pa.record_batch({"v": pa.array(part, VECTOR), "label": np.arange(len(part))}) for part in parts]
    roles = Roles("label", ("v",))
    assert {names is None for names in list_uploads(batches, roles, device)} == {False, True}
    compare(batches, roles, device)


def test_the_other_columns_of_rows_that_cudf_has_decoded(device):
    table = TABLE.select(["word", "id", "price", "ranked", "label"]).append_column(
        "x", [np.arange(len(TABLE), dtype="f")]
    )
    roles = Roles("label", ("word", "x", "id", "price", "ranked"), ("id",))
    with open_backend(device, 2) as backend:
        floats = DeviceFloats(backend.to_device(table["x"].to_numpy()[None].copy()), [None], [False], {})
        raw = rows_on_device(floats, [InputColumn("x")], table.drop_columns("x"), roles, 2)
        assert next(uploading.upload_rows([raw], roles, backend)).uploaded.indexed.keys() == {"word"}
        assert describe([raw], roles, backend) == compare(table.to_batches(), roles, device)


def test_a_continued_fit_converts_and_looks_up_on_the_host(device):
    table = TABLE.select(["id", "word", "us", "ranked", "label"])
    table = table.set_column(2, "us", table["us"].cast(pa.timestamp("us", "Asia/Tokyo")))
    settings = {"categorical": ["id"], "max_iter": 3, "device": device}
    first, later = (
        train(table[:600], **settings),
        table[600:].set_column(2, "us", table["us"][600:].cast("timestamp[us]")),
    )
    assert first._contents.schema.categories[0].hashed
    with without_upload():
        expected = train(later, initial_model=first, **settings).fingerprint()
    assert train(later, initial_model=first, **settings).fingerprint() == expected


def test_decimals_that_lie_between_two_doubles_round_to_even(device):
    odd = [2**53 + step for step in (1, 3, 5, 2**52 + 1)]
    numbers = [Decimal(f"{sign}{whole * 5**20 + miss}E-20") for whole in odd for miss in (-1, 0, 1) for sign in "+-"]
    table, roles = pa.table({"x": pa.array(numbers, pa.decimal128(38, 20)), "y": [0] * 24}), Roles("y", ("x",))
    with open_backend(device, 1) as backend:
        (raw,) = uploading.upload_rows(rows_of_batches(table.to_batches(), roles), roles, backend)
        (doubles,) = backend.columns.read_doubles([raw.uploaded.numbers["x"]], np.arange(len(table)))
    assert doubles[:, 0].tolist() == list(map(float, numbers))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pa.array([[1.0, 2.0], [3.0]]), "has rows of 1 and of 2 values"),
        (pa.array([b"\xff", b"a"]).view(pa.string()), "not valid UTF-8"),
        (pa.array([1.0, 1.5]), "holds 1.5, which is not a 64-bit integer"),
        (pa.array([1, 2], pa.timestamp("us")), "timestamps, which cannot be categories"),
        (pa.DictionaryArray.from_arrays([0, 7], ["a"], safe=False), "malformed dictionary"),
    ],
)
def test_bad_columns_give_the_hosts_errors(device, values, message):
    with pytest.raises(DataError, match=message):
        train(pa.table({"x": values, "label": [0.0, 1.0]}), categorical=["x"], device=device)


@pytest.mark.parametrize(("host", "gpu", "joined"), [(1, 80, 3), (80, 1, 3), (20, 80, 5), (80, 80, 8)])
def test_reading_runs_only_as_far_ahead_as_memory_allows(monkeypatch, host, gpu, joined):
    monkeypatch.setattr(uploading, "free_host_bytes", lambda: host << 30)
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda self: gpu << 30)
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 16_000)
    batches, roles = iter([pa.record_batch({"label": np.zeros(600), "x": np.ones(600)})] * 40), Roles("label", ("x",))
    with open_backend("cpu", 2) as backend:
        rows = uploading.upload_rows(rows_of_batches(batches, roles), roles, backend)
        assert next(rows).features.rows == 600 * joined
        rows.close()
    assert len(list(batches)) == 40 - 3 * joined
