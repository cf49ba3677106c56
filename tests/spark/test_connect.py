"""What differs over Spark Connect. With `--connect`, the other Spark tests go through a server too."""

import _thread
import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest
from pyspark import SparkContext
from pyspark.errors import PySparkException, PythonException
from pyspark.sql import functions

from spark_gbdt import DataError, DeviceError, GBDTError, GBDTRegressionModel, ModelFileError, SettingError
from spark_gbdt.backends.devices import gpu_count
from spark_gbdt.collective.background import in_background
from spark_gbdt.spark.driver import cluster, executors, training
from spark_gbdt.spark.driver.resources import StageResources, plan_workers
from spark_gbdt.spark.executor import task_devices
from spark_gbdt.spark.runtime import session
from spark_gbdt.spark.storage import connect
from tests.manual import ROOT
from tests.spark.cluster.faulty import faulty_worker, is_gone, kill, struck
from tests.spark.support import regressor, train_small

pytestmark = pytest.mark.spark
over_connect = pytest.mark.only_with("connect")


@pytest.mark.since((4, 0), "pyspark.ml does not work over Connect")
@pytest.mark.classic("the tests are there already")
def test_the_main_way_in_a_process_that_has_no_jvm(tmp_path):
    """PySpark keeps its JVM for the life of a process, so the next test runs in a new one, against a real server."""
    name, report = test_fit_transform_overwrite_and_load.__name__, tmp_path / "junit.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--connect", f"--junitxml={report}", f"{__file__}::{name}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    suite = ElementTree.parse(report).find("testsuite")
    assert [case.get("name") for case in suite.iter("testcase")] == [name]
    assert [suite.get(outcome) for outcome in ("skipped", "failures", "errors")] == ["0", "0", "0"]


@over_connect
def test_fit_transform_overwrite_and_load(frame, table, tmp_path):
    path, expected = str(tmp_path / "model"), train_small(table, "delay")
    regressor(maxIter=1).fit(frame).save(path)
    model = regressor(numWorkers=2).fit(frame)
    assert (model.booster.fingerprint(), len(model.summary.rows)) == (expected.fingerprint(), 2)
    model.write().overwrite().save(path)
    loaded = GBDTRegressionModel.load(path)
    assert [source["reason"] for source in loaded.lineage["sources"]] == ["Spark Connect does not show the plan"]
    scored = loaded.transform(frame).orderBy("id").collect()
    assert [row.prediction for row in scored] == expected.predict(table).tolist()
    model.register(frame.sparkSession, "over_connect")
    assert frame.orderBy("id").selectExpr("over_connect(struct(*))").collect() == [(row.prediction,) for row in scored]
    assert list(tmp_path.iterdir()) == [tmp_path / "model"] and SparkContext._gateway is None


@over_connect
def test_parquet_is_not_read_directly(spark, table, tmp_path):
    pq.write_table(table, tmp_path / "rows.parquet")
    rows = spark.read.parquet(str(tmp_path))
    summary = regressor().fit(rows).summary
    assert (summary.read_way, summary.threads) == ("general", [3]) and "Spark Connect" in summary.read_reason
    with pytest.raises(DataError, match="directRead is 'always', but Spark Connect"):
        regressor(directRead="always").fit(rows)


@pytest.fixture
def unreachable(monkeypatch):
    """The client listens on one address of the loopback, and is known by another."""
    monkeypatch.setattr(executors, "find_driver_addresses", lambda _: ("127.0.0.2", "127.0.0.1"))


@over_connect
@pytest.mark.parametrize(("workers", "rank"), [(1, 0), (2, 1)])
def test_a_client_out_of_reach_still_tries_again(frame, table, unreachable, monkeypatch, tmp_path, workers, rank):
    monkeypatch.setattr(training, "Worker", faulty_worker(kill, rank, 3, tmp_path / "struck"))
    model = regressor(numWorkers=workers, checkpointDir=tmp_path / "kept", checkpointInterval=2).fit(frame)
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert (model.summary.attempts, model.summary.resumed_rounds) == (2, 2)
    assert list((tmp_path / "kept").iterdir()) == []


@over_connect
def test_a_client_out_of_reach_waits_for_a_slow_worker(frame, unreachable, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("spark_gbdt.spark.driver.supervision.start_seconds", lambda _: 4)
    monkeypatch.setattr(training, "Worker", faulty_worker(partial(time.sleep, 6), 0, 3, tmp_path / "struck"))
    assert regressor(workerTimeout=2).fit(frame).summary.attempts == 1
    assert caplog.text.count("no worker reached") == 1


@over_connect
@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_in_the_users_own_function_passes_through(frame, unreachable, workers):
    with pytest.raises(PythonException, match="ZeroDivisionError"):
        regressor(numWorkers=workers).fit(frame.withColumn("hour", functions.udf(lambda: 1 // 0, "int")()))


@pytest.fixture
def sleeping_fit(frame, monkeypatch, tmp_path):
    def fit(then, **params):
        def wait_and_act():
            while not struck(log):
                time.sleep(0.05)
            then()

        in_background(wait_and_act)
        regressor(**params).fit(frame)

    log = tmp_path / "struck"
    monkeypatch.setattr(training, "Worker", faulty_worker(partial(time.sleep, 600), 0, 2, log, times=9))
    yield fit
    assert is_gone(*struck(log))


@over_connect
def test_interrupting_the_callers_tag_frees_the_workers(spark, sleeping_fit):
    spark.addTag("to-cancel")
    try:
        with pytest.raises(PySparkException, match="OPERATION_CANCELED"):
            sleeping_fit(lambda: spark.interruptTag("to-cancel"), numWorkers=2)
        assert spark.getTags() == {"to-cancel"}
    finally:
        spark.clearTags()


@over_connect
def test_ctrl_c_frees_the_workers(sleeping_fit, heeds_ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        sleeping_fit(_thread.interrupt_main)


@over_connect
def test_the_servers_gpus_and_folders_count_and_not_the_clients(frame, monkeypatch, tmp_path):
    """Patches stay in this process."""
    monkeypatch.setattr(executors, "gpu_count", lambda: 3)
    monkeypatch.setattr(task_devices, "gpu_count", lambda: pytest.fail("the client looked for its own GPU"))
    assert len(regressor(device="auto").fit(frame).summary.rows) == 1
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match=r"checkpointDir .*file/below cannot be written to"):
        regressor(checkpointDir=tmp_path / "file" / "below").fit(frame)
    if not gpu_count():
        with pytest.raises(DeviceError, match="cuda"):
            regressor(device="cuda").fit(frame)


@over_connect
@pytest.mark.parametrize("location", ["kept", "s3a://lake/kept", "s3://lake/kept"])
def test_a_checkpoint_folder_that_only_the_server_could_resolve(frame, no_spark_job, location):
    with pytest.raises(SettingError, match="checkpointDir must be the absolute path"):
        regressor(checkpointDir=location).fit(frame)


@over_connect
@pytest.mark.parametrize("name", ["a model", "é 50%"])
def test_a_failure_after_the_old_model_is_deleted_names_the_new_one(spark, table, tmp_path, monkeypatch, name):
    old, new = (GBDTRegressionModel(train_small(table, "delay", [column])) for column in ("hour", "weight"))
    path, delete = str(tmp_path / name), connect._delete
    old.save(path)

    def delete_and_fail(session, file):
        delete(session, file)
        if file.endswith(".parquet"):
            spark.sql("SELECT raise_error('injected')").collect()

    with (
        monkeypatch.context() as patch,
        pytest.raises(GBDTError, match=r"injected.* The new one is whole in") as failed,
    ):
        patch.setattr(connect, "_delete", delete_and_fail)
        new.write().overwrite().save(path)
    draft = str(failed.value).rpartition("whole in ")[2].rstrip(".")
    with pytest.raises(ModelFileError, match=f"was interrupted: the new one is whole in {draft}"):
        GBDTRegressionModel.load(path)
    assert GBDTRegressionModel.load(draft).booster.fingerprint() == new.booster.fingerprint()
    old.write().overwrite().save(path)
    assert sorted(map(str, tmp_path.iterdir())) == [path]
    assert sorted(os.listdir(path)) == ["booster", "metadata"]


@over_connect
def test_a_failed_draft_leaves_the_old_model_and_nothing_else(table, spark, tmp_path):
    def write_half(path, *_):
        spark.range(1).write.parquet(path)
        raise OSError("No space left on device")

    model = GBDTRegressionModel(train_small(table, "delay"))
    model.save(str(tmp_path / "model"))
    with pytest.raises(OSError, match="No space"):
        connect.replace(spark, str(tmp_path / "model"), write_half)
    assert GBDTRegressionModel.load(str(tmp_path / "model")).uid == model.uid
    assert os.listdir(tmp_path) == ["model"] and sorted(os.listdir(tmp_path / "model")) == ["booster", "metadata"]


YARN = {"master": "yarn", "executor.cores": "8"}
GPUS = {"executor.resource.gpu.amount": "2", "task.resource.gpu.amount": "0.25"}


@pytest.mark.parametrize(
    ("settings", "total_cores", "requested", "plan"),
    [
        ({"master": "local[4, 2]"}, 0, None, StageResources(1, local_threads=4)),
        ({"master": "local[*]"}, 6, 2, StageResources(2, local_threads=3)),
        (YARN, 32, None, StageResources(4, task_cpus=8)),
        (YARN | {"executor.instances": "3"}, 0, None, StageResources(3, task_cpus=8)),
        (YARN | GPUS, 32, None, StageResources(8, task_cpus=4, task_gpus=1)),
        (YARN | {"dynamicAllocation.enabled": "true"}, 2, None, StageResources(1, prefers_gathering=True)),
        (YARN, 2, 5, StageResources(5)),  # no executor has registered yet
        ({"master": "spark://host:7077", "task.cpus": "2"}, 12, None, StageResources(6)),
        ({"master": "spark://host:7077"} | GPUS, 12, None, StageResources(1)),
        ({}, 12, 3, StageResources(3)),
    ],
)
def test_workers_are_planned_from_the_servers_settings(monkeypatch, settings, total_cores, requested, plan):
    server = SimpleNamespace(version="4.0.0", conf={f"spark.{name}": value for name, value in settings.items()})
    for module in (cluster, session):
        monkeypatch.setattr(module, "is_connect", lambda _: True)
    monkeypatch.setattr(cluster, "_count_total_cores", lambda _: total_cores)
    assert plan_workers(cluster.describe_cluster(server), requested, "auto") == plan


def test_a_server_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(session, "is_connect", lambda _: True)
    with pytest.raises(SettingError, match=r"from Spark 4\.0 on, .* the server 3\.5\.2"):
        session.release(SimpleNamespace(version="3.5.2"))
