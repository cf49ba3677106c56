"""Holds the encoders in Python and in Java to the same cases.

A case in conformance.json describes a model's column and the Spark type that it is given in. `encoded` pairs values
with their features, where null is missing. `refused` pairs values with a part of their error.
"""

import json
import re
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions

from spark_gbdt import Booster, DataError, GBDTRegressionModel
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.features.batch_features import TableFeatures
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.schema import FeatureSchema
from tests.spark.scoring.support import count_warm_up_rows
from tests.spark.support import configured

CASES = json.loads(Path(__file__).with_name("conformance.json").read_text("utf-8"))
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
# By Spark type: Arrow's, and how a value is read from JSON.
TYPES = {
    **{name: (pa.type_for_alias(name), float) for name in ("float", "double")},
    **{f"{size}int": (f"int{bits}", int) for size, bits in (("tiny", 8), ("small", 16), ("", 32), ("big", 64))},
    "boolean": (pa.bool_(), bool),
    "string": (pa.string(), str),
    "void": (pa.null(), None),
    "date": (pa.date32(), date.fromisoformat),
    "timestamp": (pa.timestamp("us", "UTC"), lambda text: datetime.fromisoformat(text).replace(tzinfo=UTC)),
    "timestamp_ntz": (pa.timestamp("us"), datetime.fromisoformat),
}


def schema_of(case):
    tables, borders = {}, {}
    if "categories" in case:
        values = sorted(case["categories"] + case.get("hashed", []))
        table = CategoryTable(pa.array(values, pa.large_string() if values and type(values[0]) is str else pa.int64()))
        tables[0] = table.with_hashes_for(np.array([value in case.get("hashed", []) for value in values], bool))[0]
    if "borders" in case:
        borders[0] = Borders(np.array([complex(double, float(rest)) for double, rest in case["borders"]]))
    return FeatureSchema((InputColumn("c", **case["column"]),), tables, borders)


def table_of(case, values):
    sizes = list(map(int, re.findall(r"\d+", case["type"])))
    dtype, read = (pa.decimal128(*sizes), Decimal) if sizes else TYPES[case["type"]]
    return pa.table({"c": pa.array([None if value is None else read(value) for value in values], dtype)})


def frame_of(spark, case, values):
    """From text, which Spark casts exactly."""
    texts = [value if value is None else f"{value}{'Z' * (case['type'] == 'timestamp')}" for value in values]
    frame = spark.createDataFrame(pa.table({"c": pa.array(texts, pa.string())}))
    text = functions.regexp_replace("c", r"(T\d\d:\d\d)Z", "$1:00Z") if case["type"] == "timestamp" else frame.c
    return frame.select((functions.lit(None) if case["type"] == "void" else text.cast(case["type"])).alias("c"))


def features_of(case):
    return np.array([np.nan if feature is None else float(feature) for _, feature in case["encoded"]], np.float32)


def accepts_any(case):
    return "refused" not in case or not np.isnan(features_of(case)).all()


def revealing_model(schema, features):
    """Its stumps split just below and above each feature, so that no other feature gives the same prediction."""
    thresholds = np.array([-np.inf, *features[features == features]], np.float32)
    thresholds = np.append(thresholds, np.nextafter(thresholds, np.float32(np.inf))).repeat(4)  # enough to be sliced
    stumps, zeros = len(thresholds), np.zeros(3 * len(thresholds), np.int32)
    forest = TreeEnsemble(
        base_margins=np.zeros(1, np.float32),
        tree_sizes=np.full(stumps, 3, np.int32),
        features=np.tile(np.array([0, -1, -1], np.int32), stumps),
        thresholds=thresholds.repeat(3),
        missing_goes_left=np.ones(3 * stumps, np.uint8),
        left_children=zeros + 1,
        category_counts=zeros,
        values=np.tile(np.array([0, 0, 1], np.float32), stumps)[:, None],
        gains=zeros + 1.0,
        covers=zeros + 1.0,
        categories=zeros[:0],
    )
    return ModelContents("squared", None, schema, forest)


@each_case
def test_python(case):
    def encode(values):
        return TableFeatures(table_of(case, values), ["c"]).encode(schema_of(case))[:, 0]

    np.testing.assert_array_equal(encode([value for value, _ in case["encoded"]]), features_of(case))
    if case["type"] == "string":  # a batch of plain numbers takes a faster way, which must give the same
        np.testing.assert_array_equal([encode([value])[0] for value, _ in case["encoded"]], features_of(case))
    for value, message in case.get("refused", []):
        with pytest.raises(DataError, match=f"'c' .*{re.escape(message)}"):
            encode([value])


@each_case
@pytest.mark.spark
def test_java(spark, case):
    contents = revealing_model(schema_of(case), features_of(case))
    expected = Booster(replace(contents, schema=FeatureSchema((InputColumn("c"),)))).predict(features_of(case)[:, None])
    model = GBDTRegressionModel(Booster(contents))
    with configured(spark, {"session.timeZone": "America/New_York"}):
        scored = model.transform(frame_of(spark, case, [value for value, _ in case["encoded"]]))
        single = functions.when(functions.spark_partition_id() >= 0, functions.col("single"))  # which is not batched
        rows = model.transform(scored, {model.predictionCol: "single"}).select("prediction", single).collect()
        assert list(map(tuple, rows)) == [(value, value) for value in expected.tolist()]
        for value, message in case.get("refused", []):
            with pytest.raises(Exception, match=f"DataError: .*'c' .*{re.escape(message)}"):
                model.transform(frame_of(spark, case, [value])).select("prediction").collect()


@pytest.mark.parametrize("case", [case for case in CASES if accepts_any(case)], ids=lambda case: case["name"])
@pytest.mark.spark
@pytest.mark.classic("a client cannot walk the plan")
def test_the_rows_of_the_warm_up_are_accepted(spark, case):
    """An executor drops the warm-up's errors, so a refused row would only make its first tasks slow."""
    model = GBDTRegressionModel(Booster(revealing_model(schema_of(case), features_of(case))))
    frame = spark.range(0).select(functions.lit(None).cast(case["type"]).alias("c"))
    assert count_warm_up_rows(spark, model.transform(frame)) > 0
