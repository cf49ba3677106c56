"""Fits from Delta and Iceberg tables give the model of `train` on the rows of one snapshot."""

from pathlib import Path

import pyarrow as pa
import pytest

from spark_gbdt import DataError, GBDTRegressionModel
from spark_gbdt.errors import WorkerLost
from spark_gbdt.jobs import labels
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.lineage.pinning import pin_sources
from spark_gbdt.spark.runtime.jar import java_class
from tests.integration.tables.support import SMALL, LakeTable, fingerprint_of, fit, last_line, list_versions
from tests.spark.support import regressor

pytestmark = pytest.mark.spark


def test_deleted_rows_and_time_travel(spark, lake, table):
    first = lake.version
    lake.sql("DELETE FROM {} WHERE id < 100")
    assert len(list(Path(lake.path).rglob("*.bin" if lake.format == "delta" else "*-deletes.parquet"))) == 1
    by_path = spark.read.format(lake.format).load(lake.path)
    for rows, workers in (lake.read(), 1), (by_path, 2):
        model = fit(rows, numWorkers=workers)
        assert model.booster.fingerprint() == fingerprint_of(table, 100)
        assert list_versions(model) == [(lake.format, lake.version)]
        assert model.summary.shuffle_reason is None
    earlier = fit(lake.sql(f"SELECT * FROM {{}} VERSION AS OF {first}"))
    assert (earlier.booster.fingerprint(), list_versions(earlier)) == (fingerprint_of(table), [(lake.format, first)])


def test_time_travel_in_the_command(lake, table, run, tmp_path):
    first = lake.version
    moment = lake.sql("SELECT string(now())").first()[0]
    lake.sql("DELETE FROM {} WHERE id < 100")
    train = f"train {SMALL} --model {tmp_path}/model --overwrite"
    assert last_line(run(f"{train} {lake.path}")) == fingerprint_of(table, 100)
    for data in lake.path, lake.argument:
        for flag in f"--version-as-of {first}", f"--timestamp-as-of '{moment}'":
            printed = run(f"{train} {data} {flag}")
            assert last_line(printed) == fingerprint_of(table) and f" {first}\n" in printed.out


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_renamed_and_widened_columns(spark, frame, table, format):
    narrow = frame.withColumns({"hour": frame.hour.cast("short"), "wind": frame.wind.cast("float")})
    properties = {"delta.columnMapping.mode": "name", "delta.enableTypeWidening": "true"} if format == "delta" else {}
    lake = LakeTable.name_new(spark, format).create(narrow.where("id < 300"), "PARTITIONED BY (carrier)", **properties)
    lake.sql(f"ALTER TABLE {{}} ALTER COLUMN hour TYPE {'int' if format == 'delta' else 'bigint'}")
    narrow.where("id >= 300").select(lake.read().columns).writeTo(lake.name).append()
    for old, new in (
        ("hour", "spare"),
        ("wind", "hour"),
        ("spare", "wind"),
    ):  # by name, each would get the other's values
        lake.sql(f"ALTER TABLE {{}} RENAME COLUMN {old} TO {new}")
    rows = table.drop_columns(["hour", "wind"])
    rows = rows.append_column("hour", table["wind"].cast(pa.float32(), safe=False)).append_column("wind", table["hour"])
    assert fit(lake.read().where("wind >= 0")).booster.fingerprint() == fingerprint_of(rows)


def test_a_retry_and_every_group_of_a_grid_read_the_first_snapshot(lake, table, monkeypatch):
    attempt, attempts, first = training._Training.attempt, [], lake.version

    def commit_first(*arguments):
        attempts.append(lake.sql(f"DELETE FROM {{}} WHERE id < {100 * len(attempts) + 100}"))
        if len(attempts) == 1:
            raise WorkerLost("A worker was lost.")
        return attempt(*arguments)

    monkeypatch.setattr(training._Training, "attempt", commit_first)
    estimator = regressor()
    joined = lake.sql("SELECT * FROM {} WHERE id IN (SELECT id FROM {})")
    models = estimator.fit(joined, [{estimator.numWorkers: 1}, {estimator.numWorkers: 2}])
    assert len(attempts) == 3 and lake.read().count() == 300
    for model in models:
        assert (model.booster.fingerprint(), list_versions(model)) == (fingerprint_of(table), [(lake.format, first)])


def test_the_command_trains_on_the_snapshot_whose_labels_it_looked_at(lake, table, run, tmp_path, monkeypatch):
    choose_task = labels.choose_task
    monkeypatch.setattr(labels, "choose_task", lambda *given: [choose_task(*given), lake.sql("DELETE FROM {}")][0])
    assert last_line(run(f"train {lake.argument} {SMALL} --model {tmp_path}/model")) == fingerprint_of(table)
    assert lake.read().count() == 0


def test_a_frame_reads_the_commits_before_its_fit(lake, table):
    rows = lake.read()
    rows.collect()
    lake.sql("DELETE FROM {} WHERE id < 100")
    assert fit(rows).lineage["rows"] == rows.count() == 500


def test_lineage_through_joins_views_and_caches(spark, frame, table, tmp_path):
    delta, iceberg = (LakeTable.name_new(spark, format).create(frame) for format in ("delta", "iceberg"))
    frame.select("id").write.parquet(str(tmp_path / "ids"))
    view = f"{delta.name}_view"
    spark.sql(f"CREATE VIEW {view} AS SELECT * FROM {delta.name} WHERE id IN (SELECT id FROM {iceberg.name})")
    rows = spark.table(view).join(spark.read.parquet(str(tmp_path / "ids")), "id")
    versions = {("delta", delta.version), ("iceberg", iceberg.version), ("files", None)}
    model = fit(rows)
    assert (model.booster.fingerprint(), set(list_versions(model))) == (fingerprint_of(table), versions)

    rows.cache().count()
    model, pinned = fit(rows), pin_sources(rows)[0]
    assert (model.booster.fingerprint(), set(list_versions(model))) == (fingerprint_of(table), versions)
    assert "InMemoryTableScan" in pinned._jdf.queryExecution().executedPlan().toString()
    for lake in delta, iceberg:
        lake.sql("DELETE FROM {} WHERE id < 100")  # Spark then computes the cache anew
    assert (pinned.count(), rows.count()) == (600, 500)
    rows.unpersist()


def test_the_files_of_a_table_are_never_read_as_plain_parquet(spark, frame, lake, run, tmp_path):
    files = f"{lake.path}/*.parquet" if lake.format == "delta" else f"{lake.path}/data"
    with pytest.raises(DataError, match=f"belong to the {lake.format.title()} table at file:{lake.path},"):
        fit(spark.read.parquet(files))
    for data in f"'{files}'", f"{lake.path} --format parquet":
        with pytest.raises(SystemExit, match="may hold rows that it has deleted"):
            run(f"train {data} {SMALL} --model {tmp_path}/model")


def test_plain_parquet_is_read_directly_beside_the_extensions(spark, frame, lake, table, tmp_path):
    frame.write.parquet(str(tmp_path / "rows"))
    model = fit(spark.read.parquet(str(tmp_path / "rows")).where("id >= 100"), directRead="always")
    assert model.booster.fingerprint() == fingerprint_of(table, 100)
    with pytest.raises(DataError, match=r"directRead is 'always', but .*(DeltaParquetFileFormat|DataSourceV2Relation)"):
        fit(lake.read(), directRead="always")


def test_the_hand_off_takes_whole_vectors(spark, lake, table):
    plan = pin_sources(lake.read())[0].select("wind", "carrier")._jdf.queryExecution().executedPlan()
    assert java_class(spark, "handoff.plan.ColumnarPlan").find(plan) is not None
    assert fit(lake.read()).booster.fingerprint() == fingerprint_of(table)


@pytest.mark.essential
@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_table_on_s3a_trains_checkpoints_saves_loads_and_scores(spark, frame, table, s3, s3_folder, run, format):
    location = f"LOCATION '{s3_folder}/table'" if format == "delta" else ""
    lake = LakeTable.name_new(spark, format, "lake").create(frame, location)
    lake.sql("DELETE FROM {} WHERE id < 100")
    checkpoints = {"checkpointDir": f"{s3_folder}/kept", "checkpointInterval": 2, "keepCheckpoints": True}
    fit(lake.read(), numWorkers=2, **checkpoints).save(f"{s3_folder}/model")
    assert sum(name.endswith(".gbdt") for name in s3.list_files(f"{s3_folder}/kept")) == 2

    model = GBDTRegressionModel.load(f"{s3_folder}/model")
    assert model.booster.fingerprint() == fingerprint_of(table, 100)
    assert list_versions(model) == [(format, lake.version)] and "hidden" not in str(model.lineage)
    run(f"score {lake.path} --model {s3_folder}/model --output {s3_folder}/scores --output-format {format}")
    scores = sorted(spark.read.format(format).load(f"{s3_folder}/scores").select("id", "prediction").collect())
    assert [row.prediction for row in scores] == model.booster.predict(table[100:]).tolist()
