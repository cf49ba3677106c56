import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import WorkerError
from spark_gbdt.dataset import spill
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.utils import memory
from spark_gbdt.utils.memory import SpillFolder
from tests.tables import mixed_table


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(spill, "free_host_bytes", lambda: 100_000)


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_what_spills_is_freed_and_comes_back_whole(little_memory, tmp_path, is_encrypted):
    table = mixed_table(100).append_column("coded", pa.array(["a", None] * 50).dictionary_encode()).slice(7)
    with SpillStore(SpillFolder(str(tmp_path), is_encrypted)) as rows:
        small = rows.keep(table)
        assert small.load() is table
        matrix = np.asfortranarray(np.arange(40_000, dtype=np.float32).reshape(-1, 4))
        expected, original, large = matrix.copy(), weakref.ref(matrix), rows.keep(matrix)
        del matrix
        gc.collect()
        assert original() is None and small.load() is not table
        assert np.array_equal(large.load(), expected) and np.isfortran(large.load())
        assert small.load().drop_columns("skewed").equals(table.drop_columns("skewed"))  # its NaNs equal nothing
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_rows_are_readable_on_disk_only_without_encryption(little_memory, tmp_path, is_encrypted):
    table, matrix = pa.table({"email": ["ada@example.org"] * 100_000}), np.full((400_000, 2), 1234.5, np.float32)
    with SpillStore(SpillFolder(str(tmp_path), is_encrypted)) as rows:
        kept = [rows.keep(value) for value in (matrix, matrix, table, matrix[:0], table[:0])]
        on_disk = os.pread(rows._file.fileno(), 1 << 30, 0)
        assert kept[2].load().equals(table) and np.array_equal(kept[1].load(), matrix)
        assert kept[3].load().shape == (0, 2) and kept[4].load().equals(table[:0])
    texts = b"ada@example.org", b"email", matrix[0].tobytes()
    assert [text in on_disk for text in texts] == [not is_encrypted] * 3
    assert (on_disk.count(on_disk[1000:1032]) == 1) == is_encrypted  # no key stream is used twice


def test_without_the_cryptography_package_nothing_spills_in_clear(little_memory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers", None)
    with SpillStore(SpillFolder(str(tmp_path), is_encrypted=True)) as rows:
        rows.keep(np.zeros(10))
        with pytest.raises(WorkerError, match="Install the cryptography package on the executors"):
            rows.keep(np.zeros(100_000))
        assert os.fstat(rows._file.fileno()).st_size == 0


def test_bins_are_not_mapped_to_a_file_that_should_be_encrypted(tmp_path):
    with pytest.raises(WorkerError, match=r"no memory for 2,000 more bytes.*spark\.io\.encryption\.enabled"):
        memory.mapped_file_bytes((1000, 2), SpillFolder(str(tmp_path), is_encrypted=True))


def test_a_folder_that_cannot_be_spilled_to(little_memory, tmp_path):
    with pytest.raises(WorkerError, match=r"cannot spill to .*absent.*spark\.local\.dir"):
        SpillStore(SpillFolder(str(tmp_path / "absent"))).keep(np.zeros(100_000))


def test_bins_that_the_disk_cannot_hold(tmp_path):
    with pytest.raises(WorkerError, match="the bins need 1,152,921,504,606,846,976 bytes"):
        memory.mapped_file_bytes((2**30, 2**30), SpillFolder(str(tmp_path)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_free_memory_follows_the_limits_of_the_process(limit):
    program = f"""
import resource, numpy
from spark_gbdt.utils.memory import free_host_bytes
size = int(open("/proc/self/statm").read().split()[0 if {limit!r} == "RLIMIT_AS" else 5]) * resource.getpagesize()
resource.setrlimit(resource.{limit}, (size + 300_000_000,) * 2)
taken = numpy.empty(100_000_000, "u1")
print(free_host_bytes())
"""
    free = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert free == pytest.approx(200_000_000, rel=0.05)


def test_a_full_disk_is_named_also_when_the_last_write_was_buffered(monkeypatch):
    monkeypatch.setattr(spill, "free_host_bytes", lambda: 0)
    monkeypatch.setattr(spill.tempfile, "TemporaryFile", lambda dir: open("/dev/full", "w+b"))  # noqa: SIM115
    with pytest.raises(WorkerError, match=r"cannot spill to .*No space"), spill.SpillStore(SpillFolder()) as store:
        store.keep(pa.table({"x": [1.0]}))
