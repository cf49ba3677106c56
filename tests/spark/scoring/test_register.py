"""A model as a SQL function."""

import gc

import numpy as np
import pyarrow as pa
import pytest
from pyspark.errors import IllegalArgumentException
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.sql import functions

from spark_gbdt import GBDTClassificationModel, GBDTRegressionModel, GBDTRegressor, SettingError
from tests.spark.support import SMALL, configured, train_small

pytestmark = pytest.mark.spark


@pytest.fixture(scope="module")
def delay(spark, frame, table):
    frame.createOrReplaceTempView("trips")
    model = GBDTRegressionModel(train_small(table, "delay"))
    model.register(spark, "delay")
    return model


def select(spark, expression, source="trips"):
    return [value for (value,) in spark.sql(f"SELECT {expression} FROM {source}").collect()]


@pytest.mark.parametrize(
    "call",
    [
        pytest.param("delay(hour, wind, carrier)", marks=pytest.mark.quick),
        "delay(struct(*))",
        "DELAY(named_struct('Carrier', carrier, 'wind', wind, 'hour', hour))",
        "delay(if(id >= 0, struct(*), NULL))",
        "delay(hour, carrier => carrier, wind => wind)",
        "delay(CAST(hour AS STRING), wind + 0, concat(carrier, ''))",
    ],
)
def test_the_ways_to_pass_columns(spark, delay, table, call):
    assert select(spark, call) == delay.booster.predict(table).tolist()


def test_it_is_an_ordinary_function(spark, delay, frame, table):
    expected = delay.booster.predict(table)
    for arguments in ("hour, wind, carrier", "struct(*)"):  # the struct is not copied for each column
        assert spark.sql(f"SELECT delay({arguments}) FROM trips").columns == ["delay(hour, wind, carrier)"]
    assert select(spark, "count(*)", "trips WHERE delay(hour, wind, carrier) > 2") == [(expected > 2).sum()]
    groups = "trips GROUP BY delay(hour, wind, carrier) ORDER BY 1"
    assert select(spark, "delay(hour, wind, carrier)", groups) == np.unique(expected).tolist()
    one = delay.predict({"hour": 3, "wind": None, "carrier": "it's"})
    assert select(spark, 'transform(array(3), hour -> delay(hour, NULL, "it\'s"))', "range(1)") == [[one]]
    assert frame.select(functions.call_function("delay", "hour", "wind", "carrier")).first()[0] == expected[0]
    assert spark.catalog.functionExists("delay")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("delay(hour, wind)", r"got 2 argument\(s\). It takes 3 column\(s\), \(hour, wind, carrier\), or one struct"),
        ("delay(struct(hour, carrier))", "a struct without the field 'wind'"),
        ("delay(struct(hour, wind, wind, carrier))", "the ambiguous name 'wind'"),
        ("delay(hour, wind, airline => carrier)", "an argument named 'airline'"),
        ("delay(hour, wind, hour => carrier)", "got 'hour' twice"),
        ("delay(current_date(), wind, carrier)", "'hour' has type date, but the model was trained on numbers"),
        ("delay(array(hour), wind, carrier)", "'hour' has type array<bigint>, but the model takes single values"),
        ("delay(hour, map(1, 2), carrier)", "'wind' has type map<int,int>, which cannot be a feature"),
    ],
)
def test_a_wrong_call_is_refused_before_any_job(spark, delay, no_spark_job, call, message):
    with pytest.raises(IllegalArgumentException, match=message):
        spark.sql(f"SELECT {call} FROM trips").columns  # noqa: B018


@pytest.mark.parametrize(
    ("label", "settings"), [("band", {}), ("late", {"objective": "logistic", "positive_label": 0}), ("is_late", {})]
)
def test_a_classifiers_outputs_are_those_of_transform(spark, delay, frame, table, label, settings):
    table = table.append_column("is_late", table["late"].cast(pa.bool_()))
    model = GBDTClassificationModel(train_small(table, label, **settings)).setPredictedLabelCol("predictedLabel")
    model.setThresholds([0.3, 0.5, 0.4][: model.numClasses]).setNumTreesToUse(3)
    outputs = ["prediction", "predictedLabel", "probability", "rawPrediction"]
    for output in outputs:
        model.register(spark, output, output)
    found = spark.sql(f"SELECT {', '.join(f'{output}(struct(*))' for output in outputs)} FROM trips")
    scored = model.transform(frame).select(outputs)
    assert [kind for _, kind in found.dtypes] == [kind.replace("vector", "array<double>") for _, kind in scored.dtypes]
    assert found.collect() == [(*row[:2], row[2].values.tolist(), row[3].values.tolist()) for row in scored.collect()]


def test_quantiles_with_an_offset(spark, delay, table):
    booster = train_small(table, "delay", objective="quantile", quantile_probabilities=[0.1, 0.5], offset="weight")
    GBDTRegressionModel(booster).register(spark, "bounds", "quantiles")
    for arguments in ("hour, wind, carrier, weight", "struct(*)"):
        assert select(spark, f"bounds({arguments})") == booster.predict(table).tolist()
    for offset, message in (("NULL", "holds a null"), ("2e18", r"holds 2e\+18. This library takes only offsets")):
        with pytest.raises(Exception, match=f"Offset column 'weight' {message}"):
            select(spark, f"bounds(hour, wind, carrier, {offset})")


def test_names_stay_text(spark, delay, frame, table):
    names, function = ["a`b ${x}", "trip.wind", "c.d"], "it's; a `model`, é"
    table = table.select(["hour", "wind", "carrier", "delay"]).rename_columns([*names, "y"])
    booster = train_small(table, "y", names)
    model = GBDTRegressionModel(booster)
    model.register(spark, function)
    rows = frame.select(frame.hour.alias(names[0]), functions.struct("wind").alias("trip"), frame.carrier.alias("c.d"))
    found = rows.select(functions.expr("`it's; a ``model``, é`(struct(*))")).collect()
    assert [value for (value,) in found] == booster.predict(table).tolist()
    assert model.transform(rows).select("prediction").collect() == found


def test_the_function_is_a_copy_that_outlives_the_model_until_it_is_replaced(spark, delay, table):
    first, second = train_small(table, "delay"), train_small(table, "weight")
    model = GBDTRegressionModel(first)
    model.register(spark, "latest")
    model.setNumTreesToUse(1)
    del model
    gc.collect()
    assert select(spark, "latest(struct(*))") == first.predict(table).tolist()
    GBDTRegressionModel(second).register(spark, "latest")
    assert select(spark, "latest(struct(*))") == second.predict(table).tolist()
    spark.sql("DROP TEMPORARY FUNCTION latest")
    assert not spark.catalog.functionExists("latest")


def test_the_slots_of_a_vector_are_matched_by_name(spark, frame):
    def assemble(*columns):
        return VectorAssembler(inputCols=list(columns), outputCol="features").transform(frame)

    model = GBDTRegressor(labelCol="delay", **SMALL).fit(assemble("hour", "weight", "id"))
    model.register(spark, "of_vector")
    expected = model.transform(assemble("hour", "weight", "id")).select("prediction").collect()
    for call in ("of_vector(features)", "of_vector(struct(*))"):
        assert assemble("id", "hour", "weight").selectExpr(call).collect() == expected
    with pytest.raises(IllegalArgumentException, match="'features' has no slot 'weight'"):
        assemble("hour", "late", "id").selectExpr("of_vector(features)").collect()


def test_indexes_from_another_indexer_are_refused(spark, frame):
    def index(order):
        indexer = StringIndexer(inputCol="carrier", outputCol="code", stringOrderType=order, handleInvalid="keep")
        assembler = VectorAssembler(inputCols=["hour", "code"], outputCol="features")
        return assembler.transform(indexer.fit(frame).transform(frame))

    same, other = index("alphabetAsc"), index("alphabetDesc")
    model = GBDTRegressor(inputCols=["code", "features"], labelCol="delay", **SMALL).fit(same)
    model.register(spark, "indexed")
    assert same.selectExpr("indexed(code, features)").collect() == model.transform(same).select("prediction").collect()
    for call, subject in (("struct(*)", "Column 'code'"), ("code + 0, features", "Slot 1 of column 'features'")):
        with pytest.raises(IllegalArgumentException, match=f"{subject} was indexed with another list of values"):
            other.selectExpr(f"indexed({call})").collect()


def test_other_columns_that_the_model_is_set_to(spark, delay, table):
    booster = train_small(table, "delay", ["hour", "weight"])
    GBDTRegressionModel(booster).setInputCols(["hour", "mass"]).register(spark, "renamed")
    GBDTRegressionModel(booster).setFeaturesCol("both").register(spark, "assembled")
    for call in ("renamed(struct(weight AS mass, hour))", "assembled(array(hour, weight))"):
        assert select(spark, call) == booster.predict(table).tolist()


def test_case_counts_where_it_does_in_spark(spark, delay):
    with configured(spark, {"caseSensitive": "true"}), pytest.raises(IllegalArgumentException, match="field 'hour'"):
        select(spark, "delay(struct(hour AS Hour, wind, carrier))")


def test_what_cannot_be_registered(spark, delay, without_jar):
    with pytest.raises(SettingError, match=r"output must be one of \['prediction'\] for this model, but is 'shap'"):
        delay.register(spark, "f", "shap")
    with pytest.raises(SettingError, match="name must be the function's name, but is ''"):
        delay.register(spark, "")
    with pytest.raises(SettingError, match=r"in this session, because spark\.gbdt\.useJar is false"):
        delay.register(spark, "f")
