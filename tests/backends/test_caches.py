"""Kernels compile and are kept, wherever the package is and whatever cannot be written."""

import ast
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import spark_gbdt
from spark_gbdt.backends.cpu.runtime import kernel_cache
from spark_gbdt.backends.cuda import cudf_source, source
from spark_gbdt.utils import caches
from tests.read_only import run_with_read_only_home

PROGRAM = """
import json, os, sys
sys.path.insert(0, sys.argv[1])
from spark_gbdt.backends.cpu.runtime import job_queue, kernel_cache, machine_code
from spark_gbdt.backends.cuda import cudf_source, source

compiled, compile_ir = [], machine_code.compile_ir
machine_code.compile_ir = lambda text: compiled.append(text) or compile_ir(text)
assert job_queue.__file__.startswith(sys.argv[1]) and job_queue.JobQueue()
print(json.dumps({
    "numba": kernel_cache.find_folder(),
    "hits": 1 - len(compiled),
    "cupy": os.environ.get("CUPY_CACHE_DIR"),
    "programs": source.program("scoring/predict.cu") + cudf_source.program(),
}))
"""
ON_A_GPU = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np, spark_gbdt

assert spark_gbdt.__file__.startswith(sys.argv[1])
rows = np.arange(200.0).reshape(100, 2)
print(spark_gbdt.train(rows, label=rows[:, 0], max_iter=2, device="cuda").fingerprint())
"""


@pytest.fixture
def copy(tmp_path):
    package = Path(spark_gbdt.__file__).parent
    shutil.copytree(package, tmp_path / "copy" / "spark_gbdt", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "copy"


def seen_from(place, folder, **variables):
    return json.loads(run_with_read_only_home([sys.executable, "-c", PROGRAM, place], folder, **variables))


@pytest.mark.slow
def test_archives_and_read_only_folders_share_a_cache_in_sparks_scratch_folder(copy, tmp_path):
    archive = shutil.make_archive(copy, "zip", copy)
    wheel = shutil.copy(archive, tmp_path / "spark_gbdt.whl")
    for folder in filter(Path.is_dir, copy.rglob("*")):
        folder.chmod(0o555)
    (scratch := tmp_path / "scratch").mkdir()
    for place, hits in ((archive, 0), (wheel, 1), (copy, 1)):
        seen = seen_from(place, tmp_path, SPARK_LOCAL_DIRS=f"{scratch},/another")
        assert seen["hits"] == hits and seen["programs"] == source.program("scoring/predict.cu") + cudf_source.program()
        assert Path(seen["numba"]).is_relative_to(scratch) and Path(seen["cupy"]).is_relative_to(scratch)


@pytest.mark.slow
def test_rewording_comments_compiles_nothing_again_but_changing_code_does(copy, tmp_path):
    first, queue = seen_from(copy, tmp_path), copy / "spark_gbdt/backends/cpu/runtime/job_queue.py"
    queue.write_text(queue.read_text("utf-8").replace('"""', '"""Reworded.\n\n', 1) + "# A new comment.\n", "utf-8")
    for name in ("scoring/predict.cu", "cudf_tables.cu"):
        kernels = copy / "spark_gbdt/backends/cuda/kernels" / name
        kernels.write_text("// A new comment.\n\n" + kernels.read_text("utf-8"), "utf-8")
    assert first["hits"] == 0 and seen_from(copy, tmp_path) == first | {"hits": 1}
    with open(copy / "spark_gbdt/backends/records.py", "a") as records:
        records.write("NEW_CONSTANT = 1\n")
    assert seen_from(copy, tmp_path)["hits"] == 0


@pytest.mark.parametrize("file", kernel_cache._SOURCES)
def test_all_code_counts_for_the_cache(file):
    """If stripping the prose took code with it, a change to that code would leave stale kernels."""
    text = kernel_cache._SOURCES[file].decode()
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    assert ast.dump(ast.parse(kernel_cache.strip_prose(text))) == ast.dump(tree)


@pytest.mark.slow
def test_the_users_folders_come_first(copy, tmp_path):
    chosen = {"NUMBA_CACHE_DIR": str(tmp_path / "numba"), "CUPY_CACHE_DIR": str(tmp_path / "cupy")}
    seen = seen_from(shutil.make_archive(copy, "zip", copy), tmp_path, **chosen)
    assert Path(seen["numba"]).parent == tmp_path / "numba" and seen["cupy"] == chosen["CUPY_CACHE_DIR"]


@pytest.mark.parametrize("kind", ["open to all", "a link", "a file"])
def test_a_folder_that_another_user_could_fill_is_not_used(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    taken = tmp_path / f"spark-gbdt-kernels-{os.getuid()}"
    if kind == "open to all":
        taken.mkdir()
        taken.chmod(0o777)
    elif kind == "a link":
        taken.symlink_to(tmp_path)
    else:
        taken.touch()
    found = Path(caches.scratch_cache.__wrapped__())
    assert found != taken and found.parent == tmp_path and found.stat().st_mode & 0o777 == 0o700


@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_fit_from_a_zip_with_a_read_only_home(copy, tmp_path):
    command = [sys.executable, "-c", ON_A_GPU, shutil.make_archive(copy, "zip", copy)]
    rows = np.arange(200.0).reshape(100, 2)
    on_cpu = spark_gbdt.train(rows, label=rows[:, 0], max_iter=2, device="cpu")
    assert run_with_read_only_home(command, tmp_path).strip() == on_cpu.fingerprint()
    assert list((tmp_path / "tmp").glob("spark-gbdt-kernels-*/cupy/*.cubin"))
