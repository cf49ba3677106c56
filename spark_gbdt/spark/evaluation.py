"""Measures a fitted model on the rows of a DataFrame, after each of its rounds."""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame

from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.objectives.evaluation import is_by_query
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.params.rules import check_values
from spark_gbdt.params.settings import ClusterSettings, Settings
from spark_gbdt.spark.driver.training import FitRequest, train_on_cluster
from spark_gbdt.spark.params import BoostingParams
from spark_gbdt.spark.roles import find_features, roles_of
from spark_gbdt.spark.schema.columns import Columns
from spark_gbdt.training.resolve import resolve_params


def evaluate(
    model: BoostingParams, booster: Booster, dataset: DataFrame, metrics: Sequence[str], workers: int | None = None
) -> tuple[dict[str, list[float]], int]:
    """Return each metric's value after each round, and the number of rows.

    This runs a refit that leaves all leaf values unchanged, which takes one pass over the data.
    """
    contents, task = contents_of(booster), OBJECTIVES[booster.objective].task
    given = {"refit": True, "refit_decay": 1, "metrics": list(metrics), "device": model.getOrDefault("device")}
    given = check_values(Settings, given)
    has_queries = task == "ranking" or any(map(is_by_query, metrics))
    others = ["weight"] + ["query"] * has_queries + ["offset"] * (contents.offset is not None)
    # The trees know their categorical features, which these Params may call by the names of other columns.
    stage, columns = model.copy()._set(categoricalCols=None, columnEncodings=None), Columns.of(dataset)
    stage._set(offsetCol=model._optional("offsetCol") or contents.offset)
    features = find_features(stage, columns, booster)
    fields, roles = roles_of(stage, columns, task, features, others)
    # The fit's numWorkers and directRead="always" may not suit this cluster or this data.
    cluster = replace(ClusterSettings(**model._given(ClusterSettings)), num_workers=workers)
    cluster = replace(cluster, direct_read="auto") if cluster.direct_read == "always" else cluster
    request = FitRequest(fields, resolve_params(roles, given, contents), cluster, features.model)
    (result,) = train_on_cluster(dataset, [request])
    return result.contents.history, sum(result.summary.rows)
