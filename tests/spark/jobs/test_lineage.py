"""Lineage and `spark-gbdt reproduce` on plain files. tests/integration/tables has those of Delta and Iceberg."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_gbdt import DataError, GBDTRegressionModel
from spark_gbdt.cli import main
from spark_gbdt.spark.lineage import files
from spark_gbdt.spark.lineage.pinning import pin_sources
from spark_gbdt.spark.lineage.record import remove_credentials
from tests.samples.stored import FOLDERS
from tests.spark.support import configured, regressor

pytestmark = [pytest.mark.spark, pytest.mark.classic("Connect does not show the plan")]

SMALL = "--label delay --features hour,wind,carrier --set maxIter=4 --set maxDepth=3 --set device=cpu"


@pytest.fixture(scope="module")
def trained(spark, table, tmp_path_factory):
    """A folder with rows, and with a model of those whose time is before noon in Tokyo."""
    folder = tmp_path_factory.mktemp("trained")
    times = [datetime(2025, 1, 1, tzinfo=UTC) + timedelta(hours=hour) for hour in table["hour"].to_pylist()]
    (folder / "rows").mkdir()
    pq.write_table(table.append_column("at", pa.array(times)), folder / "rows/0.parquet")
    secrets = ["--option=fs.s3a.secret.key=hidden", "--option=password=hidden", "--option=mergeSchema=true"]
    with configured(spark, {"session.timeZone": "Asia/Tokyo"}):
        main(["train", f"{folder}/rows", f"--model={folder}/model", "--where=hour(at) < 12", *secrets, *SMALL.split()])
    return folder


def edit_lineage(trained, tmp_path, change):
    """Return the path of a copy of the model, whose lineage `change` has edited."""
    model = shutil.copytree(trained / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.crc"))
    (file,) = (model / "metadata").glob("part-*")
    metadata = json.loads(file.read_text())
    change(metadata["lineage"])
    file.write_text(json.dumps(metadata))
    return model


def read_files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_job_is_reproduced_in_another_time_zone_and_its_model_is_left_alone(spark, trained, run):
    before = read_files(trained)
    with configured(spark, {"session.timeZone": "UTC"}):
        printed = run(f"reproduce {trained}/model --set numWorkers=2").out
        assert spark.conf.get("spark.sql.session.timeZone") == "UTC"
    model = GBDTRegressionModel.load(f"{trained}/model")
    assert printed.splitlines()[1:] == ["The fingerprint is the same:", model.booster.fingerprint()]
    assert read_files(trained) == before and not any(b"hidden" in content for content in before.values())
    (source,) = model.lineage["sources"]
    assert (source["paths"], source["files"]) == ([f"file:{trained}/rows"], 1)
    assert model.lineage["job"]["train"]["options"] == {"mergeSchema": "true"}


def test_changed_files_and_another_release_are_named(trained, run, tmp_path, capsys):
    rows = shutil.copytree(trained / "rows", tmp_path / "rows")
    shutil.copy(rows / "0.parquet", rows / "1.parquet")
    model = edit_lineage(trained, tmp_path, lambda lineage: lineage.update(release="0.1.9"))
    with pytest.raises(SystemExit) as stop:
        run(f"reproduce {model} --data {rows}")
    printed = capsys.readouterr().out
    assert stop.value.code == 3 and "The fingerprint differs" in printed and "by spark-gbdt 0.1.9" in printed
    assert "have changed: there were 1 file(s)" in printed and "fs.s3a.secret.key, password were not" in printed


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"where": "REFLECT('java.lang.System', 'setProperty', 'gbdt.ran', 'yes') IS NULL"}, "which is not run"),
        ({"where": "id IN (SELECT 1)"}, "which is not run"),
        ({"where": "IDENTIFIER('ref' || 'lect')('java.lang.Math', 'random') > 0"}, "which is not run"),
        ({"format": "com.example.Reader"}, "versions are not recorded"),
    ],
)
def test_a_record_cannot_run_code(spark, trained, run, tmp_path, train, message):
    model = edit_lineage(trained, tmp_path, lambda lineage: lineage["job"]["train"].update(train))
    with pytest.raises(SystemExit, match=message):
        run(f"reproduce {model}")
    assert spark._jvm.java.lang.System.getProperty("gbdt.ran") is None


def test_what_cannot_be_reproduced_says_why(spark, trained, run, tmp_path):
    model = regressor().fit(spark.read.parquet(f"{trained}/rows"))
    model.save(f"{tmp_path}/fitted")
    assert GBDTRegressionModel.load(f"{tmp_path}/fitted").lineage == model.lineage
    for arguments, message in {
        f"{tmp_path}/fitted": f"trained on a DataFrame.* read the files of file:{trained}/rows",
        f"{FOLDERS[0]}/stages/regressor": "no lineage",
        f"{edit_lineage(trained, tmp_path, lambda lineage: lineage.update(sources=[{}]))}": "lineage .* is damaged",
        f"{trained}/model --set maxIter=5": "'maxIter' is not a parameter of reproducing",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run(f"reproduce {arguments}")


def test_sources_through_joins_views_subqueries_and_caches(spark, trained, table, tmp_path):
    for day in (1, 2):
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(table.select(["id"]), tmp_path / f"day={day}/0.parquet")
    spark.sql(f"CREATE TABLE days (id long, day int) USING parquet PARTITIONED BY (day) LOCATION '{tmp_path}'")
    spark.catalog.recoverPartitions("days")
    spark.read.parquet(f"{trained}/rows").createOrReplaceTempView("flights")
    rows = spark.sql("SELECT * FROM flights WHERE id IN (SELECT id FROM days WHERE day = 2)")
    rows = rows.join(spark.createDataFrame(spark.sparkContext.parallelize([(1,)]), "id long"), "id")
    plain, cached = pin_sources(rows)[1], pin_sources(rows.cache())[1]
    rows.unpersist(), spark.sql("DROP TABLE days"), spark.catalog.dropTempView("flights")
    assert sorted(map(str, plain)) == sorted(map(str, cached))
    assert [source["files"] for source in plain if source["name"]] == [1]  # of the one partition that is read
    found = {source["name"] or source["kind"]: source.get("paths") or source["reason"] for source in plain}
    assert found == {
        "files": [f"file:{trained}/rows"],
        "spark_catalog.default.days": [f"file:{tmp_path}"],
        "unknown": "the rows come from an RDD, a checkpoint or the driver",
    }


def test_plain_files_beside_an_empty_log_or_other_metadata_are_read(spark, trained, tmp_path):
    rows = shutil.copytree(trained / "rows", tmp_path / "data")
    (rows / "_delta_log/_commits").mkdir(parents=True), (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/train.metadata.json").write_text("{}")
    assert pin_sources(spark.read.parquet(str(rows)))[1][0]["files"] == 1


def test_a_pattern_records_no_value_of_a_partition_and_a_self_join_lists_it_once(spark, trained, tmp_path, monkeypatch):
    for customer in ("ann", "bob"):
        shutil.copytree(trained / "rows", tmp_path / f"customer={customer}")
    rows = spark.read.parquet(f"{tmp_path}/*/*.parquet")
    monkeypatch.setattr(files, "describe", describe := Mock(wraps=files.describe))
    (source,) = pin_sources(rows.join(rows.groupBy("hour").count(), "hour"))[1]
    assert (source["paths"], source["files"], describe.call_count) == ([f"file:{tmp_path}"], 2, 1)


@pytest.mark.parametrize(
    ("log", "files", "jar"),
    [("_delta_log/0.json", "ab/day=1", "io.delta:"), ("metadata/v1.metadata.json", "data/1", "org.apache.iceberg:")],
)
def test_without_the_jars_a_table_is_neither_read_nor_replaced(spark, trained, run, tmp_path, log, files, jar):
    Path(tmp_path, log).parent.mkdir()
    Path(tmp_path, log).write_text("{}")
    shutil.copytree(trained / "rows", tmp_path / files)
    before, score = read_files(tmp_path), f"score {trained}/rows --model {trained}/model --overwrite --output"
    with pytest.raises(DataError, match="may hold rows that it has deleted"):
        regressor().fit(spark.read.parquet(str(tmp_path / files)))
    for line, message in {
        f"train {tmp_path} {SMALL} --model {tmp_path}-model": f"--conf spark.jars.packages={jar}",
        f"train {trained}/rows --version-as-of 1 {SMALL} --model {tmp_path}-model": "have no versions",
        f"{score} {tmp_path}": f"--conf spark.jars.packages={jar}",
        f"{score} {tmp_path}/{files}": "would disturb the",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run(line)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ("s3a://id:hid/den@bucket/rows", "s3a://bucket/rows"),
        ("ftp://id:hid@den@host/a@b", "ftp://host/a@b"),
        ("https://host/rows.csv?sv=1&sig=hid/den", "https://host/rows.csv"),
        ("abfss://container@account.dfs.core.windows.net/rows", None),
        ("hdfs://host:8020/a@b/202?/day=1", None),
        ("file:/rows/a:b@c?d=e", None),
    ],
)
def test_a_recorded_path_has_no_credentials(given, recorded):
    assert remove_credentials(given) == (recorded or given)
