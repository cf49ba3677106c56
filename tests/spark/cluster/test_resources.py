import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from spark_gbdt import DeviceError, SettingError
from spark_gbdt.spark.driver import cluster as cluster_module
from spark_gbdt.spark.driver import executors
from spark_gbdt.spark.driver.cluster import Cluster, find_idle_limit, takes_task_profiles
from spark_gbdt.spark.driver.resources import StageResources, describe_shortfall, plan_workers
from spark_gbdt.spark.executor import task_devices
from spark_gbdt.spark.executor.rendezvous import StageRendezvous

LOCAL = Cluster(is_local=True, slots=8, executors=1, executor_cores=8)
CPUS = Cluster(is_local=False, slots=32, executors=4, executor_cores=8)
WHOLE_GPUS = replace(CPUS, slots=8, executor_gpus=2, task_gpus=1)
SHARED_GPUS = replace(CPUS, executor_gpus=1, task_gpus=0.125)
FOUR_GPUS = replace(SHARED_GPUS, executors=1, slots=32, executor_cores=32, executor_gpus=4)


@pytest.mark.parametrize(
    ("cluster", "requested", "device", "plan"),
    [
        (LOCAL, None, "auto", StageResources(1, local_threads=8)),
        (LOCAL, 3, "auto", StageResources(3, local_threads=2)),
        (CPUS, None, "auto", StageResources(4, task_cpus=8)),
        (CPUS, 9, "auto", StageResources(9, task_cpus=2)),
        (CPUS, 32, "auto", StageResources(32)),
        (replace(CPUS, slots=64, task_cpus=0.5), 64, "auto", StageResources(64)),
        (replace(CPUS, executor_gpus=2), None, "auto", StageResources(4, task_cpus=8)),
        (WHOLE_GPUS, None, "auto", StageResources(8, task_cpus=4, task_gpus=1)),
        (WHOLE_GPUS, None, "cpu", StageResources(4, task_cpus=8, task_gpus=1)),
        (replace(WHOLE_GPUS, task_cpus=4), None, "cuda", StageResources(8)),
        (SHARED_GPUS, None, "cuda", StageResources(4, task_cpus=8, task_gpus=1)),
        (SHARED_GPUS, 8, "cuda", StageResources(8, task_cpus=4, task_gpus=0.125)),
        (replace(CPUS, dynamic_allocation=True), None, "auto", StageResources(1, prefers_gathering=True)),
        (FOUR_GPUS, None, "auto", StageResources(4, task_cpus=8, task_gpus=1)),
        (replace(FOUR_GPUS, profiles_split_gpus=False), None, "auto", StageResources(4, None, 8, 1, True)),
        (replace(FOUR_GPUS, profiles_split_gpus=False), None, "cpu", StageResources(1, None, 32, 0.125)),
        (replace(SHARED_GPUS, profiles_split_gpus=False), None, "auto", StageResources(4, None, 8, 1)),
        (replace(FOUR_GPUS, task_gpus=4, slots=1), None, "auto", StageResources(4, task_cpus=8, task_gpus=1)),
        (replace(CPUS, takes_profiles=False), None, "auto", StageResources(32)),
        (replace(CPUS, takes_profiles=False), 4, "auto", StageResources(4)),
        (replace(SHARED_GPUS, takes_profiles=False), None, "auto", StageResources(4)),
        (replace(FOUR_GPUS, takes_profiles=False), None, "auto", StageResources(4, prefers_gathering=True)),
        (replace(CPUS, slots=0, executors=0, executor_cores=0), 1, "auto", StageResources(1)),
    ],
)
def test_plan(cluster, requested, device, plan):
    assert plan_workers(cluster, requested, device) == plan


def test_local_mode_runs_a_worker_for_each_gpu_that_has_a_slot():
    assert plan_workers(LOCAL, None, "auto", local_gpus=4) == StageResources(4, local_threads=2)
    assert plan_workers(replace(LOCAL, slots=2, executor_cores=2), None, "auto", local_gpus=4).workers == 2


def test_too_many_workers():
    with pytest.raises(SettingError, match=r"numWorkers is 9, but Spark can run only 8 .* GPUs each: 2"):
        plan_workers(WHOLE_GPUS, 9, "auto")


@pytest.mark.parametrize(
    ("master", "version", "takes"),
    [
        ("spark://host:7077", (3, 5, 0), True),
        ("yarn", (3, 5, 0), False),
        ("yarn", (3, 5, 1), True),
        ("k8s://https://host", (4, 0, 0), True),
        ("custom:emr-serverless", (4, 0, 0), False),
    ],
)
def test_where_spark_takes_a_task_profile(master, version, takes):
    assert takes_task_profiles(master, version) == takes


def test_workers_that_share_a_gpu_are_warned_of():
    assert describe_shortfall(SHARED_GPUS, StageResources(4), None, "auto") is None
    assert "8 workers share 4 GPU(s)" in describe_shortfall(SHARED_GPUS, StageResources(8), 8, "auto")


@pytest.mark.parametrize(
    ("arrivals", "workers", "is_retry", "now", "found", "then"),
    [
        ([50, 60, 200, 210], None, False, 0, 4, 210),
        ([50, 60, 200, 210], 4, False, 0, 4, 210),  # though one executor has slots for four workers
        ([50, 60, 200, 210], 2, False, 0, 2, 60),
        ([50, 60, 200], None, False, 0, 3, 300),
        ([50, 60, 200], None, False, 400, 3, 400),
        ([50, 60, 200], None, True, 990, 3, 1020),
        ([1100], None, True, 990, 1, 1100),
    ],
)
def test_a_fit_waits_for_its_four_executors(monkeypatch, arrivals, workers, is_retry, now, found, then):
    clock = [now]

    def describe(_):
        count = sum(moment <= clock[0] for moment in arrivals)
        return replace(SHARED_GPUS, executors=count, slots=8 * count, expected_executors=4)

    def sleep(seconds):
        clock[0] += seconds

    monkeypatch.setattr(executors, "time", SimpleNamespace(time=lambda: clock[0], sleep=sleep))
    monkeypatch.setattr(executors, "describe_cluster", describe)
    monkeypatch.setattr(executors, "find_last_disruption", lambda _: now * is_retry)
    spark = SimpleNamespace(sparkContext=SimpleNamespace(startTime=0))
    cluster = executors.await_executors(spark, workers, "auto", 300, is_retry)
    assert (cluster.executors, clock[0]) == (found, then)
    warning = describe_shortfall(cluster, plan_workers(cluster, workers, "auto"), workers, "auto")
    assert (f"on {found} of the 4 executors" in warning) if found < (workers or 4) else warning is None


@pytest.mark.parametrize(("limit", "kills", "seconds"), [("2min", "true", 120), ("0", "true", None), ("9", "", None)])
def test_the_idle_limit_of_python(monkeypatch, limit, kills, seconds):
    monkeypatch.setattr(cluster_module, "cluster_setting", lambda _, key: kills if "kill" in key else limit)
    assert find_idle_limit(SimpleNamespace(conf={})) == seconds


def test_threads_keep_to_a_containers_limit(monkeypatch):
    monkeypatch.setattr(task_devices, "usable_cores", lambda: 3)
    assert [task_devices.limit_threads(cores) for cores in (0.5, 2, 8)] == [1, 2, 3]


def task(address=None, partition=0):
    resources = {} if address is None else {"gpu": SimpleNamespace(addresses=[address])}
    return SimpleNamespace(resources=lambda: resources, partitionId=lambda: partition)


@pytest.mark.parametrize(
    ("visible", "address", "index"),
    [("", "3", 3), ("4,5", "1", 1), ("4", "4", 0), ("1,2,3", "1", 1), ("GPU-a,GPU-b", "GPU-b", 1)],
)
def test_a_task_takes_its_assigned_gpu(monkeypatch, visible, address, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert task_devices.choose_task_device(task(address), "auto", is_local=False) == ("auto", index)


@pytest.mark.parametrize(("visible", "address"), [("", "GPU-b"), ("2,3", "2"), ("1,2,3", "3")])
def test_an_address_that_is_no_place_among_the_visible_gpus(monkeypatch, visible, address):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(DeviceError, match=f"'{address}'.*discoveryScript"):
        task_devices.choose_task_device(task(address), "auto", is_local=False)


def test_only_local_tasks_take_a_gpu_that_was_not_assigned(monkeypatch):
    monkeypatch.setattr(task_devices, "gpu_count", lambda: 2)
    assert task_devices.choose_task_device(task(partition=3), "cuda", is_local=True) == ("cuda", 1)
    assert task_devices.choose_task_device(task(), "auto", is_local=False) == ("cpu", None)
    with pytest.raises(DeviceError, match=r"spark\.task\.resource\.gpu\.amount"):
        task_devices.choose_task_device(task(), "cuda", is_local=False)
    with pytest.raises(DeviceError, match=r"spark\.task\.resource\.gpu\.amount"):
        task_devices.check_device("cuda", is_local=False, task_gpus=0)


@pytest.mark.parametrize(
    ("environment", "host"),
    [({}, "127.0.0.1"), ({"SPARK_LOCAL_IP": "0.0.0.0", "SPARK_EXECUTOR_POD_IP": "127.0.0.5"}, "127.0.0.5")],
)
def test_a_worker_does_not_listen_at_the_address_of_a_gateway(monkeypatch, environment, host):
    monkeypatch.setattr(os, "environ", environment)
    rendezvous = StageRendezvous(SimpleNamespace(partitionId=lambda: 0, cpus=lambda: 1), 1)
    rendezvous._seen_host = "192.0.2.1"  # which is reserved for examples, and so is not this machine's
    assert rendezvous.find_host("127.0.0.1") == host
