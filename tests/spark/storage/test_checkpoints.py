"""Checkpoints of Spark fits. ViewFS stands for any file system of Hadoop's, and tests/integration has real ones."""

import os
import stat

import pytest

from spark_gbdt import Booster, SettingError, WorkerError
from spark_gbdt.io.stores import LocalStore
from spark_gbdt.jobs import training as training_job
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.jobs.job_file import Job
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.driver import executors, training
from spark_gbdt.spark.storage.checkpoints import _open_as_spark_does, serve_request
from tests.spark.cluster.faulty import faulty_worker, kill
from tests.spark.support import FEATURES, SMALL, regressor, train_small

pytestmark = pytest.mark.spark
through_hadoop = pytest.mark.classic("a client has no Hadoop")


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "mirror").mkdir()
    return tmp_path / "mirror"


@pytest.fixture
def lake(spark, mirror):
    """A session whose default file system only Hadoop can open, and only with the settings of that session."""
    session = spark.newSession()
    session.conf.set("fs.viewfs.impl.disable.cache", "true")
    session.conf.set("fs.viewfs.mounttable.lake.link./data", mirror.as_uri())
    session.conf.set("fs.defaultFS", "viewfs://lake")
    yield session
    spark.createDataFrame([], "id int")  # this makes the shared session the active one again, which pipelines load with


def list_rounds(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("*/round-*.gbdt"))


@through_hadoop
@pytest.mark.quick
def test_checkpoints_go_through_hadoop_and_are_deleted_unless_kept(lake, mirror, table, caplog):
    folder, frame = mirror / "kept é", lake.createDataFrame(table)
    folder.mkdir(0o750)
    estimator = regressor(checkpointDir="/data/kept é", checkpointInterval=1)
    first = estimator.fit(frame, {estimator.keepCheckpoints: True})
    assert (list_rounds(folder), first.summary.warnings) == ([3, 4], [])
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*/[!.]*")} == {0o640}
    assert Booster.load(max(folder.glob("*/round-*"))).predict(table).tolist() == first.booster.predict(table).tolist()

    (warning,) = estimator.fit(frame, {estimator.stepSize: 0.5}).summary.warnings
    assert warning.endswith(f"kept é/{first.summary.checkpoint_key}, because they are of a fit with another stepSize.")
    assert caplog.messages.count(warning) == 1 and list_rounds(folder) == [3, 4]

    resumed = estimator.fit(frame, {estimator.numWorkers: 2})
    assert (resumed.booster.to_bytes(), resumed.summary.resumed_rounds) == (first.booster.to_bytes(), 4)
    assert list(folder.iterdir()) == []


@through_hadoop
def test_a_write_through_hadoop_that_fails_midway_leaves_the_earlier_file_whole(lake, mirror, monkeypatch):
    def fail_midway(data):
        yield data[:100]
        lake._jvm.java.lang.Integer.parseInt("the store is gone")

    store, data = _open_as_spark_does(lake, "/data/new/folder"), os.urandom(5_000_000)
    assert store.list_names("fit") == []
    store.write("fit/file", b"earliest")
    store.write("fit/file", data)
    monkeypatch.setattr(outcome, "chunks", fail_midway)
    with pytest.raises(OSError, match=r'the store is gone"$'):
        store.write("fit/file", bytes(1000))
    assert store.list_names("fit") == ["file"] and store.read("fit/file") == data
    with pytest.raises(OSError, match="not empty"):
        store.delete("fit")
    with pytest.raises(FileNotFoundError):
        store.read("fit/absent")


@through_hadoop
@pytest.mark.parametrize(
    ("location", "message"),
    [("nosuch://a/b", "cannot be opened: .*No FileSystem for scheme"), ("/elsewhere/kept", "cannot be written to")],
)
def test_a_folder_that_hadoop_cannot_use_is_refused_before_any_job(lake, table, no_spark_job, location, message):
    with pytest.raises(SettingError, match=f"^checkpointDir .*{message}") as raised:
        regressor(checkpointDir=location).fit(lake.createDataFrame(table))
    assert "\n" not in str(raised.value)


@through_hadoop
def test_workers_that_cannot_reach_the_driver_write_only_to_a_mount(lake, table, tmp_path, monkeypatch, out_of_reach):
    monkeypatch.setattr(training, "Worker", faulty_worker(kill, 0, 3, tmp_path / "struck"))
    frame = lake.createDataFrame(table)
    with pytest.raises(SettingError, match=r"viewfs://lake/data/kept, but the workers cannot reach it.*workerPorts"):
        regressor(checkpointDir="/data/kept").fit(frame)
    model = regressor(checkpointDir=f"file:{tmp_path}/kept", checkpointInterval=2).fit(frame)
    assert (model.booster.fingerprint(), model.summary.resumed_rounds) == (train_small(table, "delay").fingerprint(), 2)
    assert list((tmp_path / "kept").iterdir()) == []


@pytest.fixture
def out_of_reach(monkeypatch):
    monkeypatch.setattr(executors, "runs_tasks_here", lambda _: False)
    monkeypatch.setattr(executors, "find_driver_addresses", lambda _: ("127.0.0.2", "127.0.0.1"))


@through_hadoop
def test_workers_that_must_write_for_themselves_check_the_folder_first(
    frame, tmp_path, monkeypatch, counter, out_of_reach
):
    (tmp_path / "kept").touch()  # which only the executors try to use as a folder
    monkeypatch.setattr(LocalStore, "write", lambda *_: None)
    monkeypatch.setattr(LocalStore, "delete", lambda *_: None)
    with pytest.raises(SettingError, match=r"checkpointDir .*kept cannot be written to"):
        regressor(checkpointDir=f"file:{tmp_path}/kept").fit(counter.over(frame))
    assert counter.rows() == 0


@through_hadoop
def test_the_executors_delete_what_they_wrote_and_the_driver_may_not(frame, tmp_path, monkeypatch, out_of_reach):
    def refuse_checkpoints(store, path):
        if "round-" in path:
            raise PermissionError("Permission denied")
        delete(store, path)

    delete = LocalStore.delete
    monkeypatch.setattr(LocalStore, "delete", refuse_checkpoints)
    summary = regressor(checkpointDir=f"file:{tmp_path}", checkpointInterval=2).fit(frame).summary
    assert (list(tmp_path.iterdir()), summary.warnings) == ([], [])


def test_a_grid_keeps_the_checkpoints_of_the_points_that_ask_for_it(frame, tmp_path):
    estimator = regressor(checkpointDir=tmp_path, checkpointInterval=2)
    grid = [
        {estimator.stepSize: 0.5},
        {estimator.stepSize: 0.3, estimator.keepCheckpoints: True},
        {estimator.maxIter: 2},
    ]
    models = estimator.fit(frame, grid)
    assert [path.name for path in tmp_path.iterdir()] == [models[1].summary.checkpoint_key]


def test_the_checkpoints_of_an_attempt_that_read_other_rows_go_too(frame, tmp_path, monkeypatch):
    struck = tmp_path / "struck"

    def change_after_the_loss(batches):
        return (batch.slice(int(struck.exists())) for batch in batches)

    monkeypatch.setattr(training, "Worker", faulty_worker(kill, 0, 3, struck))
    estimator = regressor(checkpointDir=tmp_path / "kept", checkpointInterval=2)
    summary = estimator.fit(frame.mapInArrow(change_after_the_loss, frame.schema)).summary
    assert (summary.attempts, summary.resumed_rounds) == (2, 0) and summary.warnings[0].endswith("with other rows.")
    assert list((tmp_path / "kept").iterdir()) == []


@through_hadoop
def test_a_job_keeps_its_checkpoints_until_its_model_is_saved(spark, frame, tmp_path, monkeypatch):
    def fail(*_):
        raise WorkerError("No space left on device")

    frame.write.parquet(str(tmp_path / "rows"))
    params = {"inputCols": FEATURES, "labelCol": "delay", "checkpointDir": tmp_path / "kept", "checkpointInterval": 2}
    job = Job(train=DataSource(str(tmp_path / "rows")), model=str(tmp_path / "model"), params=params | SMALL)
    with monkeypatch.context() as patch, pytest.raises(WorkerError, match="No space"):
        patch.setattr(training_job, "save_model", fail)
        training_job.run_training(spark, job)
    assert list_rounds(tmp_path / "kept") == [2, 4]
    assert training_job.run_training(spark, job).summary.resumed_rounds == 4
    assert list((tmp_path / "kept").iterdir()) == [] and (tmp_path / "model").exists()


@pytest.mark.parametrize("path", ["notes.txt", "..", f"{'a' * 32}/../notes.txt", f"{'a' * 32}/notes.txt"])
def test_the_driver_touches_only_checkpoints_for_a_worker(tmp_path, path):
    with pytest.raises(PermissionError, match="not the path of a checkpoint"):
        serve_request(LocalStore(str(tmp_path / "kept")), {"operation": "write", "path": path}, b"")
    assert list(tmp_path.iterdir()) == []
