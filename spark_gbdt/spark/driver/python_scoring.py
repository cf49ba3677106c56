"""Adds columns that Python workers compute, with an Arrow UDF that receives only the features and the offset.

This serves leaves, SHAP values, a GPU, and sessions that cannot load the jar.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.types import DataType, StructField

from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.spark.compat.pandas_udf import call_through_pandas
from spark_gbdt.spark.driver.cluster import is_local, runs_tasks_here, task_gpus
from spark_gbdt.spark.driver.score_columns import Output, Scores, ScoringInput, StoredVector, add_guard
from spark_gbdt.spark.executor.score_results import predict_dense_shap, predict_leaves, predict_sparse_shap
from spark_gbdt.spark.executor.score_task import Packing, ScoreTask, StoredBooster
from spark_gbdt.spark.executor.task_devices import check_device
from spark_gbdt.spark.runtime.rapids import avoid_full_pool
from spark_gbdt.spark.runtime.session import release
from spark_gbdt.spark.runtime.shipping import Shipped
from spark_gbdt.spark.schema.columns import for_arrow, path_of
from spark_gbdt.spark.schema.timestamps import show_in_session
from spark_gbdt.utils.limits import check_limit

_ONE_VECTOR = types.StructType().add("all", StoredVector())
_MAX_NAMED_SLOTS = 2048  # slot names are sent with every plan, so a longer Vector is unnamed and sparse


def add_python_scores(
    frame: DataFrame, source: ScoringInput, device: str, scores: Scores, outputs: Mapping[str, Output]
) -> DataFrame:
    """Append a column for each name in `outputs`, with one UDF that receives only the features and the offset."""
    booster, features, offset = source.booster, source.features, source.offset
    contents = contents_of(booster)
    if (schema := show_in_session(contents.schema, features, frame)) is not contents.schema:
        booster = Booster(replace(contents, schema=schema))
    local, device = is_local(frame.sparkSession), avoid_full_pool(frame.sparkSession, device)
    if device == "cuda":
        check_device(device, local, task_gpus(frame.sparkSession), runs_tasks_here(frame.sparkSession))
    # Spark broadcasts a large function by itself, and drops the broadcast with the plan.
    stored = StoredBooster.of(booster)
    has_arrow_udf = release(frame.sparkSession) >= (4, 1)
    # Columns are not packed for a pandas UDF, since pandas would make a Python object of each row's array.
    packing = Packing.of(features) if has_arrow_udf else Packing([[index] for index in range(len(features))])
    # A GPU costs each Python process seconds to open, so auto uses only one that Spark assigns.
    takes_local_gpu = local and device == "cuda"
    orders = {
        name: source.slot_orders[field.name]
        for name, field in zip(booster.input_columns, features, strict=True)
        if field.name in source.slot_orders
    }
    task = ScoreTask(
        stored, packing, orders, offset.name if offset else None, source.rounds, device, takes_local_gpu, scores.compute
    )
    offsets = [] if offset is None else [offset]
    scores_name = f"gbdt_{uuid.uuid4().hex}"
    # The guard also keeps an Arrow UDF apart from a columnar scan, over which it fails on Vectors since Spark 4.2.
    frame, guard_name = add_guard(frame)
    if has_arrow_udf:
        result = _make_udf(task, scores.spark_type)(guard_name, *_pack(packing, features), *map(for_arrow, offsets))
    else:
        result = call_through_pandas(task.run, features + offsets, scores.spark_type, functions.col(guard_name))
    whole = functions.col(scores_name)
    built = [output.build(whole[output.field] if output.field else whole, name) for name, output in outputs.items()]
    return frame.withColumn(scores_name, result).select("*", *built).drop(guard_name, scores_name)


def _make_udf(task: ScoreTask, result_type: DataType) -> Callable[..., Column]:
    run = Shipped(task.run)

    def gbdt_score(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        return run(arguments[1:] for arguments in batches)  # without the guard

    return functions.arrow_udf(gbdt_score, result_type)  # type: ignore[call-overload]


def _pack(packing: Packing, features: list[StructField]) -> list[Column]:
    """Return the UDF's feature arguments, with each group of columns as one array. `Packing.unpack` reverses this."""
    names = list(map(path_of, features))
    return [
        functions.array([names[position] for position in group]) if len(group) > 1 else for_arrow(features[group[0]])
        for group in packing.groups
    ]


def plan_leaf_column(trees: int) -> tuple[Scores, Output]:
    """Return the UDF result and the column for `leafCol`, a Vector with a leaf index for each tree."""
    return Scores(_ONE_VECTOR, predict_leaves), Output("all", {"num_attrs": trees})


def plan_shap_column(booster: Booster) -> tuple[Scores, Output]:
    """Return the UDF result and the column for `shapCol`.

    The Vector has outputs * (features + 1) slots: for each output, the features' SHAP values and then the bias.
    """
    outputs = len(contents_of(booster).forest.base_margins)
    size = outputs * (len(contents_of(booster).schema.feature_names) + 1)
    check_limit("A Vector of SHAP values would have {} slots", size, 2**31 - 1, "Use the booster's `shap_values`.")
    attributes: dict[str, Any] = {"num_attrs": size}
    if size > _MAX_NAMED_SLOTS:
        return Scores(StoredVector(), predict_sparse_shap), Output(None, attributes)
    names = [*booster.feature_names, "(bias)"]
    names = names if outputs == 1 else [f"{output}:{name}" for output in range(outputs) for name in names]
    attributes["attrs"] = {"numeric": [{"idx": slot, "name": name} for slot, name in enumerate(names)]}
    return Scores(_ONE_VECTOR, predict_dense_shap), Output("all", attributes)
