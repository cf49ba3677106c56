"""The command writes scores to Delta and Iceberg tables in one commit, and deletes no file of theirs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from spark_gbdt.jobs.catalog import TableName, load_table
from tests.integration.tables.support import LakeTable, fit
from tests.spark.support import configured

pytestmark = pytest.mark.spark


@pytest.fixture(scope="module")
def saved(frame, tmp_path_factory):
    """A folder with a model, the rows to score, and rows of which the last cannot be scored."""
    folder = tmp_path_factory.mktemp("saved")
    fit(frame).save(str(folder / "model"))
    frame.write.parquet(str(folder / "rows"))
    frame.selectExpr("id", "if(id = 599, 'noon', string(hour)) AS hour", "wind", "carrier").write.parquet(
        f"{folder}/bad"
    )
    return folder


def list_files(path):
    return set(Path(path).rglob("*.parquet"))


@pytest.mark.parametrize("way", ["path", "name"])
@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_table_is_replaced_in_one_commit_and_keeps_its_history(spark, frame, saved, run, format, way):
    lake = LakeTable.name_new(spark, format).create(frame, "PARTITIONED BY (carrier)", team="ads")
    first, files, path = lake.version, list_files(lake.path), lake.path
    score = f"--model {saved}/model --output {path if way == 'path' else f'{lake.name} --output-format table'}"
    with pytest.raises(SystemExit, match="already exists"):
        run(f"score {saved}/rows {score}")
    score += " --overwrite --columns id,carrier,prediction"
    with pytest.raises(SystemExit, match="noon"):
        run(f"score {saved}/bad {score}")
    assert lake.version == first

    with configured(spark, {"sources.partitionOverwriteMode": "dynamic"}):
        assert "600 rows" in run(f"score {saved}/rows {score}").out  # with other columns
        assert "rows to" in run(f"""score {saved}/rows {score} --where "carrier = 'AA'" """).out  # with the same
    with pytest.raises(SystemExit, match="noon"):
        run(f"score {saved}/bad {score}")
    spark.catalog.refreshTable(lake.name)
    scores = spark.read.format(format).load(path)
    assert scores.columns == lake.read().columns == ["id", "carrier", "prediction"]
    assert scores.count() == frame.where("carrier = 'AA'").count()
    assert lake.sql("SHOW TBLPROPERTIES {} ('team')").first().value == "ads"
    assert "# Partition Information" in [row[0] for row in lake.sql("DESCRIBE {}").collect()]
    assert lake.sql(f"SELECT delay FROM {{}} VERSION AS OF {first}").count() == 600 and files < list_files(path)


@pytest.mark.parametrize(("format", "layout"), [("delta", "CLUSTER BY (id)"), ("iceberg", "")])
def test_other_columns_leave_the_layout_and_the_properties_that_spark_redacts(spark, frame, saved, run, format, layout):
    private = {"docs.url": "https://wiki", "note": "see the password policy"}
    if format == "delta":
        private |= {"delta.enableRowTracking": "true", "delta.columnMapping.mode": "name"}
    lake = LakeTable.name_new(spark, format).create(frame, layout, **private)
    if format == "iceberg":
        lake.sql("ALTER TABLE {} WRITE ORDERED BY bucket(4, id), hour DESC")
    else:
        lake.sql("ALTER TABLE {} SET TBLPROPERTIES ('delta.enableInCommitTimestamps' = 'true')")

    def read_properties():
        stored = dict(load_table(spark, TableName.of(spark, lake.name)).properties())
        return {
            key: value for key, value in stored.items() if not re.search("snapshot-id|maxColumnId|materialized", key)
        }

    before, first = read_properties(), lake.version
    run(f"score {saved}/rows --model {saved}/model --output {lake.name} --output-format table --overwrite")
    assert "prediction" in lake.read().columns and before["docs.url"] == "https://wiki"
    assert read_properties().items() >= before.items()
    assert ("clusteringColumns" if layout else "sort-order") in before
    assert lake.sql(f"SELECT delay FROM {{}} VERSION AS OF {first} WHERE delay IS NOT NULL").count() == 600


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_new_table_by_name_or_at_a_path(spark, saved, run, tmp_path, format):
    lake, path = LakeTable.name_new(spark, format), tmp_path / "it's `new` [1]"
    score = f"score {saved}/rows --model {saved}/model --output"
    run(f"{score} {lake.name} --output-format table --output-option provider={format}")
    run(f'{score} "{path}" --output-format {format}')
    assert lake.version is not None and lake.read().count() == 600
    assert "On 600 rows" in run(f'evaluate "{path}" --model {saved}/model').out
    with pytest.raises(SystemExit, match=f"holds files, and no {format.title()} table"):
        run(f"{score} {saved}/bad --output-format {format} --overwrite")


def test_a_delta_table_whose_first_write_failed_can_be_written_again(spark, saved, run, tmp_path):
    score = f"--model {saved}/model --output {tmp_path}/scores --output-format delta --overwrite"
    with pytest.raises(SystemExit, match="noon"):
        run(f"score {saved}/bad {score}")
    assert (tmp_path / "scores/_delta_log").exists()
    run(f"score {saved}/rows {score}")
    assert spark.read.format("delta").load(f"{tmp_path}/scores").count() == 600


def test_a_delta_table_with_deletion_vectors_is_scored_into_iceberg(spark, frame, saved, run):
    rows, scores = LakeTable.name_new(spark, "delta").create(frame), LakeTable.name_new(spark, "iceberg")
    rows.sql("DELETE FROM {} WHERE id < 100")
    for last in 600, 200:
        output = f"--output {scores.name} --output-format table --overwrite"
        run(f"score {rows.argument} --where 'id < {last}' --model {saved}/model {output}")
        assert sorted(row.id for row in scores.read().collect()) == list(range(100, last))


def test_a_table_is_never_overwritten_as_a_folder_or_with_its_own_scores(lake, saved, run):
    path, score = lake.path, f"--model {saved}/model --overwrite --output"
    version, files = lake.version, list_files(path)
    for line, message in {
        f"score {saved}/rows {score} {path} --output-format parquet": "not overwritten with parquet",
        f"score {saved}/rows {score} {path}/data": "would disturb the",
        f"score {saved}/rows {score} {Path(path).parent}": "not overwritten",
        f"score {path} {score} {lake.name} --output-format table": "would disturb the data",
        f"score {lake.argument} {score} {path}": "would disturb the data",
        f"train {saved}/rows --label delay --model {path} --overwrite": "not overwritten",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run(line)
    assert (lake.version, list_files(path)) == (version, files)


STALLING_JOB = """
import json, sys
from pyspark.sql import SparkSession
from spark_gbdt.cli import main

spark = SparkSession.builder.master("local[2]").config(map=json.loads(sys.argv[1])).getOrCreate()
stall = "java_method('java.lang.Thread', 'sleep', if(id = 1, 600000L, 0L)) AS stall"
spark.range(2, numPartitions=2).selectExpr("id AS hour", "1d AS wind", "'AA' AS carrier", stall).createTempView("rows")
main(["score", "rows", "--format", "table", "--overwrite", *sys.argv[2:]])
"""


def test_a_killed_job_leaves_the_table(spark, lake, lake_conf, saved):
    """The job's second task never ends. It is killed once the first has written its file."""
    path = lake.path
    version, files = lake.version, list_files(path)
    command = [sys.executable, "-c", STALLING_JOB, json.dumps(lake_conf), "--model", saved / "model", "--output", path]
    job = subprocess.Popen(command, start_new_session=True)
    try:
        deadline = time.monotonic() + 240
        while list_files(path) == files:
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    spark.catalog.refreshTable(lake.name)
    assert lake.version == version and "prediction" not in lake.read().columns and lake.read().count() == 600
