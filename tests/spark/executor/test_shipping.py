"""What a task finds in a Python that has another version of the package, or lacks a library that suits it."""

import pickle
import socket

import pytest
from pyspark import cloudpickle

import spark_gbdt
from spark_gbdt import WorkerError
from spark_gbdt.params.settings import Settings
from spark_gbdt.spark.channel.worker_link import Reporter
from spark_gbdt.spark.driver.preflight import Preflight
from spark_gbdt.spark.runtime.shipping import Shipped, count_free_bytes
from tests.spark.support import regressor
from tests.utils.versions import pretend_versions


def test_the_function_arrives_bare():
    assert pickle.loads(cloudpickle.dumps(Shipped(len))) is len


@pytest.mark.spark
@pytest.mark.parametrize("workers", [1, 2])
def test_another_version_on_the_executors_is_named(frame, monkeypatch, caplog, workers):
    installed = spark_gbdt.__version__
    monkeypatch.setattr(spark_gbdt, "__version__", "99.0")
    with pytest.raises(
        WorkerError, match=f"driver has spark-gbdt 99.0, but an executor has {installed} in /"
    ) as raised:
        regressor(numWorkers=workers).fit(frame)
    assert "\n" not in str(raised.value) and "Trying again" not in caplog.text


def test_a_missing_library_is_named(monkeypatch):
    pretend_versions(monkeypatch, numba=None)
    assert pickle.loads(cloudpickle.dumps(Shipped(len))) is len  # a task that reads CSV needs no Numba
    with pytest.raises(WorkerError, match=r"has no Numba in .*python"):
        Preflight(Settings(), None, Reporter())._check(None)


def test_old_libraries_are_named_before_the_function_is_loaded(monkeypatch):
    pretend_versions(monkeypatch, numpy="1.26.4", pyarrow="14.0.2", numba="0.59.0")
    with pytest.raises(ImportError) as raised:
        pickle.loads(cloudpickle.dumps(Shipped(len)))
    assert f"on {socket.gethostname()} has PyArrow 14.0.2 and Numba 0.59.0 in /" in str(raised.value)
    assert "pip install 'pyarrow>=18,<26' 'numba>=0.62,<0.69' there" in str(raised.value)


@pytest.mark.spark
@pytest.mark.classic("only classic PySpark writes large tasks to files")
def test_the_package_leaves_room_in_a_task_that_stays_in_memory(spark):
    assert count_free_bytes(spark) > 64 * 1024
