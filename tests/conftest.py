import pytest

from spark_gbdt.backend import gpu_count


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def packs_small_tables(monkeypatch):
    """A GPU packs only large tables' bins, which tests seldom have. Workers in other processes stay as they are."""
    monkeypatch.setattr("spark_gbdt.data.layout._LEAST_SAVED_ON_GPU", 0)
