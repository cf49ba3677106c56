"""The ways that Spark before 4.1 takes. They work on every release, so this one checks them too."""

import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions, types

from spark_gbdt import GBDTClassifier
from spark_gbdt.spark.compat import api_changes
from spark_gbdt.spark.compat.pandas_udf import call_through_pandas
from spark_gbdt.spark.driver import python_scoring, shuffle
from tests.spark.support import SMALL

pytestmark = pytest.mark.spark

VALUES = [
    "9007199254740993",
    "-9223372036854775808L",
    "127Y",
    "2147483647",
    "0.1F",
    "1e-320D",
    "true",
    "'é'",
    "NULL",
    "12345678901234567890.123456789BD",
    "date'0001-01-01'",
    "timestamp'9999-12-30 23:59:59.999999'",
    "timestamp'2020-11-01 06:30:00Z'",  # the second 01:30 of that night in New York
    "timestamp_ntz'2020-03-08 02:30:59.000001'",  # which New York skipped
    "timestamp_ntz'1500-03-08 02:30:01.5'",
    "array(9007199254740993, NULL)",
    "array(2147483647, NULL)",
    "array(1Y, 2Y)",
    "array(true, NULL)",
    "array(1.25BD, NULL)",
    "array(0.1F, 1F)",
]


def test_no_value_changes_on_its_way_through_pandas(spark):
    def describe(batches):
        for columns in batches:
            exact = [
                array.cast(f"int{array.type.bit_width}") if pa.types.is_temporal(array.type) else array
                for array in columns
            ]
            yield pa.array(map(repr, zip(*(array.to_pylist() for array in exact), strict=True)))

    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        frame = spark.range(3, numPartitions=1).selectExpr(
            *(f"IF(id = 0, NULL, {value}) AS c{at}" for at, value in enumerate(VALUES))
        )
        described = call_through_pandas(describe, frame.schema.fields, types.StringType(), functions.lit(True))
        found = frame.select(described).collect()
        expected = next(describe([frame.toArrow().columns]))
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    assert [text for (text,) in found] == expected.to_pylist()


def test_scores_through_pandas_are_those_of_one_row(spark, monkeypatch, without_jar):
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 5}), None, Vectors.sparse(2, {})]
    schema = types.StructType().add("features", VectorUDT()).add("label", "integer")
    frame = spark.createDataFrame([(vector, at) for at, vector in enumerate(vectors)] * 9, schema).coalesce(1)
    model = GBDTClassifier(**SMALL).fit(frame)
    monkeypatch.setattr(python_scoring, "release", lambda _: (4, 0))
    rows = model.transform(frame).collect()
    assert [row.prediction for row in rows] == [row.label for row in rows]
    assert all(row.probability == model.predictProbability(row.features) for row in rows[:2])


@pytest.mark.parametrize("workers", [2, 7])
def test_hashing_sends_each_block_to_its_own_worker(spark, monkeypatch, workers):
    monkeypatch.setattr(api_changes, "release", lambda _: (4, 0))
    shuffled = shuffle.repartition_to_workers(spark.range(50, numPartitions=1), workers)
    assert shuffled.select("worker", functions.spark_partition_id()).collect() == [(at, at) for at in range(workers)]
