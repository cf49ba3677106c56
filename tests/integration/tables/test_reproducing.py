"""`spark-gbdt reproduce` reads a table at its recorded version, and says why if that is gone."""

import shutil
from pathlib import Path

import pytest

from tests.integration.tables.support import SMALL, fingerprint_of, last_line

pytestmark = pytest.mark.spark


@pytest.fixture
def model(lake, run, tmp_path):
    run(f"train {lake.argument} {SMALL} --where 'id >= 100' --model {tmp_path}/model")
    return tmp_path / "model"


def rewrite(lake):
    lake.sql("INSERT OVERWRITE {} SELECT * FROM new_rows WHERE id < 50")


def test_a_model_is_reproduced_after_later_commits(lake, model, table, run):
    first = lake.version
    assert last_line(run(f"reproduce {model}")) == fingerprint_of(table, 100)
    rewrite(lake)
    for flags in "--set numWorkers=2", f"--data {lake.path} --format {lake.format}":
        printed = run(f"reproduce {model} {flags}")
        assert printed.out.endswith(f" {first}.\nThe fingerprint is the same:\n{fingerprint_of(table, 100)}\n")


def test_a_vacuumed_or_expired_version(spark, lake, model, run):
    first = lake.version
    rewrite(lake)
    if lake.format == "iceberg":
        lake.iceberg.expireSnapshots().expireSnapshotId(first).commit()
        with pytest.raises(SystemExit, match=f"snapshot {first} of .* it has expired"):
            run(f"reproduce {model}")
        return
    spark.conf.set("spark.databricks.delta.retentionDurationCheck.enabled", "false")
    spark.conf.set("spark.sql.sources.parallelPartitionDiscovery.parallelism", "1")
    lake.sql("VACUUM {} RETAIN 0 HOURS")
    with pytest.raises(SystemExit, match=r"Files of version 0 of the Delta table .* have been vacuumed"):
        run(f"reproduce {model}")
    delta_log = spark._jvm.org.apache.spark.sql.delta.DeltaLog
    delta_log.forTable(spark._jsparkSession, lake.path).checkpoint()
    Path(lake.path, "_delta_log", f"{0:020}.json").unlink()  # as Delta does after 30 days
    with pytest.raises(SystemExit, match=r"version 0 of .* its log has been cleaned up"):
        run(f"reproduce {model}")


def test_a_table_that_was_dropped_and_made_anew(lake, frame, model, run):
    path = lake.path
    lake.sql("DROP TABLE {}")
    shutil.rmtree(path, ignore_errors=True)
    with pytest.raises(SystemExit, match="cannot be found"):
        run(f"reproduce {model}")
    lake.create(frame)
    with pytest.raises(SystemExit, match="dropped and made anew"):
        run(f"reproduce {model}")


def test_a_view_reads_the_latest_version_and_that_is_said(lake, run, tmp_path, capsys):
    view, first = f"view_{lake.name[-8:]}", lake.version
    lake.sql(f"CREATE VIEW {view} AS SELECT * FROM {{}}")
    run(f"train {view} --format table {SMALL} --model {tmp_path}/model")
    assert "is the same" in run(f"reproduce {tmp_path}/model").out
    lake.sql("DELETE FROM {} WHERE id < 100")
    with pytest.raises(SystemExit) as stop:
        run(f"reproduce {tmp_path}/model")
    assert stop.value.code == 3 and f" {first} of the {lake.format.title()} table" in capsys.readouterr().out
