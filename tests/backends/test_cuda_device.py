"""What is particular to the GPU: where its inputs stay, when the host waits, and what is left afterwards."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import DataError, SettingError, train
from spark_gbdt.backends.devices import check_gpu, open_backend
from spark_gbdt.errors import DeviceError
from spark_gbdt.tree import grower

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def problem(rows=400_000):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(rows, 6))
    matrix[:, 2] = random.integers(0, 40, rows)
    matrix[random.random(matrix.shape) < 0.05] = np.nan
    label = np.digitize(np.nansum(matrix[:, :2], axis=1) + np.nan_to_num(matrix[:, 2]) % 3, [0, 2])
    return matrix, label, random.integers(0, 4, rows)


@pytest.mark.parametrize("arrange", [np.ascontiguousarray, np.asfortranarray, lambda array: array.astype(np.float32)])
def test_a_cupy_input_stays_on_the_device(cupy, arrange, monkeypatch):
    """Only a sample of a fixed size comes to the host, to show whether float32 is fine enough for the features."""
    matrix, label, weight = problem(1_000_000)
    arguments = {"objective": "softmax", "categorical": [2], "max_iter": 3}
    expected = train(matrix, label, weight=weight, **arguments, device="cpu")
    inputs = [cupy.asarray(array) for array in (arrange(matrix), label, weight)]
    downloads, download = [], cupy.ndarray.get

    def recording(array, *arguments, **keywords):
        downloads.append(array.size)
        return download(array, *arguments, **keywords)

    monkeypatch.setattr(cupy.ndarray, "get", recording)
    booster = train(inputs[0], inputs[1], weight=inputs[2], **arguments)
    predictions = booster.predict(inputs[0])

    assert downloads and max(downloads) < len(matrix) / 2
    assert booster.fingerprint() == expected.fingerprint()
    assert np.array_equal(predictions.get(), expected.predict(matrix))


def test_a_strided_cupy_view_with_a_host_label(cupy):
    matrix, label, _ = problem(5000)
    booster = train(cupy.asarray(matrix, np.float32)[::2, 1:], label[::2], max_iter=3)
    assert booster.fingerprint() == train(matrix[::2, 1:], label[::2], max_iter=3, device="cpu").fingerprint()


@pytest.mark.parametrize(("depth", "waits"), [(8, False), (9, True)])
def test_the_host_waits_only_in_trees_deeper_than_8(depth, waits, monkeypatch):
    """The first 8 levels are captured as a CUDA graph, and a capture fails on any wait."""
    from spark_gbdt.backends.cuda.backend import CudaBackend

    captures, reads, capture, read = [], [], CudaBackend.capture_graph, grower.read_records
    monkeypatch.setattr(CudaBackend, "capture_graph", lambda self, work: captures.append(work) or capture(self, work))
    monkeypatch.setattr(grower, "read_records", lambda *what: reads.append(what) or read(*what))
    matrix, label, _ = problem(20_000)
    train(matrix, label, categorical=[2], min_instances_per_node=2, max_depth=depth, max_iter=2, device="cuda")
    assert (bool(reads), bool(captures)) == (waits, True)


def held_bytes(monkeypatch, cupy):
    """By the pools that are made from now on. The GPU's own count would include other processes."""
    pools, new_pool = [], cupy.cuda.MemoryPool
    monkeypatch.setattr(cupy.cuda, "MemoryPool", lambda: pools.append(new_pool()) or pools[-1])
    return lambda: sum(pool.total_bytes() for pool in pools) if pools else None


def test_fits_give_their_memory_back(cupy, monkeypatch):
    (matrix, label, _), held = problem(), held_bytes(monkeypatch, cupy)
    train(matrix, label, max_iter=2, device="cuda")
    assert held() < 1 << 20


def test_a_failed_fit_gives_its_memory_back_while_its_error_is_held(cupy, monkeypatch):
    (matrix, label, _), held = problem(), held_bytes(monkeypatch, cupy)
    with pytest.raises(ZeroDivisionError) as raised:
        train(matrix, label, custom_metric=lambda *_: 1 / 0, device="cuda")
    assert raised.traceback and held() < 1 << 20


def test_scoring_host_rows_gives_its_memory_back(cupy, monkeypatch):
    matrix, label, _ = problem()
    booster, held = train(matrix, label, max_iter=2, device="cuda"), held_bytes(monkeypatch, cupy)
    booster.predict(matrix, device="cuda")
    assert held() < 1 << 20


def test_cupy_rows_are_scored_in_the_users_pool_by_trees_that_stay_there(cupy):
    matrix, label, _ = problem(5000)
    booster, rows = train(matrix, label, max_iter=9, device="cpu"), cupy.asarray(matrix)
    pool, expected, used = cupy.cuda.MemoryPool(), booster.predict(matrix), []
    with cupy.cuda.using_allocator(pool.malloc):
        for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
            cupy.cuda.Device().synchronize()
            with stream:
                assert np.array_equal(booster.predict(rows).get(), expected)
            used.append(pool.used_bytes())
        assert np.array_equal(booster.predict(rows, num_trees=3).get(), booster.predict(matrix, num_trees=3))
    del booster
    gc.collect()
    assert used[0] == used[1] > pool.used_bytes() == 0


def test_a_cupy_input_is_not_moved_to_the_cpu(cupy):
    with pytest.raises(SettingError, match="device is 'cpu', but the input is on a GPU"):
        train(cupy.ones((9, 2)), cupy.arange(9), device="cpu")


def test_bad_cupy_targets(cupy):
    with pytest.raises(DataError, match="holds NaN"):
        train(cupy.ones((3, 2)), cupy.array([1, np.nan, 0]))
    with pytest.raises(DataError, match="holds -2"):
        train(cupy.ones((3, 2)), cupy.arange(3), weight=cupy.array([1, -2, 1]))


def test_a_gpu_that_is_not_there():
    with pytest.raises(DeviceError, match="GPU 99 was asked for"), open_backend("auto", 1, gpu=99):
        pass


def test_running_out_of_memory_gives_the_bytes():
    with pytest.raises(DeviceError, match=r"out of memory.*bytes"), open_backend("cuda", 1) as backend:
        backend.xp.empty(1 << 42, np.uint8)


@pytest.mark.parametrize("arrange", [np.ascontiguousarray, np.asfortranarray, lambda array: array[::2, 1:]])
def test_an_upload_in_pieces_is_whole(arrange):
    array = arrange(np.random.default_rng(0).random((3_000_001, 5), np.float32))
    with open_backend("cuda", 5) as backend:
        assert np.array_equal(backend.to_device(array).get(), array)


def test_the_users_choice_of_reductions_comes_back(cupy):
    chosen = cupy._core.get_reduction_accelerators
    before = chosen()
    with pytest.raises(KeyError), open_backend("cuda", 1):
        with open_backend("cuda", 1):
            pass
        assert not chosen()
        raise KeyError
    assert chosen() == before


def test_a_file_is_compiled_on_use_and_outside_captures(cupy, monkeypatch):
    from spark_gbdt.backends.cuda import launcher, source

    compiled = []

    def program(file):
        compiled.append((file, cupy.cuda.get_current_stream().is_capturing()))
        return source.program(file)

    matrix, label, _ = problem(5000)
    train(matrix, label, max_iter=1, device="cuda")
    for cached in (launcher._kernel, launcher._resident):
        cached.cache_clear()
    monkeypatch.setattr(launcher, "_modules", {})
    monkeypatch.setattr(launcher, "_background", {})
    monkeypatch.setattr(launcher, "program", program)
    train(matrix, label, categorical=[2], max_iter=2, device="cuda")
    assert sorted(compiled) == sorted((file, False) for file, when in source.FILES.items() if when == source.EARLY)
    monkeypatch.setattr("spark_gbdt.backends.cuda.warm_up.list_files", lambda _: [])
    first, second = (train(matrix, label, grow_policy="oblivious", max_iter=2, device="cuda") for _ in range(2))
    assert ("tree/oblivious.cu", False) in compiled and not any(is_capturing for _, is_capturing in compiled)
    assert first.fingerprint() == second.fingerprint()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_matrix_that_the_gpu_cannot_keep_is_uploaded_in_pieces(cupy, monkeypatch, order):
    from spark_gbdt.backends.cuda import backend

    (matrix, label, _), sizes, upload = problem(5000), [], backend.upload
    monkeypatch.setattr("spark_gbdt.dataset.batches._SHARE_OF_GPU", 0)
    monkeypatch.setattr("spark_gbdt.dataset.batches._VALUES_UPLOADED_AT_ONCE", 700 * matrix.shape[1])
    monkeypatch.setattr(backend, "upload", lambda array, threads: sizes.append(array.shape) or upload(array, threads))
    on_gpu, on_cpu = (train(matrix.copy(order), label, max_iter=3, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.to_bytes() == on_cpu.to_bytes()
    assert (700, matrix.shape[1]) in sizes and matrix.shape not in sizes


def test_checking_a_gpu_does_not_open_it(cupy):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: check_gpu(0) or cupy.cuda.driver.ctxGetCurrent()).result() == 0


def test_a_new_thread_does_not_return_to_gpu_zero(cupy, monkeypatch):
    from spark_gbdt.utils.current_gpu import using_gpu

    chosen = []
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", chosen.append)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(using_gpu(3)(list)).result()
    assert chosen == [3]
    cupy.zeros(1).get()
    using_gpu(3)(list)()
    assert chosen[-2:] == [3, 0]


def test_every_thread_of_a_fit_chooses_its_gpu_before_it_uses_one(cupy, monkeypatch):
    """A thread that does not would use GPU 0, whichever the worker has."""
    have_chosen, have_used, choose, run = set(), set(), cupy.cuda.runtime.setDevice, threading.Thread.run

    def record_choice(index):
        if not cupy.cuda.driver.ctxGetCurrent():
            have_chosen.add(threading.current_thread())
        choose(index)

    def record_use(thread):
        run(thread)
        if cupy.cuda.driver.ctxGetCurrent():
            have_used.add(thread)

    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", record_choice)
    monkeypatch.setattr(threading.Thread, "run", record_use)
    matrix, label, _ = problem(1_000_000)
    ids = np.random.default_rng(1).integers(0, 50_000, len(label))
    columns = {f"x{index}": values for index, values in enumerate(matrix.T)}
    table = pa.table(columns | {"id": ids, "word": (ids % 900).astype(str), "label": label})
    table = pa.Table.from_batches(table.to_batches(100_000))
    train(table, "label", categorical=["id"], max_iter=3, device="cuda", num_threads=8).predict(table, device="cuda")
    assert have_used and have_used <= have_chosen
