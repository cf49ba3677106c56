"""Timestamps in any zone, strings from `spark.read.csv` and void columns, through Spark."""

import json
import sys
import time
from contextlib import contextmanager

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions

from spark_gbdt import DataError, GBDTRegressionModel, GBDTRegressor, train
from tests.formula_tables import SALES, ZONE, sales_table
from tests.spark.scoring.support import assert_scores_as_booster
from tests.spark.support import estimator_for
from tests.tables import PARITY_CASES

SMALL = {"maxIter": 6, "stepSize": 1.0, "numWorkers": 1, "device": "cpu"}
FEATURES = ["instant", "wall", "day", "price", "kind", "text"]


@contextmanager
def in_zones(spark, session_zone, process_zone):
    earlier = spark.conf.get("spark.sql.session.timeZone")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", process_zone)
            time.tzset()
            spark.conf.set("spark.sql.session.timeZone", session_zone)
            yield
    finally:
        time.tzset()
        spark.conf.set("spark.sql.session.timeZone", earlier)


def make_rows(spark):
    """The instants are an hour apart, and cross the start of New York's summer time."""
    return spark.range(48, numPartitions=1).selectExpr(
        "timestamp_seconds(1709985600 + id * 3600) as instant",
        "cast(timestamp_seconds(1709985600 + id * 7 % 48 * 3600) as timestamp_ntz) as wall",
        "date_add(date '2024-01-01', cast(id % 5 as int)) as day",
        "cast(id % 7 / 4 as decimal(8, 2)) as price",
        "if(id % 4 = 0, null, concat('kind ', id % 4)) as kind",
        "cast(id % 9 / 8 as string) as text",
        "id + id * 7 % 48 + id % 5 + id % 7 + id % 4 + id % 9 as label",
    )


def score(model, frame):
    return [row.prediction for row in model.transform(frame).collect()]


def test_all_ways_to_score_a_row_agree_outside_utc(spark):
    with in_zones(spark, "America/New_York", "Asia/Tokyo"):
        frame = make_rows(spark)
        model = GBDTRegressor(inputCols=FEATURES, **SMALL).fit(frame)
        booster, rows, pandas, table = (
            model.booster,
            model.transform(frame).collect(),
            frame.toPandas(),
            frame.toArrow(),
        )
        expected = [row.prediction for row in rows]
        assert np.allclose(expected, pandas["label"], atol=4)
        assert [model.predict(row) for row in rows] == [booster.predict(row)[0] for row in rows] == expected
        assert [model.predict(row.asDict()) for row in rows] == expected
        assert [model.predict(record) for record in pandas.to_dict("records")] == expected
        requests = frame.select(functions.to_json(functions.struct("*"), {"ignoreNullFields": "false"})).collect()
        swapped = frame.withColumns(
            {"instant": frame.instant.cast("timestamp_ntz"), "wall": frame.wall.cast("timestamp")}
        )
        assert score(model, swapped) == expected
        assert model.evaluateEachIteration(swapped, "mae")[-1] == pytest.approx(
            abs(expected - pandas["label"]).mean(), 1e-3
        )
        assert booster.predict(pandas).tolist() == expected
    assert booster.predict(table).tolist() == expected
    for records in (table.to_pylist(), [json.loads(text) for (text,) in requests]):
        assert [model.predict(record) for record in records] == expected


def test_naive_times_from_spark_in_another_zone_are_refused(spark, tmp_path):
    with in_zones(spark, "America/New_York", "America/New_York"):
        frame = make_rows(spark).select("instant", "label").localCheckpoint()
        model = GBDTRegressor(inputCols=["instant"], **SMALL).fit(frame)
        booster, expected = model.booster, score(model, frame)
        assert booster.predict(frame.first().asDict())[0] == expected[0]
    with in_zones(spark, "Asia/Tokyo", "Europe/Paris"):
        pandas, row = frame.toPandas(), frame.first()
        for use in (
            booster.predict,
            lambda rows: booster.predict(rows.iloc[0]),
            lambda rows: booster.partial_dependence(rows, "instant"),
            lambda rows: booster.report(tmp_path / "report.html", rows),
            lambda rows: train(rows, initial_model=booster),
        ):
            with pytest.raises(DataError, match=r"trained in America/New_York.*session, which is Asia/Tokyo"):
                use(pandas)
        with pytest.raises(DataError, match="Pass a Row itself"):
            booster.predict(row.asDict())
        assert booster.predict(pandas.assign(instant=pandas.instant.dt.tz_localize("Asia/Tokyo"))).tolist() == expected
        assert booster.predict(row)[0] == booster.predict({"instant": row.instant.astimezone()})[0] == expected[0]
        in_task = functions.udf(lambda instant: float(booster.predict({"instant": instant})[0]), "double")
        with pytest.raises(Exception, match="a zone"):
            frame.select(in_task("instant")).collect()


def test_a_pandas_udf_that_is_not_told_its_zone_refuses_naive_times(spark):
    table = make_rows(spark).select("instant", "label").toArrow()
    booster = train(
        table.set_column(0, "instant", table[0].cast(pyarrow.timestamp("us", "Asia/Kathmandu"))), max_iter=1
    )
    in_task = functions.pandas_udf(
        lambda times: times.map(lambda time: booster.predict({"instant": time})[0]), "double"
    )
    with in_zones(spark, "UTC", "UTC"), pytest.raises(Exception, match=r"Set spark\.sql\.session\.timeZone explicitly"):
        spark.conf.unset("spark.sql.session.timeZone")
        make_rows(spark).select(in_task("instant")).collect()


def test_whole_numbers_with_and_without_a_fraction_are_one_category(spark):
    frame = spark.range(90, numPartitions=1).selectExpr(
        "cast(id % 3 - 1 as string) as plain", "concat(id % 2, '.0') as fraction", "id % 3 + id % 2 * 5 as label"
    )
    model = GBDTRegressor(inputCols=["plain", "fraction"], **SMALL).fit(frame)
    other = frame.selectExpr("concat(plain, '.0') as plain", "left(fraction, 1) as fraction")
    assert score(model, other) == score(model, frame) == pytest.approx(frame.toPandas()["label"].tolist(), abs=0.1)


def test_a_model_of_naive_pandas_times_scores_them_in_spark(spark):
    with in_zones(spark, "America/New_York", "America/New_York"):
        frame = make_rows(spark).select("instant", "label")
        pandas = frame.toPandas()
        model = GBDTRegressionModel(train(pandas, max_iter=6, device="cpu")).setInputCols(["instant"])
        expected = model.booster.predict(pandas).tolist()
        assert score(model, frame) == [model.predict(row) for row in frame.collect()] == expected
    with in_zones(spark, "America/New_York", "UTC"), pytest.raises(DataError, match="timestamp or a timestamp_ntz"):
        model.predict(frame.first())


@pytest.mark.slow
def test_mlflow_scores_instants_in_the_zone_of_any_session(spark, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    from spark_gbdt.mlflow import save_model

    monkeypatch.setattr(sys, "path", sys.path.copy())
    with in_zones(spark, "America/New_York", "UTC"):
        frame = make_rows(spark).localCheckpoint()
        model = GBDTRegressor(inputCols=FEATURES, **SMALL).fit(frame)
        expected, pandas = score(model, frame), frame.select(FEATURES).toPandas()
        save_model(model, tmp_path / "model", input_example=pandas.head())
        loaded = mlflow.pyfunc.load_model(str(tmp_path / "model"))
        assert loaded.predict(pandas).tolist() == expected
    with in_zones(spark, "Asia/Tokyo", "UTC"):
        with pytest.raises(mlflow.MlflowException, match="times without a zone"):
            loaded.predict(frame.select(FEATURES).toPandas())
        udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "model"), "double")
        assert [value for (value,) in frame.select(udf(functions.struct(*FEATURES))).collect()] == expected


def test_a_csv_file_that_spark_read_as_strings(spark, tmp_path):
    table, arguments = PARITY_CASES["stored as text"]
    pyarrow.csv.write_csv(table, tmp_path / "rows.csv")
    frame, expected = spark.read.csv(str(tmp_path / "rows.csv"), header=True), train(table, **arguments)
    with in_zones(spark, "UTC", "UTC"):
        model = GBDTRegressor(inputCols=arguments["features"], labelCol="amount", maxIter=3, numWorkers=2).fit(frame)
    assert model.booster.fingerprint() == expected.fingerprint()
    assert score(model, frame) == expected.predict(table).tolist()
    assert "'area' as numbers" in str(model.summary)


def test_void_columns(spark):
    frame, nothing = make_rows(spark).withColumn("slots", functions.array("label")), functions.lit(None)
    names = ["instant", "day", "kind", "slots"]
    model = GBDTRegressor(inputCols=[*names, "note"], **SMALL).fit(frame.withColumn("note", nothing))
    voided = frame.withColumns(dict.fromkeys(names, nothing) | {"note": frame.kind})
    assert set(score(model, voided)) == {model.predict(dict.fromkeys([*names, "note"]))}


@pytest.mark.spark
def test_a_fit_derives_features_in_the_sessions_zone(spark, tmp_path, direct_read):
    table, arguments = sales_table(), SALES | {"derive_features": True, "max_iter": 6, "max_depth": 4}
    expected = train(table, **arguments, device="cpu")
    pq.write_table(table, tmp_path / "sales.parquet")
    with in_zones(spark, ZONE, "UTC"):
        frame = spark.read.parquet(str(tmp_path / "sales.parquet"))
        model = estimator_for(arguments, device="cpu", directRead=direct_read).fit(frame)
        assert model.booster.fingerprint() == expected.fingerprint() and "paid - sold" in model.summary.derived_features
        as_text = frame.withColumn("sold", frame["sold"].cast("string"))
        assert_scores_as_booster(model, as_text, as_text.toArrow())
    with in_zones(spark, "Asia/Tokyo", "UTC"):
        assert_scores_as_booster(model, frame, table)
