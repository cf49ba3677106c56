"""What only Iceberg has: equality deletes, branches, and catalogs that alone know a table's version."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.integration.tables.support import SMALL, LakeTable, fingerprint_of, fit, last_line, list_versions

pytestmark = pytest.mark.spark


@pytest.fixture
def lake(spark, frame):
    return LakeTable.name_new(spark, "iceberg").create(frame)


def test_equality_deletes(spark, lake, table):
    """Spark writes none, so the file is written here and committed with Iceberg's Java API."""
    iceberg, file = spark._jvm.org.apache.iceberg, Path(lake.path, "data", "equal-ids.parquet")
    id_field = pa.field("id", pa.int64(), metadata={"PARQUET:field_id": "1"})
    pq.write_table(pa.table([pa.array(range(100))], schema=pa.schema([id_field])), file)
    field_ids = spark.sparkContext._gateway.new_array(spark._jvm.int, 1)
    field_ids[0] = 1
    deletes = iceberg.FileMetadata.deleteFileBuilder(lake.iceberg.spec()).ofEqualityDeletes(field_ids)
    deletes = deletes.withPath(str(file)).withFileSizeInBytes(file.stat().st_size).withRecordCount(100).build()
    lake.iceberg.newRowDelta().addDeletes(deletes).commit()
    assert fit(lake.read()).booster.fingerprint() == fingerprint_of(table, 100)
    lake.sql("DELETE FROM {} WHERE id < 200")
    assert fit(lake.read(), numWorkers=2).booster.fingerprint() == fingerprint_of(table, 200)


def test_deletion_vectors(spark, frame, table):
    lake = LakeTable.name_new(spark, "iceberg").create(frame, **{"format-version": "3"})
    lake.sql("DELETE FROM {} WHERE id < 100")
    assert list(Path(lake.path).rglob("*.puffin"))
    assert fit(lake.read()).booster.fingerprint() == fingerprint_of(table, 100)


def test_a_branch_is_recorded_by_its_snapshot(lake, table, run, tmp_path):
    first = lake.version
    lake.sql("ALTER TABLE {} CREATE BRANCH audit")
    lake.sql("DELETE FROM {} WHERE id < 100")
    assert list_versions(fit(lake.sql("SELECT * FROM {}.branch_audit"))) == [("iceberg", first)]
    run(f"train {lake.argument} --version-as-of audit {SMALL} --model {tmp_path}/model")
    lake.sql("DELETE FROM {}.branch_audit WHERE id < 200")
    assert last_line(run(f"reproduce {tmp_path}/model")) == fingerprint_of(table)


def test_changes_between_snapshots_have_no_version(spark, lake, frame):
    first = lake.version
    frame.select(lake.read().columns).writeTo(lake.name).append()
    model = fit(spark.read.option("start-snapshot-id", first).table(lake.name))
    (source,) = model.lineage["sources"]
    assert (source["kind"], model.lineage["rows"]) == ("unknown", 600) and "between two snapshots" in source["reason"]


def test_reproduce_uses_the_columns_of_the_fit_and_not_those_of_the_snapshot(spark, frame, run, tmp_path):
    narrow = frame.withColumn("wind", frame.wind.cast("float"))
    lake = LakeTable.name_new(spark, "iceberg").create(narrow)
    for change in "RENAME COLUMN hour TO time", "ALTER COLUMN wind TYPE double", "ADD COLUMN spare int":
        lake.sql(f"ALTER TABLE {{}} {change}")
    trained = last_line(run(f"train {lake.argument} --where 'time > 2' {SMALL} --model {tmp_path}/model"))
    lake.sql("ALTER TABLE {} DROP COLUMN carrier")
    lake.sql("DELETE FROM {} WHERE id < 100")
    assert last_line(run(f"reproduce {tmp_path}/model")) == trained


def test_a_table_of_a_metastore_is_not_taken_by_its_path(lake, run, tmp_path):
    metadata = Path(lake.path, "metadata")
    (metadata / "version-hint.text").unlink()
    (metadata / "v1.metadata.json").rename(metadata / "00000-5d1f3a52-8f0c-4c5e-9d43-0b6a7c1e2f90.metadata.json")
    with pytest.raises(SystemExit, match="belongs to a catalog"):
        run(f"train {metadata.parent} {SMALL} --model {tmp_path}/model")
