"""Compares what Spark scores with what a booster predicts, bit for bit."""

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.sql import functions

from spark_gbdt import GBDTClassificationModel, GBDTRankingModel, GBDTRegressionModel
from spark_gbdt.params.objectives import OBJECTIVES

MODELS = {"classification": GBDTClassificationModel, "regression": GBDTRegressionModel, "ranking": GBDTRankingModel}


def plan_of(frame, capsys):
    frame.explain()
    return capsys.readouterr().out


def model_of(booster):
    return MODELS[OBJECTIVES[booster.objective].task](booster)


def expected_outputs(model, table):
    """By the name of each output's Param."""
    booster, rounds = model._booster, model.getNumTreesToUse()
    margins, responses = (
        booster.predict(table, output=output, num_trees=rounds, device="cpu").reshape(len(table), -1)
        for output in ("margin", "response")
    )
    if isinstance(model, GBDTClassificationModel):
        classes = model._classes()
        raw, probability = classes.raw(margins), classes.probabilities(responses)
        outputs = {"rawPredictionCol": raw, "probabilityCol": probability}
        if classes.has_many_labels:
            outputs["predictionsCol"] = probability > (classes.thresholds or 0.5)
        return outputs | {"predictionCol": classes.predicted(raw, probability)}
    if booster.objective == "quantile":
        return {"predictionCol": responses[:, model._main_output()], "quantilesCol": responses}
    return {"predictionCol": responses[:, 0]} | ({"predictionsCol": responses} if responses.shape[1] > 1 else {})


def assert_scores_as_booster(model, frame, table):
    """`frame` has the rows of `table`, in their order."""
    expected = expected_outputs(model, table)
    scored = model.transform(frame, {model.getParam(param): param for param in expected})
    columns = [param if values.ndim == 1 else vector_to_array(param) for param, values in expected.items()]
    for (param, values), found in zip(expected.items(), scored.select(columns).toArrow().columns, strict=True):
        bits = np.array(found.to_pylist()).view(np.int64)
        np.testing.assert_array_equal(bits, values.astype(np.float64).view(np.int64), param)


def assert_scores_single_rows_as_booster(model, frame, table, capsys):
    """A condition keeps Spark from scoring batches."""
    param, values = max(expected_outputs(model, table).items(), key=lambda output: output[1].ndim)
    scored = model.transform(frame, {model.getParam(param): param})
    column = functions.col(param) if values.ndim == 1 else functions.unwrap_udt(param)["values"]
    scored = scored.select(functions.when(functions.spark_partition_id() >= 0, column))
    assert "gbdt_margins(" in plan_of(scored, capsys)
    found = scored.toArrow().column(0)
    np.testing.assert_array_equal(np.array(found.to_pylist()).view(np.int64), values.astype(np.float64).view(np.int64))


def count_warm_up_rows(spark, scored):
    """Runs both warm-ups of a `transform` on the driver, where their errors show."""

    def opened(members, name):
        (member,) = (member for member in members if member.getName() == name)
        member.setAccessible(True)
        return member

    plan = scored._jdf.queryExecution().analyzed()
    no_arguments, arguments = (spark.sparkContext._gateway.new_array(spark._jvm.Object, size) for size in (0, 1))
    while "gbdt_margins" not in plan.expressions().mkString():
        plan = plan.child()
    value = plan.expressions().last().child()
    for name in ("function", "margins"):
        value = opened(value.getClass().getDeclaredFields(), name).get(value)
    operator = scored._jdf.queryExecution().sparkPlan()
    while operator.nodeName() != "GbdtScore":
        operator = operator.child()
    batched = opened(operator.getClass().getDeclaredMethods(), "prepareMargins").invoke(operator, no_arguments)
    warm_up = value.getClass().getClassLoader().loadClass("sparkgbdt.scoring.sql.WarmUp")
    counts = []
    for arguments[0] in (value, batched):
        counts.append(opened(warm_up.getDeclaredMethods(), "run").invoke(None, arguments))
    return min(counts)
