"""A worker's memory limit on YARN and Kubernetes. tests/integration/test_yarn.py tries it on a real node manager."""

import os
import time
from types import SimpleNamespace

import pytest

from spark_gbdt.spark.executor import container
from spark_gbdt.spark.executor.container import Container, find_container, stay_within
from spark_gbdt.utils import memory

MB = 1 << 20
PODS = {"master": "k8s://https://host"}


@pytest.mark.parametrize(
    ("settings", "jvm", "overhead"),
    [
        ({}, 1024, 384),
        ({"executor.memory": "8G"}, 8192, 819),
        ({"executor.memory": "8gb", "executor.memoryOverheadFactor": "0.1875"}, 8192, 1536),
        ({"executor.memoryOverhead": "2000", "executor.pyspark.memory": "1g"}, 1024, 3024),
        ({"executor.minMemoryOverhead": "1g", "memory.offHeap.size": "1g"}, 1024, 1024),
        ({"memory.offHeap.enabled": "true", "memory.offHeap.size": str(100 * MB)}, 1124, 384),
        ({"executor.memory": "10g", "kubernetes.memoryOverheadFactor": "0.4"}, 10240, 1024),
        ({"executor.memory": "10g", "kubernetes.memoryOverheadFactor": "0.4"} | PODS, 10240, 4096),
    ],
)
def test_the_container_is_what_spark_asks_for(settings, jvm, overhead):
    found = find_container({f"spark.{name}": value for name, value in ({"master": "yarn"} | settings).items()}.get)
    assert found == Container(jvm * MB, overhead * MB, counts_mapped_files="master" not in settings)


@pytest.mark.parametrize("master", ["local[2]", "spark://host:7077"])
def test_other_masters_have_no_container(master):
    assert find_container({"spark.master": master, "spark.executor.memoryOverhead": "1g"}.get) is None


def workers(here):
    return SimpleNamespace(all_gather=lambda executor: [executor] * here + [b"another executor"])


@pytest.mark.parametrize(
    ("overhead", "jvm", "here", "free"), [(1084, 500, 1, 600), (1084, 500, 3, 200), (1084, 1584, 1, 400), (1, 0, 1, 64)]
)
def test_workers_share_what_the_jvm_at_its_largest_and_python_leave(monkeypatch, overhead, jvm, here, free):
    monkeypatch.setattr(container, "_find_processes", lambda: (1, [2, 3]))
    monkeypatch.setattr(container, "_count_resident", lambda *pids: sum({1: jvm, 2: 30, 3: 70}[x] for x in pids) * MB)
    with stay_within(Container(1000 * MB, overhead * MB, False), workers(here)):
        assert memory.free_host_bytes() == free * MB
    assert memory.free_host_bytes() > free * MB


def test_a_full_container_gives_up_the_pages_of_spilled_bins_but_not_their_content(tmp_path):
    bins = memory.mapped_file_bytes((200 * MB,), memory.SpillFolder(str(tmp_path)))
    bins[:] = 7
    before, deadline = container._count_resident(os.getpid()), time.monotonic() + 60
    with stay_within(Container(MB, MB, True), workers(1)):
        while container._count_resident(os.getpid()) > before - 150 * MB:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert bins.min() == bins.max() == 7
