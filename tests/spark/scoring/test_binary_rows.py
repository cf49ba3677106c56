"""How the operator reads columns from Spark's binary rows, and writes such rows itself."""

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions

from spark_gbdt import GBDTClassificationModel, GBDTRegressionModel, train
from tests.spark.scoring.support import assert_scores_as_booster, plan_of
from tests.spark.support import configured

pytestmark = pytest.mark.spark

VALUES = [
    *(f"CAST(id AS {name})" for name in ("TINYINT", "FLOAT", "DECIMAL(9, 2)", "DECIMAL(38, 3)", "TIMESTAMP")),
    "id > 9",
    "NULL",
    "repeat('é', id)",
    "binary(string(id))",
    "make_dt_interval(id)",
    "sequence(0, id)",
    "map(string(id), id)",
    "struct(id, string(id))",
    "vector",
]


@pytest.mark.classic("a client cannot see the bytes")
def test_rows_have_the_bytes_that_spark_would_write(spark, capsys):
    """There are more columns and more classes than one word has null bits for."""
    x = np.arange(130)
    model = GBDTClassificationModel(train(pa.table({"id": x}), [f"c{n}" for n in x % 65], max_iter=2, device="cpu"))
    frame = spark.range(99, numPartitions=1).withColumn("vector", array_to_vector(functions.array("id")))
    columns = (
        f"if(id % 7 = {at % 7}, NULL, {value}) AS c{at}"
        for at, value in enumerate([*VALUES, *["id"] * 50, "string(id)"])
    )
    interval = "if(id = 0, NULL, make_interval(id)) AS span"  # Spark leaves an earlier row's bytes in a later null
    intervals = [] if spark.version.startswith("3.") else [interval]  # PySpark 3.5 has no such type
    scored = model.transform(frame.selectExpr("id", *intervals, *columns).localCheckpoint())
    strategies, found = spark._jsparkSession.experimental(), []
    for is_batched in (True, False):
        with configured(spark, {"codegen.wholeStage": "false"}):
            query = scored.select(*reversed(scored.columns), "c7")
            assert plan_of(query, capsys).splitlines()[1].startswith("GbdtScore") == is_batched
            found.append([bytes(row.getBytes()) for row in query._jdf.queryExecution().executedPlan().executeCollect()])
        getattr(strategies, "extraStrategies_$eq")(strategies.extraStrategies().take(0))  # `transform` adds it again
    assert found[0] == found[1]


def test_strings_that_are_nearly_equal(spark):
    alike = ["", "\0", "a", "a\0", *("x" * size + end for size in (7, 8, 15, 16, 23, 24) for end in "ab")]
    random, names = np.random.default_rng(0), alike + [f"name {number}" for number in range(9000)]
    codes = np.concatenate([random.integers(len(alike), size=3000), random.integers(len(names), size=20000)])
    table = pa.table({"name": [names[code] for code in codes]})
    booster = train(table, np.sin(codes), max_iter=20, device="cpu")
    assert len(set(booster.predict(pa.table({"name": alike[1:]})))) > 10
    assert_scores_as_booster(GBDTRegressionModel(booster), spark.createDataFrame(table).coalesce(1), table)


def test_the_first_bad_row_fails_whichever_column_it_is_in(spark):
    x = np.arange(99.0)
    table = pa.table({"a": x, "b": x % 7})
    booster = train(table, x + x % 7, max_iter=20, device="cpu")
    columns = ["if(id = 9, 'later', string(id)) AS a", "if(id = 5, 'sooner', string(id % 7)) AS b"]
    scored = GBDTRegressionModel(booster).transform(spark.range(99, numPartitions=1).selectExpr(*columns))
    assert [row.prediction for row in scored.take(4)] == booster.predict(table)[:4].tolist()
    with pytest.raises(Exception, match=r"DataError.*sooner"):
        scored.collect()
