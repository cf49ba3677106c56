"""Scoring input that is not like the training rows."""

import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions

from spark_gbdt import DataError, GBDTRegressor
from tests.spark.support import SMALL

pytestmark = pytest.mark.spark


@pytest.fixture(scope="module")
def model(frame):
    rows = frame.withColumn("slots", functions.array("hour", "weight"))
    return GBDTRegressor(featuresCol="slots", labelCol="delay", **SMALL).fit(rows)


@pytest.mark.parametrize(
    ("values", "width"),
    [
        # As many values in all as whole rows have, so that reshaping them would succeed.
        pytest.param([[1.0, 2.0], [1.0], [1.0, 2.0, 3.0]], 1, id="ragged arrays"),
        pytest.param(
            [Vectors.dense(1, 2), Vectors.dense(1, 2, 3)],
            3,
            id="ragged Vectors",
        ),
        pytest.param([Vectors.sparse(5, [0, 1], [1, 2])], 5, id="sparse"),
    ],
)
def test_other_widths_are_named_with_the_column(spark, model, values, width):
    rows = spark.createDataFrame([(value,) for value in values], ["slots"]).coalesce(1)
    with pytest.raises(Exception, match=f"Column 'slots' has {width} values in a row, but the model takes 2"):
        model.transform(rows).collect()


@pytest.mark.parametrize("row", [Vectors.dense(1, 2, 3), Vectors.sparse(3, {0: 1}), {"slots": [1, 2, 3]}])
def test_predict_names_both_widths(model, row):
    with pytest.raises(DataError, match=r"has 3 .*takes 2"):
        model.predict(row)


def test_a_stream_is_transformed_without_an_action(spark, model, no_spark_job):
    stream = spark.readStream.format("rate").load().select(functions.array("value", "value").alias("slots"))
    scored = model.transform(stream)
    assert scored.isStreaming and scored.columns == ["slots", "prediction"]
    assert not spark.streams.active
