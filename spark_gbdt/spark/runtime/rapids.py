"""Shares the executors' GPUs with the RAPIDS Accelerator, and keeps from it the queries that it cannot plan."""

import logging
from functools import partial

from pyspark.sql import SparkSession

from spark_gbdt.spark.runtime.session import Setting, cluster_setting
from spark_gbdt.spark.runtime.sizes import parse_bytes

logger = logging.getLogger("spark_gbdt")

_POOL = "spark.rapids.memory.gpu"
_MAX_POOL_FRACTION = 0.9
_MIN_RESERVE_BYTES = 2 << 30


def has_rapids(setting: Setting) -> bool:
    """Return whether the RAPIDS Accelerator runs queries on the executors' GPUs."""
    is_plugin = "com.nvidia.spark.SQLPlugin" in map(str.strip, setting("spark.plugins", "").split(","))
    return is_plugin and setting("spark.rapids.sql.mode", "").strip().lower() != "explainonly"


def describe_full_pool(setting: Setting, device: str) -> str | None:
    """Return what follows for `device`, and the remedy, if the Accelerator's pool leaves too little of the GPU."""
    if device == "cpu" or not has_rapids(setting):
        return None
    fraction = min(float(setting(f"{_POOL}.{name}", "1")) for name in ("allocFraction", "maxAllocFraction"))
    has_no_pool = setting(f"{_POOL}.pool", "").strip().lower() == "none"
    reserve = parse_bytes(setting(f"{_POOL}.reserve", "0"), "b")
    if has_no_pool or fraction <= _MAX_POOL_FRACTION or reserve >= _MIN_RESERVE_BYTES:
        return None
    outcome = "spark-gbdt computes on the CPU" if device == "auto" else "a worker may run out of it"
    return (
        f"The RAPIDS Accelerator's pool takes nearly all of the GPU's memory, so {outcome}. "
        f"To share the GPU, set {_POOL}.allocFraction to 0.5."
    )


def avoid_full_pool(spark: SparkSession, device: str) -> str:
    """Return the device to compute on. Beside a full pool this warns, and turns "auto" into "cpu"."""
    warning = describe_full_pool(partial(cluster_setting, spark), device)
    if warning:
        logger.warning("%s", warning)
    return "cpu" if warning and device == "auto" else device


def switch_off_rapids(spark: SparkSession) -> dict[str, str]:
    """Return the settings that leave queries to Spark itself. The Accelerator fails to plan any with an Observation."""
    return {"spark.rapids.sql.enabled": "false"} if has_rapids(partial(cluster_setting, spark)) else {}
