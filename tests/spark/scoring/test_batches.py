"""The operator that scores batches of rows: where Spark plans it, and that its reading ahead does not show."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions

from spark_gbdt import GBDTRegressionModel, GBDTRegressor, train
from tests.spark.scoring.support import plan_of
from tests.spark.support import configured

pytestmark = pytest.mark.spark

SIZES = [1, 0, 63, 64, 65, 200]  # of the files, around that of a batch


@pytest.fixture(scope="module")
def model():
    x = np.arange(400.0)
    return GBDTRegressionModel(train(pa.table({"x": x}), np.sin(x) + x / 100, max_iter=30, device="cpu"))


@pytest.fixture(scope="module")
def expected(model):
    return model.booster.predict(pa.table({"x": np.arange(400.0)})).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ends = tmp_path_factory.mktemp("batches"), np.cumsum(SIZES)
    for part, x in enumerate(np.split(np.arange(ends[-1]), ends[:-1])):
        (folder / f"part={part}").mkdir()
        pq.write_table(pa.table({"x": x}), folder / f"part={part}" / "rows.parquet")
    return folder


@pytest.fixture(scope="module")
def stored(spark, folder):
    return spark.read.parquet(str(folder))


def test_each_row_keeps_its_file(spark, model, stored, expected, capsys):
    with configured(spark, {"files.minPartitionNum": "1", "files.openCostInBytes": "0"}):
        start = functions.input_file_block_start().alias("start")
        scored = model.transform(stored).select("*", functions.input_file_name().alias("file"), start)
        assert "GbdtScore" in plan_of(scored, capsys)
        rows = scored.collect()
    assert sorted((row.x, row.prediction) for row in rows) == list(enumerate(expected[: sum(SIZES)]))
    assert all(f"/part={row.part}/" in row.file and row.start == 0 for row in rows)


@pytest.mark.parametrize(
    ("bad", "message"), [("'oops'", "DataError.*oops"), ("raise_error('not scoring')", "not scoring")]
)
def test_a_row_fails_only_when_it_is_due(spark, model, expected, bad, message):
    scored = model.transform(spark.range(99, numPartitions=1).selectExpr(f"if(id = 9, {bad}, string(id)) AS x"))
    assert [row.prediction for row in scored.take(5)] == expected[:5]
    with pytest.raises(Exception, match=message):
        scored.collect()


def test_rows_that_are_larger_than_a_batch(spark, model, expected):
    frame = spark.range(9, numPartitions=1).selectExpr("id AS x", "repeat(string(id), 400000) AS text")
    rows = model.transform(frame).collect()
    assert [(row.text, row.prediction) for row in rows] == [(str(x) * 400000, expected[x]) for x in range(9)]


def test_a_filter_on_the_result_shares_its_batches(model, stored, expected, capsys):
    scored = model.transform(stored).where("prediction > 2 AND part = 5")
    plan = plan_of(scored, capsys)
    assert plan.count("GbdtScore") == 1 and "gbdt_margins(" not in plan
    assert sorted(row.x for row in scored.collect()) == [x for x in range(193, 393) if expected[x] > 2]


def test_the_rows_stay_partitioned_and_sorted(spark, model, stored, capsys):
    model.register(spark, "batched")
    scored = stored.repartition("x").sortWithinPartitions("x").selectExpr("x", "batched(x) AS prediction")
    plan = plan_of(scored.selectExpr("max(prediction) OVER (PARTITION BY x)"), capsys)
    assert [plan.count(step) for step in ("GbdtScore", "Exchange", "Sort ")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("query", "operators", "first"),
    [
        ("SELECT x, batched(x + 0) FROM {rows}", 1, 0),
        ("SELECT x, batched(x) FROM {rows} WHERE part = 5 AND batched(x) > -9", 1, 193),
        ("SELECT x, greatest(batched(x), batched(-1) - 9) FROM {rows}", 1, 0),
        ("SELECT x, if(x >= 0, batched(x), batched('oops')) FROM {rows}", 0, 0),
        ("SELECT x, transform(array(x), each -> batched(each))[0] FROM {rows}", 0, 0),
        ("SELECT x, (SELECT max(batched(id)) FROM range(400) WHERE id = x) FROM {rows}", 0, 0),
    ],
)
def test_a_function_is_batched_where_every_row_calls_it(
    spark, model, stored, expected, capsys, query, operators, first
):
    model.register(spark, "batched")
    scored = spark.sql(query, rows=stored)
    plan = plan_of(scored, capsys)
    assert plan.count("GbdtScore") == operators
    assert ("PartitionFilters: []" not in plan) == ("part" in query)
    assert sorted(map(tuple, scored.collect())) == list(enumerate(expected))[first : sum(SIZES)]


def test_a_self_join_scores_once(spark, model, stored, expected, capsys):
    scored = model.transform(stored).select("x", "prediction")
    with configured(spark, {"autoBroadcastJoinThreshold": "-1", "adaptive.enabled": "false"}):
        joined = scored.alias("one").join(scored.alias("other"), "x")
        assert "ReusedExchange" in plan_of(joined, capsys)
        assert sorted(map(tuple, joined.collect())) == [(x, expected[x], expected[x]) for x in range(sum(SIZES))]


def test_a_cached_frame_is_scored_before_a_shuffle(spark, model, expected):
    """Adaptive execution makes a stage of the cached rows, and plans the rest again when that has run."""
    model.register(spark, "batched")
    cached = spark.range(400).selectExpr("id AS x", "id % 2 AS odd").cache()
    wanted = [(odd, max(expected[odd::2])) for odd in (0, 1)]
    for scored in (
        model.transform(cached),
        model.transform(cached).where("prediction > 0"),
        cached.selectExpr("odd", "0 + batched(x + 0) AS prediction").repartition(2),
    ):
        assert sorted(map(tuple, scored.groupBy("odd").max("prediction").collect())) == wanted
    cached.unpersist()


@pytest.mark.classic("the stream's plan is on the server")
def test_the_rows_of_a_stream_do_not_wait(spark, model, folder, expected, tmp_path, capsys):
    stream = spark.readStream.schema("x long").parquet(str(folder / "part=5"))
    writer = model.transform(stream).writeStream.format("memory").queryName("streamed").trigger(availableNow=True)
    query = writer.option("checkpointLocation", str(tmp_path)).start()
    assert query.awaitTermination(120)
    assert "GbdtScore" not in plan_of(query, capsys)
    assert [row.prediction for row in spark.table("streamed").sort("x").collect()] == expected[193:393]


@pytest.mark.classic("a client never reads files directly")
def test_fits_still_read_files_directly_after_scoring(spark, model, stored):
    model.register(spark, "batched")
    estimator = GBDTRegressor(inputCols=["x"], labelCol="part", maxIter=1, device="cpu")
    assert estimator.fit(stored).summary.read_way == "direct"
    assert estimator.fit(stored.selectExpr("batched(x) AS x", "part")).summary.read_way == "general"


@pytest.mark.parametrize(
    ("expression", "operators"),
    [
        ("z + batched(text)", 1),
        ("z + batched(CAST(text AS DOUBLE))", 1),
        ("greatest(z + batched(text), 1 + 0 * z + batched(text) - 9)", 1),
        ("z + batched(text) + 0 * z * batched(text || ' ')", 1),
        ("z + batched(text) / 1", 0),
        ("batched(text) / (z + 1)", 0),
    ],
)
def test_a_function_skips_the_rows_whose_other_operand_is_null(spark, model, expected, capsys, expression, operators):
    model.register(spark, "batched")
    rows = spark.range(9, numPartitions=1).selectExpr(
        "if(id = 4, NULL, 0) AS z", "if(id = 4, 'oops', string(id)) AS text"
    )
    scored = rows.localCheckpoint().selectExpr(expression)
    assert plan_of(scored, capsys).count("GbdtScore") == operators
    assert [value for (value,) in scored.collect()] == [None if x == 4 else expected[x] for x in range(9)]


def test_the_outputs_of_transform_are_batched_in_any_place(model, stored, expected, capsys):
    scored = model.transform(stored).selectExpr("x", "x - 2 * prediction")
    assert "gbdt_margins(" not in plan_of(scored, capsys)
    assert sorted(map(tuple, scored.collect())) == [(x, x - 2 * expected[x]) for x in range(sum(SIZES))]


def test_an_exploded_column_that_the_query_needs_stays(spark, model, expected):
    model.register(spark, "batched")
    once, twice = (spark.range(1).selectExpr("id", f"explode(array({items})) AS x") for items in ("3", "3, 4"))
    assert once.selectExpr("batched(x)").first()[0] == expected[3]
    assert tuple(once.selectExpr("x", "batched(id)").first()) == (3, expected[0])
    assert [value for (value,) in twice.selectExpr("batched(id)").collect()] == [expected[0]] * 2
