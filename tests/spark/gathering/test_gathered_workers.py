"""Gathered workers in the tests' own session, which describes itself as a cluster with dynamic allocation."""

import time
from functools import partial
from unittest.mock import patch

import pytest
from pyspark import TaskContext

from spark_gbdt import DataError, SettingError
from spark_gbdt.collective.background import in_background
from spark_gbdt.spark.driver import executors, training
from spark_gbdt.spark.driver.cluster import Cluster
from spark_gbdt.spark.runtime.jar import JarUnavailable
from tests.spark.cluster.faulty import faulty_worker, freeze, is_gone, struck
from tests.spark.editions import cancel_everything
from tests.spark.executor.handed import wait_until_none
from tests.spark.support import regressor, train_small

pytestmark = pytest.mark.spark


@pytest.fixture
def fit(frame, monkeypatch, tmp_path):
    """Each task poses as an executor of one core."""
    cluster = Cluster(is_local=False, slots=2, executors=2, executor_cores=1, dynamic_allocation=True)
    monkeypatch.setattr(executors, "describe_cluster", lambda _: cluster)
    monkeypatch.setattr(executors, "runs_tasks_here", lambda _: False)

    def fit_with(fault=None, rank=0, when=None, **params):
        class Apart(faulty_worker(fault, rank, when, tmp_path / "struck")):
            def __call__(self, batches):
                with patch("socket.gethostname", lambda: f"host {TaskContext.get().partitionId()}"):
                    yield from super().__call__(batches)

        monkeypatch.setattr(training, "Worker", Apart)
        return regressor(**{"numWorkers": 2} | params).fit(frame)

    return fit_with


def test_a_frozen_worker_costs_one_attempt(fit, table, tmp_path):
    model = fit(freeze, 1, 4, workerTimeout=3, checkpointDir=tmp_path / "kept", checkpointInterval=2)
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert (model.summary.attempts, model.summary.resumed_rounds, sum(model.summary.rows)) == (2, 2, 600)
    assert is_gone(*struck(tmp_path / "struck"))


@pytest.mark.parametrize("when", ["start", 2])
def test_a_workers_error_is_raised_without_a_retry(fit, when):
    def fail():
        raise DataError("The first cause.")

    with pytest.raises(DataError, match=r"^The first cause\.$"):
        fit(fail, 1, when)


def test_a_cancelled_fit_is_not_tried_again(spark, fit, tmp_path):
    def cancel():
        wait_until_none(lambda: not struck(tmp_path / "struck"), 120)
        cancel_everything(spark)

    in_background(cancel)
    with pytest.raises(Exception, match=r"(?i)cancell?ed"):
        fit(partial(time.sleep, 600), 1, 2)
    assert is_gone(*struck(tmp_path / "struck"))


@pytest.mark.parametrize("obstacle", ["cannot connect to th", "must be shuffled"])
def test_a_fit_says_why_it_cannot_gather(fit, table, monkeypatch, caplog, obstacle):
    def refuse(*_):
        raise JarUnavailable("jars are not allowed")

    if obstacle == "must be shuffled":
        monkeypatch.setattr("spark_gbdt.spark.driver.hand_off.describe_blocks", refuse)
    else:
        monkeypatch.setattr(executors, "find_driver_addresses", lambda _: ("127.0.0.2", "127.0.0.1"))
    with pytest.raises(SettingError, match=rf"numWorkers is 2, .*dynamicAllocation.*{obstacle}"):
        fit()
    assert fit(numWorkers=None).booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert any("Training on one worker with 1 core(s)" in text and obstacle in text for text in caplog.messages)
