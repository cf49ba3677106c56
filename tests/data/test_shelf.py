import gc
import subprocess
import sys
import weakref

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import WorkerError, memory
from spark_gbdt.data import shelf
from spark_gbdt.data.shelf import Shelf
from tests.tables import mixed_table


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(shelf, "free_host_bytes", lambda: 100_000)


def test_what_spills_is_freed_and_comes_back_whole(little_memory, tmp_path):
    table = mixed_table(100).append_column("coded", pa.array(["a", None] * 50).dictionary_encode()).slice(7)
    with Shelf(str(tmp_path)) as rows:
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


def test_a_folder_that_cannot_be_spilled_to(little_memory, tmp_path):
    with pytest.raises(WorkerError, match=r"cannot spill to .*absent.*spark\.local\.dir"):
        Shelf(str(tmp_path / "absent")).keep(np.zeros(100_000))


def test_bins_that_the_disk_cannot_hold(tmp_path):
    with pytest.raises(WorkerError, match="the bins need 1,152,921,504,606,846,976 bytes"):
        memory.mapped_file_bytes((2**30, 2**30), str(tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_free_memory_follows_the_limits_of_the_process(limit):
    program = f"""
import resource, numpy
from spark_gbdt.memory import free_host_bytes
size = int(open("/proc/self/statm").read().split()[0 if {limit!r} == "RLIMIT_AS" else 5]) * resource.getpagesize()
resource.setrlimit(resource.{limit}, (size + 300_000_000,) * 2)
taken = numpy.empty(100_000_000, "u1")
print(free_host_bytes())
"""
    free = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert free == pytest.approx(200_000_000, rel=0.05)
