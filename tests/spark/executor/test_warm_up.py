import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from spark_gbdt.spark.driver import warm_up
from spark_gbdt.spark.driver.resources import StageResources
from spark_gbdt.spark.driver.warm_up import warm_workers
from spark_gbdt.spark.executor import warm_task
from tests.spark.support import regressor

pytestmark = pytest.mark.spark


@pytest.fixture(autouse=True)
def no_recent_fit(monkeypatch):
    monkeypatch.setattr(warm_up, "_last_fit_ends", {})


@pytest.mark.classic("a client cannot set its tasks' environment")
def test_the_worker_gets_the_process_that_was_warmed(spark, frame, tmp_path, monkeypatch):
    # Spark keeps its idle processes by environment, so none of an earlier test's is used.
    monkeypatch.setitem(spark.sparkContext.environment, "WARM_UP_TEST", "1")

    def objective(labels, margins):
        (tmp_path / str("spark_gbdt.spark.executor.warm_task" in sys.modules)).touch()
        return margins - labels, np.ones_like(margins)

    regressor(maxIter=1, customObjective=objective).fit(frame)
    assert [file.name for file in tmp_path.iterdir()] == ["True"]


def test_only_a_fit_after_a_pause_warms_its_workers(spark, tmp_path, monkeypatch):
    def count(batches):
        list(batches)
        with open(tmp_path / "tasks", "a") as file:
            file.write("x")
        return iter(())

    def fit():
        with warm_workers(spark, StageResources(2), count) as finish:
            finish(120)
        return len((tmp_path / "tasks").read_text())

    assert [fit(), fit()] == [2, 2]
    monkeypatch.setattr(warm_up, "_IDLE_SECONDS", 0)
    assert fit() == 4


@pytest.mark.parametrize("task", [lambda batches: 1 / 0, lambda batches: time.sleep(3600)], ids=["fails", "hangs"])
def test_a_warm_up_in_trouble_leaves_the_slots_free(spark, task):
    with warm_workers(spark, StageResources(3), task) as finish:
        finish(1)
    assert spark.range(3, numPartitions=3).count() == 3


@pytest.mark.parametrize("is_exclusive", [False, True])
def test_a_gpu_that_admits_one_process_is_left_to_the_worker(monkeypatch, is_exclusive):
    opened, config = [], SimpleNamespace(settings=SimpleNamespace(device="cuda"))
    monkeypatch.setattr(warm_task.TaskContext, "get", lambda: "task")
    monkeypatch.setattr(warm_task, "choose_task_device", lambda *_: ("cuda", 1))
    monkeypatch.setattr(warm_task, "is_exclusive_gpu", lambda index: is_exclusive)
    monkeypatch.setattr(warm_task, "start_warm_up", lambda *arguments: opened.append(arguments[-1]))
    warm_task.WarmUp(config, [], True, 2)([])
    assert opened == ([] if is_exclusive else [1])


@pytest.mark.gpu
def test_the_compute_mode_is_the_one_that_the_driver_shows():
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_mode", "--format=csv,noheader"]
    assert warm_task.is_exclusive_gpu(0) == (subprocess.check_output(query, text=True).strip() != "Default")
