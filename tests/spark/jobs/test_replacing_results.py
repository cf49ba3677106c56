"""What replacing a saved stage or a job's scores deletes, which permissions it keeps, and what a failure leaves."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pyspark.ml import PipelineModel
from pyspark.sql import functions

from spark_gbdt import Booster, GBDTError, GBDTRegressionModel, GBDTRegressor, SettingError
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.jobs.models import _load_conventions
from spark_gbdt.jobs.outputs.output import Output
from spark_gbdt.spark import persistence
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, is_connect
from spark_gbdt.spark.storage.destinations import Destination
from tests.access import DEFAULT_ACL, acl_of, allow_one_user, another_group, mode_of
from tests.spark.cluster.faulty import descendants, is_gone
from tests.spark.jobs.test_jobs import submission
from tests.spark.support import configured, train_small

pytestmark = pytest.mark.spark
jobs = pytest.mark.classic("jobs list and move folders")
LONG_NAMES = ["org.apache.spark.sql.parquet", "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"]


@pytest.fixture(scope="module")
def models(spark, table):
    return [GBDTRegressionModel(train_small(table, "delay", [name])) for name in ("hour", "weight")]


@pytest.fixture(scope="module")
def saved(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    models[0].save(str(folder))
    return folder


@pytest.fixture
def path(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture
def write(spark, models):
    def write_scores(rows, target, format=None, **options):
        Output(spark, DataSource(format=format, options=options), str(target), True, []).write(rows, models[0])

    return write_scores


def content(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def set_modes(top, folders, files):
    for path in [top, *top.rglob("*")]:
        path.chmod(folders if path.is_dir() else files)


def modes(top):
    return {(path.is_dir(), mode_of(path)) for path in [top, *top.rglob("*")]}


def dying_midway(spark):
    """Return rows of which one task writes its share, while the Python worker of the other is killed."""

    def or_die(number):
        return os.kill(os.getpid(), signal.SIGKILL) if number == 1 else number

    return spark.range(2, numPartitions=2).select(functions.udf(or_die, "long")("id").alias("id"))


@jobs
def test_a_task_that_outlives_its_failed_job_leaves_no_draft(spark, tmp_path):
    started, ended = tmp_path / "started", tmp_path / "ended"

    def write_late_or_fail(number, draft):
        if number:
            while not started.exists():
                time.sleep(0.05)
            raise ValueError("failed")
        started.touch()
        time.sleep(1)
        os.makedirs(draft.removeprefix("file:"))
        ended.touch()

    with pytest.raises(SPARK_ERRORS), Destination(spark, str(tmp_path / "scores")).draft(overwrite=True) as draft:
        spark.sparkContext.range(2, numSlices=2).foreach(lambda number: write_late_or_fail(number, draft))
    assert sorted(tmp_path.iterdir()) == [ended, started]


@jobs
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("scores", None),
        ("scores.csv", None),
        ("scores", "json"),
        ("scores", "ORC"),
        *(("scores", n) for n in LONG_NAMES),
    ],
)
def test_scores_whose_task_is_killed_leave_the_old_ones(spark, write, tmp_path, name, format):
    write(spark.range(5), tmp_path / name, format)
    before = content(tmp_path)
    with pytest.raises(SPARK_ERRORS, match="Python worker"):
        write(dying_midway(spark), tmp_path / name, format)
    assert content(tmp_path) == before


@jobs
def test_a_job_whose_driver_is_killed_leaves_the_old_scores_and_a_private_draft(spark, write, models, table, tmp_path):
    pq.write_table(table, tmp_path / "rows.parquet")
    models[0].booster.save(tmp_path / "model.gbdt")
    (tmp_path / "job.toml").write_text("model = 'model.gbdt'\nscore.path = 'rows.parquet'\noutput.path = 'scores'")
    write(spark.range(5), tmp_path / "scores")
    set_modes(tmp_path / "scores", 0o755, 0o600)
    before = content(tmp_path / "scores")
    with subprocess.Popen(**submission(tmp_path, "score.py", "--overwrite")) as driver:
        while not list(tmp_path.glob("scores.writing-*/result/_temporary")) and driver.poll() is None:
            time.sleep(0.01)
        family = descendants(driver.pid)
        driver.kill()
    assert family and all(map(is_gone, family)) and content(tmp_path / "scores") == before
    assert all(mode_of(left) == 0o700 for left in tmp_path.glob("scores.*"))


@jobs
def test_a_database_keeps_its_rows_if_the_scores_fail(spark, write, tmp_path):
    spark._jvm.java.lang.System.setProperty("derby.stream.error.file", str(tmp_path / "log"))
    options = {"url": "jdbc:derby:memory:scores;create=true", "dbtable": "scores"}
    for rows in (3, 5):
        write(spark.range(rows), tmp_path / "unused", "jdbc", **options)
    with pytest.raises(SPARK_ERRORS, match="Python worker"):
        write(dying_midway(spark), tmp_path / "unused", "jdbc", **options)
    assert spark.read.format("jdbc").options(**options).load().count() == 5


@jobs
@pytest.mark.parametrize("format", [None, "CSV", "noop", *LONG_NAMES])
def test_scores_go_over_no_other_files_in_any_format(spark, tmp_path, format, no_spark_job):
    (tmp_path / "_notes.txt").touch()
    with pytest.raises(SettingError, match=r"holds '_notes\.txt', which is something other than Spark's output"):
        Output(spark, DataSource(format=format), str(tmp_path), True, [])


@jobs
def test_a_file_that_arrives_during_the_job_is_spared(spark, saved, path):
    with pytest.raises(GBDTError, match=r"holds 'late\.txt'.* new one is whole in"):  # noqa: SIM117
        with Destination(spark, str(path)).draft(overwrite=True) as draft:
            shutil.copytree(saved, draft.removeprefix("file:"))
            (path / "late.txt").touch()
    assert (path / "late.txt").exists()


@pytest.mark.parametrize(
    "name", ["thesis.docx", "metadata/codebook.xlsx", "booster/part-list.xlsx", "_notes.txt", ".git/HEAD"]
)
def test_a_stage_goes_over_no_other_files(spark, models, path, name):
    (path / name).parent.mkdir(exist_ok=True)
    (path / name).write_text("mine")
    before = content(path.parent)
    if is_connect(spark) and name[0] in "._" and spark.version < "4.3":  # the server hides it, so it stays
        models[1].write().overwrite().save(str(path))
        assert (path / name).read_text() == "mine"
        return
    for stage in (models[1], GBDTRegressor()):
        with pytest.raises(SettingError, match=f"holds '{name.removesuffix('/HEAD')}'"):
            stage.write().overwrite().save(str(path))
    assert content(path.parent) == before


def test_a_stage_does_not_replace_a_file(models, tmp_path):
    (tmp_path / "thesis.docx").write_text("mine")
    with pytest.raises(SettingError, match=r"thesis\.docx is something other than a saved model"):
        models[0].write().overwrite().save(str(tmp_path / "thesis.docx"))
    assert (tmp_path / "thesis.docx").read_text() == "mine"


def test_a_model_replaces_a_pipeline_and_what_a_killed_job_left(models, tmp_path):
    path = tmp_path / "model"
    PipelineModel([models[0]]).save(str(path))
    left = path / "metadata" / "_temporary" / "0" / "task_202601010000_0001_m_000000"
    left.mkdir(parents=True)
    (left / "part-00000").write_text("of another model")
    models[1].write().overwrite().save(str(path))
    assert GBDTRegressionModel.load(str(path)).uid == models[1].uid
    assert len(list(path.rglob("part-*"))) == 2


def test_a_model_does_not_inherit_how_the_old_ones_files_were_read(spark, models, path):
    spark.sql("""select '{"missing": ["-999"]}'""").write.text(str(path / "reading"))
    models[1].write().overwrite().save(str(path))
    assert not _load_conventions(spark, str(path), names=[]).missing


def test_a_stage_keeps_modes_and_group_and_its_draft_is_never_more_readable(models, path, monkeypatch):
    def chunks(data):
        for file in set(path.parent.rglob("part-*")) - old_files:
            places = [file, *(folder for folder in file.parents if folder.is_relative_to(path.parent))][:-1]
            seen.append(any(mode_of(place) & 0o77 == 0 for place in places))
        return [data]

    group, old_files, seen = another_group(), set(path.rglob("part-*")), []
    for place in [path, *path.rglob("*")]:
        os.chown(place, -1, group)
    set_modes(path, 0o755, 0o640)
    monkeypatch.setattr(persistence, "chunks", chunks)
    models[1].write().overwrite().save(str(path))
    assert seen and all(seen) and modes(path) == {(True, 0o755), (False, 0o640)}
    assert {place.stat().st_gid for place in [path, *path.rglob("*")]} == {group}
    assert Booster.load(path).fingerprint() == models[1].booster.fingerprint()


def test_a_stage_keeps_its_acls_and_the_link_to_it(models, path):
    allow_one_user(path, 1234)
    allow_one_user(path, 1235, DEFAULT_ACL)
    allow_one_user(next(path.glob("booster/part-*")), 1236)

    def acls():
        return [acl_of(next(path.parent.glob(name))) for name in ("model", "model/booster", "model/booster/part-*")]

    before, link = acls(), path.with_name("latest")
    link.symlink_to(path)
    models[1].write().overwrite().save(str(link))
    assert link.is_symlink() and acls() == before
    assert Booster.load(path).fingerprint() == models[1].booster.fingerprint()


@jobs
def test_permissions_outlast_an_interruption(models, path):
    set_modes(path, 0o700, 0o600)
    path.rename(f"{path}.old-0123abcd")
    Path(f"{path}.old-0123abcd.whole").mkdir()
    models[1].write().overwrite().save(str(path))
    assert modes(path) == {(True, 0o700), (False, 0o600)}


@jobs
def test_scores_stay_private_as_one_file_and_as_a_folder(spark, write, tmp_path):
    path = tmp_path / "scores.csv"
    write(spark.range(1), path)
    path.chmod(0o640)
    write(spark.range(2), path)
    assert (modes(path), path.read_text().split()) == ({(False, 0o640)}, ["id", "0", "1"])
    write(spark.range(2), path, compression="gzip")
    assert modes(path) == {(True, 0o750), (False, 0o640)}
    set_modes(path, 0o700, 0o644)
    write(spark.range(2), path)
    assert modes(path) == {(False, 0o600)} and os.listdir(tmp_path) == ["scores.csv"]


@jobs
def test_the_same_holds_through_hadoops_interface(spark, write, tmp_path):
    """ViewFS shows a local folder under another scheme, so it is treated as HDFS is."""
    session, path = spark.newSession(), tmp_path / "scores"
    session.conf.set("fs.viewfs.mounttable.replacing.link./data", f"file://{tmp_path}")

    def write_rows(rows):
        Output(session, DataSource(), "viewfs://replacing/data/scores", True, []).write(session.range(rows), None)

    write_rows(1)
    set_modes(path, 0o750, 0o640)
    write_rows(2)
    assert (mode_of(path), {mode_of(part) for part in path.glob("part-*")}) == (0o750, {0o640})
    assert pq.read_table(path).num_rows == 2 and os.listdir(tmp_path) == ["scores"]
    (path / "part-list.xlsx").touch()
    with pytest.raises(SettingError, match=r"holds 'part-list\.xlsx'"):
        write_rows(3)


@pytest.fixture
def database(spark, tmp_path):
    spark.sql(f"create database replacing location '{tmp_path}/db'")
    yield tmp_path / "db"
    spark.sql("drop database replacing cascade")


def described(spark):
    rows = spark.sql("describe extended replacing.scores").collect()
    return [tuple(row) for row in rows if row.col_name != "Statistics"]


def rows_of(spark):
    return sorted(map(tuple, spark.table("replacing.scores").collect()))


TABLES = {
    "managed": "using parquet",
    "external": "using csv options (sep ';') location \"{}/it's here\" comment 'Scores' tblproperties (team = 'risk')",
    "partitioned": "using orc partitioned by (day) clustered by (id) into 2 buckets",
}


@jobs
@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.quick
def test_a_table_changes_only_its_rows_and_only_if_the_job_succeeds(spark, write, database, tmp_path, kind):
    spark.sql(f"create table replacing.scores (id long comment 'Who', day int) {TABLES[kind].format(tmp_path)}")
    spark.sql("insert into replacing.scores values (7, 1), (8, 2)")
    folder = tmp_path / "it's here" if kind == "external" else database / "scores"
    set_modes(folder, 0o750, 0o640)
    before, description = content(tmp_path), described(spark)

    with pytest.raises(SPARK_ERRORS, match="Python worker"):
        write(dying_midway(spark).selectExpr("id", "3 as day", "0.5d as more"), "replacing.scores", "table")
    assert (content(tmp_path), rows_of(spark), described(spark)) == (before, [(7, 1), (8, 2)], description)

    write(spark.range(2).selectExpr("id", "int(id + 2) as day"), "replacing.scores", "table")
    assert (rows_of(spark), described(spark)) == ([(0, 2), (1, 3)], description)
    assert modes(folder) == {(True, 0o750), (False, 0o640)}
    assert [table.name for table in spark.catalog.listTables("replacing") if not table.isTemporary] == ["scores"]
    if kind == "partitioned":
        assert [row[0] for row in spark.sql("show partitions replacing.scores").collect()] == ["day=2", "day=3"]

    write(spark.range(1).selectExpr("'a' as id", "0.5d as score", "4 as day"), "REPLACING.Scores", "table")
    assert rows_of(spark) == [("a", 0.5, 4)]


@jobs
def test_a_table_gets_its_columns_back_if_its_folder_cannot_be_replaced(spark, write, database, monkeypatch):
    def denied(*_):
        raise OSError("denied")

    write(spark.range(2), "replacing.scores", "table")
    monkeypatch.setattr(Destination, "_mark", denied)
    with pytest.raises(GBDTError, match="denied"):
        write(spark.range(1).selectExpr("'a' as name"), "replacing.scores", "table")
    assert rows_of(spark) == [(0,), (1,)]


@jobs
def test_what_a_table_must_not_lose_is_refused(spark, write, database, tmp_path):
    def refusal(rows, name="replacing.scores", **options):
        with pytest.raises(SettingError) as caught:
            write(rows, name, "table", **options)
        return str(caught.value)

    rows = spark.range(1).selectExpr("id", "1 as day")
    rows.write.partitionBy("day").saveAsTable("replacing.scores")
    spark.sql("create view replacing.shown as select 1")
    assert "is a view" in refusal(rows, "replacing.shown")
    assert "partitioned by 'day', which the scores lack" in refusal(rows.select("id"))
    assert "is not moved" in refusal(rows, path=str(tmp_path / "elsewhere"))
    spark.sql(f"alter table replacing.scores add partition (day = 2) location '{tmp_path}/archive'")
    assert "a partition outside its folder" in refusal(rows)
    (database / "scores" / "day=1" / "_notes.txt").touch()
    assert "holds 'day=1/_notes.txt'" in refusal(rows)
    assert "holds 'archive'" in refusal(rows, "replacing.other", path=str(tmp_path))
    assert rows_of(spark) == [(0, 1)]


@jobs
def test_an_external_table_that_the_catalog_has_forgotten_is_replaced_safely(spark, write, database, tmp_path):
    path = str(tmp_path / "scores")
    write(spark.range(2), "replacing.scores", "table", path=path)
    spark.sql("drop table replacing.scores")
    before = content(tmp_path)
    with pytest.raises(SPARK_ERRORS, match="Python worker"):
        write(dying_midway(spark), "replacing.scores", "table", path=path)
    assert content(tmp_path) == before and not spark.catalog.tableExists("replacing.scores")
    write(spark.range(3), "replacing.scores", "table", path=path)
    assert rows_of(spark) == [(0,), (1,), (2,)]
    write(spark.range(1), "replacing.scores", "table", path=path, compression="gzip")
    assert rows_of(spark) == [(0,)] and list(Path(path).glob("*.gz.parquet"))


@jobs
def test_a_table_in_a_databases_catalog_is_never_dropped(spark, write, tmp_path):
    spark._jvm.java.lang.System.setProperty("derby.stream.error.file", str(tmp_path / "log"))
    catalog = "org.apache.spark.sql.execution.datasources.v2.jdbc.JDBCTableCatalog"
    with configured(spark, {"catalog.derby": catalog, "catalog.derby.url": "jdbc:derby:memory:catalog;create=true"}):
        spark.sql("create table derby.APP.scores (id long)")
        for rows in (3, 2):
            write(spark.range(rows), "derby.APP.scores", "table")
        with pytest.raises(SPARK_ERRORS, match="Python worker"):
            write(dying_midway(spark), "derby.APP.scores", "table")
        with pytest.raises(SettingError, match="cannot change them safely"):
            write(spark.range(1).toDF("other"), "derby.APP.scores", "table")
        assert spark.table("derby.APP.scores").count() == 2
