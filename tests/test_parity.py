"""The same rows give the same model, however and wherever they are trained. tests/spark does the same through Spark."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import Booster, train
from spark_gbdt.backends.cpu.runtime import thread_pool
from spark_gbdt.backends.cpu.scoring import predictor as cpu_threads
from spark_gbdt.binning import binner
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset import spill
from spark_gbdt.features.values import inputs
from spark_gbdt.training import binned_dataset, tree_builder
from tests.collective.workers import run_in_threads, run_nccl_ranks
from tests.fingerprints import describe_difference, stored_fingerprints
from tests.fitting import (
    CutOff,
    backend_class,
    cut_off_at,
    fit_shards,
    fit_with_summary,
    give_the_gpu_few_blocks,
    parity_fingerprints_over_nccl,
    search_some_columns,
    shuffled,
)
from tests.tables import PARITY_CASES, dense_values, heavy_bin_problem

each_case = pytest.mark.parametrize("case", PARITY_CASES)


@cache
def baseline(case):
    table, arguments = PARITY_CASES[case]
    return train(table, **arguments, device="cpu", num_threads=1)


def assert_same(booster, case):
    if booster.to_bytes() != baseline(case).to_bytes():
        pytest.fail(describe_difference(booster, baseline(case)))


@each_case
def test_the_model_has_its_stored_fingerprint(case, device):
    """The other tests compare fits of the same code, and would pass if a change moved all models alike."""
    table, arguments = PARITY_CASES[case]
    booster = baseline(case) if device == "cpu" else train(table, **arguments, device=device)
    assert_same(booster, case)
    assert booster.fingerprint() == stored_fingerprints()[case], "If this is meant, run: python -m tests.fingerprints"


def test_a_difference_is_described_by_its_first_node():
    table, arguments = PARITY_CASES["logistic"]
    shallower = train(table, **arguments | {"max_depth": 1})
    assert describe_difference(shallower, baseline("logistic")).startswith("Node 1 of tree 0 differs in feature,")
    unlabelled = Booster(replace(baseline("logistic")._contents, metadata={}))
    assert (
        describe_difference(unlabelled, baseline("logistic"))
        == "The trees are the same, but the files differ in metadata."
    )


def test_the_cases_split_and_differ():
    assert list(stored_fingerprints()) == list(PARITY_CASES)
    assert all(sum(baseline(case).feature_importance("count").values()) > 20 for case in PARITY_CASES)
    assert len({baseline(case).fingerprint() for case in PARITY_CASES}) == len(PARITY_CASES)


@each_case
@pytest.mark.sampled(5)
def test_shuffled_rows(case, device):
    table, arguments = PARITY_CASES[case]
    assert_same(train(shuffled(table), **arguments, device=device), case)


@each_case
@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.sampled(13)
def test_threads(case, threads, monkeypatch):
    monkeypatch.setattr(thread_pool, "_MIN_STEPS_PER_TASK", 1)
    monkeypatch.setattr(cpu_threads, "_MIN_STEPS_PER_TASK", 1)
    table, arguments = PARITY_CASES[case]
    assert_same(train(table, **arguments, device="cpu", num_threads=threads), case)


@each_case
@pytest.mark.sampled(11)
def test_many_segments_of_rows(case, monkeypatch):
    monkeypatch.setattr("spark_gbdt.backends.cpu.tree.row_lists._SEGMENT_ROWS", 97)
    monkeypatch.setattr("spark_gbdt.backends.cpu.tree.row_lists._MIN_ROWS_PER_LIST", 1)
    table, arguments = PARITY_CASES[case]
    assert_same(train(table, **arguments, device="cpu", num_threads=2), case)


@each_case
@pytest.mark.sampled(7)
def test_small_runs_and_blocks_of_rows(case, device, monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 40_000)
    monkeypatch.setattr(binner, "BLOCK_ROWS", 701)
    table, arguments = PARITY_CASES[case]
    assert_same(train(table, **arguments, device=device), case)


@each_case
@pytest.mark.parametrize("room", [0, 0.5, 1.1], ids=["no rows", "half the rows", "one copy of the bins"])
@pytest.mark.sampled(17)
def test_short_of_memory(case, room, device, monkeypatch, caplog):
    """The rows spill to disk, and the device has room for only some of their bins."""
    table, arguments = PARITY_CASES[case]
    row_bytes = 4 + 16  # a label and the shortest row of bins
    monkeypatch.setattr(inputs, "_BATCH_BYTES", 40_000)
    monkeypatch.setattr(spill, "free_host_bytes", lambda: 40_000)
    monkeypatch.setattr(binned_dataset, "estimate_boosting_bytes", lambda *_: 0)
    monkeypatch.setattr(backend_class(device), "free_bytes", lambda _: int(room * table.num_rows * row_bytes))
    with caplog.at_level(logging.INFO):
        assert_same(train(table.to_reader(), **arguments, device=device), case)
    assert "spill to" in caplog.text and ("bins are kept once" in caplog.text or arguments["refit"])


@each_case
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.1, 0.7, 0.2), (0, 0.4, 0.6)], ids=["two", "three", "one empty"])
@pytest.mark.sampled(17)
def test_workers_with_rows_sorted_by_label(case, shares):
    table, arguments = PARITY_CASES[case]
    table = table.sort_by("amount" if pa.types.is_list(table[arguments["label"]].type) else arguments["label"])
    bounds = np.rint(np.cumsum([0, *shares]) * table.num_rows).astype(int)
    shards = [table.slice(begin, length) for begin, length in zip(bounds, np.diff(bounds), strict=False)]
    for booster in fit_shards(shards, arguments):
        assert_same(booster, case)


@each_case
@pytest.mark.sampled(7)
def test_workers_that_each_search_some_columns(case, device, monkeypatch):
    search_some_columns(monkeypatch.setattr)
    table, arguments = PARITY_CASES[case]
    for booster in fit_shards([table.slice(0, 500), table.slice(500)], arguments, [device, "cpu"]):
        assert_same(booster, case)


@pytest.mark.parametrize("case", [case for case in PARITY_CASES if "refitted" not in case])
@pytest.mark.sampled(7)
def test_a_fit_of_two_workers_that_is_cut_off_and_resumed_by_one(case, device, tmp_path):
    table, arguments = PARITY_CASES[case]
    rounds = max(map(len, baseline(case).history.values()), default=baseline(case).metadata["settings"]["max_iter"])
    halfway = -(-rounds // 2)
    arguments = arguments | {"checkpoint_dir": tmp_path, "checkpoint_interval": halfway}
    shards = [table.slice(0, 700), table.slice(700)]
    with pytest.raises(CutOff):
        run_in_threads(2, lambda own: fit_with_summary(own, shards[own.rank], arguments, "cpu", cut_off_at(halfway)))
    booster, summary = fit_with_summary(SingleProcess(), shuffled(table), arguments, device)
    assert summary.resumed_rounds == halfway
    assert_same(booster, case)


@each_case
@pytest.mark.gpu
@pytest.mark.sampled(7)
def test_a_gpu_with_few_blocks(case, monkeypatch):
    give_the_gpu_few_blocks(monkeypatch.setattr)
    table, arguments = PARITY_CASES[case]
    assert_same(train(table, **arguments, device="cuda"), case)


@each_case
@pytest.mark.gpu
@pytest.mark.sampled(7)
def test_a_gpu_that_interleaves_bins_and_gradients(case, monkeypatch):
    monkeypatch.setattr("spark_gbdt.backends.cuda.histograms._MIN_INTERLEAVED_CACHEFULS", 0)
    monkeypatch.setattr("spark_gbdt.backends.cuda.histograms._MIN_INTERLEAVED_DEPTH", 0)
    table, arguments = PARITY_CASES[case]
    assert_same(train(table, **arguments, device="cuda"), case)


@each_case
@pytest.mark.gpu
@pytest.mark.sampled(7)
def test_gpu_and_cpu_workers_together(case):
    table, arguments = PARITY_CASES[case]
    shards = [table.slice(0, 500), table.slice(500), table.slice(0, 0)]
    for booster in fit_shards(shards, arguments, ["cuda", "cpu", "cuda"]):
        assert_same(booster, case)


@pytest.mark.gpu
@pytest.mark.slow
def test_two_nccl_ranks():
    expected = {case: baseline(case).fingerprint() for case in PARITY_CASES}
    assert run_nccl_ranks(2, parity_fingerprints_over_nccl) == [("nccl", expected)] * 2


@each_case
@pytest.mark.gpu
@pytest.mark.parametrize("output", ["margin", "response"])
def test_predictions_on_the_gpu(case, output):
    table, booster = PARITY_CASES[case][0], baseline(case)
    on_gpu, on_cpu = (booster.predict(table, output=output, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.tobytes() == on_cpu.tobytes()


@each_case
@pytest.mark.sampled(4)
def test_explanations(case, device):
    table, booster = PARITY_CASES[case][0].slice(0, 300), baseline(case)
    values, margins = booster.shap_values(table, device=device), booster.predict(table, output="margin")
    np.testing.assert_allclose(values.sum(-1), margins, atol=max(1e-5 * abs(margins).max(), 1e-36))  # subnormals are 0
    assert values[7:].tobytes() == booster.shap_values(table.slice(7), device="cpu", num_threads=1).tobytes()
    assert np.array_equal(booster.leaves(table, device=device), booster.leaves(table, device="cpu"))


@each_case
@pytest.mark.sampled(4)
def test_one_row_at_a_time(case):
    table, booster = PARITY_CASES[case][0].slice(0, 40), baseline(case)
    rows = [{name: dense_values(value) for name, value in row.items()} for row in table.to_pylist()]
    assert np.concatenate(list(map(booster.predict, rows))).tobytes() == booster.predict(table).tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [5, 40, 90])
def test_sums_that_overflow_the_gpus_32_bit_counters(columns):
    """Few bins, many rows, and gradients near the largest that the scale allows."""
    random = np.random.default_rng(0)
    matrix = random.integers(0, 3, (1_500_000, columns)).astype(np.float32)
    matrix[:, 3 : columns // 2] = random.integers(0, 9, (len(matrix), 1))
    matrix[:, -1] = random.normal(size=len(matrix))
    label = matrix[:, 0] - matrix[:, 1] * matrix[:, -1] + random.normal(size=len(matrix))
    weight = np.where(random.random(len(matrix)) < 0.2, 1e5, 1)
    arguments = {"weight": weight, "categorical": [2], "max_iter": 3, "max_depth": 11, "min_instances_per_node": 2}
    on_gpu, on_cpu = (train(matrix, label, **arguments, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.to_bytes() == on_cpu.to_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "width", "interleaves"),
    [
        (300_000, 13, 16, True),
        (300_000, 24, 32, True),
        (300_000, 25, 32, False),
        (300_000, 140, 32, False),
        (100_000, 190, 64, False),
        (30_000, 470, 128, False),
    ],
)
@pytest.mark.parametrize(
    "changes", [{}, {"min_instances_per_node": 2, "subsampling_rate": 0.8}], ids=["plain", "drawn"]
)
@pytest.mark.parametrize("has_few_blocks", [True, False])
def test_many_tiles_of_rows_with_one_heavy_bin(rows, columns, width, interleaves, changes, has_few_blocks, monkeypatch):
    if has_few_blocks:
        give_the_gpu_few_blocks(monkeypatch.setattr)
    monkeypatch.setattr("spark_gbdt.backends.cuda.histograms._MIN_INTERLEAVED_CACHEFULS", 0)
    workspaces, grower = [], tree_builder.TreeGrower
    monkeypatch.setattr(
        tree_builder, "TreeGrower", lambda workspace, *rest: workspaces.append(workspace) or grower(workspace, *rest)
    )
    matrix, arguments = heavy_bin_problem(rows, columns)
    on_gpu, on_cpu = (train(matrix, **arguments, **changes, device=device) for device in ("cuda", "cpu"))
    assert (workspaces[0].blocks[0].bins.by_row.shape[2], len(workspaces[0].scratch.interleaved)) == (
        width,
        interleaves,
    )
    assert on_gpu.to_bytes() == on_cpu.to_bytes()
