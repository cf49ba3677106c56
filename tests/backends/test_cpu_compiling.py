"""How a Python function becomes machine code: the shipped IR, the arguments, the cache on disk and the warm-up."""

import fcntl
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

from spark_gbdt.backends.cpu.runtime import kernel_cache, machine_code
from spark_gbdt.backends.cpu.runtime.kernel import kernel
from spark_gbdt.backends.cpu.runtime.shipped_ir import pack, shipped_variants, unpack
from spark_gbdt.backends.records import NODE
from tests.fingerprints import stored_fingerprints
from tests.manual import ROOT

STALE = "Run `python scripts/translate_kernels.py`, and commit the archive."
WATCHED = """
import json, sys
from spark_gbdt import train
from spark_gbdt.backends.cpu.runtime import kernel, machine_code
from tests.tables import PARITY_CASES

def refuse(self, arguments):
    raise AssertionError(f"{self.name}{kernel.describe(arguments)} is not shipped.")

def fit(case):
    table, arguments = PARITY_CASES[case]
    return train(table, **arguments, device="cpu").fingerprint()

compiled, compile_ir, kernel.Kernel.translate = [], machine_code.compile_ir, refuse
machine_code.compile_ir = lambda text: compiled.append(text) or compile_ir(text)
"""


def in_new_process(program, cache, **variables):
    """Return what the program prints as JSON. It fails if it needs Numba to translate a kernel."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)} | variables
    return json.loads(subprocess.check_output([sys.executable, "-c", WATCHED + program], env=environment))


def test_the_shipped_ir_is_that_of_the_sources():
    assert shipped_variants(), STALE


def test_an_archive_gives_back_its_ir():
    variants = {"a()": "define i64 @run(i64 %0) {\n  %2 = add i64 %0, 10\n  br label %3\n\n3:\n  ret i64 %2\n}\n" * 2}
    assert unpack(pack(variants)) == variants


def test_the_shipped_ir_names_no_processor_and_holds_no_data_of_python():
    for variant, text in shipped_variants().items():
        assert not re.search(r'^target |^@|"target-|llvm\.x86|llvm\.aarch64|inttoptr \(', text, re.MULTILINE), variant


@pytest.mark.slow
def test_no_way_to_train_needs_a_kernel_that_is_not_shipped():
    program = "from tests.kernel_uses import use_kernels; use_kernels(); print(json.dumps(list(machine_code._loaded)))"
    used = in_new_process(program, Path(kernel_cache.find_folder()).parent)
    assert set(used) == set(shipped_variants()), STALE


@pytest.mark.slow
def test_the_shipped_ir_compiles_for_arm():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for variant, text in shipped_variants().items():
        code = machine_code.compile_ir(text, ("aarch64-unknown-linux-gnu", "neoverse-n1", ""))
        assert code[:4] == b"\x7fELF" and code[18] == 183, variant  # the number of AArch64


@pytest.mark.slow
def test_a_processor_without_vector_extensions_gives_the_same_models(tmp_path):
    cases = ["logistic", "combinations"]
    program = f"print(json.dumps(list(map(fit, {cases}))))"
    found = in_new_process(program, tmp_path, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    assert found == [stored_fingerprints()[case] for case in cases]


COUNTED = """
import threading
fingerprint = fit("logistic")
for thread in threading.enumerate():  # the warm-up can outlast the fit
    if thread.name == "compile":
        thread.join()
print(json.dumps([fingerprint, len(compiled), len(machine_code._loaded)]))
"""


@pytest.mark.slow
def test_workers_that_start_together_compile_each_kernel_once(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        fingerprints, compiled, used = zip(*pool.map(in_new_process, [COUNTED] * 3, [tmp_path] * 3), strict=True)
    assert set(fingerprints) == {stored_fingerprints()["logistic"]} and sum(compiled) == used[0]


WARMED = """
import threading, numpy as np, pyarrow as pa
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.backends.expected_work import ExpectedWork
from spark_gbdt.params.rules import build_settings

with open_backend("cpu", 2) as backend:
    backend.warm_up(ExpectedWork(build_settings({}), "regression", True, False, False))
for thread in threading.enumerate():
    if thread.name == "compile":
        thread.join()
early, draws = set(machine_code._loaded), np.random.default_rng(0)
table = {name: draws.standard_normal(60_000) for name in ("x", "z", "label")}
table |= {name: draws.integers(0, values, 60_000).astype(str) for name, values in dict(a=20, b=500, c=900).items()}
train(pa.table(table), label="label", max_iter=1, device="cpu", num_threads=2)
print(json.dumps([len(early), sorted(set(machine_code._loaded) - early)]))
"""


@pytest.mark.slow
def test_the_warm_up_leaves_a_default_fit_nothing_to_compile(tmp_path):
    early, late = in_new_process(WARMED, tmp_path)
    assert early > 15 and late == []


@kernel
def copy_first(out, values, numbers):
    out[0], out[1], out[2], out[3] = values[1, 0], numbers[0], numbers[1], numbers[2]
    return values.shape[1]


def test_arguments_of_each_type_and_layout_arrive():
    values, out = np.arange(12.0).reshape(3, 4), np.zeros(4)
    frozen = values.copy()
    frozen.flags.writeable = False
    numbers = (-(2**40), np.float32(0.5), True)
    for matrix in (values, values.T, values[::-1, 1::2], values.astype(np.int16), frozen, values):
        assert copy_first(out, matrix, numbers) == matrix.shape[1]
        assert out.tolist() == [matrix[1, 0], *numbers]
    copy_first(out, values, others := (np.int32(-3), 0.1, np.False_))
    assert out[1:].tolist() == list(others)


@kernel
def depth_of_last(nodes):
    return nodes[-1].depth


def test_an_equal_dtype_is_not_compiled_again_and_an_unknown_type_is_refused():
    nodes = np.zeros(2, NODE)
    nodes["depth"] = 3, 4
    assert depth_of_last(nodes) == 4 and depth_of_last(nodes[:1].view(NODE.newbyteorder("="))) == 3
    assert len(depth_of_last._variants) == 1
    with pytest.raises(TypeError, match="cannot take an argument of the type list"):
        depth_of_last([1])


def test_a_closure_needs_a_name_of_its_own():
    amount = 1
    with pytest.raises(TypeError, match="needs a name of its own"):
        kernel(lambda value: value + amount)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "find_folder", lambda: str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data + b"more than before"])
def test_a_damaged_file_in_the_cache_is_replaced(folder, damage):
    assert kernel_cache.cached("name()", lambda: b"first") == kernel_cache.cached("name()", pytest.fail) == b"first"
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert kernel_cache.cached("name()", lambda: b"again") == kernel_cache.cached("name()", pytest.fail) == b"again"


def test_a_cache_that_cannot_be_written_stops_no_fit(folder):
    folder.touch()
    assert kernel_cache.cached("name()", lambda: b"code") == b"code"


def test_a_frozen_compiler_is_not_awaited_for_ever(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MAX_WAIT_SECONDS", 0.05)
    folder.mkdir()
    with open(kernel_cache._path_of("name()"), "wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert kernel_cache.cached("name()", lambda: b"code") == b"code"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_the_compilation_of_another_thread():
    is_compiling, may_finish = threading.Event(), threading.Event()
    text = "define i64 @run() {\n ret i64 0\n}"

    def write_slowly():
        is_compiling.set()
        may_finish.wait(60)
        return text

    with ThreadPoolExecutor(1) as pool:
        pool.submit(machine_code.load, "slow()", write_slowly, is_cached=False)
        assert is_compiling.wait(60)
        threading.Timer(0.05, may_finish.set).start()
        if not (child := os.fork()):
            os._exit(0 if "slow()" in machine_code._loaded else 1)
    assert os.waitpid(child, 0)[1] == 0
