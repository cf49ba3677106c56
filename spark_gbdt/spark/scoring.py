"""Scoring a DataFrame lazily, with an Arrow UDF that sees the feature columns only."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql.types import DataType, StructField

from spark_gbdt.arrays import to_host
from spark_gbdt.data.features import TableFeatures
from spark_gbdt.model.booster import Booster
from spark_gbdt.model.scorer import Scorer
from spark_gbdt.spark.cluster import is_local, task_gpus
from spark_gbdt.spark.columns import arrow_type
from spark_gbdt.spark.devices import check_device, open_task_backend
from spark_gbdt.spark.packing import Packing


@dataclass(frozen=True)
class Scores:
    """What the UDF returns for a batch."""

    spark_type: DataType
    compute: Callable[[np.ndarray, np.ndarray], pa.Array]  # from margins and responses, each (rows, outputs)


@dataclass(frozen=True)
class _PackedBooster:
    digest: bytes
    data: bytes = field(compare=False, repr=False)


@lru_cache(maxsize=4)  # Spark reuses a Python process for many tasks
def _unpack(packed: _PackedBooster) -> Booster:
    return Booster.from_bytes(packed.data)


def with_scores(
    frame: DataFrame,
    features: list[StructField],
    booster: Booster,
    device: str,
    scores: Scores,
    outputs: Callable[[Column], list[Column]],
) -> DataFrame:
    """Append the columns that `outputs` derives from the UDF's result. `features` are in the booster's order."""
    _check_types(features, booster)
    context = frame.sparkSession.sparkContext
    local = is_local(context)
    check_device(device, local, task_gpus(context))
    data = booster.to_bytes()
    # Spark broadcasts a large function by itself, and drops the broadcast with the plan.
    packed = _PackedBooster(hashlib.sha256(data).digest(), data)
    packing = Packing.of(features)
    # A GPU costs each Python process seconds to open, so auto uses only one that Spark assigns.
    takes_local_gpu = local and device == "cuda"

    def gbdt_score(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return _score_partition(map(packing.unpack, batches), packed, device, takes_local_gpu, scores)

    score = functions.arrow_udf(gbdt_score, scores.spark_type)  # type: ignore[call-overload]
    guard_name, scores_name = (f"gbdt_{uuid.uuid4().hex}" for _ in range(2))
    # Since Spark 4.2 an Arrow UDF directly over a columnar scan fails on Vectors, in its input or its result.
    # Exploding one element keeps the two apart, and unlike a non-deterministic step it lets filters through.
    guarded = frame.withColumn(guard_name, functions.explode(functions.array(functions.lit(True))))
    scored = guarded.withColumn(scores_name, score(functions.when(functions.col(guard_name), packing.pack(features))))
    return scored.select("*", *outputs(functions.col(scores_name))).drop(guard_name, scores_name)


def _check_types(features: list[StructField], booster: Booster) -> None:
    """Encoding no rows shows on the driver that a column holds, say, strings where the model takes numbers."""
    empty = pa.table([pa.array([], arrow_type(feature)) for feature in features], names=booster.input_columns)
    TableFeatures(empty, booster.input_columns).encode(booster._contents.schema)


def _score_partition(
    batches: Iterator[list[pa.Array]], packed: _PackedBooster, device: str, takes_local_gpu: bool, scores: Scores
) -> Iterator[pa.Array]:
    task = TaskContext.get()
    assert task is not None
    booster = _unpack(packed)
    with open_task_backend(task, device, takes_local_gpu) as backend:
        scorer = Scorer(booster, backend)
        for columns in batches:
            margins = scorer.margins(pa.record_batch(columns, names=booster.input_columns))
            yield scores.compute(to_host(margins), to_host(scorer.responses(margins)))
