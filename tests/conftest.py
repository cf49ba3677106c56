import os
import signal
import zlib
from collections import Counter

import pytest

from spark_gbdt.backends.devices import gpu_count
from spark_gbdt.backends.traits import CUDA_TRAITS

# These need what scripts/test-integration fetches.
collect_ignore = [] if "SPARK_GBDT_TEST_JARS" in os.environ else ["integration"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a selection that touches every feature")
    parser.addoption("--connect", action="store_true", help="run the Spark tests through a Spark Connect server")
    parser.addoption("--installing", action="store_true", help="also build the package, install it and ship it")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        seen, kept, left_out = Counter(), [], []
        for item in items:
            (kept if is_quick(item, seen) else left_out).append(item)
        config.hook.pytest_deselected(items=left_out)
        items[:] = kept


def is_quick(item, seen):
    """`seen` counts the cases so far of each sampled test on each device."""
    if item.get_closest_marker("slow") or (item.get_closest_marker("spark") and not item.get_closest_marker("quick")):
        return False
    if mark := item.get_closest_marker("sampled"):
        test = (item.path, item.originalname, bool(item.get_closest_marker("gpu")))
        seen[test] += 1
        # Each test starts at another case, so that tests of the same cases cover them between them.
        return (seen[test] + zlib.crc32(item.originalname.encode())) % mark.args[0] == 0
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA device")
    if (mark := item.get_closest_marker("only_with")) and not item.config.getoption(mark.args[0]):
        pytest.skip(f"runs only with --{mark.args[0]}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def packs_small_tables(monkeypatch):
    """A GPU packs only large tables' bins, which tests seldom have. Workers in other processes stay as they are."""
    monkeypatch.setitem(vars(CUDA_TRAITS), "min_bytes_saved_by_packing", 0)


@pytest.fixture
def heeds_ctrl_c():
    """A process that a shell starts in the background ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)
