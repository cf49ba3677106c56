"""The shuffle path gives the same bits and the same model whether or not its batches become cuDF tables."""

import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt.backends.devices import open_backend
from spark_gbdt.dataset.raw_rows import rows_of_batches
from spark_gbdt.dataset.upload import batches as uploads
from spark_gbdt.dataset.upload import decoder as decoder_module
from spark_gbdt.dataset.upload.batches import import_cudf_for, upload_batches
from spark_gbdt.dataset.upload.decoder import Decoder
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values import inputs
from tests.spark.scan.decoders import new_decoder, outcome
from tests.spark.scan.test_cudf import ON_GPU, ON_HOST, hard_values

ROLES = Roles("label", (*ON_HOST, *ON_GPU), ("big",), "weight")
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
ALL_TAKEN = "cuDF takes 12 of the 15 feature column(s)"


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 16_000)


def compare(batches, device, roles=ROLES, free_bytes=2**33, decoder=None):
    decoder = decoder or new_decoder(device)
    with open_backend(device, threads=1) as backend:
        expected = outcome(rows_of_batches(batches, roles), roles, backend)
        assert outcome(upload_batches(batches, roles, decoder, 3, free_bytes), roles, backend) == expected
    return expected[0], decoder


@pytest.mark.parametrize("nulls", [0, 0.15])
@pytest.mark.parametrize("cut", [slice(None), slice(1, 2)], ids=["batches", "one slice"])
def test_batches_become_cudf_tables(device, cut, nulls):
    rows, decoder = compare(hard_values(0, nulls=nulls).to_batches(77)[cut], device)
    assert rows.total() > 30 and (decoder.name, decoder.reason) == ("cudf", ALL_TAKEN)


@pytest.mark.parametrize(
    ("gpu_bytes", "host_bytes", "name", "reason"),
    [
        (2**33, 2**33, "cudf", ALL_TAKEN),
        (60_000, 2**33, "cudf", "GPU's memory"),
        (1000, 2**33, "pyarrow", "GPU's memory"),
        (2**33, 60_000, "cudf", "may have to spill"),
    ],
)
def test_many_runs_go_as_far_as_memory_allows(device, short_runs, monkeypatch, gpu_bytes, host_bytes, name, reason):
    monkeypatch.setattr(decoder_module, "free_host_bytes", lambda: host_bytes)
    rows, decoder = compare(hard_values(1, rows=900).to_batches(23), device, free_bytes=gpu_bytes)
    assert rows.total() > 500 and decoder.name == name and decoder.reason.endswith(reason)


def test_arrays_of_two_lengths_give_the_hosts_error(device):
    table = pa.table({"label": [0.0, 1.0], "slots": [[1.0, 2.0], [3.0]]})
    result, decoder = compare(table.to_batches(), device, Roles("label", ("slots",)))
    assert result == "error" and "differ in length" in decoder.reason


def test_no_rows(device):
    assert compare([], device)[1].reason == "the worker has no rows"


def counted(batches, taken):
    for batch in batches:
        taken.append(batch)
        yield batch


def test_receiving_runs_only_a_little_ahead(short_runs, monkeypatch):
    join, taken = uploads._combine_chunks, []
    monkeypatch.setattr(uploads, "_combine_chunks", lambda table: time.sleep(0.1) or join(table))
    batches = [pa.record_batch({"label": np.zeros(600), "x": np.ones(600)})] * 20
    runs = upload_batches(counted(batches, taken), Roles("label", ("x",)), new_decoder("cpu"), 2, 2**33)
    next(runs)
    runs.close()
    assert len(taken) == 3


@pytest.mark.parametrize(("checks", "name"), [(3, "cudf"), (10**6, "pyarrow")])
def test_rows_arrive_during_the_import(device, short_runs, checks, name):
    decoder, answers = new_decoder(device), iter(range(checks))
    decoder.is_importing = lambda: next(answers, None) is not None
    compare(hard_values(2, rows=900).to_batches(23), device, decoder=decoder)
    assert decoder.name == name
    assert decoder.reason == (ALL_TAKEN if name == "cudf" else "all rows arrived before cuDF had been imported")


def test_rows_that_outgrow_the_host_wait_for_the_import(short_runs, monkeypatch):
    monkeypatch.setattr(decoder_module, "free_host_bytes", lambda: 200_000)
    decoder = new_decoder("cpu")
    decoder.is_importing = lambda: True
    assert compare(hard_values(2, rows=900).to_batches(23), "cpu", decoder=decoder)[1].name == "cudf"


@pytest.mark.parametrize(("kind", "imports"), [(pa.float32(), True), (pa.string(), False), (VECTOR, False)])
def test_the_import_starts_only_for_columns_that_cudf_takes(monkeypatch, kind, imports):
    may_end = threading.Event()
    monkeypatch.setattr(decoder_module, "_TABLES", "not yet imported")
    monkeypatch.setattr(decoder_module, "find_spec", lambda name: True)
    monkeypatch.setattr(decoder_module, "import_module", lambda name: may_end.wait(30))
    batches = [pa.record_batch({"label": [1.0], "x": pa.nulls(1, kind)})] * 2
    try:
        assert list(import_cudf_for(iter(batches), Roles("label", ("x",)))) == batches
        assert Decoder().is_importing() == imports
    finally:
        may_end.set()
    while Decoder().is_importing():
        time.sleep(0.01)
